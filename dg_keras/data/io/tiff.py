"""What a TIFF says of itself, whatever its size and its bands. Needs no GDAL."""

import io
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.data.io import text_files
from dg_keras.errors import UserError, counted

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION, _NO_DATA = 274, 42113
_GEO_TAGS = (33550, 33922, 34264)
_GREY, _RGB = (0, 1), 2
_PREMULTIPLIED = 1
_ALPHA = (_PREMULTIPLIED, 2)
_UNCOMPRESSED, _BY_BAND = 1, 2
_NUMBER_FORMATS = {1: "uint", 2: "int", 3: "float"}
_ONLY_GDAL_UNPACKS = (34887, 50001, 50002, 52546)
"""LERC, WebP and JPEG XL."""

# tifffile logs each oddity of a sound file. A caller's own use of it stays as it was.
_is_reading = ContextVar("is_reading", default=False)
logging.getLogger("tifffile").addFilter(lambda _: not _is_reading.get())


@dataclass(frozen=True, slots=True)
class TiffHeader:
    size: tuple[int, int]
    """Width and height as stored."""
    orientation: int
    pages: tuple[int, ...]
    """The directories, from 0, that are like the first. Their bands are numbered in a row."""
    band_count: int
    """Of all those pages, without alpha."""
    value_type: str
    """Such as `uint16`."""
    is_photographic: bool
    """Whether it has colours or one grey band, stored in a way that Pillow reads rightly."""
    has_geo_tags: bool
    has_alpha: bool
    marks_no_data: bool
    """In a way that only GDAL reads: by a value, a mask, or a map's alpha of 16 bits."""

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation in (5, 6, 7, 8) else self.size

    def __str__(self) -> str:
        return f"{counted(self.band_count, 'band')} of {self.value_type}"


def header_of(source: Path | bytes) -> TiffHeader | None:
    """The header of a TIFF, or None for any other file and for a header that cannot be read."""
    token = _is_reading.set(True)
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            if not file.read(4).startswith(STARTS):
                return None
            import tifffile

            file.seek(0)
            # For these formats it would give later pages without their tags.
            with tifffile.TiffFile(file, is_scanimage=False, is_lsm=False) as tiff:
                return _summary(list(tiff.pages))
    except Exception:  # On a damaged file, tifffile raises errors of any kind.
        return None
    finally:
        _is_reading.reset(token)


def _summary(directories: list[Any]) -> TiffHeader:
    first = directories[0]
    pages = [0] + [
        at
        for at, page in enumerate(directories[1:], start=1)
        if (page.shape, page.dtype) == (first.shape, first.dtype)
        and not (page.is_mask or page.is_reduced)
    ]
    alphas = sum(kind in _ALPHA for kind in first.extrasamples)
    band_count = int(first.samplesperpixel) - alphas
    bits = int(np.max(first.bitspersample))
    has_geo_tags = any(tag in first.tags for tag in _GEO_TAGS)
    has_colours = first.photometric not in _GREY
    is_premultiplied = _PREMULTIPLIED in first.extrasamples
    # Multispectral files are often marked as RGB, whatever their first three bands are.
    is_multispectral = first.photometric == _RGB and band_count > (4 if bits == 8 else 3)
    # Of such files that are stored band by band, Pillow makes noise or an error.
    is_misread = first.planarconfig == _BY_BAND and (
        (first.compression == _UNCOMPRESSED and (bits > 8 or is_premultiplied))
        or (alphas > 0 and not has_colours)
    )
    # Pillow would divide a map's colours by its near-infrared, and leave 12 bits nearly black.
    is_misread |= (has_geo_tags and is_premultiplied) or 8 < bits < 16
    orientation = first.tags.valueof(_ORIENTATION)
    return TiffHeader(
        size=(int(first.imagewidth), int(first.imagelength)),
        orientation=int(orientation) if orientation in range(1, 9) else 1,
        pages=tuple(pages),
        band_count=band_count * len(pages),
        value_type=_NUMBER_FORMATS.get(first.sampleformat, "complex")
        + str(max(8, 1 << (bits - 1).bit_length())),
        is_photographic=(has_colours or band_count == 1)
        and len(pages) == 1
        and not (is_multispectral or is_misread or first.compression in _ONLY_GDAL_UNPACKS),
        has_geo_tags=has_geo_tags,
        has_alpha=alphas > 0,
        marks_no_data=_NO_DATA in first.tags
        or any(page.is_mask for page in directories)
        or (has_geo_tags and alphas > 0 and bits > 8),
    )


# SEAM Opening a TIFF with GDAL, which may then read that file and its sidecars and nothing else.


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
