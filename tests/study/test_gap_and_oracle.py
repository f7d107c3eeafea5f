"""Real sweeps under the drawn schemes and under the oracle, on small feature vectors."""

import json

import pytest

import dg_keras as dg
from tests.data.test_schemes import ID, OOD, toy

pytestmark = pytest.mark.slow
QUICK = {"steps": 4, "batch_size": 8, "unseen": "c"}


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def test_a_sweep_measures_the_gap_and_each_run_scores_again_as_it_did(tmp_path):
    config = {**QUICK, "dataset": toy(), "split_scheme": f"{ID},{OOD}"}
    study = dg.sweep(config, seeds=1, out=tmp_path)
    runs = {results_of(p.parent)["drawn_scheme"]: p.parent for p in tmp_path.glob("*/results.json")}
    tests = {scheme: results_of(folder)["splits"]["test"] for scheme, folder in runs.items()}
    (gap,) = [f["mean"] for f in study.figures if (f["quantity"], f["domain"]) == ("gap", "c")]
    assert gap == pytest.approx(tests[ID]["mean"] - tests[OOD]["mean"])
    assert [test["domains"]["c"]["count"] for test in tests.values()] == [30, 30]
    for scheme, folder in runs.items():
        assert dg.load_run(folder).evaluate(dataset=toy())["splits"]["test"] == tests[scheme]


def test_the_oracle_reports_the_last_step_of_the_trial_that_is_best_on_its_part(tmp_path):
    search = {"trials": 3, "search": {"lr": "log(0.01, 1)"}, "selection": "oracle"}
    study = dg.sweep({**QUICK, "dataset": toy()}, seeds=1, out=tmp_path, **search)
    trials = [results_of(folder) for folder in sorted(tmp_path.glob("erm-*"))]
    assert [(own["selection"], own["selected_step"]) for own in trials] == [("oracle", 4)] * 3
    best = max(trials, key=lambda own: own["splits"]["oracle_val"]["mean"])
    assert study.figures[0]["mean"] == best["splits"]["test"]["mean"]
    with pytest.raises(dg.UserError, match="oracle"):
        dg.sweep({**QUICK, "dataset": toy()}, seeds=1, out=tmp_path)


def test_swad_under_the_oracle_stops_the_sweep_before_any_row_trains(tmp_path):
    rows = {"algos": ["erm"], "arm": {"swad": {"average": "swad"}}, "seeds": 1, "trials": 2}
    with pytest.raises(dg.UserError, match=r"oracle keeps.*average=ema"):
        dg.sweep({**QUICK, "dataset": toy()}, selection="oracle", out=tmp_path, **rows)
    assert not list(tmp_path.glob("*/config.yaml"))


def test_an_ensemble_of_oracle_seeds_scores_no_remnant_of_their_validation_splits(tmp_path):
    runs = [tmp_path / str(seed) for seed in range(2)]
    for seed, out in enumerate(runs):
        keys = {"oracle": True, "seed": seed, "export": False, "out": out}
        dg.train({**QUICK, "dataset": toy(), **keys})
    both = dg.combine(runs, dataset=toy(), out=tmp_path / "both")
    assert (both["selection"], set(both["splits"])) == ("oracle", {"test", "oracle_val"})
    assert both["splits"]["test"]["domains"]["c"]["count"] == 48
