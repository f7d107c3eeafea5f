"""The scale at which a detector sees new images, against that of its training images.

A scale that is given or recorded holds. Otherwise a few images of each group are searched, by the
rule in scale_search.py, and every image's answer then checks that choice for the image itself.
Scales are tried in steps from an image's usual reading, which is whole or in the run's tiles.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from heapq import nsmallest
from itertools import islice
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example, file_of, group_by
from dg_keras.data.domains.side_table import Rows, areas_in
from dg_keras.data.io import images
from dg_keras.data.io.georeferencing import Ground
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.errors import UserError
from dg_keras.geo.mosaic import SPANS, Mosaic, Windows, WindowSize
from dg_keras.predict.given_images import fingerprint_of, short_hash
from dg_keras.predict.reference import OBJECT_SIDE, Reference
from dg_keras.predict.scale_search import (
    MOST_STEPS,
    STEP,
    ChosenStep,
    FoundBoxes,
    ScaleSearch,
    SearchedImage,
)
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
FEWEST_PIXELS = 4
"""The narrowest object that an image may show. Enlarging brings back none that is smaller."""
SAMPLED = 16  # The images of a group whose answers decide its scale.
ANY_SIZE_SPREAD = 0.6  # The `box_spread` from which objects come in all sizes. Wheat's is 0.3.
ANY_SIZE_RANGE = 4  # The same, as a ratio of a reference's sizes, for a run that recorded none.
FEWEST_IN_GROUP = 40  # Smaller groups are searched together.
CHUNK = 64  # The images that are predicted together, and the most answers that wait their turn.
SPOTS = ((0.5, 0.5), (0.2, 0.2), (0.8, 0.8), (0.2, 0.8))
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


def scale_on_ground(
    name: str, source: Source, area: float | None, window: WindowSize, box_side: float | None
) -> Scale | None:
    """Give a photo's scale from its CRS or its square metres, if training's pixel size is known."""
    if not window.pixel_size:
        return None
    if (path := file_of(getattr(source, "path", source))) and (ground := Ground.if_known(path)):
        return Scale(math.sqrt(ground.pixel_area) / window.pixel_size, "pixel size")
    if not area:
        return None
    size = images.upright_size(source)
    factor = math.sqrt(area / math.prod(size)) / window.pixel_size
    side = (box_side or window.span / 12) / factor
    if not FEWEST_PIXELS <= side <= max(size):
        raise UserError(
            f"If {name} covers {area:g} m², an object as in training is {side:,.1f} of its pixels "
            "wide, and cannot be counted. See that area_m2 is the ground in one image, in square "
            "metres; or give --scale."
        )
    return Scale(factor, "area")


class Scaler:
    """Predicts with a detector at any scale, and finds that scale.

    Args:
        predictor: the detector. Images that keep their usual reading get just its own answers.
        training: the scale of its training images.
        reference: the run's. It tells how sure the detector should be, which spares searches.
    """

    def __init__(
        self, predictor: "Predictor", training: TrainingScale, reference: Reference | None = None
    ) -> None:
        self.predictor, self._recorded = cast("BoxPredictor", predictor), training.recorded
        self._window, recorded = training.window_size, training.recorded
        if training.config.object_size:  # Answers of one size tell nothing of the scale.
            takes_any_size = True
        elif recorded.box_spread is None and reference:
            smallest, largest = reference.ranges[:, OBJECT_SIDE]
            takes_any_size = bool(largest > ANY_SIZE_RANGE * smallest)
        else:
            takes_any_size = (recorded.box_spread or 0) > ANY_SIZE_SPREAD
        # With several classes, a site's usual size depends on which of them it has.
        box_side = recorded.box_side if len(recorded.classes) == 1 else None
        self._search = ScaleSearch(
            predictor.network.score_threshold,
            box_side and box_side * self._window.side / self._window.span,
            # Adapting may have changed the threshold or the head since the reference was made.
            (reference.sureness or None) if reference and not recorded.adaptations else None,
            takes_any_size,
            expects_objects=not reference or reference.expects_objects,
            is_settled=bool(recorded.scale),
            learnt_zooms="zoom" in training.config.augment,
        )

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
            known = self._on_ground(
                named, {examples[row].name: examples[row].fields for row in rows}
            )
            found |= zip(named, raising_errors(self.attempts(named, known=known)), strict=True)
        usual = [
            row
            for name, row in firsts.items()
            if self._is_usual(images.upright_size(inputs[row]), cast(Scale, found[name].scale))
        ]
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
        count = len({members[0] for members in group_of.values()})
        chosen: dict[str, ChosenStep] = {}
        waiting: dict[str, Attempt] = {}  # The samples' usual answers, to be used again.

        def first_scale(name: str) -> Scale | None:
            if name in known or name not in sizes:
                return known.get(name)
            if not searches:
                return Scale(self._usual(sizes[name]), "given")
            if name not in chosen:
                sample = nsmallest(SAMPLED, group_of[name], lambda one: _rank(one, named[one]))
                answers = list(self.predictor.attempts([named[one] for one in sample]))
                step = self._of_group([named[one] for one in sample], answers, count)
                chosen.update(dict.fromkeys(group_of[name], step))
                if not step.step and len(waiting) < CHUNK:
                    waiting.update(zip(sample, answers, strict=True))
            return self._scale(self._usual(sizes[name]), chosen[name])

        coming = iter(named)
        while scales := {name: first_scale(name) for name in islice(coming, CHUNK)}:
            moved = {
                name: scale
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
                    found = _with_scale(found, scale)
                if isinstance(found, Prediction) and len(group_of.get(name, ())) > 1:
                    found = self._checked(named[name], found, chosen[name])
                yield found

    def of_mosaic(self, mosaic: Mosaic) -> Scale:
        """Search for the scale of a mosaic whose pixel size does not settle it."""
        usual = self._recorded.scale or 1.0
        with mosaic.raster() as raster:

            def probe(spot: tuple[float, float], step: int, count: int) -> FoundBoxes:
                factor = self._factor(usual, step)
                return self._probed(mosaic.windows_at(factor), raster.read, [spot], factor)

            steps = self._steps(usual, widest=SPANS[1])
            spots = _spots_with_data(raster.read, mosaic.stored_size)
            sample = [SearchedImage(partial(probe, spot), 0, steps) for spot in spots]
            return self._scale(usual, self._search.of_group(sample))

    def _on_ground(self, named: Mapping[str, Source], fields: Rows) -> dict[str, Scale]:
        """Give the scales that labelled images record. A fault leaves them to the search."""
        known: dict[str, Scale] = {}
        for name, source in named.items() if self._window.pixel_size else ():
            with suppress(UserError):
                area = areas_in({name: fields[name]}, name).get(name)
                scale = scale_on_ground(name, source, area, self._window, self._recorded.box_side)
                known |= {name: scale} if scale else {}
        return known

    def _of_group(
        self, photos: Sequence[Source], answers: Sequence[Attempt], groups: int
    ) -> ChosenStep:
        pairs = zip(photos, answers, strict=True)
        sample = [self._searched(*pair, 0) for pair in pairs if isinstance(pair[1], Prediction)]
        return self._search.of_group(sample, groups)

    def _checked(self, photo: Source, found: Prediction, group: ChosenStep) -> Attempt:
        """Read a photo anew, if its answer shows that its group's scale is not its own."""
        own = self._search.of_image(self._searched(photo, found, group.step), group)
        if own.step == group.step:
            return found
        scale = self._scale(self.usual(photo), own)
        if own.step:
            return self._by_windows(photo, scale)
        return _with_scale(next(self.predictor.attempts([photo])), scale)

    def _searched(self, photo: Source, found: Any, step: int) -> SearchedImage:
        """Begin the search of a photo, from its prediction at a step."""
        size = images.upright_size(photo)
        usual = self._usual(size)

        def probe(step: int, count: int) -> FoundBoxes:
            factor = self._factor(usual, step)
            windows = self._window.windows(size, factor)
            enough = math.ceil(math.prod(size) / math.prod(windows.spans) / 2 - SAME_SCALE)
            spots = SPOTS[: max(min(count, enough), 1)]
            boxes = self._probed(windows, _reader(photo), spots, factor)
            return boxes._replace(filled=self._filled(size, factor))

        factor = self._factor(usual, step)
        seen = {step: self._boxes(found, factor)._replace(filled=self._filled(size, factor))}
        return SearchedImage(probe, self._step_of_one(usual), self._steps(usual), seen)

    def _probed(self, windows: Windows, read: "Read", spots: Any, factor: float) -> FoundBoxes:
        """Detect in the windows around some spots of an image."""
        from dg_keras.predict.mosaics import Scan

        scan = Scan(self.for_windows, windows, read)
        frames = dict.fromkeys(map(windows.frame_around, spots))
        found = [placed for frame in frames for placed, _ in scan.each([scan.window(frame)])]
        return FoundBoxes.joined([self._boxes(each, factor) for each in found])

    def _boxes(self, found: Any, factor: float) -> FoundBoxes:
        sides = (found.boxes[:, 2:] - found.boxes[:, :2]).min(axis=1)
        return FoundBoxes(found.scores, sides * factor * self._window.side / self._window.span)

    def _steps(self, usual: float, widest: float = math.inf) -> range:
        one = self._step_of_one(usual)
        steps = [
            step
            for step in range(min(one, 0) - MOST_STEPS, max(one, 0) + MOST_STEPS + 1)
            if not step or SPANS[0] <= self._window.span / self._factor(usual, step) <= widest
        ]
        return range(steps[0], steps[-1] + 1)

    def _step_of_one(self, usual: float) -> int:
        """Give the step that is nearest to scale 1, or to the scale that `adapt` settled."""
        return round(math.log((self._recorded.scale or 1) / usual, STEP))

    def _factor(self, usual: float, step: int) -> float:
        """Give a step's scale, counted from the usual reading or from 1, whichever is nearer."""
        from_one = step - self._step_of_one(usual)
        if abs(from_one) < abs(step):
            return (self._recorded.scale or 1) * 2 ** (from_one / 2)
        return usual * 2 ** (step / 2)

    def _by_windows(self, source: Source, scale: Scale) -> Attempt:
        from dg_keras.predict.mosaics import Scan

        factor = scale.factor
        if (span := round(self._window.span / factor)) < SPANS[0]:
            raise UserError(
                f"At --scale {factor:g}, a window would cover only {span} px. Lower it."
            )
        try:
            read = _reader(source)
        except UserError as error:
            return error
        size = images.upright_size(source)
        windows = self._window.windows(size, factor)
        found = Scan(self.for_windows, windows, read).whole()
        seen = found.observation and replace(found.observation, filled=self._filled(size, factor))
        return replace(found, scale=scale, observation=seen)

    def _filled(self, size: tuple[int, int], factor: float) -> float:
        return min(max(size) * factor / self._window.span, 1)

    def _scale(self, usual: float, chosen: ChosenStep) -> Scale:
        if chosen.step:
            return Scale(self._factor(usual, chosen.step), "search", chosen.fits)
        return Scale(usual, "adapted" if self._recorded.scale else "usual", chosen.fits)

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


def _with_scale(found: Attempt, scale: Scale | None) -> Attempt:
    return found if isinstance(found, UserError) else replace(found, scale=scale)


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
    picture = images.picture(source)

    def read(frame: tuple[int, int, int, int]) -> tuple[np.ndarray, np.ndarray]:
        pixels = np.asarray(picture.crop(frame))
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
