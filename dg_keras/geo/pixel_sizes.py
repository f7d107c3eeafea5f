"""How much ground a pixel of the training images covers, where their files say."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from dg_keras.geo.ground import Ground

MOST_OPENED = 100


def usual_pixel_size(files: Sequence[Path]) -> float | None:
    """The median in metres, if most of the files have one."""
    sample = files[:: max(math.ceil(len(files) / MOST_OPENED), 1)]
    sizes = [math.sqrt(ground.pixel_area) for ground in map(Ground.if_known, sample) if ground]
    return float(f"{statistics.median(sizes):.6g}") if 2 * len(sizes) > len(sample) else None


def in_words(metres: float) -> str:
    return f"{metres:.3g} m" if metres >= 0.1 else f"{1000 * metres:.3g} mm"
