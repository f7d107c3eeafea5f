"""The files that `predict` writes as its answers come: rows, counts, totals, COCO and maps."""

import itertools
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from dg_keras import files, outputs
from dg_keras.data.dataset import file_of
from dg_keras.data.domains.side_table import Grouping, SideTable, read_side_table
from dg_keras.data.io import images
from dg_keras.data.io.text_files import csv_rows
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.geo.map_files import MapFiles
from dg_keras.pages import gallery
from dg_keras.predict.classified import Classified, classified_rows
from dg_keras.predict.disk_dict import DiskDict
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.runs.run_data import data_files
from dg_keras.tasks.predictions_csv import prediction_rows

log = logging.getLogger(__name__)
AddImage = Callable[[str, Prediction], None]
"""A function that adds an image to a file, given its name and its prediction."""
AddAttempt = Callable[[str, Prediction | UserError, Classified | None], None]
"""One that adds an image to all the files, given its prediction or fault, and any label."""
Add = TypeVar("Add")


class PredictionWriter:
    """Writes the files that `paths` asks for, by flag. It checks them before the network is loaded.

    Attributes:
        targets: the files that it will write, by kind, but for the gallery's.
    """

    def __init__(
        self,
        model: Model,
        given: GivenImages,
        paths: dict[str, Path],
        total_by: Sequence[str],
        with_accepted: bool = False,
    ) -> None:
        self._with_accepted = with_accepted
        self._has_totals = bool(total_by or "side_csv" in paths)
        self._model, self._given, self._paths = model, given, paths
        self.targets = self._targets()
        side_csv, plots = paths.get("side_csv"), paths.get("plots")
        self._made_from = given.fingerprints.values()
        outputs.require_replaceable(
            self.targets.values(), inputs=self._inputs(), made_from=self._made_from
        )
        if "draw" in paths:
            if model.recorded.inputs == "features":
                raise UserError("This run's model takes features, so there is no image to draw on.")
            gallery.require_room(paths["draw"], list(given.named), self._made_from)
        table = self.targets.get("plots' counts")
        self.maps = MapFiles(given.named, model.classes, paths.get("geojson"), plots, table)
        side_table = read_side_table(side_csv) if side_csv else None
        self._totals = self._has_totals and Totals(side_table, total_by, given.named)

    @contextmanager
    def writing(self, threshold: float) -> Iterator[AddAttempt]:
        """Give a function that takes each image's prediction or fault. Files are whole after."""
        named, classes, targets = self._given.named, self._model.classes, self.targets
        claim = outputs.claimed(targets.values(), inputs=self._inputs(), made_from=self._made_from)
        with claim, ExitStack() as stack:
            opened, folder = stack.enter_context, self._paths.get("draw")
            draw = folder and opened(
                gallery.gallery_of_predictions(folder, named, classes, threshold, self._made_from)
            )
            counters = [opened(self.maps.tally(self._given.warn))]
            if self._totals:
                counters.append(opened(self._totals.writing(targets["totals"], classes)))
            if "COCO JSON" in targets:
                counters.append(opened(_coco_file(targets["COCO JSON"], classes, named)))
            if "counts" in targets:
                rows, kept = partial(_count_rows, classes=classes), self._beside("partial.counts")
                counters.append(opened(self._kept_if_stopped(rows, targets["counts"], kept)))
            add_scale = opened(self._scales()) if "scales" in targets else None
            out, add_boxes, add_label = self._paths.get("out"), None, None
            if out and self._model.task.counts_objects:
                add_boxes = opened(self._box_rows(out))
            elif out:
                labels = partial(classified_rows, with_accepted=self._with_accepted)
                add_label = opened(self._predictions_file(labels, out))

            def add(name: str, attempt: Prediction | UserError, label: Classified | None) -> None:
                if draw:
                    draw(name, attempt, label.in_words() if label else ())
                if isinstance(attempt, UserError):
                    return
                if add_label and label:
                    add_label(label)
                if add_boxes:
                    add_boxes(name, attempt)
                if add_scale:
                    add_scale(name, attempt)
                for count in counters:
                    count(name, attempt.above(threshold))

            yield add
            if out:
                self._finish_beside()

    def _inputs(self) -> Iterator[Path]:
        tables = map(self._paths.get, ("side_csv", "plots"))
        sources = itertools.chain(tables, self._given.named.values())
        return itertools.chain(data_files(self._model.config), filter(None, map(file_of, sources)))

    @contextmanager
    def _scales(self) -> Iterator[AddImage]:
        def add(name: str, prediction: Prediction) -> None:
            assert prediction.scale
            write([name], [f"{prediction.scale.factor:.4g}", prediction.scale.how])

        with csv_rows(self.targets["scales"], ["image_name", "scale", "from"]) as write:
            yield add

    @contextmanager
    def _box_rows(self, out: Path) -> Iterator[AddImage]:
        """Open a detector's predictions file, in which each copy gets its original's rows."""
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
        with self._predictions_file(rows, out) as write:
            yield add

    def _predictions_file(
        self, rows: Callable[[Path], AbstractContextManager[Add]], out: Path
    ) -> AbstractContextManager[Add]:
        # A stopped run's rows are all true, but must not replace those of a finished one.
        return self._kept_if_stopped(rows, out, self._beside("partial") if out.exists() else out)

    @contextmanager
    def _kept_if_stopped(
        self, rows: Callable[[Path], AbstractContextManager[Add]], target: Path, kept: Path
    ) -> Iterator[Add]:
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
            if outputs.is_ours(stale := self._beside(kind)):
                stale.unlink()
        if path := self.targets.get("list of copies"):
            with csv_rows(path, ["image_name", "copy_of"]) as write:
                for names in self._given.copies.items():
                    write(names, ())

    def _beside(self, kind: str) -> Path:
        """Name the table of this kind that goes with `out`, such as found.counts.csv."""
        out = self._paths["out"]
        return out.with_name(f"{out.stem}.{kind}.csv")

    def _targets(self) -> dict[str, Path]:
        """Name the files to write, and refuse any that would replace another, or the run's."""
        model, paths, is_detector = self._model, self._paths, self._model.task.counts_objects
        out, side_csv = paths.get("out"), paths.get("side_csv")
        totals_flag = "--side_csv" if side_csv else "--total_by"
        if ("coco" in paths or self._has_totals) and not is_detector:
            flags = f"--coco and {totals_flag}"
            raise UserError(f"{flags} need a detector, but this run is a classifier.")
        if self._has_totals and not out:
            why = "Totals are written beside the predictions"
            raise UserError(f"{why}, so {totals_flag} needs --out.")
        asked = {
            "predictions": out,
            "counts": self._beside("counts") if out and is_detector else None,
            "scales": self._beside("scales") if out and is_detector else None,
            "totals": self._beside("totals") if self._has_totals else None,
            "COCO JSON": paths.get("coco"),
            "GeoJSON": paths.get("geojson"),
            "plots' counts": self._beside("plots") if out and "plots" in paths else None,
            "list of copies": self._beside("copies") if out and self._given.copies else None,
        }
        targets = {kind: path for kind, path in asked.items() if path}
        taken = {side_csv.resolve(): "side CSV"} if side_csv else {}
        for kind, path in targets.items():
            if path in paths.values() and model.folder.owns(path):
                raise UserError(f"{path} is part of the run in {model.path}. Choose another name.")
            if path.is_dir():
                raise UserError(f"The {kind} cannot be written to {path}, which is a folder.")
            if (other := taken.setdefault(path.resolve(), kind)) != kind:
                raise UserError(f"The {kind} would overwrite the {other}, {path}. Rename one.")
        return targets


class Totals:
    """Counts summed over the images that agree in some columns of a side table, or in folders."""

    def __init__(
        self, table: SideTable | None, columns: Sequence[str], names: Collection[str]
    ) -> None:
        if table and not columns:
            raise table.nothing_to_total_by()
        self._grouping = Grouping(table, columns, names)
        if table and (unlisted := self._grouping.unlisted):
            some = f"{counted(len(unlisted), 'image')}, such as {unlisted[0]}"
            lack = f"{table.path} has no row for {some}"
            log.warning("Warning: %s. They are totalled under empty cells.", lack)

    @contextmanager
    def writing(self, path: Path, classes: Sequence[str]) -> Iterator[AddImage]:
        """Sum the images that are added, and write the totals. Any other image counts as broken."""
        keys, read = self._grouping.keys, Counter[tuple[str, ...]]()
        counts = defaultdict[tuple[str, ...], Counter[str]](Counter)

        def add(name: str, sure: Prediction) -> None:
            counts[keys[name]].update(sure.labels)
            read[keys[name]] += 1

        yield add
        figures = ["mean_count", *_counts(Counter(), classes)]
        header = [*self._grouping.columns, "images", "broken_images", *figures]
        with csv_rows(path, header) as write:
            for key, expected in sorted(Counter(keys.values()).items()):
                # A plot none of whose images could be read has no count, not one of zero.
                cells: list[Any] = [""] * len(figures)
                if read[key]:
                    mean = round(counts[key].total() / read[key], 2)
                    cells = [mean, *_counts(counts[key], classes).values()]
                write(key, [read[key], expected - read[key], *cells])


@contextmanager
def _count_rows(path: Path, classes: Sequence[str]) -> Iterator[AddImage]:
    with csv_rows(path, ["image_name", *_counts(Counter(), classes)]) as write:
        yield lambda name, sure: write([name], _counts(Counter(sure.labels), classes).values())


def _counts(labels: Counter[str], classes: Sequence[str]) -> dict[str, int]:
    by_class = {f"count_{name}": labels[name] for name in classes if len(classes) > 1}
    return {"count": labels.total(), **by_class}


@contextmanager
def _coco_file(
    path: Path, classes: Sequence[str], named: Mapping[str, images.Source]
) -> Iterator[AddImage]:
    """Open a COCO data set. Boxes go to the file as they come; only the images wait for the end."""
    ids = {name: number for number, name in enumerate(classes, start=1)}
    sizes = DiskDict[tuple[int, int]]()
    numbers = itertools.count(1)

    def add(name: str, sure: Prediction) -> None:
        assert sure.boxes is not None
        sizes[name] = images.upright_size(named[name])
        image_id = len(sizes)
        boxes = sure.boxes.astype(float).round(2).tolist()
        for label, score, box in zip(sure.labels, sure.scores, boxes, strict=True):
            across, down = round(box[2] - box[0], 2), round(box[3] - box[1], 2)
            annotation = {
                "id": next(numbers),
                "image_id": image_id,
                "category_id": ids[label],
                "bbox": [*box[:2], across, down],
                "area": round(across * down, 2),
                "segmentation": [],
                "iscrowd": 0,
                "score": round(float(score), 4),
            }
            file.write(("\n" if annotation["id"] == 1 else ",\n") + json.dumps(annotation))

    with files.atomic(path) as staged, staged.open("w", encoding="utf-8") as file:
        categories = [{"id": number, "name": name} for name, number in ids.items()]
        file.write(f'{{"categories": {json.dumps(categories)},\n"annotations": [')
        yield add
        file.write('\n],\n"images": [')
        for number, (name, (width, height)) in enumerate(sizes.items(), start=1):
            image = {"id": number, "file_name": name, "width": width, "height": height}
            file.write(("" if number == 1 else ", ") + json.dumps(image))
        file.write("]}\n")
