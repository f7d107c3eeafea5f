"""Writing files so that a crash leaves the old state or the new one, never a part."""

import errno
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock
import numpy as np
import platformdirs

from dg_keras.errors import UserError

PARTIAL_PREFIX = ".partial-"
NOTE_NAME = "about.txt"  # The file in which a folder of the cache says what it holds.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REPLACED = ".replaced"
guards: dict[Path, Callable[[Path, Path], None]] = {}
"""The checks that `atomic` makes before it replaces a target, by place. `outputs` adds them."""
_tidied: set[Path] = set()


class NoRoom(OSError):
    def __str__(self) -> str:
        return (
            f"Could not write {self.filename}: {self.strerror}. "
            "Make room there, and repeat the command."
        )


def cache_dir() -> Path:
    return Path(os.environ.get("DG_KERAS_CACHE") or platformdirs.user_cache_dir("dg_keras"))


def mark_used(path: Path) -> None:
    """Note that a file of the cache is in use, if it is there. Many disks keep no access times."""
    with suppress(OSError):
        os.utime(path)


def in_words(size: int) -> str:
    """Write a number of bytes with its unit, as in 2.4 MB."""
    power = min(max(len(str(size)) - 1, 3) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B"


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Report a full disk in this block with the path, which the system's error leaves out."""
    try:
        yield
    except NoRoom:
        raise
    except Exception as error:
        # HDF5, TensorFlow and `copytree` pass on only the system's words, in errors of their own.
        for code in _NO_ROOM:
            if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
                raise NoRoom(code, os.strerror(code), str(target)) from error
        raise


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at; it becomes `target` if the block succeeds."""
    staging = target.parent / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.parent not in _tidied:  # Once, since a folder may get a million files.
            remove_abandoned(target.parent)
        with sole_use(staging.with_suffix(".lock")):
            staging.mkdir()
            try:
                written = staging / target.name
                yield written
                _flush(written)
                if guards:
                    _guard(target, written)
                if written.is_dir() and target.is_dir():
                    # A rename cannot replace a folder that holds files.
                    target.replace(staging / f"{target.name}{_REPLACED}")
                written.replace(target)
            finally:
                _discard(staging)


def remove_abandoned(folder: Path) -> None:
    """Delete what killed processes had half written in `folder`."""
    _tidied.add(folder)
    for staging in folder.glob(f"{PARTIAL_PREFIX}*"):
        if re.fullmatch("[0-9a-f]+", staging.name.removeprefix(PARTIAL_PREFIX)):
            with suppress(OSError), sole_use(staging.with_suffix(".lock")) as is_locked:
                if is_locked:
                    _discard(staging)


@contextmanager
def sole_use(lock_file: Path) -> Iterator[bool]:
    """Hold a lock, or raise `TimeoutError` if it is held. Yield False where a disk has no locks."""
    lock = filelock.FileLock(lock_file, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        raise
    except (OSError, NotImplementedError):
        pass
    try:
        yield lock.is_locked
    finally:
        lock.release()
        with suppress(OSError):
            lock_file.unlink()


def place_of(path: Path) -> Path:
    """Resolve a path's folders. A link at its end stays, since writing replaces the link."""
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name


def first_free(folder: Path, names: Iterable[str]) -> Path:
    return next(folder / name for name in names if not (folder / name).exists())


def spare_name(path: Path) -> Path:
    """Name a free place beside `path`, at which to keep a version that someone may have changed."""
    return first_free(path.parent, (f"{path.stem}.kept-{n}{path.suffix}" for n in count(1)))


def write_text(target: Path, text: str) -> None:
    with atomic(target) as path:
        path.write_text(text, encoding="utf-8")


def sha256_of(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"No such file: {path}")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """Read an `.npz` file, or give None if it is gone or its CRCs show that it is damaged."""
    try:
        with np.load(path) as archive:
            return dict(archive)
    except (PermissionError, MemoryError):
        raise
    except Exception:  # A flipped bit in a header can raise nearly anything.
        return None


def _guard(target: Path, written: Path) -> None:
    place = place_of(target)
    guard = next(filter(None, map(guards.get, (place, *place.parents))), None)
    if guard and not any(part.startswith(PARTIAL_PREFIX) for part in place.parts):
        guard(target, written)


def _discard(staging: Path) -> None:
    """Delete a staging folder, and put back any folder whose replacement never came."""
    for replaced in staging.glob(f"*{_REPLACED}"):
        if replaced.is_dir() and not (place := staging.parent / replaced.stem).exists():
            replaced.replace(place)
    shutil.rmtree(staging, ignore_errors=True)


def _flush(written: Path) -> None:
    """Flush to disk, or a power cut could keep the rename and lose the contents."""
    for path in written.rglob("*") if written.is_dir() else [written]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
