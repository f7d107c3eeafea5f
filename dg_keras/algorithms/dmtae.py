"""The denoising multi-task autoencoder (Ghifary, Kleijn, Zhang and Balduzzi 2015)."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras import randomness
from dg_keras.algorithms.reconstruction import Reconstructing, through
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class DMTAE(Reconstructing):
    """Minimises the error of reconstructing each source domain's examples of the same class.
    It is by Ghifary et al. (2015).

    Inputs are masked, and each source has its own decoder. The class layer is fitted on the codes,
    and its loss never shapes them. So it needs pretrained features: it learns little from scratch.

    Args:
        masked: the share of an input's values that are set to zero.
        thumbnail: the side to which images are shrunk, to be reconstructed.

    Example:
        >>> import dg_keras as dg, keras, numpy as np
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.DMTAE(net, num_domains=2, masked=0.2)
        >>> method.compile(optimizer="adam")
        >>> history = method.fit(np.eye(4), [0, 1, 0, 1], domains=[0, 0, 1, 1], verbose=0)
    """

    search_ranges = (("masked", "uniform(0, 0.6)"),)

    def __init__(
        self, network: keras.Model, num_domains: int, masked: float = 0.3, **kwargs: Any
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        if not 0 <= masked < 1:
            raise UserError(f"masked must be at least 0 and below 1, not {masked}.")
        self.masked = masked
        self.decoders = self.add_dense("decoders", self.code_width, num_domains, self.target_width)

    def objective(self, batch: Batch) -> Tensor:
        network = self.network
        # BatchNorm's running statistics should be those of whole inputs, as in testing.
        with keras.StatelessScope(collect_losses=True):
            noisy_codes = network.features(self.with_mask(batch), training=True)
        error = self.reconstruction_error(tf.cast(noisy_codes, self.variable_dtype), batch)
        self.log("reconstruction", error)

        codes = tf.stop_gradient(network.features(batch["inputs"], training=True))
        logits = network.classify(codes, True, batch["seeds"])
        losses = network.losses_of_logits(logits, batch["labels"])
        return error + self.mean(self.logged_losses({"loss": losses}, batch))

    def with_mask(self, batch: Batch) -> Tensor:
        seeds, inputs = batch["seeds"], batch["inputs"]
        if isinstance(inputs, dict):
            return {key: self._masked(maps, seeds, f"mask {key}") for key, maps in inputs.items()}
        return self._masked(tf.convert_to_tensor(inputs), seeds, "mask")

    def _masked(self, inputs: Tensor, seeds: Tensor, stream: str) -> Tensor:
        lots = randomness.uniform(seeds, tf.reduce_prod(tf.shape(inputs)[1:]), stream)
        return inputs * tf.cast(tf.reshape(lots, tf.shape(inputs)) >= self.masked, inputs.dtype)

    def reconstruction_error(self, codes: Tensor, batch: Batch) -> Tensor:
        """Average each decoder's squared error to all its source's examples of the same class."""
        targets, labels = self.targets(batch["inputs"]), self.network.class_numbers(batch["labels"])
        cells = self.network.num_classes * self.num_domains

        def sums_for_own_class(values: Tensor) -> Tensor:
            cell = labels * self.num_domains + batch["domains"]
            sums = self.total(tf.math.unsorted_segment_sum(values, cell, cells))
            return tf.gather(tf.reshape(sums, (-1, self.num_domains, values.shape[1])), labels)

        counts = sums_for_own_class(tf.ones_like(targets[:, :1]))
        means, squares = (
            sums_for_own_class(values) / tf.maximum(counts, 1) for values in (targets, targets**2)
        )
        guesses = through(self.decoders, codes)
        errors = tf.reduce_mean(guesses**2 - 2 * guesses * means + squares, axis=2)
        paired = tf.cast(counts[..., 0] > 0, errors.dtype)
        return self.total(tf.reduce_sum(errors * paired)) / self.total(tf.reduce_sum(paired))
