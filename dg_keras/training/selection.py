"""Choosing a run's model: the best on validation, or an average of its weights over training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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

Weights = list[np.ndarray]


class Selector:
    """Keeps the weights that a run would end with if it stopped now. Only the chief validates.

    Args:
        loader_of: gives the loader of a split, by its name.
        with_loss: whether the validation loss is wanted, as callbacks expect.
    """

    def __init__(
        self, plan: Plan, network: Network, loader_of: Callable[[str], Loader], *, with_loss: bool
    ) -> None:
        self.plan, self.network, self.loader_of = plan, network, loader_of
        kind = {"none": None, "ema": MovingAverage, "swad": SWAD}[plan.config.average]
        self.average = kind(network, plan.config) if kind else None
        self.metric = plan.task.metric
        if self.metric == DETECTION_ACCURACY:
            self.metric = selection_metric(plan.dataset, plan.splits)
        self.best_weights: Weights = []
        self.loss: float | None = None
        """The latest validation loss, if it is wanted and defined."""
        self._losses_at: Callable[[Tensor], Tensor] | None = None

        examples = plan.splits.parts.get("val", [])
        new_classes = sorted(set(classes_of(examples)) - set(plan.recorded.classes))
        if kind is SWAD and not examples:
            raise UserError("average=swad needs a validation split. average=ema does not.")
        if kind is SWAD and new_classes:
            raise UserError(
                "average=swad needs the validation loss, which is undefined for classes that "
                f"training lacks: {', '.join(new_classes)}."
            )
        self.has_loss = (with_loss or kind is SWAD) and bool(examples) and not new_classes

    @property
    def variables(self) -> list[tf.Variable]:
        return self.average.variables if self.average else []

    def validate(self, monitor: Monitor, progress: Progress) -> dict[str, Any]:
        """Update the best model, and return what the history's row gains."""
        is_ema = self.plan.config.average == "ema"
        weights = self.average.recent.weights() if self.average and is_ema else None
        with self._holding(weights):
            scores = monitor.validate(self.network, progress.step, self.plan.steps)
            if self.has_loss:
                self.loss = self.validation_loss(monitor.predictor.network)
        if scores is None:
            self.best_weights = weights or []
            return {}
        val = self._summary(scores)
        if isinstance(self.average, SWAD):
            val["loss"] = self.loss
            rows = [row for row in progress.history if "val" in row]
            rows.append({"step": progress.step, "val": val})
            last, self.best_weights = self.average.select([row["val"]["loss"] for row in rows])
            progress.best_step = rows[last]["step"]
            return {"val": val}

        if self.best_weights and progress.best_score is None:  # The checkpoint did not have it.
            with self._holding(self.best_weights):
                progress.best_score = self._score(monitor.scores(self.network))
        score = self._score(scores)
        # A tie goes to the later model, which has trained for longer.
        if progress.best_score is None or score >= progress.best_score:
            progress.best_score, progress.best_step = score, progress.step
            self.best_weights = weights or self.network.get_weights()
        return {"val": val}

    def chosen_by(self, history: Sequence[dict[str, Any]]) -> str:
        """Name the metric of a run's last validation."""
        validations = [row["val"] for row in history if "val" in row] or [{}]
        return validations[-1].get("metric", self.plan.task.metric)

    @contextmanager
    def _holding(self, weights: Weights | None) -> Iterator[None]:
        """Give the network other weights for a while, if there are any."""
        if not weights:
            yield
            return
        current = self.network.get_weights()
        self.network.set_weights(weights)
        yield
        self.network.set_weights(current)

    def _score(self, scores: dict[str, Any]) -> float:
        return selection_score(list(scores["domains"].values()), self.metric)

    def _summary(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Sum up a validation for the history. `score` selects, unless it equals the mean."""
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
        """Average the domains' mean losses, each with its weight in selection."""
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


class RunningMean:
    """A mean of lists of weights. BatchNorm's running statistics are averaged with the rest."""

    def __init__(self, like: Sequence[keras.Variable]) -> None:
        self.count = tf.Variable(0.0, dtype=tf.float64)
        self.means = [tf.Variable(tf.zeros(w.shape, w.dtype), trainable=False) for w in like]

    def add(self, weights: Sequence[tf.Variable], count: float = 1, least_rate: float = 0) -> None:
        """Add weights. With a `least_rate`, the mean becomes a moving one in time."""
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
    """The moving average of `average=ema`, which validation scores in the network's place."""

    def __init__(self, network: keras.Model, config: Config) -> None:
        self.network, self.least_rate = network, 1 - config.average_decay
        self.recent = RunningMean(network.weights)
        self.variables = self.recent.variables

    def after_step(self) -> None:
        self.recent.add([weight.value for weight in self.network.weights], 1, self.least_rate)


class Valley(NamedTuple):
    """The stretch of low validation losses that SWAD averages over, by position."""

    first: int
    last_low: int
    """The losses after this one are all above the threshold."""
    closed: bool


def find_valley(losses: Sequence[float], patience: int, overfit: int, tolerance: float) -> Valley:
    """Find SWAD's valley among the validation losses so far.

    It opens at the first loss that the next `patience` − 1 do not undercut. It closes before
    `overfit` losses in a row exceed `tolerance` × the mean of those first `patience`.
    """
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
    """SWAD (Cha et al. 2021): the mean over every step in the validation loss's valley.

    A validation stands for the steps since the one before it.
    """

    def __init__(self, network: keras.Model, config: Config) -> None:
        super().__init__(network, config)
        self.least_rate = 0
        self.bounds = (config.swad_patience, config.swad_overfit_patience, config.swad_tolerance)
        self.inside, self.pending = RunningMean(network.weights), RunningMean(network.weights)
        self.variables = [*self.variables, *self.inside.variables, *self.pending.variables]

    def select(self, losses: Sequence[float]) -> tuple[int, Weights]:
        """Take in the latest validation, and give the valley's last position and its mean."""
        valley, latest = find_valley(losses, *self.bounds), len(losses) - 1
        if valley.first == latest:
            self.inside.clear()
        self.pending.absorb(self.recent)
        if valley.last_low == latest:
            self.inside.absorb(self.pending)
        return valley.last_low, self.inside.weights()
