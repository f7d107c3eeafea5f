"""A user's own detector and augmentations, and settings whose names collide."""

import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.pipeline.training_batches import with_own_augmentation
from dg_keras.runs.run_folder import RunFolder
from dg_keras.training.building import starting_network
from dg_keras.training.monitor import Monitor
from dg_keras.training.plan import make_plan
from tests.cli.calling import config_from
from tests.training.samples import config_for, detection_config, history

SOURCE = """
import tensorflow as tf

import dg_keras as dg
from dg_keras.networks.detection.fcos import FCOS


class Padded(FCOS):
    def __init__(self, extra=1.0, **kwargs):
        kwargs.setdefault("candidates", 50)
        super().__init__(norm_groups=1, **kwargs)
        self.extra = extra

    def loss_terms(self, batch, training=False):
        brightness = tf.reduce_mean(batch["inputs"], (1, 2, 3))
        return {**super().loss_terms(batch, training), "extra": self.extra * brightness}


class Inner(dg.ERM):
    def __init__(self, network, num_domains, momentum=0.1, lr=1.0, extra=0):
        super().__init__(network, num_domains)


class Smooth(dg.MLDG):
    def __init__(self, network, num_domains, shape=tf.square, **kwargs):
        super().__init__(network, num_domains, alpha=0.5, beta=kwargs.pop("beta"), **kwargs)


def sevens(image):
    return tf.fill(tf.shape(image), 7)
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


def test_a_detector_and_an_augmentation_train_and_the_run_needs_no_file(
    file, boxes, tmp_path, monkeypatch
):
    own = {"detector": f"{file}:Padded", "augment": f"flip,{file}:sevens", "extra": 3, "steps": 1}
    config = detection_config(boxes, tmp_path / "run", **own)
    edited = SOURCE.replace("7", "8").replace('"extra":', '"more":')
    monkeypatch.setattr(Monitor, "show_predictions", lambda *_: file.write_text(edited))
    dg.train(config)
    assert history(config.out)[0]["train"]["extra"] == pytest.approx(21)
    assert (tmp_path / "run/detector_code.py").read_text() == SOURCE
    plan = make_plan(config.replace(init_from=config.out, out=None))
    assert "more" in starting_network(plan, []).loss_terms.__code__.co_consts
    with pytest.raises(dg.UserError, match=r"mine\.py has changed since it was used as augment"):
        dg.train(config)
    file.unlink()
    run = dg.load_run(config.out)
    assert (type(run.network).__name__, run.network.extra) == ("Padded", 3)
    network = run.network
    assert (network.pyramid_channels, network.norm_groups, network.candidates) == (8, 1, 50)
    later = make_plan(dg.Config(dataset=boxes, unseen="none", init_from=run.path)).config
    assert later.detector == f"{run.path}/detector_code.py:Padded"


def augmented(function):
    def load(positions, _):
        boxes = tf.constant([[[1.0, 2, 3, 4], [6, 0, 8, 2]]] * 3)
        labels = {"boxes": boxes, "mask": tf.ones((3, 2), tf.bool)}
        return {"inputs": tf.zeros((3, 8, 8, 3)), "labels": labels}

    graph = tf.function(with_own_augmentation(load, [function]), autograph=False)
    return graph(tf.range(3), tf.constant([4, 5, 4], tf.uint32))


def test_an_augmentation_draws_by_the_examples_seed_and_moves_boxes():
    def shifted(image, boxes, seed):
        return image + tf.random.stateless_uniform((), seed), boxes[:, ::-1] + [5.0, 0, 5, 0]

    batch = augmented(shifted)
    first, second, third = batch["inputs"][:, 0, 0, 0].numpy()
    assert first == third != second
    np.testing.assert_array_equal(batch["labels"]["boxes"][0], [[7, 1, 8, 3], [5, 6, 7, 8]])
    assert not augmented(lambda image, boxes: (image, boxes + 8))["labels"]["mask"].numpy().any()


@pytest.mark.parametrize(
    "function", [lambda image: image[1:], lambda image, mask: image, np.flipud]
)
def test_an_augmentation_that_cannot_work_is_explained(function):
    with pytest.raises(dg.UserError, match="returns an image of the same shape"):
        augmented(function)
    assert tf.compat.v1.get_variable_scope().caching_device is None  # Else no strategy can start.


def test_a_name_with_two_owners_must_be_spelt_out(file, features, boxes, tmp_path):
    config = dg.Config(preset="shapes", dataset=features, unseen="a", algo=f"{file}:Inner")
    with pytest.raises(dg.UserError, match=r"Write run\.momentum or Inner\.momentum"):
        make_plan(config.replace(momentum=0.5))
    settled = make_plan(config.replace(run={"momentum": 0.5}, Inner={"lr": 2})).config
    assert (settled.momentum, settled.lr) == (0.5, 0.02)
    assert settled.settings["Inner"] == {"momentum": 0.1, "lr": 2, "extra": 0}
    assert make_plan(settled).config == settled
    assert make_plan(config.replace(**{"run.momentum": 0.5, "Inner.lr": 2})).config == settled
    erm, folder = make_plan(config.replace(algo="erm", momentum=0.5)), RunFolder(tmp_path)
    folder.write_config(erm.config, erm.recorded)
    assert make_plan(dg.Config(preset=folder.config_file, algo=config.algo)).config.momentum == 0.5
    both = {"algo": f"{file}:Inner", "detector": f"{file}:Padded", "extra": 2}
    with pytest.raises(dg.UserError, match=r"Write Inner\.extra or Padded\.extra"):
        make_plan(config_for(boxes, None, preset="shapes_boxes", **both))


def test_what_a_subclass_fixes_or_a_run_cannot_store_is_not_passed(file, features):
    settings = make_plan(config_for(features, None, algo=f"{file}:Smooth")).config.settings
    assert {"alpha", "beta", "shape"} & settings["Smooth"].keys() == {"beta"}


def test_a_flag_is_always_the_runs_own_key(file, features):
    given = config_from(f"--dataset={features}", "--unseen=a", f"--algo={file}:Inner", "--lr=0.3")
    settled = make_plan(given).config
    assert (settled.lr, settled.settings["Inner"]["lr"]) == (0.3, 1)
