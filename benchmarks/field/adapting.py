"""What `adapt` gains on the unseen domains of finished runs, whose data must still be here.

    python -m benchmarks.field.adapting RUN [RUN ...] [--split test] [--draws 2] [--brief]

Give the runs of one data set together, such as its four folds. Nothing is written but the cache.
"""

import argparse
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from benchmarks.field import adapting_classifiers, adapting_detectors
from benchmarks.field.adapting_sites import Subject, Tables

BY_TASK = {"classification": adapting_classifiers, "detection": adapting_detectors}


def measure(
    runs: Sequence[str], split: str = "test", draws: int = 2, brief: bool = False
) -> Tables:
    """Each table with its title.

    `draws` is how often a detector's head is refitted for each domain. `brief` leaves out the ways
    that `adapt` is compared with.
    """
    subjects = [Subject(run, split) for run in runs]
    return BY_TASK[subjects[0].model.task.name].tables(subjects, draws, brief)


def show(runs: Sequence[str], **options: Any) -> None:
    for title, rows in measure(runs, **options):
        print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--draws", type=int, default=2)
    parser.add_argument("--brief", action="store_true")
    show(**vars(parser.parse_args()))
