"""The checks on a method hold inside `train`'s loop of steps too."""

import keras
import pytest

import dg_keras as dg
from dg_keras.algorithms import updates
from tests.training.samples import config_for

SOURCE = """
import tensorflow as tf

import dg_keras as dg


class Small(dg.Algorithm):
    needs = ("features",)

    def objective(self, batch):
        losses, features = self.losses_and_features(batch)
        return self.mean(losses) + 0.1 * self.mean(tf.reduce_sum(features**2, axis=1))
"""


def test_a_penalty_on_fixed_features_stops_the_run_and_the_remedy_works(features, tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    config = config_for(features, tmp_path / "run", algo=f"{tmp_path}/mine.py:Small", steps=1)
    with pytest.raises(dg.UserError, match=r"^A term of Small's objective.*--set hidden=256"):
        dg.train(config.replace(hidden=[]))
    assert dg.train(config.replace(hidden=[4]))["steps"] == 1


def test_a_run_that_began_with_such_a_penalty_goes_on(features, tmp_path, monkeypatch, caplog):
    (tmp_path / "mine.py").write_text(SOURCE)
    algo = f"{tmp_path}/mine.py:Small"
    config = config_for(features, tmp_path / "run", algo=algo, hidden=[], steps=1)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(updates, "idle_terms", lambda *_: [])
        dg.train(config)
    assert dg.train(config.replace(steps=2))["steps"] == 2
    assert "reaches no trainable weight" in caplog.text


def test_mldg_is_refused_on_a_backbone_that_upsamples_bilinearly(folders, tmp_path):
    layers = keras.layers
    stack = [layers.Conv2D(2, 8, strides=8), layers.UpSampling2D(interpolation="bilinear")]
    keras.Sequential([keras.Input((None, None, 3)), *stack]).save(tmp_path / "mine.keras")
    config = config_for(folders, tmp_path / "run", algo="mldg", backbone=tmp_path / "mine.keras")
    with pytest.raises(dg.UserError, match=r"^Second-order MLDG.*ResizeBilinear.*first_order=true"):
        dg.train(config)
    # Following the advice must not then be refused as a different run.
    assert not (tmp_path / "run" / "config.yaml").exists()
