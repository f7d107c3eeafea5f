"""Whole runs on hub backbones: they are pinned, and serve when their source has gone."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.networks.backbones import hub_checkpoints
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.runs.run_folder import RunFolder
from tests.networks.hub.conftest import COMMIT
from tests.training import samples

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return samples.write_folders(tmp_path_factory.mktemp("folders"))


def assert_serves(run, image):
    (predicted,) = dg.load_run(run).predict([image])
    model = tf.saved_model.load(str(dg.load_run(run).export()))
    served = model.signatures["serving_default"](image_bytes=tf.constant([image.read_bytes()]))
    if hasattr(predicted, "score"):
        assert np.max(served["probabilities"]) == pytest.approx(predicted.score, abs=1e-3)
    else:
        scores = predicted.scores
        np.testing.assert_allclose(served["scores"][0, : len(scores)], scores, atol=1e-3)
        assert len(scores)


def test_a_run_on_a_hub_model_keeps_its_commit(served, folders, tmp_path):
    config = samples.config_for(
        folders, tmp_path / "run", backbone="hf://owner/model", freeze="all"
    )
    dg.train(config.replace(augment=()))
    stored, recorded = RunFolder(config.out).read_config()
    assert stored.backbone == f"hf://owner/model@{COMMIT}"
    assert recorded.checksums["backbone"] == backbone_spec("hf://owner/model").checksum
    served.fault = (503, "")
    assert_serves(config.out, next(folders.rglob("*.png")))


def test_a_run_outlives_its_folder_and_goes_on_with_lora(folder, folders, tmp_path):
    frozen, adapted, image = tmp_path / "frozen", tmp_path / "adapted", next(folders.rglob("*.png"))
    dg.train(samples.config_for(folders, frozen, backbone=folder, freeze="all", augment=()))
    shutil.rmtree(folder)
    assert_serves(frozen, image)
    settings = {"init_from": frozen, "freeze": 4, "lora": 2, "algo": "mldg", "augment": ()}
    dg.train(samples.config_for(folders, adapted, **settings))
    encoder = dg.load_model(adapted).encoder
    assert all(np.any(up) for up in encoder.adapters[0].ups)
    assert len(encoder.trainable_weights) == 4
    assert_serves(adapted, image)


def test_a_detector_trains_on_tokens_with_lora(folder, tmp_path):
    boxes, run = samples.write_boxes(tmp_path / "boxes"), tmp_path / "run"
    settings = {"backbone": folder, "freeze": 4, "lora": 2, "tapped_blocks": "1,4", "augment": ()}
    dg.train(samples.detection_config(boxes, run, steps=4, score_threshold=0.02, **settings))
    shutil.rmtree(folder)
    assert dg.load_model(run).backbone.tapped_blocks == (1, 4)
    assert_serves(run, next(boxes.parent.glob("*.png")))


def test_a_backbone_that_is_now_refused_still_serves_and_resumes_its_run(
    folder, folders, tmp_path, monkeypatch
):
    image = next(folders.rglob("*.png"))
    config = samples.config_for(
        folders, tmp_path / "old", backbone=folder, freeze="all", augment=()
    )
    dg.train(config)
    before = dg.load_run(config.out).predict(image)
    monkeypatch.setattr(hub_checkpoints, "unfaithful", lambda *_: "It is padded otherwise.")
    with pytest.raises(dg.UserError, match="would give wrong features"):
        dg.train(config.replace(out=tmp_path / "new"))
    assert dg.load_run(config.out).predict(image)[0].score == before[0].score
    assert dg.train(config.replace(steps=16))["steps"] == 16
