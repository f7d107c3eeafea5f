"""Pascal VOC: an XML file per image, beside it or in a parallel folder such as `Annotations`.

The domain is a `<domain>` element, else the image's folder. Splits come from lists, as in
`ImageSets/Main`, else from folders. Elements outside the objects are fields. Without boxes, the
class is an object's name, a `<tag>`, or given by `ImageSets/Main/CLASS_SPLIT.txt`.

Coordinates are taken as written, since a file does not say whether it counts from 1, as the
original VOC does. `difficult` objects are kept, though VOC's own evaluation ignores them.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from xml.etree.ElementTree import Element

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.io import layout, limits, text_files
from dg_keras.data.readers import annotation_files, parsing
from dg_keras.data.readers.annotation_files import (
    UNLISTED,
    AnnotatedPath,
    DatasetBuilder,
    ImagePairing,
)
from dg_keras.data.readers.parsing import LabelledBox
from dg_keras.errors import UserError

MAX_XML_BYTES = 32 << 20
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROOT_TAG = re.compile(r"<(\w+:)?annotation[\s>/]", re.I)


def owns(file: Path) -> bool:
    return file.suffix.lower() == ".xml" and bool(_ROOT_TAG.search(text_files.peek_text(file)))


def read(given: AnnotatedPath) -> DomainDataset:
    if not _states_its_images_path(next(filter(owns, given.files))):
        given = given.with_images_beside()
    root, pairing = given.root, ImagePairing(given)
    listed_splits = _listed_splits(pairing.files)
    listed_classes = cache(lambda: _listed_classes(pairing.files))  # Seldom needed, and large.

    def read_file(file: Path, builder: DatasetBuilder) -> None:
        annotation = parsing.load_xml(file, MAX_XML_BYTES)
        if annotation.tag != "annotation":
            raise UserError(f"the outer element is <{annotation.tag}>, not VOC's <annotation>")
        image = pairing.claim(file, _text(annotation, "filename"), _text(annotation, "folder"))
        objects = _objects(file, annotation, builder.problems)
        name = layout.relative_name(image, root)
        is_inside = image.is_relative_to(root)
        folders = layout.folders_of(image, root) if is_inside else name.split("/")[:-1]
        domain = _text(annotation, "domain") or layout.domain_of(folders, root.name)
        split = layout.split_of(folders)
        if top := next((parent for parent in image.parents if parent in listed_splits), None):
            split = next(filter(None, map(listed_splits[top].get, _ids(image, top))), UNLISTED)
        fields = _fields(annotation)
        example = Example(name, domain, image, split=split, origin=str(file), fields=fields)
        tags = [tag.text or "" for tag in annotation.iter("tag")]
        if not any(box for _, box in objects):
            tags += next(filter(None, map(listed_classes().get, _ids(image, root))), [])
        size = _text(annotation, "size/width"), _text(annotation, "size/height")
        builder.add(example, objects, tags=tags, size=size)

    return pairing.read(".xml", read_file)


def _states_its_images_path(file: Path) -> bool:
    written = re.search(r"<filename>([^<]*)", text_files.peek_text(file))
    return bool(written and os.path.isfile(file.parent / layout.image_name(written[1])))  # noqa: PTH113


def _objects(file: Path, annotation: Element, problems: list[Problem]) -> list[LabelledBox]:
    elements = list(annotation.iter("object"))
    has_boxes = annotation.find(".//bndbox") is not None
    if has_boxes and not elements:
        raise UserError("a <bndbox> lies outside any <object>")
    names = [_text(element, "name") for element in elements]
    has_shapes = any(len(part) for each in elements for part in each if part.tag != "attributes")
    if all(names) and not has_boxes and not has_shapes:
        return [(name, []) for name in names]
    limits.require_box_count(len(elements))
    return parsing.parse_all(_labelled_box, parsing.numbered(f"{file}, object", elements), problems)


def _labelled_box(element: Element) -> LabelledBox:
    if not (label := _text(element, "name")):
        raise UserError("<name> is missing or empty")
    if len(element.findall("bndbox")) != 1:
        raise UserError("an object needs exactly one <bndbox>")
    box = [parsing.number_of(_text(element, f"bndbox/{tag}"), f"<{tag}>") for tag in _CORNERS]
    return label, box


def _fields(annotation: Element) -> dict[str, str]:
    """Make fields of the elements outside the objects, at any depth."""
    parts = [part for part in annotation if part.tag not in ("object", "size", "filename")]
    texts = [(element.tag, element.text or "") for part in parts for element in part.iter()]
    tags = [text for tag, text in texts if tag == "tag"]
    return parsing.tag_fields(tags) | parsing.joined_fields(texts)


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


# The lists in `ImageSets/Main`, which give splits and the classes of whole images.


def _is_image_set(file: Path) -> bool:
    return file.as_posix().casefold().endswith(f"imagesets/main/{file.stem}.txt".casefold())


def _listed_splits(files: Sequence[Path]) -> dict[Path, dict[str, str]]:
    """Find the split of each image's id, for each folder that has lists."""
    splits: dict[Path, dict[str, str]] = defaultdict(dict)
    # Sorted by name, `val` comes after `trainval` and overrides it.
    for file in filter(_is_image_set, files):
        if split := layout.split_of([file.stem]):
            for _, line in parsing.read_lines(file):
                splits[file.parents[2]][layout.image_id(line)] = split
    if splits:
        return splits
    # Converters leave their lists in `ImageSets` itself, or at the top.
    xml_files = [file for file in files if file.suffix.lower() == ".xml"]
    stems = {layout.folded(file.stem) for file in xml_files}
    for file, split in annotation_files.split_lists(files).items():
        folder = file.parents[1] if file.parent.name.casefold() == "imagesets" else file.parent
        names = [_listed_id(line, folder).rpartition("/")[2] for line in parsing.first_lines(file)]
        if stems.intersection(names) and any(xml.is_relative_to(folder) for xml in xml_files):
            for _, line in parsing.read_lines(file):
                splits[folder].setdefault(_listed_id(line, folder), split)
    return splits


def _listed_id(line: str, folder: Path) -> str:
    """Get an id from a line with an id or an image's path, and perhaps its XML file's path."""
    written = re.sub(r"\s+\S+\.xml$", "", line)
    image = parsing.find_under(folder, written)
    return _ids(image, folder)[0] if image and image.is_file() else layout.image_id(written)


def _listed_classes(files: Sequence[Path]) -> dict[str, list[str]]:
    """Find each id's classes, from the lines `id 1` of lists such as `ripe_train.txt`."""
    classes = defaultdict(list)
    for file in filter(_is_image_set, files):
        label, _, subset = file.stem.rpartition("_")
        if label and (subset == "default" or layout.split_of([subset])):
            for _, line in parsing.read_lines(file):
                if match := re.fullmatch(r"(.*\S)\s+1", line):
                    classes[layout.image_id(match[1])].append(label)
    return classes


def _ids(image: Path, folder: Path) -> list[str]:
    """Give what a list may call an image: its path, or its name."""
    place = layout.without_containers(layout.folders_of(image, folder))
    return [layout.image_id("/".join([*place, image.name])), layout.image_id(image.name)]
