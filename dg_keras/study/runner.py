"""Carrying out a sweep's plan, run after run in this process, or on a cluster."""

import gc
import itertools
import logging
import sys
import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import filelock
import numpy as np

from dg_keras.backend.devices import dtype_policy
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.backend.units import Once, Workers
from dg_keras.backend.worker import UnfitWorker
from dg_keras.config import trust
from dg_keras.config.keys import Config
from dg_keras.data.dataset import group_by
from dg_keras.errors import UserError, counted
from dg_keras.files import cache_dir, first_free
from dg_keras.folder_marks import records_dir
from dg_keras.progress import progress_bar
from dg_keras.runs import continuation
from dg_keras.runs.run_data import LoadedData, data_digest
from dg_keras.runs.run_folder import FolderInUse, RunFolder
from dg_keras.study import plan_file
from dg_keras.study.design import blaming
from dg_keras.study.naming import distinct, flatten, groups_by
from dg_keras.study.plan_file import PlannedRun, SweepPlan
from dg_keras.study.records import StudyData, read_record
from dg_keras.tasks import task_named
from dg_keras.training import building, trainer
from dg_keras.training.on_workers import SentPlan, files_of
from dg_keras.training.plan import Plan, make_plan
from dg_keras.training.request import changed_defaults, presets_of, resolve

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LOOKS = 0.5
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
CACHE_KEYS = {"backbone", "detector", "freeze", "image_size", "tile", "augment", "views", "choose"}
"""Rows that agree in these mostly share a cache. Whatever it then lacks, a run computes itself."""
Unit = tuple[Path, Once[Any]]
"""A run's folder, and what gives its plan and the loaded data."""


class Attempt(NamedTuple):
    """How a run ended. `reason` says why it failed, unless its folder was only in use."""

    folder: str
    seconds: float
    reason: str | None = None
    was_in_use: bool = False


class Tally:
    """The runs that are left and those that failed, with the progress bar."""

    def __init__(self, waiting: Sequence[PlannedRun], total: int, workers: Workers) -> None:
        self.waiting, self._workers = {run.folder: run for run in waiting}, workers
        self.put_off: set[str] = set()
        self.failures: dict[str, str] = {}
        self._spent: list[tuple[str, float]] = []
        initial = total - len(waiting)
        self.bar = progress_bar("Sweep", "run", bar_format=_BAR, total=total, initial=initial)

    def show(self, starting: PlannedRun) -> None:
        left = seconds_left([run.method for run in self.waiting.values()], self._spent)
        said = (
            f"about {self.bar.format_interval(left / self._workers.count)} left, " if left else ""
        )
        self.bar.set_postfix_str(said + starting.folder, refresh=sys.stderr.isatty())

    def add(self, attempt: Attempt) -> None:
        if attempt.was_in_use:  # Its owner may yet die, so it is looked at again later.
            self.put_off.add(attempt.folder)
            return
        if attempt.reason:
            self.failures[attempt.folder] = attempt.reason
            log.warning("%s failed: %s", attempt.folder, attempt.reason)
        self._spent.append((self.waiting.pop(attempt.folder).method, attempt.seconds))
        self.bar.update()


class Runner:
    """Starts, resumes or extends the sweep in a folder."""

    def __init__(self, plan: SweepPlan, folder: Path, loaded: LoadedData) -> None:
        if RunFolder(folder).config_file.exists():
            raise UserError(f"{folder} holds a single run. Give the sweep a folder of its own.")
        self.plan, self.folder, self.loaded = plan, folder, loaded
        self.source = resolve(self._config(plan.runs[0]))
        self.dataset = loaded.dataset(self.source)
        self.presets = presets_of(plan_file.begun_runs(folder))
        self.kept = self._kept_defaults()
        self._ready: dict[str, Plan] = {}
        """The plans that were made for the checks, by folder, until their runs train."""

    def run(self, shard: tuple[int, int], workers: Workers) -> dict[str, str]:
        """Finish a shard's runs. Return the reason for each one that failed, by its folder."""
        trainer.announce_task(self.dataset)
        done = self._prepare()
        own = plan_file.share_of(self.plan.runs, *shard)
        waiting = [run for run in own if run.folder not in done]
        paths = self._set_up(workers, waiting) if workers.are_remote and waiting else {}
        work, tally = partial(_attempt, trust.is_granted()), Tally(waiting, len(own), workers)
        with tally.bar:
            while tally.waiting:
                units = self._units(tally, workers)
                for attempt in workers.map(work, units, in_order=False, **paths):
                    tally.add(attempt)
            tally.bar.set_postfix_str("", refresh=False)
        return tally.failures

    def _units(self, tally: Tally, workers: Workers) -> Iterator[Unit]:
        """Plan each waiting run as its turn comes, for whichever process will train it."""
        for run in list(tally.waiting.values()):
            folder = self.folder / run.folder
            tally.show(run)
            if run.folder in tally.put_off:
                _wait_for(RunFolder(folder))
            (folder / plan_file.FAILURE_NAME).unlink(missing_ok=True)
            try:
                plan = self.plan_of(run)
            except Exception as error:
                tally.add(Attempt(run.folder, 0, _recorded_failure(folder, error)))
                continue
            remade = partial(_remade, SentPlan.of(plan, workers))
            yield folder, Once(remade, here=partial(tuple, (plan, self.loaded)))

    def _set_up(self, workers: Workers, runs: Sequence[PlannedRun]) -> dict[str, Any]:
        """Check the workers, and have them fill the caches. Return the paths that the runs need.

        Otherwise every worker's first run would compute the same features.
        """
        reads, writes = set(), {self.folder}
        sharing: dict[str, list[PlannedRun]] = {}
        for same in _kinds(runs):
            with _leaving_faults_to_the_runs():
                plan = self._ready.get(same[0].folder) or self.plan_of(same[0])
                reads.update(files_of(plan))
                if plan.config.user_code:
                    writes.add(records_dir())  # It says that the code is this user's own.
                key = plan.config.model_dump_json(include=CACHE_KEYS)
                if plan.recorded.caches_prefix:  # Runs share out further maps among themselves.
                    sharing.setdefault(key, same[:1])
                elif plan.takes_features and plan.dataset.has_images:
                    splits = groups_by(same, lambda run: (run.fold, run.seed))
                    sharing.setdefault(key, [alike[0] for alike in splits])
        if sharing:
            writes.add(cache_dir())
        workers.check(reads, writes)
        for firsts in sharing.values():
            with _leaving_faults_to_the_runs():
                for run in firsts:
                    plan = self._ready.get(run.folder) or self.plan_of(run)
                    trainer.fill_cache(plan, self.loaded, workers)
        return {"reads": reads, "writes": writes}

    def plan_of(self, run: PlannedRun) -> Plan:
        """Hand over the plan that the checks made for a run, or else make it."""
        if run.folder in self._ready:
            return self._ready.pop(run.folder)
        return make_plan(
            self._config(run), self.loaded, kept=self.kept, stored_presets=self.presets
        )

    def _config(self, run: PlannedRun) -> Config:
        return Config(**run.config, out=self.folder / run.folder)

    def _kept_defaults(self) -> dict[str, Any]:
        """Find the older defaults that begun runs keep. The rest get them too, to be comparable."""
        kept: dict[str, Any] = {}
        task = task_named(self.dataset.task)
        begun = {place.path.name: place for place in plan_file.begun_runs(self.folder)}
        firsts = (run for run in self.plan.runs if run.folder in begun and not run.trial)
        for run in {run.method: run for run in firsts}.values():
            kept |= changed_defaults(self._config(run), task, begun[run.folder])
        # Runs that the plan no longer has count too.
        rules = {place.read_config()[0].split_rule for place in begun.values()}
        if older := rules - {Config().split_rule}:
            kept["split_rule"] = min(older)
        return kept

    def _prepare(self) -> set[str]:
        """Check every run, and only then replace the stored plan. Return the finished folders."""
        self._require_same_data()
        lengths, outdated = self._survey()
        for run in _one_of_each_kind(self.plan.runs, proven=lengths.keys()):
            with blaming(run.method):
                self._ready[run.folder] = self.plan_of(run)
                _rehearse(self._ready[run.folder])
        if outdated:
            self._set_aside(outdated)
        runs = [r.model_copy(update={"extended_to": lengths.get(r.folder)}) for r in self.plan.runs]
        plan_file.write_plan(self.folder, self.plan.model_copy(update={"runs": runs}))
        return {name for name, steps in lengths.items() if steps is None}

    def _require_same_data(self) -> None:
        """Refuse other data for the runs that the new plan drops, which nothing else looks at."""
        if not (earlier := plan_file.read_plan(self.folder)):
            return
        planned, dataset = {run.folder for run in self.plan.runs}, self.dataset
        today = cache(lambda: data_digest(dataset, self.loaded.facts(self.source)))
        for dropped in (run for run in earlier.runs if run.folder not in planned):
            run = read_record(self.folder, dropped, StudyData())
            if not run.results:
                continue
            is_gone = earlier.folds_are == "domains" and dropped.fold not in dataset.domains
            is_read_alike = run.stored and run.stored.config.split_scheme == dataset.split_scheme
            digest = is_read_alike and run.results.data_digest
            if is_gone or (digest and digest != today()):
                raise UserError(
                    f"{self.folder} holds a sweep of other data, which tested on {dropped.fold!r}. "
                    "This one would replace its plan and report. Choose another --out."
                )

    def _survey(self) -> tuple[dict[str, int | None], list[tuple[PlannedRun, Plan]]]:
        """Look at the runs that have begun. Other settings or data in a finished one are an error.

        Returns:
            For each folder with results, the steps to go on to, or None if it is finished; and the
            runs that rest on a file which has since been edited.
        """
        lengths: dict[str, int | None] = {}
        outdated = []
        for run in self.plan.runs:
            place = RunFolder(self.folder / run.folder)
            if not (place.results_file.exists() or place.has_begun):
                continue
            plan = self.plan_of(run)
            if continuation.edits_since_start(place, plan.config, plan.recorded):
                outdated.append((run, plan))
            elif not place.results_file.exists():
                self._ready[run.folder] = plan
            elif continuation.is_finished(place, plan.config, plan.recorded):
                lengths[run.folder] = None
            else:  # A whole sweep may grow, and all its plans would fill the memory.
                lengths[run.folder] = plan.steps
        return lengths, outdated

    def _set_aside(self, outdated: list[tuple[PlannedRun, Plan]]) -> None:
        """Move the runs whole to a new folder under `earlier/`, where no table reads them."""
        earlier = self.folder / "earlier"
        earlier.mkdir(exist_ok=True)
        with filelock.FileLock(earlier / ".lock"):  # Shards start together, and one moves them all.
            runs, reasons = [], set()
            for run, plan in outdated:
                self._ready.pop(run.folder, None)  # It was planned as the old run's sequel.
                if edits := continuation.edits_since_start(plan.folder, plan.config, plan.recorded):
                    with plan.folder.locked():  # It is an error if the old code still trains there.
                        runs.append(run)
                    reasons.update(edits)
            if not runs:
                return
            kept = first_free(earlier, map(str, itertools.count(1)))
            kept.mkdir()
            for run in runs:
                (self.folder / run.folder).rename(kept / run.folder)
        log.warning(
            "Training %s again: %s. %s moved to %s.",
            ", ".join(distinct(run.method for run in runs)),
            "; ".join(sorted(reasons)),
            counted(len(runs), "old run has", "old runs have"),
            kept,
        )


def _attempt(trust_code: bool, unit: Unit) -> Attempt:
    """Train a run, and record the reason if it fails. A user's method may raise anything."""
    (folder, planned), started, reason = unit, time.monotonic(), None
    try:
        with trust.granted(trust_code):
            trainer.train_plan(*planned())
    except FolderInUse:
        return Attempt(folder.name, 0, was_in_use=True)
    except UnfitWorker:
        raise
    except Exception as error:
        reason = _recorded_failure(folder, error)
    gc.collect()  # Keras's `clear_session` would also reset the caller's own settings.
    return Attempt(folder.name, time.monotonic() - started, reason)


def _recorded_failure(folder: Path, error: Exception) -> str:
    reason, details = str(error), ""
    if not isinstance(error, UserError):
        reason, details = f"{type(error).__name__}: {error}", f"\n{traceback.format_exc()}"
    plan_file.write_failure(folder, f"{reason}\n{details}")
    return reason


@contextmanager
def _leaving_faults_to_the_runs() -> Iterator[None]:
    """Pass over an error that a run will meet again, and record as its own."""
    try:
        yield
    except UnfitWorker:
        raise
    except Exception:
        log.debug("The caches are left to the runs.", exc_info=True)


def _remade(sent: SentPlan) -> tuple[Plan, LoadedData]:
    return sent.remade(), sent.loaded()


def seconds_left(rows: Sequence[str], spent: Sequence[tuple[str, float]]) -> float | None:
    """Estimate the time for a run of each of `rows`, from the rows and seconds of those so far.

    The first run fills the caches, which may take far longer than any training. So it does not
    count, and a median passes over the few later ones that meet new images.
    """
    by_row = group_by(spent[1:], lambda each: each[0])
    usual = {row: median_low(seconds for _, seconds in own) for row, own in by_row.items()}
    if not usual:
        return None
    return sum(usual.get(row, median_low(usual.values())) for row in rows)


def _one_of_each_kind(runs: Sequence[PlannedRun], proven: Collection[str]) -> list[PlannedRun]:
    """Pick a run of each kind that has none in a `proven` folder."""
    kinds = _kinds([run for run in runs if not run.held_out])
    return [same[0] for same in kinds if not any(run.folder in proven for run in same)]


def _kinds(runs: Sequence[PlannedRun]) -> list[list[PlannedRun]]:
    """Group the runs of a row that differ only in their fold, and in drawn numbers."""

    def kind(run: PlannedRun) -> str:
        values = flatten(run.config | {"unseen": None, "split_scheme": None})
        words = {key: value for key, value in values.items() if type(value) not in (int, float)}
        return repr((run.method, bool(run.trial), words))

    return groups_by(runs, kind)


def _rehearse(plan: Plan) -> None:
    """Build a run's network and algorithm, so that a row which they refuse stops the sweep now."""
    if plan.takes_features and plan.earlier:
        return  # Only the real features would fit that run's weights.
    stand_ins: Any = np.eye(2, 512, dtype="float32") if plan.takes_features else []
    try:
        with preserve_random_state(), dtype_policy("float32"):
            building.build_algorithm(plan, building.network_without_texts(plan, stand_ins))
    except UserError:
        raise
    except Exception:  # A fault in a user's own code: its run will record the traceback.
        return


def _wait_for(folder: RunFolder) -> None:
    while True:
        with suppress(FolderInUse), folder.locked():
            return
        log.info("Waiting for the process that is using %s.", folder.path)
        time.sleep(SECONDS_BETWEEN_LOOKS)
