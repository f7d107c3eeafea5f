"""Fitting a detector's counting threshold to a site's true counts, and scoring counts."""

from collections.abc import Sequence

import numpy as np

from dg_keras.adapt.evidence import PooledScore
from dg_keras.data.prediction import Prediction
from dg_keras.metrics.detection import THRESHOLDS, count_above
from dg_keras.networks.network import Network

THRESHOLD_FOLDS = 10


def lowest_threshold(network: Network) -> float:
    """Give the lowest threshold worth trying. A detector returns nothing below its `min_score`."""
    return max(getattr(network, "min_score", 0.0), min(THRESHOLDS))


def agreement(counts: np.ndarray, errors: np.ndarray) -> PooledScore:
    """Score counts that are off by `errors`, from 0 to 1.

    Counting nothing has a low error on mostly empty images, but agrees with no count.
    """
    found = counts + errors
    return PooledScore(2 * np.minimum(found, counts), found + counts)


class ThresholdFit:
    """The counting threshold that suits a site, from a few of its images' true counts.

    `lowest` is the score below which the detector returns nothing.
    """

    def __init__(
        self, predictions: Sequence[Prediction], counts: np.ndarray, old: float, lowest: float
    ) -> None:
        self.candidates = np.array([old, *(at for at in THRESHOLDS if at >= lowest)])
        found = [[count_above(each.scores, at) for at in self.candidates] for each in predictions]
        self.excess = np.array(found) - np.array(counts)[:, None]
        """Each image's overcount at each candidate, of which the first is the old threshold."""
        self.threshold = float(self.candidates[self._best(self.excess)])

    def held_out_errors(self, folds: Sequence[np.ndarray]) -> np.ndarray:
        """Give each image's count error, at the threshold that the other folds choose."""
        errors = np.zeros(len(self.excess))
        for fold in folds:
            errors[fold] = self.excess[fold, self._best(np.delete(self.excess, fold, axis=0))]
        return errors

    def _best(self, excess: np.ndarray) -> int:
        # Few images show the right total more steadily than the least MAE. Ties go to the nearest.
        distances = np.abs(self.candidates - self.candidates[0])
        return int(np.lexsort([distances, np.abs(excess.sum(axis=0))])[0])
