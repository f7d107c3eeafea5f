"""What a TIFF says of itself, whatever its size and its bands. Needs no GDAL."""

import io
import logging
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.errors import counted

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
