"""What `predict` learns of files before any network runs, remembered while each is unchanged.

So a second command on a million photos asks for each one's size and times, and opens none.
"""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dg_keras import files
from dg_keras.backend.units import Workers
from dg_keras.cache.folder import SEEN_FILES
from dg_keras.data.dataset import file_of
from dg_keras.data.io import image_facts, images, tiff
from dg_keras.data.io.bands import Banded
from dg_keras.data.io.images import Flaw
from dg_keras.errors import UserError
from dg_keras.geo.mosaic import Mosaic
from dg_keras.predict.disk_dict import DiskDict
from dg_keras.progress import progress_bar

SECONDS_TO_SETTLE = 2
"""The coarsest step of a file's times. A second change within it would not show in them."""
THREADS = min(4, os.cpu_count() or 1)  # Each may hold an image of hundreds of megabytes.
FILES_PER_BATCH, BATCHES_PER_UNIT, UNITS = 64, 8, 32
_LOOK_UP = "SELECT stamp, fact FROM seen WHERE key = ?"
_COSTS_ONLY_TIME = (OSError, sqlite3.Error)  # A table that is damaged, busy or cannot be written.
Fact = TypeVar("Fact")


class Inspected(NamedTuple):
    """A readable image's identity, size and flaw."""

    content: str
    """A digest of all that decides its pixels, and of nothing else."""
    stamp: int | None = None
    size: tuple[int, int] | None = None
    flaw: Flaw | None = None
    bits: int = 0

    @classmethod
    def of(cls, content: str, stamp: int | None, size: Any = None, *flaw: Any) -> "Inspected":
        return cls(content, stamp, size and tuple(size), *flaw)


def inspected(named: Mapping[str, Any], workers: Workers) -> DiskDict[Inspected | UserError]:
    """Read each photo or row of features through, unless that has been done."""
    return remembered(_inspect, named, Inspected.of, workers, "Checking")


def identified(mosaic: Mosaic, workers: Workers) -> Inspected | UserError:
    """Read a mosaic through, unless that has been done."""
    return remembered(_identify, {"": _as_file(mosaic)}, Inspected.of, workers, "Checking")[""]


def is_unchanged(source: Any, known: Inspected) -> bool:
    """Tell whether an image still has the content that it was inspected with."""
    source = _as_file(source)
    if not file_of(source) or (stamp := _stamp_of(source)) == known.stamp:
        return True
    with suppress(UserError, OSError):  # A backup or a link changes a file's times too.
        return _content_at(source, stamp) == known.content
    return False


def unshared(source: Any) -> UserError:
    return UserError(
        f"A worker cannot read {Path(images.name_of(source)).absolute()}, or has another file "
        "there. Every machine must have it at that same path, on a shared file system."
    )


def cut_into_units(count: int, batch_size: int) -> list[range]:
    """Divide positions among units of work, by nothing but their number.

    A unit is what a kill loses and a worker takes, so a small job still has many. A large job's
    hold several whole batches, so that decoding runs ahead of the network.
    """
    least = min(batch_size, 8)
    size = int(np.clip(count // UNITS, least, BATCHES_PER_UNIT * batch_size))
    size -= size % (batch_size if size > batch_size else least)
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def remembered(
    function: Callable[[Any], list[Any]],
    named: Mapping[str, Any],
    kind: Callable[..., Fact],
    workers: Workers,
    title: str,
) -> DiskDict[Fact | UserError]:
    """Give `kind(*function(source))` for each source, or its error, which is never remembered.

    The function's results must suit JSON. Only files are remembered, or sent to the workers.
    """
    facts, new = DiskDict[Any](), DiskDict[Any]()

    def note(name: str, found: list[Any] | UserError) -> None:
        facts[name] = found if isinstance(found, UserError) else kind(*found)

    recalled = chain(_recalled(function, named.values()), repeat(None))
    sources = progress_bar("Looking for changes", "file", named.items(), delay=2)
    for (name, source), known in zip(sources, recalled, strict=False):
        if known or not file_of(source):
            note(name, known or _attempt(function, source))
        else:
            facts[name], new[name] = None, source  # Each keeps its place.
    cuts = cut_into_units(len(new), FILES_PER_BATCH)
    units = ([source for _, source in new.items_at(cut)] for cut in cuts)
    results = workers.map(partial(_learn, function), units, reads=images.some_files(new.values()))
    with progress_bar(title, "file", total=len(new), delay=2) as bar:
        for cut, result in zip(cuts, results if new else (), strict=True):
            rows: list[tuple[bytes, int, str]] = []
            for (name, source), (stamp, found) in zip(new.items_at(cut), result, strict=True):
                if isinstance(found, UserError):
                    if workers.are_remote and isinstance(_attempt(function, source), list):
                        raise unshared(source)
                elif stamp is not None:
                    rows.append((_key(function, source), stamp, json.dumps(found)))
                note(name, found)
            if rows:
                with suppress(*_COSTS_ONLY_TIME), _table() as table:
                    table.executemany("REPLACE INTO seen VALUES (?, ?, ?)", rows)
            bar.update(len(cut))
    return facts


def _recalled(function: Callable[[Any], list[Any]], sources: Collection[Any]) -> Iterator[Any]:
    """Yield what is remembered of each source, or None. A fault of the table ends it early."""
    if any(map(file_of, sources)):
        with suppress(*_COSTS_ONLY_TIME), _table() as table:
            for source in sources:
                row = table.execute(_LOOK_UP, [_key(function, source)]).fetchone()
                yield json.loads(row[1]) if row and row[0] == _stamp_of(source) else None


def _key(function: Callable[[Any], list[Any]], source: Any) -> bytes:
    return os.fsencode(f"{function.__name__} {os.path.abspath(file_of(source) or '')}")  # noqa: PTH100


@contextmanager
def _table() -> Iterator[sqlite3.Connection]:
    files.cache_dir().mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(files.cache_dir() / SEEN_FILES)) as connection, connection:
        connection.execute(
            "CREATE TABLE IF NOT EXISTS seen (key BLOB PRIMARY KEY, stamp, fact) WITHOUT ROWID"
        )
        yield connection


def _learn(function: Callable[[Any], list[Any]], sources: list[Any]) -> list[tuple[Any, Any]]:
    """Do a unit. Give each file's fact, after the stamp for which it is sure to hold, if any."""

    def learn(source: Any) -> tuple[int | None, Any]:
        stamp = _stamp_of(source, age=SECONDS_TO_SETTLE)
        found = _attempt(function, source)
        return stamp if stamp == _stamp_of(source) else None, found

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(learn, sources))


def _attempt(function: Callable[[Any], list[Any]], source: Any) -> list[Any] | UserError:
    try:
        return function(source)
    except UserError as error:
        return UserError(str(error))  # Without the traceback, which holds the file's bytes.
    except OSError as error:
        return UserError(f"Cannot read {images.name_of(source)}: {error.strerror}.")


def _inspect(source: Any) -> list[Any]:
    if isinstance(source, np.ndarray):
        return [_digest(source.tobytes()), None]
    stamp, size = _stamp_of(source), images.upright_size(source)
    encoded = images.contents(source)
    content = _content_of(source) if isinstance(source, Banded) else _digest(encoded)
    return [content, stamp, size, *image_facts.flaw_and_bits(source, encoded)]


def _identify(source: Banded) -> list[Any]:
    stamp = _stamp_of(source)
    return [_content_of(source), stamp]


def _as_file(source: Any) -> Any:
    """Take from a mosaic what decides its pixels, whatever its scale."""
    if isinstance(source, Mosaic):
        return Banded(source.path, 0, "", source.bands, source.value_range)
    return source


def _content_of(source: Any) -> str:
    if not isinstance(source, Banded):
        return _digest(images.contents(source))
    beside = [(path.suffix.lower(), files.sha256_of(path)) for path in _sidecars(source)]
    parts = files.sha256_of(source.path), beside, source.bands, source.value_range
    return _digest(ascii(parts).encode())


@lru_cache(maxsize=4)
def _content_at(source: Any, stamp: int | None) -> str:
    return _content_of(source)  # Once for each stamp, since every unit of a mosaic asks.


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _sidecars(source: Any) -> list[Path]:
    return tiff.sidecars(source.path) if isinstance(source, Banded) else []


def _stamp_of(source: Any, age: float = 0) -> int | None:
    """Digest a file's size and times, unless it is absent or changed in the last `age` seconds."""
    if not (path := file_of(source)):
        return None
    try:
        found = [os.stat(each) for each in (path, *_sidecars(source))]  # noqa: PTH116
    except (OSError, ValueError):
        return None
    if age and any(abs(time.time() - t) < age for x in found for t in (x.st_mtime, x.st_ctime)):
        return None
    # A copy that keeps the time of modification still changes ctime.
    parts: list[Any] = [(x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in found]
    if source is not path:  # How it is shown counts too, and how its path is spelt does not.
        parts.append(repr(source).replace(repr(path), ""))
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=7).digest())
