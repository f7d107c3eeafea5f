"""Turn failures inside TensorFlow's graphs into errors that a user can act on."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from dg_keras.errors import UserError
from dg_keras.tensors import Tensor

_START, _END = "<dg_keras>", "</dg_keras>"
_raised_in_graphs: ContextVar[list[UserError]] = ContextVar("raised_in_graphs")


@contextmanager
def explained_failures() -> Iterator[None]:
    """Raise a `UserError` if memory, the disk, another worker or `call_python` fails here."""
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


def call_python(function: Callable[..., Any], inputs: Sequence[Tensor], kinds: Any) -> Tensor:
    """Call `tf.numpy_function`, and keep any `UserError` for the `explained_failures` around it."""
    raised = _raised_in_graphs.get([])

    def keeping_errors(*values: Any) -> Any:
        try:
            return function(*values)
        except UserError as error:
            raised.append(error)
            raise

    return tf.numpy_function(keeping_errors, inputs, kinds)


def require_none(faulty: Tensor, values: Tensor, message: str) -> tf.Operation | None:
    """Stop if any of `values` is `faulty`. The highest such one takes the place of `{}`."""
    before, _, after = message.partition("{}")
    if tf.executing_eagerly():
        if tf.reduce_any(faulty):
            raise UserError(f"{before}{tf.boolean_mask(values, faulty).numpy().max():g}{after}")
        return None
    highest = tf.reduce_max(tf.where(faulty, values, values.dtype.min))
    words = [f"{_START}{before}", highest, f"{after}{_END}"]
    # Not `tf.Assert`, which costs a conditional.
    return tf.raw_ops.Assert(condition=~tf.reduce_any(faulty), data=words)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the message of a graph's failed `require_none` as a `UserError`."""
    try:
        yield
    except tf.errors.OpError as error:
        if found := re.search(rf"{_START}(.*?)\] \[(\S*)\] \[(.*?){_END}", error.message):
            raise UserError("".join(found.groups())) from None
        raise


def require_classes(faulty: Tensor, labels: Tensor, count: int) -> tf.Operation | None:
    """Stop at any `faulty` label, as one that is not among a model's `count` classes."""
    message = f"A label is {{}}, but the model has {count} classes, from 0 to {count - 1}."
    return require_none(faulty, labels, message)
