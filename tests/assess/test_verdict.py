"""No reassuring verdict for a model that does not work."""

import pytest

from dg_keras.assess.classifier import Labels
from dg_keras.assess.detector import Counts
from dg_keras.assess.verdict import verdict_on, weakness_of
from dg_keras.metrics.scoring import by_class

COUNTS, LABELS = Counts(["ear"]), Labels("abc")
FAMILIAR = {"images": 100, "unfamiliar": 0}
ONE_CLASS_MISSED = by_class("a" * 40 + "b" * 40 + "c" * 6, "a" * 46 + "b" * 40, "ab" * 40)


def validated(images=100, classes=None, **metrics):
    scores = {"metrics": metrics, "domains": {"north": {"count": images}}, "classes": classes or {}}
    return {"splits": {"val": scores}}


@pytest.mark.parametrize(
    ("results", "quantity", "words"),
    [
        (validated(ap50=0.0), COUNTS, "AP50 is 0%"),
        (validated(count_mae=0.0), COUNTS, "no validation score"),
        ({"splits": {}}, LABELS, "no validation score"),
        (validated(balanced_accuracy=0.36), LABELS, "a guess on 33%"),
        (validated(images=3, balanced_accuracy=0.66), LABELS, "not clearly better"),
        (validated(86, ONE_CLASS_MISSED, balanced_accuracy=2 / 3), LABELS, "none of the 6"),
    ],
)
def test_familiar_images_do_not_vouch_for_a_model_that_fails(results, quantity, words):
    verdict = verdict_on(FAMILIAR | {"weakness": weakness_of(results, quantity)})
    assert verdict.level == "doubtful" and words in verdict.explanation


def test_a_model_that_works_has_no_weakness():
    assert weakness_of(validated(ap50=0.55), COUNTS) is None
    assert weakness_of(validated(12, balanced_accuracy=0.9), LABELS) is None
    assert verdict_on(FAMILIAR | {"total": {"predicted": 7}}).level == "familiar"


def test_finding_nothing_is_doubtful():
    assert verdict_on(FAMILIAR | {"total": {"predicted": 0}}).level == "doubtful"


def test_a_high_accuracy_does_not_hide_a_class_that_is_never_recognised():
    accuracy = {"estimate": 80 / 86, "classes": ONE_CLASS_MISSED}
    verdict = verdict_on(FAMILIAR | {"checked": {"as_drawn": True}, "accuracy": accuracy})
    assert verdict.level == "doubtful" and "6 images of c" in verdict.explanation
