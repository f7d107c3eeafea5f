"""Reading as hand counts the dots or boxes that a page for marking saved."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.assess.sheet import CHECKSUM, NAME, FilledSheet, images_of_rows, read_sheet
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import BLANK, Row, from_cell, parse_number
from dg_keras.errors import UserError, unknown
from dg_keras.geo.mosaic import Patch
from dg_keras.metrics.pairing import class_name_matcher

_PLACES = ("xmin", "ymin", "xmax", "ymax"), ("x", "y")


def holds_marks(path: Path) -> bool:
    """Tell a table with a row for each object. Beside a count, `x` and `y` are a photo's place."""
    return bool(_place_columns(path)) and not text_files.has_columns(path, [NAME, "count"])


def read_marks(path: Path, named: Mapping[str, Any], classes: Sequence[str]) -> FilledSheet:
    """Count each image's marks by class; in a mosaic's patch, only those inside its frame."""
    columns, as_class = _place_columns(path), class_name_matcher(classes)
    table = text_files.read_table(path, [NAME, *columns], ["label", CHECKSUM])
    has_classes = len(classes) > 1 and "label" in table.columns
    # A lone class may go by any name, but the marks of a second one are not of the model's objects.
    names = {row.get("label").casefold() for row in table.rows if row[columns[0]] not in BLANK}
    are_compared = has_classes or len(names - {""}) > 1
    image_of, rows_of = images_of_rows(table.rows, named), defaultdict(list)
    for row in table.rows:
        rows_of[image_of.get(row[NAME], row[NAME]), row.get(CHECKSUM)].append(row)

    def answer_in(first: Row) -> dict[str, int]:
        name, labels = image_of.get(first[NAME], first[NAME]), Counter[str]()
        for row in rows_of[name, first.get(CHECKSUM)]:
            try:
                if _counts(row, columns, named.get(name)):
                    label = as_class(from_cell(row.get("label")))
                    if are_compared and label not in classes:
                        raise unknown("class", label, classes)
                    labels[label] += 1
            except UserError as error:
                where = "" if row is first else f"in its image's {row.origin.rpartition(', ')[2]}: "
                raise UserError(f"{where}{error}") from None
        by_class = {f"count_{name}": labels[name] for name in classes if has_classes}
        return {"count": labels.total(), **by_class}

    firsts = replace(table, rows=[rows[0] for rows in rows_of.values()])
    return replace(read_sheet(path, firsts, named, answer_in), are_marks=True)


def frame_of(patch: Patch) -> tuple[float, ...]:
    """Give the `x1 y1 x2 y2`, in a patch's picture, of the part whose objects count."""
    windows = patch.mosaic.windows
    rows, columns = windows.cell_within(*patch.place)
    scales = np.tile(patch.mosaic.window_size.span / np.array(windows.spans), 2)
    return tuple((scales * (columns.start, rows.start, columns.stop, rows.stop)).tolist())


def _place_columns(path: Path) -> Sequence[str]:
    return next((own for own in _PLACES if text_files.has_columns(path, [NAME, *own])), ())


def _counts(row: Row, columns: Sequence[str], source: Any) -> bool:
    """Tell whether a row holds an object that counts. One with no place marks an empty image."""
    if all(row[column] in BLANK for column in columns):
        return False
    if blank := [column for column in columns if row[column] in BLANK]:
        raise UserError(f"{blank[0]!r} is empty")
    numbers = [parse_number(row[column]) for column in columns]
    if not isinstance(source, Patch):
        return True
    (x, y), (left, top, right, bottom) = np.reshape(numbers, (-1, 2)).mean(axis=0), frame_of(source)
    return bool(left <= x < right and top <= y < bottom)
