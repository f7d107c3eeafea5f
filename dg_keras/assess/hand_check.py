"""A hand check: from the sample that is drawn, through the sheet that comes back, to its result."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from dg_keras.assess import sample
from dg_keras.assess.classifier import Labels
from dg_keras.assess.detector import Counts, other_site_warning
from dg_keras.assess.estimates import EstimatesTable, Group, PairedAnswers
from dg_keras.assess.sheet import Sheet, holds_work, write_longer_sheet, write_record, write_sheet
from dg_keras.errors import UserError, counted
from dg_keras.predict.given_images import columns_to_total_by

QUANTITIES: dict[str, type[Labels | Counts]] = {"classification": Labels, "detection": Counts}
"""What people check by hand, for each task."""
MARGIN = 0.05
MOST_COMPARED = 200
"""So many other images show what share of a site the model trained on."""
OVERLAP_CHANCE = 0.001
WereTrainedOn = Callable[[Sequence[Any]], Sequence[bool]]


@dataclass
class CheckResult:
    """What a hand check shows, or asks for. Its texts are plain, and none has been logged."""

    entries: dict[str, Any] = field(default_factory=dict)
    """Its part of the assessment's JSON."""
    sentences: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)
    """What to do next with the `files`."""
    files: dict[str, Path] = field(default_factory=dict)
    table: list[list[str]] = field(default_factory=list)
    flaw: str | None = None
    """The key in `FLAWS` of why the checks give no valid interval."""
    sample: list[str] = field(default_factory=list)
    """The images that were checked; or, without a sheet, those that were drawn."""
    listed: list[str] = field(default_factory=list)
    """The images that the sheets ask for."""


class HandCheck:
    """A few images checked by hand give a corrected total, or an accuracy, with a 95% interval.

    Making one reads the user's files and writes nothing, so that a fault shows before the slow
    work of predicting. The keywords are `assess`'s.

    Args:
        named: each image's source by its name.
        copies: the sources of files that repeat others, which a sheet may list.
    """

    def __init__(
        self,
        named: Mapping[str, Any],
        quantity: Labels | Counts,
        out: Path,
        *,
        checked: str | Path | None = None,
        side_csv: str | Path | None = None,
        total_by: str | Sequence[str] | None = None,
        margin: float | None = None,
        seed: int = 0,
        copies: Mapping[str, Any] | None = None,
    ) -> None:
        self.quantity, self._out = quantity, out
        self._named = {name: named[name] for name in sample.queued(named, seed)}
        self._margin = MARGIN if margin is None else margin
        if not 0 < self._margin < 1:
            raise UserError(f"The margin is a share, such as 0.05 for 5%; not {margin}.")
        columns = columns_to_total_by(total_by, side_csv)
        side = Path(side_csv).expanduser() if side_csv else None
        self._groups = sample.SiteGroups(self._named, side, columns, with_areas=quantity.is_total)
        self.checked, self._sheet = Path(checked).expanduser() if checked else None, Sheet()
        if self.checked:
            self._sheet = sheet = quantity.read(self.checked, {**named, **(copies or {})})
            # Without them, what is left is still a random sample of the distinct images.
            if repeats := sorted(sheet.answers.keys() - named.keys()):
                sheet.answers = {name: a for name, a in sheet.answers.items() if name in named}
                sheet.warnings.append(
                    f"Left out {counted(len(repeats), 'row')} of copies, such as {repeats[0]}."
                )
            self._require_enough(named)

    def against(
        self,
        predicted: Mapping[str, Any],
        were_trained_on: WereTrainedOn | None = None,
        trusted: Collection[str] = (),
    ) -> CheckResult:
        """Hold any answers against the model's, and write estimates.csv and the sheets to fill in.

        Args:
            predicted: for each image that could be read, its label or its objects by class.
            were_trained_on: tells for some images' sources whether the model trained on each.
            trusted: the images on which the model's answers should be about right.
        """
        quantity, sheet = self.quantity, self._sheet
        names, other_site = [name for name in self._named if name in predicted], None
        if self.checked:
            self._require_enough(names)
            # Another site's labels need no such test: they only make the model look poor.
            if quantity.is_total and not sheet.has_checksums:
                by_hand = {n: a["count"] for n, a in sheet.answers.items() if n in predicted}
                other_site = other_site_warning(self.checked, by_hand, predicted, trusted)
            if other_site and not sheet.is_identified:
                raise UserError(other_site)
        groups = self._groups.members(names)
        answers = PairedAnswers(
            predicted=[predicted[name] for name in names],
            true=[sheet.answers.get(name) for name in names],
            strata=sample.strata_of(len(names), groups if quantity.is_total else {}),
        )
        drawn = [names[at] for at in sample.drawn(answers.strata, quantity.sample_size)]
        result = CheckResult(warnings=self._groups.warnings + sheet.warnings, listed=drawn)

        first = self._out / "to_check.csv"
        is_filled = holds_work(first)
        if not is_filled:
            write_sheet(first, quantity.columns, dict.fromkeys(drawn, ()), self._named)
            result.files["sample to check"] = first
        if self.checked:
            result.sample = [name for name in names if name in sheet.answers]
            self._review_sample(result, answers, names)
        else:
            result.sample = drawn
            result.requests.append(self._invitation(first, len(drawn), is_filled))
        if were_trained_on:
            left_out = self._review_training(result, names, were_trained_on)
            positions = {at for at, name in enumerate(names) if name in left_out}
            answers = replace(answers, trained_on=positions)
        if other_site:  # The record beside it speaks for it, so it is marked and not refused.
            result.flaw = "other_site"
            result.entries["checked"]["other_site"] = True
            result.warnings.append(other_site)
        write_record(self._out, result.listed, self._named, keep=is_filled)
        self._estimate(result, answers, names, groups)
        return result

    def _require_enough(self, names: Collection[str]) -> None:
        filled = len(self._sheet.answers.keys() & names)
        fewest = min(self.quantity.fewest, len(names))
        if filled < fewest:
            zeros = " Write 0 where there are none." if self.quantity.is_total else ""
            raise UserError(
                f"{self.checked} has a {self.quantity.column} for {counted(filled, 'image')}, too "
                f"few for an interval. Fill in at least {fewest}, from the top. A blank row is "
                f"unchecked.{zeros}"
            )

    def _invitation(self, sheet: Path, rows: int, is_filled: bool) -> str:
        if is_filled:
            return f"{sheet} has been filled in, and is kept. To use it, add --checked {sheet}."
        gain = "a corrected total" if self.quantity.is_total else "a measured accuracy"
        text = (
            f"For {gain} with an interval, {self.quantity.column} the {counted(rows, 'image')} in "
            f"{sheet} by hand, from the top, and repeat this with --checked {sheet}."
        )
        if len(self.quantity.columns) > 1:
            text += " Fill in each class's column, or only count for the total alone."
        return text

    def _review_sample(self, result: CheckResult, answers: PairedAnswers, names: list[str]) -> None:
        """Say whether the sample is the one that was drawn, and ask for what would complete it."""
        quantity, sheet, is_checked = self.quantity, self._sheet, answers.is_checked
        if not sheet.is_identified:
            result.warnings.append(
                f"{self.checked} holds no checksums, so only the images' names show that it is "
                "this site's. See that it is."
            )
        if lost := sorted(sheet.answers.keys() - set(names)):
            result.warnings.append(
                f"Left out {counted(len(lost), 'checked image')} that could not be read, such as "
                f"{lost[0]}."
            )
        if blank := sheet.blank.intersection(names) - sheet.answers.keys():
            result.sentences.append(f"Left blank, and so unchecked: {counted(len(blank), 'row')}.")
        # Whoever counted a photo that was retaken since did not pass over it.
        was_tried = is_checked | np.array([name in sheet.changed for name in names])
        if skipped := [names[at] for at in sample.skipped(answers.strata, was_tried)]:
            result.flaw = "not_random"
            result.warnings.append(_not_as_drawn(skipped, blank))

        order = sample.in_sheet_order(answers.strata)
        unchecked = order[~is_checked[order]]

        def suffice(count: int) -> bool:
            return quantity.margin_after(answers, unchecked[:count]) <= self._margin

        if more := bisect_left(range(len(unchecked)), True, key=suffice):
            result.sentences.append(
                f"About {counted(more, f'more {quantity.column}')} would narrow the interval to "
                f"{quantity.margin_in_words(self._margin)}."
            )
        result.entries["checked"] = {
            "images": len(result.sample),
            "as_drawn": not skipped,
            "margin": self._margin,
            "more_for_margin": more,
        }
        wanted = set(skipped) | {names[at] for at in unchecked[:more]}
        if len(answers.strata) > 1:  # A sheet filled in before there were groups lacks their tens.
            wanted |= set(result.listed) - sheet.answers.keys()
        if wanted - blank:
            listed = wanted | blank | set(result.sample)
            rows: dict[str, list[str]] = {names[at]: [] for at in order if names[at] in listed}
            rows |= {name: quantity.cells(sheet.answers[name]) for name in result.sample}
            longer = write_longer_sheet(self._out, quantity.columns, rows, self._named)
            result.files["longer sample"] = longer
            result.listed += sorted(listed)
            result.requests.append(
                f"{longer} holds your answers and the next images. Fill in any number of its blank "
                "rows, from the top, and give it as --checked."
            )

    def _review_training(
        self, result: CheckResult, names: list[str], were_trained_on: WereTrainedOn
    ) -> set[str]:
        """Warn of sampled images that the model trained on; give those to leave out of accuracy.

        A total stays valid with them, as part of the site, unless the sample has more than its
        share: as it does once the model has been fitted to that very sample.
        """
        size, sampled = len(result.sample), set(result.sample)
        in_sample = were_trained_on([self._named[name] for name in result.sample])
        trained_on = set(compress(result.sample, in_sample))
        if not trained_on:
            return set()
        others = [name for name in names if name not in sampled][:MOST_COMPARED]
        in_all = len(trained_on) + sum(were_trained_on([self._named[name] for name in others]))
        fisher_chance = stats.hypergeom.sf(len(trained_on) - 1, size + len(others), in_all, size)
        fact = (
            f"The model trained on {len(trained_on):,} of the {counted(size, 'image')} in the "
            "hand check"
        )
        if fisher_chance < OVERLAP_CHANCE:
            result.requests = [
                "Draw a fresh sample to check: repeat this with another --seed and another --out, "
                "and without --checked."
            ]
        elif self.quantity.is_total:
            result.warnings.append(f"{fact}. The total holds here, but is no test of the model.")
            return set()
        elif size - len(trained_on) >= self.quantity.fewest:
            result.warnings.append(f"{fact}, so its accuracy is measured on the others.")
            return trained_on
        else:
            result.requests = [
                f"Label at least {self.quantity.fewest} images that the model did not train on: "
                "more rows of the sheet, or a sample of a folder without its training images."
            ]
        result.warnings.append(f"{fact}, so they flatter it.")
        if self.checked:
            result.flaw = "trained_on"
            result.entries["checked"]["learnt"] = len(trained_on)
        return set()

    def _estimate(
        self,
        result: CheckResult,
        answers: PairedAnswers,
        names: list[str],
        groups: Mapping[Group, Sequence[int]],
    ) -> None:
        """Add the estimates of the site and its groups, as sentences, JSON, a table and a file."""
        quantity, columns, by_group = self.quantity, self._groups.columns, {}
        found = quantity.estimates(answers, list(groups.values()))
        members = {(): range(len(names)), **groups}
        for (group, rows), estimates in zip(members.items(), found, strict=True):
            estimates = replace(estimates, area=self._groups.area([names[at] for at in rows]))
            by_group[group] = estimates.marked(result.flaw) if result.flaw else estimates
        table = EstimatesTable(
            by_group, columns, quantity.main_name, quantity.class_prefix, quantity.shown
        )
        sentences = quantity.sentences(by_group[()]) + table.group_sentences()
        if borrowed := sum(each.main.basis == "borrowed" for each in by_group.values()):
            sentences.append(
                f"In {counted(borrowed, 'group')} with fewer than {quantity.fewest} hand counts, "
                "the correction is mostly borrowed from other images, and the interval is wide."
            )
        entries = quantity.as_json(by_group[()])
        if groups:
            entries["groups"] = [
                {
                    "group": dict(zip(columns, group, strict=True)),
                    "images": by_group[group].images,
                    "checked": by_group[group].main.checked,
                    **quantity.as_json(by_group[group]),
                }
                for group in groups
            ]
        result.sentences = sentences + result.sentences
        result.entries = entries | result.entries
        result.table = table.rows()
        result.files["estimates"] = self._out / "estimates.csv"
        table.write_csv(result.files["estimates"])


def _not_as_drawn(skipped: list[str], blank: set[str]) -> str:
    if blank.issuperset(skipped):
        return (
            f"Only some rows were filled in: {skipped[0]} is blank, though later rows are not. "
            "The interval is valid only for a random sample, so not if the hard images, or some "
            "groups, were passed over. Fill in the rows from the top."
        )
    return (
        f"The checked images are not those that were drawn, which include {skipped[0]}. The "
        "interval is valid only for a random sample, so not if they were chosen by eye. If they "
        "were drawn here, give the same --images, --seed, --side_csv and --total_by."
    )
