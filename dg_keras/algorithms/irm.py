"""Invariant risk minimisation, IRMv1 (Arjovsky, Bottou, Gulrajani and Lopez-Paz 2019)."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.annealed import Annealed
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class IRM(Annealed):
    """Minimises the mean loss + λ × the mean over domains of (∂ loss / ∂ scale of the logits)².
    It is IRMv1, by Arjovsky et al. (2019).

    Args:
        penalty: λ from `anneal_steps` on. Before, λ is 1, or `penalty` if that is less.
        anneal_steps: the steps before λ rises.
        rescale: divide the whole loss by λ while that is above 1.
        halves: the square is the product of the slopes on two halves of the domain's examples,
            which is unbiased, and may be negative. A batch of all the data needs none.

    Example:
        >>> import dg_keras as dg, keras, numpy as np
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.IRM(net, num_domains=2, anneal_steps=100)
        >>> method.compile(optimizer="adam")
        >>> history = method.fit(np.eye(4), [0, 1, 0, 1], domains=[0, 0, 1, 1], verbose=0)
    """

    needs = ("logits", "losses_of_logits")
    search_ranges = (("penalty", "around(100)"), ("anneal_steps", "around(3)"))

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        penalty: float = 100.0,
        anneal_steps: int = 500,
        halves: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, penalty, anneal_steps, **kwargs)
        self.halves = halves

    def smallest_batch(self) -> int:
        return 2 * self.num_domains

    def objective(self, batch: Batch) -> Tensor:
        logits = self.network.logits(batch["inputs"], True, batch["seeds"])
        scales = tf.ones_like(logits[:, :1])
        with tf.GradientTape() as tape:
            tape.watch(scales)
            losses = self.network.losses_of_logits(scales * logits, batch["labels"])
            weighted = self.with_sample_weights({"loss": losses}, batch)["loss"]
        slopes = self.gathered(tape.gradient(weighted, scales))
        squared = self.squared_slope(slopes, self.gathered(batch["domains"]))
        self.log("squared_slope", squared)
        mean = self.mean(self.logged_losses({"loss": losses}, batch))
        return mean + self.annealed_penalty() * squared

    def squared_slope(self, slopes: Tensor, domains: Tensor) -> Tensor:
        """Estimate the squared slope. A domain's examples go to its two halves in turn."""
        members = tf.one_hot(domains, self.num_domains, dtype=slopes.dtype)
        odd = members * (tf.cumsum(members) % 2)
        first, second = (
            tf.math.divide_no_nan(tf.reduce_sum(half * slopes, 0), tf.reduce_sum(half, 0))
            for half in ((odd, members - odd) if self.halves else (members, members))
        )
        enough = tf.reduce_sum(members, 0) >= (2 if self.halves else 1)
        estimates = tf.reduce_sum(tf.cast(enough, slopes.dtype))
        return tf.math.divide_no_nan(tf.reduce_sum(first * second), estimates)
