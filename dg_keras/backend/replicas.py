"""The one place where replicas exchange values. On one device these are identities."""

from collections.abc import Callable

import tensorflow as tf

from dg_keras.tensors import Tensor

EXCHANGED = (tf.float16, tf.float32, tf.float64, tf.int64)
"""The types that workers with GPUs can sum. Others travel as one of these."""


def count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def index() -> Tensor:
    return tf.distribute.get_replica_context().replica_id_in_sync_group if count() > 1 else 0


def total(values: Tensor) -> Tensor:
    """Sum a tensor, or each in a list, over the replicas. The sum is differentiable."""
    if count() == 1:
        return values
    parts = [
        part if isinstance(part, tf.IndexedSlices) else tf.convert_to_tensor(part)
        for part in tf.nest.flatten(values)
    ]
    sums = {}
    # A collective joins its tensors into one, so each type needs its own.
    for dtype in dict.fromkeys(part.dtype for part in parts):
        alike = [tf.cast(part, _carrier(dtype)) for part in parts if part.dtype == dtype]
        sums[dtype] = iter(tf.distribute.get_replica_context().all_reduce("sum", alike))
    return tf.nest.pack_sequence_as(values, [tf.cast(next(sums[p.dtype]), p.dtype) for p in parts])


def positions(size: Tensor) -> Tensor:
    """Return where this replica's `size` examples stand in the global batch."""
    return tf.reduce_sum(_sizes(size)[: index()]) + tf.range(size)


def gathered(rows: Tensor) -> Tensor:
    """Join the rows of every replica in the global batch's order, differentiably."""
    if count() == 1:
        return rows
    sizes = _sizes(tf.shape(rows)[0])
    around = [tf.reduce_sum(sizes[: index()]), tf.reduce_sum(sizes[index() + 1 :])]
    other_axes = [[0, 0]] * (rows.shape.rank - 1)
    padded = tf.pad(tf.cast(rows, _carrier(rows.dtype)), [around, *other_axes])
    # In a loop of steps, a collective fails if its shape changes, as a short last batch's does.
    # Only workers need one, and they take one step in each call.
    whole = _local_total(padded) if _in_one_process() else total(padded)
    return tf.ensure_shape(tf.cast(whole, rows.dtype), (None, *rows.shape[1:]))


def _sizes(size: Tensor) -> Tensor:
    return total(tf.one_hot(index(), count(), dtype=tf.int32) * size)


def _carrier(dtype: tf.DType) -> tf.DType:
    if dtype in EXCHANGED or dtype.is_complex:
        return dtype
    return tf.float32 if dtype.is_floating else tf.int64


def _in_one_process() -> bool:
    return len(tf.distribute.get_strategy().extended.worker_devices) == count()


@tf.custom_gradient
def _local_total(values: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Sum over replicas by plain copies between devices. Such a sum is its own gradient."""
    parts = tf.distribute.get_replica_context().merge_call(
        lambda strategy, each: strategy.experimental_local_results(each), (values,)
    )
    return tf.add_n(parts), lambda slope: _local_total(tf.convert_to_tensor(slope))
