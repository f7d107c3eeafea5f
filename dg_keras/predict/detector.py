"""A detector's answers: boxes in each image's own pixels, from the whole image or tile by tile."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras.backend.devices import exact_float32
from dg_keras.cache.maps import ImageMaps
from dg_keras.data.dataset import Example
from dg_keras.data.io.images import Source
from dg_keras.data.io.limits import MAX_BOXES_PER_IMAGE
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.errors import UserError
from dg_keras.metrics.detection import DEFAULT_THRESHOLD
from dg_keras.networks.detection.detector import MAX_DETECTIONS
from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
from dg_keras.networks.detection.pyramid import PyramidBackbone
from dg_keras.networks.detection.seams import merge_tiles
from dg_keras.networks.detection.suppression import counting
from dg_keras.networks.network import Network
from dg_keras.pipeline import preprocessing
from dg_keras.pipeline.inference_batches import raising_errors, whole_images
from dg_keras.pipeline.preprocessing import Tiling, corners, fitted_shape, scaled_shape
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.predict.predictor import Outputs, Predictor, require_finite, tapped
from dg_keras.tensors import Tensor

UNCOUNTED = -1  # An exported model's `count` for an image with more objects than it can return.
TILES_SHOWN = 9  # The tiles that are measured for sharpness and exposure.
PER_BOX = ("boxes", "scores", "classes")
PER_TILE = ("features", "complete_above")


class BoxPredictor(Predictor):
    """Predicts with a detector that sees each image whole, shrunk to fit its input."""

    fit = staticmethod(preprocessing.letterboxed)
    _keeps_limits = False

    def __init__(self, network: Network, classes: Sequence[str], image_size: int) -> None:
        super().__init__(network, classes, image_size)
        self.threshold = network.score_threshold

    @property
    def complete_above(self) -> float:
        # Detection accuracy has its own threshold, whatever the run counts by.
        return math.inf if self._keeps_limits else min(self.threshold, DEFAULT_THRESHOLD)

    def outputs(
        self,
        inputs: Tensor,
        originals: Tensor,
        threshold: Tensor,
        filled: Tensor = 1.0,
        room: float | None = None,
    ) -> Outputs:
        fitted = tf.cast(fitted_shape(originals, self.image_size), tf.float32) / self.image_size
        found = _detect_and_pool(self.network, inputs, fitted * filled, threshold, room)
        boxes = preprocessing.to_original_pixels(found["boxes"], originals, self.image_size)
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
        return self.within_limits(super().by_name(examples, inputs), examples, inputs)

    def within_limits(
        self, found: dict[str, Prediction], examples: Sequence[Example], inputs: Inputs
    ) -> dict[str, Prediction]:
        """Add to these examples' predictions what a benchmark's lower max_detections leaves."""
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

    def for_windows(self) -> "BoxPredictor":
        """Make a copy whose `of_batch` takes canvases that are cut elsewhere, at any scale.

        It shares the compiled graph, unless that starts from cached maps.
        """
        other = copy.copy(self)
        other.tiling = other.maps = None
        if self.maps:
            other._compile()
        return other

    def without_padding(self, canvas: np.ndarray, shape: Tensor) -> np.ndarray:
        height, width = (max(int(side * self._scale(shape) + 1e-3), 1) for side in shape)
        return canvas[:height, :width]

    def to_prediction(self, found: dict[str, Any], shape: Tensor, pixels: list) -> Prediction:
        used = slice(found.get("num_detections"))  # A tiled image has no unused slots.
        labels = tuple(self.classes[at] for at in found["classes"][used].tolist())
        scores, boxes, observation = found["scores"][used], found["boxes"][used], None
        require_finite(scores)
        if self.observes:
            # By the run's own threshold, so that another one makes no image unfamiliar.
            sure = boxes[scores > np.float32(self.network.score_threshold)]
            sides = np.sqrt((sure[:, 2:] - sure[:, :2]).prod(axis=1)) * self._scale(shape)
            side = float(np.median(sides)) if len(sides) else math.nan
            observation = Observation(np.atleast_2d(found["features"]), pixels, object_side=side)
        return Prediction(labels, scores, boxes, observation, found["complete_above"].max())

    def _scale(self, shape: Tensor) -> float:
        """Return the network's pixels for each pixel of an image of this (height, width)."""
        return self.image_size / (self.tiling.span if self.tiling else int(max(shape)))


class TiledPredictor(BoxPredictor):
    """Predicts with a detector that sees overlapping tiles, whose boxes are then merged."""

    tiling: Tiling

    def __init__(self, network: Network, classes: Sequence[str], tiling: Tiling) -> None:
        super().__init__(network, classes, tiling.size)
        self.tiling = tiling

    def image_outputs(self, image: Tensor, threshold: Tensor) -> Outputs:
        """Compute one uint8 image's merged detections, as a graph."""
        detect = partial(self._on_tiles, shape=tf.shape(image)[:2], threshold=threshold)
        found = detect_in_tiles(detect, image, self.tiling, self.batch_size)
        return without_the_faintest(found, threshold)

    def _tile_pixels(self, image: Tensor) -> list[np.ndarray]:
        """Return what the network sees of a few tiles that are spread over an image."""
        frames = self.tiling.windows(tf.shape(image)).numpy().reshape(-1, 4)
        spread = np.linspace(0, len(frames) - 1, min(len(frames), TILES_SHOWN)).round().astype(int)
        canvases = (self.tiling.canvas(image, frame).numpy() for frame in frames[spread])
        return [self.without_padding(canvas, np.array(image.shape[:2])) for canvas in canvases]

    def pixels_of(self, sources: Sequence[Source]) -> Iterator[np.ndarray]:
        return (self._tile_pixels(tile)[0] for tile in raising_errors(whole_images(sources)))

    def read_from(self, maps: ImageMaps) -> None:
        def detect(tiles: Tensor, shape: Tensor, threshold: Tensor) -> Outputs:
            return _used_slots(self._on_tiles(tiles, shape, threshold))

        def merge(found: Outputs, shape: Tensor, threshold: Tensor) -> Outputs:
            return without_the_faintest(_merged(found, shape, self.tiling), threshold)

        others = tf.TensorSpec((2,), tf.int32), tf.TensorSpec(())
        self.maps = maps
        self._detect = tf.function(detect, autograph=False).get_concrete_function(
            maps.cache.specs, *others
        )
        outputs = self._detect.structured_outputs.items()
        tiles = {key: tf.TensorSpec((None, *t.shape[1:]), t.dtype) for key, t in outputs}
        self._merge = tf.function(merge, [tiles, *others], autograph=False)

    def _compile(self) -> None:
        super()._compile()
        signature = [tf.TensorSpec((None, None, 3), tf.uint8), tf.TensorSpec(())]
        self._compiled_image = self.traced(self.image_outputs, signature)

    def _on_tiles(self, inputs: Tensor, shape: Tensor, threshold: Tensor) -> Outputs:
        """Detect on some tiles of an image of this (height, width)."""
        span = self.tiling.span
        shown = scaled_shape(tf.minimum(shape, span), span, self.image_size)
        filled = tf.cast(shown, tf.float32)[None] / self.image_size
        return _detect_and_pool(self.network, inputs, filled, threshold)

    def _of_images(self, sources: Sequence[Source]) -> Iterator[Prediction | UserError]:
        for image in whole_images(sources):
            if isinstance(image, UserError):
                yield image
                continue
            with exact_float32():
                found = self._compiled_image(image, np.float32(self.complete_above))
            pixels = self._tile_pixels(image) if self.observes else []
            yield self.to_prediction(
                tf.nest.map_structure(np.asarray, found), image.shape[:2], pixels
            )

    def _of_maps(self, maps: ImageMaps, sources: Sequence[Source]) -> Iterator[Prediction]:
        threshold = tf.constant(self.complete_above, tf.float32)
        for source in sources:
            shape = tf.constant(maps.shape(source))
            batches = maps.batches([source], self.batch_size)
            parts = [self._detect(tiles, shape, threshold) for tiles in batches]
            found = {key: tf.concat([part[key] for part in parts], 0) for key in parts[0]}
            found = tf.nest.map_structure(np.asarray, self._merge(found, shape, threshold))
            yield self.to_prediction(found, shape, [])


def _detect_and_pool(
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


def detect_in_tiles(
    detect: Callable[[Tensor], Outputs], image: Tensor, tiling: Tiling, batch_size: int
) -> Outputs:
    """Compute the `boxes`, `scores` and `classes` of a uint8 image, best first.

    Any `PER_TILE` outputs of `detect` come back too. Only `batch_size` tiles at a time are ever
    floating point.
    """
    frames = tf.reshape(tiling.windows(tf.shape(image)), (-1, 4))
    canvas = tf.autograph.experimental.do_not_convert(lambda frame: tiling.canvas(image, frame))
    spec = tf.TensorSpec((tiling.size, tiling.size, 3))
    batches = -(-tf.shape(frames)[0] // batch_size)
    types = dict.fromkeys(("boxes", "scores", *PER_TILE), tf.float32)
    types |= dict.fromkeys(("classes", "num_detections"), tf.int32)
    shapes = {}

    def next_batch(number: Tensor, parts: dict[str, tf.TensorArray]) -> tuple[Tensor, Outputs]:
        own = frames[number * batch_size : (number + 1) * batch_size]
        canvases = tf.map_fn(canvas, own, fn_output_signature=spec)
        found = _used_slots(detect(tf.ensure_shape(canvases, (None, *spec.shape))))
        shapes.update({key: (None, *found[key].shape[1:]) for key in types if key in found})
        return number + 1, parts | {key: parts[key].write(number, found[key]) for key in shapes}

    empty = {key: tf.TensorArray(kind, batches, infer_shape=False) for key, kind in types.items()}
    _, parts = tf.while_loop(
        lambda number, _: number < batches, next_batch, (0, empty), parallel_iterations=1
    )
    found = {key: tf.ensure_shape(parts[key].concat(), shapes[key]) for key in shapes}
    return _merged(found, tf.shape(image)[:2], tiling)


def without_the_faintest(found: Outputs, threshold: Tensor) -> Outputs:
    """Keep as many boxes as a predictions file may hold, yet every one that counts."""
    counted = tf.math.count_nonzero(found["scores"] > threshold, dtype=tf.int32)
    kept = tf.maximum(counted, MAX_BOXES_PER_IMAGE)
    return {key: rows[:kept] if key in PER_BOX else rows for key, rows in found.items()}


def _used_slots(found: Outputs) -> Outputs:
    """List the boxes tile after tile, so that batches of any width can be concatenated."""
    used = tf.sequence_mask(found["num_detections"], tf.shape(found["scores"])[1])
    return found | {key: tf.gather_nd(found[key], tf.where(used)) for key in PER_BOX}


def _merged(found: Outputs, image_shape: Tensor, tiling: Tiling) -> Outputs:
    """Move the `_used_slots` of all an image's tiles into its pixels, and merge them."""
    counts = found["num_detections"]
    used = tf.sequence_mask(counts, tf.maximum(tf.reduce_max(counts), 1))
    places, found = tf.cast(tf.where(used), tf.int32), dict(found)
    for key in PER_BOX:
        shape = [*tf.unstack(tf.shape(used)), *found[key].shape[1:]]
        found[key] = tf.scatter_nd(places, found[key], shape)
    windows = tiling.windows(image_shape)
    frames, shape = tf.reshape(windows, (-1, 4)), tf.minimum(image_shape, tiling.span)
    stretch = corners(shape) / corners(scaled_shape(shape, tiling.span, tiling.size))
    origins = tf.cast(tf.tile(frames[:, None, :2], (1, 1, 2)), tf.float32)
    boxes = tf.clip_by_value(found["boxes"] * stretch, 0.0, corners(shape)) + origins
    others = {key: found[key] for key in PER_TILE if key in found}
    return merge_tiles({**found, "boxes": boxes}, windows) | others
