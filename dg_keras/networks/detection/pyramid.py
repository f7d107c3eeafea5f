"""Pyramids, which turn a backbone's maps into a detector's levels, and the layers of its heads.

Layers have their weights as soon as they are made, initialised as torchvision's are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.backend.fusing import fused
from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import (
    CONVOLUTIONAL_PYRAMID,
    Backbone,
    ConvolutionalBackbone,
)
from dg_keras.networks.backbones.transformer import TOKEN_STRIDE, Transformer
from dg_keras.networks.convolution import convolve, repays_fusing
from dg_keras.networks.network import register
from dg_keras.tensors import Tensor

COARSEST_STRIDE = CONVOLUTIONAL_PYRAMID[-1]
# A first probability of 0.01, so that the many background positions do not swamp early steps.
RARE_CLASS_BIAS = -math.log(99)


def pyramid_on(
    backbone: Backbone, channels: int, strides: Sequence[int], policy: keras.DTypePolicy
) -> keras.Layer:
    """Make the pyramid that suits a backbone, with a level for each stride, finest first."""
    if getattr(backbone, "tapped_blocks", None):
        return TokenPyramid(sum(backbone.map_channels), channels, strides, dtype=policy)
    depths = map_channels(backbone)[CONVOLUTIONAL_PYRAMID.index(strides[0]) :]
    return FeaturePyramid(depths, channels, len(strides) - len(depths), dtype=policy)


def map_channels(backbone: ConvolutionalBackbone) -> list[int]:
    """Find the depth of each of a backbone's feature maps."""
    if isinstance(backbone, Transformer):
        raise UserError(
            f"{type(backbone).__name__} has no feature maps at several strides. Only fcos and "
            "faster_rcnn take a plain transformer, and in Python it needs tapped_blocks."
        )
    if not hasattr(backbone, "feature_maps"):
        raise UserError(
            f"A detector needs a backbone with feature maps; {type(backbone).__name__} has none."
        )
    if depths := getattr(backbone, "map_channels", None):
        return list(depths)
    blank = ops.zeros((1, COARSEST_STRIDE, COARSEST_STRIDE, 3))
    return [maps.shape[-1] for maps in backbone.feature_maps(blank)]


@dataclass(frozen=True)
class Grid:
    """The positions of one level. Each stands for the top left corner of its cell."""

    rows: int
    columns: int
    xs: np.ndarray
    ys: np.ndarray

    @classmethod
    def of(cls, level: Tensor, images: Tensor) -> "Grid":
        rows, columns = level.shape[1:3]
        height, width = images.shape[1:3]
        xs, ys = np.arange(columns) * (width // columns), np.arange(rows) * (height // rows)
        return cls(rows, columns, xs, ys)

    def points(self) -> np.ndarray:
        """List each position's x and y, row by row."""
        return np.stack(np.meshgrid(self.xs, self.ys), axis=-1).reshape(-1, 2)


def check_canvas(images: Tensor) -> None:
    """Refuse images whose sides do not divide into the cells of every map."""
    sides = tuple(images.shape[1:3])
    if any(side is None or side % COARSEST_STRIDE for side in sides):
        raise UserError(
            f"A detector needs images whose height and width are fixed multiples of "
            f"{COARSEST_STRIDE}, not {sides[0]}×{sides[1]}."
        )


class FeaturePyramid(keras.Layer):
    """A feature pyramid (Lin et al. 2017): a level for each of the last maps, then strided ones."""

    def __init__(
        self, in_channels: Sequence[int], channels: int, extra_levels: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)

        def layer(depth: int, size: int, strides: int = 1) -> keras.Layer:
            options = {"strides": strides, "kernel_initializer": keras.initializers.LecunUniform()}
            return conv(depth, channels, size, dtype=self.dtype_policy, **options)

        self.laterals = [layer(depth, 1) for depth in in_channels]
        self.smoothers = [layer(channels, 3) for _ in in_channels]
        self.extras = [layer(channels, 3, strides=2) for _ in range(extra_levels)]
        self.built = True

    def call(self, maps: Sequence[Tensor], training: bool = False) -> list[Tensor]:
        maps = maps[-len(self.laterals) :]
        merged = [self.laterals[-1](maps[-1])]
        for index in reversed(range(len(maps) - 1)):
            merged.insert(0, self.laterals[index](maps[index]) + doubled(merged[0]))
        pairs = zip(self.smoothers, merged, strict=True)
        levels = [smooth(level, training=training) for smooth, level in pairs]
        for index, extra in enumerate(self.extras):
            levels.append(extra(ops.relu(levels[-1]) if index else levels[-1], training=training))
        return levels


def doubled(maps: Tensor) -> Tensor:
    """Upsample by copying each cell, since a resize has no second derivative."""
    _, rows, columns, channels = maps.shape
    wide = ops.reshape(ops.concatenate([maps, maps], -1), (-1, rows, 2 * columns * channels))
    return ops.reshape(ops.concatenate([wide, wide], -1), (-1, 2 * rows, 2 * columns, channels))


class TokenPyramid(keras.Layer):
    """A light pyramid on a transformer's joined taps, in the manner of ViTDet (Li et al. 2022).

    Stride 16 is a projection of each token. Stride 8 splits each token into four cells, and stride
    4, if asked for, splits those again. Coarser levels are strided convolutions.
    """

    def __init__(self, width: int, channels: int, strides: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        policy, uniform = self.dtype_policy, keras.initializers.LecunUniform
        self.projection = dense(width, channels, dtype=policy)
        self.splitters = [dense(width, 4 * channels, dtype=policy)]
        self.splitters += [dense(channels, 4 * channels, dtype=policy) for s in strides if s < 8]
        self.reducers = [
            conv(channels, channels, 3, strides=2, kernel_initializer=uniform(), dtype=policy)
            for stride in strides
            if stride > TOKEN_STRIDE
        ]
        self.built = True

    def call(self, maps: Sequence[Tensor], training: bool = False) -> list[Tensor]:
        readers = self.splitters[0], self.projection
        if training:
            cells, projected = _tap_by_tap(readers, maps)
        else:  # An export can then store each kernel in fewer bits.
            tokens = ops.concatenate(maps, axis=-1)
            cells, projected = (read(tokens) for read in readers)
        levels = [shuffled(cells), projected]
        for split in self.splitters[1:]:
            levels.insert(0, shuffled(split(ops.relu(levels[0]))))
        for index, reduce in enumerate(self.reducers):
            levels.append(reduce(ops.relu(levels[-1]) if index else levels[-1], training=training))
        return levels

    def pooled(self, maps: Sequence[Tensor]) -> Tensor:
        """Average the level of stride 16."""
        return self.projection(ops.concatenate([ops.mean(x, axis=(1, 2)) for x in maps], axis=-1))


def _tap_by_tap(layers: Sequence[keras.layers.Dense], maps: Sequence[Tensor]) -> list[Tensor]:
    """Apply linear layers to the joined maps, reading each map once and copying none.

    Without it, the passes of `detection_frozen` take 1.08 times the CPU time.
    """
    kernel = ops.cast(ops.concatenate([layer.kernel for layer in layers], 1), maps[0].dtype)
    parts = zip(maps, tf.split(kernel, [tap.shape[-1] for tap in maps]), strict=True)
    joined = tf.add_n([tf.reshape(tap, (-1, tap.shape[-1])) @ part for tap, part in parts])
    outputs = tf.split(joined, [layer.units for layer in layers], axis=1)
    return [
        tf.reshape(ops.add(own, layer.bias), (-1, *maps[0].shape[1:3], layer.units))
        for own, layer in zip(outputs, layers, strict=True)
    ]


def shuffled(maps: Tensor) -> Tensor:
    """Turn each cell's channels into those of 2×2 cells, as a pixel shuffle does."""
    _, rows, columns, depth = maps.shape
    halves = ops.transpose(ops.reshape(maps, (-1, columns, 2, depth // 2)), (0, 2, 1, 3))
    return ops.reshape(halves, (-1, 2 * rows, 2 * columns, depth // 4))


class FeatureMaps(keras.Layer):
    """The last three maps of a backbone."""

    def __init__(self, backbone: ConvolutionalBackbone) -> None:
        super().__init__(name="feature_maps", autocast=False)
        self.backbone, self.channels = backbone, map_channels(backbone)[1:]
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> list[Tensor]:
        return self.backbone.feature_maps(images, training)[-len(self.channels) :]

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> list[tuple[int | None, ...]]:
        return [(shape[0], None, None, depth) for depth in self.channels]


@register
class PyramidBackbone(keras.Model):
    """One of our backbones as KerasCV takes one: a functional model with named levels."""

    LEVELS = ("P3", "P4", "P5")

    def __init__(self, backbone: ConvolutionalBackbone, **kwargs: Any) -> None:
        images = keras.Input((None, None, 3), dtype=backbone.variable_dtype)
        maps = zip(self.LEVELS, FeatureMaps(backbone)(images), strict=True)
        levels = [keras.layers.Identity(name=name)(level) for name, level in maps]
        super().__init__(inputs=images, outputs=levels, **kwargs)
        self.pyramid_level_inputs = {name: name for name in self.LEVELS}

    @property
    def maps(self) -> FeatureMaps:
        return self.get_layer("feature_maps")

    def get_config(self) -> dict[str, Any]:
        backbone = self.maps.backbone
        return {"name": self.name, "backbone": keras.saving.serialize_keras_object(backbone)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


class Conv(keras.layers.Conv2D):
    """A convolution that is padded as PyTorch pads, whatever its stride."""

    def call(self, maps: Tensor, training: bool = False) -> Tensor:
        outputs = convolve(maps, ops.convert_to_tensor(self.kernel), self.strides[0], training)
        return self.activation(ops.add(outputs, self.bias))


def conv(in_channels: int, out_channels: int, size: int, **options: Any) -> Conv:
    defaults = {"padding": "same", "kernel_initializer": keras.initializers.RandomNormal(0, 0.01)}
    layer = Conv(out_channels, size, **{**defaults, **options})
    layer.build((None, None, None, in_channels))
    return layer


def dense(in_width: int, out_width: int, **options: Any) -> keras.layers.Dense:
    initializer = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
    layer = keras.layers.Dense(out_width, kernel_initializer=initializer, **options)
    layer.build((None, in_width))
    return layer


class GroupNorm(keras.Layer):
    """GroupNorm, as per-channel sums and one multiply-add, and then a ReLU.

    With Keras's, which broadcasts over five axes, `detection_frozen` takes 1.16 times as long.
    """

    def __init__(self, channels: int, groups: int, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if groups < 1 or channels % groups:
            raise UserError(f"norm_groups ({groups}) must divide the {channels} channels.")
        self.groups, self.epsilon = groups, epsilon
        self.gamma = self.add_weight((channels,), "ones", name="gamma", autocast=False)
        self.beta = self.add_weight((channels,), "zeros", name="beta", autocast=False)
        self.built = True

    def call(self, maps: Tensor, training: bool = False) -> Tensor:
        form = _fused_norm if training and repays_fusing(maps) else _plain_norm
        given = maps, self.gamma, self.beta
        exact = (ops.convert_to_tensor(part, self.variable_dtype) for part in given)
        return ops.cast(form(self.groups, self.epsilon)(*exact), self.compute_dtype)


def _plain_norm(groups: int, epsilon: float) -> Callable[..., Tensor]:
    def group_mean(maps: Tensor) -> Tensor:
        """Give each channel the mean over its group, as `[B, 1, 1, C]`."""
        _, rows, columns, channels = maps.shape
        width = channels // groups
        sums = ops.reshape(ops.sum(maps, axis=(1, 2)), (-1, groups, width))
        means = ops.sum(sums, axis=2, keepdims=True) / (rows * columns * width)
        return ops.reshape(ops.tile(means, (1, 1, width)), (-1, 1, 1, channels))

    def norm(maps: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        mean = group_mean(maps)
        variance = ops.relu(group_mean(ops.square(maps)) - ops.square(mean))
        scale = ops.rsqrt(variance + epsilon) * gamma
        return ops.relu(maps * scale + (beta - mean * scale))

    return norm


@cache  # So that all layers share what is compiled.
def _fused_norm(groups: int, epsilon: float) -> Callable[..., Tensor]:
    return fused(_plain_norm(groups, epsilon))
