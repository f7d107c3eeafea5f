"""The private parts of TensorFlow that exports need: freezing a graph, and SavedModels' files."""

from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import convert_to_constants
from tensorflow.python.saved_model import fingerprinting_utils
from tensorflow.python.trackable import base

from dg_keras.tensors import Tensor

OBJECT_GRAPH = base.OBJECT_GRAPH_PROTO_KEY
"""The entry among a SavedModel's variables that says which object owns each of them."""
is_portable = ContextVar("is_portable", default=False)
"""True while `portable_graph` traces. The graph must then suit ONNX and LiteRT."""
_PRODUCTS = {"MatMul", "BatchMatMulV2", "Einsum"}


def portable_graph(compute: Callable[[Tensor], dict[str, Tensor]], spec: tf.TensorSpec) -> Any:
    """Trace a concrete function in the forms that other runtimes have."""
    token, eagerly = is_portable.set(True), tf.config.functions_run_eagerly()
    # Inner functions are then traced in line. Keras wraps a grouped convolution in one for XLA,
    # which no converter opens.
    tf.config.run_functions_eagerly(True)
    try:
        return tf.function(compute, [spec], autograph=False).get_concrete_function()
    finally:
        tf.config.run_functions_eagerly(eagerly)
        is_portable.reset(token)


def frozen_but_for_matrices(function: Any) -> tuple[Any, dict[str, tf.Variable]]:
    """Give a function's GraphDef, whose weights are constants, and the matrices that it lacks.

    A weight that only matrix products read becomes an input instead, under the name of its tensor.
    Those are nearly all of a transformer, and a converter would make twenty copies of them.
    """
    variables = {id(variable.handle): variable for variable in function.variables}
    matrices = {
        handle.op.name: variables[id(captured)]
        for captured, handle in function.graph.captures
        if id(captured) in variables and _is_only_multiplied(handle)
    }
    definition, _ = convert_to_constants._replace_variables_by_constants(
        convert_to_constants._FunctionConverterDataInEager(
            function,
            lower_control_flow=False,
            aggressive_inlining=True,
            variable_names_denylist=matrices,
        )
    )
    for node in definition.node:
        if node.name in matrices:
            node.ClearField("attr")
            node.attr["dtype"].type = matrices[node.name].dtype.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(matrices[node.name].shape.as_proto())
        elif node.op == "ReadVariableOp" and node.input[0] in matrices:
            node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
            del node.attr["dtype"]
    return definition, {f"{name}:0": variable for name, variable in matrices.items()}


def _is_only_multiplied(handle: Tensor) -> bool:
    return all(
        read.type == "ReadVariableOp"
        and all(reader.type in _PRODUCTS for reader in read.outputs[0].consumers())
        for read in handle.consumers()
    )


def write_fingerprint(folder: Path) -> None:
    """Write the fingerprint of a SavedModel whose files were put together by hand."""
    fingerprinting_utils.write_fingerprint(str(folder))
