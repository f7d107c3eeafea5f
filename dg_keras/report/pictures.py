"""Small copies of a data set's images, to embed in a page. Needs no TensorFlow."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

from dg_keras.data.dataset import Example, images_of
from dg_keras.data.io import images
from dg_keras.settings.private_paths import without_folders

Boxes = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    detail: str
    address: str
    """A `data:` address, which holds the image itself."""
    size: tuple[int, int]
    """Of the original, in whose pixels the boxes are."""
    true_boxes: Boxes
    predicted_boxes: Boxes


def address_of(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def picture_of(
    example: Example, longest_side: int, caption: str, detail: str, predicted_boxes: Boxes = ()
) -> Picture:
    (source,) = images_of([example])
    encoded = io.BytesIO()
    images.picture(source, longest_side).save(encoded, "JPEG", quality=85)
    address = address_of(encoded.getvalue())
    true_boxes = [] if example.boxes is None else example.boxes.tolist()
    size = images.upright_size(source)
    name = without_folders(example.name)
    return Picture(name, caption, detail, address, size, true_boxes, predicted_boxes)
