"""Scores by class, and files of predictions that do not cover the data."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dg_keras as dg
from dg_keras.data.dataset import DomainDataset
from dg_keras.errors import UserError
from dg_keras.metrics.pairing import coverage_warnings
from dg_keras.runs.results import results
from dg_keras.tasks import task_named
from tests.metrics.test_scoring import LEFT, RIGHT, boxed, finds, labelled, says


def classified(pairs):
    examples = [labelled(f"{at}", "x", true) for at, (true, _) in enumerate(pairs)]
    said = {f"{at}": says(label) for at, (_, label) in enumerate(pairs)}
    scores = {"test": task_named("classification").score_split(examples, said, [])}
    return results(DomainDataset("toy", "classification", examples), "accuracy", None, scores)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abd")), min_size=1))
def test_recall_and_precision_equal_a_naive_count(pairs):
    for name, found in classified(pairs)["splits"]["test"]["classes"].items():
        for key, side in (("recall", 0), ("precision", 1)):
            own = [pair for pair in pairs if pair[side] == name]
            assert found[key] == (own.count((name, name)) / len(own) if own else None)


def test_a_class_that_is_never_predicted_shows_beside_a_high_accuracy():
    found = classified([("well", "well")] * 66 + [("ill", "well")] * 4)
    for shown in (found.table(), found._repr_html_()):
        lines = [line.split() for line in shown.splitlines()]
        assert ["ill", "4", "0", "0.0"] in lines and ["well", "66", "70", "100.0", "94.3"] in lines
        assert "Never predicted: ill." in shown


def test_of_300_classes_the_table_shows_the_weakest():
    found = classified([(f"c{at}", f"c{at}") for at in range(299)] + [("rare", "c7")])
    table = found.table()
    assert len(table.splitlines()) < 40 and "Never predicted: rare." in table
    assert len(found["splits"]["test"]["classes"]) == 300


def test_a_detectors_classes_are_scored_on_the_boxes_that_count():
    examples = [boxed("a", "x", [LEFT, RIGHT], ("crop", "weed"))]
    said, task = {"a": finds([LEFT, RIGHT], ("crop", "crop"))}, task_named("detection")
    assert task.score_split(examples, said, ["crop", "weed"])["classes"] == {
        "crop": {"count": 1, "predicted": 2, "hits": 1, "recall": 1, "precision": 0.5},
        "weed": {"count": 1, "predicted": 0, "hits": 0, "recall": 0, "precision": None},
    }
    strict = task.score_split(examples, said, ["crop", "weed"], count_threshold=0.95)
    assert strict["classes"]["crop"]["recall"] == 0


def test_check_counts_each_class():
    shapes = dg.load_dataset("shapes").examples
    first, second = sorted({example.label for example in shapes})[:2]
    common = [e for e in shapes if e.label == first and e.domain == "neon"][:9]
    rare = [e for e in shapes if e.label == second and e.domain == "neon"][:2]
    unseen = [e for e in shapes if e.label == first and e.domain == "sketch"][:3]
    data = DomainDataset("few", "classification", [*common, *rare, *unseen])
    found = dg.check(data, unseen="sketch", sheets="none")
    assert found["class_counts"] == {first: 12, second: 2}
    assert found["classes_by_split"]["test"] == found["classes_by_domain"]["sketch"] == {first: 3}
    assert [second, "2", "2", "0"] in [line.split() for line in repr(found).splitlines()]
    assert f"<td>{second}" in found._repr_html_()


PETS = [labelled(f"{at}", "xy"[at >= 380], ("cat", "dog")[at % 2]) for at in range(386)]


@pytest.mark.parametrize(("kept", "message"), [(300, "86 of the 386"), (380, "6 images of y")])
def test_predictions_that_lack_much_of_the_data_are_refused(kept, message):
    with pytest.raises(UserError, match=message):
        coverage_warnings(PETS, {e.name: says(e.label) for e in PETS[:kept]})
    assert len(coverage_warnings(PETS, {e.name: says(e.label) for e in PETS[3:]})) == 1


def test_a_detector_may_leave_out_the_images_where_it_found_nothing():
    examples = [boxed(f"{at}", "x", [LEFT] * (at < 20)) for at in range(100)]
    found = {f"{at}": finds([LEFT]) for at in range(12)}
    assert len(coverage_warnings(examples, found)) == 1
    with pytest.raises(UserError, match="87 of the 100"):
        coverage_warnings(examples, found | {"99": finds([])})
    with pytest.raises(UserError, match="18 of the 20 images with objects"):
        coverage_warnings(examples, {name: found[name] for name in "01"})


@pytest.mark.parametrize("names", [{"cat": "0", "dog": "1"}, {"cat": "cat", "dog": "dogs"}])
def test_classes_under_other_names_are_refused(names):
    with pytest.raises(UserError, match="Name the classes in the file as the data does: cat, dog"):
        coverage_warnings(PETS, {e.name: says(names[e.label]) for e in PETS})


def test_a_model_may_know_more_classes_than_the_data():
    said = {e.name: says("fox" if at % 3 else e.label) for at, e in enumerate(PETS)}
    assert len(coverage_warnings(PETS, said)) == 1
