"""Reading YAML that a user wrote, safely and with messages that name the fault.

YAML cannot tell the name `010` or `no` from a number or a boolean. So such a value keeps the text
that was typed, until `as_wanted` learns from its annotation which of the two is meant.
"""

import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import NoneType
from typing import Annotated, Any, Literal

import yaml

from dg_keras.data.io.text_files import read_text
from dg_keras.errors import UserError

MAX_BYTES = 4 << 20
MAX_DEPTH = 20
MAX_ALIASES = 20  # Aliases of aliases multiply: a few dozen can stand for gigabytes.
_TAG = "tag:yaml.org,2002:"
_CAUSES = {
    r"^ *\t": "is indented with a tab, which counts as 8 columns: indent with spaces",
    r"[^\S \t]": "has a no-break or other special space: type a plain one",
    r"^```": "is a Markdown fence: remove it",
}


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a file of `key: value` lines."""
    if not path.is_file():
        raise UserError(f"No such file: {path}")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES:,} bytes.")
    text = read_text(path)
    try:  # YAML forbids the tabs that people type.
        content = parse(text.expandtabs(), str(path))
    except UserError as error:
        raise UserError(f"{error}{_unseen_causes(text)}") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold `key: value` lines.{_unseen_causes(text)}")
    return {str(key): value for key, value in (content or {}).items()}


def parse(text: str, origin: str) -> Any:
    """Parse YAML. `origin` names the file or the flag in messages."""
    try:
        return _Loader(text, origin).get_single_data()
    except UserError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(error).replace('in "<unicode string>", ', "in ").split())
        raise UserError(f"{origin} is not plain YAML: {reason}") from None


def as_wanted(value: Any, annotation: Any = Any) -> Any:
    """Convert parsed YAML to plain types: to the typed text, if the annotation is only text."""
    if isinstance(value, list):
        return [as_wanted(item, annotation) for item in value]
    if isinstance(value, dict):
        mappings = (typing.get_args(kind) for kind in _kinds(annotation) if _is_mapping(kind))
        keys, items = next((pair for pair in mappings if len(pair) == 2), (Any, Any))
        return {as_wanted(key, keys): as_wanted(item, items) for key, item in value.items()}
    if isinstance(value, int | float) and all(map(_is_text, _kinds(annotation))):
        return _text_of(value)
    return value.value if isinstance(value, _AsTyped) else value


def _text_of(value: float) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _kinds(annotation: Any) -> Iterator[Any]:
    """Yield the types inside unions and sequences."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        yield from map(type, parts)
    elif not parts or _is_mapping(annotation):
        yield annotation
    else:
        for part in parts[:1] if origin is Annotated else parts:
            yield from _kinds(part)


def _is_mapping(kind: Any) -> bool:
    origin = typing.get_origin(kind)
    return isinstance(origin, type) and issubclass(origin, Mapping)


def _is_text(kind: Any) -> bool:
    """Tell whether a type is text, or has no use for a number either."""
    named = isinstance(kind, type) and issubclass(kind, str | PurePath | NoneType)
    return named or kind is ... or _is_mapping(kind)


class _AsTyped:
    """A number or boolean whose `str` is what was typed: `010`, `1.10`, `12:30` or `no`."""

    value: float
    text: str

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


class _TypedInt(_AsTyped, int):
    pass


class _TypedFloat(_AsTyped, float):
    pass


def _with_text(value: float, text: str) -> Any:
    if _text_of(value) == text:
        return value
    number = _TypedFloat(value) if isinstance(value, float) else _TypedInt(value)
    number.value, number.text = value, text
    return number


def _unseen_causes(text: str) -> str:
    """Name the faults that an editor does not show, or that a paste brings along."""
    notes = []
    for pattern, cause in _CAUSES.items():
        for number, line in enumerate(text.splitlines(), start=1):
            if re.search(pattern, line):
                notes.append(f"\nLine {number} {cause}.")
                break
    return "".join(notes)


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, origin: str) -> None:
        super().__init__(text)
        self.origin, self.depth, self.aliases = origin, 0, 0
        self.deep_construct = True  # PyYAML then refuses `!!seq a`, and a list within itself.

    def get_event(self) -> yaml.Event:
        event = super().get_event()
        self.depth += isinstance(event, yaml.CollectionStartEvent)
        self.depth -= isinstance(event, yaml.CollectionEndEvent)
        self.aliases += isinstance(event, yaml.AliasEvent)
        if self.depth > MAX_DEPTH or self.aliases > MAX_ALIASES:
            raise UserError(
                f"{self.origin} is nested over {MAX_DEPTH} levels deep, "
                f"or has over {MAX_ALIASES} aliases."
            )
        return event

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key, before `<<` brings in keys that a mapping may override."""
        mapping = super().compose_mapping_node(anchor)
        lines: dict[Any, int] = {}
        for key, _ in mapping.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                line, readings = key.start_mark.line + 1, {key.value, self.construct_object(key)}
                if earlier := [lines[reading] for reading in readings if reading in lines]:
                    where = f", on lines {earlier[0]} and {line}" if earlier[0] != line else ""
                    raise UserError(f"{self.origin} gives {key.value} twice{where}. Remove one.")
                lines |= dict.fromkeys(readings, line)
        return mapping

    def number_or_boolean(self, node: yaml.ScalarNode) -> Any:
        text = self.construct_scalar(node)
        try:
            if node.tag == f"{_TAG}int" and re.fullmatch(r"[-+]?0[0-9_]+", text):
                return _with_text(int(text.replace("_", "")), text)  # Padded, and not octal.
            return _with_text(yaml.SafeLoader.yaml_constructors[node.tag](self, node), text)
        except (ValueError, LookupError, OverflowError):  # It only looks like one, as `0x_` does.
            return text


for _kind in ("int", "float", "bool"):
    _Loader.add_constructor(_TAG + _kind, _Loader.number_or_boolean)
for _kind in ("timestamp", "value"):  # 2024-06-12 and a lone `=`.
    _Loader.add_constructor(_TAG + _kind, _Loader.construct_scalar)  # type: ignore[type-var]
for _kind in ("binary", "set", "omap", "pairs"):  # No setting takes these.
    _Loader.add_constructor(_TAG + _kind, _Loader.construct_undefined)  # type: ignore[type-var]
