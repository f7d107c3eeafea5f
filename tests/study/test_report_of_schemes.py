import pytest
from scipy import stats

from tests.study.fabricated import figure, plan_sweep, split_of, write_report, write_run

ID, OOD = "mixed-to-test", "official_with_subsampled_test"
TESTS = {
    "official": [{"UQ_1": 0.2, "KSU_1": 0.6}, {"UQ_1": 0.5, "KSU_1": 0.4}],
    OOD: [{"UQ_1": 0.2, "KSU_1": 0.6}, {"UQ_1": 0.3, "KSU_1": 0.5}],
    ID: [{"UQ_1": 0.5, "KSU_1": 0.7}, {"UQ_1": 0.62, "KSU_1": 0.7}],
}


def wheat_report(folder, schemes, absent=(), id_count=10):
    """DP scores 0.1 above ERM throughout."""
    for run in plan_sweep(folder, ["erm", "dp"], schemes, 2, folds_are="schemes", dataset="gwhd"):
        values = {d: v + 0.1 * (run.method == "dp") for d, v in TESTS[run.fold][run.seed].items()}
        test = split_of(values, id_count if run.fold == ID else 10)
        splits = {"val": split_of({"ARC_1": 0.6}), "test": test}
        if run.fold == "official":
            splits["id_test"] = split_of({"ETHZ_1": 0.8})
        shared = ["test" if run.fold == ID else "id_test"]
        results = {"metric": "detection_accuracy", "in_distribution": shared}
        config = {"algo": run.method, "seed": run.seed, "dataset": "gwhd"}
        if (run.method, run.fold, run.seed) not in absent:
            write_run(folder / run.folder, splits, results=results, **config)
    write_report(folder, pictures=False)
    return (folder / "report.md").read_text()


def test_a_scheme_has_its_ada_its_worst_domain_and_each_domain(tmp_path):
    text = wheat_report(tmp_path, ["official"])
    assert "| val | id_test (in-distribution) | test ADA | worst test domain |" in text
    assert figure(tmp_path, "erm", "official")["by_seed"] == "0=0.400000 1=0.450000"
    assert figure(tmp_path, "erm", "official", "worst")["by_seed"] == "0=0.200000 1=0.400000"
    assert figure(tmp_path, "dp", "official", "domain", domain="UQ_1")["mean"] == "0.450000"
    assert "| DP | Faster R-CNN, ResNet-50 | Domain penalisation paper | 52.6 |" in text
    assert "Generalisation gap" not in text


def test_the_gap_is_paired_by_seed_overall_and_in_each_domain(tmp_path):
    text = wheat_report(tmp_path, TESTS)
    assert "| test (in-distribution) ADA |" in text
    assert "| erm | 63.0 ± 38.1 | 40.0 ± 0.0 | 23.0 ± 38.1 |" in text
    assert "| domain | images | ID erm | ID dp | OOD erm | OOD dp | gap erm | gap dp |" in text
    assert "| UQ_1 | 10 | 56.0 ± 76.2 | 66.0 ± 76.2 | 25.0 ± 63.5 | 35.0 ± 63.5 | 31.0 ±" in text
    expected = stats.ttest_rel([0.5, 0.62], [0.2, 0.3]).confidence_interval()
    assert float(figure(tmp_path, "erm", ID, "gap", domain="UQ_1")["high"]) == pytest.approx(
        expected.high, abs=1e-6
    )
    assert "Warning" not in text


def test_a_gap_needs_both_of_its_sides(tmp_path):
    text = wheat_report(tmp_path, [ID, OOD], absent=[("dp", OOD, 1)])
    assert "| dp | 73.0 ± 38.1 | 1 of 2 missing | incomplete |" in text


def test_there_is_no_gap_between_different_test_images(tmp_path):
    assert "| other test images |" in wheat_report(tmp_path, [ID, OOD], id_count=7)
