"""What `dg-keras combine` wraps."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dg_keras import outputs
from dg_keras.backend.keras_backend import require_tensorflow
from dg_keras.errors import UserError
from dg_keras.files import sha256_of
from dg_keras.inference.run import StoredRun
from dg_keras.runs.loaded_data import LoadedData
from dg_keras.runs.results import Results
from dg_keras.runs.run_folder import RunFolder
from dg_keras.settings import private_paths, trust
from dg_keras.sweep.combining.members import Member, record_of, require_combinable, ways_in
from dg_keras.sweep.plan_file import PLAN_NAME

log = logging.getLogger(__name__)
Given = str | Path | StoredRun


def combine(
    runs: Given | Iterable[Given],
    *more: Given,
    how: str | None = None,
    out: str | Path,
    dataset: str | Path | Sequence[str | Path] | None = None,
    trust_code: bool = False,
) -> Results:
    """Do what `dg-keras combine` does: make one run of several finished ones. Nothing trains.

    Args:
        runs, more: each a `Run` or its folder. One that is itself combined stands for its members.
        how: `"ensemble"`, the mean of classifiers' probabilities, or `"average"`, the mean of
            the weights. By default, as a lone combined run was made, and otherwise an ensemble.
        out: a new folder. Repeating a finished combination only gives its results again.
        dataset: where the runs' data is now, if it has moved or they are someone else's.
        trust_code: run the Python files that the runs name, though someone else trained them.

    Returns:
        The new run's results.json, with its folder under `"run"`.
    """
    require_tensorflow()
    given = [*([runs] if isinstance(runs, Given) else runs), *more]
    with trust.granted(trust_code):
        return _combine(given, how, out, {"dataset": dataset} if dataset else {})


def _combine(
    given: list[Given], how: str | None, out: str | Path, location: dict[str, Any]
) -> Results:
    named = [_member(each.path if isinstance(each, StoredRun) else each) for each in given]
    members = list({m.folder.path.resolve(): m for run in named for m in _within(run)}.values())
    if len(members) < 2:
        raise UserError("Name two different runs or more to combine.")
    earlier = named[0].recorded.combination if len(named) == 1 else None
    if len(ways := ways_in(how or (earlier.how if earlier else "ensemble"))) != 1:
        raise UserError("--how takes either ensemble or average: each makes a run of its own.")
    require_combinable(ways[0], members)
    target, record = RunFolder(Path(out).expanduser().resolve()), record_of(ways[0], members)
    if any(target.path.is_relative_to(run.folder.path.resolve()) for run in (*named, *members)):
        raise UserError(f"{out} is one of the runs, or inside one. Choose another --out.")
    if target.config_file.is_file() and target.read_config()[1].combination == record:
        log.info("The combination in %s has already finished.", out)
    elif target.path.is_file() or (target.path.exists() and any(target.path.iterdir())):
        raise UserError(f"{out} exists, and is not empty. Choose another --out.")
    else:
        from dg_keras.sweep.combining.job import Job  # It needs TensorFlow.

        with suppress(OSError):
            target.path.rmdir()  # Whatever it once held is gone.
        with outputs.claimed([target.path], made_from=[record.model_dump_json()]):
            Job(record, members, LoadedData(), location).complete(target.path, with_model=True)
    return Results(target.read_results(), run=str(Path(out).expanduser()))


def _member(path: str | Path) -> Member:
    if (Path(path).expanduser() / PLAN_NAME).is_file():
        raise UserError(
            f"{path} is a sweep. Name runs inside it, or repeat its command with --combine."
        )
    return Member.at(path)


def _within(run: Member) -> Iterator[Member]:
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
