"""ONNX: converting by tf2onnx, storing weights in fewer bits, and running in ONNX Runtime."""

import os
from collections.abc import Callable
from typing import Any

# ONNX Runtime reports its use over the network, unless this is set before it is loaded.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from onnx import helper, numpy_helper
from tf2onnx import optimizer, tf_loader, tfonnx

from dg_keras.backend.exporting import frozen_but_for_matrices
from dg_keras.errors import UserError

TAKES_BATCHES = True
OPSET = 17
# Not tf2onnx's own list. Its transpose optimiser breaks the reshapes of GroupNorm, and ONNX
# Runtime removes those transposes itself as it opens a file.
OPTIMISERS = {
    "constants": optimizer.ConstFoldOptimizer,
    "duplicates": optimizer.MergeDuplicatedNodesOptimizer,
    "identities": optimizer.IdentityOptimizer,
    "pairs": optimizer.BackToBackOptimizer,
}
FEWEST_QUANTISED = 1024  # Smaller kernels save next to nothing.


def convert(function: Any, quantise: str | None) -> bytes:
    definition, matrices = frozen_but_for_matrices(function)
    given, outputs = function.inputs[0], function.structured_outputs
    names = {given.name: given.op.name}
    names |= {
        tensor.name: name for name, tensor in zip(sorted(outputs), function.outputs, strict=True)
    }
    inputs, outputs = [given.name, *matrices], [tensor.name for tensor in function.outputs]
    with tf.device("/cpu:0"), tf.Graph().as_default() as folded:
        definition = tf_loader.tf_optimize(inputs, outputs, definition)
        tf.import_graph_def(definition, name="")
        graph = tfonnx.process_tf_graph(
            folded,
            continue_on_error=True,
            opset=OPSET,
            custom_op_handlers={"Erfc": (_erfc, []), "All": (_all, [])},
            input_names=inputs,
            output_names=outputs,
            tensors_to_rename=names,
        )
    if foreign := _foreign_operations(graph):
        raise UserError(f"it uses {', '.join(sorted(foreign))}, which ONNX lacks")
    model = optimizer.optimize_graph(graph, False, OPTIMISERS).make_model("dg_keras")
    del model.opset_import[1:]  # tf2onnx names domains that it has not used.
    del model.graph.input[1:]
    read = {name for node in model.graph.node for name in node.input}
    for name in filter(read.__contains__, matrices):
        model.graph.initializer.append(numpy_helper.from_array(matrices[name].numpy(), name))
    ends = [*model.graph.input, *model.graph.output]
    for stated, tensor in zip(ends, [given, *function.outputs], strict=True):
        kind = stated.type.tensor_type.elem_type
        stated.type.CopyFrom(helper.make_tensor_type_proto(kind, ["batch", *tensor.shape[1:]]))
    if quantise:
        _shrink_kernels(model.graph, quantise)
    return model.SerializeToString()


def runner(model: bytes, threads: int = 0) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Open a file's contents in ONNX Runtime; by default, on all cores."""
    onnxruntime.disable_telemetry_events()  # For a process that had loaded it already.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    given, names = session.get_inputs()[0].name, [each.name for each in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, {given: inputs}), strict=True))


def _foreign_operations(graph: Any) -> set[str]:
    """Name the operations that tf2onnx left as they were, within loops too."""
    steps = [node for node in graph.get_nodes() if not (node.is_const() or node.is_graph_input())]
    bodies = [body for node in steps for body in (node.get_body_graphs() or {}).values()]
    own = {node.type for node in steps if not onnx.defs.has(node.type, node.domain)}
    return own.union(*map(_foreign_operations, bodies))


def _erfc(graph: Any, node: Any, *_: Any) -> None:
    """Convert Erfc, which TensorFlow's exact GELU uses. ONNX has only Erf."""
    one = graph.make_const(f"{node.name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", node.input[:1])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _all(graph: Any, node: Any, *_: Any) -> None:
    """Convert All, for which tf2onnx's own handler takes no negative axis."""
    axes = np.atleast_1d(node.inputs[1].get_tensor_value()).tolist()
    numbers = graph.make_node("Cast", node.input[:1], {"to": onnx.TensorProto.FLOAT})
    options = {"axes": axes, "keepdims": node.get_attr_value("keep_dims", 0)}
    least = graph.make_node("ReduceMin", numbers.output, options)
    node.type = "Cast"
    node.set_attr("to", onnx.TensorProto.BOOL)
    graph.replace_inputs(node, least.output)


def _shrink_kernels(graph: onnx.GraphProto, quantise: str) -> None:
    """Store kernels in fewer bits. A runtime restores each to float32 as it opens the file."""
    output_axes = {
        node.input[1]: 0 if node.op_type == "Conv" else -1
        for node in graph.node
        if node.op_type in ("Conv", "MatMul", "Gemm", "Einsum") and len(node.input) > 1
    }
    restoring, scales = [], []
    for stored in graph.initializer:
        name, is_float = stored.name, stored.data_type == onnx.TensorProto.FLOAT
        if not is_float or name not in output_axes or np.prod(stored.dims) < FEWEST_QUANTISED:
            continue
        kernel, widened = numpy_helper.to_array(stored), name
        if quantise == "int8":
            others = tuple(np.delete(np.arange(kernel.ndim), output_axes[name]))
            scale = np.maximum(np.abs(kernel).max(others, keepdims=True), 1e-30) / 127
            kernel, widened = np.round(kernel / scale), f"{name}/steps"
            scales.append(numpy_helper.from_array(scale, f"{name}/scale"))
            restoring.append(helper.make_node("Mul", [widened, scales[-1].name], [name]))
        stored.CopyFrom(numpy_helper.from_array(kernel.astype(quantise), f"{name}/{quantise}"))
        cast = helper.make_node("Cast", [stored.name], [widened], to=onnx.TensorProto.FLOAT)
        restoring.insert(0, cast)
    graph.initializer.extend(scales)
    nodes = [*restoring, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
