"""Roboflow's `_classes.csv`: a row per image, and a column of 0 and 1 for each class."""

import re
from collections.abc import Sequence
from pathlib import Path

from dg_keras.data.dataset import DomainDataset
from dg_keras.data.io import layout, text_files
from dg_keras.data.readers import parsing
from dg_keras.data.readers.annotation_files import AnnotationFile, read_each
from dg_keras.data.readers.findings import Findings
from dg_keras.errors import UserError


def owns(file: Path) -> bool:
    return file.name.casefold() == "_classes.csv" and text_files.has_columns(file, ["filename"])


def read(path: Path, files: Sequence[Path]) -> DomainDataset:
    return read_each(path, files, list(filter(owns, files)), _read_file)


def _read_file(file: AnnotationFile, found: Findings) -> None:
    table = text_files.read_table(file.path, ["filename"], other_key=str)  # A+ is not A-.
    found.problems += table.problems
    finder = file.finder()
    remarks = [c for c in table.others if not any(_is_mark(row.others[c]) for row in table.rows)]
    for row in table.rows:
        with parsing.reporting(row.origin, found.problems):
            marks = {label: cell for label, cell in row.others.items() if label not in remarks}
            for label, cell in marks.items():
                if not _is_mark(cell):
                    raise UserError(f"{label!r} is {cell!r}, not 0 or 1")
            labels = [c for c, cell in marks.items() if cell[0] == "1" and c != "Unlabeled"]
            name = layout.image_name(row.filled("filename"))
            described = {column: row.others[column] for column in remarks}
            example = file.example(name, finder.find(name), row.origin, described)
            found.add(example, [], boxless=labels)


def _is_mark(cell: str) -> bool:
    return bool(re.fullmatch(r"[01]([.,]0*)?([eE][-+]?0+)?", cell))
