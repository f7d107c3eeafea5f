"""Plots: reading them from a GIS layer, and each one's count and the share that a mosaic shows.

What no mosaic shows is never counted as a zero.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.features
import shapely
from rasterio.crs import CRS

from dg_keras.data.io import text_files
from dg_keras.data.io.georeferencing import (
    DEGREES,
    Ground,
    are_degrees,
    metres_around,
    transformed,
    unnamed_crs,
)
from dg_keras.data.io.image_facts import FEW, ODD_SHARE
from dg_keras.data.io.rasters import Frame
from dg_keras.data.io.sheets import cell_text
from dg_keras.data.prediction import Prediction
from dg_keras.data.readers import layers
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import centres_of

_NAMES = ("plot", "plot_id", "plot_name", "plot_no", "plot_number", "name", "id", "label")
"""The properties that may name a plot. The first that a file has is the one."""
_NAMED_AS_PLOTS = re.compile("plot", re.I)  # The layer that is read, among several.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, shapely.errors.ShapelyError)
_OVERLAP = 0.01  # The share of a plot that may lie in another from careless drawing.
_NUMBERS = ("count", "area_m2", "imaged_m2", "coverage", "count_per_m2")
FULL_COVERAGE = 0.99
_SLIVER = 0.5  # Pixels. Plots that were drawn to adjoin leave such gaps and overlaps.
# Pixels. A centre that lies just on the edge between two plots then falls in one of them.
_NUDGE = np.array([1.3e-3, 0.7e-3])


@dataclass(frozen=True, eq=False)
class Plot:
    name: str
    properties: dict[str, str]  # Without the one that names the plot.
    outline: Any  # Valid polygons in the file's CRS; empty if there are none.
    area: float  # Square metres of ground.


@dataclass(frozen=True, eq=False)
class Plots:
    path: Path
    crs: CRS
    each: list[Plot]
    warnings: list[str]


def read_plots(path: Path, grounds: Iterable[Ground] = ()) -> Plots:
    """Read a layer of polygons. One that names no CRS is in degrees, or in that of `grounds`."""
    features, crs = layers.read(path, ("Polygon",), _NAMED_AS_PLOTS.search)
    crs = crs or _unnamed_crs(path, features, grounds)
    properties = [_as_text(feature.get("properties")) for feature in features]
    key = _name_property(properties)
    metres = None
    plots, mended = [], []
    for number, (feature, own) in enumerate(zip(features, properties, strict=True), start=1):
        if key:
            name = own.pop(key, "") or f"feature {number}"
        else:
            name = cell_text(feature.get("id")) or str(number)
        try:
            parts = _polygons(feature.get("geometry"))
            outline, area = _valid(parts), 0.0
            degrees = _in_degrees(outline, crs, path)
        except UserError as error:
            raise UserError(f"{path}: the plot {name} {error}.") from None
        except _MALFORMED:
            raise UserError(f"{path}: the coordinates of the plot {name} are malformed.") from None
        if not shapely.is_valid(parts).all():
            mended.append(name)
        if len(degrees):
            metres = metres or CRS.from_string(metres_around(*degrees[0]))
            area = shapely.set_coordinates(outline, transformed(degrees, DEGREES, metres)).area
        plots.append(Plot(name, own, outline, area))
    if metres is None:
        raise UserError(f"{path} holds no polygon with an area.")
    if len(mended) > max(FEW, ODD_SHARE * len(plots)) or len(mended) == len(plots):
        raise UserError(
            f"In {path}, the outline crosses itself in {counted(len(mended), 'plot')}, such as "
            f"{mended[0]}, so areas and counts would be of a part of each. List the corners in "
            "order around the plot; or, in QGIS, use Convex Hull or Fix Geometries."
        )
    uses = Counter(plot.name for plot in plots)
    repeated = [plot.name for plot in plots if uses[plot.name] > 1]
    faults = {
        "an outline that crosses itself was mended": mended,
        "there is no outline": [plot.name for plot in plots if not plot.area],
        "plots overlap, so an object may count in two": _overlapping(plots),
        f"plots have the same {key or 'id'!r}, yet each gets a row of its own": repeated,
    }
    return Plots(path, crs, plots, _warnings(path, faults))


def _warnings(path: Path, faults: Mapping[str, list[str]]) -> list[str]:
    """Word each fault, given with the names of the plots that have it."""
    return [
        f"In {path.name}, {fault}: {counted(len(names), 'plot')}, such as {names[0]}."
        for fault, names in faults.items()
        if names
    ]


def _unnamed_crs(path: Path, features: list[layers.Feature], grounds: Iterable[Ground]) -> CRS:
    points = np.zeros((0, 2))
    with suppress(UserError, *_MALFORMED):  # Each plot's fault is named where it is read.
        for feature in features:
            if len(points := shapely.get_coordinates(_polygons(feature.get("geometry")))):
                break
    choices = [CRS.from_user_input(unnamed_crs(points, ground.crs)) for ground in grounds]
    if any(choice != choices[0] for choice in choices):
        raise UserError(
            f"{path} names no CRS and is not in degrees, and the images have several. Give the "
            "layer its true CRS in QGIS, and save it again."
        )
    return choices[0] if choices else CRS.from_string(DEGREES)


def _as_text(properties: Any) -> dict[str, str]:
    pairs = properties.items() if isinstance(properties, dict) else ()
    return {key: cell_text(value) for key, value in pairs}


def _name_property(properties: list[dict[str, str]]) -> str | None:
    keys = {text_files.column_key(k): k for own in properties for k, text in own.items() if text}
    wanted = map(text_files.column_key, _NAMES)
    return next((keys[key] for key in wanted if key in keys), None)


def _polygons(geometry: Any) -> list[Any]:
    if not geometry:
        return []
    if (kind := geometry["type"]) == "GeometryCollection":
        return [part for member in geometry["geometries"] for part in _polygons(member)]
    if kind not in ("Polygon", "MultiPolygon"):
        raise UserError(f"is a {kind}, and has no area. Draw plots as polygons, or buffer it")
    members = [geometry["coordinates"]] if kind == "Polygon" else geometry["coordinates"]
    polygons = []
    for rings in filter(None, members):
        shell, *holes = (np.array([point[:2] for point in ring], float) for ring in rings)
        if not all(np.isfinite(ring).all() for ring in (shell, *holes)):
            raise ValueError
        polygons.append(shapely.Polygon(shell, holes))
    return polygons


def _valid(parts: list[Any]) -> Any:
    """Mend and join polygons, one by one so that the ground which two share is kept."""

    def inside(ring: Any) -> Any:
        pieces = shapely.get_parts(shapely.make_valid(shapely.Polygon(ring)))
        return shapely.union_all([piece for piece in pieces if piece.area])

    solid = (
        inside(part.exterior).difference(shapely.union_all(list(map(inside, part.interiors))))
        for part in parts
    )
    return shapely.union_all(list(solid))


def _in_degrees(outline: Any, crs: CRS, path: Path) -> np.ndarray:
    """Give an outline's points in longitude and latitude, or refuse those that have none."""
    points = shapely.get_coordinates(outline)
    if not len(points):
        return points
    degrees = transformed(points, crs, DEGREES)
    # Far outside its zone, a projection gives an answer that does not lead back.
    back = transformed(degrees, DEGREES, crs)
    if are_degrees(degrees) and (crs.is_geographic or math.dist(back[0], points[0]) < 1):
        return degrees
    raise UserError(
        f"is at {points[0, 0]:.10g}, {points[0, 1]:.10g}, which cannot be in {crs}. A layer that "
        "names no CRS holds longitude and latitude, or the mosaic's own. Give it its true CRS "
        f"in QGIS; or run `ogr2ogr -a_srs EPSG:CODE placed.geojson {path.name}`"
    )


def _overlapping(plots: list[Plot]) -> list[str]:
    outlines = np.array([plot.outline for plot in plots], object)
    pairs = shapely.STRtree(outlines).query(outlines, "intersects")
    ours, theirs = pairs[:, pairs[0] != pairs[1]]
    shared = shapely.area(shapely.intersection(outlines[ours], outlines[theirs]))
    much = shared > _OVERLAP * shapely.area(outlines[ours])
    return [plots[at].name for at in np.unique(ours[much])]


class PlotsOnMosaic:
    """The plots that touch one mosaic, in its pixels."""

    def __init__(self, plots: Plots, ground: Ground) -> None:
        def in_pixels(outline: Any) -> Any:
            points = ground.in_pixels(shapely.get_coordinates(outline), plots.crs)
            near = len(points) and np.isfinite(points).all()
            moved = shapely.set_coordinates(outline, points) if near else shapely.Polygon()
            return shapely.make_valid(moved)

        outlines = np.array([in_pixels(plot.outline) for plot in plots.each], object)
        self.numbers = np.flatnonzero(shapely.intersects(outlines, shapely.box(0, 0, *ground.size)))
        self._outlines = outlines[self.numbers]
        self._tree = shapely.STRtree(self._outlines)
        self._imaged = np.zeros(len(self.numbers))

    def add_cell(self, cell: Frame, valid: np.ndarray) -> None:
        """Take in which pixels of a part of the mosaic hold data."""
        if not valid.any():
            return
        box = shapely.box(*cell)
        for at in self._tree.query(box):
            self._imaged[at] += _with_data(self._outlines[at].intersection(box), cell, valid)

    def divided(self, cell: Frame, valid: np.ndarray) -> dict[tuple[int, ...], float]:
        """Measure a cell's pixels with data that lie in just each set of plots, or in none."""
        box = shapely.box(*cell)
        parts: dict[tuple[int, ...], Any] = {(): box}
        for at in np.sort(self._tree.query(box, "intersects")):
            for inside, part in list(parts.items()):
                if (shared := part.intersection(self._outlines[at])).area:
                    parts[*inside, int(self.numbers[at])] = shared.buffer(0)
                    parts[inside] = part.difference(self._outlines[at])
        areas = {inside: _with_data(part, cell, valid) for inside, part in parts.items()}
        return {inside: area for inside, area in areas.items() if area > _SLIVER}

    def has_plot_near(self, cell: Frame) -> bool:
        """Tell whether a plot comes within the cell's own length of it."""
        reach = max(cell[2] - cell[0], cell[3] - cell[1])
        return bool(len(self._tree.query(shapely.box(*cell), "dwithin", reach)))

    def coverage(self) -> dict[int, float]:
        """Give the share of each plot that has data, by the plot's place in its file."""
        shares = np.minimum(self._imaged / shapely.area(self._outlines), 1)
        return dict(zip(self.numbers.tolist(), shares.tolist(), strict=True))

    def members(self, boxes: np.ndarray) -> list[tuple[int, int]]:
        """Pair each box with the plots that hold its centre."""
        rows, plots = self._tree.query(shapely.points(centres_of(boxes) + _NUDGE), "within")
        return list(zip(rows.tolist(), self.numbers[plots].tolist(), strict=True))


def _with_data(part: Any, cell: Frame, valid: np.ndarray) -> float:
    """Measure, in pixels, how much of a part of a cell holds data."""
    if not part.area or valid.all():
        return part.area
    origin = rasterio.Affine.translation(*cell[:2])
    inside = rasterio.features.geometry_mask([part], valid.shape, origin, invert=True)
    return part.area * valid[inside].mean() if inside.any() else 0.0


class PlotCounts:
    """Each mosaic's counts by plot. They are not added up, since they may be of two days."""

    def __init__(self, plots: Plots, grounds: Mapping[str, Ground], classes: Sequence[str]) -> None:
        self.plots = plots
        self.on = {name: PlotsOnMosaic(plots, ground) for name, ground in grounds.items()}
        if not any(len(placed.numbers) for placed in self.on.values()):
            name, ground = next(iter(grounds.items()))
            points = shapely.get_coordinates([plot.outline for plot in plots.each])
            x, y = transformed(points[:1], plots.crs, DEGREES)[0]
            raise UserError(
                f"No plot of {plots.path} lies on an image. The first is at longitude {x:.5f}, "
                f"latitude {y:.5f}; {name} is at {ground.centre[0]:.5f}, {ground.centre[1]:.5f}. "
                f"See that they are this field's, that {plots.crs} is their true CRS, and that x "
                "and y are not swapped: longitude, or easting, comes first."
            )
        self._by_class = {f"count_{name}": name for name in classes if len(classes) > 1}
        self._numbers = [*_NUMBERS, *self._by_class]
        taken = {"plot", "image_name", *self._numbers}
        keys = dict.fromkeys(key for plot in plots.each for key in plot.properties)
        self._columns = {key: f"{key} (given)" if key.lower() in taken else key for key in keys}
        self._found: list[list[tuple[str, float, Counter[str]]]] = [[] for _ in plots.each]

    def add(self, name: str, counted: Prediction) -> list[list[str]]:
        """Take in a mosaic's objects, and give the plots of each."""
        assert counted.boxes is not None
        coverage = {at: share for at, share in self.on[name].coverage().items() if share > 0}
        counts = {at: Counter[str]() for at in coverage}
        names: list[list[str]] = [[] for _ in counted.labels]
        for row, at in self.on[name].members(counted.boxes):
            if at in counts:
                counts[at][counted.labels[row]] += 1
                names[row].append(self.plots.each[at].name)
        for at, share in coverage.items():
            self._found[at].append((name, share, counts[at]))
        return names

    def rows(self) -> list[dict[str, Any]]:
        """Give a row for each plot and each mosaic that shows it, or one without a count."""
        rows = []
        for plot, found in zip(self.plots.each, self._found, strict=True):
            given = {column: plot.properties.get(key, "") for key, column in self._columns.items()}
            for image, share, counts in found or [("", 0.0, Counter())]:
                imaged, total = share * plot.area, counts.total()
                numbers = {
                    "count": total if imaged else None,
                    "area_m2": round(plot.area, 6),
                    "imaged_m2": round(imaged, 6),
                    "coverage": round(share, 4),
                    "count_per_m2": float(f"{total / imaged:.6g}") if imaged else None,
                    **{key: counts[own] if imaged else None for key, own in self._by_class.items()},
                }
                rows.append({"plot": plot.name, **given, "image_name": image, **numbers})
        return rows

    def warnings(self) -> list[str]:
        unseen, partial = [], []
        for plot, found in zip(self.plots.each, self._found, strict=True):
            if plot.area and not found:
                unseen.append(plot.name)
            if any(share < FULL_COVERAGE for _, share, _ in found):
                partial.append(plot.name)
        in_part = "the count and the count per m² are of the imaged part alone"
        faults = {
            "the count is left empty where no image has data": unseen,
            f"{in_part} where coverage is under 1": partial,
        }
        return _warnings(self.plots.path, faults)

    def write(self, path: Path) -> None:
        words = ["plot", *self._columns.values(), "image_name"]
        with text_files.csv_rows(path, [*words, *self._numbers]) as write:
            for row in self.rows():
                write([row[key] for key in words], [row[key] for key in self._numbers])
