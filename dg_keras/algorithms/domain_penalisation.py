"""Domain penalisation: domains that had a higher loss in the last epoch weigh more in this one."""

from typing import Any

import keras
import numpy as np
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
        totals, counts = self.epoch_sums.numpy()
        means = np.where(counts > 0, totals / np.maximum(counts, 1), self.last_means.numpy())
        seen = self.ever_seen.numpy() | (counts > 0)
        if not seen.any():
            return
        # A domain that no batch has held yet has no mean: it keeps an average weight.
        weights = np.ones(self.num_domains)
        gaps = (means[seen].max() - means[seen]) / self.temperature
        weights[seen] = np.exp(-(gaps if self.literal else np.minimum(gaps, WIDEST_GAP)))
        weights[seen] /= weights[seen].mean()
        self.domain_weights.assign(weights / self.num_domains if self.literal else weights)
        self.last_means.assign(means)
        self.ever_seen.assign(seen)
        self.epoch_sums.assign(np.zeros((2, self.num_domains)))
