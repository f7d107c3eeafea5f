"""Generated data sets for demos and tests: `shapes`, `shapes_boxes` and `spurious`."""

import colorsys
import io
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io.text_files import box_array

Colour = tuple[int, ...]

STYLES = ("cartoon", "neon", "painting", "sketch")
BOX_CLASSES = ("circle", "cross", "triangle")
_OVERSAMPLING = 2  # Pillow draws polygons without anti-aliasing.
_STRAY_STROKES = 8  # Pencil lines across a sketch make it the hard style to generalise to.
_GRAIN = {"cartoon": 2, "neon": 4, "painting": 14, "sketch": 5}
_LIGHT_ON_DARK = {"cartoon": 0.35, "neon": 1, "painting": 0.35, "sketch": 0}


def _ring(radii: Sequence[float]) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    return np.stack([np.sin(angles), -np.cos(angles)], axis=1) * np.array(radii)[:, None]


_ARM = np.array([[-1, -3], [1, -3], [1, -1]])
_QUARTER_TURN = np.array([[0, 1], [-1, 0]])
_OUTLINES = {
    "circle": _ring([1] * 24),
    "cross": np.concatenate([_ARM @ np.linalg.matrix_power(_QUARTER_TURN, n) for n in range(4)]),
    "square": np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),
    "star": _ring([1, 0.45] * 5),
    "triangle": _ring([1] * 3),
}


@cache
def shapes() -> DomainDataset:
    """Draw one large shape near the centre of each 48 px image: 60 of each class in each style."""
    examples = []
    for number, style in enumerate(STYLES):
        rng = np.random.default_rng([0, number])
        for label in _OUTLINES:
            for index in range(60):
                outline = _outline(label, rng.uniform(28, 38), rng) + 24 + rng.uniform(-4, 4, 2)
                name, png = f"{style}/{label}/{index:03}.png", _render(style, 48, [outline], rng)
                examples.append(Example(name, style, png, label=label, origin=name))
    return DomainDataset("shapes", "classification", tuple(examples))


@cache
def shapes_boxes() -> DomainDataset:
    """Draw up to six shapes of 20 to 56 px in each 128 px image: 100 images in each style."""
    examples = []
    for number, style in enumerate(STYLES):
        rng = np.random.default_rng([1, number])
        for index in range(100):
            labels, outlines = _scatter(128, rng)
            name, png = f"{style}/{index:03}.png", _render(style, 128, outlines, rng)
            boxes = box_array([[*each.min(0), *each.max(0)] for each in outlines]).round()
            examples.append(Example(name, style, png, None, boxes, tuple(labels), origin=name))
    return DomainDataset("shapes_boxes", "detection", tuple(examples))


def _outline(label: str, extent: float, rng: Generator) -> np.ndarray:
    """Make a slightly turned and stretched shape about the origin, `extent` on its longer side."""
    angle = rng.uniform(-0.3, 0.3)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    points = (_OUTLINES[label] * rng.uniform(0.9, 1.1, 2)) @ turn
    low, high = points.min(axis=0), points.max(axis=0)
    return (points - (low + high) / 2) * extent / (high - low).max()


def _scatter(size: int, rng: Generator) -> tuple[list[str], list[np.ndarray]]:
    """Place shapes so that they do not overlap. One that finds no room is left out."""
    labels: list[str] = []
    outlines: list[np.ndarray] = []
    for _ in range(rng.integers(0, 7)):
        label = BOX_CLASSES[rng.integers(len(BOX_CLASSES))]
        for _ in range(10):
            extent = int(rng.integers(20, 57))
            margin = extent / 2 + 1
            outline = _outline(label, extent, rng) + rng.uniform(margin, size - margin, 2)
            low, high = outline.min(0), outline.max(0)
            if all(max(*(low - each.max(0)), *(each.min(0) - high)) > 2 for each in outlines):
                labels.append(label)
                outlines.append(outline)
                break
    return labels, outlines


def _render(style: str, size: int, outlines: list[np.ndarray], rng: Generator) -> bytes:
    # If all other styles were dark on light, an unseen `neon` would be a matter of pure chance.
    light_on_dark = rng.random() < _LIGHT_ON_DARK[style]
    canvas = _background(style, size * _OVERSAMPLING, light_on_dark, rng)
    pen = ImageDraw.Draw(canvas)
    for _ in range(_STRAY_STROKES if style == "sketch" else 0):
        pen.line(rng.uniform(0, canvas.width, 4).tolist(), fill=(120, 120, 120), width=2)
    for outline in outlines:
        fill, edge, width = _paint(style, light_on_dark, rng)
        wobble = rng.normal(0, 0.4, outline.shape) if style == "sketch" else 0
        points = [(x, y) for x, y in ((outline + wobble) * _OVERSAMPLING).tolist()]
        pen.polygon(points, fill=fill)
        pen.line([*points, points[0]], fill=edge, width=width)
    grain = rng.normal(0, _GRAIN[style], (size, size, 1))
    pixels = (np.asarray(canvas.reduce(_OVERSAMPLING)) + grain).clip(0, 255).astype(np.uint8)
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG", compress_level=0)
    return png.getvalue()


def _background(style: str, size: int, dark: bool, rng: Generator) -> Image.Image:
    if style == "painting":
        patches = rng.integers(0, 85, (4, 4, 3), dtype=np.uint8) + (20 if dark else 150)
        return Image.fromarray(patches).resize((size, size), Image.Resampling.BILINEAR)
    cartoon = (0.8, 0.5) if dark else (0.2, 1.0)
    saturation, value = {"cartoon": cartoon, "neon": (0.7, 0.15), "sketch": (0.0, 0.95)}[style]
    return Image.new("RGB", (size, size), _colour(rng.random(), saturation, value))


def _paint(style: str, light: bool, rng: Generator) -> tuple[Colour, Colour, int]:
    """Choose a shape's fill, the colour of its edge, and that edge's width."""
    hue = rng.random()
    if style == "cartoon":
        return _colour(hue, rng.uniform(0.4, 1), 0.95), _colour(0, 0, 1 if light else 0.08), 4
    if style == "neon":
        return _colour(hue, 0.9, rng.uniform(0.2, 0.6)), _colour(hue, 0.6, 1), 4
    if style == "painting":
        fill = _colour(hue, rng.uniform(0.3, 0.8), 0.95 if light else rng.uniform(0.3, 0.6))
        return fill, fill, 1
    return _colour(0, 0, 0.95), _colour(0, 0, rng.uniform(0.1, 0.4)), 3


def _colour(hue: float, saturation: float, value: float) -> Colour:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, saturation, value))


# `spurious`: shapes whose colour misleads, in the manner of Colored MNIST (Arjovsky et al. 2019).

SIDE = 8
_SPURIOUS_CLASSES = ("cross", "ring")
_LABEL_NOISE = 0.25
_SPURIOUS_PARTS = (
    ("agrees_90", 0.9, "train", 2000),
    ("agrees_80", 0.8, "train", 2000),
    ("agrees_90", 0.9, "id_test", 400),
    ("agrees_80", 0.8, "id_test", 400),
    ("reversed", 0.1, "test", 2000),
)
"""A domain, how often its colour agrees with the label, a split, and a count."""
_SPURIOUS_NOTES = (
    "Each example is 8×8 pixels in red and green. Shape alone scores 75%, in every domain.",
    "Validation on the sources would favour the colour, so the preset keeps the last step.",
)


@cache
def spurious(seed: int = 0) -> DomainDataset:
    """Draw small pictures as rows of pixels, so that a step can take all of them at once.

    Another `seed` gives other pictures, to try settings on without meeting the test.
    """
    examples = []
    for number, (domain, agreement, split, count) in enumerate(_SPURIOUS_PARTS):
        # Labels, shapes and colours are 0 or 1. Each combination has exactly its share.
        cells = [
            (label, label ^ other_shape, label ^ other_colour)
            for label in (0, 1)
            for other_shape, of_shape in enumerate((1 - _LABEL_NOISE, _LABEL_NOISE))
            for other_colour, of_colour in enumerate((agreement, 1 - agreement))
            for _ in range(round(count / 2 * of_shape * of_colour))
        ]
        labels, shapes, colours = np.array(cells).T
        pixels = np.zeros((count, SIDE, SIDE, 2), np.float32)
        pixels[np.arange(count), ..., colours] = _ink(shapes, np.random.default_rng([seed, number]))
        for index, row in enumerate(pixels.reshape(count, -1)):
            name, label = f"{domain}/{split}/{index:04}", _SPURIOUS_CLASSES[labels[index]]
            examples.append(Example(name, domain, row, label, split=split, origin=name))
    return DomainDataset("spurious", "classification", tuple(examples), notes=_SPURIOUS_NOTES)


def _ink(shapes: np.ndarray, rng: Generator) -> np.ndarray:
    """Draw crosses and rings from 0 to 1, each moved, turned and resized at random."""
    each = (len(shapes), 1, 1)
    down, across = np.indices((SIDE, SIDE)) - (SIDE - 1) / 2
    points = across + rng.uniform(-0.7, 0.7, each) + 1j * (down + rng.uniform(-0.7, 0.7, each))
    points *= np.exp(1j * rng.uniform(-0.4, 0.4, each))
    radius = rng.uniform(2, 3, each)
    near, far = np.sort(np.abs([points.real, points.imag]), axis=0)
    to_cross = np.hypot(near, np.maximum(far - radius, 0))
    to_ring = np.abs(np.abs(points) - radius)
    return np.clip(1.2 - np.where(shapes.reshape(each), to_ring, to_cross), 0, 1)
