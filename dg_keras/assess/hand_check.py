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
from dg_keras.assess import sheet as sheets
from dg_keras.assess.acceptance import acceptance_of, require_max_error
from dg_keras.assess.batches import Batches, likely_batches
from dg_keras.assess.classifier import Labels
from dg_keras.assess.detector import Counts, other_site_warning
from dg_keras.assess.estimates import EstimatesTable, Group, PairedAnswers, Pieces
from dg_keras.assess.mosaic_plots import PLOT, MosaicPlots
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.predict.disk_dict import DiskDict
from dg_keras.predict.given_images import columns_to_total_by

QUANTITIES: dict[str, type[Labels | Counts]] = {"classification": Labels, "detection": Counts}
MARGIN = 0.05
MOST_COMPARED = 200  # The most unsampled images tested, to learn what share the model trained on.
OVERLAP_CHANCE = 0.001
WereTrainedOn = Callable[[Sequence[Any]], Sequence[bool]]


@dataclass
class CheckResult:
    """The findings and requests of a hand check. Its texts are plain, and none has been logged."""

    entries: dict[str, Any] = field(default_factory=dict)
    """Its part of the assessment's JSON."""
    sentences: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)
    """The next steps to take with the `files`."""
    files: dict[str, Path] = field(default_factory=dict)
    table: list[list[str]] = field(default_factory=list)
    flaw: str | None = None
    """The reason that the checks give no valid interval, as a key of `FLAWS`."""
    sample: list[str] = field(default_factory=list)
    """The images that were checked; or, without a sheet, those that were drawn."""
    listed: list[str] = field(default_factory=list)
    """The images that the sheets ask for, in the order in which to check them."""
    answers: dict[str, Any] = field(default_factory=dict)
    """The hand answer for each image that was checked."""
    marked: list[str] = field(default_factory=list)
    """Those of them whose answers were given as dots or boxes."""
    marks_file: Path | None = None
    """The last of the given files that holds such marks."""
    sheet_to_give: Path | None = None
    """The sheet that the first request is about."""
    needs_fresh_sample: bool = False

    @property
    def awaited(self) -> list[str]:
        """The images that are still to be checked."""
        return [name for name in self.listed if name not in self.answers]


class HandCheck:
    """Turns a few images checked by hand into a total or an accuracy, with a 95% interval.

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
        checked: Path | Sequence[Path] | None = None,
        side_csv: Path | None = None,
        total_by: str | Sequence[str] | None = None,
        plots: Path | None = None,
        margin: float | None = None,
        max_error: float | None = None,
        seed: int = 0,
        copies: Mapping[str, Any] | None = None,
    ) -> None:
        self.quantity, self._out = quantity, out
        self.checked = [checked] if isinstance(checked, Path) else list(checked or ())
        # An accuracy needs one sample of the whole site, so a classifier's has no batches.
        records = [*(path.parent for path in self.checked), out] if quantity.is_total else []
        self._batches = Batches(records, named, seed)
        queue = sample.queued(named, seed, self._batches.drawn_as)
        self._named = DiskDict((name, named[name]) for name in queue)
        self._margin = MARGIN if margin is None else margin
        if not 0 < self._margin < 1:
            raise UserError(f"The margin is a share, such as 0.05 for 5%; not {margin}.")
        self._max_error = max_error
        if max_error is not None:
            require_max_error(max_error, quantity.is_total, bool(checked))
        columns = columns_to_total_by(total_by)
        self._groups = sample.SiteGroups(self._named, side_csv, columns, quantity.is_total)
        self._plots = MosaicPlots(plots, named, columns) if plots else None
        self._given = {p: quantity.read(p, {**named, **(copies or {})}) for p in self.checked}
        self._sheet = sheets.FilledSheet()
        earlier = self._batches.answers if self._batches.are_several else {}
        if self.checked or len(earlier) >= quantity.fewest:
            self._sheet.answers = dict(earlier)
        for sheet in self._given.values():
            self._sheet.update(sheet)
        self._require_enough(named)

    @property
    def batch_of(self) -> dict[str, int]:
        """The number of the batch in which each image came to the site."""
        return self._batches.batch_of

    @property
    def has_answers(self) -> bool:
        return bool(self._sheet.answers)

    def compare(
        self,
        predicted: Mapping[str, Any],
        were_trained_on: WereTrainedOn | None = None,
        trusted: Collection[str] = (),
        confidence: Mapping[str, float] | None = None,
        objects: Mapping[str, Prediction] | None = None,
    ) -> CheckResult:
        """Compare any hand answers with the model's, and write estimates.csv and the sheets.

        Args:
            predicted: for each image that could be read, its label or its objects by class.
            were_trained_on: tells for some images' sources whether the model trained on each.
            trusted: the images on which the model's answers should be about right.
            confidence: the score of each familiar image's label, for `max_error`.
            objects: the boxes that count in each of a mosaic's patches, for `plots`.
        """
        quantity, sheet = self.quantity, self._sheet
        names = [name for name in self._named if name in predicted]
        self._require_enough(names)
        other_site = self._other_site_warning(predicted, trusted)
        plan = self._plan(names)
        answers = PairedAnswers(
            predicted=[predicted[name] for name in names],
            true=[sheet.answers.get(name) for name in names],
            strata=plan.strata,
        )
        result = CheckResult(
            warnings=self._groups.warnings + sheet.warnings,
            listed=[names[at] for at in plan.drawn],
            answers={name: sheet.answers[name] for name in names if name in sheet.answers},
        )
        for path, given in self._given.items():
            if given.are_marks:
                result.marks_file = path
                result.marked += [name for name in given.answers if name in predicted]
        groups, areas = self._divide(result, answers, names, plan, objects or {})

        first = self._out / "to_check.csv"
        is_filled = sheets.holds_work(first)
        if not is_filled:
            rows = dict.fromkeys(result.listed, ())
            sheets.write_sheet(first, quantity.columns, rows, self._named)
            result.files["sample to check"] = first
        if self.has_answers:
            result.sample = list(result.answers)
            skipped = self._review_sample(result, answers, names, plan)
        else:
            result.sample, result.sheet_to_give = result.listed, first
            result.requests.append(self._request_to_fill(first, len(result.listed), is_filled))
        if were_trained_on:
            self._review_training(result, answers, names, were_trained_on)
        if other_site:  # The record beside it speaks for it, so it is marked and not refused.
            result.flaw = "other_site"
            result.entries["checked"]["other_site"] = True
            result.warnings.append(other_site)
        if self.has_answers:
            more = self._certify(result, answers, names, confidence or {})
            if result.flaw != "trained_on":  # Such a sample is replaced, and not made longer.
                self._request_more(result, answers, names, plan, skipped, more)
        sheets.write_record(self._out, result.listed, self._named, keep=is_filled)
        if quantity.is_total:
            is_sound = self.has_answers and not result.flaw
            self._batches.write(self._out, names, result.answers if is_sound else None)

        found = quantity.estimates(answers, list(groups.values()))
        by_group = dict(zip([(), *groups], found, strict=True))
        for group, estimates in by_group.items():
            estimates.area = areas.get(group)
            if result.flaw:
                estimates.mark(result.flaw)
        columns = [*self._groups.columns, PLOT] if self._plots else self._groups.columns
        table = EstimatesTable(by_group, columns)
        result.sentences = table.sentences() + result.sentences
        result.entries, result.table = table.as_json() | result.entries, table.rows()
        result.files["estimates"] = self._out / "estimates.csv"
        table.write_csv(result.files["estimates"])
        return result

    def _require_enough(self, names: Collection[str]) -> None:
        filled = len(self._sheet.answers.keys() & names)
        fewest = min(self.quantity.fewest, len(names))
        if (self.checked or self.has_answers) and filled < fewest:
            zeros = " Write 0 where there are none." if self.quantity.is_total else ""
            remedy = f"Fill in at least {fewest}, from the top.{zeros}"
            if any(sheet.are_marks for sheet in self._given.values()):
                remedy = f"Mark at least {fewest}, from the first, and press Done on each."
            given = " with ".join(map(str, self.checked)) or self._out
            raise UserError(
                f"{given} has a {self.quantity.column} for {counted(filled, 'image')}, too "
                f"few for an interval. {remedy}"
            )

    def _other_site_warning(
        self, predicted: Mapping[str, Any], trusted: Collection[str]
    ) -> str | None:
        """Hold counts that have no checksums against the model's; refuse those with no record.

        Another site's labels need no such test: they only make the model look poor.
        """
        for path, sheet in self._given.items():
            if self.quantity.is_total and not sheet.has_checksums:
                by_hand = {n: a["count"] for n, a in sheet.answers.items() if n in predicted}
                if warning := other_site_warning(path, by_hand, predicted, trusted):
                    if not sheet.is_identified:
                        raise UserError(warning)
                    return warning
        return None

    def _plan(self, names: list[str]) -> sample.SamplePlan:
        """Plan the sample by the recorded batches; or by others, if only they explain the sheet."""
        size, sheet = self.quantity.sample_size, self._sheet
        groups = self._groups.of(names) if self.quantity.is_total else [()] * len(names)
        plan = sample.SamplePlan(groups, self._batches.among(names), size)
        was_tried = self._was_tried(names)
        is_listed = was_tried | np.array([name in sheet.blank for name in names])
        is_of_this_plan = is_listed[plan.drawn].sum() == is_listed.sum()
        if not self.quantity.is_total or is_of_this_plan or not plan.skipped(was_tried):
            return plan
        for batches in likely_batches(names, groups, is_listed):
            other = sample.SamplePlan(groups, batches, size)
            if not other.skipped(was_tried):
                self._batches.divide([[names[at] for at in rows] for rows in batches])
                return other
        return plan

    def _was_tried(self, names: list[str]) -> np.ndarray:
        """Whoever counted a photo that was retaken since did not pass over it."""
        return np.array([n in self._sheet.answers or n in self._sheet.changed for n in names])

    def _divide(
        self,
        result: CheckResult,
        answers: PairedAnswers,
        names: list[str],
        plan: sample.SamplePlan,
        objects: Mapping[str, Prediction],
    ) -> tuple[dict[Group, list[int]], dict[Group, float | None]]:
        """Give `answers` their pieces. Return each group's, and its area with the site's."""
        keys, batch = self._groups.of(names), np.zeros(len(names), int)
        for number, rows in enumerate(plan.batches):
            batch[rows] = number
        areas: dict[Group, float | None] = {(): self._groups.area(names)}
        if self._plots:
            pieces, groups, of_plots, warnings = self._plots.cut(names, keys, answers, objects)
            areas |= of_plots
            result.warnings += warnings
        else:
            pieces = Pieces.whole(answers.predicted, sample.levels_of(keys))
            groups = sample.members_of(keys, range(len(names)))
            areas |= {g: self._groups.area(names[at] for at in rows) for g, rows in groups.items()}
            answers.photo_areas = self._groups.photo_areas(names)
        answers.pieces = replace(pieces, levels=[*pieces.levels, batch[pieces.image]])
        return groups, areas

    def _request_to_fill(self, sheet: Path, rows: int, is_filled: bool) -> str:
        if is_filled:
            return f"{sheet} has been filled in, and is kept. To use it, add --checked {sheet}."
        verb = "count the objects in" if self.quantity.is_total else "label"
        text = (
            f"To measure this site, {verb} the {counted(rows, 'image')} in "
            f"{sheet} by hand, from the top, and repeat this with --checked {sheet}."
        )
        if len(self.quantity.columns) > 1:
            text += " Fill in each class's column, or only count for the total alone."
        return text

    def _review_sample(
        self, result: CheckResult, answers: PairedAnswers, names: list[str], plan: sample.SamplePlan
    ) -> list[str]:
        """Say whether the sample is the one that was drawn, and return the images passed over."""
        quantity, sheet, is_checked = self.quantity, self._sheet, answers.is_checked
        for path, given in self._given.items():
            if not given.is_identified:
                result.warnings.append(sheets.UNIDENTIFIED.format(path))
        # Without these, what is left is still a random sample of the images that were assessed.
        if lost := sorted(sheet.answers.keys() - set(names)):
            result.warnings.append(
                f"Left out {counted(len(lost), 'checked image')}, such as {lost[0]}, for being a "
                "copy of another or unreadable."
            )
        if blank := sheet.blank.intersection(names) - sheet.answers.keys():
            result.sentences.append(f"Left blank, and so unchecked: {counted(len(blank), 'row')}.")
        if earlier := set(result.answers).difference(*(x.answers for x in self._given.values())):
            counts = counted(len(earlier), "hand count")
            result.sentences.append(f"Carried over from earlier checks of this site: {counts}.")
        if later := sum(len(rows) for rows in plan.batches if not is_checked[rows].any()):
            result.sentences.append(
                f"No hand count is of the {counted(later, 'image')} that came apart from the "
                "others, as a later date does. The correction there is borrowed, and the interval "
                "is wide, until you count a few."
            )
        if skipped := [names[at] for at in plan.skipped(self._was_tried(names))]:
            result.flaw = "not_random"
            result.warnings.append(
                f"{skipped[0]} was drawn for the hand check, but was passed over. The interval is "
                "valid only for a random sample, so check them in order from the first, and "
                "give the same --images, --seed, --side_csv and --total_by as when they were drawn."
            )

        unchecked, margin_after = plan.order[~is_checked[plan.order]], quantity.margins(answers)

        def suffice(count: int) -> bool:
            return margin_after(unchecked[:count]) <= self._margin

        # The fewest further checks that reach the margin.
        more = bisect_left(range(len(unchecked)), True, key=suffice)
        if more:
            work, reach = counted(more, f"more {quantity.column}"), f"±{100 * self._margin:g}%"
            result.sentences.append(f"About {work} would narrow the interval to {reach}.")
        result.entries["checked"] = {
            "images": len(result.sample),
            **_sums_of_sample(answers, quantity),
            "as_drawn": not skipped,
            "margin": self._margin,
            "more_for_margin": more,
        }
        return skipped

    def _certify(
        self,
        result: CheckResult,
        answers: PairedAnswers,
        names: list[str],
        confidence: Mapping[str, float],
    ) -> int:
        """Add what `max_error` allows to be accepted, and return the further labels it needs."""
        if self._max_error is None:
            return 0
        scores = [confidence.get(name, np.nan) for name in names]
        found = acceptance_of(answers, scores, float(self._max_error), result.flaw)
        result.sentences.append(found.text)
        result.entries["accept"] = found.as_json()
        result.entries["checked"] |= {
            "max_error": float(self._max_error),
            "more_for_max_error": found.more,
        }
        return found.more or 0

    def _request_more(
        self,
        result: CheckResult,
        answers: PairedAnswers,
        names: list[str],
        plan: sample.SamplePlan,
        skipped: list[str],
        more: int,
    ) -> None:
        """Write a longer sheet, with the images passed over and at least `more` further ones."""
        quantity, sheet = self.quantity, self._sheet
        blank = sheet.blank.intersection(names) - sheet.answers.keys()
        order = plan.order
        more = max(more, result.entries["checked"]["more_for_margin"])
        wanted = set(skipped) | {names[at] for at in order[~answers.is_checked[order]][:more]}
        if len(plan.strata) > 1:  # The sheet may be from before the groups, or a later batch.
            wanted |= set(result.listed) - sheet.answers.keys()
        listed = wanted | blank | set(result.sample)
        result.listed = [names[at] for at in order if names[at] in listed]
        if wanted - blank:
            rows: dict[str, list[str]] = {name: [] for name in result.listed}
            rows |= {name: quantity.cells(sheet.answers[name]) for name in result.sample}
            longer = sheets.write_longer_sheet(self._out, quantity.columns, rows, self._named)
            result.files["longer sample"] = result.sheet_to_give = longer
            result.requests.append(
                f"{longer} holds your answers and the next images. Fill in any number of its blank "
                "rows, from the top, and give it as --checked."
            )

    def _review_training(
        self, result: CheckResult, answers: PairedAnswers, names: list[str], test: WereTrainedOn
    ) -> None:
        """Warn of sampled images that the model trained on, and leave them out of an accuracy.

        A total stays valid with them, as part of the site, unless the sample has more than its
        share: as it does once the model has been fitted to that very sample.
        """
        size, sampled = len(result.sample), set(result.sample)
        trained_on = set(compress(result.sample, test([self._named[n] for n in result.sample])))
        if not trained_on:
            return
        others = [name for name in names if name not in sampled][:MOST_COMPARED]
        in_all = len(trained_on) + sum(test([self._named[name] for name in others]))
        chance = stats.hypergeom.sf(len(trained_on) - 1, size + len(others), in_all, size)
        is_fair = chance >= OVERLAP_CHANCE  # Fisher's exact test.
        fact = f"The model trained on {len(trained_on):,} of the {size:,} images in the hand check"
        if is_fair and self.quantity.is_total:
            result.warnings.append(f"{fact}. The total holds here, but is no test of the model.")
            return
        if is_fair and size - len(trained_on) >= self.quantity.fewest:
            result.warnings.append(f"{fact}, so its accuracy is measured on the others.")
            answers.trained_on = {at for at, name in enumerate(names) if name in trained_on}
            return
        result.sheet_to_give, result.needs_fresh_sample = None, True
        result.requests = [
            "Draw a fresh sample to check: take any training images out of --images, and repeat "
            "this with another --seed and another --out, and without --checked."
        ]
        result.warnings.append(f"{fact}, so they flatter it.")
        if self.has_answers:
            result.flaw = "trained_on"
            result.entries["checked"]["learnt"] = len(trained_on)


def _sums_of_sample(answers: PairedAnswers, quantity: Labels | Counts) -> dict[str, int]:
    """Add up the counted images' objects, by hand and by the model."""
    if not quantity.is_total:
        return {}
    pairs = [(x, y) for x, y in zip(answers.predicted, answers.true, strict=True) if y]
    return {
        "by_hand": sum(true["count"] for _, true in pairs),
        "by_model": sum(sum(said.values()) for said, _ in pairs),
    }
