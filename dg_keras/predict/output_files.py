"""The files that `predict` writes as its answers come. Needs no TensorFlow."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from dg_keras import files, outputs
from dg_keras.data.dataset import file_of
from dg_keras.data.domains.side_table import Grouping, SideTable, read_side_table
from dg_keras.data.io import images
from dg_keras.data.io.text_files import csv_rows
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.files import atomic
from dg_keras.geo.map_files import MapFiles
from dg_keras.pages import gallery
from dg_keras.predict.given_images import GivenImages
from dg_keras.tasks.output_files import OutputFiles
from dg_keras.tasks.predictions_csv import prediction_rows
from dg_keras.tasks.task import Task

# SEAM Predictions as a COCO data set, which a labelling tool can import for correction.


class CocoWriter:
    """Boxes go to the file as they come; only the short list of images waits for the end."""

    def __init__(self, file: TextIO, classes: Sequence[str]) -> None:
        self._file, self._boxes_written = file, 0
        self._ids = {name: number for number, name in enumerate(classes, start=1)}
        self._images: list[dict[str, Any]] = []
        categories = [{"id": number, "name": name} for name, number in self._ids.items()]
        file.write(f'{{"categories": {json.dumps(categories)},\n"annotations": [')

    def add(self, name: str, size: tuple[int, int], prediction: Prediction) -> None:
        image_id = len(self._images) + 1
        self._images.append(
            {"id": image_id, "file_name": name, "width": size[0], "height": size[1]}
        )
        boxes = [] if prediction.boxes is None else prediction.boxes.astype(float).round(2).tolist()
        for label, score, box in zip(prediction.labels, prediction.scores, boxes, strict=True):
            width, height = round(box[2] - box[0], 2), round(box[3] - box[1], 2)
            annotation = {
                "id": self._boxes_written + 1,
                "image_id": image_id,
                "category_id": self._ids[label],
                "bbox": [*box[:2], width, height],
                "area": round(width * height, 2),
                "segmentation": [],
                "iscrowd": 0,
                "score": round(float(score), 4),
            }
            self._file.write(f"{',' * bool(self._boxes_written)}\n{json.dumps(annotation)}")
            self._boxes_written += 1

    def finish(self) -> None:
        self._file.write(f'\n],\n"images": {json.dumps(self._images)}}}\n')


@contextmanager
def coco_file(path: Path, classes: Sequence[str]) -> Iterator[CocoWriter]:
    with atomic(path) as staged, staged.open("w", encoding="utf-8") as file:
        writer = CocoWriter(file, classes)
        yield writer
        writer.finish()


# SEAM The files of counts that `predict` writes for a detector: by image, and totals by a side CSV.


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


log = logging.getLogger(__name__)


class PredictionFiles:
    """Made before the model is opened, so that a user's mistakes show at once.

    Attributes:
        targets: by kind, the files that it will write, the gallery's aside.
    """

    def __init__(
        self,
        wanted: OutputFiles,
        given: GivenImages,
        task: Task,
        classes: Sequence[str],
        other_inputs: Sequence[Path],
    ) -> None:
        self._wanted, self._given, self._task, self._classes = wanted, given, task, classes
        self.targets = {"predictions": wanted.out} if wanted.out else {}
        self.targets |= task.further_files(wanted)
        if wanted.out and given.copies:
            self.targets["list of copies"] = wanted.beside("copies")
        _require_distinct_files(self.targets, wanted.side_csv)
        sources = wanted.side_csv, wanted.plots, *given.named.values()
        self._inputs = [*other_inputs, *filter(None, map(file_of, sources))]
        self._made_from = list(given.fingerprints.values())
        outputs.require_replaceable(
            self.targets.values(), inputs=self._inputs, made_from=self._made_from
        )
        if wanted.draw:
            gallery.require_room(wanted.draw, list(given.named), self._made_from)
        table = self.targets.get("plots' counts")
        self.maps = MapFiles(given.named, classes, wanted.geojson, wanted.plots, table)
        side_table = wanted.side_csv and read_side_table(wanted.side_csv)
        self._totals = side_table and Totals(side_table, wanted.total_by, given.named)

    @contextmanager
    def writing(self, threshold: float) -> Iterator[Callable[[str, Prediction | UserError], None]]:
        """A function that takes each image's prediction or fault. Files are whole at the end."""
        wanted, given, copies_of = self._wanted, self._given, defaultdict(list)
        for copy, original in given.copies.items():
            if copy not in given.named:
                copies_of[original].append(copy)
        with ExitStack() as stack:
            stack.enter_context(
                outputs.claimed(
                    self.targets.values(), inputs=self._inputs, made_from=self._made_from
                )
            )
            draw = wanted.draw and stack.enter_context(
                gallery.gallery_of_predictions(
                    wanted.draw, given.named, self._classes, threshold, self._made_from
                )
            )
            tallies = [stack.enter_context(tally) for tally in self._tallies()]
            write = wanted.out and stack.enter_context(self._prediction_rows(wanted.out))

            def add(name: str, attempt: Prediction | UserError) -> None:
                if draw:
                    draw(name, attempt)
                if isinstance(attempt, UserError):
                    return
                if write:
                    write(name, attempt)
                    for copy in copies_of.get(name, ()):
                        write(copy, given.on_copy(copy, attempt))
                for tally in tallies:
                    tally(name, attempt.above(threshold))

            yield add
            if wanted.out:
                self._finish_beside()

    def _tallies(self) -> Iterator[AbstractContextManager[Tally]]:
        wanted, classes = self._wanted, self._classes
        yield self.maps.tally(self._given.warn)
        if self._totals:
            yield self._totals.tally(self.targets["totals"], classes)
        if wanted.coco:
            yield coco_boxes(wanted.coco, classes, self._given.named)
        if counts := self.targets.get("counts"):
            rows = partial(count_rows, classes=classes)
            yield self._kept_if_left(rows, counts, wanted.beside("partial.counts"))

    def _prediction_rows(self, out: Path) -> AbstractContextManager[Tally]:
        """The rows so far are all true, but must not replace those of a finished run."""
        rows = partial(prediction_rows, number_columns=self._task.number_columns)
        return self._kept_if_left(
            rows, out, self._wanted.beside("partial") if out.exists() else out
        )

    @contextmanager
    def _kept_if_left(
        self, rows: Callable[[Path], AbstractContextManager[Tally]], target: Path, if_left: Path
    ) -> Iterator[Tally]:
        """Write `target`; or, if the caller stops taking answers, its rows so far at `if_left`."""
        left = None
        with files.atomic(target) as staged:
            with rows(staged) as write:
                try:
                    yield write
                except GeneratorExit as leaving:
                    left = leaving
            if left:
                unclaimed = [if_left] if if_left != target else []
                with (
                    outputs.claimed(unclaimed, made_from=self._made_from),
                    files.atomic(if_left) as kept,
                ):
                    staged.replace(kept)
                log.warning(
                    "Warning: not all images were predicted. %s has those that were.", if_left
                )
                raise left

    def _finish_beside(self) -> None:
        """List the copies, and remove earlier files that the new ones would contradict."""
        for kind in ("partial", "partial.counts", "copies"):
            if outputs.is_ours(stale := self._wanted.beside(kind)):
                stale.unlink()
        if path := self.targets.get("list of copies"):
            with csv_rows(path, ["image_name", "copy_of"]) as write:
                for names in self._given.copies.items():
                    write(names, ())


def _require_distinct_files(targets: dict[str, Path], side_csv: Path | None) -> None:
    taken = {side_csv.resolve(): "side CSV"} if side_csv else {}
    for kind, path in targets.items():
        if path.is_dir():
            raise UserError(f"The {kind} cannot be written to {path}, which is a folder.")
        if (other := taken.setdefault(path.resolve(), kind)) != kind:
            raise UserError(f"The {kind} would overwrite the {other}, {path}. Choose another name.")
