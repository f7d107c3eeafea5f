"""What a run keeps of its training images, to compare new ones with. Needs no TensorFlow.

It travels with the run, so it holds no picture and no image's name.
"""

import enum
import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dg_keras import files
from dg_keras.data.prediction import Observation

# SEAM How far features lie from the training images', and how far is ordinary for a new domain.


NEIGHBOURS = 5
ORDINARY_SHARE = 0.95
LONE_SOURCE_MARGIN = 1.5
"""About how much farther another domain lies than a domain's own far images do."""
LEAST_CUT = 1e-3


def unit(rows: np.ndarray) -> np.ndarray:
    rows = np.asarray(rows, np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def between(units: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each row of length 1 to each of the others."""
    return np.sqrt(np.maximum(2 - 2 * units @ others.T, 0))


def to_nearest(distances: np.ndarray) -> np.ndarray:
    """Each row's mean over its nearest few. An infinite distance marks one that may not count."""
    count = min(NEIGHBOURS, distances.shape[1])
    nearest = np.partition(distances, count - 1, axis=1)[:, :count]
    usable = np.isfinite(nearest)
    return np.where(usable, nearest, 0).sum(axis=1) / usable.sum(axis=1)


def calibrated_cut(features: np.ndarray, domains: np.ndarray, groups: np.ndarray) -> float:
    """The distance that few images exceed when their own domain is left out of the reference.

    A cut from within the domains would flag most images of any new site. With one domain there is
    nothing else, so that cut is widened; `groups` then keeps near copies from counting.
    """
    units = unit(features)
    kinds = ((domains, 1.0), (groups, LONE_SOURCE_MARGIN), (range(len(units)), LONE_SOURCE_MARGIN))
    for names, margin in kinds:
        if (kin := np.unique(names, return_inverse=True)[1]).any():
            distances = np.where(kin[:, None] == kin, np.inf, between(units, units))
            cut = margin * float(np.quantile(to_nearest(distances), ORDINARY_SHARE))
            return max(cut, LEAST_CUT)
    return math.inf


# SEAM Sharpness, exposure and object scale, against their range in training.
# SEAM
# SEAM A backbone is trained to see past blur and bad light, so its features miss much of them.


MEASURES = ("sharpness", "brightness", "glare", "object_side")
SHARPNESS, BRIGHTNESS, GLARE, OBJECT_SIDE = range(len(MEASURES))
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
    UNLIKE = enum.auto()
    BLURRED = enum.auto()
    DARK = enum.auto()
    GLARING = enum.auto()
    SMALL_OBJECTS = enum.auto()
    LARGE_OBJECTS = enum.auto()
    NO_OBJECTS = enum.auto()


REASON_WORDS = {
    Reason.UNLIKE: "unlike the training images",
    Reason.BLURRED: "more blurred than the training images",
    Reason.DARK: "darker than the training images",
    Reason.GLARING: "more washed out than the training images",
    Reason.SMALL_OBJECTS: "objects are smaller than in training",
    Reason.LARGE_OBJECTS: "objects are larger than in training",
    Reason.NO_OBJECTS: "nothing was found, unlike in the training images",
}


def reasons_in_words(reasons: int) -> list[str]:
    return [REASON_WORDS[reason] for reason in Reason(int(reasons))]


def measures_of(observation: Observation) -> np.ndarray:
    """In the order of `MEASURES`; NaN for what cannot be measured."""
    looks = [_look(pixels) for pixels in observation.pixels] or [(math.nan,) * 3]
    look = looks[0] if len(looks) == 1 else np.median(looks, axis=0)
    return np.array([*look, observation.object_side], np.float32)


def _look(pixels: np.ndarray) -> tuple[float, float, float]:
    """Brightness is that of the highlights, which a dark scene in good light still has."""
    grey = pixels @ _LUMA
    levels = np.sort(grey[::2, ::2], axis=None)
    return _sharpness(grey), levels[int(0.99 * (len(levels) - 1))], np.mean(levels >= 250).item()


def _sharpness(grey: np.ndarray) -> float:
    """Fine detail over coarse, so contrast cancels; along the worse axis, for a moving camera."""
    if min(grey.shape) <= 2 * _COARSE_STEP:
        return math.nan

    def energy(rows: np.ndarray, step: int) -> float:
        return np.square(rows[2 * step :] + rows[: -2 * step] - 2 * rows[step:-step]).mean()

    return min(
        math.sqrt(max(energy(rows, 1) - _ROUNDING_NOISE, 0) / max(energy(rows, _COARSE_STEP), 1e-6))
        for rows in (grey[:, ::2], grey[::2].T)
    )


def ranges_of(measures: np.ndarray) -> np.ndarray:
    """A row of lows and a row of highs; NaN where too little was measured."""
    columns = (column[np.isfinite(column)] for column in measures.T)
    fewest, tails = min(FEWEST_MEASURED, len(measures)), [TAIL, 1 - TAIL]
    ends = [np.quantile(own, tails) if len(own) >= fewest else [np.nan] * 2 for own in columns]
    return np.array(ends).T


def always_has_objects(measures: np.ndarray) -> bool:
    return bool(len(measures) and np.isnan(measures[:, OBJECT_SIDE]).mean() <= TAIL)


def failures(measures: np.ndarray, ranges: np.ndarray, expects_objects: bool) -> np.ndarray:
    """The `Reason`s of each row of measures."""
    below, above = measures < ranges[0] / MARGINS, measures > ranges[1] * MARGINS
    failed = {
        Reason.BLURRED: below[:, SHARPNESS],
        Reason.DARK: below[:, BRIGHTNESS],
        Reason.GLARING: measures[:, GLARE] > ranges[1, GLARE] + SPARE_GLARE,
        Reason.SMALL_OBJECTS: below[:, OBJECT_SIDE],
        Reason.LARGE_OBJECTS: above[:, OBJECT_SIDE],
        Reason.NO_OBJECTS: np.isnan(measures[:, OBJECT_SIDE]) & expects_objects,
    }
    return np.sum([rows * reason.value for reason, rows in failed.items()], axis=0)


VERSION = 2
READABLE_VERSIONS = (1, VERSION)
"""Raise both when features or measures change: a reference of another version is made again."""
MOST_ROWS = 2048


class Comparison(NamedTuple):
    novelty: float
    """The distance to the nearest training images, over the cut: above 1 is unlike them."""
    reasons: int
    """The `Reason`s for which the image is unfamiliar; 0 if it is not."""


@dataclass(frozen=True, eq=False)
class Reference:
    """A row for each of a sample of the training images, or of their tiles."""

    features: np.ndarray
    domains: np.ndarray
    labels: np.ndarray
    """Empty text where there is none."""
    cut: float
    source_count: int
    """How many domains the cut was calibrated across."""
    ranges: np.ndarray
    """As `plain_checks.ranges_of` gives them."""
    expects_objects: bool

    def compare(self, observation: Observation) -> Comparison:
        """A tiled image is as novel as its median tile."""
        novelty = float(to_nearest(self._gaps(observation))[0]) / self.cut
        measures = measures_of(observation)[None]
        reasons = failures(measures, self.ranges, self.expects_objects)[0]
        return Comparison(novelty, int(reasons) | Reason.UNLIKE * (novelty > 1))

    def nearest(self, observation: Observation, count: int) -> list[int]:
        """The rows that lie nearest to an image, or to its median tile."""
        return np.argsort(self._gaps(observation)[0], kind="stable")[:count].tolist()

    def joined(self, site: "Reference") -> "Reference":
        """With a site's images known too. The cut stays, or a very odd site would blunt it."""
        columns = ("features", "domains", "labels")
        both = {key: np.concatenate([getattr(self, key), getattr(site, key)]) for key in columns}
        kept = np.sort(round_robin(both["domains"], np.arange(len(both["domains"])))[:MOST_ROWS])
        both = {key: rows[kept] for key, rows in both.items()}
        lows, highs = np.stack([self.ranges, site.ranges], axis=1)
        wider = np.array([np.fmin(*lows), np.fmax(*highs)])
        return replace(
            self,
            **both,  # type: ignore[arg-type]
            ranges=np.where(np.isnan(self.ranges), np.nan, wider),
            expects_objects=self.expects_objects and site.expects_objects,
        )

    def write(self, path: Path) -> None:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        scale = np.abs(self.features).max() or np.float32(1)
        arrays["features"] = (self.features / scale).astype(np.float16)
        with files.atomic(path) as staged:
            np.savez_compressed(staged, version=VERSION, scale=scale, **arrays)

    @classmethod
    def read(cls, path: Path) -> "Reference | None":
        """None if it is absent, damaged or of another version."""
        arrays = files.read_arrays(path)
        if not arrays or arrays.get("version") not in READABLE_VERSIONS:
            return None
        arrays["features"] = arrays["features"].astype(np.float32) * arrays["scale"]
        # Version 1 also held thumbnails and names, which stay behind.
        kept = {field.name: arrays[field.name] for field in fields(cls)}
        values: dict = {key: rows if rows.ndim else rows.item() for key, rows in kept.items()}
        return cls(**values)

    def _gaps(self, observation: Observation) -> np.ndarray:
        """One row: the distances from the image, or from its median tile."""
        gaps = between(unit(observation.features), self._units)
        middle = np.argsort(to_nearest(gaps))[len(gaps) // 2]
        return gaps[middle : middle + 1]

    @cached_property
    def _units(self) -> np.ndarray:
        return unit(self.features)


def round_robin(kinds: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`rows`, with one of each kind before any kind's second; so any start of them is balanced."""
    taken: dict[object, int] = {}
    turns = []
    for kind in kinds[rows].tolist():
        turns.append(taken.get(kind, 0))
        taken[kind] = turns[-1] + 1
    return rows[np.argsort(turns, kind="stable")]
