"""Frozen stages as an OpenVINO graph, in the forms that its kernels fuse: in floats, or in int8."""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from scipy.fft import dct, idct

from dg_keras.networks.backbones.frozen_stages import FrozenStages, Linear, Norm, PlainBlock

Node = Any


class FloatGraph:
    def __init__(self, openvino: ModuleType) -> None:
        self.openvino, self.ops = openvino, openvino.opset15

    def model(self, stages: FrozenStages, count: int) -> Any:
        """Build a model from `count` resized images to the tapped blocks' tokens, and the last."""
        images = self.ops.parameter([count, *stages.resized, 3], np.float32)
        tokens, taps = self.embeddings(images, stages), []
        for number, block in enumerate(stages.blocks, start=1):
            tokens = (self.block if number > 1 else self.first_block)(tokens, block)
            if number in stages.tapped:
                taps.append(self.norm(self.given_out(tokens), stages.norm))
        last = self.given_out(tokens) if stages.blocks else tokens
        return self.openvino.Model([*taps, last], [images])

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
        query_inputs = normed = self.entering(tokens, block.attention_norm)
        if block.class_token_only:
            tokens = ops.slice(tokens, [0], [1], [1], [1])
            query_inputs = self.entering(tokens, block.attention_norm)

        def heads(inputs: Node, layer: Linear) -> Node:
            shape = [count, -1, block.heads, width // block.heads]
            projected = self.after_norm(inputs, block.attention_norm, layer)
            return ops.transpose(ops.reshape(projected, shape, False), [0, 2, 1, 3])

        queries = heads(query_inputs, block.query.times((width // block.heads) ** -0.5))
        attention = ops.softmax(ops.matmul(queries, heads(normed, block.key), False, True), 3)
        attended = ops.matmul(attention, heads(normed, block.value), False, False)
        attended = ops.reshape(ops.transpose(attended, [0, 2, 1, 3]), list(tokens.shape), False)
        tokens = ops.add(tokens, self.mixed(attended, block.mix))
        return ops.add(tokens, self.mlp(self.entering(tokens, block.mlp_norm), block))

    def standard(self, tokens: Node, layer: Norm) -> Node:
        return self.ops.mvn(tokens, np.array([-1]), True, layer.epsilon, "inside_sqrt")

    def norm(self, tokens: Node, layer: Norm) -> Node:
        return self.ops.add(
            self.ops.multiply(self.standard(tokens, layer), layer.gamma), layer.beta
        )

    def dense(self, tokens: Node, layer: Linear) -> Node:
        rows = np.ascontiguousarray((layer.kernel * layer.factor).T, np.float32)
        product = self.ops.matmul(tokens, self.ops.constant(rows, shared_memory=True), False, True)
        return self.ops.add(product, layer.bias * layer.factor)

    # The steps that int8 takes otherwise.

    def first_block(self, tokens: Node, block: PlainBlock) -> Node:
        return self.block(tokens, block)

    def entering(self, tokens: Node, layer: Norm) -> Node:
        return self.norm(tokens, layer)

    def after_norm(self, normed: Node, norm: Norm, layer: Linear) -> Node:
        return self.dense(normed, layer)

    def mixed(self, attended: Node, layer: Linear) -> Node:
        return self.dense(attended, layer)

    def mlp(self, normed: Node, block: PlainBlock) -> Node:
        return self.dense(
            self.ops.gelu(self.dense(normed, block.expand), block.gelu), block.contract
        )

    def given_out(self, tokens: Node) -> Node:
        return tokens


class Int8Graph(FloatGraph):
    """The linear layers of all blocks but the first in int8, with no images to find their ranges.

    A few channels of the tokens are far larger than the rest, which would leave those few levels.
    So the tokens are kept `rotated`, and each weight is rotated to match. After a norm, every
    channel is then about normal, and one fixed range serves. Other inputs are scaled by token.
    """

    NORMED_RANGE = 4.0
    LEAST_GELU = -0.171

    def first_block(self, tokens: Node, block: PlainBlock) -> Node:
        """Spare it: in a dim or blurred image, rounding here would double the features' error."""
        tokens = FloatGraph(self.openvino).block(tokens, block)
        return self.ops.matmul(tokens, rotated(np.eye(tokens.shape[2])), False, False)

    def given_out(self, tokens: Node) -> Node:
        return self.ops.matmul(tokens, rotated(np.eye(tokens.shape[2])), False, True)

    def entering(self, tokens: Node, layer: Norm) -> Node:
        return self.levels(self.standard(tokens, layer), -self.NORMED_RANGE, self.NORMED_RANGE)

    def after_norm(self, normed: Node, norm: Norm, layer: Linear) -> Node:
        return self.as_tokens(self.projected(normed, norm, layer))

    def mixed(self, attended: Node, layer: Linear) -> Node:
        ops = self.ops
        size = ops.add(ops.reduce_max(ops.abs(attended), [2], True), np.float32(1e-20))
        rows = Int8Rows.of(2 * rotated(layer.kernel * layer.factor).T)
        product = self.product(self.levels(ops.divide(attended, size), -1, 1), rows, -rows.sums / 2)
        scaled = ops.multiply(self.as_tokens(product), size)
        return ops.add(scaled, rotated(layer.bias * layer.factor))

    def mlp(self, normed: Node, block: PlainBlock) -> Node:
        ops, least, layer = self.ops, np.float32(self.LEAST_GELU), block.contract
        expanded = self.projected(normed, block.mlp_norm, block.expand)
        hidden = self.as_tokens(ops.gelu(expanded, block.gelu))
        span = ops.subtract(ops.reduce_max(hidden, [2], True), least)
        levels = self.levels(ops.divide(ops.subtract(hidden, least), span), 0, 1)
        rows = Int8Rows.of(rotated(layer.kernel * layer.factor).T)
        product = self.as_tokens(self.product(levels, rows, 0 * rows.sums))
        bias = rotated(layer.bias * layer.factor) + least * rows.sums
        return ops.add(ops.multiply(product, span), bias)

    def projected(self, normed: Node, norm: Norm, layer: Linear) -> Node:
        """Apply the rest of a norm and a layer, as one product."""
        plain = (layer.kernel * layer.factor).T
        rows = Int8Rows.of(rotated(plain * (2 * self.NORMED_RANGE * norm.gamma)))
        bias = plain @ norm.beta + layer.bias * layer.factor - rows.sums / 2
        return self.product(normed, rows, bias)

    def levels(self, tokens: Node, low: float, high: float) -> Node:
        """Round tokens to 256 levels, 0 at `low` and 1 at `high`, and lay them out as an image."""
        ops, (count, length, width) = self.ops, tokens.shape
        levels = ops.fake_quantize(tokens, *map(np.float32, (low, high, 0, 1)), 256)
        return ops.transpose(ops.reshape(levels, [count, length, 1, width], False), [0, 3, 1, 2])

    def as_tokens(self, image: Node) -> Node:
        count, width, length, _ = image.shape
        moved = self.ops.transpose(image, [0, 2, 3, 1])
        return self.ops.reshape(moved, [count, length, width], False)

    def product(self, levels: Node, rows: "Int8Rows", bias: np.ndarray) -> Node:
        """Multiply as a convolution, whose kernel is twice as fast as a product's without VNNI."""
        ops = self.ops
        whole = ops.convert(ops.constant(rows.whole[..., None, None]), np.float32)
        kernel = ops.multiply(whole, rows.steps[:, None, None, None])
        product = ops.convolution(levels, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
        return ops.add(product, bias.astype(np.float32)[None, :, None, None])


def rotated(values: np.ndarray) -> np.ndarray:
    """Spread each channel over all, along the last axis. Lengths and means stay, as norms need."""
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), values.shape[-1])
    signs[0] = 1
    return idct(dct(values.astype(np.float32), norm="ortho") * signs, norm="ortho")


class Int8Rows(NamedTuple):
    """A layer's weights, as whole numbers of each row's step."""

    whole: np.ndarray
    steps: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Int8Rows":
        # Without VNNI, the products of two neighbours are summed in 16 bits. So each pair's sum
        # must fit in 8 bits too.
        pairs = rows[:, :-1:2] + rows[:, 1::2]
        largest = np.maximum(np.abs(rows).max(1), np.abs(pairs).max(1))
        steps = np.maximum(largest / 127, 1e-20).astype(np.float32)
        return cls(np.ascontiguousarray(np.rint(rows / steps[:, None]), np.int8), steps)

    @property
    def sums(self) -> np.ndarray:
        return self.whole.sum(1, dtype=np.float32) * self.steps
