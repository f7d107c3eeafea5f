"""Comparing every anchor with every true box in bounded memory, a few box slots at a time."""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from dg_keras.tensors import Tensor

VALUES_AT_ONCE = 10_000_000
"""For each image. Faster R-CNN's anchors at 512 px against 200 boxes are still one piece."""

Cut = Callable[[Tensor, int], Tensor]
"""Takes the slots of one piece from a tensor, given the axis that they lie along."""


def count_pieces(slots: int | None, values_per_slot: int) -> int:
    """One, if the graph does not know how many slots there are."""
    return math.ceil((slots or 1) / max(VALUES_AT_ONCE // values_per_slot, 1))


def best_of_slots(
    best_of: Callable[[Cut], Sequence[Tensor]], slots: int, values_per_slot: int
) -> Sequence[Tensor]:
    """What `best_of` would give for all the slots together, without a gradient.

    Args:
        best_of: for the slots that its argument cuts out, the highest scores, and then any
            tensors of that shape that go with them. The earlier slot wins a tie.
        values_per_slot: how many numbers `best_of` holds at once, for one slot of one image.
    """
    pieces = count_pieces(slots, values_per_slot)
    if pieces == 1:
        return best_of(lambda values, _: values)
    size = math.ceil(slots / pieces)

    def best_from(start: Tensor) -> list[Tensor]:
        # The last piece overlaps the one before, so that all have one shape.
        chosen = tf.minimum(start, slots - size) + tf.range(size)
        return list(best_of(lambda values, axis: tf.gather(values, chosen, axis=axis)))

    def improved(start: Tensor, best: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        rival = best_from(start)
        wins = rival[0] > best[0]
        return start + size, [tf.where(wins, *pair) for pair in zip(rival, best, strict=True)]

    first = best_from(0)
    with tf.control_dependencies(first):
        second = tf.identity(size)
    _, best = tf.while_loop(
        lambda start, _: start < slots, improved, (second, first), parallel_iterations=1
    )
    return [tf.stop_gradient(part) for part in best]


def highest(
    scores_of: Callable[[Cut], Tensor], slots: int, values_per_slot: int
) -> tuple[Tensor, Tensor]:
    """The slot with the highest score, and that score. `scores_of` has slots as its last axis."""

    def best_of(cut: Cut) -> tuple[Tensor, Tensor]:
        scores = scores_of(cut)
        first_slot = cut(tf.range(slots or 1), 0)[0]
        return tf.reduce_max(scores, -1), first_slot + tf.argmax(scores, -1, tf.int32)

    score, slot = best_of_slots(best_of, slots, values_per_slot)
    return slot, score
