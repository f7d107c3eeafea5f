"""A network gives the same on its frozen stages' outputs as on the images."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dg_keras.networks.backbones.dinov2 import DINOv2
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.networks.classifier import Classifier
from dg_keras.networks.detection.fcos import FCOS
from tests.networks.detection import tiny

WIDTHS = (4, 4, 8, 8, 8)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_same(ours, theirs, tolerance=1e-5):
    tf.nest.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), ours, theirs
    )


def assert_takes_its_prefix(network, batch):
    prefix = network.prefix_of(batch["inputs"])
    assert {part.dtype for part in prefix.values()} == {tf.float32}
    cached = {**batch, "inputs": prefix}
    assert_same(network.terms_and_features(cached, True), network.terms_and_features(batch, True))
    assert_same(network(prefix), network(batch["inputs"]))
    halves = {name: tf.cast(part, tf.float16) for name, part in prefix.items()}
    assert_same(network.features(halves), network.features(prefix), 1e-2)
    assert network.example_losses(tiny.rows(cached, []), True).shape == (0,)
    assert all(len(part) == 0 for part in network.prefix_of(batch["inputs"][:0]).values())
    return prefix


@pytest.mark.parametrize(
    ("name", "frozen", "stages"),
    [
        slow("fcos", 4, [3, 4]),
        slow("fcos", 1, [1]),
        slow("fcos", "all", [3, 4, 5]),
        slow("faster_rcnn", 3, [2, 3]),
        slow("retinanet", 4, [3, 4]),
    ],
)
def test_a_detector_takes_its_prefix_which_holds_only_what_it_reads(name, frozen, stages):
    batch = tiny.new_batch()
    batch["inputs"] = tf.concat([batch["inputs"], batch["inputs"][:, :, :32]], axis=2)
    network = tiny.new_detector(name, frozen_stages=frozen)
    prefix = assert_takes_its_prefix(network, batch)
    assert list(prefix) == [f"stage_{number}" for number in stages]
    specs = {name: tf.TensorSpec((None, *part.shape[1:])) for name, part in prefix.items()}
    assert_same(tf.function(network.predictions, [specs])(prefix), network(batch["inputs"]), 1e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SmallCNN(WIDTHS, 3),
        lambda: DINOv2(64, 2, tiny.SIZE, 2),
        slow(lambda: DINOv2(64, 2, tiny.SIZE, "all")),
    ],
)
def test_a_classifier_takes_its_prefix_and_is_saved_whole(make, tmp_path):
    batch = {**tiny.new_batch(), "labels": tf.constant([0, 1])}
    network = Classifier(make(), 2)
    network.build(batch["inputs"].shape)
    assert len(assert_takes_its_prefix(network, batch)) == 1
    network.save(tmp_path / "whole.keras")
    loaded = keras.saving.load_model(tmp_path / "whole.keras")
    assert loaded.example_shape == (tiny.SIZE, tiny.SIZE, 3)
    assert_same(loaded(batch["inputs"]), network(batch["inputs"]))


def test_no_prefix_is_offered_where_it_could_be_wrong():
    class MayReadPixels(FCOS):
        pass

    backbone = SmallCNN(WIDTHS, 2)
    assert Classifier(backbone, 2).prefix_of
    assert MayReadPixels(backbone, 2, **tiny.SETTINGS["fcos"]).prefix_of is None
    backbone.stages[1].trainable = True
    assert Classifier(backbone, 2).prefix_of is None
    assert Classifier(SmallCNN(WIDTHS), 2).prefix_of is None
    assert Classifier(keras.layers.Dense(2), 2).prefix_of is None
