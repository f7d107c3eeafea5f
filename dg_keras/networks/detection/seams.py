"""Merge the detections of overlapping tiles, so that each object is left once.

Boxes of neighbouring tiles that agree where both tiles can see are sightings of one object. Each
point of the image belongs to one tile, and only the tile that owns an object's centre reports it.
So no object gets several chances at a high score, and two boxes of one tile are never merged.
"""

import math

import tensorflow as tf

from dg_keras.networks.detection import boxes as geometry
from dg_keras.tensors import Tensor

LINK_IOU = 0.4
"""The overlap that links two boxes: under 0.5, as each bounds only its part of a slanted object."""


def merge_tiles(found: dict[str, Tensor], windows: Tensor) -> dict[str, Tensor]:
    """Merge tiles' detections into one image's `boxes`, `scores` and `classes`, best first.

    Args:
        found: A detector's padded predictions for each tile, row by row, with the boxes in the
            image's pixels and clipped to their tiles.
        windows: The tiles' own boxes, as `[rows, columns, 4]`.
    """
    windows = tf.cast(windows, tf.float32)
    frames = tf.reshape(windows, (-1, 4))
    slots = tf.shape(found["scores"])[1]
    used = tf.sequence_mask(found["num_detections"], slots)
    used &= tf.reduce_all(geometry.sizes(found["boxes"]) > 0, -1)
    links = _links(found, used, frames, _neighbours(windows))
    objects = _components(links, tf.size(used))

    boxes, tiles = tf.reshape(found["boxes"], (-1, 4)), tf.range(tf.size(used)) // slots
    near = tf.math.unsorted_segment_min(boxes[:, :2], objects, tf.size(used))
    far = tf.math.unsorted_segment_max(boxes[:, 2:], objects, tf.size(used))
    hulls = tf.gather(tf.concat([near, far], 1), objects)
    seen_whole = tf.reduce_all(_clipped(hulls, tf.gather(frames, tiles)) == hulls, 1)
    kept = tf.reshape(used, [-1]) & (_owners(geometry.centres(hulls), windows) == tiles)

    merged = {
        "boxes": tf.where(seen_whole[:, None], boxes, hulls),
        "scores": tf.reshape(found["scores"], [-1]),
        "classes": tf.reshape(found["classes"], [-1]),
    }
    # A NaN marks a tile whose outputs diverged. It goes first, whoever owns its box.
    diverged = tf.reshape(used, [-1]) & tf.math.is_nan(merged["scores"])
    rows = tf.where(kept | diverged)[:, 0]
    ranks = tf.where(diverged, -math.inf, -merged["scores"])
    best_first = tf.argsort(tf.gather(ranks, rows), stable=True)
    return {key: tf.gather(values, tf.gather(rows, best_first)) for key, values in merged.items()}


def _neighbours(windows: Tensor) -> Tensor:
    """List the tiles on the two sides of each seam, as `[pairs, 2]`."""
    ids = tf.reshape(tf.range(tf.size(windows) // 4), tf.shape(windows)[:2])
    sides = ((ids[:, :-1], ids[:, 1:]), (ids[:-1], ids[1:]))
    return tf.concat([tf.reshape(tf.stack(pair, -1), (-1, 2)) for pair in sides], 0)


def _links(found: dict[str, Tensor], used: Tensor, frames: Tensor, pairs: Tensor) -> Tensor:
    """Pair the boxes across seams that are each other's best match, by their flat positions."""
    slots = tf.shape(used)[1]

    def partners(pair: Tensor) -> Tensor:
        """Give each slot of the first tile a slot of the second, or -1."""
        shared = _clipped(frames[pair[0]], frames[pair[1]])
        boxes = _clipped(tf.gather(found["boxes"], pair), shared)
        scores, classes, present = (
            tf.gather(values, pair) for values in (found["scores"], found["classes"], used)
        )
        iou = geometry.pairwise_iou(boxes[:1], boxes[1:])[0]  # NaN outside, which links nothing.
        possible = (iou >= LINK_IOU) & (classes[0, :, None] == classes[1])
        possible &= present[0, :, None] & present[1]
        # Similar scores keep a confident box from pairing with a faint double of its partner.
        ours, theirs = scores[0, :, None], scores[1]
        fit = tf.where(possible, iou * tf.minimum(ours, theirs) / tf.maximum(ours, theirs), -1.0)
        forth, back = (tf.argmax(fit, axis, tf.int32) for axis in (1, 0))
        mutual = tf.reduce_any(possible, 1) & (tf.gather(back, forth) == tf.range(slots))
        return tf.where(mutual, forth, -1)

    # One seam at a time, since each compares every box with every other. A lone tile is paired
    # with itself for nothing, since a loop of no rounds would not know its result's shape.
    seams = tf.shape(pairs)[0]
    theirs = tf.map_fn(
        tf.autograph.experimental.do_not_convert(partners),
        tf.pad(pairs, [[0, tf.maximum(1 - seams, 0)], [0, 0]]),
        fn_output_signature=tf.TensorSpec(used.shape[1:], tf.int32),
        parallel_iterations=1,
    )
    theirs = tf.reshape(theirs, (-1, slots))[:seams]
    ends = (pairs[:, :1] * slots + tf.range(slots), pairs[:, 1:] * slots + theirs)
    return tf.boolean_mask(tf.stack(ends, -1), theirs >= 0)


def _components(links: Tensor, count: Tensor) -> Tensor:
    """Label each of `count` nodes with the lowest node that a chain of links reaches."""
    ends = tf.concat([links, links[:, ::-1]], 0)

    def unsettled(lowest: Tensor) -> Tensor:
        return tf.reduce_any(tf.gather(lowest, links[:, 0]) != tf.gather(lowest, links[:, 1]))

    def spread(lowest: Tensor) -> list[Tensor]:
        return [tf.tensor_scatter_nd_min(lowest, ends[:, :1], tf.gather(lowest, ends[:, 1]))]

    return tf.while_loop(unsettled, spread, [tf.range(count)])[0]


def _owners(points: Tensor, windows: Tensor) -> Tensor:
    """Find the tile that owns each point. Neighbours divide their overlap down the middle."""

    def places(positions: Tensor, spans: Tensor) -> Tensor:
        middles = (spans[1:, 0] + spans[:-1, 1]) / 2
        return tf.searchsorted(tf.concat([middles, [math.inf]], 0), positions)

    columns = places(points[:, 0], windows[0, :, 0::2])
    return places(points[:, 1], windows[:, 0, 1::2]) * tf.shape(windows)[1] + columns


def _clipped(boxes: Tensor, frames: Tensor) -> Tensor:
    near, far = frames[..., :2], frames[..., 2:]
    return tf.minimum(tf.maximum(boxes, tf.concat([near, near], -1)), tf.concat([far, far], -1))
