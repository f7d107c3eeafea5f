"""CVAT for images 1.1: one XML file for a job, a task or a project.

Turned boxes, polygons, ellipses and masks give the upright box around them. Without any of those,
each of the points of a `<points>` is an object. Other shapes are left out.

The domain is an attribute `domain`, else a subset that is no split, else the image's folder.
The split is the subset. The fields are `task`, `subset`, `tags`, the attributes of tags, and those
on which the boxes agree. Without marks, an image's tag is its class.
"""

import re
from itertools import chain
from pathlib import Path
from xml.etree.ElementTree import Element

from dg_keras.data.dataset import Example
from dg_keras.data.io import layout, limits, text_files, walking
from dg_keras.data.readers import parsing
from dg_keras.data.readers.annotation_files import AnnotationFile, DatasetBuilder
from dg_keras.data.readers.parsing import LabelledBox, LabelledPoint
from dg_keras.errors import UserError

_ROOT_TAG = re.compile(r"<(\w+:)?annotations[\s>]", re.I)
_FIRST_CHILD = re.compile(r"<(\w+:)?(version|meta|image|track)[\s>]", re.I)
_WITH_AREA = ("box", "polygon", "ellipse", "mask")


def owns(file: Path) -> bool:
    start = text_files.peek_text(file) if file.suffix.lower() == ".xml" else ""
    return bool(_ROOT_TAG.search(start) and _FIRST_CHILD.search(start))


def read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    document = parsing.load_xml(file.path, limits.MAX_ANNOTATION_BYTES)
    if document.find("track") is not None:
        raise UserError(f'{file.path} holds video tracks. Export it as "CVAT for images 1.1".')
    tasks = {task.findtext("id"): task for task in document.iterfind("meta//task")}
    only_task = next(iter(tasks.values())) if len(tasks) == 1 else document.find("meta/job")
    base, default_domain = layout.root_of(file.path.parent), file.domain or file.given.root.name
    finders: dict[str, walking.ImageFinder] = {}
    for origin, image in parsing.numbered(f"{file.path}, image", document.iterfind("image")):
        with parsing.reporting(origin, builder.problems):
            if not (name := layout.image_name(image.get("name", ""))):
                raise UserError("'name' is missing or empty")
            fields = _fields(image, tasks.get(image.get("task_id"), only_task))
            subset = fields.get("subset", "")
            if subset not in finders:  # A project keeps each subset's images apart.
                own = [base / "images" / subset, base / "images" / "default"]
                finders[subset] = walking.ImageFinder([*own, base, base / "images"])
            source = finders[subset].find(name)
            shapes = parsing.numbered(f"{origin}, shape", (s for s in image if s.tag in _WITH_AREA))
            limits.require_box_count(len(shapes))
            objects = parsing.parse_all(_labelled_box, shapes, builder.problems)
            folders = [*name.split("/")[:-1], "" if subset == "default" else subset]
            domain = fields.get("domain") or layout.domain_of(folders, default_domain)
            split = layout.split_of(folders) or file.split
            example = Example(name, domain, source, split=split, origin=origin, fields=fields)
            skipped = [
                (shape.get("label", "").strip(), f"<{shape.tag}>")
                for shape in image
                if shape.tag not in (*_WITH_AREA, "tag", "points")
            ]
            dots = parsing.numbered(f"{origin}, points", image.iterfind("points"))
            points = list(chain(*parsing.parse_all(_labelled_points, dots, builder.problems)))
            size = image.get("width"), image.get("height")
            # Beside a plain tag, one with attributes is no class.
            tags = [tag for tag in image.iterfind("tag") if len(tag) == 0] or image.findall("tag")
            classes = [tag.get("label", "") for tag in tags]
            builder.add(
                example,
                objects,
                tags=classes,
                points=points or None,
                point_kind="<points>",
                skipped=skipped,
                size=size,
            )


def _fields(image: Element, task: Element | None) -> dict[str, str]:
    """Gather an image's fields. A tag outranks the boxes' attributes, and both the task's."""
    own = {"subset": image.get("subset", "")}
    if task is not None:
        own["subset"] = own["subset"] or task.findtext("subset", "")
        own["task"] = task.findtext("name", "")
    of_tags: list[tuple[str, str]] = []
    of_shapes: list[tuple[str, str]] = []
    for part in image:
        pairs = of_tags if part.tag == "tag" else of_shapes
        pairs += [(each.get("name", ""), each.text or "") for each in part.iterfind("attribute")]
    fields = parsing.joined_fields(own.items()) | parsing.agreed_fields(of_shapes)
    fields |= parsing.tag_fields([tag.get("label", "") for tag in image.iterfind("tag")])
    return fields | parsing.joined_fields(of_tags)


def _labelled_box(shape: Element) -> LabelledBox:
    def numbers(*names: str) -> list[float]:
        return [parsing.number_of(shape.get(name), repr(name)) for name in names]

    label = _label(shape)
    degrees = numbers("rotation")[0] if shape.get("rotation") else 0
    if shape.tag == "box":
        return label, parsing.box_around_turned(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "mask":
        return label, parsing.box_from_size(numbers("left", "top", "width", "height"))
    if shape.tag == "ellipse":
        x, y, a, b = numbers("cx", "cy", "rx", "ry")
        return label, parsing.box_around_ellipse(x, y, a, b, degrees)
    return label, parsing.box_around(_points(shape))


def _labelled_points(shape: Element) -> list[LabelledPoint]:
    return [(_label(shape), point) for point in _points(shape)]


def _label(shape: Element) -> str:
    if not (label := shape.get("label", "").strip()):
        raise UserError("'label' is missing or empty")
    return label


def _points(shape: Element) -> list[list[float]]:
    pairs = [point.split(",") for point in shape.get("points", "").strip("; ").split(";")]
    if any(len(pair) != 2 for pair in pairs):
        raise UserError("'points' must be x,y;x,y;...")
    return [[parsing.number_of(value, "'points'") for value in pair] for pair in pairs]
