"""Compute the frozen stages of a plain transformer with OpenVINO, in TensorFlow's place.

It is used only in functions that `Engine.applied` wraps, so a network itself, and whatever is
trained or exported from it, stays a plain graph. No other module may import the package, which is
kept from its telemetry.
"""

import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
import tensorflow as tf
from scipy import sparse

from dg_keras.backend.devices import computes_in_bfloat16
from dg_keras.backend.startup import processor_flags
from dg_keras.networks.backbones.backbone import bicubic_matrix
from dg_keras.networks.backbones.engine_graph import FloatGraph, Int8Graph
from dg_keras.networks.backbones.frozen_stages import FrozenStages
from dg_keras.tensors import Tensor

log = logging.getLogger(__name__)
CONVERTER = "openvino.tools.ovc"  # The one part with telemetry, which its import sends.
TOKENS_PER_CALL = 1100  # Enough to repay reading the weights, and few enough for the CPU's caches.
MOST_IMAGES_PER_CALL = 4
current_engine: ContextVar["Engine | None"] = ContextVar("engine", default=None)


@dataclass(frozen=True)
class Engine:
    """OpenVINO, in `float32`, `bf16` or `int8`."""

    precision: str = "float32"

    @classmethod
    def nearest(cls, precision: str) -> Self | None:
        """Choose this machine's engine for a precision. None stands for TensorFlow, in float32."""
        if not cls(precision).has_precision_here:
            log.warning(
                "Warning: the frozen stages are computed in float32, since %s needs OpenVINO, on "
                "x86-64 Linux without a GPU%s.",
                precision,
                ", and a processor with AVX-512 BF16" if precision == "bf16" else "",
            )
            precision = "float32"
        return cls(precision) if _is_usable() else None

    @classmethod
    def rounding(cls) -> list[Self]:
        """List this machine's engines that are faster than float32, from the fastest."""
        precisions = ["int8", "bf16"] if computes_in_bfloat16() else ["int8"]
        return [cls(precision) for precision in precisions] if _is_usable() else []

    @classmethod
    def named(cls, name: str | None) -> Self | None:
        """Choose the engine that is `nearest` to the one whose `name` a run recorded."""
        return cls.nearest(cls.exactly(name).precision) if name else None

    @classmethod
    def exactly(cls, name: str) -> Self:
        """Give the engine of a `name`, whether or not this machine has it."""
        return cls(name.removeprefix("openvino-"))

    @property
    def has_precision_here(self) -> bool:
        """Whether this machine can compute in its precision. TensorFlow serves for float32."""
        return self.precision == "float32" or self in self.rounding()

    @property
    def name(self) -> str:
        return f"openvino-{self.precision}"

    def folders_in(self, entry: Path) -> list[Path]:
        """List where in a cache's entry to look, in turn. Only the first is written to.

        What TensorFlow has computed lies in the entry itself, and serves as float32.
        """
        return [entry / self.name, entry] if self.precision == "float32" else [entry / self.name]

    def applied(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function for `tf.function`. It keeps the frozen weights found while tracing."""

        def within(*arguments: Any) -> Any:
            token = current_engine.set(self)
            try:
                return function(*arguments)
            finally:
                current_engine.reset(token)

        # TensorFlow counts retracing by a function's code, which all of these would share.
        return partial(within)

    def outputs(self, stages: FrozenStages, images: Tensor) -> list[Tensor]:
        """Compute the outputs of `FloatGraph.model` for a batch of any size."""
        most = min(MOST_IMAGES_PER_CALL, images.shape[0] or MOST_IMAGES_PER_CALL)
        count = int(np.clip(TOKENS_PER_CALL // len(stages.offsets), 1, most))
        resize, shapes = _resizing(images.shape[1:3], stages.resized), stages.output_shapes
        group_shape = (count, *stages.resized, 3)
        # Not before it is needed: a run may find all its maps in the cache.
        run = cache(lambda: _compiled(stages, count, self.precision))

        def in_groups(pixels: np.ndarray) -> list[np.ndarray]:
            results = [np.empty((len(pixels), *shape), np.float32) for shape in shapes]
            for start in range(0, len(pixels), count):
                # Always filled up, so that an image's rounding never depends on the others.
                group, own = np.zeros(group_shape, np.float32), pixels[start : start + count]
                for at, image in enumerate(own):
                    group[at] = resize(image)
                for result, rows in zip(results, run()(group), strict=True):
                    result[start : start + count] = rows[: len(own)]
            return results

        pixels = tf.cast(images, tf.float32)
        found = tf.nest.flatten(tf.numpy_function(in_groups, [pixels], [tf.float32] * len(shapes)))
        for part, shape in zip(found, shapes, strict=True):
            part.set_shape((images.shape[0], *shape))
        return found


def _is_usable() -> bool:
    """Tell whether OpenVINO serves here: on x86-64 Linux without a GPU, unless turned off."""
    return (
        os.environ.get("DG_KERAS_OPENVINO") != "0"
        and "avx2" in processor_flags()
        and not tf.config.get_visible_devices("GPU")
        and importlib.util.find_spec("openvino") is not None
    )


@cache
def _openvino() -> ModuleType:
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


def _compiled(
    stages: FrozenStages, count: int, precision: str
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Compile a function of `count` images, on as many threads as TensorFlow has."""
    model = (Int8Graph if precision == "int8" else FloatGraph)(_openvino()).model(stages, count)
    floats = "bf16" if precision == "bf16" else "f32"
    options = {"INFERENCE_PRECISION_HINT": floats, "ENABLE_CPU_PINNING": False}
    asked = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    if not threads and asked.isdigit():
        threads = int(asked)
    if threads:
        options["INFERENCE_NUM_THREADS"] = threads
    request = _openvino().Core().compile_model(model, "CPU", options).create_infer_request()
    in_use = threading.Lock()

    def run(inputs: np.ndarray) -> list[np.ndarray]:
        with in_use:
            return list(request.infer(inputs, share_inputs=True).to_tuple())

    return run


def _resizing(before: Sequence[int], after: Sequence[int]) -> Callable[[np.ndarray], np.ndarray]:
    """Make a function that does what `resampled` does, but skips its matrices' zeros."""
    if tuple(before) == tuple(after):
        return lambda image: image
    down, across = (
        sparse.csr_array(bicubic_matrix(*sides, antialias=True), dtype=np.float32)
        for sides in zip(before, after, strict=True)
    )
    across = sparse.kron(across, np.eye(3, dtype=np.float32), "csr")
    across.eliminate_zeros()
    return lambda image: (down @ image.reshape(len(image), -1) @ across.T).reshape(*after, 3)
