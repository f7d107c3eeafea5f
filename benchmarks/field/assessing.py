"""What `assess` flags, how near its accuracy estimate comes, and what it costs.

    python -m benchmarks.field.assessing flags RUN [RUN ...] [--faults]
    python -m benchmarks.field.assessing accuracy RUN [RUN ...]
    python -m benchmarks.field.assessing time RUN [--count 40]
    python -m benchmarks.field.assessing memory RUN [--counts 500 5000]

Each takes finished runs, and the images of their test domains; `--split val` takes those of val.
`--faults` adds spoiled photos, and photos of other things from office_caltech in $DG_KERAS_DATA.
`flags` reads every photo as `--scale off` does, but flags none for its objects' size.
"""

import argparse
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from tabulate import tabulate

import dg_keras as dg
from dg_keras.assess.classifier import accuracy_without_labels
from dg_keras.assess.survey import survey
from dg_keras.cache.feeder import Feeder
from dg_keras.data.dataset import Example
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import checked_images, facts_of
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.predict.reference import Reason
from dg_keras.predict.reference_making import observed, reference_of
from dg_keras.runs.run_data import dataset_of, split_as_configured

FAULTS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blurred": lambda photo: photo.filter(ImageFilter.GaussianBlur(max(photo.size) / 128)),
    "dark": lambda photo: photo.point(lambda value: value // 4),
    "from three times as high": lambda photo: mirrored(photo, 3).resize(photo.size),
}


def mirrored(photo: Image.Image, times: int) -> Image.Image:
    more = ((0, (times - 1) * photo.height), (0, (times - 1) * photo.width), (0, 0))
    return Image.fromarray(np.pad(np.asarray(photo), more, "symmetric"))


def spoiled(source: Source, fault: Callable[[Image.Image], Image.Image]) -> bytes:
    fault(images.picture(source)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def some(items: Sequence, count: int) -> list:
    return [items[at] for at in np.random.default_rng(0).permutation(len(items))[:count]]


def examples_of(run: dg.Run, split: str) -> list[Example]:
    return split_as_configured(dataset_of(run.config), run.config).parts[split]


class Trial:
    """A run and one of its splits. Features and maps are read from the cache if they are there."""

    def __init__(self, path: Path, split: str) -> None:
        self.run = dg.load_run(path)
        model = self.run.model
        self.reference, self.examples = reference_of(model), examples_of(self.run, split)
        self.facts, self.domains = facts_of(self.examples), defaultdict(list)
        for example in self.examples:
            self.domains[example.domain].append(example)
        self.predictor, self.backbone = model.predictor, model.backbone
        self.feeder = Feeder(model.config, model.recorded, self.facts, self.backbone)
        if not self.predictor.tiling:
            self.feeder.attach(self.predictor)

    def predictions(self, examples: Sequence[Example], with_pixels: bool) -> Iterator[Prediction]:
        sources = checked_images(examples, self.facts) if with_pixels else []
        return observed(self.predictor, self.feeder.inputs(examples), sources)

    def of_photos(self, photos: list[bytes]) -> Iterator[Prediction]:
        inputs = np.stack(list(self.backbone.rows(photos))) if self.backbone else photos
        return observed(self.predictor, inputs, photos)

    def flagged(self, what: str, predictions: Iterator[Prediction]) -> list:
        compared = (self.reference.compare(found.observation, Scale(1)) for found in predictions)
        reasons = np.array([familiarity.reasons for familiarity in compared])
        each = {str(r.name).lower(): np.count_nonzero(reasons & r) for r in Reason}
        why = ", ".join(f"{name} {count}" for name, count in each.items() if count)
        return [self.run.path.name, what, len(reasons), 100 * np.mean(reasons > 0), why]


def flags(runs: Sequence[Path], split: str = "test", count: int = 40, faults: bool = False) -> None:
    """`count` images of each domain, and of each fault."""
    rows, ordinary = [], []
    for trial in (Trial(path, split) for path in runs):
        for domain, examples in trial.domains.items():
            rows.append(trial.flagged(domain, trial.predictions(some(examples, count), True)))
            ordinary.append(rows[-1][3])
        if faults:
            for name, fault in FAULTS.items():
                photos = [spoiled(e.source, fault) for e in some(trial.examples, count)]
                rows.append(trial.flagged(f"({name})", trial.of_photos(photos)))
            others = dg.load_dataset(Path(os.environ["DG_KERAS_DATA"], "office_caltech")).examples
            photos = [images.contents(example.source) for example in some(others, count)]
            rows.append(trial.flagged("(other things)", trial.of_photos(photos)))
    print(tabulate(rows, ["run", "images", "number", "flagged, %", "reasons"], floatfmt=".1f"))
    print(f"Ordinary images flagged, on average over domains: {np.mean(ordinary):.1f}%")


def accuracy(runs: Sequence[Path], split: str = "test") -> None:
    rows = []
    for trial in (Trial(path, split) for path in runs):
        for domain, examples in trial.domains.items():
            attempts = zip(itertools.repeat(""), trial.predictions(examples, False))
            found = survey(attempts, len(examples), trial.reference, 0.0)
            pairs = zip(examples, found.counts, strict=True)
            truth = np.mean([example.label in said for example, said in pairs])
            entry, _ = accuracy_without_labels(trial.run.model, trial.reference, found)
            estimate, low, high = (entry[key] for key in ("estimate", "low", "high"))
            numbers = 100 * np.array([truth, estimate, low, high, estimate - truth])
            rows.append([trial.run.path.name, domain, *numbers])
    header = ["run", "domain", "true", "estimate", "low", "high", "error"]
    print(tabulate(rows, header, floatfmt=".1f"))
    error, held = np.mean([abs(row[-1]) for row in rows]), sum(r[4] <= r[2] <= r[5] for r in rows)
    print(f"Mean error {error:.1f} points; the range held {held} of {len(rows)} truths.")


def write_site(run: dg.Run, split: str, count: int, folder: Path) -> Path:
    """Images are repeated if there are too few."""
    folder.mkdir()
    coming = itertools.cycle(some(examples_of(run, split), count))
    for number, example in zip(range(count), coming, strict=False):
        (folder / f"{number}.jpg").write_bytes(images.contents(example.source))
    return folder


def time_ratio(path: Path, split: str = "test", count: int = 40) -> None:
    """In one process, after a warm-up; start-up, which both pay, would bring the ratio nearer 1."""
    run, seconds = dg.load_run(path), defaultdict(float)
    with tempfile.TemporaryDirectory() as scratch:
        site = write_site(run, split, count, Path(scratch, "site"))
        run.assess(site / "0.jpg", out=Path(scratch, "warm"))
        for turn, name in enumerate(("predict", "assess", "assess", "predict")):
            started = time.perf_counter()
            getattr(run, name)(site, out=Path(scratch, f"out{turn}"))
            seconds[name] += (time.perf_counter() - started) / 2
    print(
        f"{count} images: predict {seconds['predict']:.1f} s, assess {seconds['assess']:.1f} s, "
        f"ratio {seconds['assess'] / seconds['predict']:.2f}"
    )


def memory(path: Path, split: str = "test", counts: Sequence[int] = (500, 5000)) -> None:
    """The command's peak, in a process of its own for each number of images."""
    run, rows = dg.load_run(path), []
    script = "import sys, dg_keras.cli; sys.exit(dg_keras.cli.main())"
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            site = write_site(run, split, count, Path(scratch, "site"))
            arguments = ["assess", f"--run={path}", f"--images={site}", f"--out={scratch}/out"]
            command = [sys.executable, "-c", script, *arguments]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"assess failed on {count} images.")
        rows.append([count, usage.ru_maxrss // 1024])
    print(tabulate(rows, ["images", "peak, MiB"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["flags", "accuracy", "time", "memory"])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--counts", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--faults", action="store_true")
    given = parser.parse_args()
    if given.what == "flags":
        flags(given.runs, given.split, given.count, given.faults)
    elif given.what == "accuracy":
        accuracy(given.runs, given.split)
    else:
        for run in given.runs:
            if given.what == "time":
                time_ratio(run, given.split, given.count)
            else:
                memory(run, given.split, given.counts)
