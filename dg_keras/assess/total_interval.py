"""A total and its 95% interval, from every image's predicted count and a sample's true counts.

A line through the sample gives the model's error from its count, and corrects the unchecked
images: survey sampling's regression estimator, a form of prediction-powered inference. Ten points
say little of a slope, so it is drawn towards that of a constant error.

Strata are corrected apart and then added. So is each class, so classes need not add up to the
total exactly. The interval has the finite-population correction, and closes once all is counted.
It assumes that the hand counts are right, and a small sample can miss rare, gross failures.

Throughout, `true` is NaN for an image that was not checked.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from dg_keras.assess.estimates import TAIL, Interval, Statistic
from dg_keras.assess.sample import FEWEST_PER_STRATUM, is_front

FEWEST_COUNTS = 5
"""Fewer give no interval for a site, and no slope for a stratum."""
USUAL_SLOPE = 0.3
"""Before any check, the standard deviation of the error for each further object counted."""


def total_interval(parts: Sequence["Subtotal"]) -> Interval:
    """Add up subtotals that were sampled apart. The limits are whole numbers."""
    estimate = sum(part.estimate for part in parts)
    uncertain = [part for part in parts if part.unchecked]
    if not uncertain:
        return Interval(round(estimate), round(estimate), round(estimate))
    # Student's half-width, with Satterthwaite's degrees of freedom.
    variance = sum(part.variance for part in uncertain)
    degrees = variance**2 / sum(part.variance**2 / part.degrees for part in uncertain)
    half_width = float(stats.t.ppf(1 - TAIL, degrees)) * math.sqrt(variance)
    # Counts are skewed, and a small sample tends to miss the crowded images. The upper limit is
    # that of a variance which grows with the total.
    ratio = half_width / max(estimate, half_width)
    high = estimate + half_width * (ratio / 2 + math.sqrt(1 + ratio**2 / 4))
    low = max(estimate - half_width, sum(part.counted for part in parts))
    return Interval(round(estimate), math.floor(low), math.ceil(high))


@dataclass(frozen=True)
class Subtotal:
    """The objects in some images: those counted by hand, and those expected in the others."""

    counted: float
    unchecked: int = 0
    expected: float = 0.0
    error_variance: float = 0.0
    """The variance of one image's error."""
    extrapolation: float = 0.0
    """The variance that comes of unchecked images being unlike the checked ones."""
    sample_size: int = 1
    degrees: float = 1.0
    is_borrowed: bool = False

    @property
    def estimate(self) -> float:
        return self.counted + self.expected

    @property
    def variance(self) -> float:
        # A group's images may all err alike, which a sample of other images cannot show.
        independent = 1 if self.is_borrowed else max(self.unchecked, 1)
        of_mean = self.error_variance * (1 / self.sample_size + 1 / independent)
        return self.unchecked**2 * of_mean + self.extrapolation

    def after_checking(self, more: int) -> "Subtotal":
        """Foresee the subtotal after so many more counts, if they turn out as expected."""
        left, size = 1 - more / max(self.unchecked, 1), self.sample_size + more
        return replace(
            self,
            counted=self.estimate - left * self.expected,
            unchecked=self.unchecked - more,
            expected=left * self.expected,
            extrapolation=self.extrapolation * (left * self.sample_size / size) ** 2,
            sample_size=size,
            degrees=self.degrees + more,
        )


def subtotal(
    predicted: np.ndarray, true: np.ndarray, borrowed: "ErrorLine | None" = None
) -> Subtotal:
    """Correct some images' counts by their own checks, or by a wider sample's `borrowed` errors."""
    if not np.isnan(true).any():
        return Subtotal(float(true.sum()))
    part = (borrowed or ErrorLine(predicted, true)).correct(predicted, true)
    return replace(part, is_borrowed=borrowed is not None)


class ErrorLine:
    """The model's error as a line in its count, fitted to two or more checked images."""

    def __init__(self, predicted: np.ndarray, true: np.ndarray) -> None:
        known = ~np.isnan(true)
        counts, errors = predicted[known], (true - predicted)[known]
        self.size, self.range = len(counts), (counts.min(), counts.max())
        self.mean_error, self.mean_count = errors.mean(), counts.mean()
        centred, noise = counts - self.mean_count, errors.var(ddof=1) + 1 / self.size
        is_small = self.size < FEWEST_COUNTS  # A slope would leave nothing to show the spread.
        self.precision = math.inf if is_small else centred @ centred + noise / USUAL_SLOPE**2
        self.slope = centred @ errors / self.precision
        residuals = errors - self.mean_error - self.slope * centred
        self.degrees = float(self.size - 1 - centred @ centred / self.precision)
        self.variance = residuals @ residuals / self.degrees
        if is_small:  # The error that `correct` imagines is then much of the evidence.
            self.degrees += 1

    def correct(self, predicted: np.ndarray, true: np.ndarray) -> Subtotal:
        """Correct the images that were not checked, of which there must be some."""
        rest = predicted[np.isnan(true)]
        offset = float((rest - self.mean_count).sum())
        expected = max(0.0, rest.sum() + len(rest) * self.mean_error + self.slope * offset)
        # A few equal errors do not show that all are equal. So one more error is imagined, of the
        # size that chance gives a count: its square root. It matters less as the sample grows.
        variance = self.variance + max(1.0, rest.mean(), expected / len(rest)) / self.size
        # A count unlike any that was checked, such as 0 in a full field, may be the model's
        # failure. Its whole distance from the checked ones is taken as two standard deviations.
        beyond = rest - rest.clip(*self.range)
        unseen = (beyond[beyond < 0].sum() ** 2 + beyond[beyond > 0].sum() ** 2) / 4
        return Subtotal(
            counted=float(np.nansum(true)),
            unchecked=len(rest),
            expected=expected,
            error_variance=variance,
            extrapolation=unseen + variance * offset**2 / self.precision,
            sample_size=self.size,
            degrees=self.degrees,
        )

    def correct_thin(
        self, predicted: np.ndarray, true: np.ndarray, strata: Sequence[np.ndarray]
    ) -> Subtotal:
        """Correct, as one subtotal, the strata that have one count or none.

        A lone count corrects its own stratum, which is unbiased. Each stratum may err as a whole
        by as much as the images of this wider sample differ.
        """
        expected, squared_sizes = 0.0, 0
        for rows in strata:
            is_known = ~np.isnan(true[rows])
            known, rest = rows[is_known], rows[~is_known]
            error = (true - predicted)[known].mean() if len(known) else self.mean_error
            expected += max(0.0, predicted[rest].sum() + len(rest) * error)
            squared_sizes += len(rest) ** 2
        rows = np.concatenate(strata)
        part = self.correct(predicted[rows], true[rows])
        extrapolation = part.extrapolation + part.error_variance * squared_sizes
        return replace(part, expected=expected, extrapolation=extrapolation)


class StratifiedTotal:
    """A site's counts of one class, or of all together, corrected stratum by stratum."""

    def __init__(
        self, predicted: np.ndarray, true: np.ndarray, strata: Sequence[np.ndarray]
    ) -> None:
        self._predicted, self._true, self._known = predicted, true, ~np.isnan(true)
        self._parts: list[tuple[np.ndarray, Subtotal]] = []
        self._line_of = np.full(len(true), None)  # For each image, what its group may borrow.
        everything = np.arange(len(true))
        if not self._has_enough(everything):
            return
        # A sample of the whole site may be pooled. One that took the strata in turn may not: it
        # has too many images of the small ones.
        if is_front(self._known) and not all(map(self._has_enough, strata)):
            strata = [everything]
        thin = []
        for rows in strata:
            if not self._has_enough(rows, FEWEST_PER_STRATUM):
                thin.append(rows)
                continue
            self._parts.append((rows, subtotal(predicted[rows], true[rows])))
            if not self._known[rows].all():
                self._line_of[rows] = ErrorLine(predicted[rows], true[rows])
        if thin:
            rows, pooled = np.concatenate(thin), ErrorLine(predicted, true)
            self._parts.append((rows, pooled.correct_thin(predicted, true, thin)))
            self._line_of[rows] = pooled

    def of_site(self) -> Statistic:
        return self._statistic(np.arange(len(self._true)), [part for _, part in self._parts])

    def of_group(self, rows: np.ndarray) -> Statistic:
        """Estimate a group's total. With too few counts it borrows its stratum's errors."""
        predicted, true = self._predicted[rows], self._true[rows]
        if self._has_enough(rows):
            return self._statistic(rows, [subtotal(predicted, true)])
        borrowed = self._line_of[rows[0]]
        return self._statistic(rows, [subtotal(predicted, true, borrowed)] if borrowed else [])

    def after_checking(self, more: np.ndarray) -> Interval:
        """Foresee the site's interval once the images at `more` are counted too."""
        return total_interval(
            [part.after_checking(int(np.isin(more, rows).sum())) for rows, part in self._parts]
        )

    def _has_enough(self, rows: np.ndarray, fewest: int = FEWEST_COUNTS) -> bool:
        return bool(self._known[rows].sum() >= min(fewest, len(rows)))

    def _statistic(self, rows: np.ndarray, parts: Sequence[Subtotal]) -> Statistic:
        predicted, checked = int(self._predicted[rows].sum()), int(self._known[rows].sum())
        if not parts:
            return Statistic(predicted, checked)
        basis = "borrowed" if parts[0].is_borrowed else "checked"
        return Statistic(predicted, checked, total_interval(parts), basis)
