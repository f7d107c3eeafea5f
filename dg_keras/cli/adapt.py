"""Fit a finished run to a new site, from a few labels, as a new run.

dg-keras adapt --run DIR --dataset LABELLED --out DIR
dg-keras adapt --run DIR --images PATH --dataset to_check.csv --out DIR
dg-keras adapt --run DIR --images PATH --out DIR
"""

import json

from absl import flags as absl_flags
from absl.flags import FlagValues

from dg_keras.cli import common


def define(flags: FlagValues) -> None:
    common.define_run_flag(flags)
    for name, text in {
        "images": "A folder of the site's images, which need no labels.",
        "dataset": "Five or more of its images with boxes or classes, in any format that train "
        "reads; or a table of image_name with count or label. Repeat the flag to join several.",
        "out": "A new folder for the adapted run.",
    }.items():
        absl_flags.DEFINE_string(name, None, text, flag_values=flags)
    common.define_reading_flags(flags, common.BAND_FLAGS)
    absl_flags.DEFINE_integer(
        "seed", 0, "Decides the folds, the batches and what is replayed.", flag_values=flags
    )
    absl_flags.DEFINE_bool(
        "score",
        None,
        "Score the new model on the run's own val and test splits. Default: if that is quick.",
        flag_values=flags,
    )
    absl_flags.DEFINE_bool("json", False, "Print the new run's results.json.", flag_values=flags)


def run(flags: FlagValues, arguments: list[str]) -> int:
    common.require(flags, arguments, "run", "out")
    finished = common.finished_run(flags)
    from dg_keras.adapt.adapting import adapt

    given = common.given_flags(
        flags, ["images", "dataset", "out", "seed", "score", *common.BAND_FLAGS]
    )
    results = adapt(finished, **given)
    written = f"{results.table()}\n\nThe adapted run is in {results['run']}"
    print(json.dumps(results, indent=1) if flags.json else written)
    return 0
