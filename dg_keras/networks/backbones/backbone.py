"""What the built-in backbones share."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import keras
import numpy as np
from keras import ops

from dg_keras.errors import UserError
from dg_keras.networks.layer_hooks import accepts_empty_batch
from dg_keras.tensors import IMAGENET_MEAN, Tensor

Freeze = Literal["all", "none"] | int
"""Which of a backbone's stages stay as they are; a number counts from the first."""
Prefix = dict[str, Tensor]
"""All that a backbone's later stages need of its frozen ones, batch first."""


class Normalisation(NamedTuple):
    """Of each colour, on the scale 0-255."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


IMAGENET = Normalisation(IMAGENET_MEAN, (58.395, 57.12, 57.375))
CONVOLUTIONAL_PYRAMID = (4, 8, 16, 32)


class Backbone(keras.Layer):
    """Turns RGB images with values 0-255 into a feature vector each, through `stages`.

    Wherever it takes images, it also takes their `prefix`, in any floating-point type.
    """

    stages: list[keras.Layer]
    frozen_stages: int
    normalisation = IMAGENET

    def __init__(self, **kwargs: object) -> None:
        # Pixels stay float32 until they are normalised: bfloat16 would round them.
        super().__init__(**{**kwargs, "autocast": False})

    @property
    def has_prefix(self) -> bool:
        frozen = self.stages[: self.frozen_stages]
        return bool(frozen) and not any(stage.trainable_weights for stage in frozen)

    def prefix(self, images: Tensor, finest_stride: int | None = None) -> Prefix:
        """What training cannot change, in float32: for features, and maps from `finest_stride` on.

        For given weights and images, the names and shapes of its parts tell what they hold.
        """
        parts = self._frozen_outputs(images)
        return {name: ops.cast(part, self.variable_dtype) for name, part in parts.items()}

    def canvas_of(self, prefix: Prefix) -> tuple[int, int]:
        """The height and width of a detector's images, from their prefix."""
        raise NotImplementedError

    def _frozen_outputs(self, images: Tensor) -> Prefix:
        raise NotImplementedError

    def normalised(self, images: Tensor) -> Tensor:
        mean, std = map(tuple, self.normalisation)
        return ops.cast((ops.cast(images, self.variable_dtype) - mean) / std, self.compute_dtype)


class ConvolutionalBackbone(Backbone):
    """A stem and four further stages, whose outputs have the strides `CONVOLUTIONAL_PYRAMID`."""

    stem_stride = 4

    def feature_maps(self, images: Tensor | Prefix, training: bool = False) -> list[Tensor]:
        if training:  # Each convolution then sees to an empty batch itself.
            return self._maps(images, training=True)
        return accepts_empty_batch(ConvolutionalBackbone._maps)(self, images, training=False)

    def call(self, images: Tensor | Prefix, training: bool = False) -> Tensor:
        return ops.mean(self.feature_maps(images, training)[-1], axis=(1, 2))

    def prefix(self, images: Tensor, finest_stride: int | None = None) -> Prefix:
        """The last frozen stage's map, and the earlier ones from `finest_stride` on."""
        parts = super().prefix(images)
        if finest_stride is None:
            first = self.frozen_stages
        else:
            first = min(2 + CONVOLUTIONAL_PYRAMID.index(finest_stride), self.frozen_stages)
        return {name: parts[name] for name in map(_stage, range(first, self.frozen_stages + 1))}

    def canvas_of(self, prefix: Prefix) -> tuple[int, int]:
        stride = (self.stem_stride, *CONVOLUTIONAL_PYRAMID)[self.frozen_stages - 1]
        rows, columns = prefix[_stage(self.frozen_stages)].shape[1:3]
        return rows * stride, columns * stride

    @accepts_empty_batch
    def _frozen_outputs(self, images: Tensor) -> Prefix:
        maps, outputs = self.normalised(images), {}
        for index in range(self.frozen_stages):
            maps = outputs[_stage(index + 1)] = self._through(index, maps, training=False)
        return outputs

    def _maps(self, inputs: Tensor | Prefix, training: bool) -> list[Tensor]:
        """From a prefix, only those from its first map on: so count them from the end."""
        if isinstance(inputs, Mapping):
            done = self.frozen_stages
            maps = [ops.cast(inputs[name], self.compute_dtype) for name in sorted(inputs)]
        else:
            done, maps = 0, [self.normalised(inputs)]
        for index in range(done, len(self.stages)):
            maps.append(self._through(index, maps[-1], training))
        return maps[-len(CONVOLUTIONAL_PYRAMID) :]

    def _through(self, index: int, maps: Tensor, training: bool) -> Tensor:
        return self.stages[index](maps, training=training)


def _stage(number: int) -> str:
    return f"stage_{number}"


def freeze_leading(stages: Sequence[keras.Layer], freeze: Freeze) -> int:
    """Freeze the stages, and say how many."""
    count = {"none": 0, "all": len(stages)}[freeze] if isinstance(freeze, str) else freeze
    if not 0 <= count <= len(stages):
        raise UserError(f"Cannot freeze {count} stages: this backbone has {len(stages)}.")
    for stage in stages[:count]:
        stage.trainable = False
    return count


def resampled(maps: Tensor, rows: int, columns: int, antialias: bool) -> Tensor:
    """Bicubically, as two products: TensorFlow's resizing has no second derivative."""
    down = ops.cast(bicubic_matrix(maps.shape[1], rows, antialias), maps.dtype)
    across = ops.cast(bicubic_matrix(maps.shape[2], columns, antialias), maps.dtype)
    return ops.einsum("xw,bywc->byxc", across, ops.einsum("yh,bhwc->bywc", down, maps))


def bicubic_matrix(before: int, after: int, antialias: bool = False) -> np.ndarray:
    """PyTorch's bicubic resampling. Its a is -0.75, but -0.5 with `antialias`, as Pillow's is."""
    centres = (np.arange(after) + 0.5) * before / after - 0.5
    if antialias:
        distance = np.abs(np.arange(before) - centres[:, None]) / max(before / after, 1)
        weights = _cubic(distance, -0.5)
        return weights / weights.sum(axis=1, keepdims=True)
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    sources = np.eye(before)[np.clip(taps, 0, before - 1).astype(int)]
    return np.einsum("at,atb->ab", _cubic(np.abs(taps - centres[:, None]), -0.75), sources)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = np.polyval([a + 2, -a - 3, 0, 1], distance)
    far = np.polyval([a, -5 * a, 8 * a, -4 * a], distance)
    return np.select([distance <= 1, distance < 2], [near, far])
