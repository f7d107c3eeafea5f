"""LabelMe: a JSON file per image, with its shapes and its flags.

Shapes give the upright box around them, and polygons of one label and `group_id` give one box.
Without any box, each point is an object. Lines are left out. The domain is a flag `domain:NAME`,
else the image's folder, and folders give the split. Without marks, the flag that is set is the
class. `imageData` stands in for a missing image.
"""

import base64
import math
import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io import layout
from dg_keras.data.readers import parsing
from dg_keras.data.readers.annotation_files import AnnotatedPath, DatasetBuilder, ImagePairing
from dg_keras.data.readers.parsing import LabelledBox, Record
from dg_keras.errors import UserError, unknown

# Any of these may lie behind the image's own bytes, or behind a long outline.
_KEYS = re.compile(
    r'"(shapes|flags|imagePath|shape_type)"\s*:|"(imageData)"\s*:\s*"[^"]{999}', re.I
)
_WITH_AREA = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle")
_OF_ANYLABELING = ("rotation", "quadrilateral", "cuboid")
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NO_AREA = "a point or line"
_NO_CLASSES = ("__ignore__", "_background_")


def owns(file: Path) -> bool:
    start = parsing.json_start(file)
    keys = {(match[1] or match[2]).lower() for match in _KEYS.finditer(start)}
    return start.startswith("{") and ("imagedata" in keys or ("shapes" in keys and len(keys) > 1))


def read(given: AnnotatedPath) -> DomainDataset:
    pairing = ImagePairing(given)
    return pairing.read(".json", partial(_read_file, given.root, pairing))


def _read_file(root: Path, pairing: ImagePairing, file: Path, builder: DatasetBuilder) -> None:
    content = parsing.load_json(file, dict)  # The keys of `flags` are classes, whose case stays.
    content = parsing.lower_keys(content) if isinstance(content, dict) else {}
    records = map(parsing.lower_keys, parsing.json_records(content, "shapes"))
    numbered = parsing.numbered(f"{file}, shape", records)
    image = pairing.claim(file, str(content.get("imagepath") or ""))
    shapes = parsing.parse_all(_shape, numbered, builder.problems)

    corners: dict[tuple[str, object], list[list[float]]] = defaultdict(list)
    skipped, dots = [], []
    for number, ((label, box), group) in enumerate(shapes):
        if len(box) == 2:
            dots.append((label, box))
        elif box:
            corners[label, group or number] += [box[:2], box[2:]]
        elif label not in _NO_CLASSES:
            skipped.append((label, _NO_AREA))
    objects = [(label, parsing.box_around(points)) for (label, _), points in corners.items()]

    flags = content["flags"] if isinstance(content.get("flags"), dict) else {}
    tags = [flag for flag, on in flags.items() if parsing.is_true(on) and flag not in _NO_CLASSES]
    fields = parsing.tag_fields(tags)
    name = layout.relative_name(image, root)
    folders = name.split("/")[:-1]
    domain = fields.get("domain") or layout.domain_of(folders, root.name)
    try:
        embedded = "" if os.path.exists(image) else str(content.get("imagedata") or "")  # noqa: PTH110
        source = base64.b64decode(embedded) or image
    except ValueError:
        raise UserError("its image is missing, and 'imageData' is damaged") from None
    split = layout.split_of(folders)
    example = Example(name, domain, source, split=split, origin=str(file), fields=fields)
    size = content.get("imagewidth"), content.get("imageheight")
    builder.add(
        example,
        objects,
        tags=tags,
        points=dots or None,
        point_kind=_NO_AREA,
        skipped=skipped,
        size=size,
    )


def _shape(shape: Record) -> tuple[LabelledBox, str]:
    """Parse a shape's class, its box or point, and its group, whose polygons make one object."""
    kind = str(shape.get("shape_type") or "polygon").strip().lower()
    label = parsing.json_text(shape, "label")
    if kind == "point" and label not in _NO_CLASSES:
        return (label, parsing.points_of(shape.get("points"), fewest=1)[0]), ""
    if label in _NO_CLASSES or kind in _WITHOUT_AREA:
        return (label, []), ""
    if kind not in _WITH_AREA + _OF_ANYLABELING:
        raise unknown("shape_type", kind, _WITH_AREA + _OF_ANYLABELING + _WITHOUT_AREA)
    points = parsing.points_of(shape.get("points"))
    if kind == "circle":
        (x, y), radius = points[0], math.dist(points[0], points[1])
        return (label, parsing.box_around_ellipse(x, y, radius, radius, 0)), ""
    is_part = kind == "polygon" and shape.get("group_id") is not None
    return (label, parsing.box_around(points)), str(shape["group_id"]) if is_part else ""
