"""The overlapping windows that cover a mosaic, at the scale that a model was trained at."""

import math
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import numpy as np
from PIL import Image

from dg_keras.data.dataset import Rendered
from dg_keras.data.io.rasters import Frame, Raster, raster_at
from dg_keras.errors import UserError
from dg_keras.geo import ground as pixel_sizes
from dg_keras.geo.ground import Ground
from dg_keras.progress import progress_bar


@dataclass(frozen=True)
class WindowSize:
    """How much a model takes in at one look."""

    side: int
    """A window's side as the network sees it."""
    span: int
    """Its side in the pixels of the training images."""
    overlap: int
    """The fewest of those that neighbours share."""
    pixel_size: float | None
    """The metres of ground that one of those covers, if that is known."""


@dataclass(frozen=True)
class Windows:
    """Spread evenly, as tiles are. Each pair is across and down, in the mosaic's pixels."""

    size: tuple[int, int]
    spans: tuple[int, int]
    overlap: float
    """As a share of the span."""

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return len(self._ends[1]), len(self._ends[0])

    def frame(self, row: int, column: int) -> Frame:
        (left, right), (top, bottom) = self._ends[0][column].tolist(), self._ends[1][row].tolist()
        return left, top, right, bottom

    def frames(self, rows: range, columns: range) -> np.ndarray:
        return np.array([[self.frame(row, column) for column in columns] for row in rows])

    def cell(self, row: int, column: int) -> Frame:
        """A window less half of each overlap. The cells divide the mosaic among them."""
        left, right = self._cuts[0][column : column + 2].tolist()
        top, bottom = self._cuts[1][row : row + 2].tolist()
        return left, top, right, bottom

    def cell_within(self, row: int, column: int) -> tuple[slice, slice]:
        """The cell's rows and columns among the window's own."""
        cell, frame = self.cell(row, column), self.frame(row, column)
        left, top, right, bottom = np.subtract(cell, frame[:2] * 2).tolist()
        return slice(top, bottom), slice(left, right)

    def cells_of(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of the cell in which each box has its centre."""
        columns, rows = (
            np.searchsorted(cuts[1:-1], positions, side="right")
            for cuts, positions in zip(self._cuts, centres_of(boxes).T, strict=True)
        )
        return rows, columns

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


# SEAM A TIFF that is read window by window, and its patches, which `assess` takes as its images.


PATCH_NAME = re.compile(r"\.tiff?/x\d+_y\d+\.png$", re.IGNORECASE)
NO_DATA_COLOUR = (124, 116, 104)
"""That of a canvas's padding, which a detector has learnt to be nothing."""
SPANS = (16, 8192)
"""The fewest and the most of a mosaic's pixels across a window."""
COARSE = 2
OVERVIEW_SIDE = 4096


@dataclass(frozen=True, eq=False)
class Mosaic(Rendered):
    path: Path
    stored_size: tuple[int, int]
    bands: tuple[int, ...]
    value_range: tuple[float, ...]
    window_size: WindowSize
    given_scale: float | None
    ground: Ground | None = field(repr=False)

    def size(self) -> tuple[int, int]:
        return self.stored_size

    def raster(self) -> AbstractContextManager[Raster]:
        return raster_at(self.path, self.bands, self.value_range)

    @property
    def pixel_size(self) -> float | None:
        return math.sqrt(self.ground.pixel_area) if self.ground else None

    @property
    def scale(self) -> float:
        """What it is resized by, so that its objects are as large as those of training."""
        if self.given_scale:
            return self.given_scale
        ours, theirs = self.pixel_size, self.window_size.pixel_size
        if ours and theirs:
            return ours / theirs
        cause = "It has no usable CRS, so the size of its pixels is not known. Give"
        if ours:
            cause = (
                f"Its pixels cover {pixel_sizes.format_length(ours)} of ground, but those of training "
                "are not known. Give --training_pixel_size in metres; or"
            )
        raise UserError(
            f"The scale of {self.path} is unknown, and at a wrong one the count is wrong. {cause} "
            "--scale: an object's width in pixels in the training images, over its width here."
        )

    @cached_property
    def windows(self) -> Windows:
        """Square on the ground, even if the pixels are not."""
        across, down = self.ground.pixel_sides if self.ground else (1, 1)
        span, stretch = self.window_size.span / self.scale, math.sqrt(down / across)
        spans = round(span * stretch), round(span / stretch)
        if not SPANS[0] <= min(spans) <= max(spans) <= SPANS[1]:
            raise UserError(
                f"{self.path} would be read {self.on_scale()} A window would then be {spans[0]:,} "
                f"of its pixels wide, and must be from {SPANS[0]} to {SPANS[1]:,}. See that "
                "--training_pixel_size is in metres, or give another --scale."
            )
        return Windows(self.stored_size, spans, self.window_size.overlap / self.window_size.span)

    def on_scale(self) -> str:
        """The end of a sentence that says which scale is used, and why."""
        ours, theirs = self.pixel_size, self.window_size.pixel_size
        start = f"at scale {self.scale:.3g}"
        if self.given_scale or not (ours and theirs):
            return f"{start}, as given."
        pixels = f"Its pixels cover {pixel_sizes.format_length(ours)} of ground"
        loss = " Enlarging adds no detail, so expect missed objects." * (self.scale > COARSE)
        return (
            f"{start}. {pixels}, and those of training {pixel_sizes.format_length(theirs)}.{loss}"
        )

    def shown(self, pixels: np.ndarray, side: int) -> Image.Image:
        """A window's pixels, once a whole window has become `side` square."""
        width, height = (
            max(round(length * side / span), 1)
            for length, span in zip(pixels.shape[1::-1], self.windows.spans, strict=True)
        )
        return Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)

    def picture(self) -> Image.Image:
        """Reduced, if it is large."""
        (width, height), step = self.stored_size, math.ceil(max(self.stored_size) / OVERVIEW_SIDE)
        overview = Image.new("RGB", (math.ceil(width / step), math.ceil(height / step)))
        side = step * math.ceil(512 / step)
        with self.raster() as raster:
            for top in range(0, height, side):
                for left in range(0, width, side):
                    far = min(left + side, width), min(top + side, height)
                    pixels, valid = raster.read((left, top, *far))
                    pixels[~valid] = 255
                    overview.paste(
                        Image.fromarray(pixels).reduce(step), (left // step, top // step)
                    )
        return overview

    def border_at(
        self, raster: Raster, place: tuple[int, ...], pixels: np.ndarray, valid: np.ndarray
    ) -> str | None:
        """What to do, if a window is all of one black or white that is not marked as no-data.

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
        """By name, those that hold any data."""
        windows, found = self.windows, {}
        places = np.ndindex(windows.shape)
        bar = progress_bar("Scanning", "window", places, total=math.prod(windows.shape), delay=2)
        with self.raster() as raster:
            for place in bar:
                cell = windows.cell(*place)
                pixels, valid = raster.read(cell)
                if filled := int(valid.sum()):
                    if self.ground and (border := self.border_at(raster, place, pixels, valid)):
                        raise UserError(f"The area of {name} would be wrong. {border}")
                    found[f"{name}/x{cell[0]}_y{cell[1]}.png"] = Patch(self, name, place, filled)
        if not found:
            raise UserError(f"{self.path} holds nothing but no-data.")
        return found


@dataclass(frozen=True, eq=False)
class Patch(Rendered):
    """A window of a mosaic, at the scale of training. Its objects are those of its cell."""

    mosaic: Mosaic
    mosaic_name: str
    place: tuple[int, int]
    filled: int
    """How many pixels of its cell hold data."""
    encoding = ("PNG", {"compress_level": 1})

    @property
    def path(self) -> Path:  # type: ignore[override]
        return self.mosaic.path

    @property
    def area(self) -> float | None:
        """Of those pixels, in square metres."""
        return self.filled * self.mosaic.ground.pixel_area if self.mosaic.ground else None

    def size(self) -> tuple[int, int]:
        return self.picture().size

    def picture(self) -> Image.Image:
        with self.mosaic.raster() as raster:
            pixels, valid = raster.read(self.mosaic.windows.frame(*self.place))
        pixels[~valid] = NO_DATA_COLOUR
        return self.mosaic.shown(pixels, self.mosaic.window_size.span)


@dataclass(frozen=True)
class UnusableMosaic(Rendered):
    """A mosaic that cannot be used. Like a broken photo, it stops none of the other images."""

    path: Path
    fault: str

    def size(self) -> NoReturn:
        raise UserError(self.fault)

    def picture(self) -> NoReturn:
        raise UserError(self.fault)


# SEAM What a model is shown in place of no-data.
# SEAM
# SEAM A detector's scores depend on all of a window, so beside a flat colour it finds fewer objects.


def filled_with_copies(pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """No-data becomes shifted copies of the data, in pieces as large as will fit."""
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
