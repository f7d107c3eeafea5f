"""Find and apply EXIF rotation in TensorFlow operations, so that a SavedModel can too.

Sizes and boxes rest on Pillow's reading of the same bytes. A property test holds this to it.
"""

import struct
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from dg_keras.tensors import Tensor

_ORIENTATION_TAG = 0x0112
_ENTRY_BYTES, _INLINE_BYTES = 12, 4
_PREFIX = b"Exif\0\0"
_STARTS = (b"MM\0*", b"II*\0", b"MM*\0", b"II\0*")
_TYPE_BYTES = (0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8, 0)
"""The size of each TIFF type, by its number; 0 for one that is not known."""
_INTEGERS, _FRACTIONS, _FLOAT, _DOUBLE = (3, 4, 6, 8, 9, 13, 16), (5, 10), 11, 12
_APP1, _SCAN = 0xE1, 0xDA
_WEBP_HAS_EXIF = 0x08
_STOP = np.int64(-1)

_Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes the place of a file's part and the block so far, and gives the next place and block."""


def upright(image: Tensor, orientation: Tensor) -> Tensor:
    """Turn and mirror an image as its `orientation` says."""

    def when(cases: tuple[int, ...], change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return tf.cond(_among(orientation, cases), lambda: change(x), lambda: x)

    image = when((5, 6, 7, 8), lambda x: tf.transpose(x, [1, 0, 2]), image)
    image = when((2, 3, 6, 7), lambda x: tf.reverse(x, [1]), image)
    return when((3, 4, 7, 8), lambda x: tf.reverse(x, [0]), image)


def of_jpeg(encoded: Tensor) -> Tensor:
    """Gather the EXIF block from a JPEG's segments before its first scan. It may span several."""

    def step(at: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        mark, kind, high, low = tf.unstack(_numbers_at(encoded, at, 4))
        is_bare = (
            (kind == 0xC8) | ((kind >= 0xD0) & (kind <= 0xD9)) | (kind >= 0xF0) & (kind != 0xFE)
        )
        is_segment = (mark == 0xFF) & (kind >= 0xC0) & ~is_bare
        length = 256 * high + low
        content = bytes_at(encoded, at + 4, tf.where(is_segment & (kind == _APP1), length - 2, 0))
        more = tf.where(bytes_at(content, 0, 6) == _PREFIX, bytes_at(content, 6, length), b"")
        following = at + tf.where(is_segment, 2 + length, 1)
        return tf.where(is_segment & (kind == _SCAN), _STOP, following), block + more

    return _walk(encoded, _PREFIX, 2, step)


def of_png(encoded: Tensor) -> Tensor:
    """Find the last EXIF block among a PNG's chunks before its pixels."""

    def step(at: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        length = tf.reduce_sum(_numbers_at(encoded, at, 4) * [1 << 24, 1 << 16, 1 << 8, 1])
        kind = bytes_at(encoded, at + 4, 4)
        is_text = bytes_at(encoded, at + 4, 9) == b"tEXtexif\0"
        skipped = tf.cast(is_text, tf.int64) * 5
        is_exif = is_text | (kind == b"eXIf")
        content = bytes_at(encoded, at + 8 + skipped, tf.where(is_exif, length - skipped, 0))
        return tf.where(kind == b"IDAT", _STOP, at + 12 + length), tf.where(is_exif, content, block)

    return _walk(encoded, None, 8, step)


def of_webp(encoded: Tensor) -> Tensor:
    """Find a WebP's first EXIF chunk, if its header announces one."""

    def step(at: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        length = tf.reduce_sum(_numbers_at(encoded, at + 4, 4) * [1, 1 << 8, 1 << 16, 1 << 24])
        is_exif = bytes_at(encoded, at, 4) == b"EXIF"
        content = bytes_at(encoded, at + 8, tf.where(is_exif, length, 0))
        return tf.where(is_exif, _STOP, at + 8 + length + length % 2), content

    flags = _numbers_at(encoded, 20, 1)[0]
    is_announced = (bytes_at(encoded, 12, 4) == b"VP8X") & (flags // _WEBP_HAS_EXIF % 2 == 1)
    return _walk(tf.where(is_announced, encoded, b""), None, 12, step)


def orientation(block: Tensor) -> Tensor:
    """Read the orientation, 1-8, from an EXIF block. It is 1 if the block gives none."""
    block = tf.where(bytes_at(block, 0, 6) == _PREFIX, after(block, _PREFIX), block)
    has_header = tf.reduce_any(bytes_at(block, 0, 4) == _STARTS) & (tf.strings.length(block) >= 8)
    return tf.cond(has_header, lambda: _in_directory(block), lambda: tf.constant(1, tf.int64))


def _in_directory(block: Tensor) -> Tensor:
    data = tf.io.decode_raw(block, tf.uint8)
    size, big_endian = tf.size(data, tf.int64), data[0] == ord("M")

    def number(offsets: Tensor, width: Tensor | int) -> Tensor:
        places = tf.range(width, dtype=tf.int64)
        at = tf.cast(offsets, tf.int64)[..., None] + places
        digits = tf.gather(data, tf.minimum(at, size - 1))
        powers = 256 ** tf.where(big_endian, places[::-1], places)
        return tf.reduce_sum(tf.cast(digits, tf.int64) * powers, -1)

    directory = number(4, 4)
    fitting = tf.maximum(size - directory - 2, 0) // _ENTRY_BYTES
    entries = directory + 2 + _ENTRY_BYTES * tf.range(tf.minimum(number(directory, 2), fitting))
    types = tf.minimum(number(entries + 2, 2), len(_TYPE_BYTES) - 1)
    widths = tf.gather(tf.constant(_TYPE_BYTES, tf.int64), types)
    lengths = widths * number(entries + 4, 4)
    is_apart = lengths > _INLINE_BYTES
    starts = tf.where(is_apart, number(entries + 8, 4), entries + 8)
    # Pillow skips values that together outgrow the block, and gives up at one that is cut off.
    is_skipped = is_apart & (tf.cumsum(tf.where(is_apart, lengths, 0)) > size)
    is_cut = ~is_skipped & (starts + lengths > size)
    is_read = ~is_skipped & (lengths > 0) & (tf.cumsum(tf.cast(is_cut, tf.int32)) == 0)
    found = tf.where(is_read & (number(entries, 2) == _ORIENTATION_TAG))[:, 0]

    def of_first() -> Tensor:
        kind, start, choices = types[found[0]], starts[found[0]], tf.range(1, 9, dtype=tf.int64)
        whole = number(start, widths[found[0]])
        above, below = number(start, 4), number(start + 4, 4)
        fits = (
            (_among(kind, _INTEGERS) & (whole == choices))
            | (_among(kind, _FRACTIONS) & (below > 0) & (above == choices * below))
            | ((kind == _FLOAT) & (whole == _float_bits("f")))
            | ((kind == _DOUBLE) & (whole == _float_bits("d")))
        )
        return tf.reduce_max(tf.where(fits, choices, 1))

    return tf.cond(tf.size(found) > 0, of_first, lambda: tf.constant(1, tf.int64))


def _float_bits(code: str) -> Tensor:
    """Give the bits of 1 to 8 as floating-point numbers, as integers."""
    numbers = [int.from_bytes(struct.pack(f">{code}", way)) for way in range(1, 9)]
    return tf.constant(numbers, tf.int64)


def _among(value: Tensor, values: tuple[int, ...]) -> Tensor:
    return tf.reduce_any(value == tf.constant(values, tf.int64))


def _walk(encoded: Tensor, marker: bytes | None, start: int, step: _Step) -> Tensor:
    """Gather a block step by step, until a step gives `_STOP` or the file ends."""
    end = tf.cast(tf.strings.length(encoded), tf.int64)
    if marker:  # A file without it need not be walked.
        end *= tf.cast(after(encoded, marker) != b"", tf.int64)
    first = tf.constant(start, tf.int64), tf.constant(b"")
    return tf.while_loop(lambda at, _: (at >= 0) & (at < end), step, first)[1]


def bytes_at(encoded: Tensor, start: Tensor | int, length: Tensor | int) -> Tensor:
    """Cut out bytes, and fewer past the end, where `substr` alone would raise."""
    end = tf.cast(tf.strings.length(encoded), tf.int64)
    start, length = tf.cast(start, tf.int64), tf.cast(length, tf.int64)
    return tf.strings.substr(encoded, tf.minimum(start, end), tf.maximum(length, 0))


def _numbers_at(encoded: Tensor, start: Tensor | int, count: int) -> Tensor:
    """Read bytes as numbers, with zeros past the end."""
    raw = tf.io.decode_raw(bytes_at(encoded, start, count), tf.uint8, fixed_length=count)
    return tf.ensure_shape(tf.cast(raw, tf.int64), [count])


def after(encoded: Tensor, marker: bytes) -> Tensor:
    """Cut out what follows the first `marker`, or nothing if there is none."""
    return tf.concat([tf.strings.split(encoded, marker, maxsplit=1), [b""]], 0)[1]
