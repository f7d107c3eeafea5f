"""A detector's answers: boxes in each image's own pixels, from one view or from tiles."""

import copy
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import tensorflow as tf

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example, images_of
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.metrics.detection import DEFAULT_THRESHOLD, best_threshold, threshold_sample
from dg_keras.networks.detection.detector import MAX_DETECTIONS
from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
from dg_keras.networks.detection.pyramid import PyramidBackbone
from dg_keras.networks.detection.suppression import Counting, counting, current_counting
from dg_keras.networks.network import Network
from dg_keras.pages import drawing
from dg_keras.pipeline.preprocessing import fitted_shape, letterboxed, to_original_pixels
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.predict.predictor import Predictor, tapped
from dg_keras.tensors import Tensor

# SEAM A vector for each image that a detector looks at: the mean of its backbone's last map.


def detect_and_pool(
    network: Network, inputs: Tensor, filled: Tensor, threshold: Tensor, room: float | None = None
) -> dict[str, Tensor]:
    """The network's `predictions`; and from the same pass, `features` and `complete_above`.

    `filled` holds the shares of the canvas's height and width that each image covers. `threshold`
    and `room` are those of a `Counting`.
    """
    with counting(threshold, room) as state:
        found, maps = tapped(lambda: network.predictions(inputs), *_backbone_call(network))
    count = tf.shape(found["scores"])[0]
    cut = tf.reduce_max(state.cuts or [_own_cut(found)], axis=0)[:count]
    if maps is not None and maps.shape.rank == 3:  # Tokens, in an order that only it knows.
        maps = tf.reduce_mean(maps, 1)
    if maps is None or maps.shape.rank not in (2, 4):
        # A user's detector that shows no backbone: all that is left to compare is its input.
        maps = tf.cast(tf.nest.flatten(inputs)[-1], tf.float32)
        maps = tf.concat([maps, tf.abs(maps - tf.roll(maps, (1, 1), (1, 2)))], -1)
    features = maps[:count] if maps.shape.rank == 2 else _mean_within(maps[:count], filled)
    return {**found, "features": features, "complete_above": cut}


def _own_cut(found: dict[str, Tensor]) -> Tensor:
    """For a user's detector that limits its boxes by itself. One with a single slot means it."""
    slots = tf.shape(found["scores"])[1]
    is_full = (found["num_detections"] == slots) & (slots > 1)
    return tf.where(is_full, tf.reduce_min(found["scores"], axis=1), 0.0)


def _backbone_call(network: Network) -> tuple[object, str]:
    if isinstance(network, KerasCVDetector):
        backbone = network.model.backbone
        if isinstance(backbone, PyramidBackbone):
            return backbone.maps, "call"
        levels = backbone.pyramid_level_inputs
        return backbone.get_layer(levels[max(levels)]), "call"
    backbone = getattr(network, "backbone", None)
    methods = (name for name in ("feature_maps", "call") if hasattr(backbone, name))
    return next(((backbone, name) for name in methods), (network, "feature_maps"))


def _mean_within(maps: Tensor, filled: Tensor) -> Tensor:
    """Without the padding, or a photo's proportions would pass for its content."""

    def cover(axis: int) -> Tensor:
        cells = tf.cast(tf.shape(maps)[axis + 1], tf.float32)
        shares = tf.clip_by_value(filled[:, axis, None] * cells - tf.range(cells), 0.0, 1.0)
        return shares / tf.reduce_sum(shares, 1, keepdims=True)

    weights = cover(0)[:, :, None, None] * cover(1)[:, None, :, None]
    return tf.reduce_sum(maps * weights, (1, 2))


Found = dict[str, Tensor]


log = logging.getLogger(__name__)
PICTURE_SIDE = 640
UNCOUNTED = -1
"""An exported model's `count` for an image with more objects than it can return."""


class BoxPredictor(Predictor):
    fit = staticmethod(letterboxed)
    _sample: Sequence[Example] = ()
    _room = 1.0
    _keeps_limits = False

    def __init__(self, network: Network, classes: Sequence[str], image_size: int) -> None:
        super().__init__(network, classes, image_size)
        self.threshold = network.score_threshold

    @property
    def complete_above(self) -> float:
        """Detection accuracy has its own threshold, whatever the run counts by."""
        return math.inf if self._keeps_limits else min(self.threshold, DEFAULT_THRESHOLD)

    def with_room_for(self, objects: int | None) -> Self:
        other = copy.copy(self)
        other._room = objects / self.network.max_detections if objects else 1.0
        return other

    def at_threshold(self, inputs: Tensor, originals: Tensor, threshold: Tensor) -> Found:
        with counting(threshold):
            return self.outputs_and_features(inputs, originals)

    def outputs_and_features(self, inputs: Tensor, originals: Tensor) -> Found:
        """Outside `at_threshold`, its arrays have a fixed size, as a portable file needs."""
        asked = current_counting.get() or Counting(self.threshold, self._room)
        filled = tf.cast(fitted_shape(originals, self.image_size), tf.float32) / self.image_size
        found = detect_and_pool(self.network, inputs, filled, asked.threshold, asked.room)
        boxes = to_original_pixels(found["boxes"], originals, self.image_size)
        # A box that lay wholly on the canvas's padding has no area left.
        slots = tf.sequence_mask(found["num_detections"], tf.shape(boxes)[1])
        used = slots & tf.reduce_all(boxes[..., 2:] > boxes[..., :2], axis=-1)
        order = tf.argsort(tf.cast(~used, tf.int32), stable=True)

        def packed(values: Tensor, mask: Tensor = used) -> Tensor:
            return tf.gather(tf.where(mask, values, tf.zeros_like(values)), order, batch_dims=1)

        rows = packed(boxes, used[..., None]), packed(found["scores"]), packed(found["classes"])
        counts, cut = tf.math.count_nonzero(used, axis=1, dtype=tf.int32), found["complete_above"]
        named = self._named(*rows, counts, cut)
        return {**named, "features": found["features"], "complete_above": cut}

    def observation(
        self, prediction: Prediction, found: dict[str, np.ndarray], shape: Tensor
    ) -> Observation:
        # By the run's own threshold, so that another one makes no image unfamiliar.
        boxes = prediction.above(self.network.score_threshold).boxes
        assert boxes is not None
        sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)) * self._scale(shape)
        side = float(np.median(sides)) if len(sides) else math.nan
        return Observation(np.atleast_2d(found["features"]), object_side=side)

    def unpadded(self, canvas: np.ndarray, shape: np.ndarray) -> np.ndarray:
        height, width = (max(int(side * self._scale(shape) + 1e-3), 1) for side in shape)
        return canvas[:height, :width]

    def _scale(self, shape: Tensor) -> float:
        """The network's pixels for each of the image's."""
        return self.image_size / int(max(shape))

    def _named(
        self, boxes: Tensor, scores: Tensor, classes: Tensor, used: Tensor, cut: Tensor
    ) -> dict[str, Tensor]:
        """Classes become text last of all, since a GPU holds no strings."""
        ids = tf.where(tf.sequence_mask(used, tf.shape(classes)[1]), classes, len(self.classes))
        count = tf.math.count_nonzero(scores > self.threshold, axis=1, dtype=tf.int32)
        return {
            "boxes": boxes,
            "scores": scores,
            "classes": classes,
            "labels": tf.gather([*self.classes, ""], ids),
            "num_detections": used,
            "count": tf.where(cut > self.threshold, UNCOUNTED, count),
        }

    def unbatched(self, found: dict[str, np.ndarray]) -> Iterator[Prediction]:
        for row, count in enumerate(found["num_detections"]):
            labels = tuple(label.decode() for label in found["labels"][row, :count])
            scores, boxes = found["scores"][row, :count], found["boxes"][row, :count]
            yield Prediction(labels, scores, boxes, complete_above=found["complete_above"][row])

    def by_name(self, examples: Sequence[Example], inputs: Inputs) -> dict[str, Prediction]:
        """A `max_detections` below the default is a benchmark's rule, which its scores keep."""
        found = super().by_name(examples, inputs)
        if self.network.max_detections >= MAX_DETECTIONS:
            return found
        lifted = np.float32(self.complete_above)
        rows = [at for at, e in enumerate(examples) if found[e.name].complete_above >= lifted]
        strict = copy.copy(self)
        strict._keeps_limits = True
        crowded = Predictor.by_name(
            strict, [examples[at] for at in rows], [inputs[at] for at in rows]
        )
        return found | {name: replace(found[name], within_limits=p) for name, p in crowded.items()}

    def calibration_sample(
        self, config: Config, train: Sequence[Example], val: Sequence[Example]
    ) -> list[Example]:
        self._sample = threshold_sample(train, val) if config.choose_threshold == "sources" else []
        return list(self._sample)

    def calibrate(
        self, config: Config, val: Sequence[Example], predictions: Mapping[str, Prediction]
    ) -> dict[str, Any]:
        given = config.settings[config.detector_name].get("score_threshold", DEFAULT_THRESHOLD)
        if given != DEFAULT_THRESHOLD or not config.choose_threshold:
            source = "given"
        elif any(example.box_labels for example in val):
            source = "sources" if self._sample else "validation"
            lowest = getattr(self.network, "min_score", 0.0)
            self.threshold = self.network.score_threshold = best_threshold(val, predictions, lowest)
        else:
            source = "default"
            log.info(
                "With no validation %s to choose it on, the counting threshold stays at %g.",
                *("box" if val else "split", self.threshold),
            )
        return {"counting": {"threshold": self.threshold, "source": source}}

    def pictures(self, examples: Sequence[Example]) -> Iterator[np.ndarray]:
        views = [self._view(example) for example in examples]
        found = self.predict([source for source, _ in views])
        for (source, truth), prediction in zip(views, found, strict=True):
            yield drawing.draw(source, prediction, self.threshold, truth, PICTURE_SIDE)

    def _view(self, example: Example) -> tuple[Source, np.ndarray | None]:
        return images_of([example])[0], example.boxes
