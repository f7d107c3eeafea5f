"""Studies from Python: what `dg-keras sweep` and `dg-keras report` wrap."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import filelock

from dg_keras.backend.keras_backend import require_tensorflow
from dg_keras.errors import UserError
from dg_keras.report.outcome import read_outcome
from dg_keras.report.writing import Report, require_room
from dg_keras.runs.loaded_data import LoadedData
from dg_keras.settings import presets, trust
from dg_keras.settings.config import Config, ConfigLike
from dg_keras.sweep.combining.members import ways_in
from dg_keras.sweep.config_keys import flat, with_values
from dg_keras.sweep.plan_file import PLAN_NAME
from dg_keras.sweep.shards import parse_shard

_REPORT_LOCK = ".report.lock"
Folder = str | Path
Assignments = Mapping[str, Any] | Sequence[str] | str
"""A mapping, or the flag's own `name=value` texts."""


def sweep(
    config: ConfigLike | None = None,
    *,
    algos: str | type | Sequence[str | type] | None = None,
    seeds: int | None = None,
    arm: Assignments | None = None,
    vary: Assignments | None = None,
    baseline: str | None = None,
    trials: int | None = None,
    search: Assignments | None = None,
    selection: str | None = None,
    combine: str | Sequence[str] = (),
    shard: str = "1/1",
    pictures: bool = True,
    trust_code: bool = False,
    **keys: Any,
) -> Report:
    """Do what `dg-keras sweep` does: start, resume or extend a study, and report it.

    A run that fails does not stop the others: see the result's `failures`.

    Args:
        config: as `train` takes it. Its `out` is the study's folder, by default
            `runs/DATASET-sweep`.
        algos: a row for each: built-in names, `FILE.py:Class`, or `Algorithm` classes.
        seeds: how many; by default 3.
        arm: further rows, as `{"swad": {"average": "swad"}}`.
        vary: values to cross every row with, as `{"backbone": ["resnet18", "resnet50"]}`.
        baseline: the row that the others are compared with; by default ERM's.
        trials, search: a random search, as `8` and `{"lr": "log(1e-4, 1e-2)"}`.
        selection: `"leave_one_domain_out"` chooses so among trials, and among the rows.
            `"oracle"` chooses among trials on a fifth of the test domain, and marks its rows.
        combine: `"ensemble"`, `"average"` or both, for rows that combine trials and seeds.
        shard: `"i/n"` does only the i-th of n parts.
        pictures: whether report.html may show images of the data.
        trust_code: run the Python files that stored runs name, though someone else trained them.
        keys: config keys over those of `config`, such as `out` and `unseen`.
    """
    require_tensorflow()
    given = Config(**with_values(Config.of(config or {}).given(), flat(keys)))
    design = {"algos": algos, "seeds": seeds, "arm": arm, "vary": vary, "baseline": baseline}
    design |= {"trials": trials, "search": search, "selection": selection}
    part, ways = parse_shard(shard), ways_in(combine or ())

    # These need TensorFlow, and `report` must not.
    from dg_keras.sweep.combining.of_sweep import combine_sweep, require_something_to_combine
    from dg_keras.sweep.planning import keeping_its_default, plan_sweep
    from dg_keras.sweep.runner import run_sweep
    from dg_keras.sweep.terse_logging import each_message_once

    loaded = LoadedData()
    with trust.granted(trust_code), each_message_once():
        asked = {key: value for key, value in design.items() if value is not None}
        plan, source = plan_sweep(given, asked, loaded), presets.resolve(given)
        default = Path("runs", re.sub(r"[^\w.+-]", "_", plan.dataset) + "-sweep")
        folder = Path(source.out or default).expanduser()
        plan = keeping_its_default(plan, folder, loaded).model_copy(update={"combine": ways})
        require_something_to_combine(plan, source, loaded)
        require_room(folder, source)
        failures = run_sweep(plan, folder, loaded, part)
    # Else a shard that read the folder early could write over a later one's whole report.
    with trust.granted(trust_code), filelock.FileLock(folder / _REPORT_LOCK):
        failures |= combine_sweep(folder, source, loaded)
        outcome = read_outcome(
            folder, opener=lambda run: loaded.dataset(source.replace(split_scheme=run.split_scheme))
        )
        found = Report(outcome, folder)
        found.write(folder, pictures=pictures, set_aside=True)
    found.failures = failures
    return found


def report(
    folder: Folder | Iterable[Folder],
    *more: Folder,
    out: Folder | None = None,
    baseline: str | None = None,
    pictures: bool = True,
    trust_code: bool = False,
) -> Report:
    """Do what `dg-keras report` does. Needs no TensorFlow.

    Args:
        folder, more: each a sweep's folder, finished or not, or any folder of run folders.
        out: where to write the files. By default into a lone folder, and nowhere for several.
        baseline: the row that the others are compared with; by default the sweep's, or ERM's.
        pictures: whether report.html may show images of the data.
        trust_code: run the Python files that the runs name, though someone else trained them.
    """
    folders = [*([folder] if isinstance(folder, Folder) else folder), *more]
    if not folders or "" in folders:
        raise UserError("Name a folder: a sweep's, or one that holds runs.")
    paths = [Path(each).expanduser() for each in folders]
    home = paths[0] if len(paths) == 1 else None
    lock: AbstractContextManager[Any] = nullcontext()
    if home and not out and (home / PLAN_NAME).is_file():
        lock = filelock.FileLock(home / _REPORT_LOCK)  # A shard that ends meanwhile must wait.
    with trust.granted(trust_code), lock:
        found = Report(read_outcome(*paths, baseline=baseline), home)
        if target := out or home:
            found.write(target, pictures=pictures)
    return found
