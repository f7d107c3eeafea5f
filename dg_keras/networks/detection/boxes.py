"""Geometry of `x1 y1 x2 y2` boxes over any leading axes, and look-ups in batches of them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf
from keras import ops

from dg_keras.tensors import Tensor

LARGEST_LOG_SCALE = math.log(1000 / 16)  # A cap in decoding, so that `exp` cannot overflow.


class Truth(NamedTuple):
    """A batch's true boxes `[B, M, 4]`, their classes `[B, M]`, and the slots in use."""

    boxes: Tensor
    classes: Tensor
    mask: Tensor

    @property
    def slots(self) -> int:
        return self.mask.shape[1]

    @property
    def used(self) -> Tensor:
        """The number of slots up to the last that any image uses, and at least one."""
        in_use = tf.reduce_any(self.mask, axis=0)
        return 1 + tf.reduce_max(tf.where(in_use, tf.range(tf.size(in_use)), 0))


def sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def around(points: Tensor, distances: Tensor) -> Tensor:
    """Make the boxes whose four sides lie at these distances from points."""
    return ops.concatenate([points - distances[..., :2], points + distances[..., 2:]], axis=-1)


def at_least(boxes: Tensor, side: float) -> Tensor:
    return ops.all(sizes(boxes) >= side, axis=-1)


def clip(boxes: Tensor, images: Tensor) -> Tensor:
    height, width = images.shape[1:3]
    limits = ops.convert_to_tensor([width, height, width, height], boxes.dtype)
    return ops.minimum(ops.relu(boxes), limits)


def unit_where_absent(boxes: Tensor, present: Tensor) -> Tensor:
    """Give unused slots a harmless box: masking a NaN afterwards would not mend its gradient."""
    return ops.where(present[..., None], boxes, ops.convert_to_tensor([0, 0, 1, 1], boxes.dtype))


def overlap(first: Tensor, second: Tensor, axis: int) -> Tensor:
    """Measure the length that two boxes share along x (0) or y (1). It broadcasts."""
    end = ops.minimum(first[..., axis + 2], second[..., axis + 2])
    return ops.relu(end - ops.maximum(first[..., axis], second[..., axis]))


def _hull_sizes(first: Tensor, second: Tensor) -> Tensor:
    """Measure the width and height of the smallest box around both."""
    end = ops.maximum(first[..., 2:], second[..., 2:])
    return end - ops.minimum(first[..., :2], second[..., :2])


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """Compare `[B, N, 4]` with `[B, M, 4]` boxes. One of each pair must have an area."""
    first, second = first[:, :, None], second[:, None]
    shared = overlap(first, second, 0) * overlap(first, second, 1)
    return shared / (area(first) + area(second) - shared)


def generalised_iou(first: Tensor, second: Tensor, epsilon: float = 1e-7) -> Tensor:
    """Compute IoU less the empty share of the enclosing box (Rezatofighi et al. 2019)."""
    shared = overlap(first, second, 0) * overlap(first, second, 1)
    union = area(first) + area(second) - shared
    sides = _hull_sizes(first, second)
    hull = sides[..., 0] * sides[..., 1]
    return shared / (union + epsilon) - (hull - union) / (hull + epsilon)


def complete_iou(first: Tensor, second: Tensor, epsilon: float = 1e-7) -> Tensor:
    """Compute KerasCV's form of CIoU (Zheng et al. 2020), which itself rounds to float32."""

    def slant(boxes: Tensor) -> Tensor:
        sides = sizes(boxes)
        return ops.arctan(sides[..., 0] / (sides[..., 1] + epsilon))

    shared = overlap(first, second, 0) * overlap(first, second, 1)
    iou = shared / (area(first) + area(second) - shared + epsilon)
    apart = ops.sum(ops.square(centres(first) - centres(second)), axis=-1)
    diagonal = ops.sum(ops.square(_hull_sizes(first, second)), axis=-1) + epsilon
    misshape = ops.square(4 / math.pi**2 * (slant(second) - slant(first)))
    return iou - apart / diagonal - ops.square(misshape) / (misshape - iou + (1 + epsilon))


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


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Gather `values[b, indices[b, ...]]` for each image `b`, in a batch of unknown size."""
    rows = ops.reshape(values, (-1, *values.shape[2:]))
    return tf.gather(rows, indices + first_rows(indices, length_of(values, 1)))


def length_of(values: Tensor, axis: int) -> Tensor:
    """Return an axis's length, as a plain number unless the graph does not know it."""
    return tf.shape(values)[axis] if values.shape[axis] is None else values.shape[axis]


def first_rows(like: Tensor, rows_per_image: int) -> Tensor:
    """Find where each image starts in a flattened batch, shaped to broadcast with `like`."""
    starts = tf.range(tf.shape(like)[0]) * rows_per_image
    return ops.reshape(starts, (-1, *[1] * (len(like.shape) - 1)))


def flatten_maps(maps: Tensor, width: int) -> Tensor:
    """Reshape `[B, H, W, A·width]` to `[B, H·W·A, width]`."""
    _, rows, columns, channels = maps.shape
    return ops.reshape(maps, (-1, rows * columns * channels // width, width))
