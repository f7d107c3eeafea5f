"""How each of a user's files is read: as a photo, as a mosaic by windows, or not at all."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dg_keras.config.keys import Config
from dg_keras.data.dataset import file_of
from dg_keras.data.io import image_facts, images, tiff
from dg_keras.data.io.bands import BandChoice, Banded, as_flags
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.errors import UserError, Warn, counted
from dg_keras.geo.ground import Ground
from dg_keras.geo.mosaic import COARSE, Mosaic, UnusableMosaic
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.reference import BRIGHTNESS
from dg_keras.predict.scale import TrainingScale
from dg_keras.runs.recorded import band_choice, learnt_flaws

log = logging.getLogger(__name__)
LARGE = 2
"""The length, in windows, up to which a GeoTIFF may pass for a photo."""
FEWEST_PIXELS = 4
"""The narrowest object that a mosaic may show. Enlarging brings back none that is smaller."""
OTHER_MAPS = (".vrt", ".ecw", ".sid", ".gpkg", ".mbtiles")
SIDE_UNKNOWN = "This run does not record how large its training images were, and they are gone."
READING_FLAGS = ("bands", "value_range", "scale", "training_pixel_size")


class _Rules:
    """The `READING_FLAGS`, parsed and joined with what the run remembers."""

    def __init__(self, model: Model, flags: Mapping[str, Any], for_maps: bool) -> None:
        bands, value_range, scale, pixel_size = map(flags.get, READING_FLAGS)
        self.choice = band_choice(model.recorded, bands, value_range)
        self.scale, self.is_detector = _as_scale(scale), model.task.counts_objects
        pixel_size = Config(training_pixel_size=pixel_size).training_pixel_size
        self.training = TrainingScale(model.config, model.recorded, pixel_size)
        asks_scale = bool(scale or pixel_size)
        if (asks_scale or for_maps) and not self.is_detector:
            raise UserError(
                "--geojson, --plots, --scale and --training_pixel_size are for detectors. This "
                "run is a classifier, which gives one label to a whole image."
            )
        # A flag may ask for places on a map, or for a scale that is worked out from them.
        self.needs_ground = for_maps or (asks_scale and not self.scale)
        if self.needs_ground:
            tiff.require_extra("Reading an orthomosaic")


def read_images(
    model: Model, given: GivenImages, flags: Mapping[str, Any], *, for_maps: bool = False
) -> GivenImages:
    """Settle how each file is read, refuse those that would give wrong answers, and warn.

    A refused file stops no other: it becomes a source that raises its fault when it is read.
    `for_maps` says that places are wanted, as for --geojson. The network is not loaded.
    """
    rules = _Rules(model, flags, for_maps)
    if given.are_features:
        return given

    named, faults = dict(given.named), {}
    for name, source in given.named.items():
        try:
            named[name] = _photo_or_mosaic(source, rules)
        except UserError as error:
            faults[name] = str(error)
    readable = {name: source for name, source in named.items() if name not in faults}
    photos = {name: x for name, x in readable.items() if isinstance(x, Path | bytes | Banded)}
    facts = dict(zip(photos, image_facts.flaws_of(list(photos.values())), strict=True))
    faults |= _flawed_photos(model, facts)
    named |= {name: UnusableMosaic(given.named[name], fault) for name, fault in faults.items()}

    lacks_ground = rules.needs_ground and not any(isinstance(x, Mosaic) for x in named.values())
    if faults:
        first = next(faults[name] for name in named if name in faults)
        if len(faults) == len(named) or lacks_ground:
            raise UserError(first)
        log.warning("Warning: %s will get no row. %s", counted(len(faults), "file"), first)

    for text in image_facts.flaw_warnings([(n, f) for n, f in facts.items() if n not in faults]):
        given.warn(text)
    if rules.choice.bands or rules.choice.value_range:
        for text in rules.choice.unused(rules.choice.applied(file_of(x)) for x in named.values()):
            given.warn(f"{text}.")
    if rules.scale and not rules.training.span:
        span = rules.training.window_size.span
        given.warn(f"{SIDE_UNKNOWN} --scale is taken as if they were {span} px.")
    if lacks_ground and not for_maps:
        given.warn("--scale auto and --training_pixel_size apply to none of the images.")
    _tell_how_they_are_read(named, rules.choice, given.warn)
    window_size = rules.training.window_size if rules.scale else None
    return replace(given, named=named, scale=rules.scale, window_size=window_size)


def _as_scale(scale: float | str | None) -> float | None:
    if scale in (None, "auto"):
        return None
    with suppress(ValueError, TypeError):
        number = float(str(scale))
        if 0 < number < math.inf:
            return number
    raise UserError(f"The scale is a number above 0, or auto; not {scale!r}.")


def _photo_or_mosaic(source: Any, rules: _Rules) -> Any:
    """Return the source to read in place of one that was given, or raise `UserError`."""
    if isinstance(source, bytes):
        rules.choice.require_no_need(source)
    if not isinstance(source, Path):
        return rules.choice.applied(source)
    if source.suffix.lower() in OTHER_MAPS:
        raise UserError(
            f"{source} is a map in another format than GeoTIFF. Convert it: `gdal_translate "
            f"-co TILED=YES {source.name} {source.stem}.tif`."
        )
    photo, header = rules.choice.applied(source), tiff.header_of(source)
    if not header or not _needs_windows(source, header, rules):
        return photo
    if not rules.is_detector:
        raise UserError(
            f"{source} is an orthomosaic, which only a detector reads. This run is a "
            "classifier: cut out each plot, as with `gdalwarp -cutline`, and give those."
        )
    return _mosaic(source, header, rules)


def _needs_windows(path: Path, header: tiff.TiffHeader, rules: _Rules) -> bool:
    """Tell whether a TIFF must be read as a mosaic.

    Any TIFF must if it is too large to decode, or has a --scale. A GeoTIFF must also if a flag
    needs its ground, if it is large, or if its objects would not be at their training size.
    """
    if rules.scale or images.is_too_large(path, header.size):
        return True
    if not (rules.is_detector and tiff.is_georeferenced(path, header)):
        return False
    if rules.needs_ground or max(header.size) > LARGE * rules.training.window_size.span:
        return True
    return rules.training.differs_from(path, header.size)


def _mosaic(path: Path, header: tiff.TiffHeader, rules: _Rules) -> Mosaic:
    """Open a TIFF as a mosaic, unless its values, orientation or scale would spoil the count."""
    tiff.require_extra(f"Reading {path}, an orthomosaic,")
    chosen = rules.choice.for_file(path, header.band_count, header.value_type)
    training, scale, ground = rules.training, rules.scale, Ground.of(path)
    mosaic = Mosaic(
        path, header.size, chosen.bands, chosen.value_range, training.window_size, scale, ground
    )
    with mosaic.raster() as raster:  # It asks for whatever the file leaves open.
        raster.require_fitting_range()
    if header.orientation != 1 and not ground:
        raise UserError(
            f"{path} is stored turned, and its windows would be too. Save it upright, as with "
            "`magick mogrify -auto-orient`."
        )
    if not (training.span or scale):
        raise UserError(
            f"The scale of {path} is unknown. {SIDE_UNKNOWN} Put them back; or add their "
            "longer side in pixels to the run's config.yaml, as `image_side` under `recorded`."
        )
    _ = mosaic.windows  # They refuse an unknown or absurd scale.
    box_side = (training.recorded.box_side or math.inf) / mosaic.scale
    if _is_coarse(mosaic) and box_side < FEWEST_PIXELS:
        raise UserError(
            f"{path} is too coarse to count: at scale {mosaic.scale:.3g}, an object as in "
            f"training is {box_side:.1f} of its pixels wide. See that --training_pixel_size "
            "is in metres; or, if its objects are larger, give --scale."
        )
    return mosaic


def _is_coarse(mosaic: Mosaic) -> bool:
    return not mosaic.given_scale and mosaic.scale > COARSE


def _flawed_photos(model: Model, facts: Mapping[str, ImageFacts]) -> dict[str, str]:
    """Name the photos that would give wrong answers, such as a 12-bit camera's, and say why."""
    if not any(found.flaw for found in facts.values()):
        return {}
    widespread = image_facts.widespread_flaws(facts, os.path.dirname)
    # With no sound 16-bit photo beside it, nothing says that a dark one is of a dark scene.
    deep = {name: found for name, found in facts.items() if found.bits}
    for flaw, names in image_facts.widespread_flaws(deep, os.path.dirname).items():
        widespread[flaw] = [*widespread.get(flaw, ()), *names]
    learnt = learnt_flaws(model.config, model.recorded) if widespread else set()
    has_sound = any(not found.flaw for found in deep.values())
    highlights = model.reference.ranges[1, BRIGHTNESS] if model.reference else math.nan
    faults = {}
    for flaw, names in widespread.items():
        bits = max(facts[name].bits for name in names)
        was_as_dim = flaw == "dim" and highlights < 2 ** (bits - 8)
        if flaw not in learnt and not was_as_dim:
            for name in names:
                found = replace(facts[name], bits=bits)
                faults[name] = image_facts.flaw_error([(name, found)], has_sound)
    return faults


def _tell_how_they_are_read(named: Mapping[str, Any], choice: BandChoice, warn: Warn) -> None:
    """Log each mosaic's scale, and the bands that the run remembers: another camera's differ."""
    alike = defaultdict(list)
    for name, source in named.items():
        if isinstance(source, Banded | Mosaic):
            bands = () if choice.bands else source.bands
            if flags := as_flags(bands, () if choice.value_range else source.value_range):
                alike[f"with {flags}, as the run remembers.", False].append(name)
        if isinstance(source, Mosaic):
            width, height = source.windows.spans
            how = f"in windows of {width:,} × {height:,} px, {source.on_scale()}"
            alike[how, _is_coarse(source)].append(name)
    for (how, is_coarse), (first, *others) in alike.items():
        subject = f"{first} and {len(others):,} more are" if others else f"{first} is"
        tell = warn if is_coarse else log.info
        tell(f"{subject} read {how}")
