"""A text file that lists images or folders, one to a line, as people and programs write it."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from dg_keras.data.io.text_files import read_text
from dg_keras.data.io.walking import IMAGE_SUFFIXES
from dg_keras.errors import UserError
from dg_keras.predict.disk_dict import DiskDict

log = logging.getLogger(__name__)
SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_TRIED = 1000  # The lines that tell which folder relative paths start from.
_PADDING = " \t\N{NO-BREAK SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\x1a"
_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")
_COMMENTS = ("#", "```")


def is_list(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def listed_in(text_file: Path) -> Mapping[str, Path]:
    """Give each path of a list by its name, as it is written there. One that recurs counts once.

    Relative paths start from the list's folder, or else from the current one. Lines above the
    first path that name no file, such as a column's heading, are passed over.
    """
    text = read_text(text_file)
    if "\0" in text or not any(_lines(text)):
        raise UserError(f"{text_file} lists no images. Write one path on each line, as UTF-8 text.")
    start = _start_of(text_file, text)
    paths = DiskDict[Path]()
    for line in _lines(text):
        name, is_there = _spelt(line, start)
        is_heading = "/" not in name and not Path(name).suffix and not paths
        is_comment = line.startswith(_COMMENTS) and Path(name).suffix.lower() not in IMAGE_SUFFIXES
        if is_there or not (is_heading or is_comment or line.startswith("# ")):
            paths[Path(name).as_posix()] = _at(start, name)
        elif not line.startswith(_COMMENTS):
            log.warning("Warning: %s is taken for a heading in %s: no such file.", line, text_file)
    return paths


def _lines(text: str) -> Iterator[str]:
    return filter(None, (_unquoted(line[0]) for line in re.finditer(r"[^\r\n]+", text)))


def _unquoted(line: str) -> str:
    line = line.strip(_PADDING).rstrip(",;" + _PADDING)  # A spreadsheet's empty cells.
    if len(line) > 1 and line[0] + line[-1] in _QUOTES:
        line = line[1:-1].replace('""', '"').strip(_PADDING)
    return url2pathname(urlparse(line).path) if line.startswith("file://") else line


def _at(start: Path, name: str) -> Path:
    name = os.fsdecode(name.encode(errors="surrogateescape"))  # Whatever the locale can spell.
    return start / os.path.expanduser(name)  # noqa: PTH111


def _spelt(line: str, start: Path) -> tuple[str, bool]:
    """Give the path that a line means, and whether it exists.

    Windows writes backslashes, and macOS writes an accent apart from its letter.
    """
    slashed = line.replace("\\", "/")
    for name in (line, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))):
        if os.path.exists(_at(start, name)):  # noqa: PTH110
            return name, True
    return line, False


def _start_of(text_file: Path, text: str) -> Path:
    """Find the folder from which more of a list's paths exist: its own, or the current one."""
    tried = list(islice(_lines(text), 0, None, sum(1 for _ in _lines(text)) // _TRIED + 1))
    beside, here = (
        [_at(start, name) for name, is_there in (_spelt(x, start) for x in tried) if is_there]
        for start in (text_file.parent, Path())
    )
    if not (beside or here):
        example = next((line for line in _lines(text) if Path(line).suffix), tried[0])
        raise UserError(
            f"{text_file}: no such image as {example!r:.200}, nor as any other line. Write one "
            "path on each line and nothing else, from the list's folder or from the current one."
        )
    if len(beside) == len(here):
        for ours, theirs in zip(beside, here, strict=True):
            if not ours.samefile(theirs):
                raise UserError(
                    f"{text_file} could mean {ours} or {theirs.absolute()}. Write whole paths, or "
                    "run the command in the list's folder."
                )
    return text_file.parent if len(beside) >= len(here) else Path()
