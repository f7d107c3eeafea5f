"""Run folders and sweeps made without training, in the shape that `train` leaves them."""

import csv
import json
import math
from itertools import product
from statistics import fmean

import yaml

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import facts_of
from dg_keras.metrics.scoring import ExampleScores
from dg_keras.runs.results import write_image_scores
from dg_keras.runs.run_data import fingerprint, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.plan_file import PlannedRun, SweepPlan, write_plan
from dg_keras.study.reporting import report
from dg_keras.tasks import task_named


def split_of(values, count=10):
    domains = {name: {"value": value, "count": count} for name, value in values.items()}
    return {"mean": fmean(values.values()), "worst": min(values.values()), "domains": domains}


def write_run(
    folder, splits, *, sources=("p", "q"), results=None, checksums=None, classes=(), **config
):
    """With `splits` None, the run has not finished."""
    config = Config(**{"dataset": "toy", "steps": 200, **config})
    results = {
        "format": 1,
        "algo": config.algo_name,
        "dataset": config.dataset,
        "seed": config.seed,
        "steps": config.steps,
        "metric": "accuracy",
        "selection": "source_validation",
        "splits": splits,
        "in_distribution": ["val"],
        "data_fingerprint": "0",
        **(results or {}),
    }
    recorded = {"dataset": results["dataset"], "inputs": "images", "checksums": checksums or {}}
    recorded |= {"task": "classification" if results["metric"] == "accuracy" else "detection"}
    recorded |= {"classes": list(classes), "source_domains": list(sources)}
    recorded |= {"data_fingerprint": results["data_fingerprint"]}
    folder.mkdir(parents=True)
    document = {"format": 1, **config.model_dump(mode="json"), "recorded": recorded}
    (folder / "config.yaml").write_text(yaml.dump(document, Dumper=yaml.CSafeDumper))
    rows = [_history_row(step, config, sources) for step in range(10, config.steps + 1, 10)]
    (folder / "history.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    if splits is not None:
        (folder / "results.json").write_text(json.dumps(results))


def _history_row(step, config, sources):
    losses = {name: 0.1 + (1 + at / 4) * math.exp(-step / 60) for at, name in enumerate(sources)}
    mean = fmean(losses.values())
    row = {"step": step, "epoch": step / 20, "train": {"loss": mean}, "domain_loss": losses}
    if config.algo.startswith("mldg"):
        row["train"] |= {"meta_train_loss": mean, "meta_test_loss": 1.2 * mean}
    if config.algo in ("dp", "groupdro"):
        row["domain_weights"] = {name: loss / mean for name, loss in losses.items()}
    return row


def write_predicted_run(folder, dataset, predict, /, **config):
    """A run whose scores come from real data. `predict` answers for one example."""
    splits = split_as_configured(dataset, Config(**config))
    scores, said = {}, {}
    for name, examples in splits.parts.items():
        if name != "train":
            said[name] = {example.name: predict(example) for example in examples}
            task = task_named(dataset.task)
            scores[name] = task.score_split(examples, said[name], dataset.classes, with_ap=False)
    results = {
        "dataset": dataset.name,
        "metric": task.metric,
        "in_distribution": splits.in_distribution,
        "selection": splits.selection,
        "data_fingerprint": fingerprint(splits, facts_of(dataset.examples)),
        "drawn_scheme": splits.drawn_scheme,
    }
    sources = sorted({example.domain for example in splits.parts["train"]})
    write_run(folder, scores, sources=sources, results=results, classes=dataset.classes, **config)
    task_named(dataset.task).write_predictions(
        folder / "predictions/test.csv", said["test"].items()
    )


def write_scored_run(folder, values, *, groups=None, count_errors=None, ap50=None, **config):
    """A run that keeps the score of each test image. `values` holds them by domain."""
    places = [(domain, at) for domain, own in values.items() for at in range(len(own))]
    examples = [
        Example(f"{at}.png", domain, b"", group=groups and groups(at)) for domain, at in places
    ]
    domains = {name: {"value": fmean(own), "count": len(own)} for name, own in values.items()}
    test = split_of({name: fmean(own) for name, own in values.items()}) | {"domains": domains}
    if count_errors:
        test["metrics"] = {"count_mae": fmean(map(abs, count_errors)), "ap50": ap50}
        config["results"] = {"metric": "detection_accuracy"}
    write_run(folder, {"test": test}, **config)
    judgement = ExampleScores([float(values[d][at]) for d, at in places], None, count_errors)
    write_image_scores(RunFolder(folder), "test", examples, judgement)


def write_report(*folders, **options):
    return str(report(*folders, **options))


def plan_sweep(folder, methods, folds, seeds, *, trials=1, held_out=(), **plan):
    places = product(methods, folds, range(seeds), range(trials), (None, *held_out))
    runs = [
        PlannedRun(
            folder=f"run{number}",
            **dict(zip(("method", "fold", "seed", "trial", "held_out"), place, strict=True)),
            config={"lr": 0.1 / (1 + place[3]), "batch_size": 8},
        )
        for number, place in enumerate(places)
    ]
    write_plan(folder, SweepPlan(**{"dataset": "toy", "folds_are": "domains", **plan}, runs=runs))
    return runs


def write_sweep(folder, scores, images=0, **config):
    """`scores[method][unseen]` holds a test score for each seed: a number, "failed" or None.

    With `images`, each run keeps so many images' scores, of which the first are right.
    """
    folds = next(iter(scores.values()))
    for run in plan_sweep(folder, scores, folds, len(next(iter(folds.values())))):
        value, place = scores[run.method][run.fold][run.seed], folder / run.folder
        if value == "failed":
            place.mkdir()
            (place / "failure.txt").write_text("The loss became NaN at step 3.\n")
        elif value is not None and images:
            right = [float(at < round(value * images)) for at in range(images)]
            where = {"algo": run.method, "seed": run.seed, "unseen": [run.fold]}
            write_scored_run(place, {run.fold: right}, **where, **config)
        elif value is not None:
            splits = {"val": split_of({"p": 0.9}), "test": split_of({run.fold: value})}
            write_run(place, splits, algo=run.method, seed=run.seed, unseen=[run.fold], **config)


def csv_rows(folder):
    with (folder / "report.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def figure(folder, method, fold="", quantity="mean", split="test", domain=""):
    """The one row of report.csv for a figure."""
    wanted = dict(method=method, fold=fold, quantity=quantity, split=split, domain=domain)  # noqa: C408
    (row,) = [row for row in csv_rows(folder) if wanted.items() <= row.items()]
    return row
