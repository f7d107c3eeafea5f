"""LabelMe: a JSON file per image, with its shapes and its flags."""

import base64
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io import layout, walking
from dg_keras.data.readers import fields, parsing, unlabelled
from dg_keras.data.readers import parsing as json_files
from dg_keras.data.readers.findings import Findings, Labelled, Skipped
from dg_keras.data.readers.pairing import Pictures
from dg_keras.data.readers.parsing import Record
from dg_keras.errors import UserError, unknown

# Any of these may lie behind the image's own bytes, or behind a long outline.
_KEYS = re.compile(
    r'"(shapes|flags|imagePath|shape_type)"\s*:|"(imageData)"\s*:\s*"[^"]{999}', re.I
)
_WITH_AREA = (
    *("rectangle", "polygon", "circle", "mask", "oriented_rectangle"),
    *("rotation", "quadrilateral", "cuboid"),  # X-AnyLabeling's
)
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NO_CLASSES = ("__ignore__", "_background_")


def owns(file: Path) -> bool:
    start = json_files.json_start(file)
    keys = {(match[1] or match[2]).lower() for match in _KEYS.finditer(start)}
    return start.startswith("{") and ("imagedata" in keys or ("shapes" in keys and len(keys) > 1))


def read(path: Path, files: Sequence[Path]) -> DomainDataset:
    if not path.is_dir():
        raise UserError(f"{path} describes one image. Give the data set's folder.")
    root = layout.root_of(path)
    pictures = Pictures(root, files if root == path else walking.all_files(root))
    found = Findings()
    for file in files:
        # A damaged file shows by its name that it is meant for an image.
        if file.suffix.lower() == ".json" and (pictures.named(file, file.stem) or owns(file)):
            with parsing.reporting(str(file), found.problems):
                _read_file(file, root, pictures, found)
    found.problems += unlabelled.left_out(
        pictures.unclaimed(), found.examples, "a readable JSON file"
    )
    return found.dataset(root.name)


def _read_file(file: Path, root: Path, pictures: Pictures, found: Findings) -> None:
    content = json_files.load_json(file, dict)  # The keys of `flags` are classes, whose case stays.
    content = json_files.lower_keys(content) if isinstance(content, dict) else {}
    shapes = [json_files.lower_keys(shape) for shape in json_files.json_records(content, "shapes")]
    image = pictures.claim(file, str(content.get("imagepath") or ""))
    size = content.get("imagewidth"), content.get("imageheight")
    before = len(found.problems)
    objects, skipped = _objects(shapes, file, found)
    if len(found.problems) > before:
        return
    flags = content.get("flags") if isinstance(content.get("flags"), dict) else {}
    tags = [flag for flag, on in (flags or {}).items() if str(on).lower() in ("true", "1")]
    tags = [tag for tag in tags if tag not in _NO_CLASSES]
    described = fields.of_tags(tags)
    name = layout.relative_name(image, root)
    folders = name.split("/")[:-1]
    example = Example(
        name,
        described.get("domain") or layout.domain_of(folders, root.name),
        image if os.path.exists(image) else _embedded(content) or image,  # noqa: PTH110
        split=layout.split_of(folders),
        origin=str(file),
        fields=described,
    )
    found.add(example, objects, tags=tags, skipped=skipped, size=size)


def _objects(
    shapes: list[Record], file: Path, found: Findings
) -> tuple[list[Labelled], list[Skipped]]:
    skipped = []
    outlines: dict[tuple[str, object], list[float]] = defaultdict(list)
    for number, shape in enumerate(shapes, start=1):
        with parsing.reporting(f"{file}, shape {number}", found.problems):
            kind = str(shape.get("shape_type") or "polygon").strip().lower()
            if (label := json_files.json_text(shape, "label")) in _NO_CLASSES:
                continue
            if kind in _WITHOUT_AREA:
                skipped.append((label, "a point or line"))
                continue
            if kind not in _WITH_AREA:
                raise unknown("shape_type", kind, _WITH_AREA + _WITHOUT_AREA)
            points = parsing.points_of(shape.get("points"))
            if kind == "circle":
                radius = math.dist(points[0], points[1])
                corners = parsing.around_ellipse(*points[0], radius, radius, 0)
            else:
                corners = parsing.around([value for point in points for value in point])
            # Polygons of one group are the visible parts of one object.
            in_parts = kind == "polygon" and shape.get("group_id") not in (None, "")
            outlines[label, str(shape["group_id"]) if in_parts else number] += corners
    return [(label, parsing.around(corners)) for (label, _), corners in outlines.items()], skipped


def _embedded(content: Record) -> bytes:
    try:
        return base64.b64decode(str(content.get("imagedata") or ""))
    except ValueError:
        raise UserError("its image is missing, and 'imageData' is damaged") from None
