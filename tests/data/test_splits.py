from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.errors import UserError


def example(domain, label, index, **fields):
    name = f"{domain}/{label}/{index}"
    return Example(name, domain, Path("/", name), label=label, **fields)


def domain(name, split=None, **class_sizes):
    return [
        example(name, label, index, split=split)
        for label, size in class_sizes.items()
        for index in range(size)
    ]


def split(examples, **options):
    return split_dataset(DomainDataset("toy", "classification", examples), **options)


def names(examples):
    return {example.name for example in examples}


SOURCES = domain("art", cat=70, dog=30) + domain("photo", cat=20, dog=40)
THREE = SOURCES + domain("Sketch", cat=10, dog=10)
OWN = domain("a", "train", cat=30) + domain("b", "val", cat=5) + domain("c", "test", cat=5)


def test_a_stratified_tenth_of_each_source_validates():
    splits = split(THREE, unseen=["SKETCH"])
    assert Counter((e.domain, e.label) for e in splits.parts["val"]) == {
        ("art", "cat"): 7,
        ("art", "dog"): 3,
        ("photo", "cat"): 2,
        ("photo", "dog"): 4,
    }
    assert splits.parts["test"] == THREE[160:]
    assert (splits.unseen, splits.selection) == (["Sketch"], "source_validation")
    assert splits.in_distribution == ["val"]


def test_a_domains_part_depends_on_the_seed_and_on_that_domain_alone():
    def art_validation(examples, **options):
        return names(e for e in split(examples, **options).parts["val"] if e.domain == "art")

    chosen = art_validation(THREE, unseen=["sketch"])
    assert chosen == art_validation(THREE[::-1], unseen=["photo"])
    assert chosen == art_validation(SOURCES + domain("new", bird=99), unseen=["none"])
    assert chosen != art_validation(THREE, unseen=["sketch"], seed=1)


rows = st.tuples(
    st.sampled_from("abc"),
    st.sampled_from("xy"),
    st.integers(0, 40),
    st.none() | st.integers(0, 20),
)


@given(st.lists(rows, min_size=30, max_size=90), st.integers(0, 99))
def test_splits_divide_the_examples_but_no_group_or_image(rows, seed):
    examples = [example(*row[:3], group=row[3] and str(row[3])) for row in rows]
    examples += [example("a", "x", 99), example("unseen", "x", 0, group="apart")]
    parts = split(examples, unseen=["unseen"], seed=seed, val_fraction=0.3).parts
    train, val = parts["train"], parts.get("val", [])
    assert Counter(train + val + parts["test"]) == Counter(examples)
    assert not names(train) & names(val)
    assert not {e.group for e in train if e.group} & {e.group for e in val}
    alone = split(examples[:-1], unseen=["none"], seed=seed, val_fraction=0.3).parts
    assert alone["train"] == train


def test_a_few_large_groups_still_give_validation():
    examples = [example("a", "x", index, group=str(index % 4)) for index in range(200)]
    assert len(split(examples, unseen=["none"]).parts["val"]) == 50


def test_many_tiny_domains_give_about_a_tenth():
    examples = [e for number in range(200) for e in domain(f"d{number}", cat=3)]
    assert 40 <= len(split(examples, unseen=["none"]).parts["val"]) <= 80


def test_a_class_with_one_image_stays_in_training():
    examples = domain("a", **{f"rare{n}": 1 for n in range(20)}, common=20)
    assert {e.label for e in split(examples, unseen=["none"]).parts["val"]} == {"common"}


def test_a_handful_of_images_keeps_the_last_model():
    splits = split(domain("a", cat=6) + domain("b", cat=2), unseen=["b"])
    assert (list(splits.parts), splits.selection) == (["train", "test"], "last")
    assert "last model" in splits.notes[0]


def test_validation_on_whole_domains():
    splits = split(THREE, unseen=["sketch"], val_domains=["Photo"])
    assert (splits.parts["train"], splits.parts["val"]) == (THREE[:100], THREE[100:160])
    assert splits.selection == "held_out_domains"


def test_own_splits_are_kept():
    splits = split([*OWN, example("a", "cat", 99, split="id_test")])
    sizes = {name: len(part) for name, part in splits.parts.items()}
    assert sizes == {"train": 30, "val": 5, "test": 5, "id_test": 1}
    assert (splits.unseen, splits.in_distribution) == (["c"], ["id_test"])


def test_own_splits_without_validation_get_one():
    assert len(split([e for e in OWN if e.split != "val"]).parts["val"]) == 3


def test_unseen_replaces_own_splits():
    parts = split(OWN, unseen=["b"]).parts
    assert parts["test"] == OWN[30:35]
    assert {e.domain for e in parts["train"]} == {"a", "c"}


def test_val_domains_never_move_own_validation_into_training():
    parts = split(OWN + domain("d", "train", cat=4), val_domains=["d"]).parts
    assert (parts["train"], len(parts["val"]), parts["other_val"]) == (OWN[:30], 4, OWN[30:35])


def test_a_test_split_of_training_domains_is_labelled():
    splits = split([replace(e, domain="a") if e.split == "test" else e for e in OWN])
    assert (splits.unseen, splits.in_distribution) == ([], ["test"])
    assert "in-distribution" in splits.notes[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "Sketch, art, photo.*--unseen none"),
        ({"unseen": ["skech"]}, "Choose from: Sketch, art, photo"),
        ({"unseen": ["art", "photo", "sketch"]}, "none is left"),
        ({"unseen": ["none", "art"]}, "not both"),
        ({"unseen": ["art"], "val_domains": ["art"]}, "kept for testing"),
        ({"unseen": ["art"], "val_domains": ["photo", "sketch"]}, "none is left"),
        ({"unseen": ["art"], "val_fraction": 1}, "val_fraction"),
    ],
)
def test_mistakes(options, cause):
    with pytest.raises(UserError, match=cause):
        split(THREE, **options)


def test_real_small_data_sets(real_data):
    wheat = split_dataset(load_dataset(real_data("wheat_sample")), unseen=["arvalis_3"])
    assert wheat.selection == "last"
    people = split_dataset(load_dataset(real_data("peopleart")), unseen=["cubism"]).parts
    assert len(people["val"]) == pytest.approx(len(people["train"]) / 9, rel=0.1)
