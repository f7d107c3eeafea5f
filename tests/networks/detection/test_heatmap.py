"""The detector for points: its loss against a plain calculation, its peaks, and second order."""

from unittest.mock import patch

import keras
import numpy as np
import pytest
import tensorflow as tf

from dg_keras.algorithms import CORAL, MLDG, DomainPenalisation
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.networks.detection.heatmap import EVEN_HEAT, HeatMap
from dg_keras.networks.detection.transfer import with_classes
from tests.networks.detection.tiny import dtype_policy, flat, gradient, new_batch, rows

PLACES = 4 * np.arange(16) + 2.0


def heat_map(policy="float32", **settings):
    with dtype_policy(policy):
        backbone = SmallCNN((4, 4, 8, 8, 8), 0, "fixed_statistics")
        return HeatMap(
            backbone, 2, side_on_canvas=16, pyramid_channels=8, norm_groups=2, **settings
        )


def bump(x, y):
    return np.exp(-((PLACES - x) ** 2 + (PLACES[:, None] - y) ** 2) / (2 * 4**2))


def batch_of(*images):
    """A batch of images that have these (x, y, class)."""
    batch = new_batch([len(own) for own in images])
    marks = np.float32([[*own, *[(9, 9, 1)] * (4 - len(own))] for own in images])
    boxes = np.concatenate([marks[..., :2] - 0.25, marks[..., :2] + 0.25], axis=-1)
    batch["labels"] |= {"boxes": tf.constant(boxes), "classes": tf.cast(marks[..., 2], tf.int32)}
    return batch


def test_the_loss_is_a_cross_entropy_with_bumps_for_each_image():
    images = [(10, 50, 0), (41, 13, 0), (12, 48, 1)], [], [(63, 0, 1)]
    logits = np.random.default_rng(0).normal(size=(3, 16, 16, 2))
    expected = []
    for own, heat in zip(images, 1 / (1 + np.exp(-logits)), strict=True):
        target = np.zeros((16, 16, 2))
        for x, y, kind in own:
            target[..., kind] = np.maximum(target[..., kind], bump(x, y))
        total = -(target * np.log(heat) + (1 - target) * np.log(1 - heat)).sum()
        expected.append(total / (2 * np.pi) / max(len(own), 1))
    with patch.object(HeatMap, "_logits", return_value=tf.constant(logits, tf.float32)):
        losses = heat_map().example_losses(batch_of(*images))
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


def test_dropout_follows_an_images_seed_and_not_its_batch():
    network, batch = heat_map(channel_dropout=0.5), new_batch()
    together = network.example_losses(batch, training=True).numpy()
    alone = network.example_losses(rows(batch, [1]), training=True)
    np.testing.assert_allclose(alone, together[1:], rtol=1e-5)
    assert (together != network.example_losses(batch).numpy()).all()
    assert network.example_losses(rows(batch, []), training=True).shape == (0,)


def test_each_peak_is_one_square_centred_between_the_cells():
    heat = np.full((1, 16, 16, 2), 1e-4)
    heat[0, ..., 0] += 0.5 * bump(20.5, 41) + EVEN_HEAT * bump(46, 14)
    heat[0, ..., 1] += 0.3 * bump(20.5, 41) + 0.6 * bump(44, 44)  # The last lies between four.
    logits = tf.constant(np.log(heat / (1 - heat)), tf.float32)
    with patch.object(HeatMap, "_logits", return_value=logits):
        found = heat_map().predictions(tf.zeros((1, 64, 64, 3)))
    assert found["num_detections"].numpy().tolist() == [3]
    centres = np.array([(20.5, 41), (44, 44), (46, 14)])
    np.testing.assert_allclose(
        found["boxes"][0, :3], np.hstack([centres - 8, centres + 8]), atol=0.3
    )
    assert found["classes"][0, :3].numpy().tolist() == [0, 1, 0]
    assert found["scores"][0, 2].numpy() == pytest.approx(0.5, abs=0.01)


def test_second_derivatives_match_finite_differences():
    network, batch = heat_map("float64", channel_dropout=0.25), new_batch()
    weights = network.trainable_variables
    draw = np.random.default_rng(0)
    way = [draw.normal(size=weight.shape) for weight in weights]
    with tf.GradientTape() as tape:
        pairs = zip(gradient(network, batch), way, strict=True)
        slope = tf.add_n([tf.reduce_sum(part * step) for part, step in pairs])
    exact, ends = flat(tape.gradient(slope, weights, unconnected_gradients="zero")), []
    for distance in (1e-8, -2e-8):
        for weight, step in zip(weights, way, strict=True):
            weight.assign_add(distance * step)
        ends.append(flat(gradient(network, batch)))
    assert np.linalg.norm((ends[0] - ends[1]) / 2e-8 - exact) < 1e-4 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    "algorithm", [DomainPenalisation, MLDG, pytest.param(CORAL, marks=pytest.mark.slow)]
)
def test_algorithms_lower_its_loss(algorithm):
    network, batch = heat_map(), batch_of([(10, 50, 0)], [(30, 20, 1)], [(9, 9, 0)], [(40, 9, 1)])
    batch["domains"] = tf.constant([0, 1, 0, 1])
    before = network.example_losses(batch).numpy().mean()
    model = algorithm(network, num_domains=2)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(tf.data.Dataset.from_tensors(batch).repeat(20), verbose=0)
    assert network.example_losses(batch).numpy().mean() < 0.7 * before


def test_a_class_keeps_its_map_among_other_classes():
    network, images = heat_map(), new_batch()["inputs"]
    other = with_classes(network, 3, {2: 0}, {})
    old, new = (each._logits(each.feature_maps(images)) for each in (network, other))
    np.testing.assert_allclose(new[..., 2], old[..., 0], atol=1e-5)
