"""What a TIFF and its sidecars say of it, and opening it so that GDAL reads nothing else.

`header_of` takes a file of any size and bands, and needs no GDAL.
"""

import io
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.data.io import text_files
from dg_keras.errors import UserError, counted

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SIDEWAYS = (5, 6, 7, 8)  # The orientations that swap width and height.
NEEDS_THE_EXTRA = (
    "needs the extra geo. Install dg_keras with it, or run: pip install rasterio shapely pyogrio"
)
_GEO_TAGS = ("ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag")
_NUMBER_FORMATS = {1: "uint", 2: "int", 3: "float"}
_ONLY_GDAL_UNPACKS = (34887, 50001, 50002, 52546)  # LERC, WebP and JPEG XL.
_WORLD_FILES = (".tfw", ".tifw", ".tiffw", ".wld")
_LEAST_CACHE_BYTES = 32 << 20  # Left alone, GDAL takes a twentieth of the machine's memory.
_OPENING = threading.Lock()  # Threads share the warnings' filters.

# tifffile logs each oddity of a sound file. A caller's own use of it stays as it was.
_is_reading = ContextVar("is_reading", default=False)
logging.getLogger("tifffile").addFilter(lambda _: not _is_reading.get())


@dataclass(frozen=True, slots=True)
class TiffHeader:
    """What decides how a TIFF is read."""

    size: tuple[int, int]  # Width and height as stored.
    orientation: int
    pages: tuple[int, ...]
    """The directories, from 0, that are like the first. Their bands are numbered in a row."""
    band_count: int  # In all those pages, without alpha.
    value_type: str
    is_photographic: bool
    """True for colours or one grey band, stored in a way that Pillow reads rightly."""
    has_geo_tags: bool
    has_alpha: bool
    marks_no_data: bool
    """True for marks that only GDAL reads: a value, a mask, or a map's alpha of 16 bits."""

    @property
    def upright_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation in SIDEWAYS else self.size

    def __str__(self) -> str:
        return f"{counted(self.band_count, 'band')} of {self.value_type}"


def header_of(source: Path | bytes) -> TiffHeader | None:
    """Read a TIFF's header. Give None for any other file, and for a header that is damaged."""
    token = _is_reading.set(True)
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            if not file.read(4).startswith(STARTS):
                return None
            import tifffile

            file.seek(0)
            # For these formats it would give later pages without their tags.
            with tifffile.TiffFile(file, is_scanimage=False, is_lsm=False) as opened:
                return _summary(list(opened.pages))
    except Exception:  # On a damaged file, tifffile raises errors of any kind.
        return None
    finally:
        _is_reading.reset(token)


def _summary(directories: list[Any]) -> TiffHeader:
    from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

    first = directories[0]
    pages = [0] + [
        at
        for at, page in enumerate(directories[1:], start=1)
        if (page.shape, page.dtype) == (first.shape, first.dtype)
        and not (page.is_mask or page.is_reduced)
    ]
    is_premultiplied = EXTRASAMPLE.ASSOCALPHA in first.extrasamples
    alphas = sum(e in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA) for e in first.extrasamples)
    band_count, bits = int(first.samplesperpixel) - alphas, int(np.max(first.bitspersample))
    has_geo_tags = any(tag in first.tags for tag in _GEO_TAGS)
    is_grey = first.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
    by_band = first.planarconfig == PLANARCONFIG.SEPARATE
    misread_by_pillow = [
        len(pages) > 1 or (is_grey and band_count != 1),
        first.compression in _ONLY_GDAL_UNPACKS,
        # Multispectral files are often marked as RGB, whatever their first three bands are.
        first.photometric == PHOTOMETRIC.RGB and band_count > (4 if bits == 8 else 3),
        # Of these it makes noise or an error.
        by_band and first.compression == COMPRESSION.NONE and (bits > 8 or is_premultiplied),
        by_band and is_grey and alphas > 0,
        has_geo_tags and is_premultiplied,  # It would divide the colours by the near-infrared.
        8 < bits < 16,  # It would leave them nearly black.
    ]
    has_mask = any(page.is_mask for page in directories) or (has_geo_tags and alphas and bits > 8)
    orientation = first.tags.valueof("Orientation")
    stored_bits = max(8, 1 << (bits - 1).bit_length())
    return TiffHeader(
        size=(int(first.imagewidth), int(first.imagelength)),
        orientation=int(orientation) if orientation in range(1, 9) else 1,
        pages=tuple(pages),
        band_count=band_count * len(pages),
        value_type=f"{_NUMBER_FORMATS.get(first.sampleformat, 'complex')}{stored_bits}",
        is_photographic=not any(misread_by_pillow),
        has_geo_tags=has_geo_tags,
        has_alpha=alphas > 0,
        marks_no_data=bool(has_mask) or "GDAL_NODATA" in first.tags,
    )


def sidecars(path: Path) -> list[Path]:
    """List the files beside a TIFF that may hold its place or its mask."""
    names = [(path.stem, end) for end in (*_WORLD_FILES, ".prj")]
    names += [(path.name, end) for end in (".aux.xml", ".msk")]
    files = (path.with_name(stem + way) for stem, end in names for way in (end, end.upper()))
    return [file for file in files if file.is_file()]


def is_georeferenced(path: Path, header: TiffHeader) -> bool:
    return header.has_geo_tags or any(
        file.suffix.lower() in _WORLD_FILES or "<GeoTransform>" in text_files.peek_text(file)
        for file in sidecars(path)
    )


def has_no_data_beside(path: Path) -> bool:
    """Tell whether a sidecar marks some of a TIFF's pixels as no-data."""
    return any(
        file.suffix.lower() == ".msk"
        or (file.suffix.lower() == ".xml" and "<NoDataValue" in text_files.peek_text(file))
        for file in sidecars(path)
    )


def open_metadata(path: Path) -> Any:
    """Open a rasterio data set with what its sidecars add. Read no pixel or mask from it."""
    return _open(path, listing="TRUE")


def open_pixels(path: Path, page: int = 0) -> Any:
    """Open a rasterio data set without its sidecars, which GDAL would read with any driver."""
    dataset = _open(path, listing="EMPTY_DIR", page=page)
    if dataset.tags(ns="OVERVIEWS"):
        dataset.close()
        raise UserError(
            f"{path} names another file as its overviews, which is not followed. Copy it with "
            "`gdal_translate`."
        )
    return dataset


def _open(path: Path, listing: str, page: int = 0) -> Any:
    require_extra(f"Reading {path}")
    import rasterio

    with reading(path, GDAL_DISABLE_READDIR_ON_OPEN=listing), _OPENING, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        name = f"GTIFF_DIR:{page + 1}:{path.absolute()}" if page else path.absolute()
        # Other formats, such as VRT, may name further files and addresses.
        return rasterio.open(name, driver="GTiff")


@contextmanager
def reading(path: Path, cache_bytes: int = 0, **settings: str) -> Iterator[None]:
    """Set GDAL's options, which are the whole process's, for a call; and explain its errors."""
    import rasterio

    try:
        with rasterio.Env(GDAL_CACHEMAX=max(cache_bytes, _LEAST_CACHE_BYTES), **settings):
            yield
    except (rasterio.errors.RasterioError, UnicodeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise UserError(f"Broken image {path}: {cause}") from None


def require_extra(purpose: str) -> None:
    """Raise a `UserError` that starts with `purpose`, unless the extra geo is installed."""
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

    def knows_a_crs() -> bool:
        with suppress(rasterio.errors.CRSError), rasterio.Env():
            return rasterio.CRS.from_epsg(4326).is_geographic
        return False

    for variable in ("PROJ_DATA", "PROJ_LIB"):
        if variable in os.environ and not knows_a_crs():
            # rasterio reads the variable anew for each call, so it cannot be left as it is.
            del os.environ[variable]
            if own := rasterio.env.PROJDataFinder().search():
                rasterio.env.set_proj_data_search_path(own)
    if not knows_a_crs():
        raise UserError(
            "rasterio cannot read its database of coordinate systems, proj.db. Unset PROJ_DATA "
            "and PROJ_LIB, or install it again: pip install --force-reinstall --no-deps rasterio"
        )
