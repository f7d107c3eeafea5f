"""A detector's answers: boxes in each image's own pixels, from one view or from tiles."""

import copy
import io
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import tensorflow as tf
from PIL import Image

from dg_keras.backend.precision import exact_float32
from dg_keras.data.checks import Facts
from dg_keras.data.dataset import Example, images_of
from dg_keras.data.io.images import Source
from dg_keras.data.model_output import Prediction, Sight
from dg_keras.errors import UserError
from dg_keras.metrics.counting import DEFAULT_THRESHOLD, best_threshold, threshold_sample
from dg_keras.networks.detection.detector import MAX_DETECTIONS
from dg_keras.networks.detection.suppression import Counting, counting, current_counting
from dg_keras.networks.network import Network
from dg_keras.pipeline.decoding import decode
from dg_keras.pipeline.image_maps import ImageMaps
from dg_keras.pipeline.inference_batches import all_sound, whole_images
from dg_keras.pipeline.preprocessing import fitted_shape, letterboxed, to_original_pixels
from dg_keras.pipeline.tiles import Tiling, scaled_shape
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.settings.config import Config
from dg_keras.tasks import drawing
from dg_keras.tasks.detection.pooling import detect_and_pool
from dg_keras.tasks.detection.tiles import (
    SLOTS,
    Found,
    detect_in_tiles,
    joined,
    unpadded,
    without_the_faintest,
)
from dg_keras.tasks.serving import Predictor, for_each_image
from dg_keras.tensors import Tensor

log = logging.getLogger(__name__)
PICTURE_SIDE = 640
TILES_SHOWN = 9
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

    def sight(self, prediction: Prediction, found: dict[str, np.ndarray], shape: Tensor) -> Sight:
        # By the run's own threshold, so that another one makes no image unfamiliar.
        boxes = prediction.above(self.network.score_threshold).boxes
        assert boxes is not None
        sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)) * self._scale(shape)
        side = float(np.median(sides)) if len(sides) else math.nan
        return Sight(np.atleast_2d(found["features"]), object_side=side)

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
        return (self._tile_pixels(image)[0] for image in all_sound(whole_images(sources)))

    def samples(self, source: Source, count: int, random: np.random.Generator) -> list[Source]:
        (image,) = all_sound(whole_images([source]))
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
        sight = self.sight(prediction, {"features": features}, shape)
        pixels = [] if image is None else self._tile_pixels(image)
        return replace(prediction, sight=replace(sight, pixels=pixels))

    def announce(self, train: Sequence[Example], facts: Facts) -> None:
        log.info(
            "Tiles of %s px overlap by at least %s. An epoch is %s crops.",
            *(self.tiling.span, self.tiling.overlap, f"{len(train):,}"),
        )

    def _view(self, example: Example) -> tuple[Source, np.ndarray | None]:
        """A whole photo would be slow, and its boxes specks."""
        return drawing.middle(*super()._view(example), self.tiling.span)
