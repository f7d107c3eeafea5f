"""Training a run's head many times over, on rows of features in memory, with one traced graph."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from dg_keras.algorithms import Algorithm
from dg_keras.backend.devices import on_one_thread
from dg_keras.data.dataset import Example
from dg_keras.networks.classifier import FeatureScaling
from dg_keras.tensors import Tensor
from dg_keras.training import building
from dg_keras.training.checkpoints import variables_of
from dg_keras.training.plan import Plan
from dg_keras.training.selection import RunningMean

FEWEST_STEPS, MOST_STEPS = 300, 2000  # A trial takes a third of the run's steps, within these.
MOST_SCALED = 5000  # The rows that a trial's scaling is fitted to.


class HeadTrials:
    """Trains with a plan's own method, optimiser and averaging, each time from the same start.

    A trial may differ in its examples, their views, `l2`, `sampling` and `balance_classes`. The
    method is told of all the plan's sources, so one that is left out is merely never in a batch.

    Args:
        width: the length of a row of features.
    """

    def __init__(self, plan: Plan, width: int) -> None:
        config = plan.config
        # Scaling differs by trial. It stands outside the network, which a method may have copied.
        self.is_scaled = config.scale_features and not plan.earlier
        self.scaling = FeatureScaling(width)
        unscaled = replace(plan, config=config.replace(scale_features=False))
        self.network = building.network_without_texts(unscaled, np.zeros((1, width), np.float32))
        self.algorithm = building.new_algorithm(plan, self.network)
        self.steps = min(plan.steps, int(np.clip(plan.steps // 3, FEWEST_STEPS, MOST_STEPS)))
        if self.algorithm.run_advice(self.steps):  # So few would not show the method.
            self.steps = plan.steps
        self.algorithm.compile(building.build_optimizer(config, self.steps))
        self.algorithm.build_optimizer()
        self.average = RunningMean(self.network.weights) if config.average != "none" else None
        self.least_rate = 1 - config.average_decay

        owner = next(kind for kind in type(self.algorithm).__mro__ if "end_epoch" in vars(kind))
        self._traces_epochs = vars(owner).get("traces_end_epoch", False)
        whole_numbers = tf.TensorSpec((None,), tf.int32)
        with on_one_thread():
            self._take_steps = tf.function(self._steps, autograph=False).get_concrete_function(
                rows=tf.TensorSpec((None, width)),
                labels=whole_numbers,
                domains=whole_numbers,
                drawn=whole_numbers,
                ends=whole_numbers,
                l2=tf.TensorSpec(()),
                epoch=tf.TensorSpec((), tf.int32),
            )
        self._batches: dict[tuple, list[np.ndarray]] = {}
        averages = self.average.variables if self.average else []
        variables = variables_of(self.algorithm, averages).values()
        self._start = [(variable, variable.numpy()) for variable in variables]

    def train(self, plan: Plan, examples: Sequence[Example], views: np.ndarray) -> None:
        """Train anew by `plan`. `views` holds one or more rows of features for each example."""
        for variable, value in self._start:
            variable.assign(value)
        count, rows = views.shape[1], views.reshape(-1, views.shape[2])
        if self.is_scaled:
            sample = views[:: max(len(rows) // MOST_SCALED, 1)]
            self.scaling.adapt(sample.reshape(-1, rows.shape[1]))
        classes = {name: number for number, name in enumerate(plan.recorded.classes)}
        labels = [classes[str(example.label)] for example in examples]
        data = [
            self.scaling(tf.constant(rows, tf.float32)),
            tf.constant(np.repeat(labels, count), tf.int32),
            tf.constant(np.repeat(building.domain_numbers(plan, examples), count), tf.int32),
        ]
        sampler = building.build_sampler(plan, self.algorithm, examples)
        key = sampler.sampling, plan.config.balance_classes, *examples
        if key not in self._batches:  # Most trials differ in neither.
            self._batches[key] = [sampler.batch(at).astype(np.int32) for at in range(self.steps)]
        every, l2 = self._batches[key], tf.constant(plan.config.l2, tf.float32)
        random = np.random.default_rng(plan.config.seed)
        has_epochs = type(self.algorithm).end_epoch is not Algorithm.end_epoch
        epoch = tf.constant(sampler.steps_per_epoch)
        stride = sampler.steps_per_epoch if has_epochs and not self._traces_epochs else self.steps
        for first in range(0, self.steps, stride):
            batches = every[first : first + stride]
            positions = np.concatenate(batches)
            drawn = positions * count + random.integers(count, size=len(positions))
            ends = np.cumsum([0, *map(len, batches)])
            parts = (tf.constant(part.astype(np.int32)) for part in (drawn, ends))
            with on_one_thread():
                self._take_steps(*data, *parts, l2, epoch)
            self.algorithm.end_epoch()
        if self.average:
            self.network.set_weights(self.average.weights())

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """Predict with the head that was trained last."""
        return self.network.predictions(self.scaling(tf.constant(features, tf.float32))).numpy()

    def _steps(
        self,
        rows: Tensor,
        labels: Tensor,
        domains: Tensor,
        drawn: Tensor,
        ends: Tensor,
        l2: Tensor,
        epoch: Tensor,
    ) -> Tensor:
        """Take a step on the rows of each stretch of `drawn`, between one end and the next."""
        self.algorithm.l2 = l2

        def step(taken: Tensor) -> tuple[Tensor]:
            at = drawn[ends[taken] : ends[taken + 1]]
            batch = {"inputs": rows, "labels": labels, "domains": domains}
            self.algorithm.train_step({name: tf.gather(part, at) for name, part in batch.items()})
            if self.average:
                self.average.add([w.value for w in self.network.weights], 1, self.least_rate)
            if self._traces_epochs:
                tf.cond((taken + 1) % epoch == 0, self.algorithm.end_epoch, lambda: None)
            return (taken + 1,)

        count = tf.size(ends) - 1
        return tf.while_loop(lambda taken: taken < count, step, (0,), parallel_iterations=1)
