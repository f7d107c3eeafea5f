import numpy as np
import pytest

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.errors import UserError
from tests.data import formats
from tests.data.formats import PICTURES, assert_reported
from tests.data.samples import image_folders, put


def names(examples):
    return [example.name for example in examples]


def test_classes_are_matched_by_name_whatever_their_numbers(tmp_path):
    sources = [
        formats.write_yolo(tmp_path / "a", PICTURES[:2]),
        formats.write_coco(tmp_path / "b", PICTURES[2:]),
    ]
    dataset = load_dataset(sources)
    assert (formats.content(dataset), dataset.problems) == (formats.expected(), [])
    assert names(dataset.examples) == ["images/north/a.png", "images/north/b.png", "south/a.png"]
    assert names(load_dataset(sources[1:]).examples) == ["south/a.png"]


def test_shared_names_are_told_apart_in_any_order_and_patterns_do_not_see_it(tmp_path):
    sources = [image_folders(tmp_path / y / "trial", ["north"], ["cat"], 1) for y in ("23", "24")]
    for order in (sources, sources[::-1]):
        dataset = load_dataset(tuple(order), domain_pattern="^([^/]+)/")
        assert {(e.name, e.domain, e.source) for e in dataset.examples} == {
            (f"{year}/trial/north/cat/0.png", "north", tmp_path / year / "trial/north/cat/0.png")
            for year in ("23", "24")
        }
    assert load_dataset(sources, domain_field="dataset").domains == ["23/trial", "24/trial"]
    table = put(tmp_path / "side.csv", "image,domain\n0.png,east")
    assert_reported(load_dataset(sources, side_csv=table), "error", "fits both")


def test_data_without_splits_is_trained_on_beside_data_with_them(tmp_path):
    split = put(tmp_path / "a.csv", "image_name,domain,label,split\n1,n,ox,train\n2,s,ox,test")
    plain = put(tmp_path / "b.csv", "image_name,domain,label\n3,n,Ox")
    dataset = load_dataset([split, plain])
    parts = split_dataset(dataset).parts
    assert (names(parts["train"]), names(parts["test"])) == (["1", "3"], ["2"])
    assert (dataset.classes, dataset.notes[0][:18]) == (["ox"], "b brings no splits")


def test_a_domains_own_test_list_gains_the_other_data_sets_images(tmp_path):
    for domain in ("art", "photo"):
        for part in ("train", "test"):
            put(tmp_path / f"lists/{domain}_{part}.txt", f"{domain}/dog/1.png 0")
    more = image_folders(tmp_path / "more", ["Photo"], ["Dog"], 2)
    tests = split_dataset(load_dataset([tmp_path / "lists", more]), unseen=["photo"]).parts["test"]
    assert names(tests) == ["photo/dog/1.png", "Photo/Dog/0.png", "Photo/Dog/1.png"]
    assert len({(example.domain, example.label) for example in tests}) == 1


def test_what_cannot_be_joined(tmp_path):
    boxes = formats.write_manifest(tmp_path / "boxes")
    (tmp_path / "link").symlink_to(boxes.parent)
    photos = image_folders(tmp_path / "photos", count=1)
    vectors = DomainDataset("v", "classification", [Example("a", "n", np.ones(3), "cat")])
    for sources, cause in [
        ([boxes, photos], r"\(detection, on images\) and .*\(classification"),
        ([photos, vectors], "on 3 features"),
        ([boxes, tmp_path / "link"], "the same images"),
        ([vectors, vectors], "the same images"),
        ([], "empty"),
        ([photos, 7], "not int"),
    ]:
        with pytest.raises(UserError, match=cause):
            load_dataset(sources)


def test_an_object_is_checked_as_a_readers_result_is(tmp_path):
    examples = [Example("a", 7, str(tmp_path / "a.png"), label=1), Example("b", "n", "b.png")]
    own = DomainDataset("own", "classification", examples)
    alone = load_dataset(own)
    assert [(e.domain, e.label, e.source) for e in alone.examples] == [
        ("7", "1", tmp_path / "a.png")
    ]
    assert_reported(alone, "error", "own, example 2: 'label'")
    joined = load_dataset([own, image_folders(tmp_path / "pets", count=1)])
    assert (joined.name, len(joined)) == ("own+pets", 7)
    assert_reported(joined, "error", "own, example 2", "own (with '1') shares none with the other")
