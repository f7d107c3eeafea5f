"""Predicting on a user's images one after another, each by the means that suits its size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.prediction import Prediction
from dg_keras.errors import Diverged, UserError, counted
from dg_keras.geo.map_files import MapFiles
from dg_keras.geo.mosaic import SPANS, Mosaic, Patch
from dg_keras.pipeline.preprocessing import Tiling
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.predictor import Predictor
from dg_keras.predict.scale import shrunk_photos
from dg_keras.predict.tiled import TiledPredictor
from dg_keras.progress import progress_bar
from dg_keras.runs.recorded import Recorded

Attempts = Iterator[tuple[str, Prediction | UserError]]
"""Each image's name, and its prediction or its fault."""


def predict_in_turn(
    predictor: Predictor, config: Config, recorded: Recorded, given: GivenImages, maps: MapFiles
) -> Attempts:
    """What the model cannot answer for at all is refused here, before any image is taken."""
    named = given.named
    predictor.require_suitable(given.inputs)
    faults = {} if given.scale else shrunk_photos(predictor, config, recorded, named)
    if faults and len(faults) == len(named):
        raise UserError(next(iter(faults.values())))
    if faults:
        sound = {name: source for name, source in named.items() if name not in faults}
        given = replace(given, named=sound, inputs=list(sound.values()))
    attempts = _attempts(_at_given_scale(predictor, given), given, maps)
    return _by_name(attempts, list(named), faults, predictor.threshold)


def _by_name(
    attempts: Iterator[Prediction | UserError],
    names: list[str],
    faults: Mapping[str, str],
    threshold: float,
) -> Attempts:
    for name in progress_bar("Predicting", "image", names, delay=1):
        attempt = UserError(faults[name]) if name in faults else next(attempts)
        if isinstance(attempt, Prediction) and attempt.complete_above > np.float32(threshold):
            attempt = UserError(
                f"{name} holds more objects than the detector can return at once, so its count "
                "would be too low. Train it with --tile, or with a higher max_detections."
            )
        yield name, attempt


def _at_given_scale(predictor: Predictor, given: GivenImages) -> Predictor:
    """With a scale, photos are covered by tiles that show as much as a training image does."""
    if not (given.scale and given.window_size):
        return predictor
    span, overlap = (
        round(px / given.scale) for px in (given.window_size.span, given.window_size.overlap)
    )
    if span < SPANS[0]:
        raise UserError(f"At --scale {given.scale:g}, a tile would cover only {span} px. Lower it.")
    tiling = Tiling(predictor.image_size, span, overlap)
    tiled = TiledPredictor(predictor.network, predictor.classes, tiling)
    return tiled.computed_by(predictor.engine).observing().counting_above(predictor.threshold)


def _attempts(
    predictor: Predictor, given: GivenImages, maps: MapFiles
) -> Iterator[Prediction | UserError]:
    """Photos go in batches, and each mosaic by its windows."""

    def mosaic_of(name: str) -> Mosaic | None:
        source = given.named[name]
        mosaic = source.mosaic if isinstance(source, Patch) else source
        return mosaic if isinstance(mosaic, Mosaic) else None

    if not any(map(mosaic_of, given.named)):
        yield from predictor.attempts(given.inputs)
        return
    from dg_keras.predict.mosaics import MosaicPredictor

    by_windows = MosaicPredictor(predictor, given.warn)
    for mosaic, names in groupby(given.named, mosaic_of):
        own = {name: given.named[name] for name in names}
        name, first = next(iter(own.items()))
        if mosaic is None:
            yield from predictor.attempts(list(own.values()))
        elif isinstance(first, Patch):
            yield from by_windows.of_patches(own)
        else:
            try:
                yield by_windows.of_mosaic(name, mosaic, partial(maps.add_cell, name))
            except Diverged:
                raise
            except UserError as error:
                yield error


class BrokenImages(UserError):
    """Some images could not be read. The others' are in `predictions`, or in `assessment`."""

    predictions: Sequence[Any] = ()
    assessment: Any = None

    @classmethod
    def naming(cls, faults: Sequence[str]) -> "BrokenImages":
        summary = f"No row was written for {counted(len(faults), 'file')}:"
        return cls("\n  ".join([summary, *faults]))
