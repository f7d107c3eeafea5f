"""CVAT for images 1.1: one XML file for a job, a task or a project."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.io import layout, limits, text_files
from dg_keras.data.io import layout as naming
from dg_keras.data.io.walking import ImageFinder
from dg_keras.data.readers import fields, parsing, xml_files
from dg_keras.data.readers.annotation_files import AnnotationFile, read_each
from dg_keras.data.readers.findings import Findings, Labelled
from dg_keras.errors import UserError

_ROOT_TAG = re.compile(r"<(\w+:)?annotations[\s>]", re.I)
_FIRST_CHILD = re.compile(r"<(\w+:)?(version|meta|image|track)[\s>]", re.I)
_WITH_EXTENT = ("box", "polygon", "ellipse", "mask")


def owns(file: Path) -> bool:
    if file.suffix.lower() != ".xml":
        return False
    start = text_files.peek_text(file)
    return bool(_ROOT_TAG.search(start) and _FIRST_CHILD.search(start))


def read(path: Path, files: Sequence[Path]) -> DomainDataset:
    return read_each(path, files, list(filter(owns, files)), _read_file, may_overlap=True)


def _read_file(source: AnnotationFile, found: Findings) -> None:
    file, problems = source.path, found.problems
    document = _parse(file)
    tasks = {task.findtext("id"): task for task in document.iterfind("meta//task")}
    only = next(iter(tasks.values())) if len(tasks) == 1 else document.find("meta/job")
    base = layout.root_of(file.parent)
    finders: dict[str, ImageFinder] = {}
    for index, image in enumerate(document.iterfind("image"), start=1):
        origin = f"{file}, image {index}"
        with parsing.reporting(origin, problems):
            if not (name := naming.image_name(image.get("name", ""))):
                raise UserError("'name' is missing or empty")
            described = _fields(image, tasks.get(image.get("task_id"), only))
            subset = described.get("subset", "")
            if subset not in finders:  # A project keeps each subset's images apart.
                roots = [base / "images" / subset, base / "images" / "default"]
                finders[subset] = ImageFinder([*roots, base, base / "images"])
            picture = finders[subset].find(name)
            if (objects := _objects(image, origin, problems)) is None:
                continue
            folders = [*name.split("/")[:-1], "" if subset == "default" else subset]
            domain = layout.domain_of(folders, source.domain or source.root.name)
            example = Example(
                name,
                described.get("domain") or domain,
                picture,
                split=layout.split_of(folders) or source.split,
                origin=origin,
                fields=described,
            )
            skipped = [
                (shape.get("label", "").strip(), f"<{shape.tag}>")
                for shape in image
                if shape.tag not in (*_WITH_EXTENT, "tag")
            ]
            size = image.get("width"), image.get("height")
            found.add(example, objects, tags=_class_tags(image), skipped=skipped, size=size)


def _parse(file: Path) -> Element:
    try:
        document = xml_files.parse(file, limits.MAX_ANNOTATION_BYTES)
    except UserError as error:
        raise UserError(f"{file}: {error}.") from None
    if document.find("track") is not None:
        raise UserError(f'{file} holds tracks of a video. Export it as "CVAT for images 1.1".')
    return document


def _fields(image: Element, task: Element | None) -> dict[str, str]:
    """A tag outranks the boxes' attributes, and both outrank the task's."""
    own = [("subset", image.get("subset", ""))]
    if task is not None:
        own = [("subset", own[0][1] or task.findtext("subset", ""))]
        own.append(("task", task.findtext("name", "")))
    tags = image.findall("tag")
    shapes = [shape for shape in image if shape.tag != "tag"]
    return (
        fields.gathered(own)
        | fields.agreed(_attributes(shapes))
        | fields.of_tags(tag.get("label", "") for tag in tags)
        | fields.gathered(_attributes(tags))
    )


def _class_tags(image: Element) -> list[str]:
    """Beside a plain tag, one with attributes only carries fields."""
    tags = image.findall("tag")
    return [tag.get("label", "") for tag in [tag for tag in tags if not len(tag)] or tags]


def _attributes(elements: Sequence[Element]) -> Iterator[tuple[str, str]]:
    for element in elements:
        for attribute in element.iterfind("attribute"):
            yield attribute.get("name", ""), attribute.text or ""


def _objects(image: Element, origin: str, problems: list[Problem]) -> list[Labelled] | None:
    """The labelled boxes, or None if any is malformed."""
    shapes = [shape for shape in image if shape.tag in _WITH_EXTENT]
    limits.require_box_count(len(shapes))
    objects = []
    for number, shape in enumerate(shapes, start=1):
        with parsing.reporting(f"{origin}, shape {number}", problems):
            if not (label := shape.get("label", "").strip()):
                raise UserError("'label' is missing or empty")
            objects.append((label, _corners(shape)))
    return objects if len(objects) == len(shapes) else None


def _corners(shape: Element) -> list[float]:
    """The smallest upright box around the shape."""

    def numbers(*names: str) -> list[float]:
        return [parsing.number_of(shape.get(name), repr(name)) for name in names]

    degrees = numbers("rotation")[0] if shape.get("rotation") else 0
    if shape.tag == "box":
        return parsing.around_turned(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "mask":
        return parsing.corners_from_size(numbers("left", "top", "width", "height"))
    if shape.tag == "ellipse":
        x, y, a, b = numbers("cx", "cy", "rx", "ry")
        return parsing.around_ellipse(x, y, a, b, degrees)
    points = [point.split(",") for point in shape.get("points", "").strip("; ").split(";")]
    if any(len(point) != 2 for point in points):
        raise UserError("'points' must be x,y;x,y;...")
    return parsing.around([parsing.number_of(v, "'points'") for point in points for v in point])
