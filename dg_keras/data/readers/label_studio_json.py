"""Label Studio's own JSON: a list of tasks, whose regions are in percent of the image."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Problem
from dg_keras.data.io import images, layout, walking
from dg_keras.data.io import layout as naming
from dg_keras.data.readers import fields, label_studio, parsing
from dg_keras.data.readers import parsing as json_files
from dg_keras.data.readers.annotation_files import AnnotationFile, read_each
from dg_keras.data.readers.findings import Findings, Labelled, Skipped
from dg_keras.data.readers.parsing import Record
from dg_keras.errors import UserError

_ANNOTATIONS = re.compile(r'"(annotations|completions)"\s*:\s*\[', re.I)
_OF_A_TASK = re.compile(r'"result"\s*:\s*\[|"data"\s*:\s*\{', re.I)
_DEFAULT_NAME = re.compile(r"(project-\d+)-at-[-\w]+")
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
_WITH_EXTENT = ("rectangle", "polygon", "ellipse")
_DESCRIPTIONS = ("choices", "taxonomy", "textarea", "number", "rating", "datetime")
_CLASS_CONTROLS = ("label", "class", "category", "choice")


def owns(file: Path) -> bool:
    start = json_files.json_start(file)
    return start.startswith("[") and bool(_ANNOTATIONS.search(start) and _OF_A_TASK.search(start))


def read(path: Path, files: Sequence[Path]) -> DomainDataset:
    return read_each(path, files, list(filter(owns, files)), _read_file)


def _read_file(file: AnnotationFile, found: Findings) -> None:
    if match := _DEFAULT_NAME.fullmatch(file.domain):
        folders = layout.folders_of(file.path, file.root)
        file = replace(file, domain=layout.domain_of(folders, match[1] if file.per_domain else ""))
    pictures = label_studio.Images(file.finder(), file.path.parent / "images")
    not_done = []
    for number, task in enumerate(json_files.load_json(file.path), start=1):
        origin = f"{file.path}, task {number}"
        with parsing.reporting(origin, found.problems):
            if not isinstance(task, dict) or not isinstance(task.get("data"), dict):
                raise UserError("'data' is missing")
            if (results := _results(task, origin, found.problems)) is None:
                not_done.append(file.path)
                continue
            key = _image_key(task["data"])
            name, image = pictures.locate(
                naming.image_name(json_files.json_text(task["data"], key))
            )
            size = _size(results, image)
            objects, skipped, choices = _regions_and_choices(results, size)
            described = fields.of_json({k: v for k, v in task["data"].items() if k != key})
            described |= fields.gathered((c, v) for c, values in choices.items() for v in values)
            example = file.example(name, image, origin, described)
            found.add(example, objects, tags=_classes(choices), skipped=skipped, size=size)
    message = "a task that is skipped or not yet annotated is left out"
    found.problems += parsing.counted_warnings(not_done, message)


def _results(task: Record, origin: str, problems: list[Problem]) -> list[Record] | None:
    """Those of the ground truth, or else of the last annotation. Predictions are no labels."""
    given = json_files.json_records(task, "completions" if "completions" in task else "annotations")
    done = [annotation for annotation in given if not _is_set(annotation.get("was_cancelled"))]
    done = [annotation for annotation in done if _is_set(annotation.get("ground_truth"))] or done
    if len(done) > 1:
        message = f"of {len(done)} annotations the last is read; mark another as the ground truth"
        problems.append(Problem("warning", origin, message + " to choose it"))
    return json_files.json_records(done[-1], "result") if done else None


def _is_set(flag: object) -> bool:
    return str(flag).lower() in ("true", "1")


def _image_key(data: Record) -> str:
    """The project's template names it, most often `image`."""
    if "image" in data:
        return "image"
    suffixes = tuple(walking.IMAGE_SUFFIXES)
    keys = [key for key, value in data.items() if str(value).lower().endswith(suffixes)]
    if len(keys) != 1:
        raise UserError(f"'data' must name one image, but names {len(keys)}")
    return keys[0]


def _regions_and_choices(
    results: list[Record], size: tuple[object, object]
) -> tuple[list[Labelled], list[Skipped], dict[str, list[str]]]:
    """The boxes, the regions that give none, and what each control chose for the whole image."""
    by_id = defaultdict(list)  # A shape, its labels and its choices may be separate results.
    for number, result in enumerate(results):
        if isinstance(result.get("value"), dict):
            by_id[str(result.get("id", number))].append(result)
        elif result.get("type") != "relation":
            raise UserError(f"result {number + 1} has no 'value'")
    objects, skipped = [], []
    choices: dict[str, list[str]] = defaultdict(list)
    for parts in by_id.values():
        kinds = [json_files.json_text(part, "type").lower() for part in parts]
        shapes = [p for p, kind in zip(parts, kinds, strict=True) if kind.startswith(_WITH_EXTENT)]
        for shape in shapes:
            objects.append((_label(shape, parts), _corners(shape, size)))
        for part, kind in () if shapes else zip(parts, kinds, strict=True):
            if kind in ("choices", "taxonomy") and not {"x", "points", "rle"} & set(part["value"]):
                choices[str(part.get("from_name", "choice"))] += _names(part["value"], kind)
            elif "height" in part["value"] and kind not in _DESCRIPTIONS:
                raise UserError(f"a result has a box, but the unknown type {kind!r}")
            elif kind not in _DESCRIPTIONS:
                names = part["value"].get(kind)
                label = str(names[0]).strip() if isinstance(names, list) and names else ""
                skipped.append((label, f"a result of the type {kind}"))
    return objects, skipped, choices


def _classes(choices: dict[str, list[str]]) -> list[str]:
    """Among several controls, others than that of the class describe the image."""
    controls = [name for name in choices if name.casefold() in _CLASS_CONTROLS]
    controls = controls or [name for name in choices if name not in ("domain", "split")]
    return [value for control in controls for value in choices[control]]


def _names(value: Record, key: str) -> list[str]:
    """A taxonomy gives the path to each name."""
    given = value.get(key) or []
    names = (
        [item[-1] if isinstance(item, list) and item else item for item in given]
        if isinstance(given, list)
        else [given]
    )
    return [json_files.json_text({key: name}, key) for name in names]


def _label(shape: Record, parts: list[Record]) -> str:
    own = [shape] if shape["type"].lower().endswith("labels") else parts
    labels = [name for part in own for key in _LABEL_KEYS for name in _names(part["value"], key)]
    if len(labels) > 1 or (not labels and shape["type"].lower().endswith("labels")):
        raise UserError(f"a region needs one label, but has {', '.join(labels) or 'none'}")
    return labels[0] if labels else naming.DEFAULT_CLASS


def _size(results: list[Record], image: Path) -> tuple[object, object]:
    """Percentages fit a resized copy too, so the image's own size counts, unless it is turned."""
    sized = next((result for result in results if "original_width" in result), {})
    stated = sized.get("original_width"), sized.get("original_height")
    with suppress(UserError):
        size = images.upright_size(image)
        return stated if stated == size[::-1] else size
    return stated


def _corners(shape: Record, size: tuple[object, object]) -> list[float]:
    value = shape["value"]
    across, down = (parsing.number_of(side, "the size of its missing image") / 100 for side in size)

    def pixels(x: str, y: str) -> tuple[float, float]:
        numbers = [parsing.number_of(value.get(key), repr(key)) for key in (x, y)]
        return numbers[0] * across, numbers[1] * down

    degrees = parsing.number_of(value.get("rotation") or 0, "'rotation'")
    if shape["type"].lower().startswith("ellipse"):
        return parsing.around_ellipse(*pixels("x", "y"), *pixels("radiusx", "radiusy"), degrees)
    if shape["type"].lower().startswith("polygon"):
        points = [(x * across, y * down) for x, y in parsing.points_of(value.get("points"))]
    else:  # A rectangle turns about its first corner.
        (x, y), (width, height) = pixels("x", "y"), pixels("width", "height")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        sides = [(a, b) for a in (0, width) for b in (0, height)]
        points = [(x + a * cos - b * sin, y + a * sin + b * cos) for a, b in sides]
    return [round(v, 2) + 0.0 for v in parsing.around([v for point in points for v in point])]
