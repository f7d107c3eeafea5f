"""What a run's network is fed: images, fixed views of them, or what its frozen part gives."""

import functools
import logging
import random
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras.cache.features import FrozenBackbone, inputs_of
from dg_keras.cache.maps import ImageMaps, MapLoader
from dg_keras.config import user_code
from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import checked_images
from dg_keras.files import in_words
from dg_keras.networks.backbones.engine import Engine
from dg_keras.pipeline import views
from dg_keras.pipeline.own_augmentation import digest_of_outputs, takes_boxes, with_own_augmentation
from dg_keras.pipeline.stores import MapCache
from dg_keras.pipeline.training_batches import Inputs, Loader
from dg_keras.predict.predictor import Predictor
from dg_keras.progress import progress_bar
from dg_keras.tensors import Batch
from dg_keras.training.plan import Plan

log = logging.getLogger(__name__)
BYTES_LEFT_FREE = 10**9


class Feeder:
    def __init__(self, plan: Plan, backbone: FrozenBackbone | None) -> None:
        self.plan, self.config, self.parts = plan, plan.config, plan.splits.parts
        self.cache: MapCache | None = None
        self._backbone = backbone
        self._map_loaders: dict[str, MapLoader] = {}
        self._augmentation = self._augmentation_recipe()
        self.inputs: dict[str, Inputs] = {}
        for name, examples in self.parts.items():
            if backbone and name == "train" and self.config.views:
                own = self._views(name)
                load = functools.partial(own.compiled, self._images(name))
                self.inputs[name] = backbone.view_features(own, self._augmentation, load)
            elif plan.devices.is_chief or name == "train":
                self.inputs[name] = inputs_of(examples, plan.facts, backbone)

    def cache_prefix_of(self, predictor: Predictor) -> None:
        """From here on, loaders give maps and `predictor` reads them, if the plan has it so."""
        if not self.plan.recorded.caches_prefix:
            return
        if not (prefix := predictor.network.prefix_of):
            log.info("This network takes only images, so its frozen stages are not cached.")
            return
        size, everything = self.plan.image_size, [e for p in self.parts.values() for e in p]
        self.cache = MapCache(prefix, size, Engine.named(self.plan.recorded.engine))
        self._image_maps = ImageMaps(
            self.cache, everything, self.plan.facts, predictor.fit, size, predictor.tiling
        )
        predictor.read_from(self._image_maps)

    def loader(self, split: str) -> Loader:
        if self.cache:
            return self._map_loader(split)
        if not self.plan.takes_features:
            return self.images(split)
        if split != "train" or not self.config.views:
            return self._plain(self.parts[split], self.inputs[split])
        own = self._views(split)
        load = self._plain([e for e in own.examples for _ in range(own.count)], self.inputs[split])
        return lambda positions, seeds: load(own.drawn(positions, seeds), seeds)

    def images(self, split: str) -> Loader:
        """As the network's first layer would get them."""
        load = self._images(split)
        return self._views(split).limiting(load) if split == "train" and self.config.views else load

    def samples(self) -> Callable[[list[int]], Batch]:
        """The training images at some positions, to be shown."""
        if (backbone := self._backbone) and not self.config.augment:
            sources = checked_images(self.parts["train"], self.plan.facts)
            return lambda at: {"inputs": list(backbone.pixels_of([sources[n] for n in at]))}
        signature = [tf.TensorSpec((None,), tf.int64), tf.TensorSpec((None,), tf.uint32)]
        # A concrete function, or TensorFlow takes a sweep's later runs for retracing, and warns.
        load = tf.function(self.images("train"), signature, autograph=False).get_concrete_function()
        return lambda at: load(np.array(at), np.array(at, np.uint32))

    def fill(self) -> None:
        """Say how large the maps are and, if there is room, compute those that are absent."""
        if not (cache := self.cache):
            return
        train, scored = self._training_work(), self._scoring_work()
        absent = {name for name in train.keys() | scored if not cache.has(name)}
        if not self._has_room(cache, len(train.keys() | scored), len(absent)):
            return
        cache.begin_writing(cache_note(self.config))
        # A run that is too short to meet every view computes each as it meets it.
        meets_all = self.plan.steps * self.config.batch_size >= len(train)
        work = [
            item for item in (scored | (train if meets_all else {})).items() if item[0] in absent
        ]
        random.Random().shuffle(work)  # So that processes which start together share it out.
        for name, compute in progress_bar("Computing maps", "view", work, disable=not work):
            if cache.writes and not cache.has(name):
                compute()

    def _has_room(self, cache: MapCache, count: int, absent: int) -> bool:
        whole, new = count * cache.bytes_each, absent * cache.bytes_each
        size = f"The frozen stages' maps take {in_words(whole)}"
        if not absent:
            log.info("%s, and are all in %s.", size, cache.folder)
            return whole <= self.config.cache_gb * 1e9
        if whole > self.config.cache_gb * 1e9:
            obstacle = f"cache_gb is {self.config.cache_gb:g}"
        elif new > (free := cache.free_bytes()) - BYTES_LEFT_FREE:
            obstacle = f"the cache's disk has {in_words(free)} free"
        else:
            log.info("%s, of which %s will be written to %s.", size, in_words(new), cache.folder)
            return True
        log.warning(
            "Warning: training will be much slower than on cached maps. %s, but %s, so they are "
            "computed when they are needed.",
            *(size, obstacle),
        )
        return False

    def _training_work(self) -> dict[str, Callable[[], Any]]:
        load = self._map_loader("train")
        return {load.name(at): functools.partial(load.example, at) for at in range(len(load.views))}

    def _scoring_work(self) -> dict[str, Callable[[], Any]]:
        maps = self._image_maps

        def compute(source: Any) -> None:
            for _ in maps.of(source):
                pass

        return {
            name: functools.partial(compute, source)
            for split in self.inputs.keys() - {"train"}
            for source in self.inputs[split]
            for name in maps.names(source)
        }

    def _map_loader(self, split: str) -> MapLoader:
        if split not in self._map_loaders:
            maps, training = self._image_maps, split == "train"
            recipe = map_recipe(
                maps, self._augmentation if training and self.config.augment else None
            )
            only_flips = not maps.tiling and set(self.config.augment) <= set(views.FLIPS)
            self._map_loaders[split] = MapLoader(
                *(self._images(split), self._views(split), recipe, self.plan.recorded.classes),
                maps.cache,
                sees_boxes=training and any(map(takes_boxes, self.plan.own_augmentations)),
                plain=map_recipe(maps, None) if only_flips else None,
            )
        return self._map_loaders[split]

    def _views(self, split: str) -> views.Views:
        count, kinds = (self.config.views, self.config.augment) if split == "train" else (1, ())
        return views.Views(self.parts[split], self.plan.facts, count or 1, kinds)

    def _images(self, split: str) -> Loader:
        examples, augment = self.parts[split], self.config.augment if split == "train" else ()
        load = self._plain(examples, checked_images(examples, self.plan.facts), augment)
        return with_own_augmentation(load, self.plan.own_augmentations if augment else ())

    def _plain(
        self, examples: list[Example], inputs: Inputs, augment: tuple[str, ...] = ()
    ) -> Loader:
        plan, classes = self.plan, self.plan.recorded.classes
        return plan.task.models.loader(self.config, examples, inputs, classes, plan.facts, augment)

    def _augmentation_recipe(self) -> str:
        plan, own = self.plan, None
        if self.config.views and plan.own_augmentations:
            has_boxes = any(example.boxes is not None for example in self.parts["train"])
            conduct = digest_of_outputs(plan.own_augmentations, plan.image_size, has_boxes)
            own = plan.recorded.checksums["augment"], conduct
        return recipe_of(self.config.augment, own)


def recipe_of(augment: Collection[str], own: object = None) -> str:
    """All that decides a view, but for the image. `own` stands for a user's augmentations."""
    built_in = sorted({name for name in augment if not user_code.is_users(name)})
    return views.digest_of(views.VERSION, built_in, own)


def map_recipe(maps: ImageMaps, augmentation: str | None) -> object:
    """All that decides a training batch's map, but for the image and the network."""
    recipe = ("crop", maps.tiling.span) if maps.tiling else maps.fit.__name__
    if augmentation:
        return recipe, augmentation
    return (recipe, views.VERSION) if maps.tiling else recipe


def cache_note(config: Config) -> str:
    return f"{Path(config.backbone).name}, freeze {config.freeze}, {config.image_size} px\n"
