"""The folder that `assess` writes. Nothing in it that a person has worked on is replaced."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageDraw

from dg_keras import files, outputs
from dg_keras.assess import sheet
from dg_keras.assess.hand_check import Findings
from dg_keras.assess.sheet import NAME, holds_work
from dg_keras.data.io import images
from dg_keras.data.io.text_files import csv_rows
from dg_keras.errors import UserError, counted
from dg_keras.geo.map_files import geojson_file
from dg_keras.geo.mosaic import Mosaic, Patch, UnusableMosaic
from dg_keras.pages.drawing import DRAWN_MARK, DRAWN_SUFFIX, TRUE_COLOUR
from dg_keras.pages.gallery import path_inside
from dg_keras.predict.given_images import GivenImages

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
        sampled = sheet.as_recorded(self.folder, self._named)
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
        header = NAME, "novelty", "uncertainty", sheet.CHECKSUM
        with outputs.claimed([self.to_label]), csv_rows(self.to_label, header) as write:
            for name, novelty, uncertainty in rows:
                checksum = sheet.checksum_of(self._named[name])
                write([name], [f"{novelty:.3f}", f"{uncertainty:.3f}", checksum])


# SEAM A mosaic is assessed as a site of many images: its patches, which share no object.


MOST_NAMED = 3


def in_patches(given: GivenImages) -> GivenImages:
    """Each mosaic gives way to its patches."""
    if not any(isinstance(source, Mosaic) for source in given.named.values()):
        return given
    named: dict[str, Any] = {}
    for name, source in given.named.items():
        try:
            named |= source.patches(name) if isinstance(source, Mosaic) else {name: source}
        except UserError as error:
            named[name] = UnusableMosaic(source.path, str(error))
    return replace(given, named=named, inputs=list(named.values()))


def patches_among(named: Mapping[str, Any]) -> dict[str, Patch]:
    return {name: source for name, source in named.items() if isinstance(source, Patch)}


def described(named: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The `mosaics` of an assessment's JSON."""
    counts = Counter((patch.mosaic_name, patch.mosaic) for patch in patches_among(named).values())
    return [
        {"image_name": name, "patches": count, "scale": each.scale, "pixel_size": each.pixel_size}
        for (name, each), count in counts.items()
    ]


def in_words(entries: Mapping[str, Any]) -> list[str]:
    sentences = [
        f"{each['image_name']} is read at scale {each['scale']:.3g}, as "
        f"{counted(each['patches'], 'patch', 'patches')}. Each counts as an image here."
        for each in entries["mosaics"][:MOST_NAMED]
    ]
    if unjudged := entries["images"] - entries["judged"]:
        sentences.append(
            f"Counted, but with too little data to judge as familiar or not: {unjudged:,}."
        )
    return sentences


def write_files(
    out: AssessmentFiles,
    named: Mapping[str, Any],
    found: Findings,
    assessed: Iterable[Any],
    to_label: Sequence[str],
) -> dict[str, Path]:
    """The patches that a person is to look at, as pictures; and all of them on a map."""
    patches = patches_among(named)
    to_check_in, to_label_in = out.to_check.with_suffix(""), out.to_label.with_suffix("")
    for name in patches.keys() & found.listed:
        path = path_inside(to_check_in, name + DRAWN_SUFFIX)
        # People mark what they have counted, so a picture stays for as long as it is true.
        if not (path.exists() and name in out.unchanged):
            with outputs.claimed([path], set_aside=True):
                _write_marked(patches[name], path)
    for name in patches.keys() & to_label:
        path, encoded = path_inside(to_label_in, name), images.contents(patches[name])
        if not path.exists():
            with files.atomic(path) as staged:
                staged.write_bytes(encoded)
        elif path.read_bytes() != encoded:
            log.warning("Warning: %s shows other pixels. It may have boxes, so it is kept.", path)
    found.requests.append(
        f"The patches' pictures are in {to_check_in} and {to_label_in}. In the first, count the "
        "objects whose centre is inside the blue frame. In the second, box every object."
    )
    written = {"pictures to check": to_check_in, "pictures to label": to_label_in}
    if any(patch.mosaic.ground for patch in patches.values()):
        _write_map(out.patches, patches, assessed)
        written["map of the patches"] = out.patches
    return written


def _write_marked(patch: Patch, path: Path) -> None:
    picture, windows = patch.picture(), patch.mosaic.windows
    rows, columns = windows.cell_within(*patch.place)
    scales = np.tile(patch.mosaic.window_size.span / np.array(windows.spans), 2)
    frame = scales * (columns.start, rows.start, columns.stop, rows.stop)
    ImageDraw.Draw(picture).rectangle(frame.tolist(), outline=TRUE_COLOUR)
    with files.atomic(path) as staged:
        picture.save(staged, quality=95, subsampling=0, comment=DRAWN_MARK)


def _write_map(path: Path, patches: Mapping[str, Patch], assessed: Iterable[Any]) -> None:
    with geojson_file(path) as write:
        for image in assessed:
            if (patch := patches.get(image.image_name)) and (ground := patch.mosaic.ground):
                properties = {
                    "image_name": image.image_name,
                    "count": image.answer,
                    "area_m2": round(patch.area or 0, 6),
                    "novelty": None if math.isnan(image.novelty) else round(image.novelty, 3),
                    "unfamiliar": int(image.unfamiliar),
                    "reasons": "; ".join(image.reasons),
                }
                write(ground, np.array([patch.mosaic.windows.cell(*patch.place)]), [properties])
