"""A layer of points over GeoTIFFs: GeoJSON, a shapefile or a GeoPackage. It needs the extra geo.

A layer marks the GeoTIFF of its own name, or else each one that holds some of its points, in or
below its folder. Every object in such an image needs its point. A property that is named as a CSV's
column of classes gives them, and those on which an image's points agree are its fields. Folders
give the domain and the split.
"""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.dataset import DomainDataset, Problem, is_widespread
from dg_keras.data.io import layout, text_files, tiff, walking
from dg_keras.data.io.georeferencing import DEGREES, Ground, are_degrees, stated_crs
from dg_keras.data.readers import parsing, tables
from dg_keras.data.readers.annotation_files import AnnotatedPath, AnnotationFile, DatasetBuilder
from dg_keras.data.readers.parsing import Record
from dg_keras.errors import UserError, counted

SUFFIXES = (".geojson", ".shp", ".gpkg")
# GDAL goes by content, and other formats may name further files and addresses.
_STARTS = {".shp": b"\0\0\x27\x0a", ".gpkg": b"SQLite format 3\0"}
_POINT_SHAPES = [bytes([kind]) for kind in (1, 8, 11, 18, 21, 28)]  # A shapefile's byte 32.
_FEATURES = re.compile(r'"type"\s*:\s*"Feature(Collection)?"')
_POINT = re.compile(r'"type"\s*:\s*"(Multi)?Point"')


class _Layer(NamedTuple):
    places: np.ndarray
    properties: list[dict[str, str]]
    crs: Any  # None if it is that of the images.


def owns(file: Path) -> bool:
    """Recognise a layer of points that has a TIFF to lie over."""
    return holds_points(file) and bool(_tiffs_near(file))


def holds_points(file: Path) -> bool:
    if (suffix := file.suffix.lower()) in _STARTS:
        if not (start := _start(file)).startswith(_STARTS[suffix]):
            return False
        return _has_layer_of_points(file) if suffix == ".gpkg" else start[32:33] in _POINT_SHAPES
    text = parsing.json_start(file, ".json", ".geojson")
    return bool(_FEATURES.search(text) and _POINT.search(text))


def read(given: AnnotatedPath) -> DomainDataset:
    tiff.require_extra(f"Reading {given.path}")
    builder, marked_by = DatasetBuilder(), dict[Path, Path]()
    for path in filter(holds_points, given.files) if given.path.is_dir() else [given.path]:
        before = len(builder.examples)
        _read_file(AnnotationFile(path, given, "", None, per_domain=False), builder)
        for image in (example.file for example in builder.examples[before:]):
            if image and (other := marked_by.setdefault(image, path)) != path:
                raise UserError(
                    f"Both {other} and {path} have points in {image.name}. Give the path of one "
                    "or, if each has some of the objects, merge them into one layer."
                )
    return builder.build(given.root.name if given.path.is_dir() else given.path.stem)


def _read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    layer, grounds = _layer_in(file.path), _grounds_under(file.path)
    labels, uses = _labels(file, layer.properties), np.zeros(len(layer.places), int)
    unmarked = []
    for image, ground in grounds.items():
        pixels = ground.in_pixels(layer.places, layer.crs or ground.crs).round(2)
        rows = np.flatnonzero(((pixels >= 0) & (pixels < ground.size)).all(axis=1))
        uses[rows] += 1
        if not len(rows) and len(layer.places):
            unmarked.append(image)
            continue
        name = layout.relative_name(image, file.given.root)
        fields = parsing.agreed_fields(pair for at in rows for pair in layer.properties[at].items())
        example = file.example(name, image, f"{file.path}, {image.name}", fields)
        with parsing.reporting(example.origin, builder.problems):
            points = [(labels[at], pixels[at].tolist()) for at in rows]
            builder.add(replace(example, group=fields.get("group")), [], points=points)
    builder.problems += _faults_of_place(file.path, layer, uses)
    builder.problems += parsing.counted_warnings(unmarked, "a GeoTIFF without a point is left out")


def _faults_of_place(path: Path, layer: _Layer, uses: np.ndarray) -> list[Problem]:
    """Report points in no image or in several, given the number that each lies in."""
    if len(uses) and not uses.any():
        x, y = layer.places[0]
        raise UserError(
            f"No point of {path} lies in a GeoTIFF beside it. The first is at {x:.10g}, {y:.10g} "
            f"in {layer.crs or 'no stated CRS'}. See that the layer has its true CRS."
        )
    problems = []
    if outside := int((uses == 0).sum()):
        message = f"{counted(outside, 'point')} of {len(uses):,} left out, as in no GeoTIFF"
        problems.append(Problem("warning", str(path), message))
    if is_widespread(int((uses > 1).sum()), int((uses > 0).sum())):
        message = (
            f"{(uses > 1).sum():,} points lie in several GeoTIFFs, which may be of other dates or "
            "share their ground across a split. Name the layer as the one that it was drawn on"
        )
        problems.append(Problem("error", str(path), message))
    return problems


def _labels(file: AnnotationFile, properties: Sequence[dict[str, str]]) -> list[str]:
    taken = set(map(text_files.column_key, file.given.fields_in_use))
    names = dict.fromkeys(name for own in properties for name in own)
    keys = [
        key for key in tables.named_as_classes(names) if text_files.column_key(key) not in taken
    ]
    if not keys:
        return [layout.DEFAULT_CLASS] * len(properties)
    key = min(keys, key=tables.preference_as_classes)
    if lacking := sum(key not in own for own in properties):
        raise UserError(
            f"{file.path}: {key!r} gives the classes, but is empty for "
            f"{counted(lacking, 'point')}. Fill it in; or rename it, to count all as one class."
        )
    return [own[key] for own in properties]


def _tiffs_near(layer: Path) -> list[Path]:
    try:
        files = walking.all_files(layout.root_of(layer.parent))
    except UserError:
        return []
    return [file for file in files if file.suffix.lower() in (".tif", ".tiff")]


def _grounds_under(layer: Path) -> dict[Path, Ground]:
    tiffs = _tiffs_near(layer)
    namesakes = [file for file in tiffs if layout.folded(file.stem) == layout.folded(layer.stem)]
    beside = [file for file in namesakes if file.parent == layer.parent]
    grounds = {file: Ground.if_known(file) for file in beside or namesakes or tiffs}
    if placed := {file: ground for file, ground in grounds.items() if ground}:
        return placed
    raise UserError(
        f"{layer} has no GeoTIFF with a CRS in its folder. Put the image that the points were "
        "drawn on beside it."
    )


def _layer_in(path: Path) -> _Layer:
    if path.suffix.lower() in _STARTS:
        features, crs = _read_by_gdal(path)
    else:
        document = parsing.load_json(path, dict)
        is_one = isinstance(document, dict) and document.get("type") == "Feature"
        features = [document] if is_one else _features(document, path)
        crs = stated_crs(document, path)
    places, properties = [], []
    for origin, feature in parsing.numbered(f"{path}, feature", features):
        own = _places(feature.get("geometry"), origin)
        described = feature.get("properties")
        places += own
        properties += [parsing.json_fields(described if isinstance(described, dict) else {})] * len(
            own
        )
    points = np.reshape(places, (-1, 2))
    # GeoJSON is in degrees unless it names a CRS. Scripts often keep the image's, and name none.
    is_in_degrees = path.suffix.lower() not in _STARTS and are_degrees(points)
    return _Layer(points, properties, crs or (DEGREES if is_in_degrees else None))


def _features(document: Any, path: Path) -> list[Record]:
    try:
        return parsing.json_records(document, "features")
    except UserError as error:
        raise UserError(f"{path} is not GeoJSON: {error}.") from None


def _places(geometry: Any, origin: str) -> list[list[float]]:
    if not geometry:  # A row that was added to the layer's table, and never placed.
        return []
    kind = geometry.get("type") if isinstance(geometry, dict) else None
    if kind not in ("Point", "MultiPoint"):
        raise UserError(f"{origin} is a {kind}, and only points are read. Use their centroids.")
    given = geometry.get("coordinates")
    places = [given] if kind == "Point" and given else parsing.as_list(given or None)
    if not all(isinstance(place, list | tuple) and len(place) >= 2 for place in places):
        raise UserError(f"{origin}: its coordinates are malformed.")
    return [[parsing.number_of(x, f"{origin}: a coordinate") for x in at[:2]] for at in places]


def _read_by_gdal(path: Path) -> tuple[list[Record], Any]:
    """Read a shapefile, or a GeoPackage's one layer of points, as GeoJSON's features and a CRS."""
    import shapely

    try:
        import pyogrio
    except ImportError:
        raise UserError(
            f"Reading {path} needs pyogrio. Install it, or save the layer as GeoJSON."
        ) from None
    if not holds_points(path):
        raise UserError(f"{path} is damaged, or is not a layer of points.")
    try:
        names = [name for name, kind in pyogrio.list_layers(path) if "Point" in str(kind)]
        if len(names) != 1:
            raise UserError(f"{path} must hold one layer of points, but holds {len(names)}.")
        about, _, shapes, columns = pyogrio.raw.read(path, layer=names[0])
    except RuntimeError as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    features = []
    for at, shape in enumerate(shapely.from_wkb(shapes)):
        values = (column[at : at + 1].tolist()[0] for column in columns)
        own = {key: x for key, x in zip(about["fields"], values, strict=True) if x == x}  # Not NaN.
        geometry = shape and {
            "type": "MultiPoint",
            "coordinates": shapely.get_coordinates(shape).tolist(),
        }
        features.append({"geometry": geometry, "properties": own})
    return features, about["crs"]


def _has_layer_of_points(package: Path) -> bool:
    query = "SELECT 1 FROM gpkg_geometry_columns WHERE geometry_type_name LIKE '%POINT'"
    address = f"{package.absolute().as_uri()}?immutable=1"  # So that no journal is left beside it.
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
        return bool(database.execute(query).fetchone())
    return False


def _start(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(64)
    except OSError:
        return b""
