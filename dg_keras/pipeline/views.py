"""A fixed number of augmented views of each image, decided by its content alone."""

import hashlib
import itertools
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import tensorflow as tf

from dg_keras import randomness
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.pipeline.augmentation import SITE_CHANGES, tossed
from dg_keras.pipeline.training_batches import Loader
from dg_keras.tensors import Tensor

VERSION = 1
"""The version in views' names. Raise it with any change to what augmentation makes of a seed."""
FLIPS = ("flip", "vertical_flip")
CANDIDATES = 256


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def view_name(pixels_key: str, recipe: object, crop: int = 0, view: int = 0) -> str:
    """Name a view in the cache. `recipe` is all else that decides its pixels."""
    return digest_of(pixels_key, recipe, crop, view)


def spread(plain: np.ndarray, of_views: np.ndarray, factor: float) -> np.ndarray:
    """Put each image's features before its views', and move all `factor` times as far apart.

    A head then keeps clear of whatever the views change, as it would under far stronger ones.
    """
    rows = np.hstack([plain[:, None], of_views.reshape(len(plain), -1, plain.shape[1])])
    means = rows.mean(axis=1, keepdims=True)
    return (means + factor * (rows - means)).reshape(-1, plain.shape[1])


class Views:
    """Numbers `count` views of each example, or of each tile if an example is listed for each.

    With `SITE_CHANGES`, the first of several views takes none of them and no flip, and every other
    view takes them all.
    """

    def __init__(
        self, examples: Sequence[Example], facts: Facts, count: int, kinds: Collection[str]
    ) -> None:
        self.examples, self.count = examples, count
        self._keys = [facts[example].pixels_key for example in examples]
        self._flips = [kind for kind in FLIPS if kind in kinds]
        self._changes_site = any(kind in kinds for kind in SITE_CHANGES)
        counters: dict[Example, Iterator[int]] = defaultdict(itertools.count)
        self._crops = [next(counters[example]) for example in examples]
        contents = np.array([zlib.crc32(key.encode()) for key in self._keys], np.int64)
        self._starts = np.array(randomness.derive(contents, np.array(self._crops)), np.int64)
        self._first_flips = self._starts
        if self._changes_site and count > 1:
            self._first_flips = np.zeros_like(self._starts)

    def __len__(self) -> int:
        return len(self.examples) * self.count

    def name(self, number: int, recipe: object) -> str:
        """Name a view in the cache. Views are numbered example by example."""
        position, view = divmod(number, self.count)
        if self._changes_site and self.count == 1:
            view = -1  # It is not the plain view that would come first among several.
        return view_name(self._keys[position], recipe, self._crops[position], view)

    def plain_name(self, number: int, recipe: object) -> str | None:
        """Name the unaugmented image of a view, unless the view is flipped or has site changes."""
        position, view = divmod(number, self.count)
        is_flipped = (int(self._first_flips[position]) + view) % 2 ** len(self._flips)
        if is_flipped or (self._changes_site and (view or self.count == 1)):
            return None
        return view_name(self._keys[position], recipe)

    def drawn(self, positions: Tensor, seeds: Tensor) -> Tensor:
        """Draw the number of the view that each example shows under its seed in a run."""
        lots = tf.cast(randomness.derive(seeds, zlib.crc32(b"view")), tf.int64)
        return tf.cast(positions, tf.int64) * self.count + lots % self.count

    def placed(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Find the positions and seeds for which a loader gives these views.

        Seeds are picked so that an image's views take the flips in turn: left to chance, half of
        all pairs would be the same view twice.
        """
        positions, views = numbers // self.count, (numbers % self.count)[:, None]
        starts = tf.gather(self._starts, positions)[:, None]
        seeds = randomness.derive(starts, views, tf.range(CANDIDATES))
        turns = tf.gather(self._first_flips, positions)[:, None] + views
        wanted = {kind: turns // 2**bit % 2 == 1 for bit, kind in enumerate(self._flips)}
        if self._changes_site:
            wanted["site"] = (views > 0) | (self.count == 1)
        misfits = tf.zeros(tf.shape(seeds), tf.int32)
        for kind, is_wanted in wanted.items():
            is_taken = tf.reshape(tossed(tf.reshape(seeds, (-1,)), kind), tf.shape(seeds))
            misfits += tf.cast(is_taken != is_wanted, tf.int32)
        first = tf.argmin(misfits * CANDIDATES + tf.range(CANDIDATES), axis=1)
        chosen = tf.gather(tf.cast(seeds, tf.int64), first, batch_dims=1)
        return positions, tf.cast(chosen, tf.uint32)

    def limiting(self, load: Loader) -> Loader:
        return lambda positions, seeds: load(*self.placed(self.drawn(positions, seeds)))

    def compiled(self, load: Loader) -> tf.types.experimental.ConcreteFunction:
        """Trace a function from views' numbers to their batch."""
        function = tf.function(lambda numbers: load(*self.placed(numbers)), autograph=False)
        return function.get_concrete_function(tf.TensorSpec((None,), tf.int64))
