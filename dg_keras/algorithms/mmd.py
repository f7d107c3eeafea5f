"""Maximum mean discrepancy between domains' features (Li et al. 2018), as DomainBed runs it."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

GAMMAS = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3)


@register
class MMD(Algorithm):
    """Minimises the mean loss + `penalty` × the mean over pairs of domains of their squared MMD.
    It is by Li et al. (2018).

    The kernel is Σ exp(−γ·‖a − b‖²) over `GAMMAS`. The estimate is the biased one, which compares
    each example with itself too.

    Args:
        penalty: the weight of the squared MMD.

    Example:
        >>> import dg_keras as dg, keras, numpy as np
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.MMD(net, num_domains=2, penalty=0.5)
        >>> method.compile(optimizer="adam")
        >>> history = method.fit(np.eye(4), [0, 1, 0, 1], domains=[0, 0, 1, 1], verbose=0)
    """

    sampling = "balanced"
    needs = ("features",)
    shapes_features = True
    with_lone_examples = "mmd draws single examples together, not domains"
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
        members = tf.one_hot(self.gathered(batch["domains"]), self.num_domains, dtype=losses.dtype)
        discrepancy = mean_pair_distance(_kernel(self.gathered(features)), mean_shares(members))
        self.log("squared_mmd", discrepancy)
        return self.mean(losses) + self.penalty * discrepancy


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


def _kernel(features: Tensor) -> Tensor:
    features -= tf.reduce_mean(features, axis=0)  # It changes nothing but the rounding.
    products = tf.matmul(features, features, transpose_b=True)
    # From the same products, so that an example is at exactly 0 from itself: γ magnifies any error.
    lengths = tf.linalg.diag_part(products)
    distances = tf.nn.relu(lengths[:, None] + lengths - 2 * products)
    return tf.add_n([tf.exp(-gamma * distances) for gamma in GAMMAS])
