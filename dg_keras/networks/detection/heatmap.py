"""A detector that learns from points: a heat map for each class, whose peaks are the objects.

Each cell c learns, by cross-entropy, how near it is to the nearest point p of its class:

    target(c) = exp(−|c − p|² / 2σ²)

An image's loss is the sum over cells, divided by its number of points and by the area of one such
bump, so that it does not grow with a crowd or with the objects' size. No box is regressed, and no
cell is assigned to an object.
"""

import functools
import math
from typing import Annotated, Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras import randomness
from dg_keras.networks.backbones.backbone import Backbone
from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection import targets
from dg_keras.networks.detection.boxes import Truth, flatten_maps
from dg_keras.networks.detection.detector import (
    Count,
    Detector,
    Fraction,
    Positive,
    checked_settings,
)
from dg_keras.networks.detection.fcos import Tower
from dg_keras.networks.detection.pyramid import doubled, pyramid_on, shuffled
from dg_keras.networks.detection.suppression import dense_detections, marking_divergence
from dg_keras.networks.layer_hooks import accepts_empty_batch
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

STRIDES = (8, 16, 32)
CELL = 4
"""The pixels across a cell of the map. Each position of the finest level gives 2×2 cells."""
FIRST_BIAS = -3.0
NORM = 8  # The norm that stands for a maximum of bumps. Unlike that, it is a product of matrices.
EVEN_HEAT = 0.15
"""The height of a peak that scores 0.5. Doubt about an object's exact place flattens its peak: on
source domains of wheat and of trees, counts were about right above this height."""
Rate = Annotated[float, "at least 0 and under 1", lambda x: 0 <= x < 1]


@register
class HeatMap(Detector):
    """A detector for points: the peaks of a heat map, each in a square of `object_size`.

    Given boxes, it learns their centres.

    Args:
        backbone: Any of ours that has `feature_maps`.
        side_on_canvas: The objects' width in the pixels that it sees. A run works it out.
        pyramid_channels: The channels of the pyramid and of the head.
        head_convs: The head's convolutions.
        norm_groups: The groups of the head's GroupNorm.
        bump_width: The σ of the bump around a point, as a share of an object's width.
        channel_dropout: The share of the backbone's channels that each training image loses.
        candidates: The peaks that enter suppression.
        min_score: Peaks at or below it are not returned, unless the threshold is lower.
        nms_iou: Suppression drops a peak whose square overlaps that of a better one by more.
    """

    takes_prefix = True
    finest_stride = STRIDES[0]

    def __init__(
        self,
        backbone: Backbone,
        num_classes: int,
        max_detections: int = 300,
        *,
        score_threshold: float = 0.5,
        side_on_canvas: Positive = 32.0,
        pyramid_channels: Count = 32,
        head_convs: Count = 2,
        norm_groups: int = 8,
        bump_width: Positive = 0.25,
        channel_dropout: Rate = 0.0,
        candidates: Count = 1000,
        min_score: Fraction = 0.15,
        nms_iou: Fraction = 0.4,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, max_detections, score_threshold, **kwargs)
        self.__dict__.update(checked_settings(HeatMap.__init__, locals()))
        self.backbone = backbone
        self.pyramid = pyramid_on(backbone, pyramid_channels, STRIDES, self.dtype_policy)
        sizes = (pyramid_channels, head_convs, norm_groups, 4 * num_classes)
        self.tower = Tower(*sizes, FIRST_BIAS, dtype=self.dtype_policy)
        self.built = True

    @property
    def sigma(self) -> float:
        """The bumps' σ in pixels. A narrower one could fall between cells."""
        return max(self.bump_width * self.side_on_canvas, 0.75 * CELL)

    def loss_terms(self, batch: Batch, training: bool = False) -> dict[str, Tensor]:
        maps = self.feature_maps(batch["inputs"], training)
        seeds = randomness.seeds_of(batch)
        return self._head_losses({**batch, "maps": maps, "seeds": seeds}, training)

    @accepts_empty_batch
    def _head_losses(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        truth, maps = self.truth(batch), batch["maps"]
        if training and self.channel_dropout:
            maps = [self._dropped(level, batch["seeds"], at) for at, level in enumerate(maps[::-1])]
            maps.reverse()
        logits = self._logits(maps, training)
        losses = targets.sigmoid_cross_entropy(logits, self._bumps(truth, *logits.shape[1:3]))
        bump_area = 2 * math.pi * (self.sigma / CELL) ** 2
        count = targets.count_of(truth.mask, self.variable_dtype)
        return {"heat": ops.sum(losses, axis=(1, 2, 3)) / (bump_area * count)}

    @accepts_empty_batch
    def predictions(self, inputs: Tensor) -> dict[str, Tensor]:
        images, logits = self.canvas(inputs), self._logits(self.feature_maps(inputs))
        by_class = ops.sigmoid(logits)
        # Peaks are those of all classes together, so an object of a doubtful class counts once.
        heat = ops.minimum(ops.sum(by_class, axis=-1, keepdims=True), 1.0)
        smooth = _smoothed(_smoothed(heat, axis=1), axis=2)
        is_peak = smooth >= ops.max_pool(smooth, 3, 1, "same", data_format="channels_last")
        odds = heat * (1 - EVEN_HEAT)
        scores = ops.where(is_peak, odds / (odds + (1 - heat) * EVEN_HEAT), 0.0)
        best = tf.argmax(by_class, axis=-1, output_type=tf.int32)
        scores *= tf.one_hot(best, self.num_classes, dtype=scores.dtype)

        _, rows, columns, _ = heat.shape
        xs = self._places(columns)[:, None] + CELL * _to_summit(smooth, axis=2)
        ys = self._places(rows)[:, None, None] + CELL * _to_summit(smooth, axis=1)
        half = self.side_on_canvas / 2
        boxes = ops.concatenate([xs - half, ys - half, xs + half, ys + half], axis=-1)
        flat = flatten_maps(boxes, 4), flatten_maps(scores, self.num_classes)
        found = dense_detections(self, images, *flat, [rows * columns])
        return marking_divergence(found, images, [logits])

    def class_layers(self) -> list[keras.Layer]:
        return [self.tower.last]

    def _logits(self, maps: list[Tensor], training: bool = False) -> Tensor:
        """Compute the heat maps' logits, as `[B, rows, columns, classes]`."""
        levels = self.pyramid(maps, training=training)
        merged = functools.reduce(lambda coarse, fine: fine + doubled(coarse), levels[::-1])
        outputs = self.precise(self.tower([merged], training=training))
        return shuffled(ops.reshape(outputs, (-1, *merged.shape[1:3], 4 * self.num_classes)))

    def _bumps(self, truth: Truth, rows: int, columns: int) -> Tensor:
        """Draw the targets. Rows and columns are taken apart, so a crowd costs little memory."""
        points = geometry.centres(truth.boxes)

        def along(axis: int, cells: int) -> Tensor:
            gaps = (points[..., axis, None] - self._places(cells)) / self.sigma
            return ops.exp(-NORM / 2 * ops.square(gaps))

        classes = ops.where(truth.mask, truth.classes, -1)
        is_class = tf.one_hot(classes, self.num_classes, dtype=self.variable_dtype)
        across = along(0, columns)[..., None] * is_class[:, :, None]
        slots = geometry.length_of(points, 1)
        across = ops.reshape(across, (-1, slots, columns * self.num_classes))
        powers = tf.matmul(along(1, rows), across, transpose_a=True)
        bumps = ops.minimum(ops.power(powers, 1 / NORM), 1.0)
        return ops.stop_gradient(ops.reshape(bumps, (-1, rows, columns, self.num_classes)))

    def _dropped(self, level: Tensor, seeds: Tensor, number: int) -> Tensor:
        lots = randomness.uniform(seeds, level.shape[-1], f"channels {number}")
        kept = ops.cast(lots >= self.channel_dropout, level.dtype) / (1 - self.channel_dropout)
        return level * kept[:, None, None]

    def _places(self, cells: int) -> Tensor:
        """Give the pixels at which the centres of so many cells lie."""
        return self.precise(CELL * (np.arange(cells) + 0.5))


def _neighbours(maps: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Give the cell before each along rows (1) or columns (2), and the one after. Edges repeat."""

    def part(start: int | None, stop: int | None) -> Tensor:
        return maps[(slice(None),) * axis + (slice(start, stop),)]

    before, after = [part(None, 1), part(None, -1)], [part(1, None), part(-1, None)]
    return ops.concatenate(before, axis), ops.concatenate(after, axis)


def _smoothed(maps: Tensor, axis: int) -> Tensor:
    before, after = _neighbours(maps, axis)
    return (before + after) / 4 + maps / 2


def _to_summit(maps: Tensor, axis: int) -> Tensor:
    """Measure the cells from a peak to the top of the parabola through it and its neighbours."""
    before, after = _neighbours(maps, axis)
    bend = ops.maximum(2 * maps - before - after, 1e-6)
    return ops.clip((after - before) / (2 * bend), -0.5, 0.5)
