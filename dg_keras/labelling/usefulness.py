"""The choice of the images that are most worth labelling."""

import numpy as np

from dg_keras.data.prediction import Prediction

CLUSTERING_ROUNDS, MOST_CLUSTERED = 10, 4096


def uncertainty_of(prediction: Prediction, threshold: float) -> float:
    """Measure from 0 to 1 how near its scores lie to the threshold, each weighted by itself.

    A classifier's threshold is 0, which makes this one less its label's probability.
    """
    scores = np.ravel(prediction.scores).astype(float)
    if not scores.sum():
        return 0.0
    room = np.where(scores > threshold, 1 - threshold, threshold)
    nearness = 1 - np.abs(scores - threshold) / np.maximum(room, 1e-12)
    return float(np.average(nearness, weights=scores))


def worth_labelling(
    features: np.ndarray, uncertainty: np.ndarray, count: int, seed: int
) -> list[int]:
    """Choose up to `count` rows that are varied as well as uncertain, the most useful first.

    Rows are clustered, with more clusters where the model is unsure, and each cluster gives the
    row nearest its centre, as in CLUE (Prabhu et al. 2021).
    """
    count = min(count, len(features))
    if count <= 0:
        return []
    generator = np.random.default_rng(seed)
    size = min(len(features), max(MOST_CLUSTERED, count))
    candidates = np.sort(generator.choice(len(features), size, replace=False))
    rows = np.asarray(features[candidates], np.float32)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    weights = np.asarray(uncertainty, float)[candidates]
    weights += weights.mean() or 1.0  # A model is often sure and wrong at a new site.

    def squared_distances(centres: np.ndarray) -> np.ndarray:
        return 1 - 2 * rows @ centres.T + (centres**2).sum(axis=1)

    # Weighted k-means++. Unit vectors are at most 2 apart.
    firsts, gaps = [], np.full(len(rows), 4.0)
    for _ in range(count):
        odds = weights * np.maximum(gaps, 1e-12)
        firsts.append(generator.choice(len(rows), p=odds / odds.sum()))
        gaps = np.minimum(gaps, squared_distances(rows[firsts[-1:]])[:, 0])
    centres = rows[firsts]
    for _ in range(CLUSTERING_ROUNDS):
        members = np.eye(count)[squared_distances(centres).argmin(axis=1)] * weights[:, None]
        masses = members.sum(axis=0)
        centres[masses > 0] = (members.T @ rows)[masses > 0] / masses[masses > 0, None]

    distances, chosen = squared_distances(centres), []
    for cluster in np.argsort(-masses, kind="stable"):
        chosen.append(int(distances[:, cluster].argmin()))
        distances[chosen[-1]] = np.inf
    return candidates[chosen].tolist()
