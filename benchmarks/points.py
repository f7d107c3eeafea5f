"""Measure training on points: from five photos, against boxes, and against made-up squares.

    python -m benchmarks.points five --out DIR     # five dotted photos of each wheat test field
    python -m benchmarks.points wheat --out DIR    # boxes reduced to their centres, against boxes
    python -m benchmarks.points trees --out DIR    # points, against squares of 12 px around them

The data is in $DG_KERAS_DATA. Runs are kept in DIR, so a stopped command goes on where it was.
`--photos`, `--scored` and `--set` make the runs smaller, and hold for both sides of a comparison.
"""

import argparse
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tabulate import tabulate

import dg_keras as dg
from dg_keras.data.dataset import Example, group_by
from dg_keras.metrics.detection import DETECTION_F1
from dg_keras.runs.results import led_by
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks.detection import Detection

DOTTED = 5
SQUARE_SIDE, TREE_DISTANCE = 12, 10  # Pixels of 60 cm.
SHARED_KEYS = {"export": False, "leave_out_sources": False}


def five_photos(options: argparse.Namespace) -> None:
    """Train on five photos of a field, and count its others."""
    rows = []
    tested = [example for example in _wheat(options) if example.split == "test"]
    for field, photos in group_by(tested, lambda example: example.domain).items():
        pool = [photos[at] for at in np.random.default_rng(0).permutation(len(photos))]
        pool = list(map(_as_points, pool[: options.scored and options.scored + DOTTED]))
        for draw in range(options.draws):
            dotted = pool[DOTTED * draw : DOTTED * (draw + 1)]
            examples = [replace(e, split="train" if e in dotted else "test") for e in pool]
            started = time.process_time()
            results = _train(f"five_{field}_{draw}", examples, options)
            seconds, scores = time.process_time() - started, results["splits"]["test"]
            heads = fmean(len(e.box_labels) for e in examples if e.split == "test")
            mae, bias = (scores["metrics"][key] for key in ("count_mae", "count_bias"))
            rows.append([field, draw, heads, mae, 100 * bias / heads, seconds])
    rows.append(["mean", None, *np.mean([row[2:] for row in rows], axis=0)])
    headers = ["field", "draw", "heads a photo", "count MAE", "total's error, %", "CPU s"]
    print(tabulate(rows, headers, floatfmt=".2f"))


def centres_against_boxes(options: argparse.Namespace) -> None:
    """Train on the wheat's boxes and on their centres, and count the unseen fields."""
    boxes, rows = _fewer(_wheat(options), options), []
    for name, examples in {"points": list(map(_as_points, boxes)), "boxes": boxes}.items():
        test = _train(f"wheat_{name}", examples, options)["splits"]["test"]
        by_field = [field["metrics"]["count_mae"] for field in test["domains"].values()]
        rows.append([name, *by_field, test["metrics"]["count_mae"]])
    print(tabulate(rows, ["count MAE from", *test["domains"], "all photos"], floatfmt=".2f"))


def points_against_squares(options: argparse.Namespace) -> None:
    """Train on trees as points and as squares, and pair the answers with the points."""
    points = _fewer(dg.load_dataset(options.data / "urban_trees/points.csv").examples, options)
    squares = [replace(e, boxes=e.as_boxes(SQUARE_SIDE), points=None) for e in points]
    task, rows = Detection(TREE_DISTANCE), []
    tested = [example for example in points if example.split == "test"]
    for name, examples in {"points": points, "squares": squares}.items():
        results = _train(f"trees_{name}", examples, options)
        found = task.read_predictions(RunFolder(results["run"]).predictions / "test.csv")
        for threshold in dict.fromkeys([results["counting"]["threshold"], 0.5]):
            counted = {image: _certain(said.above(threshold)) for image, said in found.items()}
            scores = task.score_split(tested, counted, [])
            test = led_by(DETECTION_F1, {"test": scores})["splits"]["test"]
            f1s = [100 * city["value"] for city in test["domains"].values()]
            rows.append([name, threshold, *f1s, 100 * test["mean"], test["metrics"]["count_mae"]])
    headers = ["F1 from", "threshold", *test["domains"], "mean", "count MAE"]
    print(tabulate(rows, headers, floatfmt=".2f"))


def _wheat(options: argparse.Namespace) -> Sequence[Example]:
    return dg.load_dataset(options.data / "wheat_fields/manifest.csv").examples


def _as_points(example: Example) -> Example:
    return replace(example, boxes=None, points=example.centres)


def _certain(said: Any) -> Any:
    return replace(said, scores=np.ones_like(said.scores))


def _fewer(examples: Sequence[Example], options: argparse.Namespace) -> list[Example]:
    """Keep the first photos of each domain."""
    domains = group_by(examples, lambda example: example.domain).values()
    most = {"train": options.photos}
    return [example for own in domains for example in own[: most.get(own[0].split, options.scored)]]


def _train(name: str, examples: list[Example], options: argparse.Namespace) -> Mapping[str, Any]:
    dataset = dg.DomainDataset(name, "detection", examples)
    keys = SHARED_KEYS | dict(pair.split("=", 1) for pair in options.set)
    return dg.train({"dataset": dataset, "out": options.out / name, **keys})


ROWS = {"five": five_photos, "wheat": centres_against_boxes, "trees": points_against_squares}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=os.environ.get("DG_KERAS_DATA", "."))
    parser.add_argument("--draws", type=int, default=3, help="of five photos, for each field")
    parser.add_argument("--photos", type=int, help="the most to train on, of each domain")
    parser.add_argument("--scored", type=int, help="the most to validate or test on, of each")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    ROWS[options.row](options)


if __name__ == "__main__":
    main()
