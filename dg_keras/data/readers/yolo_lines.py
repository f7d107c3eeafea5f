"""The lines of YOLO's label files. Each gives a class and an upright box.

    class x y width height                   a box, by its centre
    class x1 y1 x2 y2 x3 y3 ...              an outline or a turned box
    class x y width height px py [seen] ...  a box with keypoints, which are left out

Values are fractions of the image, and a model's own lines end with its confidence. One line cannot
show whether it has keypoints or a confidence, or is malformed, so a folder's are judged together.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dg_keras.data.dataset import is_widespread
from dg_keras.data.io import text_files
from dg_keras.data.readers import parsing
from dg_keras.errors import UserError

_SAMPLED_FILES = 200
_MARGIN = 0.01  # By which a keypoint may miss its box, or a box its image.


class Line(NamedTuple):
    label: str
    box: list[float]  # Its centre and size.
    confidence: float  # 1 if the line states none.


@dataclass(frozen=True)
class LineForm:
    """What the lines of one folder's label files hold."""

    names: dict[int, str] | None
    keypoint_values: int
    has_confidences: bool

    @classmethod
    def of(cls, files: Sequence[Path], names: dict[int, str] | None, stated: int) -> "LineForm":
        """Judge a sample of the files. `stated` is the count of keypoints' values, or else 0."""
        rows = []
        for file in files[:: len(files) // _SAMPLED_FILES + 1]:
            with suppress(UserError):  # It is reported when it is read.
                rows += [_numbers(line)[1:] for _, line in parsing.read_lines(file)]
        counts = Counter(_keypoint_values(row) for row in rows if len(row) > 5)
        keypoints = stated or next((n for n in counts if 2 * counts[n] > counts.total()), 0)
        confident = sum(_has_last_value(row, keypoints) for row in rows)
        is_usual = 2 * confident > len(rows) or is_widespread(confident, len(rows))
        return cls(names, keypoints, is_usual)

    def parse(self, line: str) -> Line:
        class_id, *values = _numbers(line)
        has_confidence = self.has_confidences and _has_last_value(values, self.keypoint_values)
        confidence = values.pop() if has_confidence else 1
        if self.keypoint_values and len(values) == 4 + self.keypoint_values:
            del values[4:]
        elif self.keypoint_values and len(values) != 4:
            wanted = f"{5 + self.keypoint_values} of a class, a box and its keypoints"
            raise UserError(f"{len(values) + 1 + has_confidence} values, not the {wanted}")
        elif len(values) < 4 or len(values) % 2:
            wanted = "five of `class x y width height`, nor a class and pairs of `x y`"
            raise UserError(f"{len(values) + 1} values, not the {wanted}")
        if not class_id.is_integer() or class_id < 0:
            raise UserError(f"the class is {class_id:g}, not a whole number from 0")
        if self.names is not None and class_id not in self.names:
            raise UserError(f"class {class_id:g} is not among the {len(self.names)} named classes")
        if not 0 < confidence <= 1:
            raise UserError(
                f"the last value, {confidence:g}, is no confidence. Remove a track's number; "
                "give a turned box by its four corners"
            )
        label = f"{class_id:.0f}" if self.names is None else self.names[int(class_id)]
        return Line(label, _box(values), confidence)


def _numbers(line: str) -> list[float]:
    # Among spaces a comma is a decimal comma, unless it ends a value.
    values = re.split(r"\s*;\s*|\s*,\s+|\s+" if re.search(r"[\s;]", line) else ",", line)
    return list(map(text_files.parse_number, values))


def _has_last_value(values: Sequence[float], keypoint_values: int) -> bool:
    """Tell whether one value is left over after a line's shape."""
    if keypoint_values:
        return len(values) in (5, 5 + keypoint_values)
    return len(values) >= 5 and len(values) % 2 == 1


def _box(values: list[float]) -> list[float]:
    # Shapes may run a little past the image, but not by its whole size.
    if (largest := max(map(abs, values))) > 2:
        raise UserError("these look like pixels; YOLO's values are fractions of the image's size")
    if len(values) == 4:
        return values
    if largest == 2:
        raise UserError("no outline has a 2. If these are keypoints, give kpt_shape in data.yaml")
    # A turned box's corners often lie past the edge, though its object does not.
    inside = [min(max(value, 0), 1) for value in values]
    left, top, right, bottom = parsing.box_around(zip(inside[::2], inside[1::2], strict=True))
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def _keypoint_values(values: Sequence[float]) -> int:
    """Count the values after a line's first four if they look like keypoints, or else give 0."""
    x, y, width, height, *rest = values

    def is_in_box(px: float, py: float) -> bool:
        return abs(px - x) <= width / 2 + _MARGIN and abs(py - y) <= height / 2 + _MARGIN

    flags = set(rest[2::3])
    if len(rest) % 3 < 2 and 2 in flags and flags <= {0, 1, 2}:
        return len(rest) // 3 * 3
    # An outline may pass for a box around its points, but that then holds its second point too.
    fits_image = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _MARGIN
    if fits_image and not is_in_box(width, height):
        for step in (2, 3):
            length = len(rest) // step * step
            points = zip(rest[:length:step], rest[1:length:step], strict=True)
            if len(rest) - length < 2 and all(is_in_box(*at) or not any(at) for at in points):
                return length
    return 0
