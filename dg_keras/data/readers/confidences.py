"""A model's confidences beside its objects. The faint ones must not pass for true labels."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import compress, cycle
from typing import NamedTuple

from dg_keras.data.domains.side_table import columns_named
from dg_keras.data.io.text_files import BLANK, Row, parse_number
from dg_keras.data.readers import cells, columns, parsing
from dg_keras.data.readers.annotation_files import AnnotationFile, DatasetBuilder
from dg_keras.errors import UserError

MIN_CONFIDENCE = 0.25  # Ultralytics predicts with this, but its validation saves far fainter boxes.
_NAMES = (
    "confidence", "confidences", "conf", "score", "scores", "probability", "prob",
    "detection_confidence", "detection_conf", "det_conf", "detection_score", "confidence_score",
)  # fmt: skip
_KEY_IN_JSON = re.compile(r"""["'](\w+)["']\s*:""")


class Cut(NamedTuple):
    """A column of confidences, and the least that is kept."""

    column: str
    least: float

    def keeps(self, cell: str) -> bool:
        """Tell whether an object is confident enough. A person's has no confidence."""
        return cell in BLANK or parsing.number_of(cell, repr(self.column)) >= self.least


def note(least: float) -> str:
    return (
        f"These objects are model-labelled: those with a confidence of {least:g} or more are "
        "kept. A score on them shows agreement with that model, and not accuracy."
    )


def cut_of(
    file: AnnotationFile,
    builder: DatasetBuilder,
    keys: Collection[str],
    cells_of: Callable[[str], Iterable[str]],
    *,
    asks: bool = False,
) -> Cut | None:
    """Find the confidences among `keys`. With `asks`, they count only if the user names them."""
    named = file.given.columns.get("confidence")
    names = _NAMES if named is None else [named] if named else []
    found: dict[str, set[float]] = {}
    for key in (key for name in names for key in columns_named(name, keys)):
        numbers = _numbers(cells_of(key))
        # A person's grades, as from 0 to 5, are neither shares nor percentages.
        is_scale = _are_shares(numbers) or 10 < max(numbers) <= 100
        if numbers and is_scale and (named or numbers != {1}):
            found[key] = numbers
    if named and not found:
        raise UserError(f"{file.path}: {named!r} must hold objects' confidences, up to 1 or 100.")
    if not found:
        return None
    key, numbers = next(iter(found.items()))
    are_shares = _are_shares(numbers)
    cut = Cut(key, MIN_CONFIDENCE if are_shares else 100 * MIN_CONFIDENCE)
    # Some tools write -1 beside a person's objects.
    is_doubtful = not are_shares or numbers <= {0, 1} or min(numbers) < 0
    if not named and (asks or len(found) > 1 or is_doubtful):
        if any(min(own) < cut.least for own in found.values()):
            doubt = f"{' or '.join(map(repr, found))} may be a model's confidence, or may not"
            remedy = f"confidence={key} to keep the objects from {cut.least:g} up, or with "
            remedy += "--columns confidence= to keep all"
            builder.problems.append(columns.in_doubt(file.path, doubt, remedy))
        return None
    builder.notes.append(f"{note(cut.least)} With --columns confidence= all are kept.")
    return cut


def in_table(
    file: AnnotationFile,
    builder: DatasetBuilder,
    rows: Sequence[Row],
    placing: Sequence[str],
    asks: bool,
) -> Callable[[Row, list[cells.Mark]], list[cells.Mark]]:
    """Make the filter of a row's objects. Confidences lie in a column, or in the objects' JSON."""

    def keys_in_json(row: Row) -> list[str]:
        return _KEY_IN_JSON.findall(row[placing[0]]) if len(placing) == 1 else []

    def cells_in(row: Row, key: str) -> list[str]:
        if key in keys_in_json(row):
            return cells.values_in(cells.parsed(row[placing[0]]), key)
        return cells.values_in(cells.parsed(row.others.get(key, "")))

    def cells_of(key: str) -> Iterable[str]:
        return (cell for row in rows for cell in cells_in(row, key))

    keys = {key for row in rows for key in (*row.others, *keys_in_json(row))} if placing else ()
    cut = cut_of(file, builder, keys, cells_of, asks=asks)

    def confident(row: Row, marks: list[cells.Mark]) -> list[cells.Mark]:
        if not (cut and any(shape for _, shape in marks)):
            return marks
        kept = list(map(cut.keeps, cells_in(row, cut.column)))
        if len(kept) not in (1, len(marks)):
            raise UserError(f"there are {len(marks)} objects, but {len(kept)} confidences")
        return list(compress(marks, cycle(kept)))

    return confident


def _numbers(texts: Iterable[str]) -> set[float]:
    found = set()
    for text in set(texts):
        with suppress(UserError):  # It is reported with its row.
            found.add(parse_number(text))
    return found


def _are_shares(numbers: set[float]) -> bool:
    return sum(0 < number < 1 for number in numbers) >= sum(number > 1 for number in numbers)
