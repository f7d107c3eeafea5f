"""`frozen_precision=auto`: the check on the user's images, and what then predicts."""

import random

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.backend.devices import Devices
from dg_keras.networks.backbones import engine
from dg_keras.networks.backbones.engine import Engine
from dg_keras.training import engine_choice
from dg_keras.training.plan import make_plan
from tests.manual import rows_of
from tests.training.samples import config_for, detection_config
from tests.training.tiny_transformer import frozen, stand_in

pytestmark = pytest.mark.skipif(not Engine.nearest("float32"), reason="it needs OpenVINO")


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "computes_in_bfloat16", lambda: False)
    return stand_in(monkeypatch, tmp_path, depth=2)  # The first block is never in int8.


def config_of(tmp_path, sources, unseen, **changes):
    """Make noisy images, which stray from one image by as many levels as their domain's number."""
    noise = np.random.default_rng(0)
    usual = noise.uniform(0, 255, (32, 32, 3))
    for domain, spread in (("a", sources), ("b", sources), ("sketch", unseen)):
        for number in range(12):
            folder = tmp_path / "data" / domain / "xy"[number % 2]
            folder.mkdir(parents=True, exist_ok=True)
            pixels = (usual + noise.normal(0, spread, usual.shape)).clip(0, 255)
            Image.fromarray(np.uint8(pixels)).save(folder / f"{number}.png")
    keys = {"frozen_precision": "auto", "pretrained": True, "split_rule": 1, **changes}
    return frozen(config_for, tmp_path / "data", tmp_path / "run", **keys)


@pytest.mark.parametrize(
    ("sources", "unseen", "chosen"), [(200, 0.3, "int8"), (0.3, 200, "float32")]
)
def test_int8_is_taken_unless_it_drowns_what_tells_the_source_images_apart(
    sources, unseen, chosen, tmp_path
):
    assert make_plan(config_of(tmp_path, sources, unseen)).recorded.engine == f"openvino-{chosen}"


def test_a_detector_takes_int8_though_its_photos_are_alike(boxes, tmp_path):
    random = np.random.default_rng(0)
    for photo in boxes.parent.glob("*.png"):
        shape = np.shape(Image.open(photo))
        Image.fromarray(np.uint8(100 + (random.random(shape) < 0.01))).save(photo)
    keys = {"frozen_precision": "auto", "pretrained": True, "split_rule": 1}
    config = frozen(detection_config, boxes, tmp_path / "run", **keys)
    assert make_plan(config).recorded.engine == "openvino-int8"


def test_a_second_check_computes_nothing(tmp_path, monkeypatch):
    config = config_of(tmp_path, 200, 200)
    make_plan(config)
    monkeypatch.delattr(engine, "_compiled")
    assert make_plan(config.replace(unseen=["a"])).recorded.engine == "openvino-int8"


def test_without_openvino_auto_is_tensorflow_and_says_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DG_KERAS_OPENVINO", "0")
    assert make_plan(config_of(tmp_path, 200, 200)).recorded.engine is None
    assert "float32" not in caplog.text and "frozen_precision" not in caplog.text


def test_a_run_predicts_in_the_precision_that_it_trained_on(tmp_path, caplog):
    run = dg.load_run(dg.train(config_of(tmp_path, 200, 200))["run"])
    photo = tmp_path / "data/sketch/x/0.png"
    default, rounded, exact = (
        run.predict([photo], **keys)[0].score
        for keys in ({}, {"precision": "int8"}, {"precision": "float32"})
    )
    assert default == rounded != exact
    assert default == pytest.approx(exact, abs=0.05)
    with caplog.at_level("INFO", "dg_keras"):
        run.export()
    assert "and the run in int8" in caplog.text


def test_the_check_leaves_the_programs_random_numbers_alone(tmp_path):
    config, before = config_of(tmp_path, 200, 200), random.getstate()
    make_plan(config)
    assert random.getstate() == before


def test_a_worker_rounds_only_if_the_others_do(tmp_path, monkeypatch):
    monkeypatch.setattr(Devices, "mean_over_workers", lambda _, value: value / 2)
    assert make_plan(config_of(tmp_path, 200, 200)).recorded.engine == "openvino-float32"


@pytest.mark.slow
def test_a_detector_from_another_run_keeps_its_precision_unchecked(boxes, tmp_path, monkeypatch):
    config = frozen(detection_config, boxes, tmp_path / "run", pretrained=True, steps=1)
    first = dg.train(config.replace(frozen_precision="int8"))["run"]
    monkeypatch.delattr(engine_choice, "FrozenBackbone")
    second = config.replace(frozen_precision="auto", init_from=first, out=tmp_path / "next")
    assert make_plan(second).recorded.engine == "openvino-int8"


def test_runs_of_two_precisions_are_combined_and_scored_in_float32(tmp_path):
    config = config_of(tmp_path, 200, 200)
    runs = [
        dg.train(config.replace(frozen_precision=name, out=tmp_path / name))["run"]
        for name in ("int8", "float32")
    ]
    run = dg.load_run(dg.combine(runs, out=tmp_path / "both")["run"])
    rows = rows_of(tmp_path / "both/predictions/test.csv")
    photos = [tmp_path / "data" / row["image_name"] for row in rows]
    default, exact = (
        [item.score for item in run.predict(photos, precision=name)] for name in ("auto", "float32")
    )
    assert default == exact
    assert [float(row["score"]) for row in rows] == pytest.approx(exact, abs=1e-5)
