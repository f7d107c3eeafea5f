"""From flags and presets to a sweep's plan, and the ranges that its trials draw from."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

import dg_keras as dg
from dg_keras.runs.run_data import LoadedData
from dg_keras.study.design import Range
from dg_keras.study.plan_file import share_of
from dg_keras.study.planner import plan_sweep
from tests.training.samples import ON_DETECTORS, write_features

SHELF = LoadedData()
STYLES = ["cartoon", "neon", "painting", "sketch"]


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("features"))


def planned(config=None, **asked):
    return plan_sweep(dg.Config(**{"dataset": "shapes", **(config or {})}), asked, SHELF).runs


def test_each_domain_is_unseen_in_turn_for_every_method_and_seed():
    runs = planned({"seed": 5}, algos="erm,mldg,dp")
    places = [(run.config["algo"], *run.config["unseen"], run.config["seed"]) for run in runs]
    assert sorted(places) == [
        (algo, style, seed)
        for algo in ("dp", "erm", "mldg")
        for style in STYLES
        for seed in (5, 6, 7)
    ]
    assert len({run.folder for run in runs}) == 36


def test_a_bare_setting_goes_only_to_the_methods_that_have_it():
    erm, mldg = planned({"unseen": "neon", "alpha": 0.3}, algos="erm,mldg", seeds=1)
    assert (erm.config["settings"], mldg.config["settings"]) == ({}, {"alpha": 0.3})


def test_a_bare_setting_in_a_file_is_refused_if_it_would_fail_another_method(tmp_path):
    (tmp_path / "mine.yaml").write_text("alpha: 0.1")
    with pytest.raises(dg.UserError, match="For erm: Unknown config key 'alpha'"):
        planned({"preset": tmp_path / "mine.yaml"}, algos="erm,mldg")


def test_all_means_those_that_can_train_the_network():
    assert len({run.method for run in planned(algos="all", seeds=1)}) == 20
    on_boxes = planned({"dataset": "shapes_boxes", "unseen": "sketch"}, algos="all", seeds=1)
    assert {run.method for run in on_boxes} == set(ON_DETECTORS)


def test_shards_divide_the_plan_and_each_method_evenly():
    runs = planned(algos="erm,mldg,dp")
    shares = [share_of(runs, number, 4) for number in range(1, 5)]
    assert sorted(run.folder for share in shares for run in share) == sorted(r.folder for r in runs)
    assert all(set(Counter(run.method for run in share).values()) == {3} for share in shares)
    assert share_of(runs, 0, 4) == shares[-1]


def test_the_domainbed_preset_has_twenty_trials_and_three_seeds_for_each_method():
    runs = planned({"preset": "domainbed"}, algos="erm,mldg")
    assert set(Counter((run.method, run.fold, run.seed) for run in runs).values()) == {20}
    assert len(runs) == 2 * 4 * 3 * 20
    drawn = [run for run in runs if run.trial]
    assert all(1e-5 <= run.config["lr"] <= 10**-3.5 for run in drawn)
    assert {run.config["dropout"] for run in drawn} == {0, 0.1, 0.5}
    assert {(run.method, "mldg" in run.config["settings"]) for run in drawn} == {
        ("erm", False),
        ("mldg", True),
    }
    # Methods and folds meet the same draws; seeds do not.
    assert len({(run.seed, run.trial, run.config["lr"]) for run in drawn}) == 3 * 19
    assert len({run.config["lr"] for run in drawn}) > 50
    assert not any("lr" in run.config for run in runs if not run.trial)


def test_a_flag_takes_its_key_out_of_a_presets_search():
    assert {run.config["lr"] for run in planned({"preset": "domainbed", "lr": 0.5})} == {0.5}


def test_leaving_one_domain_out_never_validates_on_the_unseen_one():
    search = {"trials": 2, "search": {"lr": [0.1]}, "selection": "leave_one_domain_out"}
    runs = planned({"unseen": "neon"}, seeds=1, **search)
    assert [run.config.get("val_domains") for run in runs] == 2 * [
        None,
        ("cartoon",),
        ("painting",),
        ("sketch",),
    ]


@pytest.mark.parametrize(
    ("config", "asked", "cause"),
    [
        ({}, {"algos": "erm,mlgd"}, "Did you mean 'mldg'"),
        ({"alpha": 1}, {"algos": "erm,dp"}, "config key 'alpha'"),
        ({"MLDG": {"alpha": 1}}, {"algos": "mldg"}, "algorithm or detector 'MLDG'"),
        ({"Mine": {"alpha": 1}}, {"algos": "mldg"}, "algorithm or detector 'Mine'"),
        ({}, {"algos": "mldg", "trials": 2, "search": {"mldg.alpah": [1]}}, "mean 'alpha'"),
        (
            {"val_domains": "a"},
            {"trials": 2, "search": {"lr": [1]}, "selection": "leave_one_domain_out"},
            "drop val_domains",
        ),
        ({"unseen": "none"}, {}, "nothing to test"),
        ({"lr": 0.1}, {"trials": 3}, "need a range"),
        ({}, {"search": {"lr": [1]}}, "add --trials"),
        ({}, {"trials": 2, "search": {"unseen": ["neon"]}}, "cannot be searched"),
        ({}, {"trials": 2, "search": {"lr": "log(0, 1)"}}, "a > 0"),
        ({}, {"trials": 2, "search": {"lr": "1 to 2"}}, "Write uniform"),
        ({"val_fraction": 0}, {"trials": 2, "search": {"lr": [1]}}, "this data has none"),
    ],
)
def test_a_mistake_is_refused_before_any_run(config, asked, cause, features, tmp_path):
    with pytest.raises(dg.UserError, match=cause):
        dg.sweep({"dataset": features, "preset": "shapes", **config}, **asked, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("declared", "expected"),
    [("uniform(2, 5)", stats.uniform(2, 3)), ("log(1e-4, 1)", stats.loguniform(1e-4, 1))],
)
def test_draws_follow_their_distribution(declared, expected):
    draws = [Range.parse("lr", declared).draw(0, trial) for trial in range(500)]
    assert stats.kstest(draws, expected.cdf).pvalue > 0.01


@pytest.mark.parametrize("kind", ["int", "log_int"])
def test_whole_ranges_include_both_bounds(kind):
    draws = [Range.parse("batch_size", f"{kind}(2, 5)").draw(0, trial) for trial in range(200)]
    assert np.unique(draws).tolist() == [2, 3, 4, 5]
