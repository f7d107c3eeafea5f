"""Marks that stand for a user's folders in what travels, and lead back to them.

A stored path has a mark in place of its folder, as in `<7be041.3fa9c1d2e0>/photos`. The part after
the dot is random, and a record in the user's own data folder says what it stands for. The part
before it has one byte of a hash for each level. That is too little to recover a name from, but
enough to follow the path on a disk that has it, as a colleague or a new container may.
"""

import hashlib
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

import platformdirs

from dg_keras import files

NOT_PATHS = ("hf://", "tfds:", "python:")
_MARKED = re.compile(r"<((?:[0-9a-f]{2})*)\.([0-9a-f]{10})>/(.*)", re.S)


def records_dir() -> Path:
    """Give the folder of this user's records: on Linux, ~/.local/share/dg_keras by default."""
    return Path(os.environ.get("DG_KERAS_HOME") or platformdirs.user_data_dir("dg_keras"))


def marked(path: str) -> str:
    """Put a mark in place of a path's folder, as it is stored."""
    if not has_folder(path) or is_marked(path):
        return path
    whole = Path(os.path.normpath(Path(path).expanduser().absolute()))
    trail = "".join(map(_step_to, whole.parent.parts[1:]))
    return f"<{trail}.{_id_of(whole.parent)}>/{whole.name}"


def found(stored: str) -> str:
    """Find the path that a stored one stands for. It keeps its mark if this machine cannot tell."""
    if not (match := _MARKED.fullmatch(stored)):
        return stored
    trail, number, name = match.groups()
    for record in (records_dir() / "folders").glob(f"*.{number}"):
        return str(Path(os.fsdecode(record.read_bytes()), name))
    file = re.sub(r"(?<=\.py):\w+$", "", name)
    folders = [folder for folder in _follow(trail) if os.path.lexists(folder / file)]
    return str(folders[0] / name) if len(folders) == 1 else stored


def is_marked(path: str) -> bool:
    return bool(_MARKED.fullmatch(path))


def has_folder(text: str) -> bool:
    return not text.startswith(NOT_PATHS) and len(Path(text).parts) > 1


def _step_to(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:2]


def _follow(trail: str) -> list[Path]:
    """List the folders of this disk that a mark's trail of hashes may lead to."""
    folders = [Path(Path.cwd().anchor)]
    for step in re.findall("..", trail):
        inside = []
        for folder in folders:
            with suppress(OSError):  # It is a file, or may not be listed.
                inside += [path for path in folder.iterdir() if _step_to(path.name) == step]
        folders = inside
    return folders


def _id_of(folder: Path) -> str:
    """Give the random part of a folder's mark, and record what it stands for."""
    records, key = records_dir() / "folders", hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
    for record in records.glob(f"{key}.*"):
        return record.suffix[1:]
    number = secrets.token_hex(5)
    # Where the home folder cannot be written, the trail still leads there.
    with suppress(OSError), files.atomic(records / f"{key}.{number}") as record:
        record.write_bytes(os.fsencode(folder))
    return number
