"""LiteRT: converting to its built-in operations, and running in its own interpreter."""

import os
import re
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

from dg_keras.backend.exporting import FrozenGraph
from dg_keras.errors import UserError

SIGNATURE = "serving_default"


def convert(frozen: FrozenGraph, quantise: str | None) -> bytes:
    converter = tf.lite.TFLiteConverter.from_concrete_functions([frozen.function])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    if quantise:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantise == "float16":
        converter.target_spec.supported_types = [tf.float16]
    try:
        return _named(converter.convert(), frozen)
    except Exception as error:  # The converter's own class of error is private.
        if foreign := set(re.findall(r"'tf\.(\w+)' op is neither", str(error))):
            raise UserError(f"it uses {', '.join(sorted(foreign))}, which LiteRT lacks") from None
        raise


def runner(model: bytes, threads: int = 0) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Open a file's contents in LiteRT's interpreter; by default, on all cores."""
    interpreter = Interpreter(model_content=model, num_threads=threads or os.cpu_count())
    signature = interpreter.get_signature_runner(SIGNATURE)
    (given,) = signature.get_input_details()
    return lambda inputs: signature(**{given: inputs})


def _named(converted: bytes, frozen: FrozenGraph) -> bytes:
    """Give the tensors their names, and a signature. The converter only numbers them."""
    model = flatbuffer_utils.read_model_from_bytearray(converted)
    graph = model.subgraphs[0]

    def ends(indices: np.ndarray, names: list[str]) -> list[schema.TensorMapT]:
        for index, name in zip(indices, names, strict=True):
            graph.tensors[index].name = name
        return [schema.TensorMapT(*pair) for pair in zip(names, indices, strict=True)]

    inputs = ends(graph.inputs, [frozen.input_name])
    outputs = ends(graph.outputs, frozen.output_names)
    model.signatureDefs = [schema.SignatureDefT(inputs, outputs, SIGNATURE)]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
