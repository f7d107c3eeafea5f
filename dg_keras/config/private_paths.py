"""Keeping the names of a user's folders out of what travels: runs, sweeps and pages.

A path that must be found again is stored with a mark, as `folder_marks.py` describes.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dg_keras.errors import UserError
from dg_keras.folder_marks import NOT_PATHS, has_folder, is_marked

PATH_KEYS = frozenset(
    {"preset", "dataset", "data_dir", "side_csv", "backbone", "detector_weights", "init_from"}
    | {"algo", "detector", "augment", "out"}
)
_START_OF_PATH = re.compile(r"(?<![\w:/.<>~\\])(?:<[0-9a-f.]+>|[A-Za-z]:|~|\.\.)?[/\\]")
_FOLDERS = re.compile(r"""(?:[^\s/\\'"]+[/\\])*""")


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
    if text.startswith(NOT_PATHS):
        return text
    return Path(os.path.normpath(Path(text).absolute())).name if text else text


def in_config(values: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Apply `change` (`marked`, `found` or `bare`) to each path among a config's values."""

    def changed(value: Any, is_path: bool) -> Any:
        if isinstance(value, Mapping):
            return {key: changed(part, is_path) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [changed(part, is_path) for part in value]
        if isinstance(value, str) and has_folder(value) and (is_path or _is_a_file(value)):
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


def _is_a_file(text: str) -> bool:
    return is_marked(text) or (Path(text).is_absolute() and os.path.lexists(text))
