"""Which true box, if any, each anchor or region should learn."""

from collections.abc import Sequence

from keras import ops

from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection.anchors import Anchors
from dg_keras.networks.detection.detector import Truth
from dg_keras.networks.detection.pieces import Cut, best_of_slots, highest
from dg_keras.tensors import Tensor

NEARLY = 1 - 1e-6
"""Overlaps that differ only by rounding count as a tie."""
VALUES_PER_IOU = 4
"""About how many numbers are held at once to work out one."""


def best_truth(boxes: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
    """For `[B, N, 4]` boxes, the slot of the true box that each overlaps most, and that IoU."""

    def ious(cut: Cut) -> Tensor:
        overlaps = geometry.pairwise_iou(boxes, cut(truth.boxes, 1))
        return overlaps * ops.cast(cut(truth.mask, 1)[:, None], overlaps.dtype)

    return highest(ious, truth.slots, VALUES_PER_IOU * (boxes.shape[1] or 1))


def match_anchors(levels: Sequence[Anchors], truth: Truth) -> tuple[Tensor, Tensor]:
    """Each anchor's highest IoU, and whether it is among some true box's best: `[B, anchors]`.

    A canvas of 1024 px has 262,000 anchors, too many to compare with 200 boxes directly. But IoU
    is s / (1 − s), where s = intersection / (sum of the areas), and on a grid s is the product of
    one factor for the row and one for the column.
    """
    factors = [_share_factors(anchors, truth) for anchors in levels]
    peaks = [(_peak(down), _peak(across)) for down, across in factors]
    best = ops.max(ops.concatenate([down * across for down, across in peaks], 1), 1, keepdims=True)
    shares, chosen = [], []
    for (down, across), (down_peak, across_peak) in zip(factors, peaks, strict=True):
        shares.append(_by_position(_highest_share(down, across)))
        best_shapes = (down_peak * across_peak >= best * NEARLY) & (best > 0)
        best_rows = ops.cast(best_shapes & (down >= down_peak * NEARLY), "float32")
        best_columns = ops.cast(across >= across_peak * NEARLY, "float32")
        chosen.append(_by_position(ops.matmul(ops.swapaxes(best_rows, 2, 3), best_columns)) > 0)
    share = ops.concatenate(shares, axis=1)
    return share / (1 - share), ops.concatenate(chosen, axis=1)


def _share_factors(anchors: Anchors, truth: Truth) -> tuple[Tensor, Tensor]:
    """`[B, shapes, M, rows]` and `[B, shapes, M, columns]`; zero for unused slots."""
    boxes = truth.boxes[:, None, :, None]
    shapes = anchors.shapes[:, None, None]
    down, across = (
        geometry.overlap(ops.cast(shapes + shifts[:, None], boxes.dtype), boxes, axis)
        for axis, shifts in ((1, anchors.grid.ys), (0, anchors.grid.xs))
    )
    areas = geometry.area(boxes) + ops.cast(geometry.area(shapes), boxes.dtype)
    return down, across * ops.cast(truth.mask[:, None, :, None], boxes.dtype) / areas


def _highest_share(down: Tensor, across: Tensor) -> Tensor:
    """`[B, shapes, rows, columns]`, over all the true boxes."""
    _, shapes, slots, rows = down.shape

    def best_of(cut: Cut) -> list[Tensor]:
        return [ops.max(cut(down, 2)[..., None] * cut(across, 2)[..., None, :], axis=2)]

    return best_of_slots(best_of, slots, shapes * rows * across.shape[-1])[0]


def _peak(factor: Tensor) -> Tensor:
    return ops.max(factor, axis=-1, keepdims=True)


def _by_position(values: Tensor) -> Tensor:
    """`[B, shapes, rows, columns]` in the anchors' order."""
    _, shapes, rows, columns = values.shape
    return ops.reshape(ops.transpose(values, (0, 2, 3, 1)), (-1, rows * columns * shapes))
