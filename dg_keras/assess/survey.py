"""One pass of a model over a site's images."""

import hashlib
import json
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple, dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras import files
from dg_keras.config.private_paths import without_folders
from dg_keras.data.dataset import file_of
from dg_keras.data.io.image_facts import stamp_of
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import Patch
from dg_keras.labelling.usefulness import uncertainty_of
from dg_keras.predict.given_images import GivenImages, short_hash
from dg_keras.predict.model import Model
from dg_keras.predict.predicting import predict_images
from dg_keras.predict.reference import Reference, reasons_in_words

log = logging.getLogger(__name__)
VERSION = 6  # Raise it with any change to what a survey finds, so that no stored one is used.
ORDINARY_SHARE = 0.15  # The share of unfamiliar images above which a site is `doubtful`.
ALARMING_SHARE = 0.5  # The share from which it is `unfamiliar`.
MOST_SAMPLED = 2048
_SAMPLE_ARRAYS = "features", "uncertainty", "probabilities"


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
    objects: dict[str, Prediction] = field(default_factory=dict)
    """The boxes that count, in the images of that sample and in every patch of a mosaic."""

    @property
    def familiar(self) -> set[str]:
        return set(compress(self.names, self.reasons == 0))

    def answer_to(self, name: str) -> Prediction:
        """Give a sampled image's boxes that count, or its label."""
        at = self.names.index(name)
        return self.objects.get(name) or Prediction(tuple(self.counts[at]), self.confidence[[at]])

    def image(self, at: int) -> AssessedImage:
        counts, reasons = self.counts[at], reasons_in_words(self.reasons[at])
        answer = min(counts) if self.probabilities.size else sum(counts.values())
        return AssessedImage(
            self.names[at], answer, float(self.novelty[at]), bool(reasons), reasons
        )


class _Seen(NamedTuple):
    """What a survey holds of one image."""

    counts: dict[str, int]
    scale: Scale | None
    novelty: float
    reasons: int
    confidence: float
    sample: tuple | None
    """Its features, uncertainty and probabilities, if it is among the sampled."""
    objects: Prediction | None


_Looks = dict[str, _Seen | str]
"""What was seen of each image, or its error."""


def survey(
    attempts: Iterable[tuple[str, Prediction | UserError]],
    count: int,
    reference: Reference,
    threshold: float,
) -> Survey:
    """Compare the `attempts` of an observing predictor on `count` images with the reference."""
    return _assembled(_look(attempts, count, reference, threshold), [])


def _look(
    attempts: Iterable[tuple[str, Prediction | UserError]],
    count: int,
    reference: Reference,
    threshold: float,
    patches: Collection[str] = (),
) -> _Looks:
    drawn = set(np.random.default_rng(0).permutation(count)[:MOST_SAMPLED].tolist())
    looks: _Looks = {}
    has_sample = False
    for position, (name, attempt) in enumerate(attempts):
        if isinstance(attempt, UserError):
            looks[name] = str(attempt)
            continue
        seen, sure, sample = attempt.observation, attempt.above(threshold), None
        novelty, reasons = reference.compare(seen, attempt.scale) if seen else (np.nan, 0)
        if seen and (position in drawn or not has_sample):
            # Copies, since a row would keep its whole batch in memory.
            shares = np.array(() if seen.probabilities is None else seen.probabilities)
            sample = seen.features.mean(0), uncertainty_of(attempt, threshold), shares
            has_sample = True
        confidence = attempt.scores[0] if attempt.boxes is None else np.nan
        objects = sure if sure.boxes is not None and (sample or name in patches) else None
        counts = dict(Counter(sure.labels))
        looks[name] = _Seen(counts, attempt.scale, novelty, reasons, confidence, sample, objects)
    return looks


def _assembled(looks: _Looks, warnings: list[str]) -> Survey:
    read = {name: seen for name, seen in looks.items() if isinstance(seen, _Seen)}
    broken = [fault for fault in looks.values() if isinstance(fault, str)]
    if not read:
        raise UserError("\n  ".join(["None of the images could be read:", *broken]))
    sample = [(at, *seen.sample) for at, seen in enumerate(read.values()) if seen.sample]
    if not sample:
        raise UserError("The images are all black or all white, so there is nothing to assess.")
    counts, scales, novelty, reasons, confidence, _, _ = map(list, zip(*read.values(), strict=True))
    sampled, features, uncertainty, probabilities = map(np.array, zip(*sample, strict=True))
    return Survey(
        names=list(read),
        counts=counts,
        scales=scales,
        novelty=np.array(novelty, np.float32),
        reasons=np.array(reasons, np.uint8),
        confidence=np.array(confidence, np.float32),
        broken=broken,
        warnings=warnings,
        sampled=sampled,
        features=features,
        uncertainty=uncertainty,
        probabilities=probabilities,
        objects={name: seen.objects for name, seen in read.items() if seen.objects},
    )


def cached_survey(
    model: Model, given: GivenImages, reference: Reference, threshold: float | None, store: Path
) -> Survey:
    """Survey the images, but for those whose answers by this model are in `store`.

    So the scale of later images is searched among them alone, and earlier counts stay as they were.
    """
    key = _key_of(model, given, reference, threshold)
    stamps = {name: _stamp_of(given, name) for name in given.named}
    groups = hashlib.sha256(ascii(given.groups).encode()).hexdigest()
    stored = _Stored.read(store, key)
    is_same_site = stored.looks.keys() == set(stamps.values())
    if is_same_site and stored.groups != groups:  # Other groups may be given other scales.
        stored, is_same_site = _Stored(), False
    kept = {name: stored.looks[stamp] for name, stamp in stamps.items() if stamp in stored.looks}
    if not any(isinstance(seen, _Seen) and seen.sample for seen in kept.values()):
        kept = {}
    files_kept = {getattr(given.named[name], "mosaic_name", name) for name in kept}
    warnings = [text for text in stored.warnings if text.startswith(tuple(files_kept))]
    new, looks = {name: source for name, source in given.named.items() if name not in kept}, kept
    if kept and new:
        earlier, later = counted(len(kept), "image"), f"{len(new):,}"
        log.info("The earlier answers stand for %s. Predicting the other %s.", earlier, later)
    elif kept:
        log.info("The images and the model are as they were, so their answers are used again.")
    if new:
        rest = replace(given, named=new, warnings=[])  # Those of predicting are stored too.
        threshold, attempts = predict_images(model, rest, threshold)
        patches = {name for name, source in new.items() if isinstance(source, Patch)}
        fresh = _look(attempts, len(new), reference, threshold, patches)
        looks, warnings = _evenly_sampled([kept, fresh]), warnings + rest.warnings
    found = _assembled({name: looks[name] for name in given.named}, warnings)
    if new or not is_same_site:
        _Stored({stamps[name]: looks[name] for name in stamps}, warnings, groups).write(store, key)
    return found


def _evenly_sampled(parts: Sequence[_Looks]) -> _Looks:
    """Join surveys, and thin their samples so that each part has its share of `MOST_SAMPLED`."""
    joined = {name: seen for part in parts for name, seen in part.items()}
    for part in parts:
        sampled = [(n, seen) for n, seen in part.items() if isinstance(seen, _Seen) and seen.sample]
        share = math.ceil(MOST_SAMPLED * len(part) / len(joined))
        for at in np.random.default_rng(0).permutation(len(sampled))[share:]:
            joined[sampled[at][0]] = sampled[at][1]._replace(sample=None)
    return joined


@dataclass(frozen=True)
class _Stored:
    """A survey on disk, with each image under its stamp, which holds when its name changes."""

    looks: _Looks = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    groups: str = ""

    @classmethod
    def read(cls, path: Path, key: str) -> "_Stored":
        arrays: dict[str, Any] = files.read_arrays(path) or {}
        if arrays.get("key") != key:
            return cls()
        lists = json.loads(arrays["lists"].tobytes())
        samples = zip(*(arrays[name] for name in _SAMPLE_ARRAYS), strict=True)
        looks, end = lists["broken"], 0
        for stamp, (counts, scale, *numbers, is_sampled, labels) in lists["seen"].items():
            objects, sample = None, next(samples) if is_sampled else None
            if labels is not None:
                rows, end = arrays["objects"][end : end + len(labels)], end + len(labels)
                objects = Prediction(tuple(labels), rows[:, 4], rows[:, :4])
            novelty, reasons, confidence = numbers
            scale = scale and Scale(*scale)
            looks[stamp] = _Seen(counts, scale, novelty, reasons, confidence, sample, objects)
        return cls(looks, lists["warnings"], lists["groups"])

    def write(self, path: Path, key: str) -> None:
        rows, broken, samples, objects = {}, {}, [], [np.zeros((0, 5), np.float32)]
        for stamp, seen in self.looks.items():
            if isinstance(seen, str):
                broken[stamp] = without_folders(seen)
                continue
            if seen.sample:
                samples.append(seen.sample)
            if (found := seen.objects) and found.boxes is not None:
                objects.append(np.column_stack([found.boxes, found.scores]))
            numbers = float(seen.novelty), int(seen.reasons), float(seen.confidence)
            scale, labels = seen.scale and astuple(seen.scale), found and found.labels
            rows[stamp] = seen.counts, scale, *numbers, bool(seen.sample), labels
        warnings = list(map(without_folders, self.warnings))
        lists = {"seen": rows, "broken": broken, "warnings": warnings, "groups": self.groups}
        encoded = np.frombuffer(json.dumps(lists, default=np.generic.item).encode(), "u1")
        arrays: dict[str, Any] = dict(zip(_SAMPLE_ARRAYS, zip(*samples, strict=True), strict=True))
        with files.atomic(path) as staged:
            np.savez(staged, key=key, lists=encoded, objects=np.concatenate(objects), **arrays)


def _key_of(model: Model, given: GivenImages, reference: Reference, threshold: float | None) -> str:
    """Digest all that decides a survey, but for the images."""
    # As the run was opened: it may have trained on since, while its old model is in memory.
    settings = threshold, given.scale, model.config.model_dump(mode="json"), model.results["steps"]
    digest = hashlib.sha256(ascii((VERSION, settings, reference.cut)).encode())
    digest.update(b"".join(map(_stamp, (model.folder.model, reference.features, reference.ranges))))
    return digest.hexdigest()


def _stamp_of(given: GivenImages, name: str) -> str:
    """Digest what decides an image's answer. A file counts by its size and times, unread."""
    source = given.named[name]
    if isinstance(source, Patch):
        stamp = _stamp(source.mosaic) + ascii(source.place).encode()
    elif (stamp := _stamp(source)) == b"absent" or not file_of(source):
        stamp += ascii(name).encode()  # Equal pictures in memory are still two images.
    return short_hash(stamp + ascii(given.known_scales.get(name)).encode())


def _stamp(source: Any) -> bytes:
    if isinstance(source, bytes | np.ndarray):
        return hashlib.sha256(source if isinstance(source, bytes) else source.tobytes()).digest()
    return stamp_of(source) or b"absent"
