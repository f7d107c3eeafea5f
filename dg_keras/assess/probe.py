"""A second opinion on a site's images: a linear head on known features, and the site's clusters.

It is fitted alike for a site and for a left-out source, however sharp the run's own head is.
"""

import numpy as np
from scipy import special

from dg_keras.assess.estimates import Interval
from dg_keras.predict.reference import nearest_rows
from dg_keras.tasks.softmax import fit_softmax

L2, FEATURE_LENGTH, ITERATIONS = 0.03, 10, 25
CLUSTERING_ROUNDS = 5
SOURCE_WEIGHT = 2
"""What the sources' knowledge of a class weighs, in images of the site."""
LEAST_NAMED = 0.2
"""The share of a cluster that the head must give its class, or that class may be absent."""
GROUP_SIZE = 8
"""The look-alikes at a site, an image among them, that together fit a class or do not."""


class Probe:
    """A linear head and the classes' centres, fitted to features and their classes' positions."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, class_count: int) -> None:
        self._mean = features.mean(axis=0)
        self._scale = FEATURE_LENGTH / (np.sqrt(features.var(axis=0).sum()) or 1)
        self._one_hot, self._classes = np.eye(class_count, dtype=np.float32), np.unique(labels)
        sizes = np.bincount(labels, minlength=class_count)
        self._centres = self._one_hot[labels].T @ (features - self._mean)
        self._centres /= np.maximum(sizes, 1)[:, None]
        untrained = np.zeros((len(labels), class_count), features.dtype)
        weights = 1 / (sizes[labels] * len(self._classes))
        self._head = fit_softmax(
            self._inputs(features), labels, untrained, L2, iterations=ITERATIONS, weights=weights
        )

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return special.softmax(self._inputs(features) @ self._head, axis=1)

    def fits(self, features: np.ndarray) -> np.ndarray:
        """Average the head's confidence over each image's look-alikes at its site.

        A hard image has easy look-alikes, and one of an unknown class has none. The head is also
        unsure where a whole site is shifted, so it is asked again with that shift undone.
        """
        groups, _ = nearest_rows(features, features, GROUP_SIZE)
        unshifted = self._unshifted_confidence(features, self.clusters(features, self._classes))
        confidences = self.probabilities(features).max(axis=1), unshifted
        return np.max([each[groups].mean(axis=1) for each in confidences], axis=0)

    def agreement(self, features: np.ndarray, said: np.ndarray, are_clear: bool) -> Interval:
        """Measure how often a model's answers are the classes of their images' clusters.

        A class that is seldom named is either absent from the site, or overlooked there. The range
        allows for both. The estimate takes it for absent only if the classes `are_clear` at new
        sites, and the head is surer for that.
        """
        of_all = of_named = self.clusters(features, self._classes)
        while len(named := self._named_classes(features, of_named)) < len(np.unique(of_named)):
            of_named = self.clusters(features, named)
        if_absent, if_overlooked = (float(np.mean(each == said)) for each in (of_named, of_all))
        surer = [self._unshifted_confidence(features, each).mean() for each in (of_named, of_all)]
        estimate = if_absent if are_clear and surer[0] > surer[1] else if_overlooked
        return Interval(estimate, *sorted([if_absent, if_overlooked]))

    def clusters(self, features: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Give each image one of `classes` by k-means, which starts from the head's probabilities.

        Each centre is drawn a little towards its class's known one, moved to the site.
        """
        is_allowed = np.isin(np.arange(len(self._one_hot)), np.intersect1d(classes, self._classes))
        logits = self._inputs(features) @ self._head
        members = special.softmax(np.where(is_allowed, logits, -1e9), axis=1)
        features = features - features.mean(axis=0)
        for _ in range(CLUSTERING_ROUNDS):
            masses = members.sum(axis=0)[:, None]
            anchors = self._centres - (masses * self._centres).sum(axis=0) / len(features)
            centres = (members.T @ features + SOURCE_WEIGHT * anchors) / (masses + SOURCE_WEIGHT)
            nearness = features @ centres.T - np.square(centres).sum(axis=1) / 2
            members = self._one_hot[np.where(is_allowed, nearness, -np.inf).argmax(axis=1)]
        return members.argmax(axis=1)

    def _named_classes(self, features: np.ndarray, clusters: np.ndarray) -> np.ndarray:
        """List the clusters whose class the head gives to enough of their images; at least one."""
        classes, members = np.unique(clusters, return_inverse=True)
        is_named = self.probabilities(features).argmax(axis=1) == clusters
        shares = np.bincount(members, is_named) / np.bincount(members)
        return classes[shares >= min(LEAST_NAMED, shares.max())]

    def _unshifted_confidence(self, features: np.ndarray, clusters: np.ndarray) -> np.ndarray:
        """Move a site so that its clusters lie about their classes' centres, and ask the head."""
        shift = (features - self._mean - self._centres[clusters]).mean(axis=0)
        return self.probabilities(features - shift).max(axis=1)

    def _inputs(self, features: np.ndarray) -> np.ndarray:
        ones = np.ones(len(features), features.dtype)
        return np.column_stack([(features - self._mean) * self._scale, ones])


def weight_of(said: np.ndarray) -> float:
    """Tell from 0 to 1 how much a site's clusters show. With few images a class, it is little."""
    return len(said) / (len(said) + SOURCE_WEIGHT * len(np.unique(said)))
