"""Apply the loss that `compile` is given to each example, by way of Keras's private names."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.losses.loss import squeeze_or_expand_to_same_rank
from keras.src.trainers.compile_utils import CompileLoss
from tensorflow.python.distribute import distribute_lib

from dg_keras.backend import replicas
from dg_keras.backend.keras_internals import mask_of, set_mask
from dg_keras.tensors import Tensor

_PROBED_BATCH = 7


class LossTarget(NamedTuple):
    """One output of a model, with what Keras would judge it by."""

    name: str
    loss: keras.Loss
    loss_weight: float
    truth: Tensor
    output: Tensor
    sample_weight: Tensor | None

    @property
    def function_name(self) -> str:
        """The name of the loss's function if it is one of Keras's own, and otherwise empty."""
        function: Any = getattr(self.loss, "fn", None)
        return function.__name__ if getattr(function, "__module__", "").startswith("keras.") else ""

    @property
    def settings(self) -> dict[str, Any]:
        return getattr(self.loss, "_fn_kwargs", {})


class ExampleLoss:
    """A loss for each example, such that their mean is the loss that Keras computes.

    A loss that gives one number for a whole batch, as Dice does, is computed on each domain's
    part of the batch. That number is then the loss of each of the domain's examples.
    """

    def __init__(self, loss: Any, loss_weights: Any, output_names: list[str] | None) -> None:
        self._matcher = _Matcher(loss, loss_weights, output_names=output_names)
        self._by_example: dict[str, bool] = {}

    def targets(self, labels: Any, outputs: Any, sample_weight: Any = None) -> list[LossTarget]:
        """Match losses to outputs by Keras's rules. Labels and outputs may be only specs."""
        return self._matcher.matched(labels, outputs, sample_weight)

    def weighted(self, target: LossTarget, domains: Tensor) -> Tensor:
        """Return each example's loss on one output, times that output's loss weight."""
        if target.name not in self._by_example:
            self._by_example[target.name] = _keeps_batch_axis(target)
        if self._by_example[target.name]:
            losses = _of_each_example(target)
        else:
            losses = _of_each_domain(target, domains)
        return losses if target.loss_weight == 1 else losses * target.loss_weight


class _Matcher(CompileLoss):
    """Keras's own matching of losses to outputs, with each loss swapped for a note of its call."""

    @property
    def metrics(self) -> list[None]:
        return [None] * len(self._flat_losses or ())

    def build(self, y_true: Any, y_pred: Any) -> None:
        super().build(y_true, y_pred)
        self._flat_losses: list[Any] = [
            entry._replace(loss=partial(self._note, entry)) for entry in self._flat_losses
        ]

    def matched(self, labels: Any, outputs: Any, sample_weight: Any) -> list[LossTarget]:
        self._noted: list[LossTarget] = []
        self.call(labels, outputs, sample_weight)
        noted, self._noted = self._noted, []
        return noted

    def _note(self, entry: Any, truth: Tensor, output: Tensor, sample_weight: Tensor) -> float:
        weight = 1.0 if entry.loss_weights is None else float(entry.loss_weights)
        name = f"{entry.name}_loss"
        self._noted.append(LossTarget(name, entry.loss, weight, truth, output, sample_weight))
        return 0.0


def _values(loss: keras.Loss, truth: Any, output: Any) -> Tensor:
    as_floats = partial(keras.ops.convert_to_tensor, dtype=loss.dtype)
    return loss.call(*keras.tree.map_structure(as_floats, (truth, output)))


def _keeps_batch_axis(target: LossTarget) -> bool:
    """Tell whether the loss keeps the batch's axis, from a trace with a known batch size."""
    if type(target.loss).__call__ is not keras.Loss.__call__:
        return False
    specs = keras.tree.map_structure(
        lambda part: tf.TensorSpec((_PROBED_BATCH, *part.shape[1:]), part.dtype),
        (target.truth, target.output),
    )
    probe = tf.function(partial(_values, target.loss), autograph=False)
    try:
        shape = probe.get_concrete_function(*specs).output_shapes
    except Exception:  # It may run only eagerly, or on one size of batch.
        return False
    return bool(shape.rank) and shape[0] == _PROBED_BATCH


def _of_each_example(target: LossTarget) -> Tensor:
    values = _values(target.loss, target.truth, target.output)
    masks = [mask for mask in map(mask_of, (target.output, values)) if mask is not None]
    values = tf.cast(values, target.loss.dtype)
    kept = tf.cast(tf.reduce_all(masks, axis=0), values.dtype) if masks else None
    weights = None
    for factor in (target.sample_weight, kept):
        if factor is not None:
            values, factor = _aligned(values, tf.cast(factor, values.dtype))
            weights = factor if weights is None else tf.multiply(*_aligned(weights, factor))
    if weights is not None:
        values = tf.multiply(*_aligned(values, weights))

    axes, reduction = list(range(1, values.shape.rank)), target.loss.reduction
    if reduction in (None, "none", "sum"):
        divisor = tf.ones((), values.dtype)
    elif reduction == "mean_with_sample_weight" and weights is not None:
        divisor = replicas.total(tf.reduce_sum(weights))
    elif kept is not None:
        divisor = replicas.total(tf.reduce_sum(kept))
    else:
        return tf.reduce_mean(values, axes) if axes else values
    size = replicas.total(tf.cast(tf.shape(values)[0], values.dtype))
    return tf.reduce_sum(values, axes) * tf.math.divide_no_nan(size, divisor)


def _aligned(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Align ranks as Keras does, and let an example's one weight cover all its pixels too."""
    values, weights = squeeze_or_expand_to_same_rank(values, weights)
    while weights.shape.rank < values.shape.rank:
        weights = weights[..., None]
    while values.shape.rank < weights.shape.rank:
        values = values[..., None]
    return values, weights


def _of_each_domain(target: LossTarget, domains: Tensor) -> Tensor:
    parts = {"truth": target.truth, "output": target.output, "domains": domains}
    optional = {"weights": target.sample_weight, "mask": mask_of(target.output)}
    parts |= {name: part for name, part in optional.items() if part is not None}
    whole = tf.nest.map_structure(replicas.gathered, parts)
    present, _ = tf.unique(whole["domains"])

    def loss_of(domain: Tensor) -> Tensor:
        rows = tf.where(whole["domains"] == domain)[:, 0]
        own = tf.nest.map_structure(lambda part: tf.gather(part, rows), whole)
        if "mask" in own:
            set_mask(own["output"], own["mask"])
        with _as_on_one_device():
            value = target.loss(own["truth"], own["output"], own.get("weights"))
        return tf.cast(tf.reduce_sum(value), target.loss.dtype)

    losses = tf.map_fn(
        tf.autograph.experimental.do_not_convert(loss_of),
        present,
        fn_output_signature=tf.TensorSpec((), target.loss.dtype),
    )
    return tf.reduce_sum(tf.where(domains[:, None] == present, losses, 0.0), axis=1)


@contextmanager
def _as_on_one_device() -> Iterator[None]:
    """Hide the replicas from Keras, which would divide the loss by their number."""
    distribute_lib._push_per_thread_mode(distribute_lib._DefaultReplicaThreadMode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()
