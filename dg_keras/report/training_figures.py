"""Line charts of how training went, from each method's lowest finished seed."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dg_keras.report.charts import Curve, Figure, LinePanel, colours_of, line_panels
from dg_keras.report.outcome import Outcome
from dg_keras.sweep.config_keys import bare
from dg_keras.sweep.records import Record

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
