"""The scale at which a detector sees new images, against that of its training images.

A photo that is far larger than those of training shows either the usual scene in more pixels, or
more ground, whose objects the shrinking hides. Its size cannot tell which, so the detector looks at
a few both whole and in parts. In a photo of more ground, the parts show objects that the whole hid,
and it is surer of those. What they show within the whole's boxes says nothing: many objects are
still found when enlarged. The trial can err, mostly on a single photo or at only twice the length.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.io import images
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.geo.ground import Ground
from dg_keras.geo.mosaic import SPANS, Mosaic, Patch, WindowSize
from dg_keras.predict.given_images import as_png
from dg_keras.runs.migrate import training_pixel_size, training_side
from dg_keras.runs.recorded import Recorded
from dg_keras.tasks.object_scale import SMALLEST_SIDE, span_of

if TYPE_CHECKING:
    from dg_keras.predict.predictor import Predictor

log = logging.getLogger(__name__)
SAME_SCALE = 0.05  # The largest difference between the logarithms of equal scales.
BOXES_IN_OVERLAP = 3  # The overlap of an untiled run's windows, in its boxes' usual shorter sides.
LARGER = 2  # The multiple of a training image's side from which a photo is tried in parts.
FAR_LARGER = 3  # The multiple from which an unclear trial may refuse it.
CLEAR_LEAD = 0.01  # A clear difference in mean score.
SURE = 0.1  # The margin over the threshold beyond which a box is seldom false.
PHOTOS_TRIED, PHOTOS_SEARCHED = 4, 32
NOTHING = Prediction((), np.zeros(0), np.zeros((0, 4)))
PART_PLACES = (0.2, 0.5, 0.8)  # Where parts are cut, along the photo's diagonal.


@dataclass(frozen=True)
class TrainingScale:
    """The size and ground of a detector's training images or tiles. Lazy, as it may read data."""

    config: Config
    recorded: Recorded
    given_pixel_size: float | None = None

    @cached_property
    def span(self) -> int | None:
        """A window's side in the pixels of the training images, if that is known."""
        if self.config.tile:
            return span_of(self.config)
        return training_side(self.config, self.recorded)

    @cached_property
    def window_size(self) -> WindowSize:
        """The windows that show as much as a training image, or a tile, did."""
        side = int(self.config.image_size)
        span = self.span or side
        if self.config.tile:
            overlap = int(self.config.tile_overlap)
        else:
            overlap = math.ceil(BOXES_IN_OVERLAP * (self.recorded.box_side or span / 12))
            overlap = min(max(overlap, span // 8), span // 2)
        pixel_size = self.given_pixel_size or training_pixel_size(self.config, self.recorded)
        return WindowSize(side, span, overlap, pixel_size)

    def differs_from(self, geotiff: Path, size: tuple[int, int]) -> bool:
        """Tell whether a GeoTIFF, read as a photo, would show objects at another size."""
        window = self.window_size
        if not (window.pixel_size and (ground := Ground.of(geotiff))):
            return False
        fitted = 1 if self.config.tile else window.span / max(size)
        ratios = (side / window.pixel_size / fitted for side in ground.pixel_sides)
        return any(abs(math.log(ratio)) > SAME_SCALE for ratio in ratios)


def at_scale(predictor: "Predictor", scale: float, window: WindowSize) -> "Predictor":
    """Make a detector cover photos with tiles that, at this scale, match a training image."""
    from dg_keras.pipeline.preprocessing import Tiling
    from dg_keras.predict.detector import TiledPredictor

    span, overlap = round(window.span / scale), round(window.overlap / scale)
    if span < SPANS[0]:
        raise UserError(f"At --scale {scale:g}, a tile would cover only {span} px. Lower it.")
    tiling = Tiling(predictor.image_size, span, overlap)
    tiled = TiledPredictor(predictor.network, predictor.classes, tiling)
    return tiled.computed_by(predictor.engine).observing().counting_above(predictor.threshold)


def shrunk_photos(
    predictor: "Predictor", config: Config, recorded: Recorded, named: Mapping[str, Any]
) -> dict[str, str]:
    """Name the photos that cannot be counted until their scale is given, and say why."""
    if config.tile or not (box_side := recorded.box_side):
        return {}
    size, sides = predictor.image_size, _longer_sides(named)
    # A run that did not record its images' size would have to read its data.
    if max(sides.values(), default=0) < LARGER * (recorded.image_side or size):
        return {}
    usual = training_side(config, recorded) or size

    def fault(name: str) -> str:
        side = sides[name]
        return (
            f"{name} is {side:,} px long, and the training images were {usual:,}. The run would "
            f"shrink it to {size} px, and objects like those of training from {box_side:.0f} to "
            f"{box_side * size / side:.1f} px, so its count may be far too low. If its objects are "
            f"about {box_side:.0f} px wide too, give predict or assess --scale 1, which reads it "
            "by tiles. If it shows what a training image does, in more pixels, give "
            f"--scale {usual / side:.3g}."
        )

    alike = defaultdict(list)
    for name, side in sides.items():
        if side >= LARGER * usual:
            alike[round(math.log2(side / usual))].append(name)
    faults: dict[str, str] = {}
    for names in alike.values():
        more_ground = _shows_more_ground(predictor, [named[name] for name in names], usual)
        if more_ground is False:
            continue
        longest = max(names, key=sides.__getitem__)
        would_vanish = box_side * size / sides[longest] < SMALLEST_SIDE
        if more_ground or (would_vanish and sides[longest] >= FAR_LARGER * usual):
            faults |= {name: fault(name) for name in names}
        elif would_vanish:
            log.warning("Warning: %s", fault(longest))
    return faults


def _longer_sides(named: Mapping[str, Any]) -> dict[str, int]:
    sides = {}
    for name, source in named.items():
        if not isinstance(source, Mosaic | Patch | np.ndarray):
            with suppress(UserError):  # It is reported when it is predicted.
                sides[name] = max(images.upright_size(source))
    return sides


def _shows_more_ground(predictor: "Predictor", photos: Sequence[Source], side: int) -> bool | None:
    """Tell whether photos show more ground than training images of this side; None if unclear."""
    tried = _spread(photos, PHOTOS_TRIED)
    wholes = _detect(predictor, tried)
    if len(tried) < len(photos) and not _most_have_objects([whole.scores for whole in wholes]):
        # Where most photos are empty, only those that show objects can tell.
        searched = _spread(photos, PHOTOS_SEARCHED)
        sure = predictor.network.score_threshold + SURE
        pairs = zip(searched, _detect(predictor, searched), strict=True)
        showing = [(photo, whole) for photo, whole in pairs if (whole.scores > sure).any()]
        if len(showing) >= 2:
            tried = [photo for photo, _ in showing[:PHOTOS_TRIED]]
            wholes = [whole for _, whole in showing[:PHOTOS_TRIED]]
    return _parts_show_more(predictor, tried, wholes, side)


def _parts_show_more(
    predictor: "Predictor", photos: Sequence[Source], wholes: Sequence[Prediction], side: int
) -> bool | None:
    """Tell whether parts of photos show surer objects, which the whole photos missed."""
    parts = [
        (part, corner, whole)
        for photo, whole in zip(photos, wholes, strict=True)
        for part, corner in _parts(photo, side)
    ]
    in_parts = _detect(predictor, [part for part, _, _ in parts])
    missed = [
        _scores_outside(found, corner, whole)
        for found, (_, corner, whole) in zip(in_parts, parts, strict=True)
    ]
    seen, threshold = [whole.scores for whole in wholes], predictor.network.score_threshold
    lead = _mean(missed, threshold) - _mean(seen, threshold)
    is_far_larger = max(images.upright_size(photos[0])) >= FAR_LARGER * side
    if lead > (-CLEAR_LEAD if is_far_larger else CLEAR_LEAD) and _most_have_objects(missed):
        return True
    # A detector that has barely learnt is as sure of whatever it is shown.
    best = [found.scores.max(initial=threshold) for found in (*wholes, *in_parts)]
    can_tell = abs(lead) > CLEAR_LEAD and np.ptp(best) > SURE / 2
    if can_tell and _most_have_objects(seen):
        return False
    return None


def _scores_outside(part: Prediction, corner: tuple[int, int], whole: Prediction) -> np.ndarray:
    """Return the scores of a part's boxes whose middles lie in none of the whole photo's."""
    assert part.boxes is not None and whole.boxes is not None
    middles = (part.boxes.reshape(-1, 2, 2).mean(axis=1) + corner)[:, None]
    within = (whole.boxes[:, :2] <= middles) & (middles <= whole.boxes[:, 2:])
    return part.scores[~within.all(axis=2).any(axis=1)]


def _most_have_objects(scores: Sequence[np.ndarray]) -> bool:
    return 2 * sum(len(own) > 0 for own in scores) >= max(len(scores), 1)


def _mean(scores: Sequence[np.ndarray], if_none: float) -> float:
    joined = np.concatenate([[], *scores])
    return float(joined.mean()) if len(joined) else if_none


def _spread(photos: Sequence[Source], count: int) -> list[Source]:
    return list(photos[:: math.ceil(len(photos) / count)])


def _parts(photo: Source, side: int) -> Iterator[tuple[Source, tuple[int, int]]]:
    """Cut squares of this side from a photo, each with its top left corner."""
    with suppress(UserError):
        picture = images.picture(photo)
        width, height = min(picture.width, side), min(picture.height, side)
        for share in PART_PLACES:
            left, top = int(share * (picture.width - width)), int(share * (picture.height - height))
            yield as_png(picture.crop((left, top, left + width, top + height))), (left, top)


def _detect(predictor: "Predictor", sources: list[Source]) -> list[Prediction]:
    """Detect by the run's own threshold, so that another one changes no verdict."""
    threshold = predictor.network.score_threshold
    attempts = predictor.counting_above(threshold).attempts(sources)
    return [NOTHING if isinstance(each, UserError) else each.above(threshold) for each in attempts]
