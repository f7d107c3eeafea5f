"""How each of a user's files is read: as a photo, as a mosaic by windows, or not at all."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dg_keras.config.keys import Config
from dg_keras.data.dataset import file_of
from dg_keras.data.io import image_facts, images, tiff
from dg_keras.data.io.bands import BandChoice, Banded, as_flags
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.errors import UserError, counted
from dg_keras.geo.ground import Ground
from dg_keras.geo.mosaic import COARSE, Mosaic, UnusableMosaic
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.reference import BRIGHTNESS
from dg_keras.predict.scale import TrainingScale
from dg_keras.runs.recorded import band_choice, learnt_flaws

log = logging.getLogger(__name__)
LARGE = 2
"""A GeoTIFF that is no longer than this many windows may pass for a photo."""
FEWEST_PIXELS = 4
"""The narrowest object that a mosaic may show. Enlarging brings back none that is smaller."""
OTHER_MAPS = (".vrt", ".ecw", ".sid", ".gpkg", ".mbtiles")
SIDE_UNKNOWN = "This run does not record how large its training images were, and they are gone."


@dataclass(frozen=True)
class ReadingOptions:
    """The flags that say how to read images, as the user gave them."""

    bands: Any = None
    value_range: Any = None
    scale: float | str | None = None
    training_pixel_size: float | None = None


@dataclass(frozen=True)
class _Rules:
    """The same flags, parsed and joined with what the run remembers."""

    choice: BandChoice
    scale: float | None
    training: TrainingScale
    is_detector: bool
    needs_ground: bool
    """True if a flag asks for places on a map, or for a scale worked out from them."""


def read_images(
    model: Model, given: GivenImages, options: ReadingOptions, *, for_maps: bool = False
) -> GivenImages:
    """Settle how each file is read, refuse those that would give wrong answers, and warn.

    A refused file stops no other: it becomes a source that raises its fault when it is read.
    `for_maps` says that places are wanted, as for --geojson. The network is not loaded.
    """
    rules = _rules(model, options, for_maps)
    if given.are_features:
        return given

    named, faults = dict(given.named), {}
    for name, source in given.named.items():
        try:
            named[name] = _photo_or_mosaic(source, rules)
        except UserError as error:
            faults[name] = str(error)
    photos = {
        name: source
        for name, source in named.items()
        if name not in faults and isinstance(source, Path | bytes | Banded)
    }
    facts = dict(zip(photos, image_facts.flaws_of(list(photos.values())), strict=True))
    faults |= _flawed_photos(model, facts)
    named |= {name: UnusableMosaic(given.named[name], fault) for name, fault in faults.items()}

    mosaics = {name: source for name, source in named.items() if isinstance(source, Mosaic)}
    lacks_ground = rules.needs_ground and not mosaics
    if faults:
        first = next(faults[name] for name in named if name in faults)
        if len(faults) == len(named) or lacks_ground:
            raise UserError(first)
        log.warning("Warning: %s will get no row. %s", counted(len(faults), "file"), first)

    for text in image_facts.flaw_warnings([(n, f) for n, f in facts.items() if n not in faults]):
        given.warn(text)
    for text in _idle_flag_warnings(named, rules):
        given.warn(text)
    if lacks_ground and not for_maps:
        given.warn("--scale auto and --training_pixel_size apply to none of the images.")
    _tell_remembered_bands(named, rules.choice)
    _tell_scales(mosaics, given)
    window_size = rules.training.window_size if rules.scale else None
    return replace(given, named=named, scale=rules.scale, window_size=window_size)


def _rules(model: Model, options: ReadingOptions, for_maps: bool) -> _Rules:
    choice = band_choice(model.recorded, options.bands, options.value_range)
    pixel_size = Config(training_pixel_size=options.training_pixel_size).training_pixel_size
    scale, asks_scale = _as_scale(options.scale), bool(options.scale or pixel_size)
    if (asks_scale or for_maps) and not model.task.counts_objects:
        raise UserError(
            "--geojson, --plots, --scale and --training_pixel_size are for detectors. This "
            "run is a classifier, which gives one label to a whole image."
        )
    needs_ground = for_maps or (asks_scale and not scale)
    if needs_ground:
        tiff.require_extra("Reading an orthomosaic")
    training = TrainingScale(model.config, model.recorded, pixel_size)
    return _Rules(choice, scale, training, model.task.counts_objects, needs_ground)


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
    chosen, training = (
        rules.choice.for_file(path, header.band_count, header.value_type),
        rules.training,
    )
    mosaic = Mosaic(
        path,
        header.size,
        chosen.bands,
        chosen.value_range,
        training.window_size,
        rules.scale,
        Ground.of(path),
    )
    with mosaic.raster() as raster:  # It asks for whatever the file leaves open.
        raster.require_fitting_range()
    if header.orientation != 1 and not mosaic.ground:
        raise UserError(
            f"{path} is stored turned, and its windows would be too. Save it upright, as with "
            "`magick mogrify -auto-orient`."
        )
    if not (training.span or rules.scale):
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


def _idle_flag_warnings(named: Mapping[str, Any], rules: _Rules) -> Iterator[str]:
    """Warn of flags that apply to no file, or that cannot be applied as they were meant."""
    if rules.choice.bands or rules.choice.value_range:
        chosen = (rules.choice.applied(file_of(source)) for source in named.values())
        yield from (f"{text}." for text in rules.choice.unused(chosen))
    if rules.scale and not rules.training.span:
        span = rules.training.window_size.span
        yield f"{SIDE_UNKNOWN} --scale is taken as if they were {span} px."


def _tell_remembered_bands(named: Mapping[str, Any], choice: BandChoice) -> None:
    # Another camera may have as many bands, in another order.
    alike = defaultdict(list)
    for name, source in named.items():
        if isinstance(source, Banded | Mosaic):
            bands = () if choice.bands else source.bands
            ends = () if choice.value_range else source.value_range
            alike[as_flags(bands, ends)].append(name)
    for flags in filter(None, alike):
        log.info("%s read with %s, as the run remembers.", _subject(alike[flags]), flags)


def _tell_scales(mosaics: Mapping[str, Mosaic], given: GivenImages) -> None:
    alike = defaultdict(list)
    for name, mosaic in mosaics.items():
        alike[mosaic.windows.spans, mosaic.on_scale(), _is_coarse(mosaic)].append(name)
    for ((width, height), words, is_coarse), names in alike.items():
        text = f"{_subject(names)} read in windows of {width:,} × {height:,} px, {words}"
        if is_coarse:
            given.warn(text)
        else:
            log.info(text)


def _subject(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1:,} more are" if len(names) > 1 else f"{names[0]} is"
