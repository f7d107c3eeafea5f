"""Other tools' tables: TensorFlow's detection CSV, Kaggle's wheat CSV and Roboflow's classes.

TensorFlow's has a row per box, in pixels: `filename`, `xmin` to `ymax`, and perhaps `class`,
`domain`, `split` and `group`. A row without class and corners is an image without boxes. Images are
found as COCO's are. Kaggle's has `image_id`, `bbox` as `[x, y, width, height]` and the domain as
`source`, with images beside it, in `train/` or in `images/`. Roboflow's has a row per image and a
column of 0 and 1 for each class. In all three, further columns are fields.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.io.text_files import Row
from dg_keras.data.readers import annotation_files, manifest, parsing, unread_labels
from dg_keras.data.readers.annotation_files import AnnotatedPath, AnnotationFile
from dg_keras.data.readers.builder import DatasetBuilder, LabelledBox
from dg_keras.data.readers.unread_labels import CLASS_COLUMNS, CORNERS
from dg_keras.errors import UserError

_IMAGE_COLUMNS = ("filename", "image_name", "image", "image_path", "image_id", "path", "frame")
_OF_THE_IMAGE = ("domain", "split", "group")
_WHEAT_COLUMNS = ("image_id", "bbox")


# TensorFlow's detection CSV


def owns_boxes(file: Path) -> bool:
    if file.suffix.lower() not in text_files.TABLE_SUFFIXES:
        return False
    return text_files.has_columns(file, CORNERS) and not manifest.is_manifest(file)


def read_boxes(given: AnnotatedPath) -> DomainDataset:
    return annotation_files.read_each(given, partial(_read_boxes_file, in_use=given.fields_in_use))


def _read_boxes_file(file: AnnotationFile, builder: DatasetBuilder, in_use: Sequence[str]) -> None:
    taken = set(map(text_files.column_key, in_use))
    free = [column for column in CLASS_COLUMNS if text_files.column_key(column) not in taken]
    class_column = _first_column(file.path, free, beside=CORNERS)
    image_column = _first_column(file.path, _IMAGE_COLUMNS, beside=CORNERS) or "filename"
    wanted = [image_column, *CORNERS, class_column] if class_column else [image_column, *CORNERS]
    table = text_files.read_table(file.path, wanted, ["width", "height", *_OF_THE_IMAGE])

    def parse(row: Row, first: Row) -> LabelledBox:
        _require_agreement(row, first, _OF_THE_IMAGE)
        if not any(map(row.get, CORNERS)):
            return row.get(class_column), []
        box = [parsing.number_of(row[column], repr(column)) for column in CORNERS]
        if class_column and set(box) not in ({0}, {-1}):  # Those stand for no object.
            return row.filled(class_column), box
        return layout.DEFAULT_CLASS, box

    by_image = _rows_by_image(table, image_column, file.finder(), builder.problems)
    if not class_column:
        builder.problems += unread_labels.among_box_columns(file.path, by_image.values())
    for image, rows in by_image.items():
        first = rows[0]
        with parsing.reporting(first.origin, builder.problems):
            objects = _objects(rows, parse, builder.problems)
            fields = parsing.agreed_fields(pair for row in rows for pair in row.others.items())
            fields |= {column: first[column] for column in _OF_THE_IMAGE if first.get(column)}
            example = file.example(
                layout.image_name(first[image_column]), image, first.origin, fields
            )
            example = replace(example, group=first.get("group") or None)
            builder.add(example, objects, size=(first.get("width"), first.get("height")))


# Kaggle's 2020 wheat CSV


def owns_wheat(file: Path) -> bool:
    return file.suffix.lower() in (".csv", ".tsv") and text_files.has_columns(file, _WHEAT_COLUMNS)


def read_wheat(given: AnnotatedPath) -> DomainDataset:
    file, *others = filter(owns_wheat, given.files)
    if others:
        raise UserError(f"Both {file} and {others[0]} hold boxes. Give the path of one.")
    class_column = _first_column(file, CLASS_COLUMNS, beside=_WHEAT_COLUMNS)
    wanted = (
        [*_WHEAT_COLUMNS, "source", class_column] if class_column else [*_WHEAT_COLUMNS, "source"]
    )
    table = text_files.read_table(file, wanted, ["width", "height"])

    def parse(row: Row, first: Row) -> LabelledBox:
        _require_agreement(row, first, ["source"])
        box = parsing.box_from_size(re.split(r"\s*[,;]\s*|\s+", row["bbox"].strip("[]() ")))
        return row.filled(class_column) if class_column else "wheat_head", box

    folders, base = [file.parent / "images", file.parent / "train"], layout.root_of(file.parent)
    finder = walking.ImageFinder([file.parent, *folders], [base / "images", base / "train"])
    builder = DatasetBuilder()
    by_image = _rows_by_image(table, "image_id", finder, builder.problems)
    if not class_column:
        builder.problems += unread_labels.among_box_columns(file, by_image.values())
    for image, rows in by_image.items():
        first = rows[0]
        with parsing.reporting(first.origin, builder.problems):
            name, domain = layout.image_name(first["image_id"]), first["source"]
            fields = {"source": domain, **first.others}
            builder.add(
                Example(name, domain, image, origin=first.origin, fields=fields),
                _objects(rows, parse, builder.problems),
                box_format="xywh",
                size=(first.get("width"), first.get("height")),
            )
    present = [image for each in folders if each.is_dir() for image in walking.image_files(each)]
    builder.problems += parsing.counted_warnings(
        [image for image in present if image not in by_image],
        "an image without a row has no known source, and is left out",
    )
    name = layout.dataset_name(given.path)
    return DomainDataset(name, "detection", builder.examples, builder.problems)


# Roboflow's `_classes.csv`


def owns_classes(file: Path) -> bool:
    return file.name.casefold() == "_classes.csv" and text_files.has_columns(file, ["filename"])


def read_classes(given: AnnotatedPath) -> DomainDataset:
    return annotation_files.read_each(given, _read_classes_file)


def _read_classes_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    table = text_files.read_table(file.path, ["filename"], other_key=str)  # A+ is not A-.
    builder.problems += table.problems
    finder = file.finder()
    classes = [c for c in table.others if any(_is_mark(row.others[c]) for row in table.rows)]
    for row in table.rows:
        with parsing.reporting(row.origin, builder.problems):
            for label in classes:
                if not _is_mark(row.others[label]):
                    raise UserError(f"{label!r} is {row.others[label]!r}, not 0 or 1")
            labels = [c for c in classes if row.others[c][0] == "1" and c != "Unlabeled"]
            name = layout.image_name(row.filled("filename"))
            fields = {column: cell for column, cell in row.others.items() if column not in classes}
            example = file.example(name, finder.find(name), row.origin, fields)
            builder.add(example, [(label, []) for label in labels])


def _is_mark(cell: str) -> bool:
    return bool(re.fullmatch(r"[01]([.,]0*)?([eE][-+]?0+)?", cell))


# What the tables with a row per box share.


def _first_column(file: Path, choices: Sequence[str], beside: Sequence[str]) -> str:
    """Find the first of `choices` that a table has, or "" if it has none."""
    return next((each for each in choices if text_files.has_columns(file, [each, *beside])), "")


def _rows_by_image(
    table: text_files.Table, column: str, finder: walking.ImageFinder, problems: list[Problem]
) -> dict[Path, list[Row]]:
    """Group rows by their image's file, so that two forms of a name do not divide its boxes."""
    problems += table.problems
    by_image = defaultdict(list)
    for row in table.rows:
        with parsing.reporting(row.origin, problems):
            by_image[finder.find(layout.image_name(row.filled(column)))].append(row)
    return by_image


def _objects(
    rows: list[Row], parse: Callable[[Row, Row], LabelledBox], problems: list[Problem]
) -> list[LabelledBox]:
    """Parse each of an image's rows beside its first. One with no class or box is no object."""
    parts = [(row.origin, row) for row in rows]
    objects = parsing.parse_all(lambda row: parse(row, rows[0]), parts, problems)
    return [(label, box) for label, box in objects if label]


def _require_agreement(row: Row, first: Row, columns: Sequence[str]) -> None:
    for column in columns:
        if column in row.cells and column != "group":
            row.filled(column)
        if row.get(column).casefold() != first.get(column).casefold():
            raise UserError(f"an earlier row gives this image the {column} {first[column]!r}")
