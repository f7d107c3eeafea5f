"""Drawing predictions and the truth on images, for galleries and TensorBoard."""

import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dg_keras.data.io import images
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction

TRUE_COLOUR = (0, 200, 255)
PREDICTED_COLOUR = (255, 40, 120)
MOST_NAMED = 20  # With more boxes, class names would hide the picture.
DRAWN_SUFFIX = ".drawn.jpg"
DRAWN_MARK = b"dg_keras drawing"
"""The comment in a JPEG that was drawn on, which tells it from a photo under any name."""


@dataclass(frozen=True, eq=False)
class Overlay:
    """The marks for one image: all of `prediction`, and the truth where it is known."""

    prediction: Prediction
    true_boxes: np.ndarray | None = None
    true_label: str | None = None
    names_classes: bool = True

    @property
    def headline(self) -> str:
        said = self.prediction
        if self.true_label is not None or said.boxes is None:
            answer = f"{said.labels[0]} {said.scores[0]:.2f}" if said.labels else "no prediction"
            return answer if self.true_label is None else f"{answer}, truly {self.true_label}"
        truth = "" if self.true_boxes is None else f", truly {len(self.true_boxes):,}"
        return f"{len(said.boxes):,} counted{truth}"

    @property
    def by_class(self) -> str:
        """The count of each class, where there is more than one to tell apart."""
        if self.prediction.boxes is None or not self.names_classes:
            return ""
        counts = Counter(self.prediction.labels).most_common()
        return ", ".join(f"{count:,} {name}" for name, count in counts if name)

    @property
    def count(self) -> int | None:
        """The number of objects that were counted. A classifier's answer has none."""
        boxes = self.prediction.boxes
        return None if boxes is None or self.true_label is not None else len(boxes)

    def on(
        self, picture: Image.Image, scale: float = 1.0, *, words: bool = True, headline: bool = True
    ) -> Image.Image:
        """Draw on a copy of `picture`, scaling the boxes. Without `words`, lines are bolder.

        The `headline` is among the words, and covers a corner.
        """
        said = self.prediction
        named = self.names_classes and len(said.labels) <= MOST_NAMED
        captions = [
            f"{label if named else ''} {score:.2f}".strip() if words else ""
            for label, score in zip(said.labels, said.scores, strict=True)
        ]
        boxes = () if said.boxes is None else zip(said.boxes * scale, captions, strict=True)
        truth = None if self.true_boxes is None else self.true_boxes * scale
        pixels = draw_boxes(np.asarray(picture), truth, boxes, thinnest=1 if words else 2)
        drawn = Image.fromarray(pixels)
        if words and headline:
            _write_in_corner(drawn, self.headline)
        return drawn


def shown(prediction: Prediction, threshold: float) -> Prediction:
    """Keep what a picture shows: a class, or the boxes that score above `threshold`."""
    return prediction if prediction.boxes is None else prediction.above(threshold)


def draw(
    source: Source,
    prediction: Prediction,
    threshold: float,
    true_boxes: np.ndarray | None = None,
    longest_side: int | None = None,
) -> np.ndarray:
    """Draw an image with its predicted class, or with its boxes that score above `threshold`."""
    picture = images.picture(source, longest_side)
    scale = picture.width / images.upright_size(source)[0]
    return np.asarray(Overlay(shown(prediction, threshold), true_boxes).on(picture, scale))


def draw_boxes(
    pixels: np.ndarray,
    true_boxes: np.ndarray | None = None,
    predicted: Iterable[tuple[np.ndarray, str]] = (),
    thinnest: int = 1,
) -> np.ndarray:
    """Draw true boxes or points in blue, and predicted boxes in pink, each with its caption."""
    picture, predicted = Image.fromarray(pixels), list(predicted)
    # On a large photo, lines and captions must not bury small objects.
    usual_side = np.median([max(box[2:] - box[:2]) for box, _ in predicted] or [np.inf])
    line = max(thinnest, round(min(max(picture.size) / 400, usual_side / 25)))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(7 + 3 * line)
    for box in () if true_boxes is None else true_boxes:
        low, high = np.sort(box.reshape(2, 2), axis=0)
        if (high - low < 1).all():  # A point.
            pen.ellipse([*(low - line - 1), *(high + line + 1)], TRUE_COLOUR, "white")
        else:
            pen.rectangle([*low, *high], None, TRUE_COLOUR, line)
    for box, caption in predicted:
        pen.rectangle(box.tolist(), None, PREDICTED_COLOUR, line)
        if caption:
            corner = (float(box[0]) + line, float(box[1]))
            pen.rectangle(pen.textbbox(corner, caption, font), PREDICTED_COLOUR)
            pen.text(corner, caption, "white", font)
    return np.asarray(picture)


def _write_in_corner(picture: Image.Image, text: str) -> None:
    pen, size = ImageDraw.Draw(picture), max(11, min(picture.size) // 24)
    text = " ".join(text.split())
    room = 0.9 * picture.width / pen.textlength(text, ImageFont.load_default(size))
    font, margin = ImageFont.load_default(max(8, size * min(room, 1))), size // 4
    _, _, right, bottom = pen.textbbox((margin, margin), text, font)
    pen.rectangle((0, 0, right + margin, bottom + margin), "black")
    pen.text((margin, margin), text, "white", font)


def middle(source: Source, boxes: np.ndarray | None, side: int) -> tuple[bytes, np.ndarray | None]:
    """Cut out the central square of an image as a PNG, and move the boxes with it."""
    pixels = np.asarray(images.picture(source))
    top, left = (max(length - side, 0) // 2 for length in pixels.shape[:2])
    png = io.BytesIO()
    Image.fromarray(pixels[top : top + side, left : left + side]).save(png, "PNG")
    return png.getvalue(), None if boxes is None else boxes - np.array([left, top] * 2)
