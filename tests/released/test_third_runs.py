"""What the code of c1d5ffc stored must work in today's, whose presets are others."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.config import presets
from dg_keras.data.io.yaml_files import parse
from dg_keras.runs import migrate
from dg_keras.runs.run_folder import RunFolder
from tests.released import make_third_runs, stand_ins
from tests.released.make_third_runs import TRAINING, sweep_command, train_command
from tests.released.making import ROOT, made_by
from tests.released.run_files import (
    assert_same_answers,
    assert_same_ending,
    assert_same_report,
    final_state,
    forget_last_step,
    results,
)

slow = pytest.mark.slow
RELEASE = "c1d5ffc"
DATA = {"dataset": "data/boxes/boxes.csv", "unseen": "sketch", "export": False, "devices": 1}


@pytest.fixture
def released(tmp_path_factory):
    with stand_ins.installed():
        yield made_by(RELEASE, make_third_runs, tmp_path_factory=tmp_path_factory)


def assert_same_bits(run, expected):
    np.testing.assert_equal(final_state(run), final_state(expected))
    assert_same_ending(run, expected)


def test_a_run_that_records_no_presets_gets_those_of_its_time():
    """If this fails, copy the preset as it was into dg_keras/runs/earlier_presets.yaml."""

    def git(*words):
        done = subprocess.run(["git", "-C", ROOT, *words], capture_output=True, check=False)
        return done.stdout.decode() or pytest.skip(f"this clone lacks {RELEASE}")

    stored = migrate.presets(SimpleNamespace(presets=None))
    for file in git("ls-tree", "--name-only", f"{RELEASE}:configs").split():
        name, then = Path(file).stem, parse(git("show", f"{RELEASE}:configs/{file}"), file)
        assert presets.read_presets(name, stored)[name] == then


@slow
@pytest.mark.parametrize("kind", TRAINING)
def test_it_takes_its_last_step_again_to_the_same_bits(kind, work_on, released, capsys):
    run = work_on(kind) / "run"
    shutil.rmtree("cache")
    forget_last_step(run)
    step = RunFolder(run).last_step
    assert main(train_command(kind)) == 0
    assert f"Resuming from step {step} " in capsys.readouterr().err
    assert_same_bits(run, released / run)
    assert main(train_command(kind)) == 0  # From the config that today's code wrote.
    assert main([*train_command(kind), "--config=dp_study"]) == 2


@slow
def test_the_rest_of_a_sweep_trains_to_the_same_bits(work_on, released):
    *_, last = sorted(work_on("sweep").glob("erm-sketch-?"))
    shutil.rmtree(last)
    assert main(sweep_command()) == 0
    assert_same_bits(last, released / last)
    assert_same_report(Path("sweep"), released / "sweep")


@slow
def test_it_predicts_the_same(work_on, released):
    work_on("default")
    predict = ["predict", "--run=default/run", "--images=data/site", "--threshold=0.01"]
    assert main([*predict, "--scale=off", "--out=today/found.csv"]) == 0
    assert_same_answers("today", released / "expected")


@slow
def test_its_config_makes_the_same_run_anew(work_on, released):
    run = work_on("sweep") / "erm-sketch-0"
    assert main(["train", f"--config={run}/config.yaml", "--out=again"]) == 0
    assert_same_bits(Path("again"), released / run)


@slow
@pytest.mark.parametrize(("key", "file"), [("init_from", ""), ("detector_weights", "model.keras")])
def test_its_model_learns_further_on_its_own_taps(key, file, work_on):
    start = work_on("default") / "run" / file
    dg.train({**DATA, key: start, "image_size": 128, "steps": 1, "out": "further"})
    assert dg.load_run("further").config.tapped_blocks == ()


@slow
def test_it_is_pooled_with_its_like_but_not_with_todays_recipe(work_on, capsys):
    work_on("sweep", "default", "named")
    assert main(["combine", "default/run", "named/run", "--how=average", "--out=mean"]) == 0
    assert results(Path("mean"))["splits"]["test"]
    shutil.copytree("sweep/erm-sketch-1", "mixed/old")
    dg.train({**DATA, "image_size": 128, "steps": 3, "tapped_blocks": [1], "out": "mixed/new"})
    capsys.readouterr()
    assert main(["combine", "default/run", "mixed/new", "--how=average", "--out=other"]) == 2
    assert "tapped_blocks" in capsys.readouterr().err
    assert main(["report", "mixed"]) == 0
    assert "erm (flip) differs from erm (" in capsys.readouterr().out
