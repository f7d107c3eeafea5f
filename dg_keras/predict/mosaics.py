"""A detector on a mosaic: window by window, with the boxes merged across the seams.

Memory holds only a batch of windows, and the boxes. A window with no data is skipped. In one with
some, copies of the data fill the rest, since a detector finds fewer objects beside a flat colour. A
window that is all black or white is taken for an unmarked border; a narrower border goes unnoticed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dg_keras.data.io.limits import MAX_BOXES_PER_IMAGE
from dg_keras.data.io.rasters import Frame, Raster
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.errors import UserError, Warn
from dg_keras.geo.mosaic import Mosaic, Patch, Windows, filled_with_copies
from dg_keras.networks.detection.seams import merge_tiles
from dg_keras.predict.detector import BoxPredictor
from dg_keras.predict.predictor import Predictor, require_finite
from dg_keras.predict.tiled import TILES_SHOWN
from dg_keras.progress import progress_bar
from dg_keras.tensors import IMAGENET_MEAN

Place = tuple[int, int]
"""A window's row and column."""
AddCell = Callable[[Frame, np.ndarray, str | None], None]
"""Takes a cell, which of its pixels hold data, and what to do if it seems to be a border."""
LEAST_FILLED = 0.75
"""The share of the fullest window's data that a window needs, to be judged for familiarity."""
MOST_COMPARED = 256
BLOCK = 12
"""Boxes are merged in squares of this many windows a side."""
MARGIN = 2
"""The windows around a block that are merged with it, so that its edge is a seam like others."""


class Window(NamedTuple):
    place: Place
    valid: np.ndarray
    """Which of its pixels hold data."""
    pixels: np.ndarray
    """At the network's scale."""


class Detections(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray

    def at(self, rows: np.ndarray) -> "Detections":
        return Detections(self.boxes[rows], self.scores[rows], self.classes[rows])


NOTHING = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))


class MosaicPredictor:
    """Gives a detector, tiled or not, each window of a mosaic that holds data."""

    def __init__(self, predictor: Predictor, warn: Warn) -> None:
        plain = BoxPredictor(predictor.network, predictor.classes, predictor.image_size)
        plain = plain.computed_by(predictor.engine).counting_above(predictor.threshold)
        self.predictor, self._warn = plain.observing(), warn
        self._ids = {name: number for number, name in enumerate(predictor.classes)}

    def of_mosaic(self, name: str, mosaic: Mosaic, add_cell: AddCell) -> Prediction:
        """Predict on a whole mosaic."""
        with mosaic.raster() as raster:
            whole, observed = self._detect(name, mosaic, raster, add_cell)
            if not observed:
                return whole
            places = _spread(list(observed), MOST_COMPARED)
            sides = [side for at in places if not math.isnan(side := observed[at].object_side)]
            observation = Observation(
                np.concatenate([observed[at].features for at in places]),
                [self._read_again(mosaic, raster, at) for at in _spread(places, TILES_SHOWN)],
                object_side=float(np.median(sides)) if sides else math.nan,
            )
        return replace(whole, observation=observation)

    def of_patches(self, patches: Mapping[str, Patch]) -> Iterator[Prediction]:
        """Predict on one mosaic, and divide its boxes among all its patches by their centres."""
        first = next(iter(patches.values()))
        mosaic, members = first.mosaic, defaultdict(list)
        with mosaic.raster() as raster:
            whole, observed = self._detect(first.mosaic_name, mosaic, raster, lambda *_: None)
            assert whole.boxes is not None
            places = np.array([patch.place for patch in patches.values()])
            known = set(map(tuple, places.tolist()))
            for row, place in enumerate(zip(*mosaic.windows.cells_of(whole.boxes), strict=True)):
                if place not in known:  # Its centre is just past the edge of the data.
                    place = tuple(places[np.abs(places - place).sum(axis=1).argmin()])
                members[place].append(row)
            for patch in patches.values():
                if observation := observed.get(patch.place):
                    pixels = [self._read_again(mosaic, raster, patch.place)]
                    observation = replace(observation, pixels=pixels)
                rows = members[patch.place]
                labels = tuple(whole.labels[row] for row in rows)
                yield Prediction(labels, whole.scores[rows], whole.boxes[rows], observation)

    def _detect(
        self, name: str, mosaic: Mosaic, raster: Raster, add_cell: AddCell
    ) -> tuple[Prediction, dict[Place, Observation]]:
        """Return a mosaic's merged boxes, and the observations of its fuller windows."""
        seams, observed, filled = Seams(mosaic.windows, self.predictor.threshold), {}, {}
        coming = self._windows(name, mosaic, raster, add_cell)
        while group := list(islice(coming, self.predictor.batch_size)):
            for window, found in zip(group, self._of_windows(group), strict=True):
                require_finite(found)
                seams.add(window.place, self._in_mosaic(found, window, mosaic))
                assert found.observation
                # Nothing may keep a batch alive, or the whole mosaic would end up in memory.
                features = found.observation.features.copy()
                observed[window.place] = replace(found.observation, features=features, pixels=())
                filled[window.place] = int(window.valid.sum())
        boxes, scores, classes = seams.finish()
        labels = tuple(self.predictor.classes[at] for at in classes)
        least = LEAST_FILLED * max(filled.values(), default=0)
        fuller = {place: observed[place] for place in observed if filled[place] >= least}
        return Prediction(labels, scores, boxes), fuller

    def _windows(
        self, name: str, mosaic: Mosaic, raster: Raster, add_cell: AddCell
    ) -> Iterator[Window]:
        """Read the windows row by row, but for those that are empty or all border."""
        windows, has_data, border_advice = mosaic.windows, False, None
        places, total = np.ndindex(windows.shape), math.prod(windows.shape)
        for row, column in progress_bar(mosaic.path.name, "window", places, total=total, delay=2):
            pixels, valid = raster.read(windows.frame(row, column))
            if not valid.any():
                continue
            has_data = True
            border = mosaic.border_at(raster, (row, column), pixels, valid)
            add_cell(windows.cell(row, column), valid[windows.cell_within(row, column)], border)
            if border:
                border_advice = border
            else:
                yield Window((row, column), valid, self._resized(mosaic, pixels, valid))
        if not has_data:
            raise UserError(f"{name} holds nothing but no-data.")
        if border_advice:
            self._warn(f"{name} may have an unmarked border. {border_advice}")

    def _of_windows(self, windows: list[Window]) -> Iterator[Prediction]:
        size = self.predictor.image_size
        canvases = np.full((len(windows), size, size, 3), IMAGENET_MEAN, np.float32)
        for canvas, (_, _, pixels) in zip(canvases, windows, strict=True):
            canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
        # Each canvas passes for the whole image, so that a narrow window is not enlarged to fit.
        return self.predictor.of_batch(canvases, np.full((len(windows), 2), size, np.int32))

    def _in_mosaic(self, found: Prediction, window: Window, mosaic: Mosaic) -> Detections:
        """Move a window's boxes into the mosaic's pixels, and drop those mostly on no-data."""
        assert found.boxes is not None
        size = np.tile(window.valid.shape[::-1], 2)
        boxes = np.minimum(found.boxes * size / np.tile(window.pixels.shape[1::-1], 2), size)
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        if not window.valid.all():
            outer = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).astype(int)
            for at in np.flatnonzero(kept):
                left, top, right, bottom = outer[at]
                kept[at] = window.valid[top:bottom, left:right].mean() >= 0.5
        boxes += np.tile(mosaic.windows.frame(*window.place)[:2], 2)
        classes = np.array([self._ids[label] for label in found.labels], np.int32)
        return Detections(boxes.astype(np.float32), found.scores, classes).at(kept)

    def _resized(self, mosaic: Mosaic, pixels: np.ndarray, valid: np.ndarray) -> np.ndarray:
        shown = mosaic.shown(filled_with_copies(pixels, valid), self.predictor.image_size)
        return np.asarray(shown)

    def _read_again(self, mosaic: Mosaic, raster: Raster, place: Place) -> np.ndarray:
        pixels, valid = raster.read(mosaic.windows.frame(*place))
        return self._resized(mosaic, pixels, valid).astype(np.float32)


class Seams:
    """Merges windows' boxes by the rule for tiles, holding only the last few rows unmerged."""

    def __init__(self, windows: Windows, threshold: float) -> None:
        self._windows, self._threshold = windows, np.float32(threshold)
        self._waiting: dict[Place, Detections] = {}
        self._next_row, self._merged = 0, NOTHING

    def add(self, place: Place, found: Detections) -> None:
        """Take the next window's boxes, in the mosaic's pixels. Windows come row by row."""
        while place[0] >= self._next_row + BLOCK + MARGIN:
            self._merge_next_rows()
        if len(found.scores):
            self._waiting[place] = found

    def finish(self) -> Detections:
        """Return all boxes that count, and as many others as a file may hold, best first."""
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
        """Merge a block with its margin, and keep the boxes whose centres are in the block."""
        height, width = self._windows.shape
        rows = range(max(top - MARGIN, 0), min(top + BLOCK + MARGIN, height))
        columns = range(max(left - MARGIN, 0), min(left + BLOCK + MARGIN, width))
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


_PADDED_DETECTIONS = {
    "boxes": tf.TensorSpec((None, None, 4)),
    "scores": tf.TensorSpec((None, None)),
    "classes": tf.TensorSpec((None, None), tf.int32),
    "num_detections": tf.TensorSpec((None,), tf.int32),
}
_merge = tf.function(
    merge_tiles, [_PADDED_DETECTIONS, tf.TensorSpec((None, None, 4), tf.int32)], autograph=False
)


def _spread(places: list[Place], most: int) -> list[Place]:
    return [places[at] for at in np.linspace(0, len(places) - 1, min(len(places), most), dtype=int)]
