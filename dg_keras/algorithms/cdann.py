"""Class-conditional domain-adversarial training (Li et al. 2018), as DomainBed runs it."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.dann import DANN
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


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
