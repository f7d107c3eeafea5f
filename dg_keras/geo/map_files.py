"""What `predict` adds for mosaics that have a place: their objects on a map, and in plots."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.data.io.georeferencing import DEGREES, Ground
from dg_keras.data.io.rasters import Frame
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, Warn, counted
from dg_keras.files import atomic
from dg_keras.geo.mosaic import Mosaic, UnusableMosaic

AddBoxes = Callable[[Ground, np.ndarray, Iterable[Mapping[str, Any]]], None]
_DECIMALS = 10  # Of a degree: a hundredth of a millimetre.
_CORNERS = [0, 1, 0, 3, 2, 3, 2, 1, 0, 1]
_AT_ONCE = 4096
_HOW_TO_PLACE = (
    "That takes a TIFF with its position and its CRS, in the file or in a .tfw and a .prj beside "
    "it. `gdal_edit -a_srs EPSG:CODE FILE.tif` adds a CRS, `gdal_translate` makes a GeoTIFF of a "
    "JPEG or PNG with a world file, and `gdalwarp` of one with control points."
)


class MapFiles:
    """The map and the table of plots that `predict` writes.

    Make it before the model is opened, so that a user's mistakes show at once. It reads `plots`,
    and writes the objects to `geojson` and the plots' counts to `table`, where those are given.
    """

    def __init__(
        self,
        named: Mapping[str, Any],
        classes: Sequence[str],
        geojson: Path | None = None,
        plots: Path | None = None,
        table: Path | None = None,
    ) -> None:
        self._geojson, self._table = geojson, table
        self.counts, self.warnings = None, []
        mosaics = {name: source for name, source in named.items() if isinstance(source, Mosaic)}
        self._grounds = {name: each.ground for name, each in mosaics.items() if each.ground}
        if not (geojson or plots):
            return
        usable = (name for name, source in named.items() if not isinstance(source, UnusableMosaic))
        if unplaced := [name for name in usable if name not in self._grounds]:
            if not self._grounds:
                raise UserError(f"{unplaced[0]} cannot be placed on a map. {_HOW_TO_PLACE}")
            self.warnings.append(
                f"No map or plot holds the objects of {counted(len(unplaced), 'image')} that "
                f"cannot be placed, such as {unplaced[0]}. {_HOW_TO_PLACE}"
            )
        if geojson and geojson.suffix.lower() in (".shp", ".gpkg", ".kml", ".kmz"):
            raise UserError(
                f"--geojson writes GeoJSON, which no GIS would look for in {geojson.name}. "
                f"Name it {geojson.stem}.geojson; QGIS or `ogr2ogr` can convert that."
            )
        if plots:
            from dg_keras.geo.plots import PlotCounts, read_plots

            placed = read_plots(plots, self._grounds.values())
            self.counts = PlotCounts(placed, self._grounds, classes)
            self.warnings += self.counts.plots.warnings

    def add_cell(self, name: str, cell: Frame, valid: np.ndarray, border: str | None) -> None:
        """Take in which pixels of a part of a mosaic hold data, or refuse an unmarked `border`."""
        if not (self.counts and name in self._grounds):
            return
        # A border goes on into the cells beside those that it fills.
        if border and self.counts.on[name].has_plot_near(cell):
            raise UserError(f"The imaged area of plots in {name} would be wrong. {border}")
        self.counts.on[name].add_cell(cell, valid)

    @contextmanager
    def tally(self, warn: Warn) -> Iterator[Callable[[str, Prediction], None]]:
        """Yield a function that takes each image's counted boxes, and then finish the files."""
        for warning in self.warnings:
            warn(warning)
        with geojson_file(self._geojson) if self._geojson else nullcontext() as write:

            def add(name: str, found: Prediction) -> None:
                if name not in self._grounds or found.boxes is None:
                    return
                plots = self.counts.add(name, found) if self.counts else None
                if write:
                    write(self._grounds[name], found.boxes, _properties(name, found, plots))

            yield add
        if self.counts:
            for warning in self.counts.warnings():
                warn(warning)
            if self._table:
                self.counts.write(self._table)


def _properties(
    name: str, found: Prediction, plots: list[list[str]] | None
) -> Iterator[dict[str, Any]]:
    for at, label in enumerate(found.labels):
        row = {"image_name": name, "label": label, "score": round(float(found.scores[at]), 4)}
        if plots is not None:
            row["plot"] = "; ".join(plots[at]) or None
        yield row


@contextmanager
def geojson_file(path: Path) -> Iterator[AddBoxes]:
    """Yield a function that writes boxes, given in a mosaic's pixels, with their properties.

    The file follows RFC 7946: it is in longitude and latitude, which any GIS opens unasked.
    """
    with atomic(path) as staged, staged.open("w", encoding="utf-8") as file:
        separator = "\n"

        def add(ground: Ground, boxes: np.ndarray, properties: Iterable[Mapping[str, Any]]) -> None:
            nonlocal separator
            for ring, own in zip(_rings(ground, boxes), properties, strict=True):
                geometry = {"type": "Polygon", "coordinates": [ring]}
                feature = {"type": "Feature", "properties": own, "geometry": geometry}
                file.write(separator + json.dumps(feature))
                separator = ",\n"

        file.write('{"type": "FeatureCollection", "generator": "dg_keras", "features": [')
        yield add
        file.write("\n]}\n")


def _rings(ground: Ground, boxes: np.ndarray) -> Iterator[list[list[float]]]:
    """Yield each box's corners anticlockwise, also for a file whose rows run north."""
    way = 1 if np.linalg.det(ground.matrix) < 0 else -1
    for start in range(0, len(boxes), _AT_ONCE):
        corners = boxes[start : start + _AT_ONCE, _CORNERS].reshape(-1, 2)
        rings = ground.in_crs(corners, DEGREES).round(_DECIMALS).reshape(-1, 5, 2)
        yield from rings[:, ::way].tolist()
