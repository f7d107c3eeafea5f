"""How well a few hand checks correct finished runs, on each domain that they never saw.

    python -m benchmarks.field.totals RUN [RUN ...] [--split test] [--draws 200]

The annotations stand in for a person. Each draw is the sample that `assess` takes with another
seed. It needs the runs' predictions and annotations, but no images and no TensorFlow.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from tabulate import tabulate

from dg_keras.assess import sample
from dg_keras.assess.classifier import Labels
from dg_keras.assess.detector import Counts
from dg_keras.assess.estimates import Estimates, PairedAnswers
from dg_keras.metrics.pairing import pair_predictions
from dg_keras.metrics.scoring import positions_by_key
from dg_keras.runs.run_data import dataset_of, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import task_named

COUNTS, LABELS = sample.PER_STRATUM, Labels.sample_size
Row = dict[str, Any]


def print_totals(runs: Iterable[str | Path], split: str = "test", draws: int = 200) -> list[Row]:
    """A table for each data set. Its rows, in per cent, are also returned."""
    tables: dict[str, list[Row]] = {}
    for run in runs:
        title, rows = _of_run(RunFolder(run), split, draws)
        tables.setdefault(title, []).extend(rows)
    for title, rows in tables.items():
        if rows:
            means = {key: np.mean([row[key] for row in rows]) for key in list(rows[0])[2:]}
            rows.append({"domain": "mean", "images": sum(row["images"] for row in rows), **means})
        print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.1f')}")
    return [row for rows in tables.values() for row in rows]


class UnseenDomain(NamedTuple):
    name: str
    images: list[str]
    said: list[Any]
    """The run's answer for each image: its label, or its objects by class."""
    true: list[Any]


def unseen_answers(folder: RunFolder, split: str) -> Iterator[UnseenDomain]:
    """Pair a run's stored answers with the truth, in each domain that it did not train on."""
    config, recorded = folder.read_config()
    dataset = dataset_of(config, download=False)
    examples = split_as_configured(dataset, config).parts[split]
    predictions = task_named(recorded.task).read_predictions(folder.predictions / f"{split}.csv")
    answers, _ = pair_predictions(examples, predictions, dataset.classes)
    said: list[Any]
    true: list[Any]
    if counting := folder.read_results().get("counting"):
        said = [Counter(answer.above(counting["threshold"]).labels) for answer in answers]
        true = [{"count": len(example.box_labels)} for example in examples]
    else:
        said, true = [answer.labels[0] for answer in answers], [e.label for e in examples]
    for domain, rows in positions_by_key([example.domain for example in examples]).items():
        if domain not in recorded.trained_on:
            names = [f"{examples[at].name} {at}" for at in rows]
            yield UnseenDomain(domain, names, [said[at] for at in rows], [true[at] for at in rows])


def _of_run(folder: RunFolder, split: str, draws: int) -> tuple[str, list[Row]]:
    measure, size, what = _of_labels, LABELS, "accuracy"
    if folder.read_results().get("counting"):
        measure, size, what = _of_counts, COUNTS, "the total"
    rows = []
    for domain, names, said, true in unseen_answers(folder, split):
        if len(names) < 2 * size:
            print(f"Left out {domain}: it has under {2 * size} images.")
            continue
        rows.append({"domain": domain, "images": len(names), **measure(names, said, true, draws)})
    name = dataset_of(folder.read_config()[0], download=False).name
    return f"{name}: {what} from {size} checks a domain, over {draws} draws (%)", rows


def _drawn(
    quantity: Counts | Labels,
    names: list[str],
    said: list[Any],
    true: list[Any],
    size: int,
    seed: int,
) -> tuple[Estimates, list[Any]]:
    chosen = set(sample.queued(names, seed)[:size])
    known = [answer if name in chosen else None for name, answer in zip(names, true, strict=True)]
    (estimates,) = quantity.estimates(PairedAnswers(said, known, [np.arange(len(names))]), [])
    return estimates, [answer for answer in known if answer]


def _of_counts(names: list[str], said: list[Any], true: list[Any], draws: int) -> Row:
    truth, images = sum(answer["count"] for answer in true), len(names)
    corrected, alone = [], []
    for seed in range(draws):
        estimates, checked = _drawn(Counts([]), names, said, true, COUNTS, seed)
        corrected.append(estimates.main.interval)
        # The textbook interval from the same counts, with no model.
        scaled = images * np.array([answer["count"] for answer in checked])
        reach = stats.t.ppf(0.975, COUNTS - 1) * stats.sem(scaled) * np.sqrt(1 - COUNTS / images)
        alone.append(scaled.mean() + reach * np.array([0, -1, 1]))
    own = abs(sum(counts.total() for counts in said) - truth)
    return {
        "model's error": 100 * own / max(truth, 1),
        **_scored("corrected", corrected, truth, max(truth, 1)),
        **_scored("counts alone", alone, truth, max(truth, 1)),
    }


def _of_labels(names: list[str], said: list[Any], true: list[Any], draws: int) -> Row:
    labels = Labels(sorted({*said, *true}))
    found = [_drawn(labels, names, said, true, LABELS, seed)[0] for seed in range(draws)]
    accuracy = float(np.mean(np.array(said) == np.array(true)))
    shares = [[estimates.classes[name].interval for name in labels.classes] for estimates in found]
    true_shares = np.array([true.count(name) / len(true) for name in labels.classes])
    return {
        "accuracy": 100 * accuracy,
        **_scored("estimate", [estimates.main.interval for estimates in found], accuracy),
        **_scored("class shares", shares, true_shares),
    }


def _scored(name: str, intervals: Sequence[Any], truth: Any, unit: float = 1) -> Row:
    estimate, low, high = np.moveaxis(np.array(intervals, float), -1, 0)
    return {
        f"{name}: error": 100 * np.abs(estimate - truth).mean() / unit,
        f"{name}: coverage": 100 * np.mean((low <= truth + 1e-9) & (truth - 1e-9 <= high)),
        f"{name}: ±": 100 * np.mean(high - low) / 2 / unit,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--draws", type=int, default=200)
    print_totals(**vars(parser.parse_args()))
