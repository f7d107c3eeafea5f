"""A total from every image's predicted count and a random sample's true counts.

A line through the sample gives the model's error from its count, and corrects the unchecked
images: survey sampling's regression estimator, a form of prediction-powered inference. Ten points
say little of a slope, so it is drawn towards that of a constant error.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from dg_keras.assess.estimates import TAIL, Interval

USUAL_SLOPE = 0.3
"""Before any check, the standard deviation of the error for each further object counted."""
FEWEST_FOR_SLOPE = 5


class Errors:
    """How the model errs, by two or more checked images."""

    def __init__(self, predicted: np.ndarray, true: np.ndarray) -> None:
        errors, self.sample = true - predicted, len(true)
        self._mean_error, self._mean_count = errors.mean(), predicted.mean()
        self._seen = predicted.min(), predicted.max()
        centred = predicted - self._mean_count
        noise = errors.var(ddof=1) + 1 / self.sample
        self._weight = centred @ centred + noise / USUAL_SLOPE**2
        if self.sample < FEWEST_FOR_SLOPE:  # Fitting it would leave nothing to show the spread.
            self._weight = math.inf
        self._slope = centred @ errors / self._weight
        left = errors - self._mean_error - self._slope * centred
        self.freedom = float(self.sample - 1 - centred @ centred / self._weight)
        self._spread = left @ left / self.freedom
        if self.sample < FEWEST_FOR_SLOPE:  # The imagined error is then much of the evidence.
            self.freedom += 1

    def correcting(self, predicted: np.ndarray, true: np.ndarray, *, is_borrowed: bool) -> "Part":
        """`true` is NaN for the images that were not checked, of which there must be some."""
        rest = predicted[np.isnan(true)]
        offset = float((rest - self._mean_count).sum())
        expected = max(0.0, rest.sum() + len(rest) * self._mean_error + self._slope * offset)
        # A few equal errors do not show that all are equal. So one more error is imagined, of the
        # size that chance gives a count: its square root. It matters less as the sample grows.
        spread = self._spread + max(1.0, rest.mean(), expected / len(rest)) / self.sample
        # A count unlike any that was checked, such as 0 in a full field, may be the model's
        # failure. Its whole distance from the checked ones is taken as two standard deviations.
        beyond = rest - rest.clip(*self._seen)
        unseen = (beyond[beyond < 0].sum() ** 2 + beyond[beyond > 0].sum() ** 2) / 4
        reaching = unseen + spread * offset**2 / self._weight
        counted, sample = float(np.nansum(true)), (self.sample, self.freedom)
        return Part(counted, len(rest), expected, spread, reaching, *sample, is_borrowed)

    def lent_to(self, strata: Sequence[tuple[np.ndarray, np.ndarray]]) -> "Part":
        """One part for strata, as (predicted, true), that have one count or none.

        A lone count corrects its own stratum, which is unbiased. Each stratum may err as a whole
        by as much as the images of this wider sample differ.
        """
        expected, sizes = 0.0, []
        for predicted, true in strata:
            known = ~np.isnan(true)
            error = (true - predicted)[known].mean() if known.any() else self._mean_error
            sizes.append(int((~known).sum()))
            expected += max(0.0, predicted[~known].sum() + sizes[-1] * error)
        predicted, true = map(np.concatenate, zip(*strata, strict=True))
        part = self.correcting(predicted, true, is_borrowed=False)
        apart = part.spread * sum(size**2 for size in sizes)
        return replace(part, expected=expected, reaching=part.reaching + apart)


@dataclass(frozen=True)
class Part:
    """Some images' share in a total."""

    counted: float
    """By hand."""
    unchecked: int = 0
    expected: float = 0.0
    """In the unchecked images."""
    spread: float = 0.0
    """The variance of one image's error."""
    reaching: float = 0.0
    """The variance that comes of unchecked images being unlike the checked ones."""
    sample: int = 1
    freedom: float = 1.0
    is_borrowed: bool = False

    @property
    def estimate(self) -> float:
        return self.counted + self.expected

    @property
    def variance(self) -> float:
        # A group's images may all err alike, which a sample of other images cannot show.
        independent = 1 if self.is_borrowed else max(self.unchecked, 1)
        return self.unchecked**2 * self.spread * (1 / self.sample + 1 / independent) + self.reaching

    def after_checking(self, more: int) -> "Part":
        """As it would be if they turned out as expected."""
        left = 1 - more / max(self.unchecked, 1)
        return replace(
            self,
            counted=self.estimate - left * self.expected,
            unchecked=self.unchecked - more,
            expected=left * self.expected,
            reaching=self.reaching * (left * self.sample / (self.sample + more)) ** 2,
            sample=self.sample + more,
            freedom=self.freedom + more,
        )


def part_of(predicted: np.ndarray, true: np.ndarray, lender: Errors | None = None) -> Part:
    """`true` is NaN for the images that were not checked.

    A group with too few counts of its own takes the errors of a wider sample, its `lender`.
    """
    if not np.isnan(true).any():
        return Part(float(true.sum()))
    errors = lender or errors_of(predicted, true)
    return errors.correcting(predicted, true, is_borrowed=lender is not None)


def errors_of(predicted: np.ndarray, true: np.ndarray) -> Errors:
    known = ~np.isnan(true)
    return Errors(predicted[known], true[known])


def total_of(parts: Sequence[Part]) -> Interval:
    """Of parts that were sampled apart. Its limits are whole numbers."""
    estimate, reach = sum(part.estimate for part in parts), _reach(parts)
    if not reach:
        return Interval(*[round(estimate)] * 3)
    # Counts are skewed, and a small sample tends to miss the crowded images. The upper limit is
    # that of a variance which grows with the total.
    ratio = reach / max(estimate, reach)
    high = estimate + reach * (ratio / 2 + math.sqrt(1 + ratio**2 / 4))
    low = max(estimate - reach, sum(part.counted for part in parts))
    return Interval(round(estimate), math.floor(low), math.ceil(high))


def _reach(parts: Sequence[Part]) -> float:
    """Student's half-width, with Satterthwaite's degrees of freedom."""
    open_parts = [part for part in parts if part.unchecked]
    if not open_parts:
        return 0.0
    variance = sum(part.variance for part in open_parts)
    freedom = variance**2 / sum(part.variance**2 / part.freedom for part in open_parts)
    return float(stats.t.ppf(1 - TAIL, freedom)) * math.sqrt(variance)
