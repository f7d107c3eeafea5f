import shutil
from pathlib import Path

import pytest

import dg_keras as dg
from dg_keras.errors import UserError
from dg_keras.study.outcome import read_outcome
from tests.study.fabricated import figure, split_of, write_report, write_run, write_sweep

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"


def run(folder, value=0.5, unseen="a", count=10, **config):
    splits = None if value is None else {"test": split_of({unseen: value}, count)}
    write_run(folder, splits, unseen=[unseen], **config)


def test_runs_find_their_places_whatever_their_folders_are_called(tmp_path):
    run(tmp_path / "z", 0.5)
    run(tmp_path / "z/earlier/steps_20", 0.1, steps=20)
    run(tmp_path / "deep/down", 0.7, seed=1, log_every=7, data_dir="elsewhere")
    run(tmp_path / "own", 0.9, algo="my.py:Mine", seed=1, checksums={"algo": "abc"})
    (tmp_path / "config.yaml").write_text("lr: 0.1\n")
    (tmp_path / "link").symlink_to(tmp_path)
    assert "the seeds that both rows have" in write_report(tmp_path)
    assert figure(tmp_path, "erm", "a")["by_seed"] == "0=0.500000 1=0.700000"
    assert figure(tmp_path, "Mine", quantity="difference")["by_seed"] == "1=0.200000"


def test_a_seed_that_one_fold_lacks_is_marked(tmp_path):
    run(tmp_path / "0")
    run(tmp_path / "1", seed=1)
    run(tmp_path / "2", unseen="b")
    run(tmp_path / "3", None, unseen="c")
    outcome = read_outcome(tmp_path)
    found = [str(outcome.score("erm", fold)) for fold in ("a", "b", "c", None)]
    assert found == ["50.0 ± 0.0", "1 of 2 missing", "missing", "incomplete"]


def test_other_settings_make_another_row_with_its_own_erm(tmp_path):
    for at, (algo, lr) in enumerate([("erm", 0.1), ("erm", 0.2), ("dp", 0.2), ("dp", 0.3)]):
        run(tmp_path / str(at), algo=algo, lr=lr, seed=at)
    outcome = read_outcome(tmp_path)
    assert outcome.methods == ["erm (lr=0.1)", "erm (lr=0.2)", "dp (lr=0.2)", "dp (lr=0.3)"]
    assert outcome.baselines == {
        "erm (lr=0.2)": "erm (lr=0.1)",
        "dp (lr=0.2)": "erm (lr=0.2)",
        "dp (lr=0.3)": "erm (lr=0.1)",
    }
    assert "baseline" in write_report(tmp_path)
    assert str(outcome.difference("dp (lr=0.2)", None)) == "no seed in common"


@pytest.mark.parametrize(
    ("first", "second", "row"),
    [
        ({"steps": 20}, {"steps": 30}, "mldg (steps=30)"),
        ({"mldg": {"alpha": 1}}, {"mldg": {"alpha": 2}}, "mldg (mldg.alpha=2)"),
        (
            {"backbone": "my.keras", "checksums": {"backbone": "aa"}},
            {"backbone": "my.keras", "checksums": {"backbone": "bb"}},
            "mldg (backbone=my@bb)",
        ),
    ],
)
def test_seeds_with_different_settings_are_not_averaged(tmp_path, first, second, row):
    run(tmp_path / "0", algo="mldg", **first)
    run(tmp_path / "1", algo="mldg", seed=1, **second)
    assert read_outcome(tmp_path).seeds[row] == [1]


def test_what_differs_between_folds_and_from_erm_is_said(tmp_path):
    run(tmp_path / "0", steps=20)
    run(tmp_path / "1", steps=30, unseen="b")
    run(tmp_path / "2", steps=20, algo="dp", backbone="resnet50")
    outcome = read_outcome(tmp_path)
    assert outcome.methods == ["erm", "dp"]
    assert dg.report(tmp_path).notes[1:] == [
        "The runs of erm differ in steps (20, 30).",
        "dp also differs from erm in backbone (resnet50 against resnet18).",
    ]


def test_a_row_is_named_by_as_few_settings_as_tell_it_apart(tmp_path):
    tuned = {"backbone": "resnet50", "batch_size": 24, "norm": "frozen", "augment": ["flip"]}
    run(tmp_path / "0")
    run(tmp_path / "1", **tuned)
    run(tmp_path / "2", **tuned, lr=0.1)
    assert read_outcome(tmp_path, baseline="resnet18").methods == [
        "erm (resnet18, lr=0.001)",
        "erm (resnet50, lr=0.001)",
        "erm (resnet50, lr=0.1)",
    ]
    notes = " ".join(dg.report(tmp_path).notes)
    assert "batch_size (24 against 32)" in notes and "backbone" not in notes
    with pytest.raises(UserError, match="fits several rows"):
        dg.report(tmp_path, baseline="resnet50")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({}, "one and two are both erm on a with seed 0"),
        ({"dataset": "else"}, r"mixes data sets: toy \(one\), else \(two\)"),
        ({"algo": "dp", "results": {"data_fingerprint": "1"}}, "one and two ran on different data"),
        ({"seed": 1, "count": 9}, "one and two ran on different data"),
    ],
)
def test_runs_that_cannot_share_a_table_are_refused(tmp_path, other, message):
    run(tmp_path / "one")
    run(tmp_path / "two", **other)
    with pytest.raises(UserError, match=message):
        write_report(tmp_path)


def test_what_is_left_out_is_named(tmp_path):
    run(tmp_path / "kept")
    run(tmp_path / "shipped", unseen="none")
    run(tmp_path / "stripped", seed=1)
    (tmp_path / "stripped/config.yaml").unlink()
    write_sweep(tmp_path / "study", {"dp": {"a": [0.5]}})
    outcome = read_outcome(tmp_path)
    assert outcome.seeds == {"erm": [0]}
    assert [note.split()[0] for note in outcome.notes] == ["shipped", "stripped", "study"]


def test_a_stored_run_of_format_1_has_a_whole_report(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    assert "55.6" in write_report(Path("run"))
    page = Path("run/report.html").read_text()
    assert "Domain weights over epochs" in page
    assert page.count("<img") == 4  # Five of its nine test images are right.


def test_a_row_is_not_named_by_what_follows_its_fold(tmp_path):
    run(tmp_path / "0", lr=0.1, steps=20)
    run(tmp_path / "1", lr=0.2, steps=30, unseen="b")
    assert read_outcome(tmp_path).methods == ["erm (lr=0.1)", "erm (lr=0.2)"]


def test_a_users_augmentation_counts_by_its_code_wherever_it_lies(tmp_path):
    for seed, place in enumerate(("/here", "/there")):
        augment = [f"{place}/a.py:blur", "flip", f"{place}/b.py:fog"]
        run(tmp_path / str(seed), seed=seed, augment=augment, checksums={"augment": "aa"})
    run(tmp_path / "plain")
    rows = {"erm (augment=blur+flip+fog@aa)": [0, 1], "erm (augment=none)": [0]}
    assert read_outcome(tmp_path).seeds == rows
