"""Boxes that cannot mean what their format says: repaired if one reading fits, or else refused.

A data set is judged as a whole, and by annotation file, split and domain, since each of those
may have been converted on its own. A few odd boxes are left to `box_checks`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Any

import numpy as np

from dg_keras.data.dataset import (
    DIVISIONS,
    BoxFormat,
    DomainDataset,
    Example,
    Problem,
    Severity,
    annotation_file,
    is_widespread,
    widespread_in,
)
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.errors import UserError, counted, listed_with_verb

# SEAM Warnings about single boxes. `box_repairs` deals with the faults that many share.


_EDGE_TOLERANCE = 0.5  # Pixels. Formats with relative coordinates round past the edge.


def odd_boxes(facts: Mapping[Example, ImageFacts]) -> list[Problem]:
    return [problem for example in facts for problem in _odd_boxes(example, facts[example].size)]


def repeated(example: Example) -> np.ndarray:
    """Which of an image's boxes have the place and class of an earlier one."""
    first_seen: dict[tuple[bytes, str], int] = {}
    keys = zip(map(np.ndarray.tobytes, np.asarray(example.boxes)), example.box_labels, strict=True)
    return np.array([first_seen.setdefault(key, at) != at for at, key in enumerate(keys)])


def _odd_boxes(example: Example, size: tuple[int, int] | None) -> Iterator[Problem]:
    if example.boxes is None or not len(example.boxes):
        return
    boxes = example.boxes
    extents = boxes[:, 2:] - boxes[:, :2]
    reversed_ = (extents < 0).any(axis=1)
    outside = (boxes < -_EDGE_TOLERANCE).any(axis=1)
    if size:
        outside |= (boxes > np.tile(size, 2) + _EDGE_TOLERANCE).any(axis=1)
    image = f"{size[0]} x {size[1]} image" if size else "image"
    faults = {
        "reversed (the order is x1 y1 x2 y2, not x y width height)": reversed_,
        "without area": (extents == 0).any(axis=1) & ~reversed_,
        f"partly or wholly outside the {image}": outside,
        "repeated": repeated(example),
        "within the first pixel (boxes are in pixels, not fractions)": (boxes <= 1).all(axis=1)
        & (extents > 0).all(axis=1),
    }
    for fault, found in faults.items():
        if numbers := np.flatnonzero(found).tolist():
            shown = [f"{n + 1} ({' '.join(f'{value:g}' for value in boxes[n])})" for n in numbers]
            noun = "box" if len(numbers) == 1 else "boxes"
            message = f"in {example.name}, {noun} {listed_with_verb(shown)} {fault}"
            yield Problem("warning", example.origin, message)


_FORMATS: dict[BoxFormat, str] = {
    "xyxy": "x1 y1 x2 y2",
    "xywh": "x y width height",
    "center_xywh": "the centre's x and y, width, height",
}
_LARGEST_FRACTION = 1.05  # Boxes may run a little past the image.
_SAMPLE = 64  # The images of a part that are examined, unless they show a fault.
_ENOUGH_TO_REPAIR = 20  # Distinct boxes. Fewer may fit a wrong reading by chance.


def with_fitting_boxes(dataset: DomainDataset) -> DomainDataset:
    """Repair what is certain. Any other fault that runs through a part of it becomes an error."""
    if not dataset.has_images or not any(example.box_labels for example in dataset.examples):
        return dataset
    repairs = _Repairs(list(dataset.examples))
    repairs.drop_marks_of_nothing()
    repairs.follow_stated_sizes()
    repairs.reread()
    repairs.drop_repeats()
    problems = [*repairs.problems, *repairs.refusals()]
    new = [problem for problem in problems if problem not in dataset.problems]
    return replace(dataset, examples=repairs.examples, problems=[*dataset.problems, *new])


@dataclass(frozen=True)
class _Boxes:
    """The boxes of several images, with a row of each array per box."""

    corners: np.ndarray
    numbers: np.ndarray
    """As the annotation has them."""
    sizes: np.ndarray
    """The image's width and height; infinite where it cannot be read."""
    image: np.ndarray

    @property
    def are_fractions(self) -> np.ndarray:
        return np.abs(self.numbers).max(axis=1) <= _LARGEST_FRACTION

    @property
    def are_lost(self) -> np.ndarray:
        """Which boxes show nothing of their image."""
        low, high = np.hsplit(self.corners, 2)
        return ((high <= low) | (high <= 0) | (low >= self.sizes)).any(axis=1) | self.are_fractions

    def distinct(self) -> "_Boxes":
        """A box that recurs is no further evidence."""
        _, rows = np.unique(self.corners, axis=0, return_index=True)
        return _Boxes(self.corners[rows], self.numbers[rows], self.sizes[rows], self.image[rows])

    def read_as(self, box_format: BoxFormat) -> np.ndarray:
        """The corners in pixels, if the numbers have this format."""
        scale = np.where(self.are_fractions[:, None] & np.isfinite(self.sizes), self.sizes, 1)
        first, second = self.numbers[:, :2] * scale, self.numbers[:, 2:] * scale
        if box_format == "center_xywh":
            first = first - second / 2
        return np.hstack([first, second if box_format == "xyxy" else first + second])

    def images_with(self, found: np.ndarray) -> int:
        return len(np.unique(self.image[found]))


def _numbers(corners: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    if box_format == "xyxy":
        return corners
    low, high = corners[:, :2], corners[:, 2:]
    return np.hstack([low if box_format == "xywh" else (low + high) / 2, high - low])


def _misfits(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which boxes have no area, or pass an edge by more than rounding explains."""
    low, high = np.hsplit(corners, 2)
    slack = 1 + np.where(np.isfinite(sizes), sizes, 0) / 100
    return ((high <= low) | (low < -slack) | (high > sizes + slack)).any(axis=1)


def _fault(boxes: _Boxes) -> str | None:
    """What shows that these boxes are misread, and the remedy."""
    total, lost = len(boxes.corners), boxes.are_lost
    misfits = _misfits(boxes.corners, boxes.sizes)
    in_several = boxes.images_with(lost | misfits) > 1 or boxes.image.max() == 0
    if in_several and is_widespread(fractions := boxes.are_fractions.sum(), total):
        return (
            f"{fractions:,} of {total:,} boxes lie within the first pixel. Boxes are in pixels, so "
            "multiply fractions by the image's width and height; or remove them, if they stand "
            "for no object"
        )
    distinct = boxes.distinct()
    rival = _better_reading(distinct)
    mostly_misfit = 3 * misfits.sum() > 2 * total and is_widespread(misfits.sum(), total)
    if rival or (in_several and (is_widespread(lost.sum(), total) or mostly_misfit)):
        cause = (
            f"They fit if their numbers are {rival}"
            if rival
            else "Their numbers may be in another order, or for images of another size"
        )
        return (
            f"{(lost | misfits).sum():,} of {total:,} boxes are reversed, without area or past "
            f"the image's edge. {cause}. Correct them; or, if they do run past the edge, clip them"
        )
    if _are_crowded(distinct):
        return (
            f"all {total:,} boxes lie towards the top left corner, as they do if they are "
            "percentages, were drawn on smaller copies, or give a width and height for x2 and y2. "
            "Correct them; or, if the objects lie only there, crop the rest off the images"
        )
    return None


def _better_reading(boxes: _Boxes) -> str | None:
    """Another order of the numbers, under which nearly all the boxes that misfit would fit."""
    misfits = _misfits(boxes.corners, boxes.sizes)
    if misfits.sum() < max(5, len(misfits) / 20) or boxes.images_with(misfits) < 3:
        return None
    readings = {words: boxes.read_as(box_format) for box_format, words in _FORMATS.items()}
    readings["y before x"] = boxes.corners[:, [1, 0, 3, 2]]
    counts = {words: _misfits(corners, boxes.sizes).sum() for words, corners in readings.items()}
    return "; or ".join(words for words, n in counts.items() if n <= misfits.sum() / 10) or None


def _are_crowded(boxes: _Boxes) -> bool:
    """Whether the boxes keep to a corner that has the shape of a smaller image.

    A width read as x2 halves a box's centre, so this also finds those that are not reversed.
    """
    if not np.isfinite(boxes.sizes).all() or len(np.unique(boxes.image)) < 5:
        return False
    low, high = np.hsplit(boxes.corners, 2)
    centres = (low + high) / 2 / boxes.sizes
    some_reversed = (high < low).any(axis=1).sum() > 1
    is_small = np.median(boxes.sizes.max(axis=1)) < 200
    if is_small and not some_reversed:
        return False  # So small a picture leaves its objects little room.
    end_at_100 = (high.max(axis=0) >= 90).all() and high.max() <= 100.5
    if end_at_100 and not is_small and len(centres) >= 10:
        return True
    in_quarter = centres.max() <= 0.51 and np.median(centres, axis=0).max() < 0.485
    fills_less = (high / boxes.sizes).max() <= 0.7 and (low / boxes.sizes).min(axis=0).max() < 0.02
    needed = (10 if some_reversed else 30) if in_quarter else 200 if fills_less else math.inf
    if len(centres) < needed:
        return False
    reaches = (centres.max(axis=0), (low + high).max(axis=0))
    return any(reach.min() >= 0.7 * reach.max() for reach in reaches)


def _certain_format(boxes: _Boxes) -> BoxFormat | None:
    """The one format that fits, where the boxes are many and the images' sizes are known."""
    boxes = boxes.distinct()
    fractions = boxes.numbers[boxes.are_fractions]
    stand_ins = fractions.size and (fractions == fractions.round()).all()  # As `0 0 1 1`.
    if stand_ins or len(boxes.corners) < _ENOUGH_TO_REPAIR or not np.isfinite(boxes.sizes).all():
        return None
    # Boxes that could be right as they stand may merely run past the edge.
    if not is_widespread(boxes.are_lost.sum(), len(boxes.corners)):
        return None
    counts = {name: _misfits(boxes.read_as(name), boxes.sizes).sum() for name in _FORMATS}
    best, second, _ = sorted(counts, key=counts.__getitem__)
    fits = counts[best] <= len(boxes.corners) / 100
    return best if fits and counts[second] >= 3 * counts[best] + 3 else None


def _drawn_on(boxes: _Boxes, stated: np.ndarray) -> str | None:
    """`stated` or `actual`, if the boxes show which of the two sizes they are for."""
    frames = {"stated": stated, "actual": boxes.sizes}
    shared = np.minimum(stated, boxes.sizes)
    outside = {name: _misfits(boxes.corners, size).sum() for name, size in frames.items()}
    certain = []
    for name, other in [("stated", "actual"), ("actual", "stated")]:
        if outside[name] > len(stated) / 20:
            continue
        # The share of a frame that lies in the other is the chance that a box does.
        own, others = ((shared / frames[key]).prod(axis=1) for key in (name, other))
        overflows = outside[other] >= max(3 * outside[name] + 3, (1 - own).sum() / 2)
        distinct = len(boxes.distinct().corners)
        leaves_empty = own.min() > 0.99 and others.mean() ** distinct < 1e-4
        if overflows or leaves_empty:
            certain.append(name)
    return certain[0] if len(certain) == 1 else None


def _size_of(source: Any) -> tuple[float, float]:
    try:
        return images.upright_size(source)
    except UserError:  # Scoring needs no images, and the checks report a broken one.
        return math.inf, math.inf


class _Repairs:
    """A data set's examples, as they are repaired. A part is a list of their places."""

    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples
        self.problems: list[Problem] = []
        self._size = cache(lambda at: _size_of(examples[at].source))

    def drop_marks_of_nothing(self) -> None:
        """DeepForest marks an image without objects by `0 0 0 0`, and others by `-1`."""
        marked = []
        for at, example in enumerate(self.examples):
            if example.boxes is not None and example.boxes.min(initial=1) <= 0:
                numbers = _numbers(example.boxes, example.box_format)
                marks = (numbers == 0).all(axis=1) | (numbers == -1).all(axis=1)
                if marks.any():
                    self._keep(at, ~marks)
                    marked.append(at)
        if marked:
            message = f"a box of four 0s or -1s is no object ({counted(len(marked), 'image')})"
            self._report("warning", marked, message)

    def follow_stated_sizes(self) -> None:
        """Where an annotation states another size, either that is wrong or the image is a copy."""
        kinds: dict[object, list[int]] = defaultdict(list)
        for at in self._boxed():
            stated = self.examples[at].stated_size
            if stated and math.isfinite((size := self._size(at))[0]) and stated != size:
                kinds[
                    annotation_file(self.examples[at]), stated[0] < size[0], stated[1] < size[1]
                ] += [at]
        doubted = {at for part in kinds.values() if not self._settle_size(part) for at in part}
        if not doubted:
            return
        by_box = [at for at in self._boxed() for _ in self.examples[at].box_labels]
        faulty = [self.examples[at] for at in by_box if at in doubted]
        stops = widespread_in(faulty, [self.examples[at] for at in by_box])
        message = (
            f"{self._two_sizes(min(doubted))}, so the boxes of {counted(len(doubted), 'image')} "
            "may be misplaced. Use the images that were annotated (without their EXIF rotation, "
            "if the tool ignored it); or, if the boxes are right, correct the stated size"
        )
        self._report("error" if stops else "warning", [min(doubted)], message)

    def reread(self) -> None:
        for divide in DIVISIONS:
            for title, part in self._parts(divide).items():
                if not self._fault_of(part):
                    continue
                boxes = self._boxes(part)
                if box_format := _certain_format(boxes):
                    self._put(part, boxes.read_as(box_format), box_format=box_format)
                    unit = "fractions of the image" if boxes.are_fractions.any() else "pixels"
                    message = (
                        f"the boxes of {title} are read as {_FORMATS[box_format]}, in {unit}: "
                        "no other reading fits the images"
                    )
                    self._report("warning", part, message)

    def drop_repeats(self) -> None:
        """As when a table was joined to itself, which would double every count."""
        for divide in DIVISIONS:
            for title, part in self._parts(divide).items():
                if self._repeats(_sample(part)) and (count := self._repeats(part)):
                    for at in part:
                        self._keep(at, ~repeated(self.examples[at]))
                    message = f"{count:,} boxes of {title} repeat others exactly, and count once"
                    self._report("warning", part, message)

    def refusals(self) -> Iterator[Problem]:
        """Name the parts at fault, or the whole if all are."""
        found: list[tuple[str, list[int], str]] = []
        for divide in DIVISIONS:
            parts = self._parts(divide)
            faults = [(title, p, f) for title, p in parts.items() if (f := self._fault_of(p))]
            if faults and (not found or len(faults) < len(parts)):
                found = faults
        for title, part, fault in found:
            boxes = self._boxes(part)
            row = np.argmax(boxes.are_lost | _misfits(boxes.corners, boxes.sizes))
            example = self.examples[part[boxes.image[row]]]
            shown = " ".join(f"{value:g}" for value in boxes.numbers[row])
            reading = f"{example.name} has {shown}, read as {_FORMATS[example.box_format]}"
            yield Problem("error", example.origin, f"{reading}. In {title}, {fault}")

    def _settle_size(self, part: list[int]) -> bool:
        boxes = self._boxes(part)
        if boxes.are_fractions.all():  # They fit a copy of any size.
            return True
        stated = np.array([self.examples[at].stated_size for at in part])[boxes.image]
        scale = boxes.sizes / stated
        if np.abs(scale - 1).max() < 0.005:
            return True
        frame = _drawn_on(boxes, stated)
        # A copy of another shape may have been stretched, cropped or turned.
        if frame == "stated" and np.allclose(scale[:, 0], scale[:, 1], rtol=0.02):
            outcome = "were drawn at the stated size, and are scaled to fit"
        elif frame == "actual":
            outcome = "fit the real size alone, and are taken as they are"
        else:
            return False
        message = f"{self._two_sizes(part[0])}; the boxes of {counted(len(part), 'image')} "
        self._report("warning", part, message + outcome)
        if frame == "stated":
            self._put(part, boxes.corners * np.tile(scale, 2), stated_size=None)
        return True

    def _two_sizes(self, at: int) -> str:
        example = self.examples[at]
        stated, size = (
            "{:g} x {:g}".format(*s) for s in (example.stated_size or (), self._size(at))
        )
        return f"the annotation is for {stated} pixels, but {example.name} shows as {size}"

    def _fault_of(self, part: list[int]) -> str | None:
        return _fault(self._boxes(_sample(part))) and _fault(self._boxes(part))

    def _repeats(self, part: list[int]) -> int:
        """How many boxes repeat another, or 0 if only a few do."""
        found = np.concatenate([repeated(self.examples[at]) for at in part])
        return int(found.sum()) if is_widespread(found.sum(), len(found)) else 0

    def _boxed(self) -> list[int]:
        return [at for at, example in enumerate(self.examples) if example.box_labels]

    def _parts(self, divide: Callable[[Example], str]) -> dict[str, list[int]]:
        parts = defaultdict(list)
        for at in self._boxed():
            parts[divide(self.examples[at])].append(at)
        return parts

    def _boxes(self, part: Sequence[int]) -> _Boxes:
        examples = [self.examples[at] for at in part]
        image = np.repeat(np.arange(len(part)), [len(e.box_labels) for e in examples])
        return _Boxes(
            np.concatenate([_corners(e) for e in examples]),
            np.concatenate([_numbers(_corners(e), e.box_format) for e in examples]),
            np.array([self._size(at) for at in part], float)[image],
            image,
        )

    def _put(self, part: Sequence[int], corners: np.ndarray, **changes: Any) -> None:
        ends = np.cumsum([len(self.examples[at].box_labels) for at in part])
        for at, own in zip(part, np.split(corners.round(2) + 0.0, ends[:-1]), strict=True):
            self.examples[at] = replace(self.examples[at], boxes=own, **changes)

    def _keep(self, at: int, kept: np.ndarray) -> None:
        example = self.examples[at]
        labels = tuple(compress(example.box_labels, kept))
        self.examples[at] = replace(example, boxes=_corners(example)[kept], box_labels=labels)

    def _report(self, severity: Severity, part: Sequence[int], message: str) -> None:
        self.problems.append(Problem(severity, self.examples[part[0]].origin, message))


def _sample(part: list[int]) -> list[int]:
    return part[:: math.ceil(len(part) / _SAMPLE)]


def _corners(example: Example) -> np.ndarray:
    return np.asarray(example.boxes)
