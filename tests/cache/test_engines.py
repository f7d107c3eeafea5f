"""Which engine fills a run's caches, and that engines never mix up their results."""

import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.cache.features import FrozenBackbone
from dg_keras.networks.backbones.engine import Engine
from dg_keras.pipeline.stores import MapCache
from dg_keras.training.plan import make_plan
from tests.training.samples import assert_same_state, config_for, detection_config
from tests.training.tiny_transformer import frozen, stand_in, tiny_dinov2

pytestmark = pytest.mark.skipif(
    not (Engine.nearest("float32")),
    reason="it needs OpenVINO",
)


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    return stand_in(monkeypatch, tmp_path, depth=2)  # The first block is never in int8.


@pytest.mark.parametrize("kind", ["features", "maps"])
def test_only_float32_reads_what_tensorflow_cached_and_never_the_reverse(kind, folders):
    first, second = sorted(folders.rglob("*.png"))[:2]
    prefix = tiny_dinov2(32, "all", None, tapped_blocks=(1,)).prefix

    def cached(engine, name, file):
        """A wrong `file` shows whether `name` was computed or read."""
        if kind == "features":
            return FrozenBackbone("dinov2_small", 32, engine=engine).features([file], [name])[0]
        maps = MapCache(prefix, 32, engine)
        maps.begin_writing("")
        pixels = tf.image.resize(tf.io.decode_png(file.read_bytes(), 3), (32, 32))
        return maps.maps(name, lambda: pixels)["block_1"]

    stored = cached(None, "old", first)
    assert np.array_equal(cached(Engine(), "old", second), stored)
    assert not np.allclose(cached(Engine("int8"), "old", second), stored, atol=0.01)
    np.testing.assert_allclose(cached(Engine(), "new", first), stored, atol=1e-3)
    np.testing.assert_allclose(cached(Engine(), "new", second), stored, atol=1e-3)
    assert not np.allclose(cached(None, "new", second), stored, atol=0.01)


def test_the_plan_records_the_engine(folders, tmp_path, caplog):
    config = frozen(config_for, folders, tmp_path / "run", frozen_precision="int8")
    assert make_plan(config).recorded.engine == "openvino-int8"
    assert make_plan(config.replace(freeze="none")).recorded.engine is None
    assert "frozen_precision is not used" in caplog.text


@pytest.mark.slow
def test_a_run_that_began_on_tensorflow_stays_on_it(folders, tmp_path, cache, monkeypatch):
    config = frozen(config_for, folders, tmp_path / "run", schedule="constant")
    with monkeypatch.context() as patch:
        patch.setenv("DG_KERAS_OPENVINO", "0")
        dg.train(config)
        dg.train(config.replace(steps=8, out=tmp_path / "whole"))
    cache.rename(tmp_path / "cleared")
    dg.train(config.replace(out=tmp_path / "other"))
    assert list(cache.glob("features/*/openvino-float32/*.npz"))
    dg.train(config.replace(steps=8))
    assert_same_state(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
def test_a_run_is_the_same_with_or_without_room_for_its_maps(boxes, tmp_path):
    config = frozen(detection_config, boxes, tmp_path / "run", frozen_precision="int8")
    dg.train(config.replace(cache_gb=0, out=tmp_path / "computed"))
    dg.train(config)
    assert_same_state(tmp_path / "run", tmp_path / "computed")


@pytest.mark.slow
@pytest.mark.parametrize("tile", [False, True])
def test_a_detector_predicts_in_its_runs_precision_and_in_float32_as_its_export(
    tile, boxes, tmp_path
):
    config = frozen(detection_config, boxes, tmp_path / "run", frozen_precision="int8")
    config = config.replace(tile=tile, views=1 if tile else None)
    run, photo = dg.load_run(dg.train(config)["run"]), boxes.with_name("sketch0.png")
    model = tf.saved_model.load(run.export())
    served = model.serve(tf.constant([photo.read_bytes()]))
    exact, rounded = (
        run.predict([photo], threshold=0.02, precision=precision)[0].scores[:3]
        for precision in ("float32", "auto")
    )
    np.testing.assert_allclose(exact, served["scores"][0, :3], atol=1e-5)
    assert 0 < np.abs(rounded - exact).max() < 0.01
    with pytest.raises(dg.UserError, match="precision"):
        run.predict([photo], precision="int4")


@pytest.mark.slow
@pytest.mark.parametrize("freeze", ["all", "none"])
def test_predict_warns_when_int8_has_nothing_to_speed_up(freeze, folders, tmp_path, caplog):
    run = dg.load_run(dg.train(frozen(config_for, folders, tmp_path / "run", freeze=freeze))["run"])
    photo = min(folders.rglob("*.png"))
    exact, asked = (run.predict([photo], precision=name)[0] for name in ("float32", "int8"))
    is_unused = freeze == "none"
    assert ("int8 is not used" in caplog.text) == is_unused
    assert (asked.score == exact.score) == is_unused
