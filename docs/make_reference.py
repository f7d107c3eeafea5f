"""Write reference.md from the code: commands, config keys, presets, methods and public names."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import dg_keras as dg
from dg_keras.cli import COMMANDS
from dg_keras.cli.flags import TRAINING, Flag, key_flags
from dg_keras.config.methods import METHODS
from dg_keras.config.namespaces import parameters_of
from dg_keras.config.presets import preset_names
from dg_keras.networks.detection.catalogue import NAMES, detector_factory

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

`make reference` writes this page from the code. It lists the [commands](#commands), their
[shared flags](#shared-flags), the [config keys](#config-keys), the [presets](#presets), the
settings of [methods](#methods) and [detectors](#detectors), and the [Python names](#python-names).
A mistake exits 2, with its cause.
"""
HEADINGS = {
    "preset": "The run",
    "dataset": "The data",
    "backbone": "The network",
    "batch_size": "Training",
    "out": "These may change when a run resumes",
    "settings": "Settings",
}
"""The sections of the config keys, by the key that opens each."""
USES = Counter(pair for command in COMMANDS.values() for pair in command.flags.items())


def table(header: str, rows: Iterable[Iterable[str]]) -> str:
    cells = [header.split(", "), ["---"] * len(header.split(", ")), *rows]
    lines = (" | ".join(" ".join(cell.split()) for cell in row) for row in cells)
    return "\n" + "\n".join(f"| {line} |" for line in lines)


def is_key(name: str, flag: Flag) -> bool:
    return name in dg.Config.model_fields and flag == key_flags(name)[name]


def commands() -> Iterator[str]:
    yield "## Commands"
    for name, command in COMMANDS.items():
        yield f"\n### {name}\n"
        yield re.sub(r"(?m)^ *dg-keras", "    dg-keras", command.description)
        flags = command.flags.items()
        own = {f: flag for f, flag in flags if USES[f, flag] == 1 and not is_key(f, flag)}
        if own:
            yield table("Flag, Meaning", [(f"`--{f}`", flag.help) for f, flag in own.items()])
        if shared := [f"`--{f}`" for f, _ in flags if f not in own]:
            yield f"\nIts [shared flags](#shared-flags) are {', '.join(shared)}."
    yield "\n## Shared flags\n\nThose that are not listed here set the config key of their name."
    shared_flags = [pair for pair, uses in USES.items() if uses > 1 and not is_key(*pair)]
    yield table("Flag, Meaning", [(f"`--{name}`", flag.help) for name, flag in shared_flags])


def keys() -> Iterator[str]:
    yield "\n## Config keys\n\nGive any as `--set KEY=VALUE`."
    yield "A preset, usually the one that suits the data, overrides these defaults."
    sections: dict[str, list[tuple[str, ...]]] = {}
    for key, field in dg.Config.model_fields.items():
        if key in HEADINGS:
            rows = sections[HEADINGS[key]] = []
        name = f"`--{key}`" if key in TRAINING else f"`{key}`"
        rows.append((name, shown(field.default), str(field.description)))
    for heading, rows in sections.items():
        yield f"\n### {heading}"
        yield table("Key, Default, Meaning", rows)


def presets() -> Iterator[str]:
    yield "\n## Presets\n\nChoose one with `--config NAME`. Each is a commented file in `configs/`."
    rows = []
    for name in preset_names():
        text = (PAGE.parents[1] / f"configs/{name}.yaml").read_text(encoding="utf-8")
        comment = " ".join(re.findall(r"(?m)^# (.*)", text))
        rows.append((f"`{name}`", re.split(r"(?<!\bal\.)(?<=\.) ", comment)[0]))
    yield table("Preset, Is", rows)


def methods() -> Iterator[str]:
    yield "\n## Methods\n\nGive a setting as `--set alpha=1`, or as a keyword in Python."
    yield "A preset overrides these defaults. `--trials` draws from the ranges, in which"
    yield "`around(10)` runs from a tenth of the setting's value to ten times it."
    for name, method in METHODS.items():
        algorithm = getattr(dg, method.class_name)
        yield f"\n### {name}\n\n`dg.{method.class_name}`. {summary(algorithm)}"
        if rows := settings(algorithm, dict(method.defaults)):
            ranges = dict(algorithm.search_ranges)
            if not getattr(algorithm, "has_first_order", True):
                rows = [row for row in rows if row[0] != "`first_order`"]
            rows = [(*row, ranges.get(row[0].strip("`"), "")) for row in rows]
            yield table("Setting, Default, Meaning, Range", rows)


def detectors() -> Iterator[str]:
    yield "\n## Detectors\n\nGive a setting as `--set nms_iou=0.4`."
    yield "A preset overrides these defaults."
    for name in NAMES:
        yield f"\n### {name}\n\n{summary(detector_factory(name))}"
        yield table("Setting, Default, Meaning", settings(detector_factory(name), {}))


def python_names() -> Iterator[str]:
    yield "\n## Python names\n\n`help(dg.NAME)` gives the arguments and an example."
    names = sorted(set(dg.__all__) - {method.class_name for method in METHODS.values()})
    yield table("Name, Purpose", [(f"`dg.{name}`", summary(getattr(dg, name))) for name in names])


def settings(owner: Any, defaults: dict[str, Any]) -> list[tuple[str, ...]]:
    """Give each setting of a class or function its default, and its line under `Args:`."""
    meanings = {}
    documented = (
        owner.__mro__ if inspect.isclass(owner) else (owner, dg.KerasCVDetector, dg.Detector)
    )
    for each in reversed(documented):
        arguments = re.search(r"Args:\n(.*?)(\n\n|$)", inspect.cleandoc(each.__doc__ or ""), re.S)
        for names, meaning in re.findall(
            r"(?m)^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", arguments[1] if arguments else ""
        ):
            sentence = re.sub("^[a-z]", lambda first: first[0].upper(), meaning)
            meanings |= dict.fromkeys(names.split(", "), sentence)
    return [
        (f"`{name}`", shown(defaults.get(name, parameter.default)), meanings[name])
        for name, parameter in parameters_of(owner).items()
    ]


def summary(owner: Any) -> str:
    return " ".join(inspect.cleandoc(owner.__doc__).split("\n\n")[0].split())


def shown(default: Any) -> str:
    if isinstance(default, float):
        return f"{default:g}"
    return "" if default in (None, (), {}) else json.dumps(default).strip('"')


def page() -> str:
    parts = (commands(), keys(), presets(), methods(), detectors(), python_names())
    return "\n".join([INTRODUCTION, *(line for part in parts for line in part)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
