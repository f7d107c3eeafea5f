"""`evaluate`, `predict`, `export` and the SavedModel all give the run's own answers."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import dg_keras as dg
from dg_keras.cli import main
from tests.training.samples import config_for, detection_config

SERVE = """
import json, pathlib, sys
import tensorflow as tf

encoded = tf.constant([path.read_bytes() for path in sorted(pathlib.Path(sys.argv[1]).iterdir())])
answers = {}
for run in sys.argv[2:]:
    model = tf.saved_model.load(run + "/saved_model")
    outputs = model.signatures["serving_default"](image_bytes=encoded)
    answers[run] = {key: value.numpy().tolist() for key, value in outputs.items()}
assert not any(name.startswith("dg_keras") for name in sys.modules)
print(json.dumps(answers, default=bytes.decode))
"""
KINDS = ("fine_tuned", "frozen", "detector")


@pytest.fixture(scope="module")
def runs(folders, boxes, backbone, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    own = shutil.copy(backbone, root)
    frozen = {"backbone": own, "freeze": "all", "scale_features": True, "hidden": [4]}
    dg.train(config_for(folders, root / "fine_tuned", export=True))
    dg.train(config_for(folders, root / "frozen", **frozen))
    dg.train(detection_config(boxes, root / "detector", export=True, score_threshold=0.07))
    (root / backbone.name).unlink()  # The run must not depend on the user's file.
    assert main(["export", "--run", str(root / "frozen")]) == 0
    return root


@pytest.fixture(scope="module")
def photos(boxes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    image = Image.open(boxes.parent / "cartoon1.png")
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    image.resize((300, 170)).save(folder / "a.jpg")
    image.resize((300, 170)).save(folder / "b.jpg", exif=sideways)
    image.convert("L").resize((40, 90)).save(folder / "c.png")
    image.convert("RGBA").rotate(30).save(folder / "d.jpg", "PNG")
    image.save(folder / "e.webp")
    image.save(folder / "f.bmp")
    return folder


@pytest.fixture(scope="module")
def served(runs, photos):
    command = [sys.executable, "-c", SERVE, photos, *KINDS]
    return json.loads(subprocess.run(command, cwd=runs, check=True, stdout=subprocess.PIPE).stdout)


def predicted(run, images, out, *more):
    assert main(["predict", f"--run={run}", f"--images={images}", f"--out={out}", *more]) == 0
    return list(csv.DictReader(out.open()))


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_served_classifier_agrees_with_predict(kind, runs, photos, served, tmp_path):
    rows = predicted(runs / kind, photos, tmp_path / "out.csv")
    assert served[kind]["label"] == [row["label"] for row in rows]
    scores = [float(row["score"]) for row in rows]
    np.testing.assert_allclose(np.max(served[kind]["probabilities"], axis=1), scores, atol=1e-5)
    assert len(set(scores)) == 6


def test_a_served_detector_agrees_with_predict_in_the_images_pixels(runs, photos, served, tmp_path):
    rows = predicted(runs / "detector", photos, tmp_path / "out.csv", f"--draw={tmp_path}")
    found, sizes = served["detector"], [(300, 170), (170, 300), (40, 90), *[(128, 128)] * 3]
    for at, (path, size) in enumerate(zip(sorted(photos.iterdir()), sizes, strict=True)):
        own, used = (
            [row for row in rows if row["image_name"] == path.name],
            found["num_detections"][at],
        )
        numbers = np.array(
            [[row[key] for key in ("score", "x1", "y1", "x2", "y2")] for row in own], float
        )
        assert found["labels"][at][:used] == [row["label"] for row in own]
        np.testing.assert_allclose(found["scores"][at][:used], numbers[:, 0], atol=1e-5)
        np.testing.assert_allclose(found["boxes"][at][:used], numbers[:, 1:], atol=1e-2)
        assert not np.any(found["boxes"][at][used:])
        assert found["count"][at] == (numbers[:, 0] > 0.07).sum()
        reach = numbers[:, 3:].max(axis=0) / size
        # A box left on the 64 px canvas could not reach this far, even in the 90 px image.
        assert reach.max() > 64 / 90 and (reach <= 1).all()
        assert Image.open(tmp_path / f"{path.name}.drawn.jpg").size == size
    counts = csv.DictReader((tmp_path / "out.counts.csv").open())
    assert [int(row["count"]) for row in counts] == found["count"]
    assert 0 < sum(found["count"]) < sum(found["num_detections"])


def test_a_frozen_backbone_predicts_what_its_cached_features_gave(runs, folders, tmp_path):
    rows = {
        row["image_name"]: row for row in predicted(runs / "frozen", folders, tmp_path / "out.csv")
    }
    for row in csv.DictReader((runs / "frozen/predictions/test.csv").open()):
        assert rows[row["image_name"]]["label"] == row["label"]
        assert float(rows[row["image_name"]]["score"]) == pytest.approx(
            float(row["score"]), abs=1e-4
        )


@pytest.mark.parametrize("kind", KINDS)
def test_evaluate_repeats_the_results(kind, runs, folders, boxes, capsys):
    results = json.loads((runs / kind / "results.json").read_text())
    assert main(["evaluate", f"--run={runs / kind}", "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert again == {key: results[key] for key in again}

    data = [f"--dataset={boxes if kind == 'detector' else folders}", "--unseen=sketch"]
    data += ["--count_threshold=0.07"] * (kind == "detector")
    assert (
        main(["evaluate", *data, f"--predictions={runs / kind}/predictions/test.csv", "--json"])
        == 0
    )
    for domain in results["splits"]["test"]["domains"].values() if kind == "detector" else ():
        del domain["scale"], domain["scales"], domain["scale_searched"]  # No file of boxes tells.
    assert json.loads(capsys.readouterr().out)["splits"] == {"test": results["splits"]["test"]}


def test_evaluate_on_data_from_other_domains_scores_all_of_it(runs, folders, tmp_path, capsys):
    shutil.copytree(folders / "sketch", tmp_path / "new_farm")
    assert main(["evaluate", f"--run={runs}/frozen", f"--dataset={tmp_path}", "--json"]) == 0
    found, results = (
        json.loads(capsys.readouterr().out),
        json.loads((runs / "frozen/results.json").read_text()),
    )
    assert found["unseen"] == ["new_farm"]
    assert found["splits"]["test"]["domains"] == {
        "new_farm": results["splits"]["test"]["domains"]["sketch"]
    }


def test_evaluate_tells_a_copy_of_its_data_from_new_data_of_the_same_domains(
    runs, folders, tmp_path, capsys
):
    def counts():
        assert main(["evaluate", f"--run={runs}/frozen", f"--dataset={copy}", "--json"]) == 0
        splits = json.loads(capsys.readouterr().out)["splits"]
        return {
            name: sum(d["count"] for d in found["domains"].values())
            for name, found in splits.items()
        }

    copy = shutil.copytree(folders, tmp_path / "copy")
    assert counts().keys() == {"val", "test"}
    next(copy.glob("neon/*/0.png")).unlink()
    assert counts() == {"test": 30}  # The 24 sketches and the 6 that validated: none that trained.


def test_predict_stops_at_twelve_bits_in_a_sixteen_bit_file(runs, tmp_path):
    Image.fromarray(np.full((32, 32), 4000, np.uint16)).save(tmp_path / "dim.png")
    with pytest.raises(dg.UserError, match="--value_range 0,4095"):
        dg.load_run(runs / "frozen").predict(tmp_path)


def test_predict_goes_on_past_a_broken_image_and_names_it(runs, photos, tmp_path, capsys):
    whole = predicted(runs / "frozen", photos, tmp_path / "whole.csv")
    mixed, out = shutil.copytree(photos, tmp_path / "mixed"), tmp_path / "out.csv"
    (mixed / "b_cut.jpg").write_bytes((photos / "a.jpg").read_bytes()[:1500])
    assert main(["predict", f"--run={runs}/frozen", f"--images={mixed}", f"--out={out}"]) == 2
    assert "b_cut.jpg" in capsys.readouterr().err
    assert list(csv.DictReader(out.open())) == whole
