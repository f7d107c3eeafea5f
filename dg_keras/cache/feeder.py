"""Feeding a run's network: with images, fixed views of them, or what its frozen part gives.

A wholly frozen classifier is fed cached features. A network with frozen leading stages may be fed
their cached maps. Training, combining and adapting all use the one `Feeder`, so they share entries.

An entry is found by the image's content, the frozen weights, the image size and the version of the
preprocessing; a view also by its number and the augmentations. No seed, fold or method is part of
the key. Maps that are not on disk are computed when they are needed, to the same bits.
"""

import logging
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.algorithms import Algorithm
from dg_keras.cache.features import FrozenBackbone, inputs_of
from dg_keras.cache.maps import ImageMaps, MapLoader
from dg_keras.config import user_code
from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts, checked_images
from dg_keras.errors import UserError
from dg_keras.files import in_words
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.engine import Engine
from dg_keras.pipeline import views
from dg_keras.pipeline.stores import MapCache
from dg_keras.pipeline.training_batches import (
    Inputs,
    Loader,
    digest_of_outputs,
    takes_boxes,
    with_own_augmentation,
)
from dg_keras.progress import progress_bar
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import task_named

log = logging.getLogger(__name__)
BYTES_LEFT_FREE = 10**9


class Feeder:
    """Gives a run's network its inputs, from the cache where the run has one.

    Args:
        facts: the size and digest of every image that will be fed.
        backbone: the frozen backbone of a network that takes its features.
        own_augmentations: the user's functions that `config.augment` names. Without them, only
            the built-in augmentations apply, since a stored run's code may be gone.
    """

    def __init__(
        self,
        config: Config,
        recorded: Recorded,
        facts: Facts,
        backbone: FrozenBackbone | None,
        own_augmentations: Sequence[Callable[..., Any]] = (),
    ) -> None:
        self.config, self.recorded, self.facts, self.backbone = config, recorded, facts, backbone
        self.own_augmentations = own_augmentations
        self.augment = [name for name in config.augment if not user_code.is_users(name)]
        self.maps: ImageMaps | None = None
        self._feature_width: int | None = None

    def attach(self, predictor: Any) -> None:
        """Have a `Predictor` and this feeder's loaders read cached maps, if the run has them."""
        self._feature_width = predictor.feature_width
        prefix = predictor.network.prefix_of if self.recorded.caches_prefix else None
        if prefix:
            size = predictor.image_size
            cache = MapCache(prefix, size, Engine.named(self.recorded.engine))
            sound = [example for example, facts in self.facts.items() if not facts.error]
            self.maps = ImageMaps(cache, sound, self.facts, predictor.fit, size, predictor.tiling)
            predictor.read_from(self.maps)

    def inputs(self, examples: Sequence[Example]) -> Inputs:
        """Give what a predictor takes for these examples: their features, or else their images."""
        width = self._feature_width
        for row in (example.source for example in examples):
            if width and isinstance(row, np.ndarray) and len(row) != width:
                raise UserError(f"This run's model takes {width} features, not {len(row)}.")
        return inputs_of(examples, self.facts, self.backbone)

    def training_inputs(self, train: Sequence[Example]) -> Inputs:
        """Give the `inputs` of training, in which a frozen backbone has a row for each view."""
        if not (self.backbone and self.config.views):
            return self.inputs(train)
        recipe = self._augmentation_recipe(train)
        return self.backbone.view_features(self._views(train), recipe, self._augmented(train))

    def training_loader(self, train: Sequence[Example], inputs: Inputs) -> Loader:
        """Load training batches, given the `training_inputs`."""
        if self.maps:
            return self._training_maps(self.maps, train)
        if not isinstance(inputs, np.ndarray):
            return self.training_images(train)
        if not self.config.views:
            return self._loader(train, inputs)
        own = self._views(train)
        load = self._loader([example for example in train for _ in range(own.count)], inputs)
        return lambda positions, seeds: load(own.drawn(positions, seeds), seeds)

    def training_images(self, train: Sequence[Example]) -> Loader:
        """Load training batches as the network's first layer would get them."""
        load = self._augmented(train)
        return self._views(train).limiting(load) if self.config.views else load

    def scoring_loader(self, examples: Sequence[Example], inputs: Inputs) -> Loader:
        """Load batches without augmentation, given the examples' `inputs`."""
        load = self._loader(examples, inputs)
        if not self.maps:
            return load
        one_each = views.Views(examples, self.facts, 1, ())
        recipe = _plain_recipe(self.maps)
        return MapLoader(load, one_each, recipe, self.recorded.classes, self.maps.cache)

    def tuning_loader(self, examples: Sequence[Example]) -> Loader:
        """Load batches for fine-tuning a finished run. New maps are kept if there is room."""
        if not self.maps:
            return self._augmented(examples)
        load = self._training_maps(self.maps, examples)
        size = 2 * len(load.views) * load.cache.bytes_each
        if not self._lack_of_room(load.cache, whole=size, new=size):
            self._begin_writing(load.cache)
        return load

    def fill(self, load: Loader, scored: Iterable[Any], draws: int) -> None:
        """Say how large a run's maps are and, if there is room, compute those that are absent.

        Args:
            load: the `training_loader`.
            scored: the images that the run will validate and test on.
            draws: the number of examples that training will draw.
        """
        if not (self.maps and isinstance(load, MapLoader)):
            return
        maps, cache = self.maps, load.cache
        view_of = {load.name(number): number for number in range(len(load.views))}
        image_of = {name: source for source in scored for name in maps.names(source)}
        names = view_of.keys() | image_of
        absent = [name for name in names if not cache.has(name)]
        whole, new = len(names) * cache.bytes_each, len(absent) * cache.bytes_each
        size = f"The frozen stages' maps take {in_words(whole)}"
        obstacle = self._lack_of_room(cache, whole, new)
        if not absent:
            log.info("%s, and are all in %s.", size, cache.folder)
        elif obstacle:
            message = "Warning: %s, but %s. So they are computed when needed, which is much slower."
            log.warning(message, size, obstacle)
        else:
            log.info("%s, of which %s will be written to %s.", size, in_words(new), cache.folder)
        if obstacle:
            return

        self._begin_writing(cache)
        if draws < len(view_of):  # So short a run computes each view as it meets it.
            absent = [name for name in absent if name in image_of]
        random.Random().shuffle(absent)  # So that processes which start together share it out.
        for name in progress_bar("Computing maps", "view", absent, disable=not absent):
            if not cache.writes or cache.has(name):
                continue
            if name in image_of:
                deque(maps.of(image_of[name]), maxlen=0)
            else:
                load.example(view_of[name])

    def _lack_of_room(self, cache: MapCache, whole: int, new: int) -> str | None:
        if whole > self.config.cache_gb * 1e9:
            return f"cache_gb is {self.config.cache_gb:g}"
        if new and new > cache.free_bytes() - BYTES_LEFT_FREE:
            return f"the cache's disk has {in_words(cache.free_bytes())} free"
        return None

    def _begin_writing(self, cache: MapCache) -> None:
        backbone, freeze = Path(self.config.backbone).name, self.config.freeze
        cache.begin_writing(f"{backbone}, freeze {freeze}, {self.config.image_size} px\n")

    def _training_maps(self, maps: ImageMaps, train: Sequence[Example]) -> MapLoader:
        recipe = plain = _plain_recipe(maps)
        if self.augment or self.own_augmentations:
            recipe = (_framing(maps), self._augmentation_recipe(train))
        only_flips = set(self.augment) <= set(views.FLIPS) and not self.own_augmentations
        return MapLoader(
            self._augmented(train),
            self._views(train),
            recipe,
            self.recorded.classes,
            maps.cache,
            sees_boxes=any(map(takes_boxes, self.own_augmentations)),
            plain=plain if only_flips and not maps.tiling else None,
        )

    def _augmentation_recipe(self, train: Sequence[Example]) -> str:
        """Digest all that decides how an image is augmented. Cached views are named by it."""
        own = None
        if self.own_augmentations:
            has_boxes = any(example.boxes is not None for example in train)
            size = int(self.config.image_size)
            outputs = digest_of_outputs(self.own_augmentations, size, has_boxes)
            own = self.recorded.checksums["augment"], outputs
        return views.digest_of(views.VERSION, sorted(set(self.augment)), own)

    def _views(self, train: Sequence[Example]) -> views.Views:
        return views.Views(train, self.facts, self.config.views or 1, self.augment)

    def _augmented(self, train: Sequence[Example]) -> Loader:
        load = self._loader(train, checked_images(train, self.facts), self.augment)
        return with_own_augmentation(load, self.own_augmentations)

    def _loader(
        self, examples: Sequence[Example], inputs: Inputs, augment: Sequence[str] = ()
    ) -> Loader:
        models, classes = task_named(self.recorded.task).models, self.recorded.classes
        return models.loader(self.config, examples, inputs, classes, self.facts, augment)


def _framing(maps: ImageMaps) -> object:
    return ("crop", maps.tiling.span) if maps.tiling else maps.fit.__name__


def _plain_recipe(maps: ImageMaps) -> object:
    """Give all that decides the map of an image without augmentation, but for the network."""
    return (_framing(maps), views.VERSION) if maps.tiling else _framing(maps)


def caches_prefix(config: Config, algorithm: type[Algorithm], folder: RunFolder) -> bool:
    """Decide whether a network that takes images trains on its frozen stages' cached maps.

    `cache_prefix=auto` caches only where that changes nothing but rounding.
    """
    if config.cache_prefix is False or config.freeze in ("none", 0):
        return False
    is_endless = (config.augment or config.tile) and not config.views
    if is_endless and config.cache_prefix is True:
        raise UserError(
            "Endless augmentation and random crops cannot be cached. Give each image a fixed "
            "number of views, as with --set views=4, or leave out cache_prefix."
        )
    if is_endless:
        return False
    if config.cache_prefix is True:
        return True
    # A user's class may need pixels, unless that very class says otherwise.
    may_need_pixels = algorithm.reads_inputs or "algo" in config.user_code
    if vars(algorithm).get("reads_inputs", may_need_pixels):
        if config.views:
            log.warning(
                "Warning: the frozen stages are not cached, which is slow, since %s may need "
                "pixels. --set cache_prefix=true gives it their maps instead.",
                config.algo_name,
            )
        return False
    if folder.has_begun and not folder.nan_note.exists():
        return folder.read_config()[1].caches_prefix  # A run that began on images stays on them.
    return True


def engine_name(config: Config, folder: RunFolder, caches: bool) -> str | None:
    """Choose what computes a run's cache. It keeps its first, since each rounds in its own way."""
    if folder.has_begun and not folder.nan_note.exists():
        stored, recorded = folder.read_config()
        if stored.frozen_precision == config.frozen_precision:
            return recorded.engine
    if caches and not config.detector_weights and backbone_spec(config.backbone).takes_engine:
        engine = Engine.nearest(config.frozen_precision)
        return engine.name if engine else None
    if config.frozen_precision != "float32":
        log.warning("Warning: frozen_precision is not used: it is for cached DINOv2 and SigLIP.")
    return None
