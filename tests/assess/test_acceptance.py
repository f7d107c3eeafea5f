"""The threshold that `--max_error` certifies: by hand, against a known truth, and by the sheets."""

import numpy as np
import pytest

from dg_keras.assess.acceptance import acceptance_of, starting_points
from dg_keras.assess.classifier import Labels
from dg_keras.assess.detector import Counts
from dg_keras.assess.estimates import PairedAnswers
from dg_keras.assess.hand_check import HandCheck
from dg_keras.assess.sample import queued
from dg_keras.errors import UserError
from dg_keras.predict.classified import is_accepted
from tests.assess.test_hand_check import fill, names_in, write

NAMES = [f"{at}.jpg" for at in range(400)]
QUEUE = queued(NAMES, 0)


def found_by(confidence, is_wrong, labels, max_error=0.05, trained_on=()):
    """The first `labels` images are checked."""
    true = ["dog" if wrong else "cat" for wrong in is_wrong[:labels]]
    true += [None] * (len(confidence) - labels)
    answers = PairedAnswers(["cat"] * len(true), true, [], set(trained_on))
    return acceptance_of(answers, confidence, max_error)


def falling(count):
    return np.linspace(0.99, 0.5, count)


def test_five_per_cent_takes_59_right_labels():
    confidence, none_wrong = np.full(300, 0.8), np.zeros(300, bool)
    found = found_by(confidence, none_wrong, 59)
    bound = pytest.approx(1 - 0.05 ** (1 / 59))
    assert found.as_json() == {"min_confidence": 0.8, "share": 1, "error_high": bound}
    for labels in (10, 50, 58):
        found = found_by(confidence, none_wrong, labels)
        assert found.as_json() == {"min_confidence": None, "share": 0, "error_high": None}
        assert found.more == 59 - labels and f"About {59 - labels} more label" in found.text
    assert found_by(confidence, none_wrong, 59, trained_on=[3]).more == 1


def test_the_risk_is_shared_only_among_starts_that_the_labels_reach():
    # 0.95^n first falls to 0.05 at 59, to 0.05/2 at 72, and to 0.05/3 at 80.
    starts = [starting_points(labels, 0.05) for labels in (58, 59, 143, 144, 320)]
    assert starts == [[], [59], [59], [72, 144], [80, 160, 320]]


def test_a_run_that_fails_loses_its_share_and_one_that_passes_hands_it_on():
    # With 3 errors in 170 labels, the chance is 0.027: within 0.05, but not within half of it.
    def share(*wrong):
        return found_by(falling(170), np.isin(range(170), wrong), 170).share

    assert share(167, 168, 169) == 1
    assert share(0, 168, 169) == 169 / 170


def test_the_surest_answer_being_wrong_does_not_end_the_search():
    found = found_by(falling(250), np.isin(range(250), [0, *range(200, 250)]), 250)
    assert 0.8 <= found.share < 0.82 and found.error_high <= 0.05


def test_unfamiliar_images_are_neither_accepted_nor_evidence():
    is_odd = np.arange(200) % 2 == 1
    confidence = np.where(is_odd, np.nan, 0.9)
    assert found_by(confidence, is_odd, 117).share == 0.5
    assert found_by(confidence, np.zeros(200, bool), 100).more == 17


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (0.9, 0.8995),
        (0.93, 0.92999995),
        (1.0, 0.99999994),
        (0.9999999, 0.9999998),
        (0.9996, 0.9994),
    ],
)
def test_the_printed_threshold_accepts_just_what_was_certified(right, wrong):
    is_wrong = np.arange(140) % 2 == 1
    confidence = np.where(is_wrong, wrong, right).astype(np.float32)
    found = found_by(confidence, is_wrong, 140)
    typed = float(found.text.split("--min_confidence ")[1].split(",")[0])
    assert typed == found.min_confidence and found.share == 0.5
    assert [is_accepted(score, False, typed) for score in confidence] == list(~is_wrong)


def test_equal_scores_stand_or_fall_together():
    assert found_by(np.ones(200), np.arange(200) >= 150, 200).min_confidence is None


def test_it_says_why_no_more_labels_would_do():
    poor = found_by(falling(5000), np.arange(5000) % 4 == 0, 100)
    assert poor.more is None and "unlikely" in poor.text
    # The surest fifth is right, but a fifth of 200 images is fewer than 59.
    order = np.random.default_rng(0).permutation(200)
    short = found_by(falling(200)[order], order >= 40, 100)
    assert short.more is None and "surest mistake" in short.text
    for confidence in (falling(58), np.full(500, np.nan)):
        small = found_by(confidence, np.zeros(500, bool), 50)
        assert small.more is None and "too few images" in small.text


def test_the_forecast_allows_for_errors_to_come():
    is_wrong = np.arange(2000) % 50 == 0
    more = found_by(np.ones(2000), is_wrong, 50).more
    # One error allows 93 labels, but two are due by then, which take 124. It asks for twice that.
    assert more >= 2 * 124 - 50
    assert found_by(np.ones(2000), is_wrong, 50 + more).share == 1


@pytest.mark.parametrize(
    ("chance_of_error", "least_share"),
    [(lambda place: 0.055 + 0 * place, 0), (lambda place: 0.01 + 0.5 * place**4, 0.4)],
    ids=["just too high everywhere", "rising"],
)
def test_the_bound_holds_for_95_per_cent_of_samples(chance_of_error, least_share):
    random, places = np.random.default_rng(0), np.linspace(0, 1, 2000)
    is_wrong = np.diff(np.cumsum(chance_of_error(places)).astype(int), prepend=-1) > 0
    confidence, held, shares = (1 - places / 2).astype(np.float32), [], []
    for _ in range(200):
        order = random.permutation(len(places))
        answers = found_by(confidence[order][:400], is_wrong[order], 400)
        accepted = confidence >= np.float32(answers.min_confidence or 2)
        held.append(is_wrong[accepted].sum() <= 0.05 * accepted.sum())
        shares.append(accepted.mean())
    assert np.mean(held) >= 0.95 and np.mean(shares) >= least_share


def check(out, said="cat", **flags):
    named = {name: name.encode() for name in NAMES}
    hand_check = HandCheck(named, Labels(["cat", "dog", said]), out, margin=0.5, **flags)
    familiar = {name: 0.9 for name in NAMES if name not in QUEUE[50:53]}
    return hand_check.compare(dict.fromkeys(NAMES, said), confidence=familiar)


def label(sheet, answer="cat"):
    return fill(sheet, truth=dict.fromkeys(NAMES, answer), column="label")


def test_the_longer_sheet_holds_the_labels_that_are_lacking(tmp_path):
    check(tmp_path)
    found = check(tmp_path, checked=label(tmp_path / "to_check.csv"), max_error=0.05)
    assert found.entries["checked"]["more_for_max_error"] == 9 + 3
    longer = found.files["longer sample"]
    assert names_in(longer) == QUEUE[:62]
    found = check(tmp_path, checked=label(longer), max_error=0.05)
    assert found.entries["accept"]["share"] == 397 / 400 and "longer sample" not in found.files


def test_images_that_were_picked_certify_nothing(tmp_path):
    sheet = write(tmp_path / "picked.csv", "image_name,label", [(n, "cat") for n in NAMES[:200]])
    found = check(tmp_path, checked=sheet, max_error=0.05)
    assert found.entries["accept"]["min_confidence"] is None
    assert "not the random one" in found.sentences[-1]


@pytest.mark.parametrize(("said", "min_confidence"), [("bird", None), ("other", 0.9)])
def test_none_of_these_is_an_error_unless_the_model_says_so(said, min_confidence, tmp_path):
    rows = [(name, said if at % 5 else "other") for at, name in enumerate(QUEUE[:100])]
    sheet = write(tmp_path / "sheet.csv", "image_name,label", rows)
    found = check(tmp_path, said, checked=sheet, max_error=0.05)
    assert found.entries["accept"]["min_confidence"] == min_confidence


@pytest.mark.parametrize(
    ("quantity", "max_error", "cause"),
    [
        (Counts, 0.05, "is a detector"),
        (Labels, 0.05, "needs labels"),
        *((Labels, value, "0.05 for 5%") for value in (5, 1, 0, -0.1, np.nan, "5%")),
    ],
)
def test_what_cannot_be_shown_is_refused(quantity, max_error, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        HandCheck({"a.jpg": b"a"}, quantity(["cat"]), tmp_path, max_error=max_error)
