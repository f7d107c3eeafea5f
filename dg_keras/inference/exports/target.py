"""Where an export goes, and what it may replace. Needs no TensorFlow."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from dg_keras import files, outputs
from dg_keras.errors import UserError
from dg_keras.inference.exports.formats import FORMATS, Format

MAKER = {"made_by": "dg-keras export"}
LARGEST_DESCRIPTION = 1 << 24


def default_name(format: Format, quantise: str | None) -> str:
    return f"model{f'.{quantise}' if quantise else ''}{format.suffix}"


def description_of(target: Path) -> Path:
    """The whole name is kept, so that model.onnx and model.tflite can share a folder."""
    return target.with_name(f"{target.name}.json")


def require_suitable_name(target: Path, format: Format | None) -> None:
    """`format` is None for a SavedModel."""
    if format and target.is_dir():
        example = target / default_name(format, None)
        raise UserError(f"{target} is a folder. Name the file, as in --out {example}.")
    if not format and target.is_file():
        raise UserError(f"{target} is a file, not a SavedModel. Choose another --out.")
    for other in FORMATS.values():
        if other != format and target.suffix.lower() == other.suffix:
            raise UserError(
                f"{target.name} is a name for {other.title}. Add --format {other.name}, or choose "
                "another --out."
            )


def lacks_only_a_receipt(target: Path) -> bool:
    """Whether it is the export that its description says, but was moved or is from version 0.1."""
    described = description_of(target)
    if not (target.is_file() and described.is_file()) or outputs.is_ours(target):
        return False
    if described.stat().st_size < LARGEST_DESCRIPTION:
        with suppress(ValueError, AttributeError):
            return json.loads(described.read_bytes()).get("sha256") == files.sha256_of(target)
    return False


def write(target: Path, model: bytes, description: dict[str, Any]) -> None:
    """Both are complete on disk before either takes its place."""
    with files.atomic(description_of(target)) as text, files.atomic(target) as path:
        path.write_bytes(model)
        document = {**MAKER, **description, "sha256": files.sha256_of(path)}
        text.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
