"""Variance risk extrapolation, V-REx (Krueger et al. 2021)."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.annealed import Annealed
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class VREx(Annealed):
    """Minimises the mean of the domains' mean losses + λ × their variance.
    It is by Krueger et al. (2021).

    Args:
        penalty: λ from `anneal_steps` on. Before, λ is 1, or `penalty` if that is less.
        anneal_steps: the steps before λ rises.
        rescale: divide the whole loss by λ while that is above 1.

    Example:
        >>> import dg_keras as dg, keras, numpy as np
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.VREx(net, num_domains=2, anneal_steps=100)
        >>> method.compile(optimizer="adam")
        >>> history = method.fit(np.eye(4), [0, 1, 0, 1], domains=[0, 0, 1, 1], verbose=0)
    """

    with_lone_examples = "vrex compares the losses of single examples, not those of domains"
    compares_domains = True
    search_ranges = (("penalty", "around(100)"), ("anneal_steps", "around(3)"))

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        penalty: float = 10.0,
        anneal_steps: int = 500,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, penalty, anneal_steps, **kwargs)

    def smallest_batch(self) -> int:
        return min(self.num_domains, 2)

    def objective(self, batch: Batch) -> Tensor:
        risks, present = self.domain_means(self.example_losses(batch), batch["domains"])
        shares = tf.cast(present, risks.dtype)
        shares /= tf.reduce_sum(shares)
        mean = tf.reduce_sum(shares * risks)
        variance = tf.reduce_sum(shares * tf.square(risks - mean))
        self.log("loss_variance", variance)
        return mean + self.annealed_penalty() * variance
