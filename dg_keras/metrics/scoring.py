"""Score a split by domain and by class, and compute the score that selects a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.dataset import Example, group_by
from dg_keras.metrics.detection import BOX_COUNTS, DETECTION_F1, boxes_in, domain_f1s

ByClass = Mapping[str, Mapping[str, Any]]
FULL_VOTE = 5
"""The validation images that a domain needs to weigh as much as any other in selection."""
RANKED_BY_MACRO_F1 = ("iwildcam",)
"""The benchmarks whose headline figure is macro F1. Only their tables show it."""


class ExampleScores(NamedTuple):
    """The score of each example of a split, in order, with what its other metrics need."""

    values: list[float]
    metrics_of: Callable[[Sequence[int]], dict[str, float]]
    """The task's other metrics, over the examples at some positions."""
    count_errors: list[int] | None = None
    boxes: np.ndarray | None = None  # A detector's `BOX_COUNTS`, a row for each image.
    classes: ByClass | None = None  # The split's scores by class; None for a one-class detector.


def by_domain(examples: Sequence[Example], scores: ExampleScores) -> dict[str, Any]:
    """Make a split's entry in `results.json`.

    Its `mean` and `worst` are over the domains, each weighing the same; `pooled_accuracy` is the
    mean over images.
    """
    domains: dict[str, dict[str, Any]] = {}
    for domain, rows in positions_by_key([example.domain for example in examples]).items():
        value = fmean(scores.values[row] for row in rows)
        domains[domain] = {"value": value, "count": len(rows), "metrics": scores.metrics_of(rows)}
        if scores.boxes is not None:
            domains[domain]["boxes"] = box_totals(scores.boxes[rows])
    values = [scored["value"] for scored in domains.values()]
    pooled = {"pooled_accuracy": fmean(scores.values), **scores.metrics_of(range(len(examples)))}
    split = {"mean": fmean(values), "worst": min(values), "metrics": pooled, "domains": domains}
    if scores.classes:
        split["classes"] = scores.classes
    return split


def box_totals(boxes: np.ndarray) -> dict[str, int]:
    """Make a domain's `boxes` in `results.json`, from each image's row of `BOX_COUNTS`."""
    totals = dict(zip(BOX_COUNTS, boxes.sum(axis=0).tolist(), strict=True))
    return totals | {"empty_images": int(np.count_nonzero(boxes[:, 0] == 0))}


def selection_weights(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Weigh validation domains of these sizes, for selecting a model.

    Each has one vote, unless it is so small that its score is mostly noise. Its images then count
    as much as those of the average other domain.
    """
    sizes = np.asarray(sizes, float)
    large = sizes >= FULL_VOTE
    return np.where(large, 1, sizes / (sizes[large].mean() if large.any() else sizes.max()))


def selection_score(domains: Sequence[Mapping[str, Any]], metric: str) -> float:
    """Compute what checkpoints and trials are chosen by, from their validation domains' entries.

    A detector that hits nothing scores 0, whatever empty images would earn it.
    """
    values, sizes = (np.array([each[key] for each in domains]) for key in ("value", "count"))
    if all(domain.get("boxes") for domain in domains):
        boxes = boxes_in(domains)
        if not boxes[:, 2].any():
            return 0.0
        if metric == DETECTION_F1:
            has_objects = boxes[:, 0] > 0
            values = domain_f1s(boxes)[has_objects]
            sizes = np.minimum(sizes, boxes[:, 0])[has_objects]
    return fmean(values.tolist(), selection_weights(sizes).tolist())


def by_class(
    true: Iterable[str], predicted: Iterable[str], hits: Iterable[str]
) -> dict[str, dict[str, Any]]:
    """Compute each class's counts, recall and precision. A share of nothing is None.

    Args:
        true: The class of every image or true box. Each argument may also be a `Counter`.
        predicted: The class of every answer.
        hits: The class of every right answer.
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
    """Score several sets of images by class, as if they were one."""
    totals = {key: Counter[str]() for key in ("count", "predicted", "hits")}
    for classes in parts:
        for key, total in totals.items():
            total.update({name: own[key] for name, own in classes.items()})
    return by_class(*totals.values())


def weakest_first(classes: ByClass) -> list[str]:
    """Sort classes by recall, and then the larger first. Those only predicted come last."""

    def rank(name: str) -> tuple[bool, float, float]:
        own = classes[name]
        return not own["count"], own["recall"] or 0, -(own["count"] or own["predicted"])

    return sorted(classes, key=rank)


def never_predicted(classes: ByClass) -> list[str]:
    """List the classes that are never predicted, the largest first."""
    return [name for name in weakest_first(classes) if not classes[name]["predicted"]]


def balanced_accuracy(classes: ByClass) -> float:
    """Average the recall of the classes that are present."""
    return fmean(own["recall"] for own in classes.values() if own["count"])


def macro_f1(classes: ByClass) -> float:
    """Average the F1 of the classes that are present, as WILDS does for iWildCam."""
    present = (own for own in classes.values() if own["count"])
    return fmean(2 * own["hits"] / (own["count"] + own["predicted"]) for own in present)


def shortlist(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def positions_by_key(keys: Sequence[str]) -> dict[str, list[int]]:
    """Group the positions in `keys` by their key, with the keys sorted."""
    return dict(sorted(group_by(range(len(keys)), keys.__getitem__).items()))
