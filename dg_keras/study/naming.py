"""Config values keyed as `--set` takes them, such as `lr` and `mldg.alpha`."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from dg_keras.config import value_types
from dg_keras.config.keys import RUN, Config, merged, nested
from dg_keras.errors import UserError, unknown

_LENGTHS = ("steps", "epochs")


def flat(values: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and key != value_types.DESCRIPTIONS:
            prefix = "" if key == "settings" else f"{key}."
            found |= {prefix + inner: leaf for inner, leaf in flat(value).items()}
        else:
            found[str(key)] = value
    return found


def bare(key: str) -> str:
    return key.rpartition(".")[2]


def with_values(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, as `Config.given` has them, with flat `changes` over them."""
    result = dict(values)
    if changes.keys() & _LENGTHS:
        result = {key: old for key, old in result.items() if key not in _LENGTHS}
    for key, value in changes.items():
        if key in Config.model_fields:
            result[key] = value
        elif key.startswith((f"{RUN}.", f"{value_types.DESCRIPTIONS}.")):
            result = merged(result, Config(**nested(key, value)).given())
        else:  # A bare setting would outrank the new one.
            settings = {k: v for k, v in result.get("settings", {}).items() if k != bare(key)}
            result["settings"] = merged(settings, nested(key, value))
    return result


# SEAM Short names for the rows of a table, and finding the row that a user means.


_SELF_EXPLAINING = ("backbone", "detector", "optimizer", "average", "preset", "augment")
"""Keys whose values need no key beside them."""


def row_name(method: str, variant: Mapping[str, Any]) -> str:
    """Such as `erm (resnet50, lr=0.01)`."""
    parts = ", ".join(_part(key, value) for key, value in variant.items())
    return f"{method} ({parts})" if parts else method


def states(name: str, key: str, values: Iterable[Any]) -> bool:
    """Whether a row's name gives its value for a key."""
    parts = re.split(r"[(),] ?", name)[1:]
    return all(_part(key, value) in parts or _part(bare(key), value) in parts for value in values)


def _part(key: str, value: Any) -> str:
    text = value_text(value)
    alone = key in _SELF_EXPLAINING and text != "none" and re.fullmatch(r"[\w+]+", text)
    return text if alone else f"{key}={text}"


def value_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(value_text, value)) or "none"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return repr(float(value)).removesuffix(".0") if isinstance(value, float) else str(value)


def row_named(name: str, rows: Collection[str]) -> str:
    """The row of that name, or else the only one whose name has all its words."""
    if name in rows:
        return name
    fitting = [row for row in rows if _words(name) == _words(row)]
    fitting = fitting or [row for row in rows if _words(name) <= _words(row)]
    if not fitting:
        raise unknown("baseline", name, rows)
    if len(fitting) > 1:
        raise UserError(f"The baseline {name!r} fits several rows: {'; '.join(fitting)}.")
    return fitting[0]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\s(),=]+", name.casefold()))


# SEAM Gathering like items, in the order in which they first come.


Item = TypeVar("Item")


def groups_by(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
