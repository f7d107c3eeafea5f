"""What the code of the second release, 0c16c73, stored must work in today's."""

import json
from pathlib import Path

import pytest

import dg_keras as dg
from dg_keras.cli import main
from tests.released import make_second_runs, stand_ins
from tests.released.make_second_runs import (
    ASSESS,
    DERIVING,
    STEPS,
    TRAINING,
    derive_command,
    predict_command,
    sweep_command,
    train_command,
)
from tests.released.making import copy_into, made_by
from tests.released.run_files import (
    assert_extended,
    assert_same_answers,
    assert_same_ending,
    assert_same_report,
    assert_same_scores,
    assert_went_on,
    forget_last_step,
    results,
    rows,
    times_of,
)

slow = pytest.mark.slow
KINDS = (*TRAINING, *DERIVING)
SOUND = [kind for kind in TRAINING if kind != "unsound"]


@pytest.fixture
def released(request, tmp_path_factory):
    """A quick test does not wait for the runs that it has no use for."""
    only = () if request.node.get_closest_marker("slow") else ("--detector_only",)
    return made_by("0c16c73", make_second_runs, *only, tmp_path_factory=tmp_path_factory)


@pytest.fixture(autouse=True)
def tiny_backbones():
    with stand_ins.installed():
        yield


def trusting(kind, command):
    """That release kept no record of who trained a run."""
    return [*command, "--trust_code"] if kind == "own_detector" else command


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "detector" else slow) for kind in SOUND]
)
def test_it_takes_its_last_step_again_to_the_same_weights(kind, work_on, released):
    run = work_on(kind) / "run"
    forget_last_step(run)
    assert main(train_command(kind)) == 0
    assert_went_on(run, released / run, STEPS - 1)
    assert_same_ending(run, released / run)


@slow
def test_a_run_of_the_last_code_of_format_1_goes_on(tmp_path_factory, tmp_path, monkeypatch):
    """It has keys and files that both releases lack."""
    made = made_by(
        "30edf05", make_second_runs, "--detector_only", tmp_path_factory=tmp_path_factory
    )
    copy_into(tmp_path, made, ["detector"])
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    run = Path("detector/run")
    assert_same_scores(dg.load_run(run).evaluate("data/boxes/boxes.csv")["splits"], run)
    forget_last_step(run)
    assert main(train_command("detector")) == 0
    assert_went_on(run, made / run, STEPS - 1)
    assert_same_ending(run, made / run)


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_predicts_the_same(kind, work_on, released):
    before = times_of(folder := work_on(kind))
    assert main(trusting(kind, predict_command(kind, "today"))) == 0
    assert times_of(folder) == before
    assert_same_answers("today", released / "expected" / kind)


@slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "unsound"])
def test_it_evaluates_to_its_stored_results(kind, work_on, capsys):
    run = work_on(kind) / "run"
    before = times_of(run)
    assert main(trusting(kind, ["evaluate", f"--run={run}", "--json"])) == 0
    assert times_of(run) == before
    assert_same_scores(json.loads(capsys.readouterr().out)["splits"], run)


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_exports_a_file_that_agrees_with_it(kind, work_on):
    run = work_on(kind) / "run"
    for format in ("saved_model", "onnx"):
        assert main(trusting(kind, ["export", f"--run={run}", f"--format={format}"])) == 0
    assert (run / "saved_model/saved_model.pb").stat().st_size
    assert json.loads((run / "model.onnx.json").read_text())["checked"]


@slow
@pytest.mark.parametrize("kind", SOUND)
def test_it_extends_from_its_own_config_file(kind, work_on, released):
    run, steps = work_on(kind) / "run", STEPS + 1
    command = ["train", f"--config={run}/config.yaml", f"--out={run}", f"--steps={steps}"]
    assert main(trusting(kind, command)) == 0
    assert_extended(run, released / run, steps)
    for old in (released / run).glob("model.onnx*"):
        assert (run / f"earlier/steps_{STEPS}" / old.name).read_bytes() == old.read_bytes()
    assert not list(run.glob("*.onnx*"))


@slow
def test_it_comes_back_from_earlier_with_no_step_taken(work_on, released):
    run = work_on("best") / "run"
    assert main(train_command("best", STEPS + 1)) == 0
    kept = run / f"earlier/steps_{STEPS}"
    assert_same_scores(dg.load_run(kept).evaluate("data/colours")["splits"], released / run)
    assert main(train_command("best")) == 0
    assert_went_on(run, released / run, STEPS)
    assert_same_ending(run, released / run)


@slow
def test_its_own_detector_runs_once_its_train_command_has_been_repeated(work_on, capsys):
    work_on("own_detector")
    predict = predict_command("own_detector", "today")
    assert main(predict) == 2 and "--trust_code" in capsys.readouterr().err
    assert main(train_command("own_detector")) == 0
    assert "has already finished" in capsys.readouterr().err
    assert main(predict) == 0


@slow
def test_data_that_is_now_refused_is_not_trained_on_further(work_on, released):
    run = work_on("unsound") / "run"
    assert main(train_command("unsound", STEPS + 1)) == 2
    assert results(run) == results(released / run)


@slow
@pytest.mark.parametrize("kind", DERIVING)
def test_repeating_an_adaptation_or_a_combination_gives_its_results(kind, work_on, released):
    run = work_on(kind, "sweep", "best", "detector", "site") / "run"
    assert main(derive_command(kind)) == 0
    assert results(run) == results(released / run)


@slow
def test_a_sweep_resumes_its_unfinished_run_and_leaves_the_others(work_on, released):
    *finished, unfinished = sorted(work_on("sweep").glob("*-sketch-?"))
    forget_last_step(unfinished)
    assert main(sweep_command()) == 0
    assert len(finished) == 3 and all(results(run) == results(released / run) for run in finished)
    assert_went_on(unfinished, released / unfinished, STEPS - 1)
    assert_same_ending(unfinished, released / unfinished)
    assert_same_report(Path("sweep"), released / "sweep")


@slow
def test_a_sweep_extends(work_on, released):
    sweep, steps = work_on("sweep"), STEPS + 1
    assert main(sweep_command(steps)) == 0
    for run in sweep.glob("*-sketch-?"):
        assert_extended(run, released / run, steps)
    assert [results(run)["steps"] for run in sweep.glob("combined/*")] == [steps] * 2


@slow
@pytest.mark.parametrize("name", [*KINDS, "sweep"])
def test_it_reports_the_same_scores(name, work_on, released):
    folder = work_on(name)
    assert main(["report", name]) == 0
    assert_same_report(folder, released / folder)


@slow
@pytest.mark.parametrize(
    ("sheet", "out"), [("site/to_check.csv", "site"), ("data/emailed.csv", "today")]
)
def test_a_filled_in_sheet_gives_the_same_total(sheet, out, work_on, released):
    work_on("detector", "site")
    assert main([*ASSESS, f"--checked={sheet}", f"--out={out}"]) == 0
    (today,), (then,) = rows(Path(out, "estimates.csv")), rows(released / "site/estimates.csv")
    assert then["estimate"] != then["predicted"]
    for column in ("basis", "images", "checked", "predicted", "estimate"):
        assert today[column] == then[column]
    assert Path(sheet).read_bytes() == (released / sheet).read_bytes()


@slow
def test_a_filled_in_sheet_adapts(work_on, released):
    work_on("detector", "site")
    assert main(derive_command("adapted_detector")) == 0
    assert results(Path("adapted_detector/run"))["adaptation"]["labelled"] == 20
