"""Features come from the pass that gives the predictions, in every kind of network."""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from dg_keras.export.saved_model import exported
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.networks.classifier import Classifier
from dg_keras.networks.detection.detector import Detector
from dg_keras.pipeline.preprocessing import Tiling, letterboxed
from dg_keras.predict.classifier import LabelPredictor
from dg_keras.predict.detector import BoxPredictor, TiledPredictor
from dg_keras.predict.reference_making import random_tiles
from tests.networks.detection import tiny

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 112, 3), np.uint8)
SQUARE = PIXELS[None, :, :64].astype(np.float32)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def observation_of(predictor, pixels):
    (prediction,) = predictor.observing().predict([png(pixels)])
    return prediction.observation


def convolutions(function, *arguments):
    graph = tf.function(function, autograph=False).get_concrete_function(*arguments).graph
    return sum(operation.type == "Conv2D" for operation in graph.get_operations())


def test_a_classifiers_are_its_encoders_and_are_not_served():
    network = Classifier(SmallCNN((4, 4, 4, 4, 8)), 3, hidden=[5])
    network.build((None, 64, 64, 3))
    predictor = LabelPredictor(network, "abc", 64)
    observation = observation_of(predictor, PIXELS[:, :64])
    np.testing.assert_allclose(observation.features, network.encoder(SQUARE), atol=1e-5)
    np.testing.assert_allclose(observation.probabilities, network.predictions(SQUARE)[0], atol=1e-5)
    assert next(predictor.predict([png(PIXELS)])).observation is None
    assert exported(predictor.outputs(SQUARE, None, 0.0)).keys() == {"probabilities", "label"}
    assert convolutions(predictor.outputs, SQUARE, None, 0.0) == 5


@pytest.mark.parametrize("name", tiny.slow_except("fcos"))
def test_a_detectors_cost_no_second_pass(name):
    network = tiny.new_detector(name)
    predictor = BoxPredictor(network, "ab", 64)
    observation = observation_of(predictor, PIXELS[:, :64])
    np.testing.assert_allclose(observation.features, network.features(SQUARE), rtol=1e-4, atol=1e-6)
    images, shapes = tf.constant(SQUARE), tf.constant([[64, 64]])
    plain = convolutions(network.predictions, images)
    assert convolutions(predictor.outputs, images, shapes, 0.5) == plain > 0


class Plain(Detector):
    """With no backbone to listen to."""

    def predictions(self, inputs):
        ones = keras.ops.ones_like(inputs[:, 0, 0, :1])
        return {
            "boxes": ones[..., None] * [[0.0, 0.0, 8.0, 18.0]],
            "scores": ones,
            "classes": keras.ops.zeros_like(ones, "int32"),
            "num_detections": keras.ops.cast(ones[:, 0], "int32"),
        }


def test_padding_is_left_out_and_objects_are_measured_as_the_network_sees_them():
    pixels = np.tile(PIXELS[:, :64], (1, 2, 1))
    observation = observation_of(BoxPredictor(Plain(1), "a", 64), pixels)
    shown = letterboxed(pixels, 64).numpy()[:32]
    np.testing.assert_allclose(observation.pixels[0], shown, atol=1e-3)
    np.testing.assert_allclose(observation.features[0, :3], shown.mean(axis=(0, 1)), rtol=1e-4)
    assert observation.object_side == pytest.approx(12)


def test_a_tiled_image_has_a_row_for_each_tile():
    predictor = TiledPredictor(Plain(1), "a", Tiling(64, 64, 16))
    observation = observation_of(predictor, PIXELS[:40])
    tiles = [PIXELS[:40, :64], PIXELS[:40, 48:]]
    np.testing.assert_allclose(observation.features[:, :3], np.mean(tiles, axis=(1, 2)), rtol=1e-4)
    np.testing.assert_allclose(observation.pixels, tiles, atol=1e-3)
    samples = random_tiles(png(PIXELS[:40]), predictor.tiling, 5, np.random.default_rng(0))
    drawn = {np.asarray(Image.open(io.BytesIO(sample))).tobytes() for sample in samples}
    assert drawn == {tile.tobytes() for tile in tiles}


class OnTokens(Plain):
    def __init__(self):
        super().__init__(1)
        self.backbone = keras.layers.Reshape((-1, 3))

    def predictions(self, inputs):
        self.backbone(2 * inputs)
        return super().predictions(inputs)


def test_a_users_own_backbone_is_listened_to_and_left_as_it_was():
    network = OnTokens()
    observation = observation_of(BoxPredictor(network, "a", 64), PIXELS[:, :64])
    np.testing.assert_allclose(observation.features, 2 * SQUARE.mean(axis=(1, 2)), rtol=1e-4)
    assert "call" not in vars(network.backbone)
