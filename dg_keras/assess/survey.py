"""One pass of a model over a site's images."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras import files
from dg_keras.config.private_paths import without_folders
from dg_keras.data.io.image_facts import stamp_of
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.errors import UserError
from dg_keras.labelling.usefulness import uncertainty_of
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.predicting import predict_images
from dg_keras.predict.reference import Reference, reasons_in_words

log = logging.getLogger(__name__)
VERSION = 5  # Raise it with any change to what a survey finds, so that no stored one is used.
ORDINARY_SHARE = 0.15  # The share of unfamiliar images above which a site is `doubtful`.
ALARMING_SHARE = 0.5  # The share from which it is `unfamiliar`.
MOST_SAMPLED = 2048


class AssessedImage(NamedTuple):
    """A row of images.csv."""

    image_name: str
    answer: int | str
    """Its count, or its label."""
    novelty: float
    """Its distance from the training images; above 1 is unlike them. NaN at a mosaic's edge."""
    unfamiliar: bool
    reasons: list[str]


@dataclass(frozen=True, eq=False)
class Survey:
    """A few numbers for each image that could be read, and more for a sample of them."""

    names: list[str]
    counts: list[dict[str, int]]
    """Each image's objects by class; or its label, once."""
    scales: list[Scale | None]
    """The scale at which a detector read each image."""
    novelty: np.ndarray
    reasons: np.ndarray
    confidence: np.ndarray
    """The score of each image's label, as `predict` gives it. NaN for a detector."""
    broken: list[str]
    """The error of each image that could not be read."""
    warnings: list[str]
    sampled: np.ndarray
    """The positions of a uniform sample, which has a row in each of the fields below."""
    features: np.ndarray
    uncertainty: np.ndarray
    probabilities: np.ndarray
    """The probability of each class. For a detector it has no columns."""

    @property
    def familiar(self) -> set[str]:
        return set(compress(self.names, self.reasons == 0))

    def image(self, at: int) -> AssessedImage:
        counts, reasons = self.counts[at], reasons_in_words(self.reasons[at])
        answer = min(counts) if self.probabilities.size else sum(counts.values())
        return AssessedImage(
            self.names[at], answer, float(self.novelty[at]), bool(reasons), reasons
        )


def survey(
    attempts: Iterable[tuple[str, Prediction | UserError]],
    count: int,
    reference: Reference,
    threshold: float,
) -> Survey:
    """Compare the `attempts` of an observing predictor on `count` images with the reference."""
    drawn = set(np.random.default_rng(0).permutation(count)[:MOST_SAMPLED].tolist())
    novelty, confidence = np.full((2, count), np.nan, np.float32)
    reasons = np.zeros(count, np.uint8)
    names: list[str] = []
    sample: list[tuple] = []
    counts, scales, broken = [], [], []
    for position, (name, attempt) in enumerate(attempts):
        if isinstance(attempt, UserError):
            broken.append(str(attempt))
            continue
        at, seen = len(names), attempt.observation
        names.append(name)
        counts.append(dict(Counter(attempt.above(threshold).labels)))
        scales.append(attempt.scale)
        if attempt.boxes is None:
            confidence[at] = attempt.scores[0]
        if not seen:
            continue
        novelty[at], reasons[at] = reference.compare(seen, attempt.scale)
        if position in drawn or not sample:
            # Copies, since a row would keep its whole batch in memory.
            shares = np.array(() if seen.probabilities is None else seen.probabilities)
            sample.append((at, seen.features.mean(0), uncertainty_of(attempt, threshold), shares))
    if not names:
        raise UserError("\n  ".join(["None of the images could be read:", *broken]))
    if not sample:
        raise UserError("The images are all black or all white, so there is nothing to assess.")
    columns = map(np.array, zip(*sample, strict=True))  # The fields from `sampled` on.
    novelty, reasons, confidence = (each[: len(names)] for each in (novelty, reasons, confidence))
    return Survey(names, counts, scales, novelty, reasons, confidence, broken, [], *columns)


def cached_survey(
    model: Model, given: GivenImages, reference: Reference, threshold: float | None, store: Path
) -> Survey:
    """Survey the images, unless `store` holds the answers of this model on these very files."""
    key = _key_of(model, given, reference, threshold)
    stored: dict[str, Any] = files.read_arrays(store) or {}
    if stored.pop("key", None) == key:
        log.info("The images and the model are as they were, so their answers are used again.")
        lists = json.loads(stored.pop("lists").tobytes())
        lists["scales"] = [fields and Scale(*fields) for fields in lists["scales"]]
        return Survey(**lists, **stored)
    given = replace(given, warnings=[])  # Those of predicting are stored with the answers.
    threshold, attempts = predict_images(model, given, threshold)
    found = survey(attempts, len(given.named), reference, threshold)
    found.warnings.extend(given.warnings)

    arrays = dict(vars(found))
    lists = {name: arrays.pop(name) for name in ("names", "counts")}
    lists["scales"] = [scale and astuple(scale) for scale in arrays.pop("scales")]
    lists |= {name: list(map(without_folders, arrays.pop(name))) for name in ("broken", "warnings")}
    encoded = json.dumps(lists, default=np.generic.item).encode()
    with files.atomic(store) as staged:
        np.savez(staged, key=key, lists=np.frombuffer(encoded, "u1"), **arrays)
    return found


def _key_of(model: Model, given: GivenImages, reference: Reference, threshold: float | None) -> str:
    """Digest all that decides a survey. A file counts by its size and times, so none is read."""
    # As the run was opened: it may have trained on since, while its old model is in memory.
    settings = threshold, given.scale, model.config.model_dump(mode="json"), model.results["steps"]
    scales = given.known_scales, given.groups
    digest = hashlib.sha256(ascii((VERSION, settings, scales, reference.cut)).encode())
    digest.update(b"".join(map(_stamp, (model.folder.model, reference.features, reference.ranges))))
    for name, source in given.named.items():
        digest.update(ascii(name).encode() + _stamp(source))
    return digest.hexdigest()


def _stamp(source: Any) -> bytes:
    if isinstance(source, bytes | np.ndarray):
        return hashlib.sha256(source if isinstance(source, bytes) else source.tobytes()).digest()
    return stamp_of(source) or b"absent"
