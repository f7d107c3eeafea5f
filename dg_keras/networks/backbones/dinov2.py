"""DINOv2's vision transformer (Oquab et al. 2023). Its features are its class token."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from dg_keras.networks.backbones.backbone import Freeze
from dg_keras.networks.backbones.frozen_stages import PlainBlock
from dg_keras.networks.backbones.transformer import Embeddings, Patches, Transformer
from dg_keras.networks.network import register
from dg_keras.tensors import Tensor

PATCH = 14
PRETRAINED_GRID = 37
HEAD_WIDTH = 64


class Block(keras.Layer):
    """Attention and an MLP. Saved files name its weights by this class's name.

    With `class_token_only`, the other tokens are attended to but not computed, which saves most
    of one block in twelve.
    """

    def __init__(self, width: int, class_token_only: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width, self.class_token_only = width, class_token_only
        policy = self.dtype_policy
        self.attention_norm, self.mlp_norm = _norm(width, policy), _norm(width, policy)
        self.query, self.key = _dense(width, width, policy), _dense(width, width, policy)
        self.value, self.mix = _dense(width, width, policy), _dense(width, width, policy)
        self.expand = _dense(width, 4 * width, policy)
        self.contract = _dense(4 * width, width, policy)
        self.attention_scale = self.add_weight((width,), "ones", name="attention_scale")
        self.mlp_scale = self.add_weight((width,), "ones", name="mlp_scale")
        self.built = True

    def call(self, tokens: Tensor, folded: bool = False) -> Tensor:
        kept = slice(1 if self.class_token_only else None)
        attended = self._folded_attention(tokens) if folded else self._attention(tokens, kept)
        tokens = tokens[:, kept] + self.mix(attended) * self.attention_scale
        hidden = ops.gelu(self.expand(self.mlp_norm(tokens)), approximate=False)
        return tokens + self.contract(hidden) * self.mlp_scale

    def _attention(self, tokens: Tensor, kept: slice) -> Tensor:
        normed = self.attention_norm(tokens)
        queries = self._split_heads(self.query(normed[:, kept])) * HEAD_WIDTH**-0.5
        keys, values = self._split_heads(self.key(normed)), self._split_heads(self.value(normed))
        attention = ops.softmax(ops.einsum("bhqd,bhkd->bhqk", queries, keys))
        attended = ops.transpose(ops.matmul(attention, values), (0, 2, 1, 3))
        return ops.reshape(attended, (-1, attended.shape[1], self.width))

    def _folded_attention(self, tokens: Tensor) -> Tensor:
        """Compute the class token's `_attention` without projecting any other token.

        In each head, q·(Wx) = (Wᵀq)·x, and Σ a(Wx + b) = W(Σ ax) + b. The norm's scale and shift
        move outside the sums too, so nothing as large as the tokens depends on a weight here.
        """
        norm, by_head = self.attention_norm, (self.width // HEAD_WIDTH, HEAD_WIDTH)
        precise = ops.cast(tokens, self.variable_dtype)
        centred = precise - ops.mean(precise, axis=-1, keepdims=True)
        variance = ops.mean(ops.square(centred), axis=-1, keepdims=True)
        standard = ops.cast(centred * ops.rsqrt(variance + norm.epsilon), tokens.dtype)
        scale, shift = ops.cast(norm.gamma, tokens.dtype), ops.cast(norm.beta, tokens.dtype)
        to_keys = ops.reshape(self.key.kernel, (self.width, *by_head))
        to_values = ops.reshape(self.value.kernel, (self.width, *by_head))

        queries = self.query(standard[:, 0] * scale + shift) * HEAD_WIDTH**-0.5
        queries = ops.reshape(queries, (-1, *by_head))
        sought = ops.einsum("bhd,whd->bhw", queries, to_keys) * scale
        # The softmax cancels the keys' bias, but an optimiser warns of a weight with no gradient.
        bias = ops.sum(queries * ops.reshape(self.key.bias, by_head), axis=-1, keepdims=True)
        attention = ops.softmax(ops.einsum("bhw,btw->bht", sought, standard) + bias)
        pooled = ops.matmul(attention, standard) * scale + shift
        attended = ops.einsum("bhw,whd->bhd", pooled, to_values)
        return ops.reshape(attended, (-1, 1, self.width)) + self.value.bias

    def _split_heads(self, tokens: Tensor) -> Tensor:
        heads = ops.reshape(tokens, (-1, tokens.shape[1], self.width // HEAD_WIDTH, HEAD_WIDTH))
        return ops.transpose(heads, (0, 2, 1, 3))

    def named_layers(self) -> dict[str, keras.Layer]:
        """Name the layers as transformers does, in the order of a `PlainBlock`'s."""
        return {
            "norm1": self.attention_norm,
            "attention.attention.query": self.query,
            "attention.attention.key": self.key,
            "attention.attention.value": self.value,
            "attention.output.dense": self.mix,
            "norm2": self.mlp_norm,
            "mlp.fc1": self.expand,
            "mlp.fc2": self.contract,
        }

    def load_torch(self, state: Mapping[str, np.ndarray], prefix: str) -> None:
        for name, layer in self.named_layers().items():
            layer.set_weights([state[f"{prefix}.{name}.weight"].T, state[f"{prefix}.{name}.bias"]])
        self.attention_scale.assign(state[f"{prefix}.layer_scale1.lambda1"])
        self.mlp_scale.assign(state[f"{prefix}.layer_scale2.lambda1"])


@register
class DINOv2(Transformer):
    """DINOv2 with random weights, of `depth` blocks. The other arguments are a `Transformer`'s.

    With `fold_attention`, a classifier's last block projects no keys or values, unless it is
    frozen. That is exact and far quicker, but rounds differently, which cached features must not.
    """

    has_plain_blocks = True

    def __init__(
        self,
        width: int = 384,
        depth: int = 12,
        image_size: int = 224,
        frozen_stages: Freeze = 0,
        tapped_blocks: Sequence[int] = (),
        lora: int = 0,
        fold_attention: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(image_size, tapped_blocks, lora, **kwargs)
        self.width, self.depth, self.fold_attention = width, depth, fold_attention
        policy = self.dtype_policy
        grid = self.stored_grid(PATCH, PRETRAINED_GRID)
        self.stages = [Embeddings(width, PATCH, grid, dtype=policy)]
        self.stages += [
            Block(width, class_token_only=number == depth and not tapped_blocks, dtype=policy)
            for number in range(1, depth + 1)
        ]
        self.norm = _norm(width, policy)
        self.freeze_stages(frozen_stages)

    def load_torch(self, state: Mapping[str, np.ndarray]) -> None:
        """Take the weights of a `transformers` Dinov2Model's state dict."""
        embeddings, name = self.stages[0], "embeddings.patch_embeddings.projection"
        kernel = state[f"{name}.weight"].transpose(2, 3, 1, 0)
        embeddings.patches.set_weights([kernel, state[f"{name}.bias"]])
        embeddings.class_token.assign(state["embeddings.cls_token"])
        embeddings.load_positions(state["embeddings.position_embeddings"][0])
        for index, block in enumerate(self.stages[1:]):
            block.load_torch(state, f"encoder.layer.{index}")
        self.norm.set_weights([state["layernorm.weight"], state["layernorm.bias"]])

    def _run_block(self, block: Block, tokens: Tensor, patches: Patches) -> Tensor:
        learns = self.frozen_stages < len(self.stages)
        return block(tokens, folded=self.fold_attention and block.class_token_only and learns)

    def _plain_block(self, block: Block) -> PlainBlock:
        plain = PlainBlock.of(block.named_layers().values(), self.width // HEAD_WIDTH, "erf")
        return plain._replace(
            mix=plain.mix.times(block.attention_scale.numpy()),
            contract=plain.contract.times(block.mlp_scale.numpy()),
            class_token_only=block.class_token_only,
        )


def _dense(inputs: int, outputs: int, policy: keras.DTypePolicy) -> keras.Layer:
    layer = keras.layers.Dense(outputs, dtype=policy)
    layer.build((None, None, inputs))
    return layer


def _norm(width: int, policy: keras.DTypePolicy) -> keras.Layer:
    layer = keras.layers.LayerNormalization(epsilon=1e-6, dtype=policy)
    layer.build((None, None, width))
    return layer
