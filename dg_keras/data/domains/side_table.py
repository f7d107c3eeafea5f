"""A side CSV: what a user knows of each image, such as its site, date and plot.

A row that matches no image is ignored, and a tile without a row takes its photo's.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from dg_keras.data.dataset import name_key, raise_for_errors
from dg_keras.data.domains import originals
from dg_keras.data.io import layout, text_files
from dg_keras.errors import UserError, unknown

IMAGE_COLUMNS = (
    "image_name", "image", "file_name", "image_file", "image_path", "file_path", "photo",
    "photo_name", "file", "path", "picture", "img", "image_id", "name",
)  # fmt: skip
"""The names that the column of images may have, the preferred first."""
Claims = dict[str, tuple[str, str]]
Rows = Mapping[str, Mapping[str, str]]
"""Each image's cells, by column."""
_FOLDER = re.compile(r"folder([1-9]\d*)?")
_AREA = re.compile(r"(image|photo)?area(in)?")
_SQUARE_METRES = re.compile(rf"{_AREA.pattern}(m2|sqm|squaremet(re|er)s)|m2")


def read_side_table(path: Path) -> "SideTable":
    column = text_files.key_column(path, IMAGE_COLUMNS)
    table = text_files.read_table(path, [column])
    raise_for_errors(str(path), table.problems)
    for row in table.rows:
        if not row[column]:
            raise UserError(f"{row.origin}: {column!r} is empty.")
    return SideTable(path, table)


class SideTable:
    """Finds an image's row by its path, or else by the name that it had before any export."""

    def __init__(self, path: Path, table: text_files.CsvTable) -> None:
        self.path = path
        self.columns = table.others
        self._image_column = table.columns[0]
        self._rows: dict[tuple[str, str], list[text_files.Row]] = defaultdict(list)
        for row in table.rows:
            for key in dict.fromkeys(_row_keys(row[self._image_column])):
                self._rows[key].append(row)
        self._known_folders = {folder for row in table.rows for folder in self._folders(row)}

    def column_named(self, name: str) -> str:
        """Find a column's name as the table writes it."""
        if columns := columns_named(name, self.columns):
            return columns[0]
        raise unknown(f"column of {self.path.name}", name, self.columns)

    def nothing_to_total_by(self) -> UserError:
        return UserError(
            f"Name the columns of {self.path.name} to total by, with --total_by. Choose "
            f"from: {', '.join(self.columns)}."
        )

    def rows_for(self, image_names: Iterable[str]) -> dict[str, dict[str, str]]:
        """Give the cells under `columns`, for those of a folder's images that the table lists."""
        cells, claims = {}, Claims()
        for name in image_names:
            if (row := self.find(name)) is None:
                continue
            ours, theirs = set(_own_folders(name)), self._folders(row)
            # Cameras repeat their names, so `north/1.jpg` says nothing of `east/1.jpg`.
            if not (ours and theirs and ours.isdisjoint(theirs)):
                claim(claims, row, originals.before_roboflow(name), name)
                cells[name] = row.others
        return cells

    def find(self, image_name: str, original: str | None = None) -> text_files.Row | None:
        """Find an image's row. `original` is its name before its export, if that is known."""
        column = self._image_column
        for key in _image_keys(image_name, original):
            rows = self._nearest(self._rows.get(key, []), image_name)
            for other in rows:
                if other.others != rows[0].others:
                    raise UserError(
                        f"{image_name} fits two rows that differ: {rows[0].origin} "
                        f"({rows[0][column]}) and row {other.origin.rpartition(' ')[2]} "
                        f"({other[column]}). Remove one, or name the images by their paths."
                    )
            if rows:
                return rows[0]
        return None

    def _nearest(self, rows: list[text_files.Row], name: str) -> list[text_files.Row]:
        """Keep the rows whose path ends most like the image's."""
        path = layout.folded(name).split("/")[:-1]
        folders = layout.own_folders(path)
        known = self._known_folders.intersection(folders)
        ranked = defaultdict(list)
        for row in rows:
            own = self._folders(row)
            # In a table that knows `north`, the row of `south/1.jpg` is not `north/1.jpg`'s.
            if own and not known.issubset(own):
                continue
            written = layout.folded(row[self._image_column]).split("/")[:-1]
            is_exact = written == path
            shared = _shared_end(own, folders), _shared_end(written, path)
            ranked[is_exact and bool(path), shared, is_exact].append(row)
        return ranked[max(ranked)] if ranked else []

    def _folders(self, row: text_files.Row) -> list[str]:
        return _own_folders(row[self._image_column])


def claim(claims: Claims, row: text_files.Row, photo: str, image_name: str) -> None:
    """Note the photo that a row was found for. No row may stand for two."""
    first_photo, first = claims.setdefault(row.origin, (photo, image_name))
    if first_photo != photo:
        raise UserError(
            f"{row.origin} fits both {first} and {image_name}; give each a row, under that "
            "whole name"
        )


class Grouping:
    """Images that agree in some columns of a side table, or in some of their folders.

    The column `folder` is an image's whole folder, and `folder1` its first level, unless the table
    has such a column. Without a table, any other names stand for the levels, one for each.
    """

    def __init__(
        self, table: SideTable | None, columns: Sequence[str], names: Collection[str]
    ) -> None:
        self.rows = rows = table.rows_for(names) if table else {}
        self.unlisted = [name for name in names if name not in rows] if table else []
        """The images that have no row. They are grouped under empty cells."""
        levels = _levels_named(columns, table, names)
        own = (table.column_named(c) if table and c not in levels else c for c in columns)
        self.columns = list(dict.fromkeys(own))
        if table and not rows and self.unlisted:
            raise UserError(f"{table.path} lists none of the images, such as {self.unlisted[0]}.")
        self.keys: dict[str, tuple[str, ...]] = {}
        """Each image's cells, as the first image of its group has them."""
        firsts: dict[tuple[str, ...], tuple[str, ...]] = {}
        for name in names:
            folders, row = name.split("/")[:-1], rows.get(name, {})
            cells = tuple(
                "/".join(folders[levels[column]]) if column in levels else row.get(column, "")
                for column in self.columns
            )
            self.keys[name] = firsts.setdefault(tuple(map(name_key, cells)), cells)

    @classmethod
    def of(
        cls, side_csv: str | Path | None, columns: Sequence[str], names: Collection[str]
    ) -> "Grouping":
        table = read_side_table(Path(side_csv).expanduser()) if side_csv else None
        return cls(table, columns, names)


def _levels_named(
    columns: Sequence[str], table: SideTable | None, names: Collection[str]
) -> dict[str, slice]:
    """Find the columns that stand for folders, each with its part of an image's folders."""
    levels = {}
    for column in columns:
        found = _FOLDER.fullmatch(text_files.column_key(column))
        if found and not (table and columns_named(column, table.columns)):
            levels[column] = slice(int(found[1]) - 1, int(found[1])) if found[1] else slice(None)
    if table or len(levels) == len(columns):
        return levels
    # Folders above the named ones must not differ, or two fields' `plot_1` would pass for one.
    depth, folders = len(columns), {name: name.split("/")[:-1] for name in names}
    above = next(iter(folders.values()), [])[:-depth]
    for name, own in folders.items():
        if len(own) < depth or own[:-depth] != above:
            raise UserError(
                f"--total_by {','.join(columns)} needs --side_csv, with those columns; or one name "
                f"for each level of the images' folders, of which {name} has {len(own)}. To total "
                "each folder, whatever its depth, give --total_by folder."
            )
    return {column: slice(at, at + 1) for at, column in enumerate(columns, start=len(above))}


def columns_of_numbers(rows: Rows, ignored: Collection[str] = ()) -> list[str]:
    """List the columns that hold a number. An `area` may as well be north or south."""
    cells = (pair for row in rows.values() for pair in row.items())
    numeric = dict.fromkeys(column for column, cell in cells if re.match("[0-9.]", cell))
    return [column for column in numeric if column not in ignored]


def areas_in(
    rows: Rows, origin: object, ignored: Collection[str] = (), *, needs_unit: bool = True
) -> dict[str, float]:
    """Read the square metres that each image covers, from a column such as `area_m2`.

    Whatever sets a scale `needs_unit`: a bare `area` may be a box's pixels, or a region's number.
    """

    def is_area(column: str) -> bool:
        key = text_files.column_key(unicodedata.normalize("NFKC", column))
        return bool(_SQUARE_METRES.fullmatch(key) or (not needs_unit and _AREA.fullmatch(key)))

    found = list(filter(is_area, columns_of_numbers(rows, ignored)))
    if len(found) > 1:
        raise UserError(f"{origin}: both {found[0]!r} and {found[1]!r} give an area. Rename one.")
    if not found:
        return {}
    areas = {}
    for name, row in rows.items():
        if (cell := row.get(found[0], "")) in text_files.BLANK:
            continue
        try:
            areas[name] = text_files.parse_number(re.sub(r"\s*m[2²]$", "", cell))
            if areas[name] <= 0:
                raise UserError(f"{cell!r} is not above zero")
        except UserError as error:
            raise UserError(f"{origin}: the {found[0]} of {name}: {error}.") from None
    return areas


def columns_named(name: str, columns: Iterable[str]) -> list[str]:
    """Find the columns that have a name, whatever its case and spacing."""
    key = text_files.column_key(name)
    return [column for column in columns if text_files.column_key(column) == key]


def _image_keys(name: str, original: str | None) -> Iterator[tuple[str, str]]:
    """Yield what an image may be listed as, the most exact first."""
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
    return layout.image_name(name).rpartition("/")[2]


def _own_folders(name: str) -> list[str]:
    return layout.own_folders(layout.folded(name).split("/")[:-1])


def _shared_end(first: list[str], second: list[str]) -> int:
    pairs = list(zip(reversed(first), reversed(second), strict=False))
    return next((at for at, (one, other) in enumerate(pairs) if one != other), len(pairs))
