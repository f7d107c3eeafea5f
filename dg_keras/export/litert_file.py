"""LiteRT: converting to its built-in operations, and running in its own interpreter."""

import gc
import os
import re
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

from dg_keras.errors import UserError

TAKES_BATCHES = False
SIGNATURE = "serving_default"


def convert(function: Any, quantise: str | None) -> bytes:
    # Given the function itself, the converter would freeze it, and copy its weights many times.
    with tempfile.TemporaryDirectory() as folder:
        module = tf.Module()
        module.weights = list(function.variables)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, folder, {SIGNATURE: function}, options)
        converted = _converted(folder, quantise)
    gc.collect()  # The converter holds the weights too, in circles.
    return _named(converted)


def runner(model: bytes, threads: int = 0) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Open a file's contents in LiteRT's interpreter; by default, on all cores."""
    interpreter = Interpreter(model_content=model, num_threads=threads or os.cpu_count())
    signature = interpreter.get_signature_runner(SIGNATURE)
    (given,) = signature.get_input_details()
    return lambda inputs: signature(**{given: inputs})


def _converted(saved_model: str, quantise: str | None) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(saved_model)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    if quantise:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantise == "float16":
        converter.target_spec.supported_types = [tf.float16]
    try:
        return converter.convert()
    except Exception as error:  # The converter's own class of error is private.
        if foreign := set(re.findall(r"'tf\.(\w+)' op is neither", str(error))):
            raise UserError(f"it uses {', '.join(sorted(foreign))}, which LiteRT lacks") from None
        raise


def _named(converted: bytes) -> bytes:
    """Give the input and the outputs their names in the signature, and put those in order."""
    model = flatbuffer_utils.read_model_from_bytearray(converted)
    graph, (signature,) = model.subgraphs[0], model.signatureDefs
    for end in (*signature.inputs, *signature.outputs):
        graph.tensors[end.tensorIndex].name = end.name
    graph.outputs = sorted(graph.outputs, key=lambda index: graph.tensors[index].name)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
