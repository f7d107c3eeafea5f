"""Scores by class, which show a class that a high accuracy hides."""

from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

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


def summed(parts: Iterable[ByClass]) -> dict[str, dict[str, Any]]:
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
