"""A class layer refitted to a site, on arrays of the features that it sees."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from dg_keras.tasks.classification.spreading import neighbour_graph, spread

FEWEST_UNLABELLED = 50
"""With fewer, one wrong neighbour costs more than the others gain."""
LENGTH = 10.0
"""Features are brought to this RMS length, so that one `PULL` suits every network."""
PULL = 0.01
"""Of the weights towards the old ones."""
LABELLED_WEIGHT = 0.02
"""Of each labelled image. The unlabelled weigh 1 in all."""
REPLAYED_WEIGHT = 1.0
ITERATIONS = 50


class ClassLayer(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


class Rows(NamedTuple):
    features: np.ndarray
    classes: np.ndarray
    """Ids; -1 where there is no label."""


class Refitter:
    """For one site's features, whichever of their labels are shown to it."""

    def __init__(
        self, old: ClassLayer, features: np.ndarray, replayed: Rows, *, spreads: bool
    ) -> None:
        """If it `spreads`, images without labels take their neighbours' classes, and count too."""
        self.old, self.replayed, self.size = old, replayed, len(features)
        rows = np.concatenate([features, replayed.features]).astype(np.float32)
        self.old_logits = old.logits(rows)
        # Never the site's own mean, which is a class's if the site holds only one.
        self.centre = replayed.features.sum(axis=0) / max(len(replayed.features), 1)
        rows -= self.centre
        self.scale = LENGTH / (float(np.sqrt(np.square(rows).sum(axis=1).mean())) or LENGTH)
        self.rows = np.column_stack([rows * self.scale, np.ones(len(rows), np.float32)])
        self.graph = neighbour_graph(self.rows[: self.size, :-1]) if spreads else None

    def fitted(self, known: np.ndarray) -> ClassLayer:
        """`known` has each of the site's class ids, or -1. Any beyond its features are ignored."""
        known = known[: self.size]
        classes, weights = known, LABELLED_WEIGHT * (known >= 0)
        if self.graph is not None:
            classes = spread(self.graph, special.softmax(self.old_logits[: self.size], 1), known)
            weights = weights + 1 / self.size
        count = len(self.replayed.classes)
        weights = np.concatenate([weights, np.full(count, REPLAYED_WEIGHT / max(count, 1))])
        classes, used = np.concatenate([classes, self.replayed.classes]), weights > 0
        change = _least_change(self.rows[used], self.old_logits[used], classes[used], weights[used])
        kernel = change[:-1] * self.scale
        return ClassLayer(
            self.old.kernel + kernel, self.old.bias + change[-1] - self.centre @ kernel
        )


def _least_change(
    rows: np.ndarray, logits: np.ndarray, classes: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The D that minimises the weighted cross-entropy of `logits + rows @ D`, + PULL·‖D‖²/2."""
    shape, picked = (rows.shape[1], logits.shape[1]), (np.arange(len(rows)), classes)
    weights = weights.astype(np.float32)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(logits + rows @ flat.reshape(shape).astype(np.float32), axis=1)
        errors = np.exp(logs)
        errors[picked] -= 1
        gradient = (rows.T @ (weights[:, None] * errors)).ravel() + PULL * flat
        return PULL * flat @ flat / 2 - float(weights @ logs[picked]), gradient

    start, options = np.zeros(np.prod(shape)), {"maxiter": ITERATIONS}
    found = optimize.minimize(loss_and_gradient, start, (), "L-BFGS-B", True, options=options)
    return found.x.reshape(shape).astype(np.float32)
