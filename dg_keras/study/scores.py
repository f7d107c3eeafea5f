"""One figure of a report, with its intervals and its verdict.

The interval over seeds is a t interval. A difference between two rows has a second one, from
resampling the test images. `metrics/intervals.py` computes both. With m rows beside the
baseline, each is at the level 1 − 0.05/m (Bonferroni). Neither covers the choice of domains.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from dg_keras.metrics import intervals
from dg_keras.metrics.detection import DETECTION_F1, mean_f1
from dg_keras.metrics.pairing import match_names
from dg_keras.runs.results import ImageScores, stored_names
from dg_keras.study.naming import groups_by
from dg_keras.study.records import Record

Quantity = Literal["mean", "worst", "domain", "difference", "domain_difference", "gap", "class"]
NO_IMAGE_SCORES, NOT_A_MEAN, ONE_MODEL = "no image scores", "not resampled", "one model"
FINDS_NOTHING, NO_OBJECTS = "the leader finds nothing", "no objects"
REASONS = {
    FINDS_NOTHING: "A detector that hits no object owes its lead to the images, so it is not "
    "called better.",
    ONE_MODEL: "A model that is made of several seeds is compared with its baseline's mean over "
    "seeds. There is only one, so it has no interval over seeds, and no verdict.",
    NO_IMAGE_SCORES: "Where a run keeps no scores/test.csv, and its data or predictions have moved "
    "or changed, the test images cannot be resampled, so nothing is called better or worse.",
    NOT_A_MEAN: "This is no mean over images and is not resampled, so nothing is called better or "
    "worse by it.",
}
"""The note under a table for each reason that a difference has no verdict."""


@dataclass(frozen=True)
class Metric:
    key: str | None = None
    """Its key among a split's `metrics` in results.json, or None for the task's own score."""
    name: str = ""
    unit: str = "in %"
    scale: int = 100
    digits: int = 1
    lower_is_better: bool = False

    def text(self, value: float, sign: str = "") -> str:
        return f"{self.scale * value:{sign}z.{self.digits}f}"


MAIN = Metric()
_PER_IMAGE = "in objects an image; lower is better"
COUNT_ERROR = Metric("count_mae", "count error", _PER_IMAGE, 1, digits=2, lower_is_better=True)
WORST = Metric("worst", "worst test domain")
"""The score of each run's lowest domain, which need not be the same one in all runs."""
OTHER_METRICS = (Metric("ap50", "AP50"), COUNT_ERROR, Metric("macro_f1", "macro F1"))
"""The metrics that get a table if the runs' results hold them."""


@dataclass(frozen=True, eq=False)
class Score:
    """A figure's value for each seed, and what it is a figure of. It prints as `61.2 ± 0.4`."""

    method: str
    fold: str | None
    """The fold or scheme, or None for the mean over folds."""
    split: str
    quantity: Quantity
    domain: str | None = None
    metric: Metric = MAIN
    class_name: str | None = None
    in_distribution: bool = False
    finds_nothing: bool = False
    """True if most of its detectors hit no object; for a difference, those of the side ahead."""
    stands_apart: bool = False
    """True if it is in no contest: adapted, combined, an oracle's, or by a misleading metric."""
    spans_seeds: bool = False
    """True if it is of one model that several seeds went into."""
    by_seed: Mapping[int, float] = field(default_factory=dict)
    problem: str | None = None
    """The reason that there is no figure. Then no seed has a value, so none can be averaged."""
    baseline: str | None = None
    comparisons: int = 1
    over_images: tuple[float, float] | None = None
    """A difference's interval from resampling the test images."""
    not_resampled: str = NO_IMAGE_SCORES
    """The reason that `over_images` is None."""

    @cached_property
    def estimate(self) -> intervals.Estimate | None:
        if self.problem:
            return None
        return intervals.estimate(list(self.by_seed.values()), self.comparisons)

    @property
    def verdict(self) -> str:
        """Say better or worse only if neither other seeds nor other images could explain it."""
        if self.estimate is None:
            return "no verdict"
        if self.reason:
            return f"no verdict: {self.reason}"
        if self._may_be_chance(self.estimate):
            return "not distinguishable"
        return "better" if (self.estimate.mean < 0) == self.metric.lower_is_better else "worse"

    @property
    def reason(self) -> str | None:
        """Say why a difference that has a figure has no verdict."""
        if self.estimate is None:
            return None
        if self.estimate.margin is None:
            return ONE_MODEL if self.spans_seeds else "one seed"
        if self._may_be_chance(self.estimate):
            return None
        if self.finds_nothing:
            return FINDS_NOTHING
        if self.over_images is None:
            return self.not_resampled
        if math.isinf(self.over_images[0]):
            return "too few test images or groups"
        return None if intervals.verdict(self.estimate) else "the seeds do not vary"

    def _may_be_chance(self, estimate: intervals.Estimate) -> bool:
        low, high = self.over_images or (-math.inf, math.inf)
        covers_zero = math.isfinite(low) and max(low, -high) <= intervals.ROUNDING
        return covers_zero or intervals.verdict(estimate) == "not distinguishable"

    @cached_property
    def detectable(self) -> float | None:
        """The least true gain that each of a difference's intervals would probably show."""
        margin = self.estimate and self.estimate.margin
        if self.quantity != "difference" or not margin or margin <= intervals.ROUNDING:
            return None
        gains = [intervals.detectable_over_seeds(list(self.by_seed.values()), self.comparisons)]
        if self.over_images:
            gains.append(intervals.detectable_over_images(self.over_images, self.comparisons))
        return max(gains)

    def detectable_gain(self) -> str:
        if self.detectable is None:
            return ""
        return "none" if math.isinf(self.detectable) else self.metric.text(self.detectable)

    def interval_over_images(self) -> str:
        if self.over_images is None:
            return ""
        ends = (self.metric.text(end, "+") for end in self.over_images)
        return "unbounded" if math.isinf(self.over_images[0]) else " to ".join(ends)

    def minus(self, other: "Score", quantity: Quantity) -> "Score":
        """Subtract another score, seed by seed."""
        mine, theirs = self.by_seed, other.by_seed
        if self.spans_seeds and other.estimate:  # No seed of theirs is its twin.
            theirs = dict.fromkeys(mine, other.estimate.mean)
        by_seed = {seed: mine[seed] - theirs[seed] for seed in mine if seed in theirs}
        ahead = self if (sum(by_seed.values()) < 0) == self.metric.lower_is_better else other
        found = replace(self, quantity=quantity, by_seed=by_seed, finds_nothing=ahead.finds_nothing)
        if by_seed or self.problem == NO_OBJECTS:
            return found
        problem = "incomplete" if self.problem or other.problem else "no seed in common"
        return found.withheld(problem)

    def withheld(self, problem: str | None) -> "Score":
        return replace(self, by_seed={}, problem=problem) if problem else self

    def __str__(self) -> str:
        if self.estimate is None:
            return str(self.problem)
        sign = "+" if self.quantity in ("difference", "domain_difference") else ""
        mean = self.metric.text(self.estimate.mean, sign)
        margin = self.estimate.margin
        return mean if margin is None else f"{mean} ± {self.metric.text(margin)}"


class _Fold(NamedTuple):
    numbers: np.ndarray
    """The scores by run and then by image. A row's run is followed by its baseline's."""
    domains: np.ndarray
    units: list[str]
    """The unit of each image: itself, or its group, which is resampled whole."""


def resampled(difference: Score, pairs: Sequence[tuple[Record, Record]]) -> Score:
    """Give a difference its interval over images, or over groups. Seeds are averaged within it."""
    if difference.metric not in (MAIN, COUNT_ERROR):
        return replace(difference, not_resampled=NOT_A_MEAN)
    is_main = difference.metric == MAIN
    by_f1 = is_main and pairs[0][0].metric == DETECTION_F1
    column = "values" if is_main else "count_errors"
    folds = []
    for of_fold in groups_by(pairs, lambda pair: pair[0].planned.fold):
        found = [run.image_scores("test", with_boxes=by_f1) for pair in of_fold for run in pair]
        kept = [each for each in found if each]
        scores = [_by_name(each, kept[0]) for each in kept]
        numbers = [getattr(each, "boxes" if by_f1 else column) for each in scores]
        if len(scores) < len(found) or any(each is None for each in numbers):
            return difference
        if not all(np.array_equal(each.names, scores[0].names) for each in scores):
            return replace(difference, not_resampled="other test images")
        units = _units(scores, of_fold[0][0])
        folds.append(_Fold(np.abs(np.array(numbers)), scores[0].domains, units))
    if by_f1:
        return replace(difference, over_images=_f1_interval(folds, difference.comparisons))
    interval = intervals.resampled_interval(
        np.concatenate([(f.numbers[0::2] - f.numbers[1::2]).mean(axis=0) for f in folds]),
        np.concatenate([_weights(fold.domains, by_domain=is_main) for fold in folds]),
        np.concatenate([fold.units for fold in folds]),
        difference.comparisons,
    )
    return replace(difference, over_images=interval)


def _by_name(scores: ImageScores, first: ImageScores) -> ImageScores:
    """Sort the images, and name them as `first` does: a run may have kept whole paths."""
    if not np.array_equal(scores.names, first.names):
        names = match_names(scores.names.tolist(), first.names.tolist())
        scores = scores._replace(names=np.array([names.get(n, n) for n in scores.names.tolist()]))
    order = np.lexsort((scores.names, scores.domains))
    return ImageScores._make(None if each is None else each[order] for each in scores)


def _units(scores: Sequence[ImageScores], run: Record) -> list[str]:
    """Name each image's unit. Where only some runs know of groups, or only the data, those hold."""
    groups = max((each.groups for each in scores), key=lambda g: np.count_nonzero(g != ""))
    todays = {}
    if run.stored and run.stored.config.split_rule == 1:  # That rule ignores groups.
        with suppress(Exception):
            dataset = run.data.dataset(run.stored.config)
            names = stored_names(dataset)
            for e in filter(lambda e: e.group, dataset.examples):
                todays[e.domain, e.name] = todays[e.domain, names.get(e.name, e.name)] = e.group
    units = []
    for kept, domain, name in zip(groups, scores[0].domains, scores[0].names, strict=True):
        group = kept or todays.get((domain, name))
        units.append(f"group/{group}" if group else f"image/{domain}/{name}")
    return units


def _weights(domains: np.ndarray, *, by_domain: bool) -> np.ndarray:
    """Give each image its share of its fold's score."""
    if not by_domain:
        return np.full(len(domains), 1 / len(domains))
    _, members, counts = np.unique(domains, return_inverse=True, return_counts=True)
    return 1 / (len(counts) * counts[members])


def _f1_interval(folds: Sequence[_Fold], comparisons: int) -> tuple[float, float]:
    """Compute F1 anew from the counts of boxes in each half of the units, as it is no mean."""
    from scipy import sparse  # Slow to import.

    domains: dict[tuple[int, str], int] = {}
    units = defaultdict[str, Counter[int]](Counter)
    runs = len(folds[0].numbers)
    for number, fold in enumerate(folds):
        rows = fold.numbers.swapaxes(0, 1).reshape(len(fold.units), -1)
        for unit, domain, row in zip(fold.units, fold.domains, rows, strict=True):
            start = domains.setdefault((number, domain), len(domains)) * len(row)
            units[unit].update({start + at: row[at] for at in np.flatnonzero(row).tolist()})
    kinds = Counter(tuple(sorted(boxes.items())) for boxes in units.values())
    matrix = sparse.dok_array((len(kinds), len(domains) * runs * 3))
    for at, kind in enumerate(kinds):
        for column, count in kind:
            matrix[at, column] = count

    def difference(halves: np.ndarray) -> np.ndarray:
        scores = mean_f1(halves.reshape(len(halves), len(domains), runs, 3).swapaxes(1, 2))
        return (scores[:, 0::2] - scores[:, 1::2]).mean(axis=1)

    counts = np.array(list(kinds.values()))
    return intervals.interval_over_halves(matrix.tocsc(), counts, difference, comparisons)
