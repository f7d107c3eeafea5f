"""How far counts are from the truth, and the score threshold that brings them nearest."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from dg_keras.data.dataset import Example
from dg_keras.data.model_output import Prediction
from dg_keras.metrics.detection_f1 import DETECTION_F1, leading_metric

DEFAULT_THRESHOLD = 0.5
THRESHOLDS = tuple(percent / 100 for percent in range(1, 100))
ENOUGH_DOMAINS = 3
SAMPLE_SIZE, MOST_OF_A_DOMAIN = 256, 32


def count_above(scores: np.ndarray, threshold: float) -> int:
    return int(np.count_nonzero(scores > np.float32(threshold)))


def count_errors(excess: Sequence[int]) -> dict[str, float]:
    """From each image's predicted count less its true one."""
    errors = np.asarray(excess, float)
    return {
        "count_mae": float(np.abs(errors).mean()),
        "count_rmse": float(np.sqrt(np.square(errors).mean())),
        "count_bias": float(errors.mean()),
    }


def threshold_sample(train: Sequence[Example], val: Sequence[Example]) -> list[Example]:
    """Images of the domains that validation lacks, if it has too few of its own to go by.

    The best threshold differs more between domains than between seen and unseen images.
    """
    known, others = {example.domain for example in val}, defaultdict(list)
    if len(known) >= ENOUGH_DOMAINS or not any(example.box_labels for example in val):
        return []
    for example in dict.fromkeys(train):
        if example.domain not in known:
            others[example.domain].append(example)
    # A tiled image is listed once for each tile that it holds, and costs as much.
    size = SAMPLE_SIZE * len(set(train)) // len(train)
    each = int(np.clip(size // max(len(others), 1), 1, MOST_OF_A_DOMAIN))
    spread = (own[:: math.ceil(len(own) / each)] for own in others.values())
    return [example for own in spread for example in own][:SAMPLE_SIZE]


def best_threshold(
    examples: Sequence[Example], predictions: Mapping[str, Prediction], lowest: float = 0.0
) -> float:
    """The one with the least count MAE, each domain weighing the same; of equals, the middle one.

    Where empty images are common, counting nothing may have the least. The MAE is then taken as a
    share of the true and the predicted count together, by which counting nothing is the worst.
    `lowest` is the score below which the detector returns nothing.
    """
    candidates = [threshold for threshold in THRESHOLDS if threshold >= lowest] or [lowest]
    errors, totals = defaultdict(list), defaultdict(list)
    for example in examples:
        counts = [count_above(predictions[example.name].scores, at) for at in candidates]
        errors[example.domain].append(np.abs(np.subtract(counts, len(example.box_labels))))
        totals[example.domain].append(np.add(counts, len(example.box_labels)))
    maes = np.mean([np.mean(own, axis=0) for own in errors.values()], axis=0)
    if leading_metric(examples) == DETECTION_F1:
        maes /= np.mean([np.mean(own, axis=0) for own in totals.values()], axis=0)
    best = np.flatnonzero(maes <= maes.min() + 1e-9)
    return candidates[best[len(best) // 2]]
