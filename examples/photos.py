"""From a photo to an exported model's input, and from its outputs to a label or a count.

with_onnx.py and with_litert.py share this. It reads the JSON file beside the model.
"""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

Model = Callable[[np.ndarray], dict[str, np.ndarray]]
About = dict[str, Any]


def opened(path: str) -> Image.Image:
    photo = Image.open(path)
    photo.info.pop("xmp", None)  # Only EXIF turns a photo.
    photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith("I;16"):
        photo = Image.fromarray((np.asarray(photo) >> 8).astype("uint8"))
    white = Image.new("RGBA", photo.size, "white")
    return Image.alpha_composite(white, photo.convert("RGBA")).convert("RGB")


def resized(photo: Image.Image, size: tuple[int, int]) -> np.ndarray:
    bands = [band.convert("F").resize(size, Image.Resampling.BILINEAR) for band in photo.split()]
    return np.stack(bands, axis=-1)


def boxes_in(photo: Image.Image, span: int, model: Model, about: About) -> np.ndarray:
    """Give rows of x1 y1 x2 y2 score class, where `span` pixels fill the input's side."""
    side = about["side"]
    width, height = (max(round(length * side / span), 1) for length in photo.size)
    canvas = np.full((1, side, side, 3), about["padding"], "float32")
    canvas[0, :height, :width] = resized(photo, (width, height))
    found = {name: values[0] for name, values in model(canvas).items()}
    if found["count"] < 0:
        raise ValueError("Too many objects: export with a higher --max_detections.")
    boxes = np.clip(found["boxes"] / (2 * [width, height]), 0, 1) * (2 * photo.size)
    counts = (found["scores"] > about["threshold"]) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return np.column_stack([boxes, found["scores"], found["classes"]])[counts]


def tiles_along(length: int, span: int, overlap: int) -> list[tuple[float, ...]]:
    """Give each tile's start and end, and those of the part that it answers for."""
    travel = max(length - span, 0)
    moves = math.ceil(travel / (span - overlap))
    starts = [at * travel // max(moves, 1) for at in range(moves + 1)]
    cuts = [0, *((a + span + b) / 2 for a, b in itertools.pairwise(starts)), length]
    return [(at, at + min(span, length), *cuts[n : n + 2]) for n, at in enumerate(starts)]


def boxes_in_tiles(photo: Image.Image, model: Model, about: About) -> Iterator[np.ndarray]:
    axes = (tiles_along(length, about["span"], about["overlap"]) for length in photo.size)
    for (x1, x2, left, right), (y1, y2, top, bottom) in itertools.product(*axes):
        for row in boxes_in(photo.crop((x1, y1, x2, y2)), about["span"], model, about):
            row[:4] += x1, y1, x1, y1
            x, y = (row[:2] + row[2:4]) / 2
            if left < x <= right and top < y <= bottom:
                yield row


def answer(photo: Image.Image, model: Model, about: About) -> dict[str, Any]:
    names = about["classes"]
    if about["fit"] == "stretch":
        (chances,) = model(resized(photo, (about["side"], about["side"]))[None])["probabilities"]
        return {"label": names[chances.argmax()], "probabilities": chances.tolist()}
    if about["fit"] == "tiles":
        rows = np.reshape(list(boxes_in_tiles(photo, model, about)), (-1, 6))
    else:
        rows = boxes_in(photo, max(photo.size), model, about)
    found = {"boxes": rows[:, :4].tolist(), "scores": rows[:, 4].tolist()}
    return {"count": len(rows), "labels": [names[int(at)] for at in rows[:, 5]], **found}


def report(model: Model, file: str, *paths: str) -> None:
    about = json.loads(Path(f"{file}.json").read_text())
    for path in paths:
        print(json.dumps({"image_name": path, **answer(opened(path), model, about)}))
