"""Feeding a run's network: with images, fixed views of them, or what its frozen part gives.

A wholly frozen classifier is fed cached features. A network with frozen leading stages may be fed
their cached maps. Training, combining and adapting all use the one `Feeder`, so they share entries.

An entry is found by the image's content, the frozen weights, the image size and the version of the
preprocessing; a view also by its number and the augmentations. No seed, fold or method is part of
the key. Maps that are not on disk are computed when they are needed, to the same bits.
"""

import logging
import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras.algorithms import Algorithm
from dg_keras.backend.devices import exact_float32
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.units import Once, Workers
from dg_keras.backend.worker import UnfitWorker
from dg_keras.cache.features import FrozenBackbone, inputs_of
from dg_keras.cache.folder import Room
from dg_keras.cache.maps import ImageMaps, MapLoader
from dg_keras.config import user_code
from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example, group_by
from dg_keras.data.io.image_facts import Facts, checked_images
from dg_keras.errors import UserError
from dg_keras.files import in_words, mark_used
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.backbones.transformer import TOKEN_STRIDE
from dg_keras.pipeline import views
from dg_keras.pipeline.augmentation import SITE_CHANGES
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
from dg_keras.tasks.detector_models import point_side

log = logging.getLogger(__name__)
MOST_BYTES_IN_8_BITS = 8 * 10**9
UNIT_IMAGES = 8


class Twin(NamedTuple):
    """A run's feeder as a worker makes it, and the run's splits."""

    feeder: "Feeder"
    parts: Mapping[str, Sequence[Example]]


def _no_twin() -> Twin:
    raise AssertionError("Only a worker makes one.")


class Helpers(NamedTuple):
    """The workers that fill a run's cache, how each makes its `Twin`, and the files it `reads`."""

    workers: Workers
    twin: Callable[[], Twin] = _no_twin
    reads: Callable[[], Iterable[str | Path]] = tuple


class Feeder:
    """Gives a run's network its inputs, from the cache where the run has one.

    Args:
        facts: the size and digest of every image that will be fed.
        backbone: the frozen backbone of a network that takes its features.
        own_augmentations: the user's functions that `config.augment` names. Without them, only
            the built-in augmentations apply, since a stored run's code may be gone.
        helpers: without them, this process fills the cache.
    """

    def __init__(
        self,
        config: Config,
        recorded: Recorded,
        facts: Facts,
        backbone: FrozenBackbone | None,
        own_augmentations: Sequence[Callable[..., Any]] = (),
        helpers: Helpers | None = None,
    ) -> None:
        self.helpers = helpers or Helpers(Workers())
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
            size, bits = predictor.image_size, self.config.map_bits
            assert bits != "auto", "The plan settles it."
            cache = MapCache(prefix, size, Engine.named(self.recorded.engine), bits)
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

    def uncached(self, examples: Sequence[Example]) -> list[Example]:
        """List the images that the whole network would have to read, to score them as they are."""
        images = [example for example in examples if not isinstance(example.source, np.ndarray)]
        if self.backbone:
            absent = self.backbone.absent([self.facts[example].pixels_key for example in images])
            return [example for example in images if self.facts[example].pixels_key in absent]
        if maps := self.maps:
            names = map(maps.names, checked_images(images, self.facts))
            pairs = zip(images, names, strict=True)
            return [example for example, own in pairs if not all(map(maps.cache.file_of, own))]
        return images

    def training_inputs(self, train: Sequence[Example]) -> Inputs:
        """Give the `inputs` of training, in which a frozen backbone has a row for each view."""
        if not (self.backbone and self.config.views):
            return self.inputs(train)
        recipe = self._augmentation_recipe(train)
        load = Once(partial(_twins_views, self.helpers.twin), lambda: self.compiled_views(train))
        rows = self.backbone.view_features(self._views(train), recipe, load, self.helpers.reads)
        if self.config.view_spread is None:
            return rows
        return views.spread(np.asarray(self.inputs(train)), rows, self.config.view_spread)

    def compiled_views(self, train: Sequence[Example]) -> Any:
        """Trace a function from the numbers of training views to their batch."""
        return self._views(train).compiled(self._augmented(train))

    def training_loader(self, train: Sequence[Example], inputs: Inputs) -> Loader:
        """Load training batches, given the `training_inputs`."""
        if self.maps:
            return self._training_maps(self.maps, train)
        if not isinstance(inputs, np.ndarray):
            return self.training_images(train)
        if not self.config.views:
            return self._loader(train, inputs)
        own = views.Views(train, self.facts, len(inputs) // len(train), self.augment)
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
        classes, side = self.recorded.classes, point_side(self.config)
        return MapLoader(load, one_each, recipe, classes, self.maps.cache, point_side=side)

    def tuning_loader(self, examples: Sequence[Example]) -> Loader:
        """Load batches for fine-tuning a finished run. New maps are kept as far as they fit."""
        if not self.maps:
            return self._augmented(examples)
        load = self._training_maps(self.maps, examples)
        images = (image for image in self.inputs(examples) if image in self.maps)
        scored = (name for image in images for name in self.maps.names(image))
        self._reserve(load, _views_by_name(load), dict.fromkeys(scored, 1), len(load.views))
        return load

    def fill(
        self, load: Loader, scored: Iterable[Any], draws: int, validated: Iterable[Any] = ()
    ) -> None:
        """Make room in the cache for a run, and compute those of its absent maps that fit.

        Args:
            load: the `training_loader`.
            scored: the images that the selected model will be scored on.
            draws: the number of examples that training will draw.
            validated: those of `scored` that every validation scores too.
        """
        config = self.config
        if self.backbone and self.backbone.has_written and config.cache_gb:
            Room(config.cache_gb, self.backbone.shards).make(0)
        if not (self.maps and isinstance(load, MapLoader)):
            return
        filler = MapFiller(self.maps, load, scored)
        maps, cache, views_of, image_of = self.maps, load.cache, filler.views_of, filler.image_of
        scorings = dict.fromkeys(image_of, 1)
        period = int(config.validate_every or 0) * config.batch_size or len(load.views.examples)
        for source in validated:
            scorings |= dict.fromkeys(maps.names(source), 1 + math.ceil(draws / period))

        absent, left_out, obstacle = self._reserve(load, views_of, scorings, draws)
        _announce(cache, len(views_of.keys() | image_of), len(absent), left_out, obstacle)
        if draws < len(views_of):  # So short a run computes each view as it meets it.
            absent = [name for name in absent if name in image_of]
        if absent and cache.writes:
            self._compute(filler, absent)

    def _compute(self, filler: "MapFiller", names: Sequence[str]) -> None:
        (workers, twin, reads), cache = self.helpers, filler.load.cache
        # An image's tiles stay together, since it is decoded once for them all.
        groups = list(group_by(names, lambda name: filler.image_of.get(name, name)).values())
        random.Random().shuffle(groups)  # So that processes which start together share it out.
        cuts = range(0, len(groups), UNIT_IMAGES)
        units = ([name for group in groups[at : at + UNIT_IMAGES] for name in group] for at in cuts)
        anywhere = Once(
            partial(_twins_filler, twin, cache.folder.name, self._note(cache)), lambda: filler
        )
        work = partial(_fill, anywhere)
        with progress_bar("Computing maps", "view", total=len(names)) as bar:
            for count in workers.map(work, units, reads=reads(), writes=[cache.folder]):
                bar.update(count)

    def _note(self, cache: MapCache) -> str:
        config = self.config
        about = f"{Path(config.backbone).name}, freeze {config.freeze}, {config.image_size} px"
        return f"{about}, {cache.bits} bits\n"

    def _reserve(
        self,
        load: MapLoader,
        views_of: Mapping[str, Sequence[int]],
        scorings: Mapping[str, int],
        draws: int,
    ) -> tuple[list[str], int, str]:
        """Make room for as many of a run's maps as fit, the most often read first.

        Args:
            views_of: the numbers of the training views that each map serves, by its name.
            scorings: how often each map is read for scoring.

        Returns:
            The absent maps that have room, the number that have none, and the reason for that.
        """
        cache = load.cache
        reads = defaultdict[str, float](float, scorings)
        # The bytes of each map's files: its own, and those of its views' boxes.
        sizes = {name: {name: cache.bytes_each} for name in (*views_of, *scorings)}
        for name, numbers in views_of.items():
            reads[name] += len(numbers) * draws / len(load.views)
            for number in numbers:
                sizes[name] |= load.box_file(number)
        wanted = [file for own in sizes.values() for file in own]
        held = {file: path for file in wanted if (path := cache.file_of(file))}
        for path in held.values():
            mark_used(path)

        reserved, spare, obstacle = set(held), 0, ""
        if len(held) < len(wanted):
            room, new = Room(self.config.cache_gb, held.values()), 0
            for name in sorted(sizes, key=lambda name: -reads[name]):
                lacking = sum(size for file, size in sizes[name].items() if file not in held)
                if new + lacking > room.available:
                    break
                reserved.update(sizes[name])
                new += lacking
            spare = room.make(new) if new else 0
            obstacle = room.obstacle
        if reserved:
            cache.begin_writing(self._note(cache), reserved, spare)
        absent = [name for name in sizes if name in reserved and name not in held]
        return absent, len(sizes.keys() - reserved), obstacle

    def _training_maps(self, maps: ImageMaps, train: Sequence[Example]) -> MapLoader:
        recipe = plain = _plain_recipe(maps)
        if self.augment or self.own_augmentations:
            recipe = (_framing(maps), self._augmentation_recipe(train))
        if self.config.tile_crops:  # Its crops are placed by the boxes.
            recipe = (recipe, "on objects")
        changes_all = self.own_augmentations or set(self.augment) - {*views.FLIPS, *SITE_CHANGES}
        return MapLoader(
            self._augmented(train),
            self._views(train),
            recipe,
            self.recorded.classes,
            maps.cache,
            sees_boxes=any([self.config.tile_crops, *map(takes_boxes, self.own_augmentations)]),
            plain=None if changes_all or maps.tiling else plain,
            point_side=point_side(self.config),
        )

    def _augmentation_recipe(self, train: Sequence[Example]) -> str:
        """Digest all that decides how an image is augmented. Cached views are named by it."""
        own = None
        if self.own_augmentations:
            has_boxes = any(example.marks is not None for example in train)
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


class MapFiller:
    """Computes a run's maps by name: those of its training views, and of the `scored` images."""

    def __init__(self, maps: ImageMaps, load: MapLoader, scored: Iterable[Any]) -> None:
        self.maps, self.load, self.views_of = maps, load, _views_by_name(load)
        self.image_of = {name: source for source in scored for name in maps.names(source)}

    def compute(self, name: str) -> None:
        if not self.load.cache.writes or self.load.cache.file_of(name):
            return
        if name in self.image_of:
            deque(self.maps.of(self.image_of[name]), maxlen=0)
        else:
            self.load.example(self.views_of[name][0])


def _fill(filler: Once[MapFiller], names: list[str]) -> int:
    with explained_failures(), exact_float32():
        for name in names:
            filler().compute(name)
    return len(names)


def _twins_views(twin: Callable[[], Twin]) -> Any:
    feeder, parts = twin()
    return feeder.compiled_views(parts["train"])


def _twins_filler(twin: Callable[[], Twin], entry: str, note: str) -> MapFiller:
    feeder, parts = twin()
    inputs = {name: feeder.inputs(part) for name, part in parts.items()}
    load = feeder.training_loader(parts["train"], inputs.pop("train"))
    if not (feeder.maps and isinstance(load, MapLoader) and load.cache.folder.name == entry):
        raise UnfitWorker(
            "builds the frozen stages otherwise than this machine. Use workers like it."
        )
    load.cache.begin_writing(note)  # It is sent only names that have room.
    return MapFiller(feeder.maps, load, (source for own in inputs.values() for source in own))


def _views_by_name(load: MapLoader) -> dict[str, list[int]]:
    numbers = defaultdict(list)
    for number in range(len(load.views)):
        numbers[load.name(number)].append(number)
    return numbers


def _announce(cache: MapCache, count: int, absent: int, left_out: int, obstacle: str) -> None:
    size = f"The frozen stages' {count:,} maps take {in_words(count * cache.bytes_each)}"
    if left_out:
        log.warning(
            "Warning: %s, but %s. So %d%% of them are cached, and the rest are computed whenever "
            "they are needed, which is slower and changes no result.",
            size,
            obstacle,
            100 * (count - left_out) // count,
        )
    elif absent:
        new = in_words(absent * cache.bytes_each)
        log.info("%s, of which %s will be written to %s.", size, new, cache.folder)
    else:
        log.info("%s, and are all in %s.", size, cache.folder)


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


def map_bits(config: Config, train: int, val: int) -> int:
    """Work `map_bits=auto` out, from the images or tiles of training and of validation.

    The test split does not count, since nothing unseen may shape a model.
    """
    spec = backbone_spec(config.backbone)
    if not (config.detector and spec.tapped_blocks):
        return 16
    tokens = (int(config.image_size) // TOKEN_STRIDE) ** 2
    values = tokens * spec.width * len(config.tapped_blocks or spec.tapped_blocks)
    maps = train * (config.views or 1) + val
    return 8 if maps * values <= MOST_BYTES_IN_8_BITS else 4
