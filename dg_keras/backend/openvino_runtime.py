"""Run OpenVINO without its telemetry. No other module may import the package."""

import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras.backend.startup import processor_flags

CONVERTER = "openvino.tools.ovc"
"""The one part that reports its use, which it does as it is imported."""
PRECISIONS = {"float32": "f32", "bf16": "bf16"}


def is_usable() -> bool:
    """Tell whether OpenVINO serves here: on x86-64 Linux without a GPU, unless turned off."""
    return (
        os.environ.get("DG_KERAS_OPENVINO") != "0"
        and "avx2" in processor_flags()
        and not tf.config.get_visible_devices("GPU")
        and importlib.util.find_spec("openvino") is not None
    )


@cache
def openvino() -> ModuleType:
    """Import the package without its converter, which it treats as optional."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[CONVERTER] = None  # type: ignore[assignment]
    try:
        import openvino as package
    finally:
        del sys.modules[CONVERTER]
    vars(package)["__getattr__"] = _late_converter
    return package


def _late_converter(name: str) -> Any:
    """Import the converter late, for a user's program that goes on to convert a model itself."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(CONVERTER).convert_model


def compiled(model: Any, precision: str) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Compile a model of one input into a function, on as many threads as TensorFlow has."""
    options = {"INFERENCE_PRECISION_HINT": PRECISIONS[precision], "ENABLE_CPU_PINNING": False}
    asked = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    if not threads and asked.isdigit():
        threads = int(asked)
    if threads:
        options["INFERENCE_NUM_THREADS"] = threads
    request = openvino().Core().compile_model(model, "CPU", options).create_infer_request()
    in_use = threading.Lock()

    def run(inputs: np.ndarray) -> list[np.ndarray]:
        with in_use:
            return list(request.infer(inputs, share_inputs=True).to_tuple())

    return run
