"""Mixup (Zhang et al. 2018) between domains, as in Yan et al. (2020) and DomainBed."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras import randomness
from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.algorithms.updates import weighted
from dg_keras.backend import replicas
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class Mixup(Algorithm):
    """Minimises the loss on blends of two domains' inputs, blended likewise over their labels.
    It is by Zhang et al. (2018).

    Each example draws its own partner, and its own share from Beta(`alpha`, `alpha`). What is
    blended is what the network is fed: pixels, or a frozen backbone's features or maps, which is
    manifold mixup (Verma et al. 2019). A detector makes a pass for each image's boxes.

    Args:
        alpha: near 0, most blends are nearly one of their two inputs; at 1, all shares are alike.

    Example:
        >>> import dg_keras as dg, keras
        >>> method = dg.Mixup(keras.Sequential([keras.layers.Dense(2)]), num_domains=2, alpha=0.4)
    """

    sampling = "balanced"
    reads_inputs = True
    compares_domains = True
    search_ranges = (("alpha", "log(0.1, 10)"),)

    def __init__(
        self, network: keras.Model, num_domains: int, alpha: float = 0.2, **kwargs: Any
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        if not alpha > 0:
            raise UserError(f"Mixup's alpha must be above 0, not {alpha}.")
        self.alpha = alpha

    def smallest_batch(self) -> int:
        return 2

    def objective(self, batch: Batch) -> Tensor:
        partners, shares = self.partners(batch), self.shares(batch)

        def of_partners(values: Tensor) -> Tensor:
            return tf.gather(self.gathered(tf.convert_to_tensor(values)), partners)

        def blended(own: Tensor, other: Tensor) -> Tensor:
            own, other = tf.cast(own, shares.dtype), tf.cast(other, shares.dtype)
            return other + tf.reshape(shares, (-1, *[1] * (own.shape.rank - 1))) * (own - other)

        parts = map(tf.convert_to_tensor, tf.nest.flatten(batch["inputs"]))
        if self.network.is_plain_model and any(
            part.dtype in (tf.int32, tf.int64, tf.string) for part in parts
        ):
            raise UserError("Mixup blends inputs, so they cannot be ids or text. Cast any numbers.")
        inputs = tf.nest.map_structure(lambda own: blended(own, of_partners(own)), batch["inputs"])
        labellings = [batch["labels"], tf.nest.map_structure(of_partners, batch["labels"])]
        blends = {**batch, "inputs": inputs}
        weights = blends.pop("sample_weight", None)
        own, other = self.network.terms_for_labels(blends, labellings, training=True)
        if weights is not None:
            own, other = weighted(own, weights), weighted(other, of_partners(weights))
        return self.mean(self.logged_losses(tf.nest.map_structure(blended, own, other), blends))

    def partners(self, batch: Batch) -> Tensor:
        """Draw each example's partner from the global batch: of another domain, if any."""
        everyone = self.gathered(batch["domains"])
        in_order = tf.sort(everyone)
        start, end = (tf.searchsorted(in_order, batch["domains"], s) for s in ("left", "right"))
        passed_over = (end - start) % tf.size(everyone)
        choices = tf.cast(tf.size(everyone) - passed_over, tf.float64)
        draws = tf.cast(randomness.uniform(batch["seeds"], 1, "partner")[:, 0], tf.float64)
        drawn = tf.cast(draws * choices, tf.int32)
        drawn += tf.where(drawn >= start, passed_over, 0)
        return tf.gather(tf.argsort(everyone, stable=True), drawn)

    def shares(self, batch: Batch) -> Tensor:
        """Draw each example's share. A replica draws for the global batch, and keeps its part."""
        size, seed = tf.size(batch["domains"]), tf.cast(self.step_seed(), tf.int64)
        alpha = tf.constant(self.alpha, tf.float64)  # Small ones underflow in float32.
        pairs = tf.random.stateless_gamma((self.total(size), 2), (seed, 0), alpha, dtype=tf.float64)
        shares = pairs[:, 0] / tf.reduce_sum(pairs, axis=1)
        return tf.cast(tf.gather(shares, replicas.positions(size)), self.variable_dtype)
