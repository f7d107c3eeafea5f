"""Score a finished run, or anyone's predictions, domain by domain.

dg-keras evaluate --run DIR [--dataset D] [--split test] [--draw DIR] [--json]
dg-keras evaluate --dataset D --predictions FILE.csv [--count_threshold T] [--draw DIR] [--json]
"""

import json
from pathlib import Path

from absl import flags as absl_flags
from absl.flags import FlagValues

from dg_keras.cli import common
from dg_keras.config.keys import Config
from dg_keras.errors import UserError


def define(flags: FlagValues) -> None:
    common.define_run_flag(flags)
    absl_flags.DEFINE_string(
        "predictions", None, "A CSV of predictions to score. Needs no images.", flag_values=flags
    )
    common.define_data_flags(flags)
    common.define_split_flags(flags)
    absl_flags.DEFINE_string(
        "split",
        None,
        "The split to score. Default: all but train for a run, and test for predictions.",
        flag_values=flags,
    )
    absl_flags.DEFINE_integer(
        "seed", None, "With --predictions: the seed of the validation split.", flag_values=flags
    )
    absl_flags.DEFINE_float(
        "count_threshold",
        None,
        "With --predictions: boxes that score above it are counted. Default: 0.5.",
        lower_bound=0,
        upper_bound=1,
        flag_values=flags,
    )
    absl_flags.DEFINE_string(
        "draw",
        None,
        "A folder for a gallery of truth against prediction, worst first.",
        flag_values=flags,
    )
    absl_flags.DEFINE_bool("json", False, "Print the shape of results.json.", flag_values=flags)


def run(flags: FlagValues, arguments: list[str]) -> int:
    common.require(flags, arguments, *(["dataset"] if flags.predictions else []))
    if bool(flags.run) == bool(flags.predictions):
        raise UserError("Give either --run DIR, or --dataset D with --predictions FILE.csv.")
    if flags.run and (extra := list(common.given_flags(flags, ["seed", "count_threshold"]))):
        raise UserError(f"--{extra[0]} goes with --predictions: a run has its own.")
    given = common.given_flags(flags, [*common.DATA_FLAGS, "seed"])
    draw = Path(flags.draw).expanduser() if flags.draw else None
    if flags.predictions:
        from dg_keras.evaluation import score_file

        file = Path(flags.predictions)
        outcome = score_file(Config(**given), file, flags.split, flags.count_threshold, draw)
    else:
        outcome = common.finished_run(flags).evaluate(split=flags.split, draw=draw, **given)
    print(json.dumps(outcome, indent=1) if flags.json else outcome.table())
    return 0
