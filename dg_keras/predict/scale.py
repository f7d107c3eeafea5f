"""The scale at which a detector sees new images, against that of its training images.

A scale that is given or recorded holds. Otherwise a few images of each group are searched, by the
rule in scale_search.py, and every image's answer then checks that choice for the image itself.
Scales are tried in steps from an image's usual reading, which is whole or in the run's tiles.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example, group_by
from dg_keras.data.io import images
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import SPANS, Mosaic, WindowSize
from dg_keras.predict.given_images import fingerprint_of, short_hash
from dg_keras.predict.reference import OBJECT_SIDE, Reference
from dg_keras.predict.scale_search import Choice, Evidence, Rule
from dg_keras.runs.migrate import training_pixel_size, training_side
from dg_keras.runs.recorded import Recorded
from dg_keras.tasks.object_scale import span_of

if TYPE_CHECKING:
    from dg_keras.pipeline.preprocessing import Tiling
    from dg_keras.predict.detector import BoxPredictor
    from dg_keras.predict.mosaics import Read
    from dg_keras.predict.predictor import Predictor

SAME_SCALE = 0.05  # The largest difference between the logarithms of equal scales.
BOXES_IN_OVERLAP = 3  # The overlap of an untiled run's windows, in its boxes' usual shorter sides.
STEP = math.sqrt(2)
MOST_STEPS = 4  # How far a search goes beyond the usual reading, and beyond scale 1.
ZOOMS = tuple(STEP**step for step in range(-MOST_STEPS, MOST_STEPS + 1))
SAMPLED = 8  # The images of a group whose usual answers decide whether it is searched.
PROBED = 4  # The windows that a search reads at each scale.
FEWEST_IN_GROUP = 20  # Smaller groups are searched together.
CHUNK = 64  # The images that are predicted together, and the most answers that wait their turn.
SPOTS = ((0.5, 0.5), (0.2, 0.2), (0.8, 0.8), (0.2, 0.8), (0.8, 0.2))
"""Where a photo is probed, in shares of its width and height."""
Attempt = Prediction | UserError


def as_scale(scale: float | str | None) -> float | str:
    """Parse --scale: a number, `auto` or `off`."""
    if scale in (None, "auto", "off"):
        return scale or "auto"
    with suppress(ValueError, TypeError):
        number = float(str(scale))
        if 0 < number < math.inf:
            return number
    raise UserError(f"The scale is a number above 0, auto or off; not {scale!r}.")


@dataclass(frozen=True)
class TrainingScale:
    """The size and ground of a detector's training images or tiles. Lazy, as it may read data."""

    config: Config
    recorded: Recorded

    @cached_property
    def span(self) -> int | None:
        """A window's side in the pixels of the training images, if that is known."""
        if self.config.tile:
            return span_of(self.config)
        return training_side(self.config, self.recorded)

    @cached_property
    def window_size(self) -> WindowSize:
        """The windows that show as much as a training image, or a tile, did."""
        side = int(self.config.image_size)
        span = self.span or side
        if self.config.tile:
            overlap = int(self.config.tile_overlap)
        else:
            overlap = math.ceil(BOXES_IN_OVERLAP * (self.recorded.box_side or span / 12))
            overlap = min(max(overlap, span // 8), span // 2)
        return WindowSize(side, span, overlap, training_pixel_size(self.config, self.recorded))

    def tiling(self, factor: float) -> "Tiling":
        """Give the tiles that show a photo at a scale."""
        from dg_keras.pipeline.preprocessing import Tiling

        window = self.window_size
        return Tiling(window.side, round(window.span / factor), round(window.overlap / factor))


@dataclass(eq=False)
class _Image:
    """A photo or a mosaic whose scale is open, and what has been seen of it at each step."""

    source: Source
    size: tuple[int, int]
    usual: float
    seen: dict[int, Evidence] = field(default_factory=dict)

    @property
    def step_of_one(self) -> int:
        """The step at which objects would be as many pixels wide as in training."""
        return round(-math.log(self.usual, STEP))

    def factor(self, step: int) -> float:
        return 1.0 if step and step == self.step_of_one else self.usual * STEP**step


class Scaler:
    """Predicts with a detector at any scale, and finds that scale.

    Args:
        predictor: the detector. Images that keep their usual reading get just its own answers.
        training: the scale of its training images.
        reference: the run's, which tells how large its objects may be.
    """

    def __init__(
        self, predictor: "Predictor", training: TrainingScale, reference: Reference | None = None
    ) -> None:
        self.predictor, self.training = cast("BoxPredictor", predictor), training
        self._window = window = training.window_size
        box_side, sides = training.recorded.box_side, None
        if reference and np.isfinite(reference.ranges[:, OBJECT_SIDE]).all():
            sides = tuple(reference.ranges[:, OBJECT_SIDE].tolist())
        shown_side = box_side and box_side * window.side / window.span
        self._rule = Rule(predictor.network.score_threshold, shown_side, sides)

    @cached_property
    def for_windows(self) -> "BoxPredictor":
        return self.predictor.for_windows()

    def usual(self, source: Source) -> float:
        """Give the factor at which the predictor itself reads a photo."""
        return self._usual(images.upright_size(source))

    def at(self, sources: Sequence[Source], factor: float) -> Iterator[Attempt]:
        """Predict on photos at one scale."""
        named = {str(at): source for at, source in enumerate(sources)}
        return self.attempts(named, known=dict.fromkeys(named, Scale(factor, "given")))

    def by_name(self, examples: Sequence[Example], inputs: Any) -> dict[str, Prediction]:
        """Predict on a split's examples, each domain at the scale that it would get by itself."""
        from dg_keras.pipeline.inference_batches import raising_errors

        firsts: dict[str, int] = {}
        for position, example in enumerate(examples):
            firsts.setdefault(example.name, position)
        found: dict[str, Prediction] = {}
        for rows in group_by(firsts.values(), lambda row: examples[row].domain).values():
            named = {examples[row].name: inputs[row] for row in rows}
            found |= zip(named, raising_errors(self.attempts(named)), strict=True)
        usual = [row for name, row in firsts.items() if not _was_searched(found[name])]
        return self.predictor.within_limits(
            {name: found[name] for name in firsts},
            [examples[row] for row in usual],
            [inputs[row] for row in usual],
        )

    def attempts(
        self,
        named: Mapping[str, Source],
        groups: Mapping[str, str] | None = None,
        known: Mapping[str, Scale] | None = None,
        *,
        searches: bool = True,
    ) -> Iterator[Attempt]:
        """Predict on each photo in turn, at its own scale. A broken one gives its error.

        Args:
            named: the photos.
            groups: the site of each. By default, its folder.
            known: the scales that are not to be searched for.
            searches: if False, all others keep their usual reading.
        """
        known, sizes = known or {}, {}
        for name, source in named.items():
            with suppress(UserError):  # It is reported when it is predicted.
                sizes[name] = images.upright_size(source)
        unknown = {name: size for name, size in sizes.items() if searches and name not in known}
        group_of = _groups(unknown, groups or {})
        choices: dict[str, Choice] = {}
        waiting: dict[str, Attempt] = {}

        def image(name: str) -> _Image:
            return _Image(named[name], sizes[name], self._usual(sizes[name]))

        def first_scale(name: str) -> Scale | None:
            if name in known or name not in sizes:
                return known.get(name)
            if not searches:
                return Scale(self._usual(sizes[name]), "given")
            if name not in choices:
                members = group_of[name]
                sample = sorted(members, key=lambda name: _rank(name, named[name]))[:SAMPLED]
                answers = list(self.predictor.attempts([named[name] for name in sample]))
                choice = self._choice_for(list(map(image, sample)), answers)
                choices.update(dict.fromkeys(members, choice))
                if not choice.step and len(waiting) < CHUNK:
                    waiting.update(zip(sample, answers, strict=True))
            return self._scale(image(name), choices[name])

        coming = iter(named)
        while scales := {name: first_scale(name) for name in islice(coming, CHUNK)}:
            moved = {
                name: scale.factor
                for name, scale in scales.items()
                if scale and name in sizes and not self._is_usual(sizes[name], scale)
            }
            plain = [name for name in scales if name not in moved and name not in waiting]
            usual = self.predictor.attempts([named[name] for name in plain])
            for name, scale in scales.items():
                if name in moved:
                    found = self._by_windows(named[name], moved[name])
                else:
                    found = waiting.pop(name) if name in waiting else next(usual)
                if isinstance(found, Prediction):
                    found = replace(found, scale=scale)
                    if len(group_of.get(name, ())) > 1:
                        found = self._checked(image(name), found, choices[name])
                yield found

    def of_mosaic(self, mosaic: Mosaic) -> Scale:
        """Search for the scale of a mosaic whose pixel size does not settle it."""
        usual = self.training.recorded.scale or 1.0
        image = _Image(mosaic, mosaic.stored_size, usual)
        with mosaic.raster() as raster:
            spots = _spots_with_data(raster.read, image.size)

            def probe(step: int) -> Evidence:
                if step not in image.seen:
                    image.seen[step] = self._probed(image, step, raster.read, spots)
                return image.seen[step]

            choice = self._rule.best(probe, 0, self._steps([image]), [image.step_of_one])
        return self._scale(image, choice)

    def _choice_for(self, sample: list[_Image], answers: list[Attempt]) -> Choice:
        """Choose a group's scale, from the usual answers on a sample of it."""
        for image, answer in zip(sample, answers, strict=True):
            if isinstance(answer, Prediction):
                image.seen[0] = self._evidence(answer, image.usual)
        sample = [image for image in sample if image.seen]
        if not sample or not self._rule.is_doubtful(Evidence.joined([x.seen[0] for x in sample])):
            return Choice(0)
        return self._search(sample[:PROBED], 0)

    def _checked(self, image: _Image, found: Prediction, group: Choice) -> Attempt:
        """Read a photo anew, if its answer shows that its group's scale is not its own."""
        return found

    def _search(self, sample: list[_Image], start: int) -> Choice:
        spots = SPOTS[: max(PROBED // len(sample), 1)]

        def probe(step: int) -> Evidence:
            for image in sample:
                if step not in image.seen:
                    image.seen[step] = self._probed(image, step, _reader(image.source), spots)
            return Evidence.joined([image.seen[step] for image in sample])

        return self._rule.best(probe, start, self._steps(sample), [sample[0].step_of_one])

    def _steps(self, sample: list[_Image]) -> range:
        one = sample[0].step_of_one
        smallest = min(self._window.span / image.usual for image in sample)
        most = math.floor(math.log(smallest / SPANS[0], STEP))
        return range(min(one, 0) - MOST_STEPS, max(min(max(one, 0) + MOST_STEPS, most), 0) + 1)

    def _probed(self, image: _Image, step: int, read: "Read", spots: Any) -> Evidence:
        """Detect in the windows around some spots of an image."""
        from dg_keras.predict.mosaics import Scan

        factor, source = image.factor(step), image.source
        if isinstance(source, Mosaic):
            windows = source.windows_at(factor)
        else:
            windows = self._window.windows(image.size, factor)
        scan = Scan(self.for_windows, windows, read)
        frames = dict.fromkeys(map(windows.frame_around, spots))
        found = [placed for frame in frames for placed, _ in scan.each([scan.window(frame)])]
        return Evidence.joined([self._evidence(each, factor) for each in found])

    def _evidence(self, found: Any, factor: float) -> Evidence:
        sides = np.sqrt((found.boxes[:, 2:] - found.boxes[:, :2]).prod(axis=1))
        return Evidence(found.scores, sides * factor * self._window.side / self._window.span)

    def _by_windows(self, source: Source, factor: float) -> Attempt:
        from dg_keras.predict.mosaics import Scan

        if (span := round(self._window.span / factor)) < SPANS[0]:
            raise UserError(
                f"At --scale {factor:g}, a window would cover only {span} px. Lower it."
            )
        try:
            read = _reader(source)
        except UserError as error:
            return error
        windows = self._window.windows(images.upright_size(source), factor)
        return Scan(self.for_windows, windows, read).whole()

    def _scale(self, image: _Image, choice: Choice) -> Scale:
        if choice.step:
            return Scale(image.factor(choice.step), "search", choice.fits)
        is_adapted = self.training.recorded.scale
        return Scale(image.usual, "adapted" if is_adapted else "usual", choice.fits)

    def _usual(self, size: tuple[int, int]) -> float:
        tiling = self.predictor.tiling
        return self._window.span / (tiling.span if tiling else max(size))

    def _is_usual(self, size: tuple[int, int], scale: Scale) -> bool:
        """Tell whether a scale makes the usual windows. One from a measurement may be near it."""
        if scale.how in ("pixel size", "area"):
            return abs(math.log(scale.factor / self._usual(size))) <= SAME_SCALE
        return round(self._window.span / scale.factor) == round(
            self._window.span / self._usual(size)
        )


def summary(scales: Iterable[Scale]) -> dict[str, Any]:
    """Give the median `scale` of some images, and under `scales` each kind, the commonest first."""
    scales = list(scales)
    kinds = group_by(scales, kind_of)
    entries = [
        {"scale": _median(own), "how": own[0].how, "images": len(own), "fits": own[0].fits}
        for _, own in sorted(kinds.items(), key=lambda item: (-len(item[1]), item[0]))
    ]
    return {"scale": _median(scales), "scales": entries}


def kind_of(scale: Scale) -> tuple[str, bool, int]:
    """Give a key that is equal for scales that are told of together."""
    return scale.how, scale.fits, 0 if scale.how == "usual" else round(math.log(scale.factor, STEP))


def in_words(entry: Mapping[str, Any], such_as: str | None = None) -> str:
    """Say how the images of one of a `summary`'s `scales` were read, and why."""
    count, scale = entry["images"], Scale(entry["scale"], entry["how"], entry["fits"])
    subject = counted(count, "image")
    if such_as:
        subject = f"{subject}, such as {such_as}," if count > 1 else such_as
    return f"{subject} {'were' if count > 1 else 'was'} read {scale.in_words()}"


def _median(scales: Sequence[Scale]) -> float:
    return float(f"{statistics.median_low(scale.factor for scale in scales):.4g}")


def _was_searched(found: Prediction) -> bool:
    return bool(found.scale and found.scale.how == "search")


def _groups(sizes: Mapping[str, tuple[int, int]], sites: Mapping[str, str]) -> dict[str, list[str]]:
    """Give each photo the names of those that are of its site, and of about its size."""

    def key(name: str) -> tuple[int, str]:
        site = sites.get(name) or PurePosixPath(name).parent.as_posix()
        return round(math.log(max(sizes[name]), STEP)), site

    counts = Counter(map(key, sizes))
    groups = group_by(sizes, lambda x: key(x) if counts[key(x)] >= FEWEST_IN_GROUP else key(x)[0])
    return {name: members for members in groups.values() for name in members}


def _rank(name: str, source: Source) -> tuple[str, str]:
    """Order photos as if at random, whatever their order, folder and format."""
    label = fingerprint_of(source) if isinstance(source, bytes) else PurePosixPath(name).stem
    return short_hash(label.encode(errors="replace")), name


def _reader(source: Source) -> "Read":
    """Decode a photo, and give the function that reads its frames."""
    from dg_keras.pipeline.inference_batches import raising_errors, whole_images

    (image,) = raising_errors(whole_images([source]))

    def read(frame: tuple[int, int, int, int]) -> tuple[np.ndarray, np.ndarray]:
        pixels = np.asarray(image[frame[1] : frame[3], frame[0] : frame[2]])
        return pixels, np.ones(pixels.shape[:2], bool)

    return read


def _spots_with_data(read: "Read", size: tuple[int, int]) -> list[tuple[float, float]]:
    """Find places in a mosaic that are neither no-data nor a border of black or white."""
    spots = []
    for across, down in np.random.default_rng(0).random((256, 2)).tolist():
        left, top = int(across * size[0]), int(down * size[1])
        pixels, valid = read((left, top, left + 1, top + 1))
        if valid.all() and pixels.any() and pixels.min() < 255:
            spots.append((across, down))
        if len(spots) == SAMPLED:
            break
    return spots
