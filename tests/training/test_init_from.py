"""Starting from an earlier run's model."""

import re
import shutil

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.networks.detection.transfer import with_classes
from dg_keras.runs.run_data import LoadedData
from dg_keras.study.planner import plan_sweep
from dg_keras.training.building import starting_network
from dg_keras.training.earlier_run import kept_classes
from dg_keras.training.plan import make_plan
from tests.networks.detection.tiny import new_detector, slow_except
from tests.training.samples import assert_same_state, config_for

IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 64, 64, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def head(folders, backbone, tmp_path_factory):
    """A finished run on a frozen backbone, whose file is then gone."""
    out = tmp_path_factory.mktemp("head")
    own = shutil.copy(backbone, out / "own.keras")
    dg.train(config_for(folders, out, backbone=own, freeze="all", scale_features=True, hidden=[5]))
    own.unlink()
    return out


def test_a_classifier_keeps_its_known_classes_and_resumes(head, folders, tmp_path):
    data = shutil.copytree(folders, tmp_path / "data")
    for folder in data.glob("*/circle"):
        folder.rename(folder.with_name("wheel"))
    config = dg.Config(dataset=data, unseen="none", init_from=head, export=False, steps=2)
    dg.train(config.replace(out=tmp_path / "still", lr=0))
    before, after = (
        np.array(dg.load_model(run)(IMAGES[:, :32, :32])) for run in (head, tmp_path / "still")
    )
    # circle, cross, square have become cross, square, wheel.
    np.testing.assert_allclose(after[:, :2], before[:, 1:], atol=1e-5)
    assert np.abs(after[:, 2:] - before).min() > 1e-4

    for out, steps in (("resumed", 2), ("resumed", 4), ("straight", 4)):
        dg.train(config.replace(out=tmp_path / out, steps=steps))
    assert_same_state(tmp_path / "resumed", tmp_path / "straight")


def test_fine_tuning_starts_from_what_the_head_predicted(head, folders):
    plan = make_plan(dg.Config(dataset=folders, unseen="none", init_from=head, freeze="none"))
    network, images = starting_network(plan, []), IMAGES[:, :32, :32]
    assert network.encoder.trainable_weights
    np.testing.assert_allclose(network(images), dg.load_model(head)(images), atol=1e-3)


def test_a_changed_earlier_model_is_another_run(head, folders, tmp_path):
    earlier = shutil.copytree(head, tmp_path / "earlier")
    config = dg.Config(dataset=folders, unseen="none", init_from=earlier, steps=1, export=False)
    dg.train(config.replace(out=tmp_path / "run"))
    shutil.copy(tmp_path / "run/model.keras", earlier)
    with pytest.raises(dg.UserError, match="init_from"):
        dg.train(config.replace(out=tmp_path / "run", steps=2))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden": [9]}, "has hidden (5,), not (9,)"),
        ({"backbone": "resnet18"}, "Leave out backbone"),
        ({"dataset": "shapes_boxes"}, "is for classification"),
        ({"init_from": "nowhere"}, "not a run folder"),
        ({}, "its own folder"),
    ],
)
def test_mistakes_are_named(head, folders, change, cause, tmp_path):
    out = tmp_path if change else head
    with pytest.raises(dg.UserError, match=re.escape(cause)):
        dg.train({"dataset": folders, "unseen": "none", "init_from": head, "out": out, **change})


def test_classes_stay_by_name_and_a_lone_one_always():
    assert kept_classes(["Ear", "weed"], ["awn", "ear"]) == {0: 1}
    assert kept_classes(["ear"], ["wheat_head"]) == {0: 0}


@pytest.mark.parametrize("name", slow_except("fcos", "faster_rcnn"))
def test_a_detector_with_its_classes_swapped_finds_the_same_under_swapped_names(name):
    source, random = new_detector(name), np.random.default_rng(0)
    for layer in source.class_layers():
        layer.set_weights([w + random.uniform(0, 0.03, w.shape) for w in layer.get_weights()])
    before, after = source(IMAGES), with_classes(source, 2, {0: 1, 1: 0}, {})(IMAGES)
    for key in ("scores", "boxes"):
        np.testing.assert_allclose(after[key], before[key], atol=1e-4)
    used = np.asarray(before["scores"]) > 0  # Padding has class 0 on both sides.
    classes, swapped = np.asarray(before["classes"])[used], np.asarray(after["classes"])[used]
    assert len(classes) and (swapped == 1 - classes).all()
    assert with_classes(source, 3, {2: 0}, {}).num_classes == 3


def test_what_the_earlier_run_trained_on_is_not_unseen_wherever_it_lies(head, folders, tmp_path):
    config = dg.Config(dataset=folders, unseen="neon", init_from=head, export=False, steps=1)
    results = dg.train(config.replace(out=tmp_path / "run"))
    assert (results["unseen"], results["in_distribution"]) == ([], ["val", "test"])
    moved = shutil.copytree(head, tmp_path / "moved")
    assert dg.train(config.replace(out=tmp_path / "run", init_from=moved)) == results
    with pytest.raises(dg.UserError, match="trained on neon"):
        plan_sweep(config, {}, LoadedData())
