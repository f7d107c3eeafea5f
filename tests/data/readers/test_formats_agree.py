import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dg_keras.data.io.layout import named_by_file
from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.data import formats
from tests.data.formats import PICTURES, Picture, content, expected

WRITERS = [formats.write_manifest, formats.write_coco, formats.write_voc, formats.write_yolo]
WRITERS += [formats.write_box_csv, formats.write_labelme, formats.write_label_studio]


@st.composite
def pictures(draw):
    drawn = []
    for index in range(draw(st.integers(1, 3))):
        size = draw(st.sampled_from([(7, 9), (640, 3), (5, 4000), (6000, 11)]))
        boxes = []
        for _ in range(draw(st.integers(0 if index else 1, 3))):
            # Boxes run past the edges, but each shows some of its image, and none repeats.
            starts = [draw(st.integers(-100, side * 100 - 100)) for side in size]
            ends = [
                draw(st.integers(max(start + 1, 220), side * 100 + 100))
                for start, side in zip(starts, size, strict=True)
            ]
            if (box := [value / 100 for value in (*starts, *ends)]) not in boxes:
                boxes.append(box)
        labels = [draw(st.sampled_from(["head", "wild oat", "épi"])) for _ in boxes]
        domain = draw(st.sampled_from(["north", "Liège 2"]))
        drawn.append(Picture(domain, f"plot {index}.v2", size, boxes, labels))
    return drawn


@settings(max_examples=20)
@given(pictures())
def test_the_same_boxes_load_identically_from_every_format(tmp_path_factory, pictures):
    for write in WRITERS:
        root = tmp_path_factory.mktemp("format")
        for path in (write(root, pictures), root):
            dataset = load_dataset(path)
            assert (dataset.task, list(dataset.problems)) == ("detection", [])
            assert content(dataset) == expected(pictures)
    # Kaggle's format has one class, and no way to list an image without boxes.
    wheat = [
        p._replace(stem=p.domain + p.stem, labels=["wheat_head"] * len(p.boxes))
        for p in pictures
        if p.boxes
    ]
    file = formats.write_kaggle(tmp_path_factory.mktemp("format"), pictures)
    assert content(load_dataset(file)) == expected(wheat)


FORMS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "empty rows": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "padded rows": lambda text: text.replace("\n", "  \n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("write", [*WRITERS[1:], formats.write_kaggle])
def test_everyday_forms_read_as_the_clean_file_does(tmp_path, write, form):
    write(tmp_path)
    clean = load_dataset(tmp_path)
    for file in tmp_path.rglob("*.*"):
        if file.suffix != ".png":
            file.write_bytes(FORMS[form](file.read_text(encoding="utf-8")))
    saved = load_dataset(tmp_path)
    assert (content(saved), saved.problems) == (content(clean), clean.problems)


@pytest.mark.parametrize("write", WRITERS[1:])
def test_boxes_are_in_the_pixels_of_the_upright_image(tmp_path, write):
    write(tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    image = next(tmp_path.rglob("south/a.png"))
    formats.put_image(image, PICTURES[2].size[::-1], format="JPEG", exif=exif)
    dataset = load_dataset(tmp_path)
    assert (content(dataset), list(dataset.problems)) == (expected(), [])


@pytest.mark.parametrize("write", [formats.write_coco, formats.write_voc])
@pytest.mark.parametrize(("size", "cause"), [((50, 30), "EXIF"), ((60, 100), "shows as 60 x 100")])
def test_one_odd_stated_size_is_a_warning(tmp_path, write, size, cause):
    write(tmp_path)
    formats.put_image(next(tmp_path.rglob("south/a.png")), size)
    formats.assert_reported(load_dataset(tmp_path), "warning", cause)


@pytest.mark.parametrize("write", [formats.write_coco, formats.write_voc, formats.write_kaggle])
def test_annotations_load_without_their_images(tmp_path, write):
    write(tmp_path)
    with_images = load_dataset(tmp_path)
    for image in tmp_path.rglob("*.png"):
        image.unlink()
    assert [(e.name, e.domain, e.boxes.tolist()) for e in load_dataset(tmp_path).examples] == [
        (e.name, e.domain, e.boxes.tolist()) for e in with_images.examples
    ]


@pytest.mark.parametrize("write", [*WRITERS[1:], formats.write_kaggle])
def test_too_many_boxes_are_refused(tmp_path, write, monkeypatch):
    monkeypatch.setattr("dg_keras.data.io.limits.MAX_BOXES_PER_IMAGE", 1)
    formats.assert_reported(load_dataset(write(tmp_path)), "error", "2 boxes is over the limit")


def test_a_folder_in_two_formats_is_refused_with_a_way_out(tmp_path):
    coco, yolo = formats.write_coco(tmp_path), formats.write_yolo(tmp_path)
    with pytest.raises(UserError, match=r"COCO JSON \(.*instances.json\) and YOLO"):
        load_dataset(tmp_path)
    for path in (coco, yolo, tmp_path / "labels"):
        assert content(load_dataset(path)) == expected()


def test_notes_among_class_folders_are_not_annotations(tmp_path):
    formats.put_image(tmp_path / "photo/dog/1.png")
    formats.put(tmp_path / "photo/dog/1.txt", "A dog, 3 years old")
    formats.put(tmp_path / "about.json", '{"images": 1}')
    formats.put(tmp_path / "about.xml", "<about/>")
    assert load_dataset(tmp_path).classes == ["dog"]


@pytest.mark.parametrize(
    ("name", "domain", "split"),
    [
        ("art_painting_crossval_kfold.txt", "art_painting", "val"),
        ("annotations/instances_train2017.json", "", "train"),
        ("north/valid/_annotations.coco.json", "north", "val"),
        ("test_site.json", "test_site", None),
        ("Field 2 - TEST.json", "Field 2", "test"),
    ],
)
def test_a_files_name_gives_its_domain_and_split(tmp_path, name, domain, split):
    assert named_by_file(tmp_path / name, tmp_path) == (domain, split)


def test_readers_import_no_tensorflow():
    code = (
        "import sys, dg_keras.data.loading; sys.exit(any('tensorflow' in m for m in sys.modules))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
