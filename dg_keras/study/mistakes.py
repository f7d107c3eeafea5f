"""A study's test recall and precision by class, and the classes that it confuses most."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dg_keras.metrics.scoring import (
    ByClass,
    never_predicted,
    shortlist,
    sum_class_scores,
    weakest_first,
)
from dg_keras.pages.attempts import Attempt
from dg_keras.pages.drawing import Picture, picture_of
from dg_keras.runs.results import MOST_CLASSES
from dg_keras.study.naming import listed
from dg_keras.study.outcome import Outcome
from dg_keras.study.scores import Metric, Score, Table
from dg_keras.study.tables import METHODS_PER_DOMAIN_TABLE, method_parts

METHODS_PER_TABLE, MOST_CONFUSIONS = 3, 6
_UNDEFINED = {
    Metric("recall", "recall"): "no examples",
    Metric("precision", "precision"): "never predicted",
}


def class_tables(outcome: Outcome) -> tuple[list[Table], list[Score]]:
    """Tables of the classes with the lowest recall, and the scores of all classes."""
    tables: list[Table] = []
    scores: list[Score] = []
    for fold in outcome.compared_folds:
        found = {method: _by_seed(outcome, method, fold) for method in outcome.methods}
        pooled = sum_class_scores(classes for seeds in found.values() for classes in seeds.values())
        if len(pooled) < 2:
            continue
        wholes = {method: outcome.score(method, fold) for method in found}
        names = [name for name in pooled if pooled[name]["count"]]
        shown, notes = names, []
        if len(names) > MOST_CLASSES:
            shown = weakest_first(pooled)[:MOST_CLASSES]
            notes = [
                f"These are the {MOST_CLASSES} of {len(names):,} classes with the lowest recall. "
                "report.csv has all."
            ]
        start = f"{outcome.scheme_title(fold)}: recall" if fold else "Recall"
        for methods, part in method_parts(outcome.methods, METHODS_PER_TABLE):
            columns = [(method, metric) for method in methods for metric in _UNDEFINED]
            cells = {
                name: [_class_score(wholes[m], found[m], metric, name) for m, metric in columns]
                for name in names
            }
            scores += (score for row in cells.values() for score in row)
            tables.append(
                Table(
                    f"{start} and precision by class, over all test images, in %{part}",
                    ["class", *(f"{metric.name} {method}" for method, metric in columns)],
                    [[name, *cells[name]] for name in shown],
                    notes,
                    is_detail=methods[0] != outcome.methods[0],
                )
            )
    return tables, scores


def confusion_tables(outcome: Outcome) -> Iterator[Table]:
    """List the commonest mistakes, from each row's lowest finished seed in every fold."""
    for scheme in outcome.compared_folds if outcome.task.mistakes.HAS_CONFUSIONS else []:
        found = {m: own for m in outcome.own_rows if (own := _confusions(outcome, m, scheme))}
        pooled = sum(found.values(), Counter[tuple[str, str]]())
        mistakes = [pair for pair in sorted(pooled) if pair[0] != pair[1]]
        commonest = sorted(mistakes, key=lambda pair: -pooled[pair])[:MOST_CONFUSIONS]
        start = f"{outcome.scheme_title(scheme)}: most" if scheme else "Most"
        for methods, part in method_parts([*found] if commonest else [], METHODS_PER_DOMAIN_TABLE):
            yield Table(
                f"{start} confused classes, in % of the true class's test images{part}",
                ["true class → taken for", *map(outcome.label, methods)],
                [
                    [" → ".join(pair), *(_share(found[m], pair) for m in methods)]
                    for pair in commonest
                ],
                ["The order is by number of images. Each method shows its lowest finished seed."],
                is_detail=methods[0] != next(iter(found)),
            )


def _confusions(outcome: Outcome, method: str, scheme: str | None) -> Counter[tuple[str, str]]:
    """Empty unless those of every fold are known."""
    total = Counter[tuple[str, str]]()
    for fold in outcome.folds_in(scheme):
        runs = outcome.unadapted(fold, method)
        if not runs or not (own := outcome.data.confusions(runs[0])):
            return Counter()
        total += own
    return total


def _share(counts: Counter[tuple[str, str]], pair: tuple[str, str]) -> str:
    total = sum(count for (true, _), count in counts.items() if true == pair[0])
    return f"{100 * counts[pair] / total:.1f}" if total else ""


def classes_never_predicted(outcome: Outcome) -> Iterator[str]:
    """Sentences for the head of a report. A mean over folds and seeds would hide these."""
    methods = defaultdict(list)
    for method in outcome.own_rows:
        of_runs = filter(None, map(outcome.data.classes, outcome.chosen(method=method)))
        if missed := sorted({name for classes in of_runs for name in never_predicted(classes)}):
            methods[shortlist(missed, 8)].append(method)
    for classes, names in methods.items():
        yield f"Never predicted on the test, by some run of {listed(names)}: {classes}."


def _by_seed(outcome: Outcome, method: str, fold: str | None) -> dict[int, ByClass]:
    """Empty unless every run's are known."""
    parts = defaultdict(list)
    for run in outcome.chosen(fold, method):
        if (classes := outcome.data.classes(run)) is None:
            return {}
        parts[run.planned.seed].append(classes)
    return {seed: sum_class_scores(own) for seed, own in parts.items()}


def _class_score(whole: Score, seeds: dict[int, ByClass], metric: Metric, name: str) -> Score:
    """`whole` is the row's own score, which says whether its runs may be averaged."""
    score = replace(whole, quantity="class", class_name=name, metric=metric)
    if whole.problem or not seeds:
        return score.withheld(whole.problem or "not scored")
    values = {seed: classes.get(name, {}).get(metric.name) for seed, classes in seeds.items()}
    by_seed = {seed: value for seed, value in values.items() if value is not None}
    if lacking := len(seeds) - len(by_seed):
        return score.withheld(f"{lacking} of {len(seeds)} " * bool(by_seed) + _UNDEFINED[metric])
    return replace(score, by_seed=by_seed)


# SEAM What the models got wrong on the test split, which takes the data as well as the runs.


log = logging.getLogger(__name__)
MOST_CLASSES_IN_MATRIX = 12


@dataclass(frozen=True)
class Confusion:
    title: str
    classes: Sequence[str]
    counts: Sequence[Sequence[int]]
    """True class by predicted class. A further column holds any classes that are not shown."""


@dataclass
class Found:
    note: str
    picture_side: int
    confusions: dict[str, list[Confusion]] = field(default_factory=dict)
    """By method, one for each fold."""
    galleries: dict[str, list[Picture]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """The folds whose data is gone or has changed."""


def find_mistakes(outcome: Outcome, *, pictures: bool) -> Found:
    """Of each method's lowest finished seed."""
    mistakes = outcome.task.mistakes
    found = Found(mistakes.NOTE, mistakes.PICTURE_SIDE)
    for fold in outcome.folds if pictures or mistakes.HAS_CONFUSIONS else []:
        try:
            _add(found, outcome, fold, pictures)
        except Exception as error:  # A user's own reader may raise anything.
            if not found.left_out:
                log.warning("Warning: the page leaves out some of the models' mistakes. %s", error)
            found.left_out.append(fold)
    return found


def _add(found: Found, outcome: Outcome, fold: str, pictures: bool) -> None:
    mistakes, heading, attempts = outcome.task.mistakes, outcome.heading(fold), {}
    for method, run in outcome.shown(fold).items():
        if run.split("test"):
            dataset, examples, said, scores = outcome.data.answers(run)
            seed = f"seed {run.planned.seed}"
            attempt = attempts[f"{method}, {seed}"] = Attempt(said, scores.values)
            if mistakes.HAS_CONFUSIONS:
                matrix = confusion(f"{heading}, {seed}", mistakes.confusions(examples, attempt))
                found.confusions.setdefault(method, []).append(matrix)
    if attempts and pictures and dataset.has_images:
        for title, worst in mistakes.galleries(heading, examples, attempts).items():
            found.galleries[title] = [
                picture_of(m.example, found.picture_side, m.caption, m.detail, m.boxes)
                for m in worst
            ]


def confusion(title: str, pairs: Counter[tuple[str, str]]) -> Confusion:
    """From counts of (true, predicted). Of many classes, it keeps those most often confused."""
    errors = Counter(dict.fromkeys(sorted({name for pair in pairs for name in pair}), 0))
    for (true, predicted), count in pairs.items():
        errors.update({true: count, predicted: count} if true != predicted else {})
    classes = sorted(name for name, _ in errors.most_common(MOST_CLASSES_IN_MATRIX))
    counts = [[pairs[true, predicted] for predicted in classes] for true in classes]
    if len(errors) > len(classes):
        title += f" (the {len(classes)} most confused of {len(errors)} classes)"
        for name, row in zip(classes, counts, strict=True):
            row.append(sum(count for (true, _), count in pairs.items() if true == name) - sum(row))
    return Confusion(title, classes, counts)
