"""The inputs that an export is checked on: the most lifelike that are to be had."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras.errors import UserError, counted
from dg_keras.inference.given_images import GivenImages
from dg_keras.pipeline.inference_batches import whole_images
from dg_keras.pipeline.preprocessing import resize
from dg_keras.runs.run_data import dataset_of
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks.serving import Predictor

MOST_GIVEN = 32
DITHER = 2.0
"""Grey levels of noise. A flat area gives equal scores, which each runtime orders in its way."""


def check_inputs(
    predictor: Predictor, folder: RunFolder, given: GivenImages | None, count: int
) -> tuple[list[np.ndarray], str]:
    """Batches of one, and what they are, in words."""
    random, width = np.random.default_rng(0), predictor.feature_width
    noun = "row" if width else "image"
    if given:
        if np.shape(given.inputs[0]) != ((width,) if width else ()):
            wanted = f"vectors of {width} features" if width else "images"
            raise UserError(f"This run's model takes {wanted}, so it is checked on those.")
        inputs = []
        for attempt in islice(_fitted(predictor, given.inputs, random), MOST_GIVEN):
            if isinstance(attempt, UserError):
                raise attempt
            inputs.append(attempt)
        return inputs, f"{counted(len(inputs), noun)} given"
    attempts = islice(_fitted(predictor, _own_data(folder, bool(width)), random), 4 * count)
    if inputs := list(islice((x for x in attempts if isinstance(x, np.ndarray)), count)):
        return inputs, f"{counted(len(inputs), noun)} of the run's data"
    if width:
        return list(random.normal(size=(count, 1, width)).astype("float32")), "random rows"
    blotches = random.uniform(0, 255, (count, 1, 12, 12, 3))
    side = predictor.image_size
    return [_dithered(resize(x, (side, side))[0], random) for x in blotches], "random pictures"


def _own_data(folder: RunFolder, takes_features: bool) -> list[Any]:
    examples: Sequence[Any] = ()
    with suppress(UserError, OSError):
        examples = dataset_of(folder.read_config()[0], download=False).examples
    return [e.source for e in examples if isinstance(e.source, np.ndarray) == takes_features]


def _fitted(
    predictor: Predictor, sources: Sequence[Any], random: np.random.Generator
) -> Iterator[np.ndarray | UserError]:
    """In a seeded order. Of an image that is cut into tiles, the middle one."""
    for at in random.permutation(len(sources)):
        if predictor.feature_width:
            yield np.array(sources[at], "float32")[None]
            continue
        (image,) = whole_images([sources[at]])
        if isinstance(image, UserError):
            yield image
        elif tiling := predictor.tiling:
            windows = tiling.windows(tf.shape(image))
            middle = windows[len(windows) // 2, windows.shape[1] // 2]
            yield _dithered(tiling.canvas(image, middle), random)
        else:
            yield _dithered(predictor.fit(image, predictor.image_size), random)


def _dithered(canvas: Any, random: np.random.Generator) -> np.ndarray:
    noisy = np.clip(canvas, DITHER, 255 - DITHER) + random.uniform(-DITHER, DITHER, canvas.shape)
    return noisy.astype("float32")[None]
