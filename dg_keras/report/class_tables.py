"""A study's test recall and precision by class, and the classes that it confuses most."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from dg_keras.metrics.classes import ByClass, never_predicted, summed, weakest_first
from dg_keras.metrics.scoring import shortlist
from dg_keras.report.caveats import listed
from dg_keras.report.outcome import Outcome
from dg_keras.report.score_tables import METHODS_PER_DOMAIN_TABLE, method_parts
from dg_keras.report.scores import Metric, Score
from dg_keras.report.table_contents import Table
from dg_keras.runs.results_text import MOST_CLASSES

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
        pooled = summed(classes for seeds in found.values() for classes in seeds.values())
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
