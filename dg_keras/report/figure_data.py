"""A study's figures as plain data: the rows of report.csv, and `Report.figures`."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

from dg_keras.report.outcome import Outcome
from dg_keras.report.scores import Score

FIGURE_KEYS = (
    *("method", "fold", "split", "in_distribution", "quantity", "domain"),
    *("mean", "low", "high", "seeds", "by_seed", "verdict", "problem"),
    *("baseline", "images_low", "images_high", "selection", "detectable", "class"),
    "drawn_split",
)


def figure_data(outcome: Outcome, scores: Iterable[Score]) -> list[dict[str, Any]]:
    """A figure that several tables show is given once."""
    distinct = {
        (s.method, s.fold, s.split, s.quantity, s.domain, s.class_name, s.metric): s for s in scores
    }
    selections, is_drawn = cache(outcome.selections), cache(outcome.is_drawn)
    return [
        _figure(score, selections(score.method, score.fold)) | {"drawn_split": is_drawn(score.fold)}
        for score in distinct.values()
    ]


def _figure(score: Score, selections: list[str]) -> dict[str, Any]:
    low, high = (score.estimate and score.estimate.interval) or (None, None)
    is_bounded = score.over_images and math.isfinite(score.over_images[0])
    images_low, images_high = (is_bounded and score.over_images) or (None, None)
    quantity: str = score.quantity
    if score.metric.key:  # So that a filter on the task's own quantities meets no other metric.
        quantity = score.metric.key + "_difference" * (quantity == "difference")
    return {
        "method": score.method,
        "fold": score.fold,
        "split": score.split,
        "in_distribution": score.in_distribution and score.quantity != "gap",
        "quantity": quantity,
        "domain": score.domain,
        "mean": score.estimate and score.estimate.mean,
        "low": low,
        "high": high,
        "seeds": len(score.by_seed),
        "by_seed": dict(score.by_seed),
        "verdict": score.verdict if score.quantity == "difference" else None,
        "problem": score.problem,
        "baseline": score.baseline,
        "images_low": images_low,
        "images_high": images_high,
        "selection": " ".join(selections) or None,
        "detectable": score.detectable,
        "class": score.class_name,
    }
