"""The store of what a model has found in images, in the cache. It needs no TensorFlow.

A model has a folder of chunks. Each process appends to a chunk of its own, so there are no locks,
and a million answers take a few hundred files. A chunk is a row of frames, one for each unit of
work: a count, a table of keys, lengths and CRCs, and then the records. A frame that a kill or a
full disk cut short is passed over, as is a record whose CRC is wrong, and is computed again.
"""

import atexit
import hashlib
import json
import logging
import math
import os
import shutil
import struct
import tempfile
import threading
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras import files
from dg_keras.cache.folder import Room
from dg_keras.data.prediction import Observation, Prediction

log = logging.getLogger(__name__)
VERSION = 1  # Raise it with any change to a chunk's layout. Keys already hold the source's digest.
CHUNK_BYTES = 32 << 20
Record = dict[str, Any]
"""What is known under a key, by name: arrays, predictions, observations and whatever JSON holds."""
_HEADER = struct.Struct("<II")  # A frame's number of records, and the CRC of their table.
_ENTRY = np.dtype([("key", "<u8"), ("length", "<u4"), ("crc", "<u4")])
_PLACE = np.dtype([("chunk", "<u4"), ("start", "<u8"), ("length", "<u4"), ("crc", "<u4")])


def key_of(*parts: object) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).digest()


def store_of(checksum: str, note: str, cache_gb: float) -> "AnswerStore":
    """Open the store of the model with this checksum for a job. `note` tells people what it is."""
    store = _opened(files.cache_dir().absolute() / "answers" / f"{checksum}-v{VERSION}")
    store.begin(note, cache_gb)
    return store


class AnswerStore:
    """Records by key. Only their keys and places are in memory, at 28 bytes each."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, threading.Lock()
        self._note, self._cache_gb = "", 0.0
        self._used: set[Path] = set()
        self._forget()

    def begin(self, note: str, cache_gb: float) -> None:
        """Start a job, which sees all that any process has stored by now."""
        with self._lock:
            self._note, self._cache_gb, self._used = note, cache_gb, set()
            if any(_size_of(path) < end for path, end in self._ends.items()):
                self._forget()
            with suppress(OSError):
                for path in sorted(self.folder.glob("*.chunk")):
                    self._scan(path)

    def read(self, key: bytes) -> Record:
        """Join the records of a key, the later over the earlier."""
        record: Record = {}
        short = np.uint64(int.from_bytes(key[:8], "little"))
        with self._lock:
            for keys, places in self._index:
                at = int(keys.searchsorted(short))
                while at < len(keys) and keys[at] == short:
                    record |= self._record_at(key, *places[at].item())
                    at += 1
        return record

    def add(self, records: Mapping[bytes, Record]) -> None:
        """Keep the records of one unit of work: all of them, or after a crash none."""
        if not records:
            return
        bodies = {key: _packed(record) for key, record in records.items()}
        entries = [
            (int.from_bytes(key[:8], "little"), len(body), zlib.crc32(key + body))
            for key, body in bodies.items()
        ]
        table = np.array(entries, _ENTRY).tobytes()
        frame = b"".join([_HEADER.pack(len(entries), zlib.crc32(table)), table, *bodies.values()])
        with self._lock, files.writing(self.folder):
            path = self._chunk_to_write()
            with path.open("ab") as file:
                file.write(frame)
            self._scan(path)
            self._used.add(path)

    def _forget(self) -> None:
        self._chunks: list[Path] = []
        self._ends: dict[Path, int] = {}  # Of each chunk's last whole frame.
        self._index: list[tuple[np.ndarray, np.ndarray]] = []  # Parts, each sorted by key.
        self._own: tuple[int, Path] | None = None  # The process that writes, and its chunk.

    def _record_at(self, key: bytes, chunk: int, start: int, length: int, crc: int) -> Record:
        path = self._chunks[chunk]
        with suppress(OSError), path.open("rb", buffering=0) as file:
            file.seek(start)
            if zlib.crc32(key + (body := file.read(length))) == crc:
                if path not in self._used:
                    self._used.add(path)
                    files.mark_used(path)
                return _unpacked(body)
        return {}

    def _scan(self, path: Path) -> None:
        """Index the frames that a chunk has gained."""
        if path not in self._ends:
            self._chunks.append(path)
        start, size = self._ends.setdefault(path, 0), _size_of(path)
        frames = list(_frames(path, start, size)) if start < size else []
        if not frames:
            return
        table, starts = map(np.concatenate, zip(*frames, strict=True))
        self._ends[path] = int(starts[-1] + table["length"][-1])
        keys, places = table["key"], np.empty(len(table), _PLACE)
        places["chunk"], places["start"] = self._chunks.index(path), starts
        places["length"], places["crc"] = table["length"], table["crc"]
        # Parts of like size are joined, so that there are few and none is sorted often.
        while self._index and len(self._index[-1][0]) <= 4 * len(keys):
            keys, places = map(np.concatenate, zip(self._index.pop(), (keys, places), strict=True))
        order = np.argsort(keys, kind="stable")
        self._index.append((keys[order], places[order]))

    def _chunk_to_write(self) -> Path:
        """Give this process's chunk; or a new one, if that is full or is not as it was left."""
        if self._own:
            process, path = self._own
            if (
                process == os.getpid()
                and 0 < _size_of(path) == self._ends.get(path, 0) < CHUNK_BYTES
            ):
                return path
        for used in self._used:  # So that other commands see that this job still needs them.
            files.mark_used(used)
        path = self.folder / f"{time.time_ns():016x}{uuid.uuid4().hex[:16]}.chunk"
        try:
            if self._cache_gb:
                Room(self._cache_gb, self._used).make(0)
            if not (note := self.folder / files.NOTE_NAME).exists():
                files.write_text(note, self._note)
            with files.writing(self.folder):
                path.touch()
        except files.NoRoom:
            raise
        except OSError as error:
            path = _folder_in_place_of(self.folder, error.strerror) / path.name
        self._own = os.getpid(), path
        return path


_opened = lru_cache(maxsize=4)(AnswerStore)  # A program may predict one frame at a time.


@lru_cache
def _folder_in_place_of(folder: Path, fault: str) -> Path:
    log.warning(
        "Warning: %s cannot be written (%s), so no answer is kept for a later command. "
        "DG_KERAS_CACHE chooses the cache's folder.",
        folder,
        fault,
    )
    temporary = tempfile.mkdtemp(prefix="dg_keras-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)


def _size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _frames(path: Path, start: int, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the table of each whole frame from `start` on, and where its records start."""
    with suppress(OSError, struct.error), path.open("rb") as file:
        while True:
            file.seek(start)
            count, crc = _HEADER.unpack(file.read(_HEADER.size))
            start += _HEADER.size + count * _ENTRY.itemsize
            if not count or start > size:
                return
            if zlib.crc32(raw := file.read(count * _ENTRY.itemsize)) != crc:
                return
            table = np.frombuffer(raw, _ENTRY)
            ends = start + np.cumsum(table["length"], dtype=np.int64)
            if (start := int(ends[-1])) > size:
                return
            yield table, ends - table["length"]


def _packed(record: Record) -> bytes:
    """Encode a record as JSON and raw arrays. A pickle in a shared cache could run code."""
    arrays = bytearray()

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            start = len(arrays)
            arrays.extend(value.tobytes())
            return {"array": [value.shape, value.dtype.str, start]}
        return {type(value).__name__: [getattr(value, each.name) for each in fields(value)]}

    text = zlib.compress(json.dumps(record, default=plain, separators=(",", ":")).encode(), 1)
    return b"".join([len(text).to_bytes(4), text, arrays])


def _unpacked(body: bytes) -> Record:
    end = 4 + int.from_bytes(body[:4])

    def rebuilt(plain: dict[str, Any]) -> Any:
        match plain:
            case {"array": [shape, kind, start]}:
                return (
                    np.frombuffer(body, kind, math.prod(shape), end + start).reshape(shape).copy()
                )
            case {"Observation": values}:
                return Observation(*values)
            case {"Prediction": [labels, *others]}:
                return Prediction(tuple(labels), *others)
        return plain

    record: Record = json.loads(zlib.decompress(body[4:end]), object_hook=rebuilt)
    return record
