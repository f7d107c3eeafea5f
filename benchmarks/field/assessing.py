"""What `assess` flags, how near its accuracy estimate comes, and what it costs.

    python -m benchmarks.field.assessing flags RUN [RUN ...] [--faults]
    python -m benchmarks.field.assessing accuracy RUN [RUN ...] [--faults]
    python -m benchmarks.field.assessing unknown RUN [RUN ...]
    python -m benchmarks.field.assessing time RUN [--count 40]
    python -m benchmarks.field.assessing memory RUN [--counts 500 5000]

Each takes finished runs, and the images of their test domains; `--split val` takes those of val.
`--faults` adds spoiled photos, and photos of other things from office_caltech in $DG_KERAS_DATA.
For `accuracy`, those make up a fifth of a second site for each domain.
`unknown` refits a linear head to a run's reference without each class in turn. It tries that on
each domain without the class, and with the class as a fifth of the images.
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
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from tabulate import tabulate

import dg_keras as dg
from dg_keras.assess.probe import Probe
from dg_keras.assess.survey import survey
from dg_keras.assess.unlabelled import NOTICEABLE_SHARE, Sources, Validation, estimate_accuracy
from dg_keras.assess.verdict import Assessment, describe_accuracy, verdict_on
from dg_keras.cache.feeder import Feeder
from dg_keras.data.dataset import Example
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import checked_images, facts_of
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Observation, Prediction, Scale
from dg_keras.predict.reference import Reason, calibrated_cut
from dg_keras.predict.reference_making import observed, reference_of
from dg_keras.runs.run_data import dataset_of, split_as_configured

SITE_SIZE, MOST_FOREIGN = 400, 50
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


def other_things(count: int) -> list[bytes]:
    others = dg.load_dataset(Path(os.environ["DG_KERAS_DATA"], "office_caltech")).examples
    return [images.contents(example.source) for example in some(others, count)]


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

    def assessed(self, found: list[Prediction], true: list[str | None]) -> list:
        """Give a site's true accuracy, and what `assess` says of it without labels."""
        attempts = ((str(number), one) for number, one in enumerate(found))
        assessment = Assessment(survey(attempts, len(found), self.reference, 0.0))
        assessment["warnings"] = []
        describe_accuracy(assessment, self.run.model, self.reference)
        entry = assessment["accuracy"]
        shares = [
            np.mean([each.labels[0] == label for each, label in zip(found, true, strict=True)]),
            *(entry[key] for key in ("estimate", "low", "high")),
            (entry["left_out_sources"] or {}).get("mean", np.nan),
            assessment["unfamiliar"] / len(found),
            entry["no_class"]["share"],
        ]
        return [*(100 * share for share in shares), assessment.verdict.level]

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
            rows.append(trial.flagged("(other things)", trial.of_photos(other_things(count))))
    print(tabulate(rows, ["run", "images", "number", "flagged, %", "reasons"], floatfmt=".1f"))
    print(f"Ordinary images flagged, on average over domains: {np.mean(ordinary):.1f}%")


def accuracy(runs: Sequence[Path], split: str = "test", faults: bool = False) -> None:
    """Each domain is a site, of up to `SITE_SIZE` images."""
    rows = defaultdict(list)
    for trial in (Trial(path, split) for path in runs):
        foreign = list(trial.of_photos(other_things(MOST_FOREIGN))) if faults else []
        for domain, examples in trial.domains.items():
            examples = some(examples, SITE_SIZE)
            found, true = list(trial.predictions(examples, True)), [e.label for e in examples]
            where = [trial.run.path.name, domain]
            rows["Ordinary sites"].append(where + trial.assessed(found, true))
            if count := min(len(foreign), len(found) // 4):
                found, true = found[: 4 * count] + foreign[:count], true[: 4 * count] + [""] * count
                rows["A fifth of other things"].append(where + trial.assessed(found, true))
    header = ["run", "domain", "true", "estimate", "low", "high", "left out", "unfamiliar"]
    for title, own in rows.items():
        print(tabulate(own, [*header, "no class", "verdict"], floatfmt=".1f"))
        print(f"{title}: {summary(np.array([row[2:6] for row in own]))}\n")


def summary(rows: np.ndarray) -> str:
    """Sum up rows of the true accuracy, its estimate and that one's limits, all in per cent."""
    true, estimate, low, high = rows.T
    held = np.count_nonzero((low <= true) & (true <= high))
    return (
        f"mean error {np.abs(estimate - true).mean():.1f} points, bias "
        f"{np.mean(estimate - true):+.1f}; the range, ±{np.mean(high - low) / 2:.0f}, held {held} "
        f"of {len(rows)} truths."
    )


def unknown(runs: Sequence[Path], split: str = "test") -> None:
    rows = defaultdict(list)
    for trial in (Trial(path, split) for path in runs):
        for examples in trial.domains.values():
            examples = some(examples, 2 * SITE_SIZE)
            found = trial.predictions(examples, False)
            features = np.concatenate([each.observation.features for each in found])
            labels = np.array([example.label for example in examples])
            for withheld in trial.run.classes:
                for kind, row in without_class(trial, withheld, features, labels):
                    rows[kind].append(row)
    for kind, own in rows.items():
        noticed, familiar, flagged = np.mean(own, axis=0)[4:]
        print(
            f"{kind}: {summary(np.array(own)[:, :4])} Images of no class were noticed at "
            f"{noticed:.0f}% of sites, and {familiar:.0f}% were `familiar`. Of the last fifth of "
            f"the images, {flagged:.0f}% were unfamiliar."
        )


def without_class(
    trial: Trial, withheld: str, features: np.ndarray, labels: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Give the row of a site without a class that the head never learnt, and of one with it."""
    known = trial.reference
    classes = np.array([name for name in trial.run.classes if name != withheld])
    is_val = np.random.default_rng(0).random(len(known.labels)) < 0.1
    train, val = (np.isin(known.labels, classes) & (is_val == side) for side in (False, True))
    ids = np.array([list(classes).index(label) for label in known.labels[train]])
    head = Probe(known.features[train], ids, len(classes))
    on_val = head.probabilities(known.features[val])
    excess = on_val.max(axis=1).mean() - np.mean(classes[on_val.argmax(1)] == known.labels[val])
    rows, domains = known.features[train], known.domains[train]
    sources = Sources(rows, ids, domains, len(classes), Validation(val.sum(), excess))
    known = replace(known, features=rows, cut=calibrated_cut(rows, domains, np.arange(len(rows))))

    own, strange = np.flatnonzero(labels != withheld), np.flatnonzero(labels == withheld)
    count = min(len(strange), len(own) // 4, MOST_FOREIGN)
    sites = {"Without the class": own[: 5 * count]}
    sites["With it"] = np.concatenate([own[: 4 * count], strange[:count]])
    for kind, site in sites.items():
        said = head.probabilities(features[site])
        novelty = np.array([known.compare(Observation(features[[at]])).novelty for at in site])
        found = estimate_accuracy(features[site], said, novelty, sources)
        share, unlike = len(found.strays) / len(site), novelty > 1
        entry = found.interval._asdict() | {"no_class": {"share": share}}
        verdict = verdict_on({"images": len(site), "unfamiliar": unlike.sum(), "accuracy": entry})
        true = np.mean(classes[said.argmax(axis=1)] == labels[site])
        outcomes = share >= NOTICEABLE_SHARE, verdict.level == "familiar", unlike[-count:].mean()
        yield kind, 100 * np.array([true, *found.interval, *outcomes])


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
    parser.add_argument("what", choices=["flags", "accuracy", "unknown", "time", "memory"])
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--counts", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--faults", action="store_true")
    given = parser.parse_args()
    if given.what == "flags":
        flags(given.runs, given.split, given.count, given.faults)
    elif given.what == "accuracy":
        accuracy(given.runs, given.split, given.faults)
    elif given.what == "unknown":
        unknown(given.runs, given.split)
    else:
        for run in given.runs:
            if given.what == "time":
                time_ratio(run, given.split, given.count)
            else:
                memory(run, given.split, given.counts)
