"""The folder that `assess` writes: its page, its lists of images, and a mosaic's pictures and map.

Nothing in it that a person has worked on is replaced.
"""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageDraw

from dg_keras import files, outputs
from dg_keras.assess.hand_check import CheckResult
from dg_keras.assess.sheet import CHECKSUM, NAME, checksum_of, compare_record, holds_work
from dg_keras.assess.verdict import Assessment
from dg_keras.config.private_paths import bare, without_folders
from dg_keras.data.dataset import Example
from dg_keras.data.io import images
from dg_keras.data.io.text_files import csv_rows
from dg_keras.errors import UserError
from dg_keras.geo.map_files import geojson_file
from dg_keras.geo.mosaic import Patch
from dg_keras.metrics.scoring import weakest_first
from dg_keras.pages.drawing import DRAWN_MARK, DRAWN_SUFFIX, TRUE_COLOUR
from dg_keras.pages.gallery import path_inside
from dg_keras.pages.rendering import data_url, rendered
from dg_keras.predict.reference import REASON_WORDS, round_robin

log = logging.getLogger(__name__)
FEWEST_UNCHANGED = 0.2
"""The share of an earlier sample that must still be here, if it was of this site."""
MOST_SHOWN, FEWEST_SHOWN = 12, 3
PICTURE_SIDE, NEIGHBOUR_SIDE = 320, 200
NeighbourFinder = Callable[[Sequence[str]], Mapping[str, Sequence[Example]]]
"""Gives, by the name of each of some images, the training images that are nearest to it."""


class OutputFolder:
    """The `--out` of one site, whose images' sources are `named`."""

    def __init__(self, path: Path, named: Mapping[str, Any]) -> None:
        self.path, self._named = path, named
        self.patches = {name: source for name, source in named.items() if isinstance(source, Patch)}
        self._sampled_before = compare_record(path, named)

    @contextmanager
    def claimed(self, inputs: Sequence[Path], made_from: Sequence[str]) -> Iterator[None]:
        """Keep the folder for this site, or raise `UserError`."""
        results = [self.path / name for name in ("assessment.html", "images.csv", "estimates.csv")]
        if self.patches:
            results.append(self.path / "patches.geojson")
        sampled = self._sampled_before
        # Without receipts, nothing shows whether someone has changed the files.
        lacks_receipts = bool(sampled) and not any(map(outputs.is_ours, results))
        # Many may be missing for a good reason, such as having been copies.
        is_other_site = sum(sampled.values()) < FEWEST_UNCHANGED * len(sampled)
        if is_other_site and (lacks_receipts or holds_work(self.path / "to_check.csv")):
            raise UserError(
                f"The sample in {self.path} was drawn from other images, so that folder seems to "
                "be another site's. Give each site its own --out."
            )
        rule: dict[str, Any] = {"inputs": inputs, "made_from": made_from}
        with outputs.claimed(results, set_aside=lacks_receipts, **rule):
            # Another command may just have ended.
            outputs.require_replaceable(results, set_aside=lacks_receipts, **rule)
            yield

    def write_lists(
        self, assessment: Assessment, check: CheckResult, column: str, to_label: np.ndarray
    ) -> None:
        """Write all but the page, and name each file in `assessment.files`.

        `column` is that of the model's answers, and `to_label` are rows of the survey's sample.
        """
        table, wanted = self.path / "images.csv", self.path / "to_label.csv"
        with csv_rows(table, [NAME, column, "novelty", "unfamiliar", "reasons"]) as write:
            for image in assessment.each_image():
                novelty = "" if math.isnan(image.novelty) else f"{image.novelty:.3f}"
                numbers = novelty, int(image.unfamiliar), "; ".join(image.reasons)
                write([image.image_name, str(image.answer)], numbers)
        if wanted.exists() and not outputs.is_ours(wanted):
            log.warning("Warning: %s may have been added to, so it is kept.", wanted)
        else:
            survey, header = assessment.survey, [NAME, "novelty", "uncertainty", CHECKSUM]
            with outputs.claimed([wanted]), csv_rows(wanted, header) as write:
                for name, row in zip(assessment.to_label, to_label, strict=True):
                    scores = survey.novelty[survey.sampled[row]], survey.uncertainty[row]
                    write([name], [*(f"{n:.3f}" for n in scores), checksum_of(self._named[name])])
        assessment.files = {
            "page": self.path / "assessment.html",
            "table of images": table,
            **check.files,
            "list to label": wanted,
        }
        if self.patches:
            self._write_patches(assessment, check)
        if any(patch.mosaic.ground for patch in self.patches.values()):
            self._write_map(assessment)

    def _write_patches(self, assessment: Assessment, check: CheckResult) -> None:
        """Write as pictures the patches that a person is to count or to box."""
        to_check, to_label = self.path / "to_check", self.path / "to_label"
        for name in self.patches.keys() & check.listed:
            path = path_inside(to_check, name + DRAWN_SUFFIX)
            # People mark what they have counted, so a picture stays for as long as it is true.
            if not (path.exists() and self._sampled_before.get(name)):
                with outputs.claimed([path], set_aside=True):
                    _write_framed(self.patches[name], path)
        for name in self.patches.keys() & assessment.to_label:
            path, encoded = path_inside(to_label, name), images.contents(self.patches[name])
            if not path.exists():
                with files.atomic(path) as staged:
                    staged.write_bytes(encoded)
            elif path.read_bytes() != encoded:
                log.warning(
                    "Warning: %s shows other pixels. It may have boxes, so it is kept.", path
                )
        check.requests.append(
            f"The patches' pictures are in {to_check} and {to_label}. In the first, count the "
            "objects whose centre is inside the blue frame. In the second, box every object."
        )
        assessment.files |= {"pictures to check": to_check, "pictures to label": to_label}

    def _write_map(self, assessment: Assessment) -> None:
        path = assessment.files["map of the patches"] = self.path / "patches.geojson"
        with geojson_file(path) as write:
            for image in assessment.each_image():
                patch = self.patches.get(image.image_name)
                if patch and patch.mosaic.ground:
                    properties = {
                        "image_name": image.image_name,
                        "count": image.answer,
                        "area_m2": round(patch.area or 0, 6),
                        "novelty": None if math.isnan(image.novelty) else round(image.novelty, 3),
                        "unfamiliar": int(image.unfamiliar),
                        "reasons": "; ".join(image.reasons),
                    }
                    cell = patch.mosaic.windows.cell(*patch.place)
                    write(patch.mosaic.ground, np.array([cell]), [properties])

    def write_page(
        self,
        assessment: Assessment,
        table: list[list[str]],
        run: Path,
        site: Any,
        find_neighbours: NeighbourFinder | None,
    ) -> None:
        """Write one HTML page, with no script and no request. `site` is the images as given.

        It gets sent around, so it names no folder, and shows training images only if asked.
        """
        shown = [assessment.image(at) for at in _most_unfamiliar(assessment)]
        names = [image.image_name for image in shown]
        nearest = find_neighbours(names) if find_neighbours else {}
        page = rendered(
            "assessment.html",
            assessment=assessment,
            table=table,
            private=without_folders,
            run=bare(run),
            site=bare(os.fspath(site))
            if isinstance(site, str | os.PathLike)
            else "the images given",
            reasons={REASON_WORDS[reason]: count for reason, count in assessment.reasons.items()},
            classes=weakest_first(assessment.class_scores),
            shown=shown,
            pictures={name: _embedded(self._named[name], PICTURE_SIDE) for name in names},
            neighbours={
                name: [(example, _embedded(example.source, NEIGHBOUR_SIDE)) for example in examples]
                for name, examples in nearest.items()
            },
        )
        files.write_text(assessment.files["page"], page)


def _most_unfamiliar(assessment: Assessment) -> list[int]:
    """Choose the images to show: the worst of each fault first, so a common one hides no other."""
    survey = assessment.survey
    by_novelty = np.argsort(-survey.novelty, kind="stable")
    judged = by_novelty[np.isfinite(survey.novelty[by_novelty])]
    flagged = by_novelty[survey.reasons[by_novelty] > 0]
    shown = round_robin(survey.reasons, flagged)[:MOST_SHOWN]
    return (shown if len(shown) else judged[:FEWEST_SHOWN]).tolist()


def _embedded(source: Any, side: int) -> str | None:
    if not isinstance(source, np.ndarray):
        with suppress(UserError):  # It may have gone since it was read.
            return data_url(images.picture(source, side), quality=80)
    return None


def _write_framed(patch: Patch, path: Path) -> None:
    """Draw a frame around the part of a patch whose objects count."""
    picture, windows = patch.picture(), patch.mosaic.windows
    rows, columns = windows.cell_within(*patch.place)
    scales = np.tile(patch.mosaic.window_size.span / np.array(windows.spans), 2)
    frame = scales * (columns.start, rows.start, columns.stop, rows.stop)
    ImageDraw.Draw(picture).rectangle(frame.tolist(), outline=TRUE_COLOUR)
    with files.atomic(path) as staged:
        picture.save(staged, quality=95, subsampling=0, comment=DRAWN_MARK)
