"""A TIFF that is read window by window, and its patches, which `assess` takes as its images."""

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
from dg_keras.data.io.rasters import Raster, raster_at
from dg_keras.errors import UserError
from dg_keras.geo import pixel_sizes
from dg_keras.geo.ground import Ground
from dg_keras.geo.windows import Outlook, Windows
from dg_keras.progress import progress_bar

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
    outlook: Outlook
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
        ours, theirs = self.pixel_size, self.outlook.pixel_size
        if ours and theirs:
            return ours / theirs
        cause = "It has no usable CRS, so the size of its pixels is not known. Give"
        if ours:
            cause = (
                f"Its pixels cover {pixel_sizes.in_words(ours)} of ground, but those of training "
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
        span, stretch = self.outlook.span / self.scale, math.sqrt(down / across)
        spans = round(span * stretch), round(span / stretch)
        if not SPANS[0] <= min(spans) <= max(spans) <= SPANS[1]:
            raise UserError(
                f"{self.path} would be read {self.on_scale()} A window would then be {spans[0]:,} "
                f"of its pixels wide, and must be from {SPANS[0]} to {SPANS[1]:,}. See that "
                "--training_pixel_size is in metres, or give another --scale."
            )
        return Windows(self.stored_size, spans, self.outlook.overlap / self.outlook.span)

    def on_scale(self) -> str:
        """The end of a sentence that says which scale is used, and why."""
        ours, theirs = self.pixel_size, self.outlook.pixel_size
        start = f"at scale {self.scale:.3g}"
        if self.given_scale or not (ours and theirs):
            return f"{start}, as given."
        pixels = f"Its pixels cover {pixel_sizes.in_words(ours)} of ground"
        loss = " Enlarging adds no detail, so expect missed objects." * (self.scale > COARSE)
        return f"{start}. {pixels}, and those of training {pixel_sizes.in_words(theirs)}.{loss}"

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
        return self.mosaic.shown(pixels, self.mosaic.outlook.span)


@dataclass(frozen=True)
class Refused(Rendered):
    """A mosaic that cannot be used. Like a broken photo, it stops none of the other images."""

    path: Path
    fault: str

    def size(self) -> NoReturn:
        raise UserError(self.fault)

    def picture(self) -> NoReturn:
        raise UserError(self.fault)
