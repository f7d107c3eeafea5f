"""Reading any part of any TIFF as 8-bit RGB, with its no-data. It needs the extra geo."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dg_keras.data.io import tiff
from dg_keras.data.io.tiff import TiffHeader, header_of
from dg_keras.errors import UserError, counted

Frame = tuple[int, int, int, int]  # `x1 y1 x2 y2` in a file's pixels.
NEEDS_A_CHOICE = "is sound, but does not say how to show it."
_MOST_CACHE_BYTES = 512 << 20
_PIXELS_AT_ONCE = 1 << 20
_COLOURS = ("red", "green", "blue")
_SAMPLE_SIDE, _SAMPLES_ACROSS = 32, 6
_NEARLY_BLACK = 16
_MOST_OVER_THE_RANGE = 0.75
Misfit = Literal["black", "white"]


def to_bytes(values: np.ndarray, value_range: Sequence[float]) -> np.ndarray:
    """Scale values to 8 bits, so that the range's ends become 0 and 255."""
    low, high = value_range
    with np.errstate(over="ignore", invalid="ignore"):  # No-data is often the lowest float.
        scaled = (values.astype(np.float32) - low) * (255 / (high - low))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def misfit_of(values: np.ndarray, value_range: Sequence[float]) -> Misfit | None:
    """Give `black` or `white`, if a range such as another camera's leaves values nearly blank."""
    values = values[values != 0]  # Zeros may be an unmarked border.
    if not values.size:
        return None
    over = values > value_range[1]
    if values.dtype.kind in "iu":  # The type's highest number may be a border too.
        over = over[values != np.iinfo(values.dtype).max]
    if over.size and over.mean() > _MOST_OVER_THE_RANGE:
        return "white"
    return "black" if to_bytes(values, value_range).max() <= _NEARLY_BLACK else None


def is_mask(band: np.ndarray) -> bool:
    """Tell whether a band that is marked as alpha holds transparency, and no measurement.

    GDAL marks any fourth band so, near-infrared too. Where a mask is not clear it is mostly full.
    """
    shown = band[band != 0]
    return not shown.size or bool((shown == shown.max()).mean() >= 0.5)


@contextmanager
def raster_at(path: Path, bands: Sequence[int], value_range: Sequence[float]) -> Iterator["Raster"]:
    """Open a TIFF. Raise a `UserError` if neither it nor the caller settles bands and range."""
    with ExitStack() as stack:
        raster = Raster(stack, path, bands, value_range)
        raster.require_choice()
        yield raster


def valid_pixels(encoded: bytes, header: TiffHeader) -> np.ndarray:
    """Mark the pixels of a TIFF that hold data, by the rule that holds for its windows."""
    import rasterio

    with rasterio.MemoryFile(encoded) as file, ExitStack() as stack:
        strips = Raster(stack, Path(file.name), header=header).strips((0, 0, *header.size))
        return np.vstack([valid for _, _, valid in strips])


class Raster:
    """A TIFF that is open until `stack` closes, with what each of its bands means.

    Without `bands` or a `value_range`, it shows the colours and the range that the file implies.
    """

    def __init__(
        self,
        stack: ExitStack,
        path: Path,
        bands: Sequence[int] = (),
        value_range: Sequence[float] = (),
        header: TiffHeader | None = None,
    ) -> None:
        header = header or header_of(path)
        self.path, self._range, self._mask = path, tuple(value_range), None
        numbers = header.pages if header else [0]
        self._pages = [stack.enter_context(tiff.open_pixels(path, page)) for page in numbers]
        self._dataset = self._pages[0]
        if masks := [file for file in tiff.sidecars(path) if file.suffix.lower() == ".msk"]:
            self._mask = stack.enter_context(tiff.open_pixels(masks[0]))
            if self._mask.shape != self._dataset.shape:
                raise UserError(f"{masks[0]} is the mask of {path.name}, but has another size.")
        with tiff.open_metadata(path) as stated, tiff.reading(path):
            self._interpret(stated, bands, is_map=bool(header and header.has_geo_tags))

    def _interpret(self, stated: Any, bands: Sequence[int], is_map: bool) -> None:
        """Find the colours and the masks. `stated` is the first page with what sidecars add."""
        path, pages, dataset = self.path, self._pages, self._dataset
        self._no_data, self._names = stated.nodata, stated.descriptions
        self._type = dataset.dtypes[0]
        if "complex" in self._type:
            raise UserError(f"{path} holds complex numbers, which make no picture.")
        roles = dict(enumerate([role.name for role in stated.colorinterp] * len(pages), start=1))
        if max(bands, default=0) > len(roles):
            has = counted(len(roles), "band")
            raise UserError(f"There is no band {max(bands)} in {path}, which has {has}.")
        marked = [n for n in dataset.indexes if roles[n] == "alpha" and n not in bands]
        samples = {
            n: np.concatenate([self._bands_in(frame, [n]).ravel() for frame in self._squares()])
            for n in marked
        }
        self._alphas = [n for n in marked if is_mask(samples[n])]
        self._blended = [n for n in self._alphas if not is_map and samples[n].max() == 255]
        self._roles = {n: role for n, role in roles.items() if n not in self._alphas}
        flags = {flag.name for flag in dataset.mask_flag_enums[0]}
        self._has_mask = "per_dataset" in flags and "alpha" not in flags
        self._bands = list(bands) or self._stated_bands(is_map)
        self._palette = None
        bits = dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS")
        if roles[1] == "palette" and len(pages) == 1:
            self._bands, self._palette = [1], np.zeros((1 << 16, 4), np.uint8)
            colours = stated.colormap(1)
            self._palette[list(colours)] = list(colours.values())
        elif self._type == "uint8" or (bits and self._type == "uint16" and not self._range):
            self._range = (0, 2 ** int(bits or 8) - 1)
            if dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") and self._type == "uint8":
                self._range = self._range[::-1]

    def read(self, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        """Read a frame as uint8 `[height, width, 3]`, and mark the pixels that hold data."""
        left, top, right, bottom = frame
        pixels = np.zeros((bottom - top, right - left, 3), np.uint8)
        valid = np.zeros(pixels.shape[:2], bool)
        for strip, values, own in self.strips(frame):
            rows = slice(strip[1] - top, strip[3] - top)
            valid[rows] = own
            if own.any():
                pixels[rows] = self._coloured(values, strip)
        return pixels, valid

    def strips(self, frame: Frame) -> Iterator[tuple[Frame, np.ndarray, np.ndarray]]:
        """Yield a frame in parts of a bounded size, with their values and where they hold data."""
        left, top, right, bottom = frame
        step = max(_PIXELS_AT_ONCE // (right - left), 1)
        for row in range(top, bottom, step):
            strip = left, row, right, min(row + step, bottom)
            with tiff.reading(self.path, self._cache_bytes(frame)):
                values, valid = self._values(strip)
            yield strip, values, valid

    def unmarked_value(self, frame: Frame) -> float | None:
        """Give the one value that fills a frame, if no mask says that it is ground."""
        if self._alphas or self._has_mask or self._mask:
            return None
        values = np.concatenate([found[:, own].ravel() for _, found, own in self.strips(frame)])
        return values[0].item() if values.min() == values.max() else None

    def misfit(self) -> Misfit | None:
        """Give `black` or `white`, if the range leaves the whole file nearly blank."""
        if self._type == "uint8" or self._palette is not None:
            return None
        if (found := misfit_of(self._sample(), self._range)) != "black":
            return found
        # A sample may miss a few bright objects on a dark ground.
        whole = self.strips((0, 0, self._dataset.width, self._dataset.height))
        parts = (values[:, valid] for _, values, valid in whole)
        is_lit = any((to_bytes(part, self._range) > _NEARLY_BLACK).any() for part in parts)
        return None if is_lit else found

    def require_fitting_range(self) -> None:
        """Refuse a blank picture, in which a detector would count nothing."""
        if misfit := self.misfit():
            raise UserError(
                f"{self.path.name} is nearly all {misfit} in the range {self._range[0]:.10g} to "
                f"{self._range[1]:.10g}, so its count would be wrong. Its values are "
                f"{self._describe_values()}: give another --value_range."
            )

    def require_choice(self) -> None:
        """Ask for the bands and the range that the file leaves open."""
        requests = []
        if not self._bands:
            names = dict(enumerate(self._names, start=1))
            has = f"{len(self._roles)} bands"
            if len(self._pages) > 1:
                has += f" in {len(self._pages)} pages"
            if named := ", ".join(f"{n} {names[n]}" for n in self._roles if names.get(n)):
                has += f" ({named})"
            requests.append(
                f"It has {has}: give those for red, green and blue, as in --bands 3,2,1; or one "
                "for grey."
            )
        if not self._range and self._palette is None:
            requests.append(
                f"Its values are {self._describe_values()}: give those for black and "
                f"white, as in --value_range 0,{1 if 'float' in self._type else 10000}."
            )
        if requests:
            raise UserError(" ".join([f"{self.path} {NEEDS_A_CHOICE}", *requests]))

    def _bands_in(self, frame: Frame, bands: Sequence[int]) -> np.ndarray:
        window = frame[1::2], frame[0::2]
        if len(self._pages) == 1:
            return self._dataset.read(bands, window=window)
        places = (divmod(number - 1, self._dataset.count) for number in bands)
        return np.stack([self._pages[page].read(at + 1, window=window) for page, at in places])

    def _values(self, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
        window, bands = (frame[1::2], frame[0::2]), self._bands or list(self._roles)
        values, alphas = np.split(self._bands_in(frame, bands + self._alphas), [len(bands)])
        valid = np.asarray((alphas > 0).all(axis=0))
        if self._mask:
            valid &= self._mask.read(1, window=window) > 0
        if self._has_mask:
            valid &= self._dataset.read_masks(1, window=window) > 0
        if values.dtype.kind == "f":
            valid &= np.isfinite(values).all(axis=0)
        if self._no_data is not None:
            with np.errstate(over="ignore"):
                absent = values == self._no_data
            # One band of a real colour is often at an end of its range.
            is_colour = self._type == "uint16" and tuple(self._roles.values()) == _COLOURS
            in_all = is_colour or self._type == "uint8"
            valid &= ~(absent.all(axis=0) if in_all else absent.any(axis=0))
        if self._palette is not None:
            valid &= self._palette[values[0], 3] > 0
        return values, valid

    def _coloured(self, values: np.ndarray, frame: Frame) -> np.ndarray:
        if self._palette is not None:
            return self._palette[values[0], :3]
        if self._type != "uint8" or self._range != (0, 255):
            values = to_bytes(values, self._range)
        elif self._blended:  # What is no map lies on white, as a photo does.
            with tiff.reading(self.path, self._cache_bytes(frame)):
                opacity = self._bands_in(frame, self._blended[:1]) / np.float32(255)
            values = (255 - (255 - values) * opacity).round().astype(np.uint8)
        return np.moveaxis(values, 0, -1)

    def _cache_bytes(self, frame: Frame) -> int:
        """Count the bytes of the blocks under a frame, which GDAL should keep decoded."""
        dataset, (rows, columns) = self._dataset, self._dataset.block_shapes[0]
        width = min(frame[2] - frame[0] + 2 * columns, max(dataset.width, columns))
        depth = len(self._pages) * dataset.count * np.dtype(self._type).itemsize + self._has_mask
        return min(int(1.2 * width * (frame[3] - frame[1] + 2 * rows) * depth), _MOST_CACHE_BYTES)

    def _stated_bands(self, is_map: bool) -> list[int]:
        """Give the bands to show, or none if the file leaves that in doubt."""
        if len(self._roles) == 1:
            return list(self._roles)
        by_role = {role: number for number, role in self._roles.items()}
        # Multispectral files are often marked as RGB, whatever their first three bands are. And
        # only in a map can a graded band that is marked as alpha be no transparency.
        is_aerial = self._type == "uint8" and (is_map or "alpha" not in by_role)
        is_plain = len(self._roles) == 3 or (len(self._roles) == 4 and is_aerial)
        return [by_role[c] for c in _COLOURS] if is_plain and by_role.keys() >= {*_COLOURS} else []

    def _squares(self) -> Iterator[Frame]:
        """Yield small frames from all over the file."""
        height, width = self._dataset.shape
        tops, lefts = (
            range(0, length, max(math.ceil(length / _SAMPLES_ACROSS), _SAMPLE_SIDE))
            for length in (height, width)
        )
        for top, left in product(tops, lefts):
            yield left, top, min(left + _SAMPLE_SIDE, width), min(top + _SAMPLE_SIDE, height)

    def _sample(self) -> np.ndarray:
        """Read the values that hold data in `_squares`."""
        with tiff.reading(self.path):
            found = map(self._values, self._squares())
            return np.concatenate([values[:, valid].ravel() for values, valid in found])

    def _describe_values(self) -> str:
        sample = self._sample()
        if not sample.size:
            return self._type
        low, high = np.percentile(sample, [1, 99])
        return f"{self._type}, in a sample mostly from {low:.5g} to {high:.5g}"
