"""Compute the frozen stages of a plain transformer with OpenVINO, in TensorFlow's place.

It is used only in functions that `Engine.applied` wraps, so a network itself, and whatever is
trained or exported from it, stays a plain graph. The stages are rebuilt in the forms that
OpenVINO's kernels fuse. No other module may import the package, which is kept from its telemetry.
"""

import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf
from scipy import sparse

from dg_keras.backend.devices import computes_in_bfloat16
from dg_keras.backend.startup import processor_flags
from dg_keras.networks.backbones.backbone import Normalisation, bicubic_matrix
from dg_keras.tensors import Tensor

Node = Any
log = logging.getLogger(__name__)
CONVERTER = "openvino.tools.ovc"  # The one part with telemetry, which its import sends.
PRECISIONS = {"float32": "f32", "bf16": "bf16"}
TOKENS_PER_CALL = 1100  # Enough to repay reading the weights, and few enough for the CPU's caches.
MOST_IMAGES_PER_CALL = 4
current_engine: ContextVar["Engine | None"] = ContextVar("engine", default=None)


@dataclass(frozen=True)
class Engine:
    """OpenVINO, in `float32` or `bf16`."""

    precision: str = "float32"

    @classmethod
    def nearest(cls, precision: str) -> Self | None:
        """Choose this machine's engine for a precision. None stands for TensorFlow, in float32."""
        usable = _is_usable()
        if precision == "bf16" and not (usable and computes_in_bfloat16()):
            log.warning(
                "Warning: the frozen stages are computed in float32, since bf16 needs OpenVINO, "
                "on x86-64 Linux without a GPU, and a processor with AVX-512 BF16."
            )
            precision = "float32"
        return cls(precision) if usable else None

    @classmethod
    def named(cls, name: str | None) -> Self | None:
        """Choose the engine that is `nearest` to the one whose `name` a run recorded."""
        return cls.nearest(name.removeprefix("openvino-")) if name else None

    @property
    def name(self) -> str:
        return f"openvino-{self.precision}"

    def folders_in(self, entry: Path) -> list[Path]:
        """List where in a cache's entry to look, in turn. Only the first is written to.

        What TensorFlow has computed lies in the entry itself, and serves as float32.
        """
        return [entry / self.name, entry] if self.precision == "float32" else [entry / self.name]

    def applied(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function for `tf.function`. It keeps the frozen weights found while tracing."""

        def within(*arguments: Any) -> Any:
            token = current_engine.set(self)
            try:
                return function(*arguments)
            finally:
                current_engine.reset(token)

        # TensorFlow counts retracing by a function's code, which all of these would share.
        return partial(within)

    def outputs(self, stages: "FrozenStages", images: Tensor) -> list[Tensor]:
        """Compute the outputs of `graph_of` for a batch of any size."""
        most = min(MOST_IMAGES_PER_CALL, images.shape[0] or MOST_IMAGES_PER_CALL)
        count = int(np.clip(TOKENS_PER_CALL // len(stages.offsets), 1, most))
        resize, shapes = _resizing(images.shape[1:3], stages.resized), stages.output_shapes
        group_shape = (count, *stages.resized, 3)
        # Not before it is needed: a run may find all its maps in the cache.
        run = cache(lambda: _compiled(graph_of(stages, count), self.precision))

        def in_groups(pixels: np.ndarray) -> list[np.ndarray]:
            results = [np.empty((len(pixels), *shape), np.float32) for shape in shapes]
            for start in range(0, len(pixels), count):
                # Always filled up, so that an image's rounding never depends on the others.
                group, own = np.zeros(group_shape, np.float32), pixels[start : start + count]
                for at, image in enumerate(own):
                    group[at] = resize(image)
                for result, rows in zip(results, run()(group), strict=True):
                    result[start : start + count] = rows[: len(own)]
            return results

        pixels = tf.cast(images, tf.float32)
        found = tf.nest.flatten(tf.numpy_function(in_groups, [pixels], [tf.float32] * len(shapes)))
        for part, shape in zip(found, shapes, strict=True):
            part.set_shape((images.shape[0], *shape))
        return found


def _is_usable() -> bool:
    """Tell whether OpenVINO serves here: on x86-64 Linux without a GPU, unless turned off."""
    return (
        os.environ.get("DG_KERAS_OPENVINO") != "0"
        and "avx2" in processor_flags()
        and not tf.config.get_visible_devices("GPU")
        and importlib.util.find_spec("openvino") is not None
    )


@cache
def _openvino() -> ModuleType:
    """Import the package without its converter, which it treats as optional."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[CONVERTER] = None  # type: ignore[assignment]
    try:
        import openvino as package
    finally:
        del sys.modules[CONVERTER]
    vars(package)["__getattr__"] = _late_converter
    return package


def _late_converter(name: str) -> Any:
    """Import the converter late, for a user's program that goes on to convert a model itself."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(CONVERTER).convert_model


def _compiled(model: Any, precision: str) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Compile a model of one input into a function, on as many threads as TensorFlow has."""
    options = {"INFERENCE_PRECISION_HINT": PRECISIONS[precision], "ENABLE_CPU_PINNING": False}
    asked = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    if not threads and asked.isdigit():
        threads = int(asked)
    if threads:
        options["INFERENCE_NUM_THREADS"] = threads
    request = _openvino().Core().compile_model(model, "CPU", options).create_infer_request()
    in_use = threading.Lock()

    def run(inputs: np.ndarray) -> list[np.ndarray]:
        with in_use:
            return list(request.infer(inputs, share_inputs=True).to_tuple())

    return run


def _resizing(before: Sequence[int], after: Sequence[int]) -> Callable[[np.ndarray], np.ndarray]:
    """Make a function that does what `resampled` does, but skips its matrices' zeros."""
    if tuple(before) == tuple(after):
        return lambda image: image
    down, across = (
        sparse.csr_array(bicubic_matrix(*sides, antialias=True), dtype=np.float32)
        for sides in zip(before, after, strict=True)
    )
    across = sparse.kron(across, np.eye(3, dtype=np.float32), "csr")
    across.eliminate_zeros()
    return lambda image: (down @ image.reshape(len(image), -1) @ across.T).reshape(*after, 3)


class Linear(NamedTuple):
    """A linear layer's weights, and a `factor` that multiplies its outputs."""

    kernel: np.ndarray
    bias: np.ndarray
    factor: np.ndarray | float = 1.0

    @classmethod
    def of(cls, layer: keras.Layer) -> "Linear":
        """Read a dense layer, joining any heads, or a convolution whose patches never meet."""
        # Views, not copies. TensorFlow copies a variable that is assigned while one is held.
        kernel, bias = (
            np.asarray(memoryview(tf.identity(weight.value))) for weight in layer.weights
        )
        return cls(kernel.reshape(-1, bias.size), bias.ravel())

    def times(self, factor: np.ndarray | float) -> "Linear":
        return self._replace(factor=self.factor * factor)


class Norm(NamedTuple):
    gamma: np.ndarray
    beta: np.ndarray
    epsilon: float

    @classmethod
    def of(cls, layer: keras.layers.LayerNormalization) -> "Norm":
        return cls(layer.gamma.numpy(), layer.beta.numpy(), layer.epsilon)


class PlainBlock(NamedTuple):
    """Attention and then an MLP, each after its norm, and each added to the tokens."""

    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    mix: Linear
    mlp_norm: Norm
    expand: Linear
    contract: Linear
    heads: int
    gelu: Literal["erf", "tanh"]
    class_token_only: bool

    @classmethod
    def of(cls, layers: Iterable[keras.Layer], heads: int, gelu: str) -> "PlainBlock":
        """Read a block's eight layers, which come in the order of the fields."""
        parts: list[Any] = [Norm.of(x) if hasattr(x, "gamma") else Linear.of(x) for x in layers]
        return cls._make([*parts, heads, gelu, False])


class FrozenStages(NamedTuple):
    """All that is needed to compute a transformer's frozen stages, as arrays."""

    normalisation: Normalisation
    resized: tuple[int, int]  # The height and width that images are brought to.
    patch: int
    patches: Linear
    offsets: np.ndarray
    """The embeddings of a blank image: leading tokens, positions and the patches' bias."""
    blocks: Sequence[PlainBlock]
    tapped: Sequence[int]
    norm: Norm

    @property
    def output_shapes(self) -> list[tuple[int, int]]:
        """The shapes of the outputs of `graph_of`, for one image."""
        tokens, width = self.offsets.shape
        last_tokens = 1 if any(block.class_token_only for block in self.blocks) else tokens
        return [(tokens, width)] * len(self.tapped) + [(last_tokens, width)]


def graph_of(stages: FrozenStages, count: int) -> Any:
    """Build a model from `count` resized images to each tapped block's tokens, then the last."""
    build = _Builder()
    images = build.ops.parameter([count, *stages.resized, 3], np.float32)
    tokens, taps = build.embeddings(images, stages), []
    for number, block in enumerate(stages.blocks, start=1):
        tokens = build.block(tokens, block)
        if number in stages.tapped:
            taps.append(build.norm(tokens, stages.norm))
    return _openvino().Model([*taps, tokens], [images])


class _Builder:
    def __init__(self) -> None:
        self.ops = _openvino().opset15

    def embeddings(self, images: Node, stages: FrozenStages) -> Node:
        ops, patch, count = self.ops, stages.patch, images.shape[0]
        rows, columns = (side // patch for side in stages.resized)
        whole = [rows * patch, columns * patch]
        if whole != list(stages.resized):
            images = ops.slice(images, [0, 0], whole, [1, 1], [1, 2])
        cells = ops.transpose(
            ops.reshape(images, [count * rows, patch, columns, 3 * patch], False), [0, 2, 1, 3]
        )
        cells = ops.reshape(cells, [count, rows * columns, -1], False)
        mean, std = (np.tile(part, patch**2).astype(np.float32) for part in stages.normalisation)
        kernel, bias, _ = stages.patches
        tokens = self.dense(ops.subtract(cells, mean), Linear(kernel / std[:, None], 0 * bias))
        leading, offsets = np.split(stages.offsets, [len(stages.offsets) - rows * columns])
        tokens = ops.add(tokens, offsets)
        return ops.concat([np.stack([leading] * count), tokens], 1) if len(leading) else tokens

    def block(self, tokens: Node, block: PlainBlock) -> Node:
        ops, (count, _, width) = self.ops, tokens.shape
        query_inputs = normed = self.norm(tokens, block.attention_norm)
        if block.class_token_only:
            tokens, query_inputs = (ops.slice(x, [0], [1], [1], [1]) for x in (tokens, normed))

        def heads(inputs: Node, layer: Linear) -> Node:
            shape = [count, inputs.shape[1], block.heads, width // block.heads]
            return ops.transpose(ops.reshape(self.dense(inputs, layer), shape, False), [0, 2, 1, 3])

        queries = heads(query_inputs, block.query.times((width // block.heads) ** -0.5))
        attention = ops.softmax(ops.matmul(queries, heads(normed, block.key), False, True), 3)
        attended = ops.matmul(attention, heads(normed, block.value), False, False)
        attended = ops.reshape(ops.transpose(attended, [0, 2, 1, 3]), list(tokens.shape), False)
        tokens = ops.add(tokens, self.dense(attended, block.mix))
        hidden = ops.gelu(self.dense(self.norm(tokens, block.mlp_norm), block.expand), block.gelu)
        return ops.add(tokens, self.dense(hidden, block.contract))

    def norm(self, tokens: Node, layer: Norm) -> Node:
        standard = self.ops.mvn(tokens, np.array([-1]), True, layer.epsilon, "inside_sqrt")
        return self.ops.add(self.ops.multiply(standard, layer.gamma), layer.beta)

    def dense(self, tokens: Node, layer: Linear) -> Node:
        rows = np.ascontiguousarray((layer.kernel * layer.factor).T, np.float32)
        product = self.ops.matmul(tokens, self.ops.constant(rows, shared_memory=True), False, True)
        return self.ops.add(product, layer.bias * layer.factor)
