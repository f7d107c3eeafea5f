"""Domain-adversarial training (Ganin et al. 2016), and its conditional form (Li et al. 2018)."""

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
    """Minimises the mean loss − `penalty` × that of a discriminator of domains.
    It is by Ganin et al. (2016).

    In the same step, the discriminator minimises its own loss at telling domains from features.

    Args:
        penalty: the weight of the reversed gradient.
        discriminator_width: the width of each of the discriminator's ReLU layers.
        discriminator_layers: the number of those layers.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.DANN(net, num_domains=2, discriminator_width=16)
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
        log_probabilities = tf.nn.log_softmax(self.discriminator[-1](values))
        members = tf.one_hot(domains, self.num_domains, dtype=values.dtype)
        return -tf.reduce_sum(members * log_probabilities, 1)


@register
class CDANN(DANN):
    """Minimises what DANN does, with a discriminator that is told the class.
    It is by Li et al. (2018).

    The discriminator sees the features + a learnt embedding of the class. Every class in the batch
    has an equal share of its loss.

    Args:
        **kwargs: the arguments of `DANN`.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.CDANN(net, num_domains=2, discriminator_width=16)
    """

    needs = (*DANN.needs, "classify")  # type: ignore[assignment]

    def __init__(self, network: keras.Model, num_domains: int, **kwargs: Any) -> None:
        super().__init__(network, num_domains, **kwargs)
        shape = (network.num_classes, self.feature_width)
        initializer = keras.initializers.RandomNormal(stddev=1.0)
        self.embeddings = self.add_weight(shape, initializer, name="embeddings")

    def discriminator_loss(self, features: Tensor, batch: Batch) -> Tensor:
        labels = self.network.class_numbers(batch["labels"])
        classes = tf.one_hot(labels, self.network.num_classes, dtype=features.dtype)
        losses = self.domain_losses(features + classes @ self.embeddings.value, batch["domains"])
        totals, counts = self.total(
            [tf.reduce_sum(classes * losses[:, None], axis=0), tf.reduce_sum(classes, axis=0)]
        )
        counts = tf.stop_gradient(counts)
        return tf.reduce_sum(totals / tf.maximum(counts, 1)) / tf.reduce_sum(tf.sign(counts))
