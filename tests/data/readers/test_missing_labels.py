"""A few images or shapes without labels are a warning. Many stop the command."""

import json

import pytest

from dg_keras.data.loading import load_dataset
from tests.data import formats
from tests.data.formats import Picture, messages, put, put_image

PICTURES = [
    Picture(domain, f"p{number}", (40, 30), [[1, 2, 9, 9]], ["head"])
    for domain in ("east", "north", "west")
    for number in range(10)
]
PER_IMAGE = [
    (formats.write_yolo, "txt"),
    (formats.write_voc, "xml"),
    (formats.write_labelme, "json"),
]


def errors(path):
    return " ".join(messages(load_dataset(path), "error"))


@pytest.mark.parametrize(("write", "suffix"), PER_IMAGE)
@pytest.mark.parametrize(
    ("lost", "stops"), [("p[0-5]", True), ("north/p[0-5]", True), ("north/*", True), ("p0", False)]
)
def test_lost_label_files(tmp_path, write, suffix, lost, stops):
    write(tmp_path, PICTURES)
    for file in tmp_path.rglob(f"{lost}.{suffix}"):
        file.unlink()
    assert ("Restore" in errors(tmp_path)) == stops


@pytest.mark.parametrize("folder", ["images", "labels"])
def test_empty_files_say_that_images_are_backgrounds(tmp_path, folder):
    formats.write_yolo(tmp_path, PICTURES)
    for number in range(20):
        put_image(tmp_path / f"images/east/soil{number}.png")
    assert "an empty .txt" in errors(tmp_path)
    for number in range(20):
        put(tmp_path / f"{folder}/east/soil{number}.txt", "")
    dataset = load_dataset(tmp_path)
    assert (len(dataset), dataset.problems) == (50, [])


@pytest.mark.parametrize(
    ("name", "stops"),
    [("backgrounds/", False), ("east/Negative_", False), ("east/bg", False), ("east/bgr", True)],
)
def test_images_that_are_named_as_backgrounds_need_no_files(tmp_path, name, stops):
    formats.write_yolo(root := tmp_path / "background", PICTURES)
    for number in range(20):
        put_image(root / f"images/{name}{number}.png")
    assert (len(load_dataset(root)), bool(errors(root))) == (50, stops)


def test_a_name_that_labelled_images_have_too_marks_no_background(tmp_path):
    formats.write_yolo(tmp_path, [p._replace(domain=f"bg_{p.domain}") for p in PICTURES])
    for file in tmp_path.rglob("p[0-5].txt"):
        file.unlink()
    assert "Restore" in errors(tmp_path)


@pytest.mark.parametrize("write", [formats.write_voc, formats.write_coco, formats.write_labelme])
@pytest.mark.parametrize("folder", ["test", "masks", "unlabelled"])
def test_a_folder_that_is_not_meant_to_have_labels(tmp_path, write, folder):
    write(tmp_path, PICTURES)
    for number in range(40):
        put_image(tmp_path / folder / f"other{number}.png")
    assert (len(load_dataset(tmp_path)), errors(tmp_path)) == (30, "")


@pytest.mark.parametrize(("label", "stops"), [("head", True), ("tip", False)])
def test_points_are_objects_or_landmarks(tmp_path, label, stops):
    formats.write_labelme(tmp_path, PICTURES)
    for file in tmp_path.rglob("north/*.json"):
        record = json.loads(file.read_text())
        record["shapes"].append({"label": label, "points": [[3, 3]], "shape_type": "point"})
        put(file, json.dumps(record))
    assert ("make them boxes" in errors(tmp_path)) == stops


def test_a_site_that_is_all_crowds(tmp_path):
    file = formats.write_coco(tmp_path, PICTURES)
    coco = json.loads(file.read_text())
    for annotation in coco["annotations"][10:20]:
        annotation["iscrowd"] = 1
    assert "iscrowd gives no box" in errors(put(file, json.dumps(coco)))
