"""The shape of results.json, which `evaluate` shares. Needs no TensorFlow."""

import html
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import yaml

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.splits.splitting import Splits
from dg_keras.metrics.detection_f1 import (
    DETECTION_ACCURACY,
    DETECTION_F1,
    is_wheat_benchmark,
    leading_metric,
    led_by_f1,
)
from dg_keras.runs.results_text import results_table
from dg_keras.settings.presets import FORMAT

Parts = dict[str, Sequence[Example]]


class Results(dict[str, Any]):
    """results.json as a dict, which a notebook shows as a table."""

    def table(self) -> str:
        """As the commands print it."""
        return results_table(self) if "splits" in self else ""

    def as_html(self) -> str:
        return f"<pre>{html.escape(self.table())}</pre>"

    def _repr_html_(self) -> str:
        return self.as_html()


# Programs that store results as YAML must go on getting a plain mapping.
for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_representer(Results, yaml.SafeDumper.represent_dict)


def results(
    dataset: DomainDataset,
    metric: str,
    splits: Splits | None,
    scores: Mapping[str, Any],
    **of_run: Any,
) -> Results:
    """`metric` and `scores` are the task's. What a run would add is null for predictions alone."""
    shared = splits.in_distribution if splits else []
    led = led_by(metric_for(dataset, splits) if metric == DETECTION_ACCURACY else metric, scores)
    found = {
        "format": FORMAT,
        "algo": None,
        "dataset": dataset.name,
        "unseen": splits.unseen if splits else [],
        "seed": None,
        "metric": led["metric"],
        "selection": None,
        "selected_step": None,
        "splits": led["splits"],
        "in_distribution": [name for name in scores if name in shared],
    }
    if splits and splits.drawn_scheme:
        found["drawn_scheme"] = splits.drawn_scheme
    return Results(found | of_run)


def led_by(metric: str, scores: Mapping[str, Any]) -> dict[str, Any]:
    """The keys `metric` and `splits`, from what `by_domain` gave for each split."""
    is_f1 = metric == DETECTION_F1
    splits = {name: led_by_f1(split) if is_f1 else split for name, split in scores.items()}
    return {"metric": metric, "splits": splits}


def metric_for(dataset: DomainDataset, splits: Splits | None) -> str:
    """The score that leads a detector's results. It is the same for every fold and seed."""
    return _metric(dataset, splits, dataset.examples)


def selection_metric(dataset: DomainDataset, splits: Splits) -> str:
    """The score that chooses a detector's checkpoint. No label of a test image bears on it."""
    sources = dict.fromkeys([*splits.parts["train"], *splits.parts.get("val", ())])
    # Whole domains may be harder than the sources together. A drawn split would vary by seed.
    held_out = [] if "val" in splits.in_distribution else splits.parts.get("val", [])
    found = {_metric(dataset, splits, examples) for examples in (list(sources), held_out)}
    return DETECTION_F1 if DETECTION_F1 in found else DETECTION_ACCURACY


def _metric(dataset: DomainDataset, splits: Splits | None, examples: Sequence[Example]) -> str:
    if is_wheat_benchmark(dataset.name):
        return DETECTION_ACCURACY
    own_test = {example.domain for example in dataset.examples if example.split == "test"}
    tested = {example.domain for example in splits.parts.get("test", ())} if splits else own_test
    keeps_own_splits = dataset.has_splits and tested == own_test
    return leading_metric(examples, domains_stand_alone=not keeps_own_splits)


def novelty(
    trained_on: Set[str], tested: Iterable[str], scores: Mapping[str, Any]
) -> dict[str, list[str]]:
    """The keys of `results` that depend on which domains a model has met."""
    return {
        "unseen": sorted(set(tested) - trained_on),
        "in_distribution": [name for name in scores if trained_on & scores[name]["domains"].keys()],
    }
