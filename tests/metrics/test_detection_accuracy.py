import json
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dg_keras.metrics.detection import SCORE_THRESHOLD, accuracy_of, found_boxes

SQUARE = [2, 2, 10, 10]
FAR = [50, 50, 60, 60]


def detection_accuracy(true_boxes, boxes, scores, true_classes, classes):
    hits = found_boxes(true_boxes, boxes, scores, true_classes, classes).sum()
    return accuracy_of(len(true_boxes), (scores > SCORE_THRESHOLD).sum(), hits)


def accuracy(truth, boxes, scores, true_classes=None, classes=None):
    return detection_accuracy(
        np.array(truth, float).reshape(-1, 4),
        np.array(boxes, np.float32).reshape(-1, 4),
        np.array(scores, np.float32),
        None if true_classes is None else np.array(true_classes, int),
        None if classes is None else np.array(classes, int),
    )


@pytest.mark.parametrize(
    ("truth", "boxes", "scores", "expected"),
    [
        pytest.param([], [], [], 1, id="nothing to find, nothing found"),
        pytest.param([], [FAR], [0.7], 0, id="false alarm in an empty image"),
        pytest.param([], [FAR], [0.2], 1, id="unconfident box in an empty image"),
        pytest.param([SQUARE], [], [], 0, id="all missed"),
        pytest.param([SQUARE], [SQUARE], [0.5], 0, id="score at the threshold is out"),
        pytest.param([SQUARE], [SQUARE], [0.50000006], 1, id="next float32 is in"),
        pytest.param([SQUARE], [[2, 2, 6, 10]], [1], 1, id="IoU 32/64 is in"),
        pytest.param([SQUARE], [[2, 2, 5.99, 10]], [1], 0, id="IoU just under is out"),
        pytest.param([SQUARE, FAR], [SQUARE, [20, 20, 30, 30]], [1, 1], 1 / 3, id="TP, FP, FN"),
        pytest.param([SQUARE], [SQUARE] * 3, [1, 1, 1], 1 / 3, id="repeats are false alarms"),
        # The second box has IoU 64/72 with the first true box and 56/80 with the free one.
        pytest.param(
            [SQUARE, [4, 2, 12, 10]], [SQUARE, [2, 2, 11, 10]], [1, 1], 1 / 3, id="no second choice"
        ),
        pytest.param([[3, 3, 3, 3]], [[3, 3, 3, 3]], [1], 0, id="boxes without area"),
        pytest.param([SQUARE], [[np.nan] * 4, SQUARE], [1, 1], 1 / 2, id="NaN is a false alarm"),
    ],
)
def test_cases_worked_out_on_paper(truth, boxes, scores, expected):
    assert accuracy(truth, boxes, scores) == pytest.approx(expected)


def test_a_prediction_takes_the_best_box_of_its_own_class():
    truth = [SQUARE, [3, 2, 11, 10]]
    assert accuracy(truth, [SQUARE], [1], [0, 1], [1]) == 1 / 2
    assert accuracy(truth, [SQUARE], [1], [0, 0], [1]) == 0


def test_agrees_with_wilds(real_data):
    cases = json.loads(real_data("ada_cases.json").read_text())
    ours = {case["name"]: accuracy(case["truth"], case["boxes"], case["scores"]) for case in cases}
    assert ours == pytest.approx({case["name"]: case["accuracy"] for case in cases}, abs=1e-6)


def iou_by_counting_pixels(first, second):
    a, b = (
        {(x, y) for x in range(x1, x2) for y in range(y1, y2)} for x1, y1, x2, y2 in (first, second)
    )
    return Fraction(len(a & b), len(a | b))


# A small grid makes overlaps, ties and IoUs of exactly one half common.
corner, side, class_id = st.integers(0, 3), st.integers(1, 4), st.integers(0, 1)
box = st.builds(lambda x, y, w, h: [x, y, x + w, y + h], corner, corner, side, side)


@given(
    st.lists(st.tuples(box, class_id), max_size=8),
    st.lists(st.tuples(box, class_id, st.sampled_from([0.1, 0.5, 0.6, 0.9])), max_size=8),
)
def test_equals_a_naive_count(truth, found):
    taken, false_alarms = set(), 0
    for found_box, found_class, score in found:
        if score <= 0.5:
            continue
        ious = [iou_by_counting_pixels(found_box, b) * (c == found_class) for b, c in truth]
        if ious and max(ious) >= Fraction(1, 2) and ious.index(max(ious)) not in taken:
            taken.add(ious.index(max(ious)))
        else:
            false_alarms += 1
    total = len(truth) + false_alarms

    assert accuracy(
        [b for b, _ in truth],
        [b for b, _, _ in found],
        [s for _, _, s in found],
        [c for _, c in truth],
        [c for _, c, _ in found],
    ) == pytest.approx(len(taken) / total if total else 1)
