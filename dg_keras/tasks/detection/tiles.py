"""Detection on a large image, tile by tile, in one graph for validation, `predict` and export."""

from collections.abc import Callable

import tensorflow as tf

from dg_keras.data.io.limits import MAX_BOXES_PER_IMAGE
from dg_keras.networks.detection.seams import merge_tiles
from dg_keras.pipeline.preprocessing import corners
from dg_keras.pipeline.tiles import Tiling, scaled_shape
from dg_keras.tensors import Tensor

Found = dict[str, Tensor]
SLOTS = ("boxes", "scores", "classes")
"""The keys with a slot for each box. A crowded batch of tiles has more slots than the others."""
OF_EACH_TILE = ("features", "complete_above")


def detect_in_tiles(
    detect: Callable[[Tensor], Found], image: Tensor, tiling: Tiling, batch_size: int
) -> Found:
    """The `boxes`, `scores` and `classes` of a uint8 image, best first.

    If `detect` gives any of `OF_EACH_TILE`, they come back too. Only `batch_size` tiles at a time
    are ever floating point.
    """
    frames = tf.reshape(tiling.windows(tf.shape(image)), (-1, 4))

    @tf.autograph.experimental.do_not_convert
    def canvas(frame: Tensor) -> Tensor:
        return tiling.canvas(image, frame)

    spec = tf.TensorSpec((tiling.size, tiling.size, 3))
    batches = -(-tf.shape(frames)[0] // batch_size)
    kinds = {"boxes": tf.float32, "scores": tf.float32, "classes": tf.int32}
    kinds |= {"num_detections": tf.int32, **dict.fromkeys(OF_EACH_TILE, tf.float32)}
    shapes = {}

    def next_batch(number: Tensor, parts: dict[str, tf.TensorArray]) -> tuple[Tensor, Found]:
        own = frames[number * batch_size : (number + 1) * batch_size]
        found = detect(
            tf.ensure_shape(tf.map_fn(canvas, own, fn_output_signature=spec), (None, *spec.shape))
        )
        found = unpadded(found)
        shapes.update({key: (None, *found[key].shape[1:]) for key in kinds if key in found})
        return number + 1, parts | {key: parts[key].write(number, found[key]) for key in shapes}

    _, parts = tf.while_loop(
        lambda number, _: number < batches,
        next_batch,
        (0, {key: tf.TensorArray(kind, batches, infer_shape=False) for key, kind in kinds.items()}),
        parallel_iterations=1,
    )
    found = {key: tf.ensure_shape(parts[key].concat(), shapes[key]) for key in shapes}
    return joined(found, tf.shape(image)[:2], tiling)


def unpadded(found: Found) -> Found:
    """The slots in use, tile after tile, so that batches of any width can be concatenated."""
    used = tf.sequence_mask(found["num_detections"], tf.shape(found["scores"])[1])
    return found | {key: tf.gather_nd(found[key], tf.where(used)) for key in SLOTS}


def joined(found: Found, image_shape: Tensor, tiling: Tiling) -> Found:
    """From the `unpadded` detections on each tile of an image, in order, to those of the image."""
    counts = found["num_detections"]
    used = tf.sequence_mask(counts, tf.maximum(tf.reduce_max(counts), 1))
    places, found = tf.cast(tf.where(used), tf.int32), dict(found)
    for key in SLOTS:
        shape = [*tf.unstack(tf.shape(used)), *found[key].shape[1:]]
        found[key] = tf.scatter_nd(places, found[key], shape)
    windows = tiling.windows(image_shape)
    frames, shape = tf.reshape(windows, (-1, 4)), tf.minimum(image_shape, tiling.span)
    stretch = corners(shape) / corners(scaled_shape(shape, tiling.span, tiling.size))
    origins = tf.cast(tf.tile(frames[:, None, :2], (1, 1, 2)), tf.float32)
    boxes = tf.clip_by_value(found["boxes"] * stretch, 0.0, corners(shape)) + origins
    others = {key: found[key] for key in OF_EACH_TILE if key in found}
    return merge_tiles({**found, "boxes": boxes}, windows) | others


def without_the_faintest(found: Found, threshold: Tensor) -> Found:
    """As many boxes as a predictions file may hold, yet every one that counts."""
    counted = tf.math.count_nonzero(found["scores"] > threshold, dtype=tf.int32)
    kept = tf.maximum(counted, MAX_BOXES_PER_IMAGE)
    return {key: rows[:kept] if key in SLOTS else rows for key, rows in found.items()}
