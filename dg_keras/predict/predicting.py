"""The verb `predict`: from a user's images to an answer for each, and the files asked for.

`predict_each` lists the steps. All before `predict_images` need no TensorFlow, so that a user's
mistakes show at once.
"""

import atexit
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dg_keras.data.prediction import Prediction
from dg_keras.errors import Diverged, UserError, counted, unknown
from dg_keras.geo import overlaps
from dg_keras.geo.map_files import MapFiles
from dg_keras.geo.mosaic import Mosaic, Patch
from dg_keras.predict.duplicates import without_copies
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.output_files import OutputFiles, PredictionWriter
from dg_keras.predict.reading import ReadingOptions, read_images
from dg_keras.predict.scale import at_scale, shrunk_photos
from dg_keras.progress import progress_bar

if TYPE_CHECKING:
    from dg_keras.predict.predictor import Predictor

PRECISIONS = ("float32", "bf16")
Attempts = Iterator[tuple[str, Prediction | UserError]]
"""Each image's name, and its prediction or its fault."""
_UNFINISHED: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


@dataclass(frozen=True)
class Classified:
    """An image's label, and its probability as `score`."""

    image_name: str
    label: str
    score: float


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


@dataclass
class PredictionSummary:
    """What a `predict` found besides its answers. It is complete once the last has been taken."""

    files: dict[str, Path] = field(default_factory=dict)
    """The files written, by kind."""
    copies: dict[str, str] = field(default_factory=dict)
    same_ground: tuple[str, str] | None = None
    """Two maps that overlap, so that the counts must not be added up."""
    unfamiliar: int | None = None
    plots: list[dict[str, Any]] = field(default_factory=list)


class BrokenImages(UserError):
    """Some images could not be read. The others' answers are in `predictions` or `assessment`."""

    predictions: Sequence[Any] = ()
    assessment: Any = None

    @classmethod
    def naming(cls, faults: Sequence[str]) -> "BrokenImages":
        summary = f"No row was written for {counted(len(faults), 'file')}:"
        return cls("\n  ".join([summary, *faults]))


def predict_each(
    model: Model, images: Any, *, threshold: float | None, precision: str, **flags: Any
) -> tuple[Iterator[Any], PredictionSummary]:
    """Check the arguments of `Run.predict`, and return its answers as a lazy iterator."""
    reading, wanted = _split_flags(flags)
    model.task.counting(threshold)
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    given = GivenImages.of(images)
    names, same_ground = list(given.named), None
    if model.task.counts_objects:
        given = without_copies(given, wanted.side_csv, wanted.total_by)
    given = read_images(model, given, reading, for_maps=bool(wanted.geojson or wanted.plots))
    if model.task.counts_objects:
        same_ground = _check_overlaps(given, wanted)
    writer = PredictionWriter(model, given, wanted)
    threshold, attempts = predict_images(model, given, threshold, precision, writer.maps)

    summary = PredictionSummary(writer.targets, given.copies, same_ground)
    answers = _one_behind(_answers(model, given, names, attempts, threshold, writer, summary))
    _UNFINISHED.add(answers)
    return answers, summary


def predict_images(
    model: Model,
    given: GivenImages,
    threshold: float | None = None,
    precision: str = "float32",
    maps: MapFiles | None = None,
) -> tuple[float, Attempts]:
    """Load the network, and return the threshold that applies and a lazy attempt at each image.

    Predictions carry their observations. If no image at all can be answered, that is raised now.
    """
    predictor = (model.bf16_predictor if precision == "bf16" else model.whole_predictor).observing()
    from dg_keras.predict.predictor import require_suitable_inputs

    if given.named:
        require_suitable_inputs(predictor, given.inputs)
    if threshold is not None:
        predictor = predictor.counting_above(threshold)
    if given.scale and given.window_size:
        predictor, faults = at_scale(predictor, given.scale, given.window_size), {}
    else:
        faults = shrunk_photos(predictor, model.config, model.recorded, given.named)
    if faults and len(faults) == len(given.named):
        raise UserError(next(iter(faults.values())))
    sound = {name: source for name, source in given.named.items() if name not in faults}
    found = _in_turn(predictor, replace(given, named=sound), maps or MapFiles({}, model.classes))

    def attempts() -> Attempts:
        counts_above = np.float32(predictor.threshold)
        for name in progress_bar("Predicting", "image", list(given.named), delay=1):
            attempt = UserError(faults[name]) if name in faults else next(found)
            if isinstance(attempt, Prediction) and attempt.complete_above > counts_above:
                attempt = UserError(
                    f"{name} holds more objects than the detector can return at once, so its count "
                    "would be too low. Train it with --tile, or with a higher max_detections."
                )
            yield name, attempt

    return predictor.threshold, attempts()


def _in_turn(
    predictor: "Predictor", given: GivenImages, maps: MapFiles
) -> Iterator[Prediction | UserError]:
    """Predict on photos in batches, and on each mosaic by its windows."""

    def mosaic_of(name: str) -> Mosaic | None:
        source = given.named[name]
        mosaic = source.mosaic if isinstance(source, Patch) else source
        return mosaic if isinstance(mosaic, Mosaic) else None

    if not any(map(mosaic_of, given.named)):
        yield from predictor.attempts(given.inputs)
        return
    from dg_keras.predict.mosaics import MosaicPredictor

    by_windows = MosaicPredictor(predictor, given.warn)
    for mosaic, names in groupby(given.named, mosaic_of):
        own = {name: given.named[name] for name in names}
        name, first = next(iter(own.items()))
        if mosaic is None:
            yield from predictor.attempts(list(own.values()))
        elif isinstance(first, Patch):
            yield from by_windows.of_patches(own)
        else:
            try:
                yield by_windows.of_mosaic(name, mosaic, partial(maps.add_cell, name))
            except Diverged:
                raise
            except UserError as error:
                yield error


def _answers(
    model: Model,
    given: GivenImages,
    names: list[str],
    attempts: Attempts,
    threshold: float,
    writer: PredictionWriter,
    summary: PredictionSummary,
) -> Generator[Any, None, None]:
    """Write each attempt, and yield its answer.

    `names` include the copies. One that was listed by itself gets its original's answer.
    """
    reference, broken = model.reference, []
    originals: dict[str, Any] = dict.fromkeys(given.copies.values())
    summary.unfamiliar = 0 if reference else None
    with writer.writing(threshold) as write:
        for name in names:
            if name in given.named:
                _, attempt = next(attempts)
                write(name, attempt)
                if isinstance(attempt, UserError):
                    broken.append(str(attempt))
                    continue
                if (
                    reference
                    and attempt.observation
                    and reference.compare(attempt.observation).reasons
                ):
                    summary.unfamiliar = (summary.unfamiliar or 0) + 1
                answer = _answer(name, attempt, threshold)
                if given.are_listed and name in originals:
                    originals[name] = answer
            else:
                answer = originals[given.copies[name]]
            if answer and name in given.copies:
                yield replace(answer, image_name=name, copy_of=given.copies[name])
            elif answer:
                yield answer
        next(attempts, None)  # This ends its progress bar.
    if writer.maps.counts:
        summary.plots = writer.maps.counts.rows()
    if broken:
        raise BrokenImages.naming(broken)


def _answer(name: str, prediction: Prediction, threshold: float) -> Any:
    if prediction.boxes is None:
        return Classified(name, prediction.labels[0], float(prediction.scores[0]))
    sure = prediction.above(threshold)
    assert sure.boxes is not None
    return Detected(name, len(sure.labels), sure.boxes, list(sure.labels), sure.scores)


def _split_flags(flags: dict[str, Any]) -> tuple[ReadingOptions, OutputFiles]:
    of_reading = [each.name for each in fields(ReadingOptions)]
    of_files = [each.name for each in fields(OutputFiles)]
    if stray := flags.keys() - {*of_reading, *of_files}:
        raise unknown("argument", min(stray), [*of_reading, *of_files, "threshold", "precision"])
    reading = ReadingOptions(**{key: flags.get(key) for key in of_reading})
    return reading, OutputFiles.of(**{key: flags.get(key) for key in of_files})


def _check_overlaps(given: GivenImages, wanted: OutputFiles) -> tuple[str, str] | None:
    """Refuse maps of the same ground if they would be totalled; otherwise warn, and name two."""
    if wanted.geojson or wanted.side_csv:
        overlaps.require_apart(given.named, wanted.side_csv, wanted.total_by)
    if pair := overlaps.same_ground(given.named):
        given.warn(f"{pair[0]} and {pair[1]} show the same ground, so do not add up their counts.")
    return pair


def _one_behind(items: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Hold each item until the next has come, so that files are whole when the last is taken."""
    held: list[Any] = []
    with closing(items):
        try:
            for item in items:
                yield from held
                held = [item]
        except BrokenImages:
            yield from held
            raise
    yield from held


@atexit.register
def _close_unfinished() -> None:
    """Keep the rows of iterators that a script still holds, while Python can yet write files."""
    for items in list(_UNFINISHED):
        items.close()
