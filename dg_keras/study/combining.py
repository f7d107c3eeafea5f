"""`dg.combine` and `sweep --combine`: ensembles and weight averages of finished runs."""

import gc
import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from dg_keras import outputs
from dg_keras.backend.startup import require_tensorflow
from dg_keras.config import private_paths, trust
from dg_keras.config.keys import Config
from dg_keras.errors import UserError
from dg_keras.files import sha256_of
from dg_keras.progress import progress_bar
from dg_keras.runs.results import Results
from dg_keras.runs.run_data import LoadedData
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.members import (
    Member,
    combination_of,
    combined_rows,
    require_combinable,
    require_ensembles,
    ways_in,
)
from dg_keras.study.naming import groups_by
from dg_keras.study.plan_file import FAILURE_NAME, PLAN_NAME, SweepPlan, read_plan, write_failure
from dg_keras.study.records import read_record

log = logging.getLogger(__name__)


class OpenedRun(Protocol):
    """What `combine` needs of a `dg.Run`."""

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
    given = [*(runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]), *more]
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
        require_combinable(ways[0], members)
        record = combination_of(ways[0], members)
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


def _member(path: str | Path) -> Member:
    if (Path(path).expanduser() / PLAN_NAME).is_file():
        raise UserError(
            f"{path} is a sweep. Name runs inside it, or repeat its command with --combine."
        )
    return Member.at(path)


def _within(run: Member) -> Iterator[Member]:
    """Yield the members of a combined run, or else the run itself."""
    if not run.recorded.combination or run.recorded.adaptations:
        yield run
        return
    for noted in run.recorded.combination.members:
        if private_paths.is_marked(noted.run):
            raise UserError(
                f"{run.folder.path} was made of {private_paths.bare(noted.run)}, which is not on "
                "this machine. Name the members themselves."
            )
        member = Member.at((run.folder.path / noted.run).resolve())
        if sha256_of(member.folder.results_file) != noted.results_checksum:
            raise UserError(f"{member.folder.path} has changed since {run.folder.path} was made.")
        yield member


def require_something_to_combine(plan: SweepPlan, task: str) -> None:
    if plan.combine and len({(run.seed, run.trial) for run in plan.runs}) == 1:
        raise UserError("--combine needs several runs of a row: add --seeds or --trials.")
    if "ensemble" in plan.combine:
        require_ensembles(task)


def combine_sweep(folder: Path, source: Config, loaded: LoadedData) -> dict[str, str]:
    """Score the combinations whose runs have finished. Return the reason for each that failed.

    No model is kept, since they would fill the disk.
    """
    from dg_keras.study.combined_run import CombinedRun  # It needs TensorFlow.

    if not (plan := read_plan(folder)) or not plan.combine:
        return {}
    waiting, failures = [], {}
    for runs in groups_by(plan.runs, lambda run: run.method):
        rows, _ = combined_rows([read_record(folder, run) for run in runs], plan)
        wanted = itertools.chain(*rows.values())
        waiting += [each for each in wanted if each.members and not each.record(folder).results]
    location = {"dataset": source.dataset, "data_dir": source.data_dir}
    for each in progress_bar("Combining", "model", waiting, disable=not waiting):
        target = folder / each.planned.folder
        _clear(RunFolder(target))
        try:
            combined = CombinedRun(each.combination(folder), each.members, loaded, location)
            combined.write(target, with_model=False)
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
