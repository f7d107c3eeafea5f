"""A detector's answers: boxes in each image's own pixels, and its backbone's pooled features."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.metrics.detection import DEFAULT_THRESHOLD
from dg_keras.networks.detection.detector import MAX_DETECTIONS
from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
from dg_keras.networks.detection.pyramid import PyramidBackbone
from dg_keras.networks.detection.suppression import counting
from dg_keras.networks.network import Network
from dg_keras.pipeline.preprocessing import fitted_shape, letterboxed, to_original_pixels
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.predict.predictor import Outputs, Predictor, tapped
from dg_keras.tensors import Tensor

UNCOUNTED = -1
"""An exported model's `count` for an image with more objects than it can return."""


class BoxPredictor(Predictor):
    """Predicts with a detector that sees each image whole, shrunk to fit its input."""

    fit = staticmethod(letterboxed)
    _keeps_limits = False

    def __init__(self, network: Network, classes: Sequence[str], image_size: int) -> None:
        super().__init__(network, classes, image_size)
        self.threshold = network.score_threshold

    @property
    def complete_above(self) -> float:
        # Detection accuracy has its own threshold, whatever the run counts by.
        return math.inf if self._keeps_limits else min(self.threshold, DEFAULT_THRESHOLD)

    def outputs(
        self, inputs: Tensor, originals: Tensor, threshold: Tensor, room: float | None = None
    ) -> Outputs:
        filled = tf.cast(fitted_shape(originals, self.image_size), tf.float32) / self.image_size
        found = detect_and_pool(self.network, inputs, filled, threshold, room)
        boxes = to_original_pixels(found["boxes"], originals, self.image_size)
        # A box that lay wholly on the canvas's padding has no area left.
        slots = tf.sequence_mask(found["num_detections"], tf.shape(boxes)[1])
        used = slots & tf.reduce_all(boxes[..., 2:] > boxes[..., :2], axis=-1)
        order = tf.argsort(tf.cast(~used, tf.int32), stable=True)

        def packed(values: Tensor, mask: Tensor) -> Tensor:
            return tf.gather(tf.where(mask, values, tf.zeros_like(values)), order, batch_dims=1)

        found |= {
            "boxes": packed(boxes, used[..., None]),
            "scores": packed(found["scores"], used),
            "classes": packed(found["classes"], used),
            "num_detections": tf.math.count_nonzero(used, axis=1, dtype=tf.int32),
        }
        return self.with_labels_and_count(found)

    def with_labels_and_count(self, found: Outputs) -> Outputs:
        """Add each box's class name and each image's count. Text comes last: a GPU holds none."""
        used = tf.sequence_mask(found["num_detections"], tf.shape(found["classes"])[1])
        ids = tf.where(used, found["classes"], len(self.classes))
        count = tf.math.count_nonzero(found["scores"] > self.threshold, axis=1, dtype=tf.int32)
        return found | {
            "labels": tf.gather([*self.classes, ""], ids),
            "count": tf.where(found["complete_above"] > self.threshold, UNCOUNTED, count),
        }

    def by_name(self, examples: Sequence[Example], inputs: Inputs) -> dict[str, Prediction]:
        found = super().by_name(examples, inputs)
        if self.tiling or self.network.max_detections >= MAX_DETECTIONS:
            return found
        # A lower max_detections is a benchmark's rule, which its scores keep and counts do not.
        lifted = np.float32(self.complete_above)
        rows = [at for at, e in enumerate(examples) if found[e.name].complete_above >= lifted]
        strict = copy.copy(self)
        strict._keeps_limits = True
        crowded = Predictor.by_name(
            strict, [examples[at] for at in rows], [inputs[at] for at in rows]
        )
        return found | {name: replace(found[name], within_limits=p) for name, p in crowded.items()}

    def without_padding(self, canvas: np.ndarray, shape: Tensor) -> np.ndarray:
        height, width = (max(int(side * self._scale(shape) + 1e-3), 1) for side in shape)
        return canvas[:height, :width]

    def to_prediction(self, found: dict[str, Any], shape: Tensor) -> Prediction:
        used = slice(found.get("num_detections"))  # A tiled image has no unused slots.
        labels = tuple(self.classes[at] for at in found["classes"][used].tolist())
        scores, boxes = found["scores"][used], found["boxes"][used]
        prediction = Prediction(labels, scores, boxes, complete_above=found["complete_above"].max())
        if not self.observes:
            return prediction
        # By the run's own threshold, so that another one makes no image unfamiliar.
        sure = boxes[scores > np.float32(self.network.score_threshold)]
        sides = np.sqrt((sure[:, 2:] - sure[:, :2]).prod(axis=1)) * self._scale(shape)
        side = float(np.median(sides)) if len(sides) else math.nan
        observation = Observation(np.atleast_2d(found["features"]), object_side=side)
        return replace(prediction, observation=observation)

    def _scale(self, shape: Tensor) -> float:
        """Return the network's pixels for each pixel of an image of this (height, width)."""
        return self.image_size / (self.tiling.span if self.tiling else int(max(shape)))


def detect_and_pool(
    network: Network, inputs: Tensor, filled: Tensor, threshold: Tensor, room: float | None = None
) -> Outputs:
    """Compute the network's `predictions`, with `features` and `complete_above` from that pass.

    The features are the mean of the backbone's last map. `filled` holds the shares of the canvas's
    height and width that each image covers. `threshold` and `room` are as `counting` takes them.
    """
    with counting(threshold, room) as state:
        found, maps = tapped(lambda: network.predictions(inputs), *_backbone_call(network))
    count = tf.shape(found["scores"])[0]
    cut = tf.reduce_max(state.cuts or [_lowest_score_if_full(found)], axis=0)[:count]
    if maps is not None and maps.shape.rank == 3:  # Tokens, in an order that only it knows.
        maps = tf.reduce_mean(maps, 1)
    if maps is None or maps.shape.rank not in (2, 4):
        # A user's detector that shows no backbone: all that is left to compare is its input.
        maps = tf.cast(tf.nest.flatten(inputs)[-1], tf.float32)
        maps = tf.concat([maps, tf.abs(maps - tf.roll(maps, (1, 1), (1, 2)))], -1)
    features = maps[:count] if maps.shape.rank == 2 else _mean_within(maps[:count], filled)
    detections = {key: found[key] for key in ("boxes", "scores", "classes", "num_detections")}
    return {**detections, "features": features, "complete_above": cut}


def _lowest_score_if_full(found: Outputs) -> Tensor:
    """Tell where a user's detector may have cut its boxes off. One with a single slot means to."""
    slots = tf.shape(found["scores"])[1]
    is_full = (found["num_detections"] == slots) & (slots > 1)
    return tf.where(is_full, tf.reduce_min(found["scores"], axis=1), 0.0)


def _backbone_call(network: Network) -> tuple[object, str]:
    """Find the layer, and its method, that computes the backbone's last map."""
    if isinstance(network, KerasCVDetector):
        backbone = network.model.backbone
        if isinstance(backbone, PyramidBackbone):
            return backbone.maps, "call"
        levels = backbone.pyramid_level_inputs
        return backbone.get_layer(levels[max(levels)]), "call"
    backbone = getattr(network, "backbone", None)
    for method in ("feature_maps", "call"):
        if hasattr(backbone, method):
            return backbone, method
    return network, "feature_maps"


def _mean_within(maps: Tensor, filled: Tensor) -> Tensor:
    """Average maps without their padding, or a photo's proportions would pass for its content."""

    def cover(axis: int) -> Tensor:
        cells = tf.cast(tf.shape(maps)[axis + 1], tf.float32)
        shares = tf.clip_by_value(filled[:, axis, None] * cells - tf.range(cells), 0.0, 1.0)
        return shares / tf.reduce_sum(shares, 1, keepdims=True)

    weights = cover(0)[:, :, None, None] * cover(1)[:, None, :, None]
    return tf.reduce_sum(maps * weights, (1, 2))
