"""Domain penalisation: domains that had a higher loss in the last epoch weigh more in this one."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

WIDEST_GAP = 3.0  # No weight falls below e⁻³ of the highest, so every domain goes on training.


@register
class DomainPenalisation(Algorithm):
    """Minimises w[domain] · loss. After each epoch, w = softmax of the domains' mean losses.

    All weights start equal. A domain that an epoch lacks keeps its last mean.

    Args:
        temperature: divides the mean losses; a higher one keeps the weights closer together.
        literal: the paper's own form, a sum over the batch with weights that sum to 1.
            Otherwise it is a mean with weights that average 1, so the first epoch equals ERM,
            and that differ at most twentyfold.

    Example:
        >>> import dg_keras as dg, keras, numpy as np
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.DomainPenalisation(net, num_domains=2, temperature=2.0)
        >>> method.compile(optimizer="adam")
        >>> history = method.fit(np.eye(4), [0, 1, 0, 1], domains=[0, 0, 1, 1], verbose=0)
    """

    search_ranges = (("temperature", "around(10)"),)
    traces_end_epoch = True  # A head's trials then keep their many short epochs in the graph.

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        temperature: float = 1.0,
        literal: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        if temperature <= 0:
            raise UserError(f"temperature must be above 0, not {temperature}.")
        self.temperature, self.literal = temperature, literal
        self.domain_weights = self.add_state("domain_weights", (num_domains,), "ones")
        self.epoch_sums = self.add_state("epoch_sums", (2, num_domains), dtype="float64")
        self.last_means = self.add_state("last_means", (num_domains,), dtype="float64")
        self.ever_seen = self.add_state("ever_seen", (num_domains,), dtype="bool")

    def objective(self, batch: Batch) -> Tensor:
        totals, counts = self.domain_totals(self.example_losses(batch), batch["domains"])
        self.epoch_sums.assign_add(tf.cast(tf.stack([totals, counts]), tf.float64))
        weighted = tf.reduce_sum(tf.cast(self.domain_weights.value, totals.dtype) * totals)
        return weighted if self.literal else weighted / tf.reduce_sum(counts)

    def end_epoch(self) -> None:
        totals, counts = tf.unstack(self.epoch_sums.value)
        means = tf.where(counts > 0, totals / tf.maximum(counts, 1), self.last_means.value)
        seen = tf.logical_or(self.ever_seen.value, counts > 0)
        gaps = (tf.reduce_max(tf.boolean_mask(means, seen)) - means) / self.temperature
        weights = tf.exp(-(gaps if self.literal else tf.minimum(gaps, WIDEST_GAP)))
        # A domain that no batch has held yet has no mean: it keeps an average weight.
        weights = tf.where(seen, weights / tf.reduce_mean(tf.boolean_mask(weights, seen)), 1)
        if self.literal:
            weights = tf.where(tf.reduce_any(seen), weights / self.num_domains, weights)
        self.domain_weights.assign(tf.cast(weights, self.domain_weights.dtype))
        self.last_means.assign(means)
        self.ever_seen.assign(seen)
        self.epoch_sums.assign(tf.zeros((2, self.num_domains), tf.float64))
