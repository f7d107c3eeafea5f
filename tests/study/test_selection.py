import numpy as np
import pytest

from dg_keras.study.outcome import read_outcome
from tests.study.fabricated import figure, plan_sweep, split_of, write_report, write_run


def sweep_of(folder, validation, tests=(0.5, 0.6, 0.7), absent=()):
    """`validation[held_out]` holds a score for each trial."""
    held_out = [name for name in validation if name]
    selection = "leave_one_domain_out" if held_out else "source_validation"
    plan = {"trials": 3, "held_out": held_out, "selection": selection}
    for run in plan_sweep(folder, ["erm"], ["a"], 1, **plan):
        if (run.trial, run.held_out) not in absent:
            splits = {"test": split_of({"a": tests[run.trial] - 0.1 * bool(run.held_out)})}
            if (score := validation[run.held_out][run.trial]) is not None:
                splits["val"] = split_of({"p": score})
            write_run(folder / run.folder, splits)
    return read_outcome(folder).choices["erm", "a", 0]


BY_SOURCE = {None: [0.7, 0.9, 0.8]}
BY_DOMAIN = {None: [0.9, 0.1, 0.8], "p": [0.9, 0.6, 0.1], "q": [0.1, 0.6, 0.9]}


@pytest.mark.parametrize("validation", [BY_SOURCE, BY_DOMAIN])
def test_test_scores_change_no_choice(tmp_path, validation):
    for attempt, tests in enumerate(np.random.default_rng(0).uniform(0.1, 1, (8, 3)).tolist()):
        record = sweep_of(tmp_path / str(attempt), validation, tests).record
        assert (record.planned.trial, record.planned.held_out) == (1, None)
        assert record.split("test").mean == tests[1]


@pytest.mark.parametrize(
    "validation",
    [{None: [0.1, 0.9, 0.9]}, {None: [0, 0, 1], "p": [0, 0.3, 0.1], "q": [0, 0.0, 0.2]}],
)
def test_a_tie_goes_to_the_lower_trial(tmp_path, validation):
    assert sweep_of(tmp_path, validation).record.planned.trial == 1


@pytest.mark.parametrize(
    ("validation", "absent"),
    [(BY_SOURCE, (0, None)), (BY_DOMAIN, (2, "q")), (BY_DOMAIN, (1, None))],
)
def test_nothing_is_chosen_without_a_run_that_the_choice_needs(tmp_path, validation, absent):
    choice = sweep_of(tmp_path, validation, absent=[absent])
    assert (choice.record, choice.problem) == (None, "missing")


def test_a_beaten_trials_final_run_is_not_needed(tmp_path):
    assert sweep_of(tmp_path, BY_DOMAIN, absent=[(0, None)]).record.planned.trial == 1


def test_trials_without_validation_are_not_chosen_among(tmp_path):
    assert sweep_of(tmp_path, {None: [None] * 3}).problem == "no validation split"


def test_the_report_gives_the_chosen_trial_and_its_searched_settings(tmp_path):
    sweep_of(tmp_path, BY_DOMAIN)
    assert "leaving out each source domain" in " ".join(write_report(tmp_path).split())
    assert figure(tmp_path, "erm", "a")["mean"] == "0.600000"
    assert "| erm | a | 0 | 1 | 60.0 | lr=0.05 |" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("reason", "trial"), [("The loss became NaN or infinite at step 3.", 2), ("Disk full", None)]
)
def test_a_diverged_trial_loses_but_any_other_failure_blocks_the_choice(tmp_path, reason, trial):
    sweep_of(tmp_path, BY_SOURCE)
    (best,) = [r.folder for r in read_outcome(tmp_path).records if r.planned.trial == 1]
    best.results_file.unlink()
    (best.path / "failure.txt").write_text(reason)
    record = read_outcome(tmp_path).choices["erm", "a", 0].record
    assert (record and record.planned.trial) == trial


def test_a_sweeps_report_names_settings_that_differ(tmp_path):
    for run in plan_sweep(tmp_path, ["erm", "coral"], ["a"], 2):
        own = {"hidden": [128]} if run.method == "coral" else {}
        place = {"algo": run.method, "seed": run.seed, "unseen": "a", "lr": 0.1 + run.seed}
        write_run(tmp_path / run.folder, {"test": split_of({"a": 0.5})}, **place, **own)
    printed = " ".join(write_report(tmp_path).split())
    assert (
        "coral also differs from erm in hidden (128 against none) and sampling (balanced" in printed
    )
    assert "the runs of erm and coral differ in lr (0.1, 1.1)" in printed
