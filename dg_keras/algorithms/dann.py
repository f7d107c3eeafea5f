"""Domain-adversarial training (Ganin et al. 2016), between the source domains."""

from itertools import pairwise
from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class DANN(Algorithm):
    """A discriminator minimises its loss at telling the domain from the features. In the same
    step, the network minimises the mean loss − `penalty` × the discriminator's.

    Args:
        discriminator_width: of each of its ReLU layers.
        discriminator_layers: how many of those it has.
    """

    sampling = "balanced"
    needs = ("features", "blank_inputs")
    shapes_features = True
    compares_domains = True
    search_ranges = (("penalty", "around(10)"), ("discriminator_width", "around(4)"))

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        penalty: float = 0.1,
        discriminator_width: int = 256,
        discriminator_layers: int = 2,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        if discriminator_width < 1 or discriminator_layers < 0:
            raise UserError("discriminator_width must be at least 1, and its layers at least 0.")
        self.penalty, self.discriminator_width = penalty, discriminator_width
        self.discriminator_layers = discriminator_layers
        self.feature_width = self.network.features(self.network.blank_inputs()).shape[1]
        widths = [self.feature_width, *[discriminator_width] * discriminator_layers, num_domains]
        self.discriminator = []
        for before, after in pairwise(widths):
            self.discriminator.append(keras.layers.Dense(after, dtype=self.variable_dtype))
            self.discriminator[-1].build((None, before))

    def smallest_batch(self) -> int:
        return min(self.num_domains, 2)

    def objective(self, batch: Batch) -> Tensor:
        losses, features = self.losses_and_features(batch)
        fixed = tf.stop_gradient(features)
        # The same values, through which the gradient returns reversed.
        confusion = self.discriminator_loss(fixed - self.penalty * (features - fixed), batch)
        self.log("discriminator_loss", confusion)
        return self.mean(losses) + confusion

    def discriminator_loss(self, features: Tensor, batch: Batch) -> Tensor:
        return self.mean(self.domain_losses(features, batch["domains"]))

    def domain_losses(self, values: Tensor, domains: Tensor) -> Tensor:
        for layer in self.discriminator[:-1]:
            values = tf.nn.relu(layer(values))
        chances = tf.nn.log_softmax(self.discriminator[-1](values))
        return -tf.reduce_sum(
            tf.one_hot(domains, self.num_domains, dtype=values.dtype) * chances, 1
        )


# SEAM Class-conditional domain-adversarial training (Li et al. 2018), as DomainBed runs it.


@register
class CDANN(DANN):
    """The discriminator sees the features + a learnt embedding of the class, so domains are
    aligned within each class. Every class in the batch has an equal share of its loss."""

    needs = (*DANN.needs, "classify")  # type: ignore[assignment]

    def __init__(self, network: keras.Model, num_domains: int, **kwargs: Any) -> None:
        super().__init__(network, num_domains, **kwargs)
        shape, start = (network.num_classes, self.feature_width), keras.initializers.RandomNormal
        self.embeddings = self.add_weight(shape, start(stddev=1.0), name="embeddings")

    def discriminator_loss(self, features: Tensor, batch: Batch) -> Tensor:
        labels = self.network.class_numbers(batch["labels"])
        classes = tf.one_hot(labels, self.network.num_classes, dtype=features.dtype)
        losses = self.domain_losses(features + classes @ self.embeddings.value, batch["domains"])
        totals, counts = self.total(
            [tf.reduce_sum(classes * losses[:, None], axis=0), tf.reduce_sum(classes, axis=0)]
        )
        counts = tf.stop_gradient(counts)
        return tf.reduce_sum(totals / tf.maximum(counts, 1)) / tf.reduce_sum(tf.sign(counts))
