"""A layer of points or outlines over GeoTIFFs."""

import json

import numpy as np
import pytest

from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.data.samples import put
from tests.geo import files

PIXELS = np.array([(10.5, 20.0), (60.0, 5.25), (70.0, 40.0)])  # The last is in the eastern tile.
SPECIES = ["oak", "elm", "oak"]


def tile(path, columns_east=0):
    pixels = np.random.default_rng(columns_east).integers(0, 255, (48, 64, 3), np.uint8)
    files.write_tiff(path, pixels, files.Affine(0.01, 0, 5e5 + columns_east / 100, 0, -0.01, 53e5))


def places(crs=files.UTM):
    own = PIXELS * (0.01, -0.01) + (5e5, 53e5)
    return np.column_stack(files.warp.transform(files.UTM, crs, *own.T.tolist()))


def geojson(path, points, crs=None, species=SPECIES):
    features = [
        {
            "type": "Feature",
            "properties": {"Species": name},
            "geometry": {"type": "Point", "coordinates": list(point)},
        }
        for name, point in zip(species, points, strict=True)
    ]
    named = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    return put(path, json.dumps({"type": "FeatureCollection", **named, "features": features}))


def by_gdal(path):
    import shapely

    raw = pytest.importorskip("pyogrio.raw")
    shapes, species = shapely.to_wkb(shapely.points(places("EPSG:3857"))), np.array(SPECIES, object)
    raw.write(path, shapes, [species], ["species"], geometry_type="Point", crs="EPSG:3857")
    return path


LAYERS = {
    "degrees": lambda folder: geojson(folder / "trees.geojson", places("OGC:CRS84")),
    "named": lambda folder: geojson(folder / "trees.json", places("EPSG:3857"), "EPSG:3857"),
    "unnamed": lambda folder: geojson(folder / "trees.geojson", places()),
    "shapefile": lambda folder: by_gdal(folder / "trees.shp"),
    "geopackage": lambda folder: by_gdal(folder / "trees.gpkg"),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_each_tile_gets_its_own_points_in_its_pixels(tmp_path, kind):
    for name, east in {"east": 64, "west": 0, "far": 500}.items():
        tile(tmp_path / f"{name}.tif", east)
    for given in (LAYERS[kind](tmp_path), tmp_path):
        dataset = load_dataset(given)
        east, west = dataset.examples
        np.testing.assert_allclose(west.points, PIXELS[:2], atol=0.02)
        np.testing.assert_allclose(east.points, PIXELS[2:] - (64, 0), atol=0.02)
        assert (*west.box_labels, *east.box_labels) == tuple(SPECIES)
        (problem,) = dataset.problems
        assert problem.severity == "warning" and "far.tif" in problem.origin


def test_a_layer_marks_only_the_image_of_its_name(tmp_path):
    for name in ("june", "july"):
        tile(tmp_path / f"{name}.tif")
    both = load_dataset(geojson(tmp_path / "all.geojson", places()[[0, 1] * 3], species="abcdef"))
    assert any(p.severity == "error" and "in several" in p.message for p in both.problems)
    dataset = load_dataset(geojson(tmp_path / "july.geojson", places()))
    assert [example.name for example in dataset.examples] == ["july.tif"]
    assert "1 point of 3 left out" in dataset.problems[0].message


def test_what_cannot_be_placed_or_named_is_refused(tmp_path):
    with pytest.raises(UserError, match="no GeoTIFF with a CRS"):
        load_dataset(layer := geojson(tmp_path / "trees.geojson", places()))
    tile(tmp_path / "map.tif")
    with pytest.raises(UserError, match="true CRS"):
        load_dataset(geojson(layer, places(), "EPSG:3857"))
    with pytest.raises(UserError, match="'Species' gives the classes, but is empty for 1 object"):
        load_dataset(geojson(layer, places(), species=["oak", None, "oak"]))
    with pytest.raises(UserError, match="is damaged"):
        load_dataset(put(tmp_path / "trees.shp", "not a shapefile"))


def test_the_real_layer_agrees_with_the_real_table(real_data):
    (placed,) = load_dataset(real_data("urban_trees/geotiff")).examples
    table = load_dataset(real_data("urban_trees"))
    (listed,) = (example for example in table.examples if example.file.stem == placed.file.stem)
    assert sum(len(example.points) for example in table.examples) == 14_019
    gaps = np.linalg.norm(placed.points[:, None] - listed.points, axis=-1)
    assert len(placed.points) == len(listed.points) and gaps.min(axis=1).max() < 1.5


CROWNS = [(2, 4, 12, 16), (50, 20, 70, 36), (100, 1, 110, 9)]  # The second is cut by an edge.
FORMS = [
    *((suffix, "EPSG:3857") for suffix in ("shp", "gpkg", "geojson", "zip")),
    *((suffix, "EPSG:4326") for suffix in ("kml", "kmz", "csv")),
    *((suffix, None) for suffix in ("shp", "gpkg", "csv")),
]


@pytest.mark.parametrize(("suffix", "crs"), FORMS)
def test_outlines_give_each_tile_its_boxes(tmp_path, suffix, crs):
    tile(tmp_path / "west.tif")
    tile(tmp_path / "east.tif", 64)
    files.write_layer(tmp_path / "plots.geojson", [(0, 0, 128, 48)], plot=["1"])
    layer = files.write_layer(tmp_path / f"crowns.{suffix}", CROWNS, crs, species=SPECIES)
    for given in (layer, tmp_path):
        dataset = load_dataset(given)
        east, west = dataset.examples
        np.testing.assert_allclose(west.boxes, [CROWNS[0], (50, 20, 64, 36)], atol=0.05)
        np.testing.assert_allclose(east.boxes, [(0, 20, 6, 36), (36, 1, 46, 9)], atol=0.05)
        assert (west.box_labels, east.box_labels) == (("oak", "elm"), ("elm", "oak"))
        assert not dataset.problems


def test_one_of_several_layers_is_named(tmp_path):
    tile(tmp_path / "map.tif")
    for name in ("boundary", "june"):
        file = files.write_layer(tmp_path / "site.gpkg", CROWNS[:1], layer=name, label=[name])
    assert load_dataset(file).classes == ["june"]
    files.write_layer(file, CROWNS[:1], layer="july", label=["july"])
    with pytest.raises(UserError, match=r"several layers.*june, july.*site.gpkg\|layername="):
        load_dataset(file)
    assert load_dataset(f"{file}|layername=july").classes == ["july"]


def test_classes_under_an_odd_name_are_not_merged(tmp_path):
    tile(tmp_path / "map.tif")
    file = files.write_layer(tmp_path / "a.shp", CROWNS[:2], Baumart=SPECIES[:2])
    assert "'Baumart' may hold them" in load_dataset(file).problems[0].message
    assert load_dataset(file, columns="label=baumart").classes == ["elm", "oak"]
    file.with_suffix(".dbf").unlink()
    with pytest.raises(UserError, match=r"lacks a\.dbf"):
        load_dataset(file)


def test_a_tables_wkt_may_be_on_the_map_or_in_pixels(tmp_path):
    tile(tmp_path / "map.tif")
    for corners in (files.ring(CROWNS[0], files.UTM), [(2, 4), (12, 4), (12, 16), (2, 4)]):
        wkt = ", ".join(f"{x} {y}" for x, y in corners)
        file = put(
            tmp_path / "a.csv", f'image_path,label,geometry\nmap.tif,oak,"POLYGON (({wkt}))"'
        )
        np.testing.assert_allclose(load_dataset(file).examples[0].boxes, CROWNS[:1], atol=0.01)


def test_an_object_in_a_tile_that_trains_is_in_none_that_is_scored(tmp_path):
    tile(tmp_path / "train/west.tif")
    tile(tmp_path / "test/east.tif", 56)
    layer = files.write_layer(tmp_path / "crowns.gpkg", CROWNS, species=SPECIES)
    (problem,) = load_dataset(layer).problems
    assert problem.severity == "error" and "share 1 object" in problem.message


def test_a_sliver_is_no_object(tmp_path):
    tile(tmp_path / "west.tif")
    tile(tmp_path / "east.tif", 64)
    layer = files.write_layer(tmp_path / "a.gpkg", [(45, 4, 65, 16), CROWNS[2]], label=SPECIES[:2])
    assert [e.box_labels for e in load_dataset(layer).examples] == [("elm",), ("oak",)]


def test_an_object_that_names_its_image_marks_no_other(tmp_path):
    names = ["july.tif", "june.tif"]
    for name in names:
        tile(tmp_path / name)
    layer = files.write_layer(tmp_path / "a.gpkg", CROWNS[:2], label=SPECIES[:2], image_path=names)
    assert [e.box_labels for e in load_dataset(layer).examples] == [("oak",), ("elm",)]


def test_a_models_faint_objects_are_left_out(tmp_path):
    tile(tmp_path / "west.tif")
    layer = geojson(tmp_path / "trees.geojson", places()[:2], species=[0.1, 0.9])
    put(layer, layer.read_text().replace("Species", "score"))
    np.testing.assert_allclose(load_dataset(layer).examples[0].points, PIXELS[1:2], atol=0.02)
    assert len(load_dataset(layer, columns="confidence=").examples[0].points) == 2
