"""What a user asks of a sweep, beyond the config of its runs."""

import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pydantic

from dg_keras.config import presets
from dg_keras.config.keys import Config, merged
from dg_keras.config.value_types import explain
from dg_keras.data.io import yaml_files
from dg_keras.errors import UserError
from dg_keras.study.naming import bare, flat
from dg_keras.study.plan_file import Selection
from dg_keras.training.request import sweep_section

SHARED_KEYS = {"seed", "out", "dataset", "data_dir", "unseen", "split_scheme", "oracle"}
"""All rows are tested on the same images, with the same seeds."""
_NOT_SEARCHED = {*SHARED_KEYS, "algo", "preset", "settings", "val_domains", "val_fraction"}
NO_RANGE = "Several trials need a range to draw from: --search 'lr=log(1e-4, 1e-2)'."
_FORMS = {
    "arm": "name={key: value}, as in 'swad={average: swad}'",
    "vary": "key=[values], as in 'backbone=[resnet18, resnet50]'",
    "search": "key=range, as in 'lr=log(1e-4, 1e-2)'",
}


def _as_methods(value: Any) -> Any:
    if type(value) is str:
        return [name.strip() for name in value.split(",") if name.strip()]
    return [value] if isinstance(value, type | str) else value or ()


class Design(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """A preset's `sweep` section, with the flags of the same names over it."""

    algos: Annotated[tuple[Any, ...], pydantic.BeforeValidator(_as_methods)] = ()
    """Names or classes."""
    arm: dict[str, dict[str, Any]] = {}
    vary: dict[str, list[Any]] = {}
    baseline: str | None = None
    seeds: pydantic.PositiveInt = 3
    trials: pydantic.PositiveInt = 1
    selection: Selection = "source_validation"
    search: dict[str, Any] = {}
    """Without it, trials draw from each method's own ranges."""


def read_design(given: Config, asked: Mapping[str, Any], default_preset: presets.Default) -> Design:
    asked = {key: _mapping(key, value) if key in _FORMS else value for key, value in asked.items()}
    section = sweep_section(given, default_preset)
    had_search = bool(section.get("search"))
    # A flag outranks a preset, so a value that is given is neither searched nor varied.
    fixed = {*given.model_fields_set, *flat(given.settings)}
    for part, rival in (("search", "vary"), ("vary", "search")):
        if isinstance(section.get(part), dict):
            taken = fixed.union(asked.get(rival, ()))
            kept = section[part].items()
            section[part] = {k: v for k, v in kept if taken.isdisjoint({k, bare(str(k))})}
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
    if barred := _NOT_SEARCHED & design.search.keys():
        raise UserError(f"{min(barred)} cannot be searched: it decides what trials are judged on.")
    if both := design.search.keys() & design.vary.keys():
        raise UserError(f"{min(both)} is both varied and searched. Choose one.")
    return design


def _mapping(flag: str, given: Any) -> dict[str, Any]:
    """From a mapping, or from the flag's own texts."""
    found: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {}
    for text in [] if isinstance(given, Mapping) else [given] if isinstance(given, str) else given:
        key, equals, value = (part.strip() for part in str(text).partition("="))
        if not (key and equals):
            raise UserError(f"--{flag} takes {_FORMS[flag]}, not {text!r}.")
        is_bare_list = flag == "vary" and not value.startswith("[")
        parsed = yaml_files.parse(f"[{value}]" if is_bare_list else value, f"--{flag} {text}")
        if flag == "arm" and found.get(key, parsed) != parsed:
            raise UserError(f"The arm {key} is given twice. Rename one.")
        found[key] = parsed
    kinds: dict[str, Any] = {"arm": Mapping, "vary": list | tuple | range}
    for key, value in found.items():
        if not isinstance(value, kinds.get(flag, object)):
            raise UserError(f"--{flag} takes {_FORMS[flag]}, but {key} is {value!r}.")
    return found


# SEAM Seeded random search over declared ranges.


_BOUNDED = re.compile(r"\s*(uniform|log|int|log_int)\s*\(([^,]+),([^,]+)\)\s*")
_AROUND = re.compile(r"around\((\d+\.?\d*)\)")
_FORMS_SEARCH = (
    "uniform(a, b), log(a, b), int(a, b), log_int(a, b), or a list of choices such as [0, 0.5]"
)


@dataclass(frozen=True)
class Range:
    key: str
    kind: str
    values: tuple[Any, ...]
    """The choices, or the two bounds."""

    @classmethod
    def parse(cls, key: str, declared: Any) -> "Range":
        if isinstance(declared, list) and declared:
            return cls(key, "choice", tuple(declared))
        try:
            kind, *bounds = _BOUNDED.fullmatch(declared).groups()  # type: ignore[union-attr]
            low, high = map(float, bounds)
        except (AttributeError, TypeError, ValueError):
            raise UserError(f"The range of {key} is {declared!r}. Write {_FORMS_SEARCH}.") from None
        if not (0 if kind.startswith("log") else -math.inf) < low <= high < math.inf:
            raise UserError(f"The range of {key} needs a ≤ b, and a > 0 for a log: {declared}.")
        if kind.endswith("int") and not (low.is_integer() and high.is_integer()):
            raise UserError(f"The range of {key} needs whole bounds: {declared}.")
        return cls(key, kind, (low, high))

    @classmethod
    def about(cls, key: str, declared: Any, value: Any) -> "Range":
        """As `parse`; and `around(10)` is from a tenth of `value` to ten times it."""
        if not (found := _AROUND.fullmatch(str(declared))):
            return cls.parse(key, declared)
        if not isinstance(value, int | float) or value <= 0:
            return cls(key, "choice", (value,))
        low, high = sorted((value / float(found[1]), value * float(found[1])))
        if isinstance(value, int):
            return cls(key, "log_int", (math.ceil(low), math.floor(high)))
        return cls(key, "log", (low, high))

    def draw(self, seed: int, trial: int) -> Any:
        """The same for every method and fold, and whichever other keys are searched."""
        lot = np.random.default_rng([seed, trial, zlib.crc32(self.key.encode())]).random()
        if self.kind == "choice":
            return self.values[int(lot * len(self.values))]
        whole = self.kind.endswith("int")
        low, high = self.values[0], self.values[1] + whole
        logarithmic = self.kind.startswith("log")
        value = low * (high / low) ** lot if logarithmic else low + lot * (high - low)
        # Rounded, so that machines whose `pow` differs in the last bit still share one plan.
        return math.floor(value) if whole else float(f"{value:.4g}")
