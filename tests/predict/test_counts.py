"""What `predict` counts, and what it does to the files that it writes."""

import csv
import shutil
from itertools import islice

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.data.prediction import Prediction
from dg_keras.predict.detector import BoxPredictor
from dg_keras.tasks import task_named
from dg_keras.training.selection import choose_threshold
from tests.training.samples import TINY_FCOS, detection_config

THRESHOLD = 0.03


def rows_of(path):
    return list(csv.DictReader(path.open()))


@pytest.fixture(scope="module")
def run(boxes, tmp_path_factory):
    """Barely trained, so that far more boxes pass its threshold than its limits allow."""
    limits = {"max_detections": 3, "candidates": 4, "score_threshold": THRESHOLD}
    fcos = TINY_FCOS | limits | {"distance_activation": "softplus"}
    config = detection_config(boxes, tmp_path_factory.mktemp("run"), fcos=fcos, steps=1)
    return dg.load_run(dg.train(config.replace(export=True))["run"])


@pytest.fixture
def site(boxes, tmp_path):
    (folder := tmp_path / "site").mkdir()
    for number in range(3):
        shutil.copy(boxes.parent / f"cartoon{number}.png", folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def unlimited(run):
    network = dg.load_model(run.path)
    network.max_detections, network.candidates, network.min_score = 1000, 1000, 0.0
    size = run.config.image_size

    def scores(path):
        pixels = tf.image.resize(np.asarray(Image.open(path))[None], (size, size), antialias=True)
        return network(pixels)["scores"][0].numpy()

    return scores


def test_predict_and_the_saved_model_count_past_every_limit(run, site, unlimited):
    paths = sorted(site.iterdir())
    expected = [int((unlimited(path) > THRESHOLD).sum()) for path in paths]
    assert min(expected) > 10
    assert [item.count for item in run.predict(site)] == expected
    serve = tf.saved_model.load(str(run.path / "saved_model")).signatures["serving_default"]
    served = serve(image_bytes=tf.constant([path.read_bytes() for path in paths]))
    assert served["count"].numpy().tolist() == expected


def test_a_threshold_below_min_score_gives_its_own_count(run, site, unlimited):
    strict, scores = dg.load_run(run.path), unlimited(site / "0.png")
    strict.network.min_score = 0.9
    threshold = float(np.mean(scores[7:9]))
    assert strict.predict(site / "0.png", threshold=threshold)[0].count == 8


def test_a_benchmarks_limit_holds_for_its_scores_but_not_for_its_counts(run, boxes):
    examples = [e for e in dg.load_dataset(boxes).examples if e.domain == "sketch"]
    found = run.model.predictor.by_name(examples, [example.source for example in examples])
    assert {len(each.within_limits.labels) for each in found.values()} == {3}
    excess = [len(found[e.name].above(THRESHOLD).labels) - len(e.boxes) for e in examples]
    limited = {name: each.within_limits for name, each in found.items()}
    expected = task_named("detection").score_split(examples, limited, run.classes)["metrics"]
    metrics = run.results["splits"]["test"]["metrics"]
    assert metrics["count_bias"] == pytest.approx(np.mean(excess)) and np.mean(excess) > 3
    assert metrics["ap50"] == expected["ap50"]


def test_the_threshold_is_not_chosen_on_capped_counts(run):
    scores, network = np.linspace(0.495, 0.005, 50), dg.load_model(run.path)
    network.score_threshold = 0.5
    predictor = BoxPredictor(network, run.classes, 64)
    example = dg.Example("a", "north", b"", boxes=np.ones((20, 4)), box_labels=("x",) * 20)

    def predict(examples):
        """Ten slots, and more only for boxes that count."""
        kept = scores[: max(10, np.sum(scores > predictor.complete_above))]
        cut = min(scores[9], predictor.complete_above)
        return {"a": Prediction(("x",) * len(kept), kept, [[0, 0, 1, 1]] * len(kept), None, cut)}

    config = run.config.replace(settings={"fcos": {}}, choose_threshold=True)
    keys, found = choose_threshold(predictor, config, [], [example], predict)
    assert keys["counting"]["threshold"] == 0.3
    assert len(found["a"].labels) == 20


def test_two_folders_are_both_counted_and_a_backup_is_not(run, site, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = [item.count for item in run.predict(site)]
    shutil.copytree(site, site / "backup")
    (tmp_path / "other").mkdir()
    (site / "backup/2.png").rename(tmp_path / "other/0.png")
    (site / "2.png").unlink()
    flags = ["--images=site", "--images=other", "--out=found.csv"]
    assert main(["predict", f"--run={run.path}", *flags]) == 0
    assert f"Predicted 3 images: {sum(counts)} objects." in capsys.readouterr().out
    rows = {row["image_name"]: int(row["count"]) for row in rows_of(tmp_path / "found.counts.csv")}
    assert rows == dict(zip(["site/0.png", "site/1.png", "other/0.png"], counts, strict=True))
    copies = {row["image_name"] for row in rows_of(tmp_path / "found.copies.csv")}
    assert copies == {"site/backup/0.png", "site/backup/1.png"}
    assert {row["image_name"] for row in rows_of(tmp_path / "found.csv")} == {*rows, *copies}


def test_a_listed_copy_has_an_answer_in_its_place(run, site):
    paths = [site / "0.png", site / "1.png", shutil.copy(site / "0.png", site / "again.png")]
    first, _, again = run.predict(paths)
    assert (first.copy_of, again.copy_of, again.count) == (None, str(paths[0]), first.count)


@pytest.mark.parametrize("name", ["found.csv", "found.counts.csv", "found.json", "gallery.html"])
def test_a_rerun_replaces_only_its_own_unchanged_files(run, site, tmp_path, name):
    files = {"out": tmp_path / "found.csv", "coco": tmp_path / "found.json", "draw": tmp_path}
    run.predict(site / "0.png", **files)
    run.predict(site, **files)
    (tmp_path / name).write_text(edited := (tmp_path / name).read_text() + "checked by Anna\n")
    with pytest.raises(dg.UserError, match=f"{name}, which has been changed"):
        run.predict_each(site, **files)
    assert (tmp_path / name).read_text() == edited


@pytest.mark.parametrize("flag", ["out", "draw"])
def test_another_sites_result_is_not_replaced_though_its_names_match(run, site, tmp_path, flag):
    run.predict(site, **{flag: tmp_path / "found"})
    for path in site.iterdir():
        Image.open(path).rotate(90).save(path)
    with pytest.raises(dg.UserError, match="made from other data"):
        run.predict_each(site, **{flag: tmp_path / "found"})


def test_taking_exactly_every_item_writes_the_files(run, site, tmp_path):
    items = run.predict_each(site, out=tmp_path / "found.csv")
    counts = [item.count for item in islice(items, 3)]
    assert [int(row["count"]) for row in rows_of(tmp_path / "found.counts.csv")] == counts


def test_stopping_early_keeps_the_rows_but_gives_no_total(run, site, tmp_path):
    (side := tmp_path / "side.csv").write_text("image,plot\n0.png,1\n1.png,1\n2.png,1\n")
    files = {"out": tmp_path / "out/found.csv", "side_csv": side, "total_by": "plot"}

    def written():
        return {path.name: path.read_text() for path in tmp_path.glob("out/*.csv")}

    first = next(run.predict_each(site, **files))
    assert written().keys() == {"found.csv", "found.partial.counts.csv"}
    assert int(rows_of(tmp_path / "out/found.partial.counts.csv")[0]["count"]) == first.count
    run.predict(site, **files)
    assert (whole := written()).keys() == {
        "found.csv",
        "found.counts.csv",
        "found.scales.csv",
        "found.totals.csv",
    }
    next(run.predict_each(site, **files))
    assert written().items() > whole.items() and "found.partial.csv" in written()


def test_a_gallery_does_not_say_where_a_broken_image_lies(run, site, tmp_path):
    (site / "cut.png").write_text("no picture")
    with pytest.raises(dg.UserError, match=r"cut\.png"):
        run.predict(site, draw=tmp_path / "out")
    page = (tmp_path / "out/gallery.html").read_text()
    assert "Broken image cut.png" in page and str(tmp_path) not in page


def test_a_wide_photo_is_counted_by_windows_and_a_sharp_one_whole(run, site, tmp_path):
    pixels = np.asarray(Image.open(site / "0.png"))
    Image.fromarray(np.tile(pixels, (1, 8, 1))).save(wide := tmp_path / "wide.png")
    Image.fromarray(pixels).resize((1024, 1024)).save(sharp := tmp_path / "sharp.png")
    one, whole = run.predict([site / "0.png", sharp])
    (windowed,) = run.predict(wide, scale=1)
    assert windowed.count == pytest.approx(8 * one.count, rel=0.25) and windowed.boxes.max() > 1000
    assert whole.count == pytest.approx(one.count, rel=0.1) and whole.scale == 0.125
    assert run.predict(wide, scale="off")[0].count < windowed.count / 2


def test_a_smaller_copy_gets_its_originals_rows_in_its_own_pixels(run, tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (6, 6, 3), "uint8")
    photo = Image.fromarray(coarse).resize((128, 128), Image.Resampling.BICUBIC)
    (site := tmp_path / "site").mkdir()
    photo.save(site / "a.png")
    photo.resize((96, 96)).save(site / "a small.png")
    run.predict(site, out=tmp_path / "found.csv")
    assert run.copies == {"a small.png": "a.png"}
    rows = rows_of(tmp_path / "found.csv")
    original, copy = (
        np.array([float(row["x2"]) for row in rows if row["image_name"] == name])
        for name in ("a.png", "a small.png")
    )
    np.testing.assert_allclose(copy, 0.75 * original, rtol=1e-5)
