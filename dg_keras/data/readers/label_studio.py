"""Label Studio's own JSON, and what sets its COCO and YOLO exports apart from other tools'.

Its own JSON is a list of tasks, whose regions are in percent of the image. Rectangles, polygons and
ellipses give the upright box around them. Without any, each key point is an object. Other regions
are left out. Further keys of a task's `data` are fields, as is each control of choices, and those
named `domain` and `split` outrank the paths. Without marks, a choice is the class. An image's URL
is never fetched: put the file in `images/`.
"""

import json
import math
import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from dg_keras.data.dataset import Problem
from dg_keras.data.domains import originals
from dg_keras.data.io import images, layout, text_files, walking
from dg_keras.data.readers import parsing
from dg_keras.data.readers.annotation_files import AnnotationFile, DatasetBuilder
from dg_keras.data.readers.parsing import LabelledBox, Record, SkippedShape, json_text
from dg_keras.errors import UserError

_ANNOTATIONS = re.compile(r'"(annotations|completions)"\s*:\s*\[', re.I)
_OF_A_TASK = re.compile(r'"result"\s*:\s*\[|"data"\s*:\s*\{', re.I)
_DEFAULT_NAME = re.compile(r"(project-\d+)-at-[-\w]+")
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "keypointlabels", "labels")
_SHAPES = ("rectangle", "polygon", "ellipse", "keypoint")
_DESCRIPTIONS = ("choices", "taxonomy", "textarea", "number", "rating", "datetime")
_CLASS_CONTROLS = ("label", "class", "category", "choice")
_UPLOAD = re.compile(r"(?:^|/)(?:data|media)/upload/(?:\d+/)?([^/]+)$")
_LOCAL_FILE = re.compile(r"/data/local-files/?\?d=(.+)")
_URL = re.compile(r"^[a-z][a-z0-9-]+://[^/]*/([^?]+)")


def owns(file: Path) -> bool:
    start = parsing.json_start(file)
    return start.startswith("[") and bool(_ANNOTATIONS.search(start) and _OF_A_TASK.search(start))


def read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    if match := _DEFAULT_NAME.fullmatch(file.domain):
        folders = layout.folders_of(file.path, file.given.root)
        file = replace(file, domain=layout.domain_of(folders, match[1] if file.per_domain else ""))
    uploads = UploadFinder(file.finder(), file.path.parent / "images")
    not_done = []
    for origin, task in parsing.numbered(f"{file.path}, task", parsing.load_json(file.path)):
        with parsing.reporting(origin, builder.problems):
            if not isinstance(task, dict) or not isinstance(task.get("data"), dict):
                raise UserError("'data' is missing")
            if (results := _results(task, origin, builder.problems)) is None:
                not_done.append(file.path)
                continue
            key = _image_key(task["data"])
            name, image = uploads.locate(layout.image_name(json_text(task["data"], key)))
            size = _size(results, image)
            objects, skipped, choices = _regions_and_choices(results, size)
            points = [each for each in objects if len(each[1]) == 2] or None
            boxes = [each for each in objects if len(each[1]) == 4]
            fields = parsing.json_fields({k: v for k, v in task["data"].items() if k != key})
            fields |= parsing.joined_fields((c, v) for c, values in choices.items() for v in values)
            example = file.example(name, image, origin, fields)
            # Beside a control for classes, others only describe.
            controls = [name for name in choices if name.casefold() in _CLASS_CONTROLS]
            controls = controls or [name for name in choices if name not in ("domain", "split")]
            tags = [value for control in controls for value in choices[control]]
            builder.add(
                example,
                boxes,
                tags=tags,
                points=points,
                point_kind="a result of the type keypointlabels",
                skipped=skipped,
                size=size,
            )
    message = "a task that is skipped or not yet annotated is left out"
    builder.problems += parsing.counted_warnings(not_done, message)


def _results(task: Record, origin: str, problems: list[Problem]) -> list[Record] | None:
    """Get the results of the ground truth, or else of the last annotation. Never a prediction's."""
    given = parsing.json_records(task, "completions" if "completions" in task else "annotations")
    done = [each for each in given if not parsing.is_true(each.get("was_cancelled"))]
    done = [each for each in done if parsing.is_true(each.get("ground_truth"))] or done
    if len(done) > 1:
        message = f"of {len(done)} annotations the last is read; mark another as the ground truth"
        problems.append(Problem("warning", origin, message + " to choose it"))
    return parsing.json_records(done[-1], "result") if done else None


def _image_key(data: Record) -> str:
    """Find the key of a task's image, which the project's template names."""
    suffixes = tuple(walking.IMAGE_SUFFIXES)
    keys = [key for key, value in data.items() if str(value).lower().endswith(suffixes)]
    if "image" not in data and len(keys) != 1:
        raise UserError(f"'data' must name one image, but names {len(keys)}")
    return "image" if "image" in data else keys[0]


def _regions_and_choices(
    results: list[Record], size: tuple[object, object]
) -> tuple[list[LabelledBox], list[SkippedShape], dict[str, list[str]]]:
    """Sort results into boxes and points, other regions, and each control's choices."""
    by_id = defaultdict(list)  # A shape, its labels and its choices may be separate results.
    for number, result in enumerate(results):
        if isinstance(result.get("value"), dict):
            by_id[str(result.get("id", number))].append(result)
        elif result.get("type") != "relation":
            raise UserError(f"result {number + 1} has no 'value'")
    objects, skipped = [], []
    choices: dict[str, list[str]] = defaultdict(list)
    for parts in by_id.values():
        if shapes := [part for part in parts if _kind(part).startswith(_SHAPES)]:
            objects += [(_label(shape, parts), _mark(shape, size)) for shape in shapes]
            continue
        for part in parts:
            kind, value = _kind(part), part["value"]
            if kind in ("choices", "taxonomy") and value.keys().isdisjoint(["x", "points", "rle"]):
                choices[str(part.get("from_name", "choice"))] += _names(value, kind)
            elif kind not in _DESCRIPTIONS:
                if "height" in value:
                    raise UserError(f"a result has a box, but the unknown type {kind!r}")
                names = value.get(kind)
                label = str(names[0]).strip() if isinstance(names, list) and names else ""
                skipped.append((label, f"a result of the type {kind}"))
    return objects, skipped, choices


def _kind(result: Record) -> str:
    return json_text(result, "type").lower()


def _names(value: Record, key: str) -> list[str]:
    given = parsing.as_list(value.get(key) or None)
    # A taxonomy gives the path to each name.
    names = [item[-1] if isinstance(item, list) and item else item for item in given]
    return [json_text({key: name}, key) for name in names]


def _label(shape: Record, parts: list[Record]) -> str:
    has_own = _kind(shape).endswith("labels")
    values = [shape["value"]] if has_own else [part["value"] for part in parts]
    labels = [name for value in values for key in _LABEL_KEYS for name in _names(value, key)]
    if len(labels) > 1 or (has_own and not labels):
        raise UserError(f"a region needs one label, but has {', '.join(labels) or 'none'}")
    return labels[0] if labels else layout.DEFAULT_CLASS


def _size(results: list[Record], image: Path) -> tuple[object, object]:
    """Prefer the image's own size, unless it is turned: percentages fit a resized copy too."""
    sized = next((result for result in results if "original_width" in result), {})
    stated = sized.get("original_width"), sized.get("original_height")
    try:
        size = images.upright_size(image)
    except UserError:
        return stated
    return stated if stated == size[::-1] else size


def _mark(shape: Record, size: tuple[object, object]) -> list[float]:
    """Give a region's box, or its point."""
    value = shape["value"]
    across, down = (parsing.number_of(side, "the size of its missing image") / 100 for side in size)

    def pixels(x: str, y: str) -> tuple[float, float]:
        numbers = [parsing.number_of(value.get(key), repr(key)) for key in (x, y)]
        return numbers[0] * across, numbers[1] * down

    if _kind(shape).startswith("keypoint"):
        return [round(place, 2) for place in pixels("x", "y")]
    degrees = parsing.number_of(value.get("rotation") or 0, "'rotation'")
    if _kind(shape).startswith("ellipse"):
        (x, y), (a, b) = pixels("x", "y"), pixels("radiusx", "radiusy")
        return parsing.box_around_ellipse(x, y, a, b, degrees)
    if _kind(shape).startswith("polygon"):
        points = [(x * across, y * down) for x, y in parsing.points_of(value.get("points"))]
    else:  # A rectangle turns about its first corner.
        (x, y), (width, height) = pixels("x", "y"), pixels("width", "height")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        sides = [(a, b) for a in (0, width) for b in (0, height)]
        points = [(x + a * cos - b * sin, y + a * sin + b * cos) for a, b in sides]
    return [round(corner, 2) + 0.0 for corner in parsing.box_around(points)]  # No -0.0.


class UploadFinder:
    """Finds the images of an export, which often names them by their place on the server."""

    def __init__(self, finder: walking.ImageFinder, folder: Path) -> None:
        self._finder = finder
        self._claims: dict[Path, str] = {}
        self._downloaded: dict[str, list[str]] = defaultdict(list)
        for file in sorted(os.listdir(folder)) if folder.is_dir() else []:  # noqa: PTH208
            if file[8:10] == "__":
                self._downloaded[layout.image_name(file[10:])].append(file)

    def locate(self, written: str) -> tuple[str, Path]:
        """Give a name that is the same on any machine, and the file or where it should be."""
        name = written
        if match := _UPLOAD.search(written):
            name = f"images/{layout.image_name(unquote(match[1]))}"
        elif match := _LOCAL_FILE.search(written) or _URL.search(written):
            name = layout.image_name(unquote(match[1])).lstrip("/")
        file = name.rpartition("/")[2]
        download = self._downloaded[file] if len(self._downloaded[file]) == 1 else []
        # Many exports hold no images, so their owners add their own, which have no prefix.
        unprefixed = originals.before_label_studio(file, certain=True)
        for candidate in (name, written, *download, file, unprefixed):
            found = self._finder.find(candidate)
            if os.path.exists(found):  # noqa: PTH110
                if (other := self._claims.setdefault(found, name)) != name:
                    raise UserError(f"{found} could be the image of {other} or of {name}")
                return name, found
        return name, self._finder.find(name)


def is_notes_file(file: Path) -> bool:
    """Recognise the `notes.json` that lists a YOLO export's classes, as COCO would."""
    start = text_files.peek_text(file) if file.name.casefold() == "notes.json" else ""
    return '"categories"' in start and '"images"' not in start


def noted_classes(file: Path) -> dict[int, str]:
    try:
        categories = json.loads(text_files.read_text(file))["categories"]
        return {int(category["id"]): str(category["name"]).strip() for category in categories}
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise UserError(f"{file}: 'categories' must give each class's id and name.") from None
