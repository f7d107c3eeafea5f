"""`norm` means the same on a user's backbone, and on KerasCV's, as on the built-in ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml

import dg_keras as dg
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.classifier import Classifier
from dg_keras.networks.detection.catalogue import load_detector
from dg_keras.runs.run_folder import RunFolder
from dg_keras.training.building import starting_network
from dg_keras.training.plan import make_plan
from tests.networks.detection import tiny
from tests.training.samples import assert_same_state, config_for, detection_config, final_state

LEARNING = {
    "batch": {"gamma", "beta", "moving_mean", "moving_variance"},
    "fixed_statistics": {"gamma", "beta"},
    "frozen": set(),
}


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    """A backbone whose BatchNorm lies in a model within a model."""
    keras.utils.set_random_seed(0)
    layers, images = keras.layers, keras.Input((None, None, 3))
    inner = keras.Sequential([layers.Conv2D(6, 5, strides=4), layers.BatchNormalization()])
    maps = layers.Activation("tanh")(inner(layers.Rescaling(1 / 255)(images)))
    path = tmp_path_factory.mktemp("nested") / "mine.keras"
    keras.Model(images, maps).save(path)
    return path


@pytest.fixture(scope="module")
def kerascv_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("kerascv") / "yolo.keras"
    tiny.new_detector("yolov8").model.save(path)
    return path


def learning(network, images):
    """The names of BatchNorm's weights that are trained, or that a training pass changes."""
    weights = [weight for weight in network.weights if weight.name in LEARNING["batch"]]
    before = [weight.numpy() for weight in weights]
    getattr(network, "model", network)(tf.constant(images), training=True)
    moved = {w.name for w, old in zip(weights, before, strict=True) if (w.numpy() != old).any()}
    return moved | ({weight.name for weight in network.trainable_weights} & LEARNING["batch"])


def as_released(run, norm):
    """Make its config.yaml that of a run which asked for `norm`, from before `asked_norm`."""
    file = RunFolder(run).config_file
    values = yaml.safe_load(file.read_text())
    del values["recorded"]["asked_norm"], values["recorded"]["given"]
    file.write_text(yaml.safe_dump(values | {"norm": norm, "format": 1}))


IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("float32")


@pytest.mark.parametrize("norm", LEARNING)
def test_a_users_backbone_keeps_its_norm_when_saved(norm, nested, tmp_path):
    network = Classifier(backbone_spec(str(nested)).create(32, norm=norm), 3)
    network(IMAGES)
    assert learning(network, IMAGES) == LEARNING[norm]
    network.save(tmp_path / "saved.keras")
    loaded = keras.saving.load_model(tmp_path / "saved.keras")
    np.testing.assert_array_equal(loaded(IMAGES), network(IMAGES))
    assert learning(loaded, IMAGES) == LEARNING[norm]


def test_mldg_trains_scale_and_shift_alone_on_one_replica_and_on_two(nested, folders, tmp_path):
    config = config_for(folders, None, algo="mldg", backbone=nested, norm="fixed_statistics")
    for devices in (1, 2):
        dg.train(config.replace(steps=3, devices=devices, out=tmp_path / str(devices)))
    assert_same_state(tmp_path / "1", tmp_path / "2", 1e-5, ("network",))
    trained = {
        weight.name: weight.numpy() for weight in dg.load_run(tmp_path / "2").network.weights
    }
    assert (trained["gamma"] != 1).all() and trained["beta"].all()
    assert (trained["moving_variance"] == 1).all() and not trained["moving_mean"].any()


def test_a_run_that_froze_scale_and_shift_goes_on_as_it_began(nested, folders, tmp_path):
    config = config_for(folders, tmp_path, backbone=nested, norm="frozen", steps=1)
    dg.train(config)
    as_released(tmp_path, "fixed_statistics")
    before = final_state(tmp_path)
    assert make_plan(dg.Config(preset=str(tmp_path / "config.yaml"))).config.norm == "frozen"
    assert dg.train(config.replace(norm="fixed_statistics", steps=2))["steps"] == 2
    assert final_state(tmp_path).keys() == before.keys()
    assert RunFolder(tmp_path).read_config()[0].norm == "frozen"
    assert dg.train(config.replace(norm="fixed_statistics", steps=2))["steps"] == 2
    with pytest.raises(dg.UserError, match="norm was frozen, and is now batch"):
        dg.train(config.replace(norm="batch", steps=2))


@pytest.mark.slow
def test_a_kerascv_file_takes_norm_and_keeps_it_until_another_is_given(kerascv_file, tmp_path):
    detector = load_detector(kerascv_file, norm="frozen")
    detector.save(tmp_path / "saved.keras")
    assert learning(keras.saving.load_model(tmp_path / "saved.keras"), IMAGES) == set()
    for norm in ("fixed_statistics", "batch"):
        assert (
            learning(load_detector(tmp_path / "saved.keras", norm=norm), IMAGES) == LEARNING[norm]
        )


@pytest.mark.slow
def test_yolov8_takes_the_norm_that_is_given(boxes, tmp_path):
    config = detection_config(boxes, tmp_path, detector="yolov8", norm="fixed_statistics")
    network = starting_network(make_plan(config), [])
    assert learning(network, IMAGES) == LEARNING["fixed_statistics"]


def test_no_preset_freezes_the_untrained_statistics_of_yolov8(boxes, tmp_path):
    config = dg.Config(
        preset="detection", dataset=boxes, unseen="sketch", detector="yolov8", out=tmp_path
    )
    plan = make_plan(config)
    assert plan.config.norm == "batch"
    assert make_plan(config.replace(norm="frozen")).config.norm == "frozen"

    plan.folder.write_config(plan.config, plan.recorded)
    plan.folder.results_file.touch()
    as_released(tmp_path, "frozen")
    assert plan.folder.read_config()[0].norm == "batch"
    assert make_plan(config.replace(norm="frozen")).config.norm == "batch"
