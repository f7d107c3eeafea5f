"""Choices and checks that must come before TensorFlow is imported."""

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from dg_keras.errors import UserError


def require_tensorflow() -> None:
    """Refuse any other backend of Keras, whose own import would fail obscurely without it."""
    if "keras" in sys.modules:
        name = sys.modules["keras"].backend.backend()
    else:
        name = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if name != "tensorflow":
        raise UserError(
            f"dg_keras needs Keras's tensorflow backend, but KERAS_BACKEND or keras.json chose "
            f"{name}. Set KERAS_BACKEND=tensorflow before Keras is first imported."
        )


def choose_kernels() -> None:
    """Turn oneDNN on only with AVX-512. Without, it convolves a lone image 200 times as slowly."""
    if "tensorflow" not in sys.modules and "avx2" in processor_flags():
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0" if lacks_avx512() else "1")


def lacks_avx512() -> bool:
    """Tell whether this is an x86 processor whose widest vectors are AVX2's."""
    return "avx2" in processor_flags() and "avx512bw" not in processor_flags()


@cache
def processor_flags() -> frozenset[str]:
    """Return the processor's features, such as "avx2". They are known only on Linux."""
    description = Path("/proc/cpuinfo")
    return frozenset(description.read_text().split() if description.exists() else ())


@cache
def code_versions() -> dict[str, str]:
    """Name the code that decides a result. Two commits of dg_keras may have one number."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    ours = f"{sys.modules['dg_keras'].__version__} (source {digest.hexdigest()[:8]})"
    return {"dg_keras": ours} | {name: version_of(name) for name in ("keras", "tensorflow")}


def version_of(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return "(not installed under that name)"
