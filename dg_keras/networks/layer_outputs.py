"""Seeing what some of a network's layers give, during a pass that is made for another purpose."""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from dg_keras.tensors import Tensor

# Each replica is traced in its own thread, and they take turns in the middle of a pass.
_this_thread = threading.local()


@contextmanager
def recorded_outputs(layers: Sequence[keras.Layer]) -> Iterator[list[Tensor]]:
    """A list that gains the first output of each call of one of `layers`."""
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


def _recording(call: Any, layer: int) -> Any:
    @functools.wraps(call)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        found = call(*args, **kwargs)
        for wanted, outputs in getattr(_this_thread, "listeners", ()):
            if layer in wanted:
                outputs.append(keras.tree.flatten(found)[0])
        return found

    recorded.records = True  # type: ignore[attr-defined]
    return recorded
