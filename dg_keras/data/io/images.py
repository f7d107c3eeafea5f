"""Reading image files, judged by their content, and finding the flaws that still decode.

`pipeline/` turns the bytes read here into pixels. `picture` gives the same pixels without
TensorFlow, for people to look at.
"""

import hashlib
import io
import re
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import pi_heif
import simplejpeg
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin

from dg_keras.data.dataset import Rendered, file_of
from dg_keras.data.io import perceptual_hashes, rasters, tiff
from dg_keras.data.io.tiff import header_of
from dg_keras.errors import UserError

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 1 << 30
SHOWN_TO_WORKERS = 16
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_READ_BY_TENSORFLOW = (JPEG_START, b"\x89PNG", b"RIFF")
_DAMAGE = (OSError, ValueError, SyntaxError, LookupError, TypeError, ArithmeticError, struct.error)
"""What Pillow raises for a damaged file."""
_EXIF_MARKERS = {"JPEG": b"Exif\0\0", "MPO": b"Exif\0\0", "PNG": b"eXIf", "WEBP": b"EXIF"}
_ORIENTATION_ENTRY = re.compile(
    rb"\x01\x12\0[\x01-\x10]\0\0\0...|\x12\x01[\x01-\x10]\0.\0\0\0..", re.DOTALL
)
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")
_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_SEQUENTIAL_FRAMES, _HUFFMAN_TABLES, _SCAN = (0xC0, 0xC1), 0xC4, 0xDA
_FIRST_AC_TABLE, _END_OF_BLOCK = 0x10, 0

pi_heif.register_heif_opener()

Flaw = Literal["unended", "corrupt", "overlong", "dim", "narrow", "black", "white", "translucent"]


@dataclass(frozen=True, slots=True)
class CheckedFile:
    """An image file that must still hold the bytes that were checked, whenever it is read."""

    path: Path | Rendered
    digest: str


Source = Path | bytes | CheckedFile | Rendered


class DataChanged(UserError):
    """An image changed after it was checked. Unlike a broken image, it must never be skipped."""


def contents(source: Source) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, Rendered):
        file, (kind, options) = io.BytesIO(), source.encoding
        source.picture().save(file, kind, **options)
        return file.getvalue()
    if isinstance(source, CheckedFile):
        encoded = contents(source.path) if Path(name_of(source)).exists() else None
        if encoded is None or digest(encoded) != source.digest:
            raise DataChanged(
                f"The data changed during the run: {name_of(source)} was "
                f"{'removed' if encoded is None else 'replaced'} after it was checked. "
                "Repeat the command once the files are at rest."
            )
        return encoded
    with _as_user_errors(source):
        _check_file_size(source)
        return source.read_bytes()


def read_bytes(source: Source) -> bytes:
    """Read an image in an encoding that TensorFlow decodes. Other formats become PNG."""
    encoded = contents(source)
    if encoded.startswith(_READ_BY_TENSORFLOW):
        return _with_jpeg_end(source, encoded)
    png = io.BytesIO()
    picture(source, encoded=encoded).save(png, "PNG", compress_level=0)
    return png.getvalue()


def picture(
    source: Source, longest_side: int | None = None, encoded: bytes | None = None
) -> Image.Image:
    """Decode the upright RGB pixels that a network is given, with no metadata.

    They are reduced, never enlarged, to `longest_side`. `encoded` spares reading the image again.
    """
    encoded = _with_jpeg_end(source, encoded or contents(source))
    with _opened(source, encoded) as image:
        orientation = orientation_of(image)
        scale = min((longest_side or MAX_PIXELS) / max(image.size), 1)
        width, height = (max(1, round(side * scale)) for side in image.size)
        image.draft("RGB", (width, height))  # A large JPEG then decodes far quicker.
        shown = _on_white(_in_8_bits(source, image, encoded)).resize((width, height))
    shown.info.clear()
    return turned(shown, orientation)


def upright_size(source: Source, encoded: bytes | None = None) -> tuple[int, int]:
    """Give the width and height at which a viewer shows an image, from its header alone."""
    unchecked = source.path if isinstance(source, CheckedFile) else source
    if isinstance(unchecked, Rendered):
        return unchecked.size()
    if isinstance(source, Path):
        header = header_of(source)
        if header and not pillow_reads(source, header):
            if is_too_large(source, header.size):
                raise _too_large(source)
            return header.upright_size
    with _opened(source, encoded) as image:
        sideways = orientation_of(image) in tiff.SIDEWAYS
        return (image.height, image.width) if sideways else image.size


def verify(source: Source, encoded: bytes | None = None) -> Image.Image:
    """Decode a whole image, to find damage that its header does not show. Give a thumbnail."""
    encoded = _with_jpeg_end(source, contents(source) if encoded is None else encoded)
    with _opened(source, encoded) as image:
        orientation, size = orientation_of(image), (perceptual_hashes.SIDE,) * 2
        image.load()
        shown = _on_white(_in_8_bits(source, image, encoded))
        small = shown.resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
        small.info.clear()
    with _opened(source, encoded) as image:
        image.verify()  # Pillow decodes past a PNG's bad checksum; TensorFlow does not.
    return turned(small, orientation)


def digest(source: Source) -> str:
    return hashlib.sha256(contents(source)).hexdigest()


def name_of(source: Source) -> str:
    if isinstance(source, bytes):
        return "(held in memory)"
    return str(file_of(source.path if isinstance(source, CheckedFile) else source))


def some_files(sources: Collection[object]) -> list[Path]:
    """Choose a few of many sources' files, which tell at once whether workers can see them."""
    few = islice(sources, 0, None, len(sources) // SHOWN_TO_WORKERS + 1)
    paths = (file_of(each.path if isinstance(each, CheckedFile) else each) for each in few)
    return list(filter(None, paths))


def is_too_large(path: Path, size: tuple[int, int]) -> bool:
    return size[0] * size[1] > MAX_PIXELS or path.stat().st_size > MAX_FILE_BYTES


def pillow_reads(path: Path, header: tiff.TiffHeader) -> bool:
    """Tell whether Pillow reads a TIFF's kind of pixel rightly, whatever the file's size."""
    if header.is_photographic:
        with suppress(*_DAMAGE), TiffImagePlugin.TiffImageFile(path) as image:
            return image.mode not in ("I", "F")
    return False


def orientation_of(image: Image.Image) -> int:
    """Read the EXIF orientation, from 1 to 8. TIFF and HEIF are upright once opened."""
    exif = Image.Exif()  # Not `getexif`, which decodes a whole PNG.
    with suppress(*_DAMAGE):
        exif.load(image.info.get("exif", b""))
        if (stated := exif.get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return round(float(stated))
    return 1


def point_turner(source: Source) -> Callable[[Sequence[float]], list[float]]:
    """Make a function that moves a point into the upright image, for tools that ignore EXIF."""
    orientation, (width, height) = 1, (0, 0)
    with suppress(UserError), _opened(source) as image:  # The checks report a broken one.
        orientation, (width, height) = orientation_of(image), image.size

    def turn(point: Sequence[float]) -> list[float]:
        x = width - point[0] if orientation in (2, 3, 7, 8) else point[0]
        y = height - point[1] if orientation in (3, 4, 6, 7) else point[1]
        return [y, x] if orientation in tiff.SIDEWAYS else [x, y]

    return turn


def turned(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def _in_8_bits(source: Source, image: Image.Image, encoded: bytes) -> Image.Image:
    """Reduce an image to 8 bits, and make transparent what its windows would take for no-data."""
    if image.mode.startswith("I;16"):
        values, key = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray((values >> 8).astype(np.uint8))
        if key is not None:
            image.putalpha(Image.fromarray(values != key))
    header = header_of(encoded)
    if header and header.marks_no_data:
        tiff.require_extra(f"Reading {name_of(source)}, which marks pixels as no-data,")
        opaque = turned(Image.fromarray(rasters.valid_pixels(encoded, header)), header.orientation)
    elif header and image.mode in ("RGBA", "LA"):
        alpha = np.asarray(image.getchannel("A"))
        is_mask = rasters.is_mask(alpha)
        if not header.has_geo_tags and (alpha.max() == 255 or not is_mask):
            return image  # A photo's transparency has degrees.
        opaque = Image.fromarray((alpha > 0) | (not is_mask))
    else:
        return image
    image = image.convert("RGB")
    image.putalpha(opaque)
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(layer, mask=layer)
    return white


@contextmanager
def _opened(source: Source, encoded: bytes | None = None) -> Iterator[ImageFile.ImageFile]:
    """Open an image with Pillow, from `encoded` if that is given. Refuse one that is too large."""
    with _as_user_errors(source):
        if encoded is None and isinstance(source, Path):
            _check_file_size(source)
            file: Path | bytes = source
        else:
            file = contents(source) if encoded is None else encoded
        header = header_of(file)
        if header and (header.band_count > 4 or len(header.pages) > 1):
            _refuse_sound_tiff(source)  # Pillow would log an error, or take some of the bands.
        readable = io.BytesIO(file) if isinstance(file, bytes) else file
        with Image.open(readable, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode in ("I", "F"):
                _refuse_sound_tiff(source)
                raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
            if image.format == "HEIF" and isinstance(file, bytes) and _is_cut_short(file):
                raise ValueError("the file is cut short")
            image.info.pop("xmp", None)  # Pillow would obey its rotation, as viewers do not.
            yield image


@contextmanager
def _as_user_errors(source: Source) -> Iterator[None]:
    name = name_of(source)
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"Missing image: {name}") from None
    except Image.UnidentifiedImageError:
        _refuse_sound_tiff(source)
        raise UserError(f"Broken image {name}: not one of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise _too_large(source) from None
    except (*_DAMAGE, EOFError, RuntimeError) as error:  # The last two are libheif's.
        raise UserError(f"Broken image {name}: {str(error).strip()}") from None


def _is_cut_short(heif: bytes) -> bool:
    """Tell whether a HEIF file ends within its pixels. libheif would fill in the missing tiles."""
    end, kind = 0, b""
    while kind != b"mdat" and end + 16 <= len(heif):
        length, kind, long_length = struct.unpack_from(">I4sQ", heif, end)
        end += (long_length if length == 1 else length) or len(heif) - end
    return end > len(heif) and kind == b"mdat"


def _check_file_size(path: Path) -> None:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise _too_large(path)


def _too_large(source: Source) -> UserError:
    return UserError(
        f"Image {name_of(source)} is over the limit of {MAX_PIXELS:,} pixels or {MAX_FILE_BYTES:,} "
        "bytes. With a detector, `predict` and `assess` read a larger TIFF by windows. For "
        "anything else, reduce it or cut it up, as with `gdal_retile`"
    )


def _refuse_sound_tiff(source: Source) -> None:
    """Refuse a TIFF that only GDAL reads. `bands` sends those of folders and data sets there."""
    if header := header_of(contents(source)):
        raise UserError(
            f"The image {name_of(source)} is a TIFF with {header}, which is read only from a file "
            "named .tif, and may need --bands and --value_range."
        ) from None


def flaw_and_bits(source: Source, encoded: bytes) -> tuple[Flaw | None, int]:
    """Find the flaw of an image that decodes, and the bits that it uses if it has more than 8."""
    with _opened(source, encoded) as image:
        if encoded.startswith(JPEG_START):
            return _jpeg_flaw(source, encoded), 0
        bits = _bits_used(source, image, encoded)
        # A thermal camera keeps to a small part of its range.
        if image.mode.startswith("I;16") and 16 < int(np.ptp(np.asarray(image))) < 2**bits / 16:
            return "narrow", bits
        if 0 < bits < 16:
            return "dim", bits
        if image.mode in ("RGBA", "LA") and (header := header_of(encoded)):
            is_aerial = header.has_geo_tags and (image.mode, header.value_type) == ("RGBA", "uint8")
            if not is_aerial and not rasters.is_mask(np.asarray(image.getchannel("A"))):
                return "translucent", bits
        return None, bits


def _bits_used(source: Source, image: ImageFile.ImageFile, encoded: bytes) -> int:
    """Count the bits, 8, 10, 12, 14 or 16, that a 16-bit image needs; 0 for any other image."""
    # Of 16-bit colour, Pillow keeps the top 8 bits, and says so only in how it will unpack.
    is_deep = any(re.search("[ABKXa];16[BLN]", str(tile.args)) for tile in image.tile)
    if not (is_deep or image.mode.startswith("I;16")):
        return 0
    pixels = np.asarray(_in_8_bits(source, image, encoded).convert("RGBA"))
    top = int(pixels[..., :3].max(where=pixels[..., 3:] > 0, initial=0)).bit_length()
    return 8 + top + top % 2


def _jpeg_flaw(source: Source, jpeg: bytes) -> Flaw | None:
    """Find damage that Pillow passes over. JPEG has no checksum, so some goes unnoticed."""
    whole = _with_jpeg_end(source, jpeg)
    warning = _libjpeg_warning(whole)
    if _has_zeroed_stretch(whole):
        return "corrupt"
    if "extraneous bytes" in warning:  # They may come of damage, but some cameras write them.
        return "overlong"
    if "Corrupt" in warning or "Inconsistent" in warning:  # Others are of harmless oddities.
        return "corrupt"
    return "unended" if len(whole) > len(jpeg) else None


def _with_jpeg_end(source: Source, encoded: bytes) -> bytes:
    """Put back a JPEG's end marker, which holds no pixels, if nothing else is missing."""
    if not encoded.startswith(JPEG_START) or encoded.endswith(_JPEG_END):
        return encoded
    # A thumbnail in the header has an end marker of its own.
    if encoded.find(_JPEG_END, max((end for *_, end in _jpeg_segments(encoded)), default=0)) >= 0:
        return encoded
    with _opened(source, encoded):  # Refuses what is too large, before it is decoded.
        if _libjpeg_warning(encoded + _JPEG_END):
            raise ValueError("the file is cut short")
    return encoded + _JPEG_END


def _libjpeg_warning(jpeg: bytes) -> str:
    try:  # At the smallest scale it reads all the data, and renders little.
        simplejpeg.decode_jpeg(jpeg, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def _has_zeroed_stretch(jpeg: bytes) -> bool:
    """Look for many zeros in a row, which are valid codes that libjpeg does not warn of.

    No picture gives them, unless they stand for flat blocks, or the file is progressive.
    """
    sequential, zeros_are_flat, scan = False, True, len(jpeg)
    for kind, content, end in _jpeg_segments(jpeg):
        sequential |= kind in _SEQUENTIAL_FRAMES
        scan = end
        while kind == _HUFFMAN_TABLES and len(content) > 17:
            if content[0] == _FIRST_AC_TABLE:
                zeros_are_flat = content[17] == _END_OF_BLOCK
            content = content[17 + sum(content[1:17]) :]
    zeros = jpeg.find(bytes(24), scan)
    in_scan = zeros >= 0 and not _JPEG_MARKER.search(jpeg, scan, zeros)
    return in_scan and sequential and not zeros_are_flat


def _jpeg_segments(jpeg: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yield the kind, content and end of each segment, up to the first scan's data."""
    end, kind = 2, 0
    while kind != _SCAN and (found := _JPEG_SEGMENT.match(jpeg, end)):
        kind, end = found[1][0], found.start(2) + int.from_bytes(found[2])
        yield kind, jpeg[found.end() : end], end


def pixels_revision(encoded: bytes) -> int:
    """Give the part of `pixels_key` that sets apart files which a release decoded otherwise.

    The key also seeds an image's views, so a stored run resumes alike only while this stays.
    """
    if encoded.startswith(_READ_BY_TENSORFLOW):
        return int(_has_unusual_exif(encoded))
    header = header_of(encoded)
    if header and (header.marks_no_data or header.has_alpha):
        return 2
    return int(encoded.startswith(b"GIF8") or b"tiff:Orientation" in encoded)


def _has_unusual_exif(encoded: bytes) -> bool:
    """Tell whether the orientation is other than one SHORT, after the first EXIF marker."""
    with _opened(encoded) as image:
        block = image.info.get("exif", b"")
        kind, orientation = str(image.format), orientation_of(image)
    marker = _EXIF_MARKERS[kind]
    first = encoded.find(marker)
    if first < 0 or not block or isinstance(block, str):
        return first >= 0 or bool(block)
    block, found = block.removeprefix(b"Exif\0\0"), encoded[first + len(marker) : first + 99]
    if kind == "WEBP":
        found = found[4:].removeprefix(b"Exif\0\0")
    is_first = found.startswith(block[:64]) and block.startswith(tiff.STARTS)
    usual = {struct.pack(f"{order}2HIH", 274, 3, 1, orientation) for order in "<>"}
    return not (is_first and usual.issuperset(_ORIENTATION_ENTRY.findall(block)))
