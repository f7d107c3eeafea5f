import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dg_keras.metrics.detection import ImageBoxes, average_precisions


def image(truth, boxes, scores, true_classes=None, classes=None):
    return ImageBoxes(
        np.array(truth, float).reshape(-1, 4),
        np.array(boxes, float).reshape(-1, 4),
        np.array(scores, float),
        np.array(true_classes or [0] * len(truth), int),
        np.array(classes or [0] * len(boxes), int),
    )


def test_one_box_counts_up_to_its_iou(capfd):
    # IoU 0.72 passes five of the ten thresholds 0.50, 0.55 ... 0.95.
    scored = average_precisions([image([[0, 0, 100, 10]], [[0, 0, 72, 10]], [0.1])])
    assert scored == pytest.approx({"ap50": 1, "ap50_95": 0.5})
    assert capfd.readouterr() == ("", "")


def test_crowded_images_keep_every_detection():
    boxes = [[10 * i, 0, 10 * i + 8, 8] for i in range(450)]
    scored = average_precisions([image(boxes, boxes, np.linspace(0.1, 0.9, 450))])
    assert scored == pytest.approx({"ap50": 1, "ap50_95": 1})


def test_no_detections_score_zero_and_no_truth_has_no_score():
    assert average_precisions([image([[0, 0, 5, 5]], [], [])]) == {"ap50": 0, "ap50_95": 0}
    assert average_precisions([image([], [[0, 0, 5, 5]], [0.9])]) == {}


def test_a_diverged_detection_is_left_out():
    boxes = [[np.nan] * 4, [0, 0, 5, 5], [9, 9, 12, 12]]
    scored = average_precisions([image([[0, 0, 5, 5]], boxes, [0.9, 0.8, np.nan])])
    assert scored["ap50"] == pytest.approx(1)


def iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def naive_ap(images, class_id, threshold):
    hits, true_count = [], 0
    for one in images:
        free = list(one.true_boxes[one.true_classes == class_id])
        true_count += len(free)
        for row in np.argsort(-one.scores):
            if one.classes[row] == class_id:
                ious = [iou(one.boxes[row], true_box) for true_box in free]
                hit = bool(ious) and max(ious) >= threshold
                if hit:
                    free.pop(int(np.argmax(ious)))
                hits.append((one.scores[row], hit))
    found = np.cumsum([hit for _, hit in sorted(hits, reverse=True)])
    precision = found / np.arange(1, len(found) + 1)
    recall = found / true_count
    return np.mean([precision[recall >= r].max(initial=0) for r in np.linspace(0, 1, 101)])


@given(st.integers(0, 2**32), st.lists(st.tuples(st.integers(0, 5), st.integers(0, 6)), max_size=3))
def test_equals_a_naive_calculation(seed, counts):
    rng = np.random.default_rng(seed)

    def boxes(count):
        return rng.uniform(0, 4, (count, 4)) + np.array([0, 0, 10, 10])

    images = [
        ImageBoxes(boxes(t), boxes(d), rng.random(d), rng.integers(0, 2, t), rng.integers(0, 3, d))
        for t, d in [(1, 2), *counts]
    ]
    present = {int(class_id) for one in images for class_id in one.true_classes}
    table = np.array(
        [[naive_ap(images, c, t) for c in present] for t in np.linspace(0.5, 0.95, 10)]
    )
    assert average_precisions(images) == pytest.approx(
        {"ap50": table[0].mean(), "ap50_95": table.mean()}
    )
