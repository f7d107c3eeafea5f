"""Train a model. The same command again resumes it.

dg-keras train --algo mldg --unseen sketch
dg-keras train --algo dp --detector fcos --dataset boxes.csv --unseen farm_3
"""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from dg_keras.cli import common
from dg_keras.config import presets
from dg_keras.config.keys import ALGORITHM_NAMES, RUN, Config, merged, nested
from dg_keras.config.value_types import read_descriptions
from dg_keras.data.io import yaml_files
from dg_keras.errors import UserError
from dg_keras.training.request import resolve

_STRING, _INTEGER = absl_flags.DEFINE_string, absl_flags.DEFINE_integer
_KEYS: dict[str, tuple[Any, str]] = {
    "algo": (_STRING, f"{', '.join(ALGORITHM_NAMES)}, or FILE.py:Class. Default: erm."),
    "backbone": (
        _STRING,
        "small_cnn, resnet18, resnet50, dinov2_small, dinov2_base, siglip_base, alexnet, "
        "hf://OWNER/NAME, the folder of such a model, or FILE.keras.",
    ),
    "descriptions": (_STRING, "For --config best, a YAML file of `class: description` lines."),
    "detector": (_STRING, "fcos, faster_rcnn, retinanet, yolov8 or FILE.py:Class."),
    "tile": (absl_flags.DEFINE_bool, "Keep large images at their own scale, in tiles."),
    "init_from": (_STRING, "A finished run whose model this one starts from."),
    "steps": (_INTEGER, "The length of the run. A larger one extends a finished run."),
    "epochs": (_INTEGER, "Its length in passes over the training examples."),
    "batch_size": (_INTEGER, "The total over domains and devices."),
    "lr": (absl_flags.DEFINE_float, "The learning rate."),
    "image_size": (_INTEGER, "The side of the square that the network sees, in pixels."),
    "seed": (_INTEGER, "Decides the validation split, the first weights and every random draw."),
    "devices": (_INTEGER, "How many to train on. Default: all GPUs. With none, logical CPUs."),
    "out": (_STRING, "The run folder. Default: runs/DATASET-ALGO-UNSEEN-SEED."),
}


def define(flags: FlagValues) -> None:
    common.define_data_flags(flags)
    common.define_split_flags(flags)
    names = ", ".join(presets.preset_names())
    _STRING("config", None, f"A YAML file, or a preset: {names}.", flag_values=flags)
    for name, (define_flag, text) in _KEYS.items():
        define_flag(name, None, text, flag_values=flags)
    absl_flags.DEFINE_multi_string(
        "set",
        [],
        "key=value for any config key, or any setting of the algorithm or detector, such as "
        "precision=bf16 or alpha=0.1. Repeat the flag for more.",
        flag_values=flags,
    )


def run(flags: FlagValues, arguments: list[str]) -> int:
    common.require(flags, arguments)
    config = config_from(flags)
    common.import_tensorflow()
    from dg_keras.training.trainer import train

    outcome = train(config)
    if "splits" in outcome:
        board = shlex.quote(str(Path(outcome["run"], "tensorboard")))
        print(outcome.table())
        print(f"\nRun folder:  {outcome['run']}\nTensorBoard: {_tensorboard()} --logdir {board}")
    return 0


def config_from(flags: FlagValues) -> Config:
    values = common.given_flags(flags, [*common.DATA_FLAGS, *_KEYS])
    # A flag is the run's own key, even where a method has a setting of its name.
    values["settings"] = {RUN: dict.fromkeys(values)}
    if flags.descriptions:  # Now, so that --set can add to them.
        values["descriptions"] = read_descriptions(flags.descriptions)
    if flags.config:
        values["preset"] = flags.config
    for assignment in flags.set:
        values = merged(values, _parsed(assignment))
    config = Config(**values)
    resolve(config)  # Most mistakes show here, before TensorFlow's slow import.
    return config


def _parsed(assignment: str) -> dict[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise UserError(f"--set takes key=value, not {assignment!r}.")
    return nested(key.strip(), yaml_files.parse(text, f"--set {assignment}"))


def _tensorboard() -> str:
    """`make demo` runs in an environment that is not activated, so not on the PATH."""
    beside = Path(sys.executable).with_name("tensorboard")
    on_path = shutil.which("tensorboard") == str(beside)
    return shlex.quote(str(beside)) if beside.exists() and not on_path else "tensorboard"
