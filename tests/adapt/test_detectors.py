"""`adapt` from end to end, on tiny detectors."""

import csv
import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import dg_keras as dg
from dg_keras.adapt import adapting, detector
from dg_keras.adapt.evidence import OLD_MODEL, Change
from dg_keras.adapt.site_scale import ScaleTrial
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.prediction import NO_BOXES, Prediction, Scale
from dg_keras.errors import UserError
from dg_keras.predict.predicting import predict_images
from dg_keras.tasks import task_named
from tests.geo import files
from tests.training import samples

KINDS = {
    "cached": {"freeze": "all", "augment": "flip", "views": 2},
    "tiled": {"tile": True, "freeze": 2, "views": 2},
    "faster_rcnn": {"detector": "faster_rcnn"},
    "retinanet": {"detector": "retinanet"},
    "yolov8": {"detector": "yolov8"},
}


def trained(root, **changes):
    data = samples.write_boxes(root / "data", per_domain=6)
    config = samples.detection_config(data, root / "run", steps=2, **{"augment": "flip", **changes})
    site = [example for example in dg.load_dataset(data).examples if example.domain == "sketch"]
    return dg.load_run(dg.train(config)["run"]), site


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("boxes"), **KINDS["cached"])


def test_counts_alone_move_the_threshold_to_where_they_were_made(tiny, tmp_path):
    run, site = tiny
    paths = [example.source for example in site]
    wanted = round(float(np.median(run.predict(paths[0], threshold=0.0)[0].scores)), 2)
    wanted += 0.01 * (wanted == run.network.score_threshold)
    counts = [item.count for item in run.predict(paths, threshold=wanted)]
    rows = [f"{path.name};{count}" for path, count in zip(paths, counts, strict=True)]
    (tmp_path / "to_check.csv").write_text("\r\n".join(["image_name;count", *rows, "neon0.png;"]))
    results = run.adapt(paths[0].parent, dataset=tmp_path / "to_check.csv", out=tmp_path / "new")
    new = dg.load_run(results["run"])
    assert [item.count for item in new.predict(paths)] == counts
    assert results["counting"] == {"threshold": new.network.score_threshold, "source": "site"}
    assert results["adaptation"]["kept"] == detector.NEW_THRESHOLD
    assert all(map(np.array_equal, new.network.get_weights(), run.network.get_weights()))
    assert "fitted to the site" in results.table() and "test" not in results["splits"]


def test_the_sheet_of_an_assessment_mends_the_counts_of_its_own_site_only(tiny, tmp_path):
    run, sketches = (
        tiny[0],
        [e for e in dg.load_dataset("shapes_boxes").examples if e.domain == "sketch"],
    )
    for folder, part in {"field": sketches[10:40], "other": sketches[40:70]}.items():
        (tmp_path / folder).mkdir()
        for at, example in enumerate(part):
            (tmp_path / folder / f"{at}.png").write_bytes(example.source)
    field = tmp_path / "field"
    wanted = round(float(np.median(run.predict(field / "0.png", threshold=0.0)[0].scores)), 2)
    wanted += 0.01 * (wanted == run.network.score_threshold)
    truth = {item.image_name: item.count for item in run.predict(field, threshold=wanted)}
    run.assess(field, out=tmp_path / "site")
    with (tmp_path / "site/to_check.csv").open() as file:
        rows = [
            f"{r['image_name']},{truth[r['image_name']]},{r['checksum']}"
            for r in csv.DictReader(file)
        ]
    (emailed := tmp_path / "emailed.csv").write_text(
        "\n".join(["image_name,count,checksum", *rows])
    )
    assert len(rows) == 20
    with pytest.raises(UserError, match="another site's"):
        run.adapt(tmp_path / "other", dataset=emailed, out=tmp_path / "new")
    cells = [row.split(",") for row in rows]
    boxed = [f"{name},2 2 30 30,{run.classes[0]},{checksum}" for name, _, checksum in cells]
    header = "image_name,BoxesString,LabelsString,checksum"
    (tmp_path / "boxed.csv").write_text("\n".join([header, *boxed]))
    with pytest.raises(UserError, match="another site's"):
        run.adapt(tmp_path / "other", dataset=tmp_path / "boxed.csv", out=tmp_path / "new")
    new = dg.load_run(run.adapt(field, dataset=emailed, out=tmp_path / "new")["run"])
    assert {item.image_name: item.count for item in new.predict(field)} == truth


def test_counts_with_no_checksums_must_fit_a_model_that_works(tiny, tmp_path, monkeypatch):
    run, data = dg.load_run(tiny[0].path), tiny[1][0].source.parent
    paths = sorted(path for path in data.glob("*.png") if "sketch" not in path.name)
    threshold = float(np.median(run.predict(paths[0], threshold=0.0)[0].scores))
    found = run.predict(paths, threshold=threshold)
    counts = {path.name: item.count for path, item in zip(paths, found, strict=True)}
    rows = [f"{name},{5 * max(counts.values()) - count}" for name, count in counts.items()]
    (sheet := tmp_path / "sent.csv").write_text("\n".join(["image_name,count", *rows]))
    counting = partial(predict_images, threshold=threshold)
    monkeypatch.setattr("dg_keras.adapt.site_data.predict_images", counting)
    monkeypatch.setattr("dg_keras.adapt.site_data.weakness_of", lambda *_, **__: None)
    with pytest.raises(UserError, match="holds no checksums, and seems to be another site's"):
        run.adapt(data, dataset=sheet, out=tmp_path / "new")


def test_copies_that_were_saved_anew_are_one_images_evidence(tiny, tmp_path):
    run, site = tiny
    rows = ["image_name,count"]
    for at, example in enumerate(site[:3]):
        for quality in (98, 95, 92):
            Image.open(example.source).convert("RGB").save(
                tmp_path / f"{at}_{quality}.jpg", quality=quality
            )
            rows.append(f"{at}_{quality}.jpg,50")
    (tmp_path / "counts.csv").write_text("\n".join(rows))
    found = run.adapt(dataset=tmp_path / "counts.csv", out=tmp_path / "new")["adaptation"]
    assert found["kept"] == OLD_MODEL and found["notes"][1].startswith("No change can be tested")


def test_the_count_of_a_whole_mosaic_is_refused(tiny, tmp_path):
    files.write_tiff(
        tmp_path / "map.tif", np.tile(np.asarray(Image.open(tiny[1][0].source)), (8, 8, 1))
    )
    (tmp_path / "counts.csv").write_text("image_name,count\nmap.tif,100")
    with pytest.raises(UserError, match=r"scale of .*map\.tif|map\.tif is a mosaic"):
        tiny[0].adapt(dataset=tmp_path / "counts.csv", out=tmp_path / "new")


def test_images_alone_settle_the_scale_at_which_the_new_run_reads(tiny, tmp_path, monkeypatch):
    def search(trial, examples):
        return [Prediction((), np.zeros(0), NO_BOXES, scale=Scale(2, "search")) for _ in examples]

    monkeypatch.setattr(ScaleTrial, "_search", search)
    run, site = tiny
    results = run.adapt([example.source for example in site], out=tmp_path / "new", score=False)
    assert results["adaptation"]["scale"] == 2 and "is 2, by a search" in results.table()
    new = dg.load_run(results["run"]).model
    assert (new.whole_predictor.tiling.span, new.predictor.tiling) == (64, None)


def wide_photos(site, folder):
    """Each shows nine of the site's photos, with boxes as large as the training boxes."""
    folder.mkdir()
    for at, example in enumerate(site):
        parts = [np.asarray(Image.open(site[(at + n * n) % len(site)].source)) for n in range(9)]
        rows = [np.hstack(parts[start : start + 3]) for start in (0, 3, 6)]
        Image.fromarray(np.roll(np.vstack(rows), 40 * at, 1)).save(path := folder / f"{at}.png")
        yield replace(example, source=path)


@pytest.mark.slow
def test_boxes_settle_the_scale_of_wide_photos_and_the_exports_follow(tiny, tmp_path, monkeypatch):
    site, config = tiny[1], shutil.copytree(tiny[0].path, tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace("export: false", "export: true"))
    run = dg.load_run(config.parent)
    side = run.model.recorded.box_side
    boxes = np.array([[10, 10, 10 + side, 10 + side], [200, 300, 200 + side, 300 + side]])
    keys = {"boxes": boxes, "box_labels": (run.classes[0],) * 2}
    wide = [replace(example, **keys) for example in wide_photos(site, tmp_path / "wide")]
    monkeypatch.setattr(detector, "STEP_LIMITS", (6, 6))
    monkeypatch.setattr(detector.CrossValidation, "choose", lambda *_: (detector.NEW_BOTH, {}))
    results = run.adapt(dataset=dg.DomainDataset("site", "detection", wide), out=tmp_path / "new")
    assert results["adaptation"]["scale"] == 1
    new = dg.load_run(results["run"])
    assert new.evaluate(split="val")["splits"]["val"] == results["splits"]["val"]

    paths = [example.source for example in wide[:2]]
    serve = tf.saved_model.load(str(new.path / "saved_model")).signatures["serving_default"]
    served = serve(image_bytes=tf.constant([path.read_bytes() for path in paths]))
    for row, found in enumerate(new.predict(paths, threshold=0.0)):
        np.testing.assert_allclose(served["boxes"][row, :20], found.boxes[:20], atol=0.01)
    pytest.importorskip("tf2onnx")
    about = json.loads(Path(f"{new.export('onnx')}.json").read_text())
    assert (about["fit"], about["span"]) == ("tiles", 128)


def loss_on(run, site):
    models, paths = task_named("detection").models, [e.source for e in site]
    facts = facts_of(site)
    load = models.loader(run.config, site, paths, run.classes, facts, ())
    seeds = tf.zeros(len(site), tf.uint32)
    batch = {**load(tf.range(len(site), dtype=tf.int64), seeds), "seeds": seeds}
    return float(np.mean(tf.function(lambda: run.network.example_losses(batch), autograph=False)()))


def assert_only_the_head_learns(run, site, out, monkeypatch):
    """Two steps of training find no object, so the choice is made here."""
    monkeypatch.setattr(detector, "STEP_LIMITS", (6, 6))
    monkeypatch.setattr(detector.CrossValidation, "choose", lambda *_: (detector.NEW_BOTH, {}))
    tuned, tune = [], detector.HeadTuner.tune
    monkeypatch.setattr(
        detector.HeadTuner,
        "tune",
        lambda self, own, *rest: tuned.append(own) or tune(self, own, *rest),
    )
    results = run.adapt(dataset=dg.DomainDataset("site", "detection", site), out=out)
    assert [len(own) for own in tuned] == [4, 4, 4, 6]
    new = dg.load_run(results["run"])
    head = set(map(id, detector.head_variables(run.network)))
    pairs = zip(run.network.weights, new.network.weights, strict=True)
    changed = {id(old) for old, ours in pairs if not np.array_equal(old, ours)}
    assert changed and changed <= head
    assert loss_on(new, site) < loss_on(run, site)
    return new


@pytest.mark.slow
def test_boxes_refit_the_head_on_cached_maps(tiny, tmp_path, monkeypatch):
    assert_only_the_head_learns(*tiny, tmp_path / "new", monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("kind", list(KINDS)[1:])
def test_every_kind_of_detector_adapts(kind, tmp_path, monkeypatch):
    run, site = trained(tmp_path, **KINDS[kind])
    assert len(detector.head_variables(run.network)) < len(run.network.trainable_weights)
    new = assert_only_the_head_learns(run, site, tmp_path / "new", monkeypatch)
    assert (
        new.evaluate(split="val")["splits"]["val"]["mean"] == new.results["splits"]["val"]["mean"]
    )


@pytest.mark.slow
def test_a_head_that_diverges_is_dropped(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(detector, "RATE_LIMITS", (np.inf, np.inf))
    run, site = tiny
    results = run.adapt(dataset=dg.DomainDataset("site", "detection", site), out=tmp_path / "new")
    assert detector.NEW_HEAD not in results["adaptation"]["cross_validation"]
    assert all(
        map(np.array_equal, dg.load_model(results["run"]).get_weights(), run.network.get_weights())
    )


def test_only_cached_maps_of_the_old_splits_are_scored_unasked(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(adapting, "MOST_NEW_PIXELS", 0)
    run, photos = tiny[0], [example.source for example in tiny[1]]
    assert "val" in run.adapt(photos, out=tmp_path / "cached")["splits"]
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "empty"))
    assert run.adapt(photos, out=tmp_path / "bare")["splits"] == {}


@pytest.mark.parametrize("has_answers", [True, False])
def test_val_is_sampled_only_beside_the_old_models_answers(
    tiny, tmp_path, monkeypatch, has_answers
):
    old = shutil.copytree(tiny[0].path, tmp_path / "old")
    if not has_answers:
        shutil.rmtree(old / "predictions")
    asked, real = [], adapting.DomainScales.predict
    monkeypatch.setattr(adapting.DomainScales, "predict", lambda *x: asked.append(1) or real(*x))
    monkeypatch.setattr(adapting.NewRun, "_is_quick", lambda *_: False)
    monkeypatch.setattr(detector, "refit", lambda *_: Change(kept="a copy"))
    site = dg.DomainDataset("site", "detection", tiny[1])
    results = dg.load_run(old).adapt(dataset=site, out=tmp_path / "new")
    assert bool(asked) == ("On a sample of" in results.table()) == has_answers
