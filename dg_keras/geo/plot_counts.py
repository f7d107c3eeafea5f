"""Each plot's count, and how much of it a mosaic shows. What is not shown is never a zero."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rasterio.features
import shapely

from dg_keras.data.io.csv_output import csv_rows
from dg_keras.data.io.rasters import Frame
from dg_keras.data.model_output import Prediction
from dg_keras.errors import UserError
from dg_keras.geo.ground import DEGREES, Ground, are_degrees, transformed
from dg_keras.geo.plot_files import Plot, Plots
from dg_keras.geo.windows import centres_of

NUMBERS = ("count", "area_m2", "imaged_m2", "coverage", "count_per_m2")
WHOLE = 0.99
_NUDGE = np.array([1.3e-3, 0.7e-3])
"""Pixels. A centre that lies just on the edge between two plots then falls in one of them."""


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
        box = shapely.box(*cell)
        for at in self._tree.query(box) if valid.any() else ():
            if not (part := self._outlines[at].intersection(box)).area:
                continue
            share = 1.0
            if not valid.all():
                origin = rasterio.Affine.translation(*cell[:2])
                inside = rasterio.features.geometry_mask([part], valid.shape, origin, invert=True)
                share = valid[inside].mean() if inside.any() else 0.0
            self._imaged[at] += share * part.area

    def has_plot_near(self, cell: Frame) -> bool:
        """Whether a plot comes within the cell's own length of it."""
        reach = max(cell[2] - cell[0], cell[3] - cell[1])
        return bool(len(self._tree.query(shapely.box(*cell), "dwithin", reach)))

    def coverage(self) -> dict[int, float]:
        shares = np.minimum(self._imaged / shapely.area(self._outlines), 1)
        return dict(zip(self.numbers.tolist(), shares.tolist(), strict=True))

    def members(self, boxes: np.ndarray) -> list[tuple[int, int]]:
        """Pairs of a box and a plot that holds its centre."""
        rows, plots = self._tree.query(shapely.points(centres_of(boxes) + _NUDGE), "within")
        return list(zip(rows.tolist(), self.numbers[plots].tolist(), strict=True))


class PlotCounts:
    """Each mosaic's counts by plot. They are not added up, since they may be of two days."""

    def __init__(self, plots: Plots, grounds: Mapping[str, Ground], classes: Sequence[str]) -> None:
        self.plots = plots
        self.on = {name: PlotsOnMosaic(plots, ground) for name, ground in grounds.items()}
        if not any(len(placed.numbers) for placed in self.on.values()):
            raise _nowhere(plots, *next(iter(grounds.items())))
        self._by_class = {f"count_{name}": name for name in classes if len(classes) > 1}
        self._numbers = [*NUMBERS, *self._by_class]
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
        """For each plot and each mosaic that shows it; or one without a count, if none does."""
        return [
            self._row(plot, *sighting)
            for plot, found in zip(self.plots.each, self._found, strict=True)
            for sighting in found or [("", 0.0, Counter())]
        ]

    def warnings(self) -> list[str]:
        plots, found = self.plots, list(zip(self.plots.each, self._found, strict=True))
        notes = Plots(plots.path, plots.crs)
        notes.warn(
            [plot.name for plot, own in found if plot.area and not own],
            "the count is left empty where no image has data",
        )
        notes.warn(
            [plot.name for plot, own in found if any(share < WHOLE for _, share, _ in own)],
            "the count and the count per m² are of the imaged part alone where coverage is under 1",
        )
        return notes.warnings

    def write(self, path: Path) -> None:
        words = ["plot", *self._columns.values(), "image_name"]
        with csv_rows(path, [*words, *self._numbers]) as write:
            for row in self.rows():
                write([row[key] for key in words], [row[key] for key in self._numbers])

    def _row(self, plot: Plot, image: str, share: float, counts: Counter[str]) -> dict[str, Any]:
        def rounded(value: float) -> float:
            return round(value, 6)

        imaged = share * plot.area
        return {
            "plot": plot.name,
            **{column: plot.properties.get(key, "") for key, column in self._columns.items()},
            "image_name": image,
            "count": counts.total() if imaged else None,
            "area_m2": rounded(plot.area),
            "imaged_m2": rounded(imaged),
            "coverage": round(share, 4),
            "count_per_m2": float(f"{counts.total() / imaged:.6g}") if imaged else None,
            **{key: counts[name] if imaged else None for key, name in self._by_class.items()},
        }


def _nowhere(plots: Plots, name: str, ground: Ground) -> UserError:
    points = shapely.get_coordinates([plot.outline for plot in plots.each])
    longitude, latitude = transformed(points[:1], plots.crs, DEGREES)[0]

    def would_fit(others: np.ndarray, crs: Any) -> bool:
        offsets = np.abs(transformed(others[:1], crs, DEGREES)[0] - ground.centre)
        return bool((offsets < 0.01).all())

    hint = "See that they are this field's, and that the file names their true CRS."
    if not would_fit(points, plots.crs):
        if would_fit(points[:, ::-1], plots.crs):
            hint = "Their x and y seem to be swapped: longitude, or easting, comes first."
        elif are_degrees(points) and would_fit(points, DEGREES):
            hint = (
                f"They seem to be in degrees, though the file says {plots.crs}. Remove its `crs`."
            )
    return UserError(
        f"No plot of {plots.path} lies on an image. The first is at longitude {longitude:.5f}, "
        f"latitude {latitude:.5f}; {name} is at {ground.centre[0]:.5f}, {ground.centre[1]:.5f}. "
        f"{hint}"
    )
