import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.tasks import task_named

HEADER = "image_name,label,score,x1,y1,x2,y2\n"
CLEAN = HEADER + "a.png,head,0.75,1,2,30.5,40\nb.png,,,,,,\na.png,weed,0.25,5,6,7,8\n"


def plain(predictions):
    return {
        name: (p.labels, p.scores.tolist(), None if p.boxes is None else p.boxes.tolist())
        for name, p in predictions.items()
    }


def read(tmp_path, content, task="detection"):
    path = tmp_path / "predictions.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return plain(task_named(task).read_predictions(path))


def test_the_file_has_a_row_per_box_and_each_image_once(tmp_path):
    found = Prediction(("head",), np.array([0.1]), np.array([[1, 2, 3.5, 4]]))
    nothing = Prediction((), np.zeros(0), np.zeros((0, 4)))
    path = tmp_path / "new" / "out.csv"
    task_named("detection").write_predictions(
        path, [("a.png", found), ("b.png", nothing), ("a.png", found)]
    )
    assert path.read_text() == HEADER + "a.png,head,0.1,1.0,2.0,3.5,4.0\nb.png,,,,,,\n"


def test_a_failure_while_predicting_keeps_the_old_file(tmp_path):
    def failing():
        yield "a.png", Prediction(("dog",), np.array([1]))
        raise KeyboardInterrupt

    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        task_named("classification").write_predictions(path, failing())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


coordinate = st.floats(-8192, 8192, width=32)
names = st.text("=+-@' ,;\"aé\\/", max_size=4).map(lambda start: start + "x.png")
detections = st.lists(st.tuples(names, st.floats(0, 1, width=32), *[coordinate] * 4), max_size=4)


@given(st.dictionaries(names, detections, max_size=4))
def test_names_and_float32_values_read_back_exactly(tmp_path_factory, images):
    predictions = {"edge": Prediction(("a",), np.float32([0.50000006]), np.zeros((1, 4)))}
    for name, rows in images.items():
        corners = np.sort(np.float32([row[2:] for row in rows]).reshape(-1, 2, 2), axis=1)
        labels = tuple(row[0] for row in rows)
        predictions[name] = Prediction(labels, np.float32([row[1] for row in rows]), corners)
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    task_named("detection").write_predictions(path, predictions.items())
    assert plain(task_named("detection").read_predictions(path)) == plain(predictions)


def test_names_cannot_run_as_formulas(tmp_path):
    written = {
        name: Prediction(("@risk",), np.array([1])) for name in ["=1+1.jpg", "-a.png", "'90s.png"]
    }
    path = tmp_path / "out.csv"
    task_named("classification").write_predictions(path, written.items())
    rows = list(csv.reader(path.read_text().splitlines()))[1:]
    assert [row[0] for row in rows] == ["'=1+1.jpg", "'-a.png", "'90s.png"]
    assert rows[0][1] == "'@risk"
    assert plain(task_named("classification").read_predictions(path)) == plain(written)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", " ; ").replace(".75", ",75").replace(".5", ",5"),
        "Run 3\n" + CLEAN.replace(HEADER, HEADER.upper()),
        CLEAN.replace(",,,,,,", ",NA" * 6),
    ],
)
def test_everyday_forms_read_alike(tmp_path, content):
    assert read(tmp_path, content) == {
        "a.png": (("head", "weed"), [0.75, 0.25], [[1, 2, 30.5, 40], [5, 6, 7, 8]]),
        "b.png": ((), [], []),
    }


def test_columns_that_scoring_does_not_need_may_be_absent(tmp_path):
    assert read(tmp_path, "image_name,label\na,dog\n", "classification") == {
        "a": (("dog",), [1], None)
    }
    assert read(tmp_path, "image_name,score,x1,y1,x2,y2\na,1,0,0,2,2\n") == {
        "a": (("",), [1], [[0, 0, 2, 2]])
    }


def test_all_bad_rows_are_named_at_once(tmp_path):
    bad = {
        "a,head,nan,1,2,3,4": "score: 'nan' is not a number",
        "a,head,0.9,1,2,3,": "y2: '' is not a number",
        "a,head,90,1,2,3,4": "the score is 90",
        "a,head,0.9,10,20,3,4": "the box is reversed",
        ",head,0.9,1,2,3,4": "'image_name' is empty",
        "a,head,0.9,1,2,3,4,5": "8 cells",
    }
    with pytest.raises(UserError) as caught:
        read(tmp_path, HEADER + "\n".join(bad))
    for row, message in enumerate(bad.values(), start=2):
        assert f"predictions.csv, row {row}: {message}" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "task", "message"),
    [
        ("image_name,label\na,dog\na,cat\n", "classification", "row 3: an earlier row"),
        (CLEAN, "classification", "row 2: this row has a box"),
        ("image_name,label,score\na,dog,1\n", "detection", "lacks 'x1'"),
        pytest.param(HEADER + "a,b,1,1,1,2,2\n" * 10_005, "detection", "limit", id="too many"),
    ],
)
def test_files_that_cannot_be_scored_say_why(tmp_path, content, task, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, task)
