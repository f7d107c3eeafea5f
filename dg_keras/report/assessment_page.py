"""An assessment as one HTML page, with no script and no request. Needs no TensorFlow."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.dataset import Example
from dg_keras.data.io import images
from dg_keras.errors import UserError
from dg_keras.field.assessment import AssessedImage, Assessment
from dg_keras.inference.familiarity.plain_checks import WORDS
from dg_keras.inference.familiarity.reference import in_turn
from dg_keras.inference.given_images import GivenImages
from dg_keras.metrics.classes import weakest_first
from dg_keras.report.page import rendered
from dg_keras.report.pictures import address_of
from dg_keras.settings.private_paths import bare, without_folders

MOST_SHOWN, FEWEST_SHOWN = 12, 3
MOST_BROKEN_SHOWN = 20
PICTURE_SIDE, NEIGHBOUR_SIDE = 320, 200
NEIGHBOURS = 2
NearestTo = Callable[[GivenImages, int], Mapping[str, Sequence[Example]]]
"""By the name of each image given, so many of the training images that are nearest to it."""


class Neighbour(NamedTuple):
    caption: str
    address: str


class Pairing(NamedTuple):
    image: AssessedImage
    address: str | None
    neighbours: list[Neighbour]


def assessment_page(
    assessment: Assessment, given: GivenImages, run: Path, site: Any, nearest_to: NearestTo | None
) -> str:
    """The page gets sent around, so it names no folder, and shows training images only if asked.

    `site` is what the user gave as the images.
    """
    shown = [assessment.image(at) for at in _most_unfamiliar(assessment)]
    names = {image.image_name for image in shown}
    named = {name: source for name, source in given.named.items() if name in names}
    few = replace(given, named=named, inputs=list(named.values()), warnings=[])
    nearest = nearest_to(few, NEIGHBOURS) if nearest_to else {}
    return rendered(
        "assessment.html",
        assessment=assessment,
        private=without_folders,
        run=bare(run),
        site=bare(os.fspath(site)) if isinstance(site, str | os.PathLike) else "the images given",
        reasons={WORDS[reason]: count for reason, count in assessment.reasons.items()},
        classes=weakest_first(assessment.by_class),
        pairings=[
            Pairing(
                image,
                _address(named[image.image_name], PICTURE_SIDE),
                _neighbours(nearest.get(image.image_name, ())),
            )
            for image in shown
        ],
        shows_training=bool(nearest),
        broken=assessment["broken"][:MOST_BROKEN_SHOWN],
    )


def _most_unfamiliar(assessment: Assessment) -> list[int]:
    """The worst of each kind of fault first, so that a common one hides no other."""
    survey = assessment.survey
    by_novelty = np.argsort(-survey.novelty, kind="stable")
    judged = by_novelty[np.isfinite(survey.novelty[by_novelty])]
    flagged = by_novelty[survey.reasons[by_novelty] > 0]
    shown = in_turn(survey.reasons, flagged)[:MOST_SHOWN]
    return (shown if len(shown) else judged[:FEWEST_SHOWN]).tolist()


def _neighbours(examples: Sequence[Example]) -> list[Neighbour]:
    return [
        Neighbour(", ".join(filter(None, (example.label, example.domain))), address)
        for example in examples
        if (address := _address(example.source, NEIGHBOUR_SIDE))
    ]


def _address(source: Any, side: int) -> str | None:
    if not isinstance(source, np.ndarray):
        with suppress(UserError):  # It may have gone since it was read.
            images.picture(source, side).save(encoded := io.BytesIO(), "JPEG", quality=80)
            return address_of(encoded.getvalue())
    return None
