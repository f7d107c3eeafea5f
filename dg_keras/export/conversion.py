"""Converting a network to one ONNX or LiteRT file, which must give the run's answers.

The file takes one resized photo, and holds the normalisation, the network and suppression. Before
it is written, it runs in its own runtime on a few images. That catches a broken file, but is too
little to measure accuracy: benchmarks/exports.py does that.
"""

import gc
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras import files
from dg_keras.backend.devices import exact_float32
from dg_keras.backend.exporting import freeze_graph
from dg_keras.config.keys import Config
from dg_keras.errors import DIVERGED, Diverged, UserError, counted
from dg_keras.export import classifier, detector
from dg_keras.export.formats import (
    Agreement,
    Arrays,
    Format,
    UnsupportedOperations,
    description_path,
)
from dg_keras.export.saved_model import exported
from dg_keras.pipeline.inference_batches import raising_errors, whole_images
from dg_keras.pipeline.preprocessing import resize
from dg_keras.predict.detector import BoxPredictor
from dg_keras.predict.predictor import Outputs, Predictor
from dg_keras.runs.run_data import dataset_of
from dg_keras.tensors import Tensor

log = logging.getLogger(__name__)
MOST_BYTES = 2_000_000_000
"""Both formats, and TensorFlow's graphs, end at 2 GiB."""
MOST_GIVEN = 32
DITHER = 2.0
"""Grey levels of noise. A flat area gives equal scores, which each runtime orders in its way."""
FIRST_STEP = (
    "Turn the photo upright by its EXIF orientation, lay any transparency on white, and take RGB "
    "from 0 to 255. All resizing is bilinear with antialiasing, as Pillow's is, and unrounded."
)


def converter_for(format: Format) -> ModuleType:
    """Import a format's module, which has `convert(graph, quantise)` and `runner(contents)`."""
    if format.name == "onnx":
        from dg_keras.export import onnx_file

        return onnx_file
    from dg_keras.export import litert_file

    return litert_file


class Conversion:
    """One network on its way to one file, with a JSON beside it that says how to feed it."""

    def __init__(
        self,
        predictor: Predictor,
        format: Format,
        quantise: str | None = None,
        max_detections: int | None = None,
    ) -> None:
        self.predictor, self.format, self.quantise = predictor, format, quantise
        self._task: ModuleType = detector if isinstance(predictor, BoxPredictor) else classifier
        self._room = max_detections / predictor.network.max_detections if max_detections else 1.0
        side = predictor.image_size
        if predictor.feature_width:
            self._spec = tf.TensorSpec((1, predictor.feature_width), name="features")
        else:
            self._spec = tf.TensorSpec((1, side, side, 3), name="images")

    def write(self, target: Path, config: Config, sources: Sequence[Any] | None = None) -> None:
        """Convert, check on `sources` or else on the run's data, and write only what passes."""
        size = 4 * self.predictor.network.count_params()
        if size > MOST_BYTES:
            size_said, limit = files.in_words(size), files.in_words(MOST_BYTES)
            raise self._refusal(f"its weights take {size_said}, and one file holds {limit}")
        inputs, origin = _check_inputs(self.predictor, config, sources, self._task.CHECKED_INPUTS)
        log.info("Converting to %s.", self.format.title)
        contents, agreement, outputs = self._convert_and_compare(inputs)
        if agreement.holds and agreement.evidence < 1:
            with detector.keeping_faint_boxes(self.predictor.network):
                _, agreement, _ = self._convert_and_compare(inputs)
            origin += " (the run finds little there, so its faint boxes were compared too)"
        checked = f"On {origin}: {agreement.summary}."
        if not agreement.holds:
            advice = " Export it without --quantise." if self.quantise else ""
            raise UserError(
                f"The {self.format.title} file does not give the run's answers, so nothing was "
                f"written. {checked}{advice}"
            )
        if not agreement.evidence:
            raise self._refusal(
                "the run finds nothing to check the file by. Give --images that show its objects"
            )
        # Both are complete on disk before either takes its place.
        with files.atomic(description_path(target)) as text, files.atomic(target) as path:
            path.write_bytes(contents)
            about = self._description(outputs) | {"checked": checked}
            about["sha256"] = files.sha256_of(path)
            text.write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
        log.info("The file, of %s, agrees with the run. %s", files.in_words(len(contents)), checked)

    def outputs(self, inputs: Tensor) -> Outputs:
        """Compute what the file does. Boxes are in the pixels of the canvas."""
        predictor, side = self.predictor, self.predictor.image_size
        sizes = tf.constant([[side, side]])
        found = exported(predictor.outputs(inputs, sizes, predictor.threshold, self._room))
        return {name: values for name, values in found.items() if values.dtype != tf.string}

    def _convert_and_compare(self, inputs: Sequence[np.ndarray]) -> tuple[bytes, Agreement, Arrays]:
        """Return the file, how it compares with the run's own graph, and a sample of outputs."""
        of_the_run = tf.function(self.outputs, [self._spec], autograph=False)
        with exact_float32():
            expected = [{k: v.numpy() for k, v in of_the_run(x).items()} for x in inputs]
        if not all(map(_is_finite, expected)):
            raise Diverged(f"The model's outputs {DIVERGED}.")
        try:
            with _silence():
                converter = converter_for(self.format)
                contents = converter.convert(freeze_graph(self.outputs, self._spec), self.quantise)
                gc.collect()  # The graphs hold many copies of the weights, in circles.
                found = list(map(converter.runner(contents), inputs))
        except UnsupportedOperations as error:
            raise self._refusal(str(error)) from None
        except MemoryError:
            raise self._refusal("the conversion ran out of memory") from None
        except Exception as error:  # A user's layers can make a converter raise nearly anything.
            raise self._refusal(f"the conversion failed with {str(error)[:400]!r}") from error
        if all(_is_finite(one) and _layout(one) == _layout(expected[0]) for one in found):
            agreement = self._task.agreement(self.predictor, expected, found, self.quantise)
        else:
            agreement = Agreement(False, "its outputs are not finite, or are of other shapes")
        return contents, agreement, expected[0]

    def _description(self, outputs: Arrays) -> dict[str, Any]:
        spec, own = self._spec, self._task.description(self.predictor)
        if not self.predictor.feature_width:
            own = {"side": self.predictor.image_size, **own, "steps": [FIRST_STEP, *own["steps"]]}
        return {
            "made_by": "dg-keras export",
            "format": self.format.name,
            "quantised": self.quantise,
            "input": {"name": spec.name, "shape": spec.shape.as_list(), "type": "float32"},
            "outputs": _layout(outputs),
            "classes": self.predictor.classes,
            **own,
        }

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"This run cannot be exported to {self.format.title}: {reason}. Nothing was written. "
            "--format saved_model takes any run."
        )


def _layout(outputs: Arrays) -> dict[str, Any]:
    return {name: {"shape": x.shape, "type": x.dtype.name} for name, x in outputs.items()}


def _is_finite(outputs: Arrays) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())


def _check_inputs(
    predictor: Predictor, config: Config, given: Sequence[Any] | None, count: int
) -> tuple[list[np.ndarray], str]:
    """Return the most lifelike batches of one that are to be had, and what they are in words."""
    random, width = np.random.default_rng(0), predictor.feature_width
    noun = "row" if width else "image"
    if given:
        if np.shape(given[0]) != ((width,) if width else ()):
            wanted = f"vectors of {width} features" if width else "images"
            raise UserError(f"This run's model takes {wanted}, so it is checked on those.")
        inputs = list(islice(raising_errors(_fitted(predictor, given, random)), MOST_GIVEN))
        return inputs, f"{counted(len(inputs), noun)} given"
    own = []
    with suppress(UserError, OSError):
        examples = dataset_of(config, download=False).examples
        own = [e.source for e in examples if isinstance(e.source, np.ndarray) == bool(width)]
    attempts = islice(_fitted(predictor, own, random), 4 * count)
    if inputs := list(islice((x for x in attempts if isinstance(x, np.ndarray)), count)):
        return inputs, f"{counted(len(inputs), noun)} of the run's data"
    if width:
        return list(random.normal(size=(count, 1, width)).astype("float32")), "random rows"
    blotches = random.uniform(0, 255, (count, 1, 12, 12, 3))
    side = predictor.image_size
    return [_dithered(resize(x, (side, side))[0], random) for x in blotches], "random pictures"


def _fitted(
    predictor: Predictor, sources: Sequence[Any], random: np.random.Generator
) -> Iterator[np.ndarray | UserError]:
    """Preprocess sources in a seeded order. A tiled image gives its middle tile."""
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


@contextmanager
def _silence() -> Iterator[None]:
    """Hide what converters print: from Python, through `logging`, and from C++ to descriptors."""
    sys.stdout.flush()
    sys.stderr.flush()
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    disabled, handlers = logging.root.manager.disable, list(logging.root.handlers)
    try:
        with (
            Path(os.devnull).open("w") as nowhere,
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
            warnings.catch_warnings(action="ignore"),
        ):
            logging.disable()
            for descriptor in kept:
                os.dup2(nowhere.fileno(), descriptor)
            yield
    finally:
        logging.disable(disabled)
        logging.root.handlers[:] = handlers  # absl adds one, on a stream that is now closed.
        for descriptor, copy in kept.items():
            os.dup2(copy, descriptor)
            os.close(copy)
