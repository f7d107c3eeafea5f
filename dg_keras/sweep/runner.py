"""Carrying out a sweep's plan, run after run, in this process."""

import gc
import logging
import sys
import time
import traceback
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path

from dg_keras.errors import UserError
from dg_keras.progress import progress_bar
from dg_keras.runs import continuation
from dg_keras.runs.loaded_data import LoadedData
from dg_keras.runs.run_data import data_digest
from dg_keras.runs.run_folder import FolderInUse, RunFolder
from dg_keras.settings import presets
from dg_keras.settings.config import Config
from dg_keras.sweep.arms import blaming
from dg_keras.sweep.folds import require_same_domains
from dg_keras.sweep.plan_file import (
    FAILURE_NAME,
    PlannedRun,
    SweepPlan,
    read_plan,
    write_failure,
    write_plan,
)
from dg_keras.sweep.records import read_record
from dg_keras.sweep.rehearsal import one_of_each_kind, rehearse
from dg_keras.sweep.shards import share_of
from dg_keras.training.job import announce_task, train_with
from dg_keras.training.planning import make_plan

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LOOKS = 0.5


def run_sweep(
    plan: SweepPlan, folder: Path, loaded: LoadedData, shard: tuple[int, int] = (0, 1)
) -> dict[str, str]:
    """Finish this shard's runs. The result holds the reason for each one that failed."""
    if RunFolder(folder).config_file.exists():
        raise UserError(f"{folder} holds a single run. Give the sweep a folder of its own.")
    # Before the plan is replaced: a table must not mix the results of two studies.
    first = presets.resolve(_config(plan.runs[0], folder))
    announce_task(loaded.dataset(first))
    require_same_domains(folder, loaded.dataset(first))
    _require_same_data(folder, plan, first, loaded)
    lengths = {
        run.folder: _extended_length(run, folder, loaded)
        for run in plan.runs
        if RunFolder(folder / run.folder).results_file.exists()
    }
    for run in one_of_each_kind(plan.runs, but_like=lengths.keys()):
        with blaming(run.method):
            rehearse(make_plan(_config(run, folder), loaded))
    runs = [run.model_copy(update={"extended_to": lengths.get(run.folder)}) for run in plan.runs]
    write_plan(folder, plan.model_copy(update={"runs": runs}))
    done = {name for name, steps in lengths.items() if steps is None}
    own = share_of(plan.runs, *shard)
    waiting, put_off, failures = deque(r for r in own if r.folder not in done), set(), {}
    counts = {"total": len(own), "initial": len(own) - len(waiting)}
    with progress_bar("Sweep", "run", smoothing=0, **counts) as bar:
        while waiting:
            run = waiting.popleft()
            bar.set_postfix_str(run.folder, refresh=sys.stderr.isatty())
            if run.folder in put_off:
                _wait_for(RunFolder(folder / run.folder))
            try:
                reason = _attempt(run, folder, loaded)
            except FolderInUse:  # Its owner may yet die, so it is looked at again after the rest.
                put_off.add(run.folder)
                waiting.append(run)
                continue
            if reason:
                failures[run.folder] = reason
                log.warning("%s failed: %s", run.folder, reason)
            bar.update()
            gc.collect()  # Keras's `clear_session` would also reset the caller's own settings.
    return failures


def _require_same_data(folder: Path, plan: SweepPlan, first: Config, loaded: LoadedData) -> None:
    """Earlier runs that the new plan leaves out would not object to other data themselves."""
    earlier, planned = read_plan(folder), {run.folder for run in plan.runs}
    dropped = [run for run in earlier.runs if run.folder not in planned] if earlier else []
    dataset = loaded.dataset(first)
    today = cache(lambda: data_digest(dataset, loaded.facts(first)))
    for record in (read_record(folder, run) for run in dropped):
        digest = record.results and record.results.data_digest
        is_read_alike = record.stored and record.stored.config.split_scheme == dataset.split_scheme
        if digest and is_read_alike and digest != today():
            raise UserError(
                f"{folder} holds a sweep of other data, whose plan and report this one would "
                "replace. Choose another --out."
            )


def _config(run: PlannedRun, folder: Path) -> Config:
    return Config(**run.config, out=folder / run.folder)


def _extended_length(run: PlannedRun, folder: Path, loaded: LoadedData) -> int | None:
    """For a run with results, its steps if it must go on. Other settings or data are an error."""
    plan = make_plan(_config(run, folder), loaded)
    return None if continuation.is_finished(plan.folder, plan.config, plan.recorded) else plan.steps


def _wait_for(folder: RunFolder) -> None:
    while True:
        with suppress(FolderInUse), folder.locked():
            return
        log.info("Waiting for the process that is using %s.", folder.path)
        time.sleep(SECONDS_BETWEEN_LOOKS)


def _attempt(run: PlannedRun, folder: Path, loaded: LoadedData) -> str | None:
    """The reason, if it fails. A user's own method may raise anything."""
    (folder / run.folder / FAILURE_NAME).unlink(missing_ok=True)
    try:
        train_with(_config(run, folder), loaded)
    except FolderInUse:
        raise
    except Exception as error:
        ours = isinstance(error, UserError)
        reason = str(error) if ours else f"{type(error).__name__}: {error}"
        details = "" if ours else f"\n{traceback.format_exc()}"
        write_failure(folder / run.folder, f"{reason}\n{details}")
        return reason
    return None
