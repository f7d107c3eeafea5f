"""Summing up the scales at which images were read, for JSON and in words."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dg_keras.data.dataset import group_by
from dg_keras.data.prediction import Scale
from dg_keras.errors import counted
from dg_keras.predict.scale_search import STEP


def summary(scales: Iterable[Scale]) -> dict[str, Any]:
    """Give the median `scale` of some images, and under `scales` each kind, the commonest first."""
    scales = list(scales)
    kinds = group_by(scales, kind_of)
    entries = [
        {"scale": _median(own), "how": own[0].how, "images": len(own), "fits": own[0].fits}
        for _, own in sorted(kinds.items(), key=lambda item: (-len(item[1]), item[0]))
    ]
    return {"scale": _median(scales), "scales": entries}


def kind_of(scale: Scale) -> tuple[str, bool, int]:
    """Give a key that is equal for scales that are told of together."""
    return scale.how, scale.fits, 0 if scale.how == "usual" else round(math.log(scale.factor, STEP))


def in_words(entry: Mapping[str, Any], such_as: str | None = None) -> str:
    """Say how the images of one of a `summary`'s `scales` were read, and why."""
    count, scale = entry["images"], Scale(entry["scale"], entry["how"], entry["fits"])
    subject = counted(count, "image")
    if such_as:
        subject = f"{subject}, such as {such_as}," if count > 1 else f"The image {such_as}"
    return f"{subject} {'were' if count > 1 else 'was'} read {scale.in_words()}"


def _median(scales: Sequence[Scale]) -> float:
    return float(f"{statistics.median_low(scale.factor for scale in scales):.4g}")
