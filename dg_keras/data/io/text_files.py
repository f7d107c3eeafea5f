"""The one reader of text files and of tables, as people and spreadsheets save them."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import webencodings

from dg_keras.data.dataset import Problem
from dg_keras.data.io import limits
from dg_keras.errors import UserError
from dg_keras.files import atomic

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 50
_PEEK_BYTES = 1 << 16
_END_MARK = "\uffff"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_INVISIBLE = "\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}"


@dataclass(frozen=True, slots=True)
class Row:
    origin: str
    """The file and row, counted as an editor counts lines."""
    cells: dict[str, str]
    """Trimmed text under each of `Table.columns`."""
    others: dict[str, str]
    """The text under each of `Table.others`, on one line."""

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    def filled(self, column: str) -> str:
        if not self.cells[column]:
            raise UserError(f"{column!r} is empty")
        return self.cells[column]

    def get(self, column: str) -> str:
        """The cell, or "" if the table lacks this optional column."""
        return self.cells.get(column, "")


@dataclass(frozen=True)
class Table:
    columns: list[str]
    """Those of the wanted columns that the file has, in the caller's spelling."""
    rows: list[Row]
    problems: list[Problem]
    """Rows that could not be divided into cells. They are not among `rows`."""
    others: list[str]
    """The file's further columns, as it spells them."""


def read_text(path: Path) -> str:
    """A text file's contents: UTF-8, or whatever its byte-order mark says."""
    limits.require_readable_size(path)
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line}: this is not UTF-8 text. "
            'Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
        ) from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    return text


def peek_text(path: Path) -> str:
    """The start of any file, for recognising its format. Never raises."""
    try:
        with path.open("rb") as file:
            return webencodings.decode(file.read(_PEEK_BYTES), "utf-8", errors="replace")[0]
    except OSError:
        return ""


def has_columns(path: Path, columns: Sequence[str]) -> bool:
    """Whether a file is a table with all these columns. Reads only its start; never raises."""
    header = _best_header(io.StringIO(peek_text(path), newline=None), columns)
    return not _absent(columns, header.cells)


def column_key(column: str) -> str:
    """Equal for `Image Name` and `image_name`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", column).casefold())


def key_column(path: Path, choices: Sequence[str]) -> str:
    """The first of `choices` that a table has, beside at least one other column."""
    for header in _headers(io.StringIO(read_text(path), newline=None)):
        present = [column for column in choices if not _absent([column], header.cells)]
        if present and sum(bool(column_key(cell)) for cell in header.cells) > 1:
            return present[0]
    raise UserError(
        f"{path}: the header needs a column named {choices[0]!r} "
        f"(or {', '.join(choices[1:])}), and at least one other."
    )


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    other_key: Callable[[str], str] = column_key,
) -> Table:
    """Read the named columns, whatever their order, case and spacing. Others are not checked.

    Two others have the same name if their `other_key` is the same.
    """
    lines = io.StringIO(read_text(path), newline=None)
    header = _best_header(lines, [*required, *optional])
    if absent := _absent(required, header.cells):
        found = ", ".join(cell.strip()[:40] for cell in header.cells[:20])
        seen = f"Row {header.line} has: {found!r}." if found else "The file is empty."
        raise UserError(f"{path}: the header lacks {' and '.join(map(repr, absent))}. {seen}")
    positions = _positions(path, header, [*required, *optional])
    heading = _trimmed(header.cells)
    others = _other_positions(heading, positions.values(), other_key)
    rows, problems = [], []
    lines.seek(0)
    for line, cells in _records(path, lines, header):
        if (
            not cells
            or cells == heading
            or (len(cells) == 1 and cells[0].startswith(("# ", "```")))
        ):
            continue  # An empty row, the header again in joined files, a comment or a fence.
        origin = f"{path}, row {line}"
        named = {name: cells[at] if at < len(cells) else "" for name, at in positions.items()}
        if len(cells) > len(heading):
            message = (
                f"{len(cells)} cells under a header of {len(heading)}; "
                f"put double quotes around a cell that holds {header.delimiter!r}"
            )
            problems.append(Problem("error", origin, message))
        elif any("\n" in cell for cell in named.values()):
            message = "a cell runs over several lines; look for a stray double quote"
            problems.append(Problem("error", origin, message))
        elif control := _CONTROL_CHARACTER.search("".join(named.values())):
            message = f"a cell holds the control character {control[0]!r}"
            problems.append(Problem("error", origin, message))
        else:
            cells += [""] * (len(heading) - len(cells))
            further = {name: " ".join(cells[at].split()) for name, at in others.items()}
            rows.append(Row(origin, named, further))
    return Table(list(positions), rows, problems, list(others))


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]


def _absent(columns: Sequence[str], cells: Sequence[str]) -> list[str]:
    present = {column_key(cell) for cell in cells}
    return [column for column in columns if column_key(column) not in present]


def _headers(lines: Iterator[str]) -> list[_Header]:
    """Each line that could be the header, as each delimiter divides it."""
    return [
        _Header(number, delimiter, next(_reader([line[:_PEEK_BYTES]], delimiter)))
        for number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), start=1)
        if line.strip()
        for delimiter in DELIMITERS
    ]


def _best_header(lines: Iterator[str], columns: Sequence[str]) -> _Header:
    """The first line and delimiter that show most columns: titles above it show fewer."""
    return min(
        _headers(lines),
        key=lambda header: len(_absent(columns, header.cells)),
        default=_Header(0, ",", []),
    )


def _positions(path: Path, header: _Header, columns: Sequence[str]) -> dict[str, int]:
    keys = [column_key(cell) for cell in header.cells]
    for column in columns:
        if keys.count(column_key(column)) > 1:
            raise UserError(
                f"{path}, row {header.line}: two columns are named {column!r}. Rename one."
            )
    return {
        column: keys.index(column_key(column)) for column in columns if column_key(column) in keys
    }


def _other_positions(
    heading: list[str], taken: Collection[int], key_of: Callable[[str], str]
) -> dict[str, int]:
    """Columns of one name are told apart by their places."""
    keys = [key_of(cell) for cell in heading]
    return {
        cell if keys.count(key) == 1 else f"{cell} (column {at + 1})": at
        for at, (cell, key) in enumerate(zip(heading, keys, strict=True))
        if key and at not in taken
    }


def _reader(lines: Iterator[str] | list[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _records(path: Path, lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each record below the header, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))
    # Strict parsing would refuse padding after a quote. Lenient parsing lets an unclosed quote
    # swallow the rest of the file, which shows in its swallowing this mark too.
    reader = _reader(chain(islice(lines, header.line, None), [_END_MARK]), header.delimiter)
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
    """Without padding, or the empty cells and `;` that spreadsheets leave at a row's end."""
    trimmed = [cell.strip().strip(_INVISIBLE) for cell in cells]
    if trimmed:
        trimmed[-1] = trimmed[-1].rstrip("; ")
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


# SEAM Numbers and boxes from text. Each function raises `UserError` with a message fit for a row.


NO_BOX = "no_box"
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def parse_number(text: str) -> float:
    """A finite number, with a decimal point or an unmistakable decimal comma."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        raise UserError(f"{_shown(text)} is not a number")
    if "," in text and _THOUSANDS_OR_DECIMAL.fullmatch(text):
        whole, decimal = text.replace(",", ""), text.replace(",", ".")
        raise UserError(f"{text!r} could mean {whole} or {decimal}; write one of those")
    number = float(text.replace(",", "."))
    if not math.isfinite(number):
        raise UserError(f"{_shown(text)} is too large a number")
    return number


def box_array(rows: Sequence[Sequence[float]] | np.ndarray) -> np.ndarray:
    """One image's `x1 y1 x2 y2` rows as an `Example` holds them, within the limits."""
    limits.require_box_count(len(rows))
    boxes = np.asarray(rows, dtype=np.float64).reshape(len(rows), 4)
    if not (np.abs(boxes) <= limits.MAX_COORDINATE).all():
        raise UserError(f"a coordinate is not a number within ±{limits.MAX_COORDINATE:,} pixels")
    return boxes


def parse_boxes(text: str) -> np.ndarray:
    """The boxes of `x1 y1 x2 y2;...` or `no_box`. Reversed boxes are kept as they are."""
    pieces = split_list(text)
    if not pieces:
        raise UserError(f"the boxes are empty; write {NO_BOX} for an image without any")
    if len(pieces) == 1 and is_no_box(pieces[0]):
        return box_array([])
    limits.require_box_count(len(pieces))
    return box_array([_parse_box(piece, number) for number, piece in enumerate(pieces, start=1)])


def split_list(text: str) -> list[str]:
    """The items of a `;`-separated cell. A trailing `;` adds none."""
    text = text.strip().rstrip("; \t")
    return [piece.strip() for piece in text.split(";")] if text else []


def is_no_box(text: str) -> bool:
    return re.sub(r"[ -]", "_", text.casefold()) == NO_BOX


def _parse_box(text: str, number: int) -> list[float]:
    values = text.split()
    if len(values) != 4:
        raise UserError(f"box {number} is {_shown(text)}, not the four numbers x1 y1 x2 y2")
    try:
        return [parse_number(value) for value in values]
    except UserError as error:
        raise UserError(f"box {number}: {error}") from None


def _shown(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


# SEAM Writing CSV files in which users' words stay text.


# Spreadsheets run a cell that starts so. An apostrophe stops them, and keeps a leading space too.
_FORMULA_START = re.compile(r"'*[=+\-@\s]")


@contextmanager
def csv_rows(
    path: Path, header: Sequence[str]
) -> Iterator[Callable[[Iterable[str], Iterable[object]], None]]:
    """A function that writes a row: first users' words, which stay text, and then numbers."""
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
    return f"'{name}" if _FORMULA_START.match(name) else name


def from_cell(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA_START.match(cell) else cell
