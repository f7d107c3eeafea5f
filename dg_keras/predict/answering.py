"""Getting the answers for a user's images: from the store, or else from the network, unit by unit.

A unit is a few photos, the search of one group's scale, or a stretch of a mosaic's windows. Each is
first tried on its stored readings alone. Those that need the network go through the one `map`, here
or on a cluster, and what they find is stored as it comes. Neither the units nor the rule for scales
depend on what is stored, and each image goes through the network by itself, so a command gives the
same rows whatever earlier ones have left.
"""

import logging
import math
import os
import sys
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from dg_keras.backend.startup import code_versions, processor_flags, version_of
from dg_keras.backend.units import Once
from dg_keras.data.io.images import some_files
from dg_keras.data.prediction import Scale
from dg_keras.errors import UserError, counted
from dg_keras.geo.map_files import MapFiles
from dg_keras.geo.mosaic import Mosaic, Patch
from dg_keras.predict import file_facts
from dg_keras.predict.disk_dict import DiskDict
from dg_keras.predict.file_facts import Inspected, cut_into_units
from dg_keras.predict.given_images import GivenImages, require_suitable
from dg_keras.predict.model import Model
from dg_keras.predict.photos import Attempt, KnownPhoto, Reader, Unread
from dg_keras.predict.scale import Group, ScaledReader, SearchGroups
from dg_keras.predict.store import Record, key_of, store_of
from dg_keras.progress import progress_bar

if TYPE_CHECKING:
    from dg_keras.predict.predictor import Predictor

log = logging.getLogger(__name__)
SEARCHING = "Finding the scale"


class Traits(NamedTuple):
    """What decides a loaded network's answers, and all that must be known of it to replay them."""

    checksum: str
    engine: str
    code: str
    state: str
    threshold: float
    complete_above: float
    tile_span: int | None
    feature_width: int | None
    batch_size: int


class _Unit(NamedTuple):
    """A call of one of a reader's methods, on some photos."""

    method: Callable[..., Any]
    photos: list[KnownPhoto]
    arguments: tuple[Any, ...]
    inspected: list[Inspected]
    keys: list[bytes]  # Under which the photos' readings are stored.

    def done_by(self, reader: Reader) -> Any:
        return self.method(reader, self.photos, *self.arguments)


@dataclass(frozen=True)
class _Network:
    """The network of a job, wherever its units are done."""

    model: Once[Model]
    precision: str
    may_change: bool

    def traits(self, _: object = None) -> Traits:
        model = self.model()
        state = model.state()
        predictor = model.predictor_in(self.precision)
        from dg_keras.predict.predictor import FEATURES_PER_BATCH

        return Traits(
            model.checksum,
            _engine_of(predictor),
            f"{code_versions()} {type(predictor).__name__}",
            state,
            float(predictor.threshold),
            float(predictor.complete_above),
            predictor.tiling.span if predictor.tiling else None,
            predictor.feature_width,
            FEATURES_PER_BATCH if predictor.feature_width else predictor.batch_size,
        )

    def do(self, expected: Traits, lowest: float, reader: Reader, unit: _Unit) -> tuple:
        """Do a unit. Give its result and each photo's new readings; or the traits, if they differ.

        A photo that has changed since it was inspected has None for its readings.
        """
        model = self.model()
        if self.may_change and model.state() != (expected.state or model.first_state):
            raise UserError("The network was changed while it predicted. Call `predict` again.")
        predictor = model.predictor_in(self.precision).observing().image_by_image()
        if (model.checksum, _engine_of(predictor)) != (expected.checksum, expected.engine):
            return self.traits()
        if lowest < expected.complete_above:
            predictor = predictor.counting_above(lowest)
        before = [set(photo.readings) for photo in unit.photos]
        result = unit.done_by(reader.using(predictor))
        new: list[Record | None] = []
        for photo, known, inspected in zip(unit.photos, before, unit.inspected, strict=True):
            fresh = ((name, found) for name, found in photo.readings.items() if name not in known)
            sound = {name: found for name, found in fresh if not isinstance(found, UserError)}
            new.append(sound if file_facts.is_unchanged(photo.source, inspected) else None)
        return result, new


class Job:
    """One command's use of a model on some images. It loads the network only if it must.

    Args:
        pauses: True if a program runs between the answers. It could then change the network, so
            every weight is digested for each unit, and not only at the start.

    Attributes:
        threshold: the score above which a box counts.
    """

    def __init__(
        self,
        model: Model,
        given: GivenImages,
        threshold: float | None,
        precision: str,
        pauses: bool = False,
    ) -> None:
        self._model, self._given, self._workers = model, given, given.workers
        self._network = _Network(model.for_units, precision, may_change=pauses)
        sources = given.named.values()
        self._reads = [
            model.folder.config_file,
            model.folder.model,
            *some_files(sources),
        ]
        self._traits = traits = self._open_store()
        require_suitable(list(islice(sources, 1)), traits.feature_width)
        self.threshold = traits.threshold if threshold is None else threshold
        # The boxes for the run's own threshold serve every higher one.
        self._lowest = min(self.threshold, traits.complete_above)
        self._reader, windows = Reader(), None
        if model.task.counts_objects:
            training = model.training_scale
            self._reader = ScaledReader(
                traits.threshold, traits.tile_span, training, model.reference
            )
            windows = replace(training.window_size, pixel_size=None)
        self._settings = key_of(traits, float(self._lowest), windows)
        self._inspected: Mapping[str, Inspected | UserError] = given.inspected
        self._count_read = 0

    def attempts(self, maps: MapFiles | None = None) -> Iterator[Attempt]:
        """Answer for each image in turn: for a mosaic or its patches by windows."""
        named = self._given.named

        def mosaic_of(pair: tuple[str, Any]) -> Mosaic | None:
            mosaic = pair[1].mosaic if isinstance(pair[1], Patch) else pair[1]
            return mosaic if isinstance(mosaic, Mosaic) else None

        of_photos = self._of_photos(
            DiskDict((x[0], None) for x in named.items() if not mosaic_of(x))
        )
        for mosaic, pairs in groupby(named.items(), mosaic_of):
            if mosaic:
                yield from self._of_mosaic(mosaic, dict(pairs), maps)
            else:
                yield from (next(of_photos) for _ in pairs)
        next(of_photos, None)  # This ends its progress bar.

    def scale_of(self, mosaic: Mosaic) -> Scale:
        """Search for the scale of a mosaic whose pixel size does not settle it."""
        known = file_facts.identified(mosaic, self._workers)
        if isinstance(known, UserError):
            raise known
        part = "search", mosaic.windows_at(1)
        scale: Scale = self._result(self._unit(ScaledReader.of_mosaic, [mosaic], [known], (), part))
        return scale

    def _of_photos(self, names: Collection[str]) -> Iterator[Attempt]:
        given = self._given
        if unseen := DiskDict((n, given.named[n]) for n in names if n not in given.inspected):
            found = file_facts.inspected(unseen, self._workers)
            self._inspected = ChainMap(found, given.inspected)  # type: ignore[arg-type]
        if not isinstance(self._reader, ScaledReader):
            return self._each("Predicting", names, partial(self._on_photos, Reader.as_usual))
        groups = self._searched(names) if given.scale == "auto" else {}

        def unit_of(own: Sequence[str]) -> _Unit:
            plans = [given.known_scales.get(name) or groups.get(name) for name in own]
            return self._on_photos(ScaledReader.at_scales, own, plans)

        return self._each("Predicting", names, unit_of)

    def _searched(self, names: Iterable[str]) -> Mapping[str, Group]:
        """Choose a step for the group of each photo whose scale is not known."""
        given, by_batch = self._given, defaultdict[Any, DiskDict[tuple[int, int]]](DiskDict)
        for name in names:
            known = self._inspected[name]
            if isinstance(known, Inspected) and known.size and name not in given.known_scales:
                by_batch[given.batches.get(name)][name] = known.size
        batches = [(own, SearchGroups(own, given.named, given.groups)) for own in by_batch.values()]
        searches = [(groups, key) for _, groups in batches for key in groups.counts]

        def usual(own: Sequence[str]) -> _Unit:
            return self._on_photos(ScaledReader.at_scales, own, [None] * len(own))

        def search(number: int) -> _Unit:
            groups, key = searches[number]
            return self._on_photos(ScaledReader.of_group, groups.sample(key), len(groups.counts))

        sampled = [name for groups, key in searches for name in groups.sample(key)]
        for _ in self._each(SEARCHING, sampled, usual):
            pass  # Apart from the searches, so that workers share them and a kill loses few.
        steps = self._results(SEARCHING, "group", search, len(searches), len(searches), most_each=1)
        chosen = {
            (groups, key): Group(step, groups.counts[key])
            for (groups, key), step in zip(searches, steps, strict=True)
        }
        return DiskDict(
            (name, chosen[groups, groups.of(name, size)])
            for sizes, groups in batches
            for name, size in sizes.items()
        )

    def _of_mosaic(
        self, mosaic: Mosaic, named: Mapping[str, Any], maps: MapFiles | None
    ) -> Iterator[Attempt]:
        self._model.before_model()  # Seams are merged in TensorFlow.
        from dg_keras.predict.mosaics import Merger, MosaicFault, with_data

        name, first = next(iter(named.items()))
        places = [patch.place for patch in named.values() if isinstance(patch, Patch)]
        windows, total = mosaic.windows, math.prod(mosaic.windows.shape)
        cuts = cut_into_units(total, self._traits.batch_size)
        known = file_facts.identified(mosaic, self._workers)

        def stretch(number: int) -> _Unit:
            # Each has a key of its own, or it would have to read the records of all the others.
            assert isinstance(known, Inspected)
            part = windows, float(mosaic.scale.factor), cuts[number]
            return self._unit(ScaledReader.in_mosaic, [mosaic], [known], (cuts[number],), part)

        stretches = self._results(mosaic.path.name, "window", stretch, len(cuts), total)
        merger, warn = Merger(windows, self._model.classes, self._lowest), self._given.warn
        try:
            if isinstance(known, UserError):
                raise MosaicFault(str(known))
            if places:
                seen = with_data(first.mosaic_name, mosaic, stretches, warn)
                found = merger.by_patch(seen, places)
            else:
                found = iter([merger.whole(with_data(name, mosaic, stretches, warn, maps))])
            yield from (replace(each, scale=mosaic.scale) for each in found)
        except MosaicFault as error:
            if places:
                raise
            yield UserError(str(error))

    def _each(
        self, title: str, names: Collection[str], unit_of: Callable[[Sequence[str]], _Unit]
    ) -> Iterator[Attempt]:
        """Answer for photos in turn. One that repeats another finds that one's answer stored."""
        firsts = DiskDict[str]()  # The first name that has each content.
        for name in names:
            if isinstance(known := self._inspected[name], Inspected):
                firsts.setdefault(known.content, name)
        cuts = cut_into_units(len(firsts), self._traits.batch_size)

        def unit_at(number: int) -> _Unit:
            return unit_of([name for _, name in firsts.items_at(cuts[number])])

        results = self._results(title, "image", unit_at, len(cuts), len(firsts))
        found = chain.from_iterable(results)
        for name in names:
            if isinstance(known := self._inspected[name], UserError):
                yield known
            elif name == firsts[known.content]:
                yield next(found)
            else:
                yield self._result(unit_of([name]))[0]
        next(found, None)

    def _results(
        self,
        title: str,
        noun: str,
        unit_at: Callable[[int], _Unit],
        count: int,
        total: int,
        most_each: float = math.inf,
    ) -> Iterator[Any]:
        """Yield the results of `count` units, which hold `total` photos or windows among them.

        The work that is left is counted first, so that the bar can tell the time that it takes.
        """
        left: dict[int, int] = {}
        for number in progress_bar("Looking up answers", "chunk", range(count), delay=2):
            try:
                unit_at(number).done_by(self._reader)
            except Unread as unread:
                left[number] = int(min(unread.count, most_each))
        done = total - sum(left.values())
        # The samples that a search has just read are no earlier answers.
        if title != SEARCHING and (earlier := done - self._count_read * (noun == "image")) > 0:
            log.info("The stored answers serve for %s of %s.", f"{earlier:,}", counted(total, noun))
        computed = self._computed(map(unit_at, left))
        bar = progress_bar(
            title, noun, total=total, initial=done, smoothing=0.1, delay=1, disable=not left
        )
        with bar, closing(computed):
            for number in range(count):
                if number in left:
                    result = next(computed)
                    self._count_read += left[number] * (noun == "image")
                    bar.update(left[number])
                    yield result
                else:
                    yield self._result(unit_at(number))

    def _result(self, unit: _Unit) -> Any:
        with suppress(Unread):
            return unit.done_by(self._reader)
        (result,) = self._computed([unit])
        return result

    def _computed(self, units: Iterable[_Unit]) -> Generator[Any, None, None]:
        """Have the network do units, and store what it finds."""
        sent: deque[_Unit] = deque()

        def noted(unit: _Unit) -> _Unit:
            sent.append(unit)
            return unit

        work = partial(self._network.do, self._traits, self._lowest, self._reader)
        for outcome in self._workers.map(work, map(noted, units), reads=self._reads):
            if isinstance(outcome, Traits):
                raise self._unlike(outcome)
            unit, (result, readings) = sent.popleft(), outcome
            for photo, known, new in zip(unit.photos, unit.inspected, readings, strict=True):
                seems_changed = new is None and self._workers.are_remote
                if seems_changed and file_facts.is_unchanged(photo.source, known):
                    raise file_facts.unshared(photo.source)
            self._store.add({key: new for key, new in zip(unit.keys, readings, strict=True) if new})
            yield result

    def _on_photos(self, method: Callable[..., Any], names: Sequence[str], *more: Any) -> _Unit:
        known = cast(list[Inspected], [self._inspected[name] for name in names])
        return self._unit(method, [self._given.named[name] for name in names], known, more)

    def _unit(
        self,
        method: Callable[..., Any],
        sources: list[Any],
        inspected: list[Inspected],
        arguments: tuple[Any, ...],
        part: object = None,
    ) -> _Unit:
        keys = [key_of(self._settings, known.content, part) for known in inspected]
        photos = [
            KnownPhoto(source, known.size, self._store.read(key))
            for source, known, key in zip(sources, inspected, keys, strict=True)
        ]
        return _Unit(method, photos, arguments, inspected, keys)

    def _open_store(self) -> Traits:
        """Open the model's store, and learn the network's traits.

        The store remembers them for this machine, so a command that finds all its answers there,
        as `assess --checked` does, never imports TensorFlow.
        """
        model, is_remote = self._model, self._workers.are_remote
        about = f"{model.path.resolve().name}, {model.config.algo_name} on {model.recorded.dataset}"
        open_store = partial(store_of, note=f"{about}\n", cache_gb=model.config.cache_gb)
        if is_remote and model.state() != model.first_state:
            raise UserError(
                "This program has changed the run's network, but a cluster's workers would load "
                f"the one in {model.path}. Predict without `cluster`, or open the run again."
            )
        if not is_remote and "tensorflow" not in sys.modules:
            self._store = open_store(model.stored_checksum())
            if record := self._store.read(_machine(self._network.precision)):
                return Traits(**record)
        (traits,) = self._workers.map(self._network.traits, [None], reads=self._reads)
        if is_remote and traits.checksum != model.stored_checksum():
            raise file_facts.unshared(model.folder.model)
        self._store = open_store(traits.checksum)
        self._remember(traits)
        return traits

    def _remember(self, traits: Traits) -> None:
        key, record = _machine(self._network.precision), traits._asdict()
        is_of_the_run = not (self._workers.are_remote or traits.state)
        if is_of_the_run and self._store.read(key) != record:
            self._store.add({key: record})

    def _unlike(self, found: Traits) -> UserError:
        expected = self._traits
        if found.checksum != expected.checksum:
            return UserError(f"The run in {self._model.path} has changed. Repeat the command.")
        if self._workers.are_remote:
            return UserError(
                f"One worker computes with {expected.engine} and another with {found.engine}, "
                "which round differently. Use machines of one kind, or give --precision float32."
            )
        self._remember(found)
        return UserError(
            f"This machine now computes with {found.engine}, and no longer with "
            f"{expected.engine}. Repeat the command."
        )


def _engine_of(predictor: "Predictor") -> str:
    return predictor.engine.name if predictor.engine else "tensorflow"


def _machine(precision: str) -> bytes:
    """Digest all that decides which engine serves a precision here, without importing any."""
    variables = [os.environ.get(name) for name in ("DG_KERAS_OPENVINO", "CUDA_VISIBLE_DEVICES")]
    return key_of(precision, variables, _installation())


@cache
def _installation() -> tuple[object, ...]:
    versions = code_versions(), version_of("openvino")
    flags = sorted(flag for flag in processor_flags() if flag[0].isalpha())
    return sys.prefix, versions, flags, Path("/dev/nvidiactl").exists()
