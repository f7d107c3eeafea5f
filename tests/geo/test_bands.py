"""From the TIFFs that mapping tools write to pixels."""

import logging
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.data.dataset import Example
from dg_keras.data.io import images
from dg_keras.data.io.bands import BandChoice
from dg_keras.data.io.image_facts import checked_images, facts_of
from dg_keras.data.io.rasters import raster_at
from dg_keras.errors import UserError
from tests.geo.files import rasterio, write_tiff

RGB = np.random.default_rng(0).integers(1, 255, (40, 48, 3), np.uint8)
SMOOTH = np.asarray(Image.fromarray(RGB[:2, :2]).resize((48, 40), Image.Resampling.BILINEAR))
VALID = np.tile(np.arange(48) >= 16, (40, 1))
FIVE = np.dstack([RGB[..., ::-1], RGB[..., :2]]).astype(np.uint16) * 40
TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16}
CHOICE = BandChoice((3, 2, 1), (0, 255 * 40))


def read(path, bands=(), value_range=()):
    with raster_at(path, bands, value_range) as raster:
        return raster.read((0, 0, 48, 40))


def seen(path, choice=None):
    return np.asarray(images.picture((choice or BandChoice()).applied(path)))


@pytest.mark.parametrize(
    "options",
    [
        {"compress": "lzw", "predictor": 2},
        {"compress": "deflate", "interleave": "band", **TILED},
        {"bigtiff": "yes", "endianness": "big"},
        {"bigtiff": "yes", **TILED},
        {"driver": "COG", "roles": "red green blue"},
        {"compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 100, **TILED},
        {"compress": "lerc"},
        {"compress": "zstd"},
        {"compress": "webp", "webp_lossless": True},
    ],
    ids=str,
)
def test_every_layout_gives_the_same_pixels(tmp_path, options):
    path = write_tiff(tmp_path / "a b#1?!.tif", SMOOTH, **options)
    pixels, valid = read(path)
    slack = 12 if options.get("compress") == "jpeg" else 0
    assert valid.all()
    np.testing.assert_allclose(pixels, SMOOTH.astype(int), atol=slack)
    np.testing.assert_allclose(seen(path), SMOOTH.astype(int), atol=slack)


@pytest.mark.parametrize(("colours", "alpha"), [(1, "yes"), (3, "yes"), (3, "premultiplied")])
@pytest.mark.parametrize("compress", ["none", "lzw"])
def test_alpha_in_a_file_that_is_stored_band_by_band(tmp_path, colours, alpha, compress):
    values = np.dstack([RGB[..., :colours], 255 * VALID]).astype(np.uint8)
    path = write_tiff(tmp_path / "a.tif", values, interleave="band", alpha=alpha, compress=compress)
    assert (seen(path) == holed(RGB[..., :colours], 255)).all()


def holed(pixels, filler):
    return np.where(VALID[..., None], pixels, filler).astype(pixels.dtype)


LOWEST = float(np.finfo(np.float32).min)
WITH_NO_DATA = {
    "alpha": (np.dstack([RGB, 255 * VALID]).astype(np.uint8), {"roles": "red green blue alpha"}),
    "mask": (RGB, {"mask": VALID}),
    "nodata": (holed(RGB, 0), {"nodata": 0}),
    "a sixth band of alpha": (
        np.dstack([FIVE, 65535 * VALID]).astype(np.uint16),
        {"roles": "gray undefined undefined undefined undefined alpha"},
    ),
    "signed": (holed(FIVE.astype(np.int16), -10000), {"nodata": -10000}),
    "undeclared NaN": (holed(FIVE.astype(np.float32), np.nan), {}),
    "the lowest float": (holed(FIVE.astype(np.float32), LOWEST), {"nodata": LOWEST}),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", WITH_NO_DATA)
def test_every_way_to_mark_no_data(tmp_path, kind):
    values, options = WITH_NO_DATA[kind]
    choice = () if values.dtype == np.uint8 else (CHOICE.bands, CHOICE.value_range)
    pixels, valid = read(write_tiff(tmp_path / "a.tif", values, **options), *choice)
    assert (valid == VALID).all()
    assert (pixels[VALID] == RGB[VALID]).all()


def test_a_mask_beside_the_file_and_a_colour_with_one_band_at_no_data(tmp_path):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        path = write_tiff(tmp_path / "a.tif", RGB, mask=VALID)
    assert (tmp_path / "a.tif.msk").exists()
    assert (read(path)[1] == VALID).all()
    assert read(write_tiff(tmp_path / "b.tif", RGB * np.uint8([1, 1, 0]), nodata=0))[1].all()


def test_grey_a_palette_and_a_fourth_band_that_is_not_alpha(tmp_path):
    assert (read(write_tiff(tmp_path / "a.tif", RGB[..., :1]))[0] == RGB[..., :1]).all()
    palette = {0: (9, 8, 7, 255), 1: (1, 2, 3, 255)}
    path = write_tiff(tmp_path / "b.tif", VALID[..., None].astype(np.uint8), palette=palette)
    assert read(path)[0][0, 15:17].tolist() == [[9, 8, 7], [1, 2, 3]]
    infrared = np.dstack([RGB, 99 * VALID]).astype(np.uint8)
    pixels, valid = read(write_tiff(tmp_path / "c.tif", infrared), (4, 1, 2))
    assert valid.all() and (pixels == infrared[..., [3, 0, 1]]).all()


@pytest.mark.parametrize(
    ("values", "options", "asked"),
    [
        (FIVE, {"names": ["Blue", "Green", "Red", "NIR", "Edge"]}, r"5 bands \(1 Blue.*--value_r"),
        (FIVE, {"interleave": "band"}, "--bands"),
        (FIVE, {"photometric": "rgb"}, "--bands"),
        (FIVE[..., :3], {}, "--bands"),
        (RGB / np.float32(255), {"photometric": "rgb"}, r"float32, in a sample mostly from 0.0"),
        (RGB[..., :1].astype(np.float32), {}, r"--value_range 0,1\."),
        (RGB[..., :1].astype(np.int16), {}, "--value_range"),
        (FIVE[..., :3], {"photometric": "rgb", "interleave": "band"}, "--value_range"),
    ],
)
def test_what_is_ambiguous_is_asked_for_and_never_called_broken(tmp_path, values, options, asked):
    with pytest.raises(UserError, match=asked) as raised:
        seen(write_tiff(tmp_path / "a.tif", values, **options))
    assert "roken" not in str(raised.value)


def test_without_the_extra_it_says_what_to_install_and_photos_still_work(tmp_path, monkeypatch):
    five, plain = write_tiff(tmp_path / "a.tif", FIVE), write_tiff(tmp_path / "b.tif", RGB)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(UserError, match=r"5 bands of uint16.*pip install rasterio shapely"):
        seen(five, CHOICE)
    assert images.upright_size(five) == (48, 40)
    assert (seen(plain) == RGB).all()


def test_sixteen_bit_colour_keeps_its_top_byte_until_a_range_is_given(tmp_path):
    path = write_tiff(tmp_path / "a.tif", RGB.astype(np.uint16) * 40, photometric="rgb")
    assert BandChoice().applied(path) is path
    assert (seen(path) == RGB.astype(int) * 40 >> 8).all()
    assert (seen(path, BandChoice(value_range=(0, 10200))) == RGB).all()
    assert (seen(path, BandChoice(value_range=(4000, 4001))) == 255 * (RGB > 100)).all()


@pytest.mark.parametrize(
    ("colour_type", "colours", "alpha"), [(0, 1, 0), (2, 3, 0), (4, 1, 1), (6, 3, 1)]
)
def test_a_sixteen_bit_png_keeps_its_low_bits(tmp_path, colour_type, colours, alpha):
    values = np.dstack([RGB[..., :colours].astype(int) * 3, *[65535 * VALID] * alpha])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">2I5B", 48, 40, 16, colour_type, 0, 0, 0)
    chunks = (
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
        for chunk in (header, b"IDAT" + zlib.compress(rows), b"IEND")
    )
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    expected = holed(RGB, 255) if alpha else RGB
    assert (seen(path, BandChoice(value_range=(0, 765))) == expected[..., :colours]).all()


def test_a_turned_tiff_is_upright_with_a_choice_as_without(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.tif", tiffinfo={274: 6})
    choice = BandChoice((1, 2, 3))
    assert images.upright_size(choice.applied(path)) == (40, 48)
    assert (seen(path, choice) == seen(path)).all()


def test_a_remembered_choice_is_only_for_files_like_the_runs_own(tmp_path):
    remembered = BandChoice(bands_by_count={5: [3, 2, 1]}, ranges_by_type={"uint16": [0, 10200]})
    assert (seen(write_tiff(tmp_path / "a.tif", FIVE), remembered) == RGB).all()
    assert (seen(write_tiff(tmp_path / "b.tif", RGB), remembered) == RGB).all()
    with pytest.raises(UserError, match="--value_range"):
        seen(write_tiff(tmp_path / "c.tif", FIVE.astype(np.float32)), remembered)
    with pytest.raises(UserError, match="--bands"):
        seen(write_tiff(tmp_path / "d.tif", np.dstack([FIVE, FIVE])), remembered)
    Image.fromarray(RGB).save(tmp_path / "e.png")
    assert (seen(tmp_path / "e.png", CHOICE) == RGB).all()


def test_the_choice_is_part_of_the_caches_keys_and_a_replaced_file_is_noticed(tmp_path):
    path = write_tiff(tmp_path / "a.tif", FIVE)
    choices = [CHOICE, BandChoice((1, 2, 3), CHOICE.value_range), BandChoice(CHOICE.bands, (0, 9))]
    examples = [Example("a", "farm", choice.applied(path)) for choice in choices]
    facts = facts_of(examples)
    assert len({found.pixels_key for found in facts.values()}) == 3
    assert facts_of(examples) == facts
    write_tiff(path, FIVE[::-1])
    with pytest.raises(images.DataChanged, match=r"a\.tif was replaced"):
        images.read_bytes(checked_images(examples, facts)[0])


def test_check_asks_once_for_a_whole_camera_and_passes_with_the_answer(tmp_path):
    for number in range(4):
        write_tiff(tmp_path / "farm" / "ab"[number % 2] / f"{number}.tif", FIVE + number * 99)
    [error] = dg.check(tmp_path, sheets="none").errors
    assert "--bands" in error.message and "3 other images" in error.message
    assert not dg.check(tmp_path, bands="3,2,1", value_range="0,10200").errors
    assert "no band 6" in dg.check(tmp_path, bands=[6], value_range=[0, 1]).errors[0].message
    for keys in ({"bands": "1,2"}, {"bands": "0,1,2"}, {"value_range": "9,1"}, {"value_range": 5}):
        with pytest.raises(UserError, match="cannot be"):
            dg.check(tmp_path, **keys)


def test_gdal_opens_nothing_but_tiffs(tmp_path, caplog):
    real = write_tiff(tmp_path / "real.tif", RGB)
    virtual = (
        '<VRTDataset rasterXSize="48" rasterYSize="40"><VRTRasterBand dataType="Byte" band="1">'
        f"<SimpleSource><SourceFilename>{real}</SourceFilename></SimpleSource>"
        "</VRTRasterBand></VRTDataset>"
    )
    (tmp_path / "a.tif").write_text(virtual)
    with pytest.raises(UserError, match="not recognized"):
        read(tmp_path / "a.tif")
    (tmp_path / "b.tif.msk").write_text(virtual)
    with pytest.raises(UserError, match="msk"):
        read(write_tiff(tmp_path / "b.tif", RGB))

    path = write_tiff(tmp_path / "c.tif", RGB)
    (tmp_path / "c.tif.ovr").write_text(virtual)
    with caplog.at_level(logging.DEBUG, "rasterio"), rasterio.Env(CPL_DEBUG=True):
        read(path)
        assert "as GTiff" in caplog.text and "as VRT" not in caplog.text
        with rasterio.open(path, driver="GTiff") as unguarded:
            unguarded.overviews(1)
        assert "as VRT" in caplog.text
    with rasterio.open(real, "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=str(tmp_path / "a.tif"))
    with pytest.raises(UserError, match="not followed"):
        read(real)


def test_no_data_that_a_gis_stored_beside_the_file(tmp_path):
    path = write_tiff(tmp_path / "a.tif", holed(RGB, 255))
    bands = (
        f'<PAMRasterBand band="{n}"><NoDataValue>255</NoDataValue></PAMRasterBand>' for n in "123"
    )
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{''.join(bands)}</PAMDataset>")
    assert (read(path)[1] == VALID).all()
