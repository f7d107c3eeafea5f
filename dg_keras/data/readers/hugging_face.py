"""Hugging Face's image folders: a `metadata` file with each image's `label` or `objects`."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dg_keras.data.dataset import DomainDataset
from dg_keras.data.io import layout, text_files
from dg_keras.data.io.walking import ImageFinder
from dg_keras.data.readers import fields, parsing
from dg_keras.data.readers import parsing as json_files
from dg_keras.data.readers.annotation_files import AnnotationFile, read_each
from dg_keras.data.readers.findings import Findings, Labelled
from dg_keras.data.readers.parsing import Record
from dg_keras.errors import UserError

_LABELLED = ("objects", "label", "labels")
_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = ("categories", "category", "label", "labels", "category_id", "class", "classes")


def owns(file: Path) -> bool:
    """One with captions or sites alone describes a folder of classes."""
    if file.name.casefold() == "metadata.jsonl":
        keys = re.findall(r'"(\w+)"\s*:', text_files.peek_text(file).lower())
        return "file_name" in keys and not set(keys).isdisjoint(_LABELLED)
    return (
        file.name.casefold() == "metadata.csv"
        and any(text_files.has_columns(file, ["file_name", key]) for key in _LABELLED)
        and not text_files.has_columns(file, ["xmin", "ymin"])
    )


def read(path: Path, files: Sequence[Path]) -> DomainDataset:
    return read_each(path, files, list(filter(owns, files)), _read_file)


def _read_file(file: AnnotationFile, found: Findings) -> None:
    finder = ImageFinder([file.path.parent])
    for origin, record in _records(file.path, found):
        with parsing.reporting(origin, found.problems):
            name = layout.image_name(json_files.json_text(record, "file_name"))
            others = {k: v for k, v in record.items() if k not in ("file_name", *_LABELLED)}
            if unread := next(filter(others.get, _BOX_KEYS), None):
                raise UserError(f"{unread!r} is read only inside 'objects'; move it there")
            example = file.example(name, finder.find(name), origin, fields.of_json(others))
            labels = _as_list(record.get("label", record.get("labels")))
            found.add(
                example,
                _objects(record.get("objects")),
                tags=[json_files.json_text({"label": label}, "label") for label in labels],
                box_format="xywh",
                size=(record.get("width"), record.get("height")),
            )


def _records(file: Path, found: Findings) -> Iterator[tuple[str, Record]]:
    if file.suffix.lower() == ".csv":
        table = text_files.read_table(file, ["file_name"], _LABELLED)
        found.problems += table.problems
        yield from (
            (row.origin, json_files.lower_keys(row.others | row.cells)) for row in table.rows
        )
        return
    for number, line in parsing.read_lines(file):
        origin = f"{file}, row {number}"
        with parsing.reporting(origin, found.problems):
            yield origin, _parsed(line)


def _parsed(text: str) -> Record:
    try:
        record = json.loads(text, object_hook=json_files.lower_keys)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise UserError(f"not an object in valid JSON: {text[:40]}")
    return record


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def _objects(objects: Any) -> list[Labelled]:
    """From a list for each key, or a record for each object. A CSV holds the first as JSON."""
    if not objects:
        return []
    if isinstance(objects, str):
        objects = _parsed(objects)
    if isinstance(objects, dict):
        lists = {
            key: _as_list(objects[key]) for key in (*_BOX_KEYS, *_CLASS_KEYS) if key in objects
        }
        if len(set(map(len, lists.values()))) != 1:
            raise UserError("'objects' needs 'bbox', and as many classes as boxes")
        for key in objects.keys() - lists.keys() if lists.keys().isdisjoint(_CLASS_KEYS) else []:
            if any(isinstance(value, str) for value in _as_list(objects[key])):
                raise UserError(f"{key!r} may hold the classes; rename it 'categories', or drop it")
        objects = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return list(map(_object, json_files.json_records({"objects": objects}, "objects")))


def _object(record: Record) -> Labelled:
    class_key = next((key for key in _CLASS_KEYS if key in record), None)
    label = json_files.json_text(record, class_key) if class_key else layout.DEFAULT_CLASS
    return label, parsing.corners_from_size(next(filter(None, map(record.get, _BOX_KEYS)), None))
