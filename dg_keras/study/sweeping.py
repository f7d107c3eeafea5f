"""Studies from Python: what `dg-keras sweep` and `dg-keras report` wrap."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
from tqdm.contrib.logging import logging_redirect_tqdm

from dg_keras.backend.startup import require_tensorflow
from dg_keras.config import trust
from dg_keras.config.keys import Config, ConfigLike
from dg_keras.runs.run_data import LoadedData
from dg_keras.study.members import ways_in
from dg_keras.study.naming import flat, with_values
from dg_keras.study.outcome import read_outcome
from dg_keras.study.plan_file import parse_shard
from dg_keras.study.reporting import _REPORT_LOCK, Report, require_room
from dg_keras.training.request import resolve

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
    from dg_keras.study.combining import combine_sweep, require_something_to_combine
    from dg_keras.study.planner import keeping_its_default, plan_sweep
    from dg_keras.study.runner import run_sweep

    loaded = LoadedData()
    with trust.granted(trust_code), each_message_once():
        asked = {key: value for key, value in design.items() if value is not None}
        plan, source = plan_sweep(given, asked, loaded), resolve(given)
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


# SEAM Every run of a sweep would repeat the same notes on the data.


Filter = Callable[[logging.LogRecord], bool]


@contextmanager
def each_message_once() -> Iterator[None]:
    """Of this package's messages. Loggers and handlers end as they began."""
    ours = logging.getLogger("dg_keras")
    with ExitStack() as undo:

        def add(place: logging.Filterer, test: Filter) -> None:
            place.addFilter(test)
            undo.callback(place.removeFilter, test)

        if any(getattr(handler, "stream", None) is sys.stderr for handler in ours.handlers):
            undo.enter_context(logging_redirect_tqdm([ours]))  # Above the bars, not across them.
        for handler in filter(None, [*ours.handlers, *logging.root.handlers, logging.lastResort]):
            add(handler, _first_times())
        add(logging.getLogger("tensorflow"), _is_not_about_retracing)
        yield


def _first_times() -> Filter:
    seen = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.name.partition(".")[0] != "dg_keras":
            return True
        message = record.getMessage()
        fresh = message not in seen and not message.startswith("Run folder:")
        seen.add(message)
        return fresh

    return is_new


def _is_not_about_retracing(record: logging.LogRecord) -> bool:
    """TensorFlow takes each run's own graphs for one function traced again and again."""
    return "triggered tf.function retracing" not in record.getMessage()
