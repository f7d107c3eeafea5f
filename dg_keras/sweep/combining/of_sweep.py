"""Scoring the combinations that a sweep's plan asks for, as far as its runs have finished."""

import gc
import itertools
import logging
import shutil
from pathlib import Path

from dg_keras.errors import UserError
from dg_keras.progress import progress_bar
from dg_keras.runs.loaded_data import LoadedData
from dg_keras.runs.run_folder import RunFolder
from dg_keras.settings.config import Config
from dg_keras.sweep.combining.job import Job
from dg_keras.sweep.combining.rows import combined_rows
from dg_keras.sweep.plan_file import FAILURE_NAME, SweepPlan, read_plan, write_failure
from dg_keras.sweep.records import read_record
from dg_keras.tasks import task_named
from dg_keras.tasks.ensembling import ensembling_of

log = logging.getLogger(__name__)


def require_something_to_combine(plan: SweepPlan, source: Config, loaded: LoadedData) -> None:
    """Before any run trains."""
    if plan.combine and len({(run.seed, run.trial) for run in plan.runs}) == 1:
        raise UserError("--combine needs several runs of a row: add --seeds or --trials.")
    if "ensemble" in plan.combine:
        scheme = plan.runs[0].config.get("split_scheme")
        ensembling_of(task_named(loaded.dataset(source.replace(split_scheme=scheme)).task))


def combine_sweep(folder: Path, source: Config, loaded: LoadedData) -> dict[str, str]:
    """The reason for each combination that failed. No model is kept: they would fill the disk."""
    if not (plan := read_plan(folder)) or not plan.combine:
        return {}
    records, waiting, failures = [read_record(folder, run) for run in plan.runs], [], {}
    for method in dict.fromkeys(run.method for run in plan.runs):
        rows, _ = combined_rows([run for run in records if run.planned.method == method], plan)
        wanted = (each for row in rows.values() for each in row)
        waiting += [each for each in wanted if each.members and not each.record(folder).results]
    location = {"dataset": source.dataset, "data_dir": source.data_dir}
    for each in progress_bar("Combining", "model", waiting, disable=not waiting):
        target = folder / each.planned.folder
        _clear(RunFolder(target))
        try:
            job = Job(each.combination(folder), each.members, loaded, location)
            job.complete(target, with_model=False)
        except UserError as error:
            failures[each.planned.folder] = str(error)
            write_failure(target, f"{error}\n")
            log.warning("%s failed: %s", each.planned.folder, error)
        gc.collect()
    return failures


def _clear(folder: RunFolder) -> None:
    """Remove the scores of members that have changed since. Anyone's added files move aside."""
    path = folder.path
    if all(folder.holds(part) or part.name == FAILURE_NAME for part in path.glob("[!.]*")):
        shutil.rmtree(path, ignore_errors=True)
        return
    names = (path.with_name(f"{path.name}.kept-{number}") for number in itertools.count(1))
    kept = path.rename(next(free for free in names if not free.exists()))
    log.info("%s holds someone's files, so it is kept as %s.", path, kept.name)
