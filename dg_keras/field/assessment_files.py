"""The folder that `assess` writes. Nothing in it that a person has worked on is replaced."""

import csv
import io
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dg_keras.data.io.csv_output import csv_rows
from dg_keras.data.io.text_files import peek_text
from dg_keras.errors import UserError
from dg_keras.field.checked.checksums import CHECKSUM, checksum_of

log = logging.getLogger(__name__)
TO_LABEL_HEADER = ("image_name", "novelty", "uncertainty", CHECKSUM)


class AssessmentFiles:
    def __init__(self, folder: str | Path, column: str) -> None:
        """`column` is that of the model's answers."""
        self.folder = Path(folder).expanduser()
        self.page = self.folder / "assessment.html"
        self.images = self.folder / "images.csv"
        self.to_check = self.folder / "to_check.csv"
        self.to_label = self.folder / "to_label.csv"
        self.patches = self.folder / "patches.geojson"
        self.survey = self.folder / ".survey.npz"
        self._header = ("image_name", column, "novelty", "unfamiliar", "reasons")

    def require_free(self, inputs: Sequence[Path]) -> None:
        place = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        if not place.is_dir():
            raise UserError(f"--out names a folder, but {place} is a file.")
        for path in (self.page, self.images, self.to_label):
            if path.is_dir():
                raise UserError(f"{path} is a folder, and cannot be written. Choose another --out.")
        is_input = self.images.resolve() in map(Path.resolve, inputs)
        if is_input or not _is_ours(self.images, self._header):
            raise UserError(
                f"Will not overwrite {self.images}, which is "
                f"{'an input of this command' if is_input else 'not as this run would write it'}. "
                "Move it, or choose another --out."
            )

    def write_images(self, images: Iterable[Any]) -> None:
        with csv_rows(self.images, self._header) as write:
            for image in images:
                novelty = "" if math.isnan(image.novelty) else f"{image.novelty:.3f}"
                numbers = novelty, int(image.unfamiliar), "; ".join(image.reasons)
                write([image.image_name, str(image.answer)], numbers)

    def write_to_label(
        self, rows: Iterable[tuple[str, float, float]], named: Mapping[str, Any]
    ) -> None:
        if not _is_ours(self.to_label, TO_LABEL_HEADER):
            log.warning("Warning: %s has been added to, so it is kept.", self.to_label)
            return
        with csv_rows(self.to_label, TO_LABEL_HEADER) as write:
            for name, *numbers in rows:
                write([name], [*(f"{number:.3f}" for number in numbers), checksum_of(named[name])])


def _is_ours(path: Path, header: Sequence[str]) -> bool:
    """Also if it is absent, or has only been through a spreadsheet."""
    if not path.exists() or not path.stat().st_size:
        return True
    start = peek_text(path)
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(start, newline=None), delimiter=delimiter)
        if next(rows, None) == list(header):
            # Labels may have been typed at the rows' ends, under no heading.
            return not any(any(row[len(header) :]) for row in rows)
    return False
