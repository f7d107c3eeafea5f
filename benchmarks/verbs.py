"""Time each verb on a few of a site's photos and on many, through the shell and through Python.

    python benchmarks/verbs.py RUN DATASET DOMAIN --photos 10 300

Every timing gets copies of the photos that no cache knows. Python's has TensorFlow imported
already, and opens the run anew. A row ends with its cost for each further photo, over `predict`'s.
"""

import argparse
import csv
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

import dg_keras as dg

VERBS: dict[str, tuple[str, ...]] = {
    "predict": ("run", "images", "out"),
    "assess": ("run", "images", "out"),
    "label": ("run", "images", "out"),
    "evaluate": ("run", "dataset"),
    "adapt": ("run", "dataset", "out"),
    "check": ("dataset",),
    "export": ("run", "out"),
}
PROGRAM = Path(sys.executable).with_name("dg-keras")
Flags = dict[str, str]


def new_site(examples: Sequence[dg.Example], folder: Path) -> Path:
    """Copy photos with a corner of noise, and give their table of labels."""
    rows = []
    for number, example in enumerate(examples):
        pixels = np.array(Image.open(example.source).convert("RGB"))
        pixels[:4, :4] = np.random.default_rng().integers(256, size=(4, 4, 3))
        Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=95)
        marks = {"label": example.label}
        if example.boxes is not None:
            boxes = ";".join(" ".join(map(str, box)) for box in example.boxes)
            marks = {"BoxesString": boxes or "no_box"}
        rows.append({"image_name": f"{number}.jpg", "domain": "site", **marks})
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return folder / "labels.csv"


def in_shell(verb: str, flags: Flags) -> None:
    command = [PROGRAM, verb, *(f"--{name}={value}" for name, value in flags.items())]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")


def in_python(verb: str, flags: Flags) -> None:
    getattr(dg.load_run(flags.pop("run")) if "run" in flags else dg, verb)(**flags)


def seconds(way: Callable, verb: str, run: str, examples: Sequence[dg.Example]) -> float:
    with tempfile.TemporaryDirectory() as site, tempfile.TemporaryDirectory() as results:
        out = Path(results, "found.csv" if verb == "predict" else "out")
        given = {"run": run, "images": site, "dataset": new_site(examples, Path(site)), "out": out}
        started = time.perf_counter()
        way(verb, {name: str(given[name]) for name in VERBS[verb]})
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("run", "dataset", "domain"):
        parser.add_argument(name)
    parser.add_argument("--photos", type=int, nargs=2, default=[10, 300])
    parser.add_argument("--verbs", nargs="+", choices=list(VERBS), default=list(VERBS))
    given = parser.parse_args()
    site = [each for each in dg.load_dataset(given.dataset).examples if each.domain == given.domain]
    site = [site[at] for at in np.random.default_rng(0).permutation(len(site))]
    few, many = (site[:count] for count in given.photos)
    dg.load_model(given.run)
    logging.getLogger("dg_keras").setLevel(logging.ERROR)

    print(
        f"| Seconds | Shell: {len(few)} | {len(many)} | Python: {len(few)} | Each, as `predict` |"
    )
    print("| --- " * 5 + "|")
    each = {}
    for verb in given.verbs:
        small = seconds(in_shell, verb, given.run, few)
        takes_photos = {"images", "dataset"} & set(VERBS[verb])
        large = seconds(in_shell, verb, given.run, many) if takes_photos else small
        python, each[verb] = seconds(in_python, verb, given.run, few), large - small
        ratio = each[verb] / each.get("predict", np.nan)
        print(f"| `{verb}` | {small:.1f} | {large:.1f} | {python:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
