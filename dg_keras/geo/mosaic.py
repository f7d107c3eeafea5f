"""A TIFF that is read in overlapping windows, at the scale that a model was trained at.

`predict` counts the whole `Mosaic`. `assess` takes each window as an image, a `Patch`.
"""

import math
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NoReturn

import numpy as np
from PIL import Image

from dg_keras.data.dataset import Rendered
from dg_keras.data.io.georeferencing import Ground
from dg_keras.data.io.rasters import Frame, Raster, raster_at
from dg_keras.data.prediction import Scale
from dg_keras.errors import UserError
from dg_keras.geo.ground import format_length
from dg_keras.progress import progress_bar

PATCH_NAME = re.compile(r"\.tiff?/x\d+_y\d+\.png$", re.IGNORECASE)
SPANS = (16, 8192)  # The fewest and the most of a mosaic's pixels across a window.
COARSE = 2
"""The scale above which a mosaic has too little detail for its count to be trusted."""
_NO_DATA_COLOUR = (124, 116, 104)  # A canvas's padding, which a detector has learnt to be nothing.
_OVERVIEW_SIDE = 4096


@dataclass(frozen=True)
class WindowSize:
    """The size of the window that a model takes in."""

    side: int  # In the network's pixels.
    span: int  # The side in the training images' pixels.
    overlap: int  # The fewest training pixels that neighbouring windows share.
    pixel_size: float | None  # The metres of ground that a training pixel covers, if known.

    def windows(self, size: tuple[int, int], scale: float, stretch: float = 1) -> "Windows":
        """Cover an image with windows at a scale. `stretch` makes them wider, and less tall."""
        span = self.span / scale
        spans = max(round(span * stretch), 1), max(round(span / stretch), 1)
        return Windows(size, spans, self.overlap / self.span)


@dataclass(frozen=True)
class Windows:
    """Windows spread evenly over an image. Each pair is across and down, in its pixels."""

    size: tuple[int, int]
    spans: tuple[int, int]
    overlap: float  # The share of its span that a window has in common with the next.

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self._ends[1]), len(self._ends[0])

    def frame(self, row: int, column: int) -> Frame:
        (left, right), (top, bottom) = self._ends[0][column].tolist(), self._ends[1][row].tolist()
        return left, top, right, bottom

    def frame_around(self, spot: tuple[float, float]) -> Frame:
        """Give a window, off the grid, around a place in shares of the width and height."""
        sides = np.minimum(self.spans, self.size)
        start = np.clip(np.multiply(spot, self.size) - sides / 2, 0, self.size - sides).astype(int)
        (left, top), (right, bottom) = start.tolist(), (start + sides).tolist()
        return left, top, right, bottom

    def frames(self, rows: range, columns: range) -> np.ndarray:
        return np.array([[self.frame(row, column) for column in columns] for row in rows])

    def cell(self, row: int, column: int) -> Frame:
        """Give a window less half of each overlap. The cells divide the mosaic among them."""
        left, right = self._cuts[0][column : column + 2].tolist()
        top, bottom = self._cuts[1][row : row + 2].tolist()
        return left, top, right, bottom

    def cell_within(self, row: int, column: int) -> tuple[slice, slice]:
        """Give a cell's rows and columns among the window's own."""
        cell, frame = self.cell(row, column), self.frame(row, column)
        left, top, right, bottom = np.subtract(cell, frame[:2] * 2).tolist()
        return slice(top, bottom), slice(left, right)

    def cells_of(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the row and the column of the cell in which each box has its centre."""
        columns, rows = (
            np.searchsorted(cuts[1:-1], positions, side="right")
            for cuts, positions in zip(self._cuts, centres_of(boxes).T, strict=True)
        )
        return rows, columns

    def shown(self, pixels: np.ndarray, side: int) -> Image.Image:
        """Resize pixels by the factors that make a whole window `side` square."""
        width, height = (
            max(round(length * side / span), 1)
            for length, span in zip(pixels.shape[1::-1], self.spans, strict=True)
        )
        return Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)

    @cached_property
    def _ends(self) -> list[np.ndarray]:
        ends = []
        for length, span in zip(self.size, self.spans, strict=True):
            travel = max(length - span, 0)
            moves = math.ceil(travel / (span - round(span * self.overlap)))
            starts = np.arange(moves + 1) * travel // max(moves, 1)
            ends.append(np.column_stack([starts, starts + min(span, length)]))
        return ends

    @cached_property
    def _cuts(self) -> list[np.ndarray]:
        return [np.r_[0, (ends[1:, 0] + ends[:-1, 1]) // 2, ends[-1, 1]] for ends in self._ends]


def centres_of(boxes: np.ndarray) -> np.ndarray:
    return boxes.astype(float).reshape(-1, 2, 2).mean(axis=1)


@dataclass(frozen=True, eq=False)
class Mosaic(Rendered):
    """A TIFF that is read window by window, because of its size or its scale."""

    path: Path
    stored_size: tuple[int, int]
    bands: tuple[int, ...]
    value_range: tuple[float, ...]
    window_size: WindowSize
    known_scale: Scale | None  # It outranks the pixel size.
    ground: Ground | None = field(repr=False)

    def size(self) -> tuple[int, int]:
        return self.stored_size

    def raster(self) -> AbstractContextManager[Raster]:
        return raster_at(self.path, self.bands, self.value_range)

    @property
    def pixel_size(self) -> float | None:
        return math.sqrt(self.ground.pixel_area) if self.ground else None

    @property
    def has_scale(self) -> bool:
        return bool(self.known_scale or (self.ground and self.window_size.pixel_size))

    @property
    def scale(self) -> Scale:
        """The scale that makes the mosaic's objects as large as those of training."""
        if self.known_scale:
            return self.known_scale
        ours, theirs = self.pixel_size, self.window_size.pixel_size
        if ours and theirs:
            return Scale(ours / theirs, "pixel size")
        cause = "It has no usable CRS, so the size of its pixels is not known. Give"
        if ours:
            cause = (
                f"Its pixels cover {format_length(ours)} of ground, but those of training "
                "are not known. Give --training_pixel_size in metres; or"
            )
        raise UserError(
            f"The scale of {self.path} is unknown, and at a wrong one the count is wrong. {cause} "
            "--scale: an object's width in pixels in the training images, over its width here."
        )

    @cached_property
    def windows(self) -> Windows:
        windows = self.windows_at(self.scale.factor)
        if not SPANS[0] <= min(windows.spans) <= max(windows.spans) <= SPANS[1]:
            raise UserError(
                f"{self.path} would be read {self.on_scale()} A window would then be "
                f"{windows.spans[0]:,} of its pixels wide, and must be from {SPANS[0]} to "
                f"{SPANS[1]:,}. See that --training_pixel_size is in metres, or give another "
                "--scale."
            )
        return windows

    def windows_at(self, factor: float) -> Windows:
        """Give the windows at a scale. They are square on the ground, even if pixels are not."""
        across, down = self.ground.pixel_sides if self.ground else (1, 1)
        return self.window_size.windows(self.stored_size, factor, math.sqrt(down / across))

    def on_scale(self) -> str:
        """Say which scale is used, and why, as the end of a sentence."""
        ours, theirs = self.pixel_size, self.window_size.pixel_size
        if self.known_scale or not (ours and theirs):
            return self.scale.in_words()
        text = (
            f"at scale {self.scale.factor:.3g}. Its pixels cover {format_length(ours)} of ground, "
            f"and those of training {format_length(theirs)}."
        )
        if self.scale.factor > COARSE:
            text += " Enlarging adds no detail, so expect missed objects."
        return text

    def picture(self) -> Image.Image:
        """Make an overview of the whole, which is reduced if the mosaic is large."""
        width, height = self.stored_size
        step = math.ceil(max(width, height) / _OVERVIEW_SIDE)
        overview = Image.new("RGB", (math.ceil(width / step), math.ceil(height / step)))
        side = step * math.ceil(512 / step)
        with self.raster() as raster:
            for top, left in product(range(0, height, side), range(0, width, side)):
                frame = left, top, min(left + side, width), min(top + side, height)
                pixels, valid = raster.read(frame)
                pixels[~valid] = 255
                overview.paste(Image.fromarray(pixels).reduce(step), (left // step, top // step))
        return overview

    def border_at(
        self, raster: Raster, place: tuple[int, ...], pixels: np.ndarray, valid: np.ndarray
    ) -> str | None:
        """Say what to do, if a window is all of one black or white that is not marked as no-data.

        `pixels` and `valid` are of any part of the window.
        """
        shown = pixels if valid.all() else pixels[valid]
        if shown.any() and shown.min() < 255:
            return None
        if (value := raster.unmarked_value(self.windows.frame(*place))) is None:
            return None
        return (
            f"Whole windows of it are {'white' if shown.any() else 'black'}, and count as ground "
            f"with no objects. If that is a border, say so: `gdal_edit -a_nodata {value!r} "
            f"{self.path.name}`. If it is ground, add a mask: `gdalwarp -dstalpha`."
        )

    def patches(self, name: str) -> dict[str, "Patch"]:
        """Find the windows that hold any data, and name each by its place."""
        windows, found = self.windows, {}
        places = np.ndindex(windows.shape)
        bar = progress_bar("Scanning", "window", places, total=math.prod(windows.shape), delay=2)
        with self.raster() as raster:
            for place in bar:
                cell = windows.cell(*place)
                pixels, valid = raster.read(cell)
                if not valid.any():
                    continue
                if self.ground and (border := self.border_at(raster, place, pixels, valid)):
                    raise UserError(f"The area of {name} would be wrong. {border}")
                patch = Patch(self, name, place, filled=int(valid.sum()))
                found[f"{name}/x{cell[0]}_y{cell[1]}.png"] = patch
        if not found:
            raise UserError(f"{self.path} holds nothing but no-data.")
        return found


@dataclass(frozen=True, eq=False)
class Patch(Rendered):
    """A window of a mosaic, at the scale of training. Its objects are those of its cell."""

    mosaic: Mosaic
    mosaic_name: str
    place: tuple[int, int]
    filled: int  # The number of pixels in its cell that hold data.
    encoding = ("PNG", {"compress_level": 1})

    @property
    def path(self) -> Path:  # type: ignore[override]
        return self.mosaic.path

    @property
    def area(self) -> float | None:
        """The square metres of ground that the patch's cell has data for."""
        return self.filled * self.mosaic.ground.pixel_area if self.mosaic.ground else None

    def size(self) -> tuple[int, int]:
        return self.picture().size

    def picture(self) -> Image.Image:
        with self.mosaic.raster() as raster:
            pixels, valid = raster.read(self.mosaic.windows.frame(*self.place))
        pixels[~valid] = _NO_DATA_COLOUR
        return self.mosaic.windows.shown(pixels, self.mosaic.window_size.span)


@dataclass(frozen=True)
class UnusableMosaic(Rendered):
    """A mosaic that cannot be used. Like a broken photo, it stops none of the other images."""

    path: Path
    fault: str

    def size(self) -> NoReturn:
        raise UserError(self.fault)

    def picture(self) -> NoReturn:
        raise UserError(self.fault)


def filled_with_copies(pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Fill no-data with shifted copies of the data, in pieces as large as will fit.

    A detector's scores depend on all of a window, so beside a flat colour it finds fewer objects.
    """
    if valid.all():
        return pixels
    pixels, valid = pixels.copy(), valid.copy()
    # Each shift is half the last, so together they take any pixel to any place.
    for power in reversed(range(max(valid.shape).bit_length())):
        for axis in (0, 1):
            gained = np.roll(valid, 1 << power, axis) & ~valid
            if gained.any():
                np.copyto(pixels, np.roll(pixels, 1 << power, axis), where=gained[..., None])
                valid |= gained
        if valid.all():
            break
    return pixels
