"""The files that `predict` writes as its answers come: rows, counts, totals, COCO and maps."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from dg_keras import files, outputs
from dg_keras.data.dataset import file_of
from dg_keras.data.domains.side_table import Grouping, SideTable, read_side_table
from dg_keras.data.io import images
from dg_keras.data.io.text_files import csv_rows
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.geo.map_files import MapFiles
from dg_keras.pages import gallery
from dg_keras.predict.given_images import GivenImages, columns_to_total_by
from dg_keras.predict.model import Model
from dg_keras.runs.run_data import data_files
from dg_keras.tasks.predictions_csv import prediction_rows

log = logging.getLogger(__name__)
AddImage = Callable[[str, Prediction], None]
"""Adds an image to a file, given its name and its prediction."""


@dataclass(frozen=True)
class OutputFiles:
    """The flags that ask `predict` for files."""

    out: Path | None = None
    draw: Path | None = None
    coco: Path | None = None
    side_csv: Path | None = None
    total_by: Sequence[str] = ()
    geojson: Path | None = None
    plots: Path | None = None

    @classmethod
    def of(cls, total_by: str | Sequence[str] | None = (), **paths: str | Path | None) -> Self:
        given = {name: Path(path).expanduser() for name, path in paths.items() if path}
        columns = columns_to_total_by(total_by, given.get("side_csv"))
        if "side_csv" in given and "out" not in given:
            raise UserError("Totals are written beside the predictions, so --side_csv needs --out.")
        return cls(total_by=columns, **given)

    def beside(self, kind: str) -> Path:
        """Name the table of this kind that goes with `out`, such as found.counts.csv."""
        assert self.out
        return self.out.with_name(f"{self.out.stem}.{kind}.csv")


class PredictionWriter:
    """Writes the wanted files. It checks them as it is made, before the network is loaded.

    Attributes:
        targets: the files that it will write, by kind, but for the gallery's.
    """

    def __init__(self, model: Model, given: GivenImages, wanted: OutputFiles) -> None:
        self._model, self._given, self._wanted = model, given, wanted
        self.targets = _targets(model, wanted, has_copies=bool(given.copies))
        sources = wanted.side_csv, wanted.plots, *given.named.values()
        self._inputs = [*data_files(model.config), *filter(None, map(file_of, sources))]
        self._made_from = list(given.fingerprints.values())
        outputs.require_replaceable(
            self.targets.values(), inputs=self._inputs, made_from=self._made_from
        )
        if wanted.draw:
            if model.recorded.inputs == "features":
                raise UserError("This run's model takes features, so there is no image to draw on.")
            gallery.require_room(wanted.draw, list(given.named), self._made_from)
        table = self.targets.get("plots' counts")
        self.maps = MapFiles(given.named, model.classes, wanted.geojson, wanted.plots, table)
        self._totals = None
        if wanted.side_csv:
            self._totals = Totals(read_side_table(wanted.side_csv), wanted.total_by, given.named)

    @contextmanager
    def writing(self, threshold: float) -> Iterator[Callable[[str, Prediction | UserError], None]]:
        """Give a function that takes each image's prediction or fault. Files are whole after."""
        wanted, given, made_from = self._wanted, self._given, self._made_from
        claim = outputs.claimed(self.targets.values(), inputs=self._inputs, made_from=made_from)
        with claim, ExitStack() as stack:
            draw = wanted.draw and stack.enter_context(
                gallery.gallery_of_predictions(
                    wanted.draw, given.named, self._model.classes, threshold, made_from
                )
            )
            counters = [stack.enter_context(file) for file in self._files_of_counts()]
            add_rows = wanted.out and stack.enter_context(self._rows(wanted.out))

            def add(name: str, attempt: Prediction | UserError) -> None:
                if draw:
                    draw(name, attempt)
                if isinstance(attempt, UserError):
                    return
                if add_rows:
                    add_rows(name, attempt)
                for count in counters:
                    count(name, attempt.above(threshold))

            yield add
            if wanted.out:
                self._finish_beside()

    def _files_of_counts(self) -> Iterator[AbstractContextManager[AddImage]]:
        """Open each file that takes only the boxes that count."""
        wanted, classes = self._wanted, self._model.classes
        yield self.maps.tally(self._given.warn)
        if self._totals:
            yield self._totals.writing(self.targets["totals"], classes)
        if wanted.coco:
            yield _coco_file(wanted.coco, classes, self._given.named)
        if counts := self.targets.get("counts"):
            rows = partial(_count_rows, classes=classes)
            yield self._kept_if_stopped(rows, counts, wanted.beside("partial.counts"))

    @contextmanager
    def _rows(self, out: Path) -> Iterator[AddImage]:
        """Open the predictions file, in which each copy gets its original's rows."""
        given, copies_of = self._given, defaultdict(list)
        for copy, original in given.copies.items():
            if copy not in given.named:
                copies_of[original].append(copy)

        def add(name: str, prediction: Prediction) -> None:
            write(name, prediction)
            for copy in copies_of.get(name, ()):
                assert prediction.boxes is not None
                boxes = prediction.boxes * given.copy_scales.get(copy, 1)
                write(copy, replace(prediction, boxes=boxes))

        rows = partial(prediction_rows, number_columns=self._model.task.number_columns)
        # A stopped run's rows are all true, but must not replace those of a finished one.
        if_stopped = self._wanted.beside("partial") if out.exists() else out
        with self._kept_if_stopped(rows, out, if_stopped) as write:
            yield add

    @contextmanager
    def _kept_if_stopped(
        self, rows: Callable[[Path], AbstractContextManager[AddImage]], target: Path, kept: Path
    ) -> Iterator[AddImage]:
        """Write `target`; or, if the caller stops taking answers, the rows so far to `kept`."""
        stop = None
        with files.atomic(target) as staged:
            with rows(staged) as write:
                try:
                    yield write
                except GeneratorExit as error:
                    stop = error
            if stop:
                claim = outputs.claimed({kept} - {target}, made_from=self._made_from)
                with claim, files.atomic(kept) as path:
                    staged.replace(path)
                log.warning("Warning: not all images were predicted. %s has those that were.", kept)
                raise stop

    def _finish_beside(self) -> None:
        """List the copies, and remove earlier files that the new ones would contradict."""
        for kind in ("partial", "partial.counts", "copies"):
            if outputs.is_ours(stale := self._wanted.beside(kind)):
                stale.unlink()
        if path := self.targets.get("list of copies"):
            with csv_rows(path, ["image_name", "copy_of"]) as write:
                for names in self._given.copies.items():
                    write(names, ())


def _targets(model: Model, wanted: OutputFiles, *, has_copies: bool) -> dict[str, Path]:
    """Name the files to write, and refuse any that would replace another or a part of the run."""
    out, is_detector = wanted.out, model.task.counts_objects
    if (wanted.coco or wanted.side_csv) and not is_detector:
        raise UserError("--coco and --side_csv need a detector, but this run is a classifier.")
    asked = {
        "predictions": out,
        "counts": wanted.beside("counts") if out and is_detector else None,
        "totals": wanted.beside("totals") if wanted.side_csv else None,
        "COCO JSON": wanted.coco,
        "GeoJSON": wanted.geojson,
        "plots' counts": wanted.beside("plots") if out and wanted.plots else None,
        "list of copies": wanted.beside("copies") if out and has_copies else None,
    }
    targets = {kind: path for kind, path in asked.items() if path}
    taken = {wanted.side_csv.resolve(): "side CSV"} if wanted.side_csv else {}
    for kind, path in targets.items():
        if path in (out, wanted.coco, wanted.geojson) and model.folder.owns(path):
            raise UserError(f"{path} is part of the run in {model.path}. Choose another name.")
        if path.is_dir():
            raise UserError(f"The {kind} cannot be written to {path}, which is a folder.")
        if (other := taken.setdefault(path.resolve(), kind)) != kind:
            raise UserError(f"The {kind} would overwrite the {other}, {path}. Choose another name.")
    return targets


class Totals:
    """Counts summed over the images that agree in some columns of a side table."""

    def __init__(self, table: SideTable, columns: Sequence[str], names: Collection[str]) -> None:
        if not columns:
            raise table.nothing_to_total_by()
        self._grouping = Grouping(table, columns, names)
        if unlisted := self._grouping.unlisted:
            log.warning(
                "Warning: %s has no row for %s, such as %s. They are totalled under empty cells.",
                table.path,
                counted(len(unlisted), "image"),
                unlisted[0],
            )

    @contextmanager
    def writing(self, path: Path, classes: Sequence[str]) -> Iterator[AddImage]:
        """Sum the images that are added, and write the totals. Any other image counts as broken."""
        keys, read = self._grouping.keys, Counter[tuple[str, ...]]()
        counts = defaultdict[tuple[str, ...], Counter[str]](Counter)

        def add(name: str, sure: Prediction) -> None:
            counts[keys[name]].update(sure.labels)
            read[keys[name]] += 1

        yield add
        figures = ["mean_count", *_count_columns(classes)]
        with csv_rows(
            path, [*self._grouping.columns, "images", "broken_images", *figures]
        ) as write:
            for key, expected in sorted(Counter(keys.values()).items()):
                if read[key]:
                    mean = round(counts[key].total() / read[key], 2)
                    cells: list[Any] = [mean, *_count_cells(counts[key], classes)]
                else:  # A plot none of whose images could be read has no count, not one of zero.
                    cells = [""] * len(figures)
                write(key, [read[key], expected - read[key], *cells])


@contextmanager
def _count_rows(path: Path, classes: Sequence[str]) -> Iterator[AddImage]:
    with csv_rows(path, ["image_name", *_count_columns(classes)]) as write:
        yield lambda name, sure: write([name], _count_cells(Counter(sure.labels), classes))


def _count_columns(classes: Sequence[str]) -> list[str]:
    return ["count", *(f"count_{name}" for name in classes if len(classes) > 1)]


def _count_cells(counts: Counter[str], classes: Sequence[str]) -> list[int]:
    return [counts.total(), *(counts[name] for name in classes if len(classes) > 1)]


@contextmanager
def _coco_file(
    path: Path, classes: Sequence[str], named: Mapping[str, images.Source]
) -> Iterator[AddImage]:
    """Open a COCO data set. Boxes go to the file as they come; only the images wait for the end."""
    ids = {name: number for number, name in enumerate(classes, start=1)}
    listed: list[dict[str, Any]] = []
    written = 0

    def add(name: str, sure: Prediction) -> None:
        nonlocal written
        assert sure.boxes is not None
        width, height = images.upright_size(named[name])
        listed.append({"id": len(listed) + 1, "file_name": name, "width": width, "height": height})
        boxes = sure.boxes.astype(float).round(2).tolist()
        for label, score, box in zip(sure.labels, sure.scores, boxes, strict=True):
            across, down = round(box[2] - box[0], 2), round(box[3] - box[1], 2)
            annotation = {
                "id": written + 1,
                "image_id": len(listed),
                "category_id": ids[label],
                "bbox": [*box[:2], across, down],
                "area": round(across * down, 2),
                "segmentation": [],
                "iscrowd": 0,
                "score": round(float(score), 4),
            }
            file.write((",\n" if written else "\n") + json.dumps(annotation))
            written += 1

    with files.atomic(path) as staged, staged.open("w", encoding="utf-8") as file:
        categories = [{"id": number, "name": name} for name, number in ids.items()]
        file.write(f'{{"categories": {json.dumps(categories)},\n"annotations": [')
        yield add
        file.write(f'\n],\n"images": {json.dumps(listed)}}}\n')
