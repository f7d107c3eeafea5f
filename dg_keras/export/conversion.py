"""Converting a network to one ONNX or LiteRT file, which must give the run's answers.

The file takes resized photos, and holds the normalisation, the network and suppression. Before it
is written, it runs in its own runtime on a few images. That catches a broken file, but is too
little to measure accuracy: benchmarks/exports.py does that.
"""

import gc
import logging
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from warnings import catch_warnings

import numpy as np
import tensorflow as tf

from dg_keras import files
from dg_keras.backend.devices import exact_float32
from dg_keras.backend.exporting import portable_graph
from dg_keras.config.keys import Config
from dg_keras.errors import DIVERGED, Diverged, UserError, counted
from dg_keras.export.saved_model import exported
from dg_keras.pipeline.inference_batches import raising_errors, whole_images
from dg_keras.pipeline.preprocessing import resize
from dg_keras.predict.detector import UNCOUNTED, BoxPredictor
from dg_keras.predict.predictor import Outputs, Predictor
from dg_keras.runs.run_data import dataset_of
from dg_keras.tensors import IMAGENET_MEAN, Tensor

Arrays = dict[str, np.ndarray]  # A model's outputs for a batch of one.
MOST_BYTES = 2_000_000_000  # Both formats, and TensorFlow's graphs, end at 2 GiB.
CHECKED_FOR_LABELS, CHECKED_FOR_BOXES, MOST_GIVEN = 6, 3, 32
DITHER = 2.0
"""The noise, in grey levels, that breaks ties: each runtime orders equal scores in its way."""
FAINTEST = 1e-30  # Runtimes differ in where they round a probability to 0.
ENOUGH_BOXES = 12
SPARED = 2  # One tie that falls the other way leaves a box without a match on each side.


class Tolerance(NamedTuple):
    """How far a file's outputs may differ from its run's."""

    probability: float
    logits: float
    """The most that logits may differ, as a share of their spread. Probabilities can hide that."""
    score: float
    pixels: float
    of_side: float
    """The share of a box's longer side that is added to `pixels`."""
    unmatched: float
    """The share of boxes that may lack a match."""


TOLERANCES = {
    None: Tolerance(1e-3, 0.005, score=1e-3, pixels=0.05, of_side=1e-3, unmatched=0.02),
    "float16": Tolerance(0.02, 0.03, score=0.01, pixels=0.5, of_side=0.02, unmatched=0.1),
    "int8": Tolerance(0.2, 0.25, score=0.1, pixels=1.0, of_side=0.2, unmatched=0.2),
}
_FIRST_STEP = (
    "Turn the photo upright by its EXIF orientation, lay any transparency on white, and take RGB "
    "from 0 to 255. All resizing is bilinear with antialiasing, as Pillow's is, and unrounded."
)
_PADDING = "Put it at the top left of a side × side canvas of the colour `padding`."
_WHOLE_STEPS = (
    "Resize it so that its longer side is `side`. Round the other to the nearest, halves to even.",
    _PADDING,
    "Boxes are x1 y1 x2 y2 on the canvas. Multiply x by the photo's width over its resized width, "
    "and y likewise. Clip them to the photo, and drop any with no area left.",
)
_TILE_STEPS = (
    "Along each axis, let travel = max(length - span, 0) and moves = ceil(travel / (span - "
    "overlap)). Tile i, from 0 to moves, starts at floor(i × travel / max(moves, 1)) and is "
    "min(span, length) long.",
    "Resize each tile by side / span, rounding to the nearest, halves to even.",
    _PADDING,
    "Boxes are x1 y1 x2 y2 on the canvas. Undo the resizing, clip them to the tile, drop any with "
    "no area left, and add the tile's corner.",
    "Neighbours divide their overlap down the middle. Keep a box if its centre is in its own "
    "tile's part.",
)
_COUNTING_STEPS = (
    "A box counts if its score is above `threshold`. The output `classes` holds positions in the "
    "list of that name.",
    f"If `count` is {UNCOUNTED}, the input holds more objects than the file can return. Do not use "
    "its boxes: export the run again with a higher --max_detections.",
)


class Agreement(NamedTuple):
    """How a file's outputs compare with its run's."""

    holds: bool
    summary: str
    evidence: float = 1.0
    """The number of boxes that the run found, over the number that is sure to show a fault."""


def converter_for(format: str) -> ModuleType:
    """Import a format's module: `convert(graph, quantise)`, `runner(file)` and `TAKES_BATCHES`."""
    if format == "onnx":
        from dg_keras.export import onnx_file

        return onnx_file
    from dg_keras.export import litert_file

    return litert_file


class Conversion:
    """The conversion of one network to one file, and its check."""

    def __init__(
        self, predictor: Predictor, format: str, quantise: str | None, most_boxes: int | None = None
    ) -> None:
        self.predictor, self.format, self.quantise = predictor, format, quantise
        self._room = most_boxes / predictor.network.max_detections if most_boxes else 1.0
        name = "features" if predictor.feature_width else "images"
        self._converter = converter_for(format)
        batch = None if self._converter.TAKES_BATCHES else 1
        self._spec = tf.TensorSpec((batch, *predictor.input_shape), name=name)

    def checked(self, config: Config, sources: Sequence[Any] | None) -> tuple[bytes, dict]:
        """Return the file and its description, if it passes on `sources` or the run's data."""
        network = self.predictor.network
        if (size := 4 * network.count_params()) > MOST_BYTES:
            raise _refusal(f"its weights take {files.in_words(size)}, and one file holds 2 GB")
        inputs, origin = _check_inputs(self.predictor, config, sources)
        contents, agreement, outputs = self._convert_and_compare(inputs)
        lowest = getattr(network, "min_score", None)  # A user's detector may have none.
        if agreement.holds and agreement.evidence < 1 and lowest:
            origin += " (the run finds little there, so its faint boxes were compared too)"
            network.min_score = 0.0
            try:
                _, agreement, _ = self._convert_and_compare(inputs)
            finally:
                network.min_score = lowest
        checked = f"On {origin}: {agreement.summary}."
        if not agreement.holds:
            advice = " Export it without --quantise." if self.quantise else ""
            raise UserError(
                "The file does not give the run's answers, so nothing was written. "
                f"{checked}{advice}"
            )
        if not agreement.evidence:
            raise _refusal("it finds nothing to check the file by. Give --images with its objects")
        return contents, {
            "made_by": "dg-keras export",
            "format": self.format,
            "quantised": self.quantise,
            "input": {"name": self._spec.name, "shape": inputs[0].shape, "type": "float32"},
            "takes_batches": self._converter.TAKES_BATCHES,
            "outputs": _layout(outputs),
            "classes": self.predictor.classes,
            **_instructions(self.predictor),
            "checked": checked,
        }

    def outputs(self, inputs: Tensor) -> Outputs:
        """Compute what the file does. Boxes are in the pixels of the canvas."""
        predictor, side = self.predictor, self.predictor.image_size
        sizes = tf.fill((tf.shape(inputs)[0], 2), side)
        found = exported(predictor.outputs(inputs, sizes, predictor.threshold, room=self._room))
        return {name: values for name, values in found.items() if values.dtype != tf.string}

    def _convert_and_compare(self, inputs: Sequence[np.ndarray]) -> tuple[bytes, Agreement, Arrays]:
        """Return the file, how it compares with the run's own graph, and a sample of outputs."""
        of_the_run = tf.function(self.outputs, [self._spec], autograph=False)
        with exact_float32():
            expected = [{k: v.numpy() for k, v in of_the_run(x).items()} for x in inputs]
        if not all(map(_is_finite, expected)):
            raise Diverged(f"The model's outputs {DIVERGED}.")
        converter, pair = self._converter, (inputs[0], inputs[-1])
        try:
            with _silence():
                graph = portable_graph(self.outputs, self._spec)
                contents = converter.convert(graph, self.quantise)
                gc.collect()  # The graphs hold copies of the weights, in circles.
                run = converter.runner(contents)
                found = list(map(run, inputs))
                together = run(np.concatenate(pair)) if converter.TAKES_BATCHES else None
        except UserError as error:
            raise _refusal(str(error)) from None
        except MemoryError:
            raise _refusal("the conversion ran out of memory") from None
        except Exception as error:  # A user's layers can make a converter raise nearly anything.
            raise _refusal(f"the conversion failed with {str(error)[:400]!r}") from error
        agreement = self._compare(expected, found, self.quantise)
        if agreement.holds and together:
            rows = [{name: x[at : at + 1] for name, x in together.items()} for at in range(2)]
            # Both sides have the file's weights, so only rounding may part them.
            if not self._compare([found[0], found[-1]], rows, None).holds:
                agreement = Agreement(False, "it answers otherwise in a batch than for one alone")
        return contents, agreement, expected[0]

    def _compare(
        self, expected: list[Arrays], found: list[Arrays], quantise: str | None
    ) -> Agreement:
        if not all(_is_finite(one) and _layout(one) == _layout(expected[0]) for one in found):
            return Agreement(False, "its outputs are not finite, or are of other shapes")
        if isinstance(self.predictor, BoxPredictor):
            return compare_boxes(expected, found, quantise, np.float32(self.predictor.threshold))
        return compare_labels(expected, found, quantise)


def _refusal(reason: str) -> UserError:
    return UserError(
        f"This run cannot be exported to that format: {reason}. Nothing was written. "
        "--format saved_model takes any run."
    )


def _instructions(predictor: Predictor) -> dict[str, Any]:
    """Say how to fit a photo and read the outputs, for the JSON beside the file."""
    if predictor.feature_width:
        return {"threshold": None}
    side, tiling = predictor.image_size, predictor.tiling
    if not isinstance(predictor, BoxPredictor):
        steps = [_FIRST_STEP, "Resize it to side × side, whatever its proportions."]
        return {"side": side, "fit": "stretch", "steps": steps, "threshold": None}
    return {
        "side": side,
        "fit": "tiles" if tiling else "letterbox",
        **({"span": tiling.span, "overlap": tiling.overlap} if tiling else {}),
        "padding": list(IMAGENET_MEAN),
        "steps": [_FIRST_STEP, *(_TILE_STEPS if tiling else _WHOLE_STEPS), *_COUNTING_STEPS],
        # As the file holds it, so that a comparison in any precision gives the file's count.
        "threshold": float(np.float32(predictor.threshold)),
    }


def compare_labels(expected: list[Arrays], found: list[Arrays], quantise: str | None) -> Agreement:
    ours = np.concatenate([one["probabilities"] for one in expected])
    theirs = np.concatenate([one["probabilities"] for one in found])
    most_gap, most_drift = TOLERANCES[quantise].probability, TOLERANCES[quantise].logits
    gap, same = np.abs(ours - theirs).max(), np.sum(ours.argmax(1) == theirs.argmax(1))
    spread = max(float(np.sqrt(np.mean(_logits(ours) ** 2))), 0.01)
    drift = np.sqrt(np.mean((_logits(ours) - _logits(theirs)) ** 2)) / spread
    summary = (
        f"{same} of {len(ours)} labels are the same, and probabilities differ by at most "
        f"{gap:.2g} ({most_gap:g} is allowed)"
    )
    if drift > most_drift:
        summary += f". The logits differ by {drift:.1%} ({most_drift:.1%} is allowed)"
    return Agreement(gap <= most_gap and drift <= most_drift, summary)


def _logits(probabilities: np.ndarray) -> np.ndarray:
    logs = np.log(np.maximum(probabilities.astype(float), FAINTEST))
    return logs - logs.mean(axis=1, keepdims=True)


def compare_boxes(
    expected: list[Arrays], found: list[Arrays], quantise: str | None, threshold: np.float32
) -> Agreement:
    """Look for each of the run's boxes among the file's, and the reverse."""
    allowed = TOLERANCES[quantise]
    if not all(_is_consistent(one, threshold) for one in found):
        return Agreement(False, "its count or num_detections does not fit its own scores")
    matches, are_sure = [], []
    for of_run, of_file in zip(map(_in_use, expected), map(_in_use, found), strict=True):
        for own, other in ((of_run, of_file), (of_file, of_run)):
            is_sure = own["scores"] > threshold
            # Coarser weights move faint boxes past the lowest score, or out of the last slot.
            judged = max(is_sure.sum(), math.ceil(len(is_sure) / 2)) if quantise else len(is_sure)
            matches.append(_has_match(own, other, allowed)[:judged])
            are_sure.append(is_sure[:judged])
    matched = np.concatenate(matches)
    # Those that count are also judged apart, or a crowd of faint boxes would hide their loss.
    groups = matched, matched[np.concatenate(are_sure)]
    spared = min(SPARED, len(matched) // 6)
    holds = all(np.sum(~group) <= max(spared, allowed.unmatched * len(group)) for group in groups)
    ours, theirs = (
        sum(int(np.sum(one["scores"] > threshold)) for one in own) for own in (expected, found)
    )
    summary = (
        f"the file counts {counted(theirs, 'object')} and the run {ours:,}, and {matched.sum():,} "
        f"of the {len(matched):,} boxes compared match in place, class and score"
    )
    if any(one["count"][0] == UNCOUNTED for one in expected):
        summary += (
            f". Some images hold more objects than the file can return, so its `count` is "
            f"{UNCOUNTED} for them: raise --max_detections"
        )
    boxes = sum(int(one["num_detections"][0]) for one in expected)
    return Agreement(holds, summary, evidence=boxes / ENOUGH_BOXES)


def _is_consistent(outputs: Arrays, threshold: np.float32) -> bool:
    scores, used = outputs["scores"][0], outputs["num_detections"][0]
    return (
        outputs["count"][0] in (np.sum(scores > threshold), UNCOUNTED)
        and not scores[used:].any()
        and bool(np.all(np.diff(scores[:used]) <= 0))
    )


def _in_use(outputs: Arrays) -> Arrays:
    used = outputs["num_detections"][0]
    return {name: outputs[name][0, :used] for name in ("boxes", "scores", "classes")}


def _has_match(own: Arrays, other: Arrays, allowed: Tolerance) -> np.ndarray:
    boxes = own["boxes"][:, None]
    reach = allowed.pixels + allowed.of_side * (boxes[..., 2:] - boxes[..., :2]).max(axis=-1)
    near = np.abs(boxes - other["boxes"]).max(axis=-1) <= reach
    near &= np.abs(own["scores"][:, None] - other["scores"]) <= allowed.score
    return np.any(near & (own["classes"][:, None] == other["classes"]), axis=1)


def _layout(outputs: Arrays) -> dict[str, Any]:
    return {name: {"shape": x.shape, "type": x.dtype.name} for name, x in outputs.items()}


def _is_finite(outputs: Arrays) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())


def _check_inputs(
    predictor: Predictor, config: Config, given: Sequence[Any] | None
) -> tuple[list[np.ndarray], str]:
    """Return the most lifelike batches of one that are to be had, and what they are in words."""
    random, width = np.random.default_rng(0), predictor.feature_width
    noun = "row" if width else "image"
    count = CHECKED_FOR_BOXES if isinstance(predictor, BoxPredictor) else CHECKED_FOR_LABELS
    if given:
        predictor.require_suitable(given)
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
    with Path(os.devnull).open("w") as nowhere, ExitStack() as undo:
        # absl adds a handler, on a stream that will be closed.
        undo.callback(setattr, logging.root, "handlers", list(logging.root.handlers))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        for descriptor in (1, 2):
            copy = os.dup(descriptor)
            undo.callback(os.close, copy)
            undo.callback(os.dup2, copy, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        with redirect_stdout(nowhere), redirect_stderr(nowhere), catch_warnings(action="ignore"):
            yield
