"""The rule for what a command gives a user: it replaces only what it wrote and nobody has changed.

Each output has a receipt, in a hidden folder beside it, with its checksum and a sample of the data
that it was made from. Receipts hold no names.
"""

import hashlib
import json
import logging
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dg_keras import files
from dg_keras.errors import UserError

log = logging.getLogger(__name__)
RECEIPTS = ".dg_keras"
_SAMPLED_ITEMS = 64
_LOCKED_TARGETS = 16  # A gallery has more files than may be open. All are checked when replaced.
_LITTER = frozenset({RECEIPTS, ".lock", ".ds_store", "thumbs.db", "desktop.ini"})


class _Receipt(NamedTuple):
    checksums: list[str]
    sample: list[str]


@contextmanager
def claimed(
    targets: Iterable[Path],
    *,
    inputs: Iterable[Path] = (),
    made_from: Iterable[str] = (),
    set_aside: bool = False,
) -> Iterator[None]:
    """Keep `targets` for this block to write through `files.atomic`, or raise `UserError`.

    Each is checked now, so that no work is wasted, and again at the moment that it is replaced.

    Args:
        targets: files; or folders, all of whose files must be replaceable.
        inputs: the files that the command reads.
        made_from: a string for each item of the data, such as an image's digest. An earlier
            result is of the same data if most of its items are among them.
        set_aside: rename a file that someone else wrote or changed, and go on. This suits a
            folder that is a command's own, where nobody chose the files' names.
    """
    targets, items = list(targets), _hashes_of(made_from)
    _require_replaceable(targets, inputs, items, set_aside)
    sample = [f"{item:016x}" for item in items[:_SAMPLED_ITEMS].tolist()]

    def before_replacing(target: Path, new: Path) -> None:
        for path in _others_files(target, items, set_aside):
            kept = path.rename(files.spare_name(target.with_name(path.name)))
            log.info("%s may hold someone's changes, so it is kept as %s.", path, kept.name)
        # The last version's checksum too, since the receipt is written before the file.
        last = [_checksum(target)] if is_ours(target) else []
        receipt = _Receipt([_checksum(new), *last], sample)
        _receipt_path(target).parent.mkdir(exist_ok=True)
        _receipt_path(target).write_text(json.dumps(receipt._asdict()))

    with ExitStack() as stack:
        for target in targets[:_LOCKED_TARGETS]:
            _lock(target, stack)
        for folder in {target.parent for target in targets}:
            files.remove_abandoned(folder)
        for place in set(map(files.place_of, targets)):
            files.guards[place] = before_replacing
            stack.callback(files.guards.pop, place, None)
        yield


def require_replaceable(
    targets: Iterable[Path],
    *,
    inputs: Iterable[Path] = (),
    made_from: Iterable[str] = (),
    set_aside: bool = False,
) -> None:
    """Raise the error that `claimed` would raise now, and write nothing."""
    _require_replaceable(list(targets), inputs, _hashes_of(made_from), set_aside)


def _require_replaceable(
    targets: list[Path], inputs: Iterable[Path], items: np.ndarray, set_aside: bool
) -> None:
    for folder in {target.parent for target in targets}:
        place = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not place.is_dir():
            raise UserError(f"Cannot write in {folder}: {place} is not a folder.")
    if present := [target for target in targets if target.exists()]:
        _require_no_inputs(present, inputs)
        for target in present:
            _others_files(target, items, set_aside)


def is_ours(path: Path) -> bool:
    """Tell whether a path is as a command wrote it, so that deleting it loses nobody's work."""
    receipt = _receipt_of(path)
    return bool(receipt and path.exists() and _checksum(path) in receipt.checksums)


def _others_files(target: Path, items: np.ndarray, set_aside: bool) -> list[Path]:
    """List the files to set aside, or raise for one that must stay where it is."""
    if not target.exists():
        return []
    if not (target.is_file() or target.is_dir()):
        raise _refusal(target, "is not an ordinary file")
    if not (_entries(target) if target.is_dir() else target.stat().st_size):
        return []
    receipt, remedy = _receipt_of(target), ", or move or delete it first"
    sample = receipt.sample if receipt else []
    if items.size and sample and 2 * sum(_holds(items, each) for each in sample) <= len(sample):
        raise _refusal(target, "was made from other data", remedy)
    if is_ours(target):
        return []
    if target.is_dir() and not receipt:
        return [path for each in _entries(target) for path in _others_files(each, items, set_aside)]
    if set_aside:
        return [target]
    if receipt:
        raise _refusal(target, "has been changed since dg-keras wrote it", remedy)
    raise _refusal(target, "dg-keras has no record of writing", remedy)


def _require_no_inputs(targets: list[Path], inputs: Iterable[Path]) -> None:
    """Refuse a target that is an input. Inodes are compared, so that links do not hide one."""
    by_identity = {_identity(target): target for target in targets}
    folders = [target for target in targets if target.is_dir()]
    for given in filter(os.path.exists, inputs):
        if target := by_identity.get(_identity(given)):
            raise _refusal(target, "is an input of this command")
        for folder in folders:
            if given.resolve().is_relative_to(folder.resolve()):
                raise _refusal(folder, f"holds {given}, an input of this command")


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _refusal(path: Path, reason: str, remedy: str = "") -> UserError:
    return UserError(f"Will not overwrite {path}, which {reason}. Choose another name{remedy}.")


def _lock(target: Path, stack: ExitStack) -> None:
    """Keep other commands from a target until `stack` closes, and then leave no empty folder."""
    lock_file = _receipt_path(target).with_suffix(".lock")
    for folder in reversed(lock_file.parents):
        if not folder.exists():
            stack.callback(_remove_if_empty, folder)
    try:
        stack.enter_context(files.sole_use(lock_file))
    except TimeoutError:
        message = f"Another command is writing {target}. Wait for it, or choose another name."
        raise UserError(message) from None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _receipt_path(target: Path) -> Path:
    place = files.place_of(target)
    return place.parent / RECEIPTS / _short_hash(place.name)


def _receipt_of(target: Path) -> _Receipt | None:
    try:
        return _Receipt(**json.loads(_receipt_path(target).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _checksum(path: Path) -> str:
    if not path.is_dir():
        return files.sha256_of(path) if path.is_file() else ""
    listing = [(entry.name, _checksum(entry)) for entry in _entries(path)]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def _entries(folder: Path) -> list[Path]:
    """List a folder, without what a file browser or a command leaves in passing."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.name.casefold() not in _LITTER
        and not path.name.startswith(("._", files.PARTIAL_PREFIX))
    )


def _hashes_of(items: Iterable[str]) -> np.ndarray:
    """Give the distinct `_short_hash`es as sorted numbers, which take eight bytes each."""
    hashes = np.fromiter((int(_short_hash(item), 16) for item in items), np.uint64)
    hashes.sort()  # `np.unique` would take several times the room.
    return np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))


def _holds(hashes: np.ndarray, short_hash: str) -> bool:
    at = bisect_left(hashes, short_hash, key="{:016x}".format)
    return at < len(hashes) and f"{hashes[at]:016x}" == short_hash


def _short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "backslashreplace"), digest_size=8).hexdigest()
