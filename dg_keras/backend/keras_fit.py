"""The private hooks by which an algorithm runs under Keras's `fit` and `evaluate`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import GeneratorType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.trainers import data_adapters
from keras.src.trainers.compile_utils import MetricsList
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

from dg_keras.tensors import Batch, Tensor

Logs = dict[str, Any]
are_arrays = data_adapters.array_data_adapter.can_convert_arrays
output_spec = backend.compute_output_spec
split_for_validation = array_slicing.train_validation_split


class BatchAdapter(DataAdapter):
    """Any data that `fit` takes, as a `tf.data.Dataset`. A batch may have any number of parts."""

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        steps: int | None = None,
        shuffle: Any = False,
    ) -> None:
        if isinstance(data, keras.utils.PyDataset):
            self._source = _AnyPyDataset(data, shuffle=shuffle and data.num_batches is not None)
        elif isinstance(data, GeneratorType):  # Keras takes no dict from one.
            self._source = data_adapters.get_data_adapter((batch,) for batch in data)
        else:
            self._source = data_adapters.get_data_adapter(
                data,
                batch_size=batch_size,
                steps_per_epoch=steps,
                shuffle=not is_stream(data) and shuffle,
            )
        self._dataset = self._source.get_tf_dataset()
        self.is_distributed = not isinstance(self._dataset, tf.data.Dataset)

    def spec_after(self, function: Callable[[Any], Any]) -> Any:
        """Return the spec of what `function` makes of a batch."""
        spec = self._dataset.element_spec
        if self.is_distributed:
            spec = tf.nest.map_structure(lambda x: getattr(x, "_value_specs", [x])[0], spec)
        empty = tf.data.Dataset.from_generator(tuple, output_signature=spec)
        return _mapped(empty, function).element_spec

    def pass_through(self, function: Callable[[Any], Any]) -> None:
        """Apply `function` to every batch, unless they are already on their way to replicas."""
        if not self.is_distributed:
            self._dataset = _mapped(self._dataset, function)

    def get_tf_dataset(self) -> tf.data.Dataset:
        return self._dataset

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def on_epoch_begin(self) -> None:
        self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._source.on_epoch_end()


def is_stream(data: Any) -> bool:
    """Tell whether `data` gives batches, as opposed to being arrays."""
    return (
        isinstance(data, GeneratorType | keras.utils.PyDataset)
        or data_adapters.is_tf_dataset(data)
        or data_adapters.is_torch_dataloader(data)
        or data_adapters.is_grain_dataset(data)
    )


def _mapped(dataset: tf.data.Dataset, function: Callable[[Any], Any]) -> tf.data.Dataset:
    @tf.autograph.experimental.do_not_convert
    def on_batch(*parts: Any) -> Any:
        return function(parts if len(parts) > 1 else parts[0])

    return dataset.map(on_batch)


class _AnyPyDataset(PyDatasetAdapter):
    def _standardize_batch(self, batch: Any) -> Any:
        return tuple(batch) if isinstance(batch, list) else batch


class _Directions(MetricsList):
    """A metric that measures nothing, but tells callbacks which way each score is better."""

    def __init__(self, is_better_higher: dict[str, bool]) -> None:
        super().__init__([], name="directions")
        self.__dict__["metrics"] = [
            SimpleNamespace(name=name, _direction="up" if up else "down")
            for name, up in is_better_higher.items()
        ]

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset_state(self) -> None:
        pass

    def result(self) -> Logs:
        return {}


class OwnStepsModel(keras.Model):
    """A model whose batches are not (x, y) pairs, and whose steps keep their own running means."""

    def final_logs(self, last: Logs) -> Logs:
        """Return the logs of an epoch or an evaluation that has ended, given its last step's."""
        raise NotImplementedError

    def as_list(self, logs: Logs) -> Any:
        """Return the values that `evaluate` gives, in order; or the loss, if it is alone."""
        raise NotImplementedError

    def directions(self) -> dict[str, bool]:
        """Say whether higher is better, for each name in the logs that Keras does not know."""
        raise NotImplementedError

    @property
    def compiled_scores(self) -> Any:
        """All the metrics that `compile` was given, as one metric; or None."""
        return self._compile_metrics

    @property
    def metrics(self) -> list[keras.Metric]:
        """Keras's metrics, and one from which a callback with no `mode` learns what is better."""
        return [*super().metrics, _Directions(self.directions())]

    @property
    def metrics_names(self) -> list[str]:
        return super().metrics_names[:-1]

    def forget_scores(self) -> None:
        """Drop the last `compile`'s metrics, which Keras would keep if the next has none."""
        self._compile_metrics = None

    @contextmanager
    def without_xla(self) -> Iterator[None]:
        earlier, self._jit_compile = self.jit_compile, False
        try:
            yield
        finally:
            self._jit_compile = earlier

    def _make_function(self, step: Callable[[Batch], Logs]) -> Callable[[Any], Logs]:
        @tf.autograph.experimental.do_not_convert
        def own_step(data: Any) -> Logs:
            return step(data)

        if self.run_eagerly or self.jit_compile or self.steps_per_execution > 1:
            return super()._make_function(own_step)
        strategy = self.distribute_strategy

        @tf.function(autograph=False, reduce_retracing=True)
        def next_step(iterator: Any) -> dict[tuple[str, ...], Tensor]:
            data = iterator.get_next()
            first = tf.nest.flatten(strategy.experimental_local_results(data), True)[0]
            # Or a step would be counted, and weights decay, when the data has failed or run out.
            with tf.control_dependencies([first]):
                logs = strategy.run(own_step, (data,))
            shares = {name: strategy.experimental_local_results(logs[name]) for name in logs}
            names = tuple(name for name, own in shares.items() if _is_number(own[0]))
            # Each tensor that leaves a graph costs as much as a small layer, so only one does.
            table = [[tf.cast(share, tf.float32) for share in shares[name]] for name in names]
            return {names: tf.reduce_mean(table, axis=1)}

        traces: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

        def function(iterator: Any) -> Logs:
            is_plain = isinstance(iterator, tf.data.Iterator)
            # The first call may make variables, which only the usual way can do.
            has_run = next_step.experimental_get_tracing_count()
            if is_plain and has_run and not tf.config.functions_run_eagerly():
                # Finding the trace, and checking its argument, would take a third of a small step.
                if (trace := traces.get(iterator)) is None:
                    trace = traces[iterator] = next_step.get_concrete_function(iterator)
                logs = trace._call_flat([iterator._iterator_resource], trace.captured_inputs)
            else:
                logs = next_step(iterator)
            ((names, values),) = logs.items()
            return dict(zip(names, values.numpy().tolist(), strict=True))

        return function

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Do nothing, since the model is built from the data's spec before Keras is called."""

    def _get_metrics_result_or_logs(self, logs: Logs) -> Logs:
        return self.final_logs(logs)

    def _flatten_metrics_in_order(self, logs: Logs) -> Any:
        return self.as_list(logs)


def _is_number(value: Any) -> bool:
    return not tf.nest.is_nested(value) and tf.convert_to_tensor(value).shape.rank == 0


def try_update(metric: keras.Metric, *specs: Any) -> None:
    """Trace a metric's update, so that it makes its variables. No value changes."""
    given = keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype.name), specs)
    output_spec(metric.update_state, *given)


def is_better_higher(metric: keras.Metric) -> bool | None:
    """Tell whether a metric is better when higher; None if it does not say."""
    direction = getattr(metric, "_direction", None)
    return direction and direction == "up"
