"""How much ground the pixels of a set of images cover."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from dg_keras.data.io.georeferencing import Ground

_MOST_OPENED = 100


def usual_pixel_size(files: Sequence[Path]) -> float | None:
    """Give the median metres of ground that a pixel covers, if most of the files say."""
    sample = files[:: max(math.ceil(len(files) / _MOST_OPENED), 1)]
    sizes = [math.sqrt(ground.pixel_area) for ground in map(Ground.if_known, sample) if ground]
    return float(f"{statistics.median(sizes):.6g}") if 2 * len(sizes) > len(sample) else None


def format_length(metres: float) -> str:
    return f"{metres:.3g} m" if metres >= 0.1 else f"{1000 * metres:.3g} mm"
