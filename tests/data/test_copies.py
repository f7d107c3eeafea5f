"""Copies, bursts and groups never lie on both sides of a split, and sound data is left alone."""

import io
from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageDraw

import dg_keras as dg
from dg_keras.data import checks
from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.io import perceptual_hashes
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.splits.copies import copies_in
from dg_keras.runs.run_data import log_warnings, split_as_configured
from dg_keras.runs.seen_images import TrainedOn
from tests.data.samples import load_manifest, put


def photo(seed, side=96):
    """Detail at every scale, as in a photograph."""
    random, layers = np.random.default_rng(seed), []
    for cells in (4, 8, 16, 32):
        noise = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
        layers.append(np.asarray(noise.resize((side, side))))
    return Image.fromarray(np.average(layers, 0, [4, 3, 2, 1]).astype(np.uint8))


def saved(image, kind="BMP", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def shot(seed, number):
    """One of a burst: the camera drifts, the light changes, and there is noise."""
    pixels = np.roll(photo(seed), number, axis=1) + 2.0 * number
    pixels += np.random.default_rng([seed, number]).normal(0, 4, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def frame(camera, number, size=4):
    """A small animal, somewhere before a fixed camera."""
    image, (x, y) = photo(camera), np.random.default_rng([camera, number]).integers(0, 84, 2)
    ImageDraw.Draw(image).ellipse(
        (x, y, x + size, y + size), fill="white" if number % 2 else "black"
    )
    return image


def row(domain, number, image, **fields):
    source = image if isinstance(image, bytes) else saved(image)
    return Example(f"{domain}/{number}", domain, source, **{"label": "ab"[number % 2], **fields})


def site(domain, seeds, **fields):
    return [row(domain, seed, photo(seed), **fields) for seed in seeds]


def split(examples, **keys):
    return split_as_configured(DomainDataset("toy", "classification", examples), dg.Config(**keys))


def errors(examples, **keys):
    summary = dg.check(DomainDataset("toy", "classification", examples), sheets="none", **keys)
    return " ".join(map(str, summary.errors))


def record_of(examples):
    return TrainedOn.joined([]).plus(examples, facts_of(examples))


COPIES = {
    "same bytes": saved,
    "saved anew": lambda image: saved(image, "JPEG", quality=60),
    "resized": lambda image: saved(image.resize((200, 150)), "JPEG"),
    "mirrored": lambda image: saved(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
    "trimmed": lambda image: saved(image.crop((1, 1, 96, 96))),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_training_gives_up_its_copies_of_test_images(copy):
    sources = site("north", range(20))
    test = site("east", range(50, 60)) + [row("east", n, copy(photo(n))) for n in range(3)]
    splits = split(sources + test, unseen="east")
    assert splits.parts["test"] == test
    assert {*splits.parts["train"], *splits.parts["val"]} == set(sources[3:])
    assert record_of(sources).among(test, facts_of(test)) == set(test[-3:])


def test_a_domain_made_of_copies_is_an_error_and_its_remedy_works():
    copies = [row("east", n, COPIES["resized"](photo(n))) for n in range(8)]
    examples = site("north", range(20)) + site("south", range(20, 40)) + copies
    assert "8 of the 8 scored images of 'east'" in errors(examples, unseen="east")
    assert "--unseen east,north" in errors(examples, val_domains="east")
    assert not errors(examples, unseen="east,north")


def test_validation_gives_up_its_copies_of_test_images():
    val = site("b", range(20, 30), split="val")
    test = site("c", [20, *range(40, 49)], split="test")
    parts = split(site("a", range(20), split="train") + val + test).parts
    assert (parts["val"], parts["test"]) == (val[1:], test)


BURSTS = [
    row("north", 4 * seed + n, shot(seed, n), label="ab"[seed % 2])
    for seed in range(20)
    for n in range(4)
]


@pytest.mark.parametrize("seed", range(3))
def test_the_drawn_split_divides_no_burst_unless_the_run_began_so(seed):
    def held(**keys):
        val = split(BURSTS, unseen="none", seed=seed, **keys).parts["val"]
        return sorted(Counter(BURSTS.index(example) // 4 for example in val).values())

    assert held() == [4, 4]
    assert held(split_rule=1) != [4, 4]


def on_paper(seed, number):
    """A specimen on a white sheet, from a camera that is held by hand."""
    sheet = Image.new("RGB", (96, 96), "white")
    outline = photo(seed + 100, 48).getchannel(0).point(lambda value: 255 * (value > 128))
    sheet.paste(photo(seed, 48), (24 + 2 * (number % 2), 24 + 2 * (number // 2)), outline)
    return sheet


@pytest.mark.parametrize("seed", range(3))
def test_the_drawn_split_divides_no_burst_on_a_plain_background(seed):
    examples = [
        row("north", 4 * specimen + n, on_paper(specimen, n), label="ab"[specimen % 2])
        for specimen in range(20)
        for n in range(4)
    ]
    val = split(examples, unseen="none", seed=seed).parts["val"]
    assert list(Counter(examples.index(example) // 4 for example in val).values()) == [4, 4]


def test_a_class_that_looks_the_same_in_every_domain_is_not_made_of_copies():
    def noisy(kind, number):
        noise = np.random.default_rng(number).normal(0, 12, (96, 96, 3))
        return Image.fromarray((photo(kind) + noise).clip(0, 255).astype(np.uint8))

    examples = [row("abc"[n // 18], n, noisy(n % 3, n), label="xyz"[n % 3]) for n in range(54)]
    splits = split(examples, unseen="c")
    assert not splits.problems
    assert len(splits.parts["train"]) + len(splits.parts["val"]) == 36


def test_a_row_that_two_splits_list_is_named_by_its_places():
    examples = site("a", range(20), split="train", origin="train.csv")
    again = replace(examples[0], split="test", origin="test.csv")
    (note, *_) = split([*examples, again, *site("a", range(20, 30), split="test")]).notes
    assert "a/0 is listed twice (train.csv and test.csv)" in note


def test_own_splits_that_divide_every_burst_are_an_error_unless_groups_tell_them_apart():
    examples = [replace(e, split="train" if at % 4 else "test") for at, e in enumerate(BURSTS)]
    assert "60 of the 60 images of 'north' in train are also scored" in errors(examples)
    assert not errors(examples, group_pattern="(.+)")


@pytest.mark.parametrize("domains", ["aaa", "abc"])
def test_fixed_cameras_keep_their_training_and_validation(domains):
    examples = [
        row(domain, 100 * camera + n, frame(camera, n), split="test" if n >= 40 else "train")
        for camera, domain in enumerate(domains)
        for n in range(50)
    ]
    splits = split(examples)
    assert not splits.problems
    assert len(splits.parts["train"]) + len(splits.parts["val"]) >= 115
    assert 6 <= len(splits.parts["val"]) <= 40
    later = [row("a", n, frame(0, n)) for n in range(60, 100)]
    assert len(record_of(examples).among(later, facts_of(later))) <= 3


def test_blanks_and_gradients_are_no_copies_of_each_other():
    ramp = np.tile(np.arange(96, dtype=np.uint8), (96, 1))
    pictures = [Image.new("L", (96, 96), 100 + n) for n in range(10)]
    pictures += [Image.fromarray(ramp + n) for n in range(10)]
    black = [Image.new("L", (96, 96))] * 6
    examples = [row("a", n, image) for n, image in enumerate(pictures[::2] + black)]
    examples += [row("b", n, image) for n, image in enumerate(pictures[1::2] + black)]
    parts = split(examples, unseen="b", val_fraction=0).parts
    assert parts["train"] == examples[:16]


def test_sorting_finds_the_pairs_that_comparing_all_would():
    random = np.random.default_rng(0)
    bits = random.random((3000, 256)) < 0.5
    bits[:100] = bits[100:200] ^ (random.random((100, 256)) < 0.08)
    hashes = perceptual_hashes.as_array(
        [np.packbits(each).tobytes() + b"\0\0\0\1" for each in bits]
    )
    found = {
        (min(one, other), max(one, other), apart)
        for batch in perceptual_hashes.close_pairs(hashes)
        for one, other, apart in zip(*batch, strict=True)
    }
    pairs = ((a, b, np.count_nonzero(bits[a] != bits[b])) for a, b in combinations(range(200), 2))
    assert found == {pair for pair in pairs if pair[2] <= perceptual_hashes.NEAR}
    assert len(found) == 100


def plots(tmp_path, divided):
    rows = ["image_name,domain,label,split,group"]
    for number in range(40):
        plot = number // 4
        is_test = plot == 9 or (plot < divided and number % 4 == 0)
        rows.append(f"{number}.png,farm,{plot % 2},{'test' if is_test else 'train'},plot{plot}")
        put(tmp_path / f"{number}.png")
    return split_as_configured(load_manifest(tmp_path, "\n".join(rows)), dg.Config())


def test_a_manifests_divided_group_leaves_training(tmp_path):
    parts = plots(tmp_path, divided=1).parts
    assert [e.name for e in parts["test"]] == [f"{n}.png" for n in (0, 36, 37, 38, 39)]
    assert {e.group for e in parts["train"] + parts["val"]} == {f"plot{n}" for n in range(1, 9)}


def test_a_manifest_that_divides_most_groups_is_an_error(tmp_path):
    (problem,) = plots(tmp_path, divided=9).problems
    assert problem.severity == "error"
    assert "27 of the 27 images of 'farm' in train are also scored" in problem.message


def features(domain, labels, **fields):
    random = np.random.default_rng(list(repr((domain, fields)).encode()))
    return [
        Example(f"{domain}/{fields}/{at}", domain, random.random(4, np.float32), label, **fields)
        for at, label in enumerate(labels)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_every_class_with_two_images_trains_and_validates(seed):
    examples = features("a", "x" * 40 + "pqqr") + features("b", "x" * 40 + "ps")
    parts = split(examples, unseen="none", seed=seed).parts
    assert {e.label for e in parts["val"]} == set("xpq")
    assert {e.label for e in parts["train"]} == set("xpqrs")


def test_a_test_domain_in_val_is_only_scored():
    val, test = features("b", "xy" * 5, split="val"), features("b", "xy" * 5, split="test")
    splits = split(features("a", "xy" * 10, split="train") + val + test)
    assert (splits.parts["other_val"], splits.parts["test"]) == (val, test)
    assert ({e.domain for e in splits.parts["val"]}, splits.selection) == (
        {"a"},
        "source_validation",
    )


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [("x" * 20, "xy" * 5, "of one class"), ("xy" * 10, "pq" * 5, "no class of the test split")],
)
def test_classes_that_can_give_no_true_score_are_errors(train, test, cause):
    assert cause in errors(features("a", train) + features("b", test), unseen="b")


def test_images_that_are_listed_under_two_classes_throughout_are_an_error():
    examples = site("a", range(10))
    again = [replace(e, name=f"all/{e.name}", label="all") for e in examples]
    assert "10 of the 10 images of 'a' are listed more than once" in errors(examples + again)
    assert not errors(examples + again[:2])


def test_many_warnings_of_one_kind_hide_no_other(caplog):
    many = [Problem("warning", f"row {n}", f"in {n}.png, box 1 (0 0) is odd") for n in range(70)]
    log_warnings([*many, Problem("warning", "", "the last one matters")])
    assert caplog.messages == [
        "Warning: row 0: in 0.png, box 1 (0 0) is odd (and 69 like it)",
        "Warning: the last one matters",
    ]


def test_camelyons_slides_are_groups_that_only_its_own_splits_divide(tmp_path):
    rows = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    rows += [
        f"{n},{n // 10},0,{n},0,{n % 2},{n // 10},{n // 100},{int(n % 5 == 0)}" for n in range(300)
    ]
    put(tmp_path / "metadata.csv", "\n".join(rows))
    dataset = dg.load_dataset(tmp_path)
    own = split_as_configured(dataset, dg.Config(), opens_images=False)
    assert (len(own.parts["train"]), len(own.parts["id_val"])) == (80, 20)
    assert not own.problems and not list(checks.divided_groups(dataset, own))
    assert {e.group for e in own.parts["test"]} == {f"slide {n}" for n in range(20, 30)}

    def validated_slides(**keys):
        config = dg.Config(unseen="hospital_2", **keys)
        return Counter(e.group for e in split_as_configured(dataset, config).parts["val"])

    assert list(validated_slides().values()) == [10, 10]
    assert len(validated_slides(split_rule=1)) > 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "domain"), [("pacs", "sketch"), ("wheat_fields", None)])
def test_real_images_that_differ_are_not_joined(real_data, name, domain):
    dataset = dg.load_dataset(real_data(name))
    copies = copies_in(dataset)
    examples = [e for e in dataset.examples if domain in (None, e.domain)]
    assert len({copies.picture_of[e] for e in examples}) == len(examples)


def test_a_plot_stays_whole_though_some_of_its_photos_have_augmented_copies(tmp_path):
    names = [f"p{n}_jpg.rf.{copy:032x}.jpg" for n in range(40) for copy in range(1 + n % 2)]
    rows = [f"p{n}.jpg,farm,{n // 4}" for n in range(40)]
    table = put(tmp_path / "side.csv", "\n".join(["image,domain,plot", *rows]))
    labels = "".join(f"\n{name},{at % 2}" for at, name in enumerate(names))
    dataset = dg.load_dataset(put(tmp_path / "m.csv", f"image_name,label{labels}"), side_csv=table)
    val = split_as_configured(dataset, dg.Config(unseen="none")).parts["val"]
    assert set(Counter(int(e.name[1:].partition("_")[0]) // 4 for e in val).values()) == {6}


def test_a_side_tables_plots_stay_whole_with_no_flag(tmp_path):
    rows = [f"{n}.png,farm,{n // 4}" for n in range(40)]
    table = put(tmp_path / "side.csv", "\n".join(["image,domain,plot", *rows]))
    labels = "".join(f"\n{n}.png,{n // 20}" for n in range(40))
    dataset = dg.load_dataset(put(tmp_path / "m.csv", f"image_name,label{labels}"), side_csv=table)
    val = split_as_configured(dataset, dg.Config(unseen="none")).parts["val"]
    assert set(Counter(int(e.name.removesuffix(".png")) // 4 for e in val).values()) == {4}
