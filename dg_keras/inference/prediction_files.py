"""The files that `predict` writes as its answers come. Needs no TensorFlow."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from dg_keras import files, outputs
from dg_keras.data.dataset import file_of
from dg_keras.data.domains.side_table import read_side_table
from dg_keras.data.io.csv_output import csv_rows
from dg_keras.data.model_output import Prediction
from dg_keras.errors import UserError
from dg_keras.geo.map_files import MapFiles
from dg_keras.inference import gallery
from dg_keras.inference.given_images import GivenImages
from dg_keras.tasks.detection.count_files import Tally, Totals, coco_boxes, count_rows
from dg_keras.tasks.output_files import OutputFiles
from dg_keras.tasks.predictions_csv import prediction_rows
from dg_keras.tasks.task import Task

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
