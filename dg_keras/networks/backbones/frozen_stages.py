"""A plain transformer's frozen stages as arrays, which is how an engine takes them."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dg_keras.networks.backbones.backbone import Normalisation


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
        """The shapes of the outputs of `FloatGraph.model`, for one image."""
        tokens, width = self.offsets.shape
        last_tokens = 1 if any(block.class_token_only for block in self.blocks) else tokens
        return [(tokens, width)] * len(self.tapped) + [(last_tokens, width)]
