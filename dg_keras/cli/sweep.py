"""Run a study: rows × unseen domains × seeds. The same command again resumes it.

    dg-keras sweep --dataset pacs --algos erm,mldg,dp --seeds 3 --out DIR
    dg-keras sweep --dataset pacs --algos erm,coral --arm 'swad={average: swad}' --out DIR

It takes train's flags. The domains of --unseen, or the schemes of --split_scheme, are taken in
turn; by default every domain is, unless the data brings its own splits (then say --unseen each).
The exit status is 1 if a run failed.
"""

import sys
from typing import Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from dg_keras.cli import common, report, train
from dg_keras.errors import UserError

_STRING, _INTEGER = absl_flags.DEFINE_string, absl_flags.DEFINE_integer
_REPEATED = absl_flags.DEFINE_multi_string
_DESIGN: dict[str, tuple[Any, str]] = {
    "algos": (absl_flags.DEFINE_list, "The methods, comma-separated, as for --algo; or all."),
    "arm": (
        _REPEATED,
        "name={key: value, ...}: a further row, with these config keys. Repeat the flag for more.",
    ),
    "vary": (
        _REPEATED,
        "key=[a, b, ...]: each row once with each value. Repeat the flag to cross more keys.",
    ),
    "seeds": (_INTEGER, "How many, counting from --seed. Default: 3."),
    "trials": (_INTEGER, "Settings to try for each method, fold and seed. The first is as given."),
    "selection": (
        _STRING,
        "Among trials: source_validation (default); leave_one_domain_out, which also adds the "
        "row `chosen`: the best of the other rows on source domains left out; or oracle, which "
        "chooses on a fifth of the test domain, and marks its rows.",
    ),
    "search": (
        _REPEATED,
        "key=range for trials to draw from: uniform(a, b), log(a, b), int(a, b), log_int(a, b) or "
        "[a, b, c]. Repeat the flag for more. Default: lr, and each method's own settings.",
    ),
}


def define(flags: FlagValues) -> None:
    for name, (define_flag, text) in _DESIGN.items():
        define_flag(name, [] if define_flag is _REPEATED else None, text, flag_values=flags)
    _STRING(
        "combine",
        None,
        "ensemble, average or both, comma-separated: further rows that combine each row's trials, "
        "and its seeds. A finished sweep trains nothing for them.",
        flag_values=flags,
    )
    _STRING("shard", "1/1", "i/n: do only the i-th of n parts of the plan.", flag_values=flags)
    report.define_contents(flags)
    train.define(flags)
    flags["out"].help = "The sweep's folder. Each run gets a run folder in it."


def run(flags: FlagValues, arguments: list[str]) -> int:
    common.require(flags, arguments, "out")
    if flags.algo and flags.algos:
        raise UserError("Give --algos or --algo, not both.")
    config = train.config_from(flags)
    asked = common.given_flags(flags, [*_DESIGN, "baseline", "combine", "shard", "pictures"])
    if flags.algo:
        asked["algos"] = flags.algo

    common.import_tensorflow()
    from dg_keras.study.sweeping import sweep

    found = sweep(config, **asked)
    print(found)
    if found.failures:
        print(
            f"{len(found.failures)} of the runs failed. The same command tries them again. The "
            "first, {}: {}".format(*next(iter(found.failures.items()))),
            file=sys.stderr,
        )
    return 1 if found.failures else 0
