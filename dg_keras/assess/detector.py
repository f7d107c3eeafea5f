"""Hand counts, which correct a detector's totals."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.assess.estimates import BLANK, Estimates, Evidence, Figure, Quantity, density
from dg_keras.assess.sample import FEWEST_APART, is_front
from dg_keras.assess.sheet import CHECKSUM, NAME, Sheet, read_sheet
from dg_keras.assess.total_interval import Part, errors_of, part_of, total_of
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import parse_number
from dg_keras.errors import UserError, counted

FEWEST = 5
MOST_OBJECTS = 10_000_000
Answer = dict[str, int]
"""By column. `count` is always there."""


class Counts(Quantity):
    fewest, sample_size, is_summed, verb = FEWEST, 20, True, "count"
    names = ("count", "count_{}")

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self._by_class = {f"count_{name}": name for name in classes if len(classes) > 1}
        self.columns = ["count", *self._by_class]

    def read(self, path: Path, named: Mapping[str, Any]) -> Sheet:
        # Classes may differ only in what `column_key` drops, as "a" and "A" do.
        keys = [text_files.column_key(column) for column in self.columns]
        plain = [c for c, key in zip(self.columns, keys, strict=True) if keys.count(key) == 1]
        table = text_files.read_table(path, [NAME], [*plain, CHECKSUM], other_key=str)
        if not set(self.columns) & {*table.columns, *table.others}:
            raise UserError(f"{path}: the header lacks 'count'.")

        def filled(row: text_files.Row) -> dict[str, str]:
            cells = row.others | row.cells
            return {c: cells[c] for c in self.columns if cells.get(c, "") not in BLANK}

        used = {column for row in table.rows for column in filled(row)}
        in_use = [column for column in self._by_class if column in used]
        return read_sheet(path, table, named, lambda row: self._answer(filled(row), in_use))

    def _answer(self, cells: Mapping[str, str], in_use: Sequence[str]) -> Answer | None:
        answer = {column: _whole_number(column, cell) for column, cell in cells.items()}
        if not answer:
            return None
        total = answer.get("count")
        in_classes = sum(answer.get(column, 0) for column in self._by_class)
        blank = [column for column in self._by_class if column not in answer]
        if total == in_classes or (total is None and not blank):
            return dict.fromkeys(blank, 0) | answer | {"count": in_classes}
        # To take a blank that meant none as unchecked would inflate its class.
        doubtful = [column for column in blank if total is None or column in in_use]
        if doubtful and answer.keys() != {"count"}:
            raise UserError(f"{doubtful[0]!r} is empty; write 0 if there are none")
        assert total is not None
        if in_classes > total or (self._by_class and not blank):
            raise UserError(f"the count is {total}, but its classes add up to {in_classes}")
        return answer

    def cells(self, answer: Answer) -> list[str]:
        return [str(answer.get(column, "")) for column in self.columns]

    def estimates(self, evidence: Evidence, groups: Sequence[Sequence[int]]) -> list[Estimates]:
        figures = {}
        for column in self.columns:
            counts = self._column(evidence, column)
            figures[column] = [counts.whole(), *map(counts.of_group, map(np.array, groups))]
        return [
            Estimates(
                size, figures["count"][at], {n: figures[c][at] for c, n in self._by_class.items()}
            )
            for at, size in enumerate([len(evidence.true), *map(len, groups)])
        ]

    def _column(self, evidence: Evidence, column: str) -> "_Column":
        name = self._by_class.get(column)
        said = [sum(c.values()) if name is None else c.get(name, 0) for c in evidence.predicted]
        true = np.array([(answer or {}).get(column, np.nan) for answer in evidence.true], float)
        # A count of 0 gives each class's too. Beyond the rows where classes were counted, such
        # zeros would be a sample of the empty images alone.
        lacks_class = evidence.is_checked & np.isnan(true)
        for rows in evidence.strata:
            true[rows[np.logical_or.accumulate(lacks_class[rows])]] = np.nan
        return _Column(np.array(said, float), true, evidence.strata)

    def margin_after(self, evidence: Evidence, more: np.ndarray) -> float:
        parts = self._column(evidence, "count").parts
        total = total_of([p.after_checking(int(np.isin(more, rows).sum())) for rows, p in parts])
        return total.half_width / max(total.estimate, 1)

    def entries(self, estimates: Estimates) -> dict[str, Any]:
        def entry(figure: Figure) -> dict[str, Any]:
            found = figure.entry()
            if area := estimates.area:
                found["per_m2"] = {key: n / area for key, n in found.items() if key != "basis"}
            return found

        total = entry(estimates.main) | ({"area_m2": estimates.area} if estimates.area else {})
        classes = {name: entry(figure) for name, figure in estimates.classes.items()}
        return {"total": total | ({"classes": classes} if classes else {})}

    def in_words(self, estimates: Estimates) -> list[str]:
        main, area, images = estimates.main, estimates.area, counted(estimates.images, "image")
        said = f"The model counts {main.predicted:,.0f} in {images}."
        if not main.interval:
            dense = area and density((main.predicted or 0) / area)
            return [said, f"That is {dense} per m², over {area:,g} m²."] if area else [said]
        estimate = main.interval.estimate
        if main.checked == estimates.images:
            words = [said, f"All were counted by hand: the total is {estimate:,}."]
        else:
            words = [
                said,
                f"Corrected by {main.checked:,} hand counts, the total is {estimate:,} "
                f"({main.limits(self.shown, called='95% interval')}).",
            ]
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


def has_enough(is_checked: np.ndarray) -> bool:
    return bool(is_checked.sum() >= min(FEWEST, len(is_checked)))


class _Column:
    """The counts of one class, or of all together. `true` is NaN where there is none."""

    def __init__(
        self, predicted: np.ndarray, true: np.ndarray, strata: Sequence[np.ndarray]
    ) -> None:
        self._predicted, self._true, self._known = predicted, true, ~np.isnan(true)
        self.parts: list[tuple[np.ndarray, Part]] = []
        self._lenders = np.full(len(true), None)
        if not has_enough(self._known):
            return
        # A sample of the whole site may be pooled. One that took the strata in turn may not: it
        # has too many images of the small ones.
        if is_front(self._known) and not all(has_enough(self._known[rows]) for rows in strata):
            strata = [np.arange(len(true))]
        thin = []
        for rows in strata:
            if self._known[rows].sum() < min(FEWEST_APART, len(rows)):
                thin.append(rows)
                continue
            self.parts.append((rows, part_of(predicted[rows], true[rows])))
            if not self._known[rows].all():
                self._lenders[rows] = errors_of(predicted[rows], true[rows])
        if thin:
            rows, pooled = np.concatenate(thin), errors_of(predicted, true)
            self.parts.append((rows, pooled.lent_to([(predicted[r], true[r]) for r in thin])))
            self._lenders[rows] = pooled

    def whole(self) -> Figure:
        return self._figure(np.arange(len(self._true)), [part for _, part in self.parts])

    def of_group(self, rows: np.ndarray) -> Figure:
        own = self._predicted[rows], self._true[rows]
        if has_enough(self._known[rows]):
            return self._figure(rows, [part_of(*own)])
        lender = self._lenders[rows[0]]
        return self._figure(rows, [part_of(*own, lender)] if lender else [])

    def _figure(self, rows: np.ndarray, parts: Sequence[Part]) -> Figure:
        predicted, checked = int(self._predicted[rows].sum()), int(self._known[rows].sum())
        if not parts:
            return Figure(predicted, checked)
        is_borrowed = parts[0].is_borrowed
        return Figure(predicted, checked, total_of(parts), "borrowed" if is_borrowed else "checked")


def _whole_number(column: str, cell: str) -> int:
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
