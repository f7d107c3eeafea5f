"""What a run chooses on validation: its best or averaged weights, and its counting threshold."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dg_keras.cache.maps import MapLoader
from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example, classes_of
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.metrics import detection
from dg_keras.metrics.detection import DETECTION_ACCURACY, DETECTION_F1
from dg_keras.metrics.scoring import selection_score, selection_weights
from dg_keras.networks.network import Network
from dg_keras.pipeline.stores import traced
from dg_keras.pipeline.training_batches import Loader
from dg_keras.predict.predictor import FEATURES_PER_BATCH, Predictor
from dg_keras.runs.results import selection_metric
from dg_keras.tensors import Tensor
from dg_keras.training.checkpoints import Progress, Weights
from dg_keras.training.monitor import Monitor
from dg_keras.training.plan import Plan

log = logging.getLogger(__name__)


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
        self.average = plan.config.average
        count = {"none": 0, "ema": 1, "swad": 3}[self.average]
        self.means = [RunningMean(network.weights) for _ in range(count)]
        self.variables = [variable for mean in self.means for variable in mean.variables]
        self.metric = plan.task.metric
        if self.metric == DETECTION_ACCURACY:
            self.metric = selection_metric(plan.dataset, plan.splits)
        self.best_weights: Weights = []
        self.loss: float | None = None
        """The latest validation loss, if it is wanted and defined."""
        self._losses_at: Callable[[Tensor], Tensor] | None = None

        examples = plan.splits.parts.get("val", [])
        new_classes = sorted(set(classes_of(examples)) - set(plan.recorded.classes))
        loss_is_defined = bool(examples) and not new_classes
        if self.average == "swad" and not loss_is_defined:
            fault = f" without classes that training lacks ({', '.join(new_classes)})"
            raise UserError(
                f"average=swad needs a validation split{fault if new_classes else ''}. "
                "average=ema does not."
            )
        self.has_loss = loss_is_defined and (with_loss or self.average == "swad")

    def after_step(self) -> None:
        """Add the network's weights to the running average, if there is one. It is traced."""
        if self.means:
            least_rate = 1 - self.plan.config.average_decay if self.average == "ema" else 0
            self.means[0].add([weight.value for weight in self.network.weights], 1, least_rate)

    def validate(self, monitor: Monitor, progress: Progress) -> dict[str, Any]:
        """Update the best model, and return what the history's row gains."""
        weights = self.means[0].weights() if self.average == "ema" else []
        with self._holding(weights):
            scores = monitor.validate(self.network, progress.step)
            if self.has_loss:
                self.loss = self.validation_loss(monitor.predictor.network)
        if scores is None:
            self.best_weights = weights
            return {}
        val = self._summary(scores)
        if self.average == "swad":
            row = {"step": progress.step, "val": val | {"loss": self.loss}}
            progress.best_step = self._swad([*progress.history, row])
            return row

        if self.best_weights and progress.best_score is None:  # The checkpoint did not have it.
            with self._holding(self.best_weights):
                progress.best_score = self._score(monitor.scores(self.network))
        score = self._score(scores)
        best = score if progress.best_score is None else max(score, progress.best_score)
        progress.best_score = best
        # A tie goes to the later model, which has trained for longer.
        if score >= best - self._noise(best):
            progress.best_step = progress.step
            self.best_weights = weights or self.network.get_weights()
        return {"val": val}

    def _noise(self, score: float) -> float:
        """Give the lead that is a tie: the largest standard error that such a mean can have."""
        if not self.plan.config.prefer_last:
            return 0.0
        return math.sqrt(score * (1 - score) / len(self.plan.splits.parts["val"]))

    def _swad(self, history: Sequence[dict[str, Any]]) -> int:
        """Select the mean over every step in the validation loss's valley, and give its last step.

        This is SWAD (Cha et al. 2021). A validation stands for the steps since the one before it.
        """
        rows, config = [row for row in history if "val" in row], self.plan.config
        bounds = (config.swad_patience, config.swad_overfit_patience, config.swad_tolerance)
        first, last = find_valley([row["val"]["loss"] for row in rows], *bounds)
        recent, inside, pending = self.means
        if first == len(rows) - 1:
            inside.clear()
        pending.absorb(recent)
        if last == len(rows) - 1:
            inside.absorb(pending)
        self.best_weights = inside.weights()
        return rows[last]["step"]

    @contextmanager
    def _holding(self, weights: Weights) -> Iterator[None]:
        """Give the network other weights for a while, if there are any."""
        with ExitStack() as stack:
            if weights:
                stack.callback(self.network.set_weights, self.network.get_weights())
                self.network.set_weights(weights)
            yield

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
            scores = detection.with_f1_as_score(scores)
        domains = {name: found["value"] for name, found in scores["domains"].items()}
        return {"mean": scores["mean"], "worst": scores["worst"], "domains": domains, **val}

    def validation_loss(self, network: Network) -> float:
        """Average the domains' mean losses, each with its weight in selection."""
        self._losses_at = self._losses_at or _losses_at(network, self.loader_of("val"))
        size = FEATURES_PER_BATCH if self.plan.takes_features else self.plan.config.batch_size
        domains = np.array([example.domain for example in self.plan.splits.parts["val"]])
        batches = np.split(np.arange(len(domains)), range(size, len(domains), size))
        losses = np.concatenate([self._losses_at(positions) for positions in batches])
        names, sizes = np.unique(domains, return_counts=True)
        means = [losses[domains == name].mean() for name in names]
        return float(np.average(means, weights=selection_weights(sizes).astype(losses.dtype)))


def _losses_at(network: Network, load: Loader) -> Callable[[Tensor], Tensor]:
    """Compile a function from examples' positions to their losses."""
    losses_of = network.example_losses

    def losses_at(positions: Tensor) -> Tensor:
        seeds = tf.cast(positions, tf.uint32)
        return losses_of({**load(positions, seeds), "seeds": seeds})

    if not isinstance(load, MapLoader):
        return traced(losses_at, tf.TensorSpec((None,), tf.int64))
    # Such a loader runs graphs of its own, so it stays outside this one.
    signature = [{**load.specs, "seeds": tf.TensorSpec((None,), tf.uint32)}]
    losses_of = tf.function(losses_of, signature, autograph=False)
    return losses_at


class RunningMean:
    """A mean of lists of weights. BatchNorm's running statistics are averaged with the rest."""

    def __init__(self, like: Sequence[keras.Variable]) -> None:
        self.count = tf.Variable(0.0, dtype=tf.float64)
        self.means = [tf.Variable(tf.zeros(w.shape, w.dtype), trainable=False) for w in like]
        self.variables = [self.count, *self.means]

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

    def weights(self) -> Weights:
        return [mean.numpy() for mean in self.means]


def find_valley(
    losses: list[float], patience: int, overfit: int, tolerance: float
) -> tuple[int, int]:
    """Find the first and the last position of SWAD's valley among the validation losses so far.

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
            break
    return first, last_low


def choose_threshold(
    predictor: Predictor,
    config: Config,
    train: Sequence[Example],
    val: Sequence[Example],
    predict: Callable[[Sequence[Example]], Mapping[str, Prediction]],
) -> tuple[dict[str, Any], dict[str, Prediction]]:
    """Set a detector's counting threshold, in the predictor and in its network.

    Args:
        predict: predicts with `predictor`. It is given `val` itself, or a sample of `train`.

    Returns:
        The keys for results.json, which for a classifier are none; and the predictions for `val`
        at the chosen threshold.
    """

    def predict_all(*parts: Sequence[Example]) -> dict[str, Prediction]:
        return {name: one for part in parts if part for name, one in predict(part).items()}

    def keys(source: str) -> dict[str, Any]:
        return {"counting": {"threshold": predictor.threshold, "source": source}}

    if not config.detector:
        return {}, predict_all(val)
    # A given threshold that equals the default has turned choose_threshold off: see `Request`.
    default = detection.DEFAULT_THRESHOLD
    given = config.settings[config.detector_name].get("score_threshold", default)
    if given != default or not config.choose_threshold:
        return keys("given"), predict_all(val)
    sample = detection.threshold_sample(train, val) if config.choose_threshold == "sources" else []
    judged = [*val, *sample]
    if not any(example.box_labels for example in judged):
        message = "With no validation %s to choose it on, the counting threshold stays at %g."
        log.info(message, "box" if judged else "split", predictor.threshold)
        return keys("default"), predict_all(val)

    found, lowest = predict_all(val, sample), getattr(predictor.network, "min_score", 0.0)
    while True:
        # A crowded image lacks boxes below the threshold in force, so its counts there are too
        # low. If the choice falls among those, it is made again with them.
        before = predictor.complete_above
        predictor.threshold = detection.best_threshold(judged, found, lowest)
        predictor.network.score_threshold = predictor.threshold
        now, cut = predictor.complete_above, max(one.complete_above for one in found.values())
        if now == before or cut < np.float32(min(now, before)):
            break
        found = predict_all(val, sample)
        if now > before:
            break
    source = "sources" if sample else "validation"
    return keys(source), {example.name: found[example.name] for example in val}
