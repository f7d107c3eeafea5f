"""Write reference.md from the commands' flags and the config's docstrings."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from dg_keras import cli
from dg_keras.config.keys import Config

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

`make reference` writes this page from the code. The settings of [algorithms](methods.md) and
[detectors](detectors.md#settings) are on their own pages. A mistake exits 2, with its cause.
"""
HEADINGS = {
    "preset": "The run",
    "dataset": "[Data](data.md)",
    "backbone": "[The network](networks.md)",
    "batch_size": "Training",
    "out": "These may change when a run [resumes](runs.md#stopping-and-resuming)",
    "settings": "Settings",
}
"""By the key that opens each section."""


def commands() -> Iterator[str]:
    for command in cli.COMMANDS:
        flags = cli.flags_of(command)
        yield f"\n## {command}\n"
        for line in str(cli.module_of(command).__doc__).strip().splitlines():
            yield f"    {line.strip()}" if line.strip().startswith("dg-keras") else line
        yield "\n| Flag | Meaning |\n| --- | --- |"
        shared = set(cli.flags_of("train")) - {"out"} if command == "sweep" else set()
        for name in flags:
            if name not in shared:
                meaning = flags[name].help.split(";\n")[0]
                yield f"| `--{name}` | {meaning} |"


def keys() -> Iterator[str]:
    yield "\n## Config keys\n\nThese defaults lie beneath the [presets](configuration.md)."
    (definition,) = ast.parse(inspect.getsource(Config)).body
    meanings = {
        field.target.id: text.value.value
        for field, text in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
    for key, field in Config.model_fields.items():
        if key in HEADINGS:
            yield f"\n### {HEADINGS[key]}\n\n| Key | Default | Meaning |\n| --- | --- | --- |"
        default = "" if field.default in (None, (), {}) else json.dumps(field.default).strip('"')
        yield f"| `{key}` | {default} | {meanings[key]} |"


def page() -> str:
    return INTRODUCTION + "\n".join([*commands(), *keys()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
