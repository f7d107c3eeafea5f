"""Flat config keys such as `mldg.alpha`, and the names of rows that are made of them."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from dg_keras.config.keys import RUN, Config, merged, nested
from dg_keras.config.value_types import DESCRIPTIONS
from dg_keras.data.dataset import group_by
from dg_keras.errors import UserError, unknown

Item = TypeVar("Item")
LENGTH_KEYS = {"steps", "epochs"}
_SELF_EXPLAINING = ("backbone", "detector", "optimizer", "average", "preset", "augment")
"""Keys whose values need no key beside them in a row's name."""


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Key nested config values as `--set` takes them."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and key != DESCRIPTIONS:
            prefix = "" if key == "settings" else f"{key}."
            found |= {prefix + inner: leaf for inner, leaf in flatten(value).items()}
        else:
            found[str(key)] = value
    return found


def bare_key(key: str) -> str:
    """Drop a key's namespace: `mldg.alpha` gives `alpha`."""
    return key.rpartition(".")[2]


def with_values(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay flat `changes` over `values`, which are as `Config.given` returns them."""
    result = dict(values)
    if changes.keys() & LENGTH_KEYS:
        result = {key: old for key, old in result.items() if key not in LENGTH_KEYS}
    for key, value in changes.items():
        if key in Config.model_fields:
            result[key] = value
        elif key.startswith((f"{RUN}.", f"{DESCRIPTIONS}.")):
            result = merged(result, Config(**nested(key, value)).given())
        else:  # A bare setting would outrank the new one.
            settings = {k: v for k, v in result.get("settings", {}).items() if k != bare_key(key)}
            result["settings"] = merged(settings, nested(key, value))
    return result


def row_name(method: str, variant: Mapping[str, Any]) -> str:
    """Name a row by its method and what sets it apart, as in `erm (resnet50, lr=0.01)`."""
    parts = ", ".join(_name_part(key, value) for key, value in variant.items())
    return f"{method} ({parts})" if parts else method


def name_states(name: str, key: str, values: Iterable[Any]) -> bool:
    """Tell whether a row's name already gives its values for a key."""
    parts = set(re.split(r"[(),] ?", name)[1:])
    return all(parts & {_name_part(key, v), _name_part(bare_key(key), v)} for v in values)


def _name_part(key: str, value: Any) -> str:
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
    """Find the row of that name, or else the only one whose name has all its words."""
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


def listed(names: Sequence[str]) -> str:
    """Join names as in `a, b and c`."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def groups_by(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Gather the items that have equal keys, in the order in which they first come."""
    return list(group_by(items, key).values())


def distinct(items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))
