"""The tables of a study's own scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from dg_keras.data.splits.schemes import GAP_SCHEMES, ID_SCHEME, OOD_SCHEME, ORACLE_SPLIT
from dg_keras.metrics.intervals import POWER
from dg_keras.study.outcome import Outcome
from dg_keras.study.records import Choice
from dg_keras.study.rows import Row
from dg_keras.study.scores import (
    FINDS_NOTHING,
    MAIN,
    NO_IMAGE_SCORES,
    NOT_A_MEAN,
    ONE_MODEL,
    OTHER_METRICS,
    WORST,
    Cell,
    Metric,
    Score,
    Table,
)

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
_REASONS = {
    FINDS_NOTHING: "A detector that hits no object owes its lead to the images, so it is not "
    "called better.",
    ONE_MODEL: "A model that is made of several seeds is compared with its baseline's mean over "
    "seeds. There is only one, so it has no interval over seeds, and no verdict.",
    NO_IMAGE_SCORES: "Where a run keeps no scores/test.csv, and its data or predictions have moved "
    "or changed, the test images cannot be resampled, so nothing is called better or worse.",
    NOT_A_MEAN: "This is no mean over images and is not resampled, so nothing is called better or "
    "worse by it.",
}


def score_tables(outcome: Outcome) -> list[Table]:
    tests = [test for run in outcome.chosen() if (test := run.split("test"))]
    others = [m for m in OTHER_METRICS if any(m.key in test.metrics for test in tests)]
    recipes = [_recipes(outcome, name) for name, row in outcome.rows.items() if row.recipes]
    if outcome.folds_are == "domains":
        main, *further = (_unseen_domains(outcome, metric) for metric in (MAIN, *others))
        by_domain = _differences_by_domain(outcome, None)
        return [main, *by_domain, *further, *recipes, *_validation(outcome)]
    tables = [_gap(outcome), *_gap_by_domain(outcome)] if has_gap(outcome) else []
    for fold in outcome.schemes:
        tables += [_scheme(outcome, fold), *_differences_by_domain(outcome, fold)]
        tables += _worst_domain(outcome, fold)
        tables += [_other_metric(outcome, fold, metric) for metric in others]
    details = [table for fold in outcome.schemes for table in _by_domain(outcome, fold)]
    return tables + recipes + details


def has_gap(outcome: Outcome) -> bool:
    return set(GAP_SCHEMES) <= set(outcome.schemes)


def folds_and_mean(outcome: Outcome) -> list[str | None]:
    return [*outcome.folds, None] if len(outcome.folds) > 1 else [*outcome.folds]


def split_label(outcome: Outcome, fold: str | None, split: str) -> str:
    return f"{split} (in-distribution)" if outcome.in_distribution(fold, split) else split


def _unseen_domains(outcome: Outcome, metric: Metric) -> Table:
    folds = folds_and_mean(outcome)
    return _compared(
        outcome,
        None,
        metric,
        f"Test {metric.name or outcome.metric} on each unseen domain, {metric.unit}",
        [fold or "mean" for fold in folds],
        [[outcome.score(m, fold, metric=metric) for fold in folds] for m in outcome.methods],
    )


def _differences_by_domain(outcome: Outcome, scheme: str | None) -> Iterator[Table]:
    """Show where a row gains and loses. With no `scheme`, each fold is a domain."""
    places: dict[str, tuple[str, str | None]] = {fold: (fold, None) for fold in outcome.folds}
    title = f"Difference from {outcome.baseline_name} by domain, in points of {outcome.metric}"
    if scheme:
        places = {domain: (scheme, domain) for domain in outcome.test_counts(scheme)}
        title = f"{outcome.scheme_title(scheme)}: d{title[1:]}"
    compared = list(outcome.baselines) if len(places) > 1 else []
    for methods, part in method_parts(compared, METHODS_PER_DOMAIN_TABLE):
        rows: list[list[Cell]] = [
            [name, *(outcome.domain_difference(method, *place) for method in methods)]
            for name, place in places.items()
        ]
        heads = ["domain", *map(outcome.label, methods)]
        yield Table(title + part, heads, rows, [_BY_DOMAIN_NOTE], is_detail=has_gap(outcome))


def _recipes(outcome: Outcome, name: str) -> Table:
    def cell(fold: str, seed: int) -> str:
        choice = outcome.choices.get((name, fold, seed), Choice(problem="missing"))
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
        range(1 + len(seeds)),
    )


def _validation(outcome: Outcome) -> Iterator[Table]:
    split = ORACLE_SPLIT if outcome.is_oracle else "val"
    if split in outcome.splits(None):
        folds = folds_and_mean(outcome)
        kind = "in-distribution" if outcome.in_distribution(None, split) else "held-out domains"
        if outcome.is_oracle:
            kind = "oracle, on a fifth of the test domain"
        elif any(map(outcome.saw_test_domain, outcome.methods)):
            kind = "not held out from the test"
        yield Table(
            f"Validation {outcome.metric} ({kind}) with each domain unseen, in %",
            ["method", *(fold or "mean" for fold in folds)],
            [
                [outcome.label(m), *(outcome.score(m, fold, split) for fold in folds)]
                for m in outcome.methods
            ],
            ["These scores chose the models, so they are optimistic."],
            is_detail=True,
        )


def _scheme(outcome: Outcome, fold: str) -> Table:
    splits = [*(split for split in outcome.splits(fold) if split != "test"), "test"]
    *others, test = [split_label(outcome, fold, split) for split in splits]
    return _compared(
        outcome,
        fold,
        MAIN,
        f"{outcome.scheme_title(fold)}: {outcome.metric}, in %, with domains weighted equally",
        [*others, f"{test} {outcome.mean_name}", "worst test domain"],
        [
            [*(outcome.score(m, fold, s) for s in splits), outcome.score(m, fold, "test", "worst")]
            for m in outcome.methods
        ],
    )


def _worst_domain(outcome: Outcome, fold: str) -> Iterator[Table]:
    if outcome.baselines and len(outcome.test_counts(fold)) > 1:
        scheme = outcome.scheme_title(fold)
        yield _compared(
            outcome,
            fold,
            WORST,
            f"{scheme}: {outcome.metric} on each run's {WORST.name}, {WORST.unit}",
            [split_label(outcome, fold, "test")],
            [[outcome.score(method, fold, "test", "worst")] for method in outcome.methods],
        )


def _other_metric(outcome: Outcome, fold: str, metric: Metric) -> Table:
    return _compared(
        outcome,
        fold,
        metric,
        f"{outcome.scheme_title(fold)}: {metric.name} over all test images, {metric.unit}",
        [split_label(outcome, fold, "test")],
        [[outcome.score(method, fold, metric=metric)] for method in outcome.methods],
    )


def _compared(
    outcome: Outcome,
    fold: str | None,
    metric: Metric,
    title: str,
    heads: list[str],
    scores: list[list[Score]],
) -> Table:
    """A row for each method, ending with its difference from its baseline."""
    rows: list[list[Cell]] = [
        [outcome.label(method), str(len(outcome.seeds[method])), *row]
        for method, row in zip(outcome.methods, scores, strict=True)
    ]
    heads, notes = ["method", "seeds", *heads], [_interval_note(outcome)]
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
    notes += dict.fromkeys(_REASONS[d.reason] for d in differences if d and d.reason in _REASONS)
    return Table(title, heads, rows, notes, (0, len(heads) - 1))


def _interval_note(outcome: Outcome) -> str:
    if all(len(seeds) == 1 for seeds in outcome.seeds.values()):
        return "One seed gives no interval and no verdict."
    return "Each cell is the mean over seeds ± half its 95% t interval."


def _difference_note(outcome: Outcome) -> str:
    note = "Differences in the test score are paired by seed"
    pairs = [pair for pair in outcome.baselines.items() if not outcome.spans_seeds(pair[0])]
    if not pairs:
        note = "Differences are in the test score"
    if any(outcome.seeds[own] != outcome.seeds[base] for own, base in pairs):
        note += ", over the seeds that both rows have"
    if (count := len(outcome.baselines)) > 1 and max(map(len, outcome.seeds.values())) > 1:
        note += f"; their intervals allow for {count} comparisons (Bonferroni)"
    return f"{note}."


def _by_domain(outcome: Outcome, fold: str) -> Iterator[Table]:
    counts = outcome.test_counts(fold)
    for methods, part in method_parts(outcome.methods if counts else [], METHODS_PER_DOMAIN_TABLE):
        rows: list[list[Cell]] = [
            [name, str(count), *(outcome.score(m, fold, "test", "domain", name) for m in methods)]
            for name, count in counts.items()
        ]
        rows.append(["mean", str(sum(counts.values())), *(outcome.score(m, fold) for m in methods)])
        test = split_label(outcome, fold, "test")
        title = f"{outcome.scheme_title(fold)}: {test} by domain, in %{part}"
        yield Table(title, ["domain", "images", *map(outcome.label, methods)], rows, is_detail=True)


def gap_scores(outcome: Outcome, method: str, domain: str | None = None) -> list[Score]:
    """ID, OOD and their gap."""
    inside, outside = (
        outcome.score(method, fold, "test", "mean" if domain is None else "domain", domain)
        for fold in (ID_SCHEME, OOD_SCHEME)
    )
    gap = inside.minus(outside, "gap")
    if not gap.problem and (flaw := outcome.gap_flaw(method)):
        gap = gap.withheld(flaw)
    return [inside, outside, gap]


def _gap_title(outcome: Outcome, rest: str) -> str:
    is_ours = any(map(outcome.is_drawn, GAP_SCHEMES))
    return f"Generalisation gap{rest}" + ", on splits drawn by dg_keras" * is_ours


def _gap(outcome: Outcome) -> Table:
    notes = [
        f"ID (in-distribution) is {ID_SCHEME}, which trains on other images of the test domains. "
        f"OOD is {OOD_SCHEME}, which does not. The gap is ID less OOD, paired by seed."
    ]
    rows: list[list[Cell]] = [[outcome.label(m), *gap_scores(outcome, m)] for m in outcome.methods]
    return Table(_gap_title(outcome, ", in %"), ["method", "ID", "OOD", "gap"], rows, notes)


def _gap_by_domain(outcome: Outcome) -> Iterator[Table]:
    counts = outcome.test_counts(OOD_SCHEME) | outcome.test_counts(ID_SCHEME)
    for methods, part in method_parts(outcome.methods if counts else [], METHODS_PER_GAP_TABLE):
        rows: list[list[Cell]] = []
        for domain, count in [*counts.items(), (None, sum(counts.values()))]:
            by_kind = zip(*(gap_scores(outcome, m, domain) for m in methods), strict=True)
            rows.append([domain or "mean", str(count), *(s for kind in by_kind for s in kind)])
        heads = [f"{kind} {method}" for kind in ("ID", "OOD", "gap") for method in methods]
        title = _gap_title(outcome, " by domain, in %") + part
        yield Table(title, ["domain", "images", *heads], rows)


def method_parts(methods: Sequence[str], size: int) -> Iterator[tuple[Sequence[str], str]]:
    """As many methods as fit across a page, and what to add to their table's title."""
    starts = range(0, len(methods), size)
    for number, start in enumerate(starts, start=1):
        yield methods[start : start + size], f" ({number} of {len(starts)})" * (len(starts) > 1)


# SEAM A sweep's ensembles and weight averages, each against the row whose runs it is made of.
# SEAM
# SEAM They are a family of comparisons apart, so asking for them changes no other interval or verdict.


_NOTE = (
    "Each combination is compared with the row that it is made of. One of trials takes all of a "
    "seed's trials; one of seeds takes each seed's chosen run."
)


def combined_outcome(outcome: Outcome) -> Outcome | None:
    rows, baselines = {}, {}
    for name, row in outcome.own_rows.items():
        for label, records in row.combined.items():
            rows[name], own = row, {"method": f"{name} [{label}]"}
            runs = [replace(run, planned=run.planned.model_copy(update=own)) for run in records]
            rows[own["method"]], baselines[own["method"]] = Row(runs, row.source, row.plan), name
    return Outcome(rows, baselines, outcome.data) if rows else None


def combined_tables(combined: Outcome) -> list[Table]:
    return [
        replace(table, title=f"Combined runs. {table.title}", notes=[_NOTE, *table.notes])
        for table in score_tables(combined)
        if not table.is_detail
    ]
