"""A study's test recall and precision by class."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from dg_keras.metrics.classes import ByClass, never_predicted, summed, weakest_first
from dg_keras.metrics.scoring import shortlist
from dg_keras.report.caveats import listed
from dg_keras.report.outcome import Outcome
from dg_keras.report.scores import Metric, Score
from dg_keras.report.table_contents import Cell, Table

MOST_COLUMNS = 8
_UNDEFINED = {
    Metric("recall", "recall"): "no examples",
    Metric("precision", "precision"): "never predicted",
}


def class_tables(outcome: Outcome) -> tuple[list[Table], list[Score]]:
    """Tables of the classes with the lowest recall, and the scores of all classes."""
    tables, scores = [], []
    for fold in [None] if outcome.folds_are == "domains" else outcome.folds:
        found = {method: _by_seed(outcome, method, fold) for method in outcome.methods}
        pooled = summed(classes for seeds in found.values() for classes in seeds.values())
        names = [name for name in pooled if pooled[name]["count"]]
        if len(pooled) < 2:
            continue
        shown, notes = names, []
        if len(names) > MOST_COLUMNS:
            shown = weakest_first(pooled)[:MOST_COLUMNS]
            notes = [
                f"These are the {MOST_COLUMNS} of {len(names):,} classes with the lowest recall. "
                "report.csv has all."
            ]
        for metric in _UNDEFINED:
            rows: list[list[Cell]] = []
            for method, seeds in found.items():
                whole = outcome.score(method, fold)
                own = {name: _class_score(whole, seeds, metric, name) for name in names}
                rows.append([outcome.label(method), *(own[name] for name in shown)])
                scores += own.values()
            start = f"{fold}: {metric.name}" if fold else metric.name.capitalize()
            title = f"{start} by class over all test images, in %"
            tables.append(Table(title, ["method", *shown], rows, notes))
    return tables, scores


def classes_never_predicted(outcome: Outcome) -> Iterator[str]:
    """Sentences for the head of a report. A mean over folds and seeds would hide these."""
    methods = defaultdict(list)
    for method in outcome.own_rows:
        of_runs = filter(None, map(outcome.data.classes, outcome.chosen(method=method)))
        if missed := sorted({name for classes in of_runs for name in never_predicted(classes)}):
            methods[shortlist(missed, MOST_COLUMNS)].append(method)
    for classes, names in methods.items():
        yield f"Never predicted on the test, by some run of {listed(names)}: {classes}."


def _by_seed(outcome: Outcome, method: str, fold: str | None) -> dict[int, ByClass]:
    """Empty unless every run's are known."""
    parts = defaultdict(list)
    for run in outcome.chosen(fold, method):
        if (classes := outcome.data.classes(run)) is None:
            return {}
        parts[run.planned.seed].append(classes)
    return {seed: summed(own) for seed, own in parts.items()}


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
