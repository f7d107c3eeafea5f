"""Flags that several commands share."""

import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from dg_keras.errors import UserError

if TYPE_CHECKING:
    from dg_keras.run import Run

BAND_FLAGS = {
    "bands": "The bands of a TIFF that serve as red, green and blue, such as 3,2,1. A run "
    "remembers them.",
    "value_range": "The values that serve as black and white in images of more than 8 bits, such "
    "as 0,10000. A run remembers them.",
}
READING_FLAGS = {
    **BAND_FLAGS,
    "training_pixel_size": "The metres of ground that a pixel of the training images covers, such "
    "as 0.0005. It sets an orthomosaic's scale. Default: the run's own, if it knows.",
    "scale": "Resize images by this factor, and read them by windows. With auto, GeoTIFFs are "
    "resized by their pixel size over that of training.",
}
_SOURCE_FLAGS = {
    "dataset": "pacs, gwhd, shapes, shapes_boxes, vlcs, office_home, terra_incognita, domain_net, "
    "office_caltech, camelyon17, iwildcam, spurious, tfds:NAME, FILE.py:function, or a path to a "
    "folder, zip or annotation file. Repeat the flag to join data sets.",
    "data_dir": "The folder that holds named data sets. Default: $DG_KERAS_DATA, then the cache "
    "folder.",
    "split_scheme": "One of the data set's own split schemes; or, for any data, mixed-to-test or "
    "official_with_subsampled_test.",
    "side_csv": "A table with a row per image, such as image,site,date,plot.",
    "domain_pattern": "A regular expression that finds the domain in an image's path or name, "
    "such as '^([^_]+)_'.",
    "domain_field": "The fields of the annotation or the side CSV that give the domain, such as "
    "site,date.",
    "group_pattern": "As --domain_pattern, for the groups that no split divides.",
    "group_field": "As --domain_field, for those groups, such as site,plot.",
    **BAND_FLAGS,
}
DATA_FLAGS = (*_SOURCE_FLAGS, "unseen", "val_domains")


def define_data_flags(flags: FlagValues) -> None:
    for name, text in _SOURCE_FLAGS.items():
        absl_flags.DEFINE_string(name, None, text, flag_values=flags)


def define_split_flags(flags: FlagValues) -> None:
    absl_flags.DEFINE_list(
        "unseen",
        None,
        "Test domains, comma-separated, in place of the data's own splits; none trains on all.",
        flag_values=flags,
    )
    absl_flags.DEFINE_list(
        "val_domains", None, "Whole domains to validate on, comma-separated.", flag_values=flags
    )


def define_reading_flags(flags: FlagValues, names: Iterable[str]) -> None:
    for name in names:
        absl_flags.DEFINE_string(name, None, READING_FLAGS[name], flag_values=flags)


def define_run_flag(flags: FlagValues) -> None:
    absl_flags.DEFINE_string("run", None, "A finished run's folder.", flag_values=flags)


def given_flags(flags: FlagValues, names: Iterable[str]) -> dict[str, Any]:
    return {name: flags[name].value for name in names if flags[name].value is not None}


def require(flags: FlagValues, arguments: list[str], *names: str) -> None:
    """Refuse stray arguments, and the absence of any of the flags `names`."""
    if arguments:
        raise UserError(
            f"Unexpected argument {arguments[0]!r}. Each value follows its flag, and lists are "
            "separated by commas."
        )
    if absent := [f"--{name}" for name in names if not flags[name].value]:
        raise UserError(f"This command needs {' and '.join(absent)}.")


def import_tensorflow() -> None:
    """Its libraries print start-up notices before they read their own log level."""
    if "tensorflow" in sys.modules or os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3":
        return
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            importlib.import_module("tensorflow").config.list_physical_devices()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def finished_run(flags: FlagValues) -> "Run":
    """That of --run, checked before TensorFlow's slow import, which follows."""
    from dg_keras.run import Run

    run = Run(flags.run)
    import_tensorflow()
    return run
