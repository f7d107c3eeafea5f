"""FCOS (Tian et al. 2019), with torchvision's architecture and losses, normalised per image."""

import math
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.errors import unknown
from dg_keras.networks.backbones.backbone import Backbone
from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection import targets
from dg_keras.networks.detection.boxes import Truth, flatten_maps, length_of, take
from dg_keras.networks.detection.detector import (
    Count,
    Detector,
    Fraction,
    Positive,
    checked_settings,
)
from dg_keras.networks.detection.pyramid import RARE_CLASS_BIAS, Grid, GroupNorm, conv, pyramid_on
from dg_keras.networks.detection.suppression import dense_detections, marking_divergence
from dg_keras.networks.layer_hooks import accepts_empty_batch
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

STRIDES = (8, 16, 32, 64, 128)
REACHES = ((0, 64), (64, 128), (128, 256), (256, 512), (512, math.inf))
"""Each level's range, in pixels, for the distance from a point to its box's farthest side."""
DISTANCES = {"relu": ops.relu, "softplus": lambda raw: ops.softplus(raw + 2)}
"""Activations that give distances in strides. With ReLU, half the sides start with no gradient."""


class Tower(keras.Layer):
    """Convolutions with GroupNorm, then an output convolution. All levels share it."""

    def __init__(
        self, channels: int, depth: int, groups: int, outputs: int, bias: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.convs = [conv(channels, channels, 3, dtype=policy) for _ in range(depth)]
        self.norms = [GroupNorm(channels, groups, dtype=policy) for _ in range(depth)]
        start = keras.initializers.Constant(bias)
        self.last = conv(channels, outputs, 3, bias_initializer=start, dtype=policy)
        self.built = True

    def call(self, levels: list[Tensor], training: bool = False) -> Tensor:
        outputs = []
        for maps in levels:
            for convolve, norm in zip(self.convs, self.norms, strict=True):
                maps = norm(convolve(maps, training=training), training=training)
            outputs.append(flatten_maps(self.last(maps, training=training), self.last.filters))
        return ops.concatenate(outputs, axis=1)


class HeadOutputs(NamedTuple):
    """The head's outputs at each point of each level."""

    grids: list[Grid]
    points: Tensor
    class_logits: Tensor
    boxes: Tensor
    centreness_logits: Tensor


@register
class FCOS(Detector):
    """An anchor-free detector: each point of five levels gives a class, a box and its centre-ness.

    The defaults are torchvision's, except `max_detections`, which there is 100.

    Args:
        backbone: Any of ours that has `feature_maps`.
        pyramid_channels: The channels of the five levels (strides 8 to 128) and of the head.
        head_convs: The convolutions in each of the two towers.
        norm_groups: The groups of the towers' GroupNorm.
        centre_radius: A point learns a box if it is within this many strides of the centre.
        candidates: The boxes per level that enter suppression.
        min_score: Boxes at or below it are not returned, unless the threshold is lower.
        nms_iou: Suppression drops a box that overlaps a better one of its class by more.
        distance_activation: Turns outputs into a point's distances from its box's sides.
            `softplus` starts them at two strides, and learns sooner.
        giou_weight: Multiplies the loss term `box`.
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
        pyramid_channels: Count = 256,
        head_convs: Count = 4,
        norm_groups: int = 32,
        centre_radius: Positive = 1.5,
        candidates: Count = 1000,
        min_score: Fraction = 0.2,
        nms_iou: Fraction = 0.6,
        distance_activation: Literal["relu", "softplus"] = "relu",
        giou_weight: Positive = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, max_detections, score_threshold, **kwargs)
        self.__dict__.update(checked_settings(FCOS.__init__, locals()))
        if distance_activation not in DISTANCES:
            raise unknown("distance_activation", distance_activation, DISTANCES)
        policy = self.dtype_policy
        self.backbone = backbone
        self.pyramid = pyramid_on(backbone, pyramid_channels, STRIDES, policy)
        tower = (pyramid_channels, head_convs, norm_groups)
        self.class_tower = Tower(*tower, num_classes, RARE_CLASS_BIAS, dtype=policy)
        self.box_tower = Tower(*tower, 5, dtype=policy)  # Four distances, and centre-ness.
        self.built = True

    def loss_terms(self, batch: Batch, training: bool = False) -> dict[str, Tensor]:
        maps = self.feature_maps(batch["inputs"], training)
        return self._head_losses({**batch, "maps": maps}, training)

    @accepts_empty_batch
    def _head_losses(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        truth = self.truth(batch)
        outputs = self._outputs(self.canvas(batch["inputs"]), batch["maps"], training)
        slots, positive = assign_points(outputs.grids, truth, self.centre_radius)
        true_boxes = take(truth.boxes, slots)
        true_classes = ops.where(positive, take(truth.classes, slots), -1)
        is_class = tf.one_hot(true_classes, self.num_classes, dtype=self.variable_dtype)

        focal = targets.focal_loss(outputs.class_logits, is_class)
        box = 1 - geometry.generalised_iou(outputs.boxes, true_boxes)
        centre = targets.sigmoid_cross_entropy(
            outputs.centreness_logits, centreness(outputs.points, true_boxes)
        )
        count = targets.count_of(positive, self.variable_dtype)
        return {
            "classification": ops.sum(focal, axis=(1, 2)) / count,
            "box": self.giou_weight * targets.sum_over(box, positive) / count,
            "centreness": targets.sum_over(centre, positive) / count,
        }

    @accepts_empty_batch
    def predictions(self, inputs: Tensor) -> dict[str, Tensor]:
        images = self.canvas(inputs)
        outputs = self._outputs(images, self.feature_maps(inputs))
        centred = ops.sigmoid(outputs.centreness_logits)[..., None]
        scores = ops.sqrt(ops.sigmoid(outputs.class_logits) * centred)
        level_sizes = [grid.rows * grid.columns for grid in outputs.grids]
        found = dense_detections(self, images, outputs.boxes, scores, level_sizes)
        raw = [outputs.class_logits, outputs.boxes, outputs.centreness_logits]
        return marking_divergence(found, images, raw)

    def class_layers(self) -> list[keras.Layer]:
        return [self.class_tower.last]

    def _outputs(self, images: Tensor, maps: list[Tensor], training: bool = False) -> HeadOutputs:
        levels = self.pyramid(maps, training=training)
        grids = [Grid.of(level, images) for level in levels]
        points = self.precise(np.concatenate([grid.points() for grid in grids]))
        strides = np.repeat(STRIDES, [grid.rows * grid.columns for grid in grids])
        regression = self.precise(self.box_tower(levels, training=training))
        in_strides = DISTANCES[self.distance_activation](regression[..., :4])
        boxes = geometry.around(points, in_strides * self.precise(strides[:, None]))
        class_logits = self.precise(self.class_tower(levels, training=training))
        return HeadOutputs(grids, points, class_logits, boxes, regression[..., 4])


def assign_points(grids: list[Grid], truth: Truth, radius: float) -> tuple[Tensor, Tensor]:
    """Find the slot of each point's true box, and whether it has one: both `[B, points]`.

    A point takes the smallest box that holds it near the centre and suits its level.
    """
    # Rounded in float32 as torchvision's is, so that near ties fall to the same box.
    preference = ops.cast(1e8 - geometry.area(truth.boxes), "float32")
    preference = ops.where(truth.mask, preference, 0.0)[:, None, None]
    levels = [
        _strongest_claims(grid, truth, preference, radius * stride, reaches)
        for grid, stride, reaches in zip(grids, STRIDES, REACHES, strict=True)
    ]
    slots, claims = (ops.concatenate(parts, axis=1) for parts in zip(*levels, strict=True))
    return slots, claims > 0


def _strongest_claims(
    grid: Grid, truth: Truth, preference: Tensor, radius: float, reaches: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    # Columns and rows are tested apart, so few operations span all points and all boxes.
    across = _reach(grid.xs, truth.boxes[..., 0::2], radius)[:, None]
    down = _reach(grid.ys, truth.boxes[..., 1::2], radius)[:, :, None]
    points = grid.rows * grid.columns

    def claims(cut: targets.Cut) -> Tensor:
        reach = ops.maximum(cut(across, 3), cut(down, 3))
        suited = ops.cast((reach > reaches[0]) & (reach < reaches[1]), "float32")
        return ops.reshape(suited * cut(preference, 3), (-1, points, length_of(reach, 3)))

    return targets.highest(claims, truth.slots, 2 * points, truth.used)


def _reach(positions: np.ndarray, spans: Tensor, radius: float) -> Tensor:
    """Measure from each position to each span's farther end; infinite if not near its middle."""
    at = ops.cast(positions[:, None], spans.dtype)
    start, end = spans[:, None, :, 0], spans[:, None, :, 1]
    near = (at > start) & (at < end) & (ops.abs(at - (start + end) / 2) < radius)
    return ops.where(near, ops.maximum(at - start, end - at), math.inf)


def centreness(points: Tensor, boxes: Tensor) -> Tensor:
    """Compute centre-ness: 1 at a box's centre, falling to 0 at its sides and beyond."""
    before, after = points - boxes[..., :2], boxes[..., 2:] - points
    balance = ops.relu(ops.minimum(before, after)) / ops.maximum(before, after)
    return ops.sqrt(balance[..., 0] * balance[..., 1])
