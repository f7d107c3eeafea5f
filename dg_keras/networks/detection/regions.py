"""The parts of Faster R-CNN: its two heads, and the pooling of regions between them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection.boxes import BoxCoder, first_rows, flatten_maps, take
from dg_keras.networks.detection.pyramid import conv, dense
from dg_keras.networks.detection.suppression import DISCARDED, best_boxes
from dg_keras.networks.detection.targets import Anchors
from dg_keras.tensors import Tensor

ANCHOR_CODER = BoxCoder()
REGION_CODER = BoxCoder(shift_weight=10.0, scale_weight=5.0)
SMALLEST_PROPOSAL = 1e-3
STRIDES = (4, 8, 16, 32)
LEVEL_SIDES = (112, 224, 448)
"""A region is pooled from the next level when the root of its area reaches each of these."""
SAMPLES = 2
"""Sampling points per bin, along each axis."""


class LevelTable:
    """All of a pyramid as `cells` `[B, positions, C]`, so that each look-up can choose a level."""

    def __init__(self, levels: Sequence[Tensor]) -> None:
        self.cells = ops.concatenate([flatten_maps(maps, maps.shape[-1]) for maps in levels], 1)
        self._shapes = np.array([maps.shape[1:3] for maps in levels], np.int32)
        sizes = self._shapes.prod(axis=1)
        self._starts = (sizes.cumsum() - sizes).astype(np.int32)

    def layout(self, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Look up the first position, the rows and the columns of each level named."""
        rows, columns = self._shapes.T
        return tf.gather(self._starts, level), tf.gather(rows, level), tf.gather(columns, level)

    def patches(self, positions: Tensor) -> Tensor:
        """Gather what a zero-padded 3×3 convolution sees at `[B, N]` positions: `[B, N, 9·C]`."""
        positions = positions[..., None]
        level = ops.sum(ops.cast(positions >= self._starts[1:], "int32"), -1, keepdims=True)
        start, rows, columns = self.layout(level)
        down, across = np.indices((3, 3), np.int32).reshape(2, 9) - 1
        row, column = (positions - start) // columns + down, (positions - start) % columns + across
        inside = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
        cells = take(self.cells, ops.where(inside, start + row * columns + column, 0))
        cells = cells * ops.cast(inside[..., None], cells.dtype)
        return ops.reshape(cells, (-1, positions.shape[1], 9 * cells.shape[-1]))


class Proposals(NamedTuple):
    """Regions `[B, R, 4]`, best first, and the slots in use. They carry no gradient."""

    boxes: Tensor
    mask: Tensor


class ProposalHead(keras.Layer):
    """The first stage, which gives each anchor an objectness logit and then a box code."""

    def __init__(self, channels: int, shapes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shapes = shapes
        self.hidden = conv(channels, channels, 3, activation="relu", dtype=self.dtype_policy)
        self.last = conv(channels, 5 * shapes, 1, dtype=self.dtype_policy)
        self.built = True

    def call(self, maps: Tensor, training: bool = False) -> Tensor:
        """Rate every anchor of a level, as `[B, anchors, 5]`."""
        return flatten_maps(self.last(self.hidden(maps, training=training)), 5)

    def at(self, table: LevelTable, anchors: Tensor) -> Tensor:
        """Rate `[B, N]` chosen anchors. Training on whole levels takes 1.2 times as long."""
        hidden = ops.relu(self._apply(self.hidden, table.patches(anchors // self.shapes)))
        count = anchors.shape[1]
        outputs = ops.reshape(self._apply(self.last, hidden), (-1, count * self.shapes, 5))
        firsts = ops.arange(count, dtype="int32") * self.shapes
        return take(outputs, firsts + anchors % self.shapes)

    def _apply(self, layer: keras.layers.Conv2D, patches: Tensor) -> Tensor:
        kernel = ops.reshape(ops.cast(layer.kernel, self.compute_dtype), (-1, layer.filters))
        rows = ops.reshape(patches, (-1, patches.shape[-1]))
        outputs = ops.matmul(rows, kernel) + ops.cast(layer.bias, self.compute_dtype)
        return ops.reshape(outputs, (-1, patches.shape[1], layer.filters))


def propose(
    outputs: Sequence[Tensor],
    anchors: Sequence[Anchors],
    images: Tensor,
    *,
    candidates: int | Tensor,
    max_iou: float,
    limit: int | Tensor,
) -> Proposals:
    """Take each level's best `candidates`, suppress within levels, and keep `limit` in all."""
    least = tf.minimum if tf.is_tensor(candidates) else min
    width = least(candidates, max(level.shape[1] for level in outputs))
    level_boxes, level_scores = [], []
    for level, level_anchors in zip(outputs, anchors, strict=True):
        taken = least(width, level.shape[1])
        logits, best = ops.top_k(level[..., 0], taken)
        references = ops.take(ops.cast(level_anchors.boxes(), level.dtype), best, axis=0)
        boxes = geometry.clip(ANCHOR_CODER.decode(take(level, best)[..., 1:], references), images)
        has_area = geometry.at_least(boxes, SMALLEST_PROPOSAL)
        scores = ops.where(has_area, ops.sigmoid(logits), DISCARDED)
        padding = ((0, 0), (0, width - taken))
        level_boxes.append(ops.pad(boxes, (*padding, (0, 0))))
        level_scores.append(ops.pad(scores, padding, constant_values=DISCARDED))
    boxes, scores = ops.stack(level_boxes, axis=2), ops.stack(level_scores, axis=2)
    kept = best_boxes(boxes, scores, DISCARDED, max_iou, limit)
    mask = ops.arange(limit, dtype="int32") < kept["num_detections"][:, None]
    boxes = ops.cast(kept["boxes"], outputs[0].dtype)
    return Proposals(geometry.unit_where_absent(boxes, mask), mask)


class RegionHead(keras.Layer):
    """The second stage, which classifies and refines pooled regions."""

    def __init__(self, pooled_width: int, width: int, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.pooled_width, self.num_classes = pooled_width, num_classes
        self.first = dense(pooled_width, width, activation="relu", dtype=policy)
        self.second = dense(width, width, activation="relu", dtype=policy)
        self.classes = dense(width, num_classes + 1, dtype=policy)
        self.codes = dense(width, 4 * num_classes, dtype=policy)
        self.built = True

    def call(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Give logits `[B, R, 1 + classes]`, background first, and codes `[B, R, classes, 4]`."""
        regions = pooled.shape[1]
        hidden = self.second(self.first(ops.reshape(pooled, (-1, self.pooled_width))))
        return (
            ops.reshape(self.classes(hidden), (-1, regions, self.num_classes + 1)),
            ops.reshape(self.codes(hidden), (-1, regions, self.num_classes, 4)),
        )


def roi_align(table: LevelTable, regions: Tensor, bins: int, for_loss: bool = True) -> Tensor:
    """Pool `[B, R, 4]` regions into `[B, R, bins, bins, C]`, as torchvision's unaligned RoIAlign.

    Each bin is a weighted sum of 16 cells of the region's own level. That is linear in the maps,
    so its second derivative is exact.
    """
    _, positions, channels = table.cells.shape
    regions = ops.stop_gradient(regions)
    limits = ops.cast(np.square(LEVEL_SIDES) * (1 - 1e-6), regions.dtype)
    level = ops.sum(ops.cast(geometry.area(regions)[..., None] >= limits, "int32"), axis=-1)
    start, rows, columns = table.layout(level)
    scaled = regions / ops.cast(tf.gather(STRIDES, level), regions.dtype)[..., None]
    row, row_weights = _taps(scaled[..., 1], scaled[..., 3], rows, bins)
    column, column_weights = _taps(scaled[..., 0], scaled[..., 2], columns, bins)

    first = ops.reshape(start + first_rows(start, positions), (-1, 1, 1))
    row_starts = first + row * ops.reshape(columns, (-1, 1, 1))
    # The axes are region, bin row, bin column, row tap, column tap.
    sources = row_starts[:, :, None, :, None] + column[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    cells = ops.reshape(ops.cast(table.cells, regions.dtype), (-1, channels))
    by_bin = (-1, (2 * SAMPLES) ** 2)
    sources, weights = ops.reshape(sources, by_bin), ops.reshape(weights, by_bin)
    pooled = weighted_sums(cells, sources, weights, for_loss)
    return ops.reshape(pooled, (-1, regions.shape[1], bins, bins, channels))


def _taps(start: Tensor, end: Tensor, length: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Find the cells that each bin reads along one axis, and their weights: `[B·R, bins, taps]`."""
    start, end, length = (ops.reshape(values, (-1, 1, 1)) for values in (start, end, length))
    fractions = (np.arange(bins * SAMPLES).reshape(bins, SAMPLES) + 0.5) / (bins * SAMPLES)
    at = start + ops.maximum(end - start, 1.0) * ops.cast(fractions, start.dtype)
    last = ops.cast(length - 1, at.dtype)
    share = ops.cast((at >= -1) & (at <= last + 1), at.dtype) / SAMPLES
    # A point outside, or made NaN by a diverged run, reads the first cell with no weight.
    at = ops.minimum(ops.relu(ops.where(share > 0, at, 0.0)), last)
    below = ops.floor(at)
    cells = ops.concatenate([below, ops.minimum(below + 1, last)], axis=-1)
    weights = ops.concatenate([(1 - (at - below)) * share, (at - below) * share], axis=-1)
    return ops.cast(cells, "int32"), weights


def weighted_sums(table: Tensor, rows: Tensor, weights: Tensor, for_loss: bool = True) -> Tensor:
    """Sum `weights · table[rows]` over the terms of those two `[N, terms]` constants.

    A gather's own gradient would keep every term's rows in memory. So `for_loss`, collecting and
    spreading are each defined as the other's gradient. A SavedModel could not hold those.
    """
    terms = list(zip(tf.unstack(rows, axis=1), tf.unstack(weights[..., None], axis=1), strict=True))
    length = tf.shape(table)[0]

    def summed(term: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        total = term(*terms[0])
        for at, weight in terms[1:]:
            with tf.control_dependencies([total]):
                total += term(at, weight)
        return total

    def gathered(cells: Tensor) -> Tensor:
        return summed(lambda at, weight: tf.gather(cells, at) * weight)

    @tf.custom_gradient
    def collect(cells: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return gathered(cells), spread

    @tf.custom_gradient
    def spread(sums: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        cells = summed(lambda at, weight: tf.math.unsorted_segment_sum(sums * weight, at, length))
        return cells, collect

    return collect(table) if for_loss else gathered(table)
