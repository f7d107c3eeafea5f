"""The formats of a portable file, and what each needs. Needs no TensorFlow."""

import importlib
import importlib.util
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from dg_keras import files, outputs
from dg_keras.errors import UserError

if TYPE_CHECKING:
    from dg_keras.backend.exporting import FrozenGraph


QUANTISED = ("int8", "float16")


class UnsupportedOperations(Exception):
    def __init__(self, kinds: Iterable[str]) -> None:
        super().__init__(f"it uses {', '.join(sorted(set(kinds)))}, which that format lacks")


class Converter(Protocol):
    """Each format has a module of these names."""

    def convert(self, frozen: "FrozenGraph", quantise: str | None) -> bytes:
        """The file's contents. It may raise `UnsupportedOperations`."""

    def runner(
        self, model: bytes, threads: int = 0
    ) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        """The file in its own runtime; by default, on all cores."""


@dataclass(frozen=True)
class Format:
    name: str
    """Also that of the extra which installs its `packages`."""
    title: str
    suffix: str
    packages: tuple[str, ...]

    def require_installed(self) -> None:
        if absent := [name for name in self.packages if not importlib.util.find_spec(name)]:
            raise UserError(
                f"Exporting to {self.title} needs {' and '.join(absent)}. Install dg_keras with "
                f"its extra {self.name}, or run: pip install {' '.join(self.packages)}"
            )

    @property
    def converter(self) -> Converter:
        return cast(Converter, importlib.import_module(f"{__package__}.{self.name}_file"))


FORMATS = {
    "onnx": Format("onnx", "ONNX", ".onnx", ("onnx", "onnxruntime", "tf2onnx")),
    "litert": Format("litert", "LiteRT", ".tflite", ("ai_edge_litert",)),
}


# SEAM Where an export goes, and what it may replace. Needs no TensorFlow.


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


Outputs = dict[str, np.ndarray]
"""For a batch of one."""


class Agreement(NamedTuple):
    holds: bool
    found: str
    """How near the file came to the run, and how near it had to come."""
    evidence: float = 1.0
    """How much the run said, as a share of what a faulty file is sure to show in."""
