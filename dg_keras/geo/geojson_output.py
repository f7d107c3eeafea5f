"""Boxes as GeoJSON by RFC 7946: in longitude and latitude, which any GIS opens unasked."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.files import atomic
from dg_keras.geo.ground import DEGREES, Ground

AddBoxes = Callable[[Ground, np.ndarray, Iterable[Mapping[str, Any]]], None]
DECIMALS = 10
"""A hundredth of a millimetre."""
_START = '{"type": "FeatureCollection", "generator": "dg_keras", "features": ['
_END = "]}"
_CORNERS = [0, 1, 0, 3, 2, 3, 2, 1, 0, 1]
_AT_ONCE = 4096


@contextmanager
def geojson_file(path: Path) -> Iterator[AddBoxes]:
    """A function that writes boxes in a mosaic's pixels, each with `image_name` and more."""
    with atomic(path) as staged, staged.open("w", encoding="utf-8") as file:
        separator = "\n"

        def add(ground: Ground, boxes: np.ndarray, properties: Iterable[Mapping[str, Any]]) -> None:
            nonlocal separator
            for ring, own in zip(_rings(ground, boxes), properties, strict=True):
                geometry = {"type": "Polygon", "coordinates": [ring]}
                feature = {"type": "Feature", "properties": own, "geometry": geometry}
                file.write(separator + json.dumps(feature))
                separator = ",\n"

        file.write(_START)
        yield add
        file.write(f"\n{_END}\n")


def _rings(ground: Ground, boxes: np.ndarray) -> Iterator[list[list[float]]]:
    """Anticlockwise, also for a file whose rows run north."""
    way = 1 if np.linalg.det(ground.matrix) < 0 else -1
    for start in range(0, len(boxes), _AT_ONCE):
        corners = boxes[start : start + _AT_ONCE, _CORNERS].reshape(-1, 2)
        yield from (
            ground.in_crs(corners, DEGREES).round(DECIMALS).reshape(-1, 5, 2)[:, ::way].tolist()
        )
