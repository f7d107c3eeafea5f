"""Runs made by the code of the first release, cc917d8, must work in today's."""

import json
from pathlib import Path

import pytest

from dg_keras.cli import main
from tests.released import make_first_runs
from tests.released.make_first_runs import (
    RUNS,
    STEPS,
    predict_command,
    sweep_command,
    train_command,
)
from tests.released.making import made_by
from tests.released.run_files import (
    assert_extended,
    assert_same_answers,
    assert_same_ending,
    assert_same_report,
    assert_same_scores,
    assert_same_table,
    assert_went_on,
    checkpoint,
    forget_last_step,
    results,
    rows,
    times_of,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return made_by("cc917d8", make_first_runs, tmp_path_factory=tmp_path_factory)


DETECTORS = [kind for kind in RUNS if "detector" in RUNS[kind]]
"""That release capped their counts at `max_detections`, which every image here reaches."""


@pytest.mark.parametrize("kind", [kind for kind in RUNS if kind not in DETECTORS])
def test_a_classifier_predicts_the_same(kind, work_on, released):
    before = times_of(folder := work_on(kind))
    assert main(predict_command(kind, "today")) == 0
    assert times_of(folder) == before
    assert_same_answers("today", released / "expected" / kind)


@pytest.mark.parametrize("kind", DETECTORS)
def test_a_detector_predicts_the_same_where_its_cap_hides_nothing(kind, work_on, released):
    work_on(kind)
    assert main([*predict_command(kind, "today"), "--threshold=1"]) == 0
    expected = released / "expected" / kind / "found.csv"
    assert any(row["score"] for row in rows(expected))
    assert_same_table(Path("today/found.csv"), expected)


@pytest.mark.parametrize("kind", RUNS)
def test_it_evaluates_to_its_stored_results(kind, work_on, capsys):
    run = work_on(kind) / "run"
    before = times_of(run)
    assert main(["evaluate", f"--run={run}", "--json"]) == 0
    assert times_of(run) == before
    assert_same_scores(json.loads(capsys.readouterr().out)["splits"], run, kind in DETECTORS)


@pytest.mark.parametrize("kind", [kind for kind in RUNS if kind != "uninterrupted"])
def test_it_takes_its_last_step_again_to_the_same_weights(kind, work_on, released):
    run = work_on(kind) / "run"
    forget_last_step(run)
    assert main(train_command(kind)) == 0
    assert_went_on(run, released / run, STEPS - 1)
    assert_same_ending(run, released / run, kind in DETECTORS)


def test_a_run_stopped_halfway_ends_as_if_it_had_not_been(work_on, released):
    run = work_on("halfway") / "run"
    assert max(run.glob("checkpoint/*.npz")) == checkpoint(run, STEPS // 2)
    assert main(train_command("uninterrupted", out="halfway")) == 0
    assert_went_on(run, released / run, STEPS // 2)
    assert_same_ending(run, released / "uninterrupted/run")


@pytest.mark.parametrize("kind", RUNS)
def test_it_extends_from_its_own_config_file(kind, work_on, released):
    run = work_on(kind) / "run"
    command = ["train", f"--config={run}/config.yaml", f"--out={run}", f"--steps={STEPS + 1}"]
    assert main(command) == 0
    assert_extended(run, released / run, STEPS + 1)


def runs_of(sweep):
    runs = sorted(path.parent for path in sweep.rglob("config.yaml"))
    assert len(runs) == 4
    return runs


def test_a_sweep_resumes_its_unfinished_run_and_leaves_the_others(work_on, released):
    *finished, unfinished = runs_of(work_on("sweep"))
    forget_last_step(unfinished)
    assert main(sweep_command()) == 0
    assert runs_of(Path("sweep")) == [*finished, unfinished]
    assert all(results(run) == results(released / run) for run in finished)
    assert_went_on(unfinished, released / unfinished, STEPS - 1)
    assert_same_ending(unfinished, released / unfinished)


def test_a_sweep_extends(work_on, released):
    runs = runs_of(work_on("sweep"))
    assert main(sweep_command(STEPS + 1)) == 0
    for run in runs:
        assert_extended(run, released / run, STEPS + 1)


@pytest.mark.parametrize("name", [*RUNS, "sweep"])
def test_it_reports_the_same_scores(name, work_on, released):
    folder = work_on(name)
    assert main(["report", name, "--out=today"]) == 0
    assert_same_report(Path("today"), released / folder)
