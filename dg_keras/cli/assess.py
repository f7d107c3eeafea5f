"""Say whether to trust a finished run on a new site's images, and correct it by hand checks.

dg-keras assess --run DIR --images PATH --out DIR [--json]
dg-keras assess --run DIR --images PATH --out DIR --checked DIR/to_check.csv
dg-keras assess --run DIR --images PATH --out DIR --side_csv PLOTS.csv --total_by plot
"""

import json

from absl import flags as absl_flags
from absl.flags import FlagValues

from dg_keras.cli import common

_OPTIONS = (
    "out",
    "checked",
    "side_csv",
    "total_by",
    "margin",
    "seed",
    "threshold",
    "dataset",
    "neighbours",
)


def define(flags: FlagValues) -> None:
    common.define_run_flag(flags)
    for name, text in {
        "images": "An image or orthomosaic, or a folder that is searched to any depth.",
        "out": "The folder for assessment.html and its tables.",
        "checked": "The to_check.csv of an earlier assessment, filled in by hand.",
        "side_csv": "A table with a row per image, and columns such as plot and area_m2.",
        "dataset": "Where the training data is now, for --neighbours or a run with no reference.",
    }.items():
        absl_flags.DEFINE_string(name, None, text, flag_values=flags)
    common.define_reading_flags(flags, common.READING_FLAGS)
    absl_flags.DEFINE_list(
        "total_by",
        [],
        "Columns of --side_csv, comma-separated. Each group gets its own estimate.",
        flag_values=flags,
    )
    for name, text in {
        "margin": "The interval's half-width to aim for, as a share. Default: 0.05.",
        "threshold": "Boxes that score above it are counted. Default: the run's own.",
    }.items():
        absl_flags.DEFINE_float(name, None, text, flag_values=flags)
    absl_flags.DEFINE_integer("seed", 0, "Of the sample in to_check.csv.", flag_values=flags)
    absl_flags.DEFINE_bool(
        "neighbours",
        False,
        "Put the nearest training images on the page, which then shows them to whoever gets it.",
        flag_values=flags,
    )
    absl_flags.DEFINE_bool("json", False, "Print the assessment as JSON.", flag_values=flags)


def run(flags: FlagValues, arguments: list[str]) -> int:
    common.require(flags, arguments, "run", "images", "out", *["side_csv"] * bool(flags.total_by))
    from dg_keras.predict.predicting import BrokenImages
    from dg_keras.run import Run

    # Images that were assessed before need no model, and so no wait for TensorFlow.
    run, broken = Run(flags.run, before_model=common.import_tensorflow), None
    try:
        assessment = run.assess(
            flags.images, **common.given_flags(flags, [*_OPTIONS, *common.READING_FLAGS])
        )
    except BrokenImages as error:
        assessment, broken = error.assessment, error
    if flags.json:
        print(json.dumps(assessment, indent=1))
    else:
        print(assessment)
        for kind, path in assessment.files.items():
            print(f"Wrote the {kind} to {path}")
    if broken:
        raise broken
    return 0
