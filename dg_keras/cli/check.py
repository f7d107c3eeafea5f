"""Summarise a data set and list everything that is wrong with it.

    dg-keras check --dataset DATA [--unseen DOMAINS] [--sheets DIR] [--json]

Every image is decoded, and each domain gets a contact sheet with its boxes. The exit status is 2
if a problem would stop training, and 0 if there are only warnings.
"""

import json
import sys

from absl import flags as absl_flags

from dg_keras.cli import common
from dg_keras.errors import UserError, counted


def define(flags: absl_flags.FlagValues) -> None:
    common.define_data_flags(flags)
    common.define_split_flags(flags)
    absl_flags.DEFINE_string(
        "sheets",
        None,
        "A folder for the contact sheets, or none to draw none. Default: in the cache folder.",
        flag_values=flags,
    )
    absl_flags.DEFINE_bool("json", False, "Print the result as JSON.", flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> int:
    from dg_keras.checking import check

    if arguments or not flags.dataset:
        raise UserError("Name the data as --dataset NAME or --dataset PATH.")
    summary = check(**common.given_flags(flags, [*common.DATA_FLAGS, "sheets"]))
    print(json.dumps(summary, indent=2) if flags.json else summary)
    if errors := summary.errors:
        count = counted(len(errors), "error")
        print(f"{count} would stop training. The first: {errors[0]}", file=sys.stderr)
    return 2 if errors else 0
