"""What the built-in backbones share: stages, freezing, and a prefix that can be cached."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import keras
import numpy as np
from keras import ops

from dg_keras.errors import UserError
from dg_keras.networks.layer_hooks import accepts_empty_batch, call_nonempty
from dg_keras.networks.network import SavesArguments
from dg_keras.tensors import IMAGENET_MEAN, Tensor

Freeze = Literal["all", "none"] | int
"""Which of a backbone's stages stay as they are; a number counts from the first."""
Prefix = dict[str, Tensor]
"""All that a backbone's later stages need of its frozen ones, batch first."""
CONVOLUTIONAL_PYRAMID = (4, 8, 16, 32)


class Normalisation(NamedTuple):
    """The mean and deviation of each colour, on the scale 0-255."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


IMAGENET = Normalisation(IMAGENET_MEAN, (58.395, 57.12, 57.375))


class Backbone(SavesArguments, keras.Layer):
    """A layer from RGB images with values 0-255 to a feature vector each, through `stages`.

    Wherever it takes images, it also takes their `prefix`, in any floating-point type. A subclass
    makes all its weights at once, and defines `_frozen_outputs(images)`, and `canvas_of(prefix)`,
    the height and width of a detector's images.
    """

    stages: list[keras.Layer]
    frozen_stages: int
    normalisation = IMAGENET

    def __init__(self, **kwargs: object) -> None:
        # Pixels stay float32 until they are normalised: bfloat16 would round them.
        super().__init__(**{**kwargs, "autocast": False})
        self.built = True

    @property
    def has_prefix(self) -> bool:
        frozen = self.stages[: self.frozen_stages]
        return bool(frozen) and not any(stage.trainable_weights for stage in frozen)

    def prefix(self, images: Tensor, finest_stride: int | None = None) -> Prefix:
        """Run the frozen stages, for features and for the maps from `finest_stride` on.

        The parts are float32. For given weights and images, their names and shapes identify them.
        """
        parts = self._frozen_outputs(images)
        return {name: ops.cast(part, self.variable_dtype) for name, part in parts.items()}

    def normalised(self, images: Tensor) -> Tensor:
        mean, std = map(tuple, self.normalisation)
        return ops.cast((ops.cast(images, self.variable_dtype) - mean) / std, self.compute_dtype)


class ConvolutionalBackbone(Backbone):
    """A stem and four further stages, whose outputs have the strides `CONVOLUTIONAL_PYRAMID`."""

    stem_stride = 4

    def call(self, images: Tensor | Prefix, training: bool = False) -> Tensor:
        return ops.mean(self.feature_maps(images, training)[-1], axis=(1, 2))

    def feature_maps(self, images: Tensor | Prefix, training: bool = False) -> list[Tensor]:
        """Compute the maps, finest first. A prefix may lack the finest, so count from the end."""
        if training:  # Each convolution then sees to an empty batch itself.
            return self._maps(images, training=True)
        return call_nonempty(self._maps, images, training=False)

    def prefix(self, images: Tensor, finest_stride: int | None = None) -> Prefix:
        """Compute the last frozen stage's map, and the earlier ones from `finest_stride` on."""
        parts, first = super().prefix(images), self.frozen_stages
        if finest_stride is not None:
            first = min(first, 2 + CONVOLUTIONAL_PYRAMID.index(finest_stride))
        names = [f"stage_{number}" for number in range(first, self.frozen_stages + 1)]
        return {name: parts[name] for name in names}

    def canvas_of(self, prefix: Prefix) -> tuple[int, int]:
        stride = (self.stem_stride, *CONVOLUTIONAL_PYRAMID)[self.frozen_stages - 1]
        rows, columns = prefix[f"stage_{self.frozen_stages}"].shape[1:3]
        return rows * stride, columns * stride

    @accepts_empty_batch
    def _frozen_outputs(self, images: Tensor) -> Prefix:
        maps, outputs = self.normalised(images), {}
        for index in range(self.frozen_stages):
            maps = outputs[f"stage_{index + 1}"] = self._run_stage(index, maps, training=False)
        return outputs

    def _maps(self, inputs: Tensor | Prefix, training: bool) -> list[Tensor]:
        if isinstance(inputs, Mapping):
            done = self.frozen_stages
            maps = [ops.cast(inputs[name], self.compute_dtype) for name in sorted(inputs)]
        else:
            done, maps = 0, [self.normalised(inputs)]
        for index in range(done, len(self.stages)):
            maps.append(self._run_stage(index, maps[-1], training))
        return maps[-len(CONVOLUTIONAL_PYRAMID) :]

    def _run_stage(self, index: int, maps: Tensor, training: bool) -> Tensor:
        return self.stages[index](maps, training=training)


def freeze_leading(stages: Sequence[keras.Layer], freeze: Freeze) -> int:
    """Freeze the first stages, and return how many."""
    count = {"none": 0, "all": len(stages)}[freeze] if isinstance(freeze, str) else freeze
    if not 0 <= count <= len(stages):
        raise UserError(f"Cannot freeze {count} stages: this backbone has {len(stages)}.")
    for stage in stages[:count]:
        stage.trainable = False
    return count


def unfrozen_stages(backbone: keras.Layer | None) -> list[keras.Layer]:
    """List the stages whose outputs training changes. A layer that declares none is one stage."""
    if backbone is None or not backbone.trainable_weights:
        return []
    if not hasattr(backbone, "frozen_stages"):
        return [backbone]
    # Under LoRA a stage has no trainable weight of its own, and the first has no adapter.
    first = max(backbone.frozen_stages, 1 if getattr(backbone, "lora", 0) else 0)
    return list(backbone.stages[first:]) or [backbone]


def resampled(maps: Tensor, rows: int, columns: int, antialias: bool) -> Tensor:
    """Resize maps bicubically by two products: TensorFlow's resizing has no second derivative."""
    down = ops.cast(bicubic_matrix(maps.shape[1], rows, antialias), maps.dtype)
    across = ops.cast(bicubic_matrix(maps.shape[2], columns, antialias), maps.dtype)
    return ops.einsum("xw,bywc->byxc", across, ops.einsum("yh,bhwc->bywc", down, maps))


def bicubic_matrix(before: int, after: int, antialias: bool = False) -> np.ndarray:
    """Make the matrix of PyTorch's bicubic resampling, which with `antialias` is also Pillow's."""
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
