"""A frozen backbone as a function from images to cached features."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from dg_keras.backend.devices import dtype_policy, exact_float32, prepare_gpus
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.units import Once, Workers
from dg_keras.backend.worker import UnfitWorker
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts, checked_images
from dg_keras.data.io.images import Source, picture, some_files
from dg_keras.files import cache_dir
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.backbones.joined import joined_layer, joined_rows
from dg_keras.pipeline import preprocessing
from dg_keras.pipeline.inference_batches import image_batches
from dg_keras.pipeline.stores import FeatureCache
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.pipeline.views import Views
from dg_keras.tensors import Tensor

BATCH_SIZE = 8
DECODING_THREADS = 4
UNIT_ROWS = 64


class FrozenBackbone:
    """A pretrained backbone that does not train, and whose features are cached on disk.

    It computes in float32, as the SavedModel does, unless its `engine` has another precision.

    Args:
        loaded: keeps the rows that have been read, for other runs in this process.
        workers: compute the rows that the cache lacks. This process alone reads and writes it.
    """

    def __init__(
        self,
        name: str,
        image_size: int,
        loaded: dict[str, dict[str, np.ndarray]] | None = None,
        engine: Engine | None = None,
        workers: Workers | None = None,
    ) -> None:
        self.name, self.workers = name, workers or Workers()
        self._encoders: dict[Engine | None, Callable[[Tensor], Tensor]] = {}
        self.spec, self.image_size = backbone_spec(name), image_size
        self.loaded = {} if loaded is None else loaded
        self.engine = engine if self.spec.takes_engine else None
        self.shards: set[Path] = set()  # The cache's files that have been read or written.
        self.has_written = False
        # Joined backbones keep their features apart, so that other runs can share them.
        self._parts = [FrozenBackbone(part, image_size, engine=engine) for part in self.spec.parts]

    @cached_property
    def layer(self) -> keras.Layer:
        """The network itself. It is built on first use, since cached features need none."""
        freeze: Literal["all", "none"] = "all" if self.spec.takes_engine else "none"
        with dtype_policy("float32"):
            if self._parts:
                return joined_layer([part.layer for part in self._parts], self.image_size)
            return self.spec.create(self.image_size, freeze=freeze, checked=False)

    def use_engine(self, engine: Engine) -> None:
        """Compute all later features with another engine, from the same weights."""
        for backbone in (self, *self._parts):
            backbone.engine = engine

    def features(self, sources: Sequence[Source], digests: Sequence[str]) -> np.ndarray:
        """Give a row for each image, from the cache if it has the image's digest."""
        if self._parts:
            return self._joined(lambda part: part.features(sources, digests))

        def rows(missing: list[int]) -> Iterator[np.ndarray]:
            wanted = [sources[at] for at in missing]
            return self._in_units(_image_rows, wanted, some_files(wanted))

        return self._cached(digests, rows)

    def absent(self, digests: Sequence[str]) -> set[str]:
        """Give the digests whose `features` would have to be computed."""
        return set().union(*(part._cache().absent(digests) for part in self._parts or [self]))

    def view_features(
        self, views: Views, recipe: str, load: Once[Any], reads: Callable[[], Iterable[Any]]
    ) -> np.ndarray:
        """Give a row for each view. `load` gives `Views.compiled`, which `reads` those files."""
        if self._parts:
            return self._joined(lambda part: part.view_features(views, recipe, load, reads))

        def rows(missing: list[int]) -> Iterator[np.ndarray]:
            return self._in_units(partial(_view_rows, load), missing, reads())

        names = [views.name(number, recipe) for number in range(len(views))]
        return self._cached(names, rows, f"-views-{recipe[:12]}")

    def cache_entry(self, suffix: str = "") -> Path:
        key = f"{self.spec.checksum}-{self.image_size}px-v{preprocessing.VERSION}{suffix}"
        return cache_dir() / "features" / key

    def pixels_of(self, sources: Sequence[Source]) -> Iterator[np.ndarray]:
        """Preprocess a few readable images with Pillow, which spares compiling the decoder."""

        def pixels(source: Source) -> np.ndarray:
            return preprocessing.stretched(np.asarray(picture(source)), self.image_size).numpy()

        with ThreadPoolExecutor(DECODING_THREADS) as pool:
            yield from pool.map(pixels, sources)

    def _joined(self, rows_of: Callable[["FrozenBackbone"], np.ndarray]) -> np.ndarray:
        for part in self._parts:
            part.loaded, part.shards, part.workers = self.loaded, self.shards, self.workers
        rows = joined_rows([rows_of(part) for part in self._parts])
        self.has_written = any(part.has_written for part in self._parts)
        return rows

    def _cache(self, suffix: str = "") -> FeatureCache:
        entry = self.cache_entry(suffix)
        own, *also = self.engine.folders_in(entry) if self.engine else [entry]
        return FeatureCache(own, self.loaded.setdefault(str(own), {}), also, self.shards)

    def _cached(self, names: Sequence[str], rows: Callable, suffix: str = "") -> np.ndarray:
        cache = self._cache(suffix)
        features = cache.features(names, rows)
        self.has_written |= cache.has_grown
        return features

    def rows(self, sources: Sequence[Source]) -> Iterator[np.ndarray]:
        """Compute each image's features, without the cache."""
        batches = image_batches(sources, preprocessing.stretched, self.image_size, BATCH_SIZE)
        return self.encoded(pixels for pixels, _ in batches)

    def _in_units(self, work: Callable, items: list, reads: Iterable[Any]) -> Iterator[np.ndarray]:
        """Yield the rows that `work` gives for a backbone and some of the items."""
        engine = self.engine.name if self.engine else None
        facts = self.name, self.image_size, engine, self.spec.checksum
        backbone = Once(partial(_backbone_for_worker, *facts), lambda: self, repr(facts))
        units = (items[at : at + UNIT_ROWS] for at in range(0, len(items), UNIT_ROWS))
        found = self.workers.map(
            partial(_computed, work, backbone), units, reads=[self.name, *reads]
        )
        return chain.from_iterable(found)

    def encoded(self, batches: Iterable[Tensor]) -> Iterator[np.ndarray]:
        """Compute the features of batches of pixels."""
        layer = self.layer  # Built before the graph is traced.

        def features(pixels: Tensor) -> Tensor:
            return tf.cast(layer(pixels, training=False), tf.float32)

        if self.engine not in self._encoders:
            function = self.engine.applied(features) if self.engine else features
            self._encoders[self.engine] = tf.function(function, autograph=False)
        encode = self._encoders[self.engine]
        for pixels in batches:
            # Rounding depends on a batch's size; a cached row must depend on its image alone.
            full = tf.pad(pixels, [[0, BATCH_SIZE - len(pixels)], [0, 0], [0, 0], [0, 0]])
            yield from encode(full).numpy()[: len(pixels)]


def _computed(work: Callable, backbone: Once[FrozenBackbone], items: list) -> list[np.ndarray]:
    with explained_failures(), exact_float32():
        return list(work(backbone(), items))


def _image_rows(backbone: FrozenBackbone, sources: list[Source]) -> Iterator[np.ndarray]:
    return backbone.rows(sources)


def _view_rows(load: Once[Any], backbone: FrozenBackbone, numbers: list) -> Iterator[np.ndarray]:
    groups = np.split(np.array(numbers, np.int64), range(BATCH_SIZE, len(numbers), BATCH_SIZE))
    return backbone.encoded(load()(tf.constant(group))["inputs"] for group in groups)


def _backbone_for_worker(
    name: str, size: int, engine: str | None, checksum: str | None
) -> FrozenBackbone:
    backbone = FrozenBackbone(name, size, engine=engine_for_worker(engine))
    if backbone.spec.checksum != checksum:
        raise UnfitWorker(f"has other weights for {name} than this machine has.")
    return backbone


def engine_for_worker(name: str | None) -> Engine | None:
    """Give the engine that the caller chose, and refuse to round in another way than it does."""
    prepare_gpus()
    if name and not (chosen := Engine.exactly(name)).has_precision_here:
        raise UnfitWorker(
            f"cannot compute the frozen backbone in {chosen.precision}, as this machine would. Use "
            "workers like this machine, or a new run with --set frozen_precision=float32."
        )
    return Engine.named(name)


def inputs_of(examples: Sequence[Example], facts: Facts, backbone: FrozenBackbone | None) -> Inputs:
    """Give what a network takes: ready-made features, a frozen backbone's, or the images."""
    if isinstance(examples[0].source, np.ndarray):
        return np.array([example.source for example in examples])
    images = checked_images(examples, facts)
    if backbone is None:
        return images
    return backbone.features(images, [facts[example].pixels_key for example in examples])
