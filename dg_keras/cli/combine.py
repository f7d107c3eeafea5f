"""Make one run of several finished ones: an ensemble, or the average of their weights.

    dg-keras combine RUN RUN [RUN ...] [--how ensemble|average] --out DIR

The runs must share their data, their unseen domain and their classes. Nothing is trained.
"""

import json

from absl import flags as absl_flags

from dg_keras.cli import common


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_string(
        "how",
        None,
        "ensemble (default): the mean of classifiers' probabilities. average: the mean of the "
        "weights, for linear heads, or for runs that share a seed or an --init_from.",
        flag_values=flags,
    )
    absl_flags.DEFINE_string("out", None, "A new folder for the combined run.", flag_values=flags)
    absl_flags.DEFINE_string(
        "dataset", None, "Where the runs' data is now, if it has moved.", flag_values=flags
    )
    absl_flags.DEFINE_bool("json", False, "Print its results.json.", flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> int:
    common.require(flags, [], "out")
    common.import_tensorflow()
    from dg_keras.study.combining import combine

    results = combine(arguments, how=flags.how, out=flags.out, dataset=flags.dataset)
    lines = [results.table(), *results["combination"]["notes"], f"The run is in {results['run']}"]
    print(json.dumps(results, indent=1) if flags.json else "\n\n".join(lines))
    return 0
