"""Reading text files and tables as people and spreadsheets save them, and writing tables.

A table may have any of four delimiters, a title above its header, padded cells, empty rows, a
repeated header, and comments that start with `# `. What is ambiguous, as `1,024` is, is refused.
A path that starts with a folder's mark is read as the path that it stands for. It may also be a
workbook, of which the one sheet with the wanted columns is read, Parquet or JSON Lines.
"""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
import webencodings

from dg_keras import folder_marks
from dg_keras.data.dataset import Problem
from dg_keras.data.io import limits, sheets
from dg_keras.data.io.sheets import TableText
from dg_keras.errors import UserError
from dg_keras.files import atomic

BLANK = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan")  # As people, Excel, R and pandas write it.
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *sheets.WORKBOOK_SUFFIXES, ".parquet", ".jsonl")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_PEEK_BYTES = 1 << 16
_END_MARK = "\uffff"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_INVISIBLE = "\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}"
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# RetinaNet's tables have no header. SKU-110K's add the image's size.
_HEADLESS = re.compile(
    r"[^,\n]+\.[a-zA-Z]{3,4}((, ?-?[\d.]+){4},[^,\n]+(,\d+,\d+)?|,{5})\s*$", re.M
)
_IMPLIED_HEADER = "image,x1,y1,x2,y2,class,width,height\n"
# Spreadsheets run a cell that starts so. An apostrophe stops them, and keeps a leading space too.
_FORMULA_START = re.compile(r"'*[=+\-@\s]")


def read_text(path: Path) -> str:
    """Read a text file as UTF-8, or as its byte-order mark says."""
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    limits.require_annotation_size(path, path.stat().st_size)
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
    """Read the start of any file or workbook, for recognising its format. It never raises."""
    start = peek_bytes(path)
    if _is_workbook(path, start):
        return "".join(sheet.text for sheet in _first_rows(path))
    return webencodings.decode(start, "utf-8", errors="replace")[0]


def peek_bytes(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_PEEK_BYTES)
    return b""


def _is_workbook(path: Path, start: bytes) -> bool:
    # Programs also give the name .xls to plain text.
    return path.suffix.lower() in TABLE_SUFFIXES and start.startswith(sheets.WORKBOOK_STARTS)


def _sheets(path: Path, whole: bool) -> list[TableText]:
    """Open any table as text. Without `whole`, give only its first lines."""
    start = peek_bytes(path) if path.is_file() else b""
    is_workbook = _is_workbook(path, start)
    if is_workbook or (start and path.suffix.lower() in (".parquet", ".jsonl")):
        state = path.stat()
        limits.require_annotation_size(path, state.st_size)
        found = _converted(path, is_workbook, (state.st_mtime_ns, state.st_size, start))
    else:
        text = read_text(path) if whole else webencodings.decode(start, "utf-8", "replace")[0]
        is_headless = _HEADLESS.match(text[:_PEEK_BYTES])
        found = [TableText(_IMPLIED_HEADER + text, first_row=0) if is_headless else TableText(text)]
        if len(start) < _PEEK_BYTES:
            return found
        if not whole:  # Its last line is cut short.
            end = max(map(found[0].text.rfind, "\r\n"))
            return [found[0]._replace(text=found[0].text[:end])] if end > 0 else found
    return found if whole else [each._replace(text=_first_lines(each.text)) for each in found]


def _first_lines(text: str) -> str:
    return text[: text.find("\n", _PEEK_BYTES) + 1 or None]


@lru_cache(maxsize=2)  # Recognising a format asks many times.
def _converted(path: Path, is_workbook: bool, version: object) -> list[TableText]:
    if is_workbook:
        return sheets.of_workbook(path)
    if path.suffix.lower() == ".parquet":
        return [sheets.of_parquet(path)]
    return [sheets.of_json_lines(path, read_text(path))]


def _first_rows(path: Path) -> list[TableText]:
    with suppress(UserError):  # Reading it says what is wrong.
        return _sheets(path, whole=False)
    return []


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
    sheet: TableText
    line: int
    delimiter: str
    cells: list[str]

    @property
    def row(self) -> int:
        return self.line - 1 + self.sheet.first_row

    def lacks(self, columns: Sequence[str]) -> list[str]:
        present = set(map(column_key, self.cells))
        return [column for column in columns if column_key(column) not in present]


@lru_cache(maxsize=4096)
def column_key(column: str) -> str:
    """Give a key that is equal for `Image Name` and `image_name`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", column).casefold())


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    other_key: Callable[[str], str] = column_key,
    *,
    whole: bool = True,
) -> CsvTable:
    """Read a table's named columns, whatever their order, case and spacing.

    Further columns are not checked. Those with one `other_key` are told apart by their places.
    Without `whole`, only the first rows are read.
    """
    every = _best_headers(_sheets(path, whole), [*required, *optional])
    header, *rivals = [each for each in every if not each.lacks(required)] or every[:1]
    if rivals:
        raise UserError(
            f"{path}: the sheets {header.sheet.name!r} and {rivals[0].sheet.name!r} both have the "
            "columns that are read. Join them, or hide or delete the one that is not meant."
        )
    if absent := header.lacks(required):
        found = ", ".join(cell.strip()[:40] for cell in header.cells[:20])
        seen = f"Row {max(header.row, 1)} has: {found!r}." if found else "The file is empty."
        raise UserError(f"{path}: the header lacks {' and '.join(map(repr, absent))}. {seen}")
    present = [column_key(cell) for cell in header.cells]
    positions = {}
    for name in [*required, *optional]:
        if present.count(column_key(name)) > 1:
            fault = f"two columns are named {name!r}. Rename one."
            raise UserError(f"{path}, row {header.row}: {fault}")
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
    for line, cells in _records(path, header):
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
    return not _best_headers(_first_rows(path), columns)[0].lacks(columns)


def header_of(path: Path, likely: Sequence[str]) -> list[str]:
    """Give the header that has most of the `likely` columns, if any has. It never raises."""
    return _trimmed(_best_headers(_first_rows(path), likely)[0].cells)


def key_column(path: Path, choices: Sequence[str]) -> str:
    """Find the first of `choices` that a table has, beside at least one other column."""
    found = []
    for sheet in _sheets(path, whole=True):
        for header in _headers(sheet):
            present = [column for column in choices if not header.lacks([column])]
            if present and sum(bool(column_key(cell)) for cell in header.cells) > 1:
                found.append(present[0])
                break
    if not found:
        raise UserError(
            f"{path}: the header needs a column named {choices[0]!r} "
            f"(or {', '.join(choices[1:])}), and at least one other."
        )
    return min(found, key=choices.index)


def _headers(sheet: TableText) -> Iterator[_Header]:
    """Yield each line that could be the header, as each delimiter divides it."""
    lines = io.StringIO(sheet.text[: _HEADER_SEARCH_LINES * _PEEK_BYTES], newline=None)
    for number, line in enumerate(islice(lines, _HEADER_SEARCH_LINES), start=1):
        if not line.strip():
            continue
        for delimiter in _DELIMITERS:
            reader = csv.reader([line[:_PEEK_BYTES]], delimiter=delimiter, skipinitialspace=True)
            yield _Header(sheet, number, delimiter, next(reader))


def _best_headers(among: Sequence[TableText], columns: Sequence[str]) -> list[_Header]:
    """Find each sheet's first line and delimiter that show most columns, and put the best first.

    A title above the header shows fewer.
    """
    wanted, none = set(map(column_key, columns)), _Header(TableText(""), 0, ",", [])

    def shown(header: _Header) -> int:
        return len(wanted.intersection(map(column_key, header.cells)))

    each = [max(_headers(sheet), key=shown, default=none) for sheet in among]
    return sorted(each, key=shown, reverse=True) or [none]


def _records(path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield each record below the header, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))
    # Strict parsing would refuse padding after a quote. Lenient parsing lets an unclosed quote
    # swallow the rest of the file, which shows in its swallowing this mark too.
    lines = io.StringIO(header.sheet.text, newline=None)
    body = chain(islice(lines, header.line, None), [_END_MARK])
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    line = header.row + 1
    try:
        for cells in reader:
            if cells == [_END_MARK]:
                return
            if cells and cells[-1].endswith(_END_MARK):
                raise UserError(f"{path}, row {line}: a double quote is never closed.")
            yield line, _trimmed(cells)
            line = header.row + reader.line_num + 1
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
