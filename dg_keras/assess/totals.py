"""The totals that hand counts give, with their 95% intervals: a site's, and each group's.

A line through the sample gives the model's error from its count, and corrects the unchecked
images: survey sampling's regression estimator, a form of prediction-powered inference. Ten points
say little of a slope, so it is drawn towards that of a constant error. Strata are corrected apart
and then added. The interval has the finite-population correction, and closes once all is counted.
It assumes that the hand counts are right, and a small sample can miss rare, gross failures.

Groups have too few counts for lines of their own. `SharedErrors` divides the site's total among
them, and gives their variances.

`ErrorLine` fits the line, `Subtotal` holds a stratum's estimate and variance, and `total_interval`
adds them up. Throughout, `true` is NaN for an image that was not checked.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from dg_keras.assess.estimates import TAIL, Interval, Pieces
from dg_keras.assess.photo_sampling import Variance, sampling_variances
from dg_keras.assess.sample import FEWEST_PER_STRATUM, PER_STRATUM, are_first_in_queue
from dg_keras.assess.shared_errors import SharedErrors

FEWEST_COUNTS = 5  # Fewer give no interval for a site, and no slope for a stratum.
USUAL_SLOPE = 0.3
"""The prior standard deviation of the slope: the error for each further object counted."""


def total_interval(parts: Sequence["Subtotal"]) -> Interval:
    """Add up subtotals that were sampled apart. The limits are whole numbers."""
    estimate = sum(part.estimate for part in parts)
    if not (variances := _variances_of(parts)):
        return Interval(round(estimate), round(estimate), round(estimate))
    _, low, high = _student(estimate, variances)
    low = max(low, sum(part.counted for part in parts))
    return Interval(round(estimate), math.floor(low), math.ceil(high))


def _variances_of(parts: Sequence["Subtotal"]) -> list[Variance]:
    return [Variance(part.variance, part.degrees) for part in parts if part.unchecked]


def _student(estimate: float, variances: Sequence[Variance]) -> Interval:
    """Give Student's interval for a count, with Satterthwaite's degrees of freedom."""
    variance = sum(each.value for each in variances)
    degrees = variance**2 / sum(each.value**2 / each.degrees for each in variances)
    half_width = float(special.stdtrit(degrees, 1 - TAIL)) * math.sqrt(variance)
    # Counts are skewed, and a small sample tends to miss the crowded images. The upper limit is
    # that of a variance which grows with the total.
    ratio = half_width / max(estimate, half_width)
    high = estimate + half_width * (ratio / 2 + math.sqrt(1 + ratio**2 / 4))
    return Interval(float(estimate), float(max(estimate - half_width, 0)), float(high))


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

    @property
    def estimate(self) -> float:
        return self.counted + self.expected

    @property
    def variance(self) -> float:
        of_mean = self.error_variance * (1 / self.sample_size + 1 / max(self.unchecked, 1))
        return self.unchecked**2 * of_mean + self.extrapolation

    def after_checking(self, more: int) -> "Subtotal":
        """Forecast the subtotal after `more` further counts, if they turn out as expected."""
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


def subtotal(predicted: np.ndarray, true: np.ndarray) -> Subtotal:
    """Correct some images' counts by their own checks."""
    if not np.isnan(true).any():
        return Subtotal(float(true.sum()))
    return ErrorLine(predicted, true).correct(predicted, true)


class ErrorLine:
    """The model's error as a line in its count, fitted to two or more checked images."""

    def __init__(self, predicted: np.ndarray, true: np.ndarray) -> None:
        known = ~np.isnan(true)
        counts, errors = predicted[known], (true - predicted)[known]
        self.size, self.range = len(counts), (counts.min(), counts.max())
        self.mean_error, self.mean_count = errors.mean(), counts.mean()
        centred, noise = counts - self.mean_count, errors.var(ddof=1) + 1 / self.size
        is_small = self.size < FEWEST_COUNTS  # A slope would leave nothing to show the spread.
        self.slope_weight = math.inf if is_small else centred @ centred + noise / USUAL_SLOPE**2
        self.slope = centred @ errors / self.slope_weight
        residuals = errors - self.mean_error - self.slope * centred
        self.degrees = float(self.size - 1 - centred @ centred / self.slope_weight)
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
        return Subtotal(
            counted=float(np.nansum(true)),
            unchecked=len(rest),
            expected=expected,
            error_variance=variance,
            extrapolation=_unseen(rest, *self.range) + variance * offset**2 / self.slope_weight,
            sample_size=self.size,
            degrees=self.degrees,
        )

    def correct_by_lone_counts(
        self, predicted: np.ndarray, true: np.ndarray, strata: Sequence[np.ndarray]
    ) -> Subtotal:
        """Correct, as one subtotal, the strata that have one count.

        A lone count corrects its own stratum, which is unbiased. Each stratum may err as a whole
        by as much as the images of this wider sample differ.
        """
        expected, squared_sizes = 0.0, 0
        for rows in strata:
            rest, error = rows[np.isnan(true[rows])], np.nansum(true[rows] - predicted[rows])
            expected += max(0.0, predicted[rest].sum() + len(rest) * error)
            squared_sizes += len(rest) ** 2
        rows = np.concatenate(strata)
        part = self.correct(predicted[rows], true[rows])
        extrapolation = part.extrapolation + part.error_variance * squared_sizes
        return replace(part, expected=expected, extrapolation=extrapolation)


@dataclass(frozen=True)
class Total:
    """The objects in a site or in a group, before they are rounded."""

    parts: Sequence[Subtotal]
    is_borrowed: bool = False
    sampling: Variance | None = None
    """What its photos' places add, if it stands for a whole plot."""

    @property
    def counted(self) -> float:
        return sum(part.counted for part in self.parts)

    @property
    def expected(self) -> float:
        return sum(part.expected for part in self.parts)

    def interval_at(self, estimate: int) -> Interval:
        """Give the interval, widened by as much as a sum has moved the `estimate`."""
        own, low, high = total_interval(self.parts)
        shift = estimate - own if low < high else 0
        return Interval(own + shift, max(low + min(shift, 0), 0), high + max(shift, 0))

    def interval_of_plot_at(self, estimate: int) -> Interval | None:
        """Give the same for the mean of any photos like these, wherever in the plot they lay."""
        if not self.sampling:
            return None
        variances = [*_variances_of(self.parts), self.sampling]
        _, low, high = _student(self.counted + self.expected, variances)
        of_photos = self.interval_at(estimate)
        return Interval(estimate, min(low, of_photos.low), max(high, of_photos.high))


class StratifiedTotal:
    """A site's counts of one class, or of all together, corrected stratum by stratum.

    Args:
        predicted: the model's count in each of the `pieces`.
        true: each image's hand count.
        strata: the positions of the images that were sampled together.
    """

    def __init__(
        self, predicted: np.ndarray, true: np.ndarray, strata: Sequence[np.ndarray], pieces: Pieces
    ) -> None:
        self._in_pieces, self._pieces, self._strata = predicted, pieces, strata
        self._true, self._known = true, ~np.isnan(true)
        self._predicted = predicted = np.bincount(pieces.image, predicted, len(true))
        self._parts: list[tuple[np.ndarray, Subtotal]] = []
        everything = np.arange(len(true))
        if not self._has_enough(everything):
            return
        # A sample of the whole site may be pooled. One that took the strata in turn may not: it
        # has too many images of the small ones.
        if are_first_in_queue(self._known) and not all(map(self._has_enough, strata)):
            strata = [everything]
        lone, unsampled = [], []
        for rows in strata:
            if self._has_enough(rows, FEWEST_PER_STRATUM):
                self._parts.append((rows, subtotal(predicted[rows], true[rows])))
            elif self._known[rows].any():
                lone.append(rows)
            else:
                unsampled.append(rows)
        if lone:
            part = ErrorLine(predicted, true).correct_by_lone_counts(predicted, true, lone)
            self._parts.append((np.concatenate(lone), part))
        if unsampled:
            rows = np.concatenate(unsampled)
            self._parts.append((rows, self._without_counts(rows)))

    def totals(self, groups: Sequence[np.ndarray], areas: np.ndarray | None) -> list[Total]:
        """Estimate the site's total, and then that of each group of pieces; or none, if too few.

        With `areas`, pieces are whole photos, which only sample their group's ground.
        """
        if not self._parts:
            return []
        totals = [Total([part for _, part in self._parts]), *self._of_groups(groups)]
        if areas is None:
            return totals
        unknown = (
            np.where(self._known, 0, self._shared.noise) if not self._known.all() else 0 * areas
        )
        plots = groups or [np.arange(len(areas))]
        variances = sampling_variances(self._corrected, unknown, areas, plots)
        return [replace(x, sampling=each) for x, each in zip(totals, variances, strict=False)]

    def after_checking(self, more: np.ndarray) -> Interval:
        """Forecast the site's interval once the images at `more` are counted too."""
        return total_interval(
            [part.after_checking(int(np.isin(more, rows).sum())) for rows, part in self._parts]
        )

    @cached_property
    def _shared(self) -> SharedErrors:
        pieces, stratum = self._pieces, np.zeros(len(self._true), int)
        for number, rows in enumerate(self._strata):
            stratum[rows] = number
        return SharedErrors(self._in_pieces, self._true, pieces, stratum[pieces.image])

    @cached_property
    def _corrected(self) -> np.ndarray:
        """Each piece's likely count, scaled to add up to the hand counts and to the subtotals."""
        # So a stratum's own counts decide its total, and a bad field is not drawn to the good ones.
        block, sums = np.zeros(len(self._true), int), [part.expected for _, part in self._parts]
        for number, (rows, _) in enumerate(self._parts):
            block[rows] = number
        block[self._known] = len(sums) + np.arange(self._known.sum())
        block, wanted = block[self._pieces.image], np.r_[sums, self._true[self._known]]
        if len(block) == len(self._true) and self._known.all():
            return wanted[block]
        weights = self._shared.expected + 1e-3 * self._pieces.extent
        return wanted[block] * weights / np.bincount(block, weights)[block]

    def _without_counts(self, rows: np.ndarray) -> Subtotal:
        """Correct strata that have no count yet, such as a later date, by the others' errors."""
        shared, pieces = self._shared, np.flatnonzero(np.isin(self._pieces.image, rows))
        (variance,) = shared.variances([pieces])
        return Subtotal(
            counted=0,
            unchecked=len(rows),
            expected=shared.expected[pieces].sum(),
            extrapolation=variance + _unseen(self._predicted[rows], self._lowest, math.inf),
            degrees=shared.degrees,
        )

    def _of_groups(self, groups: Sequence[np.ndarray]) -> list[Total]:
        image, totals = self._pieces.image, []
        pieces_of_image = np.bincount(image)
        variances: np.ndarray | None = None
        for number, pieces in enumerate(groups):
            rows, row_of_piece, held = np.unique(
                image[pieces], return_inverse=True, return_counts=True
            )
            is_whole = held == pieces_of_image[rows]
            is_counted = is_whole & self._known[rows]
            counted, unchecked = self._true[rows[is_counted]].sum(), int((~is_counted).sum())
            if not unchecked:
                totals.append(Total([Subtotal(counted)]))
                continue
            if is_whole.all() and is_counted.sum() >= PER_STRATUM:  # Its errors may vary more.
                part = subtotal(self._predicted[rows], self._true[rows])
            else:
                variances = self._shared.variances(groups) if variances is None else variances
                rest = rows[is_whole & ~is_counted]
                variance = variances[number] + _unseen(
                    self._predicted[rest], self._lowest, math.inf
                )
                expected = self._shared.expected[pieces[~is_counted[row_of_piece]]]
                part = Subtotal(counted, unchecked, expected.sum(), extrapolation=variance)
                part = replace(part, degrees=self._shared.degrees)
            # Making the groups add up moves each from its own best estimate, which is an error too.
            expected = max(self._corrected[pieces].sum() - counted, 0)
            extrapolation = part.extrapolation + (expected - part.expected) ** 2 + 1e-9
            part = replace(part, expected=expected, extrapolation=extrapolation)
            totals.append(Total([part], is_borrowed=not self._has_enough(rows)))
        return totals

    @cached_property
    def _lowest(self) -> float:
        return self._predicted[self._known].min()

    def _has_enough(self, rows: np.ndarray, fewest: int = FEWEST_COUNTS) -> bool:
        return bool(self._known[rows].sum() >= min(fewest, len(rows)))


def _unseen(predicted: np.ndarray, lowest: float, highest: float) -> float:
    """Give the variance that comes of counts unlike any checked one, such as 0 in a full field.

    They may be the model's failures, so their whole distance is taken as two standard deviations.
    """
    beyond = predicted - predicted.clip(lowest, highest)
    return (beyond[beyond < 0].sum() ** 2 + beyond[beyond > 0].sum() ** 2) / 4


def rounded_to_sum(values: Sequence[float], total: int) -> list[int]:
    """Round values that add up to about `total` so that they do exactly, by largest remainders."""
    whole = np.floor(np.add(values, 1e-9)).astype(int)
    whole[np.argsort(whole - values, kind="stable")[: max(total - whole.sum(), 0)]] += 1
    return whole.tolist()
