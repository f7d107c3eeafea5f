"""A band, a page or a mask means the same whether a TIFF is read whole or by windows."""

import logging
import struct
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image

import dg_keras as dg
from dg_keras.data.io import image_facts, images
from dg_keras.data.io.bands import BandChoice
from dg_keras.data.io.tiff import header_of, open_metadata
from dg_keras.errors import UserError
from tests.geo.files import rasterio, write_tiff
from tests.geo.test_bands import RGB, VALID, holed, read, seen

INFRARED = np.random.default_rng(1).integers(0, 200, (40, 48), np.uint8)
DEEP, WHITE_HOLED = RGB.astype(np.uint16) * 257, holed(RGB, 255)
UNPLACED = {"transform": None, "crs": None}
RGBA = {"roles": "red green blue alpha"}


def by_windows(path, *choice):
    pixels, valid = read(path, *choice)
    return np.where(valid[..., None], pixels, 255)


def with_band(pixels, band):
    return np.dstack([pixels, band]).astype(pixels.dtype)


MEANT = {
    "infrared marked as alpha": (with_band(RGB, INFRARED), {}, RGB),
    "infrared marked as premultiplied": (with_band(RGB, INFRARED), {"alpha": "premultiplied"}, RGB),
    "unmarked infrared": (with_band(RGB, INFRARED), {"photometric": "rgb", "alpha": "no"}, RGB),
    "alpha": (with_band(RGB, 255 * VALID), {}, WHITE_HOLED),
    "alpha of 0 and 1": (with_band(RGB, VALID), {}, WHITE_HOLED),
    "feathered alpha": (
        with_band(RGB, np.clip(np.arange(48) - 15, 0, 5) * 51 * VALID),
        {},
        WHITE_HOLED,
    ),
    "the same, unplaced": (with_band(RGB, VALID), UNPLACED, WHITE_HOLED),
    "16 bits with alpha of 255": (with_band(DEEP, 255 * VALID), RGBA, WHITE_HOLED),
    "mask": (RGB, {"mask": VALID}, WHITE_HOLED),
    "mask and infrared": (with_band(RGB, INFRARED), {"mask": VALID}, WHITE_HOLED),
    "no-data": (holed(RGB, 0), {"nodata": 0}, WHITE_HOLED),
    "16-bit no-data": (holed(DEEP, 0), {"nodata": 0, "photometric": "rgb"}, WHITE_HOLED),
    "grey no-data": (holed(RGB[..., :1], 0), {"nodata": 0}, WHITE_HOLED[..., :1]),
    "white as zero": (RGB[..., :1], {"photometric": "miniswhite"}, 255 - RGB[..., :1]),
}


@pytest.mark.parametrize("kind", MEANT)
def test_a_geotiff_is_the_same_whole_and_by_windows(tmp_path, kind):
    values, options, expected = MEANT[kind]
    path = write_tiff(tmp_path / "a.tif", values, **options)
    assert (seen(path) == expected).all()
    assert (by_windows(path, (), (0, 65535)) == expected).all()
    source = BandChoice().applied(path)
    assert image_facts.decode_all([source])[source].flaw is None


def test_masked_pixels_get_new_cache_keys_and_keep_their_digest(tmp_path):
    for kind in ("infrared marked as alpha", "mask", "no-data"):
        path = write_tiff(tmp_path / f"{kind}.tif", MEANT[kind][0], **MEANT[kind][1])
        [facts] = image_facts.decode_all([BandChoice().applied(path)]).values()
        assert facts.digest == images.digest(path) != facts.pixels_key


def test_a_mask_beside_a_file_holds_when_it_is_read_whole(tmp_path):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        assert (seen(write_tiff(tmp_path / "a.tif", RGB, mask=VALID)) == WHITE_HOLED).all()


def test_soft_edges_outside_a_map_lie_on_white_either_way(tmp_path):
    alpha = np.clip(np.arange(48) - 15, 0, 5) * 51 * VALID
    path = write_tiff(tmp_path / "a.tif", with_band(RGB, alpha), **UNPLACED)
    expected = 255 - (255 - RGB) * alpha[..., None] / 255
    np.testing.assert_allclose([seen(path), by_windows(path)], [expected] * 2, atol=1)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (with_band(RGB, INFRARED), UNPLACED),
        (with_band(DEEP, INFRARED * np.uint16(257)), RGBA),
        (with_band(DEEP, INFRARED), {"photometric": "rgb"}),
        (np.dstack([RGB, INFRARED, INFRARED]), {"photometric": "rgb"}),
    ],
)
def test_bands_of_unclear_meaning_are_asked_for_either_way(tmp_path, values, options):
    for number in range(4):
        pixels = np.roll(values, 9 * number, axis=1)
        path = write_tiff(tmp_path / "farm" / "ab"[number % 2] / f"{number}.tif", pixels, **options)
    assert "--bands" in dg.check(tmp_path, sheets="none").errors[0].message
    with pytest.raises(UserError, match="--bands"):
        read(path)
    answer = BandChoice((1, 2, 3), (0, 65535))
    assert (seen(path, answer) == np.roll(RGB, 27, axis=1)).all()
    assert not dg.check(tmp_path, sheets="none", bands="1,2,3", value_range="0,65535").errors


def test_pages_are_bands_and_a_thumbnail_is_none(tmp_path):
    pages = [Image.fromarray(band) for band in (*np.moveaxis(RGB, -1, 0)[::-1], INFRARED)]
    path = tmp_path / "a b.tif"
    pages[0].save(path, save_all=True, append_images=pages[1:], compression="tiff_lzw")
    for reading in (seen, read, images.picture):
        with pytest.raises(UserError, match=r"4 bands.*--bands"):
            reading(path)
    assert (seen(path, BandChoice((3, 2, 1))) == RGB).all()
    assert (by_windows(path, (3, 2, 1)) == RGB).all()
    Image.fromarray(RGB).save(path, save_all=True, append_images=[Image.fromarray(RGB[:9, :9])])
    assert (seen(path) == RGB).all()


def test_a_stated_depth_of_twelve_bits_gives_the_range(tmp_path):
    values = np.round(RGB[..., :1] / 255 * 4095).astype(np.uint16)
    assert (seen(write_tiff(tmp_path / "a.tif", values, nbits=12)) == RGB[..., :1]).all()


def test_many_bands_are_read_without_a_complaint(tmp_path, caplog):
    path = write_tiff(tmp_path / "a.tif", np.dstack([RGB] * 3), nodata=7)
    with caplog.at_level(logging.WARNING):
        assert (seen(path, BandChoice((4, 5, 6))) == RGB).all()
    assert not caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("choice", [BandChoice(), BandChoice((1,), (0, 999))])
def test_a_tag_of_any_wrong_type_gives_a_picture_or_a_plain_error(tmp_path, choice):
    path = tmp_path / "a.tif"
    Image.fromarray(RGB[..., 0]).save(path, tiffinfo={274: 1, 277: 1, 339: 1})
    sound = path.read_bytes()
    with tifffile.TiffFile(path) as tiff:
        tags = [(tag.offset, np.ravel(tag.value)[0]) for tag in tiff.pages.first.tags]
    for offset, value in tags:
        for kind, code in ((11, "<f"), (2, "<I"), (5, "<I"), (7, "<I"), (12, "<I")):
            entry = struct.pack("<HI", kind, 1) + struct.pack(code, value)
            path.write_bytes(sound[: offset + 2] + entry + sound[offset + 12 :])
            [facts] = image_facts.decode_all([choice.applied(path)]).values()
            assert facts.size or str(path) in facts.error
    assert header_of(sound[:20]) is None


def test_a_real_survey_with_near_infrared_shows_its_own_colours(real_data):
    [path] = (real_data("urban_trees") / "geotiff").glob("*.tif")
    assert (seen(path) == tifffile.imread(path)[..., :3]).all()


def test_threads_that_open_unplaced_files_let_no_warning_through(tmp_path, recwarn):
    tifffile.imwrite(path := tmp_path / "plain.tif", DEEP, photometric="rgb")
    filters = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: open_metadata(path).close(), range(200)))
    assert (recwarn.list, warnings.filters) == ([], filters)
