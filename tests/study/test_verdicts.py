"""A verdict must survive other seeds, and other test images."""

import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import dg_keras as dg
from dg_keras.data.prediction import Prediction
from tests.study.fabricated import figure, write_predicted_run, write_scored_run


def difference(folder, quantity="difference"):
    (found,) = [f for f in dg.report(folder).figures if f["quantity"] == quantity]
    return found


def write_pairs(folder, gains, images=105, **options):
    """In each seed, dp gets so many more of the images right than ERM does."""
    for seed, gain in enumerate(gains):
        for algo, right in (("erm", 50), ("dp", 50 + gain)):
            values = {"a": [at < right for at in range(images)]}
            place = {"algo": algo, "seed": seed, "unseen": "a"}
            write_scored_run(folder / f"{algo}{seed}", values, **place, **options)


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([-3, -3, -3], "not distinguishable"),
        ([3, 3, 3, 4], "not distinguishable"),
        ([20, 21, 20], "better"),
        ([-20, -21, -20], "worse"),
        ([40, 0, 20], "not distinguishable"),
        ([20, 20], "no verdict: the seeds do not vary"),
        ([20], "no verdict: one seed"),
    ],
)
def test_both_intervals_must_exclude_zero(tmp_path, gains, verdict):
    write_pairs(tmp_path, gains)
    found = difference(tmp_path)
    assert found["verdict"] == verdict
    assert found["images_low"] < np.mean(gains) / 105 < found["images_high"]
    assert "over images" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("size", "verdict"),
    [(2, "better"), (10, "not distinguishable"), (25, "no verdict: too few test images or groups")],
)
def test_groups_are_resampled_whole(tmp_path, size, verdict):
    write_pairs(tmp_path, [20, 21, 20], groups=lambda at: f"plot {at // size}")
    assert difference(tmp_path)["verdict"] == verdict


def test_domains_weigh_the_same_in_the_resampling_as_in_the_score(tmp_path):
    """Over all images dp loses; over domains it wins."""
    for algo, small, large in (("erm", 10, 300), ("dp", 40, 240)):
        values = {"a": np.arange(50) < small, "b": np.arange(600) < large}
        write_scored_run(tmp_path / algo, values, algo=algo)
    found = difference(tmp_path)
    assert found["mean"] == pytest.approx(0.25)
    assert 0 < found["images_low"] < 0.25 < found["images_high"] < 0.4


def test_detectors_are_also_compared_by_ap50_and_count_error(tmp_path):
    ap50 = {"erm": [0.5, 0.52, 0.51], "dp": [0.7, 0.73, 0.71]}
    for algo, size in (("erm", 5), ("dp", 2)):
        for seed in range(3):
            errors = [size + seed * (algo == "dp")] + [size, -size] * 10
            others = {"count_errors": errors, "ap50": ap50[algo][seed], "unseen": "a"}
            values = {"a": [0.5] * 21}
            write_scored_run(tmp_path / f"{algo}{seed}", values, algo=algo, seed=seed, **others)
    counts, precision = (difference(tmp_path, f"{key}_difference") for key in ("count_mae", "ap50"))
    assert (counts["mean"], counts["verdict"]) == (pytest.approx(-3 + 1 / 21), "better")
    assert counts["images_low"] < counts["mean"] < counts["images_high"] < -2.5
    expected = stats.ttest_rel(ap50["dp"], ap50["erm"]).confidence_interval()
    assert (precision["low"], precision["high"]) == pytest.approx(tuple(expected))
    assert precision["verdict"] == "no verdict: not resampled"
    assert figure(tmp_path, "erm", "a", "count_mae")["mean"] == "5.000000"
    latex = (tmp_path / "report.tex").read_text()
    assert "boldmath 2.05" in latex and "boldmath 5.00" not in latex


def test_runs_without_image_scores_fall_back_on_their_predictions_and_data(tmp_path):
    for name in (f"{d}/{label}/{at}.png" for d in "ab" for label in "xy" for at in range(20)):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "data" / name)
    dataset = dg.load_dataset(tmp_path / "data")
    for algo, seed, right in [("erm", s, 5) for s in range(3)] + [
        ("dp", 0, 16),
        ("dp", 1, 15),
        ("dp", 2, 15),
    ]:

        def predict(example, right=right):
            return Prediction((example.label if int(example.source.stem) < right else "z",), [1])

        config = {"algo": algo, "seed": seed, "unseen": "a", "dataset": tmp_path / "data"}
        write_predicted_run(tmp_path / f"runs/{algo}{seed}", dataset, predict, **config)
    assert difference(tmp_path / "runs")["verdict"] == "better"
    shutil.rmtree(tmp_path / "data")
    assert difference(tmp_path / "runs")["verdict"] == "no verdict: no image scores"
    assert "cannot be resampled" in (tmp_path / "runs/report.md").read_text()


def test_image_scores_that_are_not_the_runs_own_give_no_verdict(tmp_path):
    write_pairs(tmp_path, [20, 21, 20])
    shutil.copy(tmp_path / "dp0/scores/test.csv", tmp_path / "dp1/scores")
    assert difference(tmp_path)["verdict"] == "no verdict: no image scores"
