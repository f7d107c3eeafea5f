"""A mosaic is assessed as a site of many images: its patches, which share no object."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageDraw

from dg_keras import files, outputs
from dg_keras.data.io import images
from dg_keras.errors import UserError, counted
from dg_keras.field.assessment_files import AssessmentFiles
from dg_keras.field.checked import Findings
from dg_keras.geo.geojson_output import geojson_file
from dg_keras.geo.mosaic import Mosaic, Patch, Refused
from dg_keras.inference.gallery import path_inside
from dg_keras.inference.given_images import DRAWN_MARK, DRAWN_SUFFIX, GivenImages
from dg_keras.tasks.drawing import TRUE_COLOUR

log = logging.getLogger(__name__)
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
            named[name] = Refused(source.path, str(error))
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
    scales = np.tile(patch.mosaic.outlook.span / np.array(windows.spans), 2)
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
