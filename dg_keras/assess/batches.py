"""The batches in which a site's images came, such as its dates, and the counts made so far.

A sample is random only among the images that were there when it was drawn. So a record in the
assessment's folder keeps each batch's images, and a later batch gets a small sample of its own.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras import files
from dg_keras.assess.estimates import Group
from dg_keras.assess.sample import FEWEST_PER_BATCH, PER_STRATUM, numbered
from dg_keras.assess.sheet import found_again
from dg_keras.errors import UserError
from dg_keras.runs.seen_images import file_digest

RECORD_NAME = ".batches.json"
WITNESSES = 3


@dataclass
class _Batch:
    """Images under the names by which they were drawn. Those may since have gained a folder."""

    names: list[str]
    digests: dict[str, str] = field(default_factory=dict)
    """Of those that were counted; and of a few more, by which to find the batch again."""
    answers: dict[str, Any] = field(default_factory=dict)


class Batches:
    """A site's batches, by the first of `folders` that has a record. Other images make a new one.

    Attributes:
        batch_of: the number of each image's batch.
        drawn_as: the name by which each image was first drawn.
        answers: the recorded hand counts of the images that are still as they were.
    """

    def __init__(self, folders: Sequence[Path], named: Mapping[str, Any], seed: int) -> None:
        self._named, self._seed = named, seed
        self._record = next(filter(None, (_read(folder, seed) for folder in folders)), [])
        self.batch_of: dict[str, int] = {}
        self.drawn_as: dict[str, str] = {}
        self.answers: dict[str, Any] = {}
        for number, batch in enumerate(self._record):
            here = {
                name: found_again(name, digest, named) for name, digest in batch.digests.items()
            }
            folder = next((now.removesuffix(name) for name, now in here.items() if now), "")
            for name in batch.names:
                if folder + name in named and folder + name not in self.batch_of:
                    self.batch_of[folder + name], self.drawn_as[folder + name] = number, name
            self.answers |= {
                now: batch.answers[n] for n, now in here.items() if now and n in batch.answers
            }
        self._add([name for name in named if name not in self.batch_of])

    @property
    def are_several(self) -> bool:
        return len(set(self.batch_of.values())) > 1

    def among(self, names: Sequence[str]) -> list[np.ndarray]:
        """Give the positions of each batch's images."""
        return _positions(np.array([self.batch_of[name] for name in names]))

    def divide(self, batches: Sequence[Sequence[str]]) -> None:
        """Take these batches in place of the record's."""
        self._record = []
        for names in batches:
            self._add(names)

    def write(self, folder: Path, names: Sequence[str], answers: Mapping[str, Any] | None) -> None:
        """Record the batches of the readable images, `names`; and `answers` in place of theirs."""
        for name in names:
            batch, first_name = self._record[self.batch_of[name]], self.drawn_as[name]
            if answers is not None:
                batch.answers.pop(first_name, None)
            if answers and name in answers:
                batch.answers[first_name] = answers[name]
            if (answers and name in answers) or len(batch.digests) < WITNESSES:
                with suppress(UserError):
                    batch.digests[first_name] = file_digest(self._named[name])
        record = {"seed": self._seed, "batches": list(map(vars, self._record))}
        files.write_text(folder / RECORD_NAME, json.dumps(record))

    def _add(self, names: Sequence[str]) -> None:
        if names:
            self.batch_of |= dict.fromkeys(names, len(self._record))
            self.drawn_as |= {name: self.drawn_as.get(name, name) for name in names}
            self._record.append(_Batch([self.drawn_as[name] for name in names]))


def likely_batches(
    names: Sequence[str], groups: Sequence[Group], is_listed: np.ndarray
) -> Iterator[list[np.ndarray]]:
    """Yield the ways in which images may have come, for a sheet that was parted from its record.

    A batch is made of whole folders, or of a column's values, and they must be large: among small
    ones, images that were picked by eye would pass for a sample.
    """
    folders = [tuple(name.split("/")[:-1]) for name in names]
    for keys in (groups, folders):
        for column in range(max(map(len, keys))):
            parts = numbered(key[column : column + 1] for key in keys)
            listed, sizes = np.bincount(parts, is_listed), np.bincount(parts)
            if sizes.mean() > PER_STRATUM and (listed < sizes)[listed > 0].any():
                yield _positions(listed[parts] == 0)
                if listed[listed > 0].min() >= FEWEST_PER_BATCH:
                    yield sorted(_positions(parts), key=lambda rows: -is_listed[rows].sum())


def _positions(numbers: np.ndarray) -> list[np.ndarray]:
    return [np.flatnonzero(numbers == number) for number in np.unique(numbers)]


def _read(folder: Path, seed: int) -> list[_Batch]:
    with suppress(OSError, ValueError, TypeError, KeyError):
        record = json.loads((folder / RECORD_NAME).read_bytes())
        if record["seed"] == seed:
            return [_Batch(**batch) for batch in record["batches"]]
    return []
