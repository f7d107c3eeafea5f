"""The error of each field's total from another height, in a wider frame, and in murky photos.

    python -m benchmarks.field.shifts RUN [RUN ...] --split val [--whole] [--photos 24]

Each field is shifted as by `evaluate --shifts`, and predicted by itself, as `predict` does with no
flag. `--whole` reads every photo whole instead. A box on a sliver that the cut of `lower` has left
counts neither way; `lower, strict` counts it as false.
"""

import argparse
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from tabulate import tabulate

from dg_keras.data.dataset import group_by
from dg_keras.predict.model import Model
from dg_keras.runs.run_data import dataset_of, parts_to_score
from dg_keras.shifts import score_shifts

NAMES = ("unchanged", "higher", "lower", "wider", "murky")
Row = dict[str, Any]


def print_shifts(runs: Iterable[str], split: str, whole: bool = False, photos: int = 24) -> None:
    """Print a row for each run, field and shift, and then each shift over all of them."""
    rows = [row for run in runs for row in _of_run(run, split, "off" if whole else "auto", photos)]
    print(tabulate(rows, "keys", "github", floatfmt=".3g"), end="\n\n")
    summary = [
        {
            "shift": shift,
            "total's error, mean size": fmean(abs(row["error"]) for row in own),
            "lowest": min(row["error"] for row in own),
            "highest": max(row["error"] for row in own),
            "score": fmean(row["score"] for row in own),
        }
        for shift, own in group_by(rows, lambda row: row["shift"]).items()
    ]
    print(tabulate(summary, "keys", "github", floatfmt=".1f"))


def _of_run(run: str, split: str, scale: str, photos: int) -> Iterator[Row]:
    model = Model(run)
    dataset = dataset_of(model.config, download=False)
    (examples,) = parts_to_score(dataset, model.config, split)[1].values()
    for field, own in group_by(examples, lambda example: example.domain).items():
        scores = score_shifts(model, dataset, own, scale, names=NAMES, most=photos)
        for shift, found in scores.items():
            total = found["total"]
            if not total["true"]:
                continue
            counts = {shift: total["counted"]}
            if shift == "lower":
                counts["lower, strict"] = total["counted"] + total["on_slivers"]
            for name, count in counts.items():
                yield {
                    "run": model.path.name,
                    "field": field,
                    "shift": name,
                    "true": total["true"],
                    "counted": count,
                    "error": 100 * (count / total["true"] - 1),
                    "score": 100 * found["mean"],
                    "scale": found["scale"],
                }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--split", required=True)
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--photos", type=int, default=24, help="The photos taken of each field.")
    print_shifts(**vars(parser.parse_args()))
