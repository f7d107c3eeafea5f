"""The one set-up of Jinja, so that every page escapes users' text."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from dg_keras.study.scores import Score


def templates_beside(module_file: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(module_file).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def rendered(template: str, **values: Any) -> str:
    templates = templates_beside(__file__)
    templates.tests["score"] = lambda cell: isinstance(cell, Score)
    page = templates.get_template(template).render(**values)
    return page.encode(errors="backslashreplace").decode()  # A folder's name may not be UTF-8.


def address_of(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
