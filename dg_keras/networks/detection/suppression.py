"""Non-maximum suppression for a whole batch, and the limits on how many boxes it keeps."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.backend.exporting import is_portable
from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection.boxes import take
from dg_keras.tensors import Tensor

DISCARDED = -1.0  # A score below every threshold.


@dataclass
class Counting:
    """A rule that lifts a detector's limits for every box that scores above `threshold`.

    A portable file has arrays of a fixed size, so there the limits stay, multiplied by `room`.
    """

    threshold: Tensor
    room: float | None = None
    cuts: list[Tensor] = field(default_factory=list)
    """The highest score that a box which a limit left out may have, by limit and by image."""
    _graph: tf.Graph = field(default_factory=tf.compat.v1.get_default_graph)

    @property
    def lifts_limits(self) -> bool:
        return self.room is None

    def fixed(self, limit: int) -> int:
        return math.ceil(limit * (self.room or 1))

    def note_cut(self, scores: Tensor, limit: int) -> None:
        """Record the effect of keeping only the first `limit` of `scores`, which are sorted."""
        if tf.compat.v1.get_default_graph() is self._graph:  # No tensor can leave a loop.
            cut = score_at(ops.cast(scores, "float32"), limit - 1)
            self.cuts.append(tf.minimum(cut, self.threshold) if self.lifts_limits else cut)


current_counting: ContextVar[Counting | None] = ContextVar("counting", default=None)


@contextmanager
def counting(threshold: Tensor, room: float | None = None) -> Iterator[Counting]:
    """Apply a `Counting` to the predictions that are traced in this block."""
    state = Counting(threshold, room)
    token = current_counting.set(state)
    try:
        yield state
    finally:
        current_counting.reset(token)


def score_at(scores: Tensor, rank: int | Tensor) -> Tensor:
    """Read each row's score at this position, or 0 if the rows are shorter."""
    padded = tf.pad(scores, [[0, 0], [0, 1]])
    return tf.gather(padded, tf.minimum(rank, tf.shape(scores)[1]), axis=1)


def suppress(
    boxes: Tensor, scores: Tensor, *, min_score: float, max_iou: float, limit: int
) -> dict[str, Tensor]:
    """Keep the best `limit` boxes that score above `min_score`, suppressing class by class.

    `scores` is `[B, N, classes]`; `boxes` is `[B, N, classes, 4]`, or `[B, N, 1, 4]` if shared.
    Within `counting`, all that count are kept too, unless `limit` asks for a single box.
    """
    state = current_counting.get()
    if not state or limit == 1:
        return best_boxes(boxes, scores, min_score, max_iou, limit)
    lowest = tf.minimum(float(min_score), state.threshold)
    limit = state.fixed(limit)
    if state.lifts_limits:
        most = tf.reduce_max(_number_kept(scores, state.threshold, limit))
        found = best_boxes(boxes, scores, lowest, max_iou, most)
        used = _number_kept(found["scores"], state.threshold, limit)
        found = _first_slots(found, used)
    else:
        found = best_boxes(boxes, scores, lowest, max_iou, limit)
    state.note_cut(found["scores"], limit)
    return found


def _number_kept(scores: Tensor, threshold: Tensor, limit: int) -> Tensor:
    """Count each image's scores above the threshold, but give at least `limit`."""
    counts = tf.cast(ops.cast(scores, "float32") > threshold, tf.int32)
    return tf.maximum(tf.reduce_sum(counts, tuple(range(1, len(scores.shape)))), limit)


def _first_slots(found: dict[str, Tensor], counts: Tensor) -> dict[str, Tensor]:
    """Keep each image's own number of slots, so that its answer is the same in any batch."""
    used = tf.sequence_mask(counts)
    slots = tf.shape(used)[1]
    return {
        "boxes": tf.where(used[..., None], found["boxes"][:, :slots], 0.0),
        "scores": tf.where(used, found["scores"][:, :slots], 0.0),
        "classes": tf.where(used, found["classes"][:, :slots], 0),
        "num_detections": tf.minimum(found["num_detections"], counts),
    }


def with_slots(found: dict[str, Tensor], slots: Tensor) -> dict[str, Tensor]:
    """Pad predictions with zeros to this many slots."""
    spare = slots - tf.shape(found["scores"])[1]
    padded = {}
    for key in ("boxes", "scores", "classes"):
        padded[key] = tf.pad(found[key], [[0, 0], [0, spare], [0, 0]][: len(found[key].shape)])
    return found | padded


def best_boxes(
    boxes: Tensor, scores: Tensor, min_score: Tensor, max_iou: float, limit: Tensor
) -> dict[str, Tensor]:
    """Suppress as `suppress` does, with limits that always hold. It has no GPU kernel."""
    boxes, scores = (ops.stop_gradient(ops.cast(part, "float32")) for part in (boxes, scores))
    if is_portable.get():

        def of_one(own: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
            return _portable_suppression(*own, min_score, max_iou, limit)

        return _image_by_image(of_one, boxes, scores, limit)
    kept = tf.image.combined_non_max_suppression(
        boxes,
        scores,
        max_output_size_per_class=limit,
        max_total_size=limit,
        iou_threshold=max_iou,
        score_threshold=min_score,
        clip_boxes=False,
    )
    return {
        "boxes": kept.nmsed_boxes,
        "scores": kept.nmsed_scores,
        "classes": ops.cast(kept.nmsed_classes, "int32"),
        "num_detections": kept.valid_detections,
    }


def _image_by_image(
    suppress_one: Callable[..., dict[str, Tensor]], boxes: Tensor, scores: Tensor, limit: int
) -> dict[str, Tensor]:
    """Apply a function of one image to a batch. A batch of one, as LiteRT's is, needs no loop."""
    if scores.shape[0] == 1:
        return {key: rows[None] for key, rows in suppress_one((boxes[0], scores[0])).items()}
    specs = {
        "boxes": tf.TensorSpec((limit, 4)),
        "scores": tf.TensorSpec((limit,)),
        "classes": tf.TensorSpec((limit,), tf.int32),
        "num_detections": tf.TensorSpec((), tf.int32),
    }
    as_written = tf.autograph.experimental.do_not_convert(suppress_one)
    return tf.map_fn(as_written, (boxes, scores), fn_output_signature=specs)


def _portable_suppression(
    boxes: Tensor, scores: Tensor, min_score: float, max_iou: float, limit: int
) -> dict[str, Tensor]:
    """Suppress one image's boxes as other runtimes can: as one class, moved apart by class."""
    num_classes = scores.shape[-1]
    boxes = tf.reshape(boxes + tf.zeros_like(scores[..., None]), (-1, 4))
    scores = tf.reshape(scores, (-1,))
    classes = np.arange(scores.shape[0], dtype="int32") % num_classes
    apart = boxes - tf.reduce_min(boxes)
    if num_classes > 1:
        apart += (tf.reduce_max(apart) + 1) * classes[:, None].astype("float32")
    # A box with no area overlaps nothing, not even itself, so LiteRT would choose it again and
    # again. A square of its own, away from all others, stands in for it.
    is_flat = geometry.area(apart)[:, None] <= 0
    place = tf.cast(tf.where(is_flat, tf.range(scores.shape[0])[:, None], 0), tf.float32)
    apart = tf.where(is_flat, place * [1, 0, 1, 0] + [0, -2, 1, -1], apart)
    rows, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=apart,
        scores=scores,
        max_output_size=limit,
        iou_threshold=min(max_iou + 1e-7, 1.0),  # LiteRT suppresses at it, and not only above.
        score_threshold=min_score,
        pad_to_max_output_size=True,
    )
    used = tf.range(limit) < count
    return {
        "boxes": tf.where(used[:, None], tf.gather(boxes, rows), 0.0),
        "scores": tf.where(used, tf.gather(scores, rows), 0.0),
        "classes": tf.where(used, tf.gather(classes, rows), 0),
        "num_detections": count,
    }


def marking_divergence(
    found: dict[str, Tensor], images: Tensor, raw_outputs: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Give NaN scores to each image with a raw output that is not finite.

    Suppression drops whatever is NaN, so such an image would seem to hold no object. It gets one
    box instead, the whole canvas, which no later test of size or place removes.
    """
    # Not `isfinite`, which LiteRT lacks.
    finite = [
        ops.all(ops.abs(raw) < np.inf, tuple(range(1, len(raw.shape)))) for raw in raw_outputs
    ]
    sound = ops.all(ops.stack(finite), axis=0)
    height, width = images.shape[1:3]
    other_slots = ops.shape(found["boxes"])[1] - 1
    canvas = tf.pad(np.array([[0, 0, width, height]], "float32"), [[0, other_slots], [0, 0]])
    return {
        "boxes": ops.where(sound[:, None, None], found["boxes"], canvas),
        "scores": ops.where(sound[:, None], found["scores"], np.nan),
        "classes": ops.where(sound[:, None], found["classes"], 0),
        "num_detections": ops.where(sound, found["num_detections"], 1),
    }


def dense_detections(
    detector: Any, images: Tensor, boxes: Tensor, scores: Tensor, level_sizes: Sequence[int]
) -> dict[str, Tensor]:
    """Turn a box and scores at every position into detections, by a detector's settings."""
    boxes, scores = best_candidates(boxes, scores, level_sizes, detector.candidates)
    return suppress(
        geometry.clip(boxes, images),
        scores,
        min_score=detector.min_score,
        max_iou=detector.nms_iou,
        limit=detector.max_detections,
    )


def best_candidates(
    boxes: Tensor, scores: Tensor, level_sizes: Sequence[int], count: int
) -> tuple[Tensor, Tensor]:
    """Take each level's `count` best (position, class) pairs, in the form for `suppress`.

    `boxes` is `[B, positions, 4]` and `scores` is `[B, positions, classes]`. Within `counting`,
    all that count are kept too.
    """
    num_classes, state = scores.shape[-1], current_counting.get()
    count = state.fixed(count) if state else count
    best, pairs, start = [], [], 0
    for size in level_sizes:
        level = ops.reshape(scores[:, start : start + size], (-1, size * num_classes))
        if state and state.lifts_limits and count < level.shape[1]:
            kept = _number_kept(level, state.threshold, count)
            values, indices = ops.top_k(level, tf.reduce_max(kept))
            values = ops.where(tf.sequence_mask(kept), values, DISCARDED)
        else:
            values, indices = ops.top_k(level, min(count, level.shape[1]))
        if state and count < level.shape[1]:
            state.note_cut(values, count)
        best.append(values)
        pairs.append(indices + start * num_classes)
        start += size
    chosen = ops.concatenate(pairs, axis=1)
    is_class = (chosen % num_classes)[..., None] == ops.arange(num_classes, dtype="int32")
    class_scores = ops.where(is_class, ops.concatenate(best, axis=1)[..., None], DISCARDED)
    return take(boxes, chosen // num_classes)[:, :, None], class_scores
