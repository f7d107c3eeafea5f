"""TensorFlow's detection CSV: a row per box, with `filename`, `class` and `xmin` to `ymax`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dg_keras.data.dataset import DomainDataset
from dg_keras.data.io import layout, text_files
from dg_keras.data.readers import columns, fields, manifest, parsing
from dg_keras.data.readers.annotation_files import AnnotationFile, read_each
from dg_keras.data.readers.columns import CORNERS
from dg_keras.data.readers.findings import Findings, Labelled
from dg_keras.errors import UserError

_IMAGE_COLUMNS = ("filename", "image_name", "image", "image_path", "image_id", "path", "frame")
_OF_THE_IMAGE = ("domain", "split", "group")


def owns(file: Path) -> bool:
    if file.suffix.lower() not in text_files.TABLE_SUFFIXES:
        return False
    return text_files.has_columns(file, CORNERS) and not manifest.is_one(file)


def read(path: Path, files: Sequence[Path], taken: Sequence[str] = ()) -> DomainDataset:
    """`taken` are the columns that give domains or groups."""
    return read_each(path, files, list(filter(owns, files)), partial(_read_file, taken=taken))


def _read_file(file: AnnotationFile, found: Findings, taken: Sequence[str]) -> None:
    image_column = _image_column(file.path)
    class_column = columns.class_column(file.path, CORNERS, taken)
    wanted = [image_column, *CORNERS, *filter(None, [class_column])]
    table = text_files.read_table(file.path, wanted, ["width", "height", *_OF_THE_IMAGE])
    found.problems += table.problems
    finder = file.finder()
    rows_of = defaultdict(list)  # by file, so that two spellings of a name do not divide its boxes
    for row in table.rows:
        with parsing.reporting(row.origin, found.problems):
            rows_of[finder.find(layout.image_name(row.filled(image_column)))].append(row)
    if not class_column:
        found.problems += columns.unread_classes(file.path, rows_of.values())
    for image, rows in rows_of.items():
        first, before = rows[0], len(found.problems)
        objects, boxless = [], []
        for row in rows:
            with parsing.reporting(row.origin, found.problems):
                _require_agreement(row, first, table.columns)
                if any(map(row.get, CORNERS)):
                    objects.append(_object(row, class_column))
                elif class_column and row[class_column]:
                    boxless.append(row[class_column])
        if len(found.problems) > before:
            continue
        with parsing.reporting(first.origin, found.problems):
            size = first.get("width"), first.get("height")
            described = fields.agreed(pair for row in rows for pair in row.others.items())
            described |= {column: first[column] for column in _OF_THE_IMAGE if first.get(column)}
            name = layout.image_name(first[image_column])
            example = file.example(name, image, first.origin, described)
            example = replace(example, group=first.get("group") or None)
            found.add(example, objects, boxless=boxless, size=size)


def _image_column(file: Path) -> str:
    present = (c for c in _IMAGE_COLUMNS if text_files.has_columns(file, [c, *CORNERS]))
    return next(present, _IMAGE_COLUMNS[0])


def _object(row: text_files.Row, class_column: str | None) -> Labelled:
    corners = [parsing.number_of(row[column], repr(column)) for column in CORNERS]
    if class_column and set(corners) not in ({0}, {-1}):  # Those stand for no object.
        return row.filled(class_column), corners
    return layout.DEFAULT_CLASS, corners


def _require_agreement(row: text_files.Row, first: text_files.Row, present: list[str]) -> None:
    for column in _OF_THE_IMAGE:
        if column in present and column != "group":
            row.filled(column)
        if row.get(column).casefold() != first.get(column).casefold():
            raise UserError(f"an earlier row gives this image the {column} {first[column]!r}")
