"""The losses that a user gives a KerasCV detector's `compile`, applied to each image alone."""

from collections.abc import Collection, Mapping
from typing import Any

import keras
from keras import ops

from dg_keras.errors import UserError, unknown
from dg_keras.tensors import Tensor


def parsed(
    given: Mapping[str, Any],
    by_name: Mapping[str, Mapping[str, Any]],
    weights: Collection[str] = (),
) -> dict[str, Any]:
    """`by_name` has, for each argument, the losses that a name stands for; None is the usual."""
    chosen = {}
    for argument, value in given.items():
        if argument not in (*by_name, *weights):
            offered = ", ".join([*by_name, *weights])
            raise UserError(f"This KerasCV detector's compile takes no {argument}, but {offered}.")
        if isinstance(value, str) and argument in by_name:
            if value.lower() not in by_name[argument]:
                raise unknown(argument, value, by_name[argument])
            value = by_name[argument][value.lower()]
        if value is not None:
            chosen[argument] = value
    return chosen


def at_each_anchor(loss: Any, truth: Tensor, outputs: Tensor) -> Tensor:
    """Values `[B, anchors]`, whose weighted sum is what Keras gives for a batch of one image."""
    is_object = isinstance(loss, keras.Loss)
    values = ops.cast((loss.call if is_object else loss)(truth, outputs), outputs.dtype)
    if len(values.shape) == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if len(values.shape) != 2 or not values.shape[1:].is_compatible_with(outputs.shape[1:2]):
        name = getattr(loss, "__name__", type(loss).__name__)
        raise UserError(f"{name} does not give one value for each anchor of each image.")
    reduction = loss.reduction if is_object else "mean"
    if reduction == "mean_with_sample_weight":
        raise UserError("A detector's loss cannot have the reduction mean_with_sample_weight.")
    is_sum = reduction in ("sum", "none", None)
    return values if is_sum else values / ops.cast(ops.shape(values)[1], values.dtype)
