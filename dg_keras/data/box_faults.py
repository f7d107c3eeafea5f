"""Boxes that cannot mean what their format says: repaired if one reading fits, or else refused.

A data set is judged as a whole, and by annotation file, split and domain, since each of those
may have been converted on its own. A few odd boxes get only a warning, from `odd_boxes`.
No file is changed. Sizes cannot show every fault, such as x and y swapped in square images.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress
from typing import Any

import numpy as np

from dg_keras.data.dataset import (
    DIVISIONS,
    LARGEST_FRACTION,
    BoxFormat,
    DomainDataset,
    Example,
    Problem,
    annotation_file,
    group_by,
    is_widespread,
    widespread_in,
    with_problems,
)
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import Facts
from dg_keras.errors import UserError, counted, listed_with_verb

IN_WORDS: dict[BoxFormat, str] = {
    "xyxy": "x1 y1 x2 y2",
    "xywh": "x y width height",
    "center_xywh": "the centre's x and y, width, height",
}
_EDGE_TOLERANCE = 0.5  # Pixels. Formats with relative coordinates round past the edge.
_SAMPLE = 64  # The images of a part that are examined, unless they show a fault.
_ENOUGH_TO_REPAIR = 20  # Distinct boxes. Fewer may fit a wrong reading by chance.


def with_fitting_boxes(dataset: DomainDataset) -> DomainDataset:
    """Repair what is certain. Any other fault that runs through a part becomes an error."""
    has_boxes = not dataset.has_points and any(e.box_labels for e in dataset.examples)
    if not dataset.has_images or not has_boxes:
        return dataset
    every = [_Image(example) for example in dataset.examples]
    problems = list(_drop_placeholders(every))
    boxed = [image for image in every if image.example.box_labels]
    problems += _follow_stated_sizes(boxed)
    divisions = [group_by(boxed, lambda image: divide(image.example)) for divide in DIVISIONS]  # noqa: B023
    for repair in (_correct_format, _drop_repeats):
        for title, part in chain.from_iterable(parts.items() for parts in divisions):
            problems += repair(title, part)
    problems += _misread_parts(divisions)
    return with_problems(replace(dataset, examples=[image.example for image in every]), problems)


def in_fitting_format(examples: Sequence[Example]) -> tuple[list[Example], list[BoxFormat]]:
    """Find the formats that boxes may have, if their file states none, and read them in the first.

    They come read as `xywh`, which stays the first unless another fits better.
    """
    every = [_Image(example) for example in examples]
    list(_drop_placeholders(every))
    if not (boxed := [image for image in every if image.example.box_labels]):
        return list(examples), ["xywh"]
    boxes = _Boxes.of(boxed)
    order: list[BoxFormat] = ["xywh", "xyxy", "center_xywh"]
    # They may have been drawn on larger copies, whose size the file then states.
    stated = np.array([image.example.stated_size or (0, 0) for image in boxed])[boxes.image]
    widest = replace(boxes, sizes=np.maximum(boxes.sizes, stated))
    misfits = {name: _misfits(widest.read_as(name), widest.sizes).sum() for name in order}
    order.sort(key=misfits.__getitem__)
    # A box may well run past the edge, so it takes many such to rule a format out.
    left = [x for x in order if not is_widespread(misfits[x] - misfits[order[0]], len(boxes))]
    are_fractions = boxes.are_fractions.all() and (boxes.numbers % 1).any()
    # But one that is reversed has no corners. And centres in pixels are rare.
    unlikely = {
        "xyxy": misfits["xyxy"] > misfits[order[0]] or not boxes.numbers[:, :2].any(),
        "center_xywh": not are_fractions
        and min(misfits["xywh"], misfits["xyxy"]) < 3 * misfits["center_xywh"] + 3,
    }
    left = [name for name in left if not unlikely.get(name)] or order
    if are_fractions or left[0] != "xywh":
        _put(boxed, boxes.read_as(left[0]), box_format=left[0])
    return [image.example for image in every], left


def odd_boxes(facts: Facts) -> Iterator[Problem]:
    """Warn of each image's boxes that are reversed, empty, repeated or outside it."""
    for example, found in facts.items():
        boxes, size = example.boxes, found.size
        if boxes is None or not len(boxes):
            continue
        extents = boxes[:, 2:] - boxes[:, :2]
        is_reversed = (extents < 0).any(axis=1)
        is_outside = (boxes < -_EDGE_TOLERANCE).any(axis=1)
        if size:
            is_outside |= (boxes > np.tile(size, 2) + _EDGE_TOLERANCE).any(axis=1)
        is_fraction = (boxes <= 1).all(axis=1) & (extents > 0).all(axis=1)
        image = f"{size[0]} x {size[1]} image" if size else "image"
        faults = {
            "reversed (the order is x1 y1 x2 y2, not x y width height)": is_reversed,
            "without area": (extents == 0).any(axis=1) & ~is_reversed,
            f"partly or wholly outside the {image}": is_outside,
            "repeated": _repeated(example),
            "within the first pixel (boxes are in pixels, not fractions)": is_fraction,
        }
        for fault, has_it in faults.items():
            if shown := [f"{row + 1} ({_typed(boxes[row])})" for row in np.flatnonzero(has_it)]:
                noun = "box" if len(shown) == 1 else "boxes"
                message = f"in {example.name}, {noun} {listed_with_verb(shown)} {fault}"
                yield Problem("warning", example.origin, message)


@dataclass(eq=False)
class _Image:
    """An example as it is repaired. Its file is opened only if its size is needed."""

    example: Any

    @cached_property
    def size(self) -> tuple[float, float]:
        try:
            return images.upright_size(self.example.source)
        except UserError:  # Scoring needs no images, and the checks report a broken one.
            return math.inf, math.inf

    def keep(self, kept: np.ndarray) -> None:
        labels = tuple(compress(self.example.box_labels, kept))
        self.example = replace(self.example, boxes=self.example.boxes[kept], box_labels=labels)

    def two_sizes(self) -> str:
        stated, size = _typed(self.example.stated_size, " x "), _typed(self.size, " x ")
        return f"the annotation is for {stated} pixels, but {self.example.name} shows as {size}"


@dataclass(frozen=True)
class _Boxes:
    """The boxes of several images, with a row of each array per box."""

    corners: np.ndarray
    numbers: np.ndarray  # The four, as the annotation has them.
    sizes: np.ndarray  # The image's width and height; infinite where it cannot be read.
    image: np.ndarray

    @classmethod
    def of(cls, part: list[_Image]) -> "_Boxes":
        image = np.repeat(np.arange(len(part)), [len(each.example.boxes) for each in part])
        corners = np.concatenate([each.example.boxes for each in part])
        numbers = np.concatenate([_numbers(each.example) for each in part])
        return cls(corners, numbers, np.array([each.size for each in part], float)[image], image)

    def __len__(self) -> int:
        return len(self.corners)

    @property
    def are_fractions(self) -> np.ndarray:
        return np.abs(self.numbers).max(axis=1) <= LARGEST_FRACTION

    @property
    def are_lost(self) -> np.ndarray:
        """A mask of the boxes that show nothing of their image."""
        low, high = np.hsplit(self.corners, 2)
        return ((high <= low) | (high <= 0) | (low >= self.sizes)).any(axis=1) | self.are_fractions

    def distinct(self) -> "_Boxes":
        """Leave out the boxes that recur, which are no further evidence."""
        _, rows = np.unique(self.corners, axis=0, return_index=True)
        return _Boxes(self.corners[rows], self.numbers[rows], self.sizes[rows], self.image[rows])

    def read_as(self, box_format: BoxFormat) -> np.ndarray:
        """Give the corners in pixels that the numbers mean, if they have this format."""
        scale = np.where(self.are_fractions[:, None] & np.isfinite(self.sizes), self.sizes, 1)
        first, second = self.numbers[:, :2] * scale, self.numbers[:, 2:] * scale
        if box_format == "center_xywh":
            first = first - second / 2
        return np.hstack([first, second if box_format == "xyxy" else first + second])


def _drop_placeholders(every: list[_Image]) -> Iterator[Problem]:
    """Drop what marks an image without objects: DeepForest's `0 0 0 0`, or others' `-1`."""
    marked = []
    for image in every:
        if image.example.boxes is not None and image.example.boxes.min(initial=1) <= 0:
            numbers = _numbers(image.example)
            marks = (numbers == 0).all(axis=1) | (numbers == -1).all(axis=1)
            if marks.any():
                image.keep(~marks)
                marked.append(image.example.origin)
    if marked:
        message = f"a box of four 0s or -1s is no object ({counted(len(marked), 'image')})"
        yield Problem("warning", marked[0], message)


def _follow_stated_sizes(boxed: list[_Image]) -> Iterator[Problem]:
    """Scale the boxes that were drawn on copies of another size, as the annotation states."""

    def kind(image: _Image) -> tuple[Any, ...]:
        return annotation_file(image.example), *np.less(image.example.stated_size, image.size)

    sized = (image for image in boxed if image.example.stated_size and image.size[0] < math.inf)
    resized = [image for image in sized if image.example.stated_size != image.size]
    unsure: set[_Image] = set()
    for part in group_by(resized, kind).values():
        boxes = _Boxes.of(part)
        stated = np.array([image.example.stated_size for image in part])[boxes.image]
        scale = boxes.sizes / stated
        if boxes.are_fractions.all() or np.abs(scale - 1).max() < 0.005:
            continue
        frame = _drawn_on(boxes, stated)
        message = f"{part[0].two_sizes()}; the boxes of {counted(len(part), 'image')} "
        # A copy of another shape may have been stretched, cropped or turned.
        if frame == "stated" and np.allclose(scale[:, 0], scale[:, 1], rtol=0.02):
            _put(part, boxes.corners * np.tile(scale, 2), stated_size=None)
            message += "were drawn at the stated size, and are scaled to fit"
        elif frame == "actual":
            message += "fit the real size alone, and are taken as they are"
        else:
            unsure.update(part)
            continue
        yield Problem("warning", part[0].example.origin, message)
    if faulty := [image for image in boxed if image in unsure]:
        per_box = [image for image in boxed for _ in image.example.boxes]
        wrong = [image.example for image in per_box if image in unsure]
        stops = widespread_in(wrong, [image.example for image in per_box])
        message = (
            f"{faulty[0].two_sizes()}, so the boxes of {counted(len(faulty), 'image')} "
            "may be misplaced. Use the images that were annotated (without their EXIF rotation, "
            "if the tool ignored it); or, if the boxes are right, correct the stated size"
        )
        yield Problem("error" if stops else "warning", faulty[0].example.origin, message)


def _correct_format(title: str, part: list[_Image]) -> Iterator[Problem]:
    """Read a misread part in another format, if exactly one fits its images."""
    if not _is_misread(part):
        return
    boxes = _Boxes.of(part)
    if box_format := _certain_format(boxes.distinct()):
        _put(part, boxes.read_as(box_format), box_format=box_format)
        unit = "fractions of the image" if boxes.are_fractions.any() else "pixels"
        message = f"the boxes of {title} are read as {IN_WORDS[box_format]}, in {unit}"
        yield Problem("warning", part[0].example.origin, f"{message}: no other reading fits")


def _drop_repeats(title: str, part: list[_Image]) -> Iterator[Problem]:
    """Drop the repeats in a table that was joined to itself, which would double its counts."""
    for some in (_sample(part), part):
        repeats = np.concatenate([_repeated(image.example) for image in some])
        if not is_widespread(repeats.sum(), len(repeats)):
            return
    for image in part:
        image.keep(~_repeated(image.example))
    message = f"{repeats.sum():,} boxes of {title} repeat others exactly, and count once"
    yield Problem("warning", part[0].example.origin, message)


def _misread_parts(divisions: list[dict[str, list[_Image]]]) -> Iterator[Problem]:
    """Give an error for each part that is still at fault, or for the whole if all are."""
    found: dict[str, list[_Image]] = {}
    for parts in divisions:
        faulty = {title: part for title, part in parts.items() if _is_misread(part)}
        if faulty and (not found or len(faulty) < len(parts)):
            found = faulty
    for title, part in found.items():
        boxes = _Boxes.of(part)
        row = np.argmax(boxes.are_lost | _misfits(boxes.corners, boxes.sizes))
        first = part[boxes.image[row]].example
        shown = f"{_typed(boxes.numbers[row])}, read as {IN_WORDS[first.box_format]}"
        message = f"{first.name} has {shown}. In {title}, {_fault(boxes)}"
        yield Problem("error", first.origin, message)


def _put(part: list[_Image], corners: np.ndarray, **changes: Any) -> None:
    ends = np.cumsum([len(image.example.boxes) for image in part])
    corners = corners.round(2) + 0.0  # Adding turns -0 into 0.
    for image, boxes in zip(part, np.split(corners, ends[:-1]), strict=True):
        image.example = replace(image.example, boxes=boxes, **changes)


def _is_misread(part: list[_Image]) -> bool:
    return bool(_fault(_Boxes.of(_sample(part))) and _fault(_Boxes.of(part)))


def _fault(boxes: _Boxes) -> str:
    """Say what shows that these boxes are misread, with the remedy; or give ""."""
    total, lost, fractions = len(boxes), boxes.are_lost, boxes.are_fractions.sum()
    misfits = _misfits(boxes.corners, boxes.sizes)
    in_several = len(set(boxes.image[lost | misfits])) > 1 or boxes.image.max() == 0
    if in_several and is_widespread(fractions, total):
        return (
            f"{fractions:,} of {total:,} boxes lie within the first pixel. Boxes are in pixels, so "
            "multiply fractions by the image's width and height; or remove them, if they stand "
            "for no object"
        )
    distinct = boxes.distinct()
    rival = _better_reading(distinct)
    mostly_misfit = 3 * misfits.sum() > 2 * total and is_widespread(misfits.sum(), total)
    if rival or (in_several and (is_widespread(lost.sum(), total) or mostly_misfit)):
        cause = "Their numbers may be in another order, or for images of another size"
        if rival:
            cause = f"They fit if their numbers are {rival}"
        return (
            f"{(lost | misfits).sum():,} of {total:,} boxes are reversed, without area or past "
            f"the image's edge. {cause}. Correct them; or, if they do run past the edge, clip them"
        )
    if _keep_to_a_corner(distinct):
        return (
            f"all {total:,} boxes lie towards the top left corner, as they do if they are "
            "percentages, were drawn on smaller copies, or give a width and height for x2 and y2. "
            "Correct them; or, if the objects lie only there, crop the rest off the images"
        )
    return ""


def _misfits(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Mark the boxes that have no area, or pass an edge by more than rounding explains."""
    low, high = np.hsplit(corners, 2)
    slack = 1 + np.where(np.isfinite(sizes), sizes, 0) / 100
    return ((high <= low) | (low < -slack) | (high > sizes + slack)).any(axis=1)


def _better_reading(boxes: _Boxes) -> str:
    """Name the orders of the numbers under which nearly all the boxes that misfit would fit."""
    misfits = _misfits(boxes.corners, boxes.sizes)
    if misfits.sum() < max(5, len(boxes) / 20) or len(set(boxes.image[misfits])) < 3:
        return ""
    readings = {words: boxes.read_as(box_format) for box_format, words in IN_WORDS.items()}
    readings["y before x"] = boxes.corners[:, [1, 0, 3, 2]]
    counts = {words: _misfits(corners, boxes.sizes).sum() for words, corners in readings.items()}
    return "; or ".join(words for words, count in counts.items() if count <= misfits.sum() / 10)


def _keep_to_a_corner(boxes: _Boxes) -> bool:
    """Tell whether the boxes keep to a corner that has the shape of a smaller image.

    A width read as x2 halves a box's centre, so this also finds those that are not reversed.
    """
    if not np.isfinite(boxes.sizes).all() or len(set(boxes.image)) < 5:
        return False
    low, high = np.hsplit(boxes.corners, 2)
    centres = (low + high) / 2 / boxes.sizes
    some_reversed = (high < low).any(axis=1).sum() > 1
    is_small = np.median(boxes.sizes.max(axis=1)) < 200
    if is_small and not some_reversed:
        return False  # So small a picture leaves its objects little room.
    end_at_100 = (high.max(axis=0) >= 90).all() and high.max() <= 100.5
    if end_at_100 and not is_small and len(boxes) >= 10:
        return True
    if centres.max() <= 0.51 and np.median(centres, axis=0).max() < 0.485:
        needed = 10 if some_reversed else 30
    elif (high / boxes.sizes).max() <= 0.7 and (low / boxes.sizes).min(axis=0).max() < 0.02:
        needed = 200
    else:
        return False
    reaches = (centres.max(axis=0), (low + high).max(axis=0))
    return len(boxes) >= needed and any(reach.min() >= 0.7 * reach.max() for reach in reaches)


def _certain_format(boxes: _Boxes) -> BoxFormat | None:
    """Find the one format that fits, where the boxes are many and the images' sizes are known."""
    fractions = boxes.numbers[boxes.are_fractions]
    placeholders = fractions.size and (fractions == fractions.round()).all()  # As `0 0 1 1`.
    if placeholders or len(boxes) < _ENOUGH_TO_REPAIR or not np.isfinite(boxes.sizes).all():
        return None
    # Boxes that could be right as they stand may merely run past the edge.
    if not is_widespread(boxes.are_lost.sum(), len(boxes)):
        return None
    counts = {name: _misfits(boxes.read_as(name), boxes.sizes).sum() for name in IN_WORDS}
    best, second, _ = sorted(counts, key=counts.__getitem__)
    fits = counts[best] <= len(boxes) / 100
    return best if fits and counts[second] >= 3 * counts[best] + 3 else None


def _drawn_on(boxes: _Boxes, stated: np.ndarray) -> str | None:
    """Give `stated` or `actual`, if the boxes show which of the two sizes they are for."""
    frames = {"stated": stated, "actual": boxes.sizes}
    outside = {name: _misfits(boxes.corners, size).sum() for name, size in frames.items()}
    # The share of a frame that lies in the other is the chance that a box does.
    shared = np.minimum(stated, boxes.sizes)
    share = {name: (shared / size).prod(axis=1) for name, size in frames.items()}
    distinct = len(boxes.distinct())
    certain = []
    for name, other in [("stated", "actual"), ("actual", "stated")]:
        overflows = outside[other] >= max(3 * outside[name] + 3, (1 - share[name]).sum() / 2)
        leaves_empty = share[name].min() > 0.99 and share[other].mean() ** distinct < 1e-4
        if outside[name] <= len(boxes) / 20 and (overflows or leaves_empty):
            certain.append(name)
    return certain[0] if len(certain) == 1 else None


def _numbers(example: Example) -> np.ndarray:
    """Turn an example's boxes back into the numbers that its annotation has."""
    corners = np.asarray(example.boxes)
    if example.box_format == "xyxy":
        return corners
    low, high = corners[:, :2], corners[:, 2:]
    return np.hstack([low if example.box_format == "xywh" else (low + high) / 2, high - low])


def _repeated(example: Example) -> np.ndarray:
    """Mark the boxes of an image that have the place and class of an earlier one."""
    first_seen: dict[tuple[bytes, str], int] = {}
    keys = zip(map(np.ndarray.tobytes, np.asarray(example.boxes)), example.box_labels, strict=True)
    return np.array([first_seen.setdefault(key, at) != at for at, key in enumerate(keys)])


def _sample(part: list[_Image]) -> list[_Image]:
    return part[:: math.ceil(len(part) / _SAMPLE)]


def _typed(numbers: Any, separator: str = " ") -> str:
    return separator.join(f"{number:g}" for number in numbers)
