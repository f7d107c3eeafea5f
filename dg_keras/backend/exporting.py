"""Tracing a function for runtimes other than TensorFlow."""

import gc
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tensorflow.python.saved_model import fingerprinting_utils
from tensorflow.python.trackable import base

from dg_keras.tensors import Tensor

_tracing = ContextVar("tracing_portably", default=False)


class FrozenGraph(NamedTuple):
    """A concrete function of one input, whose weights are constants."""

    function: Any
    input_name: str
    output_names: list[str]
    """In the order of the function's outputs."""


def portable_forms_wanted() -> bool:
    """Whether the graph being traced, for one example, must suit ONNX and LiteRT."""
    return _tracing.get()


def freeze_graph(
    compute: Callable[[Tensor], dict[str, Tensor]], spec: tf.TensorSpec
) -> FrozenGraph:
    token, eagerly = _tracing.set(True), tf.config.functions_run_eagerly()
    # Inner functions are then traced in line. Keras wraps a grouped convolution in one for XLA,
    # which no converter opens.
    tf.config.run_functions_eagerly(True)
    try:
        traced = tf.function(compute, autograph=False).get_concrete_function(spec)
    finally:
        tf.config.run_functions_eagerly(eagerly)
        _tracing.reset(token)
    function = convert_variables_to_constants_v2(
        traced, lower_control_flow=False, aggressive_inlining=True
    )
    gc.collect()  # Freezing leaves copies of the weights behind.
    return FrozenGraph(function, spec.name, sorted(traced.structured_outputs))


# SEAM What TensorFlow keeps to itself of a SavedModel's folder.


OBJECT_GRAPH = base.OBJECT_GRAPH_PROTO_KEY
"""Among the variables, the entry that says whose each of them is."""


def write_fingerprint(folder: Path) -> None:
    fingerprinting_utils.write_fingerprint(str(folder))
