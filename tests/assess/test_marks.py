"""Dots and boxes, as a page saves them, read as hand counts."""

import pytest

from dg_keras.assess.detector import Counts
from dg_keras.errors import UserError
from dg_keras.runs.seen_images import checksum_of
from tests.assess.test_hand_check import write

NAMED = {name: name.encode() for name in ("a.jpg", "june/a.jpg", "june/b.jpg")}
POINTS = "image_name,x,y,label,domain,checksum"


def row(name, *cells, folder="/home/site/"):
    return folder + name, *cells, "site", checksum_of(NAMED[name])


def read(tmp_path, header, rows, classes=("ear", "weed"), named=NAMED):
    return Counts(classes).read(write(tmp_path / "saved.csv", header, rows), named)


@pytest.mark.parametrize("folder", ["/home/site/", "C:\\Site\\", ""])
@pytest.mark.parametrize(
    ("columns", "place"), [("x,y", (1, 2)), ("xmin,ymin,xmax,ymax", (1, 2, 3, 4))]
)
def test_each_images_marks_are_counted_by_class(columns, place, folder, tmp_path):
    marks = [
        ("june/a.jpg", "ear"),
        ("a.jpg", "Weed"),
        ("june/a.jpg", "ear"),
        ("june/a.jpg", "weed"),
    ]
    rows = [row(name, *place, label, folder=folder) for name, label in marks]
    rows.append(row("june/b.jpg", *[""] * len(place), "", folder=folder))
    sheet = read(tmp_path, POINTS.replace("x,y", columns), rows)
    counts = {name: list(answer.values()) for name, answer in sheet.answers.items()}
    assert counts == {"june/a.jpg": [3, 2, 1], "a.jpg": [1, 0, 1], "june/b.jpg": [0, 0, 0]}
    assert sheet.are_marks and sheet.has_checksums and not sheet.warnings


def test_points_without_classes_give_the_total_alone(tmp_path):
    assert read(tmp_path, "image_name,x,y", [("a.jpg", 1, 2)] * 2).answers == {
        "a.jpg": {"count": 2}
    }


def test_a_second_class_is_not_counted_as_the_models_only_one(tmp_path):
    rows = [row("a.jpg", 1, 2, "ear"), row("a.jpg", 3, 4, "weed")]
    assert read(tmp_path, POINTS, rows[1:], ["ear"]).answers == {"a.jpg": {"count": 1}}
    with pytest.raises(UserError, match=r"row 3: .*'weed'"):
        read(tmp_path, POINTS, rows, ["ear"])


def test_a_sheet_that_notes_where_each_photo_was_taken_is_still_a_sheet(tmp_path):
    sheet = read(tmp_path, "image_name,count,x,y", [("a.jpg", 9, 1, 2)])
    assert sheet.answers == {"a.jpg": {"count": 9}}


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ((1, "", "ear"), "'y' is empty"),
        ((1, "two", "ear"), "not a number"),
        ((1, 2, "eat"), "class"),
    ],
)
def test_a_bad_mark_is_refused_by_its_row(cells, cause, tmp_path):
    with pytest.raises(UserError, match=f"row 3: .*{cause}"):
        read(tmp_path, POINTS, [row("a.jpg", 1, 2, "ear"), row("a.jpg", *cells)])


def test_another_sites_marks_are_refused(tmp_path):
    with pytest.raises(UserError, match="another site's"):
        read(tmp_path, POINTS, [row("june/b.jpg", 1, 2, "ear")], named={"june/b.jpg": b"other"})
