"""Parse lines, JSON, XML, shapes and fields, and turn what is malformed into problems."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from dg_keras.data.dataset import Problem
from dg_keras.data.io import layout, text_files
from dg_keras.errors import UserError

Record = dict[str, Any]
LabelledBox = tuple[str, list[float]]
"""An object's class, and its box. That is empty if the object is named but not drawn."""
LabelledPoint = tuple[str, list[float]]
SkippedShape = tuple[str, str]  # The class and kind of a shape that gives no box, such as a line.
_Parse = Callable[[Any], Any]
NAMED_TAG = re.compile(r"([^:=]+)[:=](.+)")  # Such as `site:north`, which is no class.


class _AlreadyReportedError(UserError):
    """Leaves out an image whose faults are among the problems already."""


@contextmanager
def reporting(origin: str, problems: list[Problem]) -> Iterator[None]:
    """Turn a `UserError` into a problem, so that reading goes on and finds the others."""
    try:
        yield
    except _AlreadyReportedError:
        pass
    except UserError as error:
        where = "" if str(error).startswith(f"{origin},") else origin
        problems.append(Problem("error", where, str(error).removeprefix(f"{origin}: ")))


def parse_all(parse: _Parse, parts: Sequence[tuple[str, Any]], problems: list[Problem]) -> list:
    """Parse an image's parts. Report each malformed one, and then leave the `reporting` block."""
    parsed = _parse_each(parse, parts, problems)
    if len(parsed) < len(parts):
        raise _AlreadyReportedError
    return parsed


def parse_rows(parse: _Parse, table: text_files.CsvTable) -> tuple[list, list[Problem]]:
    """Parse a table's rows. Those that are malformed become problems."""
    problems = list(table.problems)
    return _parse_each(parse, ((row.origin, row) for row in table.rows), problems), problems


def _parse_each(parse: _Parse, parts: Iterable[tuple[str, Any]], problems: list[Problem]) -> list:
    parsed = []
    for origin, part in parts:
        try:
            parsed.append(parse(part))
        except UserError as error:
            problems.append(Problem("error", origin, str(error)))
    return parsed


def numbered(where: str, parts: Iterable[Any]) -> list[tuple[str, Any]]:
    """Give each part an origin for messages: `where` and its number, from 1."""
    return [(f"{where} {number}", part) for number, part in enumerate(parts, start=1)]


def counted_warnings(places: Sequence[Path | str], message: str) -> list[Problem]:
    """Make one warning for all of `places`, if there are any."""
    if not places:
        return []
    return [Problem("warning", str(places[0]), f"{message} ({len(places)} such in all)")]


def is_video(name: str) -> bool:
    return bool(re.search(r"\.(avi|asf|flv|m4v|mkv|mov|mp4|mpe?g|wmv)$", name, re.I))


def means_empty(label: str) -> bool:
    """Tell whether a class is a camera trap's word for a frame with nothing in it."""
    return label.casefold() in ("empty", "blank", "nothing")


# Lines of text


def content_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is neither empty nor a comment, trimmed, with its number."""
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        line = line.strip().strip("\ufeff\x1a").rstrip(",; \t")
        if line and not re.match(r"#(\s|$)", line):
            yield number, line


def read_lines(file: Path) -> list[tuple[str, str]]:
    """Read a file's `content_lines`, each with its origin for messages."""
    lines = content_lines(text_files.read_text(file))
    return [(f"{file}, row {number}", line) for number, line in lines]


def first_lines(file: Path) -> list[str]:
    """Read a few lines of any file, to recognise its format."""
    return [line for _, line in content_lines(text_files.peek_text(file)[:4096])][:10]


def find_under(root: Path, written: str) -> Path | None:
    """Find the longest end of a path under `root`: exports hold paths of their authors' disks."""
    parts = [part for part in layout.image_name(written).split("/") if part not in ("", ".", "..")]
    ends = (root.joinpath(*parts[start:]) for start in range(max(len(parts), 1)))
    return next(filter(os.path.exists, ends), None)


# JSON and XML


def json_start(file: Path, *suffixes: str) -> str:
    """Read the start of a `.json` file, or one with `suffixes`, to recognise it. Others give ""."""
    is_json = file.suffix.lower() in (suffixes or [".json"])
    return text_files.peek_text(file).lstrip() if is_json else ""


def lower_keys(record: Record) -> Record:
    return {key.strip().lower(): value for key, value in record.items()}


def load_json(path: Path, adapt: Callable[[Record], Record] = lower_keys) -> Any:
    """Read a JSON file, and apply `adapt` to every object as it is parsed."""

    def record(pairs: list[tuple[str, Any]]) -> Record:
        found = dict(pairs)
        if len(found) < len(pairs):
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
    """Get a name or an id from an object. 7, 7.0 and "7" are alike."""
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


def as_list(value: Any) -> list[Any]:
    if value in (None, ""):
        return []
    return value if isinstance(value, list) else [value]


def is_true(flag: object) -> bool:
    return str(flag).lower() in ("true", "1")


def load_xml(file: Path, most_bytes: int) -> Element:
    """Read an XML file's outer element, with every tag in lower case and without its namespace."""
    try:
        if file.stat().st_size > most_bytes:
            raise ValueError(f"the file is over the limit of {most_bytes:,} bytes")
        root = ElementTree.fromstring(file.read_bytes().lstrip())
    except DefusedXmlException:
        raise UserError(f"{file}: XML entities are not loaded; write the values in place") from None
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise UserError(f"{file}: not readable as XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


# Numbers and shapes. A box is `x1 y1 x2 y2`.


def number_of(value: object, what: str) -> float:
    """Get a finite number from a value of JSON or a piece of text. `what` names it in errors."""
    if not isinstance(value, str | int | float) or value == "":
        raise UserError(f"{what} is missing or not a number")
    try:
        return text_files.parse_number(str(value))
    except UserError as error:
        raise UserError(f"{what}: {error}") from None


def points_of(points: object, fewest: int = 2) -> list[list[float]]:
    pairs = as_list(points)
    if len(pairs) < fewest or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f"'points' must be {'two' if fewest > 1 else 'one'} or more pairs [x, y]")
    return [[number_of(x, "'points'"), number_of(y, "'points'")] for x, y in pairs]


def box_from_size(values: object) -> list[float]:
    if not isinstance(values, list) or len(values) != 4:
        raise UserError("'bbox' must be the four numbers [x, y, width, height]")
    x, y, width, height = (number_of(value, "'bbox'") for value in values)
    # Rounding undoes the error of the sum, so that 0.1 + 0.2 is the 0.3 of other formats.
    return [x, y, round(x + width, 9), round(y + height, 9)]


def scaled(box: Sequence[float], size: Sequence[float]) -> list[float]:
    """Turn a box's fractions of an image's width and height into pixels."""
    return [round(value * side, 2) for value, side in zip(box, [*size, *size], strict=True)]


def box_around(points: Iterable[Sequence[float]]) -> list[float]:
    xs, ys = zip(*points, strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def box_around_turned(box: list[float], degrees: float) -> list[float]:
    """Find the upright box around one that is turned about its centre."""
    if not degrees:
        return box
    left, top, right, bottom = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, a, b = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
    across, down = a * cos + b * sin, a * sin + b * cos
    return [round(value, 2) for value in (x - across, y - down, x + across, y + down)]


def box_around_ellipse(x: float, y: float, a: float, b: float, degrees: float) -> list[float]:
    """Find the upright box around an ellipse with the centre `x y` and the radii `a b`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    return [round(value, 2) for value in (x - across, y - down, x + across, y + down)]


# An example's `fields`: all else that an annotation says of it, as text for `--domain_field`.


def joined_fields(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Make fields of names and values. Several values under one name are joined by `+`."""
    return {name: "+".join(sorted(values)) for name, values in _by_name(pairs).items()}


def agreed_fields(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Make fields of the attributes on which an image's boxes agree."""
    return {name: min(values) for name, values in _by_name(pairs).items() if len(values) == 1}


def tag_fields(tags: Sequence[str]) -> dict[str, str]:
    """Make the field `tags`, and a field of its own of each tag such as `site:north`."""
    named = [(match[1], match[2]) for match in map(NAMED_TAG.fullmatch, tags) if match]
    return joined_fields(named + [("tags", tag) for tag in tags])


def json_fields(record: Record, depth: int = 2) -> dict[str, str]:
    """Make fields of an object. A nested value goes by its own key, unless an outer has that."""
    inner: dict[str, str] = {}
    own = []
    for key, value in record.items():
        texts = list(map(_as_text, as_list(value)))
        if isinstance(value, dict) and depth:
            inner |= json_fields(value, depth - 1)
        elif isinstance(value, list) and key in ("tags", "user_tags"):
            inner |= tag_fields(texts)
        else:
            own += [(key, text) for text in texts]
    return inner | joined_fields(own)


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if isinstance(value, str | int | float) else ""


def _by_name(pairs: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    values = defaultdict(set)
    for name, value in pairs:
        if value.strip() not in ("", "__undefined__"):  # CVAT's list in which nothing is chosen
            values[name.strip()].add(" ".join(value.split()))
    return values
