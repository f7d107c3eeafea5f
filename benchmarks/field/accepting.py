"""How often the images that `assess --max_error` accepts keep within that error.

    python -m benchmarks.field.accepting RUN [RUN ...] [--max_error 0.05 0.2] [--unknown]

Each test domain of a classifier's run is a site, and its annotations stand in for a person. Each
draw is the sample that `assess` takes with another seed. A site keeps within the error if nothing
is accepted, so read that figure with how often anything is, and how much. In the rows `as advised`,
the person labels 50 images, and then as many more as `assess` asks for, until it asks for none.

`--unknown` trains each run again without one class, which then makes up a fifth of the site.
`--features_only` reads no pixels, so that no image is unfamiliar for blur or bad light.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

import dg_keras as dg
from benchmarks.field.assessing import Trial, some
from dg_keras.assess.acceptance import Acceptance, acceptance_of
from dg_keras.assess.classifier import Labels
from dg_keras.assess.estimates import PairedAnswers
from dg_keras.assess.sample import queued
from dg_keras.assess.survey import survey
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import checked_images
from dg_keras.predict.model import Model
from dg_keras.predict.reference_making import observed, reference_of
from dg_keras.runs.run_data import dataset_of

ADVISED = "as advised"
KNOWN_PER_UNKNOWN = 4


class Site(NamedTuple):
    name: str
    said: np.ndarray
    true: np.ndarray
    confidence: np.ndarray
    """NaN for an unfamiliar image."""


def site_of(name: str, examples: list[Example], trial: Trial, model: Model, pixels: bool) -> Site:
    sources = checked_images(examples, trial.facts) if pixels else []
    predictions = observed(model.predictor, trial.feeder.inputs(examples), sources, trial.backbone)
    named = zip((example.name for example in examples), predictions, strict=True)
    found = survey(named, len(examples), reference_of(model), 0.0)
    said, true = list(map(min, found.counts)), [example.label for example in examples]
    confidence = np.where(found.reasons == 0, found.confidence, np.nan)
    return Site(name, np.array(said, object), np.array(true, object), confidence)


def sites_with_unknown(trial: Trial, unknown: str, pixels: bool) -> Iterator[Site]:
    """Train the run's settings without a class, and make that class a fifth of each site."""
    config = trial.run.config
    dataset = dataset_of(config)
    kept = [example for example in dataset.examples if example.label != unknown]
    dataset = replace(dataset, examples=kept, when_unseen={})
    with tempfile.TemporaryDirectory() as out:
        quick = {"export": False, "leave_out_sources": False}
        dg.train(config.replace(dataset=dataset, out=out, **quick))
        model = Model(out)
        for domain, examples in trial.domains.items():
            odd = [example for example in examples if example.label == unknown]
            known = [example for example in examples if example.label != unknown]
            count = min(len(odd), len(known) // KNOWN_PER_UNKNOWN)
            mixed = some(odd, count) + some(known, KNOWN_PER_UNKNOWN * count)
            yield site_of(f"{domain}, {unknown} unknown", mixed, trial, model, pixels)


def checked(site: Site, order: np.ndarray, labels: int, max_error: float) -> Acceptance:
    true = site.true[order]
    true[labels:] = None
    answers = PairedAnswers(site.said[order].tolist(), true.tolist(), strata=[])
    return acceptance_of(answers, site.confidence[order], max_error)


def outcome(site: Site, order: np.ndarray, size: int | str, max_error: float) -> dict[str, float]:
    """Check one sample, and score what it accepts against all the site's annotations."""
    labels = min(size if isinstance(size, int) else Labels.sample_size, len(order))
    found = checked(site, order, labels, max_error)
    while size == ADVISED and found.more:
        labels += found.more
        found = checked(site, order, labels, max_error)
    error = 0.0
    if found.min_confidence is not None:
        accepted = site.confidence >= np.float32(found.min_confidence)
        assert accepted.mean() == found.share
        error = np.mean(site.said[accepted] != site.true[accepted])
    return {
        "labels used": labels,
        "kept within, %": 100 * (error <= max_error),
        "within error_high, %": 100 * (error <= (found.error_high or 0)),
        "certified, %": 100 * (found.min_confidence is not None),
        "share accepted, %": 100 * found.share,
    }


def best_share(site: Site, max_error: float) -> float:
    """Give the share that one could accept who knew every label."""
    order = np.argsort(-site.confidence)[: np.isfinite(site.confidence).sum()]
    sizes = np.arange(1, len(order) + 1)
    errors = np.cumsum(site.said[order] != site.true[order])
    return sizes[errors <= max_error * sizes].max(initial=0) / len(site.said)


def print_tables(
    sites: Sequence[Site], max_errors: Sequence[float], sizes: Sequence[int], draws: int
) -> None:
    rows: dict[tuple[float, Any], list[dict[str, Any]]] = {}
    for site in sites:
        names = [str(at) for at in range(len(site.said))]
        orders = [np.array(queued(names, seed), int) for seed in range(draws)]
        for max_error in max_errors:
            facts = {
                "site": site.name,
                "images": len(names),
                "wrong, %": 100 * np.mean(site.said != site.true),
                "best share, %": 100 * best_share(site, max_error),
            }
            for size in (*sizes, ADVISED):
                each = [outcome(site, order, size, max_error) for order in orders]
                means = {key: np.mean([one[key] for one in each]) for key in each[0]}
                rows.setdefault((max_error, size), []).append(facts | means)
    for (max_error, size), table in rows.items():
        means = {key: np.mean([row[key] for row in table]) for key in list(table[0])[1:]}
        print(f"\n--max_error {max_error:g}, over {draws} draws; labels: {size}\n")
        print(tabulate([*table, {"site": "mean", **means}], "keys", "github", floatfmt=".1f"))


def sites_of(runs: Sequence[Path], unknown: bool, pixels: bool) -> Iterator[Site]:
    for number, trial in enumerate(Trial(path, "test") for path in runs):
        if unknown:  # Each run loses another class.
            classes = trial.run.classes
            yield from sites_with_unknown(trial, classes[number % len(classes)], pixels)
        else:
            for domain, examples in trial.domains.items():
                yield site_of(domain, examples, trial, trial.run.model, pixels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--max_error", type=float, nargs="+", default=[0.05])
    parser.add_argument("--labels", type=int, nargs="+", default=[200])
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--unknown", action="store_true")
    parser.add_argument("--features_only", action="store_true")
    given = parser.parse_args()
    found = list(sites_of(given.runs, given.unknown, not given.features_only))
    print_tables(found, given.max_error, given.labels, given.draws)
