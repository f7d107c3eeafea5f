"""A classifier's rows: the runner-up, what is unfamiliar, and what is accepted."""

import csv
import json
import shutil

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.assess.sample import queued
from dg_keras.cli import main
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.predict.classified import Classified, classified_rows
from dg_keras.tasks import task_named
from tests.training import samples


def answer_to(probabilities, classes="abc", unfamiliar=False, min_confidence=None):
    probabilities, classes = np.float32(probabilities), list(classes)
    seen = Observation(np.zeros((1, 2)), probabilities=probabilities)
    said = Prediction((classes[probabilities.argmax()],), probabilities.max(), observation=seen)
    return Classified.of("x.png", said, classes, unfamiliar, min_confidence)


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.fixture(scope="module")
def run(features, tmp_path_factory):
    return dg.load_run(
        dg.train(samples.config_for(features, tmp_path_factory.mktemp("run")))["run"]
    )


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ([0.25, 0.125, 0.625], ("c", "a", 0.25)),
        ([0.5, 0.5], ("a", "b", 0.5)),
        ([1, 0, 0], ("a", "b", 0)),
        ([1], ("a", None, None)),
    ],
)
def test_the_runner_up_is_the_likeliest_other_class(probabilities, expected):
    answer = answer_to(probabilities, "abc"[: len(probabilities)])
    assert (answer.label, answer.runner_up, answer.runner_up_score) == expected
    assert answer.accepted is None


@pytest.mark.parametrize(
    ("unfamiliar", "min_confidence", "accepted"),
    [(False, 0.9, True), (False, 0.9001, False), (True, 0, False), (None, 0, False)],
)
def test_only_what_is_sure_and_known_to_be_familiar_is_accepted(
    unfamiliar, min_confidence, accepted
):
    assert answer_to([0.9, 0.1], "ab", unfamiliar, min_confidence).accepted is accepted


def test_new_columns_come_last_and_stay_text_and_the_file_can_be_scored(tmp_path):
    with classified_rows(path := tmp_path / "found.csv", with_accepted=True) as add:
        add(answer_to([0.9, 0.1], ["a", "=b"], min_confidence=0.9))
        add(answer_to([1], "a", unfamiliar=None, min_confidence=0.9))
    assert path.read_text().splitlines() == [
        "image_name,label,score,runner_up,runner_up_score,unfamiliar,accepted",
        "x.png,a,0.9,'=b,0.1,0,1",
        "x.png,a,1.0,,,,0",
    ]
    assert task_named("classification").read_predictions(path)["x.png"].labels == ("a",)


def test_predict_accepts_the_images_that_assess_certified(run, tmp_path):
    rows = np.random.default_rng(0).normal(size=(300, 6)) + np.tile(2 * np.eye(3, 6), (100, 1))
    rows[:20] = [-9, -9, -9, 0, 0, 0]
    items = run.predict(rows)
    assert all(item.unfamiliar for item in items[:20])
    middle = np.median([item.score for item in items])
    true = {x.image_name: x.label if x.score > middle else x.runner_up for x in items}
    lines = [f"{name},{true[name]}" for name in queued(true, 0)[:250]]
    (sheet := tmp_path / "sheet.csv").write_text("\n".join(["image_name,label", *lines]))

    found = run.assess(rows, out=tmp_path / "site", checked=sheet, max_error=0.05)
    accept = json.loads(json.dumps(found))["accept"]
    flag = f"--min_confidence {accept['min_confidence']}"
    assert flag in str(found) and "--min_confidence" in found.files["page"].read_text("utf-8")
    again = run.predict(rows, min_confidence=accept["min_confidence"], out=tmp_path / "found.csv")
    assert 0.3 < np.mean([item.accepted for item in again]) == accept["share"] < 0.55
    written = [(row["label"], row["accepted"]) for row in rows_of(tmp_path / "found.csv")]
    assert written == [(x.label, str(int(y.accepted))) for x, y in zip(items, again, strict=True)]
    assert not any(item.accepted for item in run.predict(rows[:20], min_confidence=0))


def test_a_run_without_a_reference_makes_one_only_to_accept(run, tmp_path):
    older = dg.load_run(shutil.copytree(run.path, tmp_path / "older"))
    (older.path / "reference.npz").unlink()
    rows = np.array([[3.0, 0, 0, 0, 0, 0], [-9, -9, -9, 0, 0, 0]])
    older.predict(rows, out=tmp_path / "found.csv")
    assert [list(row.items())[-1] for row in rows_of(tmp_path / "found.csv")] == 2 * [
        ("unfamiliar", "")
    ]
    assert [item.accepted for item in older.predict(rows, min_confidence=0)] == [True, False]


@pytest.mark.parametrize("value", [90, -0.1, np.nan, "high"])
def test_a_confidence_that_is_no_score_is_refused(value, run):
    with pytest.raises(dg.UserError, match="from 0 to 1"):
        run.predict(np.eye(6), min_confidence=value)


def test_a_detector_is_refused(run_folder, tmp_path, capsys):
    flags = [f"--run={run_folder}", f"--images={tmp_path}", f"--out={tmp_path}/found.csv"]
    assert main(["predict", *flags, "--min_confidence=0.5"]) == 2
    assert "give --threshold" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_marks_rows_and_cards_and_goes_past_a_broken_image(
    folders, backbone, tmp_path, capsys
):
    frozen = {"backbone": backbone, "freeze": "all", "scale_features": True, "augment": ()}
    dg.train(samples.config_for(folders, tmp_path / "run", **frozen))
    site = shutil.copytree(folders / "cartoon", tmp_path / "site")
    (site / "broken.png").write_bytes(b"no image")
    flags = [f"--run={tmp_path}/run", f"--images={site}", f"--out={tmp_path}/found.csv"]
    assert main(["predict", *flags, f"--draw={tmp_path}/drawn", "--min_confidence=0"]) == 2
    rows = rows_of(tmp_path / "found.csv")
    assert len(rows) == 24 and all(row["accepted"] != row["unfamiliar"] for row in rows)
    accepted = sum(row["accepted"] == "1" for row in rows)
    assert f"{accepted} accepted, and {24 - accepted} for review" in capsys.readouterr().out
    page = (tmp_path / "drawn/gallery.html").read_text(encoding="utf-8")
    assert (page.count("Runner-up: "), page.count(">Accepted<")) == (24, accepted)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["ensemble", "average"])
def test_a_combined_run_tells_what_is_unfamiliar(how, run, features, tmp_path):
    dg.train(samples.config_for(features, tmp_path / "second", lr=0.01))
    dg.combine(run, tmp_path / "second", how=how, out=tmp_path / "both")
    items = dg.load_run(tmp_path / "both").predict(np.array([[3.0] + [0] * 5, [-9] * 3 + [0] * 3]))
    assert [item.unfamiliar for item in items] == [False, True]
    assert all(item.runner_up_score <= item.score for item in items)
