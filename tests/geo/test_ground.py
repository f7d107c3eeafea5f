"""Sizes and areas in true metres, and plots as GIS programs save them."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest

from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.geo.ground import Ground
from tests.data.samples import put
from tests.geo.files import (
    CENTIMETRE,
    UTM,
    Affine,
    feature,
    rasterio,
    ring,
    write_layer,
    write_plots,
    write_tiff,
)

PIXELS = np.zeros((100, 100, 3), np.uint8)
# WGS 84's radii of curvature at 60° north: along the parallel, and along the meridian.
EAST, NORTH = 6_394_209.17 / 2, 6_383_453.86
FOOT = 1200 / 3937


@pytest.mark.parametrize(
    ("crs", "transform", "sides"),
    [
        (UTM, CENTIMETRE, [0.01 / 0.9996] * 2),
        (
            UTM,
            CENTIMETRE @ Affine.rotation(30) @ Affine.scale(1, 2),
            [0.01 / 0.9996, 0.02 / 0.9996],
        ),
        (
            "EPSG:4326",
            Affine(1e-8, 0, 10, 0, -1e-8, 60),
            np.radians(1e-8) * np.array([EAST, NORTH]),
        ),
        (
            "EPSG:3857",
            Affine(0.01, 0, 0, 0, -0.01, 6_378_137 * math.log(math.tan(math.radians(75)))),
            [0.01 * EAST / 6_378_137, 0.01 * NORTH / 2 / 6_378_137],
        ),
        ("EPSG:2263", Affine(0.1, 0, 984_250, 0, -0.1, 200_000), [0.1 * FOOT] * 2),
    ],
)
def test_a_pixels_sides_are_metres_of_ground(tmp_path, crs, transform, sides):
    ground = Ground.of(write_tiff(tmp_path / "a.tif", PIXELS, transform, crs))
    np.testing.assert_allclose(ground.pixel_sides, sides, rtol=2e-5)
    assert ground.pixel_area == pytest.approx(sides[0] * sides[1], rel=4e-5)


def test_a_world_file_places_a_tiff_once_a_prj_gives_its_crs(tmp_path):
    path = write_tiff(tmp_path / "a.tif", PIXELS, None, None)
    assert Ground.of(path) is None
    (tmp_path / "a.tfw").write_text("0.01\n0\n0\n-0.01\n500000.005\n5299999.995\n")
    assert Ground.of(path) is None
    (tmp_path / "a.prj").write_text(rasterio.CRS.from_string(UTM).to_wkt(version="WKT1_ESRI"))
    corner = Ground.of(path).in_crs(np.array([[100, 0]]), UTM)
    np.testing.assert_allclose(corner, [[500_001, 5_300_000]], atol=1e-6, rtol=0)
    assert Ground.of(write_tiff(tmp_path / "b.tif", PIXELS, CENTIMETRE, "EPSG:4326")) is None


def counted(tmp_path, features, centres=(), **options):
    """The rows and warnings for a mosaic of a square metre, whose right fifth is no-data."""
    from dg_keras.geo.plots import PlotCounts, read_plots

    ground = Ground.of(write_tiff(tmp_path / "a.tif", PIXELS))
    plots = read_plots(write_plots(tmp_path / "plots.geojson", features, **options))
    counts = PlotCounts(plots, {"a.tif": ground}, ["head"])
    counts.on["a.tif"].add_cell((0, 0, 50, 100), np.ones((100, 50), bool))
    counts.on["a.tif"].add_cell((50, 0, 100, 100), np.tile(np.arange(50) < 30, (100, 1)))
    boxes = np.tile(np.reshape(centres, (-1, 2)), 2) + np.array([-1, -1, 1, 1])
    counts.add("a.tif", Prediction(("head",) * len(boxes), np.ones(len(boxes)), boxes))
    counts.write(tmp_path / "table.csv")
    return {row["plot"]: row for row in counts.rows()}, " ".join(plots.warnings + counts.warnings())


@pytest.mark.parametrize(
    ("crs", "name"),
    [
        ("OGC:CRS84", None),
        ("OGC:CRS84", "urn:ogc:def:crs:OGC:1.3:CRS84"),
        ("EPSG:4326", "urn:ogc:def:crs:EPSG::4326"),
        ("EPSG:2154", "urn:ogc:def:crs:EPSG::2154"),
        ("EPSG:3857", "EPSG:3857"),
        ("EPSG:3035", "http://www.opengis.net/def/crs/EPSG/0/3035"),
        (UTM, UTM),
        (UTM, "urn:ogc:def:crs,crs:EPSG::32631,crs:EPSG::5773"),
        (UTM, "EPSG:32631+5773"),
        ("OGC:CRS84", "http://www.opengis.net/def/crs/OGC/0/CRS84h"),
        ("EPSG:2154", "urn:ogc:def:crs:IGNF::LAMB93"),
    ],
)
def test_plots_in_any_crs_count_alike_and_a_shared_edge_counts_once(tmp_path, crs, name):
    plots = [feature(ring((x, 0, x + 30, 50), crs), Plot_ID=x / 10) for x in (10, 40)]
    centres = [(11, 1), (39, 49), (40, 20), (69, 3), (71, 3), (20, 51)]
    rows, warnings = counted(tmp_path, plots, centres, crs=name, encoding="utf-8-sig")
    assert [(plot, row["count"]) for plot, row in rows.items()] == [("1", 2), ("4", 2)]
    assert rows["1"]["area_m2"] == pytest.approx(0.15 / 0.9996**2, rel=1e-4)
    assert rows["1"]["count_per_m2"] == pytest.approx(2 / 0.15 * 0.9996**2, rel=1e-4)
    assert not warnings


def test_odd_plots(tmp_path):
    a, b, c, d, _ = ring((0, 60, 40, 100))
    plots = [
        feature(
            ring((0, 0, 40, 40)), ring((10, 10, 30, 30)), name="=hole()", count="@1", sown=None
        ),
        feature([ring((0, 0, 20, 20))], [ring((10, 0, 30, 20))], kind="MultiPolygon", name="parts"),
        feature([[*point, 80.0] for point in (a, c, b, d)], name="bow tie"),
        feature(ring((60, 0, 100, 10)), name="half on no-data"),
        feature(ring((60, 90, 70, 130)), name="partly outside"),
        feature(ring((85, 20, 95, 30)), name="on no-data"),
        feature(ring((200, 0, 210, 10)), name="outside"),
        feature([[-170, 0], [-170, 1], [-169, 0], [-170, 0]], name="far away"),
        feature(ring((60, 40, 70, 50)), name="Öde"),
        {"type": "Feature", "properties": None, "geometry": None},
    ]
    rows, warnings = counted(tmp_path, plots, [(15, 15), (5, 5), (20, 95), (5, 80), (65, 5)])
    assert {name: (row["count"], row["coverage"]) for name, row in rows.items()} == {
        **{"=hole()": (1, 1), "parts": (2, 1), "bow tie": (1, 1), "half on no-data": (1, 0.5)},
        **{"partly outside": (0, 0.25), "Öde": (0, 1)},
        **dict.fromkeys(["on no-data", "outside", "far away", "feature 10"], (None, 0)),
    }
    areas = [rows[name]["area_m2"] for name in ("=hole()", "parts", "bow tie")]
    np.testing.assert_allclose(areas, [0.12, 0.06, 0.08], rtol=1e-3)
    assert rows["half on no-data"]["count_per_m2"] == pytest.approx(1 / 0.02, rel=1e-3)
    for words in ("mended: 1 plot", "in two: 2 plots", "has data: 3 plots", "under 1: 2 plots"):
        assert words in warnings
    lines = (tmp_path / "table.csv").read_text(encoding="utf-8").splitlines()
    assert lines[0].startswith("plot,count (given),sown,image_name,count,area_m2,")
    assert lines[1].startswith("'=hole(),'@1,,a.tif,1,")
    assert lines[6].startswith("on no-data,,,,,0.01") and lines[6].endswith(",")


def test_a_repeated_name_is_warned_of_and_nan_is_no_name(tmp_path):
    plots = [
        feature(ring((x, 0, x + 10, 10)), plot=name, rate=math.nan)
        for x, name in ((0, 1), (10, "1"), (20, math.nan))
    ]
    rows, warnings = counted(tmp_path, plots)
    assert {name: row["rate"] for name, row in rows.items()} == {"1": "", "feature 3": ""}
    assert "same 'plot', yet each gets a row of its own: 2 plots, such as 1" in warnings


SQUARE = (0, 0, 9, 9)


@pytest.mark.parametrize(
    ("features", "crs", "message"),
    [
        ([feature(ring(SQUARE, UTM))], None, "5300000, .* longitude and latitude.* placed.geojson"),
        ([feature(ring(SQUARE, UTM))], "EPSG:4326", "cannot be in EPSG:4326"),
        ([feature(ring(SQUARE))], UTM, "longitude -1.48872.* that EPSG:32631 is their true"),
        ([feature([point[::-1] for point in ring(SQUARE)])], None, "longitude 47.85.* not swapped"),
        ([feature(ring(SQUARE, UTM))], "EPSG:32632", "No plot of .* lies on an image"),
        ([feature(ring(SQUARE))], "EPSG:999999", "is not known"),
        ([feature(ring(SQUARE))], "my_grid.prj", "is not known"),
        ([feature(3, 47, kind="Point")], None, "is a Point"),
        ([feature([[3, 47], [3, "north"], [4]])], None, "malformed"),
        ([], None, "no polygon"),
    ],
)
def test_plots_that_cannot_be_right_are_refused_with_the_cause(tmp_path, features, crs, message):
    with pytest.raises(UserError, match=message):
        counted(tmp_path, features, crs=crs)


@pytest.mark.parametrize("name", ["plots.dxf", "plots.GML"])
def test_other_formats_are_told_how_to_convert(tmp_path, name):
    from dg_keras.geo.plots import read_plots

    with pytest.raises(UserError, match=f"ogr2ogr new.geojson {name}"):
        read_plots(put(tmp_path / name, "<other>"))


def test_esri_json_is_told_how_to_convert(tmp_path):
    from dg_keras.geo.plots import read_plots

    features = [{"attributes": {"plot": 1}, "geometry": {"rings": [ring(SQUARE, UTM)]}}]
    document = {"spatialReference": {"wkid": 32631}, "features": features}
    (path := tmp_path / "plots.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match=r"Esri JSON.*ogr2ogr"):
        read_plots(path)


def test_plots_whose_corners_are_all_out_of_order_are_refused(tmp_path):
    rings = [ring((x, 0, x + 10, 10)) for x in range(0, 40, 10)]
    with pytest.raises(UserError, match="crosses itself in 4 plots"):
        counted(tmp_path, [feature([a, c, b, d]) for a, b, c, d, _ in rings])


@pytest.mark.parametrize("variable", ["PROJ_LIB", "PROJ_DATA"])
def test_another_programs_proj_is_passed_over(tmp_path, variable):
    (tmp_path / "proj.db").write_bytes(b"")
    code = (
        "import pathlib, sys; from dg_keras.geo.ground import Ground; "
        "print(Ground.of(pathlib.Path(sys.argv[1])).pixel_sides[0])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, write_tiff(tmp_path / "a.tif", PIXELS)],
        env=os.environ | dict.fromkeys([variable, "GDAL_DATA"], str(tmp_path)),
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    assert float(done.stdout) == pytest.approx(0.01 / 0.9996)


@pytest.mark.parametrize(
    ("suffix", "crs"),
    [
        *((suffix, "EPSG:2154") for suffix in ("shp", "gpkg", "zip")),
        *((suffix, "EPSG:4326") for suffix in ("kml", "kmz", "csv")),
        *((suffix, None) for suffix in ("shp", "gpkg", "csv", "geojson")),
    ],
)
def test_plots_in_any_format_and_in_the_mosaics_crs_unnamed(tmp_path, suffix, crs):
    from dg_keras.geo.plots import PlotsOnMosaic, read_plots

    ground, frames = Ground.of(write_tiff(tmp_path / "a.tif", PIXELS)), [SQUARE, (20, 0, 70, 40)]
    file = write_layer(tmp_path / f"a.{suffix}", frames, crs, plot=[7, 8], sown=["Öl", "rye"])
    plots = read_plots(file, [ground])
    assert [(p.name, p.properties) for p in plots.each] == [
        ("7", {"sown": "Öl"}),
        ("8", {"sown": "rye"}),
    ]
    assert plots.each[1].area == pytest.approx(0.2 / 0.9996**2, rel=1e-3)
    boxes = np.array([[68, 38, 70, 40], [70, 38, 72, 40]])
    assert PlotsOnMosaic(plots, ground).members(boxes) == [(0, 1)]


def test_the_layer_of_plots_among_several(tmp_path):
    from dg_keras.geo.plots import read_plots

    for name in ("field", "Plots 2024"):
        file = write_layer(tmp_path / "field.gpkg", [SQUARE], layer=name, name=[name])
    assert read_plots(file).each[0].name == "Plots 2024"
    assert read_plots(tmp_path / "field.gpkg|layername=field").each[0].name == "field"


def test_unnamed_coordinates_are_not_given_one_of_two_crss(tmp_path):
    from dg_keras.geo.plots import read_plots

    zones = [write_tiff(tmp_path / f"{n}.tif", PIXELS, crs=f"EPSG:3263{n}") for n in (1, 2)]
    with pytest.raises(UserError, match="the images have several"):
        read_plots(write_layer(tmp_path / "a.shp", [SQUARE], None), map(Ground.of, zones))
