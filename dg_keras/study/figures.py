"""Bar charts of a study's scores."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dg_keras.data.splits.schemes import ORACLE_SPLIT
from dg_keras.study.charts import (
    Bar,
    BarPanel,
    Curve,
    Figure,
    LinePanel,
    axis_over,
    colours_of,
    line_panels,
)
from dg_keras.study.naming import bare
from dg_keras.study.outcome import Outcome
from dg_keras.study.records import Record
from dg_keras.study.scores import Score
from dg_keras.study.tables import folds_and_mean, gap_scores, has_gap, split_label

INSIDE, OUTSIDE = "in-distribution", "out-of-distribution"
_WHISKERS = "Whiskers are 95% intervals over seeds."


def score_figures(outcome: Outcome) -> list[Figure]:
    figures = [_differences(outcome), _inside_and_outside(outcome), _per_domain(outcome)]
    return [figure for figure in figures if any(figure.groups.values())]


def _title(outcome: Outcome, fold: str | None) -> str:
    if fold:
        return outcome.scheme_title(fold)
    return outcome.folds[0] if len(outcome.folds) == 1 else "mean over unseen domains"


def _differences(outcome: Outcome) -> Figure:
    panels = []
    for fold in outcome.compared_folds:
        scores = [score for m in outcome.methods if (score := outcome.difference(m, fold))]
        estimates = [score.estimate for score in scores if score.estimate]
        if any(each.interval for each in estimates):
            reach = max(abs(each.mean) + (each.margin or 0) for each in estimates)
            bars = [Bar(score.method, score) for score in scores]
            panels.append(BarPanel(_title(outcome, fold), bars, axis_over([-reach, reach])))
    caption = f"In points of the test mean. {_WHISKERS} Colour marks a verdict of better or worse."
    return Figure(f"Difference from {outcome.baseline_name}", caption, {"": panels})


def _per_domain(outcome: Outcome) -> Figure:
    def panel(title: str, fold: str | None, domain: str | None = None) -> BarPanel:
        scores = [outcome.score(m, fold, domain=domain) for m in outcome.methods]
        return BarPanel(title, [Bar(score.method, score, _series(score)) for score in scores])

    if outcome.folds_are == "domains":
        groups = {"": [panel(fold or "mean", fold) for fold in folds_and_mean(outcome)]}
    else:
        groups = {
            f"{outcome.scheme_title(fold)}: {split_label(outcome, fold, 'test')}": [
                panel(domain, fold, domain) for domain in domains
            ]
            for fold in outcome.schemes
            if (domains := outcome.test_counts(fold))
        }
    caption = f"Test {outcome.metric}, in %. {_WHISKERS}"
    return _coloured("Each domain", caption, groups)


def _inside_and_outside(outcome: Outcome) -> Figure:
    panels = [panel for fold in outcome.compared_folds for panel in _splits(outcome, fold)]
    if has_gap(outcome):
        pairs = [gap_scores(outcome, method)[:2] for method in outcome.methods]
        panels.append(_side_by_side("generalisation gap", pairs, ["ID", "OOD"]))
    chooser = ORACLE_SPLIT if outcome.is_oracle else "val"
    caption = f"Mean {outcome.metric}, in %. {chooser} chose the models, so it is optimistic."
    caption += f" {_WHISKERS}"
    return _coloured("In and out of distribution", caption, {"": panels})


def _splits(outcome: Outcome, fold: str | None) -> Iterator[BarPanel]:
    """Where a split has an in-distribution twin, as wheat's do, each pair has its own panel."""
    names = outcome.splits(fold)
    groups = [[f"id_{name}", name] for name in names if f"id_{name}" in names]
    paired = {name for group in groups for name in group}
    for splits in filter(None, [*groups, [name for name in names if name not in paired]]):
        rows = [[outcome.score(m, fold, split) for split in splits] for m in outcome.methods]
        yield _side_by_side(_title(outcome, fold), rows, splits)


def _side_by_side(title: str, rows: Sequence[Sequence[Score]], kinds: Sequence[str]) -> BarPanel:
    bars = [
        Bar("" if at else score.method, score, _series(score), kinds[at])
        for row in rows
        for at, score in enumerate(row)
    ]
    return BarPanel(title, bars)


def _coloured(title: str, caption: str, groups: Mapping[str, list[BarPanel]]) -> Figure:
    used = {bar.series for panels in groups.values() for panel in panels for bar in panel.bars}
    colours = colours_of([OUTSIDE, INSIDE])
    return Figure(title, caption, groups, {name: colours[name] for name in colours if name in used})


def _series(score: Score) -> str:
    return INSIDE if score.in_distribution else OUTSIDE


# SEAM Line charts of how training went, from each method's lowest finished seed.


_META_LOSSES = {"meta_train_loss": "meta-train", "meta_test_loss": "meta-test"}
WEIGHTS_TITLE = "Domain weights over epochs"
Curves = dict[str, Curve]


@dataclass(frozen=True)
class _Training:
    method: str
    algo: str
    fold: str
    seed: int
    meta_losses: Curves
    domain_losses: Curves
    domain_weights: Curves


def training_figures(outcome: Outcome) -> list[Figure]:
    runs = [
        _training(record, outcome.heading(fold))
        for fold in outcome.folds
        for record in outcome.shown(fold).values()
    ]
    meta, losses, weights = {}, {}, {}
    for method in outcome.methods:
        own = {f"{run.fold}, seed {run.seed}": run for run in runs if run.method == method}
        meta[method] = _panels({title: run.meta_losses for title, run in own.items()}, "step")
        curves = {title: run.domain_weights for title, run in own.items()}
        weights[method] = _panels(curves, "epoch", losses=False)
    compared = [run for run in runs if run.algo == "erm" or run.domain_weights] or runs
    compared.sort(key=lambda run: (run.algo != "erm", run.algo != "dp"))
    for fold in map(outcome.heading, outcome.folds):
        curves = {f"{r.method}, seed {r.seed}": r.domain_losses for r in compared if r.fold == fold}
        losses[fold] = _panels(curves, "epoch")
    figures = [
        _figure(
            "Meta-train against meta-test loss",
            "The mean loss of the domains that take the inner step, and of those held out of it.",
            meta,
        ),
        _figure(
            "Training loss of each source domain",
            "Unweighted, for ERM beside the methods that weight domains.",
            losses,
        ),
        _figure(WEIGHTS_TITLE, "The weight of each source domain.", weights),
    ]
    return [figure for figure in figures if figure.groups]


def _training(record: Record, fold: str) -> _Training:
    history = record.history()
    summed = _domains_in_the_sum(record)
    for train in (row.get("train", {}) for row in history):
        # A stored run logged its sum under the name of the mean.
        if "meta_train_loss" in train and "meta_train_sum" not in train:
            train["meta_train_loss"] /= summed
    logged = _curves(history, "train", "step")
    return _Training(
        record.planned.method,
        record.results.algo if record.results else "",
        fold,
        record.planned.seed,
        {name: logged[key] for key, name in _META_LOSSES.items() if key in logged},
        _curves(history, "domain_loss", "epoch"),
        _curves(history, "domain_weights", "epoch"),
    )


def _domains_in_the_sum(record: Record) -> int:
    """Count the meta-train domains of a run with `sum_meta_train`. Any other run gives 1."""
    if record.stored is None:
        return 1
    config, recorded = record.stored
    settings = {bare(key): value for key, value in config.settings_in_use().items()}
    if not settings.get("sum_meta_train"):
        return 1
    in_a_batch = min(len(recorded.source_domains), config.batch_size)
    return max(in_a_batch - int(settings.get("meta_test_domains", 1)), 1)


def _curves(history: Sequence[Mapping[str, Any]], section: str, x: str) -> Curves:
    curves = defaultdict(list)
    for row in history:
        for name, value in row.get(section, {}).items():
            if math.isfinite(value):
                curves[name].append((row[x], value))
    return dict(curves)


def _panels(curves: Mapping[str, Curves], x: str, *, losses: bool = True) -> list[LinePanel]:
    return line_panels({title: each for title, each in curves.items() if each}, x, losses=losses)


def _figure(title: str, caption: str, groups: Mapping[str, list[LinePanel]]) -> Figure:
    names = {name for panels in groups.values() for panel in panels for name in panel.curves}
    filled = {heading: panels for heading, panels in groups.items() if panels}
    return Figure(title, caption, filled, colours_of(sorted(names)))
