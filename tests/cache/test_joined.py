"""Backbones side by side, as in the preset `best`."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.cache.features import FrozenBackbone
from dg_keras.networks.backbones.catalogue import BACKBONES, backbone_spec
from dg_keras.networks.backbones.siglip import TextEmbeddings
from tests.training.samples import config_for
from tests.training.tiny_transformer import two_stand_ins

JOINED = "dinov2_small+dinov2_base"


@pytest.fixture(autouse=True)
def two_backbones(monkeypatch, tmp_path):
    two_stand_ins(monkeypatch, tmp_path)


def test_rows_come_from_each_backbones_own_cache_and_equal_the_layers(folders):
    files, names = sorted(folders.rglob("*.png"))[:2], ["a", "b"]
    first, second = (FrozenBackbone(name, 32).features(files, names) for name in JOINED.split("+"))
    joined = FrozenBackbone(JOINED, 32)
    rows = joined.features(files[::-1], names)  # The wrong files show that none is read.
    lengths = [np.linalg.norm(part, axis=1, keepdims=True) for part in (first, second)]
    expected = np.hstack([first / lengths[0], second / lengths[1] / 2])
    assert not np.allclose(first, second, atol=0.01)
    np.testing.assert_allclose(rows, expected, atol=1e-6)
    np.testing.assert_allclose(list(joined.rows(files)), expected, atol=1e-5)


def test_a_run_on_them_predicts_as_its_saved_model(folders, tmp_path):
    values = {"backbone": JOINED, "freeze": "all", "image_size": 32, "export": True, "choose": {}}
    config = config_for(folders, tmp_path / "run", **values, views=1, augment=["flip"])
    run, photo = dg.load_run(dg.train(config)["run"]), next(folders.rglob("*.png"))
    model = tf.saved_model.load(tmp_path / "run/saved_model")
    served = model.serve([photo.read_bytes()])
    assert run.predict([photo])[0].score == pytest.approx(np.max(served["probabilities"]), abs=1e-4)


def test_texts_meet_only_the_first_backbones_features(monkeypatch):
    def embed_texts(texts):
        return TextEmbeddings(np.ones((len(texts), 2)), 10.0, 0.0)

    reader = replace(BACKBONES["dinov2_small"], embed_texts=embed_texts)
    monkeypatch.setitem(BACKBONES, "dinov2_small", reader)
    [vector] = backbone_spec(JOINED).embed_texts(["a cat"]).vectors
    assert vector.tolist() == [1, 1] + [0] * BACKBONES["dinov2_base"].width
    assert backbone_spec("dinov2_base+dinov2_small").embed_texts is None


def test_only_built_in_transformers_are_joined():
    with pytest.raises(dg.UserError, match="backbone to join 'resnet18'"):
        backbone_spec("dinov2_small+resnet18")
