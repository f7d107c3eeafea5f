"""Files of the same ground are never added up."""

import numpy as np
import pytest
from PIL import Image

from dg_keras.errors import UserError
from dg_keras.geo.ground import Ground
from dg_keras.geo.mosaic import Mosaic, WindowSize
from dg_keras.geo.overlaps import require_apart, same_ground
from tests.geo.files import CENTIMETRE, UTM, Affine, warp, write_tiff

NOISE = np.random.default_rng(0).integers(1, 255, (20, 40, 3), np.uint8)
FIELD = np.asarray(Image.fromarray(NOISE).resize((800, 400), Image.Resampling.BILINEAR))


def mosaic(path, pixels=FIELD[:, :400], left=0, **options):
    options.setdefault("transform", CENTIMETRE @ Affine.translation(left, 0))
    write_tiff(path, pixels, **options)
    return Mosaic(
        path, pixels.shape[1::-1], (), (), WindowSize(64, 64, 8, None), None, Ground.of(path)
    )


@pytest.mark.parametrize(
    ("left", "is_shared"), [(0, True), (200, True), (390, True), (399, False), (400, False)]
)
def test_mosaics_that_share_more_than_an_edge_are_found(tmp_path, left, is_shared):
    named = {"a": mosaic(tmp_path / "a.tif"), "b": mosaic(tmp_path / "b.tif", left=left)}
    assert same_ground(named) == (("a", "b") if is_shared else None)


def test_the_same_ground_in_another_crs_and_at_another_resolution(tmp_path):
    (x,), (y,) = warp.transform(UTM, "EPSG:3857", [500_001], [5_299_999])
    place = {"transform": Affine(0.05, 0, x, 0, -0.05, y), "crs": "EPSG:3857"}
    named = {"a": mosaic(tmp_path / "a.tif"), "b": mosaic(tmp_path / "b.tif", NOISE, **place)}
    assert same_ground(named) == ("a", "b")


def test_strips_whose_outlines_overlap_only_on_no_data_are_apart(tmp_path):
    upper = np.triu(np.ones((400, 400), bool))
    masks = {"a": upper, "b": ~upper}
    assert not same_ground({k: mosaic(tmp_path / f"{k}.tif", mask=masks[k]) for k in masks})


def test_small_geotiffs_must_look_alike_too(tmp_path):
    first = write_tiff(tmp_path / "a.tif", FIELD[:200, :200])
    cut = write_tiff(
        tmp_path / "b.tif", FIELD[:200, 90:290], CENTIMETRE @ Affine.translation(90, 0)
    )
    other = write_tiff(tmp_path / "c.tif", FIELD[200:, 500:700])
    assert same_ground({"a": first, "b": cut, "c": other}) == ("a", "b")
    assert same_ground({"a": first, "c": other, "d": b"photo"}) is None


def test_only_a_total_for_each_day_lets_them_pass(tmp_path):
    named = {name: mosaic(tmp_path / name) for name in ("may.tif", "june.tif")}
    (side := tmp_path / "days.csv").write_text("image,day,farm\nmay.tif,1,a\njune.tif,2,a\n")
    require_apart(named, side, "day")
    for flags in ((), (side, ["farm"])):
        with pytest.raises(UserError, match=r"may\.tif and june\.tif show .* count twice"):
            require_apart(named, *flags)
