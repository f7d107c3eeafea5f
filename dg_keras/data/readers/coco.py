"""COCO's JSON: lists of images, categories, and annotations that tie the two together.

Boxes come from `bbox`. Regions with `iscrowd` are left out, so a detection on one counts as false.
Images lie beside the file or its `annotations` folder, or in `images/`, perhaps in a folder named
after the file or its split. An image's `domain` and `split` keys outrank what the file's name and
the image's folders give. Its further keys are fields, as are `attributes` on which its boxes agree.

COCO Camera Traps, known by a `location`, a `seq_id` or the class `empty`, also labels whole images.
`empty` is then a frame without boxes; or a class, if most of the other frames have no box either.
A frame is left out if it cannot serve the task: it has two species, say, or one that is not boxed.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dg_keras.data.dataset import DOMAINS_GIVEN, Example, Problem, group_by
from dg_keras.data.domains import originals
from dg_keras.data.io import images, layout
from dg_keras.data.io.image_facts import decode_all
from dg_keras.data.readers import label_studio, megadetector, parsing
from dg_keras.data.readers.annotation_files import AnnotationFile, DatasetBuilder
from dg_keras.data.readers.parsing import LabelledBox, Record, json_text
from dg_keras.errors import UserError

_NO_FIELDS = ("id", "file_name", "width", "height", "license", "coco_url", "flickr_url")
_SECTIONS = ("images", "annotations", "categories")
_SECTION_START = re.compile(rf'"({"|".join(_SECTIONS)})"\s*:\s*\[', re.I)
_SHAPE_KEYS = ("bbox", "bbox_relative", "segmentation", "keypoints")
_NOTE = "Each COCO file's name gives its images' domain."
# COCO's own download keeps these beside `instances_*.json`.
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")


def owns(file: Path) -> bool:
    if file.name.startswith(_OTHER_TASKS) or label_studio.is_notes_file(file):
        return False
    start = parsing.json_start(file)
    has_sections = not start.startswith("[") and bool(_SECTION_START.search(start))
    return has_sections and not megadetector.owns(file)


def read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    content, finder = _load(file.path), file.finder()
    uploads, info = None, content.get("info")
    if isinstance(info, dict) and info.get("contributor") == "Label Studio":
        uploads = label_studio.UploadFinder(finder, file.path.parent / "images")
    classes, entries, annotations = _indexed(content, file.path, builder.problems)
    records = [[record for _, record in own] for own in annotations.values()]
    traps = _CameraTraps.of(classes, [image for _, image in entries.values()], records)
    has_boxes = traps.has_boxes if traps else any(map(_has_shapes, records))
    before = len(builder.examples)
    for image_id, (origin, image) in entries.items():
        with parsing.reporting(origin, builder.problems):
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
            size = image.get("width"), image.get("height")
            parse = partial(_labelled_box, classes, has_boxes, bool(traps), source)
            shapes = parsing.parse_all(parse, annotations[image_id], builder.problems)
            objects = [(label, box) for label, box in shapes if box is not None]
            crowds = [(label, "a region marked iscrowd") for label, box in shapes if box is None]
            if traps and (fault := traps.fault_of(image, source, objects)):
                builder.leave_out(example, fault)
            else:
                objects = [(label, box) for label, box in objects if box or not has_boxes]
                builder.add(example, objects, skipped=crowds, box_format="xywh", size=size)
    if traps:
        builder.notes += traps.notes
        builder.problems += _divided_locations(builder.examples[before:])
    if file.per_domain:
        builder.notes.append(_NOTE)


def _has_shapes(records: Iterable[Record]) -> bool:
    return any(any(map(record.get, _SHAPE_KEYS)) for record in records)


@dataclass(frozen=True)
class _CameraTraps:
    """How a file of COCO Camera Traps is read."""

    has_boxes: bool
    marks_empty: bool  # If so, a frame without annotations is not known to be empty.
    everywhere: set[str]  # Classes such as `animal`, which tell no frames apart.
    notes: list[str]

    @classmethod
    def of(
        cls, classes: Record, entries: list[Record], records: list[list[Record]]
    ) -> "_CameraTraps | None":
        """Judge a file by its images and each one's annotations. Plain COCO gives None."""
        names_empty = any(map(parsing.means_empty, classes.values()))
        if not names_empty and not any("location" in each or "seq_id" in each for each in entries):
            return None
        shown = [{classes.get(str(each.get("category_id")), "") for each in own} for own in records]
        showing = [
            own
            for own, names in zip(records, shown, strict=True)
            if _has_shapes(own) or not all(map(parsing.means_empty, names))
        ]
        boxed, notes = sum(map(_has_shapes, showing)), []
        has_boxes = boxed > 0 and 2 * boxed >= len(showing)
        if boxed and not has_boxes:
            notes.append(
                f"Only {boxed:,} of {len(showing):,} images with something in them have boxes, so "
                "those are not used. To train a detector, give a file of only the boxed images."
            )
        if any(each.get("sequence_level_annotation") for own in records for each in own):
            notes.append("Labels were given to whole sequences, so a frame may not show its class.")
        everywhere = set.intersection(*shown) if shown else set()
        return cls(has_boxes, len(showing) < len(records), everywhere, notes)

    def fault_of(self, image: Record, source: Path, objects: list[LabelledBox]) -> str | None:
        """Name the kind of a frame that cannot serve."""
        if parsing.is_true(image.get("corrupt")) and decode_all([source])[source].error:
            return "an image marked corrupt"
        labels = {label for label, _ in objects}
        if not self.has_boxes:
            return "an image of several classes" if len(labels - self.everywhere) > 1 else None
        if not all(map(parsing.means_empty, labels - {label for label, box in objects if box})):
            return "an image with a class that has no box"
        return "an image without annotations" if self.marks_empty and not objects else None


def _divided_locations(examples: list[Example]) -> Iterator[Problem]:
    """Warn if a camera's folders became several domains, so that an unseen one would not be new."""
    for location, own in group_by(examples, lambda e: e.fields.get("location")).items():
        if location and len({e.domain for e in own if "domain" not in e.fields}) > 1:
            message = (
                f"the folders of the location {location!r} are read as several domains. To test "
                "on cameras that did not train, give --domain_field location"
            )
            yield Problem("warning", own[0].origin, message, unless=DOMAINS_GIVEN)
            return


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

    classes, entries, annotations = by_id("categories"), by_id("images"), defaultdict(list)
    for index, record in enumerate(content["annotations"]):
        origin = f"{file}, annotations[{index}]"
        try:  # `reporting` is too slow for a million of them.
            if (image_id := json_text(record, "image_id")) not in entries:
                raise UserError(f"no image has the id {image_id}")
            annotations[image_id].append((origin, record))
        except UserError as error:
            problems.append(Problem("error", origin, str(error)))
    return classes, entries, annotations


def _attributes(record: Record) -> Record:
    return record["attributes"] if isinstance(record.get("attributes"), dict) else {}  # CVAT's.


def _labelled_box(
    classes: Record, has_boxes: bool, may_lack_box: bool, image: Path, record: Record
) -> tuple[str, list | None]:
    """Parse an annotation's class and box. That is None for a crowd, and [] for a whole image."""
    if (class_id := json_text(record, "category_id")) not in classes:
        raise UserError(f"no category has the id {class_id}")
    attributes = _attributes(record)
    # CVAT marks each mask and ellipse as a crowd, though it is one object.
    if record.get("iscrowd") in (1, "1", "true") and "occluded" not in attributes:
        return classes[class_id], None
    if not has_boxes or (may_lack_box and not _has_shapes([record])):
        return classes[class_id], []
    if record.get("bbox_relative") and not record.get("bbox"):
        box = parsing.box_from_size(record["bbox_relative"])
        return classes[class_id], parsing.scaled(box, images.upright_size(image))
    box = parsing.box_from_size(record.get("bbox"))
    if record.get("segmentation") and not any(box):
        raise UserError("'bbox' is all zeros, though there is an outline; give the box around it")
    # CVAT gives a turned box as it was before turning.
    if type(attributes.get("rotation")) in (int, float):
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
