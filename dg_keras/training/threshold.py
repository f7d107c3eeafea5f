"""Choosing the score above which a trained detector's boxes count."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Prediction
from dg_keras.metrics.detection import DEFAULT_THRESHOLD, best_threshold, threshold_sample
from dg_keras.predict.predictor import Predictor

log = logging.getLogger(__name__)
Predict = Callable[[Sequence[Example]], Mapping[str, Prediction]]


def choose_threshold(
    predictor: Predictor,
    config: Config,
    train: Sequence[Example],
    val: Sequence[Example],
    predict: Predict,
) -> tuple[dict[str, Any], dict[str, Prediction]]:
    """Set a detector's counting threshold, in the predictor and in its network.

    Args:
        predict: predicts with `predictor`. It is given `val` itself, or a sample of `train`.

    Returns:
        The keys for results.json, which for a classifier are none; and the predictions for `val`
        at the chosen threshold.
    """

    def predict_all(*parts: Sequence[Example]) -> dict[str, Prediction]:
        return {name: one for part in parts if part for name, one in predict(part).items()}

    def keys(source: str) -> dict[str, Any]:
        return {"counting": {"threshold": predictor.threshold, "source": source}}

    if not config.detector:
        return {}, predict_all(val)
    given = config.settings[config.detector_name].get("score_threshold", DEFAULT_THRESHOLD)
    if given != DEFAULT_THRESHOLD or not config.choose_threshold:
        return keys("given"), predict_all(val)
    sample = threshold_sample(train, val) if config.choose_threshold == "sources" else []
    judged = [*val, *sample]
    if not any(example.box_labels for example in judged):
        log.info(
            "With no validation %s to choose it on, the counting threshold stays at %g.",
            "box" if judged else "split",
            predictor.threshold,
        )
        return keys("default"), predict_all(val)

    found, lowest = predict_all(val, sample), getattr(predictor.network, "min_score", 0.0)
    while True:
        # A crowded image lacks boxes below the threshold in force, so its counts there are too
        # low. If the choice falls among those, it is made again with them.
        before = predictor.complete_above
        predictor.threshold = best_threshold(judged, found, lowest)
        predictor.network.score_threshold = predictor.threshold
        now, cut = predictor.complete_above, max(one.complete_above for one in found.values())
        if now == before or cut < np.float32(min(now, before)):
            break
        found = predict_all(val, sample)
        if now > before:
            break
    source = "sources" if sample else "validation"
    return keys(source), {example.name: found[example.name] for example in val}
