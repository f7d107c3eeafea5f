import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.metrics.pairing import coverage_warnings, match_names
from dg_keras.tasks import task_named

LEFT, RIGHT = [0, 0, 10, 10], [20, 0, 30, 10]


def labelled(name, domain, label):
    return Example(name, domain, Path(name), label=label)


def boxed(name, domain, boxes, labels=None):
    labels = labels or ("head",) * len(boxes)
    return Example(name, domain, Path(name), None, np.array(boxes, float).reshape(-1, 4), labels)


def says(label):
    return Prediction((label,), np.array([0.9]))


def finds(boxes, labels=None):
    return Prediction(labels or ("head",) * len(boxes), np.full(len(boxes), 0.9), np.array(boxes))


def test_domains_weigh_equally_whatever_their_size():
    examples = [labelled(f"{i}", "photo", label) for i, label in enumerate("aaab")]
    examples.append(labelled("4", "sketch", "never_trained_on"))
    scored = task_named("classification").score_split(
        examples, {f"{i}": says("a") for i in range(5)}, "ab"
    )
    assert scored.pop("classes").keys() == {"a", "b", "never_trained_on"}
    # Only a is ever said: 3 of its 5 answers are right, and 3 of the 4 among the photos.
    f1 = [part["metrics"].pop("macro_f1") for part in (scored, *scored["domains"].values())]
    assert f1 == pytest.approx([6 / 8 / 3, 6 / 7 / 2, 0])
    assert scored == {
        "mean": 0.375,
        "worst": 0,
        "metrics": {"pooled_accuracy": 0.6, "balanced_accuracy": pytest.approx(1 / 3)},
        "domains": {
            "photo": {"value": 0.75, "count": 4, "metrics": {"balanced_accuracy": 0.5}},
            "sketch": {"value": 0, "count": 1, "metrics": {"balanced_accuracy": 0}},
        },
    }
    assert task_named("classification").metric == "accuracy"


@given(st.lists(st.tuples(*map(st.sampled_from, ["xyz", "abc", "abd-"])), min_size=1))
def test_accuracy_equals_a_naive_count(rows):
    examples = [labelled(f"{i}", domain, label) for i, (domain, label, _) in enumerate(rows)]
    predictions = {f"{i}": says(row[2]) for i, row in enumerate(rows) if row[2] != "-"}
    domains = {row[0] for row in rows}
    expected = {d: np.mean([a == b for domain, a, b in rows if domain == d]) for d in domains}

    scored = task_named("classification").score_split(examples, predictions, "abc")

    assert {d: v["value"] for d, v in scored["domains"].items()} == pytest.approx(expected)
    assert scored["mean"] == pytest.approx(np.mean(list(expected.values())))
    assert scored["worst"] == pytest.approx(min(expected.values()))


def test_ada_with_an_absent_image_and_a_domain_without_boxes():
    examples = [
        boxed("a", "north", [LEFT, RIGHT]),
        boxed("absent", "north", [LEFT, RIGHT]),
        boxed("c", "fallow", []),
    ]
    scored = task_named("detection").score_split(
        examples, {"a": finds([LEFT]), "c": finds([])}, ["head"]
    )
    assert (scored["mean"], scored["worst"]) == (0.625, 0.25)
    no_errors = dict.fromkeys(("count_mae", "count_rmse", "count_bias"), 0)
    fallow = {"value": 1, "count": 1, "metrics": no_errors}
    no_boxes = {"true": 0, "predicted": 0, "hits": 0, "empty_images": 1}
    assert scored["domains"]["fallow"] == fallow | {"boxes": no_boxes}
    # Recall reaches one quarter at full precision: 26 of the 101 recall points.
    assert scored["domains"]["north"]["metrics"]["ap50"] == pytest.approx(26 / 101)
    assert scored["metrics"]["ap50_95"] == pytest.approx(26 / 101)
    assert json.loads(json.dumps(scored, allow_nan=False)) == scored
    assert task_named("detection").metric == "detection_accuracy"


def test_ap_can_be_skipped():
    scored = task_named("detection").score_split(
        [boxed("a", "north", [LEFT])], {}, ["head"], with_ap=False
    )
    assert "ap50" not in scored["metrics"] | scored["domains"]["north"]["metrics"]


@pytest.mark.parametrize(("classes", "expected"), [(["head"], 1), (["head", "weed"], 0)])
def test_box_labels_are_compared_only_with_several_classes(classes, expected):
    examples, predictions = [boxed("a", "north", [LEFT])], {"a": finds([LEFT], ("other",))}
    scored = task_named("detection").score_split(examples, predictions, classes)
    assert scored["mean"] == expected
    assert scored["metrics"]["ap50"] == pytest.approx(expected)
    assert len(coverage_warnings(examples, predictions, classes)) == 1 - expected


def test_a_classifier_can_be_wrong_on_data_of_one_class():
    scored = task_named("classification").score_split(
        [labelled("1", "x", "dog")], {"1": says("cat")}, ["dog"]
    )
    assert scored["mean"] == 0


@pytest.mark.parametrize(("classes", "expected"), [(["a", "b"], 1), (["a", "A"], 0)])
def test_a_labels_case_matters_only_where_classes_differ_by_it(classes, expected):
    examples, predictions = [labelled("1", "x", "a")], {"1": says("A")}
    assert (
        task_named("classification").score_split(examples, predictions, classes)["mean"] == expected
    )
    assert coverage_warnings(examples, predictions, classes) == []


def test_one_prediction_is_scored_against_every_row_that_names_it():
    examples = [boxed("a.png", "north", [LEFT]), boxed("a.png", "south", [LEFT, RIGHT])]
    scored = task_named("detection").score_split(examples, {"a": finds([LEFT])}, ["head"])
    assert [domain["value"] for domain in scored["domains"].values()] == [1, 0.5]
    assert coverage_warnings(examples, {"a": finds([LEFT])}) == []


@pytest.mark.parametrize(
    ("true_name", "predicted_name"),
    [
        ("a.png", "a"),
        ("a", "a.png"),
        ("images/a.b.png", "a.b"),
        ("images/north/a.png", "north/a.png"),
        ("a.png", "C:\\data\\a.png"),
        ("x/y/a.JPG", ".\\x\\y\\a.jpg"),
        ("caf\u00e9.png", "cafe\u0301.png"),
    ],
)
def test_other_spellings_of_a_name_match(true_name, predicted_name):
    assert match_names([true_name, "z.png"], [predicted_name]) == {true_name: predicted_name}


@pytest.mark.parametrize(
    ("true_names", "predicted_names"),
    [
        (["a.png", "a.jpg"], ["a"]),
        (["x/a.png", "y/a.png"], ["a.png"]),
        (["a.png"], ["x/a.png", "y/a.png"]),
        (["sketch/dog/1.png"], ["photo/dog/1.png"]),
        (["plot.1"], ["plot"]),
    ],
)
def test_doubtful_names_do_not_match(true_names, predicted_names):
    assert match_names(true_names, predicted_names) == {}


def test_warnings_count_what_does_not_pair_up():
    examples = [labelled(name, "x", "dog") for name in "abcd"]
    predictions = {"a": says("dog"), "b": says("wolf"), "z": says("dog")}
    absent, spare, strange = coverage_warnings(examples, predictions)
    assert absent.startswith("2 of 4 images") and "'c'" in absent
    assert spare.startswith("1 of 3 predicted names") and "'z'" in spare
    assert strange.startswith("1 of 2 predicted labels") and "'wolf'" in strange


def test_no_name_in_common_is_an_error_that_shows_both_sides():
    with pytest.raises(UserError, match=r"'theirs\.png'.*'ours\.png'"):
        coverage_warnings([labelled("ours.png", "x", "dog")], {"theirs.png": says("dog")})


def test_scoring_imports_no_tensorflow():
    code = "import sys, dg_keras.metrics.scoring; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
