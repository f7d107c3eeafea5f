"""Decode images in their given order, a little ahead of their use, for everything but training.

Threads, not tf.data: that would build a new pipeline at each validation, and lose a broken
image's name.
"""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import TypeVar

import numpy as np
import tensorflow as tf

from dg_keras.data.io import images
from dg_keras.data.io.images import Source
from dg_keras.errors import UserError
from dg_keras.pipeline.decoding import decode
from dg_keras.pipeline.preprocessing import Fit, preprocess
from dg_keras.tensors import Tensor

MOST_THREADS = 8
Item = TypeVar("Item")


def image_batches(
    sources: Sequence[Source], fit: Fit, size: int, batch_size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of `preprocess`'s two results. A broken image's error names it."""
    for group in preprocessed_groups(sources, fit, size, batch_size):
        yield stacked(raising_errors(group))


def preprocessed_groups(
    sources: Sequence[Source], fit: Fit, size: int, count: int
) -> Iterator[list[tuple[Tensor, Tensor] | UserError]]:
    """Yield `preprocess`'s results, `count` at a time, with an error for each broken image."""
    coming = _decoded(_compiled(fit, size), sources, count)
    while group := list(islice(coming, count)):
        yield group


def whole_images(sources: Sequence[Source]) -> Iterator[Tensor | UserError]:
    """Yield each image's uint8 pixels, or an error if it is broken."""
    return _decoded(decode.get_concrete_function(), sources, 1)


def stacked(pairs: Iterable[tuple[Tensor, Tensor]]) -> tuple[np.ndarray, np.ndarray]:
    pixels, originals = zip(*pairs, strict=True)
    return np.stack(pixels), np.stack(originals)


def raising_errors(attempts: Iterable[Item | UserError]) -> Iterator[Item]:
    for attempt in attempts:
        if isinstance(attempt, UserError):
            raise attempt
        yield attempt


def ahead(
    read: Callable[[Source], Item], sources: Sequence[Source], count: int
) -> Iterator[Item | UserError]:
    """Yield what `read` gives for each source, or its error. Threads keep `count` in advance."""

    def attempt(source: Source) -> Item | UserError:
        try:
            return read(source)
        except UserError as error:
            return UserError(str(error))  # Without the traceback, which holds the file's bytes.

    with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1, count)) as pool:
        coming: deque[Future[Item | UserError]] = deque()
        for source in sources:
            coming.append(pool.submit(attempt, source))
            if len(coming) > count:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


def _decoded(
    convert: Callable[[Tensor], Item], sources: Sequence[Source], count: int
) -> Iterator[Item | UserError]:
    def read(source: Source) -> Item:
        images.upright_size(source)  # Refuses what is too large before anything decodes it.
        with suppress(tf.errors.InvalidArgumentError):
            return convert(tf.constant(images.read_bytes(source)))
        images.verify(source)  # Pillow says more clearly what is wrong, if it objects too.
        raise UserError(f"TensorFlow cannot decode the image {images.name_of(source)}.")

    return ahead(read, sources, count)


@functools.cache
def _compiled(fit: Fit, size: int) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    function = tf.function(lambda encoded: preprocess(encoded, fit, size), autograph=False)
    return function.get_concrete_function(tf.TensorSpec((), tf.string))
