"""A user's own reader: `file.py:function`, or the `DomainDataset` that such a function gives."""

import inspect
import os
import re
import runpy
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from dg_keras.data.dataset import DomainDataset, Example, Problem, TaskName
from dg_keras.data.io import layout, text_files
from dg_keras.data.readers import parsing
from dg_keras.errors import UserError, unknown


def recognises(path: Path) -> bool:
    return bool(re.fullmatch(r".+\.py:\w+", path.name, re.S))


def read(path: Path, data_dir: Path) -> DomainDataset:
    """Run the file and call its function. A mistake in that code keeps its traceback."""
    file_name, _, name = path.name.rpartition(":")
    file = path.with_name(file_name)
    if not file.is_file():
        raise UserError(f"No such Python file: {file}")
    defined = runpy.run_path(str(file))
    functions = {key: value for key, value in defined.items() if inspect.isfunction(value)}
    if not callable(function := defined.get(name)):
        raise unknown(f"function in {file}:", name, functions)
    dataset = function(data_dir) if inspect.signature(function).parameters else function()
    if not isinstance(dataset, DomainDataset):
        raise UserError(f"{path} gave a {type(dataset).__name__}, not a dg_keras.DomainDataset.")
    return checked(dataset, str(path))


def checked(dataset: DomainDataset, where: str) -> DomainDataset:
    """Check a data set that a user's code made, and move each faulty example to its `problems`."""
    if dataset.task not in get_args(TaskName):
        raise unknown("task", str(dataset.task), get_args(TaskName))
    problems = list(dataset.problems)
    examples = _sound_examples(dataset.examples, dataset.task, where, problems)
    when_unseen = {
        domain: _sound_examples(tests, dataset.task, f"{where}, unseen {domain}", problems)
        for domain, tests in dataset.when_unseen.items()
    }
    return replace(
        dataset, examples=examples, problems=problems, when_unseen=when_unseen, whole_groups=True
    )


def _sound_examples(
    given: Iterable[Example], task: TaskName, where: str, problems: list[Problem]
) -> list[Example]:
    examples: list[Example] = []
    by_name: dict[str, Example] = {}
    for number, example in enumerate(given, start=1):
        origin = getattr(example, "origin", "") or f"{where}, example {number}"
        with parsing.reporting(origin, problems):
            example = _with_labels(_normalised(example, origin), task)
            if examples and (example.points is None) != (examples[0].points is None):
                raise UserError("some examples have 'boxes' and others 'points'; give all one kind")
            first = by_name.setdefault(example.name, example)
            if first is not example and not np.array_equal(first.source, example.source):  # type: ignore[arg-type]
                raise UserError(f"another image is named {example.name} too: {first.origin}")
            examples.append(example)
    return examples


def _normalised(example: Example, origin: str) -> Example:
    """Convert lists and text to the types that the built-in readers give."""
    if not isinstance(example, Example):
        raise UserError(f"this is a {type(example).__name__}, not a dg_keras.Example")
    source = example.source
    if isinstance(source, str | os.PathLike):
        source = Path(source).absolute()
    elif not isinstance(source, bytes) and getattr(source, "ndim", None) != 1:
        raise UserError("'source' must be a path, an encoded image or a vector of features")
    return replace(
        example,
        name=layout.image_name(_text(example.name, "name")),
        domain=_text(example.domain, "domain"),
        source=source.astype(np.float32) if isinstance(source, np.ndarray) else source,
        split=layout.split_name(str(example.split)) if example.split else None,
        group=None if example.group in (None, "") else str(example.group),
        fields={str(key): str(value) for key, value in example.fields.items() if value is not None},
        origin=origin,
    )


def _with_labels(example: Example, task: TaskName) -> Example:
    if task == "classification":
        label = _text(example.label, "label")
        return replace(example, label=label, boxes=None, points=None, box_labels=())
    if example.boxes is not None and example.points is not None:
        raise UserError("it has both 'boxes' and 'points'; give one of them")
    kind, row, as_array = "boxes", "x1 y1 x2 y2", text_files.box_array
    if example.points is not None:
        kind, row, as_array = "points", "x y", text_files.point_array
    try:
        marks: Any = as_array(example.marks)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise UserError(f"{kind!r} must be rows of {row}, or [] for none: {error}") from None
    labels = [_text(label, "box_labels") for label in example.box_labels]
    if labels and len(labels) != len(marks):
        raise UserError(f"there are {len(marks)} {kind}, but {len(labels)} 'box_labels'")
    labels = labels or [layout.DEFAULT_CLASS] * len(marks)
    return replace(example, label=None, box_labels=tuple(labels), **{kind: marks})


def _text(value: object, what: str) -> str:
    if value is None or not str(value).strip():
        raise UserError(f"{what!r} is missing or empty")
    return str(value).strip()
