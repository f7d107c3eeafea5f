"""What a reader meets first: the verdict, the gap, differences by domain and confusions."""

import json

import pytest
from scipy import stats

import dg_keras as dg
from dg_keras.data.prediction import Prediction
from dg_keras.study.charts import training_figures
from dg_keras.study.outcome import read_outcome
from dg_keras.study.records import StudyData
from tests.data.test_schemes import ID, OOD, toy
from tests.study.fabricated import figure, split_of, write_predicted_run, write_run, write_sweep

SCORES = {
    "erm": {"a": [0.5, 0.51, 0.5], "b": [0.6, 0.6, 0.61]},
    "dp": {"a": [0.8, 0.82, 0.8], "b": [0.6, 0.6, 0.6]},
    "mldg": {"a": [0.55, 0.46, 0.5], "b": [0.6, 0.6, 0.61]},
    "irm": {"a": [0.3, 0.3, 0.31], "b": [0.4, 0.4, 0.4]},
    "rsc": {"a": [0.9, 0.9, "failed"], "b": [0.9, 0.9, 0.9]},
}


def test_the_verdict_opens_every_format(tmp_path):
    write_sweep(tmp_path, SCORES, images=100)
    found = dg.report(tmp_path, pictures=False)
    assert found.verdict == (
        "In accuracy on 2 unseen domains, dp (+15.0 ± 2.6) is better than ERM; "
        "irm (-20.2 ± 1.5) is worse than ERM; mldg (+0.0 ± 12.8) cannot be told apart from ERM; "
        "there is no verdict on rsc against ERM (incomplete)."
    )
    assert " ".join(str(found).split()).startswith(f"toy: {found.verdict}")
    assert (tmp_path / "report.md").read_text().startswith(f"# toy\n\n{found.verdict}")
    assert f'</h1>\n<p class="verdict">{found.verdict}' in (tmp_path / "report.html").read_text()


def test_one_seed_has_no_verdict(tmp_path):
    write_sweep(tmp_path, {"erm": {"a": [0.5]}, "dp": {"a": [0.9]}}, images=100)
    assert dg.report(tmp_path).verdict.endswith("no verdict on dp (+40.0) against ERM (one seed).")


def test_differences_by_domain_are_paired_by_seed(tmp_path):
    write_sweep(tmp_path, SCORES)
    assert "Difference from ERM by domain" in str(dg.report(tmp_path, pictures=False))
    for domain in "ab":
        row = figure(tmp_path, "dp", domain, "domain_difference")
        expected = stats.ttest_rel(SCORES["dp"][domain], SCORES["erm"][domain])
        ends = [float(row["low"]), float(row["high"])]
        assert ends == pytest.approx(list(expected.confidence_interval()), abs=1e-6)
        assert row["verdict"] == ""
    assert figure(tmp_path, "rsc", "a", "domain_difference")["problem"] == "incomplete"


def write_gap_runs(folder):
    """Out of distribution, b's images of x are all taken for y, and c's are all right."""
    for scheme in (ID, OOD):
        dataset = dg.load_dataset(toy(), split_scheme=scheme)
        for unseen in "bc":

            def predict(example, scheme=scheme):
                is_lost = scheme == OOD and example.domain == "b"
                return Prediction(("y" if is_lost else example.label,), [1.0])

            place = {"unseen": unseen, "split_scheme": scheme}
            write_predicted_run(folder / f"{unseen}-{scheme}", dataset, predict, **place)


def test_a_drawn_gap_joins_its_unseen_domains_and_stands_first(tmp_path):
    write_gap_runs(tmp_path)
    data = StudyData(lambda run: dg.load_dataset(toy(), split_scheme=run.split_scheme))
    outcome = read_outcome(tmp_path, data=data)
    found = dg.report(tmp_path, pictures=False)
    gaps = {f["domain"]: f["mean"] for f in found.figures if f["quantity"] == "gap"}
    assert gaps == {None: 0.25, "b": 0.5, "c": 0}
    assert outcome.score("erm", OOD, "test", "worst").by_seed == {0: 0.5}
    assert all(f["drawn_split"] for f in found.figures)
    assert found.verdict.endswith("erm scores 75.0%; the generalisation gap of erm is 25.0 points.")
    titles = [line for line in (tmp_path / "report.md").read_text().split("\n") if "## " in line]
    assert titles[1] == "## Generalisation gap by domain, in %, on splits drawn by dg_keras"
    # 25 of b's and 15 of c's test images are of x.
    assert "x → y 62.5" in " ".join(str(type(found)(outcome)).split())


@pytest.mark.parametrize(
    ("settings", "has_sum", "expected"),
    [
        ({"sum_meta_train": True}, False, 1.0),
        ({"sum_meta_train": True, "meta_test_domains": 2}, False, 1.5),
        ({"sum_meta_train": True}, True, 3.0),
        ({"sum_meta_train": False}, False, 3.0),
    ],
)
def test_the_meta_train_loss_is_drawn_as_a_mean(tmp_path, settings, has_sum, expected):
    splits = {"test": split_of({"a": 0.5})}
    config = {"algo": "mldg", "unseen": "a", "settings": {"mldg": settings}}
    write_run(tmp_path / "run", splits, sources="pqrs", **config)
    logged = {"meta_train_loss": 3.0, "meta_test_loss": 2.0}
    logged |= {"meta_train_sum": 9.0} if has_sum else {}
    (tmp_path / "run/history.jsonl").write_text(json.dumps({"step": 1, "train": logged}))
    (panel,) = training_figures(read_outcome(tmp_path))[0].groups["mldg"]
    assert panel.curves == {"meta-train": [(1, expected)], "meta-test": [(1, 2.0)]}


def test_a_searched_scale_is_marked_beside_each_table_and_figure(tmp_path):
    for algo, is_searched in (("erm", False), ("dp", True)):
        test = split_of({"a": 0.5})
        test["domains"]["a"]["scale_searched"] = is_searched
        write_run(tmp_path / algo, {"test": test}, algo=algo, unseen="a")
    found = dg.report(tmp_path, pictures=False)
    (note,) = [note for note in found.notes if "scale was searched for dp," in note]
    assert {(f["method"], f["scale_searched"]) for f in found.figures} == {
        ("erm", False),
        ("dp", True),
    }
    main_table = (tmp_path / "report.md").read_text().split("\n## ")[1]
    assert note in main_table
    assert not any("scale" in note for note in dg.report(tmp_path / "erm", pictures=False).notes)
