"""Drawing a balanced sample of anchors or regions for each image."""

from typing import NamedTuple

from keras import ops

from dg_keras.networks.detection.indexing import take
from dg_keras.tensors import Tensor


class Sample(NamedTuple):
    """All `[B, size]`. Positives come first, and unused slots last."""

    indices: Tensor
    positive: Tensor
    used: Tensor


def balanced_sample(
    positive: Tensor, negative: Tensor, draws: Tensor, size: int, positive_fraction: float
) -> Sample:
    """At most `positive_fraction` of `size` positives, filled up with negatives.

    All arguments are `[B, N]`; the candidates with the highest uniform `draws` are taken.
    An N that the graph does not know must be at least `size`.
    """
    available = positive.shape[1] or size
    quota = min(int(size * positive_fraction), available)
    size = min(size, available)
    positive_draws, positives = ops.top_k(ops.where(positive, draws, -1.0), quota)
    negative_draws, negatives = ops.top_k(ops.where(negative, draws, -1.0), size)
    found = ops.sum(ops.cast(positive_draws >= 0, "int32"), axis=1, keepdims=True)

    slots = ops.arange(size, dtype="int32")[None]
    is_positive = slots < found
    source = ops.where(is_positive, slots, quota + slots - found)
    indices = take(ops.concatenate([positives, negatives], axis=1), source)
    used = take(ops.concatenate([positive_draws, negative_draws], axis=1), source) >= 0
    return Sample(indices, is_positive, used)
