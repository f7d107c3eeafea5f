"""ONNX and LiteRT files of tiny runs, as the manual's scripts use them."""

import json
import logging
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from PIL import Image

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.export import onnx_file
from dg_keras.export.conversion import converter_for
from dg_keras.export.exporting import FORMATS
from dg_keras.pipeline.preprocessing import Tiling
from dg_keras.runs.run_folder import RunFolder
from tests.export import manual
from tests.training import samples

slow = pytest.mark.slow


def about(model):
    return json.loads(Path(f"{model}.json").read_text())


def names_in(model):
    """Of the input and the outputs, once the operations have proved to be the format's own."""
    if model.suffix == ".onnx":
        onnx.checker.check_model(model, full_check=True)
        graph = onnx.load(model).graph
        assert {node.domain for node in graph.node} == {""}
        return graph.input[0].name, {output.name for output in graph.output}
    codes = flatbuffer_utils.read_model(str(model)).operatorCodes
    assert schema.BuiltinOperator.CUSTOM not in {code.builtinCode for code in codes}
    file = Interpreter(str(model))
    return file.get_input_details()[0]["name"], {one["name"] for one in file.get_output_details()}


@pytest.mark.parametrize("format", FORMATS)
def test_the_first_releases_classifier_exports_quietly(format, stored, photos, capfd):
    assert main(["export", f"--run={stored.path}", f"--format={format}"]) == 0
    printed, told = capfd.readouterr()
    model = stored.path / f"model{FORMATS[format].suffix}"
    assert printed == f"{model}\n"
    assert len(told.splitlines()) == 2 and "agrees with the run. On random pictures" in told
    assert names_in(model) == ("images", {"probabilities"})
    assert (about(model)["side"], about(model)["classes"]) == (32, stored.classes)
    scores = [one.score for one in manual.assert_same_answers(stored, model, photos)]
    assert np.ptp(scores) > 0.005


@pytest.mark.parametrize("format", FORMATS)
def test_a_detector_gives_predicts_boxes_in_the_photos_pixels(format, detector, photos, tmp_path):
    model = detector.export(format, tmp_path / f"heads{FORMATS[format].suffix}")
    assert names_in(model) == ("images", {"boxes", "scores", "classes", "num_detections", "count"})
    assert "3 images of the run's data" in about(model)["checked"]
    predicted = manual.assert_same_answers(detector, model, photos)
    assert all(one.count for one in predicted)
    assert len({label for one in predicted for label in one.labels}) > 1


def test_given_images_are_read_with_the_runs_bands(stored, tmp_path):
    from tests.geo.files import write_tiff

    folder = RunFolder(shutil.copytree(stored.path, tmp_path / "run"))
    config, recorded = folder.read_config()
    choice = {"bands_by_count": {5: [3, 2, 1]}, "ranges_by_type": {"uint16": [0.0, 9000.0]}}
    folder.write_config(config, recorded.model_copy(update=choice))
    pixels = np.random.default_rng(0).integers(0, 9000, (40, 48, 5), "uint16")
    photo = write_tiff(tmp_path / "five.tif", pixels)
    model = dg.load_run(folder.path).export("onnx", tmp_path / "model.onnx", images=photo)
    assert "1 image given" in about(model)["checked"]


def test_a_corrupted_conversion_is_caught_and_the_earlier_file_stays(stored, tmp_path, monkeypatch):
    model, sound = stored.export("onnx", tmp_path / "model.onnx"), onnx_file.convert
    stored.export("onnx", model)
    before = {path: path.read_bytes() for path in tmp_path.glob("model*")}

    def with_red_for_blue(*arguments):
        file = onnx.load_from_string(sound(*arguments))
        first = next(node for node in file.graph.node if node.op_type == "Conv")
        (kernel,) = (one for one in file.graph.initializer if one.name == first.input[1])
        swapped = onnx.numpy_helper.to_array(kernel)[:, ::-1]
        kernel.CopyFrom(onnx.numpy_helper.from_array(swapped, kernel.name))
        return file.SerializeToString()

    monkeypatch.setattr(onnx_file, "convert", with_red_for_blue)
    with pytest.raises(dg.UserError, match="does not give the run's answers"):
        stored.export("onnx", model)
    assert {path: path.read_bytes() for path in tmp_path.glob("model*")} == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format=tflite", "Choose from: litert, onnx, saved_model"),
        ("--format=onnx --quantise=int4", "Did you mean 'int8'"),
        ("--quantise=int8", "need --format onnx or litert"),
        ("--format=onnx --out=.", "is a folder"),
        ("--format=onnx --out=new.tflite", "a name for LiteRT"),
        ("--out=new.onnx", "Add --format onnx"),
        ("--format=onnx --out=mine.onnx", "has no record of writing"),
        ("--format=onnx --out=mine.onnx/inside", "mine.onnx is not a folder"),
        ("--format=onnx --out=labels", "labels.json, which dg-keras has no record"),
        ("--format=onnx --out=RUN/checkpoint/new.onnx", "is part of the run"),
        ("--format=onnx --out=RUN/results", "results.json is part of the run"),
        ("--format=onnx --out=new.onnx --images=absent", "No such image"),
        ("--format=onnx --out=new.onnx --images=broken.png", "Broken image"),
    ],
)
def test_a_mistake_is_named_and_nothing_changes(
    flags, message, stored, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    own = {"mine.onnx": "mine", "labels.json": "[]", "broken.png": "no picture"}
    for name, text in own.items():
        Path(name).write_text(text)
    flags = flags.replace("RUN", str(stored.path)).split()
    assert main(["export", f"--run={stored.path}", *flags]) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == own


@pytest.mark.parametrize(("format", "package"), [("onnx", "tf2onnx"), ("litert", "ai_edge_litert")])
def test_without_the_extra_it_says_what_to_install(format, package, stored, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(
        dg.UserError, match=rf"needs {package}\..*extra {format}.*pip install .*{package}"
    ):
        stored.export(format)


@pytest.mark.parametrize("shape", [(64, 64), (40, 200), (333, 129)])
def test_the_manuals_tiles_are_predicts(shape):
    script = runpy.run_path(manual.EXAMPLES / "photos.py")
    windows = Tiling(32, 64, 16).windows(tf.constant(shape)).numpy()
    for length, ours in zip(shape, (windows[:, 0, 1::2], windows[0, :, 0::2]), strict=True):
        assert [list(tile[:2]) for tile in script["tiles_along"](length, 64, 16)] == ours.tolist()


@slow
def test_a_tiled_runs_file_takes_a_tile(boxes, tmp_path, photos):
    options = {"tile": True, "tile_overlap": 32, "tile_scale": 0.5, "score_threshold": 0.07}
    dg.train(samples.detection_config(boxes, tmp_path / "run", steps=2, augment=(), **options))
    run = dg.load_run(tmp_path / "run")
    model = run.export("onnx", tmp_path / "tile.onnx")
    assert [about(model)[key] for key in ("fit", "side", "span")] == ["tiles", 64, 128]
    Image.open(photos[-1]).resize((101, 128)).save(tmp_path / "one_tile.png")
    assert manual.assert_same_answers(run, model, [tmp_path / "one_tile.png"])[0].count
    (ours,), (theirs,) = run.predict(photos[-1:]), manual.answers(model, photos[-1:])
    gaps = np.abs(np.array(theirs["boxes"])[:, None] - ours.boxes).max(axis=2).min(axis=1)
    assert np.mean(gaps < 0.1) > 0.9 and theirs["count"] == pytest.approx(ours.count, rel=0.1)


@slow
def test_a_frozen_backbone_is_joined_and_checked_without_its_data(
    folders, backbone, photos, tmp_path
):
    data = shutil.copytree(folders, tmp_path / "data")
    frozen = {"backbone": backbone, "freeze": "all", "scale_features": True, "hidden": [4]}
    dg.train(samples.config_for(data, tmp_path / "run", **frozen))
    shutil.rmtree(data)
    run = dg.load_run(tmp_path / "run")
    model = run.export("litert")
    assert "random pictures" in about(model)["checked"]
    manual.assert_same_answers(run, model, photos)
    assert "2 images given" in about(run.export("litert", images=photos[:2]))["checked"]


@slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_run_on_features_takes_features(format, features, photos, tmp_path):
    dg.train(samples.config_for(features, tmp_path, preset="pacs_authors", algo="erm"))
    run = dg.load_run(tmp_path)
    model, row = run.export(format), np.arange(6, dtype="float32")[None] / 6
    assert names_in(model) == ("features", {"probabilities"})
    found = converter_for(format).runner(model.read_bytes())(row)["probabilities"]
    assert found.max() == pytest.approx(run.predict(row)[0].score, abs=1e-5)
    with pytest.raises(dg.UserError, match="takes vectors of 6 features"):
        run.export(format, images=photos)


@slow
def test_an_ensemble_exports(folders, backbone, photos, tmp_path):
    frozen = {"backbone": backbone, "freeze": "all", "steps": 4, "augment": ()}
    members = [tmp_path / str(seed) for seed in range(2)]
    for seed, out in enumerate(members):
        dg.train(samples.config_for(folders, out, seed=seed, **frozen))
    run = dg.load_run(dg.combine(members, how="ensemble", out=tmp_path / "both")["run"])
    for format in FORMATS:
        manual.assert_same_answers(run, run.export(format), photos)


@slow
def test_the_benchmark_finds_smaller_files_and_the_runs_own_score(folders, tmp_path, caplog):
    caplog.set_level(logging.INFO, "dg_keras")
    results = dg.train(samples.config_for(folders, tmp_path / "run", steps=40))
    benchmark = runpy.run_path(Path(__file__).parents[2] / "benchmarks/exports.py")["main"]
    rows = {row["file"]: row for row in benchmark([str(tmp_path / "run"), str(tmp_path / "out")])}
    for format in FORMATS:
        whole, half, quarter = (rows[format + kind] for kind in ("", ":float16", ":int8"))
        assert whole["accuracy"] == pytest.approx(results["splits"]["test"]["mean"])
        assert half["MB"] < 0.6 * whole["MB"] and quarter["MB"] < 0.4 * whole["MB"]
    assert caplog.text.count("(0.2 is allowed)") == 2


def test_a_saved_model_shows_a_deep_png_by_the_runs_range(stored, tmp_path):
    folder = RunFolder(shutil.copytree(stored.path, tmp_path / "run"))
    config, recorded = folder.read_config()
    twelve_bits = {"ranges_by_type": {"uint16": [0.0, 4080.0]}}
    folder.write_config(config, recorded.model_copy(update=twelve_bits))
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32), "uint8")
    deep, plain = (tf.io.encode_png(x[..., None]) for x in (pixels * np.uint16(16), pixels))
    served = tf.saved_model.load(dg.load_run(folder.path).export())
    first, second = served.serve(tf.stack([deep, plain]))["probabilities"]
    np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.parametrize("quantise", [None, "int8"])
@pytest.mark.parametrize("kind", ["stored", "detector"])
def test_an_onnx_file_answers_in_a_batch_as_for_each_image_alone(kind, quantise, request, tmp_path):
    model = request.getfixturevalue(kind).export("onnx", tmp_path / "x.onnx", quantise=quantise)
    shape, run = about(model)["input"]["shape"], onnx_file.runner(model.read_bytes())
    images = np.random.default_rng(0).uniform(0, 255, (5, *shape[1:])).astype("float32")
    together, alone = run(images), [run(image[None]) for image in images]
    assert about(model)["takes_batches"]
    for name, rows in together.items():
        np.testing.assert_allclose(rows, np.concatenate([one[name] for one in alone]), atol=1e-4)
    scores = together["scores" if kind == "detector" else "probabilities"]
    assert np.ptp(scores[:, 0]) > 1e-3
