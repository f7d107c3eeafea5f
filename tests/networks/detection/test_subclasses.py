"""A user's own detector, which Keras has not been told of, saves, loads and carries over."""

import keras
import numpy as np
import pytest
from keras import ops

from dg_keras.errors import UserError
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.networks.detection.catalogue import load_detector
from dg_keras.networks.detection.detector import Detector
from dg_keras.networks.detection.fcos import FCOS
from dg_keras.networks.detection.suppression import suppress
from dg_keras.networks.detection.transfer import with_classes
from tests.networks.detection import tiny
from tests.networks.detection.tiny import flat, new_batch


class Louder(FCOS):
    """It fixes one of its parent's settings, and passes on the rest."""

    def __init__(self, *args, gain: float = 1.0, **kwargs):
        super().__init__(*args, head_convs=1, **kwargs)
        self.gain = gain


class OneBox(Detector):
    """It takes no `**kwargs`, keeps no argument, and leaves its layer to be built."""

    def __init__(self, backbone, num_classes, spare_outputs=0):
        super().__init__(num_classes, max_detections=1)
        self.backbone, self.head = backbone, keras.layers.Dense(4 + num_classes + spare_outputs)

    def loss_terms(self, batch, training=False):
        box = self.head(self.features(batch["inputs"], training))[:, :4]
        return {"box": ops.sum(ops.abs(box - self.truth(batch).boxes[:, 0]), axis=1)}

    def predictions(self, inputs):
        outputs = self.head(self.features(inputs))[:, None]
        scores = ops.sigmoid(outputs[..., 4 : 4 + self.num_classes])
        return suppress(outputs[:, :, None, :4], scores, min_score=0, max_iou=0.5, limit=1)


def backbone():
    return SmallCNN((4, 4, 4, 4, 4))


def test_a_subclass_that_passes_settings_on_keeps_them(tmp_path):
    source = Louder(backbone(), 2, gain=3.0, pyramid_channels=8, norm_groups=2, nms_iou=0.4)
    source.score_threshold = 0.25
    source.save(tmp_path / "own.keras")
    loaded = load_detector(tmp_path / "own.keras", min_score=0.1, freeze="all")
    assert type(loaded) is Louder
    assert (loaded.gain, loaded.nms_iou, loaded.score_threshold) == (3.0, 0.4, 0.25)
    assert loaded.min_score == 0.1 and not loaded.backbone.trainable_weights
    np.testing.assert_array_equal(flat(loaded.get_weights()), flat(source.get_weights()))

    wider = with_classes(source, 3, {2: 0}, {"gain": 2.0, "score_threshold": 0.5})
    assert (wider.num_classes, wider.gain, wider.score_threshold) == (3, 2.0, 0.5)
    new, old = (each.class_tower.last.kernel for each in (wider, source))
    np.testing.assert_array_equal(new[..., 2], old[..., 0])
    with pytest.raises(UserError, match="Did you mean 'min_score'"):
        with_classes(source, 2, {}, {"min_scor": 0.1})


def test_the_least_that_a_subclass_can_give_is_enough(tmp_path):
    source, batch = OneBox(backbone(), 2, 3), new_batch()
    source.build((None, tiny.SIZE, tiny.SIZE, 3))
    assert source.head.kernel.shape == (4, 9)
    source.score_threshold = 0.25
    source.save(tmp_path / "own.keras")
    for copy in (
        keras.saving.load_model(tmp_path / "own.keras"),
        load_detector(tmp_path / "own.keras"),
        with_classes(source, 2, {0: 0, 1: 1}, {"freeze": 2}),
    ):
        assert (copy.max_detections, copy.score_threshold) == (1, 0.25)
        np.testing.assert_array_equal(copy.example_losses(batch), source.example_losses(batch))
    with pytest.raises(UserError, match="OneBox needs class_layers"):
        with_classes(source, 3, {}, {})
    with pytest.raises(UserError, match="must define features"):
        Detector(2).features(batch["inputs"])
    with pytest.raises(UserError, match="score_threshold must be from 0 to 1"):
        load_detector(tmp_path / "own.keras", score_threshold=2)
