"""Feeding a stored network as its run fed it, so that the run's cached maps and features serve."""

from collections.abc import Sequence

import numpy as np

from dg_keras.cache import feeder
from dg_keras.cache.features import inputs_of
from dg_keras.cache.maps import ImageMaps, MapLoader
from dg_keras.config import user_code
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.errors import UserError
from dg_keras.networks.backbones.engine import Engine
from dg_keras.pipeline.stores import MapCache
from dg_keras.pipeline.training_batches import Inputs, Loader
from dg_keras.pipeline.views import FLIPS, Views
from dg_keras.predict.model import load_predictor
from dg_keras.tasks import task_named
from dg_keras.training.earlier_run import EarlierRun


class StoredModel:
    """A copy of a run's model, which may be changed, and the `Supply` for it."""

    def __init__(self, run: EarlierRun, facts: Facts) -> None:
        """`facts` are those of every image that it will be fed."""
        self.config, self.facts, self.task = run.config, facts, task_named(run.recorded.task)
        self.recorded = run.recorded
        self.predictor, self.backbone = predictor, _ = load_predictor(run.folder)
        # A user's own augmentation may be gone, as their data may.
        self.augment = [name for name in run.config.augment if not user_code.is_users(name)]
        if run.recorded.caches_prefix and (prefix := predictor.network.prefix_of):
            size, sound = predictor.image_size, [e for e in facts if not facts[e].error]
            cache = MapCache(prefix, size, Engine.named(run.recorded.engine))
            predictor.read_from(
                ImageMaps(cache, sound, facts, predictor.fit, size, predictor.tiling)
            )

    def inputs(self, examples: Sequence[Example]) -> Inputs:
        width = self.predictor.feature_width
        for row in (example.source for example in examples):
            if isinstance(row, np.ndarray) and len(row) != width:
                raise UserError(f"This run's model takes {width} features, not {len(row)}.")
        return inputs_of(examples, self.facts, self.backbone)

    def epoch(self, examples: Sequence[Example]) -> tuple[list[Example], Loader]:
        config, classes = self.config, self.predictor.classes
        epoch = self.task.epoch(config, list(examples), self.facts)
        inputs = self.inputs(epoch)
        load = self.task.models.loader(config, epoch, inputs, classes, self.facts, self.augment)
        if not (maps := self.predictor.maps):
            return epoch, load
        views = Views(epoch, self.facts, config.views or 1, self.augment)
        self._cache_if_room(maps.cache, 2 * len(views))
        recipe = feeder.map_recipe(maps, feeder.recipe_of(self.augment) if self.augment else None)
        only_flips = not maps.tiling and set(self.augment) <= set(FLIPS)
        plain = feeder.map_recipe(maps, None) if only_flips else None
        return epoch, MapLoader(load, views, recipe, classes, maps.cache, plain=plain)

    def _cache_if_room(self, cache: MapCache, count: int) -> None:
        room = min(self.config.cache_gb * 1e9, cache.free_bytes() - feeder.BYTES_LEFT_FREE)
        if count * cache.bytes_each <= room:
            cache.begin_writing(feeder.cache_note(self.config))
