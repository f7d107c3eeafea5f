"""Reading plots from GeoJSON, in longitude and latitude or in the CRS that the file names."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import shapely
from rasterio.crs import CRS

from dg_keras.data.io import text_files
from dg_keras.data.io.image_facts import FEW, ODD_SHARE
from dg_keras.data.readers import json_files
from dg_keras.errors import UserError, counted
from dg_keras.geo.ground import DEGREES, are_degrees, metres_around, transformed

NAME_PROPERTIES = ("plot", "plot_id", "plot_name", "plot_no", "plot_number", "name", "id", "label")
"""The first of these that a file has names its plots."""
_OTHER_FORMATS = {
    **dict.fromkeys((".shp", ".shx", ".dbf", ".prj"), "part of a shapefile"),
    **{".gpkg": "a GeoPackage", ".kml": "KML", ".kmz": "KML", ".zip": "a zip archive"},
    **{".fgb": "FlatGeobuf", ".gml": "GML", ".dxf": "DXF", ".gdb": "a geodatabase"},
}
# A code alone is taken from it: GDAL would follow a name that is an address or a file.
# Of a compound CRS it is the first, as the second is that of heights.
_CRS_CODE = re.compile(r"\b(EPSG|ESRI|IGNF|OGC)(?:[:/][\d.]*)?[:/](\w+?)h?(?=$|[,+&])", re.I)
_OVERLAP = 0.01
"""The share of a plot that may lie in another from careless drawing."""


@dataclass(frozen=True, eq=False)
class Plot:
    name: str
    properties: dict[str, str]
    """Besides the one that names it."""
    outline: Any
    """Valid polygons in the file's CRS; empty if it has none."""
    area: float
    """In square metres of ground."""


@dataclass(eq=False)
class Plots:
    path: Path
    crs: CRS
    each: list[Plot] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def warn(self, names: list[str], fact: str) -> None:
        if names:
            count = counted(len(names), "plot")
            self.warnings.append(f"In {self.path.name}, {fact}: {count}, such as {names[0]}.")


def read_plots(path: Path) -> Plots:
    if kind := _OTHER_FORMATS.get(path.suffix.lower()):
        raise UserError(
            f"{path} is {kind}, and --plots takes GeoJSON. In QGIS, choose Export, Save Features "
            f"As, GeoJSON; or run `ogr2ogr plots.geojson {path.name}`."
        )
    document = json_files.load(path, adapt=dict)
    features = _features_in(document, path)
    plots = Plots(path, _crs_of(document, path))
    properties = [_as_text(feature.get("properties")) for feature in features]
    key, centre, mended = _name_key(properties), None, []
    for number, (feature, own) in enumerate(zip(features, properties, strict=True), start=1):
        fallback = _text(feature.get("id")) or str(number)
        name = own.pop(key, "") if key else fallback
        name = name or f"feature {number}"
        try:
            parts = _polygons(feature.get("geometry"))
        except UserError as error:
            raise UserError(f"{path}: the plot {name} {error}.") from None
        except (ValueError, TypeError, LookupError, AttributeError, shapely.errors.ShapelyError):
            raise UserError(f"{path}: the coordinates of the plot {name} are malformed.") from None
        mended += [name] * (not shapely.is_valid(parts).all())
        outline, area = _valid(parts), 0.0
        if not outline.is_empty:
            degrees = _in_degrees(outline, plots, name, is_stated=bool(document.get("crs")))
            centre = centre or CRS.from_string(metres_around(*shapely.get_coordinates(degrees)[0]))
            area = shapely.transform(
                degrees, lambda xy, to=centre: transformed(xy, DEGREES, to)
            ).area
        plots.each.append(Plot(name, own, outline, area))
    if centre is None:
        raise UserError(f"{path} holds no polygon with an area.")
    if len(mended) > max(FEW, ODD_SHARE * len(features)) or len(mended) == len(features):
        raise UserError(
            f"In {path}, the outline crosses itself in {counted(len(mended), 'plot')}, such as "
            f"{mended[0]}, so areas and counts would be of a part of each. List the corners in "
            "order around the plot; or, in QGIS, use Convex Hull or Fix Geometries."
        )
    plots.warn(mended, "an outline that crosses itself was mended")
    plots.warn([plot.name for plot in plots.each if not plot.area], "there is no outline")
    plots.warn(_overlapping(plots.each), "plots overlap, so an object may count in two")
    times = Counter(plot.name for plot in plots.each)
    plots.warn(
        [plot.name for plot in plots.each if times[plot.name] > 1],
        f"plots have the same {key or 'id'!r}, yet each gets a row of its own",
    )
    return plots


def _features_in(document: Any, path: Path) -> list[dict[str, Any]]:
    kind = document.get("type") if isinstance(document, dict) else None
    if kind in ("Polygon", "MultiPolygon"):
        return [{"geometry": document}]
    if isinstance(document, dict) and not kind and "spatialReference" in document:
        raise UserError(
            f"{path} is Esri JSON. In ArcGIS's Features To JSON, tick Output to GeoJSON; or run "
            f"`ogr2ogr converted.geojson {path.name}`."
        )
    features = [document] if kind == "Feature" else kind and document.get("features")
    if not isinstance(features, list) or not all(isinstance(each, dict) for each in features):
        raise UserError(f"{path} is not GeoJSON: it should be a FeatureCollection of polygons.")
    return features


def _crs_of(document: dict[str, Any], path: Path) -> CRS:
    if not (stated := document.get("crs")):
        return CRS.from_string(DEGREES)
    details = _as_text(stated.get("properties")) if isinstance(stated, dict) else {"name": stated}
    name = f"EPSG:{details['code']}" if "code" in details else str(details.get("name", stated))
    if code := _CRS_CODE.search(name.strip()):
        try:
            with rasterio.Env():
                return CRS.from_string(f"{code[1]}:{code[2]}".upper())
        except ValueError:
            pass
    raise UserError(
        f"{path}: the CRS {name!r:.100} is not known. Save the plots in one that has an EPSG code."
    )


def _as_text(properties: Any) -> dict[str, str]:
    pairs = properties.items() if isinstance(properties, dict) else ()
    return {key: _text(value) for key, value in pairs}


def _text(value: Any) -> str:
    """A GIS often stores plot 7 as 7.0, and pandas an empty cell as NaN."""
    if isinstance(value, float) and math.isnan(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False)


def _name_key(properties: list[dict[str, str]]) -> str | None:
    keys = {text_files.column_key(k): k for own in properties for k, text in own.items() if text}
    wanted = map(text_files.column_key, NAME_PROPERTIES)
    return next((keys[key] for key in wanted if key in keys), None)


def _polygons(geometry: Any) -> list[Any]:
    if not geometry:
        return []
    if (kind := geometry["type"]) == "GeometryCollection":
        return [part for member in geometry["geometries"] for part in _polygons(member)]
    if kind not in ("Polygon", "MultiPolygon"):
        raise UserError(f"is a {kind}, and has no area. Draw plots as polygons, or buffer it")
    polygons = []
    for rings in filter(
        None, [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]
    ):
        shell, *holes = (np.array([point[:2] for point in ring], float) for ring in rings)
        if not all(np.isfinite(ring).all() for ring in (shell, *holes)):
            raise ValueError
        polygons.append(shapely.Polygon(shell, holes))
    return polygons


def _valid(parts: list[Any]) -> Any:
    """Part by part, or the ground that two of them share would cancel out."""

    def inside(ring: Any) -> Any:
        pieces = shapely.get_parts(shapely.make_valid(shapely.Polygon(ring)))
        return shapely.union_all([piece for piece in pieces if piece.area])

    solid = (
        inside(part.exterior).difference(shapely.union_all(list(map(inside, part.interiors))))
        for part in parts
    )
    return shapely.union_all(list(solid))


def _in_degrees(outline: Any, plots: Plots, name: str, is_stated: bool) -> Any:
    points = shapely.get_coordinates(outline)
    degrees = transformed(points, plots.crs, DEGREES)
    # Far outside its zone, a projection gives an answer that does not lead back.
    back = transformed(degrees, DEGREES, plots.crs)
    if are_degrees(degrees) and (plots.crs.is_geographic or math.dist(back[0], points[0]) < 1):
        return shapely.set_coordinates(outline, degrees)
    claim = f"cannot be in {plots.crs}, as the file says"
    if not is_stated:
        claim = "is no longitude and latitude, which GeoJSON without a `crs` member must hold"
    raise UserError(
        f"{plots.path}: the plot {name} is at {points[0, 0]:.10g}, {points[0, 1]:.10g}, which "
        f"{claim}. Give the layer its true CRS in QGIS and export it in EPSG:4326; or run "
        f"`ogr2ogr -a_srs EPSG:CODE placed.geojson {plots.path.name}`."
    )


def _overlapping(plots: list[Plot]) -> list[str]:
    outlines = np.array([plot.outline for plot in plots], object)
    pairs = shapely.STRtree(outlines).query(outlines, "intersects")
    ours, theirs = pairs[:, pairs[0] != pairs[1]]
    shared = shapely.area(shapely.intersection(outlines[ours], outlines[theirs]))
    much = shared > _OVERLAP * shapely.area(outlines[ours])
    return [plots[at].name for at in np.unique(ours[much])]
