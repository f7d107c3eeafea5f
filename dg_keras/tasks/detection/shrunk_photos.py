"""Unlabelled photos that are far larger than those of training, and so are shrunk far more.

Such a photo shows either the usual scene in more pixels, or more ground, whose objects the
shrinking hides. Its size cannot tell which, so the detector looks at a few both whole and in parts.
"""

import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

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

LARGER = 3
"""Times the side of the training images, from which a photo is looked into."""
PHOTOS_TRIED = 4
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
        tried = [named[name] for name in names[:: math.ceil(len(names) / PHOTOS_TRIED)]]
        whole = _evidence(predictor, tried)
        parts = _evidence(predictor, [part for photo in tried for part in _parts(photo, usual)])
        would_vanish = recorded.box_side * size / max(map(sides.__getitem__, names)) < SMALLEST_SIDE
        if _outweighs(parts, whole) or (would_vanish and not _outweighs(whole, parts)):
            for name in names:
                faults[name] = _fault(name, sides[name], usual, size, recorded.box_side)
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


def _evidence(predictor: Predictor, looks: Sequence[Source]) -> np.ndarray:
    """For each look, how far its boxes' scores pass the run's own threshold, in sum."""
    threshold = predictor.network.score_threshold
    attempts = predictor.counting_above(threshold).attempts(list(looks))
    found = [each.scores - threshold for each in attempts if not isinstance(each, UserError)]
    return np.array([np.maximum(margins, 0).sum() for margins in found] or [0])


def _outweighs(evidence: np.ndarray, other: np.ndarray) -> bool:
    return bool(np.median(evidence) > 0 and evidence.mean() > 2 * other.mean())


def _fault(name: str, side: int, usual: int, size: int, box_side: float) -> str:
    return (
        f"{name} is {side:,} px long, and the training images were {usual:,}. The run would shrink "
        f"it to {size} px, and objects like those of training from {box_side:.0f} to "
        f"{box_side * size / side:.1f} px, so its count would be wrong. If its objects are about "
        f"{box_side:.0f} px wide too, give predict or assess --scale 1, which reads it by tiles. "
        f"If it shows a training image's view in more pixels, give --scale {usual / side:.3g}."
    )
