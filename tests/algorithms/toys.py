"""Small networks and batches whose losses can be worked out by hand."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.config.methods import METHODS

QUICK = ("erm", "mldg", "mldg_gc", "mldg_gn", "dp", "groupdro", "coral", "irm")
QUICK += ("dmtae", "dsn", "lowrank")


def every_method(*quick):
    """Make a test's parameter of every method. All but `QUICK` and `quick` are marked slow."""
    return [
        pytest.param(name, marks=() if name in (*QUICK, *quick) else pytest.mark.slow)
        for name in METHODS
    ]


class Line(dg.Network):
    """One weight w; an example's loss is (w·x − y)² / 2."""

    def __init__(self, start=0.0):
        super().__init__()
        self.w = self.add_weight((), keras.initializers.Constant(start))
        self.built = True

    def example_losses(self, batch, training=False):
        return (self.predictions(batch["inputs"]) - batch["labels"]) ** 2 / 2

    def predictions(self, inputs):
        return self.w * inputs


def line_batch(labels, domains):
    labels = np.array(labels, "float32")
    return {"inputs": np.ones_like(labels), "labels": labels, "domains": np.array(domains)}


def stream(*batches):
    signature = tf.nest.map_structure(
        lambda values: tf.TensorSpec((None, *values.shape[1:]), values.dtype), batches[0]
    )
    made = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=signature)
    return made.apply(tf.data.experimental.assert_cardinality(len(batches)))


def conv_classifier(dtype="float32", dropout=0.0, **head):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    encoder = keras.Sequential(
        [
            keras.Input((6, 6, 2), dtype=dtype),
            layers.Conv2D(3, 3, dtype=dtype),
            layers.BatchNormalization(dtype=dtype),
            layers.Activation("tanh", dtype=dtype),
            layers.Flatten(dtype=dtype),
            layers.Dropout(dropout, dtype=dtype),
        ]
    )
    return dg.Classifier(encoder, num_classes=3, dtype=dtype, **head)


def image_batch(domains, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    return {
        "inputs": random.normal(size=(len(domains), 6, 6, 2)).astype(dtype),
        "labels": random.integers(3, size=len(domains)),
        "domains": np.array(domains),
    }


def compiled(model, rate=0.1, **kwargs):
    model.compile(optimizer=keras.optimizers.SGD(rate), **kwargs)
    return model


def flat(variables):
    return np.concatenate([np.ravel(variable.numpy()) for variable in variables])
