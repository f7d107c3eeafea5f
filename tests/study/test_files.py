"""A report replaces nobody's work, and names nobody's folders."""

import shutil

import pytest

import dg_keras as dg
from dg_keras import outputs
from dg_keras.errors import UserError
from dg_keras.study.reporting import FILE_NAMES
from tests.study.fabricated import plan_sweep, split_of, write_run, write_sweep

SCORES = {"erm": {"a": [0.5]}}


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("written_before", [False, True])
def test_a_persons_file_is_kept(tmp_path, name, written_before):
    write_sweep(study := tmp_path / "study", SCORES)
    (paper := tmp_path / "paper").mkdir()
    if written_before:
        dg.report(study, out=paper)
    (paper / name).write_text("My thesis")
    with pytest.raises(UserError, match=f"Will not overwrite .*{name}"):
        dg.report(study, out=paper)
    assert (paper / name).read_text() == "My thesis"


def test_a_report_of_other_data_is_kept_but_a_study_may_grow(tmp_path):
    write_sweep(tmp_path / "small", SCORES)
    write_sweep(tmp_path / "grown", {"erm": {"a": [0.5, 0.7]}})
    write_sweep(tmp_path / "other", SCORES, results={"data_fingerprint": "1"})
    for name in ("small", "grown"):
        dg.report(tmp_path / name, out=tmp_path / "paper")
    with pytest.raises(UserError, match="made from other data"):
        dg.report(tmp_path / "other", out=tmp_path / "paper")
    assert "60.0" in (tmp_path / "paper/report.md").read_text()


def test_a_stored_studys_report_is_set_aside_once(tmp_path):
    write_sweep(tmp_path, SCORES)
    dg.report(tmp_path)
    shutil.rmtree(tmp_path / outputs.RECEIPTS)
    (tmp_path / "report.md").write_text("My notes")
    for _ in range(2):
        dg.report(tmp_path)
    assert [path.read_text() for path in tmp_path.glob("report.kept-*.md")] == ["My notes"]
    assert "50.0" in (tmp_path / "report.md").read_text()


def test_no_file_names_a_folder(tmp_path):
    private = tmp_path / "jo_private"
    for place, lr in (("monday", 0.1), ("friday", 0.2)):
        study = private / place / "study"
        methods = ["erm", *(f"erm (backbone={private}/{own}/net.keras)" for own in "xy")]
        for run in plan_sweep(study, methods, ["a"], 2):
            if run.seed:
                (study / run.folder).mkdir()
                (study / run.folder / "failure.txt").write_text(f"No such file: {private}/1.png")
            else:
                write_run(study / run.folder, {"test": split_of({"a": 0.5})}, lr=lr)
    report = dg.report(private / "monday/study", private / "friday/study", out=tmp_path / "out")
    assert len({figure["method"] for figure in report.figures}) == 6
    for name in FILE_NAMES:
        assert "private" not in (tmp_path / "out" / name).read_text()
    assert "No such file: 1.png" in (tmp_path / "out/report.md").read_text()
