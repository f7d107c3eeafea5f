"""Decode an image's bytes to upright RGB pixels, in TensorFlow operations, as a SavedModel can.

Sizes and boxes rest on Pillow's reading of the EXIF orientation. A property test holds this to it.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from dg_keras.tensors import Tensor

_JPEG_START, _JPEG_END, _JPEG_SCAN = b"\xff\xd8\xff", b"\xff\xd9", b"\xff\xda"
_FILLER = b"\x5a\xa5" * 32
# The default method is less exact, and differs from what other libraries decode.
_JPEG_OPTIONS = {"channels": 3, "dct_method": "INTEGER_ACCURATE"}
_GIF_HEADER_BYTES, _GIF_FRAME_BYTES, _GIF_EXTENSION, _GIF_CONTROL = 13, 10, 0x21, 0xF9
_ORIENTATION_TAG = 0x0112
_ENTRY_BYTES, _INLINE_BYTES = 12, 4
_EXIF = b"Exif\0\0"
_TIFFS = (b"MM\0*", b"II*\0", b"MM*\0", b"II\0*")
_TYPE_BYTES = (0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8, 0)
"""The size of each TIFF type, by its number; 0 for one that is not known."""
_INTEGERS, _FRACTIONS, _FLOAT, _DOUBLE = (3, 4, 6, 8, 9, 13, 16), (5, 10), 11, 12
_APP1, _SCAN, _WITHOUT_LENGTH = 0xE1, 0xDA, (0xC8, *range(0xD0, 0xDA), *range(0xF0, 0xFE), 0xFF)
_WEBP_HAS_EXIF = 0x08
_STOP = np.int64(-1)


@tf.function(input_signature=[tf.TensorSpec((), tf.string)], autograph=False)
def decode(encoded: Tensor) -> Tensor:
    """Decode to uint8 `[height, width, 3]`. Transparency is white; 16 bits keep their top 8."""
    image, exif_block = tf.case(
        [
            (_starts_with(encoded, _JPEG_START), lambda: _jpeg(encoded)),
            (_starts_with(encoded, b"\x89PNG"), lambda: _png(encoded)),
            (_starts_with(encoded, b"RIFF"), lambda: _webp(encoded)),
        ],
        default=lambda: (_gif_or_bmp(encoded), tf.constant(b"")),
    )
    image = tf.ensure_shape(image, [None, None, 3])
    return _upright(image, _orientation(exif_block))


def decode_window(encoded: Tensor, offset: Tensor, shape: Tensor) -> Tensor:
    """Decode the window of an image at a (row, column). Of a JPEG, only that much is rendered."""
    window = tf.cond(
        _starts_with(encoded, _JPEG_START),
        lambda: _jpeg_window(encoded, offset, shape),
        lambda: window_of(decode(encoded), offset, shape),
    )
    return tf.ensure_shape(window, [None, None, 3])


def window_of(image: Tensor, offset: Tensor, shape: Tensor) -> Tensor:
    return image[offset[0] : offset[0] + shape[0], offset[1] : offset[1] + shape[1]]


def in_eight_bits(
    encoded: Tensor, bands_by_count: Mapping[int, Sequence[int]], value_range: Sequence[float]
) -> Tensor:
    """Convert a 16-bit PNG to 8 bits by a run's bands and range. Any other image stays as it is."""

    def shown(band_count: int) -> Tensor:
        values = tf.io.decode_png(encoded, channels=4, dtype=tf.uint16)
        bands = [band - 1 for band in bands_by_count.get(band_count) or range(1, band_count + 1)]
        chosen = tf.gather(tf.cast(values, tf.float32), (bands * 3)[:3], axis=-1)
        if value_range:
            low, high = value_range
            scaled = tf.round((chosen - low) * (255 / (high - low)))
        else:
            scaled = chosen // 256
        pixels = tf.where(tf.cast(values[..., -1:], tf.int32) > 0, scaled, 255)
        pixels = tf.cast(tf.clip_by_value(pixels, 0, 255), tf.uint8)
        upright = _upright(pixels, _orientation(_png_exif(encoded)))
        return tf.io.encode_png(upright, compression=0)

    is_deep = _starts_with(encoded, b"\x89PNG") & (_bytes_at(encoded, 24, 1) == b"\x10")
    is_grey = tf.reduce_any(_bytes_at(encoded, 25, 1) == [b"\x00", b"\x04"])
    choices = [(is_deep & is_grey, lambda: shown(1)), (is_deep, lambda: shown(3))]
    return tf.case(choices, default=lambda: encoded)


def _jpeg(encoded: Tensor) -> tuple[Tensor, Tensor]:
    def ended_by(*tail: Tensor | bytes) -> Tensor:
        return tf.io.decode_jpeg(tf.strings.join([encoded, *tail, _JPEG_END]), **_JPEG_OPTIONS)

    def without_end() -> Tensor:
        # If only the marker is missing, nothing that follows the data can change a pixel.
        image = ended_by()
        escape = tf.where(tf.strings.substr(encoded, -1, 1) == b"\xff", b"\0", b"")
        complete = tf.reduce_all(image == ended_by(escape, _FILLER))
        with tf.control_dependencies([tf.Assert(complete, ["The JPEG file is cut short."])]):
            return tf.identity(image)

    def scan_is_open() -> Tensor:
        return _after(tf.strings.split(encoded, _JPEG_END)[-1], _JPEG_SCAN) != b""

    ends_well = tf.strings.substr(encoded, -2, 2) == _JPEG_END
    unended = tf.cond(ends_well, lambda: tf.constant(False), scan_is_open)
    image = tf.cond(unended, without_end, lambda: tf.io.decode_jpeg(encoded, **_JPEG_OPTIONS))
    return image, _jpeg_exif(encoded)


def _jpeg_window(encoded: Tensor, offset: Tensor, shape: Tensor) -> Tensor:
    orientation = _orientation(_jpeg_exif(encoded))
    # Where the corners of a stored image land shows how `upright` moves its axes.
    landed = _upright(tf.constant([[[0], [1]], [[2], [3]]]), orientation)[..., 0]
    steps = tf.stack([landed[1, 0], landed[0, 1]]) - landed[0, 0]
    axes = tf.where(tf.abs(steps[0]) == 2, [0, 1], [1, 0])
    sides = tf.gather(tf.image.extract_jpeg_shape(encoded), axes)
    start = tf.where(steps < 0, sides - offset - shape, offset)
    stored = tf.concat([tf.gather(start, axes), tf.gather(shape, axes)], 0)
    return _upright(tf.io.decode_and_crop_jpeg(encoded, stored, **_JPEG_OPTIONS), orientation)


def _png(encoded: Tensor) -> tuple[Tensor, Tensor]:
    header = tf.strings.split(encoded, b"IDAT", maxsplit=1)[0]
    # Asked to add an alpha channel to a PNG of under 8 bits, TensorFlow makes it transparent.
    has_alpha = tf.reduce_any(_bytes_at(header, 25, 1) == [b"\x04", b"\x06"])
    image = tf.cond(
        has_alpha | (_after(header, b"tRNS") != b""),
        lambda: _on_white(tf.io.decode_png(encoded, channels=4)),
        lambda: tf.io.decode_png(encoded, channels=3),
    )
    return image, _png_exif(encoded)


def _webp(encoded: Tensor) -> tuple[Tensor, Tensor]:
    # Not `decode_webp`: TensorFlow before 2.20 cannot open a SavedModel that holds that operation.
    frame = tf.io.decode_image(encoded, expand_animations=False)
    image = tf.cond(tf.shape(frame)[-1] == 4, lambda: _on_white(frame), lambda: frame)
    return image, _webp_exif(encoded)


def _gif_or_bmp(encoded: Tensor) -> Tensor:
    # TensorFlow would read a BMP's palette indices as grey levels, without a word.
    bits = _bytes_at(encoded, 28, 2)
    is_gif = _starts_with(encoded, b"GIF8")
    encoded = tf.cond(is_gif, lambda: _gif_on_white(encoded), lambda: encoded)
    readable = is_gif | (_starts_with(encoded, b"BM") & (bits == b"\x18\0"))
    refusal = "Not a JPEG, PNG, WebP, GIF or 24-bit BMP image. Convert it to PNG first."
    with tf.control_dependencies([tf.Assert(readable, [refusal])]):
        return tf.io.decode_image(tf.identity(encoded), channels=3, expand_animations=False)


def _gif_on_white(encoded: Tensor) -> Tensor:
    """Make a GIF's transparent colour an opaque white. TensorFlow would make it black."""
    data = tf.io.decode_raw(encoded, tf.uint8)

    def byte(at: Tensor) -> Tensor:
        inside = at < tf.size(data)
        return tf.where(inside, tf.cast(data[tf.where(inside, at, 0)], tf.int32), 0)

    def palette_bytes(flags: Tensor) -> Tensor:
        return flags // 128 * 3 * 2 ** (flags % 8 + 1)

    def past_extension(at: Tensor, control: Tensor) -> tuple[Tensor, Tensor]:
        [end] = tf.while_loop(lambda at: byte(at) > 0, lambda at: [at + byte(at) + 1], [at + 2])
        return end + 1, tf.where(byte(at + 1) == _GIF_CONTROL, at, control)

    shared = palette_bytes(byte(10))
    frame, control = tf.while_loop(
        lambda at, _: byte(at) == _GIF_EXTENSION, past_extension, (_GIF_HEADER_BYTES + shared, 0)
    )
    own, flags, offset = palette_bytes(byte(frame + 9)), byte(control + 3), 3 * byte(control + 6)
    colour = tf.where(own > 0, frame + _GIF_FRAME_BYTES, _GIF_HEADER_BYTES) + offset
    transparent = (control > 0) & (flags % 2 == 1) & (offset < tf.where(own > 0, own, shared))

    def whitened() -> Tensor:
        return _overwritten(_overwritten(encoded, control + 3, b"\0"), colour, b"\xff\xff\xff")

    return tf.cond(transparent & (colour + 3 < tf.size(data)), whitened, lambda: encoded)


def _overwritten(encoded: Tensor, at: Tensor, new: bytes) -> Tensor:
    before, after = tf.strings.substr(encoded, 0, at), tf.strings.substr(encoded, at + len(new), -1)
    return tf.strings.join([before, new, after])


def _on_white(rgba: Tensor) -> Tensor:
    def blend() -> Tensor:
        values = tf.cast(rgba, tf.float32)
        return tf.cast(tf.round(255 + (values[..., :3] - 255) * values[..., 3:] / 255), tf.uint8)

    return tf.cond(tf.reduce_min(rgba[..., 3]) == 255, lambda: rgba[..., :3], blend)


def _starts_with(encoded: Tensor, prefix: bytes) -> Tensor:
    return _bytes_at(encoded, 0, len(prefix)) == prefix


# The EXIF orientation


def _upright(image: Tensor, orientation: Tensor) -> Tensor:

    def when(cases: tuple[int, ...], change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return tf.cond(_among(orientation, cases), lambda: change(x), lambda: x)

    image = when((5, 6, 7, 8), lambda x: tf.transpose(x, [1, 0, 2]), image)
    image = when((2, 3, 6, 7), lambda x: tf.reverse(x, [1]), image)
    return when((3, 4, 7, 8), lambda x: tf.reverse(x, [0]), image)


def _jpeg_exif(encoded: Tensor) -> Tensor:
    """Gather the EXIF block from a JPEG's segments before its first scan. It may span several."""

    def step(at: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        mark, kind, high, low = tf.unstack(_numbers_at(encoded, at, 4))
        is_segment = (mark == 0xFF) & (kind >= 0xC0) & ~_among(kind, _WITHOUT_LENGTH)
        length = 256 * high + low
        content = _bytes_at(encoded, at + 4, tf.where(is_segment & (kind == _APP1), length - 2, 0))
        more = tf.where(_starts_with(content, _EXIF), _bytes_at(content, 6, length), b"")
        following = at + tf.where(is_segment, 2 + length, 1)
        return tf.where(is_segment & (kind == _SCAN), _STOP, following), block + more

    return _walk(encoded, _EXIF, 2, step)


def _png_exif(encoded: Tensor) -> Tensor:
    """Find the last EXIF block among a PNG's chunks before its pixels."""

    def step(at: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        length = tf.reduce_sum(_numbers_at(encoded, at, 4) * [1 << 24, 1 << 16, 1 << 8, 1])
        kind = _bytes_at(encoded, at + 4, 4)
        is_text = _bytes_at(encoded, at + 4, 9) == b"tEXtexif\0"
        skipped = tf.cast(is_text, tf.int64) * 5
        is_exif = is_text | (kind == b"eXIf")
        content = _bytes_at(encoded, at + 8 + skipped, tf.where(is_exif, length - skipped, 0))
        return tf.where(kind == b"IDAT", _STOP, at + 12 + length), tf.where(is_exif, content, block)

    return _walk(encoded, None, 8, step)


def _webp_exif(encoded: Tensor) -> Tensor:
    """Find a WebP's first EXIF chunk, if its header announces one."""

    def step(at: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        length = tf.reduce_sum(_numbers_at(encoded, at + 4, 4) * [1, 1 << 8, 1 << 16, 1 << 24])
        is_exif = _bytes_at(encoded, at, 4) == b"EXIF"
        content = _bytes_at(encoded, at + 8, tf.where(is_exif, length, 0))
        return tf.where(is_exif, _STOP, at + 8 + length + length % 2), content

    flags = _numbers_at(encoded, 20, 1)[0]
    is_announced = (_bytes_at(encoded, 12, 4) == b"VP8X") & (flags // _WEBP_HAS_EXIF % 2 == 1)
    return _walk(tf.where(is_announced, encoded, b""), None, 12, step)


def _orientation(block: Tensor) -> Tensor:
    """Read the orientation, 1-8, from an EXIF block. It is 1 if the block gives none."""
    block = tf.where(_starts_with(block, _EXIF), _after(block, _EXIF), block)
    has_header = tf.reduce_any(_bytes_at(block, 0, 4) == _TIFFS) & (tf.strings.length(block) >= 8)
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
            | (
                (kind == _FLOAT)
                & (whole == np.arange(1, 9, dtype=np.float32).view(np.int32).tolist())
            )
            | ((kind == _DOUBLE) & (whole == np.arange(1, 9, dtype=np.float64).view(np.int64)))
        )
        return tf.reduce_max(tf.where(fits, choices, 1))

    return tf.cond(tf.size(found) > 0, of_first, lambda: tf.constant(1, tf.int64))


def _among(value: Tensor, values: tuple[int, ...]) -> Tensor:
    return tf.reduce_any(value == tf.constant(values, tf.int64))


def _walk(encoded: Tensor, marker: bytes | None, start: int, step: Callable) -> Tensor:
    """Repeat `at, block = step(at, block)` until that gives `_STOP` or the file ends."""
    end = tf.cast(tf.strings.length(encoded), tf.int64)
    if marker:  # A file without it need not be walked.
        end *= tf.cast(_after(encoded, marker) != b"", tf.int64)
    first = tf.constant(start, tf.int64), tf.constant(b"")
    return tf.while_loop(lambda at, _: (at >= 0) & (at < end), step, first)[1]


def _bytes_at(encoded: Tensor, start: Tensor | int, length: Tensor | int) -> Tensor:
    """Cut out bytes, and fewer past the end, where `substr` alone would raise."""
    end = tf.cast(tf.strings.length(encoded), tf.int64)
    start, length = tf.cast(start, tf.int64), tf.cast(length, tf.int64)
    return tf.strings.substr(encoded, tf.minimum(start, end), tf.maximum(length, 0))


def _numbers_at(encoded: Tensor, start: Tensor | int, count: int) -> Tensor:
    """Read bytes as numbers, with zeros past the end."""
    raw = tf.io.decode_raw(_bytes_at(encoded, start, count), tf.uint8, fixed_length=count)
    return tf.ensure_shape(tf.cast(raw, tf.int64), [count])


def _after(encoded: Tensor, marker: bytes) -> Tensor:
    """Cut out what follows the first `marker`, or nothing if there is none."""
    return tf.concat([tf.strings.split(encoded, marker, maxsplit=1), [b""]], 0)[1]
