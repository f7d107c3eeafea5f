"""Images with thousands of boxes are matched in pieces: the same result, in bounded memory."""

import numpy as np
import pytest
import tensorflow as tf

from dg_keras.networks.detection import targets
from dg_keras.networks.detection.catalogue import DETECTORS
from tests.networks.detection import tiny
from tests.networks.detection.tiny import detector, flat, new_batch


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 7])
def test_the_first_of_the_highest_wins_whatever_the_pieces(size, monkeypatch):
    monkeypatch.setattr(targets, "VALUES_AT_ONCE", size)
    scores = np.random.default_rng(0).integers(0, 4, (2, 50, 7)).astype("float32")
    slot, score = targets.highest(lambda cut: cut(tf.constant(scores), 2), 7, 1)
    np.testing.assert_array_equal(slot, scores.argmax(axis=-1))
    np.testing.assert_array_equal(score, scores.max(axis=-1))


@pytest.mark.parametrize("name", DETECTORS)
def test_pieces_change_no_loss_and_no_gradient(name, monkeypatch):
    network, batch = detector(name), new_batch((4, 0), slots=4)
    # Each box twice, with other classes: a tie must fall to the same slot.
    twice = {key: tf.concat([values, values], 1) for key, values in batch["labels"].items()}
    twice["classes"] = tf.concat([batch["labels"]["classes"], 1 - batch["labels"]["classes"]], 1)

    def results():
        with tf.GradientTape() as tape:
            terms = list(network.loss_terms({**batch, "labels": twice}).values())
        return flat([*terms, *tape.gradient(terms, network.trainable_variables)])

    whole = results()
    monkeypatch.setattr(targets, "VALUES_AT_ONCE", 600)
    # YOLOV8's powers and arctangents round by their place in the tensor, as in any other batch.
    rounding = 1e-5 * np.linalg.norm(whole) if name == "yolov8" else 0
    assert np.linalg.norm(results() - whole) <= rounding


def operations_of_the_loss(name, images, side, slots):
    spec = {
        "inputs": tf.TensorSpec((images, side, side, 3)),
        "labels": {
            "boxes": tf.TensorSpec((images, slots, 4)),
            "classes": tf.TensorSpec((images, slots), tf.int32),
            "mask": tf.TensorSpec((images, slots), tf.bool),
        },
        "seeds": tf.TensorSpec((images,), tf.uint32),
    }
    return tiny.traced(detector(name).example_losses, spec)


@pytest.mark.parametrize("name", DETECTORS)
def test_no_tensor_holds_every_pair_of_a_dense_batch(name):
    operations = operations_of_the_loss(name, images=6, side=512, slots=2000)
    largest = max(out.shape.num_elements() or 0 for op in operations for out in op.outputs)
    # The fewest pairs, FCOS's on its finest level, are 49 million; Faster R-CNN's are 590.
    bounds = {"fcos": 30e6, "faster_rcnn": 60e6, "retinanet": 30e6, "yolov8": 30e6}
    assert largest <= bounds[name]


def test_an_ordinary_batch_needs_no_loop():
    operations = operations_of_the_loss("faster_rcnn", images=2, side=512, slots=200)
    assert not [op for op in operations if "While" in op.type]
