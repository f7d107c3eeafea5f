"""From the sample that is drawn, through the sheet that comes back, to what it shows."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, filterfalse, islice
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.assess import sample
from dg_keras.assess import sheet as checksums
from dg_keras.assess.classifier import Labels
from dg_keras.assess.detector import Counts
from dg_keras.assess.estimates import FLAWS, Estimates, Evidence, Figure, Flaw, Quantity, density
from dg_keras.assess.sample import Group, Site
from dg_keras.assess.sheet import Sheet, holds_work, next_sheet, write_sheet
from dg_keras.data.io.text_files import csv_rows
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import Patch
from dg_keras.predict.given_images import columns_to_total_by

# SEAM A few images checked by hand give a corrected total, or an accuracy, with a 95% interval.
# SEAM
# SEAM     check = HandCheck(named, classes, out, "count", checked=..., side_csv=..., total_by=...)
# SEAM     findings = check.against(predicted)
# SEAM
# SEAM Make the `HandCheck` before predicting: it reads the user's files, so that a fault in them shows
# SEAM before the slow work, and writes nothing. `named` has each image's source. The fourth argument is
# SEAM the column that people fill in, `"count"` or `"label"`; the keywords take their flags' values as
# SEAM they come, None included.
# SEAM
# SEAM `predicted` maps the name of each image that could be read to its label, or to its number of
# SEAM objects by class, such as `Counter(item.labels)`. Call `against` with or without `checked`: it
# SEAM writes `to_check.csv`, never over one that holds answers, and `estimates.csv`. Of its `Findings`:
# SEAM
# SEAM - `entries` go into the JSON as they are. For counts there is always `total`, with `predicted`;
# SEAM   `checked` adds `estimate`, `low` and `high`. For labels there is always `class_shares`;
# SEAM   `checked` adds `accuracy`, with `basis: "checked"`, which replaces any estimate without labels.
# SEAM   Either may have `groups`, a list; and `checked`, which describes the sample.
# SEAM - `sentences` say the result, `warnings` what weakens it, and `requests` what to do next with the
# SEAM   files. All are plain text, and none is logged here.
# SEAM - `sample` names the images that were checked; or, without `checked`, those that were drawn.
# SEAM - `table` is for a page: rows of text for the site, its groups and its classes, the header first.
# SEAM   It is empty when it would say no more than the sentences.
# SEAM - `files` are those written, by kind.
# SEAM
# SEAM Nothing here needs TensorFlow.


__all__ = ["Findings", "HandCheck"]


# SEAM The estimates of a site, its groups and its classes: as estimates.csv, and as rows for people.


Results = Mapping[Group, Estimates]
"""The whole site's are under the empty group."""
_GROUPS_IN_WORDS = 6
_MARKS = {"borrowed": "{} (borrowed)"} | dict.fromkeys(FLAWS, "not valid: {}")
_WORDS = ("quantity", "basis")
_VALUES = ("predicted", "estimate", "low", "high")
_NUMBERS = ("images", "checked", *_VALUES)


def write_estimates(
    path: Path, quantity: Quantity, columns: Sequence[str], results: Results
) -> None:
    has_area = any(estimates.area for estimates in results.values())
    per_area = ["area_m2", *(f"{name}_per_m2" for name in _VALUES)] * has_area
    with csv_rows(path, ["scope", *columns, *_WORDS, *_NUMBERS, *per_area]) as write:
        for group, name, estimates, figure in _figures(results):
            values = [figure.predicted, *(figure.interval or [None] * 3)]
            if area := estimates.area:
                values += [area, *(value and value / area for value in values)]
            values += [None] * (len(_VALUES) + len(per_area) - len(values))
            where = ["group", *group] if group else ["site", *[""] * len(columns)]
            what = quantity.names[name is not None].format(name)
            numbers = ["" if value is None else round(value, 4) for value in values]
            write([*where, what, figure.basis], [estimates.images, figure.checked, *numbers])
        site, nowhere = results[()], [""] * len(columns)
        for name, scores in site.by_class.items():
            for measure, size in (("recall", "count"), ("precision", "predicted")):
                if scores[size]:
                    words = ["site", *nowhere, f"{measure}_{name}", site.main.basis]
                    write(words, [site.images, scores[size], "", round(scores[measure], 4), "", ""])


def for_people(quantity: Quantity, columns: Sequence[str], results: Results) -> list[list[str]]:
    """A row for the site, each of its classes and each group. Empty columns are left out."""
    # What matters most is on the left, where a phone shows it.
    header = ["", "Estimate", "95% interval", "Per m²", "Model", "Checked", "Images"]
    rows, is_corrected = [], bool(results[()].main.interval)
    for group, name, estimates, figure in _figures(results):
        if (group and name is not None) or (figure.predicted is None and not figure.interval):
            continue
        where = _name_of(columns, group)
        if not quantity.is_summed:
            where = f"Accuracy, {where}" if where else "Accuracy"
        corrected, best = ["", ""], None if is_corrected else figure.predicted
        if figure.interval:
            estimate, low, high = map(quantity.shown, figure.interval)
            corrected = [estimate, _MARKS.get(figure.basis, "{}").format(f"{low} to {high}")]
            best = figure.interval.estimate
        dense = density(best / estimates.area) if best is not None and estimates.area else ""
        model = "" if figure.predicted is None else quantity.shown(figure.predicted)
        sizes = [f"{size:,}" if size else "" for size in (figure.checked, estimates.images)]
        rows.append([name or where or "All", *corrected, dense, model, *sizes])
    used = [at for at in range(len(header)) if any(row[at] for row in rows)]
    return [[row[at] for at in used] for row in [header, *rows]] if len(rows) > 1 else []


def groups_in_words(quantity: Quantity, columns: Sequence[str], results: Results) -> list[str]:
    """A few groups' main figures. Many are left to the table."""
    words = []
    for group, estimates in results.items():
        if group and estimates.main.interval:
            estimate = quantity.shown(estimates.main.interval.estimate)
            limits = estimates.main.limits(quantity.shown)
            words.append(f"{_name_of(columns, group)}: {estimate} ({limits}).")
    return words if 1 < len(words) <= _GROUPS_IN_WORDS else []


def _name_of(columns: Sequence[str], group: Group) -> str:
    return ", ".join(f"{c} {cell or '(none)'}" for c, cell in zip(columns, group, strict=False))


def _figures(results: Results) -> Iterator[tuple[Group, str | None, Estimates, Figure]]:
    for group, estimates in results.items():
        yield group, None, estimates, estimates.main
        for name, figure in estimates.classes.items():
            yield group, name, estimates, figure


QUANTITIES: dict[str, type[Counts | Labels]] = {"count": Counts, "label": Labels}
MARGIN = 0.05
MOST_COMPARED = 200
"""So many other images show what share of a site the model trained on."""
WereLearnt = Callable[[Sequence[Any]], Sequence[bool]]
"""Whether the model trained on each of some images' sources."""


@dataclass
class Findings:
    """The package's docstring describes each field."""

    entries: dict[str, Any] = field(default_factory=dict)
    sentences: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    table: list[list[str]] = field(default_factory=list)
    flaw: Flaw | None = None
    """Why the checks give no valid interval."""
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
        copies: Mapping[str, Any] | None = None,
    ) -> None:
        """Read the user's files.

        Args:
            margin: the half-width to aim for: a share of the total, or of all the images.
            copies: the sources of files that repeat others, which an older sheet may list.
        """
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
        self.has_answers, self._sheet = bool(checked), Sheet()
        if self._checked:
            self._sheet = self._quantity.read(self._checked, {**named, **(copies or {})})
            # Without them, what is left is still a random sample of the distinct images.
            if repeats := sorted(self._sheet.answers.keys() - named.keys()):
                self._sheet.answers = {n: a for n, a in self._sheet.answers.items() if n in named}
                self._sheet.warnings.append(
                    f"Left out {counted(len(repeats), 'row')} of copies, such as {repeats[0]}."
                )
            self._require_enough(self._names)

    def against(
        self,
        predicted: Mapping[str, Any],
        were_learnt: WereLearnt | None = None,
        trusted: Collection[str] = (),
    ) -> Findings:
        """`trusted` are the images on which the model's answers should be about right."""
        names = [name for name in self._names if name in predicted]
        if not names:
            raise UserError("None of the images could be read.")
        if self._checked:
            self._require_enough(names)
        misfit = self._misfit(predicted, trusted)
        if misfit and not self._sheet.is_identified:
            raise UserError(misfit)
        quantity, groups = self._quantity, self._site.groups(names)
        evidence = Evidence(
            [predicted[name] for name in names],
            [self._sheet.answers.get(name) for name in names],
            sample.strata_of(len(names), groups if quantity.is_summed else {}),
        )
        drawn = sample.drawn(evidence.strata, quantity.sample_size)
        used = np.flatnonzero(evidence.is_checked).tolist() if self._checked else drawn
        findings = Findings(warnings=[*self._site.warnings, *self._sheet.warnings])
        findings.sample, findings.listed = ([names[at] for at in rows] for rows in (used, drawn))

        if not holds_work(first := self._out / "to_check.csv"):
            write_sheet(first, quantity.columns, dict.fromkeys(findings.listed, ()), self._named)
            findings.files["sample to check"] = first
        if self._checked:
            self._judge_sample(findings, evidence, names)
        else:
            findings.requests.append(self._invitation(first, len(drawn)))
        if were_learnt:
            evidence = self._judge_learnt(findings, evidence, names, were_learnt)
        if misfit:  # The record beside it speaks for it, so it is marked and not refused.
            findings.flaw, findings.entries["checked"]["other_site"] = "other_site", True
            findings.warnings.append(misfit)
        checksums.record(self._out, findings.listed, self._named, keep=holds_work(first))
        self._estimate(findings, evidence, names, groups)
        return findings

    def _misfit(self, predicted: Mapping[str, Any], trusted: Collection[str]) -> str | None:
        """Another site's labels need no such test: they only make the model look poor."""
        if not (self._checked and self._quantity.is_summed) or self._sheet.has_checksums:
            return None
        by_hand = {n: a["count"] for n, a in self._sheet.answers.items() if n in predicted}
        by_model = {name: sum(predicted[name].values()) for name in by_hand}
        return checksums.misfit(self._checked, by_hand, by_model, trusted)

    def _estimate(
        self,
        findings: Findings,
        evidence: Evidence,
        names: list[str],
        groups: Mapping[Group, Sequence[int]],
    ) -> None:
        quantity, columns = self._quantity, self._site.columns
        found = quantity.estimates(evidence, list(groups.values()))
        everything = {(): range(len(names)), **groups}
        results = {
            group: replace(estimates, area=self._site.area([names[at] for at in rows]))
            for (group, rows), estimates in zip(everything.items(), found, strict=True)
        }
        if findings.flaw:
            results = {group: each.marked(findings.flaw) for group, each in results.items()}
        sentences = quantity.in_words(results[()])
        sentences += groups_in_words(quantity, columns, results)
        if borrowed := sum(each.main.basis == "borrowed" for each in results.values()):
            sentences.append(
                f"In {counted(borrowed, 'group')} with fewer than {quantity.fewest} hand counts, "
                "the correction is mostly borrowed from other images, and the interval is wide."
            )
        findings.sentences[:0] = sentences
        findings.entries = self._entries(results) | findings.entries
        findings.table = for_people(quantity, columns, results)
        findings.files["estimates"] = self._out / "estimates.csv"
        write_estimates(findings.files["estimates"], quantity, columns, results)

    def _require_enough(self, names: Sequence[str]) -> None:
        filled = len(self._sheet.answers.keys() & set(names))
        if filled < (fewest := min(self._quantity.fewest, len(names))):
            raise UserError(
                f"{self._checked} has a {self._quantity.verb} for {counted(filled, 'image')}, too "
                f"few for an interval. Fill in at least {fewest}, from the top. A blank row is "
                "unchecked." + " Write 0 where there are none." * self._quantity.is_summed
            )

    def _entries(self, results: Results) -> dict[str, Any]:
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

    def _judge_sample(self, findings: Findings, evidence: Evidence, names: list[str]) -> None:
        """Say whether it is the one that was drawn, and what more of it would give."""
        is_checked, drawn = evidence.is_checked, set(findings.listed)
        if not self._sheet.is_identified:
            findings.warnings.append(
                f"{self._checked} holds no checksums, so only the images' names "
                "show that it is this site's. See that it is."
            )
        if lost := sorted(self._sheet.answers.keys() - set(names)):
            findings.warnings.append(
                f"Left out {counted(len(lost), 'checked image')} that could not be read, such as "
                f"{lost[0]}."
            )
        # Whoever counted a photo that was retaken since did not pass over it.
        was_tried = is_checked | np.array([name in self._sheet.changed for name in names])
        skipped = [names[at] for at in sample.skipped(evidence.strata, was_tried)]
        entry = {"images": int(is_checked.sum()), "as_drawn": not skipped, "margin": self._margin}
        order = sample.in_sheet_order(evidence.strata)
        unchecked = order[~is_checked[order]]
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
            findings.flaw = "not_random"
            findings.warnings.append(self._not_as_drawn(skipped, blank))
        wanted = {*skipped, *(names[at] for at in unchecked[:more])}
        # A sheet that was filled in before there were groups lacks each group's ten.
        wanted |= drawn - self._sheet.answers.keys() if len(evidence.strata) > 1 else set()
        if more:
            findings.sentences.append(
                f"About {counted(more, f'more {self._quantity.verb}')} would narrow the interval "
                f"to {self._quantity.margin_in_words(self._margin)}."
            )
        if wanted - blank:
            listed = wanted | blank | self._sheet.answers.keys()
            longer = self._longer_sheet([names[at] for at in order if names[at] in listed])
            findings.files["longer sample"] = longer
            findings.listed += sorted(listed.intersection(names))
            findings.requests.append(
                f"{longer} holds your answers and the next images. Fill in any number of its blank "
                "rows, from the top, and give it as --checked."
            )

    def _judge_learnt(
        self, findings: Findings, evidence: Evidence, names: list[str], were_learnt: WereLearnt
    ) -> Evidence:
        """Images that the model trained on are no test of it, so an accuracy leaves them out.

        A total stays valid with them, as part of the site, unless the sample has more than its
        share: as it does once the model has been fitted to that very sample.
        """
        in_sample = were_learnt([self._named[name] for name in findings.sample])
        learnt = set(compress(findings.sample, in_sample))
        if not learnt:
            return evidence
        others = islice(filterfalse(set(findings.sample).__contains__, names), MOST_COMPARED)
        in_others = were_learnt([self._named[name] for name in others])
        fact = (
            f"The model trained on {len(learnt):,} of the {counted(len(in_sample), 'image')} in "
            "the hand check"
        )
        if sample.exceeds_chance(in_sample, in_others):
            findings.requests = [
                "Draw a fresh sample to check: repeat this with another --seed and another --out, "
                "and without --checked."
            ]
        elif self._quantity.is_summed:
            findings.warnings.append(f"{fact}. The total holds here, but is no test of the model.")
            return evidence
        elif len(in_sample) - len(learnt) >= self._quantity.fewest:
            findings.warnings.append(f"{fact}, so its accuracy is measured on the others.")
            return replace(evidence, learnt={at for at, n in enumerate(names) if n in learnt})
        else:
            findings.requests = [
                f"Label at least {self._quantity.fewest} images that the model did not train on: "
                "more rows of the sheet, or a sample of a folder without its training images."
            ]
        findings.warnings.append(f"{fact}, so they flatter it.")
        if self._checked:
            findings.flaw, findings.entries["checked"]["learnt"] = "trained_on", len(learnt)
        return evidence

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
