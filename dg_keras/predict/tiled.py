"""Detection on a large image, tile by tile, in one graph for validation, `predict` and export."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from dg_keras.backend.devices import exact_float32
from dg_keras.cache.maps import ImageMaps
from dg_keras.data.io.images import Source
from dg_keras.data.io.limits import MAX_BOXES_PER_IMAGE
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.networks.detection.seams import merge_tiles
from dg_keras.networks.network import Network
from dg_keras.pipeline.inference_batches import whole_images
from dg_keras.pipeline.preprocessing import Tiling, corners, scaled_shape
from dg_keras.predict.detector import BoxPredictor, detect_and_pool
from dg_keras.predict.predictor import Outputs
from dg_keras.tensors import Tensor

TILES_SHOWN = 9
"""So many tiles' pixels are measured for sharpness and exposure."""
PER_BOX = ("boxes", "scores", "classes")
PER_TILE = ("features", "complete_above")


class TiledPredictor(BoxPredictor):
    """Predicts with a detector that sees overlapping tiles, whose boxes are then merged."""

    tiling: Tiling

    def __init__(self, network: Network, classes: Sequence[str], tiling: Tiling) -> None:
        super().__init__(network, classes, tiling.size)
        self.tiling = tiling

    def image_outputs(self, image: Tensor, threshold: Tensor) -> Outputs:
        """Compute one uint8 image's merged detections, as a graph."""

        def detect(canvases: Tensor) -> Outputs:
            return self._on_tiles(canvases, tf.shape(image)[:2], threshold)

        found = detect_in_tiles(detect, image, self.tiling, self.batch_size)
        return without_the_faintest(found, threshold)

    def tile_pixels(self, image: Tensor) -> list[np.ndarray]:
        """Return what the network sees of a few tiles that are spread over an image."""
        frames = self.tiling.windows(tf.shape(image)).numpy().reshape(-1, 4)
        spread = np.linspace(0, len(frames) - 1, min(len(frames), TILES_SHOWN)).round().astype(int)
        canvases = (self.tiling.canvas(image, frame).numpy() for frame in frames[spread])
        return [self.without_padding(canvas, np.array(image.shape[:2])) for canvas in canvases]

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
        return detect_and_pool(self.network, inputs, filled, threshold)

    def _of_images(self, sources: Sequence[Source]) -> Iterator[Prediction | UserError]:
        for image in whole_images(sources):
            if isinstance(image, UserError):
                yield image
                continue
            with exact_float32():
                found = self._compiled_image(image, np.float32(self.complete_above))
            prediction = self.to_prediction(_as_arrays(found), image.shape[:2])
            if prediction.observation:
                observation = replace(prediction.observation, pixels=self.tile_pixels(image))
                prediction = replace(prediction, observation=observation)
            yield prediction

    def _of_maps(self, maps: ImageMaps, sources: Sequence[Source]) -> Iterator[Prediction]:
        threshold = tf.constant(self.complete_above, tf.float32)
        for source in sources:
            shape = tf.constant(maps.shape(source))
            batches = maps.batches([source], self.batch_size)
            parts = [self._detect(tiles, shape, threshold) for tiles in batches]
            found = {key: tf.concat([part[key] for part in parts], 0) for key in parts[0]}
            yield self.to_prediction(_as_arrays(self._merge(found, shape, threshold)), shape)


def detect_in_tiles(
    detect: Callable[[Tensor], Outputs], image: Tensor, tiling: Tiling, batch_size: int
) -> Outputs:
    """Compute the `boxes`, `scores` and `classes` of a uint8 image, best first.

    Any `PER_TILE` outputs of `detect` come back too. Only `batch_size` tiles at a time are ever
    floating point.
    """
    frames = tf.reshape(tiling.windows(tf.shape(image)), (-1, 4))

    @tf.autograph.experimental.do_not_convert
    def canvas(frame: Tensor) -> Tensor:
        return tiling.canvas(image, frame)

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


def _as_arrays(found: Outputs) -> dict[str, np.ndarray]:
    return {key: found[key].numpy() for key in (*PER_BOX, *PER_TILE)}
