"""Representation self-challenging (Huang, Wang, Xing and Huang 2020), as DomainBed runs it."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class RSC(Algorithm):
    """Minimises the mean loss with the features muted that the true class's logit rests on most.
    It is by Huang et al. (2020).

    Args:
        muted_features: the share of an example's features, by their gradient of that logit.
        muted_examples: the share of the batch, by how far muting lowers the true class's score.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.RSC(net, num_domains=2, muted_features=0.25)
    """

    sampling = "balanced"
    needs = ("features", "classify")
    search_ranges = (("muted_features", "uniform(0, 0.5)"), ("muted_examples", "uniform(0, 0.5)"))

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        muted_features: float = 1 / 3,
        muted_examples: float = 1 / 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        if not (0 <= muted_features < 1 and 0 <= muted_examples <= 1):
            raise UserError("muted_features must be from 0 to below 1; muted_examples, up to 1.")
        self.muted_features, self.muted_examples = muted_features, muted_examples

    def smallest_batch(self) -> int:
        return 1  # It compares no domains.

    def objective(self, batch: Batch) -> Tensor:
        network = self.network
        features = network.features(batch["inputs"], training=True)
        kept = self.kept(tf.stop_gradient(features), batch["labels"])
        logits = network.classify(features * tf.cast(kept, features.dtype), True, batch["seeds"])
        losses = network.losses_of_logits(logits, batch["labels"])
        return self.mean(self.logged_losses({"loss": losses}, batch))

    def kept(self, features: Tensor, labels: Tensor) -> Tensor:
        """Mark the features of each example that are not muted."""
        classify, labels = self.network.classify, self.network.class_numbers(labels)
        truth = tf.one_hot(labels, self.network.num_classes, dtype=self.variable_dtype)
        # The class layer is linear, so a logit's gradient is its class's column of the kernel.
        columns = tf.transpose(self.network.class_layer.kernel.value)
        muted = tf.gather(_among_highest(columns, columns, self.muted_features), labels)
        whole, challenged = (
            tf.reduce_sum(truth * tf.nn.softmax(classify(values)), axis=1)
            for values in (features, features * tf.cast(~muted, features.dtype))
        )
        falls = whole - challenged
        return ~(muted & _among_highest(falls, self.gathered(falls), self.muted_examples)[:, None])


def _among_highest(values: Tensor, rivals: Tensor, share: float) -> Tensor:
    """Mark the values that reach the quantile 1 − `share` of `rivals`, along the last axis."""
    if not share:
        return tf.zeros_like(values, tf.bool)
    gaps = tf.cast(tf.shape(rivals)[-1] - 1, tf.float64)
    count = tf.cast(gaps * share + 1e-9, tf.int32) + 1
    return values >= tf.reduce_min(tf.math.top_k(rivals, count).values, axis=-1, keepdims=True)
