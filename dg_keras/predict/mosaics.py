"""A detector on a mosaic: window by window, with no work on windows that hold no data."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dg_keras.data.io.limits import MAX_BOXES_PER_IMAGE
from dg_keras.data.io.rasters import Frame, Raster
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.errors import DIVERGED, Diverged, UserError, Warn
from dg_keras.geo.mosaic import Mosaic, Patch, Windows, filled_with_copies
from dg_keras.networks.detection.seams import merge_tiles
from dg_keras.predict.detector import BoxPredictor
from dg_keras.predict.predictor import Predictor
from dg_keras.predict.tiled import TILES_SHOWN
from dg_keras.progress import progress_bar
from dg_keras.tensors import IMAGENET_MEAN

# SEAM Merging the detections of a mosaic's windows by the rule for tiles, a block at a time.


BLOCK = 12
MARGIN = 2
"""The windows around a block that are merged with it, so that its edge is a seam like others."""


class Detections(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray

    def at(self, rows: np.ndarray) -> "Detections":
        return Detections(*(values[rows] for values in self))


NOTHING = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))
_merge = tf.function(
    merge_tiles,
    [
        {
            "boxes": tf.TensorSpec((None, None, 4)),
            "scores": tf.TensorSpec((None, None)),
            "classes": tf.TensorSpec((None, None), tf.int32),
            "num_detections": tf.TensorSpec((None,), tf.int32),
        },
        tf.TensorSpec((None, None, 4), tf.int32),
    ],
    autograph=False,
)


class Seams:
    """Takes windows row by row, and holds only the last few rows of them unmerged."""

    def __init__(self, windows: Windows, threshold: float) -> None:
        self._windows, self._threshold = windows, np.float32(threshold)
        self._waiting: dict[tuple[int, int], Detections] = {}
        self._next_row, self._merged = 0, NOTHING

    def add(self, place: tuple[int, int], found: Detections) -> None:
        """The boxes are in the mosaic's pixels. A window with nothing may be left out."""
        while place[0] >= self._next_row + BLOCK + MARGIN:
            self._merge_next_rows()
        if len(found.scores):
            self._waiting[place] = found

    def finish(self) -> Detections:
        """Best first: all that count, and as many others as a predictions file may hold."""
        while self._next_row < self._windows.shape[0]:
            self._merge_next_rows()
        return self._merged

    def _merge_next_rows(self) -> None:
        top, lefts = self._next_row, range(0, self._windows.shape[1], BLOCK)
        parts = [self._merged, *(self._block(top, left) for left in lefts)]
        whole = Detections(*map(np.concatenate, zip(*parts, strict=True)))
        kept = max(np.count_nonzero(whole.scores > self._threshold), MAX_BOXES_PER_IMAGE)
        self._merged = whole.at(np.argsort(-whole.scores, kind="stable")[:kept])
        self._next_row += BLOCK
        needed = self._next_row - MARGIN
        self._waiting = {at: found for at, found in self._waiting.items() if at[0] >= needed}

    def _block(self, top: int, left: int) -> Detections:
        rows, columns = (
            range(max(start - MARGIN, 0), min(start + BLOCK + MARGIN, count))
            for start, count in zip((top, left), self._windows.shape, strict=True)
        )
        each = [self._waiting.get((row, column), NOTHING) for row in rows for column in columns]
        counts = np.array([len(found.scores) for found in each], np.int32)
        if not counts.any():
            return NOTHING
        if len(each) == 1:
            return each[0]
        used, padded = np.arange(counts.max()) < counts[:, None], {"num_detections": counts}
        for key, parts in zip(Detections._fields, zip(*each, strict=True), strict=True):
            padded[key] = np.zeros(used.shape + parts[0].shape[1:], parts[0].dtype)
            padded[key][used] = np.concatenate(parts)
        merged = _merge(padded, self._windows.frames(rows, columns).astype(np.int32))
        found = Detections(*(merged[key].numpy() for key in Detections._fields))
        row, column = self._windows.cells_of(found.boxes)
        return found.at((row // BLOCK == top // BLOCK) & (column // BLOCK == left // BLOCK))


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
    observations: dict[Place, tuple[float, Observation]] = field(default_factory=dict)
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
            whole, observations = self._detect(name, mosaic, raster, add_cell)
            if not observations:
                return whole
            places = _spread(list(observations), MOST_COMPARED)
            sides = [side for at in places if not math.isnan(side := observations[at].object_side)]
            observation = Observation(
                np.concatenate([observations[at].features for at in places]),
                [self._seen(mosaic, raster, at) for at in _spread(places, TILES_SHOWN)],
                object_side=float(np.median(sides)) if sides else math.nan,
            )
        return replace(whole, observation=observation)

    def of_patches(self, patches: Mapping[str, Patch]) -> Iterator[Prediction]:
        """For all those of one mosaic. One with too little to judge by has no observation."""
        first = next(iter(patches.values()))
        mosaic, members = first.mosaic, defaultdict(list)
        with mosaic.raster() as raster:
            whole, observations = self._detect(first.mosaic_name, mosaic, raster, lambda *_: None)
            assert whole.boxes is not None
            places = np.array([patch.place for patch in patches.values()])
            known = set(map(tuple, places.tolist()))
            for row, place in enumerate(zip(*mosaic.windows.cells_of(whole.boxes), strict=True)):
                if place not in known:  # Its centre is just past the edge of the data.
                    place = tuple(places[np.abs(places - place).sum(axis=1).argmin()])
                members[place].append(row)
            for patch in patches.values():
                if observation := observations.get(patch.place):
                    observation = replace(
                        observation, pixels=[self._seen(mosaic, raster, patch.place)]
                    )
                rows = members[patch.place]
                labels = tuple(whole.labels[row] for row in rows)
                yield Prediction(labels, whole.scores[rows], whole.boxes[rows], observation)

    def _detect(
        self,
        name: str,
        mosaic: Mosaic,
        raster: Raster,
        add_cell: AddCell,
    ) -> tuple[Prediction, dict[Place, Observation]]:
        notes, seams = _Notes(), Seams(mosaic.windows, self.threshold)
        coming = self._windows(mosaic, raster, add_cell, notes)
        while group := list(islice(coming, self.batch_size)):
            canvases = np.stack([window.canvas for window in group])
            shapes = np.array([window.shape for window in group], np.int32)
            for window, found in zip(group, self.of_batch(canvases, shapes), strict=True):
                if not np.isfinite(found.scores).all():
                    raise Diverged(f"The model's outputs {DIVERGED}.")
                assert found.observation
                share = float(window.valid.sum()) / math.prod(mosaic.windows.spans)
                observation = replace(
                    found.observation, features=found.observation.features.copy(), pixels=()
                )
                notes.observations[window.place] = share, observation
                seams.add(window.place, self._in_mosaic(found, window, mosaic))
        self._warn_of(name, notes)
        boxes, scores, classes = seams.finish()
        fullest = max((share for share, _ in notes.observations.values()), default=0)
        judged = {
            at: s
            for at, (share, s) in notes.observations.items()
            if share >= LEAST_FILLED * fullest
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

    def _in_mosaic(self, found: Prediction, window: Window, mosaic: Mosaic) -> Detections:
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
        return Detections(boxes.astype(np.float32), found.scores, classes).at(kept)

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
