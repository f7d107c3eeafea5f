"""Stock Keras callbacks in a run."""

import csv

import keras
import numpy as np
import pytest
from keras import callbacks as stock

import dg_keras as dg
from dg_keras.training.building import build_optimizer
from tests.training.samples import assert_same_state, config_for, history


def test_callbacks_see_each_validation_and_change_nothing(features, tmp_path):
    config, batches = config_for(features, tmp_path / "run", steps=10), []
    saving = stock.ModelCheckpoint(tmp_path / "best.keras", "val_accuracy", save_best_only=True)
    counting = stock.LambdaCallback(on_train_batch_end=lambda batch, logs: batches.append(batch))
    others = [stock.CSVLogger(tmp_path / "log.csv"), stock.TensorBoard(tmp_path / "board")]
    dg.train(config, callbacks=[saving, counting, *others])
    dg.train(config.replace(out=tmp_path / "plain", log_every=4))
    assert_same_state(config.out, tmp_path / "plain", groups=("network", "optimizer", "best"))

    logged, rows = list(csv.DictReader((tmp_path / "log.csv").open())), history(tmp_path / "plain")
    assert [line["epoch"] for line in logged] == ["0", "1", "2"]
    assert batches == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    for line, row in zip(logged, rows, strict=True):
        assert float(line["loss"]) == pytest.approx(row["train"]["loss"], rel=1e-5)
        for domain, score in row["val"]["domains"].items():
            assert float(line[f"val_accuracy.{domain}"]) == pytest.approx(score)
    assert float(logged[-1]["val_loss"]) < float(logged[0]["val_loss"])
    assert saving.best == pytest.approx(max(row["val"]["mean"] for row in rows))
    assert isinstance(keras.saving.load_model(tmp_path / "best.keras"), dg.ERM)


def test_early_stopping_finishes_the_run_which_can_still_be_extended(features, tmp_path):
    config = config_for(features, tmp_path, steps=40, lr=0)
    results = dg.train(config, callbacks=[stock.EarlyStopping(patience=2)])
    assert (results["stopped_at"], history(tmp_path)[-1]["step"]) == (12, 12)
    assert dg.train(config) == results
    assert "stopped_at" not in dg.train(config.replace(steps=41))


def test_a_callback_sets_the_rate_and_a_resumed_run_keeps_it(features, tmp_path):
    config = config_for(features, tmp_path / "set", lr=0.5, steps=4)
    dg.train(config, callbacks=stock.LearningRateScheduler(lambda epoch: 0.125))
    dg.train(config.replace(steps=8))
    dg.train(config.replace(out=tmp_path / "given", lr=0.125, steps=8))
    assert_same_state(config.out, tmp_path / "given", groups=("network",))
    np.testing.assert_allclose([row["lr"] for row in history(config.out)], 0.125)


@pytest.mark.slow
def test_the_validation_loss_is_that_of_the_average_on_any_number_of_devices(features, tmp_path):
    def losses(devices):
        config = config_for(features, tmp_path / str(devices), average="ema", devices=devices)
        dg.train(config, callbacks=[seen := stock.History()])
        return seen.history["val_loss"]

    assert losses(1) == pytest.approx(losses(2), rel=1e-4)


def test_a_rate_that_the_warm_up_would_multiply_is_refused():
    optimizer = build_optimizer(dg.Config(lr=0.02, warmup_steps=19), steps=100)
    optimizer.learning_rate = optimizer.learning_rate
    with pytest.raises(dg.UserError, match=r"raise it to 0\.2\..*warmup_steps=0"):
        optimizer.learning_rate = 0.01
    assert float(optimizer.schedule(19)) == pytest.approx(0.02)


def test_what_is_no_callback_is_refused(features, tmp_path):
    with pytest.raises(dg.UserError, match="A callback is"):
        dg.train(config_for(features, tmp_path), callbacks=[print])
