"""What it means to give a flag twice: lists join, settings are overridden, no input is dropped."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from absl import flags as absl_flags
from absl.flags import Flag, FlagValues

from dg_keras.config.keys import Config, nested
from dg_keras.data.io import yaml_files
from dg_keras.errors import UserError

log = logging.getLogger(__name__)
_SEVERAL = {"dataset", "images"}
_KEYS_OF_INPUTS = {"data_dir", "side_csv", "init_from", "domain_pattern", "group_pattern"}
_COMMA_SEPARATED = {"domain_field", "group_field"}


def allow(flags: FlagValues) -> None:
    """Make each flag combine its values, where absl would keep the last."""
    # A sweep takes several schemes in turn.
    joined = _COMMA_SEPARATED | ({"split_scheme"} if "algos" in flags else set())
    for flag in (flags[name] for name in flags):
        if flag.name in _SEVERAL:
            _combine_with(flag, _one_or_several)
        elif flag.name in joined:
            _combine_with(flag, lambda values: ",".join(dict.fromkeys(values)))
        elif isinstance(flag.parser, absl_flags.ListParser):
            _combine_with(flag, _joined)
        elif not isinstance(flag, absl_flags.MultiFlag):
            _combine_with(flag, None)


def warn_of_disagreement(flags: FlagValues) -> None:
    """Of flags such as --set and --search, whose values are `key=value`."""
    for flag in (flags[name] for name in flags):
        if isinstance(flag, absl_flags.MultiFlag):
            first: dict[str, tuple[str, Any]] = {}
            for given, key, value in _assignments(flags, flag):
                earlier, meant = first.setdefault(key, (given, value))
                if meant != value:
                    _override(key, earlier, given, key not in _KEYS_OF_INPUTS | _SEVERAL)


def _combine_with(flag: Flag, combine: Callable[[list[Any]], Any] | None) -> None:
    parse, values = flag.parse, []

    def parse_another(argument: Any) -> None:
        parse(argument)
        values.append(flag.value)
        if combine:
            flag.value = combine(values)
        elif flag.value != values[0]:
            _override(f"--{flag.name}", values[0], flag.value, _is_setting(flag))

    flag.parse = parse_another  # type: ignore[method-assign]


def _one_or_several(values: list[str]) -> str | list[str]:
    different = list(dict.fromkeys(values))
    return different if different[1:] else different[0]


def _joined(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(item for items in lists for item in items)) if lists[1:] else lists[0]


def _assignments(flags: FlagValues, flag: Flag) -> Iterator[tuple[str, str, Any]]:
    """What was typed, the key that it sets, and to what."""
    for assignment in flag.value or ():
        key, equals, text = (part.strip() for part in assignment.partition("="))
        given = f"--{flag.name} {assignment}"
        if not (key and equals):
            continue  # The command says what it takes.
        if flag.name != "set":
            yield given, key, "".join(text.split())
            continue
        own = "config" if key == "preset" else key
        if key in Config.model_fields and own in flags and flags[own].present:
            yield from _settings(f"--{own} {flags[own].value}", key, flags[own].value)
        yield from _settings(given, key, yaml_files.parse(text, given))


def _settings(given: str, key: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    """As a config reads them, so that `1e-3` is `0.001`, and `a={b: 1}` is `a.b=1`."""
    values = Config(**nested(key, value)).given()
    pending = [*values.pop("settings", {}).items(), *values.items()]
    for name, setting in pending:
        if isinstance(setting, dict):
            pending += [(f"{name}.{inner}", part) for inner, part in setting.items()]
        else:
            yield given, name, setting


def _is_setting(flag: Flag) -> bool:
    """Any other flag names something to read or to make, and a user may have meant both."""
    takes_text = isinstance(flag.value, str)
    return not takes_text or flag.name in Config.model_fields.keys() - _KEYS_OF_INPUTS


def _override(name: str, first: object, second: object, is_setting: bool) -> None:
    twice = f"{name} is given twice, as {first} and as {second}."
    if not is_setting:
        raise UserError(f"{twice} It takes one value.")
    log.warning("Warning: %s The latter holds.", twice)
