"""What algorithms rely on: a loss for each image, from that image alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from dg_keras.networks.backbones.resnet import ResNet
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.networks.detection.catalogue import DETECTORS
from dg_keras.networks.detection.fcos import FCOS
from tests.networks.detection import tiny
from tests.networks.detection.tiny import OURS, detector, flat, new_batch, rows, second_order_step


@pytest.mark.parametrize("name", DETECTORS)
def test_a_loss_ignores_batch_mates(name):
    network, batch = detector(name), new_batch((4, 0, 2))
    together = network.loss_terms(batch)
    for term, alone in network.loss_terms(rows(batch, [2])).items():
        assert together[term].dtype == tf.float32
        assert alone[0] > 0
        np.testing.assert_allclose(together[term][2], alone[0], rtol=1e-4)


@pytest.mark.parametrize("name", DETECTORS)
def test_a_loss_ignores_padded_slots_and_boxes_without_area(name):
    network, batch = detector(name), new_batch((3,), slots=3)
    junk = {
        "boxes": [[[1e30, -1e30, -5, 0], [5, 5, 40, 40], [0, 0, 0, 0], [9, 9, 9, 30]]],
        "classes": [[99, 1, -7, 0]],
        "mask": [[False, False, False, True]],
    }
    labels = {key: tf.concat([junk[key], real], 1) for key, real in batch["labels"].items()}
    padded = {**batch, "labels": labels}
    np.testing.assert_allclose(network.example_losses(padded), network.example_losses(batch), 1e-5)
    assert np.isfinite(flat(tiny.gradient(network, padded, training=False))).all()


def test_faster_rcnn_samples_by_the_seed():
    network, batch = detector("faster_rcnn"), rows(new_batch(), [0, 0, 0])
    losses = network.example_losses({**batch, "seeds": tf.constant([1, 2, 1], tf.uint32)}).numpy()
    assert losses[0] == pytest.approx(losses[2], rel=1e-5)
    assert losses[0] != pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("name", tiny.slow_except(*OURS))
@pytest.mark.parametrize("boxes", [0, 200])
def test_images_with_no_box_and_with_200_are_learned_from(name, boxes):
    network, batch = detector(name), new_batch((boxes,), slots=200)
    terms = network.loss_terms(batch)
    assert terms["classification"][0] > 0
    assert (terms["box"][0] > 0) == (boxes > 0)
    slope = tiny.gradient(network, batch, training=False)
    with tiny.moved(network, slope, -1e-3 / np.linalg.norm(flat(slope))):
        assert network.example_losses(batch)[0] < sum(terms.values())[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_a_batch_of_unknown_size_may_be_empty(name):
    network, batch = detector(name), new_batch()
    spec = tf.nest.map_structure(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), batch)
    step = tf.function(lambda batch: second_order_step(network, batch), input_signature=[spec])
    with_state = network.get_weights()
    np.testing.assert_allclose(step(batch)[0], second_order_step(network, batch)[0], rtol=1e-3)
    losses, gradients = step(rows(batch, []))
    network.set_weights(with_state)
    assert losses.shape == (0,)
    assert not flat(gradients).any()


@pytest.mark.parametrize("name", DETECTORS)
def test_an_empty_batch_gives_empty_results(name):
    network, batch = detector(name), rows(new_batch(), [])
    assert network.example_losses(batch).shape == (0,)
    if name in OURS:
        assert not flat(tiny.gradient(network, batch)).any()
    assert network(batch["inputs"])["boxes"].shape == (0, 10, 4)
    assert network.features(batch["inputs"]).shape == (0, 8)


def test_an_empty_batch_adds_nothing_to_shared_batch_statistics():
    stem = ResNet(18).stages[0]
    stem.norm.synchronized = True

    @tf.function(input_signature=[tf.TensorSpec((None, 8, 8, 3))])
    def gradients(images):
        with tf.GradientTape() as tape:
            maps = stem(images, training=True)
        return tape.gradient(maps, stem.trainable_variables)

    seen = []
    normalise = stem.norm.call
    stem.norm.call = lambda maps, **options: (
        tf.numpy_function(lambda values: seen.append(len(values)), [maps], []),
        normalise(maps, **options),
    )[1]
    assert not flat(gradients(tf.zeros((0, 8, 8, 3)))).any()
    assert seen == [0]


@pytest.mark.parametrize("name", OURS)
def test_second_derivatives_match_finite_differences(name):
    network = detector(name, "float64")
    with tiny.off_the_kinks(network):
        batch = tiny.with_fixed_proposals(network, new_batch())
        assert tiny.second_derivative_error(network, batch) < 1e-5


@pytest.mark.parametrize("name", tiny.slow_except(*OURS))
@pytest.mark.parametrize(
    "policy", ["mixed_bfloat16", pytest.param("mixed_float16", marks=pytest.mark.slow)]
)
def test_mixed_precision_agrees_with_a_float32_twin(name, policy):
    mixed, twin, batch = tiny.new_detector(name, policy), tiny.new_detector(name), new_batch()
    twin.set_weights(mixed.get_weights())
    batch = tiny.with_fixed_proposals(twin, batch)
    losses, found = mixed.example_losses(batch), mixed(batch["inputs"])
    assert (
        losses.dtype == found["boxes"].dtype == mixed.features(batch["inputs"]).dtype == "float32"
    )
    np.testing.assert_allclose(losses, twin.example_losses(batch), rtol=0.05)
    slope, exact = (flat(tiny.gradient(net, batch, training=False)) for net in (mixed, twin))
    assert 0 < np.linalg.norm(slope - exact) < 0.3 * np.linalg.norm(exact)


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_learns_to_find_one_box(name):
    network, batch = tiny.new_detector(name, norm="batch"), new_batch((1,))
    box = np.array([12, 20, 44, 48])
    image = np.zeros((1, tiny.SIZE, tiny.SIZE, 3), "float32")
    image[0, box[1] : box[3], box[0] : box[2]] = 255
    labels = {"boxes": tf.constant([[box]], tf.float32), "classes": [[1]], "mask": [[True]]}
    batch = {"inputs": tf.constant(image), "labels": labels, "seeds": batch["seeds"]}
    rate = keras.optimizers.schedules.CosineDecay(1e-3 if name == "retinanet" else 1e-2, 400)
    optimizer = keras.optimizers.Adam(rate)
    step = tf.function(
        lambda: optimizer.apply(tiny.gradient(network, batch), network.trainable_variables)
    )
    for _ in range(400):
        step()
    found = network(image)
    assert found["classes"][0, 0] == 1
    assert found["scores"][0, 0] > network.score_threshold
    np.testing.assert_allclose(found["boxes"][0, 0], box, atol=4)


def test_softplus_boxes_start_two_strides_out_and_their_loss_is_weighted():
    settings = {**tiny.SETTINGS["fcos"], "distance_activation": "softplus", "giou_weight": 3}
    network = FCOS(SmallCNN((4, 4, 8, 8, 8)), 1, centre_radius=0.5, **settings)
    last = network.box_tower.last
    last.set_weights([np.zeros(weight.shape) for weight in last.weights])
    # One point is near its centre, and that point's box lies wholly inside it.
    labels = {"boxes": np.float32([[[8, 8, 56, 56]]]), "classes": [[0]], "mask": [[True]]}
    terms = network.loss_terms({"inputs": tf.zeros((1, 64, 64, 3)), "labels": labels})
    side = 2 * 8 * np.log(1 + np.e**2)
    assert float(terms["box"][0]) == pytest.approx(3 * (1 - side**2 / 48**2), rel=1e-5)
