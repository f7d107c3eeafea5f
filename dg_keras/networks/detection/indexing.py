"""Per-image look-ups that work when the batch size is unknown."""

import tensorflow as tf
from keras import ops

from dg_keras.tensors import Tensor


def take(values: Tensor, indices: Tensor) -> Tensor:
    """`values[b, indices[b, ...]]` for each image `b`, as one flat gather."""
    rows = ops.reshape(values, (-1, *values.shape[2:]))
    return tf.gather(rows, indices + first_rows(indices, length_of(values, 1)))


def length_of(values: Tensor, axis: int) -> Tensor:
    """A plain number if the graph knows it. With ragged labels, a batch's slots are unknown."""
    return tf.shape(values)[axis] if values.shape[axis] is None else values.shape[axis]


def first_rows(like: Tensor, rows_per_image: int) -> Tensor:
    """Where each image starts once the batch is flattened, shaped to broadcast with `like`."""
    starts = tf.range(tf.shape(like)[0]) * rows_per_image
    return ops.reshape(starts, (-1, *[1] * (len(like.shape) - 1)))


def flatten_maps(maps: Tensor, width: int) -> Tensor:
    """`[B, H, W, A·width]` as `[B, H·W·A, width]`."""
    _, rows, columns, channels = maps.shape
    return ops.reshape(maps, (-1, rows * columns * channels // width, width))
