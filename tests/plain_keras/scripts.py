"""Everyday Keras scripts, each as a model, its data, and the arguments of `compile` and `fit`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

COUNT, BATCH = 21, 10  # The last batch leaves one of two replicas with nothing.
DOMAINS = np.arange(COUNT) % 3
_random = np.random.default_rng(0)
ROWS = _random.normal(size=(COUNT, 4)).astype("float32")
IMAGES = _random.normal(size=(COUNT, 6, 6, 2)).astype("float32")
CLASSES = _random.integers(3, size=COUNT)
MASKS = _random.integers(3, size=(COUNT, 6, 6))
WEIGHTS = _random.uniform(0.2, 2, COUNT).astype("float32")
TOKENS = _random.integers(1, 9, (COUNT, 5)) * (np.arange(5) <= _random.integers(5, size=(COUNT, 1)))
SPARSE = "sparse_categorical_crossentropy"


@dataclass
class Script:
    make: Callable[[], keras.Model]
    x: object
    y: object
    compiling: Callable[[], dict]
    weights: object = None
    fitting: dict = field(default_factory=dict)

    def model(self):
        keras.utils.set_random_seed(0)
        return self.make()

    def trained(self, model, *domains, **fitting):
        model.compile(**{"optimizer": keras.optimizers.SGD(0.1, 0.9), **self.compiling()})
        parts = (self.x, self.y, *domains, *([] if self.weights is None else [self.weights]))
        batches = tf.data.Dataset.from_tensor_slices(parts).batch(BATCH)
        fitting |= {"validation_data": batches, "shuffle": False, **self.fitting}
        return model.fit(batches, epochs=2, verbose=0, **fitting).history


def mlp(*middle, outputs=3, activation="softmax", **first):
    hidden = layers.Dense(5, "tanh", name="hidden", **first)
    return keras.Sequential([keras.Input((4,)), hidden, *middle, layers.Dense(outputs, activation)])


def segmenter():
    return keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            layers.Conv2D(3, 3, padding="same"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.UpSampling2D(),
            layers.Conv2D(3, 1, activation="softmax"),
        ]
    )


def two_ways():
    rows, images = keras.Input((4,), name="rows"), keras.Input((6, 6, 2), name="images")
    joined = layers.Dense(4, "tanh")(layers.Concatenate()([rows, layers.Flatten()(images)]))
    outputs = [layers.Dense(3, name="kind")(joined), layers.Dense(1, name="size")(joined)]
    return keras.Model({"rows": rows, "images": images}, outputs)


def tagger():
    embedded = layers.Embedding(9, 4, mask_zero=True)
    return keras.Sequential(
        [keras.Input((5,), dtype="int32"), embedded, layers.Dense(3, "softmax")]
    )


class Watchful(layers.Layer):
    def __init__(self):
        super().__init__()
        self.level = keras.metrics.Mean(name="level")

    def call(self, values):
        self.add_loss(ops.mean(ops.square(values)))
        self.level.update_state(ops.sum(values, axis=1))
        return values


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.last = layers.Dense(5, "tanh"), layers.Dense(1, "sigmoid")

    def call(self, rows):
        return self.last(self.hidden(rows))


def penalised():
    return mlp(
        Watchful(),
        kernel_regularizer="l2",
        activity_regularizer=keras.regularizers.L1(0.05),
        kernel_constraint=keras.constraints.MaxNorm(0.7),
    )


def one_number(truth, found):
    return tf.reduce_mean(tf.abs(truth - found))


def flattened(truth, found):
    return tf.reshape(tf.square(truth - found), (-1,))


def _on_rows(compiling, make=mlp, y=CLASSES, **more):
    return Script(make, ROWS, y, compiling, **more)


def _regression(loss):
    return _on_rows(lambda: {"loss": loss}, lambda: mlp(outputs=4, activation=None), ROWS[:, ::-1])


SCRIPTS = {
    "sample weights": _on_rows(
        lambda: {"loss": SPARSE, "metrics": ["accuracy"], "weighted_metrics": ["accuracy"]},
        weights=WEIGHTS,
    ),
    "class weights on one-hot labels": _on_rows(
        lambda: {"loss": keras.losses.CategoricalCrossentropy(label_smoothing=0.1)},
        y=np.eye(3, dtype="float32")[CLASSES],
        fitting={"class_weight": {0: 3.0, 1: 1.0, 2: 0.5}},
    ),
    "what layers add": _on_rows(lambda: {"loss": SPARSE}, penalised),
    "segmentation with an ignored class": Script(
        segmenter,
        IMAGES,
        np.where(MASKS == 2, 255, MASKS),
        lambda: {"loss": keras.losses.SparseCategoricalCrossentropy(ignore_class=255)},
    ),
    "several inputs and outputs": Script(
        two_ways,
        {"rows": ROWS, "images": IMAGES},
        {"kind": CLASSES, "size": WEIGHTS},
        lambda: {
            "loss": {
                "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
                "size": "mse",
            },
            "loss_weights": {"kind": 1.0, "size": 0.25},
            "metrics": {"kind": ["accuracy"], "size": ["mae"]},
        },
    ),
    "masked sequences": Script(
        tagger, TOKENS, MASKS[:, 0, :5], lambda: {"loss": SPARSE, "metrics": ["accuracy"]}
    ),
    "a subclassed model, clipped": _on_rows(
        lambda: {
            "optimizer": keras.optimizers.AdamW(0.01, global_clipnorm=0.05, use_ema=True),
            "loss": "binary_crossentropy",
            "metrics": [keras.metrics.AUC(name="auc")],
        },
        Subclassed,
        (CLASSES > 0).astype("float32")[:, None],
    ),
    "a loss of one number": _regression(one_number),
}
FURTHER_SCRIPTS = {
    "an embedding, clipped": Script(
        tagger,
        TOKENS,
        MASKS[:, 0, :5],
        lambda: {"optimizer": keras.optimizers.SGD(1.0, clipnorm=0.01), "loss": SPARSE},
    ),
    "a flattened loss": _regression(flattened),
    "a summed loss": _regression(keras.losses.Huber(0.1, reduction="sum")),
    "a mean by weight": _on_rows(
        lambda: {
            "loss": keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
        },
        weights=WEIGHTS,
    ),
    "weights for pixels": Script(
        segmenter, IMAGES, MASKS, lambda: {"loss": SPARSE}, np.abs(IMAGES[..., 0])
    ),
    "Dice": Script(
        segmenter, IMAGES, np.eye(3, dtype="float32")[MASKS], lambda: {"loss": keras.losses.Dice()}
    ),
}
ON_ONE_DEVICE = {
    "dropout": _on_rows(lambda: {"loss": SPARSE}, lambda: mlp(layers.Dropout(0.5))),
    "several steps at a time, accumulated": _on_rows(
        lambda: {
            "optimizer": keras.optimizers.SGD(0.1, gradient_accumulation_steps=2),
            "loss": SPARSE,
            "steps_per_execution": 2,
        }
    ),
    "eagerly": _on_rows(lambda: {"loss": SPARSE, "metrics": ["acc"], "run_eagerly": True}),
    "XLA": _on_rows(lambda: {"loss": SPARSE, "metrics": ["acc"], "jit_compile": True}),
}
