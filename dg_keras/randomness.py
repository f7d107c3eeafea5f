"""Random numbers that depend on an example's seed alone, not on its batch or its device.

TensorFlow's stateless generators take one seed per call, so a batch would need a loop. Hashing
(seed, stream, index) gives every example its own sequence in one vectorised pass.
"""

import zlib

import tensorflow as tf

from dg_keras.tensors import Batch, Tensor


def derive(seed: Tensor, *parts: Tensor) -> Tensor:
    """Derive uint32 seeds from a seed and integers, such as a step and positions. It broadcasts."""
    state = _scramble(_as_word(seed))
    for part in parts:
        state = _scramble(state + _scramble(_as_word(part) + 0x9E3779B9))
    return state


def uniform(seeds: Tensor, count: Tensor, stream: str) -> Tensor:
    """Draw float32 `[len(seeds), count]` in [0, 1). Different `stream` names are independent."""
    starts = derive(seeds, zlib.crc32(stream.encode()))
    words = _scramble(starts[:, None] + _scramble(_as_word(tf.range(count))))
    return tf.cast(tf.bitwise.right_shift(words, 8), tf.float32) / 2**24


def seeds_of(batch: Batch) -> Tensor:
    """Return the seeds that an algorithm put in the batch, or fresh ones if it has none."""
    if "seeds" in batch:
        return batch["seeds"]
    size = tf.shape(tf.nest.flatten(batch["inputs"])[0])[:1]
    return _as_word(tf.random.uniform(size, maxval=2**32, dtype=tf.int64))


def _as_word(value: Tensor) -> Tensor:
    if isinstance(value, int):
        return tf.constant(value % 2**32, tf.uint32)
    return tf.cast(value, tf.uint32)


def _scramble(word: Tensor) -> Tensor:
    """Apply MurmurHash3's finaliser, a bijection in which each bit affects all the others."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = tf.bitwise.bitwise_xor(word, tf.bitwise.right_shift(word, shift)) * factor
    return tf.bitwise.bitwise_xor(word, tf.bitwise.right_shift(word, 16))
