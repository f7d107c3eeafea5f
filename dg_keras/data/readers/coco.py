"""COCO's JSON: lists of images, categories, and annotations that tie the two together."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.domains import originals
from dg_keras.data.io import layout
from dg_keras.data.readers import fields, label_studio, parsing
from dg_keras.data.readers import parsing as json_files
from dg_keras.data.readers.annotation_files import AnnotationFile, read_each
from dg_keras.data.readers.findings import Findings, Labelled, Skipped
from dg_keras.data.readers.parsing import Record
from dg_keras.errors import UserError

Locate = Callable[[str], tuple[str, Path]]
"""From a `file_name` to the image's name and file."""
_OF_THE_FILE = ("id", "file_name", "width", "height", "license", "coco_url", "flickr_url")
_SECTIONS = ("images", "annotations", "categories")
_SECTION_START = re.compile(rf'"({"|".join(_SECTIONS)})"\s*:\s*\[', re.I)
_CROWD = "a region marked iscrowd"
_NOTE = "Each COCO file's name gives its images' domain."
# COCO's own download keeps these beside `instances_*.json`.
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")


def owns(file: Path) -> bool:
    if file.name.startswith(_OTHER_TASKS) or label_studio.is_notes_file(file):
        return False
    start = json_files.json_start(file)
    return not start.startswith("[") and bool(_SECTION_START.search(start))


def read(path: Path, files: Sequence[Path]) -> DomainDataset:
    owned = [file for file in files if owns(file)] or [path]
    return read_each(path, files, owned, _read_file, may_overlap=True)


def _read_file(file: AnnotationFile, found: Findings) -> None:
    _CocoFile(file, found.problems).add_to(found)
    if file.per_domain and _NOTE not in found.notes:
        found.notes.append(_NOTE)


def _is_crowd(record: Record) -> bool:
    """CVAT marks each mask and ellipse so, though it is one object. Its attributes tell."""
    from_cvat = isinstance(record.get("attributes"), dict) and "occluded" in record["attributes"]
    return record.get("iscrowd") in (1, "1", "true") and not from_cvat


@dataclass
class _CocoFile:
    file: AnnotationFile
    problems: list[Problem]

    def add_to(self, found: Findings) -> None:
        content, finder = _load(self.file.path), self.file.finder()
        classes = self._by_id(
            content, "categories", lambda record, _: json_files.json_text(record, "name")
        )
        images = self._by_id(content, "images", lambda record, origin: (record, origin))
        has_boxes = any(map(_has_extent, content["annotations"]))
        objects, crowds, spoilt = self._objects(content["annotations"], images, classes, has_boxes)
        attributes = _attributes(content["annotations"])
        locate: Locate = lambda name: (name, finder.find(name))  # noqa: E731
        if label_studio.wrote(content):
            locate = label_studio.Images(finder, self.file.path.parent / "images").locate
        for image_id, (record, origin) in images.items():
            with parsing.reporting(origin, self.problems):
                example = self._example(record, origin, attributes[image_id], locate)
                if image_id not in spoilt:
                    boxless = [label for label, corners in objects[image_id] if not corners]
                    found.add(
                        example,
                        objects[image_id] if has_boxes else [],
                        boxless=boxless,
                        skipped=crowds[image_id],
                        box_format="xywh",
                        size=(record.get("width"), record.get("height")),
                    )

    def _by_id(
        self, content: Record, section: str, value_of: Callable[[Record, str], Any]
    ) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for index, record in enumerate(content[section]):
            origin = f"{self.file.path}, {section}[{index}]"
            with parsing.reporting(origin, self.problems):
                if (id_ := json_files.json_text(record, "id")) in found:
                    raise UserError(f"the id {id_} is used twice")
                found[id_] = value_of(record, origin)
        return found

    def _objects(
        self,
        annotations: list[Any],
        images: dict[str, Any],
        classes: dict[str, str],
        has_boxes: bool,
    ) -> tuple[dict[str, list[Labelled]], dict[str, list[Skipped]], set[str]]:
        """Each image's labelled boxes and crowds, and the images that have a malformed one."""
        boxes, crowds, spoilt = defaultdict(list), defaultdict(list), set()
        for index, record in enumerate(annotations):
            image_id = ""
            try:
                if (image_id := json_files.json_text(record, "image_id")) not in images:
                    raise UserError(f"no image has the id {image_id}")
                if (class_id := json_files.json_text(record, "category_id")) not in classes:
                    raise UserError(f"no category has the id {class_id}")
                if _is_crowd(record):
                    crowds[image_id].append((classes[class_id], _CROWD))
                    continue
                boxes[image_id].append((classes[class_id], _corners(record) if has_boxes else []))
            except UserError as error:
                spoilt.add(image_id)
                origin = f"{self.file.path}, annotations[{index}]"
                self.problems.append(Problem("error", origin, str(error)))
        return boxes, crowds, spoilt

    def _example(
        self,
        record: Record,
        origin: str,
        attributes: list[tuple[str, str]],
        locate: Locate,
    ) -> Example:
        name, source = locate(layout.image_name(json_files.json_text(record, "file_name")))
        described = {key: value for key, value in record.items() if key not in _OF_THE_FILE}
        stated = {"domain": json_files.json_text(record, "domain")} if "domain" in record else {}
        stated |= {"split": json_files.json_text(record, "split")} if record.get("split") else {}
        return replace(
            self.file.example(name, source, origin, stated),
            fields=fields.agreed(attributes) | fields.of_json(described),
            original_name=_name_before_roboflow(record),
        )


def _has_extent(record: Any) -> bool:
    return not isinstance(record, dict) or any(
        map(record.get, ("bbox", "segmentation", "keypoints"))
    )


def _attributes(annotations: list[Any]) -> dict[str, list[tuple[str, str]]]:
    """By image, what CVAT records of each box."""
    found: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for record in annotations:
        if isinstance(record, dict) and isinstance(own := record.get("attributes"), dict):
            with suppress(UserError):  # Reported with the boxes.
                found[json_files.json_text(record, "image_id")] += fields.of_json(own).items()
    return found


def _corners(record: Record) -> list[float]:
    corners = parsing.corners_from_size(record.get("bbox"))
    if record.get("segmentation") and not any(corners):
        raise UserError("'bbox' is all zeros, though there is an outline; give the box around it")
    attributes = record.get("attributes")
    # CVAT gives a turned box as it was before turning.
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    if type(degrees) not in (int, float):
        return corners
    return parsing.around_turned(corners, parsing.number_of(degrees, "'rotation'"))


def _name_before_roboflow(record: Record) -> str | None:
    extra = record.get("extra")
    name = extra.get("name") if isinstance(extra, dict) else None
    if isinstance(name, str) and originals.is_from_roboflow(
        json_files.json_text(record, "file_name")
    ):
        return layout.image_name(name).rpartition("/")[2]
    return None


def _load(path: Path) -> Record:
    content = json_files.load_json(path, _record)
    for section in _SECTIONS:
        if not isinstance(content, dict) or not isinstance(content.get(section), list):
            raise UserError(f"{path} is not COCO's JSON: it has no list named {section!r}.")
    return content


def _record(record: Record) -> Record:
    # Outlines are most of a large file, and nothing here reads them.
    if "segmentation" in record:
        record["segmentation"] = bool(record["segmentation"]) or None
    return json_files.lower_keys(record)
