"""Keeping the names of a user's folders out of what travels: runs, sweeps and pages.

A stored path has a mark in place of its folder, as in `<7be041.3fa9c1d2e0>/photos`. The part after
the dot is random, and a record in the user's own data folder says what it stands for. The part
before it has one byte of a hash for each level. That is too little to recover a name from, but
enough to follow the path on a disk that has it, as a colleague or a new container may.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from dg_keras import files
from dg_keras.errors import UserError

PATH_KEYS = frozenset(
    {"preset", "dataset", "data_dir", "side_csv", "backbone", "detector_weights", "init_from"}
    | {"algo", "detector", "augment", "out"}
)
_NOT_PATHS = ("hf://", "tfds:", "python:")
_MARKED = re.compile(r"<((?:[0-9a-f]{2})*)\.([0-9a-f]{10})>/(.*)", re.S)
_START_OF_PATH = re.compile(r"(?<![\w:/.<>~\\])(?:<[0-9a-f.]+>|[A-Za-z]:|~|\.\.)?[/\\]")
_FOLDERS = re.compile(r"""(?:[^\s/\\'"]+[/\\])*""")


def records_dir() -> Path:
    """Give the folder of this user's records: on Linux, ~/.local/share/dg_keras by default."""
    return Path(os.environ.get("DG_KERAS_HOME") or platformdirs.user_data_dir("dg_keras"))


def marked(path: str) -> str:
    """Put a mark in place of a path's folder, as it is stored."""
    if not _has_folder(path) or is_marked(path):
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


def require_found(values: Mapping[str, Any]) -> None:
    """Stop if a config's `values` hold a path that this machine could not tell from its mark."""
    for key in sorted(PATH_KEYS & values.keys()):
        paths = values[key] if isinstance(values[key], list | tuple) else [values[key]]
        for path in filter(is_marked, map(str, paths)):
            raise UserError(
                f"The run's {key}, {bare(path)}, was in a folder that is not on this machine. "
                f"Say where your copy is, with --set {key}=PATH."
            )


def bare(path: str | Path) -> str:
    """Cut a path to its last name, to be shown. A name such as `hf://OWNER/NAME` stays whole."""
    text = str(path)
    if text.startswith(_NOT_PATHS):
        return text
    return Path(os.path.normpath(Path(text).absolute())).name if text else text


def in_config(values: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Apply `change` (`marked`, `found` or `bare`) to each path among a config's values."""

    def changed(value: Any, is_path: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: changed(part, is_path) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [changed(part, is_path) for part in value]
        if isinstance(value, str) and _has_folder(value) and (is_path or _is_a_file(value)):
            return change(value)
        return value

    # A user's own method may have a setting that names a file.
    return {
        key: changed(value, key in PATH_KEYS) if key in {*PATH_KEYS, "settings"} else value
        for key, value in values.items()
    }


def without_folders(text: str) -> str:
    """Cut each absolute path in a message or a traceback to its last name."""
    kept, at = [], 0
    while start := _START_OF_PATH.search(text, at):
        line = text[start.start() :].partition("\n")[0]
        # Only the disk can tell where a path with spaces in it goes on.
        ends = [part.end() for part in re.finditer(r"[/\\]", line[:4096])]
        known = max((end for end in ends if os.path.isdir(line[:end])), default=ends[0])  # noqa: PTH112
        end = _FOLDERS.match(line, known).end()  # type: ignore[union-attr]
        kept.append(text[at : start.start()])
        if end == 1:  # A lone slash names no folder.
            kept.append(line[0])
        at = start.start() + end
    return "".join([*kept, text[at:]])


def _has_folder(text: str) -> bool:
    return not text.startswith(_NOT_PATHS) and len(Path(text).parts) > 1


def _is_a_file(text: str) -> bool:
    return is_marked(text) or (Path(text).is_absolute() and os.path.lexists(text))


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
