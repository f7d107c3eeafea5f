"""The low-rank parameterisation of Li, Yang, Song and Hospedales (2017): the "AlexNet+TF" row."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class LowRank(Algorithm):
    """Minimises the mean loss of a head with shared + the domain's own weights.
    It is by Li et al. (2017): the MLDG paper's "AlexNet+TF".

    Each kernel is a Tucker-factorised stack, with a shared slice and one for each source domain.
    The backbone is not factorised, and the stored network has the shared slice alone.

    Args:
        rank: the highest rank of a kernel's input and output sides.
        domain_rank: the highest rank of the axis of slices.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.LowRank(net, num_domains=2, rank=2)
    """

    sampling = "balanced"
    needs = ("classify",)
    search_ranges = (("rank", "around(4)"), ("domain_rank", "around(2)"))

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        rank: int = 64,
        domain_rank: int = 4,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        if not network.built:
            raise UserError("LowRank needs a built network: call network.build(input_shape).")
        if min(rank, domain_rank) < 1:
            raise UserError("rank and domain_rank must be at least 1.")
        self.rank, self.domain_rank = rank, domain_rank
        self.factors = [self._factorised(layer.kernel.numpy()) for layer in self._head()]

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        kernels = {id(layer.kernel) for layer in self._head()}
        return [weight for weight in super().trainable_weights if id(weight) not in kernels]

    def objective(self, batch: Batch) -> Tensor:
        network = self.network
        values = tf.cast(network.encoder(batch["inputs"], training=True), self.variable_dtype)
        for layer, factors in zip(self._head(), self.factors, strict=True):
            core, left, right, slices = (factor.value for factor in factors)
            if layer is network.class_layer:
                values = network.dropped(values, batch["seeds"])
            mixture = slices[0] + tf.gather(slices, batch["domains"] + 1)
            inner = tf.reduce_sum(tf.tensordot(values @ left, core, 1) * mixture[:, None], axis=2)
            values = layer.activation(tf.matmul(inner, right, transpose_b=True) + layer.bias.value)
        losses = network.losses_of_logits(values, batch["labels"])
        return self.mean(self.logged_losses({"loss": losses}, batch))

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        logs = super().train_step(batch)
        for layer, (core, left, right, slices) in zip(self._head(), self.factors, strict=True):
            shared = left.value @ tf.tensordot(core.value, slices.value[0], 1)
            layer.kernel.assign(tf.matmul(shared, right.value, transpose_b=True))
        return logs

    def _head(self) -> list[keras.layers.Dense]:
        return [*self.network.hidden_layers, self.network.class_layer]

    def _factorised(self, kernel: np.ndarray) -> list[keras.Variable]:
        """Take the higher-order SVD of the kernel, stacked with small random slices."""
        noise = np.random.default_rng(0).normal(size=(*kernel.shape, self.num_domains))
        stack = np.dstack([kernel, 0.1 * kernel.std() * noise])
        bases = []
        for axis, rank in enumerate((self.rank, self.rank, self.domain_rank)):
            unfolded = np.moveaxis(stack, axis, 0).reshape(stack.shape[axis], -1)
            bases.append(np.linalg.svd(unfolded, full_matrices=False)[0][:, :rank])
        core = np.einsum("ijk,ia,jb,kc->abc", stack, *bases, optimize=True)
        factors = [self.add_weight(values.shape, "zeros") for values in (core, *bases)]
        for factor, values in zip(factors, (core, *bases), strict=True):
            factor.assign(values)
        return factors
