"""A sweep's plan: the list of its runs, as `sweep.json` stores it. Needs no TensorFlow."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import pydantic

from dg_keras import files, folder_marks
from dg_keras.config import private_paths
from dg_keras.config.keys import Config
from dg_keras.errors import UserError
from dg_keras.runs.recorded import How
from dg_keras.runs.run_folder import RunFolder

PLAN_NAME = "sweep.json"
FAILURE_NAME = "failure.txt"  # In a run's folder, it says why the last attempt failed.
CHOSEN = "chosen"
"""The name of the row that takes, in each fold and seed, the best of a sweep's other rows."""

Selection = Literal["source_validation", "leave_one_domain_out", "oracle"]


class PlannedRun(pydantic.BaseModel, frozen=True):
    """One run of a sweep, and its place in the table."""

    folder: str
    """Its folder, relative to the sweep's."""
    method: str
    """The name of its row."""
    fold: str
    """The unseen domain, or the split scheme, or `own_splits`."""
    seed: int
    trial: int = 0
    held_out: str | None = None
    """The source domain that this run validates on. Such a run only helps to choose a trial."""
    config: dict[str, Any]
    """The keys for `train`, but for `out`. An object in memory is stored only by its name."""
    default_sampling: str | None = None
    """The method's own sampler, which a run's config.yaml does not name."""
    extended_to: int | None = None
    """Its steps, if its folder held the results of a shorter run when the plan was written."""


class SweepPlan(pydantic.BaseModel, frozen=True):
    format: Literal[1] = 1
    dataset: str
    folds_are: Literal["domains", "schemes"]
    """The kind of fold: one leaves a domain out, and the other brings its own splits."""
    selection: Selection = "source_validation"
    chooses_row: bool = False
    """True if the report has the row `CHOSEN`."""
    baseline: str | None = None
    """The row that the others are compared with, if the user named one."""
    combine: list[How] = []
    """The ways in which each row's trials, and its seeds, are combined."""
    runs: list[PlannedRun]


def read_plan(folder: Path) -> SweepPlan | None:
    path = folder / PLAN_NAME
    try:
        return _with_paths(SweepPlan.model_validate_json(path.read_bytes()), folder_marks.found)
    except FileNotFoundError:
        return None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"{path} is damaged, or is not a plan that this dg_keras wrote "
            f"({first['loc']}: {first['msg']}). Move it and repeat the sweep command, which "
            "keeps the finished runs."
        ) from None


def write_plan(folder: Path, plan: SweepPlan) -> None:
    stored = _with_paths(plan, folder_marks.marked)
    files.write_text(folder / PLAN_NAME, stored.model_dump_json(indent=1) + "\n")


def _with_paths(plan: SweepPlan, change: Callable[[str], str]) -> SweepPlan:
    change = cache(change)  # The runs all name the same few paths.
    runs = [
        run.model_copy(update={"config": private_paths.in_config(run.config, change)})
        for run in plan.runs
    ]
    return plan.model_copy(update={"runs": runs})


def folder_of(config: Config, dataset_name: str) -> Path:
    """Give a sweep's folder: `out`, or one that is named after its data."""
    default = Path("runs", re.sub(r"[^\w.+-]", "_", dataset_name) + "-sweep")
    return Path(config.out or default).expanduser()


def begun_runs(folder: Path) -> list[RunFolder]:
    """List the runs in a sweep's folder that hold work, whether its plan has them or not."""
    places = (RunFolder(file.parent) for file in sorted(folder.glob("*/config.yaml")))
    return [place for place in places if place.has_begun]


def write_failure(run_folder: Path, reason: str) -> None:
    with suppress(OSError):  # A full disk may be the very reason.
        files.write_text(run_folder / FAILURE_NAME, private_paths.without_folders(reason))


def read_failure(run_folder: Path) -> str | None:
    """Read why a run failed, without the traceback that may follow."""
    try:
        text = (run_folder / FAILURE_NAME).read_text("utf-8", errors="replace").strip()
    except FileNotFoundError:
        return None
    return " ".join(text.partition("\n\n")[0].split())


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)\s*/\s*([1-9]\d*)\s*", str(text))
    if not found or int(found[1]) > int(found[2]):
        raise UserError(f"--shard takes i/n, with i from 1 to n or from 0 to n − 1, not {text!r}.")
    return int(found[1]), int(found[2])


def share_of(runs: Sequence[PlannedRun], number: int, shards: int) -> list[PlannedRun]:
    """Deal a shard its runs, row by row, since methods differ in cost. Shard n is shard 0."""
    dealt = sorted(runs, key=lambda run: run.method)[number % shards :: shards]
    chosen = {run.folder for run in dealt}
    return [run for run in runs if run.folder in chosen]
