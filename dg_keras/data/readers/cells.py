"""The objects that a table's row places: by columns of numbers, or in one cell.

A cell may hold WKT, four numbers, or JSON (also as Python prints it): a list of objects, an object
with the keys that a table would have, or Hugging Face's lists under such keys.
"""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from dg_keras.data.io import sheets, text_files
from dg_keras.data.readers import columns, parsing
from dg_keras.data.readers.columns import Geometry
from dg_keras.errors import UserError

Mark = tuple[str, list[float]]
"""An object's class, or "" if it has none of its own, and its box's corners or its point."""
_WKT = re.compile(
    r"(?:SRID=\d+;)?\s*(?:MULTI)?(POINT|POLYGON|LINESTRING)\s*[ZM]*\s*(?=\(|EMPTY)", re.I
)
_BETWEEN_NUMBERS = re.compile(r"\s*[,;]\s*|\s+")


class BareBox(list[float]):
    """A box that was four numbers in a cell, with nothing to say what each of them is."""


def may_hold_shapes(cell: str) -> bool:
    """Tell a shape from what else a column such as `box` or `objects` holds: a name, or a count."""
    is_numbers = re.fullmatch(r"([-+\d.e]+[\s,;]+){2,}[-+\d.e]+;?", cell)
    return bool(re.match(r"[\[({].*\d", cell) or is_numbers or is_wkt(cell))


def is_wkt(cell: str) -> bool:
    return bool(_WKT.match(cell))


def is_point(cell: str) -> bool:
    return bool((kind := _WKT.match(cell)) and kind[1].upper() == "POINT")


def parsed(cell: str) -> Any:
    """Read a cell's list or object, or else give it back."""
    if cell[:1] in ("[", "(", "{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell)
    return cell


def values_in(value: Any, key: str = "") -> list[str]:
    """List a parsed cell's values, one for each of its objects. Records have theirs under `key`."""
    if isinstance(value, dict):
        return values_in(value.get(key))
    if isinstance(value, list | tuple):
        return [own for item in value for own in values_in(item, key)]
    return [sheets.cell_text(value)]


def marks_in(row: Mapping[str, Any], geometry: Geometry, label_key: str = "") -> list[Mark]:
    """Read a row's objects. `label_key` is where those in a cell have their class, if it is odd."""
    values = [row.get(column, "") for column in geometry.columns]
    if all(value is None or value in text_files.BLANK for value in values):
        return []
    if len(values) == 1:
        return _in_value(values[0], geometry, label_key)
    return [("", _shape(values, geometry, geometry.columns))]


def _shape(values: list[Any], geometry: Geometry, names: tuple[str, ...]) -> list[float]:
    numbers = [parsing.number_of(x, repr(name)) for x, name in zip(values, names, strict=True)]
    if geometry.form == "outline":
        return parsing.box_around(zip(numbers[::2], numbers[1::2], strict=True))
    if geometry.form == "center_xywh":
        numbers[:2] = numbers[0] - numbers[2] / 2, numbers[1] - numbers[3] / 2
    return parsing.box_from_size(numbers) if geometry.form.endswith("wh") else numbers


def _in_value(value: Any, geometry: Geometry, label_key: str) -> list[Mark]:
    (column,) = geometry.columns
    if isinstance(value, str):
        if kind := _WKT.match(value):
            return [("", shape) for shape in _in_wkt(value[kind.end() :], kind[1].upper())]
        if text_files.is_no_box(value):
            return []
        if isinstance(value := parsed(value), str):
            several = [part.split() for part in text_files.split_list(value)]
            value = several if {*map(len, several)} == {4} and ";" in value else _numbers(value)
    if isinstance(value, dict):
        return _in_record(value, geometry, label_key)
    if isinstance(value, list | tuple):
        if column == "polygon" and value and all(isinstance(x, list | tuple) for x in value):
            return [("", parsing.box_around(parsing.points_of(list(map(list, value)))))]
        if all(isinstance(item, list | tuple | dict) for item in value):
            return [mark for item in value for mark in _in_value(item, geometry, label_key)]
        if len(value) == 4:
            return [("", BareBox(_shape(list(value), geometry, geometry.columns * 4)))]
    raise UserError(f"{column!r} must be WKT, or the four numbers of a box, or a list of boxes")


def _numbers(text: str) -> list[str]:
    return _BETWEEN_NUMBERS.split(text.strip("[]() "))


def _in_wkt(body: str, kind: str) -> list[list[float]]:
    if kind == "LINESTRING":
        raise UserError("a line gives no box. Outline the object, or put a point on it")
    if body.upper().startswith("EMPTY"):
        return []
    places = [place.split()[:2] for place in re.sub(r"[()]", " ", body).split(",")]
    if body.count("(") != body.count(")") or {*map(len, places)} != {2}:
        raise UserError(f"the WKT is malformed, or cut short: ...{body[-30:]}")
    points = [[parsing.number_of(number, "WKT") for number in place] for place in places]
    return points if kind == "POINT" else [parsing.box_around(points)]


def _in_record(record: dict[Any, Any], outer: Geometry, label_key: str) -> list[Mark]:
    if not record:
        return []
    by_key = {text_files.column_key(str(key)): value for key, value in record.items()}
    if outer.columns == ("region_shape_attributes",):
        return [("", _of_via(by_key))]
    if not (geometry := next(iter(columns.geometries_among(by_key, {})), None)):
        raise UserError(f"an object in {outer.columns[0]!r} has no 'bbox', corners or point")
    own = {column: by_key[text_files.column_key(column)] for column in geometry.columns}
    marks = marks_in(own, geometry._replace(form=outer.form) if len(own) == 1 else geometry)
    if not (keys := [label_key] if label_key else columns.classes_among(by_key, of_objects=True)):
        for key, value in record.items():
            if isinstance(value, list) and any(isinstance(item, str) for item in value):
                raise UserError(f"{key!r} may hold the classes; if so, add --columns label={key}")
        return marks
    classes, *rivals = (by_key.get(text_files.column_key(key)) for key in keys)
    for key, rival in zip(keys[1:], rivals, strict=True):
        if rival and rival != classes and _is_worded(rival) and _is_worded(classes):
            raise UserError(
                f"both {keys[0]!r} and {key!r} could give the classes, and they differ. Say which, "
                f"as with --columns label={key}"
            )
    return labelled(marks, classes, keys[0])


def _is_worded(classes: Any) -> bool:
    """Tell the names of classes from their numbers, which often lie beside them."""
    return bool(re.search(r"[^\W\d]", str(classes)))


def labelled(marks: list[Mark], classes: Any, column: str) -> list[Mark]:
    """Give objects their classes: one for all, or a list with one for each."""
    names = classes if isinstance(classes, list | tuple) else [classes] * len(marks)
    if len(names) != len(marks):
        raise UserError(f"there are {len(marks)} objects, but {column!r} has {len(names)} classes")
    if not all(names := list(map(sheets.cell_text, names))):
        raise UserError(f"{column!r} is empty")
    return [(name, shape) for name, (_, shape) in zip(names, marks, strict=True)]


def _of_via(region: dict[str, Any]) -> list[float]:
    """Read a region of the VGG Image Annotator."""

    def numbers(*keys: str) -> list[float]:
        return [parsing.number_of(region.get(key), repr(key)) for key in keys]

    match region.get("name"):
        case "rect":
            return parsing.box_from_size(numbers("x", "y", "width", "height"))
        case "point":
            return numbers("cx", "cy")
        case "circle" | "ellipse":
            x, y, a, b = numbers("cx", "cy", *(("r", "r") if "r" in region else ("rx", "ry")))
            turn = math.degrees(*numbers("theta")) if "theta" in region else 0
            return parsing.box_around_ellipse(x, y, a, b, turn)
        case "polygon" | "polyline":
            xs, ys = (parsing.as_list(region.get(f"allpoints{axis}")) for axis in "xy")
            return parsing.box_around(parsing.points_of(list(map(list, zip_longest(xs, ys)))))
    raise UserError(f"a region has the unknown shape {region.get('name')!r}")
