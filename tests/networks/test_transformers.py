"""Transformers under detectors, and LoRA."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import dg_keras as dg
from dg_keras.networks.backbones.backbone import resampled
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.dinov2 import DINOv2
from dg_keras.networks.classifier import Classifier
from dg_keras.networks.detection.catalogue import detector_factory
from dg_keras.networks.detection.pyramid import TokenPyramid
from dg_keras.networks.detection.transfer import rebuild_detector
from tests.networks.detection import tiny
from tests.networks.test_prefix import assert_same, assert_takes_its_prefix

WIDTH, DEPTH = 64, 3


def detector(name="fcos", freeze="all", taps=(1, 3), lora=0):
    backbone = DINOv2(WIDTH, DEPTH, tiny.SIZE, freeze, taps, lora)
    settings = {"max_detections": 10, "min_score": 0.0, **tiny.SETTINGS[name]}
    return detector_factory(name)(backbone, tiny.CLASSES, **settings)


def classifier(freeze=2, lora=2):
    network = Classifier(DINOv2(WIDTH, DEPTH, tiny.SIZE, freeze, lora=lora), 2)
    network.build((None, tiny.SIZE, tiny.SIZE, 3))
    return network


def labelled_batch():
    return {**tiny.new_batch(), "labels": tf.constant([0, 1])}


def test_images_are_resampled_as_pillow_does():
    pixels = np.random.default_rng(0).uniform(size=(32, 48)).astype("float32")
    expected = Image.fromarray(pixels).resize((42, 28), Image.Resampling.BICUBIC)
    ours = resampled(tf.constant(pixels[None, :, :, None]), 28, 42, antialias=True)
    np.testing.assert_allclose(ours[0, :, :, 0], expected, atol=1e-5)


def test_a_token_reaches_only_its_own_cells_of_the_finer_levels():
    pyramid = TokenPyramid(6, 8, (4, 8, 16, 32))
    tokens = np.zeros((2, 4, 6, 3), "float32")
    tokens[1, 1, 4] = 1
    levels = pyramid([tf.constant(tokens)] * 2)
    assert [tuple(level.shape[1:3]) for level in levels] == [(16, 24), (8, 12), (4, 6), (2, 3)]
    for level, cells in zip(levels[1:3], (2, 1), strict=True):
        expected = np.kron(tokens[..., 0], np.ones((cells, cells))) > 0
        np.testing.assert_array_equal(np.any(level, axis=-1), expected)
    assert not np.any(levels[0].numpy()[:, :, :16]) and np.any(levels[0].numpy()[1, 4:8, 16:20])


def test_on_a_frozen_transformer_the_pyramid_trains_and_the_prefix_is_its_taps():
    network = detector()
    assert not network.backbone.trainable_weights and network.pyramid.trainable_weights
    assert network.learns_features()
    prefix = network.prefix_of(np.zeros((1, 32, 96, 3), "float32"))
    shapes = {name: tuple(part.shape) for name, part in prefix.items()}
    assert shapes == {"block_1": (1, 2, 6, WIDTH), "block_3": (1, 2, 6, WIDTH)}
    assert network.canvas(prefix).shape == (1, 32, 96, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "freeze", "taps", "lora"),
    [("fcos", "all", (1, 3), 0), ("fcos", 2, (1, 2), 0), ("faster_rcnn", 2, (1, 3), 2)],
)
def test_a_detector_on_tokens_takes_its_prefix_and_is_saved_whole(
    name, freeze, taps, lora, tmp_path
):
    network, batch = detector(name, freeze, taps, lora), tiny.new_batch()
    batch["inputs"] = tf.concat([batch["inputs"], batch["inputs"][:, :, :32]], axis=2)
    with tiny.off_the_kinks(network):
        assert_takes_its_prefix(network, batch)
        assert all(part is not None for part in tiny.gradient(network, batch))
        network.save(tmp_path / "whole.keras")
        loaded = keras.saving.load_model(tmp_path / "whole.keras")
        assert_same(loaded(batch["inputs"]), network(batch["inputs"]))
    assert [w.trainable for w in loaded.weights] == [w.trainable for w in network.weights]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classifier", *tiny.OURS])
def test_second_derivatives_are_exact_through_lora_and_the_pyramid(name):
    with tiny.dtype_policy("float64"):
        network = classifier() if name == "classifier" else detector(name, 2, lora=2)
    batch = labelled_batch() if name == "classifier" else tiny.new_batch()
    batch["inputs"] = network.prefix_of(batch["inputs"])
    with tiny.off_the_kinks(network):
        batch = tiny.with_fixed_proposals(network, batch)
        assert tiny.second_derivative_error(network, batch) < 1e-5


@pytest.mark.slow
def test_the_gradient_through_fast_weights_reaches_the_adapters():
    with tiny.dtype_policy("float64"):
        network = classifier()
    batch, direction = labelled_batch(), tiny.random_direction(network)
    with tiny.off_the_kinks(network):
        _, gradients = tiny.second_order_step(network, batch)
        expected = tiny.central_difference(
            network, direction, lambda: np.sum(tiny.second_order_step(network, batch)[0])
        )
    assert tiny.flat(gradients) @ tiny.flat(direction) == pytest.approx(expected, rel=1e-6)


def test_lora_starts_as_the_frozen_network_and_then_equals_changed_kernels():
    adapted, plain = (DINOv2(WIDTH, 2, 28, 2, lora=rank) for rank in (2, 0))
    plain.set_weights(adapted.get_weights()[: len(plain.weights)])
    images = tiny.new_batch()["inputs"][:, :28, :28]
    np.testing.assert_array_equal(adapted(images), before := plain(images))
    (adapter,), block = adapted.adapters, plain.stages[-1]
    assert [tuple(w.shape) for w in adapted.trainable_weights] == [(WIDTH, 2)] * 2 + [
        (2, WIDTH)
    ] * 2
    for layer, down, up in zip((block.query, block.value), adapter.downs, adapter.ups, strict=True):
        up.assign(np.random.default_rng(0).normal(size=up.shape))
        layer.kernel.assign_add(down.numpy() @ up.numpy())
    np.testing.assert_allclose(adapted(images), plain(images), atol=1e-5)
    assert not np.allclose(plain(images), before, atol=1e-2)


@pytest.mark.slow
def test_a_trained_detector_goes_on_with_new_adapters():
    source, images = detector(), tiny.new_batch()["inputs"]
    settings = {"freeze": 3, "lora": 2, "norm": "frozen"}
    target = rebuild_detector(source, tiny.CLASSES, settings, keep_classes=True)
    assert len(target.backbone.trainable_weights) == 4
    assert_same(target(images), source(images))


def test_mistakes_are_named():
    for make, message in [
        (lambda: DINOv2(WIDTH, 1, tapped_blocks=[2]), "count from 1 to 1"),
        (lambda: DINOv2(WIDTH, 1, 28, "all", lora=2), "freeze=1 adapts the last"),
        (lambda: DINOv2(WIDTH, 1, 28, lora=65), "width is 64"),
        (lambda: backbone_spec("resnet18").create(64, lora=2), "lora is for a transformer"),
        (lambda: backbone_spec("dinov2_small").create(64, tapped_blocks=[1]), "for a detector"),
        (lambda: detector_factory("fcos")(DINOv2(WIDTH, 1), 2), "needs tapped_blocks"),
    ]:
        with pytest.raises(dg.UserError, match=message):
            make()
