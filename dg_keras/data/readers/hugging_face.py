"""Hugging Face's image folders: a `metadata` file with each image's `label` or `objects`.

    {"file_name": "a.jpg", "objects": {"bbox": [[10, 20, 40, 40]], "categories": [0]}}

`file_name` is relative to the file, and a `bbox` is `[x, y, width, height]`. Numbered classes keep
their numbers as names. Other keys are fields, and `domain` and `split` outrank the paths.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.readers import parsing
from dg_keras.data.readers.annotation_files import AnnotationFile, DatasetBuilder
from dg_keras.data.readers.parsing import LabelledBox, Record, json_text
from dg_keras.errors import UserError

_LABEL_KEYS = ("objects", "label", "labels")
_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = ("categories", "category", "label", "labels", "category_id", "class", "classes")


def owns(file: Path) -> bool:
    # A file with captions or sites alone describes a folder of classes.
    if file.name.casefold() == "metadata.jsonl":
        keys = re.findall(r'"(\w+)"\s*:', text_files.peek_text(file).lower())
        return "file_name" in keys and not set(keys).isdisjoint(_LABEL_KEYS)
    return (
        file.name.casefold() == "metadata.csv"
        and any(text_files.has_columns(file, ["file_name", key]) for key in _LABEL_KEYS)
        and not text_files.has_columns(file, ["xmin", "ymin"])
    )


def read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    finder = walking.ImageFinder([file.path.parent])
    records: Sequence[tuple[str, Any]]
    if file.path.suffix.lower() == ".csv":
        table = text_files.read_table(file.path, ["file_name"], _LABEL_KEYS)
        builder.problems += table.problems
        records = [(row.origin, parsing.lower_keys(row.others | row.cells)) for row in table.rows]
    else:
        records = parsing.read_lines(file.path)
    for origin, given in records:
        with parsing.reporting(origin, builder.problems):
            record = _parse_record(given) if isinstance(given, str) else given
            name = layout.image_name(json_text(record, "file_name"))
            others = {k: v for k, v in record.items() if k not in ("file_name", *_LABEL_KEYS)}
            if unread := next(filter(others.get, _BOX_KEYS), None):
                raise UserError(f"{unread!r} is read only inside 'objects'; move it there")
            labels = parsing.as_list(record.get("label", record.get("labels")))
            builder.add(
                file.example(name, finder.find(name), origin, parsing.json_fields(others)),
                _objects(record.get("objects")),
                tags=[json_text({"label": label}, "label") for label in labels],
                box_format="xywh",
                size=(record.get("width"), record.get("height")),
            )


def _parse_record(text: str) -> Record:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(text, object_hook=parsing.lower_keys), dict):
            return record
    raise UserError(f"not an object in valid JSON: {text[:40]}")


def _objects(objects: Any) -> list[LabelledBox]:
    """Parse a record for each object, or a list for each key. A CSV holds the latter as JSON."""
    if not objects:
        return []
    if isinstance(objects, str):
        objects = _parse_record(objects)
    if isinstance(objects, dict):
        known = _BOX_KEYS + _CLASS_KEYS
        lists = {key: parsing.as_list(objects[key]) for key in known if key in objects}
        if len(set(map(len, lists.values()))) != 1:
            raise UserError("'objects' needs 'bbox', and as many classes as boxes")
        unread = objects.keys() - lists if lists.keys().isdisjoint(_CLASS_KEYS) else ()
        for key in sorted(unread):
            if any(isinstance(value, str) for value in parsing.as_list(objects[key])):
                raise UserError(f"{key!r} may hold the classes; rename it 'categories', or drop it")
        objects = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    found = []
    for record in parsing.json_records({"objects": objects}, "objects"):
        class_key = next((key for key in _CLASS_KEYS if key in record), None)
        label = json_text(record, class_key) if class_key else layout.DEFAULT_CLASS
        box = next(filter(None, map(record.get, _BOX_KEYS)), None)
        found.append((label, parsing.box_from_size(box)))
    return found
