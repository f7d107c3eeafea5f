"""Warnings about single boxes. `box_repairs` deals with the faults that many share."""

from collections.abc import Iterator, Mapping

import numpy as np

from dg_keras.data.dataset import Example, Problem
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.errors import listed_with_verb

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
