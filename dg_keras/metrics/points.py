"""Match a detector's answers with true points, one to one and within a distance."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

from dg_keras.metrics.detection import SCORE_THRESHOLD, ImageBoxes


def found_points(
    image: ImageBoxes, distance: float, threshold: float = SCORE_THRESHOLD
) -> np.ndarray:
    """Mark the true objects that are paired with a prediction which scores above `threshold`.

    A pair is of one class, and its centres are at most `distance` apart. Nothing is in two pairs,
    and there are as many as can be, so neither the scores' order nor the rows' matters.
    """
    true, said = ((boxes[:, :2] + boxes[:, 2:]) / 2 for boxes in (image.true_boxes, image.boxes))
    counts = (image.scores > np.float32(threshold)) & np.isfinite(said).all(axis=1)
    said, classes = said[counts], image.classes[counts]
    near = KDTree(true).sparse_distance_matrix(KDTree(said), distance, output_type="ndarray")
    near = near[image.true_classes[near["i"]] == classes[near["j"]]]
    pairs = csr_array((np.ones(len(near)), (near["i"], near["j"])), (len(true), len(said)))
    return maximum_bipartite_matching(pairs, perm_type="column") >= 0
