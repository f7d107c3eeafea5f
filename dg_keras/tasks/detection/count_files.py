"""The files of counts that `predict` writes for a detector: by image, and totals by a side CSV."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from dg_keras.data.domains.side_table import Grouping, SideTable
from dg_keras.data.io import images
from dg_keras.data.io.csv_output import csv_rows
from dg_keras.data.model_output import Prediction
from dg_keras.errors import counted
from dg_keras.tasks.detection.coco_output import coco_file

log = logging.getLogger(__name__)
Tally = Callable[[str, Prediction], None]
"""Takes an image's name and its counted boxes."""


@contextmanager
def count_rows(path: Path, classes: Sequence[str]) -> Iterator[Tally]:
    with csv_rows(path, ["image_name", *_columns(classes)]) as write:
        yield lambda name, sure: write([name], _cells(Counter(sure.labels), classes))


@contextmanager
def coco_boxes(
    path: Path, classes: Sequence[str], named: Mapping[str, images.Source]
) -> Iterator[Tally]:
    with coco_file(path, classes) as coco:
        yield lambda name, sure: coco.add(name, images.upright_size(named[name]), sure)


class Totals:
    """Counts summed over the images that agree in some columns of a side table."""

    def __init__(self, table: SideTable, columns: Sequence[str], names: Collection[str]) -> None:
        """Every image is looked up at once, so that a fault shows before the slow work."""
        if not columns:
            raise table.nothing_to_total_by()
        grouping = Grouping(table, columns, names)
        self.unlisted = grouping.unlisted
        if unlisted := self.unlisted:
            log.warning(
                "Warning: %s has no row for %s, such as %s. They are totalled under empty cells.",
                *(table.path, counted(len(unlisted), "image"), unlisted[0]),
            )
        self._columns, self._keys = grouping.columns, grouping.keys
        self._counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        self._images: Counter[tuple[str, ...]] = Counter()

    @contextmanager
    def tally(self, path: Path, classes: Sequence[str]) -> Iterator[Tally]:
        yield lambda name, sure: self.add(name, Counter(sure.labels))
        self.write(path, classes)

    def add(self, name: str, counts: Counter[str]) -> None:
        self._counts[self._keys[name]] += counts
        self._images[self._keys[name]] += 1

    def write(self, path: Path, classes: Sequence[str]) -> None:
        """An image that was never added is a broken one, which its total lacks."""
        header = [*self._columns, "images", "broken_images", "mean_count", *_columns(classes)]
        with csv_rows(path, header) as write:
            for key, expected in sorted(Counter(self._keys.values()).items()):
                read, counts = self._images[key], self._counts[key]
                # A plot none of whose images could be read has no count, not one of zero.
                numbers = [round(counts.total() / (read or 1), 2), *_cells(counts, classes)]
                write(key, [read, expected - read, *(n if read else "" for n in numbers)])


def _columns(classes: Sequence[str]) -> list[str]:
    return ["count", *(f"count_{name}" for name in classes if len(classes) > 1)]


def _cells(counts: Counter[str], classes: Sequence[str]) -> list[int]:
    return [counts.total(), *(counts[name] for name in classes if len(classes) > 1)]
