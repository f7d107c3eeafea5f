"""Folders that are splits or holders, lists of splits, and annotations that have moved."""

import json
from collections import Counter
from pathlib import Path

import pytest

from dg_keras.config.keys import Config
from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.runs.continuation import changes
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_data import dataset_of
from tests.data import formats
from tests.data.formats import PICTURES, Picture, assert_reported, put, put_image

SITES = ("east", "north", "west")
BOX = "0 0.5 0.5 0.5 0.5"


def placed(dataset):
    assert all(example.source.is_file() for example in dataset.examples)
    return Counter((example.domain, example.split) for example in dataset.examples)


def put_list(path, names):
    for name in names:
        put_image(path.parent / name)
    return put(path, "".join(f"{name} {name.split('/')[-2]}\n" for name in names))


def put_yolo(folder, *stems):
    for stem in stems:
        put_image(folder / f"{stem}.jpg")
        put(folder / f"{stem}.txt", BOX)


@pytest.mark.parametrize("holder", ["full", "cropped"])
@pytest.mark.parametrize("file", ["{site}_{split}.txt", "{split}_{site}.txt"])
def test_vlcs_lists_give_a_domain_for_each_prefix(tmp_path, holder, file):
    for site in SITES:
        for split, folder in [("train", holder), ("test", "test")]:
            names = [f"{site}/{folder}/{label}/1.jpg" for label in "01"]
            put_list(tmp_path / file.format(site=site, split=split), names)
    dataset = load_dataset(tmp_path)
    assert placed(dataset) == {(site, split): 2 for site in SITES for split in ("train", "test")}
    parts = split_dataset(dataset, unseen=["east"]).parts
    assert {example.name.split("/")[0] for example in parts["train"]} == {"north", "west"}


def test_one_of_vlcs_lists_alone(tmp_path):
    file = put_list(tmp_path / "east_train.txt", ["east/full/0/1.jpg", "east/full/1/1.jpg"])
    assert load_dataset(file).domains == ["east"]


def test_vlcs_full_as_a_test_list_is_for_the_unseen_domain_alone(tmp_path):
    for site in SITES:
        for split, folder in [("train", "train"), ("test", "full")]:
            put_list(tmp_path / f"{site}_{split}.txt", [f"{site}/{folder}/{c}/1.jpg" for c in "01"])
    dataset = load_dataset(tmp_path)
    tests = split_dataset(dataset, unseen=["east"]).parts["test"]
    assert not dataset.has_splits
    assert [example.name for example in tests] == ["east/full/0/1.jpg", "east/full/1/1.jpg"]


def test_a_listed_class_may_be_called_train(tmp_path):
    lines = "".join(f"{s}/{c}/1.jpg {n}\n" for s in SITES for n, c in enumerate(["axe", "train"]))
    dataset = load_dataset(put(tmp_path / "all.txt", lines))
    assert (dataset.classes, dataset.domains) == (["axe", "train"], list(SITES))
    assert not dataset.has_splits


def test_one_list_takes_its_splits_from_folders(tmp_path):
    names = [f"east/{split}/{label}/1.jpg" for split in ("train", "test") for label in "01"]
    dataset = load_dataset(put_list(tmp_path / "all.txt", names))
    assert placed(dataset) == {("east", "train"): 2, ("east", "test"): 2}


@pytest.mark.parametrize("write", [formats.write_coco, formats.write_voc, formats.write_yolo])
@pytest.mark.parametrize(
    ("folders", "domains"),
    [
        (["north/photos", "south/photos"], ["north", "south"]),
        (["north/full", "north/test", "south/full"], ["north", "south"]),
        (["north/full", "north/partial", "south/full"], ["full", "partial"]),
        (["2023/north", "2024/north"], ["north"]),
        (["north/train_images", "north/test_set"], ["north"]),
    ],
)
def test_a_holder_is_no_domain_in_any_format(tmp_path, write, folders, domains):
    write(tmp_path, [Picture(folder, "a", (40, 30), [[1, 2, 9, 9]], ["x"]) for folder in folders])
    assert load_dataset(tmp_path).domains == domains


@pytest.mark.parametrize(
    ("pattern", "has_domains"),
    [
        ("{split}/{label}/{site}_1.jpg", False),
        ("{label}/{split}/{site}_1.jpg", False),
        ("images/{split}/{label}/{site}_1.jpg", False),
        ("{split}/{label}/images/{site}_1.jpg", False),
        ("{split}_set/{label}/{site}_1.jpg", False),
        ("{split}/{site}/{label}/1.jpg", True),
        ("{site}/{split}/{label}/1.jpg", True),
        ("{site}/{label}/{split}/1.jpg", True),
    ],
)
def test_split_folders_of_a_classifier(tmp_path, pattern, has_domains):
    labels = ["cat", "dog", "train"]
    for split in ("train", "valid", "test"):
        for site in SITES:
            for label in labels:
                put_image(tmp_path / pattern.format(split=split, label=label, site=site))
    dataset = load_dataset(tmp_path, domain_pattern=None if has_domains else "^([a-z]+)_")
    assert (dataset.classes, dataset.problems) == (labels, [])
    assert placed(dataset) == {(s, split): 3 for s in SITES for split in ("train", "val", "test")}
    assert len(split_dataset(dataset).parts["test"]) == 9


def test_class_folders_within_holders_and_beside_splits(tmp_path):
    for name in ["office/amazon/images", "office/webcam/images", "plain/test", "plain/art"]:
        put_image(tmp_path / name / "mug/1.jpg")
    assert placed(load_dataset(tmp_path / "office")) == {("amazon", None): 1, ("webcam", None): 1}
    assert placed(load_dataset(tmp_path / "plain")) == {("art", None): 1, ("test", None): 1}
    for part in ("train", "crossval", "full"):
        put_image(tmp_path / "vlcs/SUN" / part / "0/1.jpg")
    dataset = load_dataset(tmp_path / "vlcs")
    assert placed(dataset) == {("SUN", "train"): 1, ("SUN", "val"): 1}
    assert_reported(dataset, "warning", "beside its domain's splits")


def test_a_subfolder_of_a_class_is_no_domain_and_roboflows_copies_are_grouped(tmp_path):
    for copy in "ab":
        put_image(tmp_path / f"train/cat/7_jpg.rf.{copy * 32}.jpg")
    put_image(tmp_path / "train/cat/more/1.jpg")
    dataset = load_dataset(tmp_path)
    assert [example.group for example in dataset.examples] == [f"{tmp_path.name}/cat/7"] * 2
    assert_reported(dataset, "error", "not at split/class/image")


@pytest.mark.parametrize("given", [".", "obj.data"])
@pytest.mark.parametrize("subsets", [("train", "valid"), ("Train", "Validation")])
def test_cvats_yolo_subsets_are_splits(tmp_path, subsets, given):
    for subset, stems in zip(subsets, ["abc", "ad"], strict=True):
        put_yolo(tmp_path / f"obj_{subset}_data", *stems)
        put(tmp_path / f"{subset}.txt", "".join(f"data/obj_{subset}_data/{s}.jpg\n" for s in stems))
    lists = "".join(f"{subset} = data/{subset}.txt\n" for subset in subsets)
    put(tmp_path / "obj.data", f"classes = 1\n{lists}names = data/obj.names\nbackup = backup/\n")
    put(tmp_path / "obj.names", "head\n")
    dataset = load_dataset(tmp_path / given)
    assert placed(dataset) == {(tmp_path.name, "train"): 3, (tmp_path.name, "val"): 2}
    assert (dataset.classes, dataset.problems) == (["head"], [])


def test_an_undivided_cvat_task_brings_no_splits(tmp_path):
    put_yolo(tmp_path / "obj_train_data", "a")
    put(tmp_path / "train.txt", "data/obj_train_data/a.jpg")
    put(tmp_path / "obj.data", "train = data/train.txt")
    assert not load_dataset(tmp_path).has_splits


def test_darknets_own_lists(tmp_path):
    put_yolo(tmp_path / "data/obj", *"abc")
    put(tmp_path / "data/train.txt", "data/obj/a.jpg\ndata/obj/gone.jpg")
    put(tmp_path / "data/test.txt", "C:\\darknet\\data\\obj\\b.jpg")
    assert [e.split for e in load_dataset(tmp_path).examples] == ["train", "test", "unlisted"]
    put(tmp_path / "data/obj.names", "head")
    put(tmp_path / "data/coco.names", "person")
    settings = "train= data/train.txt\nvalid =data/test.txt\nnames = data/obj.names"
    for given in (put(tmp_path / "cfg/obj.data", settings), tmp_path):
        dataset = load_dataset(given)
        assert [e.split for e in dataset.examples] == ["train", "val", "unlisted"]
        assert dataset.classes == ["head"]
        assert_reported(dataset, "warning", "gone.jpg is missing", "c.jpg: an image that no split")


@pytest.mark.parametrize(
    ("file", "path", "given"),
    [
        ("data.yaml", "/home/ana/datasets/wheat", "data.yaml"),
        ("data.yaml", "D:\\datasets\\wheat\\", "."),
        ("data.yaml", "wheat", "."),
        ("configs/data.yaml", "/content/wheat", "configs/data.yaml"),
        ("wheat/data.yaml", "/content/wheat", "."),
    ],
)
def test_a_yaml_file_keeps_its_splits_when_it_has_moved(tmp_path, file, path, given):
    formats.write_yolo(tmp_path / "wheat").unlink()
    splits = "train: images/north\nval: images/south"
    put(tmp_path / file, f"path: {path}\n{splits}\nnames: [épi, weed]")
    dataset = load_dataset(tmp_path / given)
    assert (formats.content(dataset), dataset.problems) == (formats.expected(), [])
    assert [example.split for example in dataset.examples] == ["train", "train", "val"]


@pytest.mark.parametrize(
    ("folder", "line"),
    [("ImageSets", "{}/a"), (".", "./JPEGImages/{0}/a.png ./Annotations/{0}/a.xml")],
)
def test_vocs_lists_outside_their_usual_folder(tmp_path, folder, line):
    formats.write_voc(tmp_path)
    put(tmp_path / folder / "train.txt", line.format("north"))
    put(tmp_path / folder / "valid.txt", line.format("south"))
    assert [e.split for e in load_dataset(tmp_path).examples] == ["train", "unlisted", "val"]


@pytest.mark.parametrize("start", ["../../old/", "projects/trial/", "trial/images/"])
def test_paths_that_were_written_from_elsewhere(tmp_path, start):
    formats.put_images(tmp_path / "trial/images", PICTURES)
    coco = formats.coco_content(PICTURES, lambda picture: start + picture.name)
    dataset = load_dataset(put(tmp_path / "trial/coco.json", json.dumps(coco)))
    assert formats.content(dataset) == formats.expected()


def test_a_manifest_in_a_folder_of_annotations(tmp_path):
    text = formats.write_manifest(tmp_path).read_text(encoding="utf-8")
    dataset = load_dataset(put(tmp_path / "annotations/boxes.csv", text))
    assert formats.content(dataset) == formats.expected()


def test_splits_that_are_given_one_by_one(tmp_path):
    files = []
    for split, picture in zip(["train", "valid"], PICTURES[::2], strict=True):
        put_image(tmp_path / split / "a.png", picture.size)
        coco = formats.coco_content([picture], lambda _: "a.png")
        files.append(put(tmp_path / split / "_annotations.coco.json", json.dumps(coco)))
    for sources in (files, [file.parent for file in files]):
        assert placed(load_dataset(sources)) == placed(load_dataset(tmp_path))


def test_a_split_folder_may_still_be_named_as_the_unseen_domain(tmp_path):
    for split in ("train", "valid", "test"):
        put_image(tmp_path / split / "cat/1.jpg")
    dataset = dataset_of(Config(dataset=str(tmp_path), unseen="test"))
    assert placed(dataset) == {("train", None): 1, ("valid", None): 1, ("test", None): 1}


def test_one_class_called_train_is_no_split(tmp_path):
    for site in SITES:
        put_image(tmp_path / site / "train/1.jpg")
    assert load_dataset(tmp_path).classes == ["train"]


def test_darknets_settings_beside_voc_are_no_second_format(tmp_path):
    formats.write_voc(tmp_path)
    put(tmp_path / "voc.data", "train = train.txt")
    assert formats.content(load_dataset(tmp_path)) == formats.expected()


def test_where_the_data_lies_does_not_change_its_domain(tmp_path):
    put_yolo(tmp_path / "data/trial/data/train", "a")
    assert load_dataset(tmp_path / "data/trial/data").domains == ["data"]


def put_classes(root, *folders):
    for folder in folders:
        for label in ("cat", "dog"):
            put_image(root / folder / label / "1.jpg")
    return root


def test_a_folder_in_one_domain_that_is_read_as_another(tmp_path):
    folders = ["east/test", "east/full", "east/extra", "west/test"]
    put_list(tmp_path / "all.txt", [f"{folder}/{c}/1.jpg" for folder in folders for c in "01"])
    assert_reported(
        load_dataset(tmp_path),
        "error",
        "'extra' is read as a domain, though it lies in the domain 'east'",
        "'full' is read as a domain, though it lies in the domain 'east'",
    )
    dataset = load_dataset(tmp_path, domain_pattern="^([^/]+)/")
    assert (dataset.domains, dataset.problems) == (["east", "west"], [])


def test_lists_that_are_named_after_a_level_above_the_domains(tmp_path):
    for site in SITES:
        names = [f"{site}/{year}/{label}/1.jpg" for year in (2023, 2024) for label in "01"]
        put_list(tmp_path / f"{site}.txt", names)
    dataset = load_dataset(tmp_path)
    assert dataset.domains == ["2023", "2024"]
    assert_reported(dataset, "warning", "the lists are named after 'east' and 'west'")


@pytest.mark.parametrize(
    "folders", [("seg_test", "seg_train"), ("eval", "train"), ("test", "train", "field")]
)
def test_domains_that_may_be_splits(tmp_path, folders):
    dataset = load_dataset(put_classes(tmp_path, *folders))
    assert dataset.domains == sorted(folders)
    assert_reported(dataset, "warning", f"{folders[0]!r} and {folders[1]!r} are read as domains")


def test_splits_in_doubled_folders_or_given_one_by_one(tmp_path):
    root = put_classes(tmp_path / "pets", "train/train", "test/test")
    assert placed(load_dataset(root)) == {("pets", "train"): 2, ("pets", "test"): 2}
    root = put_classes(tmp_path / "farm", "train", "valid")
    joined = load_dataset([root / "train", root / "valid"])
    assert placed(joined) == {("farm", "train"): 2, ("farm", "val"): 2}


@pytest.mark.parametrize("sites", [["east", "west"], ["."]])
def test_folders_of_classes_are_no_domains_beside_tags(tmp_path, sites):
    names = [Path(site, label, "1.jpg") for site in sites for label in ("ripe", "green")]
    images = [f'<image name="{name}"><tag label="{name.parent.name}"/></image>' for name in names]
    for name in names:
        put_image(tmp_path / "images" / name)
    put(tmp_path / "annotations.xml", f"<annotations>{''.join(images)}</annotations>")
    assert load_dataset(tmp_path).domains == (sites if sites[1:] else [tmp_path.name])


def test_a_run_whose_domains_were_read_otherwise_hears_why():
    config = Config(dataset="vlcs", unseen="east", split_rule=1)  # As a released run is read.
    fields = {"dataset": "vlcs", "task": "classification", "inputs": "images", "checksums": {}}
    before, now = (
        Recorded(**fields, classes=["0"], source_domains=domains, data_fingerprint=domains[0])
        for domains in (["full", "west"], ["west"])
    )
    said = " ".join(changes((config, before), (config, now)))
    assert "were full, west, and are read as west" in said
