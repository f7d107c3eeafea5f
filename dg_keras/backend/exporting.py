"""The private parts of TensorFlow that exports need: freezing a graph, and SavedModels' files."""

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

OBJECT_GRAPH = base.OBJECT_GRAPH_PROTO_KEY
"""The entry among a SavedModel's variables that says which object owns each of them."""
is_freezing = ContextVar("is_freezing", default=False)
"""True while `freeze_graph` traces. The graph then takes one example, and suits ONNX and LiteRT."""


class FrozenGraph(NamedTuple):
    """A concrete function of one input whose weights are constants, with its outputs in order."""

    function: Any
    input_name: str
    output_names: list[str]


def freeze_graph(
    compute: Callable[[Tensor], dict[str, Tensor]], spec: tf.TensorSpec
) -> FrozenGraph:
    """Trace a function in the forms that other runtimes have, and make its weights constants."""
    token, eagerly = is_freezing.set(True), tf.config.functions_run_eagerly()
    # Inner functions are then traced in line. Keras wraps a grouped convolution in one for XLA,
    # which no converter opens.
    tf.config.run_functions_eagerly(True)
    try:
        traced = tf.function(compute, autograph=False).get_concrete_function(spec)
    finally:
        tf.config.run_functions_eagerly(eagerly)
        is_freezing.reset(token)
    function = convert_variables_to_constants_v2(
        traced, lower_control_flow=False, aggressive_inlining=True
    )
    gc.collect()  # Freezing leaves copies of the weights behind.
    return FrozenGraph(function, spec.name, sorted(traced.structured_outputs))


def write_fingerprint(folder: Path) -> None:
    """Write the fingerprint of a SavedModel whose files were put together by hand."""
    fingerprinting_utils.write_fingerprint(str(folder))
