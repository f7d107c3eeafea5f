"""Describing a classifier's portable file, and comparing it with its run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from dg_keras.export.formats import Agreement, Outputs
from dg_keras.predict.predictor import Predictor

CHECKED_INPUTS = 6
FAINTEST = 1e-30
"""Runtimes differ in where they round a probability to 0."""


class Tolerance(NamedTuple):
    probability: float
    logits: float
    """As a share of their spread. It shows a fault where all probabilities are near 0 or 1."""


TOLERANCES = {
    None: Tolerance(1e-3, 0.005),
    "float16": Tolerance(0.02, 0.03),
    "int8": Tolerance(0.2, 0.25),
}


def description(predictor: Predictor) -> dict[str, Any]:
    if predictor.feature_width:
        return {"threshold": None}
    return {
        "fit": "stretch",
        "steps": ["Resize it to side × side, whatever its proportions."],
        "threshold": None,
    }


def agreement(
    predictor: Predictor,
    expected: Sequence[Outputs],
    found: Sequence[Outputs],
    quantise: str | None,
) -> Agreement:
    ours, theirs = (
        np.concatenate([one["probabilities"] for one in side]) for side in (expected, found)
    )
    allowed, gap = TOLERANCES[quantise], np.abs(ours - theirs).max()
    spread = max(float(np.sqrt(np.mean(_logits(ours) ** 2))), 0.01)
    drift = np.sqrt(np.mean((_logits(ours) - _logits(theirs)) ** 2)) / spread
    same = np.sum(ours.argmax(1) == theirs.argmax(1))
    return Agreement(
        gap <= allowed.probability and drift <= allowed.logits,
        f"{same} of {len(ours)} labels are the same; probabilities differ by up to {gap:.2g} "
        f"({allowed.probability:g} is allowed), and logits by {drift:.2%} of their spread "
        f"({allowed.logits:.1%} is allowed)",
    )


def saying_more(predictor: Predictor) -> AbstractContextManager[None]:
    return nullcontext()


def _logits(probabilities: np.ndarray) -> np.ndarray:
    logs = np.log(np.maximum(probabilities.astype(float), FAINTEST))
    return logs - logs.mean(axis=1, keepdims=True)
