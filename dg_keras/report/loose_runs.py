"""The rows that a folder of separate `train` runs amounts to. Unlike runs never share one."""

import os
from collections.abc import Sequence
from pathlib import Path

from dg_keras.data.schemes import GAP_SCHEMES, fold_name
from dg_keras.errors import UserError
from dg_keras.report.grouping import grouped
from dg_keras.report.run_settings import FOLLOW_THE_FOLD, settings_of, varying
from dg_keras.runs.recorded import Combination
from dg_keras.runs.run_folder import RunFolder
from dg_keras.sweep.plan_file import PLAN_NAME, PlannedRun
from dg_keras.sweep.records import Record, Stored, read_record

ORACLE_MARK = " [oracle]"
"""In the name of each row that chose on its test domain, so that every table and plot shows it."""


def loose_rows(root: Path) -> tuple[list[list[Record]], list[str]]:
    """The runs of each row, and notes on what is left out."""
    runs, notes = _find_runs(root)
    if not runs:
        raise UserError(" ".join([f"{root} holds no sweep, and no run to report.", *notes]))
    _name_sites_apart(runs)
    runs.sort(key=lambda run: (run.planned.method != "erm", run.planned.method, run.planned.fold))
    return [row for same in grouped(runs, lambda r: r.planned.method) for row in _rows(same)], notes


def _find_runs(root: Path) -> tuple[list[Record], list[str]]:
    runs, notes, visited = [], [], set()
    for place, subfolders, names in os.walk(root, followlinks=True):
        folder = RunFolder(Path(place).absolute())
        name = Path(place).relative_to(root).as_posix()
        below = sorted(sub for sub in subfolders if not sub.startswith("."))
        subfolders.clear()
        if (real := folder.path.resolve()) in visited:
            continue
        visited.add(real)
        if PLAN_NAME in names:
            notes.append(f"{name} is left out: it is a sweep, which has a report of its own.")
        elif folder.config_file.name in names and b"\nrecorded:" in folder.config_file.read_bytes():
            stored = Stored(*folder.read_config())
            if stored.config.unseen == ("none",):
                notes.append(f"{name} is left out: it trained on every domain.")
            else:
                runs.append(_record(root, name, stored))
        else:
            if folder.results_file.name in names:
                notes.append(f"{name} is left out: it has no run's config.yaml.")
            subfolders += below
    return runs, notes


def _record(root: Path, name: str, stored: Stored) -> Record:
    config = stored.config
    fold = "+".join(config.unseen) or config.split_scheme or "own_splits"
    if config.unseen and config.split_scheme in GAP_SCHEMES:
        fold = fold_name(fold, config.split_scheme)
    place = {"folder": name, "method": config.algo_name, "fold": fold, "seed": config.seed}
    asked = {}
    # As an algorithm of its own, so that it is never taken for the ERM to compare with.
    if combination := stored.recorded.combination:
        place["method"] = asked["algo"] = combination.title
    if adaptations := stored.recorded.adaptations:
        how = "with" if any(each.labelled for each in adaptations) else "without"
        place["method"] = asked["algo"] = f"{place['method']} [adapted {how} labels]"
    if config.oracle:
        place["method"] = f"{place['method']}{ORACLE_MARK}"
    record = read_record(root.absolute(), PlannedRun.model_validate({**place, "config": asked}))
    record.stored = stored
    return record


def _name_sites_apart(runs: Sequence[Record]) -> None:
    """One run may be adapted or combined many times, and only folders then tell them apart."""
    adapted = (run for run in runs if is_adapted(run) or combination_of(run))
    for twins in grouped(
        adapted, lambda r: repr((r.planned.method, r.planned.fold, r.planned.seed, settings_of(r)))
    ):
        for run in twins if twins[1:] else ():
            name = f"{run.planned.method} in {run.planned.folder}"
            run.planned = run.planned.model_copy(update={"method": name})


def is_adapted(run: Record) -> bool:
    return bool(run.stored and run.stored.recorded.adaptations)


def combination_of(run: Record) -> Combination | None:
    return run.stored.recorded.combination if run.stored else None


def _rows(runs: Sequence[Record]) -> list[list[Record]]:
    """A row for each variant of one method."""
    within_folds = {
        key for fold in grouped(runs, lambda r: r.planned.fold) for key in varying(fold)
    }
    keys = [key for key in varying(runs) if key in within_folds or key not in FOLLOW_THE_FOLD]
    return grouped(runs, lambda run: repr([settings_of(run).get(key) for key in keys]))
