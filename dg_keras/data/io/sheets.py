"""Workbooks, Parquet files and JSON Lines, turned into the text that a spreadsheet would save."""

import csv
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dg_keras.data.io import limits
from dg_keras.errors import UserError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
WORKBOOK_STARTS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")


class TableText(NamedTuple):
    text: str
    name: str = ""
    first_row: int = 1  # It is 0 if the text begins with a header that is no row of the file.


def of_workbook(path: Path) -> list[TableText]:
    """Read the sheets that show. A cell that is merged over several rows holds for each."""
    import python_calamine as calamine

    sheets = []
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as packed:
        limits.require_annotation_size(path, sum(part.file_size for part in packed.infolist()))
    try:
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            merges = path.suffix.lower() != ".ods"
            for about in book.sheets_metadata:
                is_table = about.typ == calamine.SheetTypeEnum.WorkSheet
                if not is_table or about.visible != calamine.SheetVisibleEnum.Visible:
                    continue
                sheet = book.get_sheet_by_name(about.name, load_merged_cells=merges)
                rows: list[Any] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else ():
                    for row in rows[top + 1 : bottom + 1]:
                        row[left : left + 1] = rows[top][left : left + 1]
                # An error shows as its code, such as #N/A.
                cells = ([getattr(cell, "value", cell) for cell in row] for row in rows)
                sheets.append(TableText(_as_text(cells), about.name))
    except calamine.CalamineError as error:
        raise UserError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx, without a "
            "password."
        ) from None
    return sheets


def of_parquet(path: Path) -> TableText:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = [each.name for each in file.schema_arrow if "binary" not in str(each.type)]
            return _of_records(file.read(names).to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None


def of_json_lines(path: Path, text: str) -> TableText:
    def records() -> Iterator[dict[str, Any]]:
        for number, line in enumerate(io.StringIO(text, newline=None), start=1):
            line, record = line.strip().strip("\ufeff\x1a").rstrip(",; \t"), None
            with suppress(ValueError, RecursionError):
                record = json.loads(line) if line and not line.startswith("#") else {}
            if not isinstance(record, dict):
                raise UserError(f"{path}, row {number}: not an object in valid JSON: {line[:40]}")
            yield {key.strip().lower(): value for key, value in record.items()}

    return _of_records(list(records()))


def _of_records(records: Sequence[dict[str, Any]]) -> TableText:
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = ([record.get(key) for key in header] for record in records)
    return TableText(_as_text([header, *rows]), first_row=0)


def _as_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerows([" ".join(cell_text(cell).splitlines()) for cell in row] for row in rows)
    return text.getvalue()


def cell_text(value: Any) -> str:
    """Write a value as text. Spreadsheets and GISs store 7 as 7.0, and pandas a gap as NaN."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value).strip()
