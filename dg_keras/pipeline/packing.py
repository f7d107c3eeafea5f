"""Keeping a map in 8 or 4 bits for each value.

Each token's channels are cut into groups of 32. A group has one float16 step, and its values are
rounded to the nearest of `2**bits` levels, a step apart, which lie evenly on both sides of zero.
"""

import numpy as np
import tensorflow as tf

from dg_keras.tensors import Tensor

GROUP = 32


def bytes_per_value(bits: int) -> float:
    return bits / 8 + 2 / GROUP


def packed(maps: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Round a map whose channels are a multiple of `GROUP`, to its groups' codes and steps."""
    groups, half = tf.reshape(maps, (*maps.shape[:-1], -1, GROUP)), 2 ** (bits - 1)
    largest = tf.reduce_max(tf.abs(groups), axis=-1, keepdims=True)
    steps = tf.cast(largest / half, tf.float16)
    levels = tf.floor(tf.math.divide_no_nan(groups, tf.cast(steps, tf.float32)))
    codes = tf.clip_by_value(levels, -half, half - 1) + half
    if bits == 4:
        codes = codes[..., ::2] + 16 * codes[..., 1::2]
    return tf.cast(codes, tf.uint8), steps


def unpacked(codes: np.ndarray, steps: np.ndarray, bits: int) -> np.ndarray:
    """Give the rounded map in float32, which holds it exactly."""
    if bits == 4:
        pairs = codes.astype("<u2")  # Each half of a byte moves into a byte of its own.
        codes = ((pairs | pairs << 4) & 0x0F0F).astype("<u2", copy=False).view(np.uint8)
    values = np.subtract(codes, np.float32((2**bits - 1) / 2), dtype=np.float32)
    values *= steps.astype(np.float32)
    return values.reshape(*codes.shape[:-2], -1)
