"""Change what layers do when called: take empty batches, show outputs, or keep statistics."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, Literal, TypeVar, cast

import keras
import tensorflow as tf

from dg_keras.backend import keras_internals
from dg_keras.networks.network import SavesArguments, register
from dg_keras.tensors import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])
NormMode = Literal["batch", "fixed_statistics", "frozen"]
"""How BatchNorm trains: as usual, only its scale and shift, or not at all."""
# Each replica is traced in its own thread, and they take turns in the middle of a pass.
_this_thread = threading.local()


def call_nonempty(function: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a function on a batch. An empty one gets a blank example, whose results are dropped.

    A replica's share may be empty. TensorFlow's CPU convolution then returns the wrong shape, and
    max-pooling's gradient aborts the process. A conditional would not do: every replica must run
    the same reductions, and give gradients for the same weights.
    """
    inputs = batch.get("inputs", batch) if isinstance(batch, dict) else batch
    images = tf.nest.flatten(inputs)[0]
    if images.shape[0]:
        return function(batch, *args, **kwargs)
    size = tf.shape(images)[0]

    def filled(part: Tensor) -> Tensor:
        part = tf.convert_to_tensor(part)
        if part.shape.rank == 0:
            return part
        # With nothing to add, padding passes its input on without a copy.
        padding = [[0, tf.maximum(1 - size, 0)]] + [[0, 0]] * (part.shape.rank - 1)
        return tf.ensure_shape(tf.pad(part, padding), (None, *part.shape[1:]))

    results = function(tf.nest.map_structure(filled, batch), *args, **kwargs)
    return tf.nest.map_structure(lambda part: part[:size], results)


def accepts_empty_batch(method: Method) -> Method:
    """Decorate a method, so that its first argument goes through `call_nonempty`."""

    @functools.wraps(method)
    def padded(self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        return call_nonempty(MethodType(method, self), batch, *args, **kwargs)

    return cast(Method, padded)


def prepare_for_replicas(model: keras.Layer) -> None:
    """Make Keras's own layers give one device's result when a batch is shared among several."""
    for layer in keras_internals.all_layers(model):
        keras_internals.keep_added_losses_apart(layer)
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.synchronized = True
        elif keras_internals.fails_on_empty_batch(layer) and not hasattr(layer.call, "pads"):
            layer.call = MethodType(_taking_empty_batches(layer.call), layer)


def _taking_empty_batches(call: Callable[..., Any]) -> Callable[..., Any]:
    def padded(_: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        return call_nonempty(call, *args, **kwargs)

    vars(padded).update(vars(call), pads=True)  # `call` may be marked as recording.
    return padded


@contextmanager
def recorded_outputs(layers: Sequence[keras.Layer]) -> Iterator[list[Tensor]]:
    """Give a list that gains the first output of each call of one of `layers` in this block."""
    for layer in layers:
        if not hasattr(layer.call, "records"):
            layer.call = _recording(layer.call, id(layer))
    outputs: list[Tensor] = []
    listeners = vars(_this_thread).setdefault("listeners", [])
    listeners.append((set(map(id, layers)), outputs))
    try:
        yield outputs
    finally:
        listeners.pop()


def _recording(call: Any, layer_id: int) -> Any:
    @functools.wraps(call)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        found = call(*args, **kwargs)
        for wanted, outputs in getattr(_this_thread, "listeners", ()):
            if layer_id in wanted:
                outputs.append(keras.tree.flatten(found)[0])
        return found

    recorded.records = True  # type: ignore[attr-defined]
    return recorded


def learning_norms(model: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """Return the model's BatchNorm layers, at any depth, that are not frozen."""
    layers = keras_internals.all_layers(model)
    return [x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable]


def apply_norm(model: keras.Layer, norm: NormMode) -> None:
    """Make a built model's BatchNorm layers train as `norm` says. Dropout stays as it is.

    Keras saves none of this, so the model's owner must apply it again when it is loaded.
    """
    if norm == "batch":
        return
    for layer in learning_norms(model):
        layer.call = MethodType(_with_stored_statistics, layer)
        if norm == "frozen":
            for weight in layer.weights:
                weight.trainable = False


def _with_stored_statistics(
    layer: keras.Layer, inputs: Tensor, training: bool | None = None, **kwargs: Any
) -> Tensor:
    return type(layer).call(layer, inputs, training=False, **kwargs)


@register
class StoredStatistics(SavesArguments, keras.Layer):
    """A wrapper that keeps a model's `norm` when it is saved and loaded."""

    def __init__(self, model: keras.Model, norm: NormMode, **kwargs: Any) -> None:
        # The model decides the precision of its own inputs.
        super().__init__(**{**kwargs, "autocast": False})
        self.model, self.norm = model, norm
        apply_norm(model, norm)
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        return self.model(images, training=training)

    def compute_output_spec(self, images: Tensor, training: bool = False) -> Tensor:
        return self.model(images, training=training)
