"""From encoded bytes to upright RGB pixels, in TensorFlow operations."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from dg_keras.pipeline import exif, gif
from dg_keras.tensors import Tensor

_JPEG_START, _JPEG_END, _JPEG_SCAN = b"\xff\xd8\xff", b"\xff\xd9", b"\xff\xda"
_FILLER = b"\x5a\xa5" * 32
# The default method is less exact, and differs from what other libraries decode.
_JPEG_OPTIONS = {"channels": 3, "dct_method": "INTEGER_ACCURATE"}


@tf.function(input_signature=[tf.TensorSpec((), tf.string)], autograph=False)
def decode(encoded: Tensor) -> Tensor:
    """Uint8 `[height, width, 3]`. Transparency lies on white; 16 bits keep their top 8."""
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
    """The part of `decode`'s pixels at a (row, column). Of a JPEG, only that much is rendered."""

    def of_whole() -> Tensor:
        return decode(encoded)[offset[0] : offset[0] + shape[0], offset[1] : offset[1] + shape[1]]

    is_jpeg = _starts_with(encoded, _JPEG_START)
    window = tf.cond(is_jpeg, lambda: _jpeg_window(encoded, offset, shape), of_whole)
    return tf.ensure_shape(window, [None, None, 3])


def in_eight_bits(
    encoded: Tensor, bands_by_count: Mapping[int, Sequence[int]], value_range: Sequence[float]
) -> Tensor:
    """A 16-bit PNG as the 8-bit one that a run's bands and range make of it; any other as it is."""

    def shown(band_count: int) -> Tensor:
        values = tf.io.decode_png(encoded, channels=4, dtype=tf.uint16)
        bands = [
            number - 1 for number in bands_by_count.get(band_count) or range(1, band_count + 1)
        ]
        chosen = tf.gather(tf.cast(values, tf.float32), (bands * 3)[:3], axis=-1)
        low, high = value_range or (0, 0)
        scaled = tf.round((chosen - low) * (255 / (high - low))) if value_range else chosen // 256
        pixels = tf.where(tf.cast(values[..., -1:], tf.int32) > 0, scaled, 255)
        pixels = tf.cast(tf.clip_by_value(pixels, 0, 255), tf.uint8)
        upright = exif.upright(pixels, exif.orientation(exif.of_png(encoded)))
        return tf.io.encode_png(upright, compression=0)

    is_deep = _starts_with(encoded, b"\x89PNG") & (_at(encoded, 24, 1) == b"\x10")
    is_grey = tf.reduce_any(_at(encoded, 25, 1) == [b"\x00", b"\x04"])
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
    colour_type = _at(header, 25, 1)
    has_alpha = (
        (colour_type == b"\x04") | (colour_type == b"\x06") | (exif.after(header, b"tRNS") != b"")
    )
    image = tf.cond(
        has_alpha,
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
    bits = _at(encoded, 28, 2)
    is_gif = _starts_with(encoded, b"GIF8")
    encoded = tf.cond(is_gif, lambda: gif.on_white(encoded), lambda: encoded)
    readable = is_gif | (_starts_with(encoded, b"BM") & (bits == b"\x18\0"))
    refusal = "Not a JPEG, PNG, WebP, GIF or 24-bit BMP image. Convert it to PNG first."
    with tf.control_dependencies([tf.Assert(readable, [refusal])]):
        return tf.io.decode_image(tf.identity(encoded), channels=3, expand_animations=False)


def _on_white(rgba: Tensor) -> Tensor:
    def blend() -> Tensor:
        values = tf.cast(rgba, tf.float32)
        return tf.cast(tf.round(255 + (values[..., :3] - 255) * values[..., 3:] / 255), tf.uint8)

    return tf.cond(tf.reduce_min(rgba[..., 3]) == 255, lambda: rgba[..., :3], blend)


def _starts_with(encoded: Tensor, prefix: bytes) -> Tensor:
    return _at(encoded, 0, len(prefix)) == prefix


def _at(encoded: Tensor, start: int, length: int) -> Tensor:
    """Empty past the end, where `substr` alone would raise."""
    return tf.strings.substr(encoded, tf.minimum(start, tf.strings.length(encoded)), length)
