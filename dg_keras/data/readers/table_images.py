"""Which file each row of a table labels: the column that does name files, and where they lie."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path

from dg_keras.data.dataset import group_by
from dg_keras.data.io import layout, walking
from dg_keras.data.io.text_files import Row
from dg_keras.data.readers.annotation_files import AnnotationFile, images_among
from dg_keras.errors import UserError

Find = Callable[[str], tuple[str, Path]]
"""Gives an image's name and file, from what a table calls it."""
Locate = Callable[[Row], tuple[str, Path]]


class Anywhere:
    """Finds an image in any folder of the data, where its name, or its path's end, is its own."""

    def __init__(self, file: AnnotationFile) -> None:
        self._given, self._folder = file.given, layout.root_of(file.path.parent)

    def __call__(self, name: str) -> tuple[str, Path]:
        found = self.fitting(name)
        if len(found) > 1:
            raise UserError(f"{name!r} could be {found[0]} or {found[1]}; give its path")
        if not found:
            return name, self._folder / name
        return layout.relative_name(found[0], self._given.root), found[0]

    def fitting(self, name: str) -> list[Path]:
        end = f"/{layout.image_id(name)}"
        namesakes = self._by_stem.get(end.rpartition("/")[2], [])
        found = [image for image in namesakes if layout.image_id(image.as_posix()).endswith(end)]
        found = [image for image in found if image.is_relative_to(self._folder)] or found
        return [i for i in found if layout.folded(name).endswith(i.suffix.lower())] or found

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        with suppress(UserError):
            images = images_among(self._given.files_under(self._given.root))
            return group_by(images, lambda image: layout.image_id(image.name))
        return {}


def near(finder: walking.ImageFinder, name: str) -> tuple[str, Path]:
    """Find an image where its path leads. An address is as the path of another machine."""
    return name, finder.find(re.sub(r"^\w+://", "/", name))


def locator(find: Find, folder: str, column: str) -> Locate:
    def locate(row: Row) -> tuple[str, Path]:
        name, above = map(layout.image_name, (row.filled(column), row.get(folder)))
        return find(f"{above.rstrip('/')}/{name}" if above.strip("./") else name)

    return locate


def fitting_locators(
    finds: Sequence[Find], folders: Sequence[str], columns: Sequence[str], rows: Sequence[Row]
) -> dict[str, tuple[Locate, dict[str, object]]]:
    """Take the first way by which some columns name files. Give each one's files, by row."""
    for find, folder in product(finds, folders):
        each = {column: locator(find, folder, column) for column in columns}
        files = {column: _files(locate, rows, column) for column, locate in each.items()}
        if fitting := {c: (each[c], files[c]) for c in columns if files[c]}:
            return fitting
    return {}


def _files(locate: Locate, rows: Sequence[Row], column: str) -> dict[str, object]:
    found: dict[str, object] = {}
    for row in rows:
        try:
            if os.path.isfile(file := locate(row)[1]):  # noqa: PTH113
                found[row.origin] = file
        except UserError:
            if row[column]:  # Its name fits several.
                found[row.origin] = None
    return found
