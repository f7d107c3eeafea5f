"""Deep CORAL (Sun and Saenko 2016), between every two source domains as DomainBed runs it."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.algorithms.mmd import mean_pair_distance, mean_shares
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class CORAL(Algorithm):
    """Minimises the mean loss + `penalty` × the distance between the domains' features.
    It is by Sun and Saenko (2016).

    That is the mean, over pairs of domains, of the mean squared differences between their means
    and between their covariances. A domain with one example in the batch has no covariance.
    A detector's features are the mean of its backbone's last map, or of a transformer's pyramid.

    Args:
        penalty: the weight of the distance.

    Example:
        >>> import dg_keras as dg, keras, numpy as np
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.CORAL(net, num_domains=2, penalty=0.5)
        >>> method.compile(optimizer="adam")
        >>> history = method.fit(np.eye(4), [0, 1, 0, 1], domains=[0, 0, 1, 1], verbose=0)
    """

    sampling = "balanced"
    needs = ("features",)
    shapes_features = True
    with_lone_examples = "coral aligns little but means, since a covariance needs two examples"
    compares_domains = True
    search_ranges = (("penalty", "around(10)"),)

    def __init__(
        self, network: keras.Model, num_domains: int, penalty: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        self.penalty = penalty

    def smallest_batch(self) -> int:
        return min(self.num_domains, 2)

    def objective(self, batch: Batch) -> Tensor:
        losses, features = self.losses_and_features(batch)
        distance = self.distance(self.gathered(features), self.gathered(batch["domains"]))
        self.log("coral_distance", distance)
        return self.mean(losses) + self.penalty * distance

    def distance(self, features: Tensor, domains: Tensor) -> Tensor:
        """Compute the distance from inner products of examples: covariances would be far larger."""
        members = tf.one_hot(domains, self.num_domains, dtype=features.dtype)
        shares, width = mean_shares(members), features.shape[1]
        features -= tf.reduce_mean(features, axis=0)  # It changes nothing but the rounding.
        centred = features - members @ tf.matmul(shares, features, transpose_a=True)
        means = mean_pair_distance(tf.matmul(features, features, transpose_b=True), shares)
        covariances = mean_pair_distance(
            tf.square(tf.matmul(centred, centred, transpose_b=True)), mean_shares(members, less=1)
        )
        return means / width + covariances / width**2
