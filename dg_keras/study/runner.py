"""Carrying out a sweep's plan, run after run, in this process."""

import gc
import itertools
import logging
import sys
import time
import traceback
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from dg_keras.backend.devices import dtype_policy
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.cache.rules import has_begun
from dg_keras.config.keys import Config
from dg_keras.errors import UserError, counted
from dg_keras.progress import progress_bar
from dg_keras.runs import continuation
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_data import LoadedData, data_digest
from dg_keras.runs.run_folder import FolderInUse, RunFolder
from dg_keras.study.arms import blaming
from dg_keras.study.naming import flat
from dg_keras.study.plan_file import (
    FAILURE_NAME,
    PlannedRun,
    SweepPlan,
    read_plan,
    share_of,
    write_failure,
    write_plan,
)
from dg_keras.study.planner import require_same_domains
from dg_keras.study.records import read_record
from dg_keras.training.plan import Plan, make_plan
from dg_keras.training.request import resolve
from dg_keras.training.trainer import (
    announce_task,
    build_algorithm,
    network_without_texts,
    train_with,
)

# SEAM Trying each kind of run up to its first step, so that a bad row stops a sweep at once.


_FOLD_KEYS = ("unseen", "split_scheme")
_STAND_IN_FEATURES = (2, 512)


def one_of_each_kind(runs: Sequence[PlannedRun], but_like: Collection[str]) -> list[PlannedRun]:
    """Runs of a row are of one kind if they differ only in their fold, and in drawn numbers.

    A kind with a run in one of the folders `but_like` has proved itself.
    """
    kinds: dict[str, list[PlannedRun]] = {}
    for run in runs:
        values = flat(run.config).items()
        words = [(k, v) for k, v in values if k not in _FOLD_KEYS and type(v) not in (int, float)]
        if not run.held_out:
            kinds.setdefault(repr((run.method, bool(run.trial), words)), []).append(run)
    return [same[0] for same in kinds.values() if not any(r.folder in but_like for r in same)]


def rehearse(plan: Plan) -> None:
    """Build the network and the algorithm, which alone know all that they refuse."""
    if plan.takes_features and plan.earlier:
        return  # Only the real features would fit that run's weights.
    features = np.eye(*_STAND_IN_FEATURES, dtype="float32")
    try:
        with preserve_random_state(), dtype_policy("float32"):
            network = network_without_texts(plan, features if plan.takes_features else [])
            build_algorithm(plan, network)
    except UserError:
        raise
    except Exception:  # A fault in a user's own code: its run will record the traceback.
        return


log = logging.getLogger(__name__)
SECONDS_BETWEEN_LOOKS = 0.5


class Outdated(NamedTuple):
    """A run that rests on an edited file, with what it would record today."""

    run: PlannedRun
    config: Config
    recorded: Recorded


def run_sweep(
    plan: SweepPlan, folder: Path, loaded: LoadedData, shard: tuple[int, int] = (0, 1)
) -> dict[str, str]:
    """Finish this shard's runs. The result holds the reason for each one that failed."""
    if RunFolder(folder).config_file.exists():
        raise UserError(f"{folder} holds a single run. Give the sweep a folder of its own.")
    # Before the plan is replaced: a table must not mix the results of two studies.
    first = resolve(_config(plan.runs[0], folder))
    announce_task(loaded.dataset(first))
    require_same_domains(folder, loaded.dataset(first))
    _require_same_data(folder, plan, first, loaded)
    lengths, outdated = _survey(plan, folder, loaded)
    for run in one_of_each_kind(plan.runs, but_like=lengths.keys()):
        with blaming(run.method):
            rehearse(make_plan(_config(run, folder), loaded))
    if outdated:
        _set_aside(outdated, folder)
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


def _survey(
    plan: SweepPlan, folder: Path, loaded: LoadedData
) -> tuple[dict[str, int | None], list[Outdated]]:
    """Look at the runs that have begun. Other settings or data in a finished one are an error.

    Returns:
        By folder, for each run whose results stand, its steps if it must go on; and the runs
        that rest on a file which has since been edited.
    """
    lengths, outdated = {}, []
    for run in plan.runs:
        place = RunFolder(folder / run.folder)
        if not (place.results_file.exists() or has_begun(place)):
            continue
        wanted = make_plan(_config(run, folder), loaded)
        if continuation.outdating_edits(place, wanted.config, wanted.recorded):
            outdated.append(Outdated(run, wanted.config, wanted.recorded))
        elif place.results_file.exists():
            is_finished = continuation.is_finished(place, wanted.config, wanted.recorded)
            lengths[run.folder] = None if is_finished else wanted.steps
    return lengths, outdated


def _set_aside(outdated: list[Outdated], folder: Path) -> None:
    """Move the runs whole to a new folder under `earlier/`, where no table reads them."""
    (earlier := folder / "earlier").mkdir(exist_ok=True)
    with filelock.FileLock(earlier / ".lock"):  # Shards start together, and one moves them all.
        runs, reasons = [], set()
        for run, config, recorded in outdated:
            place = RunFolder(folder / run.folder)
            if edits := continuation.outdating_edits(place, config, recorded):
                with place.locked():  # It is an error if the old code still trains there.
                    runs.append(run)
                reasons.update(edits)
        if not runs:
            return
        places = (earlier / str(number) for number in itertools.count(1))
        kept = next(place for place in places if not place.exists())
        kept.mkdir()
        for run in runs:
            (folder / run.folder).rename(kept / run.folder)
    log.warning(
        "Training %s again: %s. %s moved to %s.",
        ", ".join(dict.fromkeys(run.method for run in runs)),
        "; ".join(sorted(reasons)),
        counted(len(runs), "old run has", "old runs have"),
        kept,
    )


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
