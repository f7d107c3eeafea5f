"""Points that cannot be where their annotation says. A few are a warning, and many an error."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from dg_keras.data.dataset import (
    DIVISIONS,
    DomainDataset,
    Example,
    Problem,
    group_by,
    is_widespread,
    with_problems,
)
from dg_keras.data.io import images
from dg_keras.errors import UserError, counted

Sizes = Mapping[Example, tuple[int, int]]
_EDGE_TOLERANCE = 1  # Pixels. Some tools count them from 1.
_SAME_SHAPE = 0.02


def with_fitting_points(dataset: DomainDataset) -> DomainDataset:
    """Scale the points that were put on a resized copy, and report those that cannot be right."""
    if not dataset.has_points or not dataset.has_images:
        return dataset
    examples, sizes, problems = [], {}, list[Problem]()
    for example in dataset.examples:
        with suppress(UserError):  # Scoring needs no images, and the checks report a broken one.
            size = images.upright_size(example.source)  # type: ignore[arg-type]
            example = _at_size(example, size, problems)
            sizes[example] = size
        examples.append(example)
    problems += _misplaced(sizes)
    repeats = {example: _repeated(example) for example in examples}
    if _widespread_in(repeats):  # As in a table that was joined to itself.
        examples = [_without(example, repeats[example]) for example in examples]
        problems += _reported(repeats, "an exact repeat of another, and left out", remedy="")
    else:
        problems += _reported(repeats, "an exact repeat of another", remedy="")
    return with_problems(replace(dataset, examples=examples), problems)


def _at_size(example: Example, size: tuple[int, int], problems: list[Problem]) -> Example:
    if not example.stated_size or example.stated_size == size or not example.box_labels:
        return example
    across, down = np.divide(size, example.stated_size)
    stated, shown = (f"{width:g} x {height:g}" for width, height in (example.stated_size, size))
    message = f"the annotation is for {stated} pixels, but {example.name} shows as {shown}"
    if abs(across / down - 1) > _SAME_SHAPE:
        remedy = "Use the image that was annotated, or correct the stated size"
        problems.append(Problem("error", example.origin, f"{message}. {remedy}"))
        return example
    problems.append(Problem("warning", example.origin, f"{message}; its points are scaled to fit"))
    return replace(example, points=example.centres * (across, down), stated_size=None)


def _misplaced(sizes: Sizes) -> Iterator[Problem]:
    def where(is_odd: Callable[[np.ndarray, np.ndarray], Any]) -> dict[Example, np.ndarray]:
        return {e: is_odd(e.centres, np.array(size)) for e, size in sizes.items()}

    outside = where(lambda at, size: (abs(at - size / 2) > size / 2 + _EDGE_TOLERANCE).any(axis=1))
    remedy = "Give x, from the left, and y, from the top, in the pixels of the upright image"
    yield from _reported(outside, "outside its image", remedy)
    fractions = where(lambda at, _: ((at >= 0) & (at <= 1)).all(axis=1))
    remedy = (
        "Multiply fractions by the image's width and height. For an image with nothing in it, "
        "leave x and y empty"
    )
    yield from _reported(fractions, "within the first pixel", remedy)


def _reported(odd: Mapping[Example, np.ndarray], fault: str, remedy: str) -> Iterator[Problem]:
    """Report the points that `odd` marks. With a `remedy`, it is an error if they are many."""
    part = _widespread_in(odd) if remedy else []
    if faulty := [example for example in part or odd if odd[example].any()]:
        first, count = faulty[0], sum(int(odd[example].sum()) for example in faulty)
        x, y = first.centres[odd[first]][0]
        message = f"in {first.name}, the point at {x:g}, {y:g} is {fault}"
        message += f" ({counted(count, 'such point')} in all)"
        if part:
            message += f". {remedy}"
        yield Problem("error" if part else "warning", first.origin, message)


def _widespread_in(odd: Mapping[Example, np.ndarray]) -> list[Example]:
    """Find a part of the data that a fault runs through, if there is one."""
    for divide in DIVISIONS:
        for part in group_by(odd, divide).values():
            marks = np.concatenate([odd[example] for example in part])
            if is_widespread(marks.sum(), len(marks)):
                return part
    return []


def _repeated(example: Example) -> np.ndarray:
    firsts: dict[tuple[object, ...], int] = {}
    keys = zip(*example.centres.T.tolist(), example.box_labels, strict=True)
    return np.array([firsts.setdefault(key, at) != at for at, key in enumerate(keys)], bool)


def _without(example: Example, dropped: np.ndarray) -> Example:
    labels = tuple(compress(example.box_labels, ~dropped))
    return replace(example, points=example.centres[~dropped], box_labels=labels)
