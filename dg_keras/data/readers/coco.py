"""COCO's JSON: lists of images, categories, and annotations that tie the two together.

Boxes come from `bbox`. Regions with `iscrowd` are left out, so a detection on one counts as false.
Images lie beside the file or its `annotations` folder, or in `images/`, perhaps in a folder named
after the file or its split. An image's `domain` and `split` keys outrank what the file's name and
the image's folders give. Its further keys are fields, as are `attributes` on which its boxes agree.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dg_keras.data.dataset import DomainDataset, Problem
from dg_keras.data.domains import originals
from dg_keras.data.io import layout
from dg_keras.data.readers import annotation_files, label_studio, parsing
from dg_keras.data.readers.annotation_files import AnnotatedPath, AnnotationFile
from dg_keras.data.readers.builder import DatasetBuilder, LabelledBox, SkippedShape
from dg_keras.data.readers.parsing import Record, json_text
from dg_keras.errors import UserError

_NO_FIELDS = ("id", "file_name", "width", "height", "license", "coco_url", "flickr_url")
_SECTIONS = ("images", "annotations", "categories")
_SECTION_START = re.compile(rf'"({"|".join(_SECTIONS)})"\s*:\s*\[', re.I)
_NOTE = "Each COCO file's name gives its images' domain."
# COCO's own download keeps these beside `instances_*.json`.
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")


def owns(file: Path) -> bool:
    if file.name.startswith(_OTHER_TASKS) or label_studio.is_notes_file(file):
        return False
    start = parsing.json_start(file)
    return not start.startswith("[") and bool(_SECTION_START.search(start))


def read(given: AnnotatedPath) -> DomainDataset:
    return annotation_files.read_each(given, _read_file, may_overlap=True)


@dataclass
class _Image:
    """An image's record, and what the annotations say of it."""

    record: Record
    origin: str
    objects: list[LabelledBox] = field(default_factory=list)
    crowds: list[SkippedShape] = field(default_factory=list)
    attributes: list[tuple[str, str]] = field(default_factory=list)
    is_sound: bool = True


def _read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    content, finder = _load(file.path), file.finder()
    uploads = None
    if label_studio.wrote(content):
        uploads = label_studio.UploadFinder(finder, file.path.parent / "images")
    for image in _annotated_images(content, file.path, builder.problems):
        record = image.record
        with parsing.reporting(image.origin, builder.problems):
            name = layout.image_name(json_text(record, "file_name"))
            name, source = uploads.locate(name) if uploads else (name, finder.find(name))
            stated = {"domain": json_text(record, "domain")} if "domain" in record else {}
            if record.get("split"):
                stated["split"] = json_text(record, "split")
            others = {key: value for key, value in record.items() if key not in _NO_FIELDS}
            example = replace(
                file.example(name, source, image.origin, stated),
                fields=parsing.agreed_fields(image.attributes) | parsing.json_fields(others),
                original_name=_name_before_roboflow(record),
            )
            size = record.get("width"), record.get("height")
            if image.is_sound:
                builder.add(
                    example, image.objects, skipped=image.crowds, box_format="xywh", size=size
                )
    if file.per_domain and _NOTE not in builder.notes:
        builder.notes.append(_NOTE)


def _annotated_images(content: Record, file: Path, problems: list[Problem]) -> list[_Image]:
    def by_id(section: str, value_of: Callable[[Record, str], Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for index, record in enumerate(content[section]):
            origin = f"{file}, {section}[{index}]"
            with parsing.reporting(origin, problems):
                if (id_ := json_text(record, "id")) in found:
                    raise UserError(f"the id {id_} is used twice")
                found[id_] = value_of(record, origin)
        return found

    classes = by_id("categories", lambda record, _: json_text(record, "name"))
    images = by_id("images", _Image)
    has_boxes = any(map(_is_drawn, content["annotations"]))
    for index, record in enumerate(content["annotations"]):
        image = None
        try:
            image_id = json_text(record, "image_id")
            if not (image := images.get(image_id)):
                raise UserError(f"no image has the id {image_id}")
            if (class_id := json_text(record, "category_id")) not in classes:
                raise UserError(f"no category has the id {class_id}")
            _add_annotation(image, record, classes[class_id], has_boxes)
        except UserError as error:
            problems.append(Problem("error", f"{file}, annotations[{index}]", str(error)))
            if image:
                image.is_sound = False
    return list(images.values())


def _is_drawn(record: Any) -> bool:
    if not isinstance(record, dict):
        return True
    return any(map(record.get, ("bbox", "segmentation", "keypoints")))


def _add_annotation(image: _Image, record: Record, label: str, has_boxes: bool) -> None:
    attributes = record["attributes"] if isinstance(record.get("attributes"), dict) else {}
    if attributes:  # CVAT writes these.
        image.attributes += parsing.json_fields(attributes).items()
    # CVAT marks each mask and ellipse as a crowd, though it is one object.
    if record.get("iscrowd") in (1, "1", "true") and "occluded" not in attributes:
        image.crowds.append((label, "a region marked iscrowd"))
        return
    box = parsing.box_from_size(record.get("bbox")) if has_boxes else []
    if box and record.get("segmentation") and not any(box):
        raise UserError("'bbox' is all zeros, though there is an outline; give the box around it")
    # CVAT gives a turned box as it was before turning.
    if box and type(attributes.get("rotation")) in (int, float):
        degrees = parsing.number_of(attributes["rotation"], "'rotation'")
        box = parsing.box_around_turned(box, degrees)
    image.objects.append((label, box))


def _name_before_roboflow(record: Record) -> str | None:
    extra = record.get("extra")
    name = extra.get("name") if isinstance(extra, dict) else None
    if isinstance(name, str) and originals.is_from_roboflow(json_text(record, "file_name")):
        return layout.image_name(name).rpartition("/")[2]
    return None


def _load(path: Path) -> Record:
    def without_outline(record: Record) -> Record:
        # Outlines are most of a large file, and nothing here reads them.
        if "segmentation" in record:
            record["segmentation"] = bool(record["segmentation"]) or None
        return parsing.lower_keys(record)

    content = parsing.load_json(path, without_outline)
    for section in _SECTIONS:
        if not isinstance(content, dict) or not isinstance(content.get(section), list):
            raise UserError(f"{path} is not COCO's JSON: it has no list named {section!r}.")
    return content
