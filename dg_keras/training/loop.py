"""The training loop: steps in the graph, and between them logs, callbacks and checkpoints."""

import gc
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dg_keras.algorithms import Algorithm
from dg_keras.backend.allocator import keeping_freed_memory
from dg_keras.backend.worker import is_cancelled
from dg_keras.errors import DIVERGED, Diverged, UserError
from dg_keras.metrics.detection import DETECTION_ACCURACY
from dg_keras.pipeline.training_batches import Loader, training_batches
from dg_keras.progress import progress_bar
from dg_keras.tensors import Batch, Tensor
from dg_keras.training import checkpoints
from dg_keras.training.building import build_sampler, domain_numbers
from dg_keras.training.checkpoints import Interrupted, held_signals
from dg_keras.training.monitor import Monitor
from dg_keras.training.plan import Plan
from dg_keras.training.selection import Selector

# Steps run in the graph for about this long, so that a signal is answered soon.
SECONDS_PER_CALL = 0.5
SECONDS_AT_RISK = 20
"""The most work left unsaved during a validation, which may outlast a scheduler's notice."""


class Loop:
    """Takes a run's steps, from its newest checkpoint on.

    How steps are grouped into calls of the graph depends on the clock, and changes no result.

    Args:
        loader_of: gives the loader of a split, by its name.
    """

    def __init__(
        self,
        plan: Plan,
        algorithm: Algorithm,
        loader_of: Callable[[str], Loader],
        callbacks: Sequence[keras.callbacks.Callback] = (),
    ) -> None:
        self.plan, self.algorithm, self.devices = plan, algorithm, plan.devices
        config, devices, folder = plan.config, plan.devices, plan.folder
        train = plan.splits.parts["train"]
        domains, sampler = domain_numbers(plan, train), build_sampler(plan, algorithm, train)
        self.steps_per_epoch = sampler.steps_per_epoch
        self.validate_every = int(config.validate_every or sampler.steps_per_epoch)

        self.progress, arrays = checkpoints.load_latest(folder, set_aside_damaged=devices.is_chief)
        self.selector = Selector(plan, algorithm.network, loader_of, with_loss=bool(callbacks))
        step = self.progress.step
        differs = devices.mean_over_workers(step) != step
        if devices.mean_over_workers(float(differs)):
            raise UserError("The workers see different checkpoints. They must share one --out.")
        load = loader_of("train")

        def batches(replicas: Sequence[int]) -> tf.data.Dataset:
            return training_batches(load, domains, sampler, step, replicas, devices.replicas)

        # The graph alone would not keep the pipeline's Python functions alive.
        self._next_batch = devices.feed(batches)
        self._take_steps = self._compiled()
        # Only now, since tracing creates the weights of any layer that was not built.
        self._variables = checkpoints.variables_of(algorithm, self.selector.variables)
        if step:
            self.selector.best_weights = checkpoints.restore(self._variables, arrays)
        self._saved_at = time.monotonic()
        # Under float16, Keras wraps our optimiser in one that scales the loss.
        optimizer = getattr(algorithm.optimizer, "inner_optimizer", algorithm.optimizer)
        self.schedule = optimizer.schedule
        self.schedule.factor.assign(self.progress.rate_factor)
        self.has_callbacks = bool(callbacks)
        self.callbacks = None
        if callbacks and devices.is_chief:
            self.callbacks = Callbacks(callbacks, self)

    @property
    def is_over(self) -> bool:
        return self.plan.steps in (self.progress.step, self.progress.cut_short_of)

    @keeping_freed_memory()
    def run(self, monitor: Monitor | None) -> None:
        """Train to the end. Only the chief has a `monitor`, and only it writes."""
        progress, steps, stride = self.progress, self.plan.steps, 1
        quiet = not self.devices.is_chief
        bar = progress_bar("Training", "step", total=steps, initial=progress.step, disable=quiet)
        with self._ending_the_pipeline_on_error(), held_signals() as signals, bar:
            if self.callbacks:
                self.callbacks.on_train_begin()
            # The checkpoint may date from just before its step's validation.
            logged = progress.history[-1]["step"] if progress.history else 0
            row = self._record(monitor) if logged < progress.step else None
            if row and monitor:
                self._save()
            while not self.is_over:
                started = time.monotonic()
                count = min(stride, self._steps_to_next_event())
                self._advance(count)
                # Workers' clocks would disagree, and callbacks expect every step.
                if self.devices.workers == 1 and not self.has_callbacks:
                    pace = (time.monotonic() - started) / count
                    stride = max(1, int(SECONDS_PER_CALL / max(pace, 1e-5)))
                if row := self._record(monitor):
                    bar.set_postfix(loss=row["train"]["loss"], refresh=False)
                progress.seconds += time.monotonic() - started
                bar.update(count)

                stopping = self.devices.mean_over_workers(len(signals)) > 0 or is_cancelled()
                due = time.monotonic() - self._saved_at >= self.plan.config.checkpoint_seconds
                if monitor and (stopping or due or self.is_over):
                    self._save()
                if stopping:
                    raise Interrupted(signals[-1] if signals else signal.SIGTERM, progress.step)
        if self.callbacks:
            self.callbacks.on_train_end(self.callbacks.logs)
        if signals:
            raise Interrupted(signals[-1], progress.step)

    @contextmanager
    def _ending_the_pipeline_on_error(self) -> Iterator[None]:
        """Stop loading batches, since a thread that needs Python would hang the process's exit."""
        try:
            yield
        except BaseException:
            del self._take_steps, self._next_batch
            gc.collect()
            raise

    def _save(self) -> None:
        self._require_finite_weights()
        best = self.selector.best_weights
        checkpoints.save(self.plan.folder, self._variables, self.progress, best)
        self._saved_at = time.monotonic()

    def _compiled(self) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        strategy = self.devices.strategy
        algorithm, returned_only = self.algorithm, set()

        @tf.autograph.experimental.do_not_convert
        def train_step(batch: Batch) -> dict[str, Tensor]:
            logs = algorithm.train_step(batch)
            if not isinstance(logs, dict) or "loss" not in logs:
                raise UserError('An algorithm\'s train_step must return a dict with a "loss".')
            # A user's own `train_step` may return values that it did not log.
            returned_only.update(logs.keys() - algorithm.logbook.slots.keys())
            for name in sorted(returned_only):
                algorithm.log(name, algorithm.mean(tf.cast(logs[name], tf.float32)))
            return logs

        def one_step(taken: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
            logs = strategy.run(train_step, (self._next_batch(),))
            self.selector.after_step()
            loss = strategy.experimental_local_results(logs["loss"])[0]
            return taken + 1, tf.math.is_finite(loss)

        @tf.function(autograph=False)
        def take_steps(count: Tensor) -> tuple[Tensor, Tensor]:
            """Give the number of steps taken, and whether the last one's loss was finite."""
            if self.devices.workers > 1:
                return one_step(0, True)
            return tf.while_loop(
                lambda taken, finite: finite & (taken < count),
                one_step,
                (0, True),
                parallel_iterations=1,
            )

        return take_steps.get_concrete_function(tf.TensorSpec((), tf.int32))

    def _steps_to_next_event(self) -> int:
        step = self.progress.step
        periods = (self.steps_per_epoch, self.validate_every, self.plan.config.log_every)
        return min(self.plan.steps - step, *(period - step % period for period in periods))

    def _advance(self, count: int) -> None:
        if self.callbacks:
            self.callbacks.before_step(self.progress.step)
        self._obey_callbacks()
        taken, finite = self._take_steps(tf.constant(count))
        self.progress.step += int(taken)
        if not finite:
            raise self._diverged("The loss")
        if self.progress.step % self.steps_per_epoch == 0:
            self.algorithm.end_epoch()
        if self.callbacks:
            batch = (self.progress.step - 1) % self.validate_every
            self.callbacks.on_train_batch_end(batch, self.algorithm.logbook.read())
        self._obey_callbacks()

    def _obey_callbacks(self) -> None:
        """Give all workers the learning rate, or the stop, that the chief's callbacks chose."""
        if not self.has_callbacks:
            return
        devices, factor = self.devices, self.schedule.factor
        share = float(factor.numpy()) * devices.workers if devices.is_chief else 0.0
        self.progress.rate_factor = devices.mean_over_workers(share)
        factor.assign(self.progress.rate_factor)
        if devices.mean_over_workers(getattr(self.algorithm, "stop_training", False)):
            self.progress.cut_short_of = self.plan.steps

    def _record(self, monitor: Monitor | None) -> dict[str, Any] | None:
        """Add a row to the history, if one is due."""
        step, logbook = self.progress.step, self.algorithm.logbook
        validating = step % self.validate_every == 0 or self.is_over
        if not validating and step % self.plan.config.log_every:
            return None
        patience = min(SECONDS_AT_RISK, self.plan.config.checkpoint_seconds)
        if monitor and validating and time.monotonic() - self._saved_at >= patience:
            self._save()
        names = self.plan.recorded.source_domains
        row = {
            "step": step,
            "epoch": step / self.steps_per_epoch,
            "lr": float(self.schedule(step - 1)),
            "train": logbook.read(),
            "domain_loss": {names[at]: loss for at, loss in logbook.domain_means().items()},
        }
        logbook.clear()
        if (weights := getattr(self.algorithm, "domain_weights", None)) is not None:
            row["domain_weights"] = dict(zip(names, weights.numpy().tolist(), strict=True))
        if monitor:
            if validating:
                self._require_finite_weights()
                try:
                    row |= self.selector.validate(monitor, self.progress)
                except Diverged:
                    raise self._diverged("The model's outputs") from None
            self.progress.history.append(row)
            monitor.add(row)
            if validating and self.callbacks:
                self.callbacks.after_validation(self.progress.history, self.selector.loss)
        self._obey_callbacks()
        return row

    def _require_finite_weights(self) -> None:
        if not all(np.isfinite(weight).all() for weight in self.algorithm.network.get_weights()):
            raise self._diverged("A weight")

    def _diverged(self, what: str) -> Diverged:
        return Diverged(
            f"{what} {DIVERGED} at step {self.progress.step}. Try a lower --lr, "
            "--set clip_norm=1, --set precision=float32 or, for MLDG, a lower --set alpha."
        )


class Callbacks(keras.callbacks.CallbackList):
    """A user's Keras callbacks. Their epoch lasts from one validation to the next."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback], loop: Loop) -> None:
        self.metric, self.period = loop.selector.metric, loop.validate_every
        for callback in callbacks:
            # Keras tells which way is better only for the metrics that a model was compiled with.
            watched = str(getattr(callback, "monitor", ""))
            is_score = self.metric in watched or DETECTION_ACCURACY in watched
            if is_score and getattr(callback, "mode", None) == "auto":
                callback.mode = "max"
        epochs, model = math.ceil(loop.plan.steps / self.period), loop.algorithm
        super().__init__(list(callbacks), model=model, epochs=epochs, steps=self.period, verbose=0)
        model.stop_training = False
        self.epoch: int | None = None
        self.logs: dict[str, float] = {}

    def before_step(self, taken: int) -> None:
        epoch, batch = divmod(taken, self.period)
        if epoch != self.epoch:
            self.epoch = epoch
            self.on_epoch_begin(epoch)
        self.on_train_batch_begin(batch)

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
            self.on_test_begin()
            self.on_test_end(dict(scores))
        self.logs = _means_since(epoch * self.period, history)
        self.logs |= {f"val_{name}": value for name, value in scores.items()}
        self.on_epoch_end(epoch, self.logs)


def _means_since(start: int, history: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Average the losses after step `start`. A row holds the means since the row before it."""
    rows = [row for row in history if row["step"] > start]
    lengths = np.diff([start, *(row["step"] for row in rows)])
    return {
        name: float(np.average([row["train"][name] for row in rows], weights=lengths))
        for name in rows[-1]["train"]
        if all(name in row["train"] for row in rows)
    }
