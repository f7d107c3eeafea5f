"""What a run keeps of its training images, to compare new ones with. Needs no TensorFlow.

It travels with the run, so it holds no picture and no image's name.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dg_keras import files
from dg_keras.data.model_output import Sight
from dg_keras.inference.familiarity import distances, plain_checks
from dg_keras.inference.familiarity.plain_checks import Reason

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

    def compare(self, sight: Sight) -> Comparison:
        """A tiled image is as novel as its median tile."""
        novelty = float(distances.to_nearest(self._gaps(sight))[0]) / self.cut
        measures = plain_checks.measures_of(sight)[None]
        reasons = plain_checks.failures(measures, self.ranges, self.expects_objects)[0]
        return Comparison(novelty, int(reasons) | Reason.UNLIKE * (novelty > 1))

    def nearest(self, sight: Sight, count: int) -> list[int]:
        """The rows that lie nearest to an image, or to its median tile."""
        return np.argsort(self._gaps(sight)[0], kind="stable")[:count].tolist()

    def joined(self, site: "Reference") -> "Reference":
        """With a site's images known too. The cut stays, or a very odd site would blunt it."""
        columns = ("features", "domains", "labels")
        both = {key: np.concatenate([getattr(self, key), getattr(site, key)]) for key in columns}
        kept = np.sort(in_turn(both["domains"], np.arange(len(both["domains"])))[:MOST_ROWS])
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

    def _gaps(self, sight: Sight) -> np.ndarray:
        """One row: the distances from the image, or from its median tile."""
        gaps = distances.between(distances.unit(sight.features), self._units)
        middle = np.argsort(distances.to_nearest(gaps))[len(gaps) // 2]
        return gaps[middle : middle + 1]

    @cached_property
    def _units(self) -> np.ndarray:
        return distances.unit(self.features)


def in_turn(kinds: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`rows`, with one of each kind before any kind's second; so any start of them is balanced."""
    taken: dict[object, int] = {}
    turns = []
    for kind in kinds[rows].tolist():
        turns.append(taken.get(kind, 0))
        taken[kind] = turns[-1] + 1
    return rows[np.argsort(turns, kind="stable")]
