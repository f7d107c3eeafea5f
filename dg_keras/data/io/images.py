"""Image files, judged by their content. `decoding` turns the bytes read here into pixels.

`picture` gives the same pixels without TensorFlow, for people to look at.
"""

import hashlib
import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin

from dg_keras.data.dataset import Rendered, file_of
from dg_keras.data.io import perceptual_hashes, rasters, tiff
from dg_keras.data.io.tiff import STARTS, header_of
from dg_keras.errors import UserError

# SEAM Damage in a JPEG that Pillow passes over in silence.


JPEG_START, END = b"\xff\xd8\xff", b"\xff\xd9"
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


MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 1 << 30
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
HEIC_ADVICE = (
    "is in Apple's HEIC format, which cannot be read. Convert such files to JPEG, as with "
    "ImageMagick's `magick mogrify -format jpg *.heic`, and move the originals away"
)
_READ_BY_TENSORFLOW = (JPEG_START, b"\x89PNG", b"RIFF")
_DAMAGE = (OSError, ValueError, SyntaxError, LookupError, TypeError, ArithmeticError, struct.error)
"""What Pillow raises for a damaged file."""
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_EXIF_MARKERS = {"JPEG": b"Exif\0\0", "MPO": b"Exif\0\0", "PNG": b"eXIf", "WEBP": b"EXIF"}
_ORIENTATION_ENTRY = re.compile(
    rb"\x01\x12\0[\x01-\x10]\0\0\0...|\x12\x01[\x01-\x10]\0.\0\0\0..", re.DOTALL
)

Flaw = Literal["unended", "corrupt", "overlong", "dim", "narrow", "black", "white", "translucent"]


@dataclass(frozen=True, slots=True)
class CheckedFile:
    """An image file that must still hold the bytes that were checked, whenever it is read."""

    path: Path | Rendered
    digest: str


Source = Path | bytes | CheckedFile | Rendered


class DataChanged(UserError):
    """Unlike a broken image, never to be skipped: what was computed so far may be of other data."""


def read_bytes(source: Source) -> bytes:
    """The image in an encoding that `decoding` reads; other formats become PNG, losslessly."""
    encoded = contents(source)
    if encoded.startswith(_READ_BY_TENSORFLOW):
        return _whole(source, encoded)
    png = io.BytesIO()
    with _opened(source, encoded) as image:
        _upright(source, image, encoded).save(png, "PNG", compress_level=0)
    return png.getvalue()


def upright_size(source: Source, encoded: bytes | None = None) -> tuple[int, int]:
    """Width and height as a viewer shows the image, from its header alone."""
    unchecked = source.path if isinstance(source, CheckedFile) else source
    if isinstance(unchecked, Rendered):
        return unchecked.size()
    header = header_of(source) if isinstance(source, Path) else None
    if (
        isinstance(source, Path)
        and header
        and not (header.is_photographic and pillow_knows(source))
    ):
        if is_too_large(source, header.size):
            raise _too_large(source)
        return header.upright_size
    with _opened(source, encoded) as image:
        sideways = orientation_of(image) in (5, 6, 7, 8)
        return (image.height, image.width) if sideways else image.size


def picture(source: Source, longest_side: int | None = None) -> Image.Image:
    """The upright RGB pixels that a network is given, with no metadata. It is never enlarged."""
    encoded = _whole(source, contents(source))
    with _opened(source, encoded) as image:
        return _upright(source, image, encoded, longest_side)


def _upright(
    source: Source, image: Image.Image, encoded: bytes, longest_side: int | None = None
) -> Image.Image:
    orientation, scale = orientation_of(image), (longest_side or MAX_PIXELS) / max(image.size)
    width, height = (max(1, round(side * min(scale, 1))) for side in image.size)
    image.draft("RGB", (width, height))  # A large JPEG then decodes far quicker.
    shown = _on_white(_in_bytes(source, image, encoded)).resize((width, height))
    shown.info.clear()
    return turned(shown, orientation)


def turned(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def is_too_large(path: Path, size: tuple[int, int]) -> bool:
    """To be decoded whole."""
    return size[0] * size[1] > MAX_PIXELS or path.stat().st_size > MAX_FILE_BYTES


def pillow_knows(path: Path) -> bool:
    """Whether a TIFF's kind of pixel is one of a photo's, at whatever size."""
    try:
        with TiffImagePlugin.TiffImageFile(path) as image:
            return image.mode not in ("I", "F")
    except _DAMAGE:
        return False


def orientation_of(image: Image.Image) -> int:
    # Not `getexif`, which decodes a whole PNG. Pillow turns a TIFF upright by itself.
    exif = Image.Exif()
    with suppress(*_DAMAGE):  # A damaged block gives no orientation.
        exif.load(image.info.get("exif", b""))
        if (stated := exif.get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return round(float(stated))
    return 1


def _in_bytes(source: Source, image: Image.Image, encoded: bytes) -> Image.Image:
    """The image in 8 bits, with as its transparency what its windows would take for no-data."""
    if image.mode.startswith("I;16"):
        values, key = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray((values >> 8).astype(np.uint8))
        if key is not None:
            image.putalpha(Image.fromarray(values != key))
    if not (header := header_of(encoded)):
        return image
    if header.marks_no_data:
        tiff.require_extra(f"Reading {name_of(source)}, which marks pixels as no-data,")
        valid = Image.fromarray(rasters.valid_pixels(encoded, header))
        opaque = turned(valid, header.orientation)
    elif image.mode in ("RGBA", "LA"):
        is_mask = rasters.is_mask(alpha := np.asarray(image.getchannel("A")))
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


def verify(source: Source, encoded: bytes | None = None) -> Image.Image:
    """Decode the whole image, to find damage that the header does not show. Give a thumbnail."""
    encoded = _whole(source, contents(source) if encoded is None else encoded)
    with _opened(source, encoded) as image:
        orientation = orientation_of(image)
        image.load()
        shown = _on_white(_in_bytes(source, image, encoded))
        small = shown.resize(
            (perceptual_hashes.SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=3
        )
        small.info.clear()
    with _opened(source, encoded) as image:
        image.verify()  # Pillow decodes past a PNG's bad checksum; TensorFlow does not.
    return turned(small, orientation)


def flaw_of(source: Source, encoded: bytes) -> Flaw | None:
    """What is doubtful in an image that can be decoded, apart from its range of values."""
    if encoded.startswith(JPEG_START):
        with _opened(source, encoded):  # Refuses what is too large.
            damage = damage_of(_whole(source, encoded))
        return damage or ("unended" if lacks_end(encoded) else None)
    if header := header_of(encoded):
        with _opened(source, encoded) as image:
            is_aerial = header.has_geo_tags and (image.mode, header.value_type) == ("RGBA", "uint8")
            if image.mode in ("RGBA", "LA") and not is_aerial:
                return None if rasters.is_mask(np.asarray(image.getchannel("A"))) else "translucent"
    return None


def bits_used(source: Source, encoded: bytes) -> int:
    """The bits, 8, 10, 12, 14 or 16, that a 16-bit image's values need; 0 for any other image."""
    if encoded.startswith(JPEG_START):
        return 0
    with _opened(source, encoded) as image:
        # Of 16-bit colour, Pillow keeps the top 8 bits, and says so only in how it will unpack.
        is_deep = any(re.search("[ABKXa];16[BLN]", str(tile.args)) for tile in image.tile)
        if not (is_deep or image.mode.startswith("I;16")):
            return 0
        pixels = np.asarray(_in_bytes(source, image, encoded).convert("RGBA"))
    top = int(pixels[..., :3].max(where=pixels[..., 3:] > 0, initial=0)).bit_length()
    return 8 + top + top % 2


def is_narrow(source: Source, encoded: bytes, bits: int) -> bool:
    """Whether a deep grey image keeps to a sixteenth of its `bits`, as a thermal camera's does."""
    with _opened(source, encoded) as image:
        return image.mode.startswith("I;16") and 16 < int(np.ptp(np.asarray(image))) < 2**bits / 16


def pixels_revision(encoded: bytes) -> int:
    """Above 0 for a kind of file that an earlier version decoded otherwise.

    It spares raising `preprocessing.VERSION`, which has every image's features computed again.
    """
    if encoded.startswith(_READ_BY_TENSORFLOW):
        return int(_has_unusual_exif(encoded))
    header = header_of(encoded)
    if header and (header.marks_no_data or header.has_alpha):
        return 2
    return int(encoded.startswith(b"GIF8") or b"tiff:Orientation" in encoded)


def _has_unusual_exif(encoded: bytes) -> bool:
    """Whether the orientation is other than one SHORT, after the first bytes that spell EXIF."""
    with _opened(encoded) as image:
        block = image.info.get("exif", b"")
        kind, orientation = str(image.format), orientation_of(image)
    first = encoded.find(marker := _EXIF_MARKERS[kind])
    if first < 0 or not block or isinstance(block, str):
        return first >= 0 or bool(block)
    block, found = block.removeprefix(b"Exif\0\0"), encoded[first + len(marker) : first + 99]
    if kind == "WEBP":
        found = found[4:].removeprefix(b"Exif\0\0")
    is_first = found.startswith(block[:64]) and block.startswith(STARTS)
    usual = {struct.pack(f"{order}2HIH", 274, 3, 1, orientation) for order in "<>"}
    return not (is_first and usual.issuperset(_ORIENTATION_ENTRY.findall(block)))


def digest(source: Source) -> str:
    return hashlib.sha256(contents(source)).hexdigest()


def _whole(source: Source, encoded: bytes) -> bytes:
    if not encoded.startswith(JPEG_START) or not lacks_end(encoded):
        return encoded
    with _opened(source, encoded):  # Refuses what is too large, before it is decoded.
        return with_end(encoded)


def name_of(source: Source) -> str:
    if isinstance(source, bytes):
        return "(held in memory)"
    return str(file_of(source.path if isinstance(source, CheckedFile) else source))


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
    with _naming(source):
        _check_file_size(source)
        return source.read_bytes()


@contextmanager
def _opened(source: Source, encoded: bytes | None = None) -> Iterator[ImageFile.ImageFile]:
    """`encoded` is the source's contents, where they have been read already."""
    with _naming(source):
        file: Path | io.BytesIO
        if encoded is None and isinstance(source, Path):
            _check_file_size(file := source)
        else:
            file = io.BytesIO(contents(source) if encoded is None else encoded)
        header = header_of(file if isinstance(file, Path) else file.getvalue())
        if header and (header.band_count > 4 or header.pages[1:]):
            _refuse_sound_tiff(source)  # Pillow would log an error, or take some of the bands.
        with Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode in ("I", "F"):
                _refuse_sound_tiff(source)
                raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
            image.info.pop("xmp", None)  # Pillow would obey its rotation, as viewers do not.
            yield image


def _is_heic(source: Source) -> bool:
    head = contents(source)[:40]
    return head[4:8] == b"ftyp" and any(brand in head for brand in _HEIC_BRANDS)


def _check_file_size(path: Path) -> None:
    if path.stat().st_size > MAX_FILE_BYTES:
        if header_of(path):
            raise _too_large(path)
        raise ValueError(f"the file is over the limit of {MAX_FILE_BYTES:,} bytes")


def _too_large(source: Source) -> UserError:
    fact = f"Image {name_of(source)} is over the limit of {MAX_PIXELS:,} pixels"
    if not (isinstance(source, Path) and header_of(source)):
        return UserError(fact)
    return UserError(
        f"{fact} or {MAX_FILE_BYTES:,} bytes. With a detector, `predict` and `assess` read such "
        "a TIFF by windows. For anything else, cut it up, as with `gdal_retile`"
    )


def _refuse_sound_tiff(source: Source) -> None:
    """Files in a folder or a data set never come here: `bands` has them read by GDAL."""
    if header := header_of(contents(source)):
        raise UserError(
            f"The image {name_of(source)} is a TIFF with {header}, which is read only from a file "
            "named .tif, and may need --bands and --value_range."
        ) from None


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    name = name_of(source)
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"Missing image: {name}") from None
    except Image.UnidentifiedImageError:
        if _is_heic(source):
            raise UserError(f"The image {name} {HEIC_ADVICE}.") from None
        _refuse_sound_tiff(source)
        raise UserError(f"Broken image {name}: not one of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise _too_large(source) from None
    except _DAMAGE as error:
        raise UserError(f"Broken image {name}: {error}") from None
