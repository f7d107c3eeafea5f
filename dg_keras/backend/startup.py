"""What the processor offers. This must work before TensorFlow is imported."""

import os
import sys
from functools import cache
from pathlib import Path

from dg_keras.errors import UserError


@cache
def processor_flags() -> frozenset[str]:
    """Such as "avx2"; empty except on Linux."""
    description = Path("/proc/cpuinfo")
    return frozenset(description.read_text().split() if description.exists() else ())


def lacks_avx512() -> bool:
    """Whether it is an x86 processor whose widest vectors are AVX2's."""
    return "avx2" in processor_flags() and "avx512bw" not in processor_flags()


def choose_kernels() -> None:
    """oneDNN's kernels, unless AVX-512 is missing: it then convolves a lone image 200× slower."""
    if "tensorflow" not in sys.modules and "avx2" in processor_flags():
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", str(int(not lacks_avx512())))


# SEAM Keras must compute with TensorFlow. Asking imports neither.


def require_tensorflow() -> None:
    """Before Keras is imported too, since it fails obscurely if the other backend is absent."""
    keras = sys.modules.get("keras")
    name = keras.backend.backend() if keras else os.environ.get("KERAS_BACKEND") or "tensorflow"
    if name != "tensorflow":
        raise UserError(
            f"dg_keras needs Keras's tensorflow backend, but KERAS_BACKEND or keras.json chose "
            f"{name}. Set KERAS_BACKEND=tensorflow before Keras is first imported."
        )
