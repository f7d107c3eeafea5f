"""What checks, caches and fingerprints need to know of each image, found by decoding it once."""

import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from tqdm import tqdm

from dg_keras import files
from dg_keras.data.dataset import DomainDataset, Example, Key, Problem, Rendered, file_of, group_by
from dg_keras.data.io import images, tiff
from dg_keras.data.io.bands import Banded
from dg_keras.data.io.images import CheckedFile, Flaw, Source
from dg_keras.data.io.perceptual_hashes import perceptual_hash
from dg_keras.errors import UserError

# Raise the number when `_inspect` comes to find more than it did.
_CACHE_NAME = "checked_images_3.sqlite"
_CACHED = ("digest", "flaw", "revision", "bits", "perceptual_hash")
_CHUNK = 256
_THREADS = min(4, os.cpu_count() or 1)  # Each may hold an image of hundreds of megabytes.
_LISTED = 5
FEW, ODD_SHARE = 2, 0.25
"""The count and the share of a group's images above which a flaw is widespread."""
_NARROW_SHARE = 0.75  # Many fields of view may be empty.
_OF_THE_RANGE = ("dim", "narrow", "black", "white")
_HARMLESS = ("unended", "overlong")
_DAMAGED = (
    "damaged JPEG data, so part of the picture may be garbled. Look at it, and replace it or save "
    "it again"
)
_FLAWS: dict[Flaw, str] = {
    "dim": "16-bit pixels that use only {bits} bits, and so look nearly black. Give their range, "
    "--value_range 0,{top}; or 0,65535 if the scene is truly so dark",
    "narrow": "16-bit pixels whose values lie close together, and so look nearly one grey. Give "
    "the values for black and white as --value_range LOW,HIGH (`gdalinfo -mm FILE` shows a "
    "file's); or 0,65535 if the scene is truly so flat",
    "black": "values that the range leaves nearly all black. Give another --value_range",
    "white": "values that the range leaves nearly all white. Give another --value_range",
    "translucent": "a band that is marked as transparency, but looks like a measurement such as "
    "near-infrared. Give the bands to show, as in --bands 1,2,3; or, if it is transparency, "
    "convert to PNG",
    "unended": "no JPEG end marker, though all the pixels are there",
    "corrupt": _DAMAGED,
    "overlong": _DAMAGED,
}


@dataclass(frozen=True, slots=True)
class ImageFacts:
    """An image's size, digest and flaw; or the `error` that keeps it from being read."""

    size: tuple[int, int] | None = None
    digest: str | None = None
    error: str | None = None
    missing: bool = False
    flaw: Flaw | None = None
    revision: int = 0
    bits: int = 0
    """The bits that its values use, if its file holds more than 8. With a range, 16."""
    perceptual_hash: bytes | None = None

    @property
    def pixels_key(self) -> str:
        """The key of what is computed from the pixels, and the seed of the image's views."""
        return f"{self.digest}-{self.revision}" if self.revision else str(self.digest)


Facts = dict[Example, ImageFacts]
_FACTS: WeakKeyDictionary[DomainDataset, Facts] = WeakKeyDictionary()


def facts_in(dataset: DomainDataset) -> Facts:
    """Give the facts of all a data set's images, found once for each reading of the data."""
    if dataset not in _FACTS:
        _FACTS[dataset] = facts_of(every_example(dataset))
    return _FACTS[dataset]


def every_example(dataset: DomainDataset) -> list[Example]:
    """List a data set's examples, with those that it keeps for when a domain is unseen."""
    return list(chain(dataset.examples, *dataset.when_unseen.values()))


def facts_of(examples: Sequence[Example]) -> Facts:
    """Find the facts of each example's image. Ready-made features have none."""
    sources = {e: e.source for e in examples if not isinstance(e.source, np.ndarray)}
    by_source = decode_all(list(dict.fromkeys(sources.values())))
    return {example: by_source[source] for example, source in sources.items()}


def checked_images(
    examples: Sequence[Example], facts: Mapping[Example, ImageFacts]
) -> list[Source]:
    """List the examples' images, such that reading one which has changed raises `DataChanged`."""
    checked: list[Source] = []
    for example in examples:
        if isinstance(example.source, Path | Rendered) and (digest := facts[example].digest):
            checked.append(CheckedFile(example.source, digest))
        elif not isinstance(example.source, np.ndarray):
            checked.append(example.source)
    return checked


def decode_all(sources: Sequence[Source]) -> dict[Source, ImageFacts]:
    """Find each image's facts. Sound files are cached by path, size and time."""
    facts: dict[Source, ImageFacts] = {}
    with (
        ThreadPoolExecutor(_THREADS) as pool,
        tqdm(desc="Decoding", total=len(sources), unit="image", disable=None, leave=False) as bar,
    ):
        for start in range(0, len(sources), _CHUNK):
            chunk = sources[start : start + _CHUNK]
            facts |= _recall_or_inspect(chunk, pool)
            bar.update(len(chunk))
    return facts


def flaws_of(sources: Sequence[Source]) -> list[ImageFacts]:
    """Find only each image's `flaw` and `bits`, which is quicker. A broken image has neither."""

    def inspect(source: Source) -> ImageFacts:
        with suppress(UserError):
            flaw, bits = flaw_and_bits(source, images.contents(source))
            return ImageFacts(flaw=flaw, bits=bits)
        return ImageFacts()

    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(inspect, sources))


def _inspect(source: Source) -> ImageFacts:
    try:
        encoded = images.contents(source)  # Once, so that all the facts are of the same bytes.
        thumbnail = images.verify(source, encoded)
        flaw, bits = flaw_and_bits(source, encoded)
        return ImageFacts(
            size=images.upright_size(source, encoded),
            digest=images.digest(encoded),
            flaw=flaw,
            revision=images.pixels_revision(encoded),
            bits=bits,
            perceptual_hash=perceptual_hash(thumbnail),
        )
    except UserError as error:
        missing = isinstance(source, Path) and not os.path.exists(source)  # noqa: PTH110
        return ImageFacts(error=str(error), missing=missing)


def flaw_and_bits(source: Source, encoded: bytes) -> tuple[Flaw | None, int]:
    if isinstance(source, Banded) and source.value_range:
        return source.misfit(), 16
    if isinstance(source, Banded) and not tiff.header_of(source.path):
        encoded = images.contents(source.path)  # A rendered PNG has only its top 8 bits.
    return images.flaw_and_bits(source, encoded)


def stamp_of(source: Source) -> bytes | None:
    """Identify a file by its path, size and times; and a rendering by its sidecars too."""
    if path := file_of(source):
        with suppress(OSError):
            beside = [] if path is source else tiff.sidecars(path)
            # A copy that keeps the modification time still changes ctime.
            times = (
                f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
                for status in map(Path.stat, [path, *beside])
            )
            return os.fsencode(f"{' '.join(times)} {source!s}")
    return None


@contextmanager
def _cache() -> Iterator[sqlite3.Connection]:
    files.cache_dir().mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(files.cache_dir() / _CACHE_NAME)) as connection, connection:
        columns = f"stamp BLOB PRIMARY KEY, width, height, {', '.join(_CACHED)}"
        connection.execute(f"CREATE TABLE IF NOT EXISTS sound ({columns})")
        yield connection


def _recall_or_inspect(sources: Sequence[Source], pool: Executor) -> dict[Source, ImageFacts]:
    stamps = {source: stamp_of(source) for source in sources}
    facts = {}
    # A cache that is damaged or cannot be written costs only time.
    with suppress(OSError, sqlite3.Error), _cache() as cache:
        for source, stamp in stamps.items():
            for row in cache.execute("SELECT * FROM sound WHERE stamp = ?", [stamp]):
                facts[source] = ImageFacts(row[1:3], **dict(zip(_CACHED, row[3:], strict=True)))
    new = [source for source in stamps if source not in facts]
    rows = []
    for source, found in zip(new, pool.map(_inspect, new), strict=True):
        facts[source] = found
        if found.size and stamps[source] and stamps[source] == stamp_of(source):
            rows.append((stamps[source], *found.size, *(getattr(found, key) for key in _CACHED)))
    with suppress(OSError, sqlite3.Error), _cache() as cache:
        cache.executemany("INSERT OR REPLACE INTO sound VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
    return facts


def flaw_problems(
    facts: Mapping[Example, ImageFacts], tolerated: Collection[Flaw] = ()
) -> list[Problem]:
    """Give an error for a flaw that runs through a domain or a split, and warn of odd images."""
    if not any(found.flaw for found in facts.values()):
        return []

    def named(examples: Sequence[Example]) -> list[tuple[str, ImageFacts]]:
        return list({str(e.file or e.name): facts[e] for e in examples}.items())

    has_sound = any(found.bits and not found.flaw for found in facts.values())
    problems, refused = [], set()
    for flaw, having in widespread_flaws(facts, lambda e: (e.domain, e.split)).items():
        if flaw not in tolerated:
            problems.append(Problem("error", "", flaw_error(named(having), has_sound)))
            refused.update(having)
    warnings = flaw_warnings(named([example for example in facts if example not in refused]))
    return problems + [Problem("warning", "", text) for text in warnings]


def widespread_flaws(
    facts: Mapping[Key, ImageFacts], group_of: Callable[[Key], Hashable]
) -> dict[Flaw, list[Key]]:
    """Find the harmful flaws that run through all the images or a group, and who has them.

    One dark photo may be of a dark scene. Many are of another camera.
    """
    sizes, deep = Counter[tuple](), Counter[tuple]()  # By group, of which () is all the images.
    flawed: dict[tuple, list[Key]] = defaultdict(list)
    for key, own in facts.items():
        for group in ((), (group_of(key),)):
            sizes[group] += 1
            deep[group] += bool(own.bits)
            if own.flaw:
                flawed[group].append(key)
    found: dict[Flaw, dict[Key, None]] = defaultdict(dict)
    for group, size in sizes.items():
        for flaw, having in group_by(flawed[group], lambda key: facts[key].flaw).items():
            if flaw is None or flaw in _HARMLESS or (group and size == 1):
                continue
            exposed = deep[group] if flaw in _OF_THE_RANGE else size
            share = _NARROW_SHARE if flaw == "narrow" else ODD_SHARE
            is_many = len(having) > max(FEW, share * exposed)
            is_all = len(having) == size and flaw != "corrupt"
            if is_many or is_all:
                found[flaw] |= dict.fromkeys(having)
    return {flaw: list(having) for flaw, having in found.items()}


def flaw_error(having: Sequence[tuple[str, ImageFacts]], has_sound: bool) -> str:
    """Say why named images with one flaw cannot be used. Others of 16 bits may be sound."""
    if having[0][1].flaw not in _OF_THE_RANGE or not has_sound:
        return f"{_describe(having)}."
    return (
        f"{_describe(having)}. But one range holds for all 16-bit files, and others here are "
        "sound. So bring them to one scale: `magick mogrify -evaluate multiply 16 FILE...` makes "
        "16 bits of 12, and 4 of 14."
    )


def flaw_warnings(named: Sequence[tuple[str, ImageFacts]]) -> list[str]:
    """Warn of each damaged image by name, and once of a flaw that a whole camera may share."""
    warnings: list[str] = []
    for flaw in _FLAWS:
        having = [(name, found) for name, found in named if found.flaw == flaw]
        if flaw == "corrupt":
            warnings += [_describe([one]) for one in having]
        elif having:
            warnings.append(_describe(having))
    return warnings


def _describe(having: Sequence[tuple[str, ImageFacts]]) -> str:
    names, bits = [name for name, _ in having], max(found.bits for _, found in having)
    flaw = having[0][1].flaw
    assert flaw
    text = _FLAWS[flaw].format(bits=bits, top=2**bits - 1)
    if len(names) == 1:
        return f"{names[0]} has {text}"
    listed = ", ".join(names[:_LISTED]) + (", ..." if len(names) > _LISTED else "")
    return f"{len(names):,} images ({listed}) have {text}"
