"""Predictions, files, and starting from another detector's weights."""

import inspect
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from dg_keras.errors import UserError
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.networks.detection.catalogue import (
    DETECTORS,
    detector_factory,
    load_detector,
)
from dg_keras.networks.detection.transfer import rebuild_detector
from tests.networks.detection import tiny
from tests.networks.detection.tiny import OURS, detector, flat, new_batch


def assert_same_detections(found, expected):
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, atol=1e-3)


@pytest.mark.parametrize("name", DETECTORS)
def test_predictions_are_sorted_and_on_the_canvas(name):
    found = {key: value.numpy() for key, value in detector(name)(new_batch()["inputs"]).items()}
    assert found["boxes"].shape == (2, 10, 4)
    assert found["classes"].dtype == found["num_detections"].dtype == np.int32
    assert found["num_detections"].min() > 0
    assert (np.diff(found["scores"]) <= 0).all()
    assert 0 <= found["boxes"].min() <= found["boxes"].max() <= tiny.SIZE
    assert set(found["classes"].ravel()) <= {0, 1}


@pytest.mark.parametrize("name", DETECTORS)
def test_outputs_that_overflow_give_nan_scores_and_not_an_empty_image(name):
    network, images = detector(name), new_batch()["inputs"]
    huge = [1e15 * weight.numpy() for weight in network.trainable_variables]
    with tiny.moved(network, huge, 1):
        found = network(images)
    assert np.isnan(found["scores"]).all()
    np.testing.assert_array_equal(found["num_detections"], [1, 1])
    np.testing.assert_array_equal(found["boxes"][:, 0], [[0, 0, tiny.SIZE, tiny.SIZE]] * 2)


@pytest.mark.parametrize("name", tiny.slow_except(*OURS, "retinanet"))
def test_a_keras_file_keeps_weights_settings_and_frozen_stages(name, tmp_path):
    network, images = tiny.new_detector(name, frozen_stages=2), new_batch()["inputs"]
    network.score_threshold = 0.3
    network.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.score_threshold == 0.3
    assert [w.trainable for w in loaded.weights] == [w.trainable for w in network.weights]
    assert_same_detections(loaded(images), network(images))


def test_predictions_hold_no_custom_gradient_which_a_savedmodel_would_warn_of():
    operations = tiny.traced(detector("faster_rcnn").predictions, new_batch()["inputs"])
    assert not [op for op in operations if "_gradient_op_type" in op.node_def.attr]


@pytest.mark.slow
@pytest.mark.parametrize("name", DETECTORS)
def test_predictions_are_one_graph_for_any_batch_with_no_python_in_it(name):
    network, images = detector(name), new_batch()["inputs"]
    spec = tf.TensorSpec((None, *images.shape[1:]))
    predict = tf.function(network.predictions, autograph=False).get_concrete_function(spec)
    assert not [op for op in predict.graph.get_operations() if "PyFunc" in op.type]
    with tiny.off_the_kinks(network):  # It also separates scores that would be equal.
        for some in (images, images[:1]):
            assert_same_detections(predict(some), network(some))


@pytest.mark.parametrize("name", tiny.slow_except(*OURS, "retinanet"))
def test_new_classes_replace_only_the_class_layers(name):
    source = detector(name)
    with tiny.off_the_kinks(source):
        copy = rebuild_detector(source, 5, {"max_detections": 7}, keep_classes=False)
        fresh = {id(weight) for layer in copy.class_layers() for weight in layer.weights}
        for new, old in zip(copy.weights, source.weights, strict=True):
            if id(new) not in fresh:
                np.testing.assert_array_equal(new, old)
    assert copy.num_classes == 5
    assert 0 < len(fresh) < len(copy.weights) / 4
    assert copy(new_batch()["inputs"])["scores"].shape == (2, 7)


def test_loading_takes_the_policy_and_settings_and_keeps_the_same_classes(tmp_path):
    source, path = detector("fcos"), tmp_path / "model.keras"
    source.save(path)
    with tiny.dtype_policy("mixed_bfloat16"):
        loaded = load_detector(path, tiny.CLASSES, frozen_stages=5, nms_iou=0.3)
    assert {layer.compute_dtype for layer in loaded._flatten_layers()} == {"bfloat16"}
    assert loaded.nms_iou == 0.3
    assert not loaded.backbone.trainable_weights
    np.testing.assert_array_equal(flat(loaded.weights), flat(source.weights))
    for freeze, stages in (("all", 5), ("none", 0), (2, 2)):
        backbone = rebuild_detector(loaded, 1, {"freeze": freeze}, keep_classes=False).backbone
        assert [stage.trainable for stage in backbone.stages] == [at >= stages for at in range(5)]
        assert backbone.get_config()["frozen_stages"] == stages
    with pytest.raises(UserError, match="do not fit"):
        load_detector(path, pyramid_channels=16)
    with pytest.raises(UserError, match="Did you mean 'nms_iou'"):
        load_detector(path, nms_io=0.3)


def test_files_that_hold_no_detector_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"absent\.keras"):
        load_detector(tmp_path / "absent.keras")
    (tmp_path / "coco.pth").write_bytes(b"weights")
    with pytest.raises(UserError, match="dg-keras convert"):
        load_detector(tmp_path / "coco.pth")
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save(tmp_path / "dense.keras")
    with pytest.raises(UserError, match="Sequential is not a detector"):
        load_detector(tmp_path / "dense.keras")


@pytest.mark.parametrize("name", DETECTORS)
def test_settings_are_typed_and_fit_in_json(name):
    parameters = inspect.signature(detector_factory(name)).parameters.values()
    settings = [each for each in parameters if each.default is not each.empty]
    assert all(each.annotation is not each.empty for each in settings)
    assert "max_detections" in json.dumps({each.name: each.default for each in settings})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("fcoss", {}, "Did you mean 'fcos'"),
        ("fcos", {"pyramid_channels": 48}, "norm_groups"),
        ("fcos", {"nms_iou": 1.5}, "nms_iou"),
        ("faster_rcnn", {"anchor_sizes": [32]}, "anchor_sizes"),
        ("faster_rcnn", {"sampled_regions": 0}, "sampled_regions"),
    ],
)
def test_bad_settings_are_named(name, settings, message):
    with pytest.raises(UserError, match=message):
        detector_factory(name)(SmallCNN(), 1, **settings)


@pytest.mark.parametrize("name", DETECTORS)
def test_a_canvas_must_be_a_multiple_of_32(name):
    with pytest.raises(UserError, match="multiples of 32, not 50×64"):
        detector(name)(tf.zeros((1, 50, 64, 3)))
