"""Filling in the templates of every page. Users' text is escaped, and stays text."""

import base64
import io
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image


def rendered(template: str, **values: Any) -> str:
    return encodable(_templates().get_template(template).render(**values))


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def data_url(picture: Image.Image, **options: Any) -> str:
    """Encode a picture as a `data:` address, with Pillow's `options` for a JPEG."""
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", **options)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def encodable(text: str) -> str:
    """Spell out the bytes of a file's name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def visible(value: object) -> str:
    """Spell out line breaks and terminal codes, which no table or XML file can hold."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
