"""Write a finished run's model as a SavedModel, or as one ONNX or LiteRT file.

dg-keras export --run DIR [--format saved_model|onnx|litert] [--out PATH]

An ONNX or LiteRT file needs no TensorFlow. It is checked against the run before it is written, and
PATH.json beside it says how to feed it.
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from dg_keras.cli import common

_FLAGS = {
    "out": "Where to write it. Default: saved_model, model.onnx or model.tflite in the run.",
    "quantise": "int8 or float16: store an ONNX or LiteRT file's weights in fewer bits.",
    "images": "An image or a folder to check an ONNX or LiteRT file on. Default: the run's data.",
}


def define(flags: FlagValues) -> None:
    common.define_run_flag(flags)
    absl_flags.DEFINE_string(
        "format", "saved_model", "saved_model, onnx or litert.", flag_values=flags
    )
    for name, text in _FLAGS.items():
        absl_flags.DEFINE_string(name, None, text, flag_values=flags)
    absl_flags.DEFINE_integer(
        "max_detections",
        None,
        "The most objects that an ONNX or LiteRT file can count in one input. Beyond it, its "
        "count is -1. Default: the run's.",
        flag_values=flags,
    )


def run(flags: FlagValues, arguments: list[str]) -> int:
    from dg_keras.run import Run

    common.require(flags, arguments, "run")
    finished = Run(flags.run, before_model=common.import_tensorflow)
    print(finished.export(flags.format, **common.given_flags(flags, [*_FLAGS, "max_detections"])))
    return 0
