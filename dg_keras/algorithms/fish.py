"""Fish (Shi et al. 2022): a first-order way to make the domains' gradients agree."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras import randomness
from dg_keras.algorithms import updates
from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class Fish(Algorithm):
    """The optimiser steps on each domain in turn, in a random order, from θ to θ′. The weights
    then become θ + `meta_lr`·(θ′ − θ). The optimiser keeps its state, and counts one step.

    Args:
        inner_steps: the most that are taken. Any further domains share them.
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
        """The inner step of each example, and how many domains the global batch has."""
        domains = batch["domains"] * int(self.num_domains > 1)
        _, present = self.domain_means(tf.zeros_like(domains, tf.float32), domains)
        lots = randomness.uniform(self.step_seed()[None], self.num_domains, "order")[0]
        ranks = tf.argsort(tf.argsort(tf.where(present, lots, 2.0), stable=True))
        count = tf.reduce_sum(tf.cast(present, tf.int32))
        return tf.gather(ranks % self.inner_steps, domains), count


def _values(variables: list[Any]) -> list[Tensor]:
    return [tf.identity(variable.value) for variable in variables]
