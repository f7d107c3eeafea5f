"""Running dense layers after a gradient step, without forming their new kernels.

A dense layer's gradient is aᵀd, where a holds its inputs and d the slopes at its outputs, a row for
each example. After a step of size s, it therefore gives

    x (W + s aᵀd) = x W + s (x aᵀ) d

For a few examples on a wide layer, the right side takes two thirds of the multiplications and no
pass over the kernel. It is the same function, so its derivatives of every order are too.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import keras
import tensorflow as tf

from dg_keras.backend.keras_internals import all_layers
from dg_keras.tensors import Tensor


@contextmanager
def stepping_thinly(
    network: keras.Layer, gradients: Sequence[Tensor], size: Tensor, rows: float
) -> Iterator[None]:
    """Use that form in this block, in which the trainable weights are W + `size` × `gradients`.

    It applies to the layers where it saves work on so many `rows`. They bypass the block's kernels,
    so nothing may be differentiated by those.
    """
    gradient_of = dict(zip(map(id, network.trainable_weights), gradients, strict=True))
    with ExitStack() as undo:
        for layer in all_layers(network):
            if not (_is_plain(layer) and (factors := _factors(gradient_of.get(id(layer.kernel))))):
                continue
            inputs, outputs = layer.kernel.shape
            if 3 * rows * (inputs + outputs) < 2 * inputs * outputs:
                kernel = tf.cast(layer.kernel.value, layer.compute_dtype)
                undo.callback(vars(layer).pop, "call")
                vars(layer)["call"] = partial(_stepped, layer, kernel, size, *factors)
        yield


def _is_plain(layer: keras.Layer) -> bool:
    """Tell whether a layer computes just what `_stepped` does. A `call` of its own may do more."""
    is_dense = type(layer) is keras.layers.Dense and "call" not in vars(layer)
    return is_dense and layer.built and not layer.lora_enabled


def _factors(gradient: Tensor) -> list[Tensor] | None:
    """Find a and d, if the graph computes this gradient as aᵀd. A sum over replicas is not."""
    if not tf.is_symbolic_tensor(gradient):
        return None
    op = gradient.op
    if op.type == "MatMul" and op.get_attr("transpose_a") and not op.get_attr("transpose_b"):
        return list(op.inputs)
    if op.type in ("Cast", "StopGradient") and (factors := _factors(op.inputs[0])):
        return factors if op.type == "Cast" else list(map(tf.stop_gradient, factors))
    return None


def _stepped(
    layer: keras.Layer,
    kernel: Tensor,
    size: Tensor,
    a: Tensor,
    d: Tensor,
    inputs: Tensor,
    training: bool | None = None,
) -> Tensor:
    size, a, d = (keras.ops.convert_to_tensor(part, inputs.dtype) for part in (size, a, d))
    outputs = inputs @ kernel + (size * tf.matmul(inputs, a, transpose_b=True)) @ d
    return layer.activation(outputs + layer.bias if layer.use_bias else outputs)
