"""What each point, anchor or region should learn, and the losses by which it does.

Matching compares every position with every true box. For crowded images it takes a few box slots
at a time, with the same result. The losses have exact second derivatives everywhere.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection.boxes import Truth, take
from dg_keras.networks.detection.pyramid import Grid
from dg_keras.tensors import Tensor

VALUES_AT_ONCE = 10_000_000
"""The most numbers held for one image: Faster R-CNN's anchors at 512 px against 200 boxes fit."""
VALUES_PER_IOU = 4  # About how many numbers are held at once to work out one IoU.
NEARLY = 1 - 1e-6  # Overlaps that differ only by rounding count as a tie.
Cut = Callable[[Tensor, int], Tensor]
"""A function that takes the slots of one piece from a tensor, along a given axis."""


def count_pieces(slots: int | None, values_per_slot: int) -> int:
    """Count the pieces that the slots are taken in: one, if the graph does not know how many."""
    return math.ceil((slots or 1) / max(VALUES_AT_ONCE // values_per_slot, 1))


def best_of_slots(
    best_of: Callable[[Cut], Sequence[Tensor]],
    slots: int,
    values_per_slot: int,
    used: Tensor | None = None,
) -> Sequence[Tensor]:
    """Compute, piece by piece and without a gradient, what `best_of` gives for all the slots.

    Args:
        best_of: Gives the highest scores among the slots that its argument cuts out, and then any
            tensors of that shape that go with them. The earlier slot wins a tie.
        slots: The number of slots.
        values_per_slot: How many numbers `best_of` holds at once, for one slot of one image.
        used: The number of leading slots that can win, so that the rest may be skipped.
    """
    pieces = count_pieces(slots, values_per_slot)
    if pieces == 1:
        if used is None or slots is None:  # Unknown slots are just those that the batch needs.
            return best_of(lambda values, _: values)
        return best_of(lambda values, axis: tf.gather(values, tf.range(used), axis=axis))
    size = math.ceil(slots / pieces)

    def best_from(start: Tensor) -> list[Tensor]:
        # The last piece overlaps the one before, so that all have one shape.
        chosen = tf.minimum(start, slots - size) + tf.range(size)
        return list(best_of(lambda values, axis: tf.gather(values, chosen, axis=axis)))

    def improved(start: Tensor, best: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        rival = best_from(start)
        wins = rival[0] > best[0]
        return start + size, [tf.where(wins, *pair) for pair in zip(rival, best, strict=True)]

    first, end = best_from(0), slots if used is None else used
    with tf.control_dependencies(first):
        second = tf.identity(size)
    _, best = tf.while_loop(
        lambda start, _: start < end, improved, (second, first), parallel_iterations=1
    )
    return [tf.stop_gradient(part) for part in best]


def highest(
    scores_of: Callable[[Cut], Tensor], slots: int, values_per_slot: int, used: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Find the best slot and its score. The last axis of what `scores_of` gives is the slots."""

    def best_of(cut: Cut) -> tuple[Tensor, Tensor]:
        scores = scores_of(cut)
        first_slot = cut(tf.range(slots or 1), 0)[0]
        return tf.reduce_max(scores, -1), first_slot + tf.argmax(scores, -1, tf.int32)

    score, slot = best_of_slots(best_of, slots, values_per_slot, used)
    return slot, score


@dataclass(frozen=True)
class Anchors:
    """A few `[shapes, 4]` boxes around the origin, repeated at every position of a level."""

    grid: Grid
    shapes: np.ndarray

    @classmethod
    def on(cls, grid: Grid, size: float, aspect_ratios: Sequence[float]) -> "Anchors":
        """Make shapes of area `size`², with the given heights over widths, in whole pixels."""
        stretch = np.sqrt(aspect_ratios)
        half = np.maximum(np.round(np.stack([size / stretch, size * stretch], axis=1) / 2), 1)
        return cls(grid, np.concatenate([-half, half], axis=1))

    def boxes(self) -> np.ndarray:
        """List all the anchors, as `[rows·columns·shapes, 4]`."""
        return (np.tile(self.grid.points(), 2)[:, None] + self.shapes).reshape(-1, 4)


def best_truth(boxes: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
    """Find the slot of the true box that each of `[B, N, 4]` boxes overlaps most, and that IoU."""

    def ious(cut: Cut) -> Tensor:
        overlaps = geometry.pairwise_iou(boxes, cut(truth.boxes, 1))
        return overlaps * ops.cast(cut(truth.mask, 1)[:, None], overlaps.dtype)

    return highest(ious, truth.slots, VALUES_PER_IOU * (boxes.shape[1] or 1))


def match_anchors(levels: Sequence[Anchors], truth: Truth) -> tuple[Tensor, Tensor]:
    """Find each anchor's highest IoU, and whether it is among some true box's best.

    A canvas of 1024 px has 262,000 anchors, too many to compare with 200 boxes directly. But IoU
    is s / (1 − s), where s = intersection / (sum of the areas), and on a grid s is the product of
    one factor for the row and one for the column.
    """
    factors = [_share_factors(anchors, truth) for anchors in levels]
    peaks = [(_peak(down), _peak(across)) for down, across in factors]
    best = ops.max(ops.concatenate([down * across for down, across in peaks], 1), 1, keepdims=True)
    shares, chosen = [], []
    for (down, across), (down_peak, across_peak) in zip(factors, peaks, strict=True):
        shares.append(_by_position(_highest_share(down, across)))
        best_shapes = (down_peak * across_peak >= best * NEARLY) & (best > 0)
        best_rows = ops.cast(best_shapes & (down >= down_peak * NEARLY), "float32")
        best_columns = ops.cast(across >= across_peak * NEARLY, "float32")
        chosen.append(_by_position(ops.matmul(ops.swapaxes(best_rows, 2, 3), best_columns)) > 0)
    share = ops.concatenate(shares, axis=1)
    return share / (1 - share), ops.concatenate(chosen, axis=1)


def _share_factors(anchors: Anchors, truth: Truth) -> tuple[Tensor, Tensor]:
    """Compute the factors `[B, shapes, M, rows]` and `[B, shapes, M, columns]` of s."""
    boxes = truth.boxes[:, None, :, None]
    shapes = anchors.shapes[:, None, None]
    down, across = (
        geometry.overlap(ops.cast(shapes + shifts[:, None], boxes.dtype), boxes, axis)
        for axis, shifts in ((1, anchors.grid.ys), (0, anchors.grid.xs))
    )
    areas = geometry.area(boxes) + ops.cast(geometry.area(shapes), boxes.dtype)
    return down, across * ops.cast(truth.mask[:, None, :, None], boxes.dtype) / areas


def _highest_share(down: Tensor, across: Tensor) -> Tensor:
    """Find the highest s over all the true boxes, as `[B, shapes, rows, columns]`."""
    _, shapes, slots, rows = down.shape

    def best_of(cut: Cut) -> list[Tensor]:
        return [ops.max(cut(down, 2)[..., None] * cut(across, 2)[..., None, :], axis=2)]

    return best_of_slots(best_of, slots, shapes * rows * across.shape[-1])[0]


def _peak(factor: Tensor) -> Tensor:
    return ops.max(factor, axis=-1, keepdims=True)


def _by_position(values: Tensor) -> Tensor:
    """Flatten `[B, shapes, rows, columns]` into the anchors' order."""
    _, shapes, rows, columns = values.shape
    return ops.reshape(ops.transpose(values, (0, 2, 3, 1)), (-1, rows * columns * shapes))


class BalancedSample(NamedTuple):
    """A sample of anchors or regions, `[B, size]` each, with positives first and unused last."""

    indices: Tensor
    positive: Tensor
    used: Tensor


def balanced_sample(
    positive: Tensor, negative: Tensor, draws: Tensor, size: int, positive_fraction: float
) -> BalancedSample:
    """Sample positives, up to `positive_fraction` of `size`, and fill up with negatives.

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
    return BalancedSample(indices, is_positive, used)


def sigmoid_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return ops.softplus(logits) - logits * targets


def focal_loss(logits: Tensor, targets: Tensor, alpha: float = 0.25) -> Tensor:
    """Compute the focal loss (Lin et al. 2017) with γ = 2, for targets of 0 or 1."""
    wrongness = logits * (1 - 2 * targets)
    weight = alpha * targets + (1 - alpha) * (1 - targets)
    return weight * ops.square(ops.sigmoid(wrongness)) * ops.softplus(wrongness)


def smooth_l1(errors: Tensor, beta: float = 1 / 9) -> Tensor:
    """Compute the smooth L1 loss, summed over the last axis."""
    size = ops.abs(errors)
    return ops.sum(ops.where(size < beta, ops.square(errors) / (2 * beta), size - beta / 2), -1)


def sum_over(losses: Tensor, included: Tensor) -> Tensor:
    return ops.sum(losses * ops.cast(included, losses.dtype), axis=1)


def count_of(included: Tensor, dtype: str) -> Tensor:
    """Count those included in each image, but give at least 1, to divide by."""
    return ops.maximum(ops.sum(ops.cast(included, dtype), axis=1), 1.0)
