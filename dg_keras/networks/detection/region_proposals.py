"""The first stage of Faster R-CNN: it scores and adjusts anchors, to propose regions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import ops

from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection.anchors import Anchors
from dg_keras.networks.detection.indexing import flatten_maps, take
from dg_keras.networks.detection.layers import conv
from dg_keras.networks.detection.level_table import LevelTable
from dg_keras.networks.detection.suppression import DISCARDED, best_boxes
from dg_keras.tensors import Tensor

ANCHOR_CODER = geometry.BoxCoder()
SMALLEST_SIDE = 1e-3


class Proposals(NamedTuple):
    """Regions `[B, R, 4]`, best first, and the slots in use. They carry no gradient."""

    boxes: Tensor
    mask: Tensor


class ProposalHead(keras.Layer):
    """Gives five numbers for an anchor: an objectness logit, then a box code."""

    def __init__(self, channels: int, shapes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shapes = shapes
        self.hidden = conv(channels, channels, 3, activation="relu", dtype=self.dtype_policy)
        self.last = conv(channels, 5 * shapes, 1, dtype=self.dtype_policy)
        self.built = True

    def call(self, maps: Tensor, training: bool = False) -> Tensor:
        """`[B, anchors, 5]` for a whole level."""
        return flatten_maps(self.last(self.hidden(maps, training=training)), 5)

    def at(self, table: LevelTable, anchors: Tensor) -> Tensor:
        """The same for `[B, N]` chosen anchors, so the backward pass skips all the others."""
        hidden = ops.relu(self._apply(self.hidden, table.patches(anchors // self.shapes)))
        count = anchors.shape[1]
        outputs = ops.reshape(self._apply(self.last, hidden), (-1, count * self.shapes, 5))
        firsts = ops.arange(count, dtype="int32") * self.shapes
        return take(outputs, firsts + anchors % self.shapes)

    def _apply(self, layer: keras.layers.Conv2D, patches: Tensor) -> Tensor:
        kernel = ops.reshape(ops.cast(layer.kernel, self.compute_dtype), (-1, layer.filters))
        rows = ops.reshape(patches, (-1, patches.shape[-1]))
        outputs = ops.matmul(rows, kernel) + ops.cast(layer.bias, self.compute_dtype)
        return ops.reshape(outputs, (-1, patches.shape[1], layer.filters))


def propose(
    outputs: Sequence[Tensor],
    anchors: Sequence[Anchors],
    images: Tensor,
    *,
    candidates: int | Tensor,
    max_iou: float,
    limit: int | Tensor,
) -> Proposals:
    """Take each level's best `candidates`, suppress within levels, and keep `limit` in all."""
    least = tf.minimum if tf.is_tensor(candidates) else min
    width = least(candidates, max(level.shape[1] for level in outputs))
    level_boxes, level_scores = [], []
    for level, level_anchors in zip(outputs, anchors, strict=True):
        taken = least(width, level.shape[1])
        logits, best = ops.top_k(level[..., 0], taken)
        references = ops.take(ops.cast(level_anchors.boxes(), level.dtype), best, axis=0)
        boxes = geometry.clip(ANCHOR_CODER.decode(take(level, best)[..., 1:], references), images)
        scores = ops.where(geometry.at_least(boxes, SMALLEST_SIDE), ops.sigmoid(logits), DISCARDED)
        padding = ((0, 0), (0, width - taken))
        level_boxes.append(ops.pad(boxes, (*padding, (0, 0))))
        level_scores.append(ops.pad(scores, padding, constant_values=DISCARDED))
    boxes, scores = ops.stack(level_boxes, axis=2), ops.stack(level_scores, axis=2)
    kept = best_boxes(boxes, scores, DISCARDED, max_iou, limit)
    mask = ops.arange(limit, dtype="int32") < kept["num_detections"][:, None]
    boxes = ops.cast(kept["boxes"], outputs[0].dtype)
    return Proposals(geometry.unit_where_absent(boxes, mask), mask)
