"""How often the intervals of groups, densities and a mosaic's plots hold the truth.

    python -m benchmarks.field.group_totals [RUN ...] [--draws 200] [--designed_on]

Each draw lays out a site from the real counts of `wheat_fields` or `urban_trees`, in the folder
that DG_KERAS_DATA names. A simulated model miscounts it, the sample is the one that `assess` asks
for, and the annotations stand in for a person. With runs, it takes their own counts of the domains
that they never saw. It needs no images and no TensorFlow.

The intervals were designed on wheat with the errors in `DESIGNED_ON`. The rest are held out.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special
from tabulate import tabulate

from benchmarks.field.totals import unseen_answers
from dg_keras.assess import sample
from dg_keras.assess.detector import Counts
from dg_keras.assess.estimates import Interval, PairedAnswers, Pieces
from dg_keras.data.io import text_files
from dg_keras.runs.run_folder import RunFolder

Random = np.random.Generator
Domains = list[np.ndarray]
"""For each domain, a row for each image: its true count, and any model's."""


class Site(NamedTuple):
    """A row for each image."""

    counts: np.ndarray  # As in `Domains`.
    groups: np.ndarray  # Its field, date and plot.
    plot_means: np.ndarray | None = (
        None  # The mean count of all the photos that its plot could give.
    )
    batches: int = 1  # Dates come in turn, if there are several batches.
    counts_last_batch: bool = True
    is_mosaic: bool = False


def photographed(domains: Domains, random: Random, fields: int, dates: int) -> Site:
    """Take three photos of each of four plots. A field on a date has one domain's counts."""
    groups = np.repeat(list(product(range(fields), range(dates), range(4))), 3, axis=0)
    chosen = [domains[at] for at in random.integers(len(domains), size=fields * dates)]
    counts = np.concatenate([random.choice(domain, 12) for domain in chosen])
    return Site(counts, groups, np.repeat([domain[:, 0].mean() for domain in chosen], 12))


def whole_fields(domains: Domains, random: Random) -> Site:
    order = random.permutation(len(domains))
    field = np.repeat(range(len(domains)), [len(domains[at]) for at in order])
    return Site(np.concatenate([domains[at] for at in order]), field[:, None])


def mosaic(domains: Domains, random: Random) -> Site:
    """Lay 120 patches in a row. Each of 30 plots takes three, and a part of the two beside them."""
    counts = random.choice(domains[random.integers(len(domains))], 120)
    return Site(counts, np.zeros((120, 0), int), is_mosaic=True)


LAYOUTS: dict[str, Callable[[Domains, Random], Site]] = {
    "16 plots, 48 photos": lambda *given: photographed(*given, 2, 2),
    "whole fields": whole_fields,
    "120 plots, 360 photos": lambda *given: photographed(*given, 3, 10),
    "4 dates in turn": lambda *given: photographed(*given, 2, 4)._replace(batches=4),
    "a later date, not counted": lambda *given: photographed(*given, 2, 2)._replace(
        batches=2, counts_last_batch=False
    ),
    "30 plots on a mosaic": mosaic,
}
DESIGNED_ON = "even", "by field", "by plot", "one bad field"
ERRORS = (*DESIGNED_ON, "by date", "crowding and clutter", "failed photos")


def miscounted(
    kind: str, true: np.ndarray, groups: np.ndarray, extent: np.ndarray, random: Random
) -> np.ndarray:
    """Simulate a model that finds each object with some chance, and some that are not there."""

    def by(columns: slice, low: float, high: float) -> np.ndarray:
        numbers = sample.numbered(map(tuple, groups[:, columns]))
        return random.uniform(low, high, numbers.max() + 1)[numbers]

    field, date = slice(1), slice(1, 2) if groups.shape[1] > 1 else slice(1)
    recall, false = np.full(len(true), 0.85), 0.05 * true
    if kind == "by field":
        recall, false = by(field, 0.5, 0.98), by(field, 0, 0.3) * true
    elif kind == "by plot":
        recall, false = by(slice(None), 0.6, 0.98), by(slice(None), 0, 0.2) * true
    elif kind == "by date":
        recall, false = by(date, 0.5, 0.98), by(date, 0, 0.3) * true
    elif kind == "one bad field":
        recall = np.where(groups[:, 0] == 0, 0.45, 0.95)
    elif kind == "crowding and clutter":
        usual = (true / extent).mean()
        recall, false = 1 / (1 + 0.3 * true / extent / usual), by(field, 0, 0.25) * usual * extent
    elif kind == "failed photos":
        recall = np.where(random.random(len(true)) < 0.05, 0.3, 0.92)
    recall = special.expit(special.logit(recall.clip(0, 0.99)) + random.normal(0, 0.3, len(true)))
    return random.binomial(true, recall) + random.poisson(false)


def one_draw(site: Site, kind: str | None, random: Random) -> Iterator[tuple[str, Interval, float]]:
    """Check a site as `assess` does. Yield each interval, with its kind and its truth."""
    size = len(site.counts)
    queue = random.permutation(size)
    true, cells = site.counts[queue, 0], site.groups[queue]
    keys = [tuple(map(str, row)) for row in cells]
    batch = cells[:, 1] if site.batches > 1 else np.zeros(size, int)
    batches = [np.flatnonzero(batch == number) for number in range(site.batches)]
    plan = sample.SamplePlan(keys, batches, Counts.sample_size)
    drawn = {at for at in plan.drawn if site.counts_last_batch or batch[at] < site.batches - 1}
    known = [{"count": count} if at in drawn else None for at, count in enumerate(true)]

    image, extent = np.arange(size), np.ones(size)
    if site.is_mosaic:
        cut = np.flatnonzero(queue % 4 == 0)
        share = random.uniform(0.1, 0.9, len(cut))
        moved = random.binomial(true[cut], share)
        image, extent, true = np.r_[image, cut], np.r_[extent, share], np.r_[true, moved]
        extent[cut], true[cut] = 1 - share, true[cut] - moved
        plot = np.r_[queue // 4, (queue[cut] // 4 - 1) % 30]
        cells = np.column_stack([plot // 10, plot // 5, plot])  # Parts of the field differ unseen.
        keys = [(str(number),) for number in plot]
    said = miscounted(kind, true, cells, extent, random) if kind else site.counts[queue, 1]
    predicted = [{"object": count} for count in said]
    pieces = Pieces(image, extent, predicted, [*sample.levels_of(keys), batch[image]])
    areas = None if site.plot_means is None else np.ones(size)
    answers = PairedAnswers(predicted, known, plan.strata, pieces=pieces, photo_areas=areas)
    groups = list(sample.members_of(keys, range(len(keys))).values())
    found = Counts([]).estimates(answers, groups)

    yield "checks", Interval(len(drawn), 0, 0), 0
    for number, (rows, estimates) in enumerate(
        zip([range(len(true)), *groups], found, strict=True)
    ):
        main, scope = estimates.main, "group" if number else "site"
        if main.interval and not main.is_exact:  # An exact one would flatter the coverage.
            yield scope, main.interval, true[rows].sum()
            is_bad = kind == "one bad field" and not cells[rows[0], 0]
            if number and (is_bad or not (site.counts_last_batch or main.checked)):
                yield "worst groups", main.interval, true[rows].sum()
        if site.plot_means is not None and main.of_plot:
            yield f"{scope} density", main.of_plot, site.plot_means[queue][rows].sum()


def scored(domains: Domains, layout: str, kind: str | None, draws: int) -> dict[str, str]:
    """Give each kind of interval's coverage, and its median half-width, in per cent."""
    random, found = np.random.default_rng(0), defaultdict(list)
    for _ in range(draws):
        for name, interval, truth in one_draw(LAYOUTS[layout](domains, random), kind, random):
            found[name].append((*interval, truth))
    row = {"checks": f"{np.mean(found.pop('checks'), axis=0)[0]:.0f}"}
    for name, rows in sorted(found.items(), reverse=True):
        _, low, high, truth = np.transpose(rows)
        coverage = np.mean((low <= truth + 1e-9) & (truth - 1e-9 <= high))
        row[name] = f"{100 * coverage:.1f} ±{np.median(50 * (high - low) / truth.clip(1)):.0f}"
    return row


def real_counts(root: Path) -> dict[str, Domains]:
    columns = ["image_name", "domain"]
    wheat, trees = (defaultdict(lambda: defaultdict(int)) for _ in range(2))
    for row in text_files.read_table(
        root / "wheat_fields/manifest.csv", [*columns, "BoxesString"]
    ).rows:
        wheat[row["domain"]][row["image_name"]] = len(text_files.parse_boxes(row["BoxesString"]))
    for row in text_files.read_table(root / "urban_trees/points.csv", [*columns, "x"]).rows:
        trees[row["domain"]][row["image_name"]] += bool(row["x"])
    return {
        name: [np.array(list(images.values()))[:, None] for images in domains.values()]
        for name, domains in (("wheat", wheat), ("trees", trees))
    }


def counts_of_run(run: str | Path) -> Domains:
    folder = RunFolder(run)
    splits = [name for name in ("val", "test") if (folder.predictions / f"{name}.csv").exists()]
    domains = [each for split in splits for each in unseen_answers(folder, split)]
    return [
        np.array([(y["count"], x.total()) for x, y in zip(each.said, each.true, strict=True)])
        for each in domains
    ]


def print_coverage(runs: Sequence[str] = (), draws: int = 200, designed_on: bool = False) -> None:
    """Print a table for each layout: coverage, ± the median half-width, both in per cent."""
    cases: list[tuple[str, Domains, str | None]] = [(run, counts_of_run(run), None) for run in runs]
    if not runs:
        data = real_counts(Path(os.environ["DG_KERAS_DATA"]))
        pairs = product(["wheat"], DESIGNED_ON) if designed_on else product(data, ERRORS)
        cases = [(name, data[name], kind) for name, kind in pairs]
    for layout, make in LAYOUTS.items():
        rows = [
            {"counts": name, "errors": kind or "its own", **scored(domains, layout, kind, draws)}
            for name, domains, kind in cases
            if kind or make is not mosaic  # A run's errors cannot be divided among pieces.
        ]
        print(f"\n{layout}\n\n{tabulate(rows, 'keys', 'github')}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*")
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--designed_on", action="store_true")
    print_coverage(**vars(parser.parse_args()))
