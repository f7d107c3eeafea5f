"""Assessing a classifier: its accuracy and class shares by hand labels, or a guess without any."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special, stats

from dg_keras.assess.estimates import TAIL, Estimates, Interval, PairedAnswers, Statistic
from dg_keras.assess.sheet import CHECKSUM, NAME, Sheet, read_sheet
from dg_keras.assess.survey import ORDINARY_SHARE, Survey
from dg_keras.data.class_names import ClassNames, other_class
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import BLANK, from_cell
from dg_keras.errors import UserError, counted
from dg_keras.metrics.scoring import by_class
from dg_keras.predict.model import Model
from dg_keras.predict.reference import Reason, Reference
from dg_keras.runs.results import read_image_scores
from dg_keras.tasks.softmax import fit_softmax

LEAST_SKILL = 0.25
"""The share of the way from guessing to a perfect score that a working classifier has come."""
FEWEST_OF_A_CLASS = 5  # Missing all of so many images of a class is more than bad luck.
_CLASSES_NAMED = 5

# The settings of the accuracy estimate without labels.
CLUSTERING_ROUNDS = 5
SOURCE_WEIGHT = 2
"""The weight, in images, of a class's centre in the sources. The site may lack that class."""
MOST_FOLDS, FEWEST_LEFT_OUT = 6, 8
COVERAGE = 0.9
MARGIN_WITH_ONE_SOURCE, LEAST_MARGIN_IF_FINE_TUNED = 0.15, 0.1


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

    def read(self, path: Path, named: Mapping[str, Any]) -> Sheet:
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

    def margin_after(self, answers: PairedAnswers, more: np.ndarray) -> float:
        """Forecast the accuracy's half-width once `more` are labelled too."""
        checked, images = int(answers.is_checked.sum()), len(answers.true)
        pairs = zip(answers.predicted, answers.true, strict=True)
        right = sum(said == label for said, label in pairs)
        # A run of right answers is not expected to last.
        hits = right + round(len(more) * (right + 1) / (checked + 2))
        return hits_interval(hits, checked + len(more), images).half_width / images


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


def accuracy_without_labels(
    model: Model, reference: Reference, survey: Survey
) -> tuple[dict[str, Any], list[str]]:
    """Estimate a run's accuracy at a site: the JSON's `accuracy`, and warnings about it."""
    folder, recorded, task = model.folder, model.recorded, model.task
    warnings, overconfidence = [], 0.0
    with suppress(UserError, OSError):  # The run may have kept no validation scores.
        if rightness := read_image_scores(folder, "val"):
            predictions = task.read_predictions(folder.predictions / "val.csv").values()
            confidence = np.mean([prediction.scores[0] for prediction in predictions])
            overconfidence = float(confidence - rightness.values.mean())
    is_tuned = recorded.inputs != "features" and not task.caches_backbone(model.config)
    interval, errors = estimate_accuracy(
        survey.features, survey.probabilities, reference, model.classes, overconfidence, is_tuned
    )
    if not errors:
        warnings.append("The accuracy's range is a wide guess, as too few sources can test it.")
    elif is_tuned:
        warnings.append("The accuracy estimate may be far too high: the backbone saw every source.")
    unlike_share = float(np.mean(survey.reasons & Reason.UNLIKE > 0))
    if unlike_share > ORDINARY_SHARE:
        interval = interval._replace(low=interval.low * (1 - unlike_share))
        warnings.append(
            f"With {unlike_share:.0%} of the images unlike the training images, the accuracy "
            "estimate may be far too high. Its range allows for all of those being wrong."
        )
    if recorded.adaptations or not all(reference.labels):
        warnings.append("The accuracy estimate may be too high: adapting made the model surer.")
    rounded = {key: round(value, 4) for key, value in interval._asdict().items()}
    errors = {domain: round(error, 4) for domain, error in errors.items()}
    return rounded | {"basis": "unlabelled", "left_out_errors": errors}, warnings


def estimate_accuracy(
    features: np.ndarray,
    probabilities: np.ndarray,
    reference: Reference,
    classes: list[str],
    overconfidence: float,
    is_fine_tuned: bool,
) -> tuple[Interval, dict[str, float]]:
    """Estimate accuracy without labels, with a 90% range from the errors on left-out sources.

    It assumes that each image shows one of the classes, and cannot notice a whole cluster that is
    confidently mislabelled. `overconfidence` is the model's mean score less its accuracy,
    on validation.
    """
    has_label = np.isin(reference.labels, classes)
    known, domains = reference.features[has_label], reference.domains[has_label]
    labels = np.array([classes.index(label) for label in reference.labels[has_label]], int)
    value = _point_estimate(features, probabilities, known, labels, overconfidence)

    margin = MARGIN_WITH_ONE_SOURCE
    if errors := _left_out_errors(known, labels, domains, len(classes)):
        deviation = math.sqrt(np.mean(np.square(list(errors.values()))))
        margin = stats.t.ppf((1 + COVERAGE) / 2, len(errors)) * deviation
    if is_fine_tuned:  # Its features have seen every source, so leaving one out shows little.
        margin = max(margin, LEAST_MARGIN_IF_FINE_TUNED)
    share = (value * len(features) + 2) / (len(features) + 4)
    luck = stats.norm.ppf((1 + COVERAGE) / 2) * math.sqrt(share * (1 - share) / len(features))
    margin = math.hypot(margin, luck)
    return Interval(value, max(value - margin, 0.0), min(value + margin, 1.0)), errors


def _point_estimate(
    features: np.ndarray,
    probabilities: np.ndarray,
    known: np.ndarray,
    labels: np.ndarray,
    overconfidence: float,
) -> float:
    """Take the lower of two estimates of accuracy, each of which misses some errors.

    One is the model's mean confidence. The other is its agreement with k-means clusters, which
    start from its answers and are held near the centres of the sources' `known` features.
    """
    one_hot = np.eye(probabilities.shape[1], dtype=np.float32)
    features, known = features - features.mean(axis=0), known - features.mean(axis=0)
    sizes = one_hot[labels].sum(axis=0)[:, None]
    sources = one_hot[labels].T @ known / np.maximum(sizes, 1)
    members = probabilities
    for _ in range(CLUSTERING_ROUNDS):
        masses = members.sum(axis=0)[:, None]
        anchors = sources - (masses * sources).sum(axis=0) / len(features)
        centres = (members.T @ features + SOURCE_WEIGHT * anchors) / (masses + SOURCE_WEIGHT)
        nearness = features @ centres.T - np.square(centres).sum(axis=1) / 2
        members = one_hot[np.where((sizes + masses).T >= 1, nearness, -np.inf).argmax(axis=1)]
    agreement = np.mean(members.argmax(axis=1) == probabilities.argmax(axis=1))
    return float(np.clip(probabilities.max(axis=1).mean() - overconfidence, 0, agreement))


def _left_out_errors(
    features: np.ndarray, labels: np.ndarray, domains: np.ndarray, class_count: int
) -> dict[str, float]:
    """Let each source in turn play the new site, for a linear head that is fitted on the others."""
    names, errors = np.unique(domains), {}
    for fold in np.array_split(names, min(max(len(names), 1), MOST_FOLDS)):
        site = np.isin(domains, fold)
        if min(site.sum(), (~site).sum()) < FEWEST_LEFT_OUT:
            continue
        others = np.random.default_rng(0).permutation(np.flatnonzero(~site))
        val, train = np.split(others, [len(others) // 5])
        rows = features - features[train].mean(axis=0)
        rows *= 10 / (np.sqrt(rows[train].var(axis=0).sum()) or 1)
        rows = np.column_stack([rows, np.ones(len(rows), rows.dtype)])
        untrained = np.zeros((len(train), class_count), rows.dtype)
        head = fit_softmax(rows[train], labels[train], untrained, pull=1e-3, iterations=20)
        found = special.softmax(rows @ head, axis=1)
        right = found.argmax(axis=1) == labels
        excess = found[val].max(axis=1).mean() - right[val].mean()
        value = _point_estimate(features[site], found[site], features[train], labels[train], excess)
        errors[", ".join(fold)] = value - float(right[site].mean())
    return errors
