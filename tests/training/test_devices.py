import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack

import keras
import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from tests.algorithms.toys import conv_classifier, every_method, flat, image_batch, stream
from tests.training.samples import (
    ALGORITHMS,
    ON_DETECTORS,
    assert_same_state,
    config_for,
    detection_config,
    history,
    smooth_relus,
    start_training,
    write_backbone,
)


def slow_but(quick, algos):
    return [pytest.param(algo, marks=() if algo == quick else pytest.mark.slow) for algo in algos]


def assert_two_equal_one(config, tmp_path):
    for devices in (1, 2):
        dg.train(config.replace(devices=devices, out=tmp_path / str(devices)))
    assert_same_state(tmp_path / "1", tmp_path / "2", 1e-4, ("network",))
    for one, two in zip(history(tmp_path / "1"), history(tmp_path / "2"), strict=True):
        for key in one.keys() & {"train", "domain_loss", "domain_weights"}:
            assert two[key] == pytest.approx(one[key], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("algo", every_method("mixup", "fish", "fishr"))
def test_two_replicas_equal_one_on_features(algo, features, tmp_path):
    # 91 examples in tens leave a last batch of one, so a replica gets nothing; and a balanced
    # batch is in order of domain, so a replica often gets none of the meta-test domain.
    settings = {"hidden": [5], "dropout": 0.3, "clip_norm": 0.5, "lr": 0.2}
    config = config_for(features, None, algo=algo, **settings)
    assert_two_equal_one(config, tmp_path)
    assert history(tmp_path / "1")[-1]["epoch"] == 1.2


@pytest.mark.parametrize("algo", slow_but("mldg", ALGORITHMS))
def test_two_replicas_equal_one_with_batch_norm(algo, folders, tmp_path, monkeypatch):
    smooth_relus(monkeypatch)
    settings = {"steps": 6, "batch_size": 13, "augment": "crop,flip", "lr": 0.005, "image_size": 48}
    assert_two_equal_one(config_for(folders, None, algo=algo, split_rule=1, **settings), tmp_path)


# Each BatchNorm adds six collectives to trace, and the test above covers those.
@pytest.mark.parametrize(
    ("algo", "norm"),
    [
        ("dp", "fixed_statistics"),
        *(pytest.param(algo, "batch", marks=pytest.mark.slow) for algo in ON_DETECTORS),
    ],
)
def test_two_replicas_equal_one_on_fcos(algo, norm, boxes, tmp_path):
    config = detection_config(boxes, None, algo=algo, norm=norm, steps=6, batch_size=6)
    assert_two_equal_one(config, tmp_path)


@pytest.mark.parametrize("algo", slow_but("erm", ["erm", "mldg"]))
def test_a_users_encoder_takes_a_replicas_empty_share(algo, folders, tmp_path):
    backbone = write_backbone(tmp_path / "mine.keras", dropout=0)
    settings = {"batch_size": 1, "steps": 3} if algo == "erm" else {}
    config = config_for(folders, None, algo=algo, backbone=backbone, **settings)
    assert_two_equal_one(config, tmp_path)


@pytest.mark.parametrize("algo", slow_but("coral", ["coral", "irm", "dsn"]))
def test_examples_are_gathered_from_a_short_last_batch(algo, features, tmp_path):
    # An epoch is batches of 40, 40 and 11, and the loop takes them all in one call.
    settings = {"sampling": "uniform", "batch_size": 40, "validate_every": 12, "log_every": 12}
    assert_two_equal_one(config_for(features, None, algo=algo, hidden=[5], **settings), tmp_path)


def test_adam_with_loss_scaling_on_two_replicas(features, tmp_path):
    config = config_for(features, None, algo="mldg", optimizer="adam", precision="fp16", lr=0.003)
    for devices in (1, 2):
        dg.train(config.replace(devices=devices, out=tmp_path / str(devices)))
    assert_same_state(tmp_path / "1", tmp_path / "2", 1e-3, ("network",))


@pytest.fixture(scope="module")
def strategy():
    """A caller's own, which must get on with those that `train` makes in the same process."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def test_one_replicas_overflow_skips_the_step_for_both(strategy):
    with strategy.scope():
        model = dg.ERM(
            dg.Classifier(keras.Sequential([keras.Input((1,)), keras.layers.Identity()]), 2)
        )
        model.network.class_layer.kernel.assign([[0, 0]])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0)))
    inputs = np.array([[1], [1e38]], "float32")
    model.fit(
        stream({"inputs": inputs, "labels": np.array([0, 1]), "domains": np.zeros(2, int)}),
        verbose=0,
    )
    np.testing.assert_array_equal(flat(model.network.weights), 0)
    assert (model.optimizer.dynamic_scale.numpy(), model.optimizer.iterations.numpy()) == (2**14, 0)


def test_plain_fit_under_a_strategy(strategy):
    def weights_after(strategy):
        """With a loss scale that grows between the two steps."""
        with strategy.scope():
            model = dg.MLDG(conv_classifier(), 3, alpha=0.3)
            descent = keras.optimizers.SGD(0.1, momentum=0.5)
            scaled = keras.optimizers.LossScaleOptimizer(descent, dynamic_growth_steps=1)
            model.compile(scaled, run_eagerly=strategy.num_replicas_in_sync == 1)
        model.fit(stream(image_batch([0, 0, 1, 1, 2]), image_batch([2, 1, 0], seed=1)), verbose=0)
        assert model.optimizer.dynamic_scale.numpy() == 2**17
        return flat(model.network.weights)

    two = weights_after(strategy)
    np.testing.assert_allclose(two, weights_after(tf.distribute.get_strategy()), atol=1e-5)


def start_workers(config, log):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]}
    tasks = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    return [
        start_training(
            config,
            env={**os.environ, "TF_CONFIG": json.dumps(task)},
            stdout=subprocess.PIPE,
            stderr=log,
        )
        for task in tasks
    ]


def test_two_workers_equal_one_device(features, tmp_path):
    """With rows gathered between the workers, from a short last batch too."""
    settings = {"algo": "coral", "sampling": "uniform", "batch_size": 40, "hidden": [5], "steps": 4}
    config = config_for(features, tmp_path / "run", **settings)
    with (tmp_path / "log").open("w") as log, ExitStack() as stack:
        workers = start_workers(config, log)
        for process in workers:
            stack.callback(process.kill)
        dg.train(config.replace(out=tmp_path / "one"))
        printed = [process.communicate(timeout=300)[0] for process in workers]
    assert [process.returncode for process in workers] == [0, 0], (tmp_path / "log").read_text()
    assert "sketch" in printed[0] and not printed[1]
    assert_same_state(tmp_path / "run", tmp_path / "one", 1e-4, ("network",))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "task"), [*((algo, "labels") for algo in ALGORITHMS), ("dp", "boxes")]
)
def test_two_workers_equal_one_device_and_resume_after_a_kill(
    algo, task, features, boxes, tmp_path
):
    config = config_for(features, tmp_path / "run", hidden=[5], dropout=0.3, steps=60, export=True)
    if task == "boxes":
        config = detection_config(boxes, tmp_path / "run", steps=10, batch_size=6)
    config = config.replace(algo=algo, checkpoint_seconds=0)
    with (tmp_path / "log").open("w") as log, ExitStack() as stack:
        chief, worker = start_workers(config, log)
        stack.callback(chief.kill)
        while chief.poll() is None and not list(tmp_path.glob("run/checkpoint/*.npz")):
            time.sleep(0.005)
        worker.kill()
        assert chief.wait(timeout=300) != 0

        workers = start_workers(config, log)
        for process in workers:
            stack.callback(process.kill)
        printed = [process.communicate(timeout=300)[0] for process in workers]
    assert [process.returncode for process in workers] == [0, 0], (tmp_path / "log").read_text()
    assert "Resuming from step" in (tmp_path / "log").read_text()
    assert "sketch" in printed[0] and not printed[1]
    dg.train(config.replace(out=tmp_path / "one", export=False))
    assert_same_state(tmp_path / "run", tmp_path / "one", 1e-4, ("network",))
