"""Ways to adapt a class layer without labels that `adapt` does not use, since they do harm.

Each takes the old layer and a site's features, and gives a new layer.
"""

import numpy as np
from scipy import special

from dg_keras.adapt.classifier import ClassLayer, FeatureRows, Refitter


def t3a(
    old: ClassLayer, features: np.ndarray, replayed: FeatureRows, supports: int = 100
) -> ClassLayer:
    """Iwasawa and Matsuo 2021: each class is the mean direction of its surest images."""
    rows = np.concatenate([old.kernel.T, features])
    probabilities = special.softmax(old.logits(rows), axis=1)
    order = np.argsort(special.entr(probabilities).sum(axis=1))
    rows, labels = _unit(rows[order]), probabilities.argmax(axis=1)[order]
    templates = [rows[labels == at][:supports].sum(axis=0) for at in range(len(old.bias))]
    return ClassLayer(_unit(np.array(templates)).T, np.zeros_like(old.bias))


def shot(
    old: ClassLayer, features: np.ndarray, replayed: FeatureRows, steps: int = 100
) -> ClassLayer:
    """Liang et al. 2020: sure answers, evenly spread over the classes, and labels by the nearest
    centroid. With a frozen backbone, what trains is an affine map beneath the fixed layer."""
    rows = np.column_stack([features, np.ones(len(features), np.float32)])
    weights = np.vstack([old.kernel, old.bias])
    metric = old.kernel.T @ old.kernel
    rate = 10 / (np.square(rows).sum(axis=1).mean() * np.linalg.eigvalsh(metric)[-1])
    for step in range(steps):
        logs = special.log_softmax(rows @ weights, axis=1)
        shares = np.exp(logs)
        if step % 20 == 0:
            targets = shares
            for _ in range(2):
                nearest = (features @ _unit(targets.T @ features).T).argmax(axis=1)
                targets = np.eye(len(old.bias), dtype=np.float32)[nearest]
        slopes = np.log(shares.mean(axis=0) + 1e-9) - logs
        of_logits = shares * (slopes - (shares * slopes).sum(axis=1, keepdims=True))
        weights -= rate * rows.T @ (of_logits + 0.3 * (shares - targets)) @ metric / len(rows)
    return ClassLayer(weights[:-1], weights[-1])


def self_training(old: ClassLayer, features: np.ndarray, replayed: FeatureRows) -> ClassLayer:
    """Three rounds of refitting to the surer half of its own answers."""
    refitter, layer = Refitter(old, features, replayed, len(old.bias)), old
    for _ in range(3):
        probabilities = special.softmax(layer.logits(features), axis=1)
        sure = probabilities.max(axis=1) >= np.median(probabilities.max(axis=1))
        layer = refitter.fitted(np.where(sure, probabilities.argmax(axis=1), -1))
    return layer


def centring(old: ClassLayer, features: np.ndarray, replayed: FeatureRows) -> ClassLayer:
    """The site's mean is moved to the sources', as AdaBN moves it."""
    shift = replayed.features.mean(axis=0) - features.mean(axis=0)
    return ClassLayer(old.kernel, old.bias + shift @ old.kernel)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


RIVALS = {"T3A": t3a, "SHOT": shot, "self-training": self_training, "centring": centring}
