"""What vision transformers share: freezing, LoRA, and maps of tokens for detectors."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.backend.keras_internals import all_layers
from dg_keras.errors import UserError
from dg_keras.networks.backbones import engine
from dg_keras.networks.backbones.backbone import (
    Backbone,
    Freeze,
    Prefix,
    bicubic_matrix,
    freeze_leading,
    resampled,
)
from dg_keras.networks.backbones.engine import FrozenStages, Linear, Norm, PlainBlock
from dg_keras.networks.layer_hooks import accepts_empty_batch
from dg_keras.tensors import Tensor

# SEAM Low-rank adaptation (Hu et al. 2021) of attention's queries and values.


PROJECTIONS = ("query", "value", "query_dense", "value_dense", "qkv")
"""Their names in our blocks and KerasHub's. Swin has one projection, for keys too."""


class Adapter(keras.Layer):
    """The changes to one frozen stage's kernels, which start at zero.

    Keras's own `enable_lora` merges them when it saves, so training could not go on from a file.
    """

    def __init__(self, stage: keras.Layer, rank: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        parts = (getattr(layer, name, None) for layer in all_layers(stage) for name in PROJECTIONS)
        kernels = [part.kernel for part in parts if isinstance(part, keras.Layer)]
        if rank > (width := min(kernel.shape[0] for kernel in kernels)):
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

    def applied(self) -> keras.StatelessScope:
        """A scope in which the stage computes with the changed kernels."""
        changed = [
            (kernel, ops.cast(kernel, up.dtype) + ops.reshape(ops.matmul(down, up), kernel.shape))
            for kernel, down, up in zip(self._adapted.kernels, self.downs, self.ups, strict=True)
        ]
        return keras.StatelessScope(changed)


def adapters_for(
    stages: Sequence[keras.Layer], frozen: int, rank: int, policy: keras.DTypePolicy
) -> list[Adapter]:
    """Freeze all stages, and adapt those after the `frozen` ones. The first has no attention."""
    adapted = stages[max(frozen, 1) :]
    if not adapted:
        raise UserError(
            f"lora adapts the blocks after the frozen stages, and none is left. "
            f"Freeze fewer: --set freeze={len(stages) - 1} adapts the last."
        )
    for stage in stages:
        stage.trainable = False
    return [Adapter(stage, rank, dtype=policy) for stage in adapted]


TOKEN_STRIDE = 16
"""For a detector, images are resized so that a patch covers this many of their pixels."""
Patches = tuple[int, int]
"""Rows and columns."""


def usual_taps(depth: int) -> tuple[int, ...]:
    """The blocks at a half, three quarters and the whole of the depth."""
    return tuple(sorted({max(depth * quarters // 4, 1) for quarters in (2, 3, 4)}))


class Transformer(Backbone):
    """Its stages are `Embeddings` and then each block; `norm` follows them.

    With no `tapped_blocks`, it gives a vector for images that are `image_size` square. With them,
    counted from 1, it gives their `feature_maps` for any canvas. `lora` is a rank.

    A subclass makes the stages and the norm, and then calls `freeze_stages`.
    """

    norm: keras.Layer
    has_plain_blocks = False
    """Whether it gives `_plain`, so that an `Engine` can compute its frozen stages."""

    def __init__(
        self, image_size: int, tapped_blocks: Sequence[int], lora: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.image_size, self.lora = image_size, lora
        self.tapped_blocks = tuple(sorted(set(tapped_blocks)))

    def stored_grid(self, patch: int, pretrained_grid: int) -> int:
        """A detector keeps the pretrained positions, so its weights suit every image size."""
        if self.image_size < patch:
            raise UserError(
                f"This backbone needs an image_size of at least {patch}, not {self.image_size}."
            )
        return pretrained_grid if self.tapped_blocks else self.image_size // patch

    def freeze_stages(self, freeze: Freeze) -> None:
        depth = len(self.stages) - 1
        if not all(1 <= block <= depth for block in self.tapped_blocks):
            raise UserError(
                f"tapped_blocks count from 1 to {depth} in this backbone, so they cannot be "
                f"{list(self.tapped_blocks)}."
            )
        self.frozen_stages = freeze_leading(self.stages, freeze)
        self._used = 1 + max(self.tapped_blocks, default=depth)
        for stage in self.stages[self._used :]:
            stage.trainable = False
        if self.tapped_blocks or self.lora:  # Cached taps have been through the norm.
            self.norm.trainable = False
        if self.lora:
            used = self.stages[: self._used]
            self.adapters = adapters_for(used, self.frozen_stages, self.lora, self.dtype_policy)
        self.built = True

    @property
    def map_channels(self) -> list[int]:
        return [self.stages[0].width] * len(self.tapped_blocks)

    @accepts_empty_batch
    def call(self, images: Tensor | Prefix) -> Tensor:
        if self.tapped_blocks:
            return ops.mean(self.feature_maps(images)[-1], axis=(1, 2))
        tokens, _ = self._run(self._as_prefix(images))
        return self._pooled(self.norm(tokens))

    @accepts_empty_batch
    def feature_maps(self, images: Tensor | Prefix, training: bool = False) -> list[Tensor]:
        """The normalised patch tokens of each tapped block, all at `TOKEN_STRIDE`."""
        _, taps = self._run(self._as_prefix(images))
        return [taps[f"block_{number}"] for number in self.tapped_blocks]

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, int]:
        """Or Keras traces every block to learn it."""
        shapes = input_shape.values() if isinstance(input_shape, Mapping) else [input_shape]
        return next(iter(shapes))[0], self.stages[0].width

    def canvas_of(self, prefix: Prefix) -> tuple[int, int]:
        rows, columns = self._patches_of(prefix)
        return rows * TOKEN_STRIDE, columns * TOKEN_STRIDE

    def get_config(self) -> dict[str, Any]:
        own = ("image_size", "frozen_stages", "tapped_blocks", "lora")
        return {**super().get_config(), **{name: getattr(self, name) for name in own}}

    def _pooled(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]

    def _through(self, block: keras.Layer, tokens: Tensor, patches: Patches) -> Tensor:
        return block(tokens)

    @property
    def suits_engine(self) -> bool:
        return self.has_plain_blocks and self.has_prefix

    @accepts_empty_batch
    def _frozen_outputs(self, images: Tensor) -> Prefix:
        """With no frozen stage, the embeddings."""
        embeddings, (height, width) = self.stages[0], images.shape[1:3]
        if resizes := self.tapped_blocks and embeddings.patch != TOKEN_STRIDE:
            height, width = (side // TOKEN_STRIDE * embeddings.patch for side in (height, width))
        patches = height // embeddings.patch, width // embeddings.patch
        if (chosen := engine.in_force.get()) and self.suits_engine:
            stages = self._frozen_stages(height, width)
            *taps, tokens = chosen.outputs(stages, images)
            named = zip(stages.tapped, taps, strict=True)
            parts = {f"block_{number}": self._as_map(tap, patches) for number, tap in named}
        else:
            pixels = self.normalised(images)
            pixels = resampled(pixels, height, width, antialias=True) if resizes else pixels
            tokens, parts = self._blocks(embeddings(pixels), patches, range(1, self._done))
        name = f"stage_{self._done}"
        if not self.tapped_blocks:
            return {name: tokens}
        if self._done < self._used:
            parts[name] = self._as_map(tokens, patches)
            if embeddings.leading:
                parts[f"{name}_leading"] = tokens[:, : embeddings.leading]
        return parts

    def _plain(self, block: keras.Layer) -> PlainBlock:
        raise NotImplementedError

    def _frozen_stages(self, height: int, width: int) -> FrozenStages:
        first = self.stages[0]
        with tf.init_scope():  # The weights' values, in the midst of tracing.
            return FrozenStages(
                *(self.normalisation, (height, width), first.patch, Linear.of(first.patches)),
                offsets=first(tf.zeros((1, height, width, 3))).numpy()[0],
                blocks=[self._plain(block) for block in self.stages[1 : self._done]],
                tapped=[number for number in self.tapped_blocks if number < self._done],
                norm=Norm.of(self.norm),
            )

    @property
    def _done(self) -> int:
        """How many stages a prefix has been through."""
        return min(max(self.frozen_stages, 1), self._used)

    def _as_prefix(self, inputs: Tensor | Prefix) -> Prefix:
        parts = inputs if isinstance(inputs, Mapping) else self._frozen_outputs(inputs)
        return {name: ops.cast(part, self.compute_dtype) for name, part in parts.items()}

    def _run(self, prefix: Prefix) -> tuple[Tensor, Prefix]:
        """The remaining blocks: the last tokens, and all taps."""
        name, patches = f"stage_{self._done}", self._patches_of(prefix)
        tokens = prefix.get(name)
        if self.tapped_blocks and tokens is not None:
            tokens = ops.reshape(tokens, (-1, patches[0] * patches[1], tokens.shape[-1]))
            if self.stages[0].leading:
                tokens = ops.concatenate([prefix[f"{name}_leading"], tokens], axis=1)
        tokens, taps = self._blocks(tokens, patches, range(self._done, self._used))
        return tokens, prefix | taps

    def _blocks(self, tokens: Tensor, patches: Patches, numbers: range) -> tuple[Tensor, Prefix]:
        taps = {}
        for number in numbers:
            is_adapted = self.lora and number >= self._done
            with self.adapters[number - self._done].applied() if is_adapted else nullcontext():
                tokens = self._through(self.stages[number], tokens, patches)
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


# SEAM A transformer's first stage, from pixels to tokens, for any number of patches.


class Embeddings(keras.Layer):
    """`leading` learnt tokens, then the patches row by row.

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
        """Those of the leading tokens, then those of a square of any size."""
        first, rest = np.split(positions, [self.leading])
        along_one_side = bicubic_matrix(math.isqrt(len(rest)), self.grid, self.antialias)
        resized = np.kron(along_one_side, along_one_side) @ rest
        self.positions.assign(np.concatenate([first, resized]))
