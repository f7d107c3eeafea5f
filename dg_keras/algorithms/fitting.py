"""An algorithm's `fit` and `evaluate`: a user's data on its way in, and each domain's logs."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dg_keras.algorithms.keras_model import KerasModel
from dg_keras.algorithms.logbook import flat_scores
from dg_keras.backend import keras_fit
from dg_keras.backend.failures import plain_errors
from dg_keras.backend.keras_fit import BatchAdapter, Logs
from dg_keras.backend.keras_internals import all_layers, metrics_of_layers
from dg_keras.errors import UserError
from dg_keras.networks.layer_hooks import prepare_for_replicas
from dg_keras.pipeline import users_batches
from dg_keras.tensors import Batch


class CheckedBatch(dict[str, Any]):
    """A batch that was checked on its way to a step, so that a fault stops no replica midway."""


class Fitting(KerasModel):
    """The part of `Algorithm` that feeds a user's data to its steps, and gathers their logs."""

    @property
    def is_under_fit(self) -> bool:
        return self.train_function is not None

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: Any = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
        *,
        domains: Any = None,
    ) -> keras.callbacks.History:
        """Train as Keras's `fit` does, on data that says each example's domain.

        For domain K the logs gain `loss.K`, `val_loss.K`, `val_METRIC.K` and any `weight.K`.
        `loss.worst` and the like are the worst of them. The arguments not listed are Keras's.

        Args:
            x: arrays; or batches of `(x, y, domain)` or `(x, y, domain, sample_weight)`, such as
                those of `interleave_domains`.
            validation_data: the same. It may have domains that training lacks, or none.
            domains: with arrays, the id of each example's domain.
        """
        data = _joined(x, y, domains, sample_weight)
        if validation_split and validation_data is None:
            if not keras_fit.are_arrays(data):
                raise UserError("validation_split needs arrays. Give validation_data.")
            data, validation_data = keras_fit.split_for_validation(data, validation_split)
        batches = BatchAdapter(data, batch_size, steps_per_epoch, shuffle)
        feed = self._fed(batches, training=True, class_weight=class_weight)
        if validation_data is not None:
            size = validation_batch_size or batch_size
            batches = BatchAdapter(_joined(validation_data), size, validation_steps)
            validation_data = self._fed(batches)
        with plain_errors():
            return super().fit(
                feed,
                epochs=epochs,
                verbose=verbose,
                callbacks=callbacks,
                validation_data=validation_data,
                initial_epoch=initial_epoch,
                steps_per_epoch=steps_per_epoch,
                validation_steps=validation_steps,
                validation_freq=validation_freq,
            )

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        *,
        domains: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Score data as Keras's `evaluate` does. The arguments not listed are Keras's.

        Args:
            x: arrays or batches, as `fit` takes them.
            return_dict: return the scores by name, with each domain's among them.
            domains: with arrays, the id of each example's domain.
        """
        if not isinstance(x, BatchAdapter):
            x = self._fed(BatchAdapter(_joined(x, y, domains, sample_weight), batch_size, steps))
        with plain_errors(), self.fit_setup.by_domain.opened():
            options = {"verbose": verbose, "steps": steps, "callbacks": callbacks, **kwargs}
            return super().evaluate(x, return_dict=return_dict, **options)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
        *,
        domains: Any = None,
    ) -> Any:
        """Take one step, on arrays as `fit` takes them. Call `end_epoch` yourself after a pass."""
        batch = _one_batch(x, y, domains, sample_weight)
        feed = self._fed(batch, training=True, class_weight=class_weight)
        self.make_train_function()
        return self._on_batch(self.train_function, feed, return_dict)

    def test_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        return_dict: bool = False,
        *,
        domains: Any = None,
    ) -> Any:
        """Score one batch, of arrays as `evaluate` takes them."""
        feed = self._fed(_one_batch(x, y, domains, sample_weight))
        self.make_test_function()
        return self._on_batch(self.test_function, feed, return_dict)

    def make_test_function(self, force: bool = False) -> None:
        self.follow_decoder()
        if self.test_function is not None and not force:
            return
        self.fit_setup.by_domain.is_traced = True
        with self.without_xla():  # It cannot hand rows over.
            super().make_test_function(force)
        step = self.test_function

        def function(iterator: Any) -> Logs:
            self.fit_setup.by_domain.catch_up()
            return step(iterator)

        self.test_function: Any = function

    def standard_batch(self, data: Any, num_domains: int) -> Batch:
        """Turn a batch of any accepted form into the dict that a step works on."""
        batch = users_batches.named_parts(data)
        domains = users_batches.domain_ids(batch, num_domains)
        return self.network.standard_batch({**batch, "domains": domains})

    def metric_results(self) -> Logs:
        """Return the metrics so far: those of `compile`, and those that a user's layers keep."""
        results = self.compiled_scores.result() if self.compiled_scores else {}
        if self.network.is_plain_model:
            results |= {metric.name: metric.result() for metric in metrics_of_layers(self.network)}
        return results

    def get_metrics_result(self) -> Logs:
        if not tf.executing_eagerly():
            return self.logbook.means() | self.metric_results()
        return flat_scores(self.logbook.read() | self.metric_results())

    def end_epoch(self) -> None:
        """Override this to act, outside the graph, after each pass over the training data."""

    def final_logs(self, last: Logs) -> Logs:
        logs = {name: value for name, value in last.items() if name not in self.logbook.slots}
        logs = flat_scores(logs) | self.get_metrics_result()
        if self.fit_setup.by_domain.is_open:
            by_domain = self.fit_setup.by_domain.results()
            if self.num_domains == 1 and by_domain["loss"].keys() <= {0}:
                return logs
        else:
            if not self.stop_training:
                self.logbook.require_mixed_batches(type(self).__name__, self.num_domains)
            self.end_epoch()
            if self.num_domains == 1:
                return logs
            means = self.logbook.domain_means()
            domains = range(self.num_domains) if means else ()  # A user's step may log none.
            by_domain = {"loss": {at: means.get(at, np.nan) for at in domains}}
            if (weights := getattr(self, "domain_weights", None)) is not None:
                logs |= {f"weight.{at}": float(w) for at, w in enumerate(weights.numpy())}
        for name, values in by_domain.items():
            logs |= {f"{name}.{domain}": value for domain, value in values.items()}
            higher = self._is_better_higher(name)
            if higher is not None and values and np.ndim(list(values.values())) == 1:
                worst = np.nanmin if higher else np.nanmax
                logs[f"{name}.worst"] = float(worst(list(values.values())))
        self.fit_setup.known_names = tuple({*self.fit_setup.known_names, *logs})
        return logs

    def as_list(self, logs: Logs) -> Any:
        terms = [name for name in self.network.term_weights if name in logs]
        boxes = [name for name in self.fit_setup.box_scores if name in logs]
        others = [logs[name] for name in (*terms, *boxes, *flat_scores(self.metric_results()))]
        return [logs["loss"], *others] if others else logs["loss"]

    def directions(self) -> dict[str, bool]:
        known = {name: self._is_better_higher(name) for name in self.fit_setup.known_names}
        return {name: higher for name, higher in known.items() if higher is not None}

    def reset_metrics(self) -> None:
        super().reset_metrics()
        for metric in metrics_of_layers(self.network):
            metric.reset_state()
        self.logbook.clear()

    def _fed(
        self,
        feed: BatchAdapter,
        training: bool = False,
        class_weight: Mapping[int, float] | None = None,
    ) -> BatchAdapter:
        """Build the model for this data, and have each batch checked before a step gets it."""
        self.require_compiled()
        sources = self.num_domains if training else 1

        def standard(data: Any) -> Batch:
            batch = self.standard_batch(data, sources)
            if "domains" not in users_batches.named_parts(data) and not training:
                batch["domains"] -= 1  # -1 marks an example with no domain.
            return users_batches.with_class_weights(batch, class_weight) if class_weight else batch

        outputs = self._built_for(feed.spec_after(standard))

        def checked(data: Any) -> CheckedBatch:
            batch = standard(data)
            checks = self.network.label_checks(batch, outputs)
            if self.num_domains == 1:
                checks = [*checks, users_batches.require_no_weights_as_domains(data)]
            with tf.control_dependencies([check for check in checks if check]):
                domains = tf.identity(batch["domains"])
                domains = users_batches.require_known_domains(domains, sources)
            return CheckedBatch({**batch, "domains": domains})

        if feed.is_distributed and class_weight:
            raise UserError("class_weight cannot be added to a data set that is distributed.")
        feed.pass_through(checked)
        return feed

    def _built_for(self, spec: Batch) -> Any:
        """Make every variable, which replicas cannot once they run. Return the outputs' spec."""
        if "inputs" not in spec or ("labels" not in spec and self.network.is_users_model):
            raise UserError(f"The batches hold only {', '.join(spec)}: give inputs and labels.")
        self.fit_setup.inputs = self.symbolic_inputs(spec["inputs"])
        labels, scores = spec.get("labels"), self.compiled_scores
        with self.distribute_strategy.scope():
            outputs = self.network.output_spec(self.fit_setup.inputs)
            if outputs is None and scores and not scores.built:
                outputs = keras_fit.output_spec(self, self.fit_setup.inputs)
            outputs = keras.tree.map_structure(
                lambda part: part if part is None else tf.TensorSpec(part.shape, part.dtype),
                outputs,
            )
            self.network.prepare_loss(labels, outputs)
            is_shared = self.distribute_strategy.num_replicas_in_sync > 1
            if scores and not scores.built:
                scores.build(labels, outputs)
                if is_shared:  # F1Score, for one, makes its variables in its first update.
                    keras_fit.try_update(scores, labels, outputs)
            if is_shared:
                if not self.network.built:
                    keras_fit.output_spec(self, self.fit_setup.inputs)
                prepare_for_replicas(self)  # Building may have made more layers.
                self.build_optimizer()
            elif all(layer.built for layer in all_layers(self)):
                self.build_optimizer()  # Or the step would be traced twice.
        return outputs

    def _on_batch(self, function: Any, feed: BatchAdapter, return_dict: bool) -> Any:
        self.reset_metrics()
        batches = self.distribute_strategy.experimental_distribute_dataset(feed.get_tf_dataset())
        with plain_errors():
            logs = flat_scores(function(iter(batches)))
        logs |= flat_scores(self.metric_results())
        return logs if return_dict else self.as_list(logs)

    def _is_better_higher(self, name: str) -> bool | None:
        name = name.partition(".")[0]
        if name.endswith("loss") or name in self.fit_setup.box_scores:
            return not name.endswith("loss")
        metrics = self.compiled_scores.metrics if self.compiled_scores else []
        alike = [metric for metric in metrics if f"_{name}".endswith(f"_{metric.name}")]
        return keras_fit.is_better_higher(alike[0]) if alike else None


def _joined(x: Any, y: Any = None, domains: Any = None, sample_weight: Any = None) -> Any:
    """Gather arrays into one dict. Any other data holds all its parts itself."""
    beside = {"domains": domains, "sample_weight": sample_weight}
    beside = {name: value for name, value in beside.items() if value is not None}
    if x is not None and not keras_fit.is_stream(x):
        parts = users_batches.named_parts(x if y is None else (x, y))
        return users_batches.as_arrays(parts | beside)
    if y is not None or beside:
        name = "y" if y is not None else next(iter(beside))
        raise UserError(f"{name} goes with arrays. A data set's batches must hold it.")
    return x


def _one_batch(x: Any, y: Any, domains: Any, sample_weight: Any) -> BatchAdapter:
    data = _joined(x, y, domains, sample_weight)
    return BatchAdapter(data, batch_size=keras.tree.flatten(data["inputs"])[0].shape[0])
