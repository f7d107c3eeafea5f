"""A detector on a mosaic: window by window, with no work on windows that hold no data."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from dg_keras.data.io.rasters import Frame, Raster
from dg_keras.data.model_output import Prediction, Sight
from dg_keras.errors import DIVERGED, Diverged, UserError, Warn
from dg_keras.geo.filling import filled_with_copies
from dg_keras.geo.mosaic import Mosaic, Patch
from dg_keras.progress import progress_bar
from dg_keras.tasks.detection.mosaic_seams import Found, Seams
from dg_keras.tasks.detection.serving import TILES_SHOWN, BoxPredictor
from dg_keras.tasks.serving import Predictor
from dg_keras.tensors import IMAGENET_MEAN

Place = tuple[int, int]
AddCell = Callable[[Frame, np.ndarray, str | None], None]
"""Takes a cell, which of its pixels hold data, and what to do if it seems to be a border."""
LEAST_FILLED = 0.75
"""Of the fullest window's data. With less, much of what the model sees of it is only filling."""
MOST_COMPARED = 256


class Window(NamedTuple):
    place: Place
    valid: np.ndarray
    canvas: np.ndarray
    shape: tuple[int, int]
    """The height and width that it fills there."""


@dataclass
class _Notes:
    sights: dict[Place, tuple[float, Sight]] = field(default_factory=dict)
    """With the share of the window that holds data, and without pixels."""
    border: str | None = None
    has_data: bool = False


class MosaicPredictor(BoxPredictor):
    """Any detector, tiled or not, is given one window at a time at the size that it takes."""

    def __init__(self, model: Predictor, warn: Warn) -> None:
        self.engine = model.engine
        super().__init__(model.network, model.classes, model.image_size)
        self.threshold, self.observes, self._warn = model.threshold, True, warn
        self._ids = {name: number for number, name in enumerate(self.classes)}

    def _scale(self, shape: object) -> float:
        return 1.0

    def outputs_and_features(self, inputs: np.ndarray, originals: np.ndarray) -> dict:
        """A window's own shape is that of its canvas, so that it is never enlarged to fit."""
        return super().outputs_and_features(inputs, originals * 0 + self.image_size)

    def of_mosaic(self, name: str, mosaic: Mosaic, add_cell: AddCell) -> Prediction:
        with mosaic.raster() as raster:
            whole, sights = self._detect(name, mosaic, raster, add_cell)
            if not sights:
                return whole
            places = _spread(list(sights), MOST_COMPARED)
            sides = [side for at in places if not math.isnan(side := sights[at].object_side)]
            sight = Sight(
                np.concatenate([sights[at].features for at in places]),
                [self._seen(mosaic, raster, at) for at in _spread(places, TILES_SHOWN)],
                object_side=float(np.median(sides)) if sides else math.nan,
            )
        return replace(whole, sight=sight)

    def of_patches(self, patches: Mapping[str, Patch]) -> Iterator[Prediction]:
        """For all those of one mosaic. One with too little to judge by has no sight."""
        first = next(iter(patches.values()))
        mosaic, members = first.mosaic, defaultdict(list)
        with mosaic.raster() as raster:
            whole, sights = self._detect(first.mosaic_name, mosaic, raster, lambda *_: None)
            assert whole.boxes is not None
            places = np.array([patch.place for patch in patches.values()])
            known = set(map(tuple, places.tolist()))
            for row, place in enumerate(zip(*mosaic.windows.cells_of(whole.boxes), strict=True)):
                if place not in known:  # Its centre is just past the edge of the data.
                    place = tuple(places[np.abs(places - place).sum(axis=1).argmin()])
                members[place].append(row)
            for patch in patches.values():
                if sight := sights.get(patch.place):
                    sight = replace(sight, pixels=[self._seen(mosaic, raster, patch.place)])
                rows = members[patch.place]
                labels = tuple(whole.labels[row] for row in rows)
                yield Prediction(labels, whole.scores[rows], whole.boxes[rows], sight)

    def _detect(
        self,
        name: str,
        mosaic: Mosaic,
        raster: Raster,
        add_cell: AddCell,
    ) -> tuple[Prediction, dict[Place, Sight]]:
        notes, seams = _Notes(), Seams(mosaic.windows, self.threshold)
        coming = self._windows(mosaic, raster, add_cell, notes)
        while group := list(islice(coming, self.batch_size)):
            canvases = np.stack([window.canvas for window in group])
            shapes = np.array([window.shape for window in group], np.int32)
            for window, found in zip(group, self.of_batch(canvases, shapes), strict=True):
                if not np.isfinite(found.scores).all():
                    raise Diverged(f"The model's outputs {DIVERGED}.")
                assert found.sight
                share = float(window.valid.sum()) / math.prod(mosaic.windows.spans)
                sight = replace(found.sight, features=found.sight.features.copy(), pixels=())
                notes.sights[window.place] = share, sight
                seams.add(window.place, self._in_mosaic(found, window, mosaic))
        self._warn_of(name, notes)
        boxes, scores, classes = seams.finish()
        fullest = max((share for share, _ in notes.sights.values()), default=0)
        judged = {
            at: s for at, (share, s) in notes.sights.items() if share >= LEAST_FILLED * fullest
        }
        return Prediction(tuple(self.classes[at] for at in classes), scores, boxes), judged

    def _windows(
        self,
        mosaic: Mosaic,
        raster: Raster,
        add_cell: AddCell,
        notes: _Notes,
    ) -> Iterator[Window]:
        windows, size = mosaic.windows, self.image_size
        places, total = np.ndindex(windows.shape), math.prod(windows.shape)
        for row, column in progress_bar(mosaic.path.name, "window", places, total=total, delay=2):
            pixels, valid = raster.read(windows.frame(row, column))
            if not valid.any():
                continue
            notes.has_data = True
            border = mosaic.border_at(raster, (row, column), pixels, valid)
            add_cell(windows.cell(row, column), valid[windows.cell_within(row, column)], border)
            if border:
                notes.border = border
                continue
            shown = np.asarray(mosaic.shown(filled_with_copies(pixels, valid), size))
            canvas = np.full((size, size, 3), IMAGENET_MEAN, np.float32)
            canvas[: shown.shape[0], : shown.shape[1]] = shown
            yield Window((row, column), valid, canvas, shown.shape[:2])

    def _in_mosaic(self, found: Prediction, window: Window, mosaic: Mosaic) -> Found:
        """Less the boxes that lie mostly on no-data."""
        assert found.boxes is not None
        size = np.tile(window.valid.shape[::-1], 2)
        boxes = np.minimum(found.boxes * size / np.tile(window.shape[::-1], 2), size)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        if not window.valid.all():
            outer = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).astype(int)
            for at in np.flatnonzero(kept):
                left, top, right, bottom = outer[at]
                kept[at] = window.valid[top:bottom, left:right].mean() >= 0.5
        boxes += mosaic.windows.frame(*window.place)[:2] * 2
        classes = np.array([self._ids[label] for label in found.labels], np.int32)
        return Found(boxes.astype(np.float32), found.scores, classes).at(kept)

    def _seen(self, mosaic: Mosaic, raster: Raster, place: Place) -> np.ndarray:
        """Read again, since holding each window's pixels would be holding the mosaic."""
        pixels, valid = raster.read(mosaic.windows.frame(*place))
        return np.asarray(
            mosaic.shown(filled_with_copies(pixels, valid), self.image_size), np.float32
        )

    def _warn_of(self, name: str, notes: _Notes) -> None:
        if not notes.has_data:
            raise UserError(f"{name} holds nothing but no-data.")
        if notes.border:
            self._warn(f"{name} may have an unmarked border. {notes.border}")


def _spread(places: list[Place], most: int) -> list[Place]:
    return [places[at] for at in np.linspace(0, len(places) - 1, min(len(places), most), dtype=int)]
