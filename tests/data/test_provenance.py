import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dg_keras.config.keys import Config
from dg_keras.data.checks import divided_groups
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.errors import UserError
from dg_keras.runs.run_data import dataset_of, split_as_configured
from tests.data import exports, formats
from tests.data.exports import PHOTOS, photo_of
from tests.data.formats import assert_reported
from tests.data.samples import put

SITE = "^([a-z]+)_"


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return exports.roboflow_coco(tmp_path_factory.mktemp("trial"))


@pytest.fixture
def table(tmp_path):
    return exports.side_csv(tmp_path / "photos.csv")


def named(root, names, **options):
    images = [{"id": at, "file_name": name} for at, name in enumerate(names)]
    coco = json.dumps({"images": images, "annotations": [], "categories": []})
    return load_dataset(put(root / "coco.json", coco), **options)


def sides(splits, key):
    found = defaultdict(set)
    for name, part in splits.parts.items():
        for example in part:
            found[key(example)].add(name)
    return max(map(len, found.values()))


def plot_of(example):
    return photo_of(example)[:2]


def test_fields_and_patterns_combine(export, table):
    by_fields = dataset_of(Config(dataset=export, side_csv=table, domain_field="site, Date"))
    assert by_fields.domains == [f"{s}_2024-06-1{d}" for s in ("north", "south") for d in (0, 1)]
    mixed = load_dataset(export, side_csv=table, domain_pattern=SITE, domain_field="date")
    assert mixed.domains == by_fields.domains
    assert_reported(mixed, "warning", "--group_field site,plot")


@pytest.mark.parametrize(
    ("pattern", "domain"),
    [
        ("^[a-z]+", "farm"),
        ("^([^/]+)/", "farm"),
        (r"^(\w+)-(\d+)\.png$", "north_2024"),
        (r"^(train)/", "train"),
    ],
)
def test_what_a_pattern_sees(tmp_path, pattern, domain):
    name = f"train/images/farm/north-2024_png.rf.{'c4' * 16}.jpg"
    assert named(tmp_path, [name], domain_pattern=pattern).domains == [domain]


def test_a_date_is_not_taken_for_a_tools_prefix(tmp_path):
    dataset = named(tmp_path, ["20240612-a.jpg", "12062024-b.jpg"], domain_pattern="^[^-]+")
    assert dataset.domains == ["12062024", "20240612"]


def test_every_image_that_is_not_covered_is_an_error(tmp_path):
    names = ["North_1.jpg", "north_2.jpg", f"IMG5_jpg.rf.{'c4' * 16}.jpg", "6.jpg"]
    dataset = named(tmp_path, names, domain_pattern="^([^_]+)_")
    assert dataset.domains == ["North"]
    assert_reported(dataset, "error", "nothing in IMG5.jpg", "images[3]: --domain_pattern")
    with pytest.raises(UserError, match="2 errors"):
        split_as_configured(dataset, Config(unseen="IMG5"))

    table = put(tmp_path / "side.csv", "image,domain\n1.jpg,north\n2.jpg,\n")
    dataset = named(tmp_path, ["a/1.jpg", "b/1.jpg", "2.jpg", "3.jpg"], side_csv=table)
    assert_reported(dataset, "error", "both a/1.jpg and b/1.jpg", "is empty", "no row for 3.jpg")


def test_mistaken_flags(export, table):
    for options, cause in [
        ({"domain_pattern": "(a"}, "regular expression"),
        ({"domain_field": "farm"}, "Choose from: .*site, tags.*--side_csv"),
        ({"side_csv": table}, "Choose from: site, date, plot"),
        ({"side_csv": table, "group_field": "plots"}, "Did you mean 'plot'"),
    ]:
        with pytest.raises(UserError, match=cause):
            load_dataset(export, **options)


def test_a_manifest_may_leave_its_domains_to_a_flag(tmp_path):
    manifest = put(tmp_path / "m.csv", "image_name,label,Farm\na.png,cat,north\nb.png,cat,south")
    for path in (manifest, tmp_path):
        assert load_dataset(path, domain_field="farm").domains == ["north", "south"]
    with pytest.raises(UserError, match=r"(?s)lacks 'domain'.*--domain_pattern"):
        load_dataset(manifest)


def test_a_voc_element(tmp_path):
    source = "<source><camera>drone</camera></source>"
    text = formats.voc_text(formats.PICTURES[0]).replace("<size>", f"{source}<size>")
    put(tmp_path / "a.xml", text)
    assert load_dataset(tmp_path, domain_field="camera").domains == ["drone"]


def test_data_without_domains_is_shown_the_ways_and_can_still_train(export, tmp_path):
    ways = r"(?s)--domain_pattern.*north_plot\d_\d.JPG.*--domain_field.*site, tags.*--side_csv"
    dataset = load_dataset(export)
    for options in ({"unseen": ["north"]}, {"unseen": dataset.domains}, {"val_domains": ["x"]}):
        with pytest.raises(UserError, match=ways):
            split_dataset(dataset, **options)
    for unseen in ([], ["none"]):
        assert "--side_csv" in split_dataset(dataset, unseen=unseen).notes[-1]
    with pytest.raises(UserError, match=r"(?s)--domain_pattern.*--unseen none"):
        split_dataset(named(tmp_path, ["a.jpg"]))


@pytest.mark.parametrize(
    ("names", "together"),
    [
        (["a_tile_0.jpg", "a-tile-r1-c2.png", "a.jpg"], True),
        (["a_x0_y0.jpg", "a_x512_y0.jpg"], True),
        (["a_0_0_512_512.jpg", "a_400_0_912_512.jpg"], True),
        (["P1__1__0___0.png", "P1__1__824___0.png"], True),
        ([f"a_tile1_jpg.rf.{'c4' * 16}.jpg", f"a_tile2_jpg.rf.{'d5' * 16}.jpg"], True),
        (["north/a_tile_0.jpg", "south/a_tile_0.jpg"], False),
        (["a_row1_col1.jpg", "a_row1_col2.jpg"], False),
        (["a_06_12_10_30.jpg", "a_07_13_11_31.jpg"], False),
        (["reptile_1.jpg", "reptile_2.jpg"], False),
        (["train/1.jpg", "val/1.jpg"], False),
        (["0fa1b2c3-a.jpg", "e5d4c3b2-a.jpg"], False),
    ],
)
def test_tiles_are_known_only_by_unambiguous_names(tmp_path, names, together):
    (group,) = {example.group for example in named(tmp_path, names).examples}
    assert (group is not None) == together


def test_a_tile_takes_the_row_of_its_photo(tmp_path):
    table = put(tmp_path / "side.csv", "image,domain\nA.JPG,north")
    dataset = named(tmp_path, ["A_tile_0.png", "A_tile_1.png"], side_csv=table)
    assert (dataset.problems, len(dataset), dataset.domains) == ([], 2, ["north"])


def test_groups_from_several_sources_merge(tmp_path):
    rows = ["a1,n,c,,1", "a2,n,c,,2", "b1,n,c,g,2", "c1,n,c,g,3", "d1,n,c,,4"]
    manifest = put(tmp_path / "m.csv", "\n".join(["image_name,domain,label,group,plot", *rows]))
    dataset = load_dataset(manifest, group_pattern="^[a-z]", group_field="plot")
    assert [example.group for example in dataset.examples] == ["1", "1", "1", "1", "4"]


def test_a_manifest_keeps_its_test_split_until_a_flag_is_given(tmp_path):
    rows = ["a_tile1,n,c,train,", "a_tile2,n,c,train,", "b,n,c,train,g", "c,n,c,test,g"]
    manifest = put(tmp_path / "m.csv", "\n".join(["image_name,domain,label,split,group", *rows]))
    dataset = load_dataset(manifest)
    assert [example.group for example in dataset.examples] == ["n: a", "n: a", "g", "g"]
    parts = split_dataset(dataset).parts
    assert parts == {"train": list(dataset.examples[:2]), "test": [dataset.examples[3]]}
    dataset = load_dataset(manifest, domain_field="domain")
    assert sides(split_dataset(dataset), lambda e: e.group) == 1


@pytest.mark.parametrize("seed", range(5))
def test_validation_divides_no_original_and_no_plot(export, table, seed):
    dataset = load_dataset(export, domain_pattern=SITE)
    splits = split_dataset(dataset, unseen=["none"], seed=seed, val_fraction=0.3)
    assert splits.parts["val"]
    assert sides(splits, photo_of) == 1
    dataset = load_dataset(export, side_csv=table, domain_field="site", group_field="site,plot")
    splits = split_dataset(dataset, unseen=["south"], seed=seed)
    assert splits.parts["val"]
    assert sides(splits, plot_of) == 1


def test_an_exports_own_splits_are_mended_and_keep_their_sizes(export):
    as_given = split_dataset(load_dataset(export, domain_pattern=SITE))
    assert sides(as_given, plot_of) > 1
    assert not any("leak" in note for note in as_given.notes)
    dataset = load_dataset(export, domain_pattern=SITE, group_pattern=r"^\w+_plot\d+")
    splits = split_dataset(dataset)
    assert sides(splits, plot_of) == 1
    assert "would leak" in splits.notes[0]
    assert splits.parts == split_dataset(dataset, seed=1).parts
    largest_plot = max(Counter(map(plot_of, dataset.examples)).values())
    for name, part in as_given.parts.items():
        assert abs(len(splits.parts[name]) - len(part)) <= largest_plot
    assert set(map(photo_of, dataset.examples)) == set(PHOTOS)


@pytest.mark.parametrize("held", [{"unseen": ["south"]}, {"val_domains": ["south"]}])
def test_a_group_in_a_held_out_and_a_source_domain_is_an_error(export, table, held):
    dataset = load_dataset(export, side_csv=table, domain_field="site", group_field="plot")
    problems = list(divided_groups(dataset, split_dataset(dataset, **{"unseen": ["none"]} | held)))
    assert [problem.severity for problem in problems] == ["error"] * 5
    assert "train (north)" in problems[0].message


def with_splits(rows):
    examples = [
        Example(str(at), domain, Path(str(at)), "c", split=split, group=str(group))
        for at, (domain, split, group) in enumerate(rows)
    ]
    return DomainDataset("toy", "classification", examples, whole_groups=True)


def test_three_plots_still_fill_three_splits():
    own = ["train"] * 8 + ["val", "test"]
    splits = split_dataset(with_splits([("a", split, plot) for plot in range(3) for split in own]))
    assert list(map(len, splits.parts.values())) == [10, 10, 10]


row = st.tuples(st.sampled_from("ab"), st.sampled_from(["train", "val", "test"]), st.integers(0, 5))


@given(st.lists(row, min_size=1, max_size=15))
def test_mending_loses_nothing_and_brings_no_domain_into_a_split(rows):
    dataset = with_splits(rows)
    splits = split_dataset(dataset)
    assert Counter(e for part in splits.parts.values() for e in part) == Counter(dataset.examples)
    placed = {(e.domain, name) for name, part in splits.parts.items() for e in part}
    placed = {(domain, name.removeprefix("other_")) for domain, name in placed}
    assert placed <= {(domain, split) for domain, split, _ in rows}
    if len(dataset.domains) == 1:
        assert sides(splits, lambda e: e.group) == 1
        assert bool(splits.parts["train"]) == any(split == "train" for _, split, _ in rows)
