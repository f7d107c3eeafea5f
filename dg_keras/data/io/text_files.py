"""Reading text files and tables as people and spreadsheets save them, and writing tables.

A table may have any of four delimiters, a title above its header, padded cells, empty rows, a
repeated header, and comments that start with `# `. What is ambiguous, as `1,024` is, is refused.
A path that starts with a folder's mark is read as the path that it stands for.
"""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
import webencodings

from dg_keras import folder_marks
from dg_keras.data.dataset import Problem
from dg_keras.data.io import limits
from dg_keras.errors import UserError
from dg_keras.files import atomic

BLANK = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan")  # As people, Excel, R and pandas write it.
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_PEEK_BYTES = 1 << 16
_END_MARK = "\uffff"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_INVISIBLE = "\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}"
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# Spreadsheets run a cell that starts so. An apostrophe stops them, and keeps a leading space too.
_FORMULA_START = re.compile(r"'*[=+\-@\s]")


def read_text(path: Path) -> str:
    """Read a text file as UTF-8, or as its byte-order mark says."""
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    if (size := path.stat().st_size) > limits.MAX_ANNOTATION_BYTES:
        limit = f"the limit of {limits.MAX_ANNOTATION_BYTES:,} for an annotation file"
        raise UserError(f"{path}: {size:,} bytes is over {limit}.")
    try:
        return webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not UTF-8 text. "
            'Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
        ) from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None


def peek_text(path: Path) -> str:
    """Read the start of any file, for recognising its format. It never raises."""
    try:
        with path.open("rb") as file:
            return webencodings.decode(file.read(_PEEK_BYTES), "utf-8", errors="replace")[0]
    except OSError:
        return ""


@dataclass(frozen=True, slots=True)
class Row:
    origin: str  # The file and row, counted as an editor counts lines.
    cells: dict[str, str]  # The trimmed text under each of `CsvTable.columns`.
    others: dict[str, str]  # The text under each of `CsvTable.others`, on one line.

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    def filled(self, column: str) -> str:
        """Give a cell, or raise a `UserError` if it is empty."""
        if not self.cells[column]:
            raise UserError(f"{column!r} is empty")
        return self.cells[column]

    def get(self, column: str) -> str:
        """Give a cell, or "" if the table lacks this optional column."""
        return self.cells.get(column, "")


@dataclass(frozen=True)
class CsvTable:
    columns: list[str]  # The wanted columns that the file has, by the caller's names.
    rows: list[Row]
    problems: list[Problem]  # The rows that could not be divided into cells; not among `rows`.
    others: list[str]  # The file's further columns, by its own names.


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    def lacks(self, columns: Sequence[str]) -> list[str]:
        present = set(map(column_key, self.cells))
        return [column for column in columns if column_key(column) not in present]


def column_key(column: str) -> str:
    """Give a key that is equal for `Image Name` and `image_name`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", column).casefold())


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    other_key: Callable[[str], str] = column_key,
) -> CsvTable:
    """Read a table's named columns, whatever their order, case and spacing.

    Further columns are not checked. Those with one `other_key` are told apart by their places.
    """
    lines = io.StringIO(read_text(path), newline=None)
    header = _best_header(lines, [*required, *optional])
    if absent := header.lacks(required):
        found = ", ".join(cell.strip()[:40] for cell in header.cells[:20])
        seen = f"Row {header.line} has: {found!r}." if found else "The file is empty."
        raise UserError(f"{path}: the header lacks {' and '.join(map(repr, absent))}. {seen}")
    present = [column_key(cell) for cell in header.cells]
    positions = {}
    for name in [*required, *optional]:
        if present.count(column_key(name)) > 1:
            fault = f"two columns are named {name!r}. Rename one."
            raise UserError(f"{path}, row {header.line}: {fault}")
        if column_key(name) in present:
            positions[name] = present.index(column_key(name))
    heading = _trimmed(header.cells)
    keys = [other_key(cell) for cell in heading]
    others = {
        cell if keys.count(keys[at]) == 1 else f"{cell} (column {at + 1})": at
        for at, cell in enumerate(heading)
        if keys[at] and at not in positions.values()
    }
    rows, problems, unmarked = [], [], cache(folder_marks.found)
    lines.seek(0)
    for line, cells in _records(path, lines, header):
        is_comment = len(cells) == 1 and cells[0].startswith(("# ", "```"))
        if not cells or is_comment or cells == heading:  # Joined files repeat their header.
            continue
        origin = f"{path}, row {line}"
        cells += [""] * (len(heading) - len(cells))
        named = {name: cells[at] if at < len(cells) else "" for name, at in positions.items()}
        if len(cells) > len(heading):
            fault = (
                f"{len(cells)} cells under a header of {len(heading)}; "
                f"put double quotes around a cell that holds {header.delimiter!r}"
            )
        elif any("\n" in cell for cell in named.values()):
            fault = "a cell runs over several lines; look for a stray double quote"
        elif control := _CONTROL_CHARACTER.search("".join(named.values())):
            fault = f"a cell holds the control character {control[0]!r}"
        else:
            further = {name: " ".join(cells[at].split()) for name, at in others.items()}
            named |= {name: unmarked(cell) for name, cell in named.items() if cell[:1] == "<"}
            rows.append(Row(origin, named, further))
            continue
        problems.append(Problem("error", origin, fault))
    return CsvTable(list(positions), rows, problems, list(others))


def has_columns(path: Path, columns: Sequence[str]) -> bool:
    """Tell from a file's start whether it is a table with all these columns. It never raises."""
    return not _best_header(io.StringIO(peek_text(path), newline=None), columns).lacks(columns)


def key_column(path: Path, choices: Sequence[str]) -> str:
    """Find the first of `choices` that a table has, beside at least one other column."""
    for header in _headers(io.StringIO(read_text(path), newline=None)):
        present = [column for column in choices if not header.lacks([column])]
        if present and sum(bool(column_key(cell)) for cell in header.cells) > 1:
            return present[0]
    raise UserError(
        f"{path}: the header needs a column named {choices[0]!r} "
        f"(or {', '.join(choices[1:])}), and at least one other."
    )


def _headers(lines: Iterator[str]) -> Iterator[_Header]:
    """Yield each line that could be the header, as each delimiter divides it."""
    for number, line in enumerate(islice(lines, _HEADER_SEARCH_LINES), start=1):
        if not line.strip():
            continue
        for delimiter in _DELIMITERS:
            reader = csv.reader([line[:_PEEK_BYTES]], delimiter=delimiter, skipinitialspace=True)
            yield _Header(number, delimiter, next(reader))


def _best_header(lines: Iterator[str], columns: Sequence[str]) -> _Header:
    """Find the first line and delimiter that show most columns. A title above shows fewer."""
    none = _Header(0, ",", [])
    return min(_headers(lines), key=lambda header: len(header.lacks(columns)), default=none)


def _records(path: Path, lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield each record below the header, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))
    # Strict parsing would refuse padding after a quote. Lenient parsing lets an unclosed quote
    # swallow the rest of the file, which shows in its swallowing this mark too.
    body = chain(islice(lines, header.line, None), [_END_MARK])
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    line = header.line + 1
    try:
        for cells in reader:
            if cells == [_END_MARK]:
                return
            if cells and cells[-1].endswith(_END_MARK):
                raise UserError(f"{path}, row {line}: a double quote is never closed.")
            yield line, _trimmed(cells)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, row {line}: {error}; look for a stray double quote.") from None


def _trimmed(cells: list[str]) -> list[str]:
    """Remove padding, and the empty cells and `;` that spreadsheets leave at a row's end."""
    trimmed = [cell.strip().strip(_INVISIBLE) for cell in cells]
    if trimmed:
        trimmed[-1] = trimmed[-1].rstrip("; ")
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


def parse_number(text: str) -> float:
    """Read a finite number, with a decimal point or an unmistakable decimal comma."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        raise UserError(f"{_quoted(text)} is not a number")
    if "," in text and _THOUSANDS_OR_DECIMAL.fullmatch(text):
        whole, decimal = text.replace(",", ""), text.replace(",", ".")
        raise UserError(f"{text!r} could mean {whole} or {decimal}; write one of those")
    number = float(text.replace(",", "."))
    if not math.isfinite(number):
        raise UserError(f"{_quoted(text)} is too large a number")
    return number


def parse_boxes(text: str) -> np.ndarray:
    """Read the boxes of `x1 y1 x2 y2;...` or `no_box`. Reversed boxes are kept as they are."""
    pieces, rows = split_list(text), []
    if not pieces:
        raise UserError("the boxes are empty; write no_box for an image without any")
    if len(pieces) == 1 and is_no_box(pieces[0]):
        return box_array([])
    limits.require_box_count(len(pieces))
    for number, piece in enumerate(pieces, start=1):
        if len(values := piece.split()) != 4:
            raise UserError(f"box {number} is {_quoted(piece)}, not the four numbers x1 y1 x2 y2")
        try:
            rows.append([parse_number(value) for value in values])
        except UserError as error:
            raise UserError(f"box {number}: {error}") from None
    return box_array(rows)


def box_array(rows: Sequence[Sequence[float]] | np.ndarray) -> np.ndarray:
    """Make an `Example`'s boxes of `x1 y1 x2 y2` rows, if they are within the limits."""
    limits.require_box_count(len(rows))
    return _coordinates(rows, 4)


def point_array(rows: Sequence[Sequence[float]] | np.ndarray) -> np.ndarray:
    """Make an `Example`'s points of `x y` rows, if they are within the limits."""
    limits.require_point_count(len(rows))
    return _coordinates(rows, 2)


def _coordinates(rows: Sequence[Sequence[float]] | np.ndarray, width: int) -> np.ndarray:
    numbers = np.asarray(rows, dtype=np.float64).reshape(len(rows), width)
    if not (np.abs(numbers) <= limits.MAX_COORDINATE).all():
        raise UserError(f"a coordinate is not a number within ±{limits.MAX_COORDINATE:,} pixels")
    return numbers


def split_list(text: str) -> list[str]:
    """Divide a cell at each `;`. A trailing one adds no item."""
    text = text.strip().rstrip("; \t")
    return [piece.strip() for piece in text.split(";")] if text else []


def is_no_box(text: str) -> bool:
    return re.sub(r"[ -]", "_", text.casefold()) == "no_box"


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


@contextmanager
def csv_rows(
    path: Path, header: Sequence[str]
) -> Iterator[Callable[[Iterable[str], Iterable[object]], None]]:
    """Yield a function that writes a CSV row: first users' words, kept as text, then numbers."""
    with (
        atomic(path) as staged,
        # A file's name need not be valid text.
        staged.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")

        def write(words: Iterable[str], numbers: Iterable[object]) -> None:
            writer.writerow([*map(as_cell, words), *numbers])

        write(header, ())
        yield write


def as_cell(name: str) -> str:
    """Escape text that a spreadsheet would run as a formula."""
    return f"'{name}" if _FORMULA_START.match(name) else name


def from_cell(cell: str) -> str:
    """Undo `as_cell`."""
    return cell.removeprefix("'") if _FORMULA_START.match(cell) else cell
