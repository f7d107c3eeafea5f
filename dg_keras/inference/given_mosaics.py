"""Which of a user's files are mosaics, to be read by windows, and at what scale."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dg_keras.data.dataset import file_of
from dg_keras.data.io import gdal_files, images
from dg_keras.data.io.bands import BandChoice, Banded, as_flags
from dg_keras.data.io.tiff_header import TiffHeader, header_of
from dg_keras.errors import UserError, counted
from dg_keras.geo.ground import Ground
from dg_keras.geo.mosaic import COARSE, Mosaic, Refused
from dg_keras.geo.windows import Outlook
from dg_keras.inference.given_images import GivenImages
from dg_keras.runs.imagery import band_choice, training_side
from dg_keras.runs.recorded import Recorded
from dg_keras.settings.config import Config
from dg_keras.tasks import task_named

log = logging.getLogger(__name__)
LARGE = 2
"""In windows. What is no longer than this passes for a photo."""
SAME_SCALE = 0.05
BOXES_IN_OVERLAP = 3
"""An untiled run's windows overlap by so many of its boxes' usual shorter sides."""
OTHER_MAPS = (".vrt", ".ecw", ".sid", ".gpkg", ".mbtiles")
SIDE_UNKNOWN = "This run does not record how large its training images were, and they are gone."


@dataclass(frozen=True)
class Reading:
    """Each field is the flag of that name."""

    bands: Any = None
    value_range: Any = None
    scale: float | str | None = None
    training_pixel_size: float | None = None


class Reader:
    """Settles how each file is read, before the model is opened."""

    def __init__(self, config: Config, recorded: Recorded, reading: Reading) -> None:
        self._config, self._recorded = config, recorded
        self._counts = task_named(recorded.task).counts_objects
        self._choice: BandChoice = band_choice(recorded, reading.bands, reading.value_range)
        given = Config(training_pixel_size=reading.training_pixel_size).training_pixel_size
        self._pixel_size = given or config.training_pixel_size or recorded.pixel_size
        self._scale, self._is_asked = _as_scale(reading.scale), bool(reading.scale or given)
        self._warnings: list[str] = []
        self._shrunk: dict[str, str] = {}
        """By name, why a large GeoTIFF is not read by windows."""

    def read(
        self, given: GivenImages, *, for_maps: bool = False, whole: bool = True
    ) -> GivenImages:
        """`given`, with its bands chosen and its mosaics known.

        Args:
            for_maps: whether places are wanted, as for --geojson.
            whole: whether a large GeoTIFF may be read as a photo where windows need more than
                the user has given, such as the extra.
        """
        self._is_asked |= for_maps
        if self._is_asked and not self._counts:
            raise UserError(
                "--geojson, --plots, --scale and --training_pixel_size are for detectors. This "
                "run is a classifier, which gives one label to a whole image."
            )
        if self._is_asked:
            gdal_files.require_extra("Reading an orthomosaic")
        if not isinstance(given.inputs, list):
            return given
        named = {}
        for name, source in given.named.items():
            try:
                named[name] = self._source(name, source, whole)
            except UserError as error:
                named[name] = Refused(source, str(error))
        mosaics = {name: source for name, source in named.items() if isinstance(source, Mosaic)}
        if faults := [source.fault for source in named.values() if isinstance(source, Refused)]:
            if len(faults) == len(named) or (self._is_asked and not mosaics):
                raise UserError(faults[0])
            log.warning("Warning: %s will get no row. %s", counted(len(faults), "file"), faults[0])
        chosen = (self._choice.applied(file_of(source)) for source in named.values())
        if self._choice.bands or self._choice.value_range:
            self._warnings += [f"{text}." for text in self._choice.unused(chosen)]
        if self._is_asked and not mosaics and not for_maps:
            self._warnings.append("--scale and --training_pixel_size apply to none of the images.")
        if self._shrunk:
            self._warnings.append(
                f"{_subject(self._shrunk)} shrunk whole, as a photo is, so the count of an "
                f"orthomosaic will be far too low. {next(iter(self._shrunk.values()))}"
            )
        if mosaics and not self._span:
            self._warnings.append(
                f"{SIDE_UNKNOWN} A mosaic is read as if they were {self._outlook.span} px. If they "
                "were twice that, halve --scale."
            )
        self._tell_remembered(named)
        self._tell_scales(mosaics)
        settled = GivenImages(named, list(named.values()))
        for warning in self._warnings:
            settled.warn(warning)
        return settled

    def _source(self, name: str, given: Any, whole: bool) -> Any:
        if isinstance(given, bytes):
            self._choice.require_no_need(given)
        if isinstance(given, Path) and given.suffix.lower() in OTHER_MAPS:
            raise UserError(
                f"{given} is a map in another format than GeoTIFF. Convert it: `gdal_translate "
                f"-co TILED=YES {given.name} {given.stem}.tif`."
            )
        source = self._choice.applied(given)
        if not isinstance(given, Path) or not (header := header_of(given)):
            return source
        too_large = images.is_too_large(given, header.size)
        if not self._counts:
            if too_large:
                raise UserError(
                    f"{given} is an orthomosaic, which only a detector reads. This run is a "
                    "classifier: cut out each plot, as with `gdalwarp -cutline`, and give those."
                )
            return source
        placed = gdal_files.is_georeferenced(given, header)
        if too_large or self._scale or (placed and self._is_asked):
            return self._mosaic(given, header)
        if not placed:
            return source
        if max(header.size) <= LARGE * self._outlook.span:
            return self._mosaic(given, header) if self._is_off_scale(given, header) else source
        if isinstance(source, Banded) or not whole or self._pixel_size:
            return self._mosaic(given, header)
        try:
            if self._span:
                return self._mosaic(given, header)
            hindrance = f"{SIDE_UNKNOWN} To read by windows all the same, add --scale auto."
        except UserError as error:
            hindrance = str(error)
        if not self._config.tile:
            self._shrunk[name] = hindrance
        return source

    def _is_off_scale(self, path: Path, header: TiffHeader) -> bool:
        """Whether, read as a photo is, it would show objects at another size than training did."""
        if not (self._pixel_size and (ground := Ground.of(path))):
            return False
        fitted = 1 if self._config.tile else self._outlook.span / max(header.size)
        ratios = (side / self._pixel_size / fitted for side in ground.pixel_sides)
        return any(abs(math.log(ratio)) > SAME_SCALE for ratio in ratios)

    def _mosaic(self, path: Path, header: TiffHeader) -> Mosaic:
        gdal_files.require_extra(f"Reading {path}, an orthomosaic,")
        chosen = self._choice.for_file(path, header.band_count, header.value_type)
        shown = chosen.bands, chosen.value_range
        mosaic = Mosaic(path, header.size, *shown, self._outlook, self._scale, Ground.of(path))
        with mosaic.raster() as raster:  # It asks for whatever the file leaves open.
            _ = mosaic.windows  # They refuse an absurd scale.
            raster.require_fitting_range()
        return mosaic

    @cached_property
    def _span(self) -> int | None:
        """A window's side in the pixels of the training images, if that is known."""
        if self._config.tile:
            return round(int(self._config.image_size) / self._config.tile_scale)
        return training_side(self._config, self._recorded)

    @cached_property
    def _outlook(self) -> Outlook:
        config, side = self._config, int(self._config.image_size)
        span = self._span or side
        if config.tile:
            return Outlook(side, span, int(config.tile_overlap), self._pixel_size)
        overlap = math.ceil(BOXES_IN_OVERLAP * (self._recorded.box_side or span / 12))
        return Outlook(side, span, min(max(overlap, span // 8), span // 2), self._pixel_size)

    def _tell_remembered(self, named: dict[str, Any]) -> None:
        """Another camera may have as many bands, in another order."""
        alike = defaultdict(list)
        for name, source in named.items():
            if isinstance(source, Banded | Mosaic):
                bands = () if self._choice.bands else source.bands
                ends = () if self._choice.value_range else source.value_range
                alike[as_flags(bands, ends)].append(name)
        for flags in filter(None, alike):
            log.info("%s read with %s, as the run remembers.", _subject(alike[flags]), flags)

    def _tell_scales(self, mosaics: dict[str, Mosaic]) -> None:
        alike = defaultdict(list)
        for name, mosaic in mosaics.items():
            is_sure = mosaic.given_scale or (mosaic.known_scale and mosaic.scale <= COARSE)
            alike[mosaic.windows.spans, mosaic.on_scale(), bool(is_sure)].append(name)
        for ((width, height), words, is_sure), names in alike.items():
            text = f"{_subject(names)} read in windows of {width:,} × {height:,} px, {words}"
            (log.info if is_sure else self._warnings.append)(text)


def _as_scale(scale: float | str | None) -> float | None:
    if scale in (None, "auto"):
        return None
    with suppress(ValueError, TypeError):
        if 0 < (number := float(str(scale))) < math.inf:
            return number
    raise UserError(f"The scale is a number above 0, or auto; not {scale!r}.")


def _subject(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others):,} more are" if others else f"{first} is"
