"""A side CSV: what a user knows of each image, such as its site, date and plot."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from dg_keras.data.dataset import name_key, raise_for_errors
from dg_keras.data.domains import originals
from dg_keras.data.io import layout, text_files
from dg_keras.data.io import layout as naming
from dg_keras.errors import UserError, unknown

IMAGE_COLUMNS = (
    *("image_name", "image", "file_name", "image_file", "image_path", "file_path", "photo"),
    *("photo_name", "file", "path", "picture", "img", "image_id", "name"),
)
"""What the column of images may be called. The first that a table has is the one."""


class SideTable:
    """Finds an image's row by its path, or else by the name that it had before any export."""

    def __init__(self, path: Path, table: text_files.Table) -> None:
        self.path = path
        self.columns = table.others
        (self._image_column,), rows = table.columns, table.rows
        self._rows: dict[tuple[str, str], list[text_files.Row]] = defaultdict(list)
        for row in rows:
            for key in dict.fromkeys(_row_keys(row[self._image_column])):
                self._rows[key].append(row)
        self._known_folders = {folder for row in rows for folder in self._folders(row)}

    def column_named(self, name: str) -> str:
        """The table's own spelling of a column."""
        for column in self.columns:
            if text_files.column_key(column) == text_files.column_key(name):
                return column
        raise unknown(f"column of {self.path.name}", name, self.columns)

    def nothing_to_total_by(self) -> UserError:
        return UserError(
            f"Name the columns of {self.path.name} to total by, with --total_by. Choose "
            f"from: {', '.join(self.columns)}."
        )

    def rows_for(self, image_names: Iterable[str]) -> dict[str, dict[str, str]]:
        """The cells under `columns`, for those of a folder's images that the table lists."""
        cells, claims = {}, dict[str, tuple[str, str]]()
        for name in image_names:
            row, folders = self.find(name), set(_own_folders(name))
            # Cameras repeat their names, so `north/1.jpg` says nothing of `east/1.jpg`.
            if row is None or (
                folders and self._folders(row) and folders.isdisjoint(self._folders(row))
            ):
                continue
            photo = originals.before_roboflow(name)
            first_photo, first = claims.setdefault(row.origin, (photo, name))
            if first_photo != photo:
                raise fits_both(row, first, name)
            cells[name] = row.others
        return cells

    def find(self, image_name: str, original: str | None = None) -> text_files.Row | None:
        """`original` is its name before its export. Rows that differ and fit alike are an error."""
        folders = _own_folders(image_name)
        for key in _image_keys(image_name, original):
            if rows := self._nearest(self._rows.get(key, []), image_name, folders):
                first = rows[0]
                for other in rows:
                    if other.others != first.others:
                        raise UserError(
                            f"{image_name} fits two rows that differ: {first.origin} "
                            f"({first[self._image_column]}) and row "
                            f"{other.origin.rpartition(' ')[2]} ({other[self._image_column]}). "
                            "Remove one, or name the images by their paths."
                        )
                return first
        return None

    def _nearest(
        self, rows: list[text_files.Row], name: str, folders: list[str]
    ) -> list[text_files.Row]:
        """Those of `rows` whose path ends most like the image's."""
        path = layout.folded(name).split("/")[:-1]
        known = self._known_folders.intersection(folders)
        ranked = defaultdict(list)
        for row in rows:
            own = self._folders(row)
            # In a table that knows `north`, the row of `south/1.jpg` is not `north/1.jpg`'s.
            if own and not known.issubset(own):
                continue
            written = layout.folded(row[self._image_column]).split("/")[:-1]
            rank = (written == path != [], _shared_end(own, folders), _shared_end(written, path))
            ranked[*rank, written == path].append(row)
        return ranked[max(ranked)] if ranked else []

    def _folders(self, row: text_files.Row) -> list[str]:
        return _own_folders(row[self._image_column])


class Grouping:
    """Images that agree in some columns of a side table."""

    def __init__(self, table: SideTable, columns: Sequence[str], names: Collection[str]) -> None:
        self.columns = list(dict.fromkeys(map(table.column_named, columns)))
        self.rows = rows = table.rows_for(names)
        self.unlisted = [name for name in names if name not in rows]
        """The images that have no row. They are grouped under empty cells."""
        if not rows and self.unlisted:
            raise UserError(f"{table.path} lists none of the images, such as {self.unlisted[0]}.")
        self.keys: dict[str, tuple[str, ...]] = {}
        """Each image's cells, in one spelling."""
        spellings: dict[tuple[str, ...], tuple[str, ...]] = {}
        for name in names:
            cells = tuple(rows[name][column] if name in rows else "" for column in self.columns)
            self.keys[name] = spellings.setdefault(tuple(map(name_key, cells)), cells)


def fits_both(row: text_files.Row, first: str, second: str) -> UserError:
    return UserError(
        f"{row.origin} fits both {first} and {second}; give each a row, under that whole name"
    )


def read_side_table(path: Path) -> SideTable:
    """Read a table that has a column of images, and any others."""
    column = text_files.key_column(path, IMAGE_COLUMNS)
    table = text_files.read_table(path, [column])
    raise_for_errors(str(path), table.problems)
    if unnamed := next((row for row in table.rows if not row[column]), None):
        raise UserError(f"{unnamed.origin}: {column!r} is empty.")
    return SideTable(path, table)


def _image_keys(name: str, original: str | None) -> Iterator[tuple[str, str]]:
    """What an image may be listed as, the most exact first."""
    file = _file(name)
    original = _file(original or originals.original_name(name))
    yield "path", layout.folded(name)
    for known_as in (file, originals.before_roboflow(file), original):
        yield from _exact_keys(known_as)
    if original != file:  # The tools also replace spaces and punctuation.
        yield "words", _words(original)
    if originals.is_from_roboflow(file):
        yield "ascii words", _words(original, re.ASCII)
    yield from _exact_keys(original, "renamed ")  # The table lists an export's names.


def _row_keys(name: str) -> Iterator[tuple[str, str]]:
    file = _file(name)
    yield "path", layout.folded(name)
    yield from _exact_keys(file)
    yield from _exact_keys(originals.original_name(file), "renamed ")
    yield "words", _words(file)
    # Roboflow drops an accent, or the letter with it.
    yield "ascii words", _words(file, re.ASCII, "NFC")
    yield "ascii words", _words(file, re.ASCII, "NFD")


def _exact_keys(file: str, kind: str = "") -> list[tuple[str, str]]:
    return [(f"{kind}name", layout.folded(file)), (f"{kind}stem", layout.image_id(file))]


def _words(file: str, flags: int = 0, form: Literal["NFC", "NFD"] = "NFC") -> str:
    stem = unicodedata.normalize(form, layout.image_id(file))
    return " ".join(re.findall(r"[^\W_]+", stem, flags))


def _file(name: str) -> str:
    return naming.image_name(name).rpartition("/")[2]


def _own_folders(name: str) -> list[str]:
    return layout.own_folders(layout.folded(name).split("/")[:-1])


def _shared_end(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = list(zip(reversed(first), reversed(second), strict=False))
    return next((at for at, (one, other) in enumerate(pairs) if one != other), len(pairs))
