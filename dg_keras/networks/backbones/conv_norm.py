"""A convolution followed by BatchNorm, padded as PyTorch pads."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from dg_keras.networks.convolution import convolve
from dg_keras.networks.empty_batches import accepts_empty_batch
from dg_keras.networks.stored_statistics import NormMode
from dg_keras.tensors import Tensor

USUAL_BATCH = 32


class ConvNorm(keras.Layer):
    """Stored statistics are folded into the kernel, unless it trains on maps smaller than it."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int,
        stride: int = 1,
        *,
        relu: bool = True,
        norm: NormMode = "batch",
        epsilon: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.size, self.stride, self.relu, self.mode = size, stride, relu, norm
        self.kernel = self.add_weight(
            name="kernel",
            shape=(size, size, in_channels, out_channels),
            initializer=keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal"),
            autocast=False,
        )
        self.norm = keras.layers.BatchNormalization(
            momentum=0.9, epsilon=epsilon, dtype=self.dtype_policy, name="norm"
        )
        self.norm.build((None, None, None, out_channels))
        self.norm.trainable = norm != "frozen"
        self.built = True

    def call(self, maps: Tensor, training: bool = False) -> Tensor:
        if not training:
            return self._folded(maps)
        if self.trainable and self.mode == "batch":
            # The blank image that stands in for an empty batch must stay out of the statistics.
            maps = accepts_empty_batch(ConvNorm._convolve)(self, maps, self.kernel, training)
            return self._activated(self.norm(maps, training=True))
        return accepts_empty_batch(ConvNorm._folded)(self, maps, training)

    def _folded(self, maps: Tensor, training: bool = False) -> Tensor:
        norm = self.norm
        scale = norm.gamma * ops.rsqrt(norm.moving_variance + norm.epsilon)
        shift = ops.cast(norm.beta - norm.moving_mean * scale, self.compute_dtype)
        if training and self._has_small_maps(maps):
            outputs = self._convolve(maps, self.kernel, training) * ops.cast(scale, shift.dtype)
        else:
            outputs = self._convolve(maps, self.kernel * scale, training)
        return self._activated(ops.add(outputs, shift))

    def _has_small_maps(self, maps: Tensor) -> bool:
        """Whether a usual batch's outputs are fewer than the kernel's values."""
        sides = maps.shape[1:3]
        pixels = math.prod(sides) / self.stride**2 if all(sides) else math.inf
        return USUAL_BATCH * pixels < math.prod(self.kernel.shape[:3])

    def _activated(self, maps: Tensor) -> Tensor:
        return ops.relu(maps) if self.relu else maps

    def _convolve(self, maps: Tensor, kernel: Tensor, training: bool) -> Tensor:
        return convolve(maps, ops.cast(kernel, self.compute_dtype), self.stride, training)

    def load_torch(self, state: Mapping[str, np.ndarray], conv: str, norm: str) -> None:
        self.kernel.assign(state[f"{conv}.weight"].transpose(2, 3, 1, 0))
        self.norm.gamma.assign(state[f"{norm}.weight"])
        self.norm.beta.assign(state[f"{norm}.bias"])
        self.norm.moving_mean.assign(state[f"{norm}.running_mean"])
        self.norm.moving_variance.assign(state[f"{norm}.running_var"])
