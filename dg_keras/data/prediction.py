"""What a model says of an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

NO_BOXES = np.zeros((0, 4), np.float32)
_SCALE_REASONS = {
    "usual": ", as the training images were",
    "adapted": ", which adapt settled",
    "given": ", as given",
    "pixel size": ", from the recorded size of a pixel",
    "area": ", from the ground in area_m2",
    "search": ", which a search by the detector's scores chose",
}


@dataclass(frozen=True, slots=True)
class Scale:
    """The scale at which a detector read an image, and what decided it."""

    factor: float
    """The factor that brings the image's pixels to the training images' pixels, as `--scale`."""
    how: Literal["usual", "adapted", "given", "pixel size", "area", "search"] = "usual"
    """`usual` is the whole photo, or the run's tiles. In an adapted run it may be `adapted`."""
    fits: bool = True
    """False if objects were seen but no scale suited them, so that the count is unusable."""

    def in_words(self) -> str:
        """Say which scale it is, and why, as the end of a sentence."""
        reason = _SCALE_REASONS[self.how] if self.fits else ", but no scale suits the objects"
        return f"at scale {self.factor:.3g}{reason}."


@dataclass(frozen=True, slots=True, eq=False)
class Observation:
    """What a model saw of an image on the way to its prediction."""

    features: np.ndarray
    """The backbone's features: a row for each tile, or one for the whole."""
    pixels: Sequence[np.ndarray] = ()
    """What the network was given, less any padding; of tiles, a few. No cache holds them."""
    probabilities: np.ndarray | None = None  # A classifier's, for every class.
    object_side: float = math.nan
    """The median side of the boxes that count, in the network's pixels, if there are any."""
    filled: float = 1.0
    """The share of the network's side that a photo filled. It is under 1 if a scale shrank it."""
    quality: Sequence[Sequence[float]] = ()
    """The sharpness, brightness and glare of each of the `pixels`, once those are let go."""


@dataclass(frozen=True, slots=True, eq=False)
class Prediction:
    """One image's label and its score, or a label, a score and a box for each detection.

    Numbers are held as float32, so a file of predictions scores exactly as the originals do.
    """

    labels: tuple[str, ...]
    scores: np.ndarray
    boxes: np.ndarray | None = None  # Rows of `x1 y1 x2 y2` in the original image's pixels.
    observation: Observation | None = None  # Only if the predictor was asked to keep it.
    complete_above: float = 0.0
    """The score at or below which a detector's limits may have left out boxes."""
    within_limits: "Prediction | None" = None
    """The prediction that a benchmark scores, if it allows fewer boxes than were found."""
    scale: Scale | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "scores", np.asarray(self.scores, np.float32).reshape(-1))
        if self.boxes is not None:
            object.__setattr__(self, "boxes", np.asarray(self.boxes, np.float32).reshape(-1, 4))
        counts = {len(part) for part in (self.labels, self.scores, self.boxes) if part is not None}
        if len(counts) > 1:
            raise ValueError("A prediction needs equal numbers of labels, scores and boxes.")

    def above(self, threshold: float) -> "Prediction":
        """Keep the detections that count. Scores are compared in float32, as in the SavedModel."""
        rows = np.flatnonzero(self.scores > np.float32(threshold))
        boxes = None if self.boxes is None else self.boxes[rows]
        return Prediction(tuple(self.labels[row] for row in rows), self.scores[rows], boxes)
