"""Describing a classifier's portable file, and comparing it with its run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dg_keras.export.formats import Agreement, Arrays
from dg_keras.predict.predictor import Predictor

CHECKED_INPUTS = 6
FAINTEST = 1e-30
"""Runtimes differ in where they round a probability to 0."""
TOLERANCES = {None: (1e-3, 0.005), "float16": (0.02, 0.03), "int8": (0.2, 0.25)}
"""How far probabilities may differ; and logits, as a share of their spread. The logits show a
fault where all probabilities are near 0 or 1."""


def description(predictor: Predictor) -> dict[str, Any]:
    """Say how to fit a photo, for the JSON beside the file."""
    if predictor.feature_width:
        return {"threshold": None}
    return {
        "fit": "stretch",
        "steps": ["Resize it to side × side, whatever its proportions."],
        "threshold": None,
    }


def agreement(
    predictor: Predictor, expected: Sequence[Arrays], found: Sequence[Arrays], quantise: str | None
) -> Agreement:
    """Compare a file's probabilities with those of the run."""
    ours = np.concatenate([one["probabilities"] for one in expected])
    theirs = np.concatenate([one["probabilities"] for one in found])
    most_gap, most_drift = TOLERANCES[quantise]
    gap, same = np.abs(ours - theirs).max(), np.sum(ours.argmax(1) == theirs.argmax(1))
    spread = max(float(np.sqrt(np.mean(_logits(ours) ** 2))), 0.01)
    drift = np.sqrt(np.mean((_logits(ours) - _logits(theirs)) ** 2)) / spread
    summary = (
        f"{same} of {len(ours)} labels are the same, and probabilities differ by at most "
        f"{gap:.2g} ({most_gap:g} is allowed)"
    )
    if drift > most_drift:
        summary += f". The logits differ by {drift:.1%} ({most_drift:.1%} is allowed)"
    return Agreement(gap <= most_gap and drift <= most_drift, summary)


def _logits(probabilities: np.ndarray) -> np.ndarray:
    logs = np.log(np.maximum(probabilities.astype(float), FAINTEST))
    return logs - logs.mean(axis=1, keepdims=True)
