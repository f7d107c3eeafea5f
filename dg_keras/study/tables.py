"""The tables of a study's scores and of published ones, before they take the form of any file."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dg_keras.config.private_paths import without_folders
from dg_keras.data.named import domainbed
from dg_keras.data.readers.hdf5_features import PACS_DOMAINS
from dg_keras.data.splits.drawn_parts import GAP_SCHEMES, ID_SCHEME, OOD_SCHEME, ORACLE_SPLIT
from dg_keras.metrics.intervals import POWER
from dg_keras.metrics.scoring import RANKED_BY_MACRO_F1
from dg_keras.runs.results import LEFT_OUT
from dg_keras.study.likeness import keys_that_differ
from dg_keras.study.naming import distinct, flatten
from dg_keras.study.outcome import MISSING, Outcome
from dg_keras.study.records import Record
from dg_keras.study.rows import ORACLE_MARK
from dg_keras.study.scores import MAIN, OTHER_METRICS, REASONS, WORST, Metric, Score

Cell = str | Score
METHODS_PER_DOMAIN_TABLE, METHODS_PER_GAP_TABLE = 6, 3
_RESAMPLING_NOTE = (
    "The interval over images comes from resampling the test images, or their groups. "
    "A verdict of better or worse needs both intervals on one side of zero."
)
_POWER_NOTE = (
    f"The detectable gain is the smallest that this study would show with {POWER:.0%} power, at "
    "its seeds and spread and with the same correction; a smaller one may well go unseen."
)
_BY_DOMAIN_NOTE = (
    "Differences by domain are paired by seed. Their intervals allow neither for the number of "
    "comparisons nor for the choice of test images, so they give no verdict."
)
_EMPTY_IMAGES_NOTE = (
    "With so many empty images, counting nothing may have the least error, so no row is called "
    "better by it."
)
_EXPECTATION_NOTE = (
    "Each run also trained with its sources left out in turn, and expected their mean score."
)
_COMBINED_NOTE = (
    "Each combination is compared with the row that it is made of. One of trials takes all of a "
    "seed's trials; one of seeds takes each seed's chosen run."
)


@dataclass(frozen=True)
class Table:
    title: str
    heads: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    text_columns: Sequence[int] = (0,)
    """The columns that are aligned left. Figures are aligned right."""
    is_detail: bool = False
    """True for a table that the terminal leaves out."""


def scores_in(tables: Iterable[Table]) -> list[Score]:
    cells = (cell for table in tables for row in table.rows for cell in row)
    return [cell for cell in cells if isinstance(cell, Score)]


def score_tables(outcome: Outcome) -> list[Table]:
    tests = [test for run in outcome.chosen() if (test := run.split("test"))]
    others = [m for m in OTHER_METRICS if any(m.key in test.metrics for test in tests)]
    if outcome.dataset not in RANKED_BY_MACRO_F1:
        others = [metric for metric in others if metric.key != "macro_f1"]
    recipes = [_recipes(outcome, name) for name, row in outcome.rows.items() if row.recipes]
    if not outcome.schemes:
        main, *further = (_unseen_domains(outcome, metric) for metric in (MAIN, *others))
        by_domain = _differences_by_domain(outcome, None)
        expected = _expectation(outcome, None)
        return [main, *by_domain, *further, *recipes, *expected, *_validation(outcome)]
    tables = list(_gap(outcome)) if outcome.has_gap else []
    for scheme in outcome.schemes:
        tables += [*_scheme(outcome, scheme, others), *_expectation(outcome, scheme)]
    details = [table for scheme in outcome.schemes for table in _by_domain(outcome, scheme)]
    return tables + recipes + details


def combined_tables(combined: Outcome) -> list[Table]:
    return [
        replace(table, title=f"Combined runs. {table.title}", notes=[_COMBINED_NOTE, *table.notes])
        for table in score_tables(combined)
        if not table.is_detail and _EXPECTATION_NOTE not in table.notes
    ]


def folds_and_mean(outcome: Outcome) -> list[str | None]:
    return [*outcome.folds, None] if len(outcome.folds) > 1 else [*outcome.folds]


def method_parts(methods: Sequence[str], size: int) -> Iterator[tuple[Sequence[str], str]]:
    """Yield as many methods as fit across a page, with what to add to their table's title."""
    starts = range(0, len(methods), size)
    for number, start in enumerate(starts, start=1):
        part = f" ({number} of {len(starts)})" if len(starts) > 1 else ""
        yield methods[start : start + size], part


def _unseen_domains(outcome: Outcome, metric: Metric) -> Table:
    folds = folds_and_mean(outcome)
    title = f"Test {metric.name or outcome.metric} on each unseen domain, {metric.unit}"
    scores = [[outcome.score(m, fold, metric=metric) for fold in folds] for m in outcome.methods]
    return _compared(outcome, None, metric, title, [fold or "mean" for fold in folds], scores)


def _scheme(outcome: Outcome, scheme: str, other_metrics: Sequence[Metric]) -> Iterator[Table]:
    """Yield a scheme's main table, its differences by domain, and one for each further metric."""
    name, test = outcome.scheme_title(scheme), outcome.split_label(scheme)
    splits = [split for split in outcome.splits(scheme) if split != "test"]
    heads = [outcome.split_label(scheme, split) for split in splits]
    heads += [f"{test} {outcome.mean_name}", WORST.name]
    worst = {m: [outcome.score(m, scheme, "test", "worst")] for m in outcome.methods}
    scores = [[outcome.score(m, scheme, s) for s in (*splits, "test")] + worst[m] for m in worst]
    title = f"{name}: {outcome.metric}, in %, with domains weighted equally"
    yield _compared(outcome, scheme, MAIN, title, heads, scores)
    yield from _differences_by_domain(outcome, scheme)
    if outcome.baselines and len(outcome.test_counts(scheme)) > 1:
        title = f"{name}: {outcome.metric} on each run's {WORST.name}, {WORST.unit}"
        yield _compared(outcome, scheme, WORST, title, [test], list(worst.values()))
    for metric in other_metrics:
        title = f"{name}: {metric.name} over all test images, {metric.unit}"
        scores = [[outcome.score(m, scheme, metric=metric)] for m in outcome.methods]
        yield _compared(outcome, scheme, metric, title, [test], scores)


def _compared(
    outcome: Outcome,
    fold: str | None,
    metric: Metric,
    title: str,
    heads: list[str],
    scores: list[list[Score]],
) -> Table:
    """Make a table with a row for each method, which ends with its difference from its baseline."""
    rows: list[list[Cell]] = [
        [outcome.label(method), str(len(outcome.seeds[method])), *row]
        for method, row in zip(outcome.methods, scores, strict=True)
    ]
    heads = ["method", "seeds", *heads]
    notes = ["Each cell is the mean over seeds ± half its 95% t interval."]
    if all(len(seeds) == 1 for seeds in outcome.seeds.values()):
        notes = ["One seed gives no interval and no verdict."]
    if not outcome.compares_by(metric):
        return Table(title, heads, rows, [*notes, _EMPTY_IMAGES_NOTE])
    if not outcome.baselines:
        return Table(title, heads, rows, notes)
    differences = [outcome.difference(method, fold, metric) for method in outcome.methods]
    columns: dict[str, Callable[[Score], Cell]] = {}
    if len(set(outcome.baselines.values())) > 1:
        columns["baseline"] = lambda difference: difference.baseline or ""
    columns[f"difference from {outcome.baseline_name}"] = lambda difference: difference
    notes.append(_difference_note(outcome))
    if any(difference and difference.over_images for difference in differences):
        columns["over images"] = Score.interval_over_images
        notes.append(_RESAMPLING_NOTE)
    if any(difference and difference.detectable for difference in differences):
        columns["detectable gain"] = Score.detectable_gain
        notes.append(_POWER_NOTE)
    columns["verdict"] = lambda difference: difference.verdict
    for row, difference in zip(rows, differences, strict=True):
        row += [cell(difference) if difference else "" for cell in columns.values()]
    heads += columns
    notes += distinct(REASONS[d.reason] for d in differences if d and d.reason in REASONS)
    return Table(title, heads, rows, notes, text_columns=(0, len(heads) - 1))


def _difference_note(outcome: Outcome) -> str:
    pairs = [pair for pair in outcome.baselines.items() if not outcome.spans_seeds(pair[0])]
    note = "Differences in the test score are paired by seed"
    if not pairs:
        note = "Differences are in the test score"
    if any(outcome.seeds[own] != outcome.seeds[base] for own, base in pairs):
        note += ", over the seeds that both rows have"
    if len(outcome.baselines) > 1 and max(map(len, outcome.seeds.values())) > 1:
        note += f"; their intervals allow for {len(outcome.baselines)} comparisons (Bonferroni)"
    return f"{note}."


def _differences_by_domain(outcome: Outcome, scheme: str | None) -> Iterator[Table]:
    """Show where a row gains and loses. With no `scheme`, each fold is a domain."""
    places: list[tuple[str, str | None]] = [(fold, None) for fold in outcome.folds]
    start = "Difference"
    if scheme:
        places = [(scheme, domain) for domain in outcome.test_counts(scheme)]
        start = f"{outcome.scheme_title(scheme)}: difference"
    title = f"{start} from {outcome.baseline_name} by domain, in points of {outcome.metric}"
    compared = list(outcome.baselines) if len(places) > 1 else []
    for methods, part in method_parts(compared, METHODS_PER_DOMAIN_TABLE):
        rows: list[list[Cell]] = []
        for fold, domain in places:
            scores = [outcome.minus_baseline(m, fold, "domain_difference", domain) for m in methods]
            rows.append([domain or fold, *scores])
        heads = ["domain", *map(outcome.label, methods)]
        yield Table(title + part, heads, rows, [_BY_DOMAIN_NOTE], is_detail=outcome.has_gap)


def _by_domain(outcome: Outcome, scheme: str) -> Iterator[Table]:
    counts = outcome.test_counts(scheme)
    title = f"{outcome.scheme_title(scheme)}: {outcome.split_label(scheme)} by domain, in %"
    for methods, part in method_parts(outcome.methods if counts else [], METHODS_PER_DOMAIN_TABLE):
        rows: list[list[Cell]] = [
            [name, str(count), *(outcome.score(m, scheme, "test", "domain", name) for m in methods)]
            for name, count in counts.items()
        ]
        means = [outcome.score(method, scheme) for method in methods]
        rows.append(["mean", str(sum(counts.values())), *means])
        heads = ["domain", "images", *map(outcome.label, methods)]
        yield Table(title + part, heads, rows, is_detail=True)


def _gap(outcome: Outcome) -> Iterator[Table]:
    drawn = ", on splits drawn by dg_keras" if any(map(outcome.is_drawn, GAP_SCHEMES)) else ""
    note = (
        f"ID (in-distribution) is {ID_SCHEME}, which trains on other images of the test domains. "
        f"OOD is {OOD_SCHEME}, which does not. The gap is ID less OOD, paired by seed."
    )
    rows: list[list[Cell]] = [[outcome.label(m), *outcome.gap_scores(m)] for m in outcome.methods]
    yield Table(f"Generalisation gap, in %{drawn}", ["method", "ID", "OOD", "gap"], rows, [note])

    counts = outcome.test_counts(OOD_SCHEME) | outcome.test_counts(ID_SCHEME)
    for methods, part in method_parts(outcome.methods if counts else [], METHODS_PER_GAP_TABLE):
        rows = []
        for domain, count in [*counts.items(), (None, sum(counts.values()))]:
            by_kind = zip(*(outcome.gap_scores(m, domain) for m in methods), strict=True)
            rows.append([domain or "mean", str(count), *itertools.chain(*by_kind)])
        heads = [f"{kind} {method}" for kind in ("ID", "OOD", "gap") for method in methods]
        title = f"Generalisation gap by domain, in %{drawn}{part}"
        yield Table(title, ["domain", "images", *heads], rows)


def _expectation(outcome: Outcome, scheme: str | None) -> Iterator[Table]:
    """Set what the sources promised, each left out in turn, beside the test scores."""
    methods = distinct(run.planned.method for run in outcome.chosen(scheme) if run.split(LEFT_OUT))
    methods.sort(key=outcome.methods.index)
    if not methods:
        return

    def figures(method: str, fold: str | None) -> list[Cell]:
        expected, test = (outcome.score(method, fold, split) for split in (LEFT_OUT, "test"))
        return [expected, test, expected.minus(test, "gap")]

    start = f"{outcome.scheme_title(scheme)}: expected" if scheme else "Expected"
    title = f"{start} and test {outcome.metric}"
    heads = ["sources left out", outcome.split_label(scheme), "expected less test"]
    rows: list[list[Cell]] = [[outcome.label(m), *figures(m, scheme)] for m in methods]
    yield Table(f"{title}, in %", ["method", *heads], rows, [_EXPECTATION_NOTE])
    if len(folds := outcome.folds_in(scheme)) > 1:
        rows = [[outcome.label(m), fold, *figures(m, fold)] for m in methods for fold in folds]
        heads = ["method", "fold", *heads]
        yield Table(f"{title} by fold, in %", heads, rows, text_columns=(0, 1), is_detail=True)


def _validation(outcome: Outcome) -> Iterator[Table]:
    split = ORACLE_SPLIT if outcome.is_oracle else "val"
    folds = folds_and_mean(outcome)
    if split not in outcome.splits(None):
        return
    kind = "in-distribution" if outcome.in_distribution(None, split) else "held-out domains"
    if outcome.is_oracle:
        kind = "oracle, on a fifth of the test domain"
    elif any(map(outcome.saw_test_domain, outcome.methods)):
        kind = "not held out from the test"
    yield Table(
        f"Validation {outcome.metric} ({kind}) with each domain unseen, in %",
        ["method", *(fold or "mean" for fold in folds)],
        [[outcome.label(m), *(outcome.score(m, f, split) for f in folds)] for m in outcome.methods],
        ["These scores chose the models, so they are optimistic."],
        is_detail=True,
    )


def _recipes(outcome: Outcome, name: str) -> Table:
    """Show which row was chosen in each fold and seed."""

    def cell(fold: str, seed: int) -> str:
        choice = outcome.choices.get((name, fold, seed), MISSING)
        if choice.record is None or choice.validation is None:
            return str(choice.problem)
        recipe = outcome.rows[name].recipes[choice.record.planned.trial]
        return f"{recipe}: {100 * choice.validation:.1f}"

    seeds = outcome.seeds[name]
    selected_by = "validation score" if outcome.by_f1 else outcome.metric
    return Table(
        f"The recipes of {name}, with their {selected_by} on source domains left out, in %",
        ["fold", *(f"seed {seed}" for seed in seeds)],
        [[fold, *(cell(fold, seed) for seed in seeds)] for fold in outcome.folds],
        ["Each had the best mean over the source domains, left out in turn. No test score counts."],
        text_columns=range(1 + len(seeds)),
    )


def chosen_trials(outcome: Outcome) -> Iterator[Table]:
    """Show the trial that won in each row, fold and seed, with the settings that it drew."""

    def short(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else without_folders(str(value))

    tried = defaultdict(list)
    for run in (record.planned for record in outcome.records if not record.planned.held_out):
        tried[run.method, run.fold, run.seed].append(flatten(run.config))
    rows = []
    for place, choice in outcome.choices.items():
        if choice.record and choice.validation is not None and place in tried:
            run, values = choice.record.planned, flatten(choice.record.planned.config)
            keys = [key for key in keys_that_differ(tried[place]) if key in values]
            settings = ", ".join(f"{key}={short(values[key])}" for key in keys)
            rows.append([*map(str, place), str(run.trial), MAIN.text(choice.validation), settings])
    if rows:
        heads = ["method", "fold", "seed", "trial", "validation, %", "settings"]
        yield Table("Chosen trials", heads, rows, text_columns=(0, 1, 5), is_detail=True)


def unfinished_runs(records: Iterable[Record]) -> Iterator[Table]:
    """List the failed and missing runs. Like ones share a line, as a search may have thousands."""
    groups = defaultdict(list)
    for run in records:
        if run.setback:
            reason = textwrap.shorten(without_folders(run.failure or ""), 300, placeholder=" ...")
            groups[run.planned.method, run.setback, reason].append(run.planned.folder)
    rows = [
        [method, setback, str(len(folders)), folders[0], reason]
        for (method, setback, reason), folders in groups.items()
    ]
    if rows:
        heads = ["method", "state", "runs", "first folder", "reason"]
        note = "A figure that needs one of these runs is marked, and never averaged without it."
        yield Table("Unfinished runs", heads, rows, [note], (0, 1, 3, 4), is_detail=True)


# Other people's figures for the named data sets, which stand in a table of their own.

_PUBLISHED = "Published results, in % (not run here)"
ORACLE_TITLE = "Published results with oracle selection, in % (not run here)"
_APART = "These come from other people's code and protocols, so no difference from them is tested."

_MLDG_PAPER = ("AlexNet, fine-tuned", "Li et al. 2018")
_BLOG = ("ResNet-18, frozen", "MLDG reproduction blog")
_DOMAINBED = ("ResNet-50, fine-tuned", "DomainBed")
_PACS = (
    ("D-MTAE", *_MLDG_PAPER, "60.27", "58.65", "91.12", "47.86", "64.48"),
    ("Deep-All (ERM)", *_MLDG_PAPER, "64.91", "64.28", "86.67", "53.08", "67.24"),
    ("DSN", *_MLDG_PAPER, "61.13", "66.54", "83.25", "58.58", "67.37"),
    ("AlexNet+TF", *_MLDG_PAPER, "62.86", "66.97", "89.50", "57.51", "69.21"),
    ("MLDG", *_MLDG_PAPER, "66.23", "66.88", "88.00", "58.96", "70.01"),
    ("MLP (ERM)", *_BLOG, "69.27", "52.01", "89.61", "33.72", "61.15"),
    ("MLDG", *_BLOG, "71.75", "48.30", "95.74", "38.94", "63.68"),
    ("ERM", *_DOMAINBED, "84.7", "80.8", "97.2", "79.3", "85.5"),
    ("MLDG, first order", *_DOMAINBED, "85.5", "80.1", "97.4", "76.6", "84.9"),
    ("SWAD", "ResNet-50, fine-tuned", "SWAD paper", "", "", "", "", "88.1"),
)

_BENCHMARKS: Sequence[tuple[str, str, str]] = (
    ("vlcs", "ERM", "97.7 64.3 73.4 74.6 77.5"),
    ("vlcs", "CORAL", "98.3 66.1 73.4 77.5 78.8"),
    ("vlcs", "MLDG, first order", "97.4 65.2 71.0 75.3 77.2"),
    ("office_home", "ERM", "61.3 52.4 75.8 76.6 66.5"),
    ("office_home", "CORAL", "65.3 54.4 76.5 78.4 68.7"),
    ("office_home", "MLDG, first order", "61.5 53.2 75.0 77.5 66.8"),
    ("terra_incognita", "ERM", "49.8 42.1 56.9 35.7 46.1"),
    ("terra_incognita", "CORAL", "51.6 42.2 57.0 39.8 47.6"),
    ("terra_incognita", "MLDG, first order", "54.2 44.3 55.6 36.9 47.7"),
    ("domain_net", "ERM", "58.1 18.8 46.7 12.2 59.6 49.8 40.9"),
    ("domain_net", "CORAL", "59.2 19.7 46.6 13.4 59.8 50.1 41.5"),
    ("domain_net", "MLDG, first order", "59.1 19.1 45.8 13.4 59.6 50.2 41.2"),
)
"""DomainBed's scores (2020_10_06_7df6f06) with training-domain validation: by domain, and mean."""
_ORACLE = (
    ("pacs", "ERM", "86.5 81.3 96.2 82.7 86.7"),
    ("pacs", "CORAL", "86.6 81.8 97.1 82.7 87.1"),
    ("pacs", "MLDG, first order", "87.0 82.5 96.7 81.2 86.8"),
    ("vlcs", "ERM", "97.6 67.9 70.9 74.0 77.6"),
    ("vlcs", "CORAL", "97.3 67.5 71.6 74.5 77.7"),
    ("vlcs", "MLDG, first order", "97.1 66.6 71.5 75.0 77.5"),
    ("office_home", "ERM", "61.7 53.4 74.1 76.2 66.4"),
    ("office_home", "CORAL", "64.8 54.1 76.5 78.2 68.4"),
    ("office_home", "MLDG, first order", "60.5 54.2 75.0 76.7 66.6"),
    ("terra_incognita", "ERM", "59.4 49.3 60.1 43.2 53.0"),
    ("terra_incognita", "CORAL", "60.4 47.2 59.3 44.4 52.8"),
    ("terra_incognita", "MLDG, first order", "59.2 49.0 58.4 41.4 52.0"),
    ("domain_net", "ERM", "58.6 19.2 47.0 13.2 59.9 49.8 41.3"),
    ("domain_net", "CORAL", "59.2 19.9 47.4 14.0 59.8 50.4 41.8"),
    ("domain_net", "MLDG, first order", "59.3 19.6 46.8 13.4 60.1 50.4 41.6"),
)
"""DomainBed's published figures under oracle selection."""
_WHEAT_PAPER = ("Faster R-CNN, ResNet-50", "Domain penalisation paper")
_WHEAT_HEADS = ("official", f"{ID_SCHEME} (in-distribution)", OOD_SCHEME)
_WHEAT = (
    ("ERM", *_WHEAT_PAPER, "51.2", "63.3", "49.6"),
    ("GroupDRO", *_WHEAT_PAPER, "47.9", "", ""),
    ("DP", *_WHEAT_PAPER, "52.6", "66.7", "52.7"),
)
_WHEAT_NOTE = (
    'Test ADA, from "Domain penalisation for improved Out-of-Distribution Generalisation", '
    "on WILDS's own splits. With FCOS, it puts DP 1.4 above ERM on the official scheme."
)


def published_tables(outcome: Outcome) -> Iterator[Table]:
    """Yield the published figures that were measured as the study's were, if there are any."""
    dataset, heads, text = outcome.dataset.casefold(), ("method", "backbone", "source"), (0, 1, 2)
    if dataset == "gwhd" and outcome.schemes and not outcome.is_oracle:
        yield Table(_PUBLISHED, (*heads, *_WHEAT_HEADS), _WHEAT, [_WHEAT_NOTE, _APART], text)
    title, figures, mark = _PUBLISHED, _BENCHMARKS, ""
    if outcome.is_oracle:
        title, figures, mark = ORACLE_TITLE, _ORACLE, ORACLE_MARK
    rows = [(row + mark, *_DOMAINBED, *own.split()) for of, row, own in figures if of == dataset]
    if dataset == "pacs" and set(outcome.folds) <= set(PACS_DOMAINS):
        notes = [_APART, *_pretraining_notes(outcome)]
        yield Table(title, (*heads, *PACS_DOMAINS, "mean"), rows or _PACS, notes, text)
    elif rows and dataset != "pacs":
        benchmark = domainbed.BENCHMARKS[dataset]
        if set(outcome.folds) <= set(benchmark.counts):
            notes = [_APART, *_size_notes(outcome, benchmark), *_pretraining_notes(outcome)]
            yield Table(title, (*heads, *benchmark.counts, "mean"), rows, notes, text)


def _size_notes(outcome: Outcome, benchmark: domainbed.Benchmark) -> Iterator[str]:
    """Note where the papers, or these runs, had other numbers of images than the download has."""
    if papers := benchmark.papers_counts or {}:
        then, now = sum(papers.values()), sum(benchmark.counts.values())
        yield f"They were measured on {then:,} images. Today's download gives {now:,}."
    unusual = []
    for fold in outcome.folds:
        for run in outcome.unadapted(fold)[:1]:
            splits = filter(None, map(run.split, outcome.splits(fold)))
            scored = sum(split.counts.get(fold, 0) for split in splits)
            if scored not in (benchmark.counts[fold], papers.get(fold)):
                unusual.append(f"{scored:,} images of {fold}, not {benchmark.counts[fold]:,}")
    if unusual:
        yield f"These runs' data is not the usual: {'; '.join(unusual)}."


def _pretraining_notes(outcome: Outcome) -> Iterator[str]:
    firsts = [run.stored for name in outcome.methods for run in outcome.chosen(method=name)[:1]]
    used = [own.config.backbone for own in firsts if own and own.recorded.inputs == "images"]
    if names := [n for n in ("DINOv2", "SigLIP") if n.casefold() in " ".join(used).casefold()]:
        yield (
            f"These runs use {' and '.join(names)}, which saw far more pretraining data than the "
            "published rows' ImageNet models did. The distance between them says nothing about a "
            "method."
        )
