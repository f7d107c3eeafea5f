"""Which bands serve as red, green and blue, and which values as black and white.

The choice is for TIFFs and 16-bit PNGs. Any other image is RGB already, and stays as it is.
Bands count from 1, and on through pages of one size. Without a range, a 16-bit photo keeps its
top 8 bits. A run remembers its bands for files with as many, and its range for those of one type.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dg_keras.data.dataset import DomainDataset, Example, Problem, Rendered, with_problems
from dg_keras.data.io import images, rasters, tiff
from dg_keras.data.io.tiff import header_of
from dg_keras.errors import UserError

WHOLE_RANGE = (0, 65535)
"""The range by which a user says that dark pictures are truly dark."""
_NEVER_DEEP = frozenset({".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp"})
_PNG_COLOUR_BANDS = {b"\x10\x00": 1, b"\x10\x02": 3, b"\x10\x04": 1, b"\x10\x06": 3}
"""The bands of a 16-bit PNG, by its header's bit depth and colour type."""


@dataclass(frozen=True)
class Banded(Rendered):
    """A file that is shown by a choice, or that only GDAL reads. No-data is white."""

    path: Path
    band_count: int
    value_type: str
    bands: tuple[int, ...]
    value_range: tuple[float, ...]
    is_range_given: bool = False  # False if a run remembers the range.

    def size(self) -> tuple[int, int]:
        return images.upright_size(self.path)

    def picture(self) -> Image.Image:
        self.size()  # Refuses what is too large.
        if header := header_of(self.path):
            tiff.require_extra(f"Reading {self.path}, a TIFF with {header},")
            with rasters.raster_at(self.path, self.bands, self.value_range) as raster:
                pixels, valid = raster.read((0, 0, *header.size))
            orientation = header.orientation
        else:
            values, valid, orientation = self._png_values()
            pixels = rasters.to_bytes(values, self.value_range) if self.value_range else values >> 8
            pixels = np.broadcast_to(pixels, (*valid.shape, 3)).astype(np.uint8)
        pixels[~valid] = 255
        return images.turned(Image.fromarray(pixels), orientation)

    def misfit(self) -> rasters.Misfit | None:
        """Give `black` or `white`, if its range leaves it nearly blank."""
        if not self.value_range or (self.is_range_given and self.value_range == WHOLE_RANGE):
            return None
        if header_of(self.path):
            with rasters.raster_at(self.path, self.bands, self.value_range) as raster:
                return raster.misfit()
        values, valid, _ = self._png_values()
        return rasters.misfit_of(values[valid], self.value_range)

    def _png_values(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Read the chosen bands, which pixels hold data, and the orientation."""
        values, orientation = _sixteen_bits(self.path)
        if max(self.bands, default=0) > self.band_count:
            raise UserError(f"There is no band {max(self.bands)} in {self.path}.")
        chosen = values[..., [n - 1 for n in self.bands] or list(range(self.band_count))]
        valid = np.asarray((values[..., self.band_count :] > 0).all(axis=-1))
        return chosen, valid, orientation


@dataclass(frozen=True)
class BandChoice:
    """The bands and range that a user gives for all files, or a run keeps for some kinds."""

    bands: tuple[int, ...] = ()
    value_range: tuple[float, ...] = ()
    bands_by_count: Mapping[int, Sequence[int]] = field(default_factory=dict)
    ranges_by_type: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def for_file(self, path: Path, band_count: int, value_type: str) -> Banded:
        bands = tuple(self.bands or self.bands_by_count.get(band_count, ()))
        value_range = tuple(self.value_range or self.ranges_by_type.get(value_type, ()))
        if value_type == "uint8":
            value_range = ()
        return Banded(path, band_count, value_type, bands, value_range, bool(self.value_range))

    def applied(self, source: Any) -> Any:
        """Make an image a `Banded`, if the choice changes it or only GDAL can read it."""
        path = source.path if isinstance(source, Banded) else source
        if not isinstance(path, Path) or (suffix := path.suffix.lower()) in _NEVER_DEEP:
            return source
        if suffix == ".png" and self == BandChoice():
            return path  # This spares opening each file of a large data set.
        if header := header_of(path):
            banded = self.for_file(path, header.band_count, header.value_type)
            needs_gdal = not images.pillow_reads(path, header) or tiff.has_no_data_beside(path)
        elif band_count := _deep_png_bands(path):
            banded, needs_gdal = self.for_file(path, band_count, "uint16"), False
        else:
            return path
        return banded if needs_gdal or banded.bands or banded.value_range else path

    def require_no_need(self, encoded: bytes) -> None:
        """Refuse an image in memory that would be shown otherwise if it were a file."""
        header = header_of(encoded)
        band_count = header.band_count if header else _deep_png_bands(encoded)
        chosen = self.for_file(Path(), band_count, header.value_type if header else "uint16")
        if band_count and (flags := as_flags(chosen.bands, chosen.value_range)):
            raise UserError(f"An image held in memory cannot be read with {flags}. Give its path.")

    def on_examples(self, examples: Iterable[Example]) -> list[Example]:
        pairs = ((example, self.applied(example.source)) for example in examples)
        return [e if source is e.source else replace(e, source=source) for e, source in pairs]

    def on_dataset(self, dataset: DomainDataset) -> DomainDataset:
        examples = self.on_examples(dataset.examples)
        unused = [Problem("warning", "", text) for text in self.unused(e.source for e in examples)]
        if examples == list(dataset.examples) and not unused:
            return dataset
        apart = {domain: self.on_examples(own) for domain, own in dataset.when_unseen.items()}
        return with_problems(replace(dataset, examples=examples, when_unseen=apart), unused)

    def unused(self, sources: Iterable[Any]) -> list[str]:
        """Warn of each flag that was given, and that none of `sources` took."""
        counts, types = choices_in_use(sources)
        flags = [("--bands", self.bands, counts), ("--value_range", self.value_range, types)]
        return [
            f"{flag} applies to none of the images. --bands is for TIFFs and 16-bit PNGs, and "
            "--value_range for those with more than 8 bits"
            for flag, given, used in flags
            if given and not used
        ]


def choices_in_use(sources: Iterable[Any]) -> tuple[dict[int, list[int]], dict[str, list[float]]]:
    """Give the `bands_by_count` and `ranges_by_type` of these sources, for a run to keep."""
    banded = [source for source in sources if isinstance(source, Banded)]
    return (
        {each.band_count: list(each.bands) for each in banded if each.bands},
        {each.value_type: list(each.value_range) for each in banded if each.value_range},
    )


def as_flags(bands: Sequence[int] = (), value_range: Sequence[float] = ()) -> str:
    """Write a choice as a user types it."""
    given = {"--bands": bands, "--value_range": value_range}
    typed = {flag: ",".join(f"{number:.10g}" for number in own) for flag, own in given.items()}
    return " ".join(f"{flag} {text}" for flag, text in typed.items() if text)


def _deep_png_bands(source: Path | bytes) -> int:
    with (
        suppress(OSError),
        io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
    ):
        start = file.read(26)
        return _PNG_COLOUR_BANDS.get(start[24:], 0) if start.startswith(b"\x89PNG") else 0
    return 0


def _sixteen_bits(path: Path) -> tuple[np.ndarray, int]:
    """Read a 16-bit PNG's `[height, width, bands]`, alpha last, and its orientation."""
    encoded = images.contents(path)
    images.verify(path, encoded)

    def unpacked(raw_mode: str) -> np.ndarray:
        with Image.open(io.BytesIO(encoded)) as image:
            image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
            return np.asarray(image, np.uint16)

    with Image.open(io.BytesIO(encoded)) as image:
        mode, orientation = str(image.tile[0].args), images.orientation_of(image)
    # With several bands, Pillow keeps only the high byte. Swapping the byte order gives the low.
    if mode.startswith("RGB"):
        return unpacked(mode) << 8 | unpacked(mode.replace("16B", "16L")), orientation
    if mode.startswith("LA"):
        halves = unpacked("RGBA")
        return halves[..., 0::2] << 8 | halves[..., 1::2], orientation
    return unpacked(mode)[..., None], orientation
