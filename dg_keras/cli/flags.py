"""Parsing flags, combining the values of a repeated one, and the flags that commands share.

A flag that is named after a config key takes its help and its type from `Config`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from absl import flags as absl

from dg_keras.config.keys import Config
from dg_keras.config.methods import METHODS
from dg_keras.config.presets import preset_names
from dg_keras.errors import UserError, unknown

_PARSERS: dict[type, Any] = {
    str: absl.ArgumentParser(),
    int: absl.IntegerParser(),
    float: absl.FloatParser(),
    list: absl.ListParser(),
}
INPUT_KEYS = {"data_dir", "side_csv", "init_from", "domain_pattern", "group_pattern"}
"""Config keys that name an input. A second value is refused, since the user may mean both."""
last = itemgetter(-1)


def one_or_several(values: list[str]) -> str | list[str]:
    different = list(dict.fromkeys(values))
    return different if len(different) > 1 else different[0]


def joined_by_commas(values: list[str]) -> str:
    return ",".join(dict.fromkeys(values))


def given_twice(name: str, first: object, second: object) -> UserError:
    return UserError(f"{name} is given twice, as {first} and as {second}. It takes one value.")


@dataclass(frozen=True)
class Flag:
    """A flag's help, the type of its value, and how the values of a repeated flag are combined.

    Without `combine`, lists are joined, the last number wins, and a second text is refused.
    """

    help: str
    kind: type = str
    combine: Callable[[list[Any]], Any] | None = None

    def value_of(self, name: str, values: list[Any]) -> Any:
        if self.combine:
            return self.combine(values)
        if self.kind is list and len(values) > 1:
            return list(dict.fromkeys(item for items in values for item in items))
        if self.kind is str and len(different := list(dict.fromkeys(values))) > 1:
            raise given_twice(f"--{name}", different[0], different[1])
        return values[-1]


@dataclass(frozen=True)
class Command:
    """A function whose keywords are flags, and whose docstring is the command's help.

    Its parameters without a default are required. One called `arguments` takes the bare words.
    """

    function: Callable[..., int | None]
    flags: dict[str, Flag]

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """Turn the words after the command's name into keywords. Absent flags are left out."""
        parsed = absl.FlagValues()
        for name, flag in self.flags.items():
            if flag.kind is bool:
                parsed[name] = absl.BooleanFlag(name, None, flag.help)
            else:
                parsed[name] = absl.MultiFlag(_PARSERS[flag.kind], None, name, None, flag.help)
        try:
            _, *arguments = parsed(["dg-keras", *words])
        except absl.UnrecognizedFlagError as error:
            refusal = unknown("flag", f"--{error.flagname}", (f"--{name}" for name in self.flags))
            if "set" in self.flags and error.flagname in Config.model_fields:
                refusal = UserError(f"Give {error.flagname} as --set {error.flagname}=VALUE.")
            raise refusal from None
        except absl.Error as error:
            raise UserError(str(error)) from None
        given = {}
        for name, flag in self.flags.items():
            if (value := parsed[name].value) is not None:
                given[name] = value if flag.kind is bool else flag.value_of(name, value)

        parameters = inspect.signature(self.function).parameters
        if "arguments" in parameters:
            given["arguments"] = arguments
        elif arguments:
            raise UserError(
                f"Unexpected argument {arguments[0]!r}. Each value follows its flag, and lists are "
                "separated by commas."
            )
        required = [name for name, each in parameters.items() if each.default is each.empty]
        absent = [f"--{name}" for name in required if name in self.flags and not given.get(name)]
        if absent:
            raise UserError(f"This command needs {' and '.join(absent)}.")
        return given


def key_flags(*keys: str) -> dict[str, Flag]:
    """Make flags of config keys. Their values stay as they were typed, for `Config` to check."""
    return {key: _key_flag(key) for key in keys}


def _key_flag(key: str) -> Flag:
    field = Config.model_fields[key]
    text = " ".join(str(field.description).split())
    match key:
        case "algo":
            return Flag(f"{text} Built in: {', '.join(METHODS)}.", combine=last)
        case "dataset":
            return Flag(text, combine=one_or_several)
        case "columns" | "domain_field" | "group_field":
            return Flag(text, combine=joined_by_commas)
        case "unseen" | "val_domains":
            return Flag(text, list)
    if field.annotation is bool or key in ("tile", "leave_out_sources"):  # `auto` takes --set.
        return Flag(text, bool)
    return Flag(text) if key in INPUT_KEYS else Flag(text, combine=last)


BANDS = key_flags("bands", "value_range")
DATA = {
    **key_flags("dataset", "data_dir", "split_scheme", "unseen", "val_domains", "side_csv"),
    **key_flags("columns", "domain_pattern", "domain_field", "group_pattern", "group_field"),
    **BANDS,
}
TRUST = {
    "trust_code": Flag(
        "Run the Python files that a run names, though you did not train it on this machine.", bool
    )
}
TRAINING = {
    **DATA,
    "config": Flag(f"A YAML file, or a preset: {', '.join(preset_names())}."),
    **key_flags("algo", "backbone", "descriptions", "detector", "tile", "init_from"),
    **key_flags("steps", "epochs", "batch_size", "lr", "image_size", "seed", "devices", "out"),
    **key_flags("object_size", "leave_out_sources"),
    "set": Flag(
        "key=value for any config key, or any setting of the algorithm or detector, such as "
        "precision=bf16 or alpha=0.1. Repeat the flag for more.",
        combine=list,
    ),
    **TRUST,
}
RUN = {"run": Flag("A finished run's folder."), **TRUST}
CLUSTER = {
    "cluster": Flag(
        "The address of a Dask scheduler, such as tcp://10.0.0.5:8786, whose workers do the work. "
        "They must share this machine's files."
    )
}
JSON = {"json": Flag("Print the result as JSON.", bool)}
IMAGES = {
    "images": Flag(
        "An image or orthomosaic, a folder that is searched to any depth, or a .txt file with a "
        "path on each line. Repeat the flag for more.",
        combine=one_or_several,
    ),
    "threshold": Flag("Boxes that score above it are counted. Default: the run's own.", float),
    "scale": Flag(
        "The factor that brings objects to their size in training. Default: auto, which takes it "
        "from a pixel size or area_m2, or else searches. With off, photos are read as in training."
    ),
    **key_flags("training_pixel_size"),
    **BANDS,
}
SITE = {
    **IMAGES,
    **key_flags("side_csv"),
    "total_by": Flag(
        "Columns of --side_csv, or names for the levels of folders, comma-separated; or folder. "
        "Each group gets its own total.",
        list,
    ),
}
REPORT = {
    "baseline": Flag("The row that the others are compared with. Default: erm, or else the first."),
    "pictures": Flag(
        "Show the worst mistakes as pictures, as is the default. With --nopictures the page holds "
        "no image of the data, so that it can be shared where the data cannot.",
        bool,
    ),
}
