"""A mistaken reading of the data shows before any time is spent on it."""

import logging

import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.runs.run_data import LoadedData


def test_train_says_its_task_and_classes_before_it_reads_an_image(tmp_path, caplog, monkeypatch):
    for field in ("north", "south"):
        for visit in ("early", "late"):
            (tmp_path / field / visit).mkdir(parents=True)
            Image.new("RGB", (8, 8)).save(tmp_path / field / visit / "1.png")
    monkeypatch.setattr(LoadedData, "facts", lambda *_: 1 / 0)
    caplog.set_level(logging.INFO, "dg_keras")
    with pytest.raises((ZeroDivisionError, dg.UserError)):
        dg.train({"dataset": tmp_path, "unseen": "south", "out": tmp_path / "run"})
    first = "Task: classification of 2 classes: early, late. 2 domains: north, south."
    assert caplog.messages[0] == first
