"""`dg.sweep`: plan a study, run it, combine its runs, and report it."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tqdm.contrib.logging import logging_redirect_tqdm

from dg_keras.backend.startup import require_tensorflow
from dg_keras.backend.units import Workers
from dg_keras.config import trust
from dg_keras.config.keys import Config, ConfigLike
from dg_keras.data.dataset import DomainDataset
from dg_keras.runs.run_data import LoadedData
from dg_keras.study.combining import combine_sweep, require_something_to_combine, ways_in
from dg_keras.study.naming import flatten, with_values
from dg_keras.study.outcome import read_outcome
from dg_keras.study.plan_file import folder_of, parse_shard
from dg_keras.study.records import StudyData
from dg_keras.study.reporting import Report, report_lock, require_room_for_report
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
    cluster: Any = None,
    pictures: bool = True,
    trust_code: bool = False,
    **keys: Any,
) -> Report:
    """Compare methods or settings: train each on every unseen domain and seed, and report them.

    The same call resumes or extends the study. A run that fails does not stop the others: its
    reason is in the report's `failures`.

    Args:
        config: the runs' config, as `train` takes it. Its `out` is the study's folder, by default
            `runs/DATASET-sweep`.
        algos: a row for each: built-in names, `FILE.py:Class`, or `Algorithm` classes.
        seeds: how many; by default 3.
        arm: further rows, as `{"swad": {"average": "swad"}}`.
        vary: values to cross every row with, as `{"backbone": ["resnet18", "resnet50"]}`.
        baseline: the row that the others are compared with; by default ERM's.
        trials: how many settings a random search tries in each row, fold and seed.
        search: the ranges that trials draw from, as `{"lr": "log(1e-4, 1e-2)"}`.
        selection: `"leave_one_domain_out"` chooses so among trials, and among the rows.
            `"oracle"` chooses among trials on a fifth of the test domain, and marks its rows.
        combine: `"ensemble"`, `"average"` or both, for rows that combine trials and seeds.
        shard: `"i/n"` does only the i-th of n parts.
        cluster: a Dask scheduler's address, or a `Client`, whose workers train the runs.
        pictures: whether report.html may show images of the data.
        trust_code: run the Python files that stored runs name, though someone else trained them.
        keys: config keys over those of `config`, such as `out` and `unseen`.

    Example:
        >>> import dg_keras as dg
        >>> config = {"dataset": "shapes", "unseen": "sketch", "steps": 2}
        >>> study = dg.sweep(config, algos=["erm", "dp"], seeds=1, out="study")
        >>> study.verdict
        'In accuracy on the unseen sketch, there is no verdict on dp (...) against ERM (one seed).'
    """
    require_tensorflow()
    given = Config(**with_values(Config.of(config or {}).given(), flatten(keys)))
    design = {"algos": algos, "seeds": seeds, "arm": arm, "vary": vary, "baseline": baseline}
    design |= {"trials": trials, "search": search, "selection": selection}
    asked = {key: value for key, value in design.items() if value is not None}
    part, ways = parse_shard(shard), ways_in(combine or ())

    from dg_keras.study.planner import plan_sweep  # These need TensorFlow.
    from dg_keras.study.runner import Runner

    loaded = LoadedData()
    with trust.granted(trust_code):
        with _each_message_once(), Workers(cluster) as workers:
            plan = plan_sweep(given, asked, loaded).model_copy(update={"combine": ways})
            source = resolve(given)
            folder = folder_of(source, plan.dataset)
            runner = Runner(plan, folder, loaded)
            require_something_to_combine(plan, runner.dataset.task)
            require_room_for_report(folder, source)
            failures = runner.run(part, workers)

        def data_of(run: Config) -> DomainDataset:
            return loaded.dataset(source.replace(split_scheme=run.split_scheme))

        with report_lock(folder):
            failures |= combine_sweep(folder, source, loaded)
            found = Report(read_outcome(folder, data=StudyData(data_of)), folder)
            found.write(folder, pictures=pictures, set_aside=True)
    found.failures = failures
    return found


@contextmanager
def _each_message_once() -> Iterator[None]:
    """Keep every run from repeating the same notes. Loggers and handlers end as they began."""
    ours = logging.getLogger("dg_keras")
    with ExitStack() as undo:
        if any(getattr(handler, "stream", None) is sys.stderr for handler in ours.handlers):
            undo.enter_context(logging_redirect_tqdm([ours]))  # Above the bars, not across them.
        handlers = [*ours.handlers, *logging.root.handlers, logging.lastResort]
        for place in filter(None, [*handlers, logging.getLogger("tensorflow")]):
            is_new = partial(_is_new, set())
            place.addFilter(is_new)
            undo.callback(place.removeFilter, is_new)
        yield


def _is_new(seen: set[str], record: logging.LogRecord) -> bool:
    if record.name == "tensorflow":  # It takes each run's graphs for one that is traced again.
        return "triggered tf.function retracing" not in record.getMessage()
    if record.name.partition(".")[0] != "dg_keras":
        return True
    message = record.getMessage()
    is_new = message not in seen and not message.startswith("Run folder:")
    seen.add(message)
    return is_new
