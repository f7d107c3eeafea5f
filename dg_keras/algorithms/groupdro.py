"""Group distributionally robust optimisation (Sagawa et al. 2020), as WILDS runs it."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class GroupDRO(Algorithm):
    """Minimises Σ q · domain loss, where each step sets q ← q·exp(step_size · loss), normalised.
    It is by Sagawa et al. (2020), as WILDS runs it.

    Args:
        step_size: how fast the weights q move towards the domains with the highest loss.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.GroupDRO(net, num_domains=2, step_size=0.1)
    """

    sampling = "inverse_size"
    search_ranges = (("step_size", "around(10)"),)

    def __init__(
        self, network: keras.Model, num_domains: int, step_size: float = 0.01, **kwargs: Any
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        self.step_size = step_size
        # As logarithms, so that a weight which underflows can grow again.
        self.log_weights = self.add_state("log_weights", (num_domains,))

    @property
    def domain_weights(self) -> Tensor:
        return tf.nn.softmax(self.log_weights.value)

    def objective(self, batch: Batch) -> Tensor:
        losses, _ = self.domain_means(self.example_losses(batch), batch["domains"])
        log_q = tf.nn.log_softmax(self.log_weights + self.step_size * tf.stop_gradient(losses))
        self.log_weights.assign(log_q)
        return tf.reduce_sum(tf.exp(log_q) * losses)
