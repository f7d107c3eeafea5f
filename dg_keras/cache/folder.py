"""The cache folder as a whole: what it holds, clearing it, and keeping it bounded."""

import logging
import os
import re
import shutil
import stat
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path

from tabulate import tabulate

from dg_keras import files
from dg_keras.data.named.wilds import WILDS_FOLDER, ZENODO_FOLDER
from dg_keras.errors import counted, unknown

log = logging.getLogger(__name__)
BYTES_LEFT_FREE = 10**9
ANSWERS_SHARE = 0.5
"""The share of the bound in which answers stay: a byte of them saves far more work than a map's."""
ANSWERS_IN_USE = 24 * 3600  # The seconds for which a job that may yet run, or resume, keeps them.
COMPUTED = {
    "answers": r"[0-9a-f]+-v\d+",
    "features": r"[0-9a-f]+-(\d+px|texts)-v\d+.*",
    "maps": r"[0-9a-f]+-\d+px-v\d+",
    "sheets": r".*-[0-9a-f]{12}",
}
"""Patterns for the names of our entries, since a user may keep other things in the folder."""
COPIES = {"unpacked": r"[0-9a-f]+", "tfds": r"[0-9a-f]+"}
SEEN_FILES = "seen_files_1.sqlite"
"""The paths and digests of the images that were answered. Raise the number if its facts change."""
DOWNLOADS = ("pacs", ZENODO_FOLDER, WILDS_FOLDER)
_COMPUTED_FILES = {
    "answers": r"[0-9a-f]{32}\.chunk",
    "features": r"[0-9a-f]{24}\.npz",
    "maps": r"[0-9a-f]{32}\.npz",
    "sheets": r".*\.jpg",
}


class Room:
    """The room for a run's new files in the cache, if older files are dropped for them.

    Only what this user's runs have computed counts, and only that is ever dropped. A process that
    loses a file which it was using computes it again.

    Args:
        needed: the files that the run uses, which stay.

    Attributes:
        available: the bytes that the run can add.
        obstacle: what sets that limit, in words.
    """

    def __init__(self, cache_gb: float, needed: Collection[Path]) -> None:
        held, kept = dict(_own_files()), set(needed)
        kept.update(_answers_to_keep(held, ANSWERS_SHARE * cache_gb * 1e9))
        self._held = sum(found.st_size for found in held.values())
        self._droppable = sorted(
            (found.st_mtime_ns, path, found.st_size)
            for path, found in held.items()
            if path not in kept
        )
        bound, free = int(cache_gb * 1e9), free_bytes()
        self._limit = min(bound, self._held + free - BYTES_LEFT_FREE)
        self.available = self._limit - self._held + sum(size for *_, size in self._droppable)
        self.obstacle = f"cache_gb is {cache_gb:g}"
        if self._limit < bound:
            self.obstacle = f"the cache's disk has {files.in_words(free)} free"

    def make(self, size: int) -> int:
        """Drop what was used longest ago until `size` more bytes fit. Give the bytes to spare."""
        spare = self._limit - self._held - size
        dropped, places = 0, set()
        for used, path, length in self._droppable:
            if spare + dropped >= 0:
                break
            with suppress(OSError):
                if path.stat().st_mtime_ns != used:  # Another process has just taken it up.
                    continue
                path.unlink()
                places.add(path.parent)
            if not os.path.lexists(path):
                dropped += length
        for place in sorted(places, reverse=True):
            _remove_if_empty(place)
        if dropped:
            message = "Dropped the %s of the cache that was used longest ago, since %s."
            log.info(message, files.in_words(dropped), self.obstacle)
        return spare + dropped


def _answers_to_keep(held: Mapping[Path, os.stat_result], room: float) -> Iterator[Path]:
    """Yield the chunks of answers that are in use, and the latest others that fit in `room`."""
    chunks = (path for path in held if path.suffix == ".chunk")
    for path in sorted(chunks, key=lambda path: -held[path].st_mtime):
        room -= held[path].st_size
        if room >= 0 or time.time() - held[path].st_mtime < ANSWERS_IN_USE:
            yield path


def free_bytes() -> int:
    maps = files.cache_dir().absolute() / "maps"
    return shutil.disk_usage(next(filter(os.path.exists, (maps, *maps.parents)))).free


def listing() -> str:
    entries = _entries()
    sizes = {name: _size(path) for name, path in entries.items()}
    rows = [
        (name, files.in_words(sizes[name]), _last_use(path), _about(path))
        for name, path in entries.items()
    ]
    total = files.in_words(sum(sizes.values()))
    summary = f"{files.cache_dir()} holds {counted(len(rows), 'entry', 'entries')}, {total}."
    if not rows:
        return summary
    table = tabulate(rows, ("Entry", "Size", "Last used", "Holds"), disable_numparse=True)
    return f"{table}\n\n{summary}"


def clear(names: list[str]) -> str:
    """Delete the entries or the kinds of these names, and say how much room that freed."""
    entries = _entries()
    groups = {name: {path} for name, path in entries.items()}
    for kind in COMPUTED:
        groups[kind] = {path for name, path in entries.items() if name.startswith(f"{kind}/")}
    groups["all"] = {path for kind in COMPUTED for path in groups[kind]}
    paths = set()
    for name in (name.rstrip("/") for name in names):
        if name not in groups:
            raise unknown("cache entry", name, groups)
        paths |= groups[name]
    freed = 0
    if {"answers", "all"} & {name.rstrip("/") for name in names}:
        with suppress(FileNotFoundError):
            seen = files.cache_dir() / SEEN_FILES
            freed = seen.lstat().st_size
            seen.unlink()
    for path in paths:
        if path.is_symlink():  # What it points to is not the cache's.
            path.unlink()
        else:
            freed += _size(path)
            shutil.rmtree(path)
    return f"Cleared {counted(len(paths), 'entry', 'entries')}, {files.in_words(freed)}."


def _entries() -> dict[str, Path]:
    root = files.cache_dir()
    paths = [
        path
        for kind, pattern in (COMPUTED | COPIES).items()
        for path in sorted((root / kind).glob("*"))
        if re.fullmatch(pattern, path.name)
    ]
    paths += [root / name for name in DOWNLOADS]
    return {path.relative_to(root).as_posix(): path for path in paths if path.is_dir()}


def _files_in(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the path and status of each plain file beneath a folder, following no link in it."""
    for place, _, names in os.walk(folder):
        for path in (Path(place, name) for name in names):
            with suppress(OSError):  # A run may be writing here.
                if stat.S_ISREG((found := path.lstat()).st_mode):
                    yield path, found


def _own_files() -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the finished files that this user's runs have computed."""
    user = os.getuid() if hasattr(os, "getuid") else 0  # Windows gives every file the owner 0.
    for entry in _entries().values():
        if _is_data_set(entry) or entry.is_symlink():
            continue
        is_ours = re.compile(_COMPUTED_FILES[entry.parent.name]).fullmatch
        for path, found in _files_in(entry):
            is_finished = files.PARTIAL_PREFIX not in str(path)
            if is_ours(path.name) and is_finished and found.st_uid == user:
                yield path, found


def _remove_if_empty(place: Path) -> None:
    """Remove a folder that holds at most its note, and likewise those above it in its entry."""
    with suppress(OSError):
        while place.name not in COMPUTED and set(place.iterdir()) <= {place / files.NOTE_NAME}:
            (place / files.NOTE_NAME).unlink(missing_ok=True)
            place.rmdir()
            place = place.parent


def _size(folder: Path) -> int:
    return sum(found.st_size for _, found in _files_in(folder))


def _last_use(entry: Path) -> str:
    times = [] if _is_data_set(entry) else [found.st_mtime for _, found in _files_in(entry)]
    return str(date.fromtimestamp(max(times))) if times else ""


def _is_data_set(entry: Path) -> bool:
    return entry.parent.name in COPIES or entry.name in DOWNLOADS


def _about(entry: Path) -> str:
    if _is_data_set(entry):
        return "a data set"
    note = entry / files.NOTE_NAME
    return note.read_text("utf-8", "replace").strip() if note.is_file() else ""
