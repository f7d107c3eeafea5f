"""What a run keeps of its training images, to tell whether a new image is like them.

Features give an image's novelty. A backbone is trained to see past blur and bad light, so
sharpness, exposure and the objects' size are measured apart, against their range in training.
A reference travels with the run, so it holds no picture and no image's name.
"""

import enum
import math
from collections import Counter
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from dg_keras import files
from dg_keras.data.prediction import Observation, Scale

# Raise both when features or measures change: a reference of another version is made again.
VERSION = 2
READABLE_VERSIONS = (1, VERSION)
MOST_ROWS = 2048

NEIGHBOURS = 5
ORDINARY_SHARE = 0.95
LONE_SOURCE_MARGIN = 1.5
"""About how much farther another domain lies than a domain's own far images do."""
LEAST_CUT = 1e-3
PADDED_NOVELTY = 0.4
"""A padded photo lies farther off, by about this power of the share of the side that it fills."""

SHARPNESS, BRIGHTNESS, GLARE, OBJECT_SIDE = range(4)  # The columns of `measures_of`.
TAIL = 0.02
"""The share of training images at each end of a range that may be faulty themselves."""
MARGINS = np.array([1.3, 1.8, 1.0, 1.4])
"""The factors by which a new site may ordinarily lie outside the training range."""
SPARE_GLARE = 0.2
FEWEST_MEASURED = 8
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_COARSE_STEP = 4
_ROUNDING_NOISE = 0.5  # The variance that whole grey levels give a second difference.


class Reason(enum.IntFlag):
    """Why an image is unfamiliar."""

    UNLIKE = enum.auto()
    BLURRED = enum.auto()
    DARK = enum.auto()
    GLARING = enum.auto()
    SMALL_OBJECTS = enum.auto()
    LARGE_OBJECTS = enum.auto()
    NO_OBJECTS = enum.auto()
    NO_SCALE = enum.auto()


REASON_WORDS = {
    Reason.UNLIKE: "unlike the training images",
    Reason.BLURRED: "more blurred than the training images",
    Reason.DARK: "darker than the training images",
    Reason.GLARING: "more washed out than the training images",
    Reason.SMALL_OBJECTS: "objects are smaller than in training",
    Reason.LARGE_OBJECTS: "objects are larger than in training",
    Reason.NO_OBJECTS: "nothing was found, unlike in the training images",
    Reason.NO_SCALE: "no scale fits the objects",
}


class Familiarity(NamedTuple):
    novelty: float
    """The distance to the nearest training images, over the cut: above 1 is unlike them."""
    reasons: int
    """The `Reason`s for which the image is unfamiliar; 0 if it is not."""


@dataclass(frozen=True, eq=False)
class Reference:
    """A row for each of a sample of the training images, or of their tiles."""

    features: np.ndarray
    domains: np.ndarray
    labels: np.ndarray  # Empty text where there is none.
    cut: float
    """The distance beyond which an image is unlike the training images: `calibrated_cut`."""
    source_count: int
    """How many domains the cut was calibrated across."""
    ranges: np.ndarray
    """A row of the measures' lows and a row of their highs; NaN where too little was measured."""
    expects_objects: bool
    sureness: float = 0.0
    """A detector's `sureness_of` these images, or 0 if that is not known."""
    left_out_labels: np.ndarray = field(default_factory=lambda: np.array([], str))
    """Each row's label by the classifier that left its domain out; no rows if there was none."""

    @classmethod
    def of(
        cls,
        features: np.ndarray,
        measures: np.ndarray,
        domains: np.ndarray,
        groups: np.ndarray,
        labels: np.ndarray,
    ) -> "Reference":
        """Summarise images, given a row of each argument for each."""
        fewest, ranges = min(FEWEST_MEASURED, len(measures)), np.full((2, len(MARGINS)), np.nan)
        for at, column in enumerate(measures.T):
            known = column[np.isfinite(column)]
            if len(known) >= fewest:
                ranges[:, at] = np.quantile(known, [TAIL, 1 - TAIL])
        cut = calibrated_cut(features, domains, groups)
        expects_objects = bool(np.isnan(measures[:, OBJECT_SIDE]).mean() <= TAIL)
        return cls(features, domains, labels, cut, len(set(domains)), ranges, expects_objects)

    def compare(self, observation: Observation, scale: Scale | None = None) -> Familiarity:
        """Judge an image that was read at `scale`. A tiled one is as novel as its median tile.

        The objects' size tells only whether a scale that the user gave is right.
        """
        novelty = float(_to_nearest(self._distances_from(observation))[0]) / self.cut
        novelty *= observation.filled**PADDED_NOVELTY
        measures = measures_of(observation, scale.factor if scale else 1)
        lows, highs = self.ranges
        judges_size = not scale or scale.how == "given"
        below, above = measures < lows / MARGINS, measures > highs * MARGINS
        failed = {
            Reason.UNLIKE: novelty > 1,
            Reason.BLURRED: below[SHARPNESS],
            Reason.DARK: below[BRIGHTNESS],
            Reason.GLARING: measures[GLARE] > highs[GLARE] + SPARE_GLARE,
            Reason.SMALL_OBJECTS: judges_size and below[OBJECT_SIDE],
            Reason.LARGE_OBJECTS: judges_size and above[OBJECT_SIDE],
            Reason.NO_OBJECTS: self.expects_objects and np.isnan(measures[OBJECT_SIDE]),
            Reason.NO_SCALE: scale and not scale.fits,
        }
        return Familiarity(novelty, sum(reason for reason, holds in failed.items() if holds))

    def nearest(self, observation: Observation, count: int) -> list[int]:
        """Find the rows that lie nearest to an image, or to its median tile."""
        return np.argsort(self._distances_from(observation)[0], kind="stable")[:count].tolist()

    def joined(self, site: "Reference") -> "Reference":
        """Add a site's images. The cut stays, or a very odd site would blunt it."""
        domains = np.concatenate([self.domains, site.domains])
        kept = np.sort(round_robin(domains, np.arange(len(domains)))[:MOST_ROWS])
        lows, highs = np.stack([self.ranges, site.ranges], axis=1)
        wider = np.array([np.fmin(*lows), np.fmax(*highs)])
        return replace(
            self,
            features=np.concatenate([self.features, site.features])[kept],
            domains=domains[kept],
            labels=np.concatenate([self.labels, site.labels])[kept],
            left_out_labels=self.left_out_labels[:0],
            ranges=np.where(np.isnan(self.ranges), np.nan, wider),
            expects_objects=self.expects_objects and site.expects_objects,
        )

    def write(self, path: Path) -> None:
        arrays = {each.name: getattr(self, each.name) for each in fields(self)}
        scale = np.abs(self.features).max() or np.float32(1)
        arrays["features"] = (self.features / scale).astype(np.float16)
        with files.atomic(path) as staged:
            np.savez_compressed(staged, version=VERSION, scale=scale, **arrays)

    @classmethod
    def read(cls, path: Path) -> "Reference | None":
        """Read a reference, unless it is absent, damaged or of another version."""
        arrays = files.read_arrays(path)
        if not arrays or arrays.get("version") not in READABLE_VERSIONS:
            return None
        arrays["features"] = arrays["features"].astype(np.float32) * arrays["scale"]
        # Version 1 also held thumbnails and names, which stay behind.
        kept = {each.name: arrays[each.name] for each in fields(cls) if each.name in arrays}
        values: dict = {key: rows if rows.ndim else rows.item() for key, rows in kept.items()}
        return cls(**values)

    def _distances_from(self, observation: Observation) -> np.ndarray:
        """Return one row of distances: from the image, or from its median tile."""
        distances = _between(_unit(observation.features), self._units)
        middle = np.argsort(_to_nearest(distances))[len(distances) // 2]
        return distances[middle : middle + 1]

    @cached_property
    def _units(self) -> np.ndarray:
        return _unit(self.features)


def reasons_in_words(reasons: int) -> list[str]:
    return [REASON_WORDS[reason] for reason in Reason(int(reasons))]


def round_robin(kinds: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Order `rows` with one of each kind before any kind's second, so any start is balanced."""
    taken, turns = Counter[object](), []
    for kind in kinds[rows].tolist():
        taken[kind] += 1
        turns.append(taken[kind])
    return rows[np.argsort(turns, kind="stable")]


def calibrated_cut(features: np.ndarray, domains: np.ndarray, groups: np.ndarray) -> float:
    """Find the distance that few images exceed when their own domain is left out.

    A cut from within the domains would flag most images of any new site. With one domain there is
    nothing else, so that cut is widened; `groups` then keeps near copies from counting.
    """
    units = _unit(features)
    kinds = ((domains, 1.0), (groups, LONE_SOURCE_MARGIN), (range(len(units)), LONE_SOURCE_MARGIN))
    for names, margin in kinds:
        ids = np.unique(names, return_inverse=True)[1]
        if ids.any():
            distances = np.where(ids[:, None] == ids, np.inf, _between(units, units))
            cut = margin * float(np.quantile(_to_nearest(distances), ORDINARY_SHARE))
            return max(cut, LEAST_CUT)
    return math.inf


def nearest_rows(
    features: np.ndarray, others: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Give the positions of each row's `count` nearest `others`, nearest first, and how far."""
    distances, count = _between(_unit(features), _unit(others)), min(count, len(others))
    nearest = np.argpartition(distances, range(count), axis=1)[:, :count]
    return nearest, np.take_along_axis(distances, nearest, axis=1)


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = np.asarray(rows, np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def _between(units: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(2 - 2 * units @ others.T, 0))


def _to_nearest(distances: np.ndarray) -> np.ndarray:
    """Average each row's few least distances. An infinite one marks an image that may not count."""
    count = min(NEIGHBOURS, distances.shape[1])
    nearest = np.partition(distances, count - 1, axis=1)[:, :count]
    usable = np.isfinite(nearest)
    return np.where(usable, nearest, 0).sum(axis=1) / usable.sum(axis=1)


def measured(observation: Observation, scale: float = 1) -> Observation:
    """Put the measures of an observation's pixels in their place, so that it is small to keep."""
    quality = [list(map(float, _photo_quality(pixels, scale))) for pixels in observation.pixels]
    # A copy, since a row would keep its whole batch in memory.
    features = observation.features.copy()
    return replace(
        observation, features=features, pixels=(), quality=quality or observation.quality
    )


def measures_of(observation: Observation, scale: float = 1) -> np.ndarray:
    """Measure sharpness, brightness, glare and the objects' side; NaN for what cannot be."""
    each = observation.quality or measured(observation, scale).quality or [(math.nan,) * 3]
    quality = each[0] if len(each) == 1 else np.median(each, axis=0)
    return np.array([*quality, observation.object_side], np.float32)


def _photo_quality(pixels: np.ndarray, scale: float) -> tuple[float, float, float]:
    grey = pixels @ _LUMA
    levels = np.sort(grey[::2, ::2], axis=None)
    highlights = levels[int(0.99 * (len(levels) - 1))]  # A dark scene in good light has them too.
    return _sharpness(_unenlarged(grey, scale)), highlights, np.mean(levels >= 250).item()


def _unenlarged(grey: np.ndarray, scale: float) -> np.ndarray:
    """Undo a bilinear enlargement by least squares, since it would pass for blur.

    A shrunk image stays as the network saw it: blur that shrinking hides does no harm.
    """
    if scale <= 1:
        return grey
    from scipy import ndimage

    height, width = (max(round(side / scale), 1) for side in grey.shape)
    picture = Image.fromarray(grey.astype(np.float32))
    # There and back smooths by a cubic B-spline, which is what this filter inverts.
    return ndimage.spline_filter(
        np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR))
    )


def _sharpness(grey: np.ndarray) -> float:
    """Divide fine detail by coarse, so contrast cancels; along the worse axis, for motion blur."""
    if min(grey.shape) <= 2 * _COARSE_STEP:
        return math.nan

    def energy(rows: np.ndarray, step: int) -> float:
        return np.square(rows[2 * step :] + rows[: -2 * step] - 2 * rows[step:-step]).mean()

    return min(
        math.sqrt(max(energy(rows, 1) - _ROUNDING_NOISE, 0) / max(energy(rows, _COARSE_STEP), 1e-6))
        for rows in (grey[:, ::2], grey[::2].T)
    )
