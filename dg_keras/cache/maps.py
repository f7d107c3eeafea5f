"""Cached maps in place of images: whole or in tiles for predicting, and as training batches."""

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import tensorflow as tf

from dg_keras.backend.failures import call_python
from dg_keras.data.dataset import Example, images_of
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import Facts, checked_images
from dg_keras.data.io.images import Source
from dg_keras.pipeline.inference_batches import (
    MOST_THREADS,
    image_batches,
    raising_errors,
    whole_images,
)
from dg_keras.pipeline.preprocessing import Fit, Tiling
from dg_keras.pipeline.stores import Arrays, MapCache
from dg_keras.pipeline.training_batches import POINT_SIDE, Loader
from dg_keras.pipeline.views import Views, digest_of, view_name
from dg_keras.tensors import Batch, Tensor

BOX_FILE_HEADERS = 600  # Bytes.


class ImageMaps:
    """The maps of images as `predict` sees them: those of `examples`, or any given as bytes."""

    def __init__(
        self,
        cache: MapCache,
        examples: Sequence[Example],
        facts: Facts,
        fit: Fit,
        size: int,
        tiling: Tiling | None,
    ) -> None:
        self.cache, self.fit, self.size, self.tiling = cache, fit, size, tiling
        self._known: dict[Source, tuple[Source, str, tuple[int, int]]] = {}
        sources = zip(examples, images_of(examples), checked_images(examples, facts), strict=True)
        for example, plain, checked in sources:
            known = checked, facts[example].pixels_key, facts[example].size or (1, 1)
            self._known[plain] = self._known[checked] = known
        self._frames = functools.cache(self._frames_of)

    def __contains__(self, source: Source) -> bool:
        return source in self._known

    def shape(self, source: Source) -> tuple[int, int]:
        """Give the upright image's (height, width)."""
        width, height = self._about(source)[2]
        return height, width

    def names(self, source: Source) -> list[str]:
        """Name an image's maps. A whole image's name is also that of its unaugmented view."""
        key = self._about(source)[1]
        if not self.tiling:
            return [view_name(key, self.fit.__name__)]
        frames = self._frames(self.shape(source))
        return [view_name(key, ("tile", self.tiling.span, frame)) for frame in frames]

    def of(self, source: Source) -> Iterator[Arrays]:
        """Yield an image's maps, in the order of `names`. It is read only if one is not cached."""
        checked = [self._about(source)[0]]
        whole = functools.cache(lambda: next(raising_errors(whole_images(checked))))

        def pixels(at: int) -> Tensor:
            if self.tiling:
                return self.tiling.canvas(whole(), self._frames(self.shape(source))[at])
            ((fitted, _),) = image_batches(checked, self.fit, self.size, 1)
            return tf.constant(fitted[0])

        for at, name in enumerate(self.names(source)):
            yield self.cache.maps(name, functools.partial(pixels, at))

    def batches(self, sources: Iterable[Source], size: int) -> Iterator[Arrays]:
        coming = (maps for source in sources for maps in self.of(source))
        while group := list(islice(coming, size)):
            yield {key: np.stack([maps[key] for maps in group]) for key in group[0]}

    def _about(self, source: Source) -> tuple[Source, str, tuple[int, int]]:
        """Give an image's checked source, the digest of its pixels, and its (width, height)."""
        if source in self._known:
            return self._known[source]
        encoded = images.read_bytes(source)
        return encoded, hashlib.sha256(encoded).hexdigest(), images.upright_size(encoded)

    def _frames_of(self, shape: tuple[int, int]) -> list[list[int]]:
        assert self.tiling
        return self.tiling.windows(tf.constant(shape)).numpy().reshape(-1, 4).tolist()


class MapLoader:
    """A `Loader` of cached maps, which calls `load` only for a view that the cache lacks.

    Args:
        recipe: all that decides a view's pixels, but for the image.
        sees_boxes: whether an augmentation is given the boxes, and so may paint by them. Otherwise
            boxes are cached apart from the maps, so that corrected labels cost no maps.
        plain: if a view may escape every augmentation, the recipe without them. Such a view then
            shares its maps with the image as it is scored.
        point_side: that of the squares which `load` gives for points.
    """

    # This loader runs graphs inside a graph, so it must not occupy the threads that they need.
    own_threads = min(MOST_THREADS, os.cpu_count() or 1)

    def __init__(
        self,
        load: Loader,
        views: Views,
        recipe: object,
        classes: Sequence[str],
        cache: MapCache,
        sees_boxes: bool = False,
        plain: object = None,
        point_side: float = POINT_SIDE,
    ) -> None:
        self.views, self.recipe, self.cache, self.sees_boxes = views, recipe, cache, sees_boxes
        self.plain, self._classes, self._point_side = plain, classes, point_side
        self._ids = {name: at for at, name in enumerate(classes)}
        self._load = views.compiled(load)
        labels = tf.nest.map_structure(
            lambda rows: tf.TensorSpec((None, *rows.shape[1:]), rows.dtype),
            self._load.structured_outputs["labels"],
        )
        self.specs = {"inputs": cache.specs, "labels": labels}

    def __call__(self, positions: Tensor, seeds: Tensor) -> Batch:
        specs = tf.nest.flatten(self.specs)
        numbers = self.views.drawn(positions, seeds)
        parts = call_python(self._batch, [numbers], [spec.dtype for spec in specs])
        shaped = [tf.ensure_shape(p, spec.shape) for p, spec in zip(parts, specs, strict=True)]
        return tf.nest.pack_sequence_as(self.specs, shaped)

    def name(self, number: int) -> str:
        if self.plain and (shared := self.views.plain_name(number, self.plain)):
            return shared
        name, labels = self.views.name(number, self.recipe), self.specs["labels"]
        if not self.sees_boxes or not isinstance(labels, dict):
            return name
        # The augmentation sees the unused slots too.
        return digest_of(self._with_boxes(name, number), labels["mask"].shape[1])

    def box_file(self, number: int) -> dict[str, int]:
        """Give the name of the file of a view's boxes, if it has one, with its greatest size."""
        labels = self.specs["labels"]
        if not isinstance(labels, dict):
            return {}
        each = 4 * (4 + max(map(len, self._classes)))
        size = BOX_FILE_HEADERS + labels["mask"].shape[1] * each
        return {self._with_boxes(self.name(number), number): size}

    def example(self, number: int, buffers: Arrays | None = None) -> Batch:
        loaded = functools.cache(lambda: self._load(tf.constant([number], tf.int64)))
        name = self.name(number)
        maps = self.cache.maps(name, lambda: loaded()["inputs"][0], buffers)
        if not isinstance(self.specs["labels"], dict):
            label = self.views.examples[number // self.views.count].label
            return {"inputs": maps, "labels": self._ids[str(label)]}
        name = self._with_boxes(name, number)
        found = self.cache.read(name)
        if not found or found.keys() != {"boxes", "classes"}:
            # What depends on the fold is not stored: the number of slots, and the classes' ids.
            labels = {key: rows[0].numpy() for key, rows in loaded()["labels"].items()}
            classes = [self._classes[at] for at in labels["classes"][labels["mask"]]]
            found = {"boxes": labels["boxes"][labels["mask"]], "classes": np.array(classes, str)}
            self.cache.write(name, found)
        return {"inputs": maps, "labels": self._padded(found)}

    def _batch(self, numbers: np.ndarray) -> list[np.ndarray]:
        batch = tf.nest.map_structure(
            lambda spec: np.empty((len(numbers), *spec.shape[1:]), spec.dtype.as_numpy_dtype),
            self.specs,
        )
        parts = tf.nest.flatten(batch)
        for row, number in enumerate(numbers.tolist()):
            example = self.example(number, {key: x[row] for key, x in batch["inputs"].items()})
            for part, values in zip(parts, tf.nest.flatten(example), strict=True):
                part[row] = values  # It costs nothing for a map that is already in its place.
        return parts

    def _with_boxes(self, name: str, number: int) -> str:
        example = self.views.examples[number // self.views.count]
        return digest_of(name, example.as_boxes(self._point_side).tolist(), example.box_labels)

    def _padded(self, visible: Arrays) -> Arrays:
        slots, used = self.specs["labels"]["mask"].shape[1], len(visible["boxes"])
        ids = np.array([self._ids[name] for name in visible["classes"].tolist()], np.int32)
        return {
            "boxes": np.pad(visible["boxes"], [(0, slots - used), (0, 0)]),
            "classes": np.pad(ids, (0, slots - used)),
            "mask": np.arange(slots) < used,
        }
