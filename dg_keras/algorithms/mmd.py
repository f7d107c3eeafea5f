"""Maximum mean discrepancy between domains' features (Li et al. 2018), as DomainBed runs it."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.algorithms.pairs import mean_pair_distance, mean_shares
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

GAMMAS = (1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2, 1e3)


@register
class MMD(Algorithm):
    """Minimises the mean loss + `penalty` × the mean over pairs of domains of their squared MMD.

    The kernel is Σ exp(−γ·‖a − b‖²) over `GAMMAS`. The estimate is the biased one, which compares
    each example with itself too.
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


def _kernel(features: Tensor) -> Tensor:
    features -= tf.reduce_mean(features, axis=0)  # It changes nothing but the rounding.
    products = tf.matmul(features, features, transpose_b=True)
    # From the same products, so that an example is at exactly 0 from itself: γ magnifies any error.
    lengths = tf.linalg.diag_part(products)
    distances = tf.nn.relu(lengths[:, None] + lengths - 2 * products)
    return tf.add_n([tf.exp(-gamma * distances) for gamma in GAMMAS])
