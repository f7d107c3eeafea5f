import numpy as np
import pytest

from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Prediction
from dg_keras.metrics.detection import best_threshold, threshold_sample
from dg_keras.tasks import task_named


def cases(*rows):
    """From (domain, true count, scores). The nth prediction lies on the nth true box."""
    examples, predictions = [], {}
    boxes = np.arange(2000)[:, None] * 10.0 + [0, 0, 5, 5]
    for number, (domain, count, scores) in enumerate(rows):
        name = f"{number}.png"
        examples.append(Example(name, domain, b"", boxes=boxes[:count], box_labels=("a",) * count))
        predictions[name] = Prediction(("a",) * len(scores), scores, boxes[: len(scores)])
    return examples, predictions


def test_count_errors_use_the_threshold_and_detection_accuracy_does_not():
    rows = [("n", 4, [0.9, 0.3]), ("n", 1, [0.9, 0.4]), ("s", 0, [0.4] * 3)]
    scored = task_named("detection").score_split(*cases(*rows), ["a"], count_threshold=0.3)
    north = scored["domains"]["n"]
    errors = [north["metrics"][f"count_{name}"] for name in ("mae", "rmse", "bias")]
    assert errors == pytest.approx([2, 5**0.5, -1])  # Off by -3 and +1.
    assert scored["metrics"]["count_bias"] == pytest.approx(1 / 3)
    assert (north["value"], scored["domains"]["s"]["value"]) == ((1 / 4 + 1) / 2, 1)


def test_an_image_with_thousands_of_boxes_is_scored_whole():
    scored = task_named("detection").score_split(
        *cases(("n", 2000, [0.9] * 1500)), ["a"], with_ap=False
    )
    assert (scored["mean"], scored["metrics"]["count_bias"]) == (0.75, -500)


def test_the_threshold_lies_in_the_middle_of_the_best_range():
    assert best_threshold(*cases(("n", 2, [0.9, 0.405, 0.195]))) == 0.3
    assert best_threshold(*cases(("n", 2, [0.9, 0.405])), lowest=0.3) == 0.35


def test_a_small_domain_weighs_as_much_as_a_large_one():
    many, few = [("n", 1, [0.995, 0.6])] * 5, [("s", 2, [0.6, 0.6])]
    assert best_threshold(*cases(*many, *few)) < 0.6
    assert best_threshold(*cases(*many, ("n", *few[0][1:]))) >= 0.6


def test_training_domains_join_a_validation_split_of_too_few():
    train, _ = cases(*[("large", 1, [])] * 100, *[("small", 1, [])] * 3, ("a", 1, []))
    val, _ = cases(("a", 1, []), ("b", 1, []), ("c", 1, []), ("empty", 0, []))
    sample = threshold_sample(train, val[:2])
    assert sample == train[:100:4] + train[100:103]
    assert threshold_sample(64 * train, val[:2]) == train[:100:50] + train[100:103:2]
    assert threshold_sample(train, val[:3]) == threshold_sample(train, val[3:]) == []
