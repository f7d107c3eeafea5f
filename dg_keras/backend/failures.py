"""TensorFlow's errors, in a user's terms."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from dg_keras.errors import UserError
from dg_keras.tensors import Tensor

_raised_in_graphs: ContextVar[list[UserError]] = ContextVar("raised_in_graphs")


def call_python(function: Callable[..., Any], inputs: Sequence[Tensor], kinds: Any) -> Tensor:
    """`tf.numpy_function`, whose `UserError` the `explained_failures` around it raises as it is."""
    raised = _raised_in_graphs.get([])

    def noting(*values: Any) -> Any:
        try:
            return function(*values)
        except UserError as error:
            raised.append(error)
            raise

    return tf.numpy_function(noting, inputs, kinds)


@contextmanager
def explained_failures() -> Iterator[None]:
    """For what lies in a user's hands: memory, disk, other workers and their files."""
    raised: list[UserError] = []
    token = _raised_in_graphs.set(raised)
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise UserError(
            f"Out of memory or disk space: {error.message[-400:]}\n"
            "If it is memory, lower --batch_size or --image_size."
        ) from None
    except (tf.errors.UnavailableError, tf.errors.AbortedError) as error:
        raise UserError(
            f"Another worker has stopped: {error.message[-400:]}\nStart them all again to resume."
        ) from None
    except tf.errors.OpError:
        if raised:
            raise raised[0] from None
        raise
    finally:
        _raised_in_graphs.reset(token)


# SEAM Checks on values inside a graph, whose failure reaches the user as a plain error.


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
