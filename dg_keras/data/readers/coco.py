"""COCO's JSON: lists of images, categories, and annotations that tie the two together.

Boxes come from `bbox`. Regions with `iscrowd` are left out, so a detection on one counts as false.
Images lie beside the file or its `annotations` folder, or in `images/`, perhaps in a folder named
after the file or its split. An image's `domain` and `split` keys outrank what the file's name and
the image's folders give. Its further keys are fields, as are `attributes` on which its boxes agree.
"""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from dg_keras.data.dataset import Problem
from dg_keras.data.domains import originals
from dg_keras.data.io import layout
from dg_keras.data.readers import label_studio, parsing
from dg_keras.data.readers.annotation_files import AnnotationFile, DatasetBuilder
from dg_keras.data.readers.parsing import Record, json_text
from dg_keras.errors import UserError

_NO_FIELDS = ("id", "file_name", "width", "height", "license", "coco_url", "flickr_url")
_SECTIONS = ("images", "annotations", "categories")
_SECTION_START = re.compile(rf'"({"|".join(_SECTIONS)})"\s*:\s*\[', re.I)
_SHAPE_KEYS = ("bbox", "segmentation", "keypoints")
_NOTE = "Each COCO file's name gives its images' domain."
# COCO's own download keeps these beside `instances_*.json`.
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")


def owns(file: Path) -> bool:
    if file.name.startswith(_OTHER_TASKS) or label_studio.is_notes_file(file):
        return False
    start = parsing.json_start(file)
    return not start.startswith("[") and bool(_SECTION_START.search(start))


def read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    content, finder = _load(file.path), file.finder()
    uploads, info = None, content.get("info")
    if isinstance(info, dict) and info.get("contributor") == "Label Studio":
        uploads = label_studio.UploadFinder(finder, file.path.parent / "images")
    classes, images, annotations = _indexed(content, file.path, builder.problems)
    records = (record for own in annotations.values() for _, record in own)
    has_boxes = any(any(map(record.get, _SHAPE_KEYS)) for record in records)
    parse = partial(_labelled_box, classes, has_boxes)
    for image_id, (origin, image) in images.items():
        with parsing.reporting(origin, builder.problems):
            shapes = parsing.parse_all(parse, annotations[image_id], builder.problems)
            name = layout.image_name(json_text(image, "file_name"))
            name, source = uploads.locate(name) if uploads else (name, finder.find(name))
            stated = {"domain": json_text(image, "domain")} if "domain" in image else {}
            if image.get("split"):
                stated["split"] = json_text(image, "split")
            attributes = filter(None, (_attributes(each) for _, each in annotations[image_id]))
            pairs = (pair for each in attributes for pair in parsing.json_fields(each).items())
            others = {key: value for key, value in image.items() if key not in _NO_FIELDS}
            example = replace(
                file.example(name, source, origin, stated),
                fields=parsing.agreed_fields(pairs) | parsing.json_fields(others),
                original_name=_name_before_roboflow(image),
            )
            objects = [(label, box) for label, box in shapes if box is not None]
            crowds = [(label, "a region marked iscrowd") for label, box in shapes if box is None]
            size = image.get("width"), image.get("height")
            builder.add(example, objects, skipped=crowds, box_format="xywh", size=size)
    if file.per_domain and _NOTE not in builder.notes:
        builder.notes.append(_NOTE)


def _indexed(content: Record, file: Path, problems: list[Problem]) -> tuple[Record, Record, Record]:
    """Index by id the classes' names, the images, and their annotations, with their origins."""

    def by_id(section: str) -> Record:
        found: Record = {}
        for index, record in enumerate(content[section]):
            with parsing.reporting(origin := f"{file}, {section}[{index}]", problems):
                if (id_ := json_text(record, "id")) in found:
                    raise UserError(f"the id {id_} is used twice")
                found[id_] = (origin, record) if section == "images" else json_text(record, "name")
        return found

    classes, images, annotations = by_id("categories"), by_id("images"), defaultdict(list)
    for index, record in enumerate(content["annotations"]):
        origin = f"{file}, annotations[{index}]"
        try:  # `reporting` is too slow for a million of them.
            if (image_id := json_text(record, "image_id")) not in images:
                raise UserError(f"no image has the id {image_id}")
            annotations[image_id].append((origin, record))
        except UserError as error:
            problems.append(Problem("error", origin, str(error)))
    return classes, images, annotations


def _attributes(record: Record) -> Record:
    return record["attributes"] if isinstance(record.get("attributes"), dict) else {}  # CVAT's.


def _labelled_box(classes: Record, has_boxes: bool, record: Record) -> tuple[str, list | None]:
    """Parse an annotation's class and box. That is None for a crowd."""
    if (class_id := json_text(record, "category_id")) not in classes:
        raise UserError(f"no category has the id {class_id}")
    attributes = _attributes(record)
    # CVAT marks each mask and ellipse as a crowd, though it is one object.
    if record.get("iscrowd") in (1, "1", "true") and "occluded" not in attributes:
        return classes[class_id], None
    box = parsing.box_from_size(record.get("bbox")) if has_boxes else []
    if box and record.get("segmentation") and not any(box):
        raise UserError("'bbox' is all zeros, though there is an outline; give the box around it")
    # CVAT gives a turned box as it was before turning.
    if box and type(attributes.get("rotation")) in (int, float):
        degrees = parsing.number_of(attributes["rotation"], "'rotation'")
        box = parsing.box_around_turned(box, degrees)
    return classes[class_id], box


def _name_before_roboflow(image: Record) -> str | None:
    name = image["extra"].get("name") if isinstance(image.get("extra"), dict) else None
    if isinstance(name, str) and originals.is_from_roboflow(json_text(image, "file_name")):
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
