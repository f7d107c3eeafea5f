"""One pass of a model over a site's images. It keeps a few numbers for each, and a sample."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras import files
from dg_keras.config.private_paths import without_folders
from dg_keras.data.dataset import Rendered
from dg_keras.data.io.image_facts import stamp_of
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.predict.reference import Reference

# SEAM Which of a site's images to label first: varied as well as uncertain.


MOST_CANDIDATES = 4096
ROUNDS = 10


def uncertainty_of(prediction: Prediction, threshold: float) -> float:
    """From 0 to 1: how near its scores lie to the threshold, each weighing as much as it scores.

    A classifier's threshold is 0, which makes this one less its label's probability.
    """
    scores = np.ravel(prediction.scores).astype(float)
    if not scores.sum():
        return 0.0
    room = np.where(scores > threshold, 1 - threshold, threshold)
    nearness = 1 - np.abs(scores - threshold) / np.maximum(room, 1e-12)
    return float(np.average(nearness, weights=scores))


def worth_labelling(
    features: np.ndarray, uncertainty: np.ndarray, count: int, seed: int
) -> list[int]:
    """The positions of `count` rows, or of all if there are fewer; the most useful first.

    Rows are clustered, with more clusters where the model is unsure, and each cluster gives the
    row nearest its centre, as in CLUE (Prabhu et al. 2021).
    """
    if (count := min(count, len(features))) <= 0:
        return []
    generator = np.random.default_rng(seed)
    size = min(len(features), max(MOST_CANDIDATES, count))
    candidates = np.sort(generator.choice(len(features), size, replace=False))
    rows = np.asarray(features[candidates], np.float32)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    doubts = np.asarray(uncertainty, float)[candidates]
    weights = doubts + (doubts.mean() or 1.0)  # A model is often sure and wrong at a new site.

    centres = _first_centres(rows, weights, count, generator)
    for _ in range(ROUNDS):
        members = np.eye(count)[_distances(rows, centres).argmin(axis=1)] * weights[:, None]
        masses = members.sum(axis=0)
        centres[masses > 0] = (members.T @ rows)[masses > 0] / masses[masses > 0, None]

    distances, chosen = _distances(rows, centres), []
    for cluster in np.argsort(-masses, kind="stable"):
        chosen.append(int(distances[:, cluster].argmin()))
        distances[chosen[-1]] = np.inf
    return candidates[chosen].tolist()


def _first_centres(
    rows: np.ndarray, weights: np.ndarray, count: int, generator: np.random.Generator
) -> np.ndarray:
    """Weighted k-means++."""
    chosen, gaps = [], np.full(len(rows), 4.0)  # The most between unit vectors.
    for _ in range(count):
        odds = weights * np.maximum(gaps, 1e-12)
        chosen.append(generator.choice(len(rows), p=odds / odds.sum()))
        gaps = np.minimum(gaps, _distances(rows, rows[chosen[-1:]])[:, 0])
    return rows[chosen]


def _distances(rows: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Squared, from unit rows."""
    return 1 - 2 * rows @ centres.T + (centres**2).sum(axis=1)


VERSION = 3
"""Raise it with any change to what a survey finds, so that none is remembered."""
MOST_SAMPLED = 2048
_LISTS = ("names", "counts", "broken", "warnings")


@dataclass(frozen=True, eq=False)
class Survey:
    """The first four fields have a row for each image that could be read."""

    names: list[str]
    counts: list[dict[str, int]]
    """Of its objects by class; or its label, once."""
    novelty: np.ndarray
    """NaN for a patch of a mosaic that holds too little data to judge by."""
    reasons: np.ndarray
    broken: list[str]
    """What is wrong with each of the other images."""
    warnings: list[str]
    """Those that predicting gave."""
    sampled: np.ndarray
    """The positions of a uniform sample, of which the other fields tell."""
    features: np.ndarray
    uncertainty: np.ndarray
    probabilities: np.ndarray
    """A classifier's; with no columns otherwise."""

    @property
    def familiar(self) -> set[str]:
        return set(compress(self.names, self.reasons == 0))

    def remember(self, path: Path, key: str) -> None:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        for name in ("broken", "warnings"):
            values[name] = list(map(without_folders, values[name]))
        lists = json.dumps({name: values.pop(name) for name in _LISTS}).encode()
        with files.atomic(path) as staged:
            np.savez(staged, key=key, lists=np.frombuffer(lists, np.uint8), **values)

    @classmethod
    def remembered(cls, path: Path, key: str) -> "Survey | None":
        arrays: dict[str, Any] = files.read_arrays(path) or {}
        if arrays.pop("key", None) != key:
            return None
        return cls(**json.loads(arrays.pop("lists").tobytes()), **arrays)


def survey(
    attempts: Iterable[tuple[str, Prediction | UserError]],
    count: int,
    reference: Reference,
    threshold: float,
) -> Survey:
    """`attempts` are those of an observing predictor on `count` images."""
    drawn = set(np.random.default_rng(0).permutation(count)[:MOST_SAMPLED].tolist())
    novelty, reasons = np.zeros(count, np.float32), np.zeros(count, np.uint8)
    names: list[str] = []
    sample: list[tuple] = []
    counts, broken = [], []
    for position, (name, attempt) in enumerate(attempts):
        if isinstance(attempt, UserError):
            broken.append(str(attempt))
            continue
        at, observation = len(names), attempt.observation
        names.append(name)
        counts.append(dict(Counter(attempt.above(threshold).labels)))
        if not observation:
            novelty[at] = np.nan
            continue
        novelty[at], reasons[at] = reference.compare(observation)
        if position in drawn or not sample:
            # Copies, since a row would keep its whole batch in memory.
            shares = np.array(
                () if observation.probabilities is None else observation.probabilities
            )
            sample.append(
                (at, observation.features.mean(0), uncertainty_of(attempt, threshold), shares)
            )
    if not names:
        raise UserError("\n  ".join(["None of the images could be read:", *broken]))
    if not sample:
        raise UserError("The images are all black or all white, so there is nothing to assess.")
    size, sampled = len(names), map(np.array, zip(*sample, strict=True))
    return Survey(names, counts, novelty[:size], reasons[:size], broken, [], *sampled)


def key_of(named: Mapping[str, Any], model: Path, reference: Reference, settings: object) -> str:
    """Of all that decides a survey. A file counts by its size and times, so none is read."""
    digest = hashlib.sha256(ascii((VERSION, settings, _stamp(model), reference.cut)).encode())
    digest.update(_digest(reference.features) + _digest(reference.ranges))
    for name, source in named.items():
        digest.update(ascii(name).encode())
        if isinstance(source, Rendered):
            digest.update(stamp_of(source) or b"absent")
        else:
            digest.update(_stamp(source) if isinstance(source, Path) else _digest(source))
    return digest.hexdigest()


def _stamp(path: Path) -> bytes:
    with suppress(OSError):
        status = path.stat()
        return b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return b"absent"


def _digest(source: bytes | np.ndarray) -> bytes:
    return hashlib.sha256(source if isinstance(source, bytes) else source.tobytes()).digest()
