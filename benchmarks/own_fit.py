"""A step through `fit`, beside a `train_step` written by hand for the same model.

    python -m benchmarks.own_fit

Both sides go through Keras's `fit`, on the same batches, and take turns. A ratio under 1 favours
dg_keras.
"""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tabulate import tabulate

import dg_keras as dg

DOMAINS, CLASSES, ALPHA, ROUNDS = 3, 7, 5e-4, 15
LOSS = keras.losses.sparse_categorical_crossentropy


class ByHand(keras.Model):
    """What a user would write: it logs the loss and the accuracy, and checks nothing."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        self.model, self.built = model, True
        self.mean_loss = keras.metrics.Mean(name="mean_loss")
        self.accuracy = keras.metrics.SparseCategoricalAccuracy()

    def descend(self, tape: tf.GradientTape, loss: Any, labels: Any, found: Any) -> dict[str, Any]:
        weights = self.model.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        self.mean_loss.update_state(loss)
        self.accuracy.update_state(labels, found)
        return {"mean_loss": self.mean_loss.result(), "accuracy": self.accuracy.result()}


class PenalisedByHand(ByHand):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self.shares = self.add_weight((DOMAINS,), "ones", trainable=False)
        self.sums = self.add_weight((DOMAINS, 2), "zeros", trainable=False)

    def train_step(self, data: Any) -> dict[str, Any]:
        x, y, domains = data
        with tf.GradientTape() as tape:
            found = self.model(x, training=True)
            losses = LOSS(y, found)
            loss = tf.reduce_mean(tf.gather(self.shares.value, domains) * losses)
        pairs = tf.stack([losses, tf.ones_like(losses)], axis=1)
        self.sums.assign_add(tf.math.unsorted_segment_sum(pairs, domains, DOMAINS))
        return self.descend(tape, loss, y, found)


class MetaByHand(ByHand):
    def train_step(self, data: Any) -> dict[str, Any]:
        x, y, domains = data
        model, held_out = self.model, domains == tf.random.uniform((), 0, DOMAINS, tf.int32)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                found = model(x[~held_out], training=True)
                f = tf.reduce_mean(LOSS(y[~held_out], found))
            slopes = inner.gradient(f, model.trainable_weights)
            fast = [w - ALPHA * g for w, g in zip(model.trainable_weights, slopes, strict=True)]
            others = model.non_trainable_variables
            adapted, _ = model.stateless_call(fast, others, x[held_out], training=True)
            loss = f + tf.reduce_mean(LOSS(y[held_out], adapted))
        return self.descend(outer, loss, y[~held_out], found)


def mlp() -> keras.Model:
    dense = keras.layers.Dense
    return keras.Sequential([keras.Input((64,)), dense(64, "relu"), dense(CLASSES, "softmax")])


def mobilenet() -> keras.Model:
    return keras.applications.MobileNet((96, 96, 3), weights=None, classes=CLASSES)


def compared(make: Callable[[], keras.Model], ours: Any, by_hand: Any, steps: int) -> list[float]:
    """Milliseconds a step in each side's best round, which noise touches least; and the ratio."""
    sides = [ours(make(), DOMAINS), by_hand(make())]
    sides[0].compile(keras.optimizers.SGD(1e-5), LOSS, metrics=["accuracy"])
    sides[1].compile(keras.optimizers.SGD(1e-5), jit_compile=False)
    x = np.random.default_rng(0).normal(size=(24, *sides[1].model.input_shape[1:]))
    batch = x.astype("float32"), np.arange(24) % CLASSES, np.arange(24, dtype="int32") % DOMAINS
    batches = tf.data.Dataset.from_tensors(batch).repeat(steps)

    def timed(side: keras.Model) -> float:
        """The median time from one step's end to the next's."""
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
        )
        side.fit(batches, shuffle=False, verbose=0, callbacks=[clock])
        return 1000 * float(np.median(np.diff(ends)))

    mine, theirs = np.min([[timed(side) for side in sides] for _ in range(ROUNDS)], axis=0)
    return [mine, theirs, mine / theirs]


def main() -> None:
    methods = {"dp": (dg.DomainPenalisation, PenalisedByHand), "mldg": (dg.MLDG, MetaByHand)}
    rows = [
        [make.__name__, name, *compared(make, *pair, steps)]
        for make, steps in ((mlp, 500), (mobilenet, 6))
        for name, pair in methods.items()
    ]
    print(
        tabulate(rows, ("Model", "Method", "dg_keras, ms", "By hand, ms", "Ratio"), floatfmt=".2f")
    )


if __name__ == "__main__":
    main()
