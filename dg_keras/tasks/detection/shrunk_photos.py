"""Unlabelled photos that are far larger than those of training, and so are shrunk far more.

Such a photo shows either the usual scene in more pixels, or more ground, whose objects the
shrinking hides. Its size cannot tell which, so the detector looks at a few both whole and in parts.
It is surer of what it finds at the scale that it learnt.
"""

import io
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.io import images
from dg_keras.data.io.images import Source
from dg_keras.errors import UserError
from dg_keras.geo.mosaic import Mosaic, Patch
from dg_keras.runs.imagery import training_side
from dg_keras.runs.recorded import Recorded
from dg_keras.settings.config import Config
from dg_keras.tasks.detection.object_scale import SMALLEST_SIDE
from dg_keras.tasks.serving import Predictor

log = logging.getLogger(__name__)
LARGER, FAR_LARGER = 2, 3
"""Times the side of the training images. From the first a photo is looked into, and from the
second it gets no benefit of the doubt."""
CLEAR_LEAD = 0.03
"""In mean score."""
PHOTOS_TRIED = 4
PART_PLACES = (0.2, 0.5, 0.8)
"""Along the photo's diagonal."""


class _Evidence(NamedTuple):
    is_common: bool
    """Whether at least half of the looks found objects."""
    mean_score: float

    def outweighs(self, other: "_Evidence") -> bool:
        return self.is_common and self.mean_score > other.mean_score + CLEAR_LEAD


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
        tried = [named[name] for name in names[:: math.ceil(len(names) / PHOTOS_TRIED)]]
        whole = _evidence(predictor, tried)
        parts = _evidence(predictor, [part for photo in tried for part in _parts(photo, usual)])
        if whole.outweighs(parts):
            continue
        longest = max(names, key=sides.__getitem__)
        would_vanish = recorded.box_side * size / sides[longest] < SMALLEST_SIDE
        if parts.outweighs(whole) or (would_vanish and sides[longest] >= FAR_LARGER * usual):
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


def _parts(photo: Source, side: int) -> list[Source]:
    """Squares of it, each as large as a training image."""
    parts: list[Source] = []
    with suppress(UserError):
        picture = images.picture(photo)
        width, height = (min(length, side) for length in picture.size)
        for share in PART_PLACES:
            left, top = int(share * (picture.width - width)), int(share * (picture.height - height))
            part = picture.crop((left, top, left + width, top + height))
            part.save(encoded := io.BytesIO(), "PNG", compress_level=0)
            parts.append(encoded.getvalue())
    return parts


def _evidence(predictor: Predictor, looks: Sequence[Source]) -> _Evidence:
    """By the run's own threshold, so that another one changes no verdict."""
    threshold = predictor.network.score_threshold
    attempts = predictor.counting_above(threshold).attempts(list(looks))
    found = [each.above(threshold).scores for each in attempts if not isinstance(each, UserError)]
    if not (with_objects := [scores for scores in found if len(scores)]):
        return _Evidence(False, threshold)
    return _Evidence(
        2 * len(with_objects) >= len(found), float(np.concatenate(with_objects).mean())
    )


def _fault(name: str, side: int, usual: int, size: int, box_side: float) -> str:
    return (
        f"{name} is {side:,} px long, and the training images were {usual:,}. The run would shrink "
        f"it to {size} px, and objects like those of training from {box_side:.0f} to "
        f"{box_side * size / side:.1f} px, so its count may be far too low. If its objects are "
        f"about {box_side:.0f} px wide too, give predict or assess --scale 1, which reads it by "
        "tiles. If it shows what a training image does, in more pixels, give "
        f"--scale {usual / side:.3g}."
    )
