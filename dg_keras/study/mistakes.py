"""The mistakes of a study's models: scores by class, confusions, and the worst test images."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dg_keras.config.private_paths import without_folders
from dg_keras.data.dataset import images_of
from dg_keras.metrics.detection import SCORE_THRESHOLD
from dg_keras.metrics.scoring import ByClass, sum_class_scores, weakest_first
from dg_keras.pages.drawing import shown
from dg_keras.pages.gallery import Card, card_of, compare
from dg_keras.runs.results import MOST_CLASSES
from dg_keras.study.naming import groups_by
from dg_keras.study.outcome import Outcome
from dg_keras.study.records import Answers
from dg_keras.study.scores import Metric, Score
from dg_keras.study.tables import METHODS_PER_DOMAIN_TABLE, Cell, Table, method_parts

log = logging.getLogger(__name__)
METHODS_PER_CLASS_TABLE, MOST_CONFUSIONS, MOST_CLASSES_IN_MATRIX = 3, 6, 12
_UNDEFINED = {
    Metric("recall", "recall"): "no examples",
    Metric("precision", "precision"): "never predicted",
}
"""The two metrics of a class, each with the reason that it may have no value."""
Confusions = Counter[tuple[str, str]]
"""Numbers of images, by true and predicted class."""


def class_tables(outcome: Outcome) -> tuple[list[Table], list[Score]]:
    """Make tables of the classes with the lowest recall. Return the scores of all classes too."""
    tables: list[Table] = []
    scores: list[Score] = []
    for fold in outcome.compared_folds:
        found = {method: _classes_by_seed(outcome, method, fold) for method in outcome.methods}
        pooled = sum_class_scores(own for seeds in found.values() for own in seeds.values())
        if len(pooled) < 2:
            continue
        wholes = {method: outcome.score(method, fold) for method in found}
        names = [name for name in pooled if pooled[name]["count"]]
        weakest, notes = names, []
        if len(names) > MOST_CLASSES:
            weakest = weakest_first(pooled)[:MOST_CLASSES]
            notes.append(
                f"These are the {MOST_CLASSES} of {len(names):,} classes with the lowest recall. "
                "report.csv has all."
            )
        start = f"{outcome.scheme_title(fold)}: recall" if fold else "Recall"
        for methods, part in method_parts(outcome.methods, METHODS_PER_CLASS_TABLE):
            columns = [(method, metric) for method in methods for metric in _UNDEFINED]
            cells = {
                name: [_class_score(wholes[m], found[m], metric, name) for m, metric in columns]
                for name in names
            }
            scores += (score for row in cells.values() for score in row)
            title = f"{start} and precision by class, over all test images, in %{part}"
            heads = ["class", *(f"{metric.name} {method}" for method, metric in columns)]
            rows: list[list[Cell]] = [[name, *cells[name]] for name in weakest]
            is_detail = methods[0] != outcome.methods[0]
            tables.append(Table(title, heads, rows, notes, is_detail=is_detail))
    return tables, scores


def _classes_by_seed(outcome: Outcome, method: str, fold: str | None) -> dict[int, ByClass]:
    """Pool each seed's scores by class over the folds. Return none unless every run has them."""
    parts = defaultdict(list)
    for run in outcome.chosen(fold, method):
        if run.classes is None:
            return {}
        parts[run.planned.seed].append(run.classes)
    return {seed: sum_class_scores(own) for seed, own in parts.items()}


def _class_score(whole: Score, seeds: dict[int, ByClass], metric: Metric, name: str) -> Score:
    """Score one class. `whole`, the row's own score, says whether its runs may be averaged."""
    score = replace(whole, quantity="class", class_name=name, metric=metric)
    if whole.problem or not seeds:
        return score.withheld(whole.problem or "not scored")
    values = {seed: classes.get(name, {}).get(metric.name) for seed, classes in seeds.items()}
    by_seed = {seed: value for seed, value in values.items() if value is not None}
    if lacking := len(seeds) - len(by_seed):
        share = f"{lacking} of {len(seeds)} " if by_seed else ""
        return score.withheld(share + _UNDEFINED[metric])
    return replace(score, by_seed=by_seed)


def confusion_tables(outcome: Outcome) -> Iterator[Table]:
    """List classifiers' commonest mistakes, from each row's lowest finished seed in every fold."""
    if outcome.of_detectors:
        return
    for scheme in outcome.compared_folds:
        found = {m: own for m in outcome.own_rows if (own := _confusions(outcome, m, scheme))}
        pooled = sum(found.values(), Confusions())
        mistakes = [pair for pair in sorted(pooled) if pair[0] != pair[1]]
        commonest = sorted(mistakes, key=lambda pair: -pooled[pair])[:MOST_CONFUSIONS]
        start = f"{outcome.scheme_title(scheme)}: most" if scheme else "Most"
        for methods, part in method_parts([*found] if commonest else [], METHODS_PER_DOMAIN_TABLE):
            yield Table(
                f"{start} confused classes, in % of the true class's test images{part}",
                ["true class → taken for", *map(outcome.label, methods)],
                [[" → ".join(p), *(_share(found[m], p) for m in methods)] for p in commonest],
                ["The order is by number of images. Each method shows its lowest finished seed."],
                is_detail=methods[0] != next(iter(found)),
            )


def _confusions(outcome: Outcome, method: str, scheme: str | None) -> Confusions | None:
    folds = [outcome.unadapted(fold, method) for fold in outcome.folds_in(scheme)]
    if all(folds):
        with suppress(Exception):  # The data may be gone.
            return sum((_confusions_in(runs[0].answers()) for runs in folds), Confusions())
    return None


def _confusions_in(answers: Answers) -> Confusions:
    return Counter((str(e.label), answers.predictions[e.name].labels[0]) for e in answers.examples)


def _share(counts: Confusions, pair: tuple[str, str]) -> str:
    total = sum(count for (true, _), count in counts.items() if true == pair[0])
    return f"{100 * counts[pair] / total:.1f}" if total else ""


class ConfusionMatrix(NamedTuple):
    title: str
    classes: Sequence[str]
    counts: Sequence[Sequence[int]]
    """Images by true and predicted class. A further column holds the classes that are not shown."""


def confusion_matrix(title: str, pairs: Confusions) -> ConfusionMatrix:
    """Make a matrix of all classes or, if they are many, of those that are most often confused."""
    errors = Counter(dict.fromkeys(sorted({name for pair in pairs for name in pair}), 0))
    for (true, predicted), count in pairs.items():
        if true != predicted:
            errors.update({true: count, predicted: count})
    classes = sorted(name for name, _ in errors.most_common(MOST_CLASSES_IN_MATRIX))
    counts = [[pairs[true, predicted] for predicted in classes] for true in classes]
    if len(errors) > len(classes):
        title += f" (the {len(classes)} most confused of {len(errors)} classes)"
        for name, row in zip(classes, counts, strict=True):
            row.append(sum(count for (true, _), count in pairs.items() if true == name) - sum(row))
    return ConfusionMatrix(title, classes, counts)


@dataclass
class Mistakes:
    """The section of report.html that takes the data as well as the runs."""

    matrices: dict[str, list[ConfusionMatrix]] = field(default_factory=dict)
    galleries: dict[str, list[Card]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """The folds whose data is gone or has changed."""


def find_mistakes(outcome: Outcome, *, pictures: bool) -> Mistakes:
    """Gather the mistakes of each method's lowest finished seed."""
    found = Mistakes()
    if outcome.of_detectors and not pictures:
        return found
    for fold in outcome.folds:
        try:
            _add_fold(found, outcome, fold, pictures)
        except Exception as error:  # A user's own reader may raise anything.
            if not found.left_out:
                log.warning("Warning: the page leaves out some of the models' mistakes. %s", error)
            found.left_out.append(fold)
    return found


def _add_fold(found: Mistakes, outcome: Outcome, fold: str, pictures: bool) -> None:
    """Give each detector a gallery of its own. Classifiers share one, and each has a matrix."""
    heading, classifiers = outcome.heading(fold), []
    for method, run in outcome.first_seeds(fold).items():
        if not run.split("test"):
            continue
        answers, seed = run.answers(), f"seed {run.planned.seed}"
        if outcome.of_detectors:
            found.galleries[f"{heading}: {method}, {seed}"] = _worst([answers], count=4, side=384)
        else:
            matrix = confusion_matrix(f"{heading}, {seed}", _confusions_in(answers))
            found.matrices.setdefault(method, []).append(matrix)
            classifiers.append(answers)
    if pictures and classifiers and classifiers[0].dataset.has_images:
        found.galleries[heading] = _worst(classifiers, count=8, side=160)


def _worst(models: Sequence[Answers], count: int, side: int) -> list[Card]:
    """Draw the images that most models get wrong, and worst, each with their usual answer."""
    wrong = defaultdict(list)
    for dataset, examples, predictions, scores, _ in models:
        for example, value in zip(examples, scores.values, strict=True):
            if value < 1:
                answer = shown(predictions[example.name], SCORE_THRESHOLD)
                compared = compare(example, answer, value, len(dataset.classes) > 1)
                wrong[example.domain, example.name].append(compared)
    ranked = sorted(wrong.values(), key=lambda own: np.sum([c.rank for c in own], 0).tolist())
    ranked.sort(key=len, reverse=True)
    cards = []
    for own in ranked[:count]:
        usual = max(groups_by(own, lambda each: each.overlay.prediction.labels), key=len)
        worst = min(usual, key=lambda each: each.rank)
        share = f"{len(own)} of {len(models)} wrong" if len(models) > 1 else ""
        source, name = images_of([worst.example])[0], without_folders(worst.example.name)
        details = [worst.detail, share, worst.example.domain]
        cards.append(card_of(name, source, worst.overlay, details, side)._replace(is_fault=True))
    return cards
