"""One figure of a report: its value for each seed, and what it is a figure of."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from dg_keras.metrics import intervals

Quantity = Literal["mean", "worst", "domain", "difference", "domain_difference", "gap", "class"]
NO_IMAGE_SCORES, NOT_A_MEAN, ONE_MODEL = "no image scores", "not resampled", "one model"
FINDS_NOTHING, NO_OBJECTS = "the leader finds nothing", "no objects"


@dataclass(frozen=True)
class Metric:
    key: str | None = None
    """Among a split's `metrics` in results.json. None is the task's own score."""
    name: str = ""
    unit: str = "in %"
    scale: int = 100
    digits: int = 1
    lower_is_better: bool = False

    def text(self, value: float, sign: str = "") -> str:
        return f"{self.scale * value:{sign}z.{self.digits}f}"


MAIN = Metric()
COUNT_ERROR = Metric("count_mae", "count error", "in objects an image; lower is better", 1, 2, True)
WORST = Metric("worst", "worst test domain")
"""Of a difference in each run's lowest domain, which need not be the same one."""
OTHER_METRICS = (Metric("ap50", "AP50"), COUNT_ERROR, Metric("macro_f1", "macro F1"))
"""Each has a table if the runs' results hold it."""


@dataclass(frozen=True, eq=False)
class Score:
    method: str
    fold: str | None
    """None for the mean over folds."""
    split: str
    quantity: Quantity
    domain: str | None = None
    metric: Metric = MAIN
    class_name: str | None = None
    in_distribution: bool = False
    finds_nothing: bool = False
    """Whether most of its detectors hit no object. Of a difference: those of the side ahead."""
    stands_apart: bool = False
    """Whether its models are adapted or combined, and so in no contest with the others."""
    spans_seeds: bool = False
    """Whether it is of one model that several seeds went into."""
    by_seed: Mapping[int, float] = field(default_factory=dict)
    problem: str | None = None
    """Why there is no figure. Then no seed has a value, so that none can be averaged."""
    baseline: str | None = None
    comparisons: int = 1
    over_images: tuple[float, float] | None = None
    """A difference's interval from resampling the test images."""
    not_resampled: str = NO_IMAGE_SCORES
    """Why it has none."""

    @cached_property
    def estimate(self) -> intervals.Estimate | None:
        if self.problem:
            return None
        return intervals.estimate(list(self.by_seed.values()), self.comparisons)

    @property
    def verdict(self) -> str:
        """Better or worse only if neither other seeds nor other test images could explain it."""
        if self.estimate is None:
            return "no verdict"
        if self.reason:
            return f"no verdict: {self.reason}"
        if self._may_be_chance():
            return "not distinguishable"
        return "better" if (self.estimate.mean < 0) == self.metric.lower_is_better else "worse"

    @property
    def reason(self) -> str | None:
        """Why a difference that has a figure has no verdict."""
        if self.estimate is None:
            return None
        if self.estimate.margin is None:
            return ONE_MODEL if self.spans_seeds else "one seed"
        if self._may_be_chance():
            return None
        if self.finds_nothing:
            return FINDS_NOTHING
        if self.over_images is None:
            return self.not_resampled
        if math.isinf(self.over_images[0]):
            return "too few test images or groups"
        return None if intervals.verdict(self.estimate) else "the seeds do not vary"

    def _may_be_chance(self) -> bool:
        assert self.estimate
        low, high = self.over_images or (-math.inf, math.inf)
        covers_zero = math.isfinite(low) and max(low, -high) <= intervals.ROUNDING
        return covers_zero or intervals.verdict(self.estimate) == "not distinguishable"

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
        """Paired by seed."""
        mine, theirs = self.by_seed, other.by_seed
        if self.spans_seeds and other.estimate:  # No seed of theirs is its twin.
            theirs = dict.fromkeys(mine, other.estimate.mean)
        by_seed = {seed: mine[seed] - theirs[seed] for seed in mine if seed in theirs}
        problem = None
        if not by_seed:
            problem = "incomplete" if self.problem or other.problem else "no seed in common"
            problem = NO_OBJECTS if self.problem == NO_OBJECTS else problem
        ahead = self if (sum(by_seed.values()) < 0) == self.metric.lower_is_better else other
        difference = replace(self, quantity=quantity, by_seed=by_seed, problem=problem)
        return replace(difference, finds_nothing=ahead.finds_nothing)

    def withheld(self, problem: str) -> "Score":
        return replace(self, by_seed={}, problem=problem)

    def __str__(self) -> str:
        """As `61.2 ± 0.4`."""
        if self.estimate is None:
            return str(self.problem)
        sign = "+" if self.quantity in ("difference", "domain_difference") else ""
        mean = self.metric.text(self.estimate.mean, sign)
        margin = self.estimate.margin
        return mean if margin is None else f"{mean} ± {self.metric.text(margin)}"


def best_scores(scores: Iterable[Score]) -> set[Score]:
    """Those that no other row beats, to the digits shown. A row with no rival is not best."""
    contests = defaultdict(list)
    for score in scores:
        if (
            score.estimate
            and not (score.stands_apart or score.finds_nothing)
            and score.quantity in ("mean", "worst", "domain")
        ):
            shown = float(score.metric.text(score.estimate.mean))
            contest = (score.fold, score.split, score.quantity, score.domain, score.metric)
            contests[contest].append((-shown if score.metric.lower_is_better else shown, score))
    best = set()
    for rivals in contests.values():
        if len({score.method for _, score in rivals}) > 1:
            top = max(merit for merit, _ in rivals)
            best |= {score for merit, score in rivals if merit == top}
    return best


# SEAM A table of a report, before it takes the form of any file.


Cell = str | Score


@dataclass(frozen=True)
class Table:
    title: str
    heads: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    text_columns: Sequence[int] = (0,)
    """These are set to the left, and figures to the right."""
    is_detail: bool = False
    """The terminal leaves it out."""


def scores_in(tables: Iterable[Table]) -> list[Score]:
    cells = (cell for table in tables for row in table.rows for cell in row)
    return [cell for cell in cells if isinstance(cell, Score)]
