"""Selection on the test domain: how it chooses, and that it never passes for anything else."""

import pytest

import dg_keras as dg
from tests.study.fabricated import csv_rows, figure, plan_sweep, split_of, write_run

SCORES = {"val": [0.9, 0.1, 0.1], "oracle_val": [0.2, 0.8, 0.3], "test": [0.5, 0.6, 0.7]}


def write_search(folder, selection):
    """Validation, the oracle's part and the test each favour another trial. MLDG is 0.1 ahead."""
    oracle = selection == "oracle"
    plan = {"trials": 3, "selection": selection, "dataset": "pacs"}
    for run in plan_sweep(folder, ["erm", "mldg"], ["sketch"], 2, **plan):
        lead = 0.1 * (run.method == "mldg")
        splits = {
            name: split_of({"p" if name == "val" else "sketch": own[run.trial] + lead}, 10 - oracle)
            for name, own in SCORES.items()
            if oracle or name != "oracle_val"
        }
        results = {"selection": selection, "data_fingerprint": selection, "data_digest": "same"}
        place = {"algo": run.method, "seed": run.seed, "unseen": "sketch", "dataset": "pacs"}
        write_run(folder / run.folder, splits, results=results, oracle=oracle, **place)
    return folder


def test_the_oracle_chooses_on_its_own_part_and_is_marked_in_every_format(tmp_path):
    found = dg.report(write_search(tmp_path, "oracle"), pictures=False)
    assert figure(tmp_path, "erm [oracle]", "sketch")["mean"] == "0.600000"
    marks = {(row["method"], row["selection"]) for row in csv_rows(tmp_path)}
    assert marks == {("erm [oracle]", "oracle"), ("mldg [oracle]", "oracle")}
    files = [(tmp_path / f"report.{kind}").read_text() for kind in ("html", "md", "tex")]
    for text in (str(found), found._repr_html_(), *files):
        assert "With oracle selection" in text and "Oracle selection. Test accuracy" in text
        assert "86.7" in text and "85.5" not in text  # DomainBed's ERM, with and without it.


@pytest.mark.parametrize("baseline", [None, "mldg"])
def test_oracle_rows_are_compared_only_with_each_other(tmp_path, baseline):
    folders = [write_search(tmp_path / way, way) for way in ("oracle", "source_validation")]
    found = dg.report(*folders, baseline=baseline, out=tmp_path / "out", pictures=False)
    pairs = {(f["method"], f["baseline"]) for f in found.figures if f["quantity"] == "difference"}
    own, base = ("erm", "mldg") if baseline else ("mldg", "erm")
    assert pairs == {(own, base), (f"{own} [oracle]", f"{base} [oracle]")}
    assert figure(tmp_path / "out", "erm", "sketch")["mean"] == "0.500000"
    assert "oracle" not in found.verdict and "different data" not in str(found)
    for section in (tmp_path / "out/report.md").read_text().split("\n## ")[1:]:
        assert ("oracle" in section) == ("oracle" in section.partition("\n")[0].casefold())


def test_separate_runs_of_both_kinds_may_share_a_folder(tmp_path):
    for oracle in (False, True):
        splits = {"test": split_of({"a": 0.5}, 10 - oracle)}
        write_run(tmp_path / str(oracle), splits, unseen="a", oracle=oracle)
    figures = dg.report(tmp_path).figures
    assert [(f["method"], f["quantity"]) for f in figures] == [
        ("erm", "mean"),
        ("erm [oracle]", "mean"),
    ]
