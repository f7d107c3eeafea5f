"""Intervals over seeds and over test images, and what they allow one to say of a difference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any, Literal

import numpy as np
from scipy.special import nctdtrinc, ndtri, stdtrit  # Far quicker to import than scipy.stats.

CONFIDENCE, POWER = 0.95, 0.8
ROUNDING = 1e-12  # Scores closer than this differ only by how they were summed.
RESAMPLES = 20_000
_DRAWS_AT_ONCE = 1_000_000

Verdict = Literal["better", "worse", "not distinguishable"]


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # Half the interval's width. One value gives none.

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)


def estimate(values: Sequence[float], comparisons: int = 1) -> Estimate:
    """Estimate a mean, with an interval so wide that `comparisons` hold at once (Bonferroni)."""
    count, mean = len(values), fmean(values)
    if count == 1:
        return Estimate(mean, None)
    quantile = float(stdtrit(count - 1, 1 - _tail(comparisons)))
    return Estimate(mean, quantile * stdev(values) / math.sqrt(count))


def _tail(comparisons: int) -> float:
    return (1 - CONFIDENCE) / (2 * comparisons)


def detectable_over_seeds(differences: Sequence[float], comparisons: int = 1) -> float:
    """Find the true gain at which `estimate` excludes zero with the chance `POWER`."""
    count = len(differences)
    quantile = stdtrit(count - 1, 1 - _tail(comparisons))
    shift = float(nctdtrinc(count - 1, 1 - POWER, quantile))
    return shift * stdev(differences) / math.sqrt(count)


def detectable_over_images(interval: tuple[float, float], comparisons: int = 1) -> float:
    """Find the true gain at which a `resampled_interval` excludes zero with the chance `POWER`."""
    quantile = float(ndtri(1 - _tail(comparisons)))
    return (interval[1] - interval[0]) / 2 * (1 + float(ndtri(POWER)) / quantile)


def verdict(difference: Estimate) -> Verdict | None:
    """Judge paired differences by whether their interval excludes zero; None if it cannot tell.

    Scores are discrete, so a few seeds can give one and the same difference by chance. An
    interval of no width is then no evidence that the difference is real.
    """
    if difference.margin is None:
        return None
    if abs(difference.mean) <= max(difference.margin, ROUNDING):
        return "not distinguishable"
    if difference.margin <= ROUNDING:
        return None
    return "better" if difference.mean > 0 else "worse"


def resampled_interval(
    differences: np.ndarray, weights: np.ndarray, units: np.ndarray, comparisons: int = 1
) -> tuple[float, float]:
    """Find an interval for a weighted mean of paired differences, from random halves of the units.

    It excludes zero just when the test that flips each unit's sign rejects, which for right and
    wrong answers is McNemar's exact test. Unlike a bootstrap's it holds for few units: with too
    few to show anything, it is unbounded. Images with equal `units` are kept or dropped together.
    """
    members = np.unique(units, return_inverse=True)[1]
    sums = np.stack([np.bincount(members, each) for each in (weights * differences, weights)], 1)
    # Most units are alike, so it is enough to draw how many of each kind are kept.
    kinds, counts = np.unique(sums, axis=0, return_counts=True)

    def mean(halves: np.ndarray) -> np.ndarray:
        totals, sizes = halves.T
        return np.divide(totals, sizes, out=np.full(len(sizes), np.nan), where=sizes > 0)

    return interval_over_halves(kinds, counts, mean, comparisons)


def interval_over_halves(
    kinds: Any,
    counts: np.ndarray,
    statistic: Callable[[np.ndarray], np.ndarray],
    comparisons: int = 1,
) -> tuple[float, float]:
    """Find an interval for any function of sums over units, from random halves of the units.

    Args:
        kinds: A matrix, dense or sparse, with a row of numbers for each kind of unit.
        counts: How many units are of each kind.
        statistic: From the sums of those rows over each half, its value, or NaN if it has none.
        comparisons: As for `estimate`.
    """
    generator, rows = np.random.default_rng(0), max(1, _DRAWS_AT_ONCE // max(kinds.shape))
    shapes = [(min(rows, RESAMPLES - start), len(counts)) for start in range(0, RESAMPLES, rows)]
    values = np.hstack([statistic(generator.binomial(counts, 0.5, s) @ kinds) for s in shapes])

    def lower_end(values: np.ndarray) -> float:
        known = np.where(np.isnan(values), -np.inf, values)
        return float(np.quantile(known, _tail(comparisons), method="lower"))

    return lower_end(values), -lower_end(-values)
