"""What the readers of other tools' annotation formats share."""

import io
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dg_keras.data.dataset import Problem
from dg_keras.data.io import layout, text_files
from dg_keras.data.io import text_files as box_text
from dg_keras.data.io.walking import files_in
from dg_keras.errors import UserError


@contextmanager
def reporting(origin: str, problems: list[Problem]) -> Iterator[None]:
    """Turn a `UserError` into a problem, so that reading goes on and finds the others."""
    try:
        yield
    except UserError as error:
        names_it = str(error).startswith((f"{origin},", f"{origin}:"))
        problems.append(Problem("error", "" if names_it else origin, str(error)))


def content_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is neither empty nor a comment, trimmed, with its number."""
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        line = line.strip().strip("\ufeff\x1a").rstrip(",; \t")
        if line and not re.match(r"#(\s|$)", line):
            yield number, line


def read_lines(path: Path) -> list[tuple[int, str]]:
    return list(content_lines(text_files.read_text(path)))


def first_lines(path: Path) -> list[str]:
    """A few lines of any file, for recognising its format."""
    return [line for _, line in content_lines(text_files.peek_text(path)[:4096])][:10]


def inside(root: Path, written: str) -> Path | None:
    """Exports write `../train/images` or their author's own path; the end of it is ours."""
    parts = [part for part in layout.image_name(written).split("/") if part not in ("", ".", "..")]
    ends = (root.joinpath(*parts[start:]) for start in range(max(len(parts), 1)))
    return next((path for path in ends if os.path.exists(path)), None)  # noqa: PTH110


def number_of(value: object, what: str) -> float:
    """A finite number from a value of JSON or a piece of text."""
    if not isinstance(value, str | int | float) or value == "":
        raise UserError(f"{what} is missing or not a number")
    try:
        return box_text.parse_number(str(value))
    except UserError as error:
        raise UserError(f"{what}: {error}") from None


def corners_from_size(values: object) -> list[float]:
    """`x1 y1 x2 y2` from `[x, y, width, height]`."""
    if not isinstance(values, list) or len(values) != 4:
        raise UserError("'bbox' must be the four numbers [x, y, width, height]")
    x, y, width, height = (number_of(value, "'bbox'") for value in values)
    # Rounding undoes the error of the sum, so that 0.1 + 0.2 is the 0.3 of other formats.
    return [x, y, round(x + width, 9), round(y + height, 9)]


def around(points: Sequence[float]) -> list[float]:
    """The box around `x y x y ...`."""
    xs, ys = points[::2], points[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def around_turned(corners: list[float], degrees: float) -> list[float]:
    """The upright box around one that is turned about its centre."""
    if not degrees:
        return corners
    left, top, right, bottom = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, a, b = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
    across, down = a * cos + b * sin, a * sin + b * cos
    return [round(value, 2) for value in (x - across, y - down, x + across, y + down)]


def around_ellipse(x: float, y: float, a: float, b: float, degrees: float) -> list[float]:
    """The upright box around an ellipse with this centre and these radii."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    return [round(value, 2) for value in (x - across, y - down, x + across, y + down)]


def points_of(points: object) -> list[tuple[float, float]]:
    """From JSON's `[[x, y], ...]`."""
    pairs = points if isinstance(points, list) else []
    if len(pairs) < 2 or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError("'points' must be two or more pairs [x, y]")
    return [(number_of(x, "'points'"), number_of(y, "'points'")) for x, y in pairs]


def stated_size(width: object, height: object) -> tuple[float, float] | None:
    """None where it is left out or is 0, as some tools leave it."""
    try:
        size = number_of(width, "width"), number_of(height, "height")
    except UserError:
        return None
    return size if min(size) > 0 else None


def counted_warnings(paths: Sequence[Path], message: str) -> list[Problem]:
    """One warning for all of `paths`, if there are any."""
    if not paths:
        return []
    return [Problem("warning", str(paths[0]), f"{message} ({len(paths)} such in all)")]


def empty_annotations(path: Path) -> list[Problem]:
    """A failed export leaves these. With no content to go by, no reader claims them."""
    return [
        Problem("warning", str(file), "is empty, so the folder was read without it")
        for file in (files_in(path) if path.is_dir() else [])
        if file.suffix.lower() in (".csv", ".data", ".json", ".xml", ".yaml")
        and not file.stat().st_size
    ]


# SEAM The one reader of JSON files.


Record = dict[str, Any]


def json_start(file: Path) -> str:
    """For recognising a format; "" if the file is not named as JSON."""
    return text_files.peek_text(file).lstrip() if file.suffix.lower() == ".json" else ""


def lower_keys(record: Record) -> Record:
    return {key.strip().lower(): value for key, value in record.items()}


def load_json(path: Path, adapt: Callable[[Record], Record] = lower_keys) -> Any:
    """`adapt` is applied to every object as it is parsed."""

    def record(pairs: list[tuple[str, Any]]) -> Record:
        if len(pairs) > len(found := dict(pairs)):
            repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise ValueError(f"an object has the key {repeated!r} twice")
        return adapt(found)

    text = text_files.read_text(path)
    try:
        return json.loads(text, object_pairs_hook=record)
    except RecursionError:
        raise UserError(f"{path}: the JSON is nested far deeper than annotations are.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from None


def json_text(record: Any, key: str) -> str:
    """A name or an id, with 7, 7.0 and "7" alike."""
    value = record.get(key) if isinstance(record, dict) else None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (str, int) or not str(value).strip():
        raise UserError(f"{key!r} is missing, or is neither text nor a whole number")
    return str(value).strip()


def json_records(record: Any, key: str) -> list[Record]:
    value = record.get(key) if isinstance(record, dict) else None
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f"{key!r} is missing, or is not a list of objects")
    return value
