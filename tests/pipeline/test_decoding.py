import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from dg_keras.data.io import images
from dg_keras.data.io.bands import BandChoice
from dg_keras.errors import UserError
from dg_keras.pipeline.decoding import decode, in_eight_bits
from dg_keras.pipeline.preprocessing import letterboxed, preprocess, to_original_pixels
from dg_keras.tensors import IMAGENET_MEAN
from tests.data.samples import HEIC

PIXELS = np.random.default_rng(0).integers(256, size=(3, 5, 3), dtype=np.uint8)
PICTURE = Image.fromarray(PIXELS).resize((40, 24), Image.Resampling.BILINEAR)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def seen(encoded):
    return decode(tf.constant(images.read_bytes(encoded))).numpy()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("PNG", mode) for mode in ("RGB", "L", "P", "1", "LA", "RGBA")),
        *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        *(("TIFF", mode) for mode in ("RGB", "L", "P", "CMYK")),
        *(("BMP", mode) for mode in ("RGB", "P", "1")),
        ("WEBP", "RGB"),
        ("GIF", "P"),
    ],
)
def test_pixels_are_those_that_pillow_sees(kind, mode):
    encoded = saved(PICTURE.convert(mode), kind)
    expected = np.asarray(Image.open(io.BytesIO(encoded)).convert("RGB"), int)
    np.testing.assert_allclose(seen(encoded), expected, atol=1 if kind == "JPEG" else 0)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_keep_their_brightness(kind):
    grey = Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], np.uint16))
    assert seen(saved(grey, kind))[0].tolist() == [[0] * 3, [128] * 3, [255] * 3]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_transparency_lies_on_white(kind):
    ink = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 51], [9, 8, 7, 255]]], np.uint8))
    assert seen(saved(ink, kind, lossless=True))[0].tolist() == [[255] * 3, [204] * 3, [9, 8, 7]]


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_palette_of_any_depth_with_or_without_a_transparent_colour(bits):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([1, 2, 3, 4, 5, 6])
    assert seen(saved(image, "PNG", bits=bits))[0].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert seen(saved(image, "PNG", bits=bits, transparency=0))[0].tolist() == [
        [255] * 3,
        [4, 5, 6],
    ]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "endian"), [("JPEG", "<"), ("JPEG", ">"), ("PNG", ">"), ("WEBP", "<"), ("TIFF", "<")]
)
def test_exif_rotation(kind, endian, orientation):
    exif = Image.Exif()
    exif.endian = endian
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Orientation] = "camera", orientation
    encoded = saved(PICTURE, kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))
    assert images.upright_size(encoded) == ((24, 40) if orientation > 4 else (40, 24))
    np.testing.assert_allclose(seen(encoded), np.asarray(expected, int), atol=1)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(
    "block", [b"", b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff", b"junk"]
)
def test_damaged_exif_leaves_the_image_as_it_is(block):
    encoded = saved(PICTURE, "JPEG", exif=b"Exif\0\0" + block)
    assert seen(encoded).shape == (24, 40, 3)
    assert images.upright_size(encoded) == (40, 24)


@pytest.mark.parametrize(
    "encoded", [saved(PICTURE, "TIFF"), saved(PICTURE.convert("P"), "BMP"), b""]
)
def test_the_graph_alone_refuses_what_it_would_misread(encoded):
    with pytest.raises(tf.errors.InvalidArgumentError, match="Convert it to PNG"):
        decode(tf.constant(encoded))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_over_the_limit_is_refused_from_its_header():
    header = saved(Image.new("1", (13_000, 12_000)), "PNG")[:100]
    with pytest.raises(UserError, match="limit of 150,000,000 pixels"):
        images.upright_size(header)


def test_a_detector_sees_the_image_undistorted_and_boxes_map_back():
    canvas, original = preprocess(
        saved(Image.new("RGB", (200, 100), "red"), "PNG"), letterboxed, 64
    )
    np.testing.assert_allclose(canvas[:32], np.broadcast_to([255, 0, 0], (32, 64, 3)), atol=1e-3)
    np.testing.assert_allclose(canvas[32:], np.broadcast_to(IMAGENET_MEAN, (32, 64, 3)))
    boxes = to_original_pixels(tf.constant([[[16.0, 8, 32, 60]]]), original[None], 64)
    assert boxes.numpy().tolist() == [[[50, 25, 100, 100]]]


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("JPEG", lambda data: data[:-50] + bytes(50)),
        ("PNG", lambda data: data[:-12]),
        ("PNG", lambda data: data[:-16] + b"\0bad" + data[-12:]),
    ],
)
def test_what_tensorflow_cannot_decode_fails_the_check(kind, damage):
    sound = saved(PICTURE, kind)
    images.verify(sound + b"trailing bytes do no harm")
    with pytest.raises(tf.errors.InvalidArgumentError):
        in_graph(damage(sound))
    with pytest.raises(UserError, match="Broken image"):
        images.verify(damage(sound))


def in_graph(encoded):
    """As a SavedModel sees a file, with no help from Python."""
    return decode(tf.constant(encoded)).numpy()


def with_alpha(mode):
    image = PICTURE.convert(mode)
    image.putalpha(Image.linear_gradient("L").resize(PICTURE.size))
    return image


def keyed(image):
    """With its first pixel's colour transparent."""
    image = image.copy()
    image.info["transparency"] = image.getpixel((0, 0))
    return image


DEEP = Image.fromarray(np.asarray(PICTURE.convert("L"), np.uint16) * 257)
KINDS = {
    **{mode: PICTURE.convert(mode) for mode in ("RGB", "L", "P", "1", "CMYK")},
    **{f"{mode} keyed": keyed(PICTURE.convert(mode)) for mode in ("RGB", "L", "P")},
    "I;16": DEEP,
    "I;16 keyed": keyed(DEEP),
    "RGBA": with_alpha("RGB"),
    "LA": with_alpha("L"),
    "P with alphas": with_alpha("RGB").quantize(),
}
WRITTEN = {
    "JPEG": ["RGB", "L", "CMYK"],
    "PNG": [kind for kind in KINDS if kind != "CMYK"],
    "WEBP": ["RGB", "RGBA"],
    "GIF": ["P", "L", "P keyed", "L keyed", "RGBA"],
    "BMP": ["RGB", "L", "P", "1", "RGBA"],
    "TIFF": ["RGB", "L", "P", "1", "CMYK", "I;16", "RGBA", "LA"],
    "AVIF": ["RGB", "L", "RGBA"],
    "HEIF": [],  # It cannot be written, and has a test of its own.
    "JPEG2000": ["RGB", "L", "I;16", "RGBA", "LA"],
    "PPM": ["RGB", "L", "1"],
}
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def rotations():
    """The options that save each one, and whether it lays the image on its side."""
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        yield {"exif": exif}, orientation > 4
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    yield {"xmp": XMP, "pnginfo": text, "tiffinfo": {ExifTags.Base.XMLPacket: XMP}}, False


@pytest.mark.parametrize(
    ("form", "kind"), [(form, kind) for form in images.FORMATS for kind in WRITTEN[form]]
)
def test_people_and_networks_see_the_same_pixels(form, kind):
    for options, sideways in rotations():
        encoded = saved(KINDS[kind], form, **options)
        turned = sideways and form in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")
        size = (24, 40) if turned else (40, 24)
        shown, small = images.picture(encoded), images.picture(encoded, 10)
        assert (shown.mode, shown.size, images.upright_size(encoded)) == ("RGB", size, size)
        assert (small.size, small.info) == ((size[0] // 4, size[1] // 4), {})
        rounding = 1 if form == "JPEG" else 0
        np.testing.assert_allclose(seen(encoded), np.asarray(shown, int), atol=rounding)
        if form == "GIF":
            np.testing.assert_array_equal(in_graph(encoded), shown)


def test_heic_is_turned_once_and_a_saved_model_says_that_it_cannot_take_it():
    pixels = seen(HEIC)
    assert (pixels.shape, images.upright_size(HEIC)) == ((128, 64, 3), (64, 128))
    np.testing.assert_allclose(pixels[[20, 100], 32], [[255, 0, 0], [0, 0, 255]], atol=3)
    np.testing.assert_array_equal(pixels, images.picture(HEIC))
    with pytest.raises(tf.errors.InvalidArgumentError, match="Convert it to PNG"):
        in_graph(HEIC)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"include_color_table": True},
        {"comment": b"!\xf9\x04\0" * 100, "loop": 0},
        {"save_all": True, "append_images": [Image.new("L", (3, 1), 90)]},
    ],
)
def test_a_gifs_transparency_is_white_and_its_black_is_black(options):
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    image.putpalette([9, 8, 7, 0, 0, 0, 0, 0, 0])
    encoded = saved(image, "GIF", transparency=2, optimize=False, **options)
    expected = [[9, 8, 7], [0, 0, 0], [255] * 3]
    assert seen(encoded)[0].tolist() == in_graph(encoded)[0].tolist() == expected


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_more(progressive):
    sound = saved(PICTURE, "JPEG", progressive=progressive, comment=b"\xff\xd9")
    for whole in (sound[:-1], sound[:-2], sound + b"trailing \xff\xda bytes"):
        np.testing.assert_array_equal(seen(whole), seen(sound))
        np.testing.assert_array_equal(in_graph(whole), seen(sound))
    with pytest.raises(UserError, match="cut short"):
        seen(sound[:-12])
    with pytest.raises(tf.errors.InvalidArgumentError, match="cut short"):
        in_graph(sound[:-12])


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("choice", [({}, (100, 4095)), ({3: [3, 2, 1]}, ()), ({3: [2]}, (0, 999))])
def test_a_saved_model_shows_a_deep_png_as_its_run_does(tmp_path, channels, choice):
    values = np.random.default_rng(0).integers(0, 4096, (6, 9, channels), np.uint16)
    if channels in (2, 4):
        values[..., -1] = 65535 * (values[..., -1] > 999)
    (path := tmp_path / "a.png").write_bytes(tf.io.encode_png(values).numpy())
    remembered = BandChoice(bands_by_count=choice[0], ranges_by_type={"uint16": choice[1]})
    found = decode(in_eight_bits(tf.constant(path.read_bytes()), *choice))
    np.testing.assert_array_equal(found, images.picture(remembered.applied(path)))
    assert in_eight_bits(tf.constant(photo := saved(PICTURE, "PNG")), *choice) == photo
