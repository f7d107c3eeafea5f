"""The two schemes of the gap, and the oracle's part of the test, on any data."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.config.keys import Config
from dg_keras.runs.run_data import parts_to_score, split_as_configured
from tests.data.samples import put

ID, OOD = "mixed-to-test", "official_with_subsampled_test"


def toy(sizes=None, group=lambda domain, at: None, test=None):
    """Domains of feature vectors in two classes. With `test`, the data brings its splits."""
    random = np.random.default_rng(0)
    examples = [
        dg.Example(
            f"{domain}/{at}",
            domain,
            random.normal(size=4).astype("float32"),
            label="xy"[at % 2],
            group=group(domain, at),
            split=test and ("test" if domain in test else "train"),
        )
        for domain, size in (sizes or {"a": 200, "b": 100, "c": 60}).items()
        for at in range(size)
    ]
    return dg.DomainDataset("toy", "classification", examples)


def split(data, scheme=None, **config):
    return split_as_configured(dg.load_dataset(data, split_scheme=scheme), Config(**config))


def names(splits, part):
    return {example.name for example in splits.parts[part]}


def sizes(splits, part):
    return Counter(example.domain for example in splits.parts[part])


@pytest.mark.parametrize(("test", "unseen"), [(None, "c"), ("c", ())])
def test_the_schemes_share_their_test_their_validation_and_their_training_size(test, unseen):
    inside, outside = (split(toy(test=test), scheme, unseen=unseen) for scheme in (ID, OOD))
    assert names(inside, "test") == names(outside, "test")
    assert names(inside, "val") == names(outside, "val")
    assert Counter(example.label for example in inside.parts["test"]) == {"x": 15, "y": 15}
    assert sizes(outside, "train") == {"a": 180, "b": 90}
    assert sizes(inside, "train") == {"a": 160, "b": 80, "c": 30}
    assert not names(inside, "train") & names(inside, "test")
    assert (inside.in_distribution, outside.in_distribution) == (["val", "test"], ["val"])
    assert (inside.drawn_scheme, outside.drawn_scheme) == (ID, OOD)
    assert "is not WILDS's own" in inside.notes[-2] and "is not WILDS's own" in outside.notes[-1]


@pytest.mark.parametrize("config", [{"seed": 3}, {"val_fraction": 0}, {"val_domains": "b"}])
def test_no_other_setting_changes_the_test(config):
    usual = names(split(toy(), OOD, unseen="c"), "test")
    assert names(split(toy(), "Mixed_to_Test", unseen="c", **config), "test") == usual


def test_a_large_test_domain_gives_at_most_half_of_the_training_images():
    inside = split(toy({"a": 20, "b": 20, "c": 400}), ID, unseen="c", val_fraction=0)
    assert sizes(inside, "train") == {"a": 10, "b": 10, "c": 20}


@pytest.mark.parametrize(("scheme", "other"), [(ID, "train"), (None, "oracle_val")])
def test_no_group_is_divided(scheme, other):
    data = toy(group=lambda domain, at: f"{domain}{at // 6}")
    splits = split(data, scheme, unseen="c", oracle=not scheme)
    tested, taken = ({e.group for e in splits.parts[p] if e.domain == "c"} for p in ("test", other))
    assert (len(tested), len(taken), tested & taken) == ((5, 5, set()) if scheme else (8, 2, set()))


def test_copies_stay_on_one_side_also_where_predictions_alone_are_scored(tmp_path):
    random = np.random.default_rng(0)
    for domain in "ab":
        for at in range(24):
            (folder := tmp_path / domain / "xy"[at % 2]).mkdir(parents=True, exist_ok=True)
            picture = Image.fromarray(random.integers(0, 255, (8, 8, 3), "uint8")).resize((64, 64))
            picture.save(folder / f"{at}.png")
            picture.save(folder / f"{at}.jpg", quality=95)
    dataset, config = dg.load_dataset(tmp_path, split_scheme=ID), Config(unseen="b")
    splits = split_as_configured(dataset, config)
    tested, trained = ({name[:-4] for name in names(splits, p)} for p in ("test", "train"))
    assert len(tested) == 12 and not tested & trained
    assert parts_to_score(dataset, config, "test")[1]["test"] == splits.parts["test"]


def test_a_domain_that_is_one_group_has_no_gap():
    data = toy(group=lambda domain, at: "whole" if domain == "c" else None)
    for scheme in (ID, OOD):
        splits = split(data, scheme, unseen="b,c")
        assert sizes(splits, "test") == {"b": 50} and "c" not in sizes(splits, "train")
        assert any("does not test on c" in note for note in splits.notes)
    with pytest.raises(dg.UserError, match="c cannot be divided"):
        split(data, ID, unseen="c")
    with pytest.raises(dg.UserError, match="Name one with --unseen"):
        split(data, ID, unseen="none")


def test_wheat_is_drawn_without_wilds_lists_and_never_on_one_side_alone(tmp_path):
    header = "image_name,BoxesString,domain\n"
    for part, domain in {"train": "ETHZ_1", "val": "NAU_1", "test": "UQ_7"}.items():
        rows = "".join(f"{part}{at}.png,1 2 9 9,{domain}\n" for at in range(12))
        put(tmp_path / f"gwhd_2021/competition_{part}.csv", header + rows)
    put(tmp_path / "gwhd_2021/images/train0.png")
    splits = split_as_configured(dg.load_dataset("gwhd", tmp_path, ID, download=False), Config())
    assert sizes(splits, "train") == {"ETHZ_1": 6, "UQ_7": 6}
    assert (sizes(splits, "val"), sizes(splits, "test")) == ({"NAU_1": 12}, {"UQ_7": 6})
    put(tmp_path / "globalwheat_v1.1/fixed_test_test.csv", header)
    with pytest.raises(dg.UserError, match="needs WILDS's files"):
        dg.load_dataset("gwhd", tmp_path, ID, download=False)


def test_the_oracle_takes_a_fifth_of_the_test_and_leaves_training_as_it_was():
    usual, oracle = (split(toy(), unseen="c", oracle=asked, seed=1) for asked in (False, True))
    assert (sizes(oracle, "oracle_val"), sizes(oracle, "test")) == ({"c": 12}, {"c": 48})
    assert names(oracle, "oracle_val") | names(oracle, "test") == names(usual, "test")
    assert names(oracle, "test") == names(split(toy(), unseen="c", oracle=True), "test")
    assert names(oracle, "train") == names(usual, "train")
    assert names(oracle, "other_val") == names(usual, "val")
    assert "val" not in oracle.parts and oracle.selection == "oracle"
