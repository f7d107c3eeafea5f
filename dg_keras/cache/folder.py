"""The cache folder as its user sees it: what it holds, and how to clear some of it."""

import re
import shutil
from contextlib import suppress
from datetime import date
from pathlib import Path

from tabulate import tabulate

from dg_keras import files
from dg_keras.data.named.wilds import WILDS_FOLDER, ZENODO_FOLDER
from dg_keras.errors import counted, unknown

COMPUTED = {
    "features": r"[0-9a-f]+-(\d+px|texts)-v\d+.*",
    "maps": r"[0-9a-f]+-\d+px-v\d+",
    "sheets": r".*-[0-9a-f]{12}",
}
"""Patterns for the names of our entries, since a user may keep other things in the folder."""
COPIES = {"unpacked": r"[0-9a-f]+", "tfds": r"[0-9a-f]+"}
DOWNLOADS = ("pacs", ZENODO_FOLDER, WILDS_FOLDER)


def listing() -> str:
    entries = _entries()
    sizes = {name: _size(path) for name, path in entries.items()}
    rows = [
        (name, files.in_words(sizes[name]), date.fromtimestamp(path.stat().st_mtime), _about(path))
        for name, path in entries.items()
    ]
    total = files.in_words(sum(sizes.values()))
    summary = f"{files.cache_dir()} holds {counted(len(rows), 'entry', 'entries')}, {total}."
    if not rows:
        return summary
    table = tabulate(rows, ("Entry", "Size", "Changed", "Holds"), disable_numparse=True)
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


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # A run may be writing here.
            total += path.stat().st_size if path.is_file() else 0
    return total


def _about(entry: Path) -> str:
    if entry.parent.name in COPIES or entry.name in DOWNLOADS:
        return "a data set"
    note = entry / files.NOTE_NAME
    return note.read_text("utf-8", "replace").strip() if note.is_file() else ""
