"""Assessing a detector: hand counts, which correct its totals."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from dg_keras.assess.estimates import Estimates, PairedAnswers, Statistic, density
from dg_keras.assess.sheet import BLANK, CHECKSUM, NAME, SAME, Sheet, read_sheet
from dg_keras.assess.total_interval import FEWEST_COUNTS, StratifiedTotal
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import parse_number
from dg_keras.errors import UserError, counted

POOR_AP50 = 0.3
MOST_OBJECTS = 10_000_000
FAR_OFF_SHARE, FAR_OFF_ROOTS = 0.25, 1.5
"""Two counts are far apart beyond this share of their sum, and so many times its square root."""
CORRELATION_CHANCE = 0.1


class Counts:
    """What people check of a detector. An answer is a count by column, always with `count`."""

    column, fewest, sample_size = "count", FEWEST_COUNTS, 20
    is_total = True
    """A total has an area, and is sampled group by group."""
    main_name, class_prefix, metric = "count", "count_", "ap50"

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
        by_class = {name: total.of_site() for name, total in classes.items()}
        found = [Estimates(len(answers.true), main.of_site(), by_class)]
        for rows in map(np.array, groups):
            by_class = {name: total.of_group(rows) for name, total in classes.items()}
            found.append(Estimates(len(rows), main.of_group(rows), by_class))
        return found

    def margin_after(self, answers: PairedAnswers, more: np.ndarray) -> float:
        """Foresee the half-width, as a share of the total, once `more` are counted too."""
        total = self._total(answers, "count").after_checking(more)
        return total.half_width / max(total.estimate, 1)

    def _total(self, answers: PairedAnswers, column: str) -> StratifiedTotal:
        name = self._class_of.get(column)
        said = [sum(c.values()) if name is None else c.get(name, 0) for c in answers.predicted]
        true = np.array([(answer or {}).get(column, np.nan) for answer in answers.true], float)
        # A count of 0 gives each class's too. Beyond the rows where classes were counted, such
        # zeros would be a sample of the empty images alone.
        lacks_class = answers.is_checked & np.isnan(true)
        for rows in answers.strata:
            true[rows[np.logical_or.accumulate(lacks_class[rows])]] = np.nan
        return StratifiedTotal(np.array(said, float), true, answers.strata)

    def as_json(self, estimates: Estimates) -> dict[str, Any]:
        def entry(statistic: Statistic) -> dict[str, Any]:
            found = statistic.as_json()
            if area := estimates.area:
                found["per_m2"] = {key: n / area for key, n in found.items() if key != "basis"}
            return found

        total = entry(estimates.main)
        if estimates.area:
            total["area_m2"] = estimates.area
        if estimates.classes:
            total["classes"] = {name: entry(each) for name, each in estimates.classes.items()}
        return {"total": total}

    def sentences(self, site: Estimates) -> list[str]:
        main, area = site.main, site.area
        words = [f"The model counts {main.predicted:,.0f} in {counted(site.images, 'image')}."]
        if not main.interval:
            if area:
                per_m2 = density((main.predicted or 0) / area)
                words.append(f"That is {per_m2} per m², over {area:,g} m².")
            return words
        estimate = main.interval.estimate
        if main.checked == site.images:
            words.append(f"All were counted by hand: the total is {estimate:,}.")
        else:
            words.append(
                f"Corrected by {main.checked:,} hand counts, the total is {estimate:,} "
                f"({main.limits(self.shown, called='95% interval')})."
            )
        if area:
            limits = main.limits(lambda value: density(value / area))
            words.append(
                f"That is {density(estimate / area)} per m² ({limits}), over the "
                f"{area:,g} m² that the images cover."
            )
        return words

    def shown(self, value: float) -> str:
        return f"{value:,.0f}"

    def margin_in_words(self, margin: float) -> str:
        return f"±{100 * margin:g}%"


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
