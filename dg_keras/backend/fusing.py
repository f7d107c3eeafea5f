"""Compiling a small part of a step with XLA, which makes one pass of many elementwise ones."""

from collections.abc import Callable
from functools import cache
from typing import Any

import tensorflow as tf

from dg_keras.tensors import Tensor


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of tensors, and each of its derivatives when that is first taken.

    A derivative computes again what it needs of the function. Under `tf.function`'s own gradient,
    the forward pass would write out every value in between, and nothing would be fused.
    """
    compiled = tf.function(function, jit_compile=True, autograph=False)

    @cache
    def derivative(count: int) -> Callable[..., Any]:
        def backward(*given: Tensor) -> list[Tensor]:
            inputs, slopes = list(given[:count]), list(given[count:])
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = tf.nest.flatten(function(*inputs))
            return tape.gradient(outputs, inputs, slopes, unconnected_gradients="zero")

        return fused(backward)

    @tf.custom_gradient
    def differentiable(*inputs: Tensor) -> tuple[Any, Callable[..., Any]]:
        def backward(*slopes: Tensor) -> list[Tensor]:
            return derivative(len(inputs))(*inputs, *map(tf.convert_to_tensor, slopes))

        # Called directly, it would warn of retracing once it had met a few shapes.
        traced = compiled.get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in inputs))
        return traced(*map(tf.stop_gradient, inputs)), backward

    return lambda *inputs: differentiable(*map(tf.convert_to_tensor, inputs))
