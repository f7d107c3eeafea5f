"""Decode an image's bytes to upright RGB pixels, in TensorFlow operations."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from dg_keras.pipeline import exif
from dg_keras.pipeline.exif import bytes_at
from dg_keras.tensors import Tensor

_JPEG_START, _JPEG_END, _JPEG_SCAN = b"\xff\xd8\xff", b"\xff\xd9", b"\xff\xda"
_FILLER = b"\x5a\xa5" * 32
# The default method is less exact, and differs from what other libraries decode.
_JPEG_OPTIONS = {"channels": 3, "dct_method": "INTEGER_ACCURATE"}
_GIF_HEADER_BYTES, _GIF_FRAME_BYTES, _GIF_EXTENSION, _GIF_CONTROL = 13, 10, 0x21, 0xF9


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
    return exif.upright(image, exif.orientation(exif_block))


def decode_window(encoded: Tensor, offset: Tensor, shape: Tensor) -> Tensor:
    """Decode the window of an image at a (row, column). Of a JPEG, only that much is rendered."""

    def of_whole() -> Tensor:
        return decode(encoded)[offset[0] : offset[0] + shape[0], offset[1] : offset[1] + shape[1]]

    is_jpeg = _starts_with(encoded, _JPEG_START)
    window = tf.cond(is_jpeg, lambda: _jpeg_window(encoded, offset, shape), of_whole)
    return tf.ensure_shape(window, [None, None, 3])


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
        upright = exif.upright(pixels, exif.orientation(exif.of_png(encoded)))
        return tf.io.encode_png(upright, compression=0)

    is_deep = _starts_with(encoded, b"\x89PNG") & (bytes_at(encoded, 24, 1) == b"\x10")
    is_grey = tf.reduce_any(bytes_at(encoded, 25, 1) == [b"\x00", b"\x04"])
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
        return exif.after(tf.strings.split(encoded, _JPEG_END)[-1], _JPEG_SCAN) != b""

    ends_well = tf.strings.substr(encoded, -2, 2) == _JPEG_END
    unended = tf.cond(ends_well, lambda: tf.constant(False), scan_is_open)
    image = tf.cond(unended, without_end, lambda: tf.io.decode_jpeg(encoded, **_JPEG_OPTIONS))
    return image, exif.of_jpeg(encoded)


def _jpeg_window(encoded: Tensor, offset: Tensor, shape: Tensor) -> Tensor:
    orientation = exif.orientation(exif.of_jpeg(encoded))
    # Where the corners of a stored image land shows how `upright` moves its axes.
    landed = exif.upright(tf.constant([[[0], [1]], [[2], [3]]]), orientation)[..., 0]
    steps = tf.stack([landed[1, 0], landed[0, 1]]) - landed[0, 0]
    axes = tf.where(tf.abs(steps[0]) == 2, [0, 1], [1, 0])
    sides = tf.gather(tf.image.extract_jpeg_shape(encoded), axes)
    start = tf.where(steps < 0, sides - offset - shape, offset)
    stored = tf.concat([tf.gather(start, axes), tf.gather(shape, axes)], 0)
    return exif.upright(tf.io.decode_and_crop_jpeg(encoded, stored, **_JPEG_OPTIONS), orientation)


def _png(encoded: Tensor) -> tuple[Tensor, Tensor]:
    header = tf.strings.split(encoded, b"IDAT", maxsplit=1)[0]
    # Asked to add an alpha channel to a PNG of under 8 bits, TensorFlow makes it transparent.
    has_alpha = tf.reduce_any(bytes_at(header, 25, 1) == [b"\x04", b"\x06"])
    image = tf.cond(
        has_alpha | (exif.after(header, b"tRNS") != b""),
        lambda: _on_white(tf.io.decode_png(encoded, channels=4)),
        lambda: tf.io.decode_png(encoded, channels=3),
    )
    return image, exif.of_png(encoded)


def _webp(encoded: Tensor) -> tuple[Tensor, Tensor]:
    # Not `decode_webp`: TensorFlow before 2.20 cannot open a SavedModel that holds that operation.
    frame = tf.io.decode_image(encoded, expand_animations=False)
    image = tf.cond(tf.shape(frame)[-1] == 4, lambda: _on_white(frame), lambda: frame)
    return image, exif.of_webp(encoded)


def _gif_or_bmp(encoded: Tensor) -> Tensor:
    # TensorFlow would read a BMP's palette indices as grey levels, without a word.
    bits = bytes_at(encoded, 28, 2)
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
    return bytes_at(encoded, 0, len(prefix)) == prefix
