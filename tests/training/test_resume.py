import errno
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.training.checkpoints import Interrupted
from dg_keras.training.monitor import Monitor
from tests.algorithms.toys import every_method
from tests.training.samples import (
    ON_DETECTORS,
    assert_same_state,
    config_for,
    detection_config,
    history,
    start_training,
)


def stop_at(step, config, number=signal.SIGTERM):
    add = Monitor.add

    def add_and_signal(self, row):
        add(self, row)
        if row["step"] == 3:
            gc.collect()  # The pipeline must outlive a collection.
        if row["step"] == step:
            os.kill(os.getpid(), number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted, match=f"step {step}"):
        patch.setattr(Monitor, "add", add_and_signal)
        dg.train(config)


def checkpoints_of(config):
    """But for the one that a slow machine makes before the first validation."""
    return {path.name for path in Path(config.out).glob("checkpoint/*")} - {"step_000000004.npz"}


def assert_resumes_exactly(config, straight):
    resumed, expected = dg.train(config), dg.train(config.replace(out=straight))
    assert_same_state(config.out, straight)
    assert history(config.out) == history(straight)
    assert resumed["splits"] == expected["splits"]


@pytest.mark.parametrize("algo", every_method("cdann", "fishr"))
def test_a_signal_saves_and_the_run_resumes_exactly(algo, features, tmp_path):
    settings = {"hidden": [5], "dropout": 0.3, "optimizer": "adam", "schedule": "cosine"}
    config = config_for(features, tmp_path / "run", algo=algo, steps=25, **settings)
    stop_at(6, config, signal.SIGINT if algo == "erm" else signal.SIGTERM)
    assert checkpoints_of(config) == {"step_000000006.npz"}
    assert_resumes_exactly(config, tmp_path / "straight")


@pytest.mark.parametrize(
    ("algo", "detector"),
    [
        ("dp", "fcos"),
        *(pytest.param(algo, "faster_rcnn", marks=pytest.mark.slow) for algo in ON_DETECTORS),
    ],
)
def test_a_detector_resumes_exactly(algo, detector, boxes, tmp_path):
    config = detection_config(boxes, tmp_path / "run", algo=algo, detector=detector)
    stop_at(6, config)
    assert_resumes_exactly(config, tmp_path / "straight")


def test_kill_9(folders, backbone, tmp_path):
    settings = {"backbone": backbone, "augment": "crop,flip,colour", "checkpoint_seconds": 0}
    config = config_for(folders, tmp_path / "run", algo="dp", steps=60, **settings)
    process = start_training(config, stderr=subprocess.DEVNULL)
    while process.poll() is None and len(list(tmp_path.glob("run/checkpoint/*.npz"))) < 2:
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert not (tmp_path / "run/results.json").exists()
    assert_resumes_exactly(config, tmp_path / "straight")
    assert len(list(tmp_path.glob("run/checkpoint/*"))) == 2


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-300], lambda data: data[:400] + b"xx" + data[402:]]
)
def test_a_damaged_last_checkpoint_costs_only_itself(features, damage, tmp_path, caplog):
    config = config_for(features, tmp_path / "run", algo="dp", checkpoint_seconds=0)
    stop_at(9, config)
    last = tmp_path / "run/checkpoint/step_000000009.npz"
    last.write_bytes(damage(last.read_bytes()))
    with caplog.at_level("INFO", "dg_keras"):
        assert_resumes_exactly(config, tmp_path / "straight")
    assert "is damaged" in caplog.text
    assert "Resuming from step 8" in caplog.text


def test_a_users_copy_of_a_checkpoint_is_neither_resumed_from_nor_deleted(features, tmp_path):
    config = config_for(features, tmp_path, checkpoint_seconds=0)
    stop_at(6, config)
    copy = tmp_path / "checkpoint/step_000000006 (copy).npz"
    copy.write_bytes(copy.with_name("step_000000006.npz").read_bytes())
    dg.train(config)
    assert copy.exists()


def test_a_kill_during_validation_loses_nothing(features, tmp_path, caplog):
    config = config_for(features, tmp_path / "run", algo="mldg", checkpoint_seconds=0)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Monitor, "validate", lambda *_: sys.exit())
        dg.train(config)
    with caplog.at_level("INFO", "dg_keras"):
        assert_resumes_exactly(config, tmp_path / "straight")
    assert "Resuming from step 4" in caplog.text


def test_a_full_disk_costs_no_earlier_state(features, tmp_path):
    def fill_up(path, **arrays):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    config = config_for(features, tmp_path / "run", algo="groupdro")
    stop_at(6, config)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(np, "savez", fill_up)
        dg.train(config)
    assert checkpoints_of(config) == {"step_000000006.npz"}
    assert_resumes_exactly(config, tmp_path / "straight")
