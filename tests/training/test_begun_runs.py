"""A command that is repeated with a change never passes for the run that a folder holds.

The same command always does, whatever has become of the presets.
"""

from dataclasses import replace

import pytest
import yaml

import dg_keras as dg
from dg_keras.config import presets
from dg_keras.config.keys import merged
from dg_keras.data.readers import columns
from dg_keras.runs import continuation
from dg_keras.runs.run_data import LoadedData
from dg_keras.study.planner import plan_sweep
from dg_keras.study.runner import Runner
from dg_keras.training.plan import make_plan
from tests.training import samples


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


def test_only_a_begun_run_goes_on_between_two_columns(folders, tmp_path, monkeypatch):
    images = sorted(folders.rglob("*.png"))
    rows = [f"{image},{image.parts[-3]},{image.parts[-2]},{image.stem}\n" for image in images]
    table, other = tmp_path / "labels.csv", tmp_path / "other.csv"
    table.write_text("".join(["file,domain,label,species\n", *rows]))
    other.write_text("".join(["file,domain,label,species\n", *rows[1:]]))
    config = samples.config_for(table, tmp_path / "run", steps=1)
    with pytest.raises(dg.UserError, match="both 'label' and 'species'"):
        make_plan(config)
    with monkeypatch.context() as patch:
        doubt = columns.in_doubt
        patch.setattr(columns, "in_doubt", lambda *x: replace(doubt(*x), severity="warning"))
        trained = dg.train(config)
    assert is_finished(make_plan(config))
    run = dg.load_run(tmp_path / "run")
    assert run.evaluate()["splits"]["test"]["mean"] == trained["splits"]["test"]["mean"]
    with pytest.raises(dg.UserError, match="both 'label' and 'species'"):
        run.evaluate(other)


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


@pytest.fixture
def change_presets(monkeypatch):
    """Upgrade to a release whose presets differ in their values, their keys and their cases."""
    changes = {"lr": 0.123, "steps": None, "epochs": 3, "min_steps": 7, "label_smoothing": 0.1}
    changes |= {"image_size": 96, "fcos": {"centre_radius": 9}, "when": {"algo": {"dp": {"l2": 1}}}}
    built_in = presets._built_in
    return lambda: monkeypatch.setattr(
        presets, "_built_in", lambda name: merged(built_in(name), changes)
    )


@pytest.mark.parametrize("preset", [None, "dp_study", "mine.yaml"])
def test_a_run_keeps_its_presets(preset, boxes, tmp_path, change_presets, monkeypatch):
    def plan(**keys):
        given = dg.Config(dataset=boxes, unseen="neon", preset=preset, out="run")
        return make_plan(given.replace(**keys))

    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("{preset: detection, batch_size: 2}")
    finish(begun := plan())
    change_presets()
    assert plan(out="new").config.lr == 0.123
    assert (plan().config, plan().recorded) == (begun.config, begun.recorded)
    finish(plan())  # It is written again as it was read.
    assert is_finished(plan()) and not is_finished(plan(steps=begun.steps + 1))
    for other in ({"preset": "shapes_boxes"}, {"lr": 0.123}, {"tile": True}):
        with pytest.raises(dg.UserError, match="holds a different run"):
            is_finished(plan(**other))


@pytest.mark.parametrize("flag", [{"map_bits": 4}, {"image_size": 160}, {"l2": 0.5}], ids=str)
def test_a_flag_that_is_dropped_from_a_named_preset_is_missed(flag, boxes, tmp_path):
    given = dg.Config(dataset=boxes, unseen="neon", preset="detection_frozen", out=tmp_path)
    finish(make_plan(given.replace(**flag)))
    with pytest.raises(dg.UserError, match=f"{min(flag)} was"):
        is_finished(make_plan(given))


def test_the_rest_of_a_sweep_is_as_it_was_planned(boxes, tmp_path, change_presets):
    def configs(out):
        given = dg.Config(dataset=boxes, unseen="neon", out=out)
        plan = plan_sweep(given, {"algos": "erm,dp", "seeds": 1, "trials": 2}, loaded)
        return list(map(Runner(plan, out, loaded).plan_of, plan.runs))

    loaded = LoadedData()
    before = configs(tmp_path)
    finish(before[0])
    change_presets()
    after = configs(tmp_path)
    assert [plan.config for plan in after] == [plan.config for plan in before]
    assert "image_size" in after[-1].recorded.automatic  # So each fold settles its own.
    assert configs(tmp_path / "new")[0].config.lr == 0.123


def test_code_in_someone_elses_record_of_presets_is_not_run(planned):
    finish(plan := planned())
    stored = {"classification": {"preset": "none", "augment": ["theirs.py:augment"]}}
    plan.folder.write_config(plan.config, plan.recorded.model_copy(update={"presets": stored}))
    with pytest.raises(dg.UserError, match="--trust_code"):
        planned()
