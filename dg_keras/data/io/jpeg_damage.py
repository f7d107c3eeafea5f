"""Damage in a JPEG that Pillow passes over in silence."""

import re
from collections.abc import Iterator
from typing import Literal

import simplejpeg

START, END = b"\xff\xd8\xff", b"\xff\xd9"
_SEQUENTIAL_FRAMES, _HUFFMAN_TABLES, _SCAN = (0xC0, 0xC1), 0xC4, 0xDA
_FIRST_AC_TABLE, _END_OF_BLOCK = 0x10, 0
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")
_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_ZEROS = bytes(24)


def lacks_end(jpeg: bytes) -> bool:
    if jpeg.endswith(END):
        return False
    # A thumbnail in the header has an end marker of its own.
    return jpeg.find(END, max((end for _, _, end in _header(jpeg)), default=0)) < 0


def with_end(jpeg: bytes) -> bytes:
    """The end marker holds no pixels, so it is put back if nothing else is missing."""
    if _complaint(jpeg + END):
        raise ValueError("the file is cut short")
    return jpeg + END


def damage_of(jpeg: bytes) -> Literal["corrupt", "overlong"] | None:
    """Spare bytes before a marker may come of damage, but some cameras always write them."""
    complaint = _complaint(jpeg)  # Others are of harmless oddities in the header.
    if _has_zeroed_stretch(jpeg):
        return "corrupt"
    if "extraneous bytes" in complaint:
        return "overlong"
    return "corrupt" if "Corrupt" in complaint or "Inconsistent" in complaint else None


def _complaint(jpeg: bytes) -> str:
    """libjpeg's first warning. At the smallest scale it reads all the data, and renders little."""
    try:
        simplejpeg.decode_jpeg(jpeg, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def _has_zeroed_stretch(jpeg: bytes) -> bool:
    """Zeros are valid codes, so libjpeg often falls back into step unaware.

    No picture gives many in a row, unless they stand for flat blocks, or the file is progressive.
    """
    sequential, zeros_are_flat, scan = False, True, len(jpeg)
    for kind, content, end in _header(jpeg):
        sequential |= kind in _SEQUENTIAL_FRAMES
        scan = end
        while kind == _HUFFMAN_TABLES and len(content) > 17:
            if content[0] == _FIRST_AC_TABLE:
                zeros_are_flat = content[17] == _END_OF_BLOCK
            content = content[17 + sum(content[1:17]) :]
    zeros = jpeg.find(_ZEROS, scan)
    return (
        sequential and not zeros_are_flat and zeros >= 0 and not _MARKER.search(jpeg, scan, zeros)
    )


def _header(jpeg: bytes) -> Iterator[tuple[int, bytes, int]]:
    """The kind, content and end of each segment, up to the first scan's data."""
    end, kind = 2, 0
    while kind != _SCAN and (found := _SEGMENT.match(jpeg, end)):
        kind, end = found[1][0], found.start(2) + int.from_bytes(found[2])
        yield kind, jpeg[found.end() : end], end
