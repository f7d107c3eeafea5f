"""A run as stock Keras callbacks see it. Their epoch lasts from one validation to the next."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from dg_keras.algorithms import Algorithm
from dg_keras.errors import UserError
from dg_keras.metrics.detection import DETECTION_ACCURACY


def checked_callbacks(given: Any) -> list[keras.callbacks.Callback]:
    """Make a list of the callbacks that a user gives, and refuse anything else."""
    callbacks = keras.tree.flatten(given) if given else []
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise UserError(f"A callback is a keras.callbacks.Callback, not {callback!r:.100}.")
    return callbacks


class Callbacks:
    """Tells Keras callbacks of a run's events.

    Args:
        metric: the name of the validation score.
        period: the steps between validations.
    """

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        algorithm: Algorithm,
        metric: str,
        period: int,
        steps: int,
    ) -> None:
        self.algorithm, self.metric, self.period = algorithm, metric, period
        for callback in callbacks:
            # Keras tells which way is better only for the metrics that a model was compiled with.
            watched = str(getattr(callback, "monitor", ""))
            is_score = metric in watched or DETECTION_ACCURACY in watched
            if is_score and getattr(callback, "mode", None) == "auto":
                callback.mode = "max"
        self._list = keras.callbacks.CallbackList(
            list(callbacks),
            model=algorithm,
            epochs=math.ceil(steps / period),
            steps=period,
            verbose=0,
        )
        self._epoch: int | None = None
        self._logs: dict[str, float] = {}

    def begin(self) -> None:
        self.algorithm.stop_training = False
        self._list.on_train_begin()

    def before_step(self, taken: int) -> None:
        epoch, batch = divmod(taken, self.period)
        if epoch != self._epoch:
            self._epoch = epoch
            self._list.on_epoch_begin(epoch)
        self._list.on_train_batch_begin(batch)

    def after_step(self, taken: int) -> None:
        self._list.on_train_batch_end((taken - 1) % self.period, self.algorithm.logbook.read())

    def after_validation(self, history: Sequence[dict[str, Any]], loss: float | None) -> None:
        epoch, scores = (history[-1]["step"] - 1) // self.period, {}
        if val := history[-1].get("val"):
            scores = {self.metric: val["mean"], f"worst_{self.metric}": val["worst"]}
            # With no slash: a store of files cannot have the metric as both a file and a folder.
            scores |= {f"{self.metric}.{name}": value for name, value in val["domains"].items()}
            if DETECTION_ACCURACY in val:
                scores[DETECTION_ACCURACY] = val[DETECTION_ACCURACY]
            scores["loss"] = loss
            scores = {name: value for name, value in scores.items() if value is not None}
            self._list.on_test_begin()
            self._list.on_test_end(dict(scores))
        self._logs = _means_since(epoch * self.period, history)
        self._logs |= {f"val_{name}": value for name, value in scores.items()}
        self._list.on_epoch_end(epoch, self._logs)

    def end(self) -> None:
        self._list.on_train_end(self._logs)


def _means_since(start: int, history: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Average the losses after step `start`. A row holds the means since the row before it."""
    rows = [row for row in history if row["step"] > start]
    lengths = np.diff([start, *(row["step"] for row in rows)])
    return {
        name: float(np.average([row["train"][name] for row in rows], weights=lengths))
        for name in rows[-1]["train"]
        if all(name in row["train"] for row in rows)
    }
