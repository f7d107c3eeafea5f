"""A detector on a mosaic or a photo: window by window, with the boxes merged across the seams.

Memory holds only a batch of windows, and the boxes. A window with no data is skipped. In one with
some, copies of the data fill the rest, since a detector finds fewer objects beside a flat colour. A
mosaic's window that is all black or white is taken for an unmarked border; a narrower border goes
unnoticed.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dg_keras.data.io.limits import MAX_BOXES_PER_IMAGE
from dg_keras.data.io.rasters import Frame
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.errors import Diverged, UserError, Warn
from dg_keras.geo.map_files import MapFiles
from dg_keras.geo.mosaic import Mosaic, Windows, centres_of, filled_with_copies
from dg_keras.networks.detection.seams import merge_tiles
from dg_keras.predict.detector import TILES_SHOWN
from dg_keras.predict.predictor import Predictor
from dg_keras.predict.reference import measured
from dg_keras.tensors import IMAGENET_MEAN

Read = Callable[[Frame], tuple[np.ndarray, np.ndarray]]
"""A function that gives a frame's uint8 pixels, and the mask of those that hold data."""
Place = tuple[int, int]
"""A window's row and column."""
LEAST_FILLED = 0.75
"""The share of the fullest window's data that a window needs, to be judged for familiarity."""
MOST_COMPARED = 256
BLOCK = 12
"""The side, in windows, of the squares in which boxes are merged."""
MARGIN = 2
"""The windows around a block that are merged with it, so that its edge is a seam like others."""


class Detections(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray

    def at(self, rows: np.ndarray) -> "Detections":
        return Detections(self.boxes[rows], self.scores[rows], self.classes[rows])


NOTHING = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int32))


class Window(NamedTuple):
    frame: Frame
    pixels: np.ndarray
    valid: np.ndarray


class Seen(NamedTuple):
    """What was found in a window, with the boxes in the image's pixels."""

    row: int
    column: int
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    complete_above: float
    observation: Observation | None
    filled: int  # The number of its pixels that hold data.


Stretch = dict[str, list[Any]]
"""Some of a mosaic's windows: the `cells` of those with data, and what was `seen` in them.

A cell is its row and column, its packed mask of data, and whether its window is a border.
"""


class MosaicFault(UserError):
    """A mosaic cannot be counted. It stops no other image."""


def stretch_of(predictor: Predictor, mosaic: Mosaic, numbers: range) -> Stretch | UserError:
    """Detect in a mosaic's windows of these numbers, unless they are empty or a border."""
    windows, cells = mosaic.windows, list[Any]()

    def coming() -> Iterator[tuple[Place, Window]]:
        for place in (divmod(number, windows.shape[1]) for number in numbers):
            window = scan.window(windows.frame(*place))
            if not window.valid.any():
                continue
            is_border = bool(mosaic.border_at(raster, place, window.pixels, window.valid))
            mask = zlib.compress(np.packbits(window.valid[windows.cell_within(*place)]).tobytes())
            cells.append((*place, np.frombuffer(mask, np.uint8), is_border))
            if not is_border:
                yield place, window

    try:
        with mosaic.raster() as raster:
            scan = Scan(predictor, windows, raster.read)
            return {"seen": list(scan.seen(coming(), mosaic.scale.factor)), "cells": cells}
    except Diverged:
        raise
    except UserError as error:
        return UserError(str(error))


def with_data(
    name: str,
    mosaic: Mosaic,
    stretches: Iterable[Stretch | UserError],
    warn: Warn,
    maps: MapFiles | None = None,
) -> Iterator[Seen]:
    """Yield what was seen in all a mosaic's stretches. `maps` learns where data is."""
    has_data, advice = False, None
    for stretch in stretches:
        try:
            if isinstance(stretch, UserError):
                raise stretch
            for *place, mask, is_border in stretch["cells"]:
                has_data = True
                if is_border and not advice:  # It names the file, so it is not stored.
                    with mosaic.raster() as raster:
                        window = raster.read(mosaic.windows.frame(*place))
                        advice = mosaic.border_at(raster, tuple(place), *window)
                if maps and maps.counts:
                    left, top, right, bottom = cell = mosaic.windows.cell(*place)
                    bits = np.unpackbits(np.frombuffer(zlib.decompress(mask), np.uint8))
                    valid = np.resize(bits, (bottom - top, right - left)).astype(bool)
                    maps.add_cell(name, cell, valid, advice if is_border else None)
        except UserError as error:
            raise MosaicFault(str(error)) from None
        yield from map(Seen._make, stretch["seen"])
    if not has_data:
        raise MosaicFault(f"{name} holds nothing but no-data.")
    if advice:
        warn(f"{name} may have an unmarked border. {advice}")


@dataclass(frozen=True)
class Scan:
    """One pass of a predictor `for_windows` over the windows of an image."""

    predictor: Predictor
    windows: Windows
    read: Read

    def window(self, frame: Frame) -> Window:
        return Window(frame, *self.read(frame))

    def whole(self, factor: float) -> Prediction:
        """Merge the boxes of all the windows, which show the image at this scale."""
        windows, predictor = self.windows, self.predictor
        coming = ((at, self.window(windows.frame(*at))) for at in np.ndindex(windows.shape))
        merger = Merger(windows, predictor.classes, predictor.complete_above)
        return merger.whole(self.seen(coming, factor))

    def seen(self, coming: Iterable[tuple[Place, Window]], factor: float) -> Iterator[Seen]:
        coming = iter(coming)
        while group := dict(islice(coming, self.predictor.batch_size)):
            for place, (placed, found) in zip(group, self.each([*group.values()]), strict=True):
                observation = found.observation and measured(found.observation, factor)
                filled = int(group[place].valid.sum())
                yield Seen(*place, *placed, found.complete_above, observation, filled)

    def each(self, group: list[Window]) -> Iterator[tuple[Detections, Prediction]]:
        """Yield each window's boxes in the image's pixels, and the prediction on its canvas."""
        size, shown = self.predictor.image_size, list(map(self._resized, group))
        canvases = np.full((len(group), size, size, 3), IMAGENET_MEAN, np.float32)
        for canvas, pixels in zip(canvases, shown, strict=True):
            canvas[: pixels.shape[0], : pixels.shape[1]] = pixels
        # Each canvas passes for a whole image, so that a narrow window is not enlarged to fit.
        filled = np.array([pixels.shape[:2] for pixels in shown]) / size
        batch = self.predictor.of_batch(canvases, np.full((len(group), 2), size, np.int32), filled)
        for window, pixels, found in zip(group, shown, batch, strict=True):
            if found.observation:
                unpadded = replace(found.observation, pixels=[pixels.astype(np.float32)])
                found = replace(found, observation=unpadded)
            yield self._placed(found, window, pixels.shape), found

    def _placed(self, found: Prediction, window: Window, shape: tuple) -> Detections:
        """Move a window's boxes into the image's pixels, and drop those on padding or no-data."""
        assert found.boxes is not None
        valid = window.valid
        size = np.tile(valid.shape[::-1], 2)
        boxes = found.boxes * size / np.tile(shape[1::-1], 2)
        kept = (centres_of(boxes) < size[:2]).all(axis=1)
        boxes = np.minimum(boxes, size)
        kept &= (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        if not valid.all():
            outer = np.hstack([np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])]).astype(int)
            for row in np.flatnonzero(kept):
                left, top, right, bottom = outer[row]
                kept[row] = valid[top:bottom, left:right].mean() >= 0.5
        boxes += np.tile(window.frame[:2], 2)
        classes = np.fromiter(map(self.predictor.classes.index, found.labels), np.int32)
        return Detections(boxes.astype(np.float32), found.scores, classes).at(kept)

    def _resized(self, window: Window) -> np.ndarray:
        pixels = filled_with_copies(window.pixels, window.valid)
        return np.asarray(self.windows.shown(pixels, self.predictor.image_size))


@dataclass(frozen=True)
class Merger:
    """Makes an image's prediction of what was seen in its windows, which come row by row."""

    windows: Windows
    classes: Sequence[str]
    complete_above: float

    def whole(self, seen: Iterable[Seen]) -> Prediction:
        whole, observed = self._merged(seen)
        if not observed:
            return whole
        places = _spread(list(observed), MOST_COMPARED)
        sides = [side for at in places if not math.isnan(side := observed[at].object_side)]
        observation = Observation(
            np.concatenate([observed[at].features for at in places]),
            object_side=float(np.median(sides)) if sides else math.nan,
            quality=[observed[at].quality[0] for at in _spread(places, TILES_SHOWN)],
        )
        return replace(whole, observation=observation)

    def by_patch(self, seen: Iterable[Seen], places: list[Place]) -> Iterator[Prediction]:
        """Divide a mosaic's boxes among all its patches, by their centres."""
        whole, observed = self._merged(seen)
        assert whole.boxes is not None
        members, grid = {place: list[int]() for place in places}, np.array(places)
        for row, place in enumerate(zip(*self.windows.cells_of(whole.boxes), strict=True)):
            if place not in members:  # Its centre is just past the edge of the data.
                place = places[np.abs(grid - place).sum(axis=1).argmin()]
            members[place].append(row)
        for place in places:
            rows = members[place]
            labels = tuple(whole.labels[row] for row in rows)
            yield Prediction(labels, whole.scores[rows], whole.boxes[rows], observed.get(place))

    def _merged(self, seen: Iterable[Seen]) -> tuple[Prediction, dict[Place, Observation]]:
        """Return the merged boxes, and any observations of the fuller windows."""
        seams, observed, filled = Seams(self.windows, self.complete_above), {}, {}
        complete_above = 0.0
        for one in seen:
            place = one.row, one.column
            seams.add(place, Detections(one.boxes, one.scores, one.classes))
            complete_above = max(complete_above, one.complete_above)
            if one.observation:
                observed[place], filled[place] = one.observation, one.filled
        boxes, scores, classes = seams.finish()
        labels = tuple(self.classes[at] for at in classes)
        least = LEAST_FILLED * max(filled.values(), default=0)
        fuller = {place: observed[place] for place in observed if filled[place] >= least}
        return Prediction(labels, scores, boxes, complete_above=complete_above), fuller


class Seams:
    """Merges windows' boxes by the rule for tiles, holding only the last few rows unmerged."""

    def __init__(self, windows: Windows, threshold: float) -> None:
        self._windows, self._threshold = windows, np.float32(threshold)
        self._waiting: dict[Place, Detections] = {}
        self._next_row, self._merged = 0, NOTHING

    def add(self, place: Place, found: Detections) -> None:
        """Take the next window's boxes, in the image's pixels. Windows come row by row."""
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
