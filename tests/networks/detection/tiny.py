"""Detectors and batches small enough to differentiate twice in a test."""

import random
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import keras
import numpy as np
import pytest
import tensorflow as tf

from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.networks.detection.catalogue import DETECTORS, detector_factory

SIZE, CLASSES = 64, 2
OURS = ("fcos", "faster_rcnn")
SETTINGS = {
    "fcos": {"pyramid_channels": 8, "head_convs": 1, "norm_groups": 2},
    "faster_rcnn": {
        "pyramid_channels": 8,
        "head_width": 16,
        "anchor_sizes": [16, 24, 32, 48, 64],
        "train_proposals": 30,
        "test_proposals": 20,
        "sampled_anchors": 32,
        "sampled_regions": 16,
    },
    "retinanet": {"head_convs": 1, "anchor_sizes": [16, 24, 32, 48, 64]},
}


def slow_except(*quick):
    """Every detector as a test's parameter."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in DETECTORS]


@contextmanager
def dtype_policy(name):
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def new_detector(name, policy="float32", norm="fixed_statistics", frozen_stages=0):
    random.seed(0)
    common = {"max_detections": 10, "min_score": 0.0}
    with dtype_policy(policy):
        if name == "yolov8":
            return _tiny_yolov8(common)
        backbone = SmallCNN((4, 4, 8, 8, 8), frozen_stages, norm)
        return detector_factory(name)(backbone, CLASSES, **common, **SETTINGS[name])


def _tiny_yolov8(settings):
    from dg_keras.networks.detection.kerascv.families import YOLOV8Family

    sizes = {"tiny": ((4, 4, 8, 8), (1, 1, 1, 1), 1)}
    with patch.dict(YOLOV8Family.SIZES, sizes):
        return detector_factory("yolov8")(CLASSES, size="tiny", **settings)


detector = cache(new_detector)
"""For tests that leave the weights as they found them."""


def new_batch(box_counts=(3, 2), slots=4, domains=None):
    draw = np.random.default_rng(0)
    count = len(box_counts)
    corners = draw.uniform(0, 28, (count, slots, 2))
    boxes = np.concatenate([corners, corners + draw.uniform(14, 36, corners.shape)], axis=-1)
    batch = {
        "inputs": draw.uniform(0, 255, (count, SIZE, SIZE, 3)).astype("float32"),
        "labels": {
            "boxes": boxes.astype("float32"),
            "classes": draw.integers(0, CLASSES, (count, slots), "int32"),
            "mask": np.arange(slots) < np.reshape(box_counts, (-1, 1)),
        },
        "domains": np.array(domains or range(count), "int32"),
        "seeds": np.arange(count, dtype="uint32") + 7,
    }
    return tf.nest.map_structure(tf.constant, batch)


def rows(batch, indices):
    return tf.nest.map_structure(lambda part: tf.gather(part, np.array(indices, "int32")), batch)


def flat(tensors):
    return np.concatenate([np.ravel(tf.convert_to_tensor(tensor)) for tensor in tensors])


def gradient(network, batch, training=True):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(network.example_losses(batch, training))
    return tape.gradient(loss, network.trainable_variables)


def second_order_step(network, batch):
    """As in MLDG: a loss at weights that depend on a gradient."""
    weights = network.trainable_variables
    with tf.GradientTape() as tape:
        pairs = zip(weights, gradient(network, batch), strict=True)
        fast = [(weight, weight - 1e-3 * tf.convert_to_tensor(part)) for weight, part in pairs]
        with keras.StatelessScope(fast):
            losses = network.example_losses(batch, training=True)
    return losses, tape.gradient(losses, weights)


def random_direction(network):
    draw = np.random.default_rng(1)
    return [draw.normal(size=weight.shape) for weight in network.trainable_variables]


@contextmanager
def moved(network, direction, distance):
    """The network's trainable weights, shifted for a while."""
    weights = network.trainable_variables
    before = [weight.numpy() for weight in weights]
    for weight, start, way in zip(weights, before, direction, strict=True):
        weight.assign(start + distance * np.asarray(way))
    try:
        yield
    finally:
        for weight, start in zip(weights, before, strict=True):
            weight.assign(start)


def central_difference(network, direction, measure, step=1e-7):
    with moved(network, direction, step):
        ahead = measure()
    with moved(network, direction, -step):
        return (ahead - measure()) / (2 * step)


def second_derivative_error(network, batch, training=True):
    """How far a Hessian-vector product by two tapes is from finite differences, relatively."""
    direction = random_direction(network)
    with tf.GradientTape() as outer:
        pairs = zip(gradient(network, batch, training), direction, strict=True)
        slope = tf.add_n([tf.reduce_sum(tf.convert_to_tensor(part) * way) for part, way in pairs])
    taped = flat(outer.gradient(slope, network.trainable_variables, unconnected_gradients="zero"))
    expected = central_difference(
        network, direction, lambda: flat(gradient(network, batch, training))
    )
    return np.linalg.norm(taped - expected) / np.linalg.norm(expected)


def with_fixed_proposals(network, batch):
    if not hasattr(network, "proposals"):
        return batch
    return {**batch, "proposals": network.proposals(batch["inputs"])}


@contextmanager
def off_the_kinks(network):
    """Zero biases put many ReLUs exactly at 0, where finite differences mean nothing."""
    with moved(network, [np.abs(way) for way in random_direction(network)], 1e-2):
        yield


def traced(function, *arguments):
    """Every operation of a function's graph, with those of its loops and branches."""
    graph = tf.function(function, autograph=False).get_concrete_function(*arguments).graph
    return list(_operations(graph))


def _operations(graph):
    for operation in graph.get_operations():
        yield operation
        for inner in ("_body_graph", "_true_graph", "_false_graph"):
            if hasattr(operation, inner):
                yield from _operations(getattr(operation, inner))
