"""Fish (Shi et al. 2022): a first-order way to make the domains' gradients agree."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms import updates
from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class Fish(Algorithm):
    """Minimises each domain's loss in turn, from θ to θ′, then goes to θ + `meta_lr`·(θ′ − θ).
    It is by Shi et al. (2022).

    The order of the domains is random. The optimiser keeps its state, and counts one step.

    Args:
        meta_lr: how far the weights move towards θ′.
        inner_steps: the most steps that are taken. Any further domains share them.

    Example:
        >>> import dg_keras as dg, keras
        >>> method = dg.Fish(keras.Sequential([keras.layers.Dense(2)]), num_domains=2, meta_lr=0.1)
    """

    sampling = "balanced"
    compares_domains = True
    scores_its_passes = False
    search_ranges = (("meta_lr", "log(0.05, 1)"),)

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        meta_lr: float = 0.5,
        inner_steps: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        if not meta_lr > 0 or inner_steps < 1:
            raise UserError("Fish's meta_lr must be above 0, and its inner_steps at least 1.")
        self.meta_lr, self.inner_steps = meta_lr, inner_steps

    def smallest_batch(self) -> int:
        return min(self.num_domains, 2)

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        batch = self.begin_step(batch)
        turns, needed = self.turns(batch)
        optimizer = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        if optimizer.gradient_accumulation_steps:
            raise UserError("Fish needs each inner step to be taken: accumulate no gradients.")
        step, start = tf.identity(optimizer.iterations.value), None
        for turn in range(min(self.inner_steps, self.num_domains)):
            # Replicas cannot branch, so a turn with no domain repeats the first, and is undone.
            state = [*self.trainable_weights, *self.optimizer.variables, *self.logbook.weights]
            before = _values(state) if turn else []
            rows = updates.rows_of(batch, turns == tf.where(turn < needed, turn, 0))
            with tf.GradientTape() as tape:
                loss = self.mean(self.example_losses(rows))
            loss = updates.with_regularisers(self, tape, loss)
            start = start or _values(self.trainable_weights)  # The first pass may have made them.
            optimizer.iterations.assign(step)
            updates.apply_gradient(self, tape, loss)
            self.log("loss", loss)
            for variable, value in zip(state, before, strict=False):
                variable.assign(tf.where(turn < needed, variable.value, value))

        for weight, value in zip(self.trainable_weights, start or (), strict=True):
            weight.assign(value + self.meta_lr * (weight.value - value))
        return self.end_step(batch)

    def turns(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each example's inner step, and the number of domains in the global batch."""
        domains = batch["domains"] if self.num_domains > 1 else tf.zeros_like(batch["domains"])
        ranks, count = updates.domains_in_random_order(self, domains, "order")
        return tf.gather(ranks % self.inner_steps, domains), count


def _values(variables: list[Any]) -> list[Tensor]:
    return [tf.identity(variable.value) for variable in variables]
