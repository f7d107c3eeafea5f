"""`dg.combine` and `sweep --combine`: which runs may be joined, and which ones a sweep joins."""

import gc
import itertools
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, get_args

from dg_keras import folder_marks, outputs
from dg_keras.backend.startup import require_tensorflow
from dg_keras.config import private_paths, trust
from dg_keras.config.keys import Config
from dg_keras.errors import DIVERGED, UserError, unknown
from dg_keras.files import first_free, sha256_of
from dg_keras.progress import progress_bar
from dg_keras.runs.continuation import identity
from dg_keras.runs.recorded import Combination, How, RecordedMember
from dg_keras.runs.results import Results
from dg_keras.runs.run_data import LoadedData
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.likeness import keys_that_differ
from dg_keras.study.naming import groups_by, value_text
from dg_keras.study.plan_file import FAILURE_NAME, PLAN_NAME, SweepPlan, read_plan, write_failure
from dg_keras.study.records import Record, StoredRun, StudyData, choose, read_record
from dg_keras.tasks import task_named

log = logging.getLogger(__name__)
_OF_THE_TEST = ["unseen", "split_scheme", "val_domains", "split_rule", "oracle"]
_OF_THE_INPUTS = ["image_size", "tile", "tile_scale"]
_ARCHITECTURE = ["detector", "backbone", "backbone's checksum", "pretrained", "tapped_blocks"]
_ARCHITECTURE += ["freeze", "lora", "norm", "hidden", "scale_features"]


class OpenedRun(Protocol):
    """The part of a `dg.Run` that `combine` needs."""

    @property
    def path(self) -> Path: ...


GivenRun = str | Path | OpenedRun


def combine(
    runs: GivenRun | Iterable[GivenRun],
    *more: GivenRun,
    how: str | None = None,
    out: str | Path,
    dataset: str | Path | Sequence[str | Path] | None = None,
    trust_code: bool = False,
) -> Results:
    """Make one run of several finished ones, as an ensemble or a weight average. Nothing trains.

    Args:
        runs: each a `Run` or its folder. One that is itself combined stands for its members.
        more: further runs.
        how: `"ensemble"`, the mean of classifiers' probabilities, or `"average"`, the mean of
            the weights. By default, as a lone combined run was made, and otherwise an ensemble.
        out: a new folder. Repeating a finished combination only gives its results again.
        dataset: where the runs' data is now, if it has moved or they are someone else's.
        trust_code: run the Python files that the runs name, though someone else trained them.

    Returns:
        The new run's results.json, with its folder under `"run"`.

    Example:
        >>> import dg_keras as dg
        >>> config = {"dataset": "shapes", "unseen": "sketch", "steps": 2, "export": False}
        >>> runs = [dg.train({**config, "seed": seed})["run"] for seed in (0, 1)]
        >>> dg.combine(runs, how="ensemble", out="together")["algo"]
        'erm [ensemble of 2 runs]'
    """
    require_tensorflow()
    if isinstance(runs, str) or not isinstance(runs, Iterable):
        runs = [runs]
    given = [*runs, *more]
    target = RunFolder(Path(out).expanduser().resolve())
    with trust.granted(trust_code):
        named = [_member(run if isinstance(run, str | os.PathLike) else run.path) for run in given]
        members = list({m.folder.path.resolve(): m for run in named for m in _within(run)}.values())
        if len(members) < 2:
            raise UserError("Name two different runs or more to combine.")
        earlier = named[0].recorded.combination if len(named) == 1 else None
        ways = ways_in(how or (earlier.how if earlier else "ensemble"))
        if len(ways) != 1:
            raise UserError("--how takes either ensemble or average: each makes a run of its own.")
        _require_combinable(ways[0], members)
        record = _combination_of(ways[0], members)
        if any(target.path.is_relative_to(run.folder.path.resolve()) for run in named + members):
            raise UserError(f"{out} is one of the runs, or inside one. Choose another --out.")
        if target.config_file.is_file() and target.read_config()[1].combination == record:
            log.info("The combination in %s has already finished.", out)
        elif target.path.is_file() or (target.path.exists() and any(target.path.iterdir())):
            raise UserError(f"{out} exists, and is not empty. Choose another --out.")
        else:
            from dg_keras.study.combined_run import CombinedRun  # It needs TensorFlow.

            with suppress(OSError):
                target.path.rmdir()  # Whatever it once held is gone.
            location = {"dataset": dataset} if dataset else {}
            with outputs.claimed([target.path], made_from=[record.model_dump_json()]):
                combined = CombinedRun(record, members, LoadedData(), location)
                combined.write(target.path, with_model=True)
    return Results(target.read_results(), run=str(Path(out).expanduser()))


def _member(path: str | Path) -> StoredRun:
    if (Path(path).expanduser() / PLAN_NAME).is_file():
        raise UserError(
            f"{path} is a sweep. Name runs inside it, or repeat its command with --combine."
        )
    folder = RunFolder(path)
    member = StoredRun(folder, *folder.read_config())
    folder.read_results()  # It refuses an unfinished run.
    return member


def _within(run: StoredRun) -> Iterator[StoredRun]:
    """Yield the members of a combined run, or else the run itself."""
    if not run.recorded.combination or run.recorded.adaptations:
        yield run
        return
    for noted in run.recorded.combination.members:
        if folder_marks.is_marked(noted.run):
            raise UserError(
                f"{run.folder.path} was made of {private_paths.bare(noted.run)}, which is not on "
                "this machine. Name the members themselves."
            )
        member = _member((run.folder.path / noted.run).resolve())
        if sha256_of(member.folder.results_file) != noted.results_checksum:
            raise UserError(f"{member.folder.path} has changed since {run.folder.path} was made.")
        yield member


def require_something_to_combine(plan: SweepPlan, task: str) -> None:
    if plan.combine and len({(run.seed, run.trial) for run in plan.runs}) == 1:
        raise UserError("--combine needs several runs of a row: add --seeds or --trials.")
    if "ensemble" in plan.combine:
        _require_ensembles(task)


def combine_sweep(folder: Path, source: Config, loaded: LoadedData) -> dict[str, str]:
    """Score the combinations whose runs have finished. Return the reason for each that failed.

    No model is kept, since they would fill the disk.
    """
    from dg_keras.study.combined_run import CombinedRun  # It needs TensorFlow.

    plan = read_plan(folder)
    if not plan or not plan.combine:
        return {}
    waiting, failures, data = [], {}, StudyData()
    for runs in groups_by(plan.runs, lambda run: run.method):
        rows, _ = combined_rows(folder, [read_record(folder, run, data) for run in runs], plan)
        wanted = itertools.chain(*rows.values())
        waiting += [each for each in wanted if each.members and not each.record.results]
    location = {"dataset": source.dataset, "data_dir": source.data_dir}
    bar = progress_bar("Combining", "model", waiting, disable=not waiting)
    for record, combination, members in bar:
        target = record.folder.path
        _clear(record.folder)
        try:
            CombinedRun(combination, members, loaded, location).write(target, with_model=False)
        except UserError as error:
            failures[record.planned.folder] = str(error)
            write_failure(target, f"{error}\n")
            log.warning("%s failed: %s", record.planned.folder, error)
        gc.collect()
    return failures


def _clear(folder: RunFolder) -> None:
    """Remove the scores of members that have changed since. Anyone's added files move aside."""
    path = folder.path
    if all(folder.holds(part) or part.name == FAILURE_NAME for part in path.glob("[!.]*")):
        shutil.rmtree(path, ignore_errors=True)
        return
    names = (f"{path.name}.kept-{number}" for number in itertools.count(1))
    kept = path.rename(first_free(path.parent, names))
    log.info("%s holds someone's files, so it is kept as %s.", path, kept.name)


def ways_in(given: str | Iterable[str]) -> list[How]:
    """Read the ways to combine from words such as `ensemble,average`."""
    words = given.split(",") if isinstance(given, str) else given
    asked = {word.strip().casefold() for word in words} - {""}
    if strange := asked - set(get_args(How)):
        raise unknown("way to combine", min(strange), get_args(How))
    return [how for how in get_args(How) if how in asked]


def _combination_of(
    how: How, members: Sequence[StoredRun], start: Path | None = None
) -> Combination:
    """Make the record that a combined run keeps. With `start`, its paths are relative to that."""
    noted = []
    for folder, config, _ in members:
        path, checksum = folder.path.resolve(), sha256_of(folder.results_file)
        run = os.path.relpath(path, start.resolve()) if start else str(path)
        algo, seed = config.algo_name, config.seed
        noted.append(RecordedMember(run=run, algo=algo, seed=seed, results_checksum=checksum))
    return Combination(how=how, members=noted)


def _require_ensembles(task: str) -> None:
    if task != "classification":
        raise UserError(
            f"There are no ensembles for {task}. Average the weights instead, of runs that "
            "share a seed or an --init_from."
        )


def _require_combinable(how: How, members: Sequence[StoredRun]) -> None:
    for folder, _, recorded in members:
        if recorded.adaptations:
            raise UserError(f"{folder.path} is adapted. Combine first, and adapt an average.")
    _require_same(members, _test_and_inputs, "Runs that are combined must agree in that.")
    _, config, recorded = members[0]
    if how == "ensemble":
        _require_ensembles(recorded.task)
        return
    _require_same(members, _architecture, "Weights are averaged within one architecture.")
    # The mean of linear heads gives the mean of their logits, wherever they began.
    if config.hidden or not task_named(recorded.task).caches_backbone(config):
        reason = (
            "So they began from different weights, and their average would be no working "
            "model. Average runs that share a seed or an --init_from."
        )
        _require_same(members, _start, reason)


def _test_and_inputs(member: StoredRun) -> dict[str, Any]:
    recorded = member.recorded.model_dump(include={"task", "inputs", "classes"})
    return recorded | {key: getattr(member.config, key) for key in _OF_THE_TEST + _OF_THE_INPUTS}


def _architecture(member: StoredRun) -> dict[str, Any]:
    values, method = identity(member.config, member.recorded), f"{member.config.algo_name}."
    of_network = [key for key in values if "." in key and not key.startswith(method)]
    keys = [*_ARCHITECTURE, *(key for key in of_network if not key.endswith(".score_threshold"))]
    return {key: values.get(key) for key in keys}


def _start(member: StoredRun) -> dict[str, Any]:
    values, keys = identity(member.config, member.recorded), ["init_from"]
    if not values["init_from"]:
        keys += ["seed", "detector_weights's checksum"]
    return {key: values.get(key) for key in keys}


def _require_same(
    members: Sequence[StoredRun], facts_of: Callable[[StoredRun], dict[str, Any]], reason: str
) -> None:
    first, ours = members[0], facts_of(members[0])
    for other in members[1:]:
        theirs = facts_of(other)
        for key in keys_that_differ([ours, theirs]):
            one, two = (value_text(side.get(key))[:200] for side in (ours, theirs))
            raise UserError(
                f"{first.folder.path.name} and {other.folder.path.name} differ in {key}: "
                f"{one} against {two}. {reason}"
            )


class PlannedCombination(NamedTuple):
    """One ensemble or average that a sweep's plan asks for."""

    record: Record
    """Its results, which count as missing if its members have changed since."""
    combination: Combination
    members: list[StoredRun]
    """Its runs, or none while any of them is unfinished."""


def combined_rows(
    root: Path, records: Sequence[Record], plan: SweepPlan
) -> tuple[dict[str, list[PlannedCombination]], dict[str, str]]:
    """Plan the combinations of one row's runs, by a label such as `ensemble of 3 seeds`.

    Each takes all of a seed's trials, or each seed's best on validation. No test score counts.

    Returns:
        Those that are sound, and the reason for each label whose runs may not be combined.
    """
    rows, refusals = {}, {}
    counts = {
        "trials": len({run.planned.trial for run in records}),
        "seeds": len({run.planned.seed for run in records}),
    }
    seeds = groups_by(records, lambda run: (run.planned.fold, run.planned.seed))
    for how, kind in itertools.product(plan.combine, [kind for kind in counts if counts[kind] > 1]):
        label = f"{how} of {counts[kind]} {kind}"
        groups: list[tuple[Record, Sequence[Record | None]]] = []
        if kind == "trials":
            for own in seeds:
                trials = [run for run in own if not run.planned.held_out]
                groups.append((own[0], [r for r in trials if DIVERGED not in (r.failure or "")]))
        else:
            for fold in groups_by(seeds, lambda own: own[0].planned.fold):
                groups.append((fold[0][0], [choose(own, plan.selection).record for own in fold]))
        try:
            rows[label] = [_planned(root, how, kind, first, runs) for first, runs in groups]
        except UserError as error:
            refusals[label] = str(error)
    return rows, refusals


def _planned(
    root: Path, how: How, kind: str, first: Record, runs: Sequence[Record | None]
) -> PlannedCombination:
    """Plan one combination, in the fold and seed of `first`. It takes its first member's config."""
    trial = runs[0].planned.trial if runs and runs[0] else 0
    place = {"folder": f"combined/{how}-of-{kind}-{first.planned.folder}", "trial": trial}
    planned = first.planned.model_copy(update=place | {"config": {}, "extended_to": None})
    members = [run.stored for run in runs if run and run.results and run.stored]
    if len(members) < len(runs):
        members = []
    if members:
        _require_combinable(how, members)
    combination = _combination_of(how, members, root / planned.folder)
    found = read_record(root, planned, first.data)
    if not members or (found.results and found.combination != combination):
        found = Record(planned, found.folder)
    return PlannedCombination(found, combination, members)
