"""Keeping a map in 8 or 4 bits for each value.

Each channel's range over the map is cut into `2**bits` equal steps, and a value is rounded to the
middle of its step. Channels differ widely in offset and spread, so steps that neighbouring
channels shared moved a detector's scores three times as far.
"""

import numpy as np
import tensorflow as tf

from dg_keras.tensors import Tensor


def packed(maps: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Round a map with an even number of channels, to its codes and its channels' levels.

    The levels are two rows: each channel's lowest, and its step.
    """
    low, high = tf.reduce_min(maps, (0, 1)), tf.reduce_max(maps, (0, 1))
    step = (high - low) / 2**bits
    codes = tf.minimum(tf.floor(tf.math.divide_no_nan(maps - low, step)), 2**bits - 1)
    if bits == 4:
        first, second = tf.split(codes, 2, axis=-1)
        codes = first + 16 * second
    return tf.cast(codes, tf.uint8), tf.stack([low + step / 2, step])


def unpacked(
    codes: np.ndarray, levels: np.ndarray, bits: int, out: np.ndarray | None = None
) -> np.ndarray:
    """Give the rounded map in float32, in `out` if that is given."""
    if bits == 4:
        codes = np.concatenate([codes & 15, codes >> 4], axis=-1)
    maps = np.empty(codes.shape, np.float32) if out is None else out
    maps[...] = codes
    maps *= levels[1]
    maps += levels[0]
    return maps
