"""Unlabelled photos that are far larger than those of training, and so are shrunk far more.

Such a photo shows either the usual scene in more pixels, or more ground, whose objects the
shrinking hides. Its size cannot tell which, so the detector looks at a few both whole and in parts.
In a photo of more ground, the parts show objects that the whole hid, and it is surer of those. What
they show within the whole's boxes says nothing: many objects are still found when enlarged.
"""

import io
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.io import images
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.geo.mosaic import Mosaic, Patch
from dg_keras.predict.predictor import Predictor
from dg_keras.runs.recorded import Recorded, training_side
from dg_keras.tasks.object_scale import SMALLEST_SIDE

log = logging.getLogger(__name__)
LARGER, FAR_LARGER = 2, 3
"""Times the side of the training images. From the first a photo is looked into, and from the
second it gets no benefit of the doubt."""
CLEAR_LEAD = 0.01
"""In mean score."""
SURE = 0.1
"""So far above the threshold, a box is seldom a false one."""
PHOTOS_TRIED, PHOTOS_SEARCHED = 4, 32
NOTHING = Prediction((), np.zeros(0), np.zeros((0, 4)))
PART_PLACES = (0.2, 0.5, 0.8)
"""Along the photo's diagonal."""


def shrunk_photos(
    predictor: Predictor, config: Config, recorded: Recorded, named: Mapping[str, Any]
) -> dict[str, str]:
    """By name, the fault of each photo that cannot be counted until its scale is given."""
    if config.tile or not recorded.box_side:
        return {}
    size, sides = predictor.image_size, _longer_sides(named)
    # A run that did not record its images' size would have to read its data.
    if max(sides.values(), default=0) < LARGER * (recorded.image_side or size):
        return {}
    usual = training_side(config, recorded) or size
    alike = defaultdict(list)
    for name, side in sides.items():
        if side >= LARGER * usual:
            alike[round(math.log2(side / usual))].append(name)
    faults = {}
    for names in alike.values():
        more_ground = _shows_more_ground(predictor, [named[name] for name in names], usual)
        if more_ground is False:
            continue
        longest = max(names, key=sides.__getitem__)
        would_vanish = recorded.box_side * size / sides[longest] < SMALLEST_SIDE
        if more_ground or (would_vanish and sides[longest] >= FAR_LARGER * usual):
            for name in names:
                faults[name] = _fault(name, sides[name], usual, size, recorded.box_side)
        elif would_vanish:
            fault = _fault(longest, sides[longest], usual, size, recorded.box_side)
            log.warning("Warning: %s", fault)
    return faults


def _longer_sides(named: Mapping[str, Any]) -> dict[str, int]:
    sides = {}
    for name, source in named.items():
        if not isinstance(source, Mosaic | Patch | np.ndarray):
            with suppress(UserError):  # It is reported when it is predicted.
                sides[name] = max(images.upright_size(source))
    return sides


def _shows_more_ground(predictor: Predictor, photos: Sequence[Source], side: int) -> bool | None:
    """None if the detector cannot tell. `side` is that of a training image."""
    tried = _spread(photos, PHOTOS_TRIED)
    wholes = _found(predictor, tried)
    verdict = _compare(predictor, tried, wholes, side)
    if _are_common([whole.scores for whole in wholes]) or len(photos) == len(tried):
        return verdict
    # Where most photos are empty, only those that show objects can tell.
    searched, sure = _spread(photos, PHOTOS_SEARCHED), predictor.network.score_threshold + SURE
    pairs = zip(searched, _found(predictor, searched), strict=True)
    showing = [(photo, whole) for photo, whole in pairs if (whole.scores > sure).any()]
    if len(showing) < 2:
        return verdict
    tried, wholes = map(list, zip(*showing[:PHOTOS_TRIED], strict=True))
    return _compare(predictor, tried, wholes, side)


def _compare(
    predictor: Predictor, photos: Sequence[Source], wholes: Sequence[Prediction], side: int
) -> bool | None:
    """Whether the parts show surer objects than the whole photos, which those have missed."""
    parts = [
        (part, corner, whole)
        for photo, whole in zip(photos, wholes, strict=True)
        for part, corner in _parts(photo, side)
    ]
    in_parts = _found(predictor, [part for part, _, _ in parts])
    missed = [
        found.scores[_lie_outside(found, corner, whole)]
        for found, (_, corner, whole) in zip(in_parts, parts, strict=True)
    ]
    seen, threshold = [whole.scores for whole in wholes], predictor.network.score_threshold
    lead = _mean(missed, threshold) - _mean(seen, threshold)
    is_far_larger = max(images.upright_size(photos[0])) >= FAR_LARGER * side
    if lead > (-CLEAR_LEAD if is_far_larger else CLEAR_LEAD) and _are_common(missed):
        return True
    # A detector that has barely learnt is as sure of whatever it is shown.
    best = [found.scores.max(initial=threshold) for found in (*wholes, *in_parts)]
    can_tell = abs(lead) > CLEAR_LEAD and np.ptp(best) > SURE / 2
    return False if can_tell and _are_common(seen) else None


def _lie_outside(part: Prediction, corner: tuple[int, int], whole: Prediction) -> np.ndarray:
    """Whether the middle of each of a part's boxes is in none of the whole photo's."""
    assert part.boxes is not None and whole.boxes is not None
    middles = (part.boxes.reshape(-1, 2, 2).mean(axis=1) + corner)[:, None]
    within = (whole.boxes[:, :2] <= middles) & (middles <= whole.boxes[:, 2:])
    return ~within.all(axis=2).any(axis=1)


def _are_common(scores: Sequence[np.ndarray]) -> bool:
    """Whether at least half of the looks found objects."""
    return 2 * sum(len(own) > 0 for own in scores) >= max(len(scores), 1)


def _mean(scores: Sequence[np.ndarray], if_none: float) -> float:
    joined = np.concatenate([[], *scores])
    return float(joined.mean()) if len(joined) else if_none


def _spread(photos: Sequence[Source], count: int) -> list[Source]:
    return list(photos[:: math.ceil(len(photos) / count)])


def _parts(photo: Source, side: int) -> Iterator[tuple[Source, tuple[int, int]]]:
    """Squares of it, each as large as a training image, and their top left corners."""
    with suppress(UserError):
        picture = images.picture(photo)
        width, height = (min(length, side) for length in picture.size)
        for share in PART_PLACES:
            left, top = int(share * (picture.width - width)), int(share * (picture.height - height))
            part = picture.crop((left, top, left + width, top + height))
            part.save(encoded := io.BytesIO(), "PNG", compress_level=0)
            yield encoded.getvalue(), (left, top)


def _found(predictor: Predictor, looks: list[Source]) -> list[Prediction]:
    """By the run's own threshold, so that another one changes no verdict."""
    threshold = predictor.network.score_threshold
    attempts = predictor.counting_above(threshold).attempts(looks) if looks else ()
    return [NOTHING if isinstance(each, UserError) else each.above(threshold) for each in attempts]


def _fault(name: str, side: int, usual: int, size: int, box_side: float) -> str:
    return (
        f"{name} is {side:,} px long, and the training images were {usual:,}. The run would shrink "
        f"it to {size} px, and objects like those of training from {box_side:.0f} to "
        f"{box_side * size / side:.1f} px, so its count may be far too low. If its objects are "
        f"about {box_side:.0f} px wide too, give predict or assess --scale 1, which reads it by "
        "tiles. If it shows what a training image does, in more pixels, give "
        f"--scale {usual / side:.3g}."
    )
