"""A run's optimisers and its schedule of learning rates.

The optimisers give what Keras's own give, in one pass over each weight where those take a dozen.
In CPU time, a step with Keras's Adam is 7 to 12% longer under the preset `detection` at 256 px, and
35% longer on a head with 512 hidden units. With Keras's SGD it is 7% longer under `pacs_authors`.
"""

import math
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from dg_keras.errors import UserError
from dg_keras.tensors import Tensor

_register = keras.saving.register_keras_serializable(package="dg_keras")


@_register
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A learning rate that warms up and decays. `keys` are the config's `KEYS`."""

    KEYS = frozenset({"lr", "schedule", "warmup_steps", "decay_every", "decay_factor"})

    def __init__(self, steps: int, factor: float = 1.0, **keys: Any) -> None:
        self.steps, self.keys = steps, keys
        self.factor = tf.Variable(factor, trainable=False)  # Callbacks change the rate by it.

    def __call__(self, step: Tensor) -> Tensor:
        return self._planned(step) * self.factor

    def rescale_to(self, rate: float, step: Tensor) -> None:
        """Scale the whole schedule, so that it gives `rate` at `step`."""
        factor = tf.math.divide_no_nan(rate, self._planned(step))
        warmup = self.keys["warmup_steps"]
        if int(step) < warmup and factor > 1.001:
            raise UserError(
                f"A callback set the learning rate to {float(rate):g} during the warm-up, which "
                f"would go on to raise it to {float(self._planned(warmup) * factor):g}. For the "
                "callback's rates alone, set warmup_steps=0."
            )
        self.factor.assign(factor)

    def _planned(self, step: Tensor) -> Tensor:
        keys, done = self.keys, ops.cast(step, "float32")
        rate = keys["lr"] * ops.minimum((done + 1) / (keys["warmup_steps"] + 1), 1.0)
        if keys["schedule"] == "cosine":
            return rate * (1 + ops.cos(math.pi * done / self.steps)) / 2
        if keys["schedule"] == "step":
            return rate * keys["decay_factor"] ** ops.floor(done / keys["decay_every"])
        return rate

    def get_config(self) -> dict[str, Any]:
        return {"steps": self.steps, "factor": float(self.factor.numpy()), **self.keys}


class _Rescalable:
    """A mixin that lets callbacks set the rate, which Keras refuses under a schedule."""

    _learning_rate: Any
    _get_current_learning_rate: Any
    iterations: Any

    @property
    def schedule(self) -> Any:
        return self._learning_rate

    @property
    def learning_rate(self) -> Tensor:
        return self._get_current_learning_rate()

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.schedule.rescale_to(float(rate), self.iterations)


@_register
class FusedAdam(_Rescalable, keras.optimizers.Adam):
    """Keras's Adam, as one operation for each weight."""

    def update_step(self, gradient: Tensor, variable: tf.Variable, learning_rate: Tensor) -> None:
        at, step = self._get_variable_index(variable), ops.cast(self.iterations + 1, variable.dtype)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[at].handle,
            v=self._velocities[at].handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=ops.cast(learning_rate, variable.dtype),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.convert_to_tensor(gradient),
        )


@_register
class FusedSGD(_Rescalable, keras.optimizers.SGD):
    """Keras's SGD with momentum, as one operation for each weight."""

    def update_step(self, gradient: Tensor, variable: tf.Variable, learning_rate: Tensor) -> None:
        if not self.momentum:
            super().update_step(gradient, variable, learning_rate)
            return
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=self.momentums[self._get_variable_index(variable)].handle,
            lr=ops.cast(learning_rate, variable.dtype),
            grad=tf.convert_to_tensor(gradient),
            momentum=self.momentum,
        )
