"""What the methods share whose penalty begins late, once the network has learnt something."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.tensors import Tensor


class Annealed(Algorithm):
    """A method whose penalty weighs `penalty` from `anneal_steps` on, and little before.

    Args:
        rescale: divide the whole loss, with `l2`, by that weight while it is above 1. A huge
            weight then makes no jump in the size of the gradient.
    """

    sampling = "balanced"
    early_penalty: ClassVar[float] = 1.0
    """The most that the penalty weighs before `anneal_steps`."""

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        penalty: float,
        anneal_steps: int,
        rescale: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        self.penalty, self.anneal_steps, self.rescale = penalty, anneal_steps, rescale

    def run_advice(self, steps: int) -> str | None:
        if self.anneal_steps < steps or self.penalty <= self.early_penalty:
            return None
        return (
            f"the run ends after {steps:,} steps, before anneal_steps, so the weight of "
            f"{type(self).__name__}'s penalty stays at {self.early_penalty:g}. Lower anneal_steps."
        )

    def annealed_penalty(self) -> Tensor:
        late = tf.cast(self.steps_taken.value >= self.anneal_steps, self.variable_dtype)
        return late * self.penalty + (1 - late) * min(self.penalty, self.early_penalty)

    def whole_loss_divisor(self) -> Tensor | None:
        return tf.maximum(self.annealed_penalty(), 1) if self.rescale else None
