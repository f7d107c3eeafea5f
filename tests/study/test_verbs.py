"""`dg.sweep` and `dg.report`."""

import inspect
import logging
import random
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study import runner
from tests.study.fabricated import csv_rows, write_sweep
from tests.training.samples import write_features


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    data = write_features(tmp_path_factory.mktemp("features"))
    return {"dataset": data, "preset": "shapes", "batch_size": 9, "steps": 3, "unseen": "sketch"}


def flags_of(config):
    return [f"--{key.replace('preset', 'config')}={value}" for key, value in config.items()]


def test_the_verbs_are_plain_functions():
    assert all(map(inspect.isfunction, (dg.sweep, dg.report, dg.combine, dg.check)))


def test_a_report_gives_its_figures_as_data_and_shows_in_a_notebook(tmp_path):
    write_sweep(tmp_path, {"erm": {"<a>": [0.5, 0.7]}, "dp": {"<a>": [0.6, "failed"]}})
    found = dg.report(tmp_path)
    assert [list(figure) for figure in found.figures] == [list(row) for row in csv_rows(tmp_path)]
    assert found.figures[0]["by_seed"] == {0: 0.5, 1: 0.7}
    assert found.figures[0]["mean"] == pytest.approx(0.6)
    assert found.failures == {"run3": "The loss became NaN at step 3."}
    assert "60.0 ± 127.1" in repr(found)
    page = found._repr_html_()
    assert "<table" in page and "&lt;a&gt;" in page and "<style" not in page


def test_a_study_of_arms_is_the_commands_and_leaves_its_caller_alone(config, tmp_path, caplog):
    def callers_state():
        handlers = [*logging.getLogger("dg_keras").handlers, *logging.root.handlers]
        return (
            *(random.getstate(), np.random.get_state()[1].tolist()),
            *(keras.config.dtype_policy().name, keras.saving.get_custom_objects().get("mine")),
            keras.backend.get_uid("mine") > 1,
            [(handler, list(handler.filters)) for handler in handlers],
        )

    keras.backend.get_uid("mine")
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        before = callers_state()
        with caplog.at_level(logging.INFO, "dg_keras"):
            arms = {"algos": ["coral"], "arm": {"fast": {"lr": 0.5}}, "baseline": "fast"}
            found = dg.sweep(config, seeds=1, **arms, out=tmp_path / "python")
        assert callers_state() == before
    finally:
        keras.config.set_dtype_policy("float32")
    assert caplog.text.count("coral needs features") == 1
    assert RunFolder(tmp_path / "python/fast-sketch-0").read_config()[0].lr == 0.5
    (difference,) = [figure for figure in found.figures if figure["quantity"] == "difference"]
    assert (difference["method"], difference["baseline"]) == ("coral", "fast")
    assert "hidden (128 against none)" in found.notes[-1] and len(found.notes) == 2

    arms = ["--algos=coral", "--arm=fast={lr: 0.5}", "--baseline=fast", "--seeds=1"]
    assert main(["sweep", *flags_of(config), *arms, f"--out={tmp_path}/shell"]) == 0
    assert dg.report(tmp_path / "shell").figures == found.figures


def test_a_sweep_takes_a_class_and_a_data_set_in_memory(config, tmp_path, monkeypatch):
    class Halved(dg.ERM):
        def objective(self, batch):
            return super().objective(batch) / 2

    monkeypatch.chdir(tmp_path)
    dataset = dg.load_dataset(config["dataset"])
    found = dg.sweep(config | {"dataset": dataset}, algos=[Halved], seeds=2)
    assert (found.failures, found.folder) == ({}, Path("runs", f"{dataset.name}-sweep"))
    assert [(f["method"], f["seeds"]) for f in found.figures[:1]] == [("Halved", 2)]
    assert len(found.notes) == 1
    assert "Confusion matrices" in (found.folder / "report.html").read_text()
    assert dg.report(found.folder).figures == found.figures


def test_each_run_is_planned_once(config, tmp_path, monkeypatch):
    planned, make_plan = [], runner.make_plan

    def counting(given, *others, **keys):
        planned.append(Path(given.out).name)
        return make_plan(given, *others, **keys)

    monkeypatch.setattr(runner, "make_plan", counting)
    assert not dg.sweep(config, seeds=2, out=tmp_path).failures
    assert planned == ["erm-sketch-0", "erm-sketch-1"]


def test_a_run_in_use_is_put_off_and_waited_for(config, tmp_path, monkeypatch):
    """Its owner dies without finishing it."""
    lock, finished = RunFolder(tmp_path / "erm-sketch-0").locked(), []
    lock.__enter__()

    def wait(_):
        finished.extend(path.parent.name for path in tmp_path.glob("*/results.json"))
        lock.__exit__(None, None, None)

    clock = type("Clock", (), {"sleep": wait, "monotonic": runner.time.monotonic})
    monkeypatch.setattr(runner, "time", clock)
    found = dg.sweep(config, seeds=2, out=tmp_path)
    assert finished == ["erm-sketch-1"]
    assert not found.failures and found.notes[0].startswith("2 of 2 runs finished.")


@pytest.mark.slow
def test_two_equal_sweeps_at_once_both_end_well_with_the_whole_table(config, tmp_path):
    program = Path(sys.executable).with_name("dg-keras")
    command = [program, "sweep", *flags_of(config), "--algos=erm,dp", f"--out={tmp_path}"]
    sweeps = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    first, second = (sweep.communicate()[0] for sweep in sweeps)
    assert [sweep.returncode for sweep in sweeps] == [0, 0]
    assert first == second and "6 of 6 runs finished." in first


def test_a_sweep_whose_report_would_replace_labels_does_not_start(config, tmp_path):
    (tmp_path / "report.csv").write_text("image_name,domain,label\n1.png,a,dog\n")
    with pytest.raises(dg.UserError, match="no record of writing"):
        dg.sweep(config, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.csv"]
