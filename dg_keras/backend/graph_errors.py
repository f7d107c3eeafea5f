"""Checks on values inside a graph, whose failure reaches the user as a plain error."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from dg_keras.errors import UserError
from dg_keras.tensors import Tensor

_START, _END = "<dg_keras>", "</dg_keras>"


def require_none(faulty: Tensor, values: Tensor, message: str) -> tf.Operation | None:
    """Stop if any of `values` is `faulty`. The highest of them takes the place of `{}`."""
    before, _, after = message.partition("{}")
    if tf.executing_eagerly():
        if tf.reduce_any(faulty):
            raise UserError(f"{before}{tf.boolean_mask(values, faulty).numpy().max():g}{after}")
        return None
    highest = tf.reduce_max(tf.where(faulty, values, values.dtype.min))
    words = [f"{_START}{before}", highest, f"{after}{_END}"]
    # Not `tf.Assert`, which costs a conditional.
    return tf.raw_ops.Assert(condition=~tf.reduce_any(faulty), data=words)


def class_message(count: int) -> str:
    return f"A label is {{}}, but the model has {count} classes, from 0 to {count - 1}."


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if found := re.search(rf"{_START}(.*?)\] \[(\S*)\] \[(.*?){_END}", error.message):
            raise UserError("".join(found.groups())) from None
        raise
