"""A command that is repeated with a change never passes for the run that a folder holds."""

import pytest
import yaml

import dg_keras as dg
from dg_keras.runs import continuation
from dg_keras.training.plan import make_plan


@pytest.fixture
def planned(folders, tmp_path):
    return lambda **keys: make_plan(dg.Config(dataset=folders, unseen="neon", out=tmp_path, **keys))


def finish(plan, format=2):
    continuation.begin(plan.folder, plan.config, plan.recorded)
    plan.folder.results_file.write_text("{}")
    if format == 1:
        stored = yaml.safe_load(plan.folder.config_file.read_text())
        del stored["recorded"]["given"]
        plan.folder.config_file.write_text(yaml.safe_dump(stored | {"format": 1}))


def is_finished(plan):
    return continuation.is_finished(plan.folder, plan.config, plan.recorded)


def test_a_new_value_under_a_base_method_is_another_run(planned):
    finish(planned(algo="mldg_gn"))
    assert is_finished(planned(algo="mldg_gn"))
    with pytest.raises(dg.UserError, match=r"mldg_gn\.alpha was .* now 0\.3"):
        is_finished(planned(algo="mldg_gn", mldg={"alpha": 0.3}))


def test_a_named_preset_does_not_take_the_defaults_keys(planned):
    finish(plan := planned())
    with pytest.raises(dg.UserError, match="holds a different run"):
        is_finished(planned(preset="none", steps=plan.steps))


def test_a_flag_that_changes_no_result_holds_for_one_command(planned):
    finish(planned())
    finish(planned(export=False, log_pictures=True))
    config = planned().config
    assert config.export and not config.log_pictures


@pytest.mark.parametrize("keys", [{"alpha": 0.3}, {"backbone": "resnet18"}], ids=str)
def test_a_run_of_format_1_needs_its_flags_repeated(keys, planned):
    finish(planned(algo="mldg", **keys), format=1)
    assert is_finished(planned(algo="mldg", **keys))
    with pytest.raises(dg.UserError, match="holds a different run"):
        is_finished(planned(algo="mldg"))


def test_a_variant_of_format_1_keeps_what_it_took_from_mldg(planned):
    finish(planned(algo="mldg_gc", mldg={"alpha": 0.3}, alpha=0.3), format=1)
    assert is_finished(planned(algo="mldg_gc", mldg={"alpha": 0.3}))


def test_a_norm_that_would_do_nothing_is_warned_of(boxes, caplog):
    for keys in ({}, {"backbone": "resnet18", "norm": "batch"}):
        make_plan(dg.Config(dataset=boxes, unseen="neon", **keys))
    assert "norm is not used" not in caplog.text
    make_plan(dg.Config(dataset=boxes, unseen="neon", norm="batch"))
    assert "norm is not used, since dinov2_small has no BatchNorm" in caplog.text
