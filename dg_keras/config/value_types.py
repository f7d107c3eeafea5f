"""The types of config keys, and the other forms in which each may be written."""

from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    WrapValidator,
)

from dg_keras.config import user_code
from dg_keras.config.methods import METHODS
from dg_keras.data.dataset import DomainDataset
from dg_keras.data.io.yaml_files import as_wanted, read_mapping
from dg_keras.data.readers.columns import parse_named
from dg_keras.errors import UserError

DESCRIPTIONS = "descriptions"
"""The one config key whose value is a mapping of the user's own names."""
AUGMENTATIONS = (
    "crop", "scale", "flip", "vertical_flip", "colour", "grey", "randaugment", "corruptions",
    "noise", "blur", "jpeg", "fog", "contrast", "darkness", "pixelate", "zoom", "stain", "camera",
)  # fmt: skip
VIEW_KEYS = ("views", "augment", "view_spread")
CHOSEN_KEYS = (*VIEW_KEYS, "l2", "sampling", "balance_classes")
"""The keys that `choose` takes."""


def _as_list(value: Any) -> Any:
    """Let `a,b` and a lone value stand for lists, as they do in flags."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if isinstance(value, int) or callable(value):
        return [value]
    return [] if value is None else value


def _as_extent(value: Any) -> Any:
    """Read `true` as `all`, where it would count as one stage."""
    if isinstance(value, bool):
        return "all" if value else "none"
    return value


def _as_strength(value: Any) -> Any:
    """Read `true` as `auto`, where it would count as 1."""
    if isinstance(value, bool | None):
        return "auto" if value else "none"
    return value


def _name_or_object(value: Any, as_text: Callable[[Any], str]) -> str:
    """Let a data set, a class or a function stand where a config has a name."""
    if isinstance(value, user_code.PythonObject):
        return value
    if isinstance(value, DomainDataset):
        return user_code.python_object(value, value.name)
    if isinstance(value, type) and value.__module__.startswith("dg_keras.algorithms."):
        for name, method in METHODS.items():
            if method.class_name == value.__name__:
                return name
    if hasattr(value, "__name__") and callable(value):
        return user_code.python_object(value, value.__name__)
    return as_text(str(value) if isinstance(value, PurePath) else value)


def _one_or_several(value: Any, as_text: Callable[[Any], str]) -> str | tuple[str, ...]:
    given = value if isinstance(value, list | tuple) and value else [value]
    sources = tuple(_name_or_object(source, as_text) for source in given)
    return sources if len(sources) > 1 else sources[0]


def _augmentation(value: Any, as_text: Callable[[Any], str]) -> str:
    name = _name_or_object(value, as_text)
    if name not in AUGMENTATIONS and not user_code.is_users(name):
        raise ValueError(f"choose from {', '.join(map(repr, AUGMENTATIONS))} and FILE.py:function")
    return name


def _one_or_three(bands: tuple[int, ...]) -> tuple[int, ...]:
    if len(bands) not in (0, 1, 3):
        raise ValueError("give three, for red, green and blue, as in 3,2,1; or one, for grey")
    return bands


def _low_and_high(ends: tuple[float, ...]) -> tuple[float, ...]:
    if ends and not (len(ends) == 2 and ends[0] < ends[1]):
        raise ValueError("give the value for black and then a higher one for white, as in 0,10000")
    return ends


def _kept_bits(bits: int) -> int:
    if bits not in (16, 8, 4):
        raise ValueError("give 16, 8 or 4")
    return bits


def _as_choices(given: Any) -> Any:
    """Read `false` and `none` as no choices, and require a list of candidates for each key."""
    if not given or given == "none":
        return {}
    if not isinstance(given, Mapping):
        raise ValueError("give candidates by key, as in {l2: [0.01, 0.1]}, or {} for none")
    for key, candidates in given.items():
        if key not in CHOSEN_KEYS:
            raise ValueError(
                f"it takes only {', '.join(CHOSEN_KEYS)}. A sweep's --search tries any other key"
            )
        if not (isinstance(candidates, list | tuple) and candidates):
            raise ValueError(f"give {key} a list of candidates, in square brackets")
    return given


def read_descriptions(given: Any) -> dict[str, tuple[str, ...]]:
    """Read each class's texts from a mapping, or from a YAML file of one."""
    origin = DESCRIPTIONS
    if isinstance(given, str | PurePath):
        origin, given = str(given), read_mapping(Path(given).expanduser())
        if not given:
            raise UserError(f"{origin} describes no class. Write `class: description` lines.")
    if not isinstance(given, Mapping | None):
        raise UserError(
            f"{DESCRIPTIONS} takes a YAML file, or a mapping such as {{rust: a rusty leaf}}."
        )
    found = {}
    for name, value in (given or {}).items():
        texts = as_wanted(list(value) if isinstance(value, list | tuple) else [value], str)
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise UserError(
                f"In {origin}, {name} needs a text or a list of texts, not {value!r:.200}. "
                "Put quotes round a text that holds a colon or a comma."
            )
        if name is None:
            raise UserError(f'In {origin}, a class has no name. One called null is written "null".')
        found[as_wanted(name, str)] = tuple(" ".join(text.split()) for text in texts)
    return found


def _as_pairs(given: Any) -> str | None:
    return ",".join(f"{role}={column}" for role, column in parse_named(given).items()) or None


Columns = Annotated[str | None, BeforeValidator(_as_pairs)]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=0, lt=2**32)]
Algo = Annotated[str, WrapValidator(_name_or_object)]
Data = Annotated[str | tuple[str, ...], WrapValidator(_one_or_several)]
Augmentation = Annotated[str, WrapValidator(_augmentation)]
Augmentations = Annotated[tuple[Augmentation, ...], BeforeValidator(_as_list)]
Sizes = Annotated[tuple[PositiveInt, ...], BeforeValidator(_as_list)]
Bands = Annotated[Sizes, AfterValidator(_one_or_three)]
ValueRange = Annotated[tuple[float, ...], BeforeValidator(_as_list), AfterValidator(_low_and_high)]
Extent = Annotated[Literal["all", "none"] | Count, BeforeValidator(_as_extent)]
Bits = Annotated[int, AfterValidator(_kept_bits)] | Literal["auto"]
Strength = Annotated[Literal["none", "auto"] | PositiveFloat, BeforeValidator(_as_strength)]
Choices = Annotated[dict[str, list[Any]], BeforeValidator(_as_choices)]
Descriptions = Annotated[dict[str, tuple[str, ...]], BeforeValidator(read_descriptions)]


def explain(error: ValidationError, key: str | None = None) -> str:
    """Word pydantic's error with a line for each bad key, however many of its types refused it."""
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        name = key or problem["loc"][0]
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, UserError):
            return str(cause)
        reason = problem["msg"].removeprefix("Value error, ")
        reasons.setdefault(f"{name} cannot be {problem['input']!r:.200}", []).append(reason)
    return "\n".join(f"{what}: {'; or '.join(why)}." for what, why in reasons.items())
