"""Opening a TIFF with GDAL, which may then read that file and its sidecars and nothing else."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from dg_keras.data.io import text_files
from dg_keras.data.io.tiff_header import TiffHeader
from dg_keras.errors import UserError

NEEDS_THE_EXTRA = (
    "needs the extra geo. Install dg_keras with it, or run: pip install rasterio shapely"
)
LEAST_CACHE_BYTES = 32 << 20
"""Left alone, GDAL keeps decoded blocks up to a twentieth of the machine's memory."""
_WORLD_FILES = (".tfw", ".tifw", ".tiffw", ".wld")
_PROJ_VARIABLES = ("PROJ_DATA", "PROJ_LIB")
_OPENING = threading.Lock()  # Threads share the warnings' filters.


def require_extra(purpose: str) -> None:
    try:
        import rasterio  # noqa: F401
        import shapely  # noqa: F401
    except ImportError:
        raise UserError(f"{purpose} {NEEDS_THE_EXTRA}") from None
    _require_proj_database()


@cache
def _require_proj_database() -> None:
    """Pass over the database of another program's PROJ, with which no CRS would be known."""
    import rasterio

    for variable in _PROJ_VARIABLES:
        if variable in os.environ and not _knows_a_crs():
            # rasterio reads the variable anew for each call, so it cannot be left as it is.
            del os.environ[variable]
            if own := rasterio.env.PROJDataFinder().search():
                rasterio.env.set_proj_data_search_path(own)
    if not _knows_a_crs():
        raise UserError(
            "rasterio cannot read its database of coordinate systems, proj.db. Unset PROJ_DATA "
            "and PROJ_LIB, or install it again: pip install --force-reinstall --no-deps rasterio"
        )


def _knows_a_crs() -> bool:
    import rasterio

    try:
        with rasterio.Env():
            return rasterio.CRS.from_epsg(4326).is_geographic
    except rasterio.errors.CRSError:
        return False


def sidecars(path: Path) -> list[Path]:
    """The files beside a TIFF that may hold its place or its mask."""
    names = [(path.stem, end) for end in (*_WORLD_FILES, ".prj")]
    names += [(path.name, end) for end in (".aux.xml", ".msk")]
    spelt = (path.with_name(stem + way) for stem, end in names for way in (end, end.upper()))
    return [file for file in spelt if file.is_file()]


def is_georeferenced(path: Path, header: TiffHeader) -> bool:
    return header.has_geo_tags or any(
        file.suffix.lower() in _WORLD_FILES or "<GeoTransform>" in text_files.peek_text(file)
        for file in sidecars(path)
    )


def has_no_data_beside(path: Path) -> bool:
    """Whether a sidecar marks some of a TIFF's pixels as no-data."""
    return any(
        file.suffix.lower() == ".msk"
        or (file.suffix.lower() == ".xml" and "<NoDataValue" in text_files.peek_text(file))
        for file in sidecars(path)
    )


@contextmanager
def reading(path: Path, cache_bytes: int = 0, **settings: str) -> Iterator[None]:
    """Around each call of GDAL, whose settings are the whole process's."""
    import rasterio

    try:
        with rasterio.Env(GDAL_CACHEMAX=max(cache_bytes, LEAST_CACHE_BYTES), **settings):
            yield
    except (rasterio.errors.RasterioError, UnicodeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise UserError(f"Broken image {path}: {cause}") from None


def described(path: Path) -> Any:
    """A rasterio data set, with what its sidecars add. Read no pixel or mask from it."""
    return _opened(path, listing="TRUE")


def opened_alone(path: Path, page: int = 0) -> Any:
    """One for pixels. GDAL would open a mask or overviews beside it with any driver at all."""
    dataset = _opened(path, listing="EMPTY_DIR", page=page)
    if dataset.tags(ns="OVERVIEWS"):
        dataset.close()
        raise UserError(
            f"{path} names another file as its overviews, which is not followed. Copy it with "
            "`gdal_translate`."
        )
    return dataset


def _opened(path: Path, listing: str, page: int = 0) -> Any:
    """As a GeoTIFF and nothing else: formats such as VRT name further files, and addresses."""
    require_extra(f"Reading {path}")
    import rasterio

    with reading(path, GDAL_DISABLE_READDIR_ON_OPEN=listing), _OPENING, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        name = f"GTIFF_DIR:{page + 1}:{path.absolute()}" if page else path.absolute()
        return rasterio.open(name, driver="GTiff")
