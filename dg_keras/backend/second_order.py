"""Finding out whether a gradient can itself be differentiated.

Some backward operations, like that of bilinear resizing, raise no error under a second tape: they
just contribute zero.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import keras
import tensorflow as tf
from tensorflow.python.framework.ops import _gradient_registry

from dg_keras.backend import operations
from dg_keras.tensors import Tensor

PROBE_SIDE = 64
_WRONG_UNDER_XLA = ("MaxPoolGrad", "MaxPool3DGrad")


def gradients_and_obstacles(
    tape: tf.GradientTape,
    target: Tensor,
    sources: list[Any],
    seed: Tensor = None,
    xla: bool = False,
) -> tuple[list[Tensor], list[frozenset[str]]]:
    """Dense gradients, and for each the operations on its way that have no second derivative."""
    with operations.recorded() as backward:
        gradients = [
            tf.zeros_like(source) if found is None else tf.convert_to_tensor(found)
            for found, source in zip(tape.gradient(target, sources, seed), sources, strict=True)
        ]
    behind = operations.traced_back(
        backward, lambda kind: _is_dead_end(kind) or (xla and kind.startswith(_WRONG_UNDER_XLA))
    )
    return gradients, [behind.get(gradient.ref(), frozenset()) for gradient in gradients]


def guarded(
    gradient: Tensor, obstacles: frozenset[str], refusal: Callable[[str], Exception]
) -> Tensor:
    """The same values. To differentiate them past `obstacles` raises `refusal(a sentence)`."""

    def refuse(_: Tensor) -> NoReturn:
        raise refusal(_sentence("The network", obstacles))

    if not obstacles:
        return gradient
    return tf.custom_gradient(lambda values: (tf.identity(values), refuse))(gradient)


def find_obstacle(model: keras.Model) -> str | None:
    """For a model of images, before any step is traced: a sentence that names its obstacles."""
    if not model.trainable_variables:
        return None
    sides = [side or PROBE_SIDE for side in model.inputs[0].shape[1:3]]
    found: set[str] = set()

    @tf.function(autograph=False)
    def probe(images: Tensor) -> None:
        with tf.GradientTape() as tape:
            outputs = model(keras.tree.pack_sequence_as(model.input, [images]), training=False)
        weights = [weight.value for weight in model.trainable_variables]
        found.update(*gradients_and_obstacles(tape, outputs, weights)[1])

    probe.get_concrete_function(tf.TensorSpec((1, *sides, 3)))
    return _sentence("This model", frozenset(found)) if found else None


def _sentence(subject: str, obstacles: frozenset[str]) -> str:
    names = ", ".join(sorted({kind.partition("Grad")[0] for kind in obstacles}))
    where = "in TensorFlow" if any(map(_is_dead_end, obstacles)) else "with jit_compile"
    return f"{subject} uses {names}, which has no second derivative {where}."


@cache
def _is_dead_end(kind: str) -> bool:
    is_backward = "Grad" in kind or "Backprop" in kind
    # BroadcastGradientArgs gives axes, not values.
    if not is_backward or kind in ("StopGradient", "BroadcastGradientArgs"):
        return False
    try:
        return _gradient_registry.lookup(kind) is None
    except LookupError:
        return True
