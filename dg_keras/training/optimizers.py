"""A run's optimiser and learning rate."""

import math
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from dg_keras.backend.optimizers import FusedAdam, FusedSGD
from dg_keras.config.keys import Config
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Tensor


@register
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """Its arguments are the config's keys of the same names."""

    KEYS = frozenset({"lr", "schedule", "warmup_steps", "decay_every", "decay_factor"})

    def __init__(self, steps: int, factor: float = 1.0, **keys: Any) -> None:
        self.steps, self.keys = steps, keys
        self.factor = tf.Variable(factor, trainable=False)
        """What callbacks have made of the rate."""

    def __call__(self, step: Tensor) -> Tensor:
        return self._planned(step) * self.factor

    def rescale_to(self, rate: float, step: Tensor) -> None:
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


def build_optimizer(config: Config, steps: int) -> keras.Optimizer:
    schedule = Schedule(steps, **config.model_dump(include=set(Schedule.KEYS)))
    shared = {"learning_rate": schedule, "weight_decay": config.weight_decay or None}
    if config.optimizer == "sgd":
        return FusedSGD(momentum=config.momentum, **shared)
    return FusedAdam(beta_1=config.momentum, epsilon=1e-8, **shared)


def schedule_of(optimizer: keras.Optimizer) -> Schedule:
    """Under float16, Keras wraps our optimiser in one that scales the loss."""
    return getattr(optimizer, "inner_optimizer", optimizer).schedule
