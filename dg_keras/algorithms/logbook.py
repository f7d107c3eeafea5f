"""Running means of what an algorithm logs, overall and per domain."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dg_keras.errors import UserError
from dg_keras.tensors import Tensor

MOST_NAMES = 32
MIXED = "batches of several domains"
"""A name that is kept for a check, and never shown."""
_STEPS_TO_LOOK_SORTED = 10


class Logbook(keras.Layer):
    """Keras's metrics must be declared before a step is traced, and are lost from checkpoints.

    Here a name takes a slot when first logged. Every value is already summed over replicas.
    """

    def __init__(self, num_domains: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.slots: dict[str, int] = {}
        state = {"initializer": "zeros", "trainable": False, "aggregation": "only_first_replica"}
        self.named = self.add_weight((2, MOST_NAMES), name="named", **state)
        self.by_domain = self.add_weight((2, num_domains), name="by_domain", **state)
        self.built = True

    def add(self, name: str, total: Tensor, count: Tensor) -> None:
        if name not in self.slots:
            if len(self.slots) == MOST_NAMES:
                raise ValueError(f"An algorithm can log at most {MOST_NAMES} names.")
            self.slots[name] = len(self.slots)
        slot = self.slots[name]
        column = tf.reshape([tf.cast(total, tf.float32), tf.cast(count, tf.float32)], (2, 1))
        self.named.assign_add(tf.pad(column, [[0, 0], [slot, MOST_NAMES - 1 - slot]]))

    def add_domains(self, totals: Tensor, counts: Tensor) -> None:
        self.by_domain.assign_add(tf.cast(tf.stack([totals, counts]), tf.float32))

    def means(self) -> dict[str, Tensor]:
        means = tf.unstack(tf.math.divide_no_nan(*tf.unstack(self.named.value)))
        return {name: means[at] for name, at in self.slots.items() if name != MIXED}

    def read(self) -> dict[str, float]:
        """Outside the graph: the mean of each name logged since the last `clear`."""
        totals, counts = self.named.numpy()
        shown = {name: at for name, at in self.slots.items() if counts[at] and name != MIXED}
        return {name: float(totals[at] / counts[at]) for name, at in shown.items()}

    def require_mixed_batches(self, method: str, num_domains: int) -> None:
        """Sorted data has a mixed batch only where one domain ends and the next begins."""
        if MIXED not in self.slots:
            return
        mixed, steps = map(int, self.named.numpy()[:, self.slots[MIXED]])
        is_sorted = mixed < num_domains and steps >= max(5 * mixed, _STEPS_TO_LOOK_SORTED)
        if is_sorted or (steps and not mixed):
            raise UserError(
                f"{method} compares the domains within a batch, but {mixed} of this epoch's "
                f"{steps} batches held more than one, so it trained as if there were none. Is "
                "the data sorted by domain? Mix it with dg.interleave_domains, or shuffle it whole."
            )

    def domain_means(self) -> dict[int, float]:
        """Mean loss of each domain met since the last `clear`."""
        totals, counts = self.by_domain.numpy()
        return {int(at): float(totals[at] / counts[at]) for at in np.flatnonzero(counts)}

    def clear(self) -> None:
        for variable in self.weights:
            variable.assign(np.zeros(variable.shape))
