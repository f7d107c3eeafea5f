"""Detection on a large image, tile by tile, in one graph for validation, `predict` and export."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from dg_keras.backend.devices import exact_float32
from dg_keras.cache.maps import ImageMaps
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.data.io.images import Source
from dg_keras.data.io.limits import MAX_BOXES_PER_IMAGE
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.networks.detection.seams import merge_tiles
from dg_keras.networks.network import Network
from dg_keras.pages import drawing
from dg_keras.pipeline.decoding import decode
from dg_keras.pipeline.inference_batches import raising_errors, whole_images
from dg_keras.pipeline.preprocessing import Tiling, corners, scaled_shape
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.predict.detector import BoxPredictor, Found, detect_and_pool, log
from dg_keras.predict.predictor import Predictor, for_each_image
from dg_keras.tensors import Tensor

SLOTS = ("boxes", "scores", "classes")
"""The keys with a slot for each box. A crowded batch of tiles has more slots than the others."""
OF_EACH_TILE = ("features", "complete_above")


def detect_in_tiles(
    detect: Callable[[Tensor], Found], image: Tensor, tiling: Tiling, batch_size: int
) -> Found:
    """The `boxes`, `scores` and `classes` of a uint8 image, best first.

    If `detect` gives any of `OF_EACH_TILE`, they come back too. Only `batch_size` tiles at a time
    are ever floating point.
    """
    frames = tf.reshape(tiling.windows(tf.shape(image)), (-1, 4))

    @tf.autograph.experimental.do_not_convert
    def canvas(frame: Tensor) -> Tensor:
        return tiling.canvas(image, frame)

    spec = tf.TensorSpec((tiling.size, tiling.size, 3))
    batches = -(-tf.shape(frames)[0] // batch_size)
    kinds = {"boxes": tf.float32, "scores": tf.float32, "classes": tf.int32}
    kinds |= {"num_detections": tf.int32, **dict.fromkeys(OF_EACH_TILE, tf.float32)}
    shapes = {}

    def next_batch(number: Tensor, parts: dict[str, tf.TensorArray]) -> tuple[Tensor, Found]:
        own = frames[number * batch_size : (number + 1) * batch_size]
        found = detect(
            tf.ensure_shape(tf.map_fn(canvas, own, fn_output_signature=spec), (None, *spec.shape))
        )
        found = unpadded(found)
        shapes.update({key: (None, *found[key].shape[1:]) for key in kinds if key in found})
        return number + 1, parts | {key: parts[key].write(number, found[key]) for key in shapes}

    _, parts = tf.while_loop(
        lambda number, _: number < batches,
        next_batch,
        (0, {key: tf.TensorArray(kind, batches, infer_shape=False) for key, kind in kinds.items()}),
        parallel_iterations=1,
    )
    found = {key: tf.ensure_shape(parts[key].concat(), shapes[key]) for key in shapes}
    return joined(found, tf.shape(image)[:2], tiling)


def unpadded(found: Found) -> Found:
    """The slots in use, tile after tile, so that batches of any width can be concatenated."""
    used = tf.sequence_mask(found["num_detections"], tf.shape(found["scores"])[1])
    return found | {key: tf.gather_nd(found[key], tf.where(used)) for key in SLOTS}


def joined(found: Found, image_shape: Tensor, tiling: Tiling) -> Found:
    """From the `unpadded` detections on each tile of an image, in order, to those of the image."""
    counts = found["num_detections"]
    used = tf.sequence_mask(counts, tf.maximum(tf.reduce_max(counts), 1))
    places, found = tf.cast(tf.where(used), tf.int32), dict(found)
    for key in SLOTS:
        shape = [*tf.unstack(tf.shape(used)), *found[key].shape[1:]]
        found[key] = tf.scatter_nd(places, found[key], shape)
    windows = tiling.windows(image_shape)
    frames, shape = tf.reshape(windows, (-1, 4)), tf.minimum(image_shape, tiling.span)
    stretch = corners(shape) / corners(scaled_shape(shape, tiling.span, tiling.size))
    origins = tf.cast(tf.tile(frames[:, None, :2], (1, 1, 2)), tf.float32)
    boxes = tf.clip_by_value(found["boxes"] * stretch, 0.0, corners(shape)) + origins
    others = {key: found[key] for key in OF_EACH_TILE if key in found}
    return merge_tiles({**found, "boxes": boxes}, windows) | others


def without_the_faintest(found: Found, threshold: Tensor) -> Found:
    """As many boxes as a predictions file may hold, yet every one that counts."""
    counted = tf.math.count_nonzero(found["scores"] > threshold, dtype=tf.int32)
    kept = tf.maximum(counted, MAX_BOXES_PER_IMAGE)
    return {key: rows[:kept] if key in SLOTS else rows for key, rows in found.items()}


TILES_SHOWN = 9


class TiledPredictor(BoxPredictor):
    tiling: Tiling

    def __init__(self, network: Network, classes: Sequence[str], tiling: Tiling) -> None:
        super().__init__(network, classes, tiling.size)
        self.tiling = tiling

    def _compile(self) -> None:
        super()._compile()
        signature = [tf.TensorSpec((None, None, 3), tf.uint8), tf.TensorSpec(())]
        self._compiled_tiles = self.traced(self._in_tiles, signature)

    def _in_tiles(self, image: Tensor, threshold: Tensor) -> Found:
        def detect(canvases: Tensor) -> Found:
            return self._on_tiles(canvases, tf.shape(image)[:2], threshold)

        found = detect_in_tiles(detect, image, self.tiling, self.batch_size)
        return without_the_faintest(found, threshold)

    def _on_tiles(self, inputs: Tensor, shape: Tensor, threshold: Tensor) -> Found:
        """For some tiles of an image of this (height, width)."""
        span = self.tiling.span
        shown = scaled_shape(tf.minimum(shape, span), span, self.image_size)
        filled = tf.cast(shown, tf.float32)[None] / self.image_size
        return detect_and_pool(self.network, inputs, filled, threshold)

    def _scale(self, shape: Tensor) -> float:
        return self.image_size / self.tiling.span

    def _frames(self, image: Tensor) -> np.ndarray:
        return self.tiling.windows(tf.shape(image)).numpy().reshape(-1, 4)

    def _tile_pixels(self, image: Tensor) -> list[np.ndarray]:
        """Of a few tiles that are spread over the image."""
        frames = self._frames(image)
        spread = np.linspace(0, len(frames) - 1, min(len(frames), TILES_SHOWN)).round().astype(int)
        canvases = (self.tiling.canvas(image, frame).numpy() for frame in frames[spread])
        return [self.unpadded(canvas, np.array(image.shape[:2])) for canvas in canvases]

    def pixels_of(self, sources: Sequence[Source]) -> Iterator[np.ndarray]:
        return (self._tile_pixels(image)[0] for image in raising_errors(whole_images(sources)))

    def samples(self, source: Source, count: int, random: np.random.Generator) -> list[Source]:
        (image,) = raising_errors(whole_images([source]))
        tiles: list[Source] = []
        for left, top, right, bottom in random.permutation(self._frames(image))[:count]:
            png = io.BytesIO()
            Image.fromarray(image[top:bottom, left:right].numpy()).save(
                png, "PNG", compress_level=1
            )
            tiles.append(png.getvalue())
        return tiles

    def served(self, image_bytes: Tensor) -> dict[str, Tensor]:
        """One image at a time, then padded to the most detections among them."""

        def of_one(encoded: Tensor) -> tuple[Any, Tensor]:
            found = self._in_tiles(decode(encoded), self.complete_above)
            return tuple(found[key] for key in SLOTS), tf.reduce_max(found["complete_above"])

        kinds = (((None, 4), tf.float32), ((None,), tf.float32), ((None,), tf.int32))
        specs = tuple(tf.RaggedTensorSpec(*kind, ragged_rank=0) for kind in kinds)
        found, cut = for_each_image(
            of_one, image_bytes, fn_output_signature=(specs, tf.float32), parallel_iterations=1
        )
        boxes, scores, classes = (rows.to_tensor() for rows in found)
        return self._named(boxes, scores, classes, tf.cast(found[1].row_lengths(), tf.int32), cut)

    def of_images(self, sources: Sequence[Source]) -> Iterator[Prediction | UserError]:
        for image in whole_images(sources):
            if isinstance(image, UserError):
                yield image
                continue
            with exact_float32():
                found = self._compiled_tiles(image, np.float32(self.complete_above))
            yield self._prediction(found, image.shape[:2], image)

    def read_from(self, maps: ImageMaps) -> None:
        def detect(tiles: Tensor, shape: Tensor, threshold: Tensor) -> Found:
            return unpadded(self._on_tiles(tiles, shape, threshold))

        def join(found: Found, shape: Tensor, threshold: Tensor) -> Found:
            return without_the_faintest(joined(found, shape, self.tiling), threshold)

        others = tf.TensorSpec((2,), tf.int32), tf.TensorSpec(())
        self.maps = maps
        self._detect = tf.function(detect, autograph=False).get_concrete_function(
            maps.cache.specs, *others
        )
        outputs = self._detect.structured_outputs.items()
        tiles = {key: tf.TensorSpec((None, *t.shape[1:]), t.dtype) for key, t in outputs}
        self._join = tf.function(join, [tiles, *others], autograph=False)

    def of_maps(self, maps: ImageMaps, sources: Sequence[Source]) -> Iterator[Prediction]:
        threshold = tf.constant(self.complete_above, tf.float32)
        for source in sources:
            shape, batches = (
                tf.constant(maps.shape(source)),
                maps.batches([source], self.batch_size),
            )
            parts = [self._detect(tiles, shape, threshold) for tiles in batches]
            found = {key: tf.concat([part[key] for part in parts], 0) for key in parts[0]}
            yield self._prediction(self._join(found, shape, threshold), shape)

    def by_name(self, examples: Sequence[Example], inputs: Inputs) -> dict[str, Prediction]:
        """No benchmark limits the boxes of a tile."""
        return Predictor.by_name(self, examples, inputs)

    def _prediction(self, found: Found, shape: Tensor, image: Tensor | None = None) -> Prediction:
        boxes, scores, classes, features = (found[key].numpy() for key in (*SLOTS, "features"))
        labels, cut = tuple(self.classes[at] for at in classes), np.max(found["complete_above"])
        prediction = Prediction(labels, scores, boxes, complete_above=cut)
        if not self.observes:
            return prediction
        observation = self.observation(prediction, {"features": features}, shape)
        pixels = [] if image is None else self._tile_pixels(image)
        return replace(prediction, observation=replace(observation, pixels=pixels))

    def announce(self, train: Sequence[Example], facts: Facts) -> None:
        log.info(
            "Tiles of %s px overlap by at least %s. An epoch is %s crops.",
            *(self.tiling.span, self.tiling.overlap, f"{len(train):,}"),
        )

    def _view(self, example: Example) -> tuple[Source, np.ndarray | None]:
        """A whole photo would be slow, and its boxes specks."""
        return drawing.middle(*super()._view(example), self.tiling.span)
