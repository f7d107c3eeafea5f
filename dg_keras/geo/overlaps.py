"""Finding GeoTIFFs that show the same ground, whose counts must not be added up."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.data.dataset import group_by
from dg_keras.data.domains.side_table import Grouping
from dg_keras.data.io.bands import WHOLE_RANGE, Banded
from dg_keras.data.io.georeferencing import DEGREES, Ground
from dg_keras.data.io.rasters import raster_at
from dg_keras.errors import UserError
from dg_keras.geo.mosaic import Mosaic

_LEAST_SHARED = 0.005  # Of the smaller file. Tiles that were cut to adjoin may share a row.
_ALIKE = 0.7  # Photos are often given one nominal place, so their pixels must correlate too.
_MOST_PHOTO_PAIRS = 100
_POINTS_ACROSS = 16


@dataclass(frozen=True, eq=False)
class _Placed:
    name: str
    source: Mosaic | Banded
    ground: Ground

    @cached_property
    def outline(self) -> Any:
        """The file's edge, in longitude and latitude."""
        import shapely

        frame = shapely.box(0, 0, *self.ground.size).segmentize(max(self.ground.size) / 8)
        return shapely.transform(frame, lambda pixels: self.ground.in_crs(pixels, DEGREES))

    def brightness_at(self, points: np.ndarray) -> np.ndarray:
        """Read the pixel at each longitude and latitude, or NaN where there is no data."""
        found, source = np.full(len(points), np.nan), self.source
        places = np.floor(self.ground.in_pixels(points, DEGREES))
        inside = ((places >= 0) & (places < self.ground.size)).all(axis=1)
        with raster_at(source.path, source.bands, source.value_range) as raster:
            for at in sorted(np.flatnonzero(inside), key=lambda at: places[at, 1]):
                column, row = map(int, places[at])
                pixel, valid = raster.read((column, row, column + 1, row + 1))
                found[at] = pixel.mean() if valid.all() else np.nan
        return found


def same_ground(named: Mapping[str, Any]) -> tuple[str, str] | None:
    """Name two of these images that have data on the same ground, if any do."""
    placed = list(_placed(named)) if len(named) > 1 else []
    if len(placed) < 2:
        return None
    import shapely

    tree = shapely.STRtree([each.outline for each in placed])
    photo_pairs = 0
    for at, first in enumerate(placed):
        if photo_pairs >= _MOST_PHOTO_PAIRS and not isinstance(first.source, Mosaic):
            continue
        for other in np.sort(tree.query(first.outline, "intersects")):
            second = placed[other]
            if other <= at or _share(first, second) <= _LEAST_SHARED:
                continue
            has_photo = not all(isinstance(each.source, Mosaic) for each in (first, second))
            photo_pairs += has_photo
            if has_photo and photo_pairs > _MOST_PHOTO_PAIRS:
                continue
            with suppress(UserError):  # A damaged file is reported when it is counted.
                if _share_data(first, second, must_look_alike=has_photo):
                    return first.name, second.name
    return None


def require_apart(
    named: Mapping[str, Any],
    side_csv: str | Path | None = None,
    total_by: str | Sequence[str] | None = None,
) -> None:
    """Refuse files of the same ground, unless `total_by` puts them in different totals."""
    pair = same_ground(named)
    if pair and total_by:
        columns = total_by.split(",") if isinstance(total_by, str) else total_by
        keys = Grouping.of(side_csv, columns, named).keys
        totals = ({name: named[name] for name in own} for own in group_by(named, keys.get).values())
        pair = next(filter(None, map(same_ground, totals)), None)
    if not pair:
        return
    first, second = pair
    raise UserError(
        f"{first} and {second} show some of the same ground, so the objects there would count "
        "twice. If they are of one survey, keep one, or join them: `gdalwarp "
        f"{first} {second} joined.tif`. If they are of different days, give one at a time, or "
        "keep the days apart with --total_by."
    )


def _placed(named: Mapping[str, Any]) -> Iterator[_Placed]:
    for name, source in named.items():
        if isinstance(source, Path) and source.suffix.lower() in (".tif", ".tiff"):
            source = Banded(source, 3, "uint16", (), WHOLE_RANGE)  # As a photo is shown.
        if isinstance(source, Mosaic) and source.ground:
            yield _Placed(name, source, source.ground)
        elif isinstance(source, Banded) and (ground := Ground.if_known(source.path)):
            yield _Placed(name, source, ground)


def _share(first: _Placed, second: _Placed) -> float:
    if not (first.outline.is_valid and second.outline.is_valid):
        return 0.0
    shared = first.outline.intersection(second.outline)
    return float(shared.area / min(first.outline.area, second.outline.area))


def _share_data(first: _Placed, second: _Placed, must_look_alike: bool) -> bool:
    """Compare two files on a grid of points, since they may overlap only in their no-data."""
    import shapely

    shared = first.outline.intersection(second.outline)
    envelope = shapely.oriented_envelope(shared)
    origin, across, _, down = shapely.get_coordinates(envelope)[:4]
    steps = (np.mgrid[:_POINTS_ACROSS, :_POINTS_ACROSS].reshape(2, -1).T + 0.5) / _POINTS_ACROSS
    points = origin + steps @ np.array([across - origin, down - origin])
    values = np.array([each.brightness_at(points) for each in (first, second)])
    in_both = np.isfinite(values).all(axis=0)
    if in_both.mean() * envelope.area / shared.area * _share(first, second) <= _LEAST_SHARED:
        return False
    if not must_look_alike:
        return True
    values = values[:, in_both]
    return bool(values.std(axis=1).all() and np.corrcoef(values)[0, 1] > _ALIKE)
