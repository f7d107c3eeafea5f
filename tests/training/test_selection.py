"""Which checkpoint a run keeps, and what its logs say."""

import json
from dataclasses import replace

import keras
import numpy as np
import pytest

import dg_keras as dg
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.prediction import Prediction
from dg_keras.training.monitor import Monitor
from dg_keras.training.selection import Selector
from tests.training.samples import config_for, detection_config, history
from tests.training.test_resume import stop_at


@pytest.fixture(scope="module")
def uneven():
    """Validation has one domain of 20 examples, and three of one."""
    random, examples = np.random.default_rng(0), []
    parts = [("a", "train", 30), ("large", "val", 20), *((name, "val", 1) for name in "uvw")]
    for domain, split, count in [*parts, ("t", "test", 6)]:
        for at in range(count):
            source = (np.eye(2, 4)[at % 2] + random.normal(size=4)).astype(np.float32)
            examples.append(Example(f"{domain}{at}", domain, source, "xy"[at % 2], split=split))
    return DomainDataset("uneven", "classification", examples)


def validating_as(monkeypatch, *accuracies):
    """Each pair is the accuracy on the large domain, and on the tiny ones."""
    coming = iter(accuracies)

    def scores(*_):
        large, tiny = next(coming)
        domains = {name: {"value": tiny, "count": 1} for name in "uvw"}
        domains["large"] = {"value": large, "count": 20}
        return {"mean": (large + 3 * tiny) / 4, "worst": min(large, tiny), "domains": domains}

    monkeypatch.setattr(Monitor, "scores", scores)


def test_one_image_domains_do_not_choose_the_checkpoint(uneven, tmp_path, monkeypatch):
    validating_as(monkeypatch, (0.5, 1), (0.9, 0), (0.6, 1))
    assert dg.train(config_for(uneven, tmp_path, unseen=()))["selected_step"] == 8


@pytest.mark.parametrize(
    ("scores", "step"),
    [((0.6, 0.55, 0.51), 12), ((0.6, 0.52, 0.49), 8)],  # The error is √(0.6 · 0.4 / 23) = 0.102.
)
def test_an_earlier_step_needs_a_lead_of_a_standard_error(
    uneven, tmp_path, monkeypatch, scores, step
):
    validating_as(monkeypatch, *zip(scores, scores, strict=True))
    config = config_for(uneven, tmp_path, unseen=(), prefer_last=True)
    assert dg.train(config)["selected_step"] == step


def test_a_stored_runs_best_model_is_scored_again_when_it_resumes(uneven, tmp_path, monkeypatch):
    config = config_for(uneven, tmp_path, unseen=())
    with monkeypatch.context() as as_released:
        validating_as(as_released, (0.5, 1))
        as_released.setattr(Selector, "_score", lambda _, scores: scores["mean"])
        as_released.setattr(Selector, "_summary", lambda _, scores: {"mean": scores["mean"]})
        as_released.setattr("dg_keras.runs.migrate.FORMAT", 1)
        stop_at(6, config)
    validating_as(monkeypatch, (0.9, 0), (0.5, 1), (0.6, 1))
    assert dg.train(config)["selected_step"] == 8


def test_nor_do_they_steer_swad(uneven, tmp_path):
    dg.train(config_for(uneven, tmp_path, unseen=(), average="swad", steps=1))
    val = [example for example in uneven.examples if example.split == "val"]
    chances = dg.load_model(tmp_path).predictions(np.array([e.source for e in val])).numpy()
    losses = -np.log(chances[range(len(val)), ["xy".index(e.label) for e in val]])
    assert history(tmp_path)[-1]["val"]["loss"] == pytest.approx(losses.mean(), rel=1e-4)


def test_tensorboard_names_no_folder(features, tmp_path):
    dg.train(config_for(features, tmp_path, steps=1))
    (events,) = (tmp_path / "tensorboard").glob("events*")
    assert features.name.encode() in events.read_bytes()
    assert tmp_path.parent.name.encode() not in events.read_bytes()


@pytest.mark.slow
def test_a_detector_among_empty_images_keeps_the_checkpoint_that_finds_things(
    tmp_path, monkeypatch
):
    """The second validation finds all and raises false alarms. The others find nothing."""
    examples = []
    for at, example in enumerate(dg.load_dataset("shapes_boxes").examples[::4]):
        empty = {"boxes": np.zeros((0, 4)), "box_labels": ()}
        examples.append(replace(example, **empty) if at % 5 or at >= 75 else example)
    data, rounds = DomainDataset("traps", "detection", examples), iter([False, True, False])

    def scores(self, _):
        val, finds = self.plan.splits.parts["val"], next(rounds)
        said = {}
        for example in val if finds else ():
            boxes = example.boxes if example.box_labels else np.array([[0, 0, 9, 9]])
            labels = example.box_labels or (data.classes[0],)
            said[example.name] = Prediction(labels, np.ones(len(labels)), boxes)
        return self.plan.task.score_split(val, said, data.classes)

    monkeypatch.setattr(Monitor, "scores", scores)
    logs = keras.callbacks.History()
    config = detection_config(data, tmp_path, val_domains=["neon", "sketch"], unseen="cartoon")
    results = dg.train(config, callbacks=logs)
    assert results["selected_step"] == 8
    assert results["metric"] == results["selected_by"] == "detection_f1"
    assert np.argmax(logs.history["val_detection_f1"]) == 1
    assert np.argmin(logs.history["val_detection_accuracy"]) == 1
    assert "no objects" in results.table()
    assert json.loads(json.dumps(results, allow_nan=False))["splits"]["val"]["worst"] is not None
    assert "detection F1" in str(dg.report(tmp_path))
