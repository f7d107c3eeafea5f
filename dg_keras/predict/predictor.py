"""A trained network with what it needs to answer in a user's terms: class names and pixels."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from dg_keras.backend.devices import exact_float32
from dg_keras.cache.maps import ImageMaps
from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.errors import DIVERGED, Diverged, UserError
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.network import Network
from dg_keras.pipeline.inference_batches import (
    image_batches,
    preprocessed_groups,
    raising_errors,
    stacked,
)
from dg_keras.pipeline.preprocessing import Fit, Tiling, preprocess
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.tensors import Tensor

PIXELS_PER_BATCH = 1 << 20
MOST_IMAGES_PER_BATCH = 64
FEATURES_PER_BATCH = 4096
_INNER_KEYS = ("features", "complete_above")
_OTHERS = (tf.TensorSpec((None, 2), tf.int32), tf.TensorSpec(()))
"""The arguments of `at_threshold` after the inputs."""


class Predictor(ABC):
    """Validation, `predict` and the SavedModel all go through its `outputs`."""

    fit: Fit
    tiling: Tiling | None = None
    maps: ImageMaps | None = None
    engine: Engine | None = None
    threshold = 0.0
    """What scores above it counts."""
    observes = False

    def __init__(self, network: Network, classes: Sequence[str], image_size: int) -> None:
        self.network, self.classes, self.image_size = network, list(classes), image_size
        self.batch_size = int(np.clip(PIXELS_PER_BATCH // image_size**2, 1, MOST_IMAGES_PER_BATCH))
        self._compile()

    def _compile(self) -> None:
        shape = (self.feature_width,) if self.feature_width else (*[self.image_size] * 2, 3)
        self._compiled = self.traced(self.at_threshold, [tf.TensorSpec((None, *shape)), *_OTHERS])

    def traced(self, function: Callable[..., Any], signature: list[Any]) -> Callable[..., Any]:
        function = self.engine.applied(function) if self.engine else function
        return tf.function(function, signature, autograph=False)

    def computed_by(self, engine: Engine | None) -> Self:
        """A copy whose predictions from images use `engine`. Its `outputs` stay a plain graph."""
        other = copy.copy(self)
        other.engine = engine
        other._compile()
        return other

    @property
    def feature_width(self) -> int | None:
        """The length of the vectors that the network takes in place of images, if it does."""
        return None

    @abstractmethod
    def outputs_and_features(self, inputs: Tensor, originals: Tensor) -> dict[str, Tensor]:
        """For preprocessed inputs and their original sizes. `features` are the backbone's."""

    def at_threshold(
        self, inputs: Tensor, originals: Tensor, threshold: Tensor
    ) -> dict[str, Tensor]:
        """The same, for a threshold that is an input, so that one graph serves them all."""
        return self.outputs_and_features(inputs, originals)

    def outputs(self, inputs: Tensor, originals: Tensor) -> dict[str, Tensor]:
        found = self.outputs_and_features(inputs, originals)
        return {key: values for key, values in found.items() if key not in _INNER_KEYS}

    @abstractmethod
    def unbatched(self, found: dict[str, np.ndarray]) -> Iterator[Prediction]:
        """Each image's part of the `outputs`."""

    @abstractmethod
    def observation(
        self, prediction: Prediction, found: dict[str, np.ndarray], shape: Tensor
    ) -> Observation:
        """From one image's part of the `outputs_and_features`, and its (height, width)."""

    def observing(self) -> Self:
        """A copy whose predictions carry their `observation`. It runs the same compiled graph."""
        observer = copy.copy(self)
        observer.observes = True
        return observer

    def counting_above(self, threshold: float) -> Self:
        """A copy with another threshold. It runs the same compiled graph."""
        other = copy.copy(self)
        other.threshold = threshold
        return other

    def with_room_for(self, objects: int | None) -> Self:
        """A detector whose `outputs` have this many slots, and other limits in proportion."""
        return self

    @property
    def complete_above(self) -> float:
        """Its predictions hold all that scores above this."""
        return self.threshold

    def unpadded(self, canvas: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """The part of a network's input that shows an image of this (height, width)."""
        return canvas

    def pixels_of(self, sources: Sequence[Source]) -> Iterator[np.ndarray]:
        """The `pixels` of each observation, for `samples` that were predicted from a cache."""
        for canvases, shapes in image_batches(sources, self.fit, self.image_size, self.batch_size):
            yield from map(self.unpadded, canvases, shapes)

    def samples(self, source: Source, count: int, random: np.random.Generator) -> list[Source]:
        """Up to `count` parts of an image, each of which the network takes in at one look."""
        return [source]

    def on_top_of(self, backbone: keras.Layer) -> "Predictor":
        """A head joined to its frozen backbone, so that it takes images."""
        raise NotImplementedError

    def read_from(self, maps: ImageMaps) -> None:
        """From here on, predictions start from the frozen stages' cached maps."""
        signature = [maps.cache.specs, *_OTHERS]
        self.maps, self._compiled = maps, tf.function(self.at_threshold, signature, autograph=False)

    def announce(self, train: Sequence[Example], facts: Facts) -> None:  # noqa: B027
        """Say what a user should know before training starts."""

    def calibration_sample(
        self, config: Config, train: Sequence[Example], val: Sequence[Example]
    ) -> list[Example]:
        """The training examples that `calibrate` is to be given after those of validation."""
        return []

    def calibrate(
        self, config: Config, val: Sequence[Example], predictions: Mapping[str, Prediction]
    ) -> dict[str, Any]:
        """Settle what is chosen on validation after training, and give the results' keys for it."""
        return {}

    def calibrated(
        self, config: Config, val: Sequence[Example], predict: Callable[[], dict[str, Prediction]]
    ) -> tuple[dict[str, Any], dict[str, Prediction]]:
        """What `calibrate` gives, and the predictions for `val` at the threshold that it chose.

        Below the threshold in force, a crowded image lacks boxes, so its counts there are too low.
        If the choice falls among those, it is made again with them.
        """
        found = predict()
        while True:
            before, keys = self.complete_above, self.calibrate(config, val, found)
            now, cut = (
                self.complete_above,
                max((p.complete_above for p in found.values()), default=0),
            )
            if now == before or cut < np.float32(min(now, before)):
                return keys, found
            found = predict()
            if now > before:
                return keys, found

    def pictures(self, examples: Sequence[Example]) -> Iterator[np.ndarray]:
        """What it finds in each of `examples`, if that is worth a look in TensorBoard."""
        return iter(())

    def signature(self) -> tuple[Callable[[Tensor], dict[str, Tensor]], tf.TensorSpec]:
        """What the SavedModel computes, and from what."""
        if width := self.feature_width:
            spec = tf.TensorSpec((None, width), name="features")
            return lambda features: self.outputs(features, None), spec
        return self.served, tf.TensorSpec((None,), tf.string, name="image_bytes")

    def served(self, image_bytes: Tensor) -> dict[str, Tensor]:
        shape = (self.image_size, self.image_size, 3)
        pixels, originals = for_each_image(
            lambda encoded: preprocess(encoded, self.fit, self.image_size),
            image_bytes,
            fn_output_signature=(tf.TensorSpec(shape), tf.TensorSpec((2,), tf.int32)),
        )
        found = self.at_threshold(
            tf.ensure_shape(pixels, (None, *shape)), originals, self.complete_above
        )
        return {key: values for key, values in found.items() if key not in _INNER_KEYS}

    def predict(self, inputs: Inputs) -> Iterator[Prediction]:
        return raising_errors(self.attempts(inputs))

    def require_suitable(self, inputs: Inputs) -> None:
        given = inputs.shape[1] if isinstance(inputs, np.ndarray) else None
        if given != self.feature_width:
            wanted, found = (
                f"vectors of {width} features" if width else "images"
                for width in (self.feature_width, given)
            )
            raise UserError(f"This run's model takes {wanted}, not {found}.")

    def attempts(self, inputs: Inputs) -> Iterator[Prediction | UserError]:
        """A prediction for each input in turn, or the error that names a broken image."""
        self.require_suitable(inputs)
        found_in = self._of_features if isinstance(inputs, np.ndarray) else self.of_images
        for attempt in self.of_maps(self.maps, inputs) if self.maps else found_in(inputs):  # type: ignore[arg-type]
            if isinstance(attempt, Prediction) and not np.isfinite(attempt.scores).all():
                raise Diverged(f"The model's outputs {DIVERGED}.")
            yield attempt

    def _of_features(self, rows: np.ndarray) -> Iterator[Prediction]:
        for start in range(0, len(rows), FEATURES_PER_BATCH):
            yield from self.of_batch(rows[start:][:FEATURES_PER_BATCH], np.zeros((0, 2), np.int32))

    def of_images(self, sources: Sequence[Source]) -> Iterator[Prediction | UserError]:
        for group in preprocessed_groups(sources, self.fit, self.image_size, self.batch_size):
            sound = [item for item in group if not isinstance(item, UserError)]
            found = self.of_batch(*stacked(sound)) if sound else iter(())
            yield from (item if isinstance(item, UserError) else next(found) for item in group)

    def of_maps(self, maps: ImageMaps, sources: Sequence[Source]) -> Iterator[Prediction]:
        for start in range(0, len(sources), self.batch_size):
            group = sources[start : start + self.batch_size]
            (batch,) = maps.batches(group, len(group))
            yield from self.of_batch(batch, np.array(list(map(maps.shape, group)), np.int32))

    def by_name(self, examples: Sequence[Example], inputs: Inputs) -> dict[str, Prediction]:
        """An image that several rows name is predicted once."""
        firsts: dict[str, int] = {}
        for position, example in enumerate(examples):
            firsts.setdefault(example.name, position)
        rows = list(firsts.values())
        once = inputs[rows] if isinstance(inputs, np.ndarray) else [inputs[row] for row in rows]
        return dict(zip(firsts, self.predict(once), strict=True))

    def of_batch(self, inputs: Tensor, originals: Tensor) -> Iterator[Prediction]:
        with exact_float32():
            found = self._compiled(inputs, originals, np.float32(self.complete_above))
        arrays = {key: values.numpy() for key, values in found.items()}
        for row, prediction in enumerate(self.unbatched(arrays)):
            if self.observes:
                shape = None if self.feature_width else originals[row]
                observation = self.observation(
                    prediction, {key: a[row] for key, a in arrays.items()}, shape
                )
                if not (self.feature_width or self.maps):
                    observation = replace(
                        observation, pixels=[self.unpadded(inputs[row], originals[row])]
                    )
                prediction = replace(prediction, observation=observation)
            yield prediction


def for_each_image(one: Callable[[Tensor], Any], image_bytes: Tensor, **options: Any) -> Any:
    """Over positions, since a loop's list of strings cannot be copied to a GPU."""
    at = tf.autograph.experimental.do_not_convert(lambda position: one(image_bytes[position]))
    return tf.map_fn(at, tf.range(tf.size(image_bytes)), **options)


# SEAM A backbone's own features, taken from the forward pass that gives the predictions.


def tapped(forward: Callable[[], Any], owner: object, method: str) -> tuple[Any, Tensor | None]:
    """What `forward` gives, and the last tensor of what `owner.method` first gave inside it.

    Networks need not know of it, so it also serves users' own. The tensor is None if the method
    was not called, or only inside a loop or a branch, from which no tensor can be taken.
    """
    original, own, seen = getattr(owner, method), vars(owner), []
    earlier, graph = own.get(method), tf.compat.v1.get_default_graph()

    def listening(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if tf.compat.v1.get_default_graph() is graph:
            seen.append(tf.nest.flatten(result)[-1])
        return result

    own[method] = listening  # Not `setattr`, by which Keras would track it.
    try:
        outputs = forward()
    finally:
        del own[method]
        if earlier is not None:
            own[method] = earlier
    return outputs, tf.cast(seen[0], tf.float32) if seen else None
