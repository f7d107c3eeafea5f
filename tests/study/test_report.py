import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from dg_keras.cli import main
from tests.study.fabricated import (
    csv_rows,
    figure,
    plan_sweep,
    split_of,
    write_report,
    write_run,
    write_sweep,
)

SCORES = {
    "erm": {"a": [0.50, 0.60, 0.70], "b": [0.80, 0.72, 0.79]},
    "mldg": {"a": [0.55, 0.652, 0.749], "b": [0.85, 0.77, 0.84]},
    "dp": {"a": [0.52, 0.57, 0.71], "b": [0.80, 0.73, 0.76]},
    "Mine": {"a": [0.30, 0.41, 0.50], "b": [0.70, 0.62, 0.69]},
}
FILES = [f"report.{suffix}" for suffix in ("html", "md", "tex", "csv")]


def bounds(row):
    return pytest.approx((float(row["low"]), float(row["high"])), abs=1e-6)


def line_of(table, start):
    return re.split(r"  +", next(row for row in table.splitlines() if row.startswith(f"{start} ")))


def test_cells_and_differences_are_scipys(tmp_path):
    write_sweep(tmp_path, SCORES, images=1000)
    table = write_report(tmp_path)
    means = {method: np.mean(list(folds.values()), axis=0) for method, folds in SCORES.items()}
    for method, folds in SCORES.items():
        for fold, values in {**folds, "": means[method]}.items():
            expected = stats.t.interval(0.95, 2, np.mean(values), stats.sem(values))
            assert expected == bounds(figure(tmp_path, method, fold))
    for method, words in {"mldg": "better", "dp": "not distinguishable", "Mine": "worse"}.items():
        expected = stats.ttest_rel(means[method], means["erm"]).confidence_interval(1 - 0.05 / 3)
        row = figure(tmp_path, method, quantity="difference")
        assert tuple(expected) == bounds(row)
        assert row["verdict"] == line_of(table, method)[-1] == words
    assert line_of(table, "erm") == ["erm", "3", "60.0 ± 24.8", "77.0 ± 10.8", "68.5 ± 13.0"]


def test_splits_that_share_domains_with_training_are_labelled(tmp_path):
    write_sweep(tmp_path, {"erm": SCORES["erm"]})
    write_report(tmp_path)
    assert figure(tmp_path, "erm", split="val")["in_distribution"] == "true"
    assert figure(tmp_path, "erm")["in_distribution"] == "false"


def test_unfinished_cells_are_marked_and_never_averaged_round(tmp_path):
    write_sweep(tmp_path, SCORES | {"dp": {"a": [0.5, "failed", None], "b": [0.8, 0.7, 0.9]}})
    table = write_report(tmp_path)
    marked = "1 of 3 failed, 1 of 3 missing"
    assert line_of(table, "dp")[2:] == [marked, "80.0 ± 24.8", *["incomplete"] * 2, "no verdict"]
    assert "22 of 24 runs finished, 1 failed, 1 missing" in table
    assert "3 comparisons" in table
    assert [figure(tmp_path, "dp", fold)["mean"] for fold in ("a", "")] == ["", ""]
    for name in FILES:
        text = (tmp_path / name).read_text()
        assert marked in text
        assert name == "report.csv" or "The loss became NaN" in text


def test_a_sweep_that_has_not_begun_has_a_report(tmp_path):
    plan_sweep(tmp_path, ["erm", "dp"], ["a", "b"], 2)
    assert line_of(write_report(tmp_path), "erm")[2:] == ["missing", "missing", "incomplete"]


def test_damaged_results_count_as_failed_and_a_lost_history_costs_only_its_plots(tmp_path):
    write_sweep(tmp_path, {"erm": {"a": [0.5], "b": [0.6]}})
    (tmp_path / "run0/results.json").write_text('{"format": 1, "al')
    (tmp_path / "run1/history.jsonl").unlink()
    assert line_of(write_report(tmp_path), "erm")[2:] == ["failed", "60.0", "incomplete"]


def test_the_results_of_a_shorter_run_do_not_count_for_an_extended_sweep(tmp_path):
    write_sweep(tmp_path, {"erm": {"a": [0.5], "b": [0.6]}}, steps=20)
    plan = json.loads((tmp_path / "sweep.json").read_text())
    plan["runs"][0]["extended_to"], plan["runs"][1]["extended_to"] = 20, 40
    (tmp_path / "sweep.json").write_text(json.dumps(plan))
    assert line_of(write_report(tmp_path), "erm")[2:] == ["50.0", "missing", "incomplete"]


def test_one_seed_gives_no_interval_and_no_verdict(tmp_path):
    write_sweep(tmp_path, {"erm": {"a": [0.1]}, "dp": {"a": [0.9]}})
    assert line_of(write_report(tmp_path), "dp")[2:] == ["90.0", "+80.0", "no verdict: one seed"]
    assert {row["low"] + row["high"] for row in csv_rows(tmp_path)} == {""}


def test_without_erm_the_first_row_is_the_baseline(tmp_path):
    write_sweep(tmp_path, {method: SCORES[method] for method in ("dp", "mldg")})
    table = write_report(tmp_path)
    assert "difference from dp" in table
    assert figure(tmp_path, "mldg", quantity="difference")["baseline"] == "dp"


def test_the_baseline_is_the_one_named_or_else_the_sweeps(tmp_path):
    write_sweep(tmp_path, SCORES)
    plan = json.loads((tmp_path / "sweep.json").read_text())
    (tmp_path / "sweep.json").write_text(json.dumps(plan | {"baseline": "dp"}))
    for flags, baseline in ([], "dp"), (["--baseline=mine"], "Mine"):
        assert main(["report", str(tmp_path), *flags]) == 0
        found = {r["method"]: r for r in csv_rows(tmp_path) if r["quantity"] == "difference"}
        assert found.keys() == SCORES.keys() - {baseline}
        expected = np.mean([*SCORES["erm"].values()]) - np.mean([*SCORES[baseline].values()])
        assert float(found["erm"]["mean"]) == pytest.approx(expected, abs=1e-6)
    assert main(["report", str(tmp_path), "--baseline=coral"]) == 2


def test_latex_has_the_best_in_bold_and_prints_how_rows_differ(tmp_path):
    write_sweep(tmp_path, SCORES | {"dp": {"a": [0.9] * 3, "b": [0.1] * 3}})
    write_report(tmp_path)
    lines = re.findall(r"^[^%\n].*\n", (tmp_path / "report.tex").read_text(), re.M)
    table = lines[: lines.index("\\bottomrule\n")]
    bold = {line.split()[0]: re.findall(r"boldmath ([\d.]+)", line) for line in table}
    assert {name: cells for name, cells in bold.items() if cells} == {
        "dp": ["90.0"],
        "mldg": ["82.0", "73.5"],
    }
    assert "mldg also differs from erm in sampling (balanced against uniform).\n" in lines


def test_a_report_replaces_itself_but_never_labels(tmp_path, capsys):
    write_sweep(tmp_path, {"erm": {"a": [0.5]}})
    (tmp_path / "report.csv").write_text(labels := "image_name,domain,label\n1.png,a,dog\n")
    assert main(["report", str(tmp_path)]) == 2
    assert "no record of writing" in capsys.readouterr().err
    assert (tmp_path / "report.csv").read_text() == labels
    assert not (tmp_path / "report.html").exists()
    for _ in range(2):
        assert main(["report", str(tmp_path), f"--out={tmp_path}/new/place"]) == 0
    assert sorted(path.name for path in (tmp_path / "new/place").glob("[!.]*")) == sorted(FILES)


def test_shards_on_different_data_are_warned_of(tmp_path):
    for run in plan_sweep(tmp_path, ["erm", "dp"], ["a"], 1):
        results = {"data_fingerprint": run.method}
        write_run(tmp_path / run.folder, {"test": split_of({"a": 0.5})}, results=results)
    assert "run0 and run1 ran on different data" in write_report(tmp_path)


@pytest.mark.parametrize(
    ("config", "published", "caveat"),
    [
        ({"dataset": "pacs", "backbone": "dinov2_small"}, True, True),
        ({"dataset": "pacs", "backbone": "siglip_base"}, True, True),
        ({"dataset": "pacs", "backbone": "resnet18"}, True, False),
        ({"dataset": "other", "backbone": "dinov2_small"}, False, False),
    ],
)
def test_published_rows_stand_apart_for_pacs_alone(tmp_path, config, published, caveat):
    write_sweep(tmp_path, {"erm": {"sketch": [0.5]}}, data_dir=str(tmp_path), **config)
    table = write_report(tmp_path)
    row = r"Published results.*MLDG +AlexNet, fine-tuned +Li et al. 2018 .* 70\.01"
    assert bool(re.search(row, table, re.S)) == published
    assert ("DINOv2" in table or "SigLIP" in table) == caveat
    assert {row["method"] for row in csv_rows(tmp_path)} == {"erm"}


def test_names_stay_text_in_every_file(tmp_path):
    name = "=<b>|$x_1$ & 5%\\[y]\n\x1b"
    write_sweep(tmp_path, {"erm": {name: [0.5]}, "-_a_b": {name: [0.6]}})
    assert "\x1b" not in write_report(tmp_path)
    assert figure(tmp_path, "'-_a_b", r"'=<b>|$x_1$ & 5%\[y]\n\x1b")["mean"] == "0.600000"
    markdown, latex = [(tmp_path / file).read_text() for file in ("report.md", "report.tex")]
    assert r"| =\<b\>\|\$x_1\$ \& 5%\\\[y\]\\n\\x1b |" in markdown
    assert r"| -\_a_b |" in markdown
    assert r"=\textless{}b\textgreater{}\textbar{}\$x\_1\$ \& 5\%\textbackslash{}{[}y{]}" in latex
    assert "<b>|" not in (tmp_path / "report.html").read_text()


def test_the_command_needs_no_tensorflow_and_repeats_its_bytes_anywhere(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    write_sweep(first, SCORES)
    shutil.copytree(first, second)
    program = (
        "import sys; from dg_keras.cli import main; "
        "main(['report', '--help']); assert not {'scipy', 'jinja2'} & set(sys.modules); "
        "assert main(['report', sys.argv[1]]) == 0; "
        "assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, first], text=True)
    assert printed.endswith(write_report(second) + "\n")
    for name in FILES:
        assert (first / name).read_bytes() == (second / name).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "Name one folder"), (["absent"], "is not a folder"), (["."], "no run to report")],
)
def test_mistakes_exit_2(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_greek_letters_are_spelled_for_pdflatex(tmp_path):
    write_sweep(tmp_path, {"erm": {"a": [0.5]}, "λ ω": {"a": [0.6]}})
    write_report(tmp_path)
    latex = (tmp_path / "report.tex").read_text()
    assert latex.isascii() and r"$\lambda$ $\omega$ &" in latex
