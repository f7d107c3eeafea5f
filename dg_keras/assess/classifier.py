"""Labels given by hand, which measure a classifier's accuracy and correct its class shares."""

import difflib
import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from dg_keras.assess.estimates import BLANK, TAIL, Estimates, Evidence, Figure, Interval, Quantity
from dg_keras.assess.sheet import CHECKSUM, NAME, Sheet, read_sheet
from dg_keras.data.dataset import name_key
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import from_cell
from dg_keras.errors import UserError, counted
from dg_keras.metrics.scoring import by_class
from dg_keras.predict.reference import Reference

# SEAM Accuracy and class shares from a random sample, with intervals that hold however small it is.


@lru_cache(maxsize=4096)
def how_many(hits: int, sample: int, population: int) -> Interval:
    """The number of hits in the population: the exact, hypergeometric, interval."""
    if not sample:
        return Interval(population / 2, 0, population)

    def fewest(found: int) -> int:
        def is_plausible(number: int) -> bool:
            return bool(stats.hypergeom.sf(found - 1, population, number, sample) > TAIL)

        possible = range(found, found + population - sample + 1)
        return found + bisect_left(possible, True, key=is_plausible)

    estimate, low, high = (
        population * hits / sample,
        fewest(hits),
        population - fewest(sample - hits),
    )
    return Interval(estimate, min(low, math.floor(estimate)), max(high, math.ceil(estimate)))


def accuracy(predicted: Sequence[str], true: Sequence[str | None]) -> Interval:
    """`true` is None for the images that were not checked."""
    right = [said == label for said, label in zip(predicted, true, strict=True) if label]
    return how_many(sum(right), len(right), len(predicted)).per(len(predicted))


def class_shares(
    predicted: Sequence[str], true: Sequence[str | None], classes: Sequence[str]
) -> dict[str, Interval]:
    """The images given each label are divided among the classes as the checked ones were."""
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
        both = (
            how_many(hits, sampled[name], said[name]),
            how_many(found[name] - hits, sampled.total() - sampled[name], others),
        )
        # Two independent intervals are joined by their reaches on each side (Zou's MOVER).
        centre = sum(part.estimate for part in both)
        low = centre - math.hypot(*(part.estimate - part.low for part in both))
        high = centre + math.hypot(*(part.high - part.estimate for part in both))
        shares[name] = Interval(estimate, min(low, estimate), max(high, estimate)).per(said.total())
    return shares


OTHER = "other"
"""The label for an image of none of the model's classes."""
_CLASSES_NAMED = 5
_MISSPELT = 0.85  # By difflib's measure: about one letter in seven differs.


class Labels(Quantity):
    fewest, sample_size, is_summed, verb = 10, 50, False, "label"
    names = ("accuracy", "share_{}")

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self.columns = ["label"]

    def read(self, path: Path, named: Mapping[str, Any]) -> Sheet:
        uses = Counter(map(_loosely, self.classes))
        spellings = {_loosely(name): name for name in self.classes if uses[_loosely(name)] == 1}

        def label_in(row: text_files.Row) -> str | None:
            if (label := from_cell(row["label"])) in self.classes:
                return label
            return None if label in BLANK else spellings.setdefault(_loosely(label), label)

        table = text_files.read_table(path, [NAME, "label"], [CHECKSUM])
        sheet = read_sheet(path, table, named, label_in)
        strange = Counter(label for label in sheet.answers.values() if label not in self.classes)
        self._require_meant(path, strange, len(sheet.answers))
        sheet.warnings += [
            f"The model has no class {label!r}, so it is wrong on the "
            f"{counted(count, 'image')} labelled so."
            for label, count in strange.most_common(_CLASSES_NAMED)
        ]
        return sheet

    def _require_meant(self, path: Path, strange: Counter[str], answers: int) -> None:
        """A label that is no class counts against the model, so it must not be a slip."""
        classes = {_loosely(name): name for name in self.classes}
        doubtful = [label for label in strange if _loosely(label) != OTHER]
        remedy = f"For an image of none of the model's classes, write `{OTHER}`."
        for label in doubtful:
            if near := difflib.get_close_matches(_loosely(label), classes, 1, _MISSPELT):
                raise UserError(
                    f"{path}: the model has no class {label!r}. Did you mean "
                    f"{classes[near[0]]!r}? {remedy}"
                )
            if not any(map(str.isalnum, label)):
                raise UserError(f"{path}: {label!r} is no label. Write the class. {remedy}")
        if 2 * sum(strange[label] for label in doubtful) > answers:
            raise UserError(
                f"Most labels in {path}, such as {doubtful[0]!r}, are not the model's classes, "
                f"which include {', '.join(self.classes[: 4 * _CLASSES_NAMED])}. {remedy}"
            )

    def cells(self, answer: str) -> list[str]:
        return [answer]

    def estimates(self, evidence: Evidence, groups: Sequence[Sequence[int]]) -> list[Estimates]:
        classes = list(dict.fromkeys([*self.classes, *filter(None, evidence.true)]))
        everything = range(len(evidence.true))
        return [self._of_rows(evidence, rows, classes) for rows in (everything, *groups)]

    def _of_rows(self, evidence: Evidence, rows: Sequence[int], classes: list[str]) -> Estimates:
        predicted = [evidence.predicted[at] for at in rows]
        true = [evidence.true[at] for at in rows]
        said, checked = Counter(predicted), sum(map(bool, true))
        figures = {name: Figure(said[name] / len(rows)) for name in classes}
        if checked:
            for name, share in class_shares(predicted, true, classes).items():
                figures[name] = Figure(figures[name].predicted, checked, share, "checked")

        tested = [
            (evidence.predicted[at], evidence.true[at]) for at in rows if at not in evidence.learnt
        ]
        if not (pairs := [(answer, label) for answer, label in tested if label]):
            return Estimates(len(rows), Figure(None), figures)
        main = Figure(None, len(pairs), accuracy(*zip(*tested, strict=True)), "checked")
        answers, labels = zip(*pairs, strict=True)
        hits = [label for answer, label in pairs if answer == label]
        return Estimates(len(rows), main, figures, by_class=by_class(labels, answers, hits))

    def margin_after(self, evidence: Evidence, more: np.ndarray) -> float:
        checked, images = int(evidence.is_checked.sum()), len(evidence.true)
        right = sum(
            one == other for one, other in zip(evidence.predicted, evidence.true, strict=True)
        )
        # A run of right answers is not expected to last.
        hits = right + round(len(more) * (right + 1) / (checked + 2))
        return how_many(hits, checked + len(more), images).half_width / images

    def entries(self, estimates: Estimates) -> dict[str, Any]:
        entry = estimates.main.entry() | {"classes": estimates.by_class}
        accuracy = {"accuracy": entry} if estimates.main.interval else {}
        return accuracy | {"class_shares": {n: f.entry() for n, f in estimates.classes.items()}}

    def in_words(self, estimates: Estimates) -> list[str]:
        if not (interval := estimates.main.interval):
            return []
        main, estimate = estimates.main, self.shown(interval.estimate)
        if main.checked == estimates.images and main.basis == "checked":
            return [f"All were labelled by hand: the model is right on {estimate} of the images."]
        return [
            f"By {main.checked:,} hand labels, the model is right on {estimate} of the "
            f"images ({main.limits(self.shown, called='95% interval')})."
        ]

    def shown(self, value: float) -> str:
        return f"{value:.1%}".replace(".0%", "%")

    def margin_in_words(self, margin: float) -> str:
        return f"±{100 * margin:g} point" + "s" * (margin != 0.01)


def _loosely(label: str) -> str:
    """People type a space for an underscore, and spreadsheets turn 007 into 7."""
    return re.sub(r"^0+(?=\d+$)", "", re.sub(r"[\s_]+", " ", name_key(label)).strip())


# SEAM A classifier's accuracy at a site, estimated without labels.
# SEAM
# SEAM It is the lower of two signs, each of which misses some errors: the model's mean confidence, and
# SEAM how often its label is also that of the site's own clusters.


ROUNDS = 5
SOURCE_WEIGHT = 2
"""In images: how firmly the sources hold a class's centre, which may be absent from the site."""
MOST_FOLDS = 6
FEWEST_LEFT_OUT = 8
COVERAGE = 0.9
REACH_WITH_ONE_SOURCE = 0.15
LEAST_REACH_IF_FINE_TUNED = 0.1
_PROBE_STEPS = 80


class Estimate(NamedTuple):
    estimate: float
    low: float
    high: float
    left_out: dict[str, float]
    """By source domain, or several: the same estimate less the truth, for a head without it."""


def estimate_accuracy(
    features: np.ndarray,
    probabilities: np.ndarray,
    reference: Reference,
    classes: list[str],
    overconfidence: float,
    is_fine_tuned: bool,
) -> Estimate:
    """`overconfidence` is the model's mean score less its accuracy, on validation."""
    ids = {name: number for number, name in enumerate(classes)}
    labels = np.array([ids.get(label, -1) for label in reference.labels.tolist()])
    known, domains = reference.features[labels >= 0], reference.domains[labels >= 0]
    labels = labels[labels >= 0]
    value = point_estimate(features, probabilities, known, labels, overconfidence)

    reach = REACH_WITH_ONE_SOURCE
    if errors := left_out_errors(known, labels, domains, len(classes)):
        spread = math.sqrt(np.mean(np.square(list(errors.values()))))
        reach = stats.t.ppf((1 + COVERAGE) / 2, len(errors)) * spread
    if is_fine_tuned:  # Its features have seen every source, so leaving one out shows little.
        reach = max(reach, LEAST_REACH_IF_FINE_TUNED)
    share = (value * len(features) + 2) / (len(features) + 4)
    luck = stats.norm.ppf((1 + COVERAGE) / 2) * math.sqrt(share * (1 - share) / len(features))
    reach = math.hypot(reach, luck)
    return Estimate(value, max(value - reach, 0.0), min(value + reach, 1.0), errors)


def point_estimate(
    features: np.ndarray,
    probabilities: np.ndarray,
    known: np.ndarray,
    labels: np.ndarray,
    overconfidence: float,
) -> float:
    """`known` are features of the sources, and `labels` their class ids."""
    clusters = _clustered(features, probabilities, known, labels)
    agreement = np.mean(clusters == probabilities.argmax(axis=1))
    return float(np.clip(probabilities.max(axis=1).mean() - overconfidence, 0, agreement))


def _clustered(
    features: np.ndarray, probabilities: np.ndarray, known: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """K-means from the model's answers, held near the sources' centres as the site shifts them."""
    one_hot = np.eye(probabilities.shape[1], dtype=np.float32)
    features, known = features - features.mean(axis=0), known - features.mean(axis=0)
    sizes = one_hot[labels].sum(axis=0)[:, None]
    sources = one_hot[labels].T @ known / np.maximum(sizes, 1)
    members = probabilities
    for _ in range(ROUNDS):
        masses = members.sum(axis=0)[:, None]
        anchors = sources - (masses * sources).sum(axis=0) / len(features)
        centres = (members.T @ features + SOURCE_WEIGHT * anchors) / (masses + SOURCE_WEIGHT)
        nearness = features @ centres.T - np.square(centres).sum(axis=1) / 2
        members = one_hot[np.where((sizes + masses).T >= 1, nearness, -np.inf).argmax(axis=1)]
    return members.argmax(axis=1)


def left_out_errors(
    features: np.ndarray, labels: np.ndarray, domains: np.ndarray, class_count: int
) -> dict[str, float]:
    """Each source in turn plays the new site, for a linear head that is fitted on the others."""
    names, errors = np.unique(domains), {}
    for fold in np.array_split(names, min(max(len(names), 1), MOST_FOLDS)):
        site = np.isin(domains, fold)
        if min(site.sum(), (~site).sum()) < FEWEST_LEFT_OUT:
            continue
        others = np.random.default_rng(0).permutation(np.flatnonzero(~site))
        val, train = np.split(others, [len(others) // 5])
        found = _linear_head(features, train, np.eye(class_count, dtype=np.float32)[labels[train]])
        right = found.argmax(axis=1) == labels
        excess = found[val].max(axis=1).mean() - right[val].mean()
        value = point_estimate(features[site], found[site], features[train], labels[train], excess)
        errors[", ".join(fold)] = value - float(right[site].mean())
    return errors


def _linear_head(features: np.ndarray, train: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Every row's probabilities, after descent with momentum on the rows `train`."""
    rows = features - features[train].mean(axis=0)
    rows *= 10 / (np.sqrt(rows[train].var(axis=0).sum()) or 1)
    rows = np.column_stack([rows, np.ones(len(rows), rows.dtype)])
    own, weights = rows[train], np.zeros((rows.shape[1], targets.shape[1]), rows.dtype)
    velocity = np.zeros_like(weights)
    for _ in range(_PROBE_STEPS):
        gradient = own.T @ (special.softmax(own @ weights, axis=1) - targets) / len(own)
        velocity = 0.9 * velocity + gradient + 1e-3 * weights
        weights -= 0.1 * velocity
    return special.softmax(rows @ weights, axis=1)
