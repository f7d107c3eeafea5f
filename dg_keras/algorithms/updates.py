"""The mechanics of a step: its seeds, and its gradients under replicas and loss scaling."""

import logging
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from dg_keras import randomness
from dg_keras.backend import replicas
from dg_keras.backend.gradient_checks import idle_terms
from dg_keras.backend.keras_internals import (
    clipped_by,
    clips_gradients,
    mask_of,
    seed_states,
    set_mask,
)
from dg_keras.errors import UserError
from dg_keras.tensors import Batch, Tensor

log = logging.getLogger(__name__)
_inspected: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def reseed_layers(model: keras.Layer, step_seed: Tensor) -> None:
    """Make Keras's own random layers draw by the step and the replica alone."""
    for number, state in enumerate(seed_states(model)):
        start = randomness.derive(step_seed, number, replicas.index(), tf.range(2))
        # Halved, so that counting up from it cannot overflow 32 signed bits.
        state.assign(tf.cast(tf.bitwise.right_shift(start, 2), state.dtype))


def domains_in_random_order(
    model: keras.Model, domains: Tensor, stream: str
) -> tuple[Tensor, Tensor]:
    """Rank the domains at random, alike on every replica, and count those that the batch holds.

    The domains that it lacks come last.
    """
    _, present = model.domain_means(tf.zeros_like(domains, tf.float32), domains)
    draws = randomness.uniform(model.step_seed()[None], model.num_domains, stream)[0]
    ranks = tf.math.invert_permutation(tf.argsort(tf.where(present, draws, 2.0), stable=True))
    return ranks, tf.reduce_sum(tf.cast(present, tf.int32))


def scales_loss(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def check_for_an_idle_term(model: keras.Model, objective: Tensor, batch: Batch) -> None:
    """Refuse or warn of a term that changes no weight. It looks once, as a step is traced."""
    if model in _inspected or tf.executing_eagerly():
        return
    _inspected.add(model)
    network = model.network
    idle = idle_terms(
        objective, batch.get("inputs"), network.trainable_weights, model.trainable_weights
    )
    # Where features do learn, a fixed part of each example's loss is algebra, not a penalty.
    if not any(term.shape.rank == 0 or not network.learns_features() for term in idle):
        return
    fault = (
        f"{type(model).__name__}'s objective reaches no trainable weight of the network, so it "
        "has no effect. A penalty on features needs features that can change: give a "
        "classifier a hidden layer (--set hidden=256), or freeze less (--set freeze=2). "
        "With `shapes_features = True` in the class, such a run gets a hidden layer itself."
    )
    if model.refuses_idle_terms:
        raise UserError(f"A term of {fault} If it is meant to be constant, use tf.stop_gradient.")
    log.warning("Warning: a term of %s", fault)


def rows_of(batch: Batch, keep: Tensor) -> Batch:
    kept = tf.where(keep)[:, 0]
    return tf.nest.map_structure(lambda values: tf.gather(values, kept), batch)


def first_rows(parts: Any, count: Tensor) -> Any:
    """Cut each tensor, and its Keras mask, to `count` rows."""

    def cut(part: Tensor) -> Tensor:
        rows = part[:count]
        if (mask := mask_of(part)) is not None:
            set_mask(rows, mask[:count])
        return rows

    return tf.nest.map_structure(cut, parts)


def weighted(terms: dict[str, Tensor], sample_weight: Tensor | None) -> dict[str, Tensor]:
    if sample_weight is None:
        return terms
    if tf.nest.is_nested(sample_weight) or sample_weight.shape[1:].num_elements() != 1:
        raise UserError("Here the sample weights must be one number for each example.")
    weights = tf.reshape(sample_weight, (-1,))
    return {name: term * tf.cast(weights, term.dtype) for name, term in terms.items()}


def summed(penalties: list[Tensor], dtype: Any) -> Tensor:
    return tf.add_n([tf.reduce_sum(tf.cast(penalty, dtype)) for penalty in penalties])


def with_regularisers(model: keras.Model, tape: tf.GradientTape, objective: Tensor) -> Tensor:
    with tape:
        if penalties := model.losses:
            objective += summed(penalties, objective.dtype)
    return objective


def _one_after(value: Tensor) -> Tensor:
    """Make a 1 that waits for `value`, so that no weight moves while a pass may yet read it.

    TensorFlow's graph optimiser can drop that order for a pass behind `stop_gradient`.
    """
    return tf.maximum(tf.cast(tf.math.is_nan(value), value.dtype), 1)


def apply_gradient(model: keras.Model, tape: tf.GradientTape, objective: Tensor) -> None:
    """Take one step of the model's optimiser, with its `clip_norm` and `l2`."""
    weights, optimizer = model.trainable_weights, model.optimizer
    l2, divisor = model.l2, model.whole_loss_divisor()
    with tape:
        if divisor is not None:
            objective, l2 = objective / divisor, l2 / divisor
        # Each replica holds the global objective, and the optimiser sums their gradients.
        target = optimizer.scale_loss(objective / replicas.count())
    gradients = list(tape.gradient(target, weights, _one_after(target)))
    used = [at for at, gradient in enumerate(gradients) if gradient is not None]
    shares = [gradients[at] for at in used]
    scale = optimizer.scale_loss(tf.ones((), model.variable_dtype))
    if model.clip_norm or scales_loss(optimizer):
        # Both look at the whole gradient: one replica's overflow must skip the step for all.
        whole = replicas.total([tf.convert_to_tensor(share) for share in shares])
        if model.clip_norm:
            whole, _ = tf.clip_by_global_norm(whole, model.clip_norm * scale)
        shares = [gradient / replicas.count() for gradient in whole]
    for at, share in zip(used, shares, strict=True):
        if tf.is_tensor(model.l2) or model.l2:
            share = (l2 * scale / replicas.count()) * weights[at].value + share
        gradients[at] = share
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if replicas.count() > 1 and clips_gradients(inner):
        # The optimiser would clip each replica's share. Shares of a clipped whole pass as they are.
        whole = replicas.total([_by_values(lambda x: x / scale, gradients[at]) for at in used])

        def share_of(before: Tensor, after: Tensor) -> Tensor:
            return tf.where(tf.math.is_finite(before), after, before) * (scale / replicas.count())

        for at, before, after in zip(used, whole, clipped_by(inner, whole), strict=True):
            gradients[at] = _by_values(share_of, before, after)
    optimizer.apply(gradients, weights)


def _by_values(function: Callable[..., Tensor], *gradients: Tensor) -> Tensor:
    """Apply a function to gradients. An `Embedding`'s stays sparse, as Keras clips it by rows."""
    if not all(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
        return function(*map(tf.convert_to_tensor, gradients))
    values = function(*(gradient.values for gradient in gradients))
    return tf.IndexedSlices(values, gradients[0].indices, gradients[0].dense_shape)
