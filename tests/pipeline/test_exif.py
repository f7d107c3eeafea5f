"""The graph's reader of EXIF is held to Pillow's, on which sizes and boxes rest."""

import io
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from dg_keras.data.io import images
from dg_keras.pipeline.decoding import decode, decode_window

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PICTURE = Image.fromarray(np.uint8([[0, 50, 100], [150, 200, 250]]).repeat(8, 0).repeat(8, 1))
PREFIX = b"Exif\0\0"
CODES = {1: "B", 2: "B", 3: "H", 4: "I", 6: "b", 7: "B", 8: "h", 9: "i", 11: "f", 12: "d", 16: "Q"}


def saved(kind, **options):
    file = io.BytesIO()
    PICTURE.save(file, kind, **options)
    return file.getvalue()


def block_of(order, entries):
    """Each entry is a tag, a TIFF type, a count and a value."""
    rows, apart = b"", b""
    for tag, kind, count, value in entries:
        one = struct.pack(order + CODES.get(kind, "I"), value)
        if kind in (5, 10):
            one = struct.pack(order + "2I", 2 * value, 2)
        if len(data := one * count) > 4:
            offset = 14 + 12 * len(entries) + len(apart)
            data, apart = struct.pack(order + "I", offset), apart + data
        rows += struct.pack(order + "2HI4s", tag, kind, count, data)
    start = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, len(entries))
    return start + rows + bytes(4) + apart


def segment(kind, content):
    return bytes([0xFF, kind]) + (len(content) + 2).to_bytes(2) + content


def png_chunk(kind, content):
    return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)


def riff_chunk(kind, content):
    return kind + len(content).to_bytes(4, "little") + content + bytes(len(content) % 2)


def jpeg(block, decoy, way):
    real, plain = segment(0xE1, PREFIX + block), saved("JPEG")
    header = [
        real,
        segment(0xFE, PREFIX + decoy) + b"\xff\xff" + real,
        segment(0xE1, PREFIX + block[:15]) + segment(0xE1, PREFIX + block[15:]),
        segment(0xE1, 2 * PREFIX + block),
        b"",
    ][way]
    return plain[:2] + header + plain[2:] + saved("JPEG", exif=PREFIX + decoy)


def png(block, decoy, way):
    real, plain = png_chunk(b"eXIf", block), saved("PNG")
    header = [
        real,
        png_chunk(b"tEXt", b"note\0eXIf" + decoy + b"IDAT") + real,
        png_chunk(b"eXIf", decoy) + png_chunk(b"eXIf", PREFIX + block),
        png_chunk(b"tEXt", b"exif\0" + block),
        b"",
    ][way]
    return plain[:33] + header + plain[33:-12] + png_chunk(b"eXIf", decoy) + plain[-12:]


def webp(block, decoy, way):
    real = riff_chunk(b"EXIF", block)
    tail = [
        real,
        riff_chunk(b"NOTE", riff_chunk(b"EXIF", decoy) + b"!") + real,
        real + riff_chunk(b"EXIF", decoy),
        riff_chunk(b"EXIF", PREFIX + block),
        real,
    ][way]
    flags = bytes([8 * (way < 4), 0, 0, 0, 23, 0, 0, 15, 0, 0])
    body = riff_chunk(b"VP8X", flags) + saved("WEBP", lossless=True)[12:] + tail
    return riff_chunk(b"RIFF", b"WEBP" + body)


@st.composite
def blocks(draw):
    entry = st.tuples(
        st.sampled_from([271, 274, 274]),
        st.integers(0, 17),
        st.sampled_from([1, 1, 1, 0, 2, 3]),
        st.integers(0, 9),
    )
    block = bytearray(block_of(draw(st.sampled_from("<>")), draw(st.lists(entry, max_size=3))))
    for at, byte in draw(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 255)), max_size=1)):
        block[at % len(block)] = byte
    return bytes(block[: len(block) - draw(st.sampled_from([0, 0, 0, 3, 9]))])


@pytest.mark.parametrize("container", [jpeg, png, webp])
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(block=blocks(), way=st.integers(0, 4))
def test_the_graph_turns_any_file_as_pillow_does(container, block, way):
    encoded = container(block, block_of(">", [(274, 3, 1, 7)]), way)
    expected = np.asarray(images.picture(encoded), int)
    assert expected.shape[1::-1] == images.upright_size(encoded)
    np.testing.assert_allclose(decode(tf.constant(encoded)), expected, atol=1)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", [3, 4, 5, 6, 8, 9, 10, 11, 12, 16])
def test_an_orientation_of_any_type_of_number_is_obeyed(order, kind):
    encoded = saved("JPEG", exif=PREFIX + block_of(order, [(274, kind, 1, 6)]))
    expected = np.rot90(np.asarray(Image.open(io.BytesIO(saved("JPEG"))).convert("RGB"), int), -1)
    assert ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))).size == (16, 24)
    assert images.upright_size(encoded) == (16, 24)
    np.testing.assert_allclose(decode(tf.constant(encoded)), expected, atol=1)
    assert bool(images.pixels_revision(encoded)) == (kind != 3)


def test_a_window_of_a_jpeg_is_turned_by_the_same_reader():
    encoded = tf.constant(saved("JPEG", exif=PREFIX + block_of(">", [(274, 4, 1, 6)])))
    window = decode_window(encoded, tf.constant([16, 0]), tf.constant([8, 8]))
    np.testing.assert_allclose(window, 250, atol=1)


@pytest.mark.parametrize("container", [jpeg, png, webp])
def test_cached_features_are_dropped_only_where_other_bytes_spelt_exif_first(container):
    block, decoy = (block_of(">", [(274, 3, 1, way)]) for way in (6, 3))
    assert [images.pixels_revision(container(block, decoy, way)) for way in (0, 1)] == [0, 1]
