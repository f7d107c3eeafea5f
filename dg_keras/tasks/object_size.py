"""Estimate how wide the objects are that points mark.

Objects seldom overlap much, so the gaps between near neighbours bound their size. That is enough in
a crowd. Where objects are few and far apart, the pictures tell: around a point, colours differ most
from their surroundings at the object's own width.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from dg_keras.data.dataset import Example, images_of
from dg_keras.data.io import images
from dg_keras.errors import UserError

SMALLEST = 4  # Pixels.
NEAR_SHARE = 0.25  # The share of objects whose nearest neighbour is taken to touch them.
FEWEST_GAPS = 5
MOST_IMAGES, POINTS_EACH = 12, 20
PATCH = 12
"""The pixels to which the surroundings of a point are reduced: twice the width that is tried."""
SLACK = 1.25
"""How many times wider than its contrast an object may be, as a long or a ragged one is."""
LEAST_CONTRAST = 1.0  # In levels of 255. With less, the pictures tell nothing.
BLIND_SIZE = 32  # Pixels, where neither gaps nor pictures tell.


def estimated_size(examples: Sequence[Example]) -> float:
    """Estimate the objects' usual width in the images' pixels. Any image may be missing."""
    marked = sorted((e for e in set(examples) if e.box_labels), key=lambda e: e.name)
    bounds = [size for size in (_near_gap(marked), SLACK * _contrast_width(marked)) if size]
    # In quarters of an octave, so that the folds and seeds of a study mostly agree.
    quarters = round(4 * math.log2(max(min(bounds, default=BLIND_SIZE), SMALLEST)))
    return float(round(2 ** (quarters / 4)))


def _near_gap(marked: Sequence[Example]) -> float:
    """Measure the distance between near neighbours, or give 0 if too few objects have one."""
    crowds = (np.unique(example.centres, axis=0) for example in marked)
    gaps = [gap for own in crowds if len(own) > 1 for gap in KDTree(own).query(own, 2)[0][:, 1]]
    return float(np.quantile(gaps, NEAR_SHARE)) if len(gaps) >= FEWEST_GAPS else 0


def _contrast_width(marked: Sequence[Example]) -> float:
    """Find the width at which objects usually stand out most, or give 0 if they never do."""
    widths = []
    for example in marked[:: math.ceil(len(marked) / MOST_IMAGES) or 1]:
        with suppress(UserError):
            picture, points = images.picture(images_of([example])[0]), example.centres
            widths += _widths_in(picture, points[:: math.ceil(len(points) / POINTS_EACH)])
    return float(np.median(widths)) if widths else 0


def _widths_in(picture: Image.Image, points: np.ndarray) -> list[float]:
    """Find for each point the width of the disc that differs most from the ring around it."""
    tried = 2 ** np.arange(math.log2(SMALLEST), math.log2(max(*picture.size, 16) / 2), 0.25)
    radii = np.hypot(*np.mgrid[:PATCH, :PATCH] - (PATCH - 1) / 2) / (PATCH / 4)
    disc, ring = radii <= 1, (radii > 1) & (radii <= 1.5)
    contrasts = np.zeros((len(points), len(tried)))
    shown, factor = picture, 1
    for column, width in enumerate(tried):
        while 2 * width / factor > 4 * PATCH:
            shown, factor = shown.reduce(2), 2 * factor
        for row, point in enumerate(points):
            frame = np.concatenate([point - width, point + width]) / factor
            patch = _patch(shown, frame)
            inner, outer = (patch[part & (patch[..., 3] > 250), :3] for part in (disc, ring))
            if len(inner) and len(outer):
                contrasts[row, column] = np.linalg.norm(inner.mean(axis=0) - outer.mean(axis=0))
    return tried[contrasts.argmax(axis=1)][contrasts.max(axis=1) > LEAST_CONTRAST].tolist()


def _patch(picture: Image.Image, frame: np.ndarray) -> np.ndarray:
    """Reduce a square to `PATCH` pixels of RGBA. What lies outside the picture is transparent."""
    whole = np.concatenate([np.floor(frame[:2]), np.ceil(frame[2:])]).astype(int)
    inside = np.clip(whole, 0, np.tile(picture.size, 2))
    canvas = Image.new("RGBA", tuple(whole[2:] - whole[:2]))
    canvas.paste(picture.crop(tuple(inside.tolist())), tuple(inside[:2] - whole[:2]))
    within = tuple(frame - np.tile(whole[:2], 2))
    return np.asarray(canvas.resize((PATCH, PATCH), Image.Resampling.BOX, within), float)
