"""Geometry of `x1 y1 x2 y2` boxes, over any leading axes."""

import math
from dataclasses import dataclass

import tensorflow as tf
from keras import ops

from dg_keras.tensors import Tensor

LARGEST_LOG_SCALE = math.log(1000 / 16)
"""Decoding grows a box by at most this much, so that `exp` cannot overflow."""


def sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def at_least(boxes: Tensor, side: float) -> Tensor:
    """Whether both sides of each box reach `side`."""
    return ops.all(sizes(boxes) >= side, axis=-1)


def clip(boxes: Tensor, images: Tensor) -> Tensor:
    height, width = images.shape[1:3]
    limits = ops.convert_to_tensor([width, height, width, height], boxes.dtype)
    return ops.minimum(ops.relu(boxes), limits)


def unit_where_absent(boxes: Tensor, present: Tensor) -> Tensor:
    """Give unused slots a harmless box: masking a NaN afterwards would not mend its gradient."""
    return ops.where(present[..., None], boxes, ops.convert_to_tensor([0, 0, 1, 1], boxes.dtype))


def overlap(first: Tensor, second: Tensor, axis: int) -> Tensor:
    """The length that two boxes share along x (0) or y (1). Broadcasts."""
    end = ops.minimum(first[..., axis + 2], second[..., axis + 2])
    return ops.relu(end - ops.maximum(first[..., axis], second[..., axis]))


def hull_sizes(first: Tensor, second: Tensor) -> Tensor:
    """The width and height of the smallest box around both."""
    end = ops.maximum(first[..., 2:], second[..., 2:])
    return end - ops.minimum(first[..., :2], second[..., :2])


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """`[B, N, M]` from `[B, N, 4]` and `[B, M, 4]`. One of each pair must have an area."""
    first, second = first[:, :, None], second[:, None]
    shared = overlap(first, second, 0) * overlap(first, second, 1)
    return shared / (area(first) + area(second) - shared)


def generalised_iou(first: Tensor, second: Tensor, epsilon: float = 1e-7) -> Tensor:
    """IoU less the empty share of the enclosing box (Rezatofighi et al. 2019), box by box."""
    shared = overlap(first, second, 0) * overlap(first, second, 1)
    union = area(first) + area(second) - shared
    sides = hull_sizes(first, second)
    hull = sides[..., 0] * sides[..., 1]
    return shared / (union + epsilon) - (hull - union) / (hull + epsilon)


@dataclass(frozen=True)
class BoxCoder:
    """R-CNN's coding of a box against a reference: a shift of the centre and a log scale."""

    shift_weight: float = 1.0
    scale_weight: float = 1.0

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        shift = (centres(boxes) - centres(references)) / sizes(references)
        log_scale = ops.log(sizes(boxes) / sizes(references))
        return ops.concatenate([shift * self.shift_weight, log_scale * self.scale_weight], -1)

    def decode(self, codes: Tensor, references: Tensor) -> Tensor:
        centre = centres(references) + codes[..., :2] / self.shift_weight * sizes(references)
        log_scale = ops.minimum(codes[..., 2:] / self.scale_weight, LARGEST_LOG_SCALE)
        half = ops.exp(log_scale) * sizes(references) / 2
        return ops.concatenate([centre - half, centre + half], -1)


# SEAM Per-image look-ups that work when the batch size is unknown.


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
