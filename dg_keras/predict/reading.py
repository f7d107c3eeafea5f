"""How each of a user's files is read: as a photo, as a mosaic by windows, or not at all."""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from dg_keras.config.keys import Config
from dg_keras.data.dataset import file_of
from dg_keras.data.domains.side_table import Grouping, areas_in
from dg_keras.data.io import image_facts, images, tiff
from dg_keras.data.io.bands import BandChoice, Banded, as_flags
from dg_keras.data.io.georeferencing import Ground
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.data.prediction import Scale
from dg_keras.errors import UserError, Warn, counted
from dg_keras.geo.mosaic import COARSE, Mosaic, UnusableMosaic, WindowSize
from dg_keras.predict import file_facts
from dg_keras.predict.answering import Job
from dg_keras.predict.disk_dict import DiskDict
from dg_keras.predict.given_images import GivenImages, columns_to_total_by
from dg_keras.predict.model import Model
from dg_keras.predict.reference import BRIGHTNESS
from dg_keras.predict.scale import (
    FEWEST_IN_GROUP,
    FEWEST_PIXELS,
    SAME_SCALE,
    as_scale,
    scale_on_ground,
)
from dg_keras.runs.recorded import band_choice, learnt_flaws

log = logging.getLogger(__name__)
LARGE = 2
"""The length, in windows, up to which a GeoTIFF may pass for a photo."""
OTHER_MAPS = (".vrt", ".ecw", ".sid", ".gpkg", ".mbtiles")
SIDE_UNKNOWN = "This run does not record how large its training images were, and they are gone."
READING_FLAGS = ("bands", "value_range", "scale", "training_pixel_size")
_FLAWLESS = ImageFacts()


class _Rules:
    """The `READING_FLAGS`, parsed and joined with what the run remembers."""

    def __init__(
        self, model: Model, flags: Mapping[str, Any], for_maps: bool, job: Callable[[], Job]
    ) -> None:
        self.job = cache(job)  # It searches for mosaics' scales.
        bands, value_range, scale, pixel_size = map(flags.get, READING_FLAGS)
        self.choice = band_choice(model.recorded, bands, value_range)
        self.is_detector = model.task.counts_objects
        self.scale, self.training = as_scale(scale), model.training_scale
        self.given = None if isinstance(self.scale, str) else Scale(self.scale, "given")
        self._pixel_size = Config(training_pixel_size=pixel_size).training_pixel_size
        if (self.given or pixel_size or for_maps) and not self.is_detector:
            raise UserError(
                "--geojson, --plots, --scale and --training_pixel_size are for detectors. This "
                "run is a classifier, which gives one label to a whole image."
            )
        # A flag may ask for places on a map, or for a scale that is worked out from them.
        self.needs_ground = for_maps or bool(pixel_size and not self.given)
        if for_maps:
            tiff.require_extra("Reading an orthomosaic")

    @cached_property
    def window_size(self) -> WindowSize:
        window = self.training.window_size
        return replace(window, pixel_size=self._pixel_size or window.pixel_size)

    def on_ground(self, name: str, source: Any, area: float | None) -> Scale | None:
        box_side = self.training.recorded.box_side
        return scale_on_ground(name, source, area, self.window_size, box_side)


def read_images(
    model: Model,
    given: GivenImages,
    flags: Mapping[str, Any],
    *,
    for_maps: bool = False,
    precision: str = "auto",
) -> GivenImages:
    """Settle how each file is read, refuse those that would give wrong answers, and warn.

    A refused file stops no other: it becomes a source that raises its fault when it is read.
    `flags` holds the `READING_FLAGS`, and any `side_csv` and `total_by`. `for_maps` says that
    places are wanted, as for --geojson. The network is loaded only to search a mosaic's scale.
    """
    rules = _Rules(model, flags, for_maps, lambda: Job(model, given, None, precision))
    if given.are_features:
        return given

    areas, groups = _from_side_table(given, flags) if rules.is_detector else ({}, {})
    named, photos, known, faults = DiskDict[Any](), DiskDict[Any](), DiskDict[Scale](), {}
    for name, source in given.named.items():
        try:
            read = _photo_or_mosaic(source, name in given.sides, areas.get(name), rules)
            if rules.is_detector and (scale := _known_scale(name, read, areas.get(name), rules)):
                known[name] = scale
        except UserError as error:
            read, faults[name] = None, str(error)
        named[name] = read
        if isinstance(read, Path | bytes | Banded):
            photos[name] = read
    inspected = file_facts.inspected(photos, given.workers)
    flawed = [(name, found) for name, found in _flaws_in(inspected) if found.flaw]
    faults |= _flawed_photos(model, DiskDict(_flaws_in(inspected))) if flawed else {}
    for name, fault in faults.items():
        named[name], inspected[name] = UnusableMosaic(given.named[name], fault), UserError(fault)

    lacks_ground = rules.needs_ground and not any(isinstance(x, Mosaic) for x in named.values())
    if faults:
        first = next(faults[name] for name in named if name in faults)
        if len(faults) == len(named) or (lacks_ground and not known):
            raise UserError(first)
        log.warning("Warning: %s will get no row. %s", counted(len(faults), "file"), first)

    for text in image_facts.flaw_warnings([pair for pair in flawed if pair[0] not in faults]):
        given.warn(text)
    if rules.choice.bands or rules.choice.value_range:
        for text in rules.choice.unused(rules.choice.applied(file_of(x)) for x in named.values()):
            given.warn(f"{text}.")
    if rules.given and not rules.training.span:
        given.warn(f"{SIDE_UNKNOWN} --scale is taken as if they were {rules.window_size.span} px.")
    if lacks_ground and not (for_maps or known):
        given.warn("--training_pixel_size applies to none of the images.")
    if areas and rules.scale == "auto" and not rules.window_size.pixel_size:
        log.info(
            "The areas set no scale, since the ground that a training pixel covers is not known. "
            "If you know it, give --training_pixel_size in metres."
        )
    _tell_how_they_are_read(named, rules.choice, given.warn)
    return replace(
        given,
        named=named,
        scale=rules.scale,
        known_scales=known,
        groups=groups,
        inspected=inspected,
    )


def _flaws_in(inspected: Mapping[str, Any]) -> Iterator[tuple[str, ImageFacts]]:
    for name, known in inspected.items():
        is_plain = isinstance(known, UserError) or not (known.flaw or known.bits)
        yield name, _FLAWLESS if is_plain else ImageFacts(flaw=known.flaw, bits=known.bits)


def _from_side_table(
    given: GivenImages, flags: Mapping[str, Any]
) -> tuple[dict[str, float], dict[str, str]]:
    """Read the square metres that each image covers, and the group that it is totalled in."""
    side_csv, columns = flags.get("side_csv"), columns_to_total_by(flags.get("total_by"))
    if not (side_csv or columns):
        return {}, {}
    grouping = Grouping.of(side_csv, columns, given.named)
    areas = areas_in(grouping.rows, side_csv, ignored=grouping.columns)
    keys, sizes = grouping.keys, Counter(grouping.keys.values())
    large = [name for name in keys if keys[name] and sizes[keys[name]] >= FEWEST_IN_GROUP]
    return areas, {name: "/".join(keys[name]) for name in large}


def _known_scale(name: str, photo: Any, area: float | None, rules: _Rules) -> Scale | None:
    """Give a photo's scale, if it is given or recorded."""
    if isinstance(photo, Mosaic):
        return None
    if rules.given or rules.scale == "off":
        return rules.given
    return rules.on_ground(name, photo, area)


def _photo_or_mosaic(source: Any, is_plain: bool, area: float | None, rules: _Rules) -> Any:
    """Return the source to read in place of one that was given, or raise `UserError`.

    `is_plain` says that it is known to be no TIFF, which spares opening it.
    """
    if isinstance(source, bytes):
        rules.choice.require_no_need(source)
    if not isinstance(source, Path):
        return rules.choice.applied(source)
    if source.suffix.lower() in OTHER_MAPS:
        raise UserError(
            f"{source} is a map in another format than GeoTIFF. Convert it: `gdal_translate "
            f"-co TILED=YES {source.name} {source.stem}.tif`."
        )
    photo, header = rules.choice.applied(source), None if is_plain else tiff.header_of(source)
    if not header or not _needs_windows(source, header, rules):
        return photo
    if not rules.is_detector:
        raise UserError(
            f"{source} is an orthomosaic, which only a detector reads. This run is a "
            "classifier: cut out each plot, as with `gdalwarp -cutline`, and give those."
        )
    return _mosaic(source, header, area, rules)


def _needs_windows(path: Path, header: tiff.TiffHeader, rules: _Rules) -> bool:
    """Tell whether a TIFF must be read as a mosaic.

    Any TIFF must if it is too large to decode, or has a --scale. A GeoTIFF must also if a flag
    needs its ground, if it is large, or if its objects would not be at their training size.
    """
    if rules.given or images.is_too_large(path, header.size):
        return True
    if not (rules.is_detector and tiff.is_georeferenced(path, header)):
        return False
    if rules.needs_ground or max(header.size) > LARGE * rules.window_size.span:
        return True
    window = rules.window_size
    if not (window.pixel_size and (ground := Ground.of(path))):
        return False
    fitted = 1 if rules.training.config.tile else window.span / max(header.size)
    ratios = (side / window.pixel_size / fitted for side in ground.pixel_sides)
    return any(abs(math.log(ratio)) > SAME_SCALE for ratio in ratios)


def _mosaic(path: Path, header: tiff.TiffHeader, area: float | None, rules: _Rules) -> Mosaic:
    """Open a TIFF as a mosaic, unless its values, orientation or scale would spoil the count."""
    tiff.require_extra(f"Reading {path}, an orthomosaic,")
    chosen = rules.choice.for_file(path, header.band_count, header.value_type)
    training, ground = rules.training, Ground.of(path)
    mosaic = Mosaic(
        path, header.size, chosen.bands, chosen.value_range, rules.window_size, rules.given, ground
    )
    with mosaic.raster() as raster:  # It asks for whatever the file leaves open.
        raster.require_fitting_range()
    if header.orientation != 1 and not ground:
        raise UserError(
            f"{path} is stored turned, and its windows would be too. Save it upright, as with "
            "`magick mogrify -auto-orient`."
        )
    if not (training.span or rules.given):
        raise UserError(
            f"The scale of {path} is unknown. {SIDE_UNKNOWN} Put them back; or add their "
            "longer side in pixels to the run's config.yaml, as `image_side` under `recorded`."
        )
    if not mosaic.has_scale:
        mosaic = replace(mosaic, known_scale=rules.on_ground(str(path), mosaic, area))
    if not mosaic.has_scale and rules.scale == "auto":
        found = rules.job().scale_of(mosaic)
        if found.fits:
            mosaic = replace(mosaic, known_scale=found)
    _ = mosaic.windows  # They refuse an unknown or absurd scale.
    box_side = (training.recorded.box_side or math.inf) / mosaic.scale.factor
    if _is_coarse(mosaic) and box_side < FEWEST_PIXELS:
        raise UserError(
            f"{path} is too coarse to count: at scale {mosaic.scale.factor:.3g}, an object as in "
            f"training is {box_side:.1f} of its pixels wide. See that --training_pixel_size "
            "is in metres; or, if its objects are larger, give --scale."
        )
    return mosaic


def _is_coarse(mosaic: Mosaic) -> bool:
    return mosaic.scale.how in ("pixel size", "area") and mosaic.scale.factor > COARSE


def _flawed_photos(model: Model, facts: Mapping[str, ImageFacts]) -> dict[str, str]:
    """Name the photos that would give wrong answers, such as a 12-bit camera's, and say why."""
    widespread = image_facts.widespread_flaws(facts, os.path.dirname)
    # With no sound 16-bit photo beside it, nothing says that a dark one is of a dark scene.
    deep = DiskDict(pair for pair in facts.items() if pair[1].bits)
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
