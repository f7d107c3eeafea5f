"""Opening a GIS layer, in any usual format, as GeoJSON's features. It needs the extra geo."""

import re
import sqlite3
import warnings
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from dg_keras.data.dataset import raise_for_errors
from dg_keras.data.io import archives, sheets, text_files, tiff, walking
from dg_keras.data.io.georeferencing import DEGREES, stated_crs
from dg_keras.data.readers import columns, parsing
from dg_keras.errors import UserError, unknown

# GDAL goes by content, and other formats may name further files and addresses.
_STARTS = {
    ".shp": rb"\0\0\x27\x0a",
    ".gpkg": rb"SQLite format 3\0",
    ".kmz": rb"PK\x03\x04",
    ".kml": rb"(?s)[^<]{0,99}(<\?[^<>]*>\s*|<!--[^<>]*>\s*)*<(\w+:)?kml\b",
}
SUFFIXES = (".geojson", *_STARTS)
_SHAPEFILE_KINDS = dict.fromkeys(b"\1\x08\x0b\x12\x15\x1c", "Point")  # By its byte 32.
_SHAPEFILE_KINDS |= dict.fromkeys(b"\5\x0f\x19", "Polygon")
_KML_STYLE = {"timestamp", "begin", "end", "altitudeMode", "tessellate", "extrude", "visibility"}
_KML_STYLE |= {"id", "drawOrder", "icon", "snippet"}
_NAMED_LAYER = "|layername="  # As QGIS writes it.
Feature = dict[str, Any]


class GisLayer(NamedTuple):
    features: list[Feature]
    crs: Any  # None if it names none.


def kinds_in(file: Path) -> set[str]:
    """Tell whether a file is a layer with a `Point` or `Polygon`, without GDAL. It never raises."""
    suffix, kinds = file.suffix.lower(), {"Point", "Polygon"}
    if suffix in (".json", ".geojson"):
        text = text_files.peek_text(file)
        types = set(re.findall(r'"type"\s*:\s*"(?:Multi)?(\w+)"', text))
        return kinds & types if types & {"Feature", "FeatureCollection"} else set()
    if suffix == ".zip":
        with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(file) as packed:
            inside = {Path(name).suffix.lower() for name in packed.namelist()}
            return kinds if inside & {*SUFFIXES} and not inside & walking.IMAGE_SUFFIXES else set()
    if suffix not in _STARTS or not re.match(_STARTS[suffix], start := text_files.peek_bytes(file)):
        return set()
    if suffix == ".shp":
        return {_SHAPEFILE_KINDS[code] for code in start[32:33] if code in _SHAPEFILE_KINDS}
    if suffix == ".gpkg":
        address = f"{file.absolute().as_uri()}?immutable=1"  # So that it leaves no journal.
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
            layers = database.execute("SELECT geometry_type_name FROM gpkg_geometry_columns")
            return {kind for (name,) in layers for kind in kinds if _may_hold(name, kind)}
        return set()
    return kinds


def _may_hold(layer_type: object, kind: str) -> bool:
    also = "|SURFACE" if kind == "Polygon" else ""
    return bool(re.search(f"{kind}|GEOMETRY|Unknown{also}", str(layer_type), re.I))


def split_name(path: Path) -> tuple[Path, str]:
    """Divide `site.gpkg|layername=plots` into the file and its layer, or ""."""
    name, _, layer = path.name.partition(_NAMED_LAYER)
    return (path.with_name(name), layer) if layer else (path, "")


def read(
    path: Path,
    kinds: tuple[str, ...],
    is_meant: Callable[[str], object],
    name: str = "",
) -> GisLayer:
    """Read a file's layer of these `kinds`: the one with that `name`, or else that `is_meant`."""
    path, after_path = split_name(path)
    name = after_path or name
    tiff.require_extra(f"Reading {path}")
    suffix = path.suffix.lower()
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    if suffix in (".zip", ".kmz"):
        inside = {
            f.stem: f for f in walking.all_files(archives.unpacked(path)) if kinds_in(f) & {*kinds}
        }
        if len(inside) == 1:
            return read(next(iter(inside.values())), kinds, is_meant, name)
        chosen = inside[_one_layer(path, list(inside), kinds, is_meant, name)]
        return read(chosen, kinds, is_meant)
    if suffix in (".shx", ".dbf", ".prj", ".cpg"):
        raise UserError(f"{path} is a part of a shapefile. Give {path.stem}.shp.")
    if suffix in _STARTS:
        return _read_by_gdal(path, kinds, is_meant, name)
    if suffix in text_files.TABLE_SUFFIXES and (column := wkt_column(path)):
        return _read_table(path, column)
    is_other = suffix in (".gml", ".dxf", ".fgb", *text_files.TABLE_SUFFIXES) and suffix != ".txt"
    document: Any = None if is_other else parsing.load_json(path, dict)
    kind = document.get("type") if isinstance(document, dict) else None
    features = [document] if kind == "Feature" else kind and document.get("features")
    if kind in ("Polygon", "MultiPolygon"):
        features = [{"geometry": document}]
    if not isinstance(features, list) or not all(isinstance(each, dict) for each in features):
        raise UserError(
            f"{path} is not GeoJSON, a shapefile, a GeoPackage, KML or a table with WKT. To "
            f"convert Esri JSON or the like, use QGIS or `ogr2ogr new.geojson {path.name}`."
        )
    return GisLayer(features, stated_crs(document, path))


def wkt_column(table: Path) -> str:
    return next((name for name in columns.WKT_CELLS if text_files.has_columns(table, [name])), "")


def _read_table(path: Path, column: str) -> GisLayer:
    import shapely

    table = text_files.read_table(path, [column])
    raise_for_errors(str(path), table.problems)
    features = []
    for row in table.rows:
        try:
            shape = shapely.from_wkt(row[column] or None)
        except shapely.errors.ShapelyError as error:
            raise UserError(f"{row.origin}: {column!r} is not WKT ({error}).") from None
        features.append(_feature(shape, row.others))
    return GisLayer(features, None)


def _feature(shape: Any, properties: dict[str, Any]) -> Feature:
    is_drawn = shape is not None and not shape.is_empty
    return {"geometry": shape.__geo_interface__ if is_drawn else None, "properties": properties}


def _one_layer(
    path: Path, names: list[str], kinds: tuple[str, ...], is_meant: Callable, name: str
) -> str:
    if name and name not in names:
        raise UserError(f"{path}: {unknown('layer', name, names)}")
    found = [name] if name else list(filter(is_meant, names)) or names
    what = " or ".join(f"{kind.lower()}s" for kind in kinds)
    if not found:
        raise UserError(f"{path} holds no layer of {what}.")
    if len(found) > 1:
        raise UserError(
            f"{path} holds several layers of {what}: {', '.join(found)}. Name one after the file, "
            f"as in '{path.name}{_NAMED_LAYER}{found[0]}'."
        )
    return found[0]


def _read_by_gdal(path: Path, kinds: tuple[str, ...], is_meant: Callable, name: str) -> GisLayer:
    import rasterio
    import shapely

    try:
        import pyogrio
    except ImportError:
        raise UserError(f"Reading {path} {tiff.NEEDS_THE_EXTRA}") from None
    suffix = path.suffix.lower()
    if not re.match(_STARTS[suffix], text_files.peek_bytes(path)):
        raise UserError(f"{path} is damaged, or is not what its name says.")
    beside = {file.suffix.lower() for file in path.parent.iterdir() if file.stem == path.stem}
    if suffix == ".shp" and (lost := {".dbf", ".shx"} - beside):
        raise UserError(f"{path} lacks {path.stem}{min(lost)}. A shapefile's files go together.")
    is_kml, features, crs = suffix == ".kml", [], None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of measures that are dropped, and of versions.
            layers = dict(pyogrio.list_layers(path))
            names = [own for own in layers if any(_may_hold(layers[own], k) for k in kinds)]
            if not is_kml or name:  # KML's layers are only folders.
                names = [_one_layer(path, names, kinds, is_meant, name)]
            for layer in names:
                about, _, shapes, values = pyogrio.raw.read(
                    path, layer=layer, force_2d=True, datetime_as_string=True
                )
                texts = [list(map(sheets.cell_text, column.tolist())) for column in values]
                fields = dict(zip(about["fields"], texts, strict=True))
                if is_kml:
                    fields = {k: v for k, v in fields.items() if k not in _KML_STYLE and any(v)}
                    fields |= {"folder": [layer] * len(shapes)} if len(names) > 1 else {}
                for at, shape in enumerate(shapely.from_wkb(shapes, on_invalid="fix")):
                    features.append(_feature(shape, {k: v[at] for k, v in fields.items()}))
                crs = about["crs"]
        with rasterio.Env():
            crs = crs and "Undefined" not in crs[:40] and rasterio.CRS.from_user_input(crs)
    except (RuntimeError, ValueError, shapely.errors.ShapelyError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if is_kml:  # Google Earth keeps pins and paths among the outlines.
        outlines = [each for each in features if re.search("Polygon|Coll", str(_type(each)))]
        return GisLayer(outlines or features, rasterio.CRS.from_string(DEGREES))
    return GisLayer(features, crs if crs and (crs.is_projected or crs.is_geographic) else None)


def _type(feature: Feature) -> str | None:
    return feature["geometry"] and feature["geometry"]["type"]
