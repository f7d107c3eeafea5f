"""DotDotGoose's point files, `.pnt`: each image's points by class. Its CSV is a table of points.

    {"classes": ["goose"], "points": {"a.jpg": {"goose": [{"x": 10.5, "y": 20}]}, "b.jpg": {}}}

It lists every image that was loaded, so one without a point may never have been looked at, and is
left out. One whose points were all removed again still names their class, and is empty. The
survey's id and the custom fields are fields.
"""

from pathlib import Path
from typing import Any

from dg_keras.data.io import images, layout
from dg_keras.data.readers import parsing
from dg_keras.data.readers.annotation_files import AnnotationFile, DatasetBuilder
from dg_keras.data.readers.parsing import LabelledPoint, Record
from dg_keras.errors import UserError


def owns(file: Path) -> bool:
    return parsing.json_start(file, ".pnt").startswith("{")


def read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    document = parsing.load_json(file.path, dict)  # Keys are images and classes, whose case stays.
    if not (by_image := _part(document, "points")):
        raise UserError(f"{file.path}: 'points' is missing, or names no image.")
    finder, untouched = file.finder(), []
    for written, by_class in by_image.items():
        origin, name = f"{file.path}, {written}", layout.image_name(written)
        with parsing.reporting(origin, builder.problems):
            if not isinstance(by_class, dict):
                raise UserError("its points must be listed by class")
            if not by_class:
                untouched.append(origin)
                continue
            image = finder.find(name)
            turn = images.point_turner(image)
            points = [(label, turn(place)) for label, place in _points(by_class)]
            example = file.example(name, image, origin, _fields(document, written))
            builder.add(example, [], points=points)
    message = "an image without a point is left out. If it is empty, add a point and remove it"
    builder.problems += parsing.counted_warnings(untouched, message)


def _points(by_class: Record) -> list[LabelledPoint]:
    return [
        (label.strip(), [parsing.number_of(point.get(axis), repr(axis)) for axis in "xy"])
        for label in by_class
        for point in parsing.json_records(by_class, label)
    ]


def _fields(document: Record, image: str) -> dict[str, str]:
    custom = _part(_part(document, "custom_fields"), "data")
    own = {name: _part(custom, name).get(image) for name in custom}
    return parsing.json_fields({"survey_id": _part(document, "metadata").get("survey_id"), **own})


def _part(record: Any, key: str) -> Record:
    found = record.get(key) if isinstance(record, dict) else None
    return found if isinstance(found, dict) else {}
