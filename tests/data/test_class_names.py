import pytest

from dg_keras.data.class_names import ClassNames
from dg_keras.metrics.pairing import class_name_matcher


@pytest.mark.parametrize(
    "typed", ["Other", "OTHERS", "none", "None of these.", "none-of-the-above"]
)
def test_the_ways_to_say_none_of_these_name_one_class(typed):
    assert ClassNames(["cat", "dog"]).meant_by(typed) == "other"
    assert ClassNames(["cat", "Others"]).meant_by(typed) == "Others"


def test_a_class_called_none_is_no_catch_all():
    names = ClassNames(["rust", "none"])
    assert [names.meant_by(typed) for typed in ("None", "none of these")] == ["none", "other"]
    assert class_name_matcher(["rust", "none"])("other") == "other"
    assert class_name_matcher(["rust", "none_of_these"])("other") == "none_of_these"


@pytest.mark.parametrize(
    ("typed", "near"),
    [
        ("dgo", "dog"),
        ("leaf rut", "leaf_rust"),
        ("ohter", "other"),
        ("unknown", None),
        ("21", None),
    ],
)
def test_a_slip_never_becomes_other(typed, near):
    names = ClassNames(["dog", "leaf_rust", "12"])
    assert (names.meant_by(typed), names.misspelt_as(typed)) == (typed, near)
