"""Limits on input, set well above what users bring, so that a wrong file is refused quickly.

The limits on a single image are in `images.py`.
"""

from pathlib import Path

from dg_keras.errors import UserError

MAX_ANNOTATION_BYTES = 1 << 30
MAX_FEATURE_BYTES = 8 << 30
MAX_UNPACKED_BYTES = 64 << 30
MAX_BOXES_PER_IMAGE = 10_000
MAX_POINTS_PER_IMAGE = 100_000  # A colony or a city may be one image.
MAX_COORDINATE = 1_000_000
MAX_CELL_CHARACTERS = 2_000_000
MAX_FOLDER_DEPTH = 32
MAX_FOLDER_ENTRIES = 5_000_000


def require_annotation_size(path: Path, size: int) -> None:
    if size > MAX_ANNOTATION_BYTES:
        limit = f"the limit of {MAX_ANNOTATION_BYTES:,} for an annotation file"
        raise UserError(f"{path}: {size:,} bytes is over {limit}.")


def require_box_count(count: int) -> None:
    if count > MAX_BOXES_PER_IMAGE:
        raise UserError(f"{count:,} boxes is over the limit of {MAX_BOXES_PER_IMAGE:,} an image")


def require_point_count(count: int) -> None:
    if count > MAX_POINTS_PER_IMAGE:
        raise UserError(f"{count:,} points is over the limit of {MAX_POINTS_PER_IMAGE:,} an image")
