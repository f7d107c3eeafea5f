"""A dictionary that lies in a temporary file, for what is known of each of a million photos."""

import pickle
import sqlite3
import weakref
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from pathlib import Path
from typing import Any, TypeVar

from dg_keras.data.io.bands import Banded
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.data.prediction import Scale

Value = TypeVar("Value")
ROWS_AT_ONCE = 256
_SMALL = (Path, Banded, ImageFacts, Scale, tuple, str, int, type(None))
"""The values that go to the file. Others stay as they are: pictures, errors and mosaics."""
_SET_UP = """
    PRAGMA temp_store = FILE; PRAGMA journal_mode = OFF; PRAGMA cache_size = -256;
    CREATE TABLE items (name BLOB UNIQUE, value);
"""
_SET = "INSERT INTO items VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"


class DiskDict(Mapping[str, Value]):
    """Values by name, in the order in which they came. None is ever removed.

    SQLite keeps 256 kB in memory, and only then opens a file, which has no name and so outlives no
    kill.
    """

    def __init__(self, items: Iterable[tuple[str, Value]] = ()) -> None:
        self._held: list[Value] = []
        self._fault = ""
        # A program may take its answers in another thread.
        self._database = sqlite3.connect("", check_same_thread=False)
        # Not at exit, when an unfinished `predict_each` still needs it.
        weakref.finalize(self, self._database.close).atexit = False
        self._database.executescript(_SET_UP)
        for name, value in items:
            self[name] = value

    def __setitem__(self, name: str, value: Value) -> None:
        stored: bytes | int = len(self._held)
        if isinstance(value, _SMALL):
            stored = pickle.dumps(value)
        else:
            self._held.append(value)
        self._run(_SET, _encoded(name), stored)

    def __getitem__(self, name: str) -> Value:
        for (stored,) in self._run("SELECT value FROM items WHERE name = ?", _encoded(name)):
            return self._value_of(stored)
        raise KeyError(name)

    def __contains__(self, name: Any) -> bool:
        return bool(self._run("SELECT 1 FROM items WHERE name = ?", _encoded(name)))

    def __len__(self) -> int:
        return self._run("SELECT max(rowid) FROM items")[0][0] or 0

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._rows(range(len(self))))

    def items(self) -> ItemsView[str, Value]:
        return _Items(self)

    def values(self) -> ValuesView[Value]:
        return _Values(self)

    def setdefault(self, name: str, value: Value) -> Value:
        if name in self:
            return self[name]
        self[name] = value
        return value

    def items_at(self, positions: range) -> Iterator[tuple[str, Value]]:
        return ((name, self._value_of(stored)) for name, stored in self._rows(positions))

    def _rows(self, positions: range) -> Iterator[tuple[str, bytes | int]]:
        query = "SELECT name, value FROM items WHERE rowid > ? AND rowid <= ? ORDER BY rowid"
        for start in positions[::ROWS_AT_ONCE]:
            for name, stored in self._run(query, start, min(start + ROWS_AT_ONCE, positions.stop)):
                yield name.decode(errors="surrogatepass"), stored

    def _value_of(self, stored: bytes | int) -> Value:
        return self._held[stored] if isinstance(stored, int) else pickle.loads(stored)

    def _run(self, statement: str, *arguments: object) -> list[Any]:
        try:
            if not self._fault:
                return self._database.execute(statement, arguments).fetchall()
        except sqlite3.OperationalError as error:
            self._fault = str(error)  # Rows may be lost, so every later use must fail too.
        raise OSError(
            f"Could not keep the list of the images among the temporary files: {self._fault}. "
            "Make room there, or name another folder with TMPDIR, and repeat the command."
        )


class _Items(ItemsView[str, Value]):
    _mapping: DiskDict[Value]

    def __iter__(self) -> Iterator[tuple[str, Value]]:
        return self._mapping.items_at(range(len(self)))


class _Values(ValuesView[Value]):
    _mapping: DiskDict[Value]

    def __iter__(self) -> Iterator[Value]:
        return (value for _, value in self._mapping.items())


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")  # A file's name need not be valid text.
