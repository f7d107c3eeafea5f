"""Mutual information regularisation with an oracle, MIRO (Cha, Lee, Park and Chun 2022)."""

import math
from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.backend.keras_internals import all_layers
from dg_keras.errors import UserError
from dg_keras.networks.layer_hooks import recorded_outputs
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

FIRST_VARIANCE, LEAST_VARIANCE = 0.1, 1e-5
VARIANCE_PACE = 10  # Under Adam, variances learn 10 times as fast as weights, as in the paper.


@register
class MIRO(Algorithm):
    """Minimises the mean loss + `penalty` × Σ over stages of the mean of ((z − z₀)²/v + log v) / 2.
    It is by Cha et al. (2022).

    z is the output of a stage that learns, and z₀ that of the oracle: the network as it was when
    this algorithm was made. Each channel has a learnt variance v. It is meant for fine-tuning, and
    costs a second forward pass and a copy of the weights that learn.

    Args:
        penalty: how hard the stages are held to their pretrained outputs.

    Example:
        >>> import dg_keras as dg, keras
        >>> encoder = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)])
        >>> net = dg.Classifier(encoder, num_classes=2, hidden=[8])
        >>> method = dg.MIRO(net, num_domains=2, penalty=0.1)
    """

    sampling = "balanced"
    needs = ("features", "learning_stages", "blank_inputs")
    shapes_features = True
    search_ranges = (("penalty", "around(10)"),)

    def __init__(
        self, network: keras.Model, num_domains: int, penalty: float = 0.01, **kwargs: Any
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        self.penalty = penalty
        stages = self.stage_outputs(self.network.blank_inputs())
        if not stages:
            raise UserError(
                "MIRO holds a backbone's stages near their pretrained outputs, and this "
                f"{type(network).__name__} has no stage that learns. Freeze less of a built-in "
                "or hub backbone: --backbone resnet18 --set freeze=2."
            )
        self.spreads = [self.add_weight(stage.shape[-1:], "zeros") for stage in stages]
        self.oracle = [self.add_state("oracle", w.shape, dtype=w.dtype) for w in self._changing()]
        for copy, weight in zip(self.oracle, self._changing(), strict=True):
            copy.assign(weight.numpy())

    def smallest_batch(self) -> int:
        return 1  # It compares no domains.

    def run_advice(self, steps: int) -> str | None:
        backbone: keras.Layer = getattr(self.network, "encoder", self.network)
        if backbone.trainable_weights:
            return None
        return (
            "the backbone is frozen, so MIRO only holds the hidden layers near their start, which "
            "is no test of it. It is for fine-tuning: --set freeze=2."
        )

    def objective(self, batch: Batch) -> Tensor:
        with recorded_outputs(self.network.learning_stages()) as stages:
            losses = self.example_losses(batch)
        oracle_weights = list(zip(self._changing(), self.oracle, strict=True))
        with keras.StatelessScope(oracle_weights, collect_losses=True):
            oracles = self.stage_outputs(batch["inputs"])
        size = tf.size(losses)
        parts = zip(stages, oracles, self.variances(), strict=True)
        # A replica's empty share passes through a stage as one blank image.
        drift = self.mean(tf.add_n([_surprise(z[:size], z0[:size], v) for z, z0, v in parts]))
        self.log("oracle_distance", drift)
        return self.mean(losses) + self.penalty * drift

    def variances(self) -> list[Tensor]:
        start = math.log(math.expm1(FIRST_VARIANCE - LEAST_VARIANCE))
        return [
            tf.nn.softplus(start + VARIANCE_PACE * spread.value) + LEAST_VARIANCE
            for spread in self.spreads
        ]

    def stage_outputs(self, inputs: Tensor) -> list[Tensor]:
        with recorded_outputs(self.network.learning_stages()) as stages:
            self.network.features(inputs, training=False)
        return stages

    def _changing(self) -> list[keras.Variable]:
        """List the weights that training changes. Frozen ones serve the oracle as they are."""
        layers = (layer for layer in all_layers(self.network) if layer.trainable)
        norms = (layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization))
        statistics = [weight for norm in norms for weight in norm.non_trainable_weights]
        return [*self.network.trainable_weights, *statistics]


def _surprise(outputs: Tensor, oracles: Tensor, variances: Tensor) -> Tensor:
    """Compute each example's negative log-likelihood of the oracle's outputs."""
    gaps = tf.cast(outputs, variances.dtype) - tf.cast(tf.stop_gradient(oracles), variances.dtype)
    each = tf.square(gaps) / variances + tf.math.log(variances)
    return tf.reduce_mean(each, axis=list(range(1, each.shape.rank))) / 2
