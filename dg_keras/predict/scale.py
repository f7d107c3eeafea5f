"""The scale at which a detector sees new images, against that of its training images.

A scale that is given or recorded holds. Otherwise a few images of each group are searched, by the
rule in scale_search.py, and every image's answer then checks that choice for the image itself.
Scales are tried in steps from an image's usual reading, which is whole or in the run's tiles.
"""

import math
import posixpath
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import starmap
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.dataset import file_of
from dg_keras.data.io import images
from dg_keras.data.io.georeferencing import Ground
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.errors import UserError
from dg_keras.geo.mosaic import SPANS, Mosaic, Windows, WindowSize
from dg_keras.predict.given_images import fingerprint_of, short_hash
from dg_keras.predict.photos import Attempt, KnownPhoto, Reader, usual_name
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
    from dg_keras.predict.mosaics import Read, Stretch

SAME_SCALE = 0.05  # The largest difference between the logarithms of equal scales.
BOXES_IN_OVERLAP = 3  # The overlap of an untiled run's windows, in its boxes' usual shorter sides.
FEWEST_PIXELS = 4
"""The narrowest object that an image may show. Enlarging brings back none that is smaller."""
SAMPLED = 16  # The images of a group whose answers decide its scale.
ANY_SIZE_SPREAD = 0.6  # The `box_spread` from which objects come in all sizes. Wheat's is 0.3.
ANY_SIZE_RANGE = 4  # The same, as a ratio of a reference's sizes, for a run that recorded none.
FEWEST_IN_GROUP = 40  # Smaller groups are searched together.
SPOTS = ((0.5, 0.5), (0.2, 0.2), (0.8, 0.8), (0.2, 0.8))
"""Where a photo is probed, in shares of its width and height."""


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


class Group(NamedTuple):
    """The step that was chosen for a photo's group, and the number of photos in that."""

    chosen: ChosenStep
    size: int


Plan = Scale | Group | None
"""What decides a photo's scale. With None it keeps its usual reading."""


class ScaledReader(Reader):
    """Reads photos with a detector at any scale, and finds that scale.

    Args:
        threshold: the detector's own.
        tile_span: the side of the tiles in which it reads photos by itself, if it has any.
        training: the scale of its training images.
        reference: the run's. It tells how sure the detector should be, which spares searches.
    """

    def __init__(
        self,
        threshold: float,
        tile_span: int | None,
        training: TrainingScale,
        reference: Reference | None = None,
    ) -> None:
        self.window, recorded = training.window_size, training.recorded
        self._tile_span, self._settled = tile_span, recorded.scale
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
            threshold,
            box_side and box_side * self.window.side / self.window.span,
            # Adapting may have changed the threshold or the head since the reference was made.
            (reference.sureness or None) if reference and not recorded.adaptations else None,
            takes_any_size,
            expects_objects=not reference or reference.expects_objects,
            is_settled=bool(recorded.scale),
            learnt_zooms="zoom" in training.config.augment,
        )

    def usual(self, source: Source) -> float:
        """Give the factor at which the predictor itself reads a photo."""
        return self._usual(images.upright_size(source))

    def at_scales(self, photos: Sequence[KnownPhoto], plans: Sequence[Plan]) -> list[Attempt]:
        """Predict on each photo at the scale of its plan, or at its own if its group's is wrong."""
        scales = [self._planned(_size(x), plan) for x, plan in zip(photos, plans, strict=True)]
        found = self._read(photos, scales)
        for at, plan in enumerate(plans):
            if isinstance(plan, Group) and plan.size > 1 and isinstance(found[at], Prediction):
                found[at] = self._checked(photos[at], found[at], plan.chosen)
        return found

    def of_group(self, sample: Sequence[KnownPhoto], groups: int) -> ChosenStep:
        """Choose the step of one of so many groups, from a sample of its photos."""
        pairs = zip(sample, self.at_scales(sample, [None] * len(sample)), strict=True)
        searched = [self._searched(*pair, 0) for pair in pairs if isinstance(pair[1], Prediction)]
        return self._search.of_group(searched, groups)

    def of_mosaic(self, only: Sequence[KnownPhoto]) -> Scale:
        """Search for the scale of a mosaic whose pixel size does not settle it."""
        (photo,), usual = only, self._settled or 1.0
        mosaic: Mosaic = photo.source
        with mosaic.raster() as raster:

            def probe(spot: tuple[float, float], step: int, count: int) -> FoundBoxes:
                factor = self._factor(usual, step)
                windows = mosaic.windows_at(factor)
                return self._probed(photo, windows, lambda: raster.read, [spot], factor)

            steps = self._steps(usual, widest=SPANS[1])
            spots = _spots_with_data(raster.read, mosaic.stored_size)
            sample = [SearchedImage(partial(probe, spot), 0, steps) for spot in spots]
            return self._scale(usual, self._search.of_group(sample))

    def in_mosaic(self, only: Sequence[KnownPhoto], numbers: range) -> "Stretch | UserError":
        """Detect in those of a mosaic's windows that have these numbers."""
        (photo,), name = only, str(numbers)
        if name not in photo.readings:
            predictor = self._for_windows(len(numbers))
            from dg_keras.predict.mosaics import stretch_of

            photo.readings[name] = stretch_of(predictor, photo.source, numbers)
        return cast("Stretch | UserError", photo.readings[name])

    def _for_windows(self, count: int = 1) -> "BoxPredictor":
        self.needed_for(count)
        return self._window_predictor

    @cached_property
    def _window_predictor(self) -> "BoxPredictor":
        return cast("BoxPredictor", self.own_predictor).for_windows()

    def _planned(self, size: tuple[int, int], plan: Plan) -> Scale:
        if isinstance(plan, Group):
            return self._scale(self._usual(size), plan.chosen)
        return plan or Scale(self._usual(size), "given")

    def _read(self, photos: Sequence[KnownPhoto], scales: Sequence[Scale]) -> list[Attempt]:
        """Predict on photos at these scales: together where that is their usual reading."""
        usual, moved, names = list[Any](), list[Any](), list[str]()
        for photo, scale in zip(photos, scales, strict=True):
            is_usual = self.is_usual(_size(photo), scale)
            names.append(usual_name(scale.factor) if is_usual else f"windows {float(scale.factor)}")
            if names[-1] not in photo.readings:
                (usual if is_usual else moved).append((photo, scale.factor, names[-1]))
        if usual or moved:
            self.needed_for(len(usual) + len(moved))
            from dg_keras.pipeline.inference_batches import ahead

            self.as_usual([photo for photo, *_ in usual], [factor for _, factor, _ in usual])
            readers = ahead(_reader, [photo.source for photo, *_ in moved], 1)
            for (photo, factor, name), read in zip(moved, readers, strict=True):
                photo.readings[name] = self._by_windows(_size(photo), read, factor)
        found = (photo.readings[name] for photo, name in zip(photos, names, strict=True))
        return list(map(_with_scale, found, scales))

    def _checked(self, photo: KnownPhoto, found: Attempt, group: ChosenStep) -> Attempt:
        """Read a photo anew, if its answer shows that its group's scale is not its own."""
        own = self._search.of_image(self._searched(photo, found, group.step), group)
        if own.step == group.step:
            return found
        return self._read([photo], [self._scale(self._usual(_size(photo)), own)])[0]

    def _searched(self, photo: KnownPhoto, found: Any, step: int) -> SearchedImage:
        """Begin the search of a photo, from its prediction at a step."""
        size = _size(photo)
        usual = self._usual(size)

        def probe(step: int, count: int) -> FoundBoxes:
            factor = self._factor(usual, step)
            windows = self.window.windows(size, factor)
            enough = math.ceil(math.prod(size) / math.prod(windows.spans) / 2 - SAME_SCALE)
            spots = SPOTS[: max(min(count, enough), 1)]
            boxes = self._probed(photo, windows, partial(_reader, photo.source), spots, factor)
            return boxes._replace(filled=self._filled(size, factor))

        factor = self._factor(usual, step)
        seen = {step: self._boxes(found, factor)._replace(filled=self._filled(size, factor))}
        return SearchedImage(probe, self._step_of_one(usual), self._steps(usual), seen)

    def _probed(
        self,
        photo: KnownPhoto,
        windows: Windows,
        reader: Callable[[], "Read"],
        spots: Any,
        factor: float,
    ) -> FoundBoxes:
        """Detect in the windows around some spots of an image."""
        frames = {f"probe {factor} {frame}": frame for frame in map(windows.frame_around, spots)}
        if unread := [name for name in frames if name not in photo.readings]:
            predictor = self._for_windows()
            from dg_keras.predict.mosaics import Scan

            scan = Scan(predictor, windows, reader())
            for name in unread:
                ((placed, _),) = scan.each([scan.window(frames[name])])
                photo.readings[name] = self._boxes(placed, factor)
        return FoundBoxes.joined([FoundBoxes(*photo.readings[name]) for name in frames])

    def _boxes(self, found: Any, factor: float) -> FoundBoxes:
        sides = (found.boxes[:, 2:] - found.boxes[:, :2]).min(axis=1)
        return FoundBoxes(found.scores, sides * factor * self.window.side / self.window.span)

    def _steps(self, usual: float, widest: float = math.inf) -> range:
        one = self._step_of_one(usual)
        steps = [
            step
            for step in range(min(one, 0) - MOST_STEPS, max(one, 0) + MOST_STEPS + 1)
            if not step or SPANS[0] <= self.window.span / self._factor(usual, step) <= widest
        ]
        return range(steps[0], steps[-1] + 1)

    def _step_of_one(self, usual: float) -> int:
        """Give the step that is nearest to scale 1, or to the scale that `adapt` settled."""
        return round(math.log((self._settled or 1) / usual, STEP))

    def _factor(self, usual: float, step: int) -> float:
        """Give a step's scale, counted from the usual reading or from 1, whichever is nearer."""
        from_one = step - self._step_of_one(usual)
        if abs(from_one) < abs(step):
            return (self._settled or 1) * 2 ** (from_one / 2)
        return usual * 2 ** (step / 2)

    def _by_windows(
        self, size: tuple[int, int], read: "Read | UserError", factor: float
    ) -> Attempt:
        from dg_keras.predict.mosaics import Scan

        if (span := round(self.window.span / factor)) < SPANS[0]:
            raise UserError(
                f"At --scale {factor:g}, a window would cover only {span} px. Lower it."
            )
        if isinstance(read, UserError):
            return read
        found = Scan(self._for_windows(), self.window.windows(size, factor), read).whole(factor)
        seen = found.observation and replace(found.observation, filled=self._filled(size, factor))
        return replace(found, observation=seen)

    def _filled(self, size: tuple[int, int], factor: float) -> float:
        return min(max(size) * factor / self.window.span, 1)

    def _scale(self, usual: float, chosen: ChosenStep) -> Scale:
        if chosen.step:
            return Scale(self._factor(usual, chosen.step), "search", chosen.fits)
        return Scale(usual, "adapted" if self._settled else "usual", chosen.fits)

    def _usual(self, size: tuple[int, int]) -> float:
        return self.window.span / (self._tile_span or max(size))

    def is_usual(self, size: tuple[int, int], scale: Scale) -> bool:
        """Tell whether a scale makes the usual windows. One from a measurement may be near it."""
        if scale.how in ("pixel size", "area"):
            return abs(math.log(scale.factor / self._usual(size))) <= SAME_SCALE
        return round(self.window.span / scale.factor) == round(self.window.span / self._usual(size))


def _size(photo: KnownPhoto) -> tuple[int, int]:
    assert photo.size, "A photo whose header cannot be read never comes to a reader."
    return photo.size


def _with_scale(found: Attempt, scale: Scale) -> Attempt:
    return found if isinstance(found, UserError) else replace(found, scale=scale)


class SearchGroups:
    """The photos that are of one site and of about one size, and a sample of each such group.

    A photo's site is its folder, unless `sites` tells it apart from the others.

    Attributes:
        counts: the number of photos in each group, by the key that `of` gives.
    """

    def __init__(
        self,
        sizes: Mapping[str, tuple[int, int]],
        named: Mapping[str, Source],
        sites: Mapping[str, str],
    ) -> None:
        self._sites = sites if sites and len(set(map(sites.get, sizes))) > 1 else {}
        self._at_site = Counter(starmap(self._step_and_site, sizes.items()))
        self.counts = Counter[Hashable]()
        self._ranks: dict[Hashable, list[tuple[str, str]]] = defaultdict(list)
        for name, size in sizes.items():
            self.counts[key := self.of(name, size)] += 1
            insort(self._ranks[key], _rank(name, named[name]))
            del self._ranks[key][SAMPLED:]

    def of(self, name: str, size: tuple[int, int]) -> Hashable:
        key = self._step_and_site(name, size)
        return key if self._at_site[key] >= FEWEST_IN_GROUP else key[0]

    def sample(self, key: Hashable) -> list[str]:
        return [name for _, name in self._ranks[key]]

    def _step_and_site(self, name: str, size: tuple[int, int]) -> tuple[int, str]:
        return round(math.log(max(size), STEP)), self._sites.get(name) or posixpath.dirname(name)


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
