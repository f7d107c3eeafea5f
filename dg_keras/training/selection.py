"""Choosing a run's model from its validations. Only the chief does it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dg_keras.cache.maps import MapLoader
from dg_keras.config.keys import Config
from dg_keras.data.dataset import classes_of
from dg_keras.errors import UserError
from dg_keras.metrics.detection import DETECTION_ACCURACY, DETECTION_F1, with_f1_as_score
from dg_keras.metrics.scoring import selection_score, selection_weights
from dg_keras.networks.network import Network
from dg_keras.pipeline.training_batches import Loader
from dg_keras.predict.predictor import FEATURES_PER_BATCH
from dg_keras.runs.results import selection_metric
from dg_keras.tensors import Tensor
from dg_keras.training.checkpoints import Progress
from dg_keras.training.monitor import Monitor
from dg_keras.training.plan import Plan

# SEAM Averages of a network's weights over training, whichever algorithm trains it.


Weights = list[np.ndarray]


class RunningMean:
    """Of lists of weights. BatchNorm's running statistics are averaged with the rest."""

    def __init__(self, like: Sequence[keras.Variable]) -> None:
        self.count = tf.Variable(0.0, dtype=tf.float64)
        self.means = [tf.Variable(tf.zeros(w.shape, w.dtype), trainable=False) for w in like]

    def add(self, weights: Sequence[tf.Variable], count: float = 1, least_rate: float = 0) -> None:
        """With a `least_rate`, the plain mean turns into a moving one once it is long enough."""
        rate = tf.maximum(count / self.count.assign_add(count), least_rate)
        for mean, weight in zip(self.means, weights, strict=True):
            if mean.dtype.is_floating:
                mean.assign_add(tf.cast(rate, mean.dtype) * (weight - mean))
            else:
                mean.assign(weight)

    def absorb(self, other: "RunningMean") -> None:
        if other.count > 0:
            self.add(other.means, other.count.numpy())
        other.clear()

    def clear(self) -> None:
        for variable in self.variables:
            variable.assign(tf.zeros_like(variable))

    @property
    def variables(self) -> list[tf.Variable]:
        return [self.count, *self.means]

    def weights(self) -> Weights:
        return [mean.numpy() for mean in self.means]


class MovingAverage:
    """`average=ema`. Validation scores the average, and selects among its values."""

    def __init__(self, network: keras.Model, config: Config) -> None:
        self.network, self.least_rate = network, 1 - config.average_decay
        self.recent = RunningMean(network.weights)
        self.variables = self.recent.variables

    def after_step(self) -> None:
        self.recent.add([weight.value for weight in self.network.weights], 1, self.least_rate)


class Valley(NamedTuple):
    """Positions among the validations so far."""

    first: int
    last_low: int
    """The losses after this one are all above the threshold."""
    closed: bool


def find_valley(losses: Sequence[float], patience: int, overfit: int, tolerance: float) -> Valley:
    """It opens at the first loss that the next `patience` − 1 do not undercut. It closes before
    `overfit` losses in a row exceed `tolerance` × the mean of those first `patience`."""
    first = next(at for at, loss in enumerate(losses) if loss <= min(losses[at : at + patience]))
    threshold = tolerance * np.mean(losses[first : first + patience])
    last_low = min(first + patience, len(losses)) - 1
    for at in range(last_low + 1, len(losses)):
        if losses[at] <= threshold:
            last_low = at
        elif at - last_low == overfit:
            return Valley(first, last_low, closed=True)
    return Valley(first, last_low, closed=False)


class SWAD(MovingAverage):
    """`average=swad` (Cha et al. 2021): the mean over every step in the validation loss's valley.

    A validation stands for the steps since the one before it.
    """

    def __init__(self, network: keras.Model, config: Config) -> None:
        super().__init__(network, config)
        self.least_rate = 0
        self.bounds = (config.swad_patience, config.swad_overfit_patience, config.swad_tolerance)
        self.inside, self.doubtful = RunningMean(network.weights), RunningMean(network.weights)
        self.variables = [*self.variables, *self.inside.variables, *self.doubtful.variables]

    def select(self, losses: Sequence[float]) -> tuple[int, Weights]:
        """Call it after each validation. It gives the window's last validation, and its mean."""
        valley, latest = find_valley(losses, *self.bounds), len(losses) - 1
        if valley.first == latest:
            self.inside.clear()
        self.doubtful.absorb(self.recent)
        if valley.last_low == latest:
            self.inside.absorb(self.doubtful)
        return valley.last_low, self.inside.weights()


def averaging_for(network: keras.Model, config: Config) -> MovingAverage | None:
    kinds = {"ema": MovingAverage, "swad": SWAD}
    return kinds[config.average](network, config) if config.average in kinds else None


class Selector:
    def __init__(
        self, plan: Plan, network: Network, loader_of: Callable[[str], Loader], *, with_loss: bool
    ) -> None:
        self.plan, self.network, self.loader_of = plan, network, loader_of
        self.average = averaging_for(network, plan.config)
        self.metric = plan.task.metric
        if self.metric == DETECTION_ACCURACY:
            self.metric = selection_metric(plan.dataset, plan.splits)
        self.best_weights: Weights = []
        self._losses_at: Callable[[Tensor], Tensor] | None = None
        examples = plan.splits.parts.get("val", [])
        if isinstance(self.average, SWAD) and not examples:
            raise UserError("average=swad needs a validation split. average=ema does not.")
        new = set(classes_of(examples)) - {*plan.recorded.classes}
        self.has_loss = (with_loss or isinstance(self.average, SWAD)) and bool(examples) and not new
        self.loss: float | None = None
        """Of the weights that were last validated, if it is wanted and defined."""
        if isinstance(self.average, SWAD) and new:
            raise UserError(
                "average=swad needs the validation loss, which is undefined for classes that "
                f"training lacks: {', '.join(sorted(new))}."
            )

    @property
    def variables(self) -> list[tf.Variable]:
        return self.average.variables if self.average else []

    def validate(self, monitor: Monitor, progress: Progress) -> dict[str, Any]:
        """Update the best model, and return what the history's row gains."""
        weights = current = self.network.get_weights()
        if moving := self.plan.config.average == "ema" and self.average:
            self.network.set_weights(weights := moving.recent.weights())
        scores = monitor.validate(self.network, progress.step, self.plan.steps)
        if self.has_loss:
            self.loss = self.validation_loss(monitor.predictor.network)
        if moving:
            self.network.set_weights(current)
        if scores is None:
            self.best_weights = weights if moving else []
            return {}
        val, score = self._summary(scores), self._score(scores)
        if isinstance(self.average, SWAD):
            val["loss"] = self.loss
            rows = [
                *(r for r in progress.history if "val" in r),
                {"step": progress.step, "val": val},
            ]
            last, self.best_weights = self.average.select([row["val"]["loss"] for row in rows])
            progress.best_step = rows[last]["step"]
            return {"val": val}
        if "score" in val and self.best_weights and "score" not in _last_val(progress.history):
            # A stored run chose its best model by the plain mean, which is on another scale.
            self.network.set_weights(self.best_weights)
            progress.best_score = self._score(monitor.scores(self.network))
            self.network.set_weights(current)
        # A tie goes to the later model, which has trained for longer.
        if progress.best_score is None or score >= progress.best_score:
            progress.best_score, progress.best_step = score, progress.step
            self.best_weights = weights
        return {"val": val}

    def chosen_by(self, history: Sequence[dict[str, Any]]) -> str:
        """The metric of a run's validations."""
        return _last_val(history).get("metric", self.plan.task.metric)

    def _score(self, scores: dict[str, Any]) -> float:
        return selection_score(list(scores["domains"].values()), self.metric)

    def _summary(self, scores: dict[str, Any]) -> dict[str, Any]:
        """For the history. It has a `score` unless that is the mean of the task's own metric."""
        val: dict[str, Any] = {}
        weights = selection_weights([domain["count"] for domain in scores["domains"].values()])
        if self.metric == DETECTION_F1 or weights.min() < weights.max():
            val["score"] = self._score(scores)
        if self.metric == DETECTION_F1:
            val |= {"metric": self.metric, DETECTION_ACCURACY: scores["mean"]}
            scores = with_f1_as_score(scores)
        domains = {name: found["value"] for name, found in scores["domains"].items()}
        return {"mean": scores["mean"], "worst": scores["worst"], "domains": domains, **val}

    def validation_loss(self, network: Network) -> float:
        """The mean over domains of their mean losses, weighted by their `votes`."""
        if self._losses_at is None:
            load = self.loader_of("val")

            def losses_at(positions: Tensor) -> Tensor:
                seeds = tf.cast(positions, tf.uint32)
                return network.example_losses({**load(positions, seeds), "seeds": seeds})

            signature = [tf.TensorSpec((None,), tf.int64)]
            if isinstance(load, MapLoader):
                self._losses_at = load.feeding(network.example_losses)
            else:
                # A concrete function, or TensorFlow takes later runs for retracing, and warns.
                traced = tf.function(losses_at, signature, autograph=False)
                self._losses_at = traced.get_concrete_function()
        size = FEATURES_PER_BATCH if self.plan.takes_features else self.plan.config.batch_size
        domains = np.array([example.domain for example in self.plan.splits.parts["val"]])
        batches = np.split(np.arange(len(domains)), range(size, len(domains), size))
        losses = np.concatenate([self._losses_at(positions) for positions in batches])
        names, sizes = np.unique(domains, return_counts=True)
        means = [losses[domains == name].mean() for name in names]
        return float(np.average(means, weights=selection_weights(sizes).astype(losses.dtype)))


def _last_val(history: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return next((row["val"] for row in reversed(history) if "val" in row), {})
