"""Choosing among a sweep's rows by leaving source domains out."""

import csv

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.study.outcome import read_outcome
from tests.study.fabricated import plan_sweep, split_of, write_run
from tests.training import samples

LEFT_OUT = {
    "a": {"erm": {"p": 0.9, "q": 0.1}, "big": {"p": 0.6, "q": 0.6}},
    "b": {"erm": {"p": 0.5, "q": 0.7}, "big": {"p": 0.7, "q": 0.5}},
}
CHOOSING = {"selection": "leave_one_domain_out"}


def sweep_of(folder, tests, skipped=lambda run: False, trials=1, chooses_row=True):
    """`big` wins fold a, and b is a tie. A later trial of `big` wins both."""
    plan = {"held_out": "pq", "trials": trials, "chooses_row": chooses_row, **CHOOSING}
    for run in plan_sweep(folder, tests, "ab", 2, **plan):
        left_out = LEFT_OUT[run.fold][run.method].get(run.held_out, run.method == "erm")
        val = split_of({"p": left_out + 0.1 * run.trial * (run.method == "big")})
        test = split_of({run.fold: tests[run.method] - 0.05 * bool(run.held_out)})
        own = {"seed": run.seed, "unseen": run.fold, "dropout": 0.5 * (run.method == "big")}
        if not skipped(run):
            write_run(folder / run.folder, {"val": val, "test": test}, **own)
    return folder


def test_each_fold_takes_the_row_that_did_best_on_its_sources_whatever_the_test_says(tmp_path):
    for attempt, (erm, big) in enumerate([(0.9, 0.2), (0.3, 0.8)]):
        outcome = read_outcome(sweep_of(tmp_path / str(attempt), {"erm": erm, "big": big}))
        means = [outcome.score("chosen", fold).by_seed[1] for fold in ("a", "b", None)]
        np.testing.assert_allclose(means, [big, erm, (big + erm) / 2])
        assert outcome.difference("chosen", None).by_seed[0] == pytest.approx((big - erm) / 2)


@pytest.mark.parametrize(
    ("trials", "line"), [(1, "| a | big: 60.0 | big: 60.0 |"), (2, "| b | big, trial 1: 70.0 |")]
)
def test_the_report_names_each_choice_and_counts_each_run_once(tmp_path, trials, line):
    found = dg.report(sweep_of(tmp_path, {"erm": 0.5, "big": 0.6}, trials=trials))
    assert line in (tmp_path / "report.md").read_text()
    assert found.notes[0].startswith(f"{24 * trials} of {24 * trials} runs finished.")
    assert not [note for note in found.notes if note.startswith(("Warning", "chosen"))]


def test_nothing_is_chosen_while_a_rival_is_unfinished_but_shards_join(tmp_path):
    def late(run):
        return (run.method, run.fold, run.held_out) == ("erm", "a", "q")

    first = sweep_of(tmp_path / "1", {"erm": 0.5, "big": 0.6}, late)
    second = sweep_of(tmp_path / "2", {"erm": 0.5, "big": 0.6}, lambda run: not late(run))
    assert read_outcome(first).choices["chosen", "a", 0].problem == "missing"
    whole = read_outcome(first, second)
    assert whole.methods == ["erm", "big", "chosen"]
    assert whole.score("chosen", "a").by_seed == {0: 0.6, 1: 0.6}


def test_a_stored_search_keeps_its_rows(tmp_path):
    sweep_of(tmp_path, {"erm": 0.5, "big": 0.6}, trials=2, chooses_row=False)
    assert read_outcome(tmp_path).methods == ["erm", "big"]


def test_a_sweep_chooses_the_row_that_learns(tmp_path):
    data = samples.write_features(tmp_path / "data")
    (data / "c_features.hdf5").unlink()
    config = {"dataset": data, "unseen": "sketch", "steps": 30, "devices": 1, "out": tmp_path / "s"}
    with pytest.raises(dg.UserError, match="needs something to choose among"):
        dg.sweep(config, **CHOOSING)
    with pytest.raises(dg.UserError, match="Rename the arm"):
        dg.sweep(config, arm={"chosen": {"lr": 0.1}}, **CHOOSING)
    assert "erm (lr=0.1): " in str(dg.sweep(config, vary={"lr": [0, 0.1]}, seeds=1, **CHOOSING))
    rows = csv.DictReader((tmp_path / "s/report.csv").read_text().splitlines())
    means = {
        r["method"]: r["mean"] for r in rows if (r["split"], r["quantity"]) == ("test", "mean")
    }
    assert means["chosen"] == means["erm (lr=0.1)"] != means["erm (lr=0)"]
