"""Assessing a detector: reading hand counts, and making totals of them that add up."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from dg_keras.assess.estimates import Estimates, PairedAnswers, Pieces, Statistic
from dg_keras.assess.marks import holds_marks, read_marks
from dg_keras.assess.sheet import CHECKSUM, NAME, SAME, FilledSheet, read_sheet
from dg_keras.assess.totals import FEWEST_COUNTS, StratifiedTotal, Total, rounded_to_sum
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import BLANK, parse_number
from dg_keras.errors import UserError

POOR_AP50 = 0.3
MOST_OBJECTS = 10_000_000
# Two counts are far apart beyond this share of their sum, and this multiple of its square root.
FAR_OFF_SHARE, FAR_OFF_ROOTS = 0.25, 1.5
CORRELATION_CHANCE = 0.1


class Counts:
    """The hand check of a detector. An answer is a count by column, always with `count`."""

    column, metric, fewest, sample_size = "count", "ap50", FEWEST_COUNTS, 20
    is_total = True  # A total has an area, and is sampled group by group.

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = list(classes)
        self._class_of = {f"count_{name}": name for name in classes if len(classes) > 1}
        self.columns = ["count", *self._class_of]

    def weakness(self, validation: Mapping[str, Any]) -> str | None:
        """Say why the run's validation scores do not show that it works; None if they do."""
        ap50 = validation["metrics"]["ap50"]
        if ap50 < POOR_AP50:
            return f"On validation the model finds few objects correctly: its AP50 is {ap50:.0%}."
        return None

    def read(self, path: Path, named: Mapping[str, Any]) -> FilledSheet:
        """Read a filled-in sheet or a page's marks, and refuse those of other images."""
        if holds_marks(path):
            return read_marks(path, named, self._classes)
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
        """Estimate the totals of the whole site, and then of each group of pieces.

        Groups add up to the site, and classes to their group, wherever they make up the whole.
        """
        pieces = answers.pieces or Pieces.whole(answers.predicted)
        members = [np.array(group, int) for group in groups]
        scopes = [np.arange(len(pieces.image)), *members]
        images = [np.unique(pieces.image[scope]) for scope in scopes]
        found, totals = {}, {}
        for column in self.columns:
            said, true = self._said(pieces, column), self._true(answers, column)
            site = StratifiedTotal(said, true, answers.strata, pieces)
            totals[column] = site.totals(members, answers.photo_areas)
            checked = [int(np.isfinite(true[rows]).sum()) for rows in images]
            found[column] = [int(said[scope].sum()) for scope in scopes], checked

        are_apart = sum(map(len, members)) == len(pieces.image)
        whole = {column: _rounded(each, are_apart) for column, each in totals.items()}
        if self._class_of and all(totals.values()):
            by_scope = zip(whole["count"], *(totals[c] for c in self._class_of), strict=True)
            table = np.array([_divided_among(total, classes) for total, *classes in by_scope])
            if are_apart:
                table[0] = table[1:].sum(axis=0)
            whole |= zip(self._class_of, table.T.tolist(), strict=True)
        figures = {c: _statistics(*found[c], totals[c], whole[c]) for c in self.columns}
        return [
            Estimates(
                len(rows),
                figures["count"][at],
                {name: figures[column][at] for column, name in self._class_of.items()},
            )
            for at, rows in enumerate(images)
        ]

    def margins(self, answers: PairedAnswers) -> Callable[[np.ndarray], float]:
        """Make a forecast of the half-width, as a share of the total, once more are counted."""
        pieces = answers.pieces or Pieces.whole(answers.predicted)
        said, true = self._said(pieces, "count"), self._true(answers, "count")
        site = StratifiedTotal(said, true, answers.strata, pieces)

        def margin_after(more: np.ndarray) -> float:
            total = site.after_checking(more)
            return total.half_width / max(total.estimate, 1)

        return margin_after

    def _said(self, pieces: Pieces, column: str) -> np.ndarray:
        name = self._class_of.get(column)
        counts = [sum(c.values()) if name is None else c.get(name, 0) for c in pieces.predicted]
        return np.array(counts, float)

    def _true(self, answers: PairedAnswers, column: str) -> np.ndarray:
        true = np.array([(answer or {}).get(column, np.nan) for answer in answers.true], float)
        # A count of 0 gives each class's too. Beyond the rows where classes were counted, such
        # zeros would be a sample of the empty images alone.
        lacks_class = answers.is_checked & np.isnan(true)
        for rows in answers.strata:
            true[rows[np.logical_or.accumulate(lacks_class[rows])]] = np.nan
        return true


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


def _statistics(
    predicted: Sequence[int],
    checked: Sequence[int],
    totals: Sequence[Total],
    estimates: Sequence[int],
) -> list[Statistic]:
    """Join the figures of the site and of each group. There are no `totals` without hand counts."""
    found = list(map(Statistic, predicted, checked))
    for statistic, total, estimate in zip(found, totals, estimates, strict=False):
        statistic.interval = total.interval_at(estimate)
        statistic.of_plot = total.interval_of_plot_at(estimate)
        statistic.basis = "borrowed" if total.is_borrowed else "checked"
    return found


def _rounded(totals: Sequence[Total], are_apart: bool) -> list[int]:
    """Round the site's total, and then the groups': to add up to it, if they `are_apart`."""
    values = [total.counted + total.expected for total in totals]
    whole = list(map(round, values))
    return [whole[0], *rounded_to_sum(values[1:], whole[0])] if whole and are_apart else whole


def _divided_among(total: int, classes: Sequence[Total]) -> list[int]:
    """Give each class what was counted of it, and its share of the rest of a total."""
    counted = np.array([each.counted for each in classes])
    shares = np.array([each.expected for each in classes]) + 1e-9 * (counted + 1e-3)
    rest = max(total - counted.sum(), 0)
    return rounded_to_sum(counted + rest * shares / shares.sum(), total)
