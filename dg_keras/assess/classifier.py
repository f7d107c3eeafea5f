"""Assessing a classifier: its accuracy and class shares by hand labels."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from dg_keras.assess.estimates import TAIL, Estimates, Interval, PairedAnswers, Statistic
from dg_keras.assess.sheet import CHECKSUM, NAME, FilledSheet, read_sheet
from dg_keras.data.class_names import ClassNames, other_class
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import BLANK, from_cell
from dg_keras.errors import UserError, counted
from dg_keras.metrics.scoring import by_class

LEAST_SKILL = 0.25
"""The share of the way from guessing to a perfect score that a working classifier has come."""
FEWEST_OF_A_CLASS = 5  # Missing all of so many images of a class is more than bad luck.
_CLASSES_NAMED = 5


class Labels:
    """The hand check of a classifier, in which an answer is a class's name."""

    column, metric, fewest, sample_size = "label", "balanced_accuracy", 10, 50
    is_total = False

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self.columns = list(classes), ["label"]
        self.other = other_class(classes)

    def weakness(self, validation: Mapping[str, Any]) -> str | None:
        """Say why the run's validation scores do not show that it works; None if they do."""
        score, chance = validation["metrics"][self.metric], 1 / len(self.classes)
        size = sum(domain["count"] for domain in validation["domains"].values())
        by_luck = stats.binom.isf(0.05, size, chance) / size
        if score <= max(chance + LEAST_SKILL * (1 - chance), by_luck):
            return (
                f"On {counted(size, 'validation image')} the model is not clearly better than "
                f"guessing: it is right on {score:.0%} of a class on average, and a guess on "
                f"{chance:.0%}."
            )
        return missed_class(validation.get("classes", {}), "On validation")

    def read(self, path: Path, named: Mapping[str, Any]) -> FilledSheet:
        """Read a filled-in sheet, and refuse it unless it is for these images."""
        names = ClassNames(self.classes)

        def label_in(row: text_files.Row) -> str | None:
            label = from_cell(row["label"])
            return None if label in BLANK and label not in self.classes else names.meant_by(label)

        table = text_files.read_table(path, [NAME, "label"], [CHECKSUM])
        sheet = read_sheet(path, table, named, label_in)
        unknown = Counter(label for label in sheet.answers.values() if label not in self.classes)
        self._refuse_slips(path, unknown, len(sheet.answers))
        sheet.warnings += [
            f"The model has no class {label!r}, so it is wrong on the "
            f"{counted(count, 'image')} labelled so."
            for label, count in unknown.most_common(_CLASSES_NAMED)
        ]
        return sheet

    def _refuse_slips(self, path: Path, unknown: Counter[str], answers: int) -> None:
        """Refuse a label that seems a slip of the pen, since it would count against the model."""
        names = ClassNames(self.classes)
        suspects = [label for label in unknown if label != self.other]
        are_most = 2 * sum(unknown[label] for label in suspects) > answers
        for label in suspects:
            near = names.misspelt_as(label)
            if near or are_most or not any(map(str.isalnum, label)):
                some = f"Its classes include {', '.join(self.classes[: 4 * _CLASSES_NAMED])}."
                hint = f"Did you mean {near!r}?" if near else some
                raise UserError(
                    f"{path}: the model has no class {label!r}. {hint} For an image of none of "
                    f"its classes, write `{self.other}`."
                )

    def cells(self, answer: str) -> list[str]:
        return [answer]

    def estimates(self, answers: PairedAnswers, groups: Sequence[Sequence[int]]) -> list[Estimates]:
        """Estimate the accuracy and class shares of the whole site, and then of each group."""
        classes = list(dict.fromkeys([*self.classes, *filter(None, answers.true)]))
        everything = range(len(answers.true))
        found = [_estimates_of(answers, rows, classes) for rows in (everything, *groups)]
        found[0].none_of_these = self._share_of_other(answers)
        return found

    def _share_of_other(self, answers: PairedAnswers) -> Statistic | None:
        """Estimate the share of the site that shows none of the classes, whatever it was called."""
        true = [
            name if name is None or name in self.classes else self.other for name in answers.true
        ]
        if not (checked := int(answers.is_checked.sum())):
            return None
        intervals = class_share_intervals(answers.predicted, true, [*self.classes, self.other])
        said = answers.predicted.count(self.other) / len(true)
        return Statistic(said, checked, intervals[self.other], "checked")

    def margins(self, answers: PairedAnswers) -> Callable[[np.ndarray], float]:
        """Make a forecast of the accuracy's half-width once more images are labelled."""
        checked, images = int(answers.is_checked.sum()), len(answers.true)
        pairs = zip(answers.predicted, answers.true, strict=True)
        right = sum(said == label for said, label in pairs)

        def margin_after(more: np.ndarray) -> float:
            # A run of right answers is not expected to last.
            hits = right + round(len(more) * (right + 1) / (checked + 2))
            return hits_interval(hits, checked + len(more), images).half_width / images

        return margin_after


def missed_class(class_scores: Mapping[str, Any], where: str) -> str | None:
    """Name a class that the model never recognises, in a sentence that starts with `where`."""
    for name, scores in class_scores.items():
        if scores["count"] >= FEWEST_OF_A_CLASS and not scores["recall"]:
            return f"{where} the model recognises none of the {scores['count']:,} images of {name}."
    return None


def _estimates_of(answers: PairedAnswers, rows: Sequence[int], classes: list[str]) -> Estimates:
    predicted, true = [answers.predicted[at] for at in rows], [answers.true[at] for at in rows]
    said, checked = Counter(predicted), sum(map(bool, true))
    shares = {name: Statistic(said[name] / len(rows), checked) for name in classes}
    if checked:
        for name, interval in class_share_intervals(predicted, true, classes).items():
            shares[name].interval, shares[name].basis = interval, "checked"

    unseen = [at for at in rows if at not in answers.trained_on]
    tested = [at for at in unseen if answers.true[at]]
    if not tested:
        return Estimates(len(rows), Statistic(None), shares)
    predicted, true = [answers.predicted[at] for at in tested], [answers.true[at] for at in tested]
    hits = [label for answer, label in zip(predicted, true, strict=True) if answer == label]
    interval = hits_interval(len(hits), len(tested), len(unseen)).per(len(unseen))
    accuracy = Statistic(None, len(tested), interval, "checked")
    return Estimates(len(rows), accuracy, shares, by_class(true, predicted, hits))


@lru_cache(maxsize=4096)
def hits_interval(hits: int, sample: int, population: int) -> Interval:
    """Estimate the hits in a population from a sample's, by the exact hypergeometric interval."""
    if not sample:
        return Interval(population / 2, 0, population)

    def fewest(found: int) -> int:
        def is_plausible(number: int) -> bool:
            return bool(stats.hypergeom.sf(found - 1, population, number, sample) > TAIL)

        possible = range(found, found + population - sample + 1)
        return found + bisect_left(possible, True, key=is_plausible)

    estimate = population * hits / sample
    low, high = fewest(hits), population - fewest(sample - hits)
    return Interval(estimate, min(low, math.floor(estimate)), max(high, math.ceil(estimate)))


def class_share_intervals(
    predicted: Sequence[str], true: Sequence[str | None], classes: Sequence[str]
) -> dict[str, Interval]:
    """Divide the images given each label among the classes, as the checked ones were divided."""
    said = Counter(predicted)
    pairs = Counter((one, other) for one, other in zip(predicted, true, strict=True) if other)
    sampled = Counter(label for label, _ in pairs.elements())
    found = Counter(name for _, name in pairs.elements())
    estimates = {name: 0.0 if sampled[name] else float(said[name]) for name in classes}
    for (label, name), count in pairs.items():
        estimates[name] += said[label] * count / sampled[label]
    shares = {}
    for name, estimate in estimates.items():
        hits, others = pairs[name, name], len(predicted) - said[name]
        right = hits_interval(hits, sampled[name], said[name])
        missed = hits_interval(found[name] - hits, sampled.total() - sampled[name], others)
        # Two independent intervals are joined by their half-widths on each side (Zou's MOVER).
        centre = right.estimate + missed.estimate
        low = centre - math.hypot(right.estimate - right.low, missed.estimate - missed.low)
        high = centre + math.hypot(right.high - right.estimate, missed.high - missed.estimate)
        shares[name] = Interval(estimate, min(low, estimate), max(high, estimate)).per(said.total())
    return shares
