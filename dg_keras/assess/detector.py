"""Assessing a detector: hand counts, and the totals and 95% intervals that they give.

A line through the sample gives the model's error from its count, and corrects the unchecked
images: survey sampling's regression estimator, a form of prediction-powered inference. Ten points
say little of a slope, so it is drawn towards that of a constant error.

Strata are corrected apart and then added. So is each class, so classes need not add up to the
total exactly. The interval has the finite-population correction, and closes once all is counted.
It assumes that the hand counts are right, and a small sample can miss rare, gross failures.

`ErrorLine` fits the line, `Subtotal` holds a stratum's estimate and variance, and `total_interval`
adds them up. Throughout, `true` is NaN for an image that was not checked.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from dg_keras.assess.estimates import TAIL, Estimates, Interval, PairedAnswers, Statistic
from dg_keras.assess.sample import FEWEST_PER_STRATUM, are_first_in_queue
from dg_keras.assess.sheet import CHECKSUM, NAME, SAME, Sheet, read_sheet
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import BLANK, parse_number
from dg_keras.errors import UserError

POOR_AP50 = 0.3
MOST_OBJECTS = 10_000_000
# Two counts are far apart beyond this share of their sum, and this multiple of its square root.
FAR_OFF_SHARE, FAR_OFF_ROOTS = 0.25, 1.5
CORRELATION_CHANCE = 0.1
FEWEST_COUNTS = 5  # Fewer give no interval for a site, and no slope for a stratum.
USUAL_SLOPE = 0.3
"""The prior standard deviation of the slope: the error for each further object counted."""


class Counts:
    """The hand check of a detector. An answer is a count by column, always with `count`."""

    column, metric, fewest, sample_size = "count", "ap50", FEWEST_COUNTS, 20
    is_total = True  # A total has an area, and is sampled group by group.

    def __init__(self, classes: Sequence[str]) -> None:
        self._class_of = {f"count_{name}": name for name in classes if len(classes) > 1}
        self.columns = ["count", *self._class_of]

    def weakness(self, validation: Mapping[str, Any]) -> str | None:
        """Say why the run's validation scores do not show that it works; None if they do."""
        ap50 = validation["metrics"]["ap50"]
        if ap50 < POOR_AP50:
            return f"On validation the model finds few objects correctly: its AP50 is {ap50:.0%}."
        return None

    def read(self, path: Path, named: Mapping[str, Any]) -> Sheet:
        """Read a filled-in sheet, and refuse it unless it is for these images."""
        # Classes may differ only in what `column_key` drops, as "a" and "A" do.
        keys = [text_files.column_key(column) for column in self.columns]
        plain = [c for c, key in zip(self.columns, keys, strict=True) if keys.count(key) == 1]
        table = text_files.read_table(path, [NAME], [*plain, CHECKSUM], other_key=str)
        if not set(self.columns) & {*table.columns, *table.others}:
            raise UserError(f"{path}: the header lacks 'count'.")

        def filled(row: text_files.Row) -> dict[str, str]:
            cells = row.others | row.cells
            return {c: cells[c] for c in self.columns if cells.get(c, "") not in BLANK}

        in_use = {column for row in table.rows for column in filled(row)}
        return read_sheet(path, table, named, lambda row: self._answer(filled(row), in_use))

    def _answer(self, cells: Mapping[str, str], in_use: Collection[str]) -> dict[str, int] | None:
        answer = {column: _whole_number(column, cell) for column, cell in cells.items()}
        if not answer:
            return None
        total = answer.get("count")
        in_classes = sum(answer.get(column, 0) for column in self._class_of)
        blank = [column for column in self._class_of if column not in answer]
        if total == in_classes or (total is None and not blank):
            return dict.fromkeys(blank, 0) | answer | {"count": in_classes}
        # To take a blank that meant none as unchecked would inflate its class.
        ambiguous = [column for column in blank if total is None or column in in_use]
        if ambiguous and answer.keys() != {"count"}:
            raise UserError(f"{ambiguous[0]!r} is empty; write 0 if there are none")
        if in_classes > answer["count"] or (self._class_of and not blank):
            raise UserError(f"the count is {total}, but its classes add up to {in_classes}")
        return answer

    def cells(self, answer: Mapping[str, int]) -> list[str]:
        return [str(answer.get(column, "")) for column in self.columns]

    def estimates(self, answers: PairedAnswers, groups: Sequence[Sequence[int]]) -> list[Estimates]:
        """Estimate the totals of the whole site, and then of each group."""
        main = self._total(answers, "count")
        classes = {name: self._total(answers, column) for column, name in self._class_of.items()}
        found = []
        for rows in (None, *map(np.array, groups)):
            by_class = {name: total.of(rows) for name, total in classes.items()}
            size = len(answers.true if rows is None else rows)
            found.append(Estimates(size, main.of(rows), by_class))
        return found

    def margin_after(self, answers: PairedAnswers, more: np.ndarray) -> float:
        """Forecast the half-width, as a share of the total, once `more` are counted too."""
        total = self._total(answers, "count").after_checking(more)
        return total.half_width / max(total.estimate, 1)

    def _total(self, answers: PairedAnswers, column: str) -> "StratifiedTotal":
        name = self._class_of.get(column)
        counts = [sum(c.values()) if name is None else c.get(name, 0) for c in answers.predicted]
        true = np.array([(answer or {}).get(column, np.nan) for answer in answers.true], float)
        # A count of 0 gives each class's too. Beyond the rows where classes were counted, such
        # zeros would be a sample of the empty images alone.
        lacks_class = answers.is_checked & np.isnan(true)
        for rows in answers.strata:
            true[rows[np.logical_or.accumulate(lacks_class[rows])]] = np.nan
        return StratifiedTotal(np.array(counts, float), true, answers.strata)


def other_site_warning(
    sheet: Path,
    by_hand: Mapping[str, float],
    by_model: Mapping[str, Mapping[str, int]],
    trusted: Collection[str],
) -> str | None:
    """Say why counts that have no checksums seem to be of other pictures; None if they do not.

    Where a model is known to work, even its poor counts rise and fall with the true ones.

    Args:
        by_model: each image's objects by class.
        trusted: the images that are familiar to the model, if it passed its validation.
    """
    pairs = np.array(
        [(count, sum(by_model[n].values())) for n, count in by_hand.items() if n in trusted]
    )
    if 2 * len(pairs) <= len(by_hand) or len(pairs) < 3 or not np.ptp(pairs, axis=0).all():
        return None
    usual, apart = np.median(pairs.sum(axis=1)), np.median(np.ptp(pairs, axis=1))
    if apart <= max(FAR_OFF_SHARE * usual, FAR_OFF_ROOTS * np.sqrt(usual)):
        return None
    if stats.kendalltau(*pairs.T, alternative="greater").pvalue <= CORRELATION_CHANCE:
        return None
    return (
        f"{sheet} holds no checksums, and seems to be another site's: its counts differ from the "
        f"model's by {apart:,.0f} in a usual image, and do not rise and fall with them. If it "
        f"is this site's, add a column `{CHECKSUM}` with `{SAME}` in each row."
    )


def _whole_number(column: str, cell: str) -> int:
    """Read a count such as 12, 12.0, 12,0 or 1 200; refuse an unclear one, such as 1.200."""
    cell = unicodedata.normalize("NFKC", cell)
    try:
        if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell):
            meanings = f"{cell.replace('.', '')} or {float(cell):g}"
            raise UserError(f"{cell!r} could mean {meanings}; write one of those")
        number = parse_number(re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", cell.removeprefix("'")))
        if not number.is_integer() or not 0 <= number <= MOST_OBJECTS:
            raise UserError(f"{cell!r} is not a count; write a whole number, from 0 up")
    except UserError as error:
        raise UserError(f"{column}: {error}") from None
    return int(number)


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


def subtotal(predicted: np.ndarray, true: np.ndarray, line: "ErrorLine | None" = None) -> Subtotal:
    """Correct some images' counts by their own checks, or by a wider sample's `line`."""
    if not np.isnan(true).any():
        return Subtotal(float(true.sum()))
    part = (line or ErrorLine(predicted, true)).correct(predicted, true)
    return replace(part, is_borrowed=line is not None)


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
        # A count unlike any that was checked, such as 0 in a full field, may be the model's
        # failure. Its whole distance from the checked ones is taken as two standard deviations.
        beyond = rest - rest.clip(*self.range)
        unseen = (beyond[beyond < 0].sum() ** 2 + beyond[beyond > 0].sum() ** 2) / 4
        return Subtotal(
            counted=float(np.nansum(true)),
            unchecked=len(rest),
            expected=expected,
            error_variance=variance,
            extrapolation=unseen + variance * offset**2 / self.slope_weight,
            sample_size=self.size,
            degrees=self.degrees,
        )

    def correct_undersampled(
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
        if are_first_in_queue(self._known) and not all(map(self._has_enough, strata)):
            strata = [everything]
        undersampled = []
        for rows in strata:
            if not self._has_enough(rows, FEWEST_PER_STRATUM):
                undersampled.append(rows)
                continue
            self._parts.append((rows, subtotal(predicted[rows], true[rows])))
            if not self._known[rows].all():
                self._line_of[rows] = ErrorLine(predicted[rows], true[rows])
        if undersampled:
            rows, pooled = np.concatenate(undersampled), ErrorLine(predicted, true)
            self._parts.append((rows, pooled.correct_undersampled(predicted, true, undersampled)))
            self._line_of[rows] = pooled

    def of(self, group: np.ndarray | None) -> Statistic:
        """Estimate a group's total, or the site's. With few counts a group borrows its errors."""
        rows = np.arange(len(self._true)) if group is None else group
        predicted, true, borrowed = self._predicted[rows], self._true[rows], self._line_of[rows[0]]
        if group is None:
            parts = [part for _, part in self._parts]
        elif self._has_enough(rows):
            parts = [subtotal(predicted, true)]
        else:
            parts = [subtotal(predicted, true, borrowed)] if borrowed else []
        model_count, checked = int(predicted.sum()), int(self._known[rows].sum())
        if not parts:
            return Statistic(model_count, checked)
        basis = "borrowed" if parts[0].is_borrowed else "checked"
        return Statistic(model_count, checked, total_interval(parts), basis)

    def after_checking(self, more: np.ndarray) -> Interval:
        """Forecast the site's interval once the images at `more` are counted too."""
        return total_interval(
            [part.after_checking(int(np.isin(more, rows).sum())) for rows, part in self._parts]
        )

    def _has_enough(self, rows: np.ndarray, fewest: int = FEWEST_COUNTS) -> bool:
        return bool(self._known[rows].sum() >= min(fewest, len(rows)))
