"""The folder that `assess` writes. Nothing in it that a person has worked on is replaced."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dg_keras import outputs
from dg_keras.data.io.csv_output import csv_rows
from dg_keras.errors import UserError
from dg_keras.field.checked import checksums
from dg_keras.field.checked.sheet import NAME, holds_work
from dg_keras.geo.mosaic import Patch

log = logging.getLogger(__name__)
FEWEST_UNCHANGED = 0.2
"""The share of an earlier sample that must still be here, if it was of this site."""


class AssessmentFiles:
    def __init__(self, folder: str | Path, column: str, named: Mapping[str, Any]) -> None:
        """`column` is that of the model's answers, and `named` has each image's source."""
        self.folder = Path(folder).expanduser()
        self.page = self.folder / "assessment.html"
        self.images = self.folder / "images.csv"
        self.estimates = self.folder / "estimates.csv"
        self.to_check = self.folder / "to_check.csv"
        self.to_label = self.folder / "to_label.csv"
        self.patches = self.folder / "patches.geojson"
        self.survey = self.folder / ".survey.npz"
        self._column, self._named = column, named
        self.unchanged: set[str] = set()
        """The images that an earlier assessment sampled into this folder, and that are the same."""

    @contextmanager
    def claimed(self, inputs: Sequence[Path], made_from: Sequence[str]) -> Iterator[None]:
        """Keep the folder for this site, or raise `UserError`."""
        results = [self.page, self.images, self.estimates]
        if any(isinstance(source, Patch) for source in self._named.values()):
            results.append(self.patches)
        sampled = checksums.as_recorded(self.folder, self._named)
        self.unchanged = {name for name, is_same in sampled.items() if is_same}
        # Its files have no receipts, so nothing shows whether someone has changed them.
        is_older = bool(sampled) and not any(map(outputs.is_ours, results))
        # Many may be missing for a good reason, such as having been copies.
        is_other_site = len(self.unchanged) < FEWEST_UNCHANGED * len(sampled)
        if is_other_site and (is_older or holds_work(self.to_check)):
            raise UserError(
                f"The sample in {self.folder} was drawn from other images, so that folder seems "
                "to be another site's. Give each site its own --out."
            )
        rule: dict[str, Any] = {"inputs": inputs, "made_from": made_from, "set_aside": is_older}
        with outputs.claimed(results, **rule):
            outputs.require_replaceable(results, **rule)  # Another command may just have ended.
            yield

    def write_images(self, images: Iterable[Any]) -> None:
        header = NAME, self._column, "novelty", "unfamiliar", "reasons"
        with csv_rows(self.images, header) as write:
            for image in images:
                novelty = "" if math.isnan(image.novelty) else f"{image.novelty:.3f}"
                numbers = novelty, int(image.unfamiliar), "; ".join(image.reasons)
                write([image.image_name, str(image.answer)], numbers)

    def write_to_label(self, rows: Iterable[tuple[str, float, float]]) -> None:
        """Like the sheet, it is there to be filled in, and then stays."""
        if self.to_label.exists() and not outputs.is_ours(self.to_label):
            log.warning("Warning: %s may have been added to, so it is kept.", self.to_label)
            return
        header = NAME, "novelty", "uncertainty", checksums.CHECKSUM
        with outputs.claimed([self.to_label]), csv_rows(self.to_label, header) as write:
            for name, novelty, uncertainty in rows:
                checksum = checksums.checksum_of(self._named[name])
                write([name], [f"{novelty:.3f}", f"{uncertainty:.3f}", checksum])
