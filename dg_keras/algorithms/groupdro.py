"""Group distributionally robust optimisation (Sagawa et al. 2020), as WILDS runs it."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class GroupDRO(Algorithm):
    """Each step, q ← q·exp(step_size · domain loss), normalised; then minimises Σ q · loss."""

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
