"""A report credits no blind detector, mixes no metrics, and shows classes that are missed."""

import itertools
import json
import shutil

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Prediction
from dg_keras.metrics.scoring import by_domain
from dg_keras.runs.results import led_by, write_image_scores
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.outcome import read_outcome
from dg_keras.tasks import task_named
from tests.study.fabricated import (
    csv_rows,
    figure,
    plan_sweep,
    split_of,
    write_predicted_run,
    write_run,
)

BOX = [4, 4, 20, 20]
HIT, FALSE_ALARM, MISS, CLEAN = (1, 1), (0, 1), (1, 0), (0, 0)
BLIND = [MISS] * 20 + [CLEAN] * 180


def useful(alarms):
    return [HIT] * 20 + [FALSE_ALARM] * alarms + [CLEAN] * (180 - alarms)


def write_detector(folder, splits, *, stored=False, metric="detection_f1", group=None, **config):
    """`splits[name][domain]` holds each image's numbers of true and of confident boxes.

    A `stored` run has the files of the last release. It counts a faint box too, in every image.
    """
    task, scores, files = task_named("detection"), {}, []
    for name, domains in splits.items():
        examples, said = [], {}
        for domain, images in domains.items():
            for at, (true, predicted) in enumerate(images):
                truth = np.reshape([BOX] * true, (-1, 4)), ("fox",) * true
                examples.append(
                    Example(f"{domain}{at}", domain, b"", None, *truth, group=group and group(at))
                )
                sure = [0.9] * predicted + [0.4] * stored
                boxes = np.array([BOX] * len(sure))
                said[f"{domain}{at}"] = Prediction(("fox",) * len(sure), np.array(sure), boxes)
        judged = task.judgement(examples, said, ["fox"], count_threshold=0.3)
        judged = judged._replace(boxes=None) if stored else judged
        scores[name] = by_domain(examples, judged)
        files.append((name, examples, said, judged))
    led = led_by("detection_accuracy" if stored else metric, scores)
    results = {**led, "counting": {"threshold": 0.3}} | ({} if stored else {"selected_by": metric})
    write_run(folder, led["splits"], results=results, **config)
    for name, examples, said, judged in files:
        write_image_scores(RunFolder(folder), name, examples, judged)
        task.write_predictions(folder / f"predictions/{name}.csv", said.items())


def write_pair(folder, ours, theirs, *, stored=(False, False), **options):
    """Three seeds of `dp` and of `erm`, from functions of the seed."""
    for seed in range(3):
        for algo, images, old in zip(("dp", "erm"), (ours, theirs), stored, strict=True):
            place = {"algo": algo, "seed": seed, "unseen": ["a"], "stored": old, **options}
            write_detector(folder / f"{algo}{seed}", {"test": {"a": images(seed)}}, **place)


@pytest.mark.parametrize("stored", [(False, False), (True, False), (False, True), (True, True)])
def test_a_blind_detector_loses_whichever_version_trained_it(tmp_path, stored):
    write_pair(tmp_path, lambda _: BLIND, lambda seed: useful(30 + seed), stored=stored)
    printed = str(dg.report(tmp_path))
    expected = np.mean([40 / (40 + alarms) for alarms in (30, 31, 32)])
    assert float(figure(tmp_path, "erm", "a")["mean"]) == pytest.approx(expected, abs=1e-6)
    assert float(figure(tmp_path, "dp", "a")["mean"]) == 0
    assert [row["verdict"] for row in csv_rows(tmp_path) if row["quantity"] == "difference"] == [
        "worse"
    ]
    assert not [row for row in csv_rows(tmp_path) if row["verdict"] == "better"]
    assert "Test detection F1" in printed


def test_a_stored_run_that_cannot_be_scored_again_is_not_shown_on_another_scale(tmp_path):
    write_pair(tmp_path, lambda _: BLIND, useful, stored=(True, False))
    shutil.rmtree(tmp_path / "dp1/predictions")
    assert "dp1, cannot be scored by F1" in " ".join(dg.report(tmp_path).notes)
    assert figure(tmp_path, "dp", "a")["problem"] == "1 of 3 not scored"


def test_a_few_empty_images_make_no_blind_detector_better(tmp_path):
    def weak(seed):
        return [HIT] * (5 + seed) + [MISS] * (75 - seed) + [FALSE_ALARM] * 20

    write_pair(tmp_path, lambda _: [MISS] * 80 + [CLEAN] * 20, weak, metric="detection_accuracy")
    dg.report(tmp_path)
    difference = figure(tmp_path, "dp", quantity="difference")
    assert float(difference["images_low"]) > 0
    assert difference["verdict"] == "no verdict: the leader finds nothing"


def test_a_fold_with_no_objects_charges_false_alarms_and_earns_nothing(tmp_path):
    runs = {"erm": ([HIT] * 10, [FALSE_ALARM] * 5), "dp": ([MISS] * 10, [CLEAN] * 5)}
    for algo, folds in runs.items():
        for fold, images in zip("ab", folds, strict=True):
            splits = {"test": {fold: images}}
            write_detector(tmp_path / f"{algo}{fold}", splits, algo=algo, unseen=[fold])
    dg.report(tmp_path)
    assert [float(figure(tmp_path, algo)["mean"]) for algo in runs] == [20 / 25, 0]
    assert figure(tmp_path, "dp", "b")["problem"] == "no objects"


@pytest.mark.parametrize("size", [1, 4])
def test_the_interval_of_f1_is_that_of_all_halves_of_the_groups(tmp_path, size):
    ours = np.array([HIT] * 6 + [MISS, FALSE_ALARM, FALSE_ALARM, CLEAN, HIT, HIT])
    theirs = np.array([MISS] * 4 + [HIT] * 3 + [CLEAN, FALSE_ALARM, FALSE_ALARM, HIT, MISS])
    sides = [np.repeat(side, size, axis=0).tolist() for side in (ours, theirs)]
    write_pair(tmp_path, lambda _: sides[0], lambda _: sides[1], group=lambda at: f"{at // size}")
    differences = []
    for kept in map(np.array, itertools.product([False, True], repeat=len(ours))):
        if ours[kept, 0].any():
            f1 = [2 * side[kept].prod(axis=1).sum() / side[kept].sum() for side in (ours, theirs)]
            differences.append(f1[0] - f1[1])
    found = read_outcome(tmp_path).difference("dp", None).over_images
    assert found == pytest.approx(np.quantile(differences, [0.025, 0.975]), abs=0.04)


def test_three_more_objects_found_show_nothing(tmp_path):
    def finding(count):
        return [HIT] * count + [MISS] * (60 - count) + [CLEAN] * 200

    write_pair(tmp_path, lambda _: finding(33), lambda _: finding(30))
    assert read_outcome(tmp_path).difference("dp", None).over_images[0] == 0


@pytest.mark.parametrize("stored", [False, True])
def test_a_search_does_not_choose_the_blind_trial(tmp_path, stored):
    for run in plan_sweep(tmp_path, ["erm"], ["a"], 1, trials=2):
        images = useful(30) if run.trial else BLIND
        splits = {"val": {"p": images}, "test": {"a": images}}
        write_detector(tmp_path / run.folder, splits, stored=stored)
    outcome = read_outcome(tmp_path)
    choice = outcome.choices["erm", "a", 0]
    assert (choice.record.planned.trial, choice.validation) == (1, pytest.approx(40 / 70))
    assert ("Train anew to choose by F1" in " ".join(outcome.notes)) == stored


def test_one_image_domains_do_not_choose_the_trial(tmp_path):
    for run in plan_sweep(tmp_path, ["erm"], ["a"], 1, trials=2):
        large, tiny = (0.9, 0.0) if run.trial else (0.6, 1.0)
        val = split_of({"large": large} | dict.fromkeys("uvw", tiny), count=1)
        val["domains"]["large"]["count"] = 200
        write_run(tmp_path / run.folder, {"val": val, "test": split_of({"a": 0.5})})
    assert read_outcome(tmp_path).choices["erm", "a", 0].record.planned.trial == 1


@pytest.mark.parametrize("stored", [False, True])
def test_it_shows_recall_and_precision_by_class(tmp_path, stored):
    shapes = dg.load_dataset("shapes")
    lost, taker, *_ = shapes.classes

    def predict(example):
        return Prediction((taker if example.label == lost else example.label,), np.ones(1))

    write_predicted_run(tmp_path / "run", shapes, predict, dataset="shapes", unseen=["neon"])
    if stored:
        results = json.loads((file := tmp_path / "run/results.json").read_text())
        del results["splits"]["test"]["classes"]
        file.write_text(json.dumps(results))
    report = dg.report(tmp_path, pictures=False)
    found = {(f["quantity"], f["class"]): f["problem"] or f["mean"] for f in report.figures}
    assert (found["recall", lost], found["precision", lost]) == (0, "never predicted")
    assert (found["recall", taker], found["precision", taker]) == (1, 0.5)
    for shown in (str(report), report._repr_html_(), (tmp_path / "report.html").read_text()):
        assert "Recall and precision by class" in shown and f"by some run of erm: {lost}." in shown


def test_a_stored_runs_interval_takes_the_groups_that_its_data_has_today(tmp_path):
    rows = [f"a{at},4 4 20 20,a,slide{at // 10}" for at in range(30)]
    (data := tmp_path / "data.csv").write_text(
        "\n".join(["image_name,BoxesString,domain,group", *rows])
    )
    options = {"stored": (True, True), "dataset": str(data), "split_rule": 1}
    write_pair(tmp_path, lambda _: [HIT] * 30, lambda _: [HIT] + [MISS] * 29, **options)
    assert read_outcome(tmp_path).difference("dp", None).interval_over_images() == "unbounded"
