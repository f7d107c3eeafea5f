"""Boxes in another format or for another size come out right, or stop every command."""

import json

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.cli import main
from tests.data import formats
from tests.data.formats import Picture, content, expected, messages, put, put_image

SIZE = (400, 300)
SIZE_FORMATS = [formats.write_coco, formats.write_voc, formats.write_box_csv, formats.write_labelme]


def scene(sides=(10, 90), count=8, boxes=6):
    """Three sites, whose objects lie anywhere in the picture."""
    rng = np.random.default_rng(0)
    pictures = []
    for domain in ("east", "north", "west"):
        for number in range(count):
            extents = rng.integers(*sides, (boxes, 2)) // 2 * 2
            starts = rng.integers(-20, SIZE - extents + 20).clip(0, SIZE - extents) // 2 * 2
            corners = np.hstack([starts, starts + extents]).tolist()
            pictures.append(Picture(domain, f"p{number}", SIZE, corners, ["head"] * boxes))
    return pictures


def miswritten(pictures, change, domain=None):
    return [
        p._replace(boxes=[list(change(*box)) for box in p.boxes])
        if domain in (None, p.domain)
        else p
        for p in pictures
    ]


def xywh(left, top, right, bottom):
    return left, top, right - left, bottom - top


def centred(left, top, right, bottom):
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


def fractions(*box):
    return [value / side for value, side in zip(box, SIZE * 2, strict=True)]


def yolo(*box):
    return fractions(*centred(*box))


def errors(path):
    return " ".join(messages(dg.load_dataset(path), "error"))


@pytest.mark.parametrize("domain", [None, "north"])
@pytest.mark.parametrize("change", [xywh, centred, fractions, yolo])
@pytest.mark.parametrize("write", [formats.write_manifest, formats.write_voc])
def test_the_one_reading_that_fits_is_taken(tmp_path, write, change, domain):
    write(tmp_path, miswritten(scene(), change, domain))
    dataset = dg.load_dataset(tmp_path)
    assert (content(dataset), messages(dataset, "error")) == (expected(scene()), [])
    assert content(dg.load_dataset(dataset)) == expected(scene())


@pytest.mark.parametrize("write", [formats.write_coco, formats.write_labelme])
def test_fractions_in_other_formats(tmp_path, write):
    write(tmp_path, miswritten(scene(), fractions))
    assert content(dg.load_dataset(tmp_path)) == expected(scene())


@pytest.mark.parametrize("domain", [None, "north"])
@pytest.mark.parametrize(
    ("write", "change", "cause"),
    [
        (formats.write_manifest, lambda a, b, c, d: (b, a, d, c), "y before x"),
        (formats.write_manifest, lambda a, b, c, d: (a, c, b, d), "another order"),
        (formats.write_manifest, lambda a, b, c, d: (a, b, a, b), "without area"),
        (formats.write_manifest, lambda *box: [2 * v for v in box], "another size"),
        (formats.write_manifest, lambda *box: [v / 2 for v in box], "top left"),
        (formats.write_voc, lambda *box: [100 * v for v in fractions(*box)], "percentages"),
        (formats.write_coco, lambda a, b, c, d: (a, b, a + c, b + d), "are x1 y1 x2 y2"),
        (
            formats.write_coco,
            lambda a, b, c, d: ((a + c) / 2, (b + d) / 2, 1.5 * c - a / 2, 1.5 * d - b / 2),
            "centre",
        ),
        (
            formats.write_yolo,
            lambda a, b, c, d: (1.5 * a - c / 2, 1.5 * b - d / 2, (a + c) / 2, (b + d) / 2),
            "are x y width",
        ),
    ],
)
def test_any_other_fault_stops_and_names_its_domain(tmp_path, write, change, cause, domain):
    write(tmp_path, miswritten(scene(), change, domain))
    said = errors(tmp_path)
    assert cause in said and ("east" in said) == (domain is None)


@pytest.mark.parametrize("size", [(256, 140), (4000, 3000)])
def test_percentages_in_a_few_images_of_any_shape(tmp_path, size):
    percent = miswritten(scene(count=2, boxes=3), lambda *box: [100 * v for v in fractions(*box)])
    pictures = [picture._replace(size=size) for picture in percent]
    assert "percentages" in errors(formats.write_manifest(tmp_path, pictures))


def test_widths_that_never_come_out_reversed(tmp_path):
    formats.write_manifest(tmp_path, miswritten(scene(sides=(210, 280)), xywh))
    assert "give a width and height for x2 and y2" in errors(tmp_path)


def test_too_few_boxes_to_be_sure_of_stop_check_and_scoring(tmp_path, capsys):
    file = str(formats.write_manifest(tmp_path, miswritten(scene(count=2, boxes=2), xywh)))
    found = put(tmp_path / "found/p.csv", "image_name,PredString\neast/p0.png,0.9 1 1 9 9")
    assert main(["check", "--dataset", file, "--sheets", "none"]) == 2
    assert main(["evaluate", "--dataset", file, "--predictions", str(found)]) == 2
    assert "reversed" in capsys.readouterr().err


def test_a_few_odd_boxes_and_boxes_past_every_edge_are_kept(tmp_path):
    pictures = miswritten(scene(), lambda a, b, c, d: (a - 8, b - 8, c + 8, d + 8))
    odd = [[50, 50, 20, 20], [0.1, 0.1, 0.5, 0.5], [500, 9, 520, 30], [9, 9, 9, 20]]
    for picture, box in zip(pictures[::6], odd, strict=True):
        picture.boxes[0] = box
    dataset = dg.load_dataset(formats.write_manifest(tmp_path, pictures))
    assert (content(dataset), dataset.problems) == (expected(pictures), [])


@pytest.mark.parametrize("name", ["wheat_fields", "peopleart", "peopleart_voc", "globalwheat_v1.1"])
@pytest.mark.slow
def test_real_boxes_need_no_repair(real_data, name):
    assert not dg.load_dataset(real_data(name)).problems


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize("drawn_on_it", [True, False])
@pytest.mark.parametrize("write", SIZE_FORMATS)
def test_the_boxes_show_whether_a_stated_size_is_theirs(tmp_path, write, factor, drawn_on_it):
    stated = [p._replace(size=(int(400 * factor), int(300 * factor))) for p in scene(count=2)]
    write(
        tmp_path, miswritten(stated, lambda *box: [v * (factor if drawn_on_it else 1) for v in box])
    )
    for image in tmp_path.rglob("*.png"):
        put_image(image, SIZE)
    dataset = dg.load_dataset(tmp_path)
    assert (content(dataset), messages(dataset, "error")) == (expected(scene(count=2)), [])


@pytest.mark.parametrize("size", [(300, 400), (640, 640)])
@pytest.mark.parametrize("write", SIZE_FORMATS)
def test_boxes_for_a_copy_of_another_shape_stop(tmp_path, write, size):
    write(tmp_path, scene(count=3))
    for image in tmp_path.rglob("north/*.png"):
        put_image(image, size)
    assert "the annotation is for 400 x 300 pixels" in errors(tmp_path)


def test_label_studios_percentages_of_a_turned_image_stop(tmp_path):
    formats.write_label_studio(tmp_path, scene(count=2))
    for image in tmp_path.rglob("*.png"):
        put_image(image, SIZE[::-1])
    assert "EXIF" in errors(tmp_path)


@pytest.mark.parametrize("write", [formats.write_manifest, formats.write_yolo, *SIZE_FORMATS])
def test_zeros_mark_an_image_without_objects(tmp_path, write):
    sound = Picture("east", "a", SIZE, [[4, 6, 20, 30]], ["head"])
    write(tmp_path, [sound, Picture("east", "b", SIZE, [[0, 0, 0, 0]], ["nothing"])])
    dataset = dg.load_dataset(tmp_path)
    assert content(dataset) == expected([sound, Picture("east", "b", SIZE, [], [])])


def test_marks_need_no_class_and_an_outline_is_no_mark(tmp_path):
    rows = "image,xmin,ymin,xmax,ymax,label\na,1,2,3,4,head\nb,0,0,0,0,\nc,-1,-1,-1,-1,none"
    dataset = dg.load_dataset(put(tmp_path / "boxes.csv", rows))
    assert [example.box_labels for example in dataset.examples] == [("head",), (), ()]
    coco = formats.coco_content([Picture("east", "b", SIZE, [[0, 0, 0, 0]], ["head"])])
    coco["annotations"][0]["segmentation"] = [[1, 1, 9, 1, 5, 9]]
    assert "there is an outline" in errors(put(tmp_path / "coco.json", json.dumps(coco)))


def test_boxes_that_are_all_listed_twice_count_once(tmp_path):
    doubled = [p._replace(boxes=p.boxes * 2, labels=p.labels * 2) for p in scene(count=2)]
    dataset = dg.load_dataset(formats.write_box_csv(tmp_path, doubled))
    assert content(dataset) == expected(scene(count=2))
