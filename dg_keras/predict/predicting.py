"""The verb `predict`: from a user's images to an answer for each, and the files asked for.

`_prepared` lists the steps. All before `predict_images` need no TensorFlow, so that a user's
mistakes show at once.
"""

import atexit
import logging
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.backend.units import Workers
from dg_keras.config import trust
from dg_keras.data.dataset import group_by
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.errors import UserError, counted, unknown
from dg_keras.geo import overlaps
from dg_keras.geo.map_files import MapFiles
from dg_keras.geo.mosaic import Mosaic
from dg_keras.predict.answering import Job
from dg_keras.predict.classified import Classified, require_min_confidence
from dg_keras.predict.given_copies import without_copies
from dg_keras.predict.given_images import GivenImages, columns_to_total_by
from dg_keras.predict.model import Model
from dg_keras.predict.output_files import PredictionWriter
from dg_keras.predict.reading import READING_FLAGS, read_images
from dg_keras.predict.reference_making import reference_of
from dg_keras.predict.scale_summary import in_words, kind_of, summary

log = logging.getLogger(__name__)
PRECISIONS = ("auto", "float32", "bf16", "int8")
PATH_FLAGS = ("out", "draw", "coco", "side_csv", "geojson", "plots")
Attempts = Iterator[tuple[str, Prediction | UserError]]
"""Each image's name, and its prediction or its fault."""
_UNFINISHED: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class Detected:
    """The objects that count in an image, surest first."""

    image_name: str
    count: int
    boxes: np.ndarray = field(repr=False)
    """Rows of `x1 y1 x2 y2` in the upright image's pixels."""
    labels: list[str] = field(repr=False)
    scores: np.ndarray = field(repr=False)
    copy_of: str | None = None
    """The earlier image with the same content, if there is one. Leave this one out of a total."""
    scale: float = 1.0
    """The scale at which it was read, as `--scale` takes it."""


@dataclass
class PredictionSummary:
    """What a `predict` found besides its answers. It is complete once the last has been taken."""

    files: dict[str, Path] = field(default_factory=dict)  # By kind.
    copies: dict[str, str] = field(default_factory=dict)
    same_ground: tuple[str, str] | None = None
    """Two maps that overlap, so that the counts must not be added up."""
    unfamiliar: int | None = None
    accepted: int = 0
    plots: list[dict[str, Any]] = field(default_factory=list)

    def familiarity(self, images: int) -> str:
        """Say how many of the images were unfamiliar, and where to learn more."""
        if self.unfamiliar is None:
            return "To learn whether the model is familiar with such images, run `dg-keras assess`."
        count = f"{self.unfamiliar:,} of {counted(images, 'image')}"
        verb = "was" if self.unfamiliar == 1 else "were"
        told = "which, and why" if self.unfamiliar else "how far to trust the answers"
        return f"{count} {verb} unfamiliar to the model. `dg-keras assess` says {told}."


class BrokenImages(UserError):
    """Some images could not be read. The others' answers are in `predictions` or `assessment`."""

    predictions: Sequence[Any] = ()
    assessment: Any = None

    @classmethod
    def naming(cls, faults: Sequence[str]) -> "BrokenImages":
        summary = f"No row was written for {counted(len(faults), 'file')}:"
        return cls("\n  ".join([summary, *faults]))


def predict_each(
    model: Model, images: Any, pauses: bool, /, *, cluster: Any = None, **flags: Any
) -> tuple[Iterator[Any], PredictionSummary]:
    """Check the arguments of `Run.predict`, and return its answers as a lazy iterator.

    `pauses` is as `Job` takes it.
    """

    def connected(answers: Iterator[Any], connection: ExitStack) -> Generator[Any, None, None]:
        with connection:
            yield from answers

    with ExitStack() as stack:
        workers = stack.enter_context(Workers(cluster))
        answers, outcome = _prepared(model, images, workers, pauses, **flags)
        coming = connected(answers, stack.pop_all())
    _UNFINISHED.add(coming)
    return coming, outcome


def _prepared(
    model: Model,
    images: Any,
    workers: Workers,
    pauses: bool,
    /,
    *,
    threshold: float | None,
    precision: str,
    **flags: Any,
) -> tuple[Iterator[Any], PredictionSummary]:
    known = [*READING_FLAGS, *PATH_FLAGS, "total_by", "min_confidence"]
    known += ["threshold", "precision", "cluster"]
    if stray := flags.keys() - known:
        raise unknown("argument", min(stray), known)
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    model.task.counting(threshold)
    if (min_confidence := flags.get("min_confidence")) is not None:
        require_min_confidence(model, min_confidence)
    paths = {flag: Path(flags[flag]).expanduser() for flag in PATH_FLAGS if flags.get(flag)}
    side_csv, for_maps = paths.get("side_csv"), "geojson" in paths or "plots" in paths
    total_by = columns_to_total_by(flags.get("total_by"))

    given = GivenImages.of(images, workers)
    names, is_detector = given.named, model.task.counts_objects
    if is_detector:
        given = without_copies(given, side_csv, total_by)
    given = read_images(model, given, flags, for_maps=for_maps, precision=precision)
    if is_detector and (side_csv or total_by or "geojson" in paths):
        overlaps.require_apart(given.named, side_csv, total_by)
    pair = overlaps.same_ground(given.named) if is_detector else None
    if pair:
        given.warn(f"{pair[0]} and {pair[1]} show the same ground, so do not add up their counts.")
    if not total_by and any(scale.how == "area" for scale in given.known_scales.values()):
        del paths["side_csv"]  # It was given for its areas.
    writer = PredictionWriter(model, given, paths, total_by, min_confidence is not None)
    if min_confidence is not None:  # Only an image that is known to be familiar is accepted.
        with trust.granted(model.trust_code):
            reference_of(model)
    threshold, attempts = predict_images(model, given, threshold, precision, writer.maps, pauses)
    outcome = PredictionSummary(writer.targets, given.copies, pair, 0 if model.reference else None)

    def answer_to(name: str, prediction: Prediction) -> Any:
        reference, seen, unfamiliar = model.reference, prediction.observation, None
        if reference and seen:
            unfamiliar = bool(reference.compare(seen, prediction.scale).reasons)
            outcome.unfamiliar = (outcome.unfamiliar or 0) + unfamiliar
        if is_detector:
            return _detected(name, prediction, threshold)
        answer = Classified.of(name, prediction, model.classes, unfamiliar, min_confidence)
        outcome.accepted += bool(answer.accepted)
        return answer

    def answers() -> Generator[Any, None, None]:
        """Write each attempt, and yield its answer. A listed copy gets its original's."""
        broken, held = [], None
        originals: dict[str, Any] = dict.fromkeys(given.copies.values())
        scales: dict[Scale, list[Any]] = {}  # Each with its first image, and their number.
        with writer.writing(threshold) as write:
            for name in names:
                if name in given.named:
                    attempt = _unless_unfit(*next(attempts))
                    if isinstance(attempt, UserError):
                        write(name, attempt, None)
                        broken.append(str(attempt))
                        continue
                    answer = answer_to(name, attempt)
                    write(name, attempt, None if is_detector else answer)
                    if attempt.scale and not isinstance(given.named[name], Mosaic):
                        scales.setdefault(attempt.scale, [name, 0])[1] += 1
                    if given.are_listed and name in originals:
                        originals[name] = answer
                else:
                    answer = originals[given.copies[name]]
                if answer and name in given.copies:
                    answer = replace(answer, image_name=name, copy_of=given.copies[name])
                # Each waits for the next, so that files are whole when the last is taken.
                if answer and held:
                    yield held
                held = answer or held
            next(attempts, None)  # This ends its progress bar.
        _tell_of_scales(scales)
        outcome.plots = writer.maps.counts.rows() if writer.maps.counts else []
        if held:
            yield held
        if broken:
            raise BrokenImages.naming(broken)

    return answers(), outcome


def predict_images(
    model: Model,
    given: GivenImages,
    threshold: float | None = None,
    precision: str = "auto",
    maps: MapFiles | None = None,
    pauses: bool = False,
) -> tuple[float, Attempts]:
    """Return the threshold that applies, and a lazy attempt at each image.

    Predictions carry their observations, and a detector's their scales. The network runs only for
    what the store lacks.
    """
    job = Job(model, given, threshold, precision, pauses)

    def attempts() -> Attempts:
        counts_above = np.float32(job.threshold)
        for name, attempt in zip(given.named, job.attempts(maps), strict=True):
            if isinstance(attempt, Prediction) and attempt.complete_above > counts_above:
                attempt = UserError(
                    f"{name} holds more objects than the detector can return at once, so its count "
                    "would be too low. Train it with --tile, or with a higher max_detections."
                )
            yield name, attempt

    return job.threshold, attempts()


def _unless_unfit(name: str, attempt: Prediction | UserError) -> Prediction | UserError:
    if isinstance(attempt, UserError) or not attempt.scale or attempt.scale.fits:
        return attempt
    return UserError(
        f"No scale suits the objects in {name}, so its count would be wrong. Give --scale: an "
        "object's width in pixels in the training images, over its width here."
    )


def _tell_of_scales(scales: Mapping[Scale, Sequence[Any]]) -> None:
    for alike in group_by(scales, kind_of).values():
        (entry,) = summary(scale for scale in alike for _ in range(scales[scale][1]))["scales"]
        log.info("%s", in_words(entry, such_as=scales[alike[0]][0]))


def _detected(name: str, prediction: Prediction, threshold: float) -> Detected:
    sure = prediction.above(threshold)
    assert sure.boxes is not None and prediction.scale
    labels, factor = list(sure.labels), prediction.scale.factor
    return Detected(name, len(labels), sure.boxes, labels, sure.scores, scale=factor)


@atexit.register
def _close_unfinished() -> None:
    """Keep the rows of iterators that a script still holds, while Python can yet write files."""
    for items in list(_UNFINISHED):
        items.close()
