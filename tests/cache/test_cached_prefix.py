"""Runs on the cached maps of frozen stages, and on fixed views."""

import csv
import logging
import shutil
import signal
import subprocess
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml

import dg_keras as dg
from dg_keras.cache import folder
from dg_keras.cache.features import FrozenBackbone
from dg_keras.pipeline.stores import MapCache
from dg_keras.runs.run_data import LoadedData
from dg_keras.training.loop import Loop
from dg_keras.training.plan import make_plan
from dg_keras.training.trainer import Trainer
from tests.training import samples
from tests.training.samples import assert_same_state, config_for, detection_config
from tests.training.tiny_transformer import frozen, stand_in

FROZEN = {"freeze": 3, "steps": 6, "validate_every": 3, "val_fraction": 0.3, "devices": 1}
ROUNDING = 1e-3
"""Between a run's own scores and those of its `predict`, as docs/training.md states."""


class Mine(dg.Algorithm):
    def objective(self, batch):
        return self.mean(self.example_losses(batch))


class Blind(Mine):
    reads_inputs = False


def shifted(image, boxes, seed):
    step = tf.random.stateless_uniform((), seed, 0, 8, tf.int32)
    return tf.roll(image, step, 1), boxes + tf.cast(step, tf.float32) * [1, 0, 1, 0]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def stored(cache):
    return {path: path.stat().st_ino for path in cache.glob("maps/*/*.npz")}


def rows_of(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("changes", "cached"),
    [
        ({}, True),
        ({"freeze": "none"}, False),
        ({"cache_prefix": False}, False),
        ({"augment": "flip"}, False),
        ({"augment": "flip", "views": 2}, True),
        ({"algo": "dsn"}, False),
        ({"algo": "dsn", "cache_prefix": True}, True),
        ({"algo": Mine}, False),
        ({"algo": Blind}, True),
        ({"algo": Mine, "cache_prefix": True}, True),
    ],
)
def test_only_rounding_changes_unless_it_is_asked_for(folders, tmp_path, changes, cached):
    plan = make_plan(config_for(folders, tmp_path, **FROZEN | changes))
    assert plan.recorded.caches_prefix is cached


@pytest.mark.parametrize("flips", ["flip", "flip,vertical_flip"])
def test_a_view_that_takes_no_flip_shares_the_plain_images_maps(flips, boxes, tmp_path):
    config = detection_config(boxes, tmp_path, **FROZEN, augment=flips, views=4)
    trainer = Trainer(make_plan(config), LoadedData())
    load, maps, shared = trainer.loader("train"), trainer.feeder.maps, 0
    for number in range(12):
        source = trainer.inputs["train"][number // 4]
        (plain,), view = maps.of(source), load.example(number)["inputs"]  # Neither is written.
        is_same = all((plain[key] == view[key]).all() for key in plain)
        assert is_same == (maps.names(source) == [load.name(number)])
        shared += is_same
    assert shared == (6 if flips == "flip" else 3)


def test_random_crops_are_not_cached_without_views(boxes, tmp_path):
    config = detection_config(boxes, tmp_path, **FROZEN, augment=[], tile=True)
    assert not make_plan(config).recorded.caches_prefix
    with pytest.raises(dg.UserError, match="views=4"):
        make_plan(config.replace(cache_prefix=True))


def test_a_run_that_began_on_images_stays_on_them(folders, tmp_path):
    plan = make_plan(config := config_for(folders, tmp_path, **FROZEN))
    plan.folder.write_config(plan.config, plan.recorded.model_copy(update={"caches_prefix": False}))
    assert make_plan(config).recorded.caches_prefix, "It has nothing to lose yet."
    plan.folder.results_file.touch()
    assert make_plan(config).recorded.caches_prefix is False


def filled(config, caplog):
    caplog.clear()
    trainer = Trainer(make_plan(config), LoadedData())
    with caplog.at_level(logging.INFO, "dg_keras"):
        trainer.fill_cache()
    return trainer


def held(cache):
    return sum(path.stat().st_size for path in cache.rglob("*.npz"))


@pytest.mark.slow
def test_the_maps_read_most_are_cached_first_and_shared_by_a_study(
    folders, tmp_path, cache, caplog, monkeypatch
):
    config = config_for(folders, tmp_path / "run", **FROZEN).replace(steps=12, validate_every=2)
    trainer = filled(config.replace(cache_gb=0), caplog)
    assert "96 maps take" in caplog.text and "cache_gb is 0. So 0% of" in caplog.text
    assert not (cache / "maps").exists()
    maps, each = trainer.feeder.maps, trainer.feeder.maps.cache.bytes_each
    names = {part: [maps.names(x)[0] for x in images] for part, images in trainer.inputs.items()}

    def cached():
        parts = (names[part] for part in ("val", "train", "test"))
        return [sum(bool(maps.cache.file_of(name)) for name in part) for part in parts]

    val, train = len(names["val"]), len(names["train"])
    filled(config.replace(cache_gb=(val + 3.5) * each / 1e9), caplog)
    assert cached() == [val, 3, 0] and f"So {100 * (val + 3) // 96}% of" in caplog.text
    with monkeypatch.context() as patch:
        patch.setattr(folder, "free_bytes", lambda: 10**9 + (train - 1) * each)
        filled(config, caplog)
    assert cached() == [val, train, 2] and "has 1.0 GB free" in caplog.text
    filled(config, caplog)
    assert len(files := stored(cache)) == 96
    filled(config.replace(unseen="neon", algo="mldg", cache_gb=1e-6), caplog)
    assert "are all in" in caplog.text and stored(cache) == files


@pytest.mark.slow
def test_a_run_makes_room_by_dropping_what_runs_used_longest_ago(
    folders, backbone, tmp_path, cache, caplog
):
    config = config_for(folders, tmp_path / "run", **FROZEN)
    first, second, third = (
        filled(config.replace(seed=seed, cache_gb=0), caplog).feeder.maps.cache.folder
        for seed in range(3)
    )
    for seed in (0, 1, 0):
        filled(config.replace(seed=seed), caplog)
    both = held(cache)
    filled(config.replace(seed=2, cache_gb=(both + 9) / 1e9), caplog)
    assert held(first) == held(third) == both / 2 and not second.exists()

    classifier = config.replace(backbone=backbone, freeze="all")
    filled(classifier.replace(cache_gb=0, image_size=40), caplog)
    assert held(cache / "maps") == both
    trainer = filled(classifier.replace(cache_gb=1e-9), caplog)
    assert set(cache.rglob("*.npz")) == trainer.backbone.shards != set()


@pytest.mark.slow
def test_tuning_keeps_as_many_maps_as_fit(folders, tmp_path, cache):
    trainer = Trainer(make_plan(config_for(folders, tmp_path / "run", **FROZEN)), LoadedData())
    feeder = trainer.feeder
    feeder.config = feeder.config.replace(cache_gb=3.5 * feeder.maps.cache.bytes_each / 1e9)
    load = feeder.tuning_loader(trainer.parts["train"][:5])
    for number in range(5):
        load.example(number)
    assert len(stored(cache)) == 3


@pytest.mark.slow
def test_packed_maps_give_the_same_run_however_many_are_cached(
    boxes, tmp_path, cache, caplog, monkeypatch
):
    stand_in(monkeypatch, tmp_path)
    config = frozen(detection_config, boxes, None, map_bits=4, augment="flip", views=2, steps=12)
    for name, size in {"none": 0, "some": 4e-5, "all": 20}.items():
        before = held(cache)
        dg.train(config.replace(cache_gb=size, out=tmp_path / name))
        assert before + (size > 0) <= held(cache) <= size * 1e9
        assert_same_state(tmp_path / name, tmp_path / "none")
        found, expected = (rows_of(tmp_path / x / "predictions/test.csv") for x in (name, "none"))
        assert found == expected
    assert "4 bits" in folder.listing()


@pytest.mark.slow
@pytest.mark.parametrize("algo", samples.ALGORITHMS)
def test_every_algorithm_steps_on_two_replicas_maps_as_on_images(
    algo, folders, tmp_path, monkeypatch
):
    """Those that reconstruct or blend their inputs are held to one replica's maps instead."""
    samples.smooth_relus(monkeypatch)
    config = config_for(folders, tmp_path / "two", **FROZEN, algo=algo, cache_prefix=True)
    config = config.replace(steps=2, batch_size=9, norm="frozen", lr=0.1, hidden=[8])
    other = config.replace(out=tmp_path / "one", cache_prefix=algo in ("dmtae", "dsn", "mixup"))
    changes = []
    for each in (config.replace(devices=2), other):
        trainer = Trainer(make_plan(each), LoadedData())
        assert bool(trainer.feeder.maps) is each.cache_prefix
        before = np.concatenate([w.ravel() for w in trainer.algorithm.network.get_weights()])
        Loop(trainer.plan, trainer.algorithm, trainer.loader).run(None)
        after = np.concatenate([w.ravel() for w in trainer.algorithm.network.get_weights()])
        changes.append(after - before)
    assert np.linalg.norm(changes[0] - changes[1]) < 0.02 * np.linalg.norm(changes[1])


KINDS = {
    "classifier": {"augment": "crop,flip,randaugment", "average": "swad"},
    "fcos": {"algo": "mldg", "augment": ["flip", "scale", "corruptions", shifted]},
    "tiled": {"tile": True, "tile_scale": 0.75, "average": "swad", "augment": "flip,scale"},
    "faster_rcnn": {"detector": "faster_rcnn", "freeze": "all", "devices": 2, "algo": "dp"},
}


def config_of(kind, request, out):
    values = FROZEN | {"views": 2} | KINDS[kind]
    if kind == "classifier":
        return config_for(request.getfixturevalue("folders"), out, **values)
    return detection_config(request.getfixturevalue("boxes"), out, **values, min_score=0.0)


def assert_maps_are_those_of_the_images(trainer):
    positions, seeds = tf.range(8, dtype=tf.int64), tf.constant(range(8), tf.uint32)
    cached = trainer.loader("train")(positions, seeds)
    load = trainer.feeder.training_images(trainer.parts["train"])
    images = tf.function(load, autograph=False)(positions, seeds)
    for name, maps in trainer.predictor.network.prefix_of(images["inputs"]).items():
        np.testing.assert_allclose(cached["inputs"][name], maps, rtol=1e-3, atol=1e-5)
    ours, theirs = cached["labels"], images["labels"]
    if isinstance(ours, dict):
        assert np.any(ours["mask"])
        for key in ("boxes", "classes"):
            np.testing.assert_array_equal(ours[key][ours["mask"]], theirs[key][theirs["mask"]])
    else:
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_cached_run(kind, request, tmp_path, cache):
    """It ends on the same bits however it got its maps, and agrees with its whole network."""
    config = config_of(kind, request, run := tmp_path / "run")
    dg.train(config.replace(cache_gb=0, out=tmp_path / "on_the_fly"))
    assert not stored(cache)
    dg.train(config.replace(steps=3))
    for path in sorted(stored(cache))[::3]:
        path.write_bytes(path.read_bytes()[:-30])
    dg.train(config.replace(export=True, cache_gb=5))
    assert_same_state(run, tmp_path / "on_the_fly")
    found = rows_of(run / "predictions/test.csv")
    assert found == rows_of(tmp_path / "on_the_fly/predictions/test.csv")

    assert_maps_are_those_of_the_images(Trainer(make_plan(config), LoadedData()))

    served = tf.saved_model.load(str(run / "saved_model")).signatures["serving_default"]
    opened = dg.load_run(run)
    for example in [e for e in dg.load_dataset(config.dataset).examples if e.domain == "sketch"]:
        best = max(float(row["score"]) for row in found if row["image_name"] == example.name)
        counting = {} if kind == "classifier" else {"threshold": 0.0}
        if kind == "faster_rcnn":  # A lower threshold than the run's would give it more proposals.
            (item,) = opened.model.predictor.predict([example.source])
        else:
            (item,) = opened.predict([example.source], **counting)
        assert (item.scores[0] if counting else item.score) == pytest.approx(best, abs=ROUNDING)
        outputs = served(tf.constant([example.source.read_bytes()]))
        scores = outputs["scores" if counting else "probabilities"]
        assert np.max(scores) == pytest.approx(best, abs=ROUNDING)


@pytest.mark.slow
def test_a_second_run_computes_no_maps(request, tmp_path, cache, monkeypatch):
    config = config_of("fcos", request, tmp_path / "first").replace(algo="erm", augment="flip")
    config = config.replace(steps=9)
    dg.train(config)
    files, make = stored(cache), MapCache.__init__

    def without_prefix(self, *arguments):
        make(self, *arguments)
        self._prefix = None

    monkeypatch.setattr(MapCache, "__init__", without_prefix)
    dg.train(config.replace(algo="groupdro", lr=0.01, out=tmp_path / "second"))
    assert stored(cache) == files


@pytest.mark.slow
def test_a_frozen_classifier_trains_on_views(folders, backbone, tmp_path, cache, monkeypatch):
    plain = config_for(folders, tmp_path / "plain", backbone=backbone, freeze="all")
    config = plain.replace(augment="flip", views=2, scale_features=True, out=tmp_path / "views")
    trainer = Trainer(make_plan(config), LoadedData())
    example, pair = trainer.plan.splits.parts["train"][5], trainer.inputs["train"][10:12]
    pixels = tf.image.resize(keras.utils.load_img(example.source), (32, 32), antialias=True)
    expected = trainer.backbone.layer(tf.stack([pixels, pixels[:, ::-1]])).numpy()
    np.testing.assert_allclose(np.sort(pair, axis=0), np.sort(expected, axis=0), atol=1e-5)
    batch = trainer.loader("train")(tf.fill([20], np.int64(5)), np.arange(20, dtype=np.uint32))
    assert {row.tobytes() for row in batch["inputs"].numpy()} == {row.tobytes() for row in pair}
    assert {trainer.plan.recorded.classes[at] for at in batch["labels"]} == {example.label}

    dg.train(plain)
    monkeypatch.setattr(FrozenBackbone, "encoded", None)
    assert dg.train(config)["splits"]["test"]
    assert len(list(cache.glob("features/*"))) == 2 and not stored(cache)


@pytest.mark.slow
def test_processes_share_a_cache_and_survive_a_signal_with_one_thread(
    folders, tmp_path, cache, monkeypatch
):
    monkeypatch.setenv("TF_NUM_INTEROP_THREADS", "1")
    config = config_for(folders, tmp_path / "a", **FROZEN, augment="crop", views=3, average="swad")
    config = config.replace(steps=60, validate_every=20)
    configs = [config, config.replace(out=tmp_path / "b")]
    pair = [samples.start_training(each, stdout=subprocess.DEVNULL) for each in configs]
    assert [process.wait(600) for process in pair] == [0, 0]
    assert_same_state(tmp_path / "a", tmp_path / "b")

    (entry,) = cache.glob("maps/*")
    shutil.rmtree(entry)
    config = config.replace(out=tmp_path / "c", cache_gb=0, steps=100_000)
    process, history = samples.start_training(config), tmp_path / "c/history.jsonl"
    while process.poll() is None and not (history.exists() and history.read_text()):
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert process.wait(120) == 128 + signal.SIGTERM
    assert yaml.safe_load((tmp_path / "c/config.yaml").read_text())["recorded"]["caches_prefix"]
