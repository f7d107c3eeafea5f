"""Which files are read by windows, at what scale, and what the user is told. No model is opened."""

import logging
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from dg_keras.config.keys import Config
from dg_keras.data.io import images
from dg_keras.errors import UserError
from dg_keras.geo.mosaic import Mosaic, UnusableMosaic
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.reading import read_images
from dg_keras.predict.scale import TrainingScale
from dg_keras.runs.recorded import Recorded
from dg_keras.tasks import task_named
from tests.geo.files import CENTIMETRE, Affine, write_tiff

RGB = np.random.default_rng(0).integers(1, 255, (200, 300, 3), np.uint8)
DEEP = RGB.astype(np.uint16) * 40
TILED = {"tile": True, "tile_overlap": 16}
KNOWN = {"pixel_size": 0.01}
REMEMBERED = {"bands_by_count": {3: [3, 2, 1]}, "ranges_by_type": {"uint16": [0, 10200]}}


def read(given, run=None, **flags):
    """The sources and warnings of a detector at 64 px, whose photos of 128 px are gone."""
    keys = {"dataset": "gone/boxes.csv", "image_size": 64}
    facts = {"dataset": "boxes", "task": "detection", "inputs": "images", "image_side": 128}
    facts |= {"classes": ["head"], "source_domains": [], "data_fingerprint": "", "checksums": {}}
    for key, value in (run or {}).items():
        (facts if key in Recorded.model_fields else keys)[key] = value
    model = SimpleNamespace(
        config=Config(**keys), recorded=Recorded(**facts), task=task_named(facts["task"])
    )
    model.training_scale = TrainingScale(model.config, model.recorded)
    settled = read_images(model, GivenImages.of(given), flags)
    return *settled.named.values(), " ".join(settled.warnings)


@pytest.fixture
def mosaic(tmp_path):
    return write_tiff(tmp_path / "field.tif", RGB)


def test_a_large_geotiff_is_read_by_windows_unasked_and_a_plain_tiff_is_not(mosaic, tmp_path):
    assert read(mosaic, KNOWN)[0].windows.spans == (128, 128)
    assert read(mosaic, KNOWN | TILED)[0].windows.spans == (64, 64)
    plain = write_tiff(tmp_path / "plain.tif", RGB, None, None)
    assert read(plain, KNOWN) == (plain, "")


def test_the_scale_comes_from_the_first_thing_that_gives_it(mosaic):
    source, warnings = read(mosaic, KNOWN, training_pixel_size="0.02")
    assert source.windows.spans == (256, 256) and not warnings
    assert read(mosaic, KNOWN | {"training_pixel_size": 0.03})[0].windows.spans == (384, 384)
    assert read(mosaic, KNOWN, scale=2, training_pixel_size=0.02)[0].windows.spans == (64, 64)
    assert "expect missed" in read(mosaic, training_pixel_size=0.002)[1]
    with pytest.raises(UserError, match="a number above 0"):
        read(mosaic, scale="0")


def test_an_absurd_scale_is_refused_and_stops_no_other_file(mosaic, tmp_path):
    with pytest.raises(UserError, match="is in metres"):
        read(mosaic, training_pixel_size=10)
    satellite = write_tiff(tmp_path / "b.tif", RGB, CENTIMETRE @ Affine.scale(1000))
    refused, usable, _ = read([satellite, mosaic], KNOWN)
    assert isinstance(refused, UnusableMosaic) and isinstance(usable, Mosaic)


@pytest.mark.parametrize(
    ("run", "side", "centimetres", "by_windows"),
    [
        (KNOWN, 128, 1, False),
        (KNOWN, 64, 2, False),  # As much ground as a training photo, so fitting it is right.
        (KNOWN, 64, 1, True),
        (KNOWN, 128, 2, True),
        (KNOWN | TILED, 100, 1, False),
        (KNOWN | TILED, 64, 2, True),
        ({}, 64, 1, False),
    ],
)
def test_a_small_geotiff_is_a_photo_unless_its_objects_would_be_of_another_size(
    tmp_path, run, side, centimetres, by_windows
):
    path = write_tiff(tmp_path / "a.tif", RGB[:side, :side], CENTIMETRE @ Affine.scale(centimetres))
    assert isinstance(read(path, run)[0], Mosaic) == by_windows


@pytest.mark.parametrize("run", [{}, TILED])
def test_a_mosaic_of_unknown_scale_that_may_not_be_searched_is_refused(mosaic, run):
    with pytest.raises(UserError, match=r"scale of .* is unknown.*--training_pixel_size.*--scale"):
        read(mosaic, run, scale="off")
    assert read(mosaic, run, scale=0.5)[0].scale.factor == 0.5
    scale = read(mosaic, run, training_pixel_size=0.02)[0].scale
    assert (scale.factor, scale.how) == (pytest.approx(0.5, rel=1e-3), "pixel size")


def test_a_mosaic_is_never_shrunk_whole_for_want_of_something(mosaic, tmp_path, monkeypatch):
    deep = write_tiff(tmp_path / "deep.tif", RGB.astype(np.uint16) * 257, photometric="rgb")
    with pytest.raises(UserError, match="--value_range"):
        read(deep)
    with pytest.raises(UserError, match="`image_side` under `recorded`"):
        read(mosaic, {"image_side": None}, training_pixel_size=0.01)
    source, warnings = read(mosaic, {"image_side": None}, scale=1)
    assert source.windows.spans == (64, 64) and "as if they were 64 px" in warnings
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(UserError, match="needs the extra geo"):
        read(mosaic)


def test_a_mosaic_too_coarse_to_show_its_objects_is_refused(mosaic):
    with pytest.raises(UserError, match=r"too coarse.* 3\.0 of its pixels"):
        read(mosaic, {"box_side": 15}, training_pixel_size=0.002)
    assert "expect missed" in read(mosaic, {"box_side": 30}, training_pixel_size=0.002)[1]


def test_what_is_too_large_to_decode_needs_a_detector_but_no_place(mosaic, monkeypatch):
    classifier = {"task": "classification"}
    assert read(mosaic, classifier) == (mosaic, "")
    with pytest.raises(UserError, match="are for detectors"):
        read(mosaic, classifier, scale=1)
    monkeypatch.setattr(images, "MAX_PIXELS", 10_000)
    unplaced = write_tiff(mosaic.with_name("b.tif"), RGB, None, None)
    assert isinstance(read(unplaced, scale=1)[0], Mosaic)
    with pytest.raises(UserError, match=r"no usable CRS.*--scale"):
        read(unplaced, KNOWN, scale="off")
    with pytest.raises(UserError, match="only a detector reads"):
        read(mosaic, classifier)


def test_a_map_in_another_format_is_told_how_to_convert(tmp_path):
    (path := tmp_path / "field.VRT").write_text("<VRTDataset/>")
    with pytest.raises(UserError, match=r"gdal_translate .* field\.VRT field\.tif"):
        read(path)


def test_bytes_that_need_a_choice_are_refused_and_other_pictures_pass(tmp_path):
    encoded = write_tiff(tmp_path / "a.tif", DEEP * 6, photometric="rgb").read_bytes()
    assert read(encoded) == (encoded, "")
    refused, passed, _ = read([encoded, RGB], REMEMBERED)
    assert "cannot be read with --bands 3,2,1 --value_range 0,10200" in refused.fault
    assert isinstance(passed, bytes)


def test_what_the_run_remembers_is_announced_and_what_is_given_is_not(tmp_path, caplog):
    path = write_tiff(tmp_path / "a.tif", DEEP)
    with caplog.at_level(logging.INFO, "dg_keras"):
        read(path, KNOWN | REMEMBERED, bands="1,2,3", value_range="0,9000")
        assert "remembers" not in caplog.text
        read(path, KNOWN | REMEMBERED, value_range="0,9000")
    assert "a.tif is read with --bands 3,2,1, as the run remembers" in caplog.text


@pytest.mark.parametrize(("value_range", "said"), [("0,10000", "black"), ("0,0.01", "white")])
def test_a_range_that_leaves_a_mosaic_blank_is_refused(tmp_path, value_range, said):
    reflectance = RGB / np.float32(255)
    reflectance[:, 100:] = 0
    path = write_tiff(tmp_path / "a.tif", reflectance, photometric="rgb")
    with pytest.raises(UserError, match=f"nearly all {said}.*give another --value_range"):
        read(path, KNOWN, value_range=value_range)
    assert read(path, KNOWN, value_range="0,1")[1] == ""


def test_one_bright_object_on_dark_ground_shows_that_the_range_fits(tmp_path):
    night = np.full((200, 300, 1), 100, np.uint16)
    night[32:34, 40:42] = 9000
    assert read(write_tiff(tmp_path / "a.tif", night), KNOWN, value_range="0,10000")[1] == ""
