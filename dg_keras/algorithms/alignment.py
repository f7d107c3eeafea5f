"""CORAL and MMD, which draw the source domains' features together, as DomainBed runs them."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

GAMMAS = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3)


class Aligning(Algorithm):
    """A method that minimises the mean loss + `penalty` × a distance between domains' features."""

    sampling = "balanced"
    needs = ("features",)
    shapes_features = True
    compares_domains = True
    search_ranges = (("penalty", "around(10)"),)
    distance_name: ClassVar[str]

    def __init__(
        self, network: keras.Model, num_domains: int, penalty: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        self.penalty = penalty

    def smallest_batch(self) -> int:
        return min(self.num_domains, 2)

    def objective(self, batch: Batch) -> Tensor:
        losses, features = self.losses_and_features(batch)
        features, domains = self.gathered(features), self.gathered(batch["domains"])
        features -= tf.reduce_mean(features, axis=0)  # It changes nothing but the rounding.
        members = tf.one_hot(domains, self.num_domains, dtype=features.dtype)
        distance = self.distance(features, members)
        self.log(self.distance_name, distance)
        return self.mean(losses) + self.penalty * distance

    def distance(self, features: Tensor, members: Tensor) -> Tensor:
        """Compute the distance, from the global batch's features and one-hot domains."""
        raise NotImplementedError


@register
class CORAL(Aligning):
    """Minimises the mean loss + `penalty` × the distance between the domains' features.
    It is by Sun and Saenko (2016).

    The distance is the mean, over pairs of domains, of the mean squared differences between their
    means and their covariances. A domain with one example in the batch has no covariance.
    A detector's features are the mean of its backbone's last map, or of a transformer's pyramid.

    Args:
        penalty: the weight of the distance.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.CORAL(net, num_domains=2, penalty=0.5)
    """

    distance_name = "coral_distance"
    with_lone_examples = "coral aligns little but means, since a covariance needs two examples"

    def distance(self, features: Tensor, members: Tensor) -> Tensor:
        """Compute the distance from inner products of examples: covariances would be far larger."""
        shares, width = mean_shares(members), features.shape[1]
        centred = features - members @ tf.matmul(shares, features, transpose_a=True)
        means = mean_pair_distance(tf.matmul(features, features, transpose_b=True), shares)
        covariances = mean_pair_distance(
            tf.square(tf.matmul(centred, centred, transpose_b=True)), mean_shares(members, less=1)
        )
        return means / width + covariances / width**2


@register
class MMD(Aligning):
    """Minimises the mean loss + `penalty` × the mean over pairs of domains of their squared MMD.
    It is by Li et al. (2018).

    The kernel is Σ exp(−γ·‖a − b‖²) over `GAMMAS`. The estimate is the biased one, which compares
    each example with itself too.

    Args:
        penalty: the weight of the squared MMD.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.MMD(net, num_domains=2, penalty=0.5)
    """

    distance_name = "squared_mmd"
    with_lone_examples = "mmd draws single examples together, not domains"

    def distance(self, features: Tensor, members: Tensor) -> Tensor:
        products = tf.matmul(features, features, transpose_b=True)
        # From the same products, so that an example is exactly 0 from itself: γ magnifies errors.
        lengths = tf.linalg.diag_part(products)
        distances = tf.nn.relu(lengths[:, None] + lengths - 2 * products)
        kernel = tf.add_n([tf.exp(-gamma * distances) for gamma in GAMMAS])
        return mean_pair_distance(kernel, mean_shares(members))


def mean_pair_distance(similarity: Tensor, shares: Tensor) -> Tensor:
    """Average, over pairs of domains, the squared distance between their summaries.

    A domain's summary is Σ share·φ(example), where φ is known only by the inner products in
    `similarity` `[N, N]`. `shares` `[N, domains]` is zero for a domain that takes no part.
    """
    products = tf.matmul(shares, similarity @ shares, transpose_a=True)
    count = tf.reduce_sum(tf.cast(tf.reduce_any(shares > 0, axis=0), shares.dtype))
    # Σ over pairs of ‖a − b‖² = count·Σ‖a‖² − ‖Σa‖².
    total = count * tf.linalg.trace(products) - tf.reduce_sum(products)
    return tf.math.divide_no_nan(total, count * (count - 1) / 2)


def mean_shares(members: Tensor, less: int = 0) -> Tensor:
    """Turn one-hot domains into 1 / (its domain's count − `less`) for each example."""
    return tf.math.divide_no_nan(members, tf.maximum(tf.reduce_sum(members, axis=0) - less, 0))
