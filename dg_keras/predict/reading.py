"""Which of a user's files are mosaics, to be read by windows, and at what scale."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dg_keras.config.keys import Config
from dg_keras.data.dataset import file_of
from dg_keras.data.io import image_facts, images, tiff
from dg_keras.data.io.bands import BandChoice, Banded, as_flags
from dg_keras.data.io.tiff import TiffHeader, header_of
from dg_keras.errors import UserError, counted
from dg_keras.geo.ground import Ground
from dg_keras.geo.mosaic import COARSE, Mosaic, UnusableMosaic, WindowSize
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.reference import BRIGHTNESS, Reference
from dg_keras.runs import recorded as imagery
from dg_keras.runs.recorded import Recorded
from dg_keras.tasks import task_named

log = logging.getLogger(__name__)
LARGE = 2
"""In windows. What is no longer than this passes for a photo."""
SAME_SCALE = 0.05
BOXES_IN_OVERLAP = 3
"""An untiled run's windows overlap by so many of its boxes' usual shorter sides."""
FEWEST_PIXELS = 4
"""Across an object in a mosaic. Enlarging brings back none that is smaller."""
OTHER_MAPS = (".vrt", ".ecw", ".sid", ".gpkg", ".mbtiles")
SIDE_UNKNOWN = "This run does not record how large its training images were, and they are gone."


@dataclass(frozen=True)
class ReadingOptions:
    """Each field is the flag of that name."""

    bands: Any = None
    value_range: Any = None
    scale: float | str | None = None
    training_pixel_size: float | None = None


class Reader:
    """Settles how each file is read, before the model is opened."""

    def __init__(
        self,
        config: Config,
        recorded: Recorded,
        reading: ReadingOptions,
        reference: Reference | None = None,
    ) -> None:
        self._config, self._recorded, self._reference = config, recorded, reference
        self._counts = task_named(recorded.task).counts_objects
        self._choice: BandChoice = imagery.band_choice(recorded, reading.bands, reading.value_range)
        self._given_size = Config(
            training_pixel_size=reading.training_pixel_size
        ).training_pixel_size
        self._scale = _as_scale(reading.scale)
        self._is_asked = bool(reading.scale or self._given_size)

    def read(self, given: GivenImages, *, for_maps: bool = False) -> GivenImages:
        """`given`, with its bands chosen, its mosaics known, and what cannot be used `UnusableMosaic`.

        Args:
            for_maps: whether places are wanted, as for --geojson.
        """
        self._is_asked |= for_maps
        if self._is_asked and not self._counts:
            raise UserError(
                "--geojson, --plots, --scale and --training_pixel_size are for detectors. This "
                "run is a classifier, which gives one label to a whole image."
            )
        needs_mosaic = for_maps or (self._is_asked and not self._scale)
        if needs_mosaic:
            tiff.require_extra("Reading an orthomosaic")
        if not isinstance(given.inputs, list):
            return given
        named = {}
        for name, source in given.named.items():
            try:
                named[name] = self._source(source)
            except UserError as error:
                named[name] = UnusableMosaic(source, str(error))
        photos = {
            name: each for name, each in named.items() if isinstance(each, Path | bytes | Banded)
        }
        facts = dict(zip(photos, image_facts.flaws_of(list(photos.values())), strict=True))
        for name, fault in self._faults(facts):
            named[name] = UnusableMosaic(given.named[name], fault)
        mosaics = {name: source for name, source in named.items() if isinstance(source, Mosaic)}
        if faults := [
            source.fault for source in named.values() if isinstance(source, UnusableMosaic)
        ]:
            if len(faults) == len(named) or (needs_mosaic and not mosaics):
                raise UserError(faults[0])
            log.warning("Warning: %s will get no row. %s", counted(len(faults), "file"), faults[0])
        settled = replace(given, named=named, inputs=list(named.values()))
        if self._scale:
            settled = replace(settled, scale=self._scale, window_size=self._window_size)
        usable = [pair for pair in facts.items() if not isinstance(named[pair[0]], UnusableMosaic)]
        for text in image_facts.flaw_warnings(usable):
            settled.warn(text)
        if self._choice.bands or self._choice.value_range:
            chosen = (self._choice.applied(file_of(source)) for source in named.values())
            for text in self._choice.unused(chosen):
                settled.warn(f"{text}.")
        if needs_mosaic and not mosaics and not for_maps:
            settled.warn("--scale auto and --training_pixel_size apply to none of the images.")
        if self._scale and not self._span:
            settled.warn(
                f"{SIDE_UNKNOWN} --scale is taken as if they were {self._window_size.span} px."
            )
        self._tell_remembered(named)
        _tell_scales(mosaics, settled)
        return settled

    def _source(self, given: Any) -> Any:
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
        placed = tiff.is_georeferenced(given, header)
        if too_large or self._scale or (placed and self._is_asked):
            return self._mosaic(given, header)
        if not placed:
            return source
        is_large = max(header.size) > LARGE * self._window_size.span
        return (
            self._mosaic(given, header) if is_large or self._is_off_scale(given, header) else source
        )

    def _faults(self, facts: dict[str, image_facts.ImageFacts]) -> Iterator[tuple[str, str]]:
        """The photos that would give wrong answers, such as a 12-bit camera's, each with why."""
        if not any(found.flaw for found in facts.values()):
            return
        widespread = image_facts.widespread_flaws(facts, os.path.dirname)
        # With no sound 16-bit photo beside it, nothing says that a dark one is of a dark scene.
        deep = {name: found for name, found in facts.items() if found.bits}
        for flaw, names in image_facts.widespread_flaws(deep, os.path.dirname).items():
            widespread[flaw] = list(dict.fromkeys([*widespread.get(flaw, ()), *names]))
        learnt = imagery.learnt_flaws(self._config, self._recorded) if widespread else set()
        has_sound = any(not found.flaw for found in deep.values())
        for flaw, names in widespread.items():
            bits = max(facts[name].bits for name in names)
            if flaw in learnt or (flaw == "dim" and self._highlights < 2 ** (bits - 8)):
                continue
            for name in names:
                yield (
                    name,
                    image_facts.flaw_error([(name, replace(facts[name], bits=bits))], has_sound),
                )

    @property
    def _highlights(self) -> float:
        """How bright the brightest training images were, from 0 to 255, if the run keeps that."""
        return self._reference.ranges[1, BRIGHTNESS] if self._reference else math.nan

    def _is_off_scale(self, path: Path, header: TiffHeader) -> bool:
        """Whether, read as a photo is, it would show objects at another size than training did."""
        if not (self._pixel_size and (ground := Ground.of(path))):
            return False
        fitted = 1 if self._config.tile else self._window_size.span / max(header.size)
        ratios = (side / self._pixel_size / fitted for side in ground.pixel_sides)
        return any(abs(math.log(ratio)) > SAME_SCALE for ratio in ratios)

    def _mosaic(self, path: Path, header: TiffHeader) -> Mosaic:
        tiff.require_extra(f"Reading {path}, an orthomosaic,")
        chosen = self._choice.for_file(path, header.band_count, header.value_type)
        shown = chosen.bands, chosen.value_range
        mosaic = Mosaic(path, header.size, *shown, self._window_size, self._scale, Ground.of(path))
        with mosaic.raster() as raster:  # It asks for whatever the file leaves open.
            raster.require_fitting_range()
        if header.orientation != 1 and not mosaic.ground:
            raise UserError(
                f"{path} is stored turned, and its windows would be too. Save it upright, as with "
                "`magick mogrify -auto-orient`."
            )
        if not (self._span or self._scale):
            raise UserError(
                f"The scale of {path} is unknown. {SIDE_UNKNOWN} Put them back; or add their "
                "longer side in pixels to the run's config.yaml, as `image_side` under `recorded`."
            )
        _ = mosaic.windows  # They refuse an unknown or absurd scale.
        box_side = (self._recorded.box_side or math.inf) / mosaic.scale
        if not self._scale and mosaic.scale > COARSE and box_side < FEWEST_PIXELS:
            raise UserError(
                f"{path} is too coarse to count: at scale {mosaic.scale:.3g}, an object as in "
                f"training is {box_side:.1f} of its pixels wide. See that --training_pixel_size "
                "is in metres; or, if its objects are larger, give --scale."
            )
        return mosaic

    @cached_property
    def _pixel_size(self) -> float | None:
        return self._given_size or imagery.training_pixel_size(self._config, self._recorded)

    @cached_property
    def _span(self) -> int | None:
        """A window's side in the pixels of the training images, if that is known."""
        if self._config.tile:
            return round(int(self._config.image_size) / self._config.tile_scale)
        return imagery.training_side(self._config, self._recorded)

    @cached_property
    def _window_size(self) -> WindowSize:
        config, side = self._config, int(self._config.image_size)
        span = self._span or side
        if config.tile:
            return WindowSize(side, span, int(config.tile_overlap), self._pixel_size)
        overlap = math.ceil(BOXES_IN_OVERLAP * (self._recorded.box_side or span / 12))
        return WindowSize(side, span, min(max(overlap, span // 8), span // 2), self._pixel_size)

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


def _tell_scales(mosaics: dict[str, Mosaic], settled: GivenImages) -> None:
    alike = defaultdict(list)
    for name, mosaic in mosaics.items():
        is_coarse = not mosaic.given_scale and mosaic.scale > COARSE
        alike[mosaic.windows.spans, mosaic.on_scale(), is_coarse].append(name)
    for ((width, height), words, is_coarse), names in alike.items():
        text = f"{_subject(names)} read in windows of {width:,} × {height:,} px, {words}"
        (settled.warn if is_coarse else log.info)(text)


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
