"""Divergence, damage, a mistaken length and changed data: nothing is lost or silently wrong."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import dg_keras as dg
from dg_keras.cache.features import FrozenBackbone
from dg_keras.cli import main
from dg_keras.training.monitor import Monitor
from tests.training.samples import assert_same_state, config_for, history
from tests.training.test_resume import stop_at


@pytest.fixture(scope="module")
def original(features, tmp_path_factory):
    config = config_for(features, tmp_path_factory.mktemp("study") / "run")
    dg.train(config)
    return config


@pytest.fixture
def finished(original, tmp_path):
    return original.replace(out=shutil.copytree(original.out, tmp_path / "run"))


@pytest.mark.parametrize("split", [{}, {"unseen": "none", "val_fraction": 0}])
def test_finite_weights_with_nan_outputs_are_no_result(features, split, tmp_path):
    config = config_for(features, tmp_path, steps=1, lr=1e25, hidden=[5], **split)
    with pytest.raises(dg.UserError, match=r"outputs became NaN or infinite at step 1\. .*--lr"):
        dg.train(config)
    assert not (tmp_path / "results.json").exists()


def test_after_divergence_a_lower_rate_starts_anew(original, tmp_path):
    config = original.replace(out=tmp_path, checkpoint_seconds=0, log_every=1)
    with pytest.raises(dg.UserError, match="lower --lr"):
        dg.train(config.replace(lr=1e25, l2=1))
    saved = [path.name for path in tmp_path.glob("checkpoint/*")]
    (tmp_path / "detector_code.py").write_text("raise SystemExit")
    dg.load_model(dg.train(config)["run"])
    assert_same_state(tmp_path, original.out, groups=("network", "best"))
    assert [path.name for path in tmp_path.glob("earlier/diverged_1/checkpoint/*")] == saved != []
    with pytest.raises(dg.UserError, match="a different run"):
        dg.train(config.replace(lr=0.001))


def test_a_mistaken_length_is_taken_back(finished, original):
    stop_at(18, finished.replace(steps=10**6))
    with pytest.raises(dg.UserError, match="the run has taken 18; it is now 15"):
        dg.train(finished.replace(steps=15))
    assert dg.train(finished)["splits"] == dg.train(original)["splits"]
    assert_same_state(finished.out, original.out)
    assert history(finished.out) == history(original.out)


def test_lengths_that_were_finished_are_all_kept(finished, monkeypatch):
    stop_at(15, finished.replace(steps=10**6))
    longer = dg.train(finished.replace(steps=20))
    monkeypatch.delattr("dg_keras.training.loop.Loop._advance")
    assert dg.train(finished)["steps"] == 12
    assert dg.load_run(f"{finished.out}/earlier/steps_20").results["splits"] == longer["splits"]
    assert dg.train(finished.replace(steps=20))["splits"] == longer["splits"]


def test_features_that_cannot_be_predicted_are_refused(original, tmp_path):
    run = dg.load_run(original.out)
    with pytest.raises(dg.UserError, match="features hold NaN"):
        run.predict(np.full((1, 6), np.nan))
    with pytest.raises(dg.UserError, match="no image to draw on"):
        run.predict(np.zeros((1, 6)), draw=tmp_path)


def test_a_truncated_model_is_called_damaged_and_written_again(finished):
    model = dg.load_run(finished.out).path / "model.keras"
    weights = dg.load_model(finished.out).get_weights()
    model.write_bytes(model.read_bytes()[:500])
    with pytest.raises(dg.UserError, match=r"is damaged.*repeat the run's train command"):
        dg.load_model(finished.out)
    dg.train(finished)
    assert [w.tolist() for w in dg.load_model(finished.out).get_weights()] == [
        w.tolist() for w in weights
    ]
    assert not (model.parent / "earlier").exists()


def test_runs_of_one_name_in_two_studies_stay_apart_in_tensorboard(original, tmp_path):
    def group_of(folder):
        events = EventAccumulator(f"{folder}/tensorboard")
        events.Reload()
        content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        return metadata.parse_session_start_info_plugin_data(content).group_name

    dg.train(original.replace(out=tmp_path / "run", steps=1))
    assert group_of(tmp_path / "run") != group_of(original.out)


def test_seeds_of_changed_data_are_not_averaged_though_the_data_is_gone(original, tmp_path):
    dataset = dg.load_dataset(original.dataset)
    *rest, last = dataset.examples
    relabelled = replace(dataset, examples=[*rest, replace(last, label=rest[-1].label)])
    for seed, data in enumerate([dataset, dataset, relabelled]):
        dg.train(original.replace(dataset=data, seed=seed, steps=1, out=tmp_path / str(seed)))
        if seed == 1:
            assert "data" not in str(dg.report(tmp_path))
    with pytest.raises(dg.UserError, match="different data"):
        dg.report(tmp_path)


def spoil(data):
    for path in data.glob("neon/*/*.png"):
        Image.new("RGB", (48, 48)).save(path)


def test_images_replaced_during_extraction_stop_the_run_and_poison_no_cache(
    folders, backbone, tmp_path, monkeypatch
):
    data, rows = shutil.copytree(folders, tmp_path / "data"), FrozenBackbone.rows
    config = config_for(data, tmp_path / "run", backbone=backbone, freeze="all", steps=1)
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("dg_keras.pipeline.stores.SHARD_ROWS", 8)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(dg.UserError, match="data changed"):
        patch.setattr(FrozenBackbone, "rows", lambda *given: spoil(data) or rows(*given))
        dg.train(config)
    dg.train(config.replace(dataset=folders))
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "clean_cache"))
    dg.train(config.replace(dataset=folders, out=tmp_path / "clean"))
    assert_same_state(config.out, tmp_path / "clean")


def test_images_replaced_during_training_stop_the_run(folders, backbone, tmp_path, monkeypatch):
    data = shutil.copytree(folders, tmp_path / "data")
    monkeypatch.setattr(Monitor, "add", lambda *_: spoil(data))
    with pytest.raises(dg.UserError, match=r"^The data changed during the run: \S+neon\S+ was"):
        dg.train(config_for(data, tmp_path / "run", backbone=backbone, validate_every=12))


def test_predict_overwrites_no_labels_input_or_part_of_the_run(finished, boxes, tmp_path, capsys):
    photo = shutil.copy(boxes.with_name("neon0.png"), tmp_path)
    for target in (shutil.copy(boxes, tmp_path), photo, f"{finished.out}/results.json"):
        assert main(["predict", f"--run={finished.out}", f"--images={photo}", f"--out={target}"])
        assert "Choose another name" in capsys.readouterr().err
    assert (tmp_path / boxes.name).read_bytes() == boxes.read_bytes()
    assert json.loads((tmp_path / "run/results.json").read_text())["steps"] == 12
