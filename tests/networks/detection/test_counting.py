"""No limit of a detector leaves out a box that counts."""

import numpy as np
import pytest
import tensorflow as tf

from dg_keras.networks.detection.suppression import best_candidates, counting, suppress
from dg_keras.pipeline.preprocessing import Tiling
from dg_keras.predict.detector import BoxPredictor, TiledPredictor
from tests.networks.detection import tiny

LIMITS = ("max_detections", "candidates", "test_candidates", "test_proposals")


def test_every_box_above_the_threshold_is_kept_and_other_images_are_as_they_were():
    corners = 10.0 * np.arange(50)[:, None] + [0, 0, 5, 5]
    boxes = tf.constant([corners] * 2, tf.float32)
    crowded, sparse = np.linspace(0.99, 0.5, 50), np.r_[0.9, np.linspace(0.4, 0.3, 49)]
    scores = tf.constant([crowded, sparse], tf.float32)[..., None]

    def kept(min_score=0.2):
        chosen = best_candidates(boxes, scores, [30, 20], 8)
        return suppress(*chosen, min_score=min_score, max_iou=0.5, limit=5)

    plain = kept()
    with counting(0.595):
        found = kept()
    assert (list(plain["num_detections"]), list(found["num_detections"])) == ([5, 5], [40, 5])
    np.testing.assert_array_equal(found["boxes"][0], corners[:40])
    np.testing.assert_array_equal(found["scores"][1], np.pad(plain["scores"][1], (0, 35)))
    with counting(0.01):
        assert list(kept(min_score=0.7)["num_detections"]) == [50, 50]


@pytest.mark.parametrize(
    "name", ["fcos", "faster_rcnn", pytest.param("retinanet", marks=pytest.mark.slow)]
)
def test_a_count_is_that_of_the_same_weights_without_limits(name):
    network, images = tiny.new_detector(name), tiny.new_batch()["inputs"].numpy()
    originals = np.full((2, 2), tiny.SIZE, np.int32)

    def with_limits(limit):
        for setting in filter(lambda setting: hasattr(network, setting), LIMITS):
            setattr(network, setting, limit)

    with_limits(2000)
    network.distance_activation = "softplus"  # So that an untrained FCOS's boxes have an area.
    everything = network.predictions(images)
    scores, boxes = everything["scores"].numpy(), everything["boxes"].numpy()
    # Untrained proposals say nothing of their scores, so there all must count.
    threshold = network.score_threshold = 0.01 if name == "faster_rcnn" else float(scores[0, 20])
    expected = ((scores > threshold) & (boxes[..., 2:] > boxes[..., :2]).all(-1)).sum(1).tolist()
    with_limits(6)
    predictor = BoxPredictor(network, ["a", "b"], tiny.SIZE)
    counts = [len(p.above(threshold).labels) for p in predictor.of_batch(images, originals)]
    assert counts == expected and counts[0] > 12

    assert predictor.outputs(images, originals, threshold, room=1.0)["count"][0] == -1
    roomy = predictor.outputs(images, originals, threshold, room=4000 / network.max_detections)
    assert roomy["count"].numpy().tolist() == expected


def test_tiles_are_not_capped_though_their_batches_differ_in_width():
    network = tiny.new_detector("fcos")
    network.distance_activation, network.score_threshold = "softplus", 0.07
    pixels = np.random.default_rng(0).integers(0, 256, (100, 190, 3), "uint8")
    png = tf.io.encode_png(pixels).numpy()

    def counted(limit):
        network.max_detections = limit
        predictor = TiledPredictor(network, ["a", "b"], Tiling(tiny.SIZE, tiny.SIZE, 16))
        predictor.batch_size = 3
        return len(next(predictor.predict([png])).above(0.07).labels)

    # Not exactly, since faint boxes also link across seams.
    assert (count := counted(4)) == pytest.approx(counted(1000), rel=0.02)
    assert count > 8 * 4  # Eight tiles.
