"""Where a file's pixels lie on the Earth, and how large they are there. It needs the extra geo."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.data.io import text_files, tiff
from dg_keras.errors import UserError

DEGREES = "OGC:CRS84"  # Longitude and latitude on WGS 84.
# Only the code is taken from a CRS's name: GDAL would follow one that is an address or a file.
# A compound CRS gives its first code, since the second is for heights.
_CRS_CODE = re.compile(r"\b(EPSG|ESRI|IGNF|OGC)(?:[:/][\d.]*)?[:/](\w+?)h?(?=$|[,+&])", re.I)


def transformed(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    """Move rows of x and y, east first, to another CRS. All are NaN if any cannot be moved."""
    import rasterio.warp

    if source == target or not len(points):
        return points
    try:
        moved = np.column_stack(rasterio.warp.transform(source, target, *points.T.tolist()))
    except Exception:  # PROJ's errors come in private classes.
        moved = np.full(points.shape, math.nan)
    return moved if np.isfinite(moved).all() else np.full(points.shape, math.nan)


def metres_around(longitude: float, latitude: float) -> str:
    """Give a CRS whose areas are true everywhere, and whose lengths are true near that point."""
    return f"+proj=laea +lon_0={longitude:.9f} +lat_0={latitude:.9f} +datum=WGS84 +units=m"


def are_degrees(points: np.ndarray) -> bool:
    return bool((np.abs(points) <= (360, 90)).all())


def unnamed_crs(points: np.ndarray, of_image: Any) -> Any:
    """Give the CRS of a layer that names none: degrees if it can be, or else its image's."""
    return DEGREES if are_degrees(points) else of_image


@dataclass(frozen=True, eq=False)
class Ground:
    """The place of a file's pixels on the Earth."""

    crs: Any
    matrix: np.ndarray  # The `[3, 3]` map from a pixel's column, row and 1 to the CRS.
    size: tuple[int, int]

    @classmethod
    def of(cls, path: Path) -> "Ground | None":
        """Read a TIFF's place, or give None if it has no CRS or no place that can be in it."""
        with tiff.open_metadata(path) as dataset, tiff.reading(path):
            crs, transform = dataset.crs or _crs_beside(path), dataset.transform
            if not crs or not (crs.is_projected or crs.is_geographic):
                return None
            if transform.is_identity or transform.is_degenerate:
                return None
            ground = cls(crs, np.reshape(transform, (3, 3)), dataset.shape[::-1])
            return ground if are_degrees(ground.centre) and ground.pixel_area > 0 else None

    @classmethod
    def if_known(cls, path: Path) -> "Ground | None":
        """Read any image's place, or give None if it has none or the extra geo is missing."""
        header = tiff.header_of(path)
        if header and tiff.is_georeferenced(path, header):
            with suppress(UserError):
                return cls.of(path)
        return None

    def in_crs(self, pixels: np.ndarray, crs: Any) -> np.ndarray:
        own = pixels.astype(float) @ self.matrix[:2, :2].T + self.matrix[:2, 2]
        return transformed(own, self.crs, crs)

    def in_pixels(self, points: np.ndarray, crs: Any) -> np.ndarray:
        offsets = transformed(points, crs, self.crs) - self.matrix[:2, 2]
        return offsets @ np.linalg.inv(self.matrix[:2, :2]).T

    @cached_property
    def centre(self) -> np.ndarray:
        """The longitude and latitude of the file's centre."""
        return self.in_crs(np.array([self.size]) / 2, DEGREES)[0]

    @property
    def pixel_sides(self) -> tuple[float, float]:
        """Metres of ground along a row and down a column, whatever the CRS's units and stretch."""
        across, down = np.linalg.norm(self._steps, axis=1).tolist()
        return across, down

    @property
    def pixel_area(self) -> float:
        return abs(float(np.linalg.det(self._steps)))

    @cached_property
    def _steps(self) -> np.ndarray:
        reach = 500  # Pixels. One alone would be lost in a projection's rounding.
        ends = np.array(self.size) / 2 + reach * np.vstack([np.eye(2), -np.eye(2)])
        metres = self.in_crs(ends, metres_around(*self.centre))
        return (metres[:2] - metres[2:]) / (2 * reach)


def _crs_beside(path: Path) -> Any:
    """Read the CRS of a world file from its .prj, which GDAL does not do for a TIFF."""
    from rasterio.crs import CRS

    for file in tiff.sidecars(path):
        if file.suffix.lower() == ".prj":
            with suppress(ValueError):
                return CRS.from_wkt(text_files.read_text(file).strip())
    return None


def stated_crs(geojson: dict[str, Any], path: Path) -> Any:
    """Give the CRS that a GeoJSON document names, or None if it names none."""
    import rasterio

    if not (stated := geojson.get("crs")):
        return None
    details = stated.get("properties") if isinstance(stated, dict) else {"name": stated}
    details = details if isinstance(details, dict) else {}
    number = str(details.get("code", "")).strip().removesuffix(".0")
    name = f"EPSG:{number}" if number else str(details.get("name", stated))
    if code := _CRS_CODE.search(name.strip()):
        with suppress(ValueError), rasterio.Env():
            return rasterio.CRS.from_string(f"{code[1]}:{code[2]}".upper())
    raise UserError(
        f"{path}: the CRS {name!r:.100} is not known. Save the layer in one that has an EPSG code."
    )
