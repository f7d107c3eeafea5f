"""From the sample that is drawn, through the sheet that comes back, to what it shows."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.errors import UserError, counted
from dg_keras.field.checked import checksums, sample, tables
from dg_keras.field.checked.counts import Counts, has_enough
from dg_keras.field.checked.labels import Labels
from dg_keras.field.checked.quantity import Evidence, Quantity
from dg_keras.field.checked.sheet import Sheet, holds_work, next_sheet, write_sheet
from dg_keras.field.checked.site import Site
from dg_keras.geo.mosaic import Patch
from dg_keras.tasks.output_files import columns_to_total_by

QUANTITIES: dict[str, type[Counts | Labels]] = {"count": Counts, "label": Labels}
MARGIN = 0.05


@dataclass
class Findings:
    """The package's docstring describes each field."""

    entries: dict[str, Any]
    sentences: list[str]
    warnings: list[str]
    table: list[list[str]]
    sample: list[str] = field(default_factory=list)
    listed: list[str] = field(default_factory=list)
    """The images that the sheets ask for."""
    requests: list[str] = field(default_factory=list)
    files: dict[str, Path] = field(default_factory=dict)


class HandCheck:
    def __init__(
        self,
        named: Mapping[str, Any],
        classes: Sequence[str],
        out: str | Path,
        column: str,
        *,
        checked: str | Path | None = None,
        side_csv: str | Path | None = None,
        total_by: str | Sequence[str] | None = None,
        margin: float | None = None,
        seed: int = 0,
    ) -> None:
        """`margin` is the half-width to aim for: a share of the total, or of all the images."""
        self._named, self._out = named, Path(out).expanduser()
        self._names = sample.queued(named, seed)
        self._quantity: Quantity = QUANTITIES[column](classes)
        self._margin = MARGIN if margin is None else margin
        if not 0 < self._margin < 1:
            raise UserError(f"The margin is a share, such as 0.05 for 5%; not {margin}.")
        columns = columns_to_total_by(total_by, side_csv)
        side = Path(side_csv).expanduser() if side_csv else None
        patches = {name: source for name, source in named.items() if isinstance(source, Patch)}
        self._site = Site(self._names, side, columns, self._quantity.is_summed, patches)
        self._checked = Path(checked).expanduser() if checked else None
        self._sheet = Sheet()
        if self._checked:
            self._sheet = self._quantity.read(self._checked, named)
            self._require_enough(self._names)
        tables.require_ours(self._out / "estimates.csv")

    def against(self, predicted: Mapping[str, Any]) -> Findings:
        names = [name for name in self._names if name in predicted]
        if not names:
            raise UserError("None of the images could be read.")
        if self._checked:
            self._require_enough(names)
        quantity, site = self._quantity, self._site
        groups = site.groups(names)
        evidence = Evidence(
            [predicted[name] for name in names],
            [self._sheet.answers.get(name) for name in names],
            sample.strata_of(len(names), groups if quantity.is_summed else {}),
        )
        found = quantity.estimates(evidence, list(groups.values()))
        everything = {(): range(len(names)), **groups}
        results = {
            group: replace(estimates, area=site.area([names[at] for at in rows]))
            for (group, rows), estimates in zip(everything.items(), found, strict=True)
        }
        findings = Findings(
            self._entries(results),
            [
                *quantity.in_words(results[()]),
                *tables.groups_in_words(quantity, site.columns, results),
            ],
            [*site.warnings, *self._sheet.warnings],
            tables.for_people(quantity, site.columns, results),
        )
        if borrowed := sum(estimates.main.basis == "borrowed" for estimates in found):
            findings.sentences.append(
                f"In {counted(borrowed, 'group')} with fewer than {quantity.fewest} hand counts, "
                "the correction is borrowed from other images, and the interval is wide."
            )
        drawn = [names[at] for at in sample.drawn(evidence.strata, quantity.sample_size)]
        findings.listed += drawn
        if not holds_work(first := self._out / "to_check.csv"):
            write_sheet(first, quantity.columns, dict.fromkeys(drawn, ()), self._named)
            findings.files["sample to check"] = first
        if self._checked:
            findings.sample = [name for name in names if name in self._sheet.answers]
            self._judge_sample(findings, evidence, names, drawn)
        else:
            findings.sample = drawn
            findings.requests.append(self._invitation(first, len(drawn)))
        checksums.record(self._out, findings.listed, self._named, keep=holds_work(first))
        findings.files["estimates"] = self._out / "estimates.csv"
        tables.write_estimates(findings.files["estimates"], quantity, site.columns, results)
        return findings

    def _require_enough(self, names: Sequence[str]) -> None:
        filled = len(self._sheet.answers.keys() & set(names))
        if filled < (fewest := min(self._quantity.fewest, len(names))):
            raise UserError(
                f"{self._checked} has a {self._quantity.verb} for {counted(filled, 'image')}, too "
                f"few for an interval. Fill in at least {fewest}, from the top. A blank row is "
                "unchecked." + " Write 0 where there are none." * self._quantity.is_summed
            )

    def _entries(self, results: tables.Results) -> dict[str, Any]:
        groups = [
            {
                "group": dict(zip(self._site.columns, group, strict=True)),
                "images": estimates.images,
                "checked": estimates.main.checked,
                **self._quantity.entries(estimates),
            }
            for group, estimates in results.items()
            if group
        ]
        return self._quantity.entries(results[()]) | ({"groups": groups} if groups else {})

    def _invitation(self, sheet: Path, rows: int) -> str:
        if holds_work(sheet):
            return f"{sheet} has been filled in, and is kept. To use it, add --checked {sheet}."
        gain = "a corrected total" if self._quantity.is_summed else "a measured accuracy"
        by_class = " Fill in each class's column, or only count for the total alone."
        return (
            f"For {gain} with an interval, {self._quantity.verb} the {counted(rows, 'image')} in "
            f"{sheet} by hand, from the top, and repeat this with --checked {sheet}."
        ) + by_class * (len(self._quantity.columns) > 1)

    def _judge_sample(
        self, findings: Findings, evidence: Evidence, names: list[str], drawn: list[str]
    ) -> None:
        """Say whether it is the one that was drawn, and what more of it would give."""
        is_checked = evidence.is_checked
        if lost := sorted(self._sheet.answers.keys() - set(names)):
            findings.warnings.append(
                f"Left out {counted(len(lost), 'checked image')} that could not be read, such as "
                f"{lost[0]}."
            )
        by_stratum = all(has_enough(is_checked[rows]) for rows in evidence.strata)
        strata = evidence.strata if by_stratum else [np.arange(len(names))]
        skipped = [names[at] for at in sample.skipped(strata, is_checked)]
        entry = {"images": int(is_checked.sum()), "as_drawn": not skipped, "margin": self._margin}
        unchecked = np.flatnonzero(~is_checked)
        more = bisect_left(
            range(len(unchecked)),
            True,
            key=lambda n: self._quantity.margin_after(evidence, unchecked[:n]) <= self._margin,
        )
        findings.entries["checked"] = entry | {"more_for_margin": more}
        if blank := self._sheet.blank.intersection(names) - self._sheet.answers.keys():
            findings.sentences.append(
                f"Left blank, and so unchecked: {counted(len(blank), 'row')}."
            )
        if skipped:
            findings.warnings.append(self._not_as_drawn(skipped, blank))
        wanted = {*skipped, *(names[at] for at in unchecked[:more])}
        # A sheet that was filled in before there were groups lacks each group's ten.
        wanted |= set(drawn) - self._sheet.answers.keys() if len(evidence.strata) > 1 else set()
        if more:
            findings.sentences.append(
                f"About {counted(more, f'more {self._quantity.verb}')} would narrow the interval "
                f"to {self._quantity.margin_in_words(self._margin)}."
            )
        if wanted - blank:
            listed = wanted | blank | self._sheet.answers.keys()
            longer = self._longer_sheet([name for name in names if name in listed])
            findings.files["longer sample"] = longer
            findings.listed += sorted(listed.intersection(names))
            findings.requests.append(
                f"{longer} holds your answers and the next images. Fill in any number of its blank "
                "rows, from the top, and give it as --checked."
            )

    def _not_as_drawn(self, skipped: list[str], blank: set[str]) -> str:
        if blank.issuperset(skipped):
            return (
                f"Only some rows were filled in: {skipped[0]} is blank, though later rows are not. "
                "The interval is valid only for a random sample, so not if the hard images, or "
                "some groups, were passed over. Fill in the rows from the top."
            )
        return (
            f"The checked images are not those that were drawn, which include {skipped[0]}. The "
            "interval is valid only for a random sample, so not if they were chosen by eye. If "
            "they were drawn here, give the same --images, --seed, --side_csv and --total_by."
        )

    def _longer_sheet(self, names: Sequence[str]) -> Path:
        answers = self._sheet.answers
        rows = {n: self._quantity.cells(answers[n]) if n in answers else [] for n in names}
        return next_sheet(self._out, self._quantity.columns, rows, self._named)
