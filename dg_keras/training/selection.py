"""Choosing a run's model from its validations. Only the chief does it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras.data.dataset import classes_of
from dg_keras.errors import UserError
from dg_keras.metrics.detection_f1 import DETECTION_ACCURACY, DETECTION_F1, led_by_f1
from dg_keras.metrics.scoring import selection_score, votes
from dg_keras.networks.network import Network
from dg_keras.pipeline.map_batches import MapLoader
from dg_keras.pipeline.training_batches import Loader
from dg_keras.runs.results import selection_metric
from dg_keras.tasks.serving import FEATURES_PER_BATCH
from dg_keras.tensors import Tensor
from dg_keras.training.averaging import SWAD, Weights, averaging_for
from dg_keras.training.checkpoints import Progress
from dg_keras.training.monitor import Monitor
from dg_keras.training.plan import Plan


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
        weights = votes([domain["count"] for domain in scores["domains"].values()])
        if self.metric == DETECTION_F1 or weights.min() < weights.max():
            val["score"] = self._score(scores)
        if self.metric == DETECTION_F1:
            val |= {"metric": self.metric, DETECTION_ACCURACY: scores["mean"]}
            scores = led_by_f1(scores)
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
        return float(np.average(means, weights=votes(sizes).astype(losses.dtype)))


def _last_val(history: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return next((row["val"] for row in reversed(history) if "val" in row), {})
