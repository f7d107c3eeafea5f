"""Pascal VOC: an XML file per image, beside it or in a parallel `Annotations` folder."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from xml.etree.ElementTree import Element

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.io import layout, limits, text_files, walking
from dg_keras.data.readers import fields, parsing, split_lists, unlabelled, xml_files
from dg_keras.data.readers.findings import Findings, Labelled
from dg_keras.data.readers.pairing import Pictures
from dg_keras.errors import UserError

MAX_XML_BYTES = 32 << 20
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ROOT_TAG = re.compile(r"<(\w+:)?annotation[\s>/]", re.I)


def owns(file: Path) -> bool:
    return file.suffix.lower() == ".xml" and bool(_ROOT_TAG.search(text_files.peek_text(file)))


def is_split_list(file: Path) -> bool:
    return file.as_posix().casefold().endswith(f"imagesets/main/{file.stem}.txt".casefold())


def read(path: Path, files: Sequence[Path]) -> DomainDataset:
    if not path.is_dir():
        raise UserError(f"{path} describes one image. Give the data set's folder.")
    root = layout.root_of(path)
    everything = files if root == path else walking.all_files(root)
    pictures = Pictures(root, everything)
    listed_splits = _listed_splits(everything)
    listed_classes = cache(partial(_listed_classes, everything))
    found = Findings()
    problems = found.problems
    for file in files:
        # A damaged file shows by its name that it is meant for an image.
        if file.suffix.lower() != ".xml" or not (pictures.named(file, file.stem) or owns(file)):
            continue
        with parsing.reporting(str(file), problems):
            annotation = _parse(file)
            stated = _text(annotation, "filename"), _text(annotation, "folder")
            image = pictures.claim(file, *stated)
            size = _text(annotation, "size/width"), _text(annotation, "size/height")
            boxless = _boxless(annotation)
            objects = [] if boxless else _objects(file, annotation, problems)
            if objects is None:
                continue
            name = layout.relative_name(image, root)
            folders = (
                layout.folders_of(image, root)
                if image.is_relative_to(root)
                else name.split("/")[:-1]
            )
            example = Example(
                name,
                _text(annotation, "domain") or layout.domain_of(folders, root.name),
                image,
                split=_split(image, listed_splits) or layout.split_of(folders),
                origin=str(file),
                fields=_fields(annotation),
            )
            tags = [tag.text or "" for tag in annotation.iter("tag")]
            if not objects:
                tags += next(filter(None, map(listed_classes().get, _ids(image, root))), [])
            found.add(example, objects, tags=tags, boxless=boxless, size=size)
    problems += unlabelled.left_out(pictures.unclaimed(), found.examples, "a readable XML file")
    problems += parsing.counted_warnings(
        [Path(example.origin) for example in found.examples if example.split == "unlisted"],
        "an image that no list of a split names is in the split 'unlisted'",
    )
    return found.dataset(root.name)


def _parse(file: Path) -> Element:
    annotation = xml_files.parse(file, MAX_XML_BYTES)
    if annotation.tag != "annotation":
        raise UserError(f"the outer element is <{annotation.tag}>, not Pascal VOC's <annotation>")
    return annotation


def _boxless(annotation: Element) -> list[str]:
    """The objects' names, if none of them is drawn."""
    objects = list(annotation.iter("object"))
    names = [_text(element, "name") for element in objects]
    is_drawn = any(len(part) for element in objects for part in element if part.tag != "attributes")
    return [] if is_drawn or not all(names) or annotation.find(".//bndbox") is not None else names


def _objects(file: Path, annotation: Element, problems: list[Problem]) -> list[Labelled] | None:
    """The labelled boxes, or None if any is malformed."""
    elements = list(annotation.iter("object"))
    limits.require_box_count(len(elements))
    if not elements and annotation.find(".//bndbox") is not None:
        raise UserError("a <bndbox> lies outside any <object>")
    objects = []
    for number, element in enumerate(elements, start=1):
        with parsing.reporting(f"{file}, object {number}", problems):
            if not (label := _text(element, "name")):
                raise UserError("<name> is missing or empty")
            if len(element.findall("bndbox")) != 1:
                raise UserError("an object needs exactly one <bndbox>")
            texts = {tag: _text(element, f"bndbox/{tag}") for tag in _CORNERS}
            objects.append((label, [parsing.number_of(texts[t], f"<{t}>") for t in _CORNERS]))
    return objects if len(objects) == len(elements) else None


def _fields(annotation: Element) -> dict[str, str]:
    """The elements outside the objects, at any depth."""
    parts = [part for part in annotation if part.tag not in ("object", "size", "filename")]
    texts = [(element.tag, element.text or "") for part in parts for element in part.iter()]
    return fields.of_tags(text for tag, text in texts if tag == "tag") | fields.gathered(texts)


def _listed_splits(files: Sequence[Path]) -> dict[Path, dict[str, str]]:
    """For each folder that has lists, the split of each image's id."""
    splits: dict[Path, dict[str, str]] = defaultdict(dict)
    # Sorted by name, `val` comes after `trainval` and overrides it.
    for file in filter(is_split_list, files):
        if split := layout.split_of([file.stem]):
            for _, line in parsing.read_lines(file):
                splits[file.parents[2]][layout.image_id(line)] = split
    if splits:
        return splits
    # Converters leave their lists in `ImageSets` itself, or at the top.
    stems = {layout.folded(file.stem) for file in files if file.suffix.lower() == ".xml"}
    for file, split in split_lists.among(files).items():
        folder = file.parents[file.parent.name.casefold() == "imagesets"]
        ids = [_listed_id(line, folder) for line in parsing.first_lines(file)]
        if any(id_.rpartition("/")[2] in stems for id_ in ids) and _holds_xml(folder, files):
            for _, line in parsing.read_lines(file):
                splits[folder].setdefault(_listed_id(line, folder), split)
    return splits


def _holds_xml(folder: Path, files: Sequence[Path]) -> bool:
    return any(file.suffix.lower() == ".xml" and file.is_relative_to(folder) for file in files)


def _listed_id(line: str, folder: Path) -> str:
    """From an id or an image's path, which the path of its XML file may follow."""
    written = re.sub(r"\s+\S+\.xml$", "", line)
    image = parsing.inside(folder, written)
    if image is None or not image.is_file():
        return layout.image_id(written)
    return _ids(image, folder)[0]


def _listed_classes(files: Sequence[Path]) -> dict[str, list[str]]:
    """Each id's classes, from the lines `id 1` of lists such as `ripe_train.txt`."""
    classes = defaultdict(list)
    for file in filter(is_split_list, files):
        label, _, subset = file.stem.rpartition("_")
        if label and (subset == "default" or layout.split_of([subset])):
            for _, line in parsing.read_lines(file):
                if match := re.fullmatch(r"(.*\S)\s+1", line):
                    classes[layout.image_id(match[1])].append(label)
    return classes


def _split(image: Path, listed: dict[Path, dict[str, str]]) -> str | None:
    folder = next((parent for parent in image.parents if parent in listed), None)
    if folder is None:
        return None
    return next(filter(None, map(listed[folder].get, _ids(image, folder))), "unlisted")


def _ids(image: Path, folder: Path) -> list[str]:
    """What a list may call an image: its path, or its name."""
    place = layout.without_containers(layout.folders_of(image, folder))
    return [layout.image_id("/".join([*place, image.name])), layout.image_id(image.name)]


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()
