"""What vision transformers share: embeddings, freezing, LoRA, and maps of tokens for detectors."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.backend.keras_internals import all_layers
from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import (
    Backbone,
    Freeze,
    Prefix,
    bicubic_matrix,
    freeze_leading,
    resampled,
)
from dg_keras.networks.backbones.engine import current_engine
from dg_keras.networks.backbones.frozen_stages import FrozenStages, Linear, Norm, PlainBlock
from dg_keras.networks.layer_hooks import accepts_empty_batch
from dg_keras.tensors import Tensor

TOKEN_STRIDE = 16
"""The side, in an image's own pixels, that a detector's patch covers after resizing."""
LORA_PROJECTIONS = ("query", "value", "query_dense", "value_dense", "qkv")
"""The projections that LoRA adapts. Swin has only `qkv`, so its keys are adapted too."""
Patches = tuple[int, int]  # Rows and columns.


class Transformer(Backbone):
    """A backbone whose stages are `Embeddings` and then each block; `norm` follows them.

    A subclass makes the stages and the norm, and then calls `freeze_stages`.

    Args:
        image_size: The side of the square images that it takes, if it has no `tapped_blocks`.
        tapped_blocks: For a detector, the blocks, counted from 1, whose tokens are the
            `feature_maps`. It then takes any canvas.
        lora: The rank of the adapters that train in place of the blocks, or 0.
    """

    norm: keras.Layer
    has_plain_blocks = False
    """True if it defines `_plain_block`, by which an `Engine` computes its frozen stages."""

    def __init__(
        self, image_size: int, tapped_blocks: Sequence[int], lora: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.image_size, self.lora = image_size, lora
        self.tapped_blocks = tuple(sorted(set(tapped_blocks)))

    def stored_grid(self, patch: int, pretrained_grid: int) -> int:
        """Choose the side of the stored positions. A detector's suit every size of image."""
        if self.image_size < patch:
            raise UserError(
                f"This backbone needs an image_size of at least {patch}, not {self.image_size}."
            )
        return pretrained_grid if self.tapped_blocks else self.image_size // patch

    def freeze_stages(self, freeze: Freeze) -> None:
        """Finish building: freeze the first stages and any after the last tap, and add LoRA."""
        depth = len(self.stages) - 1
        if not all(1 <= block <= depth for block in self.tapped_blocks):
            raise UserError(
                f"tapped_blocks count from 1 to {depth} in this backbone, so they cannot be "
                f"{list(self.tapped_blocks)}."
            )
        self.frozen_stages = freeze_leading(self.stages, freeze)
        self._used_stages = 1 + max(self.tapped_blocks, default=depth)
        self._prefix_stages = min(max(self.frozen_stages, 1), self._used_stages)
        for stage in self.stages[self._used_stages :]:
            stage.trainable = False
        if self.tapped_blocks or self.lora:  # Cached taps have been through the norm.
            self.norm.trainable = False
        if self.lora:
            self.adapters = make_adapters(self, self.stages[: self._used_stages])

    @property
    def map_channels(self) -> list[int]:
        return [self.stages[0].width] * len(self.tapped_blocks)

    @property
    def suits_engine(self) -> bool:
        return self.has_plain_blocks and self.has_prefix

    @accepts_empty_batch
    def call(self, images: Tensor | Prefix) -> Tensor:
        if self.tapped_blocks:
            return ops.mean(self.feature_maps(images)[-1], axis=(1, 2))
        tokens, _ = self._tokens_and_taps(images)
        return self._pooled(self.norm(tokens))

    @accepts_empty_batch
    def feature_maps(self, images: Tensor | Prefix, training: bool = False) -> list[Tensor]:
        """Compute the normalised patch tokens of each tapped block, all at `TOKEN_STRIDE`."""
        _, taps = self._tokens_and_taps(images)
        return [taps[f"block_{number}"] for number in self.tapped_blocks]

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, int]:
        # Without this, Keras would trace every block to learn the shape.
        shapes = input_shape.values() if isinstance(input_shape, Mapping) else [input_shape]
        return next(iter(shapes))[0], self.stages[0].width

    def canvas_of(self, prefix: Prefix) -> tuple[int, int]:
        rows, columns = self._patches_of(prefix)
        return rows * TOKEN_STRIDE, columns * TOKEN_STRIDE

    def _pooled(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]

    def _run_block(self, block: keras.Layer, tokens: Tensor, patches: Patches) -> Tensor:
        return block(tokens)

    def _plain_block(self, block: keras.Layer) -> PlainBlock:
        raise NotImplementedError

    @accepts_empty_batch
    def _frozen_outputs(self, images: Tensor) -> Prefix:
        """Run the frozen stages, or the embeddings if there is none."""
        embeddings = self.stages[0]
        height, width = images.shape[1:3]
        resizes = self.tapped_blocks and embeddings.patch != TOKEN_STRIDE
        if resizes:
            height, width = (side // TOKEN_STRIDE * embeddings.patch for side in (height, width))
        patches = height // embeddings.patch, width // embeddings.patch
        engine = current_engine.get()
        if engine and self.suits_engine:
            stages = self._stages_for_engine(height, width)
            *taps, tokens = engine.outputs(stages, images)
            named = zip(stages.tapped, taps, strict=True)
            parts = {f"block_{number}": self._as_map(tap, patches) for number, tap in named}
        else:
            pixels = self.normalised(images)
            if resizes:
                pixels = resampled(pixels, height, width, antialias=True)
            tokens, parts = self._run_blocks(embeddings(pixels), patches, 1, self._prefix_stages)
        name = f"stage_{self._prefix_stages}"
        if not self.tapped_blocks:
            return {name: tokens}
        if self._prefix_stages < self._used_stages:
            parts[name] = self._as_map(tokens, patches)
            if embeddings.leading:
                parts[f"{name}_leading"] = tokens[:, : embeddings.leading]
        return parts

    def _stages_for_engine(self, height: int, width: int) -> FrozenStages:
        embeddings, count = self.stages[0], self._prefix_stages
        with tf.init_scope():  # To read the weights' values in the midst of tracing.
            return FrozenStages(
                normalisation=self.normalisation,
                resized=(height, width),
                patch=embeddings.patch,
                patches=Linear.of(embeddings.patches),
                offsets=embeddings(tf.zeros((1, height, width, 3))).numpy()[0],
                blocks=[self._plain_block(block) for block in self.stages[1:count]],
                tapped=[number for number in self.tapped_blocks if number < count],
                norm=Norm.of(self.norm),
            )

    def _tokens_and_taps(self, inputs: Tensor | Prefix) -> tuple[Tensor, Prefix]:
        """Run whichever stages remain, and return the last tokens and every tapped map."""
        prefix = inputs if isinstance(inputs, Mapping) else self._frozen_outputs(inputs)
        prefix = {name: ops.cast(part, self.compute_dtype) for name, part in prefix.items()}
        name, patches = f"stage_{self._prefix_stages}", self._patches_of(prefix)
        tokens = prefix.get(name)
        if self.tapped_blocks and tokens is not None:
            tokens = ops.reshape(tokens, (-1, patches[0] * patches[1], tokens.shape[-1]))
            if self.stages[0].leading:
                tokens = ops.concatenate([prefix[f"{name}_leading"], tokens], axis=1)
        tokens, taps = self._run_blocks(tokens, patches, self._prefix_stages, self._used_stages)
        return tokens, prefix | taps

    def _run_blocks(
        self, tokens: Tensor, patches: Patches, start: int, stop: int
    ) -> tuple[Tensor, Prefix]:
        taps = {}
        for number in range(start, stop):
            with lora_scope(self, number):
                tokens = self._run_block(self.stages[number], tokens, patches)
            if number in self.tapped_blocks:
                taps[f"block_{number}"] = self._as_map(self.norm(tokens), patches)
        return tokens, taps

    def _as_map(self, tokens: Tensor, patches: Patches) -> Tensor:
        return ops.reshape(tokens[:, self.stages[0].leading :], (-1, *patches, tokens.shape[-1]))

    def _patches_of(self, prefix: Prefix) -> Patches:
        side = self.image_size // self.stages[0].patch
        maps = (part.shape[1:3] for part in prefix.values() if len(part.shape) == 4)
        rows, columns = next(maps, (side, side))
        return rows, columns


class Embeddings(keras.Layer):
    """A transformer's first stage: from pixels to `leading` learnt tokens, then the patches.

    It holds positions for `grid`×`grid` patches, and resamples them for others. With a `grid` of
    0 it adds none.
    """

    def __init__(
        self,
        width: int,
        patch: int,
        grid: int,
        leading: int = 1,
        antialias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.width, self.patch, self.grid = width, patch, grid
        self.leading, self.antialias = leading, antialias
        self.patches = keras.layers.Conv2D(width, patch, patch, dtype=self.dtype_policy)
        self.patches.build((None, None, None, 3))
        if leading:
            self.class_token = self.add_weight(
                (1, leading, width), "random_normal", name="class_token"
            )
        if grid:
            self.positions = self.add_weight(
                (leading + grid**2, width), "random_normal", name="positions"
            )
        self.built = True

    def call(self, images: Tensor) -> Tensor:
        rows, columns = (side // self.patch for side in images.shape[1:3])
        tokens = ops.reshape(self.patches(images), (-1, rows * columns, self.width))
        if self.leading:
            leading = ops.zeros_like(tokens[:, :1]) + self.class_token
            tokens = ops.concatenate([leading, tokens], axis=1)
        return tokens + self._positions(rows, columns) if self.grid else tokens

    def _positions(self, rows: int, columns: int) -> Tensor:
        positions = ops.convert_to_tensor(self.positions)
        if rows == columns == self.grid:
            return positions
        stored = ops.reshape(positions[self.leading :], (1, self.grid, self.grid, self.width))
        wanted = ops.reshape(resampled(stored, rows, columns, self.antialias), (-1, self.width))
        return ops.concatenate([positions[: self.leading], wanted])

    def load_positions(self, positions: np.ndarray) -> None:
        """Take pretrained positions: the leading tokens', then those of a square of any size."""
        first, rest = np.split(positions, [self.leading])
        along_one_side = bicubic_matrix(math.isqrt(len(rest)), self.grid, self.antialias)
        resized = np.kron(along_one_side, along_one_side) @ rest
        self.positions.assign(np.concatenate([first, resized]))


class Adapter(keras.Layer):
    """LoRA's changes (Hu et al. 2021) to one frozen stage's queries and values, starting at zero.

    Keras's own `enable_lora` merges them when it saves, so training could not go on from a file.
    """

    def __init__(self, stage: keras.Layer, rank: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        parts = (getattr(x, name, None) for x in all_layers(stage) for name in LORA_PROJECTIONS)
        kernels = [part.kernel for part in parts if isinstance(part, keras.Layer)]
        width = min(kernel.shape[0] for kernel in kernels)
        if rank > width:
            raise UserError(f"lora, a rank, cannot be {rank}: the tokens' width is {width}.")
        self._adapted = SimpleNamespace(kernels=kernels)  # Or Keras would count them as its own.
        start = keras.initializers.VarianceScaling
        self.downs = [
            self.add_weight((k.shape[0], rank), start(1 / 3, "fan_in", "uniform"), autocast=False)
            for k in kernels
        ]
        self.ups = [
            self.add_weight((rank, math.prod(k.shape[1:])), "zeros", autocast=False)
            for k in kernels
        ]
        self.built = True

    def changed_kernels(self) -> list[tuple[keras.Variable, Tensor]]:
        """Pair each of the stage's kernels with its adapted value."""
        return [
            (kernel, ops.cast(kernel, up.dtype) + ops.reshape(ops.matmul(down, up), kernel.shape))
            for kernel, down, up in zip(self._adapted.kernels, self.downs, self.ups, strict=True)
        ]


def make_adapters(backbone: Backbone, stages: Sequence[keras.Layer]) -> list[Adapter]:
    """Freeze `stages`, and adapt those that would have trained. The first has no attention."""
    adapted = stages[max(backbone.frozen_stages, 1) :]
    if not adapted:
        raise UserError(
            f"lora adapts the blocks after the frozen stages, and none is left. "
            f"Freeze fewer: --set freeze={len(stages) - 1} adapts the last."
        )
    for stage in stages:
        stage.trainable = False
    return [Adapter(stage, backbone.lora, dtype=backbone.dtype_policy) for stage in adapted]


def lora_scope(backbone: Backbone, stage: int) -> AbstractContextManager:
    """Return a scope in which the stage with this number computes with any adapter's kernels."""
    place = stage - max(backbone.frozen_stages, 1)
    if backbone.lora and place >= 0:
        return keras.StatelessScope(backbone.adapters[place].changed_kernels())
    return nullcontext()
