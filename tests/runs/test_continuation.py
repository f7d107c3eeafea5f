"""Changing a run's length loses nothing, wherever it is killed."""

import itertools
from pathlib import Path

import pytest

from dg_keras.config.keys import Config
from dg_keras.errors import UserError
from dg_keras.runs import continuation
from dg_keras.runs.continuation import changes
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import RunFolder

RECORDED = Recorded(
    dataset="d",
    task="classification",
    inputs="features",
    classes=[],
    source_domains=[],
    data_fingerprint="",
    checksums={},
)


def train(folder, steps):
    """As a job does, with empty files for its work. Gives the steps that it had to take."""
    wanted = (folder, Config(steps=steps), RECORDED)
    if continuation.is_finished(*wanted):
        return 0
    continuation.choose_checkpoint(*wanted)
    taken = steps - folder.last_step
    continuation.begin(*wanted)
    folder.checkpoints.mkdir(exist_ok=True)
    (folder.checkpoints / f"step_{steps:09}.npz").touch()
    folder.write_results({"steps": steps})
    return taken


def is_killed(folder, steps, survived):
    """After that many renames and removals."""
    calls = itertools.count()

    def dying(operation):
        return lambda *a, **k: operation(*a, **k) if next(calls) < survived else 1 / 0

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, dying(getattr(Path, name)))
        try:
            train(folder, steps)
        except ZeroDivisionError:
            return True
    return False


@pytest.mark.parametrize("lengths", [(12, 20), (20, 12)])
def test_each_finished_length_comes_back_after_a_kill(lengths, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    for survived in itertools.count():
        folder = RunFolder(tmp_path / str(survived))
        assert [train(folder, steps) for steps in (12, 20, 12)] == [12, 8, 0]
        if not is_killed(folder, 20, survived):
            break
        assert [train(folder, steps) for steps in lengths] == [0, 0]
        assert folder.at_length(lengths[0]).read_results()["steps"] == lengths[0]
    assert survived > 3


def test_a_set_aside_run_keeps_its_copy_of_a_backbones_folder(tmp_path):
    folder = RunFolder(tmp_path)
    train(folder, 10)
    folder.hub_backbone.mkdir()
    (folder.hub_backbone / "config.json").write_text("{}")
    train(folder, 20)
    assert (folder.at_length(10).own_backbone / "config.json").read_text() == "{}"


def test_exports_move_with_the_results_and_stay_there(tmp_path):
    folder, own = RunFolder(tmp_path), "saved_model/assets.extra/warm_up"
    stale = ["model.onnx", "model.int8.tflite", "heads.onnx", "heads.onnx.json", own]
    stale += ["served/assets.extra/classes.json"]
    train(folder, 10)
    for name in (*stale, "pretrained.onnx", "deploy/model.onnx"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    for steps in (20, 10, 20):
        train(folder, steps)
        assert not any((tmp_path / name).exists() for name in stale)
        assert [(folder.at_length(10).path / name).read_text() for name in stale] == stale
    assert (tmp_path / "pretrained.onnx").exists() and (tmp_path / "deploy/model.onnx").exists()


def test_edited_predictions_outlive_a_return_to_their_length(tmp_path):
    folder = RunFolder(tmp_path)
    folder.predictions.mkdir()
    folder.write_config(Config(steps=10), RECORDED)
    for steps, text in ((10, "edited"), (20, "later"), (10, "as scored"), (20, "later")):
        train(folder, steps)
        (folder.predictions / "test.csv").write_text(text)
        (folder.predictions / "val.csv").write_text(str(steps))
    kept = {path.name: path.read_text() for path in folder.at_length(10).predictions.iterdir()}
    assert kept == {"test.csv": "as scored", "test.kept-1.csv": "edited", "val.csv": "10"}


def test_a_run_is_not_trained_into_a_sweeps_folder(tmp_path):
    (tmp_path / "sweep.json").write_text("{}")
    with pytest.raises(UserError, match="holds a sweep"):
        train(RunFolder(tmp_path), 10)


@pytest.mark.parametrize(("split_rule", "is_blamed"), [(1, True), (2, False)])
def test_only_for_an_older_run_may_the_version_have_changed_the_data(split_rule, is_blamed):
    config = Config(split_rule=split_rule)
    before = RECORDED.model_copy(update={"data_fingerprint": "a", "source_domains": ["gone"]})
    said = " ".join(changes((config, before), (config, RECORDED)))
    assert "the data has changed" in said
    assert ("this version repairs" in said) == is_blamed


def test_a_model_that_is_all_that_is_left_of_a_run_is_not_trained_over(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_config(Config(steps=10, seed=1), RECORDED)
    folder.model.write_text("weights")
    with pytest.raises(UserError, match="seed was 1"):
        train(folder, 10)
