"""The score of detectors where empty images are common, and the rule for when they are.

Detection accuracy gives an empty image full marks if nothing is found in it, so a detector that
finds nothing anywhere can lead. F1 counts boxes: such an image adds nothing, but false alarms cost.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from dg_keras.data.dataset import Example
from dg_keras.data.named import gwhd

DETECTION_ACCURACY, DETECTION_F1 = "detection_accuracy", "detection_f1"
BOX_COUNTS = ("true", "predicted", "hits")
"""The last axis of every array of counts here."""
COMMON_SHARE, FEWEST_EMPTY = 0.25, 5
_WHEAT_FILES = {stem for files in gwhd.SCHEMES.values() for stem in files.values()}

Emptiness = tuple[int, int]
"""Of a domain: its empty images, and all its images."""


def f1_of(boxes: np.ndarray) -> float:
    """From counts of true boxes, predicted ones and hits. NaN if there is no true box."""
    true, predicted, hits = boxes
    return float(2 * hits / (true + predicted)) if true else math.nan


def charged_f1(boxes: np.ndarray) -> np.ndarray:
    """Each domain's F1, from counts of the shape (..., domains, 3).

    A domain without objects has NaN. Its false alarms are shared among the others, in proportion
    to their objects.
    """
    true, predicted, hits = np.moveaxis(np.asarray(boxes, float), -1, 0)
    strays = np.where(true > 0, 0, predicted).sum(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = strays * true / true.sum(axis=-1, keepdims=True)
        return np.where(true > 0, 2 * hits / (true + predicted + shares), np.nan)


def mean_f1(boxes: np.ndarray) -> np.ndarray:
    """The mean of `charged_f1` over the domains that have objects; NaN if none has."""
    scores = charged_f1(boxes)
    with np.errstate(invalid="ignore"):
        return np.nansum(scores, axis=-1) / np.isfinite(scores).sum(axis=-1)


def boxes_in(domains: Iterable[Mapping[str, Any]]) -> np.ndarray:
    """The counts in some domains' entries of `results.json`."""
    return np.array([[domain["boxes"][key] for key in BOX_COUNTS] for domain in domains])


def led_by_f1(split: Mapping[str, Any]) -> dict[str, Any]:
    """A split's entry in `results.json`, with its detection accuracies moved to `metrics`."""
    boxes = boxes_in(split["domains"].values())
    domains = {
        name: {
            **domain,
            "value": f1_of(own) if own[0] else None,
            "metrics": {DETECTION_ACCURACY: domain["value"], **domain["metrics"]},
        }
        for (name, domain), own in zip(split["domains"].items(), boxes, strict=True)
    }
    scores = [score for score in charged_f1(boxes).tolist() if not math.isnan(score)]
    pooled = {"pooled_f1": f1_of(boxes.sum(axis=0))} if scores else {}
    return {
        **split,
        "mean": fmean(scores) if scores else None,
        "worst": min(scores, default=None),
        "metrics": {**pooled, "ada": split["mean"], **split["metrics"]},
        "domains": domains,
    }


def is_wheat_benchmark(dataset_name: str) -> bool:
    """It keeps WILDS's own score, also when one of its files is read alone."""
    return dataset_name == "gwhd" or dataset_name in _WHEAT_FILES


def leading_metric(examples: Sequence[Example], *, domains_stand_alone: bool = False) -> str:
    """The score for these images, as a whole and in each of the splits that the data gives them.

    With `domains_stand_alone`, any one domain may be a whole test or validation split.
    """
    if not any(example.box_labels for example in examples):
        return DETECTION_ACCURACY  # Then there is nothing to score but false alarms.
    by_split = defaultdict(list)
    for example in examples:
        by_split[example.split].append(example)
    parts = [_emptiness(part) for part in (examples, *by_split.values())]
    if domains_stand_alone:
        parts += [[domain] for domain in parts[0]]
    return DETECTION_F1 if any(map(often_empty, parts)) else DETECTION_ACCURACY


def often_empty(domains: Collection[Emptiness], fewest: int = FEWEST_EMPTY) -> bool:
    """Whether finding nothing would earn a quarter of the marks, or most of one domain's."""
    empty, images = np.array(list(domains)).T
    share = max((empty / images).mean(), empty.sum() / images.sum())
    mostly_empty = (2 * empty > images) & (empty >= FEWEST_EMPTY)
    return bool((share >= COMMON_SHARE and empty.sum() >= fewest) or mostly_empty.any())


def _emptiness(examples: Iterable[Example]) -> list[Emptiness]:
    by_domain = defaultdict(list)
    for example in examples:
        by_domain[example.domain].append(not example.box_labels)
    return [(sum(empty), len(empty)) for empty in by_domain.values()]
