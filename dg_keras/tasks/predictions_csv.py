"""Writing and reading the predictions file, as far as it is the same for every task."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dg_keras.data.dataset import Problem
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import CsvTable, Row, csv_rows, from_cell
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError

CORNERS = ("x1", "y1", "x2", "y2")
_EMPTY_CELLS = ("", "NA")  # R writes NA
_PROBLEMS_SHOWN = 20
_ROWS_AT_ONCE = 10_000
Entry = tuple[str, list[float]]  # A row's label and numbers.


@contextmanager
def prediction_rows(
    path: Path, number_columns: Sequence[str]
) -> Iterator[Callable[[str, Prediction], None]]:
    """Yield a function that writes an image's rows. A name that comes again is written once."""
    written = set()

    def add(name: str, prediction: Prediction) -> None:
        if name in written:
            return
        written.add(name)
        numbers = prediction.scores[:, None]
        if prediction.boxes is not None:
            numbers = np.hstack([numbers, prediction.boxes])
        # NumPy prints the fewest digits that read back to the same float32.
        blocks = np.split(numbers, range(_ROWS_AT_ONCE, len(numbers), _ROWS_AT_ONCE))
        rows = (cells for block in blocks for cells in block.astype(str).tolist())
        for label, cells in zip(prediction.labels, rows, strict=True):
            write([name, label], cells)
        if not prediction.labels:
            write([name, ""], [""] * len(number_columns))

    with csv_rows(path, ["image_name", "label", *number_columns]) as write:
        yield add


def entries_by_image(
    table: CsvTable, add: Callable[[list[Entry], str, Row], None]
) -> dict[str, list[Entry]]:
    """Group a table's rows by image. `add` appends one, or raises a `UserError` that is listed."""
    found: dict[str, list[Entry]] = defaultdict(list)
    problems = list(table.problems)
    for row in table.rows:
        try:
            if not row["image_name"]:
                raise UserError("'image_name' is empty")
            entries = found[from_cell(row["image_name"])]
            if any(row.get(column) not in _EMPTY_CELLS for column in ("label", "score", *CORNERS)):
                add(entries, from_cell(row.get("label")), row)
        except UserError as error:
            problems.append(Problem("error", row.origin, str(error)))
    if problems:
        lines = ["The predictions have bad rows:", *map(str, problems[:_PROBLEMS_SHOWN])]
        if len(problems) > _PROBLEMS_SHOWN:
            lines.append(f"... and {len(problems) - _PROBLEMS_SHOWN} more")
        raise UserError("\n  ".join(lines))
    return found


def number_in(row: Row, column: str) -> float:
    try:
        return text_files.parse_number(row[column])
    except UserError as error:
        raise UserError(f"{column}: {error}") from None
