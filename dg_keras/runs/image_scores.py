"""Each image's score, which a run keeps so that a report can resample them without the data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io.text_files import csv_rows, from_cell, read_table
from dg_keras.metrics.scoring import ExampleScores
from dg_keras.runs.run_folder import RunFolder

_ABSOLUTE = re.compile(r"(^|: |/)([A-Za-z]:)?/")
"""Matches an absolute path, also after the name of a domain or of a data set that was joined."""
_TEXT_COLUMNS = ("image_name", "domain", "group")
_BOX_COLUMNS = ("true_boxes", "predicted_boxes", "hits")


class ImageScores(NamedTuple):
    """The columns of scores/SPLIT.csv, with the images in the split's order."""

    names: np.ndarray
    domains: np.ndarray
    groups: np.ndarray
    """Each image's group, or empty text if it is in none."""
    values: np.ndarray
    count_errors: np.ndarray | None
    """A detector's count less the true one."""
    boxes: np.ndarray | None = None
    """A detector's true boxes, confident ones and hits, a row for each image."""


def stored_names(dataset: DomainDataset) -> dict[str, str]:
    """Shorten each image name that is an absolute path, since a run must name no folder."""
    return _endings({example.name for example in _all_of(dataset)})


def with_stored_names(examples: Sequence[Example], dataset: DomainDataset) -> Sequence[Example]:
    """Give examples their `stored_names`. A group of tiles is named after its photo's path too."""
    if not (names := stored_names(dataset)):
        return examples
    groups = _endings({example.group for example in _all_of(dataset) if example.group})
    return [
        replace(e, name=names.get(e.name, e.name), group=groups.get(e.group or "", e.group))
        for e in examples
    ]


def _all_of(dataset: DomainDataset) -> chain[Example]:
    return chain(dataset.examples, *dataset.when_unseen.values())


def _endings(names: set[str]) -> dict[str, str]:
    """Cut each absolute path to its file name, after as few folders as tell all names apart."""
    parts = {name: name.split("/") for name in names if _ABSOLUTE.search(name)}
    others = {name.casefold() for name in names - parts.keys()}
    for depth in range(1, max(map(len, parts.values()), default=0)):
        endings = {name: "/".join(own[-depth:]) for name, own in parts.items()}
        if len({ending.casefold() for ending in endings.values()} - others) == len(parts):
            return endings
    return {}


def write_image_scores(
    folder: RunFolder, split: str, examples: Sequence[Example], scores: ExampleScores
) -> None:
    numbers = {"value": scores.values, "count_error": scores.count_errors}
    if scores.boxes is not None:
        numbers |= zip(_BOX_COLUMNS, scores.boxes.T.tolist(), strict=True)
    columns = {name: column for name, column in numbers.items() if column is not None}
    with csv_rows(folder.image_scores / f"{split}.csv", [*_TEXT_COLUMNS, *columns]) as write:
        for example, *cells in zip(examples, *columns.values(), strict=True):
            write([example.name, example.domain, example.group or ""], cells)


def read_image_scores(folder: RunFolder, split: str) -> ImageScores | None:
    """Read scores/SPLIT.csv, or give None if the run lacks it."""
    if not (path := folder.image_scores / f"{split}.csv").is_file():
        return None
    rows = read_table(path, [*_TEXT_COLUMNS, "value"], ["count_error", *_BOX_COLUMNS]).rows
    names, domains, groups = ([from_cell(row[key]) for row in rows] for key in _TEXT_COLUMNS)
    errors = [row["count_error"] for row in rows if row.get("count_error")]
    boxes = [[int(row[key]) for key in _BOX_COLUMNS] for row in rows if row.get("hits")]
    return ImageScores(
        names=np.array(names),
        domains=np.array(domains),
        groups=np.array(groups),
        values=np.array([row["value"] for row in rows], float),
        count_errors=np.array(errors, float) if errors else None,
        boxes=np.array(boxes) if boxes else None,
    )
