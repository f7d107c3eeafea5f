"""From a run's predictor to a portable file that is known to give the run's answers."""

import gc
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import tensorflow as tf

from dg_keras.backend.devices import exact_float32
from dg_keras.backend.exporting import freeze_graph
from dg_keras.errors import DIVERGED, Diverged, UserError, counted
from dg_keras.export import formats as targets
from dg_keras.export.formats import Agreement, Format, Outputs, UnsupportedOperations
from dg_keras.files import in_words
from dg_keras.pipeline.inference_batches import whole_images
from dg_keras.pipeline.preprocessing import resize
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.predictor import Predictor
from dg_keras.runs.run_data import dataset_of
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks.task import Task
from dg_keras.tensors import Tensor

# SEAM The inputs that an export is checked on: the most lifelike that are to be had.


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


# SEAM Keeping converters' chatter off the terminal.


STREAMS = (1, 2)


@contextmanager
def silence() -> Iterator[None]:
    """They print from Python, through `logging`, and from C++, which knows only descriptors."""
    sys.stdout.flush()
    sys.stderr.flush()
    kept, disabled = [os.dup(stream) for stream in STREAMS], logging.root.manager.disable
    handlers = list(logging.root.handlers)
    try:
        with (
            Path(os.devnull).open("w") as nowhere,
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
            warnings.catch_warnings(action="ignore"),
        ):
            logging.disable()
            for stream in STREAMS:
                os.dup2(nowhere.fileno(), stream)
            yield
    finally:
        logging.disable(disabled)
        logging.root.handlers[:] = handlers  # absl adds one, on a stream that is now closed.
        for stream, copy in zip(STREAMS, kept, strict=True):
            os.dup2(copy, stream)
            os.close(copy)


# SEAM What an ONNX or LiteRT export needs of a task. Each task has a module of these names.


class Exporting(Protocol):
    CHECKED_INPUTS: int

    def description(self, predictor: Predictor) -> dict[str, Any]:
        """Its part of the JSON: how to fit a photo, and how to read the outputs."""

    def agreement(
        self,
        predictor: Predictor,
        expected: Sequence[Outputs],
        found: Sequence[Outputs],
        quantise: str | None,
    ) -> Agreement:
        """Between the run's outputs and a file's, which are finite and of the same shapes."""

    def saying_more(self, predictor: Predictor) -> AbstractContextManager[None]:
        """Inside, the network holds nothing back. For when `evidence` is short."""


def exporting_of(task: Task) -> Exporting:
    return cast(Exporting, importlib.import_module(f"{__package__}.{KINDS[task.name]}"))


log = logging.getLogger(__name__)
MOST_BYTES = 2_000_000_000
"""Both formats, and TensorFlow's graphs, end at 2 GiB."""
FIRST_STEP = (
    "Turn the photo upright by its EXIF orientation, lay any transparency on white, and take RGB "
    "from 0 to 255. All resizing is bilinear with antialiasing, as Pillow's is, and unrounded."
)


@dataclass(frozen=True)
class Export:
    predictor: Predictor
    task: Exporting
    format: Format
    quantise: str | None

    def write(self, target: Path, folder: RunFolder, given: GivenImages | None) -> None:
        if (size := 4 * self.predictor.network.count_params()) > MOST_BYTES:
            limit = in_words(MOST_BYTES)
            raise self._refusal(f"its weights take {in_words(size)}, and one file holds {limit}")
        inputs, origin = check_inputs(self.predictor, folder, given, self.task.CHECKED_INPUTS)
        log.info("Converting to %s.", self.format.title)
        model, agreement, outputs = self._checked(inputs)
        if agreement.holds and agreement.evidence < 1:
            with self.task.saying_more(self.predictor):
                _, agreement, _ = self._checked(inputs)
            origin += ", where the run finds little, so also in a copy that keeps faint boxes"
        if not agreement.holds:
            advice = " Export it without --quantise." if self.quantise else ""
            raise UserError(
                f"The {self.format.title} file does not give the run's answers, so nothing was "
                f"written. On {origin}: {agreement.found}.{advice}"
            )
        if not agreement.evidence:
            raise self._refusal(
                "the run finds nothing to check the file by. Give --images that show its objects"
            )
        checked = f"On {origin}: {agreement.found}."
        targets.write(target, model, self._description(outputs, checked))
        log.info("The file, of %s, agrees with the run. %s", in_words(len(model)), checked)

    @property
    def _spec(self) -> tf.TensorSpec:
        if width := self.predictor.feature_width:
            return tf.TensorSpec((1, width), name="features")
        side = self.predictor.image_size
        return tf.TensorSpec((1, side, side, 3), name="images")

    def _outputs(self, inputs: Tensor) -> dict[str, Tensor]:
        """The canvas stands for the photo, so boxes are in its pixels."""
        found = self.predictor.outputs(inputs, tf.constant([[self.predictor.image_size] * 2]))
        return {name: values for name, values in found.items() if values.dtype != tf.string}

    def _checked(self, inputs: Sequence[np.ndarray]) -> tuple[bytes, Agreement, Outputs]:
        """The file, how it compares with the run's own graph, and a sample of the outputs."""
        of_the_run = tf.function(self._outputs, [self._spec], autograph=False)
        with exact_float32():
            expected = [{k: v.numpy() for k, v in of_the_run(x).items()} for x in inputs]
        if not all(map(_is_finite, expected)):
            raise Diverged(f"The model's outputs {DIVERGED}.")
        try:
            with silence():
                converter = self.format.converter
                model = converter.convert(freeze_graph(self._outputs, self._spec), self.quantise)
                gc.collect()  # The graphs hold many copies of the weights, in circles.
                found = list(map(converter.runner(model), inputs))
        except UnsupportedOperations as error:
            raise self._refusal(str(error)) from None
        except MemoryError:
            raise self._refusal("the conversion ran out of memory") from None
        except Exception as error:  # A user's layers can make a converter raise nearly anything.
            raise self._refusal(f"the conversion failed with {str(error)[:400]!r}") from error
        if not all(_is_finite(one) and _layout(one) == _layout(expected[0]) for one in found):
            agreement = Agreement(False, "its outputs are not finite, or are of other shapes")
        else:
            agreement = self.task.agreement(self.predictor, expected, found, self.quantise)
        return model, agreement, expected[0]

    def _description(self, outputs: Outputs, checked: str) -> dict[str, Any]:
        spec, own = self._spec, self.task.description(self.predictor)
        if not self.predictor.feature_width:
            own = {"side": self.predictor.image_size, **own, "steps": [FIRST_STEP, *own["steps"]]}
        return {
            "format": self.format.name,
            "quantised": self.quantise,
            "input": {"name": spec.name, "shape": spec.shape.as_list(), "type": "float32"},
            "outputs": _layout(outputs),
            "classes": self.predictor.classes,
            **own,
            "checked": checked,
        }

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"This run cannot be exported to {self.format.title}: {reason}. Nothing was written. "
            "--format saved_model takes any run."
        )


def _layout(outputs: Outputs) -> dict[str, Any]:
    return {name: {"shape": x.shape, "type": x.dtype.name} for name, x in outputs.items()}


def _is_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())


KINDS = {"classification": "classifier", "detection": "detector"}
