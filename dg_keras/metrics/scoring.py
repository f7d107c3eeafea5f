"""Scores by class, which show a class that a high accuracy hides."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.dataset import Example
from dg_keras.metrics.detection import BOX_COUNTS, DETECTION_F1, boxes_in, domain_f1s

ByClass = Mapping[str, Mapping[str, Any]]


def by_class(
    true: Iterable[str], predicted: Iterable[str], hits: Iterable[str]
) -> dict[str, dict[str, Any]]:
    """Each class's counts, recall and precision; a share of nothing is None.

    Args:
        true: the class of every image or true box. Each argument may also be a `Counter`.
        predicted: that of every answer.
        hits: that of every right answer.
    """
    present, said, right = Counter(true), Counter(predicted), Counter(hits)
    return {
        name: {
            "count": present[name],
            "predicted": said[name],
            "hits": right[name],
            "recall": right[name] / present[name] if present[name] else None,
            "precision": right[name] / said[name] if said[name] else None,
        }
        for name in sorted(present + said)
    }


def sum_class_scores(parts: Iterable[ByClass]) -> dict[str, dict[str, Any]]:
    """The scores of several sets of images, as if they were one."""
    totals = {key: Counter[str]() for key in ("count", "predicted", "hits")}
    for classes in parts:
        for key, total in totals.items():
            total.update({name: own[key] for name, own in classes.items()})
    return by_class(*totals.values())


def weakest_first(classes: ByClass) -> list[str]:
    """By recall, and of equals the larger first. Classes that are only predicted come last."""

    def rank(name: str) -> tuple[bool, float, float]:
        own = classes[name]
        return not own["count"], own["recall"] or 0, -(own["count"] or own["predicted"])

    return sorted(classes, key=rank)


def never_predicted(classes: ByClass) -> list[str]:
    """The largest first."""
    return [name for name in weakest_first(classes) if not classes[name]["predicted"]]


def balanced_accuracy(classes: ByClass) -> float:
    """The mean recall of the classes that are present."""
    return fmean(own["recall"] for own in classes.values() if own["count"])


def macro_f1(classes: ByClass) -> float:
    """The mean F1 of the classes that are present: WILDS's measure for iWildCam."""
    present = (own for own in classes.values() if own["count"])
    return fmean(2 * own["hits"] / (own["count"] + own["predicted"]) for own in present)


# SEAM Scoring a split's predictions domain by domain, and the score that selects a model.


FULL_VOTE = 5
"""In selection, a domain needs this many validation images to weigh as much as any other."""


class ExampleScores(NamedTuple):
    """Of each example of a split, in order."""

    values: list[float]
    metrics_of: Callable[[Sequence[int]], dict[str, float]]
    """The task's other metrics, over the examples at some positions."""
    count_errors: list[int] | None = None
    boxes: np.ndarray | None = None
    """A detector's `BOX_COUNTS`, a row for each image."""
    classes: ByClass | None = None
    """Of the whole split, unless a detector has only one class."""


def by_domain(examples: Sequence[Example], judgement: ExampleScores) -> dict[str, Any]:
    """A split's entry in `results.json`."""
    values, other_metrics, boxes = judgement.values, judgement.metrics_of, judgement.boxes
    domains: dict[str, dict[str, Any]] = {
        domain: {
            "value": fmean(values[row] for row in rows),
            "count": len(rows),
            "metrics": other_metrics(rows),
            **({} if boxes is None else {"boxes": box_totals(boxes[rows])}),
        }
        for domain, rows in positions_by_key([example.domain for example in examples]).items()
    }
    domain_values = [scored["value"] for scored in domains.values()]
    return {
        "mean": fmean(domain_values),
        "worst": min(domain_values),
        "metrics": {"pooled_accuracy": fmean(values), **other_metrics(range(len(examples)))},
        "domains": domains,
        **({"classes": judgement.classes} if judgement.classes else {}),
    }


def box_totals(boxes: np.ndarray) -> dict[str, int]:
    """A domain's `boxes` in `results.json`, from a row of `BOX_COUNTS` for each of its images."""
    totals = dict(zip(BOX_COUNTS, boxes.sum(axis=0).tolist(), strict=True))
    return totals | {"empty_images": int(np.count_nonzero(boxes[:, 0] == 0))}


def selection_weights(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """The weight in selection of validation domains of these sizes.

    Each has one vote, unless it is so small that its score is mostly noise. Its images then count
    as much as those of the average other domain.
    """
    sizes = np.asarray(sizes, float)
    large = sizes >= FULL_VOTE
    return np.where(large, 1, sizes / (sizes[large].mean() if large.any() else sizes.max()))


def selection_score(domains: Sequence[Mapping[str, Any]], metric: str) -> float:
    """What checkpoints and trials are chosen by, from the entries of their validation domains.

    A detector that hits nothing scores 0, whatever empty images would earn it.
    """
    values, sizes = (np.array([each[key] for each in domains]) for key in ("value", "count"))
    if all(domain.get("boxes") for domain in domains):
        boxes = boxes_in(domains)
        if not boxes[:, 2].any():
            return 0.0
        if metric == DETECTION_F1:
            held = boxes[:, 0] > 0
            values, sizes = domain_f1s(boxes)[held], np.minimum(sizes, boxes[:, 0])[held]
    return fmean(values.tolist(), selection_weights(sizes).tolist())


def shortlist(names: Sequence[str], most: int = 20) -> str:
    """The first names of a list that may be long."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def positions_by_key(keys: Sequence[str]) -> dict[str, list[int]]:
    """The positions of each key, keys sorted."""
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return dict(sorted(positions.items()))
