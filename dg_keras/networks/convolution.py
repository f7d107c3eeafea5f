"""Convolutions that are padded as PyTorch pads, in whichever form trains fastest on a CPU.

Every form is made of slices and matrix products, so TensorFlow differentiates it to any order.
Inference always uses TensorFlow's own convolution, so that an exported model suits any device.
Each form's docstring says how much longer a preset's forward and backward pass takes without it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.backend.devices import computes_in_bfloat16
from dg_keras.backend.fusing import fused
from dg_keras.backend.startup import lacks_avx512
from dg_keras.networks.layer_hooks import NormMode, call_nonempty
from dg_keras.tensors import Tensor

WIDE = 128  # With fewer channels, moving the pixels costs more than the other forms save.
FEW_FILTERS = 8  # Without AVX-512, TensorFlow's convolution takes as long for 8 as for dozens.
SMALL_SIDE = 8  # On outputs this small oneDNN's gradients are slow, and at 2×2 many times so.
USUAL_BATCH_SIZE = 32


def convolve(maps: Tensor, kernel: Tensor, stride: int = 1, training: bool = False) -> Tensor:
    """Convolve `[B, H, W, C]` maps with a square kernel, padding all sides evenly."""
    size, _, channels, filters = kernel.shape
    sides = tuple(maps.shape[1:3])
    if training and size == 3 and all(sides) and not tf.config.get_visible_devices("GPU"):
        tiles, least_side, least_width = LARGE_TILES, LARGE_TILES.span, WIDE
        if maps.dtype.size < tf.float32.size:
            if maps.dtype != tf.bfloat16 or not computes_in_bfloat16():
                # TensorFlow would emulate each product, and in bfloat16 truncate its result.
                exact = tf.cast(maps, tf.float32), tf.cast(kernel, tf.float32)
                return tf.cast(convolve(*exact, stride, training), maps.dtype)
            # Large tiles would round too much. Small ones save less, so they pay on larger maps.
            tiles, least_side, least_width = SMALL_TILES, SMALL_SIDE, 2 * WIDE
        elif stride == 1 and lacks_avx512():
            if filters <= FEW_FILTERS < channels // 4:
                return _by_shifts(maps, kernel)
            if repays_fusing(maps) and filters >= WIDE // 2:
                return tiles.convolve_fused(maps, kernel)
        if stride == 1 and min(sides) > least_side and min(channels, filters) >= least_width:
            return tiles.convolve(maps, kernel)
        if max(sides) <= SMALL_SIDE * stride and channels >= WIDE:
            return _by_patches(maps, kernel, stride)
    if stride == 1:
        return ops.conv(maps, kernel, padding="same")
    return ops.conv(pad_evenly(maps, size // 2), kernel, strides=stride)


def repays_fusing(maps: Tensor) -> bool:
    """Tell whether XLA speeds training on these maps. Each shape takes seconds to compile."""
    *sides, channels = maps.shape[1:]
    is_large = all(sides) and min(sides) > 2 * SMALL_SIDE and channels >= WIDE // 2
    return is_large and lacks_avx512() and not tf.config.get_visible_devices("GPU")


def pad_evenly(maps: Tensor, width: int) -> Tensor:
    """Pad both sides, as PyTorch's weights expect. Keras pads a strided window on one."""
    return ops.pad(maps, ((0, 0), (width, width), (width, width), (0, 0))) if width else maps


class ConvNorm(keras.Layer):
    """A convolution, BatchNorm and perhaps a ReLU. Stored statistics are folded into the kernel."""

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
        self.stride, self.relu, self.mode = stride, relu, norm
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
            maps = call_nonempty(self._convolve, maps, self.kernel, training)
            return self._activated(self.norm(maps, training=True))
        return call_nonempty(self._folded, maps, training)

    def load_torch(self, state: Mapping[str, np.ndarray], conv: str, norm: str) -> None:
        """Take the weights of the two PyTorch layers with these names."""
        self.kernel.assign(state[f"{conv}.weight"].transpose(2, 3, 1, 0))
        self.norm.gamma.assign(state[f"{norm}.weight"])
        self.norm.beta.assign(state[f"{norm}.bias"])
        self.norm.moving_mean.assign(state[f"{norm}.running_mean"])
        self.norm.moving_variance.assign(state[f"{norm}.running_var"])

    def _folded(self, maps: Tensor, training: bool = False) -> Tensor:
        norm, sides = self.norm, maps.shape[1:3]
        scale = norm.gamma * ops.rsqrt(norm.moving_variance + norm.epsilon)
        shift = ops.cast(norm.beta - norm.moving_mean * scale, self.compute_dtype)
        pixels = math.prod(sides) / self.stride**2 if all(sides) else math.inf
        if training and USUAL_BATCH_SIZE * pixels < math.prod(self.kernel.shape[:3]):
            # Scaling outputs that are fewer than the kernel's values saves `pacs_last_stage` 20%.
            outputs = self._convolve(maps, self.kernel, training) * ops.cast(scale, shift.dtype)
        else:
            outputs = self._convolve(maps, self.kernel * scale, training)
        return self._activated(ops.add(outputs, shift))

    def _activated(self, maps: Tensor) -> Tensor:
        return ops.relu(maps) if self.relu else maps

    def _convolve(self, maps: Tensor, kernel: Tensor, training: bool) -> Tensor:
        return convolve(maps, ops.cast(kernel, self.compute_dtype), self.stride, training)


def _by_patches(maps: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """Convolve as one matrix product, with a row for each output pixel.

    Without it, `pacs_last_stage` takes 1.4 times as long, and 2.0 times in bf16.
    """
    size, _, channels, filters = kernel.shape
    padded = pad_evenly(maps, size // 2)
    numbers = np.arange(np.prod(padded.shape[1:3]), dtype=np.int32).reshape(padded.shape[1:3])
    windows = np.lib.stride_tricks.sliding_window_view(numbers, (size, size))[::stride, ::stride]
    starts = tf.range(tf.shape(maps)[0]) * numbers.size
    patches = tf.gather(tf.reshape(padded, (-1, channels)), starts[:, None] + windows.ravel())
    outputs = tf.reshape(patches, (-1, size**2 * channels)) @ tf.reshape(kernel, (-1, filters))
    return tf.reshape(outputs, (-1, *windows.shape[:2], filters))


def _by_shifts(maps: Tensor, kernel: Tensor) -> Tensor:
    """Convolve as a plane of products for each filter and tap, which are shifted and summed.

    Without it, `detection_frozen` takes 1.2 times as long on AVX2's kernels.
    """
    (rows, columns, channels), filters = maps.shape[1:], kernel.shape[3]
    taps = tf.reshape(tf.transpose(kernel, (0, 1, 3, 2)), (-1, channels))
    planes = tf.matmul(taps, tf.reshape(maps, (-1, channels)), transpose_b=True)
    planes = tf.pad(tf.reshape(planes, (-1, rows, columns)), ((0, 0), (1, 1), (1, 1)))
    shifted = [
        tf.slice(own, (0, *divmod(tap, 3)), (-1, rows, columns))
        for tap, own in enumerate(tf.split(planes, 9))
    ]
    return tf.transpose(tf.reshape(tf.add_n(shifted), (filters, -1, rows, columns)), (1, 2, 3, 0))


class Winograd:
    """A 3×3 convolution with fewer multiplications (Lavin and Gray 2016).

    Tiles of inputs and the kernel are each moved to a basis in which convolving is multiplying:
    the values of polynomials at `points` and at infinity. Without it, `detection` takes 1.36 times
    as long, and 1.2 times in bf16.
    """

    def __init__(self, *points: float) -> None:
        self.span, self.step = len(points) + 1, len(points) - 1

        def evaluation(terms: int) -> np.ndarray:
            return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

        self._along_one_axis = (
            np.linalg.inv(evaluation(self.span)).T,
            evaluation(3),
            evaluation(self.step).T,
        )
        self._of_input, self._of_kernel, self._to_output = (
            np.kron(matrix, matrix) for matrix in self._along_one_axis
        )
        self.convolve_fused = fused(self._by_sums)

    def convolve(self, maps: Tensor, kernel: Tensor) -> Tensor:
        """Convolve with stride 1 and "same" padding."""
        (rows, columns), (channels, filters) = maps.shape[1:3], kernel.shape[2:]
        step, places = self.step, self.span**2
        down, across = math.ceil(rows / step), math.ceil(columns / step)
        tiles = _transform(self._of_input, self._tiles(maps, down, across))
        kernels = tf.reshape(_transform(self._of_kernel, kernel), (places, channels, filters))
        outputs = _transform(self._to_output, tf.reshape(tiles, (places, -1, channels)) @ kernels)
        outputs = tf.reshape(outputs, (step, step, -1, across, filters))
        outputs = tf.transpose(outputs, (2, 0, 3, 1, 4))
        outputs = tf.reshape(outputs, (-1, down * step, across * step, filters))
        if rows % step or columns % step:
            return tf.slice(outputs, (0, 0, 0, 0), (-1, rows, columns, -1))
        return outputs

    def _by_sums(self, maps: Tensor, kernel: Tensor) -> Tensor:
        """Do what `convolve` does, with each change of basis as sums of slices, which XLA fuses.

        Without it, `detection_frozen` takes 1.3 times as long on AVX2's kernels.
        """
        (rows, columns), (channels, filters) = maps.shape[1:3], kernel.shape[2:]
        (of_input, _, to_output), step, span = self._along_one_axis, self.step, self.span
        down, across = math.ceil(rows / step), math.ceil(columns / step)
        height, width = (down + 1) * step, (across + 1) * step
        tiles = tf.pad(maps, ((0, 0), (1, height - rows - 1), (1, width - columns - 1), (0, 0)))
        places = [divmod(at, step) for at in range(span)]
        tiles = tf.reshape(tiles, (-1, down + 1, step, width, channels))
        tiles = _sums(of_input, [tiles[:, block : block + down, at] for block, at in places], 0)
        tiles = tf.reshape(tiles, (span, -1, across + 1, step, channels))
        tiles = _sums(
            of_input, [tiles[:, :, block : block + across, at] for block, at in places], 1
        )
        kernels = tf.reshape(_transform(self._of_kernel, kernel), (span**2, channels, filters))
        outputs = tf.reshape(tiles, (span**2, -1, channels)) @ kernels
        outputs = tf.reshape(outputs, (span, span, -1, across, filters))
        outputs = _sums(to_output, tf.unstack(outputs, axis=1), 3)
        outputs = _sums(to_output, tf.unstack(outputs), 1)
        return tf.reshape(outputs, (-1, down * step, across * step, filters))[:, :rows, :columns]

    def _tiles(self, maps: Tensor, down: int, across: int) -> Tensor:
        """Cut maps into `[span, span, B, down, across·C]`: each place's pixel of every tile.

        A tile is a block of `step`² pixels, and two rows and columns of the next blocks. Gathering
        them would be shorter, but its gradient is four times as slow.
        """
        (_, rows, columns, channels), step = maps.shape, self.step
        below, right = (down + 1) * step - rows - 1, (across + 1) * step - columns - 1
        padded = tf.pad(maps, ((0, 0), (1, below), (1, right), (0, 0)))
        blocks = tf.reshape(padded, (-1, step, across + 1, step, channels))
        blocks = tf.transpose(blocks, (1, 3, 0, 2, 4))
        blocks = tf.reshape(blocks, (step, step, -1, down + 1, (across + 1) * channels))
        # `tf.slice` likewise: indexing makes a strided slice, whose gradient is slower still.
        own = tf.slice(blocks, (0, 0, 0, 0, 0), (-1, -1, -1, -1, across * channels))
        wide = tf.concat([own, tf.slice(blocks, (0, 0, 0, 0, channels), (-1, 2, -1, -1, -1))], 1)
        own = tf.slice(wide, (0, 0, 0, 0, 0), (-1, -1, -1, down, -1))
        return tf.concat([own, tf.slice(wide, (0, 0, 0, 1, 0), (2, -1, -1, -1, -1))], 0)


def _transform(matrix: np.ndarray, values: Tensor) -> Tensor:
    return tf.constant(matrix, values.dtype) @ tf.reshape(values, (matrix.shape[1], -1))


def _sums(matrix: np.ndarray, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Multiply a matrix by a column of tensors, and stack the results along an axis."""
    terms = (
        [w * part for w, part in zip(row, parts, strict=True) if abs(w) > 1e-9]
        for row in matrix.tolist()
    )
    return tf.stack([tf.add_n(own) for own in terms], axis)


# F(4×4, 3×3) takes a quarter of the multiplications. In float32 it is good to about 2e-6.
LARGE_TILES = Winograd(0, 3 / 4, -3 / 4, 4 / 3, -4 / 3)
# F(2×2, 3×3) takes four ninths. It only adds and halves, so 16 bits are enough.
SMALL_TILES = Winograd(0, 1, -1)
