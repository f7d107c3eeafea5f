"""A trained network with what it needs to answer in a user's terms: class names and pixels."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from dg_keras.backend.devices import exact_float32, needs_batches
from dg_keras.cache.maps import ImageMaps
from dg_keras.data.dataset import Example
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction
from dg_keras.errors import DIVERGED, Diverged, UserError
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.network import Network
from dg_keras.pipeline.inference_batches import preprocessed_groups, raising_errors, stacked
from dg_keras.pipeline.preprocessing import Fit, Tiling
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.predict.given_images import require_suitable
from dg_keras.tensors import Tensor

PIXELS_PER_BATCH = 1 << 20
MOST_IMAGES_PER_BATCH = 64
FEATURES_PER_BATCH = 4096
Outputs = dict[str, Tensor]
_BESIDE_INPUTS = (tf.TensorSpec((None, 2), tf.int32), tf.TensorSpec(()), tf.TensorSpec((None, 2)))
"""The specs of `originals`, `threshold` and `filled`, as `Predictor.outputs` takes them."""


class Predictor(ABC):
    """Turns images, or rows of features, into a `Prediction` each.

    Validation, `predict` and every export compute the same `outputs`.

    Attributes:
        fit: how an image is resized to the network's input.
        tiling: how a large image is cut up, if it is.
        feature_width: the length of the rows that the network takes in place of images, if it does.
        threshold: a box counts if it scores above it.
    """

    fit: Fit
    tiling: Tiling | None = None
    feature_width: int | None = None
    threshold = 0.0
    maps: ImageMaps | None = None
    engine: Engine | None = None
    observes = False
    _takes_one = False

    def __init__(self, network: Network, classes: Sequence[str], image_size: int) -> None:
        self.network, self.classes, self.image_size = network, list(classes), image_size
        self.batch_size = int(np.clip(PIXELS_PER_BATCH // image_size**2, 1, MOST_IMAGES_PER_BATCH))
        width = self.feature_width
        self.input_shape = (width,) if width else (image_size, image_size, 3)
        self._compile()

    def predict(self, inputs: Inputs) -> Iterator[Prediction]:
        """Predict on each input in turn. A broken image raises `UserError`."""
        return raising_errors(self.attempts(inputs))

    def attempts(self, inputs: Inputs) -> Iterator[Prediction | UserError]:
        """Predict on each input in turn. A broken image gives its error, and the others go on."""
        self.require_suitable(inputs)
        if isinstance(inputs, np.ndarray):
            return self._of_features(inputs)
        return self._of_maps(self.maps, inputs) if self.maps else self._of_images(inputs)

    def require_suitable(self, inputs: Sequence[Any] | np.ndarray) -> None:
        require_suitable(inputs, self.feature_width)

    def by_name(self, examples: Sequence[Example], inputs: Inputs) -> dict[str, Prediction]:
        """Predict on a split's examples. An image that several rows name is predicted once."""
        firsts: dict[str, int] = {}
        for position, example in enumerate(examples):
            firsts.setdefault(example.name, position)
        rows = list(firsts.values())
        once = inputs[rows] if isinstance(inputs, np.ndarray) else [inputs[row] for row in rows]
        return dict(zip(firsts, self.predict(once), strict=True))

    def of_batch(
        self, inputs: Tensor, originals: Tensor, filled: Tensor = ((1.0, 1.0),)
    ) -> Iterator[Prediction]:
        """Predict on preprocessed inputs, whose images had these (height, width)s.

        `filled` holds the shares of each image's height and width that are not padding.
        """
        filled = np.asarray(filled, np.float32)
        if not self._takes_one:
            yield from self._predicted(self._compiled, inputs, originals, filled)
            return
        for at, share in enumerate(np.broadcast_to(filled, (len(inputs), 2))):
            own = slice(at, at + 1)
            yield from self._predicted(self._for_one, inputs[own], originals[own], share[None])

    def _predicted(
        self, compiled: Callable[..., Outputs], inputs: Tensor, originals: Tensor, filled: Tensor
    ) -> Iterator[Prediction]:
        with exact_float32():
            found = compiled(inputs, originals, np.float32(self.complete_above), filled)
        arrays = {key: values.numpy() for key, values in found.items()}
        has_pixels = self.observes and not (self.feature_width or self.maps)
        for row in range(len(arrays["features"])):
            shape = None if self.feature_width else originals[row]
            pixels = [self.without_padding(inputs[row], shape)] if has_pixels else []
            yield self.to_prediction({key: x[row] for key, x in arrays.items()}, shape, pixels)

    @abstractmethod
    def outputs(
        self,
        inputs: Tensor,
        originals: Tensor,
        threshold: Tensor,
        filled: Tensor = 1.0,
        room: float | None = None,
    ) -> Outputs:
        """Compute a batch's outputs as a graph, with the backbone's `features` among them.

        A detector returns every box that scores above `threshold`. Given `room`, its arrays have a
        fixed size instead: that many times its own limits. It takes its features from the `filled`
        shares of each image's height and width.
        """

    @property
    def complete_above(self) -> float:
        """The score above which predictions leave nothing out."""
        return self.threshold

    def without_padding(self, canvas: np.ndarray, shape: Tensor) -> np.ndarray:
        """Cut a network's input down to the part that shows an image of this (height, width)."""
        return canvas

    def pixels_of(self, sources: Sequence[Source]) -> Iterator[np.ndarray]:
        """Yield what the network is given of each image, without running it."""
        for group in preprocessed_groups(sources, self.fit, self.image_size, self.batch_size):
            yield from map(self.without_padding, *stacked(raising_errors(group)))

    def observing(self) -> Self:
        """Make a copy whose predictions carry an `Observation`. It shares the compiled graph."""
        other = copy.copy(self)
        other.observes = True
        return other

    def image_by_image(self) -> Self:
        """Make a copy whose answer for an image depends on no other, where that costs little.

        Rounding depends on a batch's size and on the place in it, so padding would not do.
        """
        other = copy.copy(self)
        other._takes_one = not (self.maps or needs_batches())
        return other

    def counting_above(self, threshold: float) -> Self:
        """Make a copy with another threshold. It shares the compiled graph."""
        other = copy.copy(self)
        other.threshold = threshold
        return other

    def computed_by(self, engine: Engine | None) -> Self:
        """Make a copy whose predictions use `engine`. Its `outputs` stay a plain graph."""
        other = copy.copy(self)
        other.engine = engine
        other._compile()
        return other

    def read_from(self, maps: ImageMaps) -> None:
        """Start all later predictions from the frozen stages' cached maps."""
        signature = [maps.cache.specs, *_BESIDE_INPUTS]
        self.maps = maps
        self._compiled = tf.function(self.outputs, signature, autograph=False)

    @abstractmethod
    def to_prediction(self, found: dict[str, Any], shape: Tensor, pixels: list) -> Prediction:
        """Convert one image's `outputs`, given its (height, width) and the pixels observed."""

    def _compile(self) -> None:
        # Each is traced only if it is used. An engine would fill up a batch of unknown size.
        self._compiled, self._for_one = (
            self.traced(self.outputs, [tf.TensorSpec((count, *self.input_shape)), *_BESIDE_INPUTS])
            for count in (None, 1)
        )

    def traced(self, function: Callable[..., Any], signature: list[Any]) -> Callable[..., Any]:
        """Compile a function of the network, on the engine if there is one."""
        function = self.engine.applied(function) if self.engine else function
        return tf.function(function, signature, autograph=False)

    def _of_features(self, rows: np.ndarray) -> Iterator[Prediction]:
        no_sizes = np.zeros((0, 2), np.int32)
        for start in range(0, len(rows), FEATURES_PER_BATCH):
            yield from self.of_batch(rows[start : start + FEATURES_PER_BATCH], no_sizes)

    def _of_images(self, sources: Sequence[Source]) -> Iterator[Prediction | UserError]:
        for group in preprocessed_groups(sources, self.fit, self.image_size, self.batch_size):
            sound = [item for item in group if not isinstance(item, UserError)]
            found = self.of_batch(*stacked(sound)) if sound else iter(())
            yield from (item if isinstance(item, UserError) else next(found) for item in group)

    def _of_maps(self, maps: ImageMaps, sources: Sequence[Source]) -> Iterator[Prediction]:
        for start in range(0, len(sources), self.batch_size):
            group = sources[start : start + self.batch_size]
            (batch,) = maps.batches(group, len(group))
            yield from self.of_batch(batch, np.array(list(map(maps.shape, group)), np.int32))


def require_finite(scores: np.ndarray) -> None:
    if not np.isfinite(scores).all():
        raise Diverged(f"The model's outputs {DIVERGED}.")


def tapped(forward: Callable[[], Any], owner: object, method: str) -> tuple[Any, Tensor | None]:
    """Call `forward`, and also return the last tensor of what `owner.method` first gave inside it.

    This takes a backbone's features from the pass that predicts, in users' own networks too. The
    tensor is None if the method was not called, or only inside a loop or a branch.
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
