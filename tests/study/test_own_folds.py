"""Studies of runs that leave their own sources out in turn."""

import pytest

import dg_keras as dg
from dg_keras.study.outcome import read_outcome
from dg_keras.study.runner import seconds_left
from tests.study.fabricated import figure, plan_sweep, split_of, write_run
from tests.study.test_planning import planned

HEAD = {"unseen": "neon", "backbone": "dinov2_small", "freeze": "all", "augment": []}
CHOOSING = {"selection": "leave_one_domain_out", "seeds": 1}


def write_head(folder, run, expected, val=0.9, test=0.5):
    splits = {"val": split_of({"p": val}), "test": split_of({run.fold: test})}
    left_out = (
        {"scores": split_of({"p": expected + 0.1, "q": expected - 0.1})} if expected else None
    )
    place = {"algo": run.method, "seed": run.seed, "unseen": run.fold}
    write_run(folder / run.folder, splits, results={"left_out_sources": left_out}, **place)


def test_the_report_sets_the_expectation_beside_the_test_for_the_rows_that_have_one(tmp_path):
    for run in plan_sweep(tmp_path, ["erm", "dp"], "ab", 1):
        write_head(tmp_path, run, {"a": 0.6, "b": 0.8}[run.fold] * (run.method == "erm"))
    table = str(dg.report(tmp_path)).partition("Expected and test accuracy")[2]
    assert "erm 70.0 50.0 20.0" in " ".join(table.split()) and "dp" not in table
    assert figure(tmp_path, "erm", "b", "gap", "left_out_sources")["mean"] == "0.300000"


@pytest.mark.parametrize(
    ("selection", "trial"), [("leave_one_domain_out", 1), ("source_validation", 2)]
)
def test_a_trial_is_chosen_by_its_own_folds_only_on_request(tmp_path, selection, trial):
    for run in plan_sweep(tmp_path, ["erm"], "a", 1, trials=3, selection=selection):
        scores = [(0.5, 0.7, 0.9), (0.7, 0.6, 0.1), (0.6, 0.9, 0.5)][run.trial]
        write_head(tmp_path, run, *scores)
    assert read_outcome(tmp_path).choices["erm", "a", 0].record.planned.trial == trial


def test_heads_need_no_runs_that_hold_a_source_out():
    runs = planned({**HEAD, "leave_out_sources": "auto"}, algos="erm,dp", **CHOOSING)
    assert [(run.held_out, run.config["leave_out_sources"]) for run in runs] == [(None, True)] * 2


@pytest.mark.parametrize("other", [{"freeze": 12}, {"leave_out_sources": False}])
def test_beside_a_row_without_folds_all_are_held_out_alike_and_make_no_folds_there(other):
    runs = planned({**HEAD, "leave_out_sources": "auto"}, arm={"other": other}, **CHOOSING)
    held_out = [run for run in runs if run.held_out]
    assert [run.method for run in held_out] == ["erm"] * 3 + ["other"] * 3
    assert not any(run.config["leave_out_sources"] for run in held_out)


def test_the_time_left_follows_each_row_and_ignores_the_filling_of_caches():
    spent = [("erm", 300), ("mldg", 8), ("erm", 60), ("mldg", 8), ("erm", 2), ("erm", 2)]
    assert seconds_left(["erm", "mldg", "mldg", "new"], spent) == 2 + 8 + 8 + 2
    assert seconds_left(["erm"], spent[:1]) is None


def write_choosing(folder, candidates):
    """Each row's first seed chose its first candidate, and the others its last."""
    for run in plan_sweep(folder, candidates, "a", 3):
        own = candidates[run.method]
        settings = {"l2": own[-1] if run.seed else own[0]}
        chosen = {"settings": settings, "trials": [{}] * len(own)}
        place = {"algo": run.method, "seed": run.seed, "unseen": run.fold, "choose": {"l2": own}}
        splits = {"val": split_of({"p": 0.9}), "test": split_of({"a": 0.5 + run.seed / 100})}
        write_run(folder / run.folder, splits, results={"chosen": chosen}, **place, **settings)
    return " ".join(str(dg.report(folder)).split())


def test_runs_that_chose_differently_are_one_row_and_their_choices_are_counted(tmp_path):
    text = write_choosing(tmp_path, {"erm": [0.1, 0.2], "dp": [0.1, 0.2]})
    assert "chose its l2 in 2 tries" in text and "Every row had the same search" in text
    assert "Warning" not in text
    assert figure(tmp_path, "erm", "a")["mean"] == "0.510000"
    assert "| l2 | 0.2 | 2 of 3 | 2 of 3 |" in " ".join(
        (tmp_path / "report.md").read_text().split()
    )


def test_unequal_searches_are_a_warning(tmp_path):
    text = write_choosing(tmp_path, {"erm": [0.1, 0.2], "dp": [0.1, 0.3]})
    assert "dp did not have the same search as erm" in text
