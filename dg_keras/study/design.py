"""What a user asks of a sweep beyond the config of its runs, and the ranges that trials draw."""

import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from dg_keras.config.keys import Config, explain, merged
from dg_keras.data.io import yaml_files
from dg_keras.errors import UserError
from dg_keras.study.naming import bare_key, flatten
from dg_keras.study.plan_file import Selection

SHARED_KEYS = {"seed", "out", "dataset", "data_dir", "unseen", "split_scheme", "oracle"}
"""The keys that no row may change: all rows are tested on the same images, with the same seeds."""
NO_RANGE = "Several trials need a range to draw from: --search 'lr=log(1e-4, 1e-2)'."
_NOT_SEARCHED = {*SHARED_KEYS, "algo", "preset", "settings", "val_domains", "val_fraction"}
_FLAG_FORMS = {
    "arm": (Mapping, "name={key: value}, as in 'swad={average: swad}'"),
    "vary": (list | tuple | range, "key=[values], as in 'backbone=[resnet18, resnet50]'"),
    "search": (object, "key=range, as in 'lr=log(1e-4, 1e-2)'"),
}
"""For each flag that takes `key=value`, the type of the value, and the form in words."""
_BOUNDED = re.compile(r"\s*(uniform|log|int|log_int)\s*\(([^,]+),([^,]+)\)\s*")


def _as_methods(value: Any) -> Any:
    if type(value) is str:
        return [name.strip() for name in value.split(",") if name.strip()]
    return [value] if isinstance(value, type | str) else value or ()


class Design(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """A preset's `sweep` section, with the arguments of `dg.sweep` over it."""

    algos: Annotated[tuple[Any, ...], pydantic.BeforeValidator(_as_methods)] = ()
    arm: dict[str, dict[str, Any]] = {}
    vary: dict[str, list[Any]] = {}
    baseline: str | None = None
    seeds: pydantic.PositiveInt = 3
    trials: pydantic.PositiveInt = 1
    selection: Selection = "source_validation"
    search: dict[str, Any] = {}
    """The ranges to draw from. Without any, trials draw from each method's own."""


def read_design(given: Config, asked: Mapping[str, Any], section: dict[str, Any]) -> Design:
    """Lay the arguments that are `asked` over the presets' `sweep` section, and check them."""
    asked = {k: _mapping(k, value) if k in _FLAG_FORMS else value for k, value in asked.items()}
    had_search = bool(section.get("search"))
    # A flag outranks a preset, so a value that is given is neither searched nor varied.
    fixed = {*given.model_fields_set, *flatten(given.settings)}
    for part, rival in (("search", "vary"), ("vary", "search")):
        if isinstance(own := section.get(part), dict):
            taken = fixed.union(asked.get(rival, ()))
            kept = {k: v for k, v in own.items() if taken.isdisjoint({k, bare_key(str(k))})}
            section = section | {part: kept}
    try:
        design = Design(**merged(section, asked))
    except pydantic.ValidationError as error:
        raise UserError(explain(error)) from None
    if "algo" in design.vary:
        if "algos" in asked:
            raise UserError("Give --algos or --vary algo=[...], not both.")
        design.algos = tuple(design.vary.pop("algo"))
    if design.trials > 1 and had_search and not design.search:
        raise UserError(NO_RANGE)
    if design.trials == 1 and asked.get("search"):
        raise UserError("--search draws the settings of trials: add --trials, such as 8.")
    if design.trials == 1 and design.selection == "oracle":
        raise UserError("--selection oracle chooses among trials: add --trials, such as 8.")
    if barred := _NOT_SEARCHED & design.search.keys():
        raise UserError(f"{min(barred)} cannot be searched: it decides what trials are judged on.")
    if both := design.search.keys() & design.vary.keys():
        raise UserError(f"{min(both)} is both varied and searched. Choose one.")
    return design


def _mapping(flag: str, given: Any) -> dict[str, Any]:
    """Read the value of `--arm`, `--vary` or `--search`: a mapping, or `key=value` texts."""
    kind, form = _FLAG_FORMS[flag]
    found, texts = {}, [given] if isinstance(given, str) else given
    if isinstance(given, Mapping):
        found, texts = dict(given), []
    for text in texts:
        key, equals, value = (part.strip() for part in str(text).partition("="))
        if not (key and equals):
            raise UserError(f"--{flag} takes {form}, not {text!r}.")
        if flag == "vary" and not value.startswith("["):
            value = f"[{value}]"
        parsed = yaml_files.parse(value, f"--{flag} {text}")
        if flag == "arm" and found.get(key, parsed) != parsed:
            raise UserError(f"The arm {key} is given twice. Rename one.")
        found[key] = parsed
    for key, value in found.items():
        if not isinstance(value, kind):
            raise UserError(f"--{flag} takes {form}, but {key} is {value!r}.")
    return found


@dataclass(frozen=True)
class Range:
    """The values that a random search may draw for one key."""

    key: str
    kind: str
    values: tuple[Any, ...]
    """The choices, or the two bounds."""

    @classmethod
    def parse(cls, key: str, declared: Any) -> Self:
        if isinstance(declared, list) and declared:
            return cls(key, "choice", tuple(declared))
        try:
            kind, *bounds = _BOUNDED.fullmatch(declared).groups()  # type: ignore[union-attr]
            low, high = map(float, bounds)
        except (AttributeError, TypeError, ValueError):
            raise UserError(
                f"The range of {key} is {declared!r}. Write uniform(a, b), log(a, b), int(a, b), "
                "log_int(a, b), or a list of choices such as [0, 0.5]."
            ) from None
        if not (0 if kind.startswith("log") else -math.inf) < low <= high < math.inf:
            raise UserError(f"The range of {key} needs a ≤ b, and a > 0 for a log: {declared}.")
        if kind.endswith("int") and not (low.is_integer() and high.is_integer()):
            raise UserError(f"The range of {key} needs whole bounds: {declared}.")
        return cls(key, kind, (low, high))

    @classmethod
    def about(cls, key: str, declared: Any, value: Any) -> Self:
        """Parse a method's own range. `around(10)` is from a tenth of `value` to ten times it."""
        if not (found := re.fullmatch(r"around\((\d+\.?\d*)\)", str(declared))):
            return cls.parse(key, declared)
        if not isinstance(value, int | float) or value <= 0:
            return cls(key, "choice", (value,))
        low, high = sorted((value / float(found[1]), value * float(found[1])))
        if isinstance(value, int):
            return cls(key, "log_int", (math.ceil(low), math.floor(high)))
        return cls(key, "log", (low, high))

    def draw(self, seed: int, trial: int) -> Any:
        """Draw a value: the same for every method and fold, whichever other keys are searched."""
        share = np.random.default_rng([seed, trial, zlib.crc32(self.key.encode())]).random()
        if self.kind == "choice":
            return self.values[int(share * len(self.values))]
        is_whole, is_log = self.kind.endswith("int"), self.kind.startswith("log")
        low, high = self.values
        if is_whole:
            high += 1
        value = low * (high / low) ** share if is_log else low + share * (high - low)
        # Rounded, so that machines whose `pow` differs in the last bit still share one plan.
        return math.floor(value) if is_whole else float(f"{value:.4g}")
