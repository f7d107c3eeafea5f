"""Points as labels: the CSV, other tools' files, and their faults."""

import pytest

import dg_keras as dg
from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.data.samples import put

TABLE = """image_name,x,y,label,domain
a.png,10.5,12,seal,north
b.png,,,,north
a.png,30,20,pup,north
c.png,5,6,seal,south
"""
DOTS = {"a.png": [("seal", 10.5, 12), ("pup", 30, 20)], "b.png": [], "c.png": [("seal", 5, 6)]}


@pytest.fixture
def folder(tmp_path):
    for name in DOTS:
        put(tmp_path / name)
    return tmp_path


def dots(dataset):
    assert not [problem for problem in dataset.problems if problem.severity == "error"]
    assert dataset.task == "detection" and dataset.has_points
    assert all(example.boxes is None and example.file.exists() for example in dataset.examples)
    return {
        e.file.name: [(label, *at) for label, at in zip(e.box_labels, e.points, strict=True)]
        for e in dataset.examples
    }


def errors(dataset):
    return "\n".join(map(str, dg.check(dataset, sheets="none").errors))


@pytest.mark.parametrize("given", ["points.csv", "."])
def test_a_table_gives_points_and_no_boxes(folder, given):
    put(folder / "points.csv", TABLE)
    dataset = load_dataset(folder / given)
    assert dots(dataset) == DOTS
    assert [example.domain for example in dataset.examples] == ["north", "north", "south"]


def test_a_table_needs_only_names_and_places(folder):
    dataset = load_dataset(put(folder / "few.csv", "image_name,x,y\na.png,1,2\nc.png,3,4\n"))
    assert dots(dataset) == {"a.png": [("object", 1, 2)], "c.png": [("object", 3, 4)]}


def test_a_table_of_empty_images_still_holds_points(folder):
    table = put(folder / "none.csv", "image_name,x,y,label\na.png,,,\nb.png,NA,NA,\n")
    assert dots(load_dataset(table)) == {"a.png": [], "b.png": []}


def test_half_a_point_is_an_error(folder):
    table = put(folder / "points.csv", TABLE.replace("30,20", "30,"))
    assert "row 4: 'y' is missing" in errors(table)


def test_a_manifest_with_the_places_of_its_photos_is_still_classified(folder):
    rows = "image_name,label,domain,x,y\na.png,rust,north,3,4\nb.png,healthy,north,5,6\n"
    dataset = load_dataset(put(folder / "manifest.csv", rows))
    assert dataset.task == "classification"
    assert dataset.examples[0].fields == {"x": "3", "y": "4"}


def test_boxes_by_their_corner_and_size_are_not_taken_for_points(folder):
    table = put(folder / "boxes.csv", "image_name,x,y,w,h\na.png,1,2,9,9\na.png,5,5,9,9\n")
    with pytest.raises(UserError):
        load_dataset(table)


def test_points_do_not_join_boxes(folder):
    boxes = put(folder / "boxes.csv", "filename,xmin,ymin,xmax,ymax\nb.png,1,2,9,9\n")
    with pytest.raises(UserError, match=r"points, on images.*cannot be joined"):
        load_dataset([put(folder / "points.csv", TABLE), boxes])


def test_check_counts_points_and_draws_them(folder, tmp_path_factory):
    found = dg.check(put(folder / "points.csv", TABLE), sheets=tmp_path_factory.mktemp("sheets"))
    assert "3 examples, 3 points, 2 domains, 1 empty image" in repr(found)
    assert not found.errors and len(found["sheets"]) == 2
