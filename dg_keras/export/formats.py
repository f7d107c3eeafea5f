"""The formats of one portable file, and what converting and checking one gives."""

import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dg_keras.errors import UserError

QUANTISED = ("int8", "float16")
Arrays = dict[str, np.ndarray]
"""A model's outputs for a batch of one."""


@dataclass(frozen=True)
class Format:
    """A kind of file. The extra of the same `name` installs its `packages`."""

    name: str
    title: str
    suffix: str
    packages: tuple[str, ...]

    def require_installed(self) -> None:
        if absent := [name for name in self.packages if not importlib.util.find_spec(name)]:
            raise UserError(
                f"Exporting to {self.title} needs {' and '.join(absent)}. Install dg_keras with "
                f"its extra {self.name}, or run: pip install {' '.join(self.packages)}"
            )

    def default_name(self, quantise: str | None) -> str:
        return f"model.{quantise}{self.suffix}" if quantise else f"model{self.suffix}"


FORMATS = {
    "onnx": Format("onnx", "ONNX", ".onnx", ("onnx", "onnxruntime", "tf2onnx")),
    "litert": Format("litert", "LiteRT", ".tflite", ("ai_edge_litert",)),
}


class UnsupportedOperations(Exception):
    """A converter met operations that its format lacks."""

    def __init__(self, kinds: Iterable[str]) -> None:
        super().__init__(f"it uses {', '.join(sorted(set(kinds)))}, which that format lacks")


class Agreement(NamedTuple):
    """How a file's outputs compare with its run's."""

    holds: bool
    summary: str
    evidence: float = 1.0
    """How much the run found, as a share of what a faulty file is sure to show in."""


def description_path(target: Path) -> Path:
    """Name the JSON beside a file, so that model.onnx and model.tflite can share a folder."""
    return target.with_name(f"{target.name}.json")
