"""A threshold that the user gives is fixed, even if it equals the default."""

import pytest
import yaml

import dg_keras as dg
from dg_keras.runs import continuation
from dg_keras.training.plan import make_plan
from dg_keras.training.request import changed_defaults
from dg_keras.training.selection import choose_threshold
from tests.training.samples import detection_config


def config_with(out, **keys):
    return detection_config("shapes_boxes", out, unseen="none", **keys)


def begin(config, format):
    """Leave a begun run, and return its folder."""
    plan = make_plan(config)
    plan.folder.write_config(plan.config, plan.recorded)
    plan.folder.checkpoints.mkdir()
    (plan.folder.checkpoints / "step_000000001.npz").touch()
    if format == 1:  # It chose the threshold, whatever was given, and did not list what was.
        stored = yaml.safe_load(plan.folder.config_file.read_text())
        del stored["recorded"]["given"]
        older = stored | {"format": 1, "choose_threshold": True}
        plan.folder.config_file.write_text(yaml.safe_dump(older))
    return plan.folder


@pytest.mark.parametrize("keys", [{"score_threshold": 0.5}, {"fcos.score_threshold": "0.5"}])
def test_a_given_default_is_fixed(tmp_path, keys):
    config = make_plan(config_with(tmp_path, **keys)).config
    predictor = type("Predictor", (), {"threshold": 0.5})
    counting, _ = choose_threshold(predictor, config, [], [], lambda examples: {})
    assert counting == {"counting": {"threshold": 0.5, "source": "given"}}


@pytest.mark.parametrize("format", [1, 2])
def test_a_begun_run_goes_on_as_it_began(tmp_path, format):
    config = config_with(tmp_path, score_threshold=0.5)
    folder = begin(config, format)
    plan = make_plan(config)
    assert plan.config.choose_threshold is (format == 1)
    assert not continuation.changes(folder.read_config(), (plan.config, plan.recorded))
    for_the_sweep = changed_defaults(config, plan.task, folder)
    assert for_the_sweep.get("choose_threshold", False) is (format == 1)


def test_a_complete_config_still_chooses(tmp_path):
    folder = begin(config_with(tmp_path / "run"), 2)
    copied = yaml.safe_load(folder.config_file.read_text())
    del copied["recorded"]
    (tmp_path / "copy.yaml").write_text(yaml.safe_dump(copied))
    for file in (folder.config_file, tmp_path / "copy.yaml"):
        config = dg.Config(preset=file, out=tmp_path / "new")
        assert make_plan(config).config.choose_threshold
        assert not make_plan(config.replace(score_threshold=0.5)).config.choose_threshold


def test_fixing_it_midway_asks_for_another_run(tmp_path):
    folder = begin(config_with(tmp_path), 2)
    plan = make_plan(config_with(tmp_path, score_threshold=0.5))
    with pytest.raises(dg.UserError, match="choose_threshold was"):
        continuation.is_finished(folder, plan.config, plan.recorded)
