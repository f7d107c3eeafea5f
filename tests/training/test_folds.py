"""Leaving source domains out: which images a fold scores, and the runs that are made for it."""

import json
import logging
from dataclasses import replace
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import dg_keras as dg
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import Diverged
from dg_keras.runs.results import LEFT_OUT, read_image_scores
from dg_keras.runs.run_data import LoadedData
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.training import fold_runs
from dg_keras.training.folds import leaves_out_sources, source_folds
from dg_keras.training.loop import Loop
from dg_keras.training.plan import make_plan
from dg_keras.training.trainer import Trainer, train_plan
from tests.training.samples import assert_same_state, config_for, detection_config


def examples_of(**sizes):
    random = np.random.default_rng(list(map(ord, "".join(sizes))))
    return [
        dg.Example(f"{domain}{at}", domain, random.normal(size=3).astype("f4"), label="ab"[at % 2])
        for domain, size in sizes.items()
        for at in range(size)
    ]


def splits_of(train, val=(), test=()):
    return Splits({"train": train, "val": list(val), "test": list(test)}, [], "last", [], [])


def folds_in(train, val=(), test=(), earlier=None, most_folds=5, most_scored=1000):
    dataset = dg.DomainDataset("made", "classification", [*dict.fromkeys(train), *val, *test])
    splits = splits_of(train, val, test)
    return source_folds(dataset, splits, earlier, most_folds=most_folds, most_scored=most_scored)


def earlier_on(*domains):
    return SimpleNamespace(recorded=SimpleNamespace(trained_on=set(domains)), folder=None)


def names(examples):
    return [example.name for example in examples]


def test_a_fold_scores_each_image_of_its_domain_once_and_never_reads_the_test():
    a0, a1, a2, b0, b1, held, tested = examples_of(a=3, b=2, held=1, tested=1)
    first, second = folds_in([a0, a0, b0, a1, b0], [a2, b1, held], [tested])
    assert (first.domains, first.scored) == (("a",), [a0, a1, a2])
    assert (first.train, first.val) == ([b0, b0], [b1, held])
    assert (second.domains, second.scored, second.val) == (("b",), [b0, b1], [a2, held])


def test_an_image_is_not_scored_if_its_copy_or_its_group_trains():
    a0, a1, a2, b0, b1, b2, c0 = examples_of(a=3, b=3, c=1)
    train = [a0, replace(a1, group="x"), a2, replace(b0, source=a0.source), b2]
    train.append(replace(c0, source=b2.source))
    folds = folds_in(train, [replace(b1, group="x")])
    assert [(fold.domains, names(fold.scored)) for fold in folds] == [(("a",), ["a2"])]


def test_many_sources_make_groups_of_like_size_whatever_their_order():
    train = examples_of(a=12, b=7, c=5, d=4, e=4, f=4)
    folds = folds_in(train, most_folds=3, most_scored=30)
    assert [fold.domains for fold in folds] == [("a",), ("b", "e"), ("c", "d", "f")]
    assert [len(fold.scored) for fold in folds] == [5, 9, 13]
    again = folds_in(train[::-1], most_folds=3, most_scored=30)
    assert [set(fold.scored) for fold in again] == [set(fold.scored) for fold in folds]


def test_what_an_earlier_run_trained_on_is_not_called_left_out(monkeypatch):
    train = examples_of(a=2, b=2)
    learnt = TrainedOn.joined([]).plus([replace(train[2], domain="renamed")], {})
    monkeypatch.setattr(TrainedOn, "of_run", lambda *_: learnt)
    (fold,) = folds_in(train, earlier=earlier_on("a"))
    assert (fold.domains, names(fold.scored)) == (("b",), ["b1"])


def test_the_only_source_with_objects_is_not_left_out():
    train = [replace(e, label=None) if e.domain == "b" else e for e in examples_of(a=2, b=2)]
    dataset = dg.DomainDataset("made", "detection", train)
    folds = source_folds(dataset, splits_of(train), most_folds=3, most_scored=9)
    assert [fold.domains for fold in folds] == [("b",)]


@pytest.mark.parametrize(
    ("asked", "network", "train", "val", "met", "wanted"),
    [
        ("auto", "head", "ab", "a", "", True),
        ("auto", "head", "a", "a", "", False),
        ("auto", "head", "ab", "a", "ab", False),
        ("auto", "fine-tuned", "ab", "a", "", False),
        ("auto", "detector", "ab", "ab", "", True),
        ("auto", "detector", "ab", "", "", True),
        ("auto", "detector", "ab", "c", "", False),
        ("auto", "detector", "ab", "c", "c", True),
        (True, "detector", "ab", "c", "", True),
        (True, "fine-tuned", "ab", "a", "", True),
        (True, "head", "a", "a", "", False),
        (False, "head", "ab", "a", "", False),
    ],
)
def test_when_sources_are_left_out(asked, network, train, val, met, wanted):
    config = dg.Config(leave_out_sources=asked, detector="fcos" if network == "detector" else None)
    splits = splits_of(*(examples_of(**dict.fromkeys(own, 1)) for own in (train, val)))
    earlier = earlier_on(*met) if met else None
    assert leaves_out_sources(config, splits, earlier, network == "head") is wanted


def test_a_fold_loads_its_own_examples_through_the_runs_loader():
    a, b, c = examples_of(a=1, b=1, c=1)
    load = fold_runs.PartLoader(lambda positions, _: positions, [a, b, b, c, c], [a, c, c])
    assert load([2, 0, 1], None).numpy().tolist() == [4, 0, 3]


@pytest.mark.slow
def test_a_class_that_only_one_of_two_sources_has_counts_as_wrong(tmp_path):
    examples = [
        replace(e, label="rare") if e.domain == "a" and at < 10 else e
        for at, e in enumerate(examples_of(a=20, b=20))
    ]
    corner = dict(zip(("a", "b", "rare"), 9 * np.eye(3, dtype="f4"), strict=True))
    examples = [replace(e, source=e.source + corner[e.label]) for e in examples]
    data = dg.DomainDataset("made", "classification", examples)
    keys = {"algo": "mldg", "unseen": "none", "steps": 60, "lr": 0.05, "leave_out_sources": True}
    results = dg.train(config_for(data, tmp_path, **keys))
    assert results[LEFT_OUT]["domains"] == {"a": 0.5, "b": 1.0}
    assert (results[LEFT_OUT]["mean"], results[LEFT_OUT]["worst"]) == (0.75, 0.5)
    assert sorted(read_image_scores(RunFolder(tmp_path), LEFT_OUT).names) == sorted(names(examples))
    assert "expect about 75.0% accuracy" in results.table()


@pytest.mark.slow
def test_a_detectors_folds_survive_a_kill_and_change_nothing_else(boxes, tmp_path, monkeypatch):
    keys = {"steps": 6, "devices": 2, "search_scale": True}
    plain = dg.train(detection_config(boxes, tmp_path / "plain", **keys))
    config = detection_config(boxes, tmp_path / "run", leave_out_sources=True, **keys)
    advance, taken, begun = Loop._advance, [], []

    def counting(loop, count):
        if len(taken) == 9:
            taken.append("killed")
            raise KeyboardInterrupt
        taken.extend([loop.plan.recorded.source_domains] * count)
        advance(loop, count)

    monkeypatch.setattr(Loop, "_advance", counting)
    callbacks = [keras.callbacks.LambdaCallback(on_train_begin=begun.append)]
    with pytest.raises(KeyboardInterrupt):
        dg.train(config, callbacks=callbacks)
    assert LEFT_OUT not in dg.load_run(tmp_path / "run").results  # It is usable meanwhile.
    results = dg.train(config, callbacks=callbacks)
    assert len(begun) == 1
    lacking = [["neon", "painting"]] * 2 + [["cartoon", "painting"]]
    assert taken[6:] == [*lacking, "killed", *lacking[2:] * 2, *[["cartoon", "neon"]] * 2]

    assert_same_state(tmp_path / "run", tmp_path / "plain")
    assert results["splits"] == plain["splits"]
    assert list(results[LEFT_OUT]["thresholds"]) == ["cartoon", "neon", "painting"]
    assert all(own["scale_searched"] for own in results[LEFT_OUT]["scores"]["domains"].values())
    assert not (tmp_path / "run/checkpoint" / LEFT_OUT).exists()
    run = dg.load_run(tmp_path / "run")
    assert "omewhere new" in run.results.table()
    assert "omewhere new" not in run.evaluate().table()

    longer = dg.train(config.replace(steps=7, leave_out_sources=False))
    assert LEFT_OUT not in longer
    assert not list((tmp_path / "run").glob(f"*/{LEFT_OUT}.csv"))


@pytest.mark.slow
def test_a_finished_run_gains_its_expectation_on_request(folders, tmp_path, monkeypatch, caplog):
    config = config_for(folders, tmp_path, steps=3)
    dg.train(config)
    before = {name: (tmp_path / name).read_bytes() for name in ("model.keras", "results.json")}
    config = config.replace(leave_out_sources=True)

    def diverging(*_):
        raise Diverged("The loss became NaN.")

    with monkeypatch.context() as patch, caplog.at_level(logging.INFO):
        patch.setattr(Trainer, "run_as_fold", diverging)
        assert LEFT_OUT not in dg.train(config)
        assert "cannot be left out. The loss became NaN." in caplog.text

        plan, loaded = make_plan(config), LoadedData()
        caplog.clear()
        automatic = plan.recorded.model_copy(update={"automatic": ["leave_out_sources"]})
        train_plan(replace(plan, recorded=automatic), loaded)  # As a sweep does.
        plan.devices.workers = 2
        train_plan(plan, loaded)
        assert "NaN" not in caplog.text
        assert "not left out on several workers" in caplog.text

    results = dg.train(config)
    assert results[LEFT_OUT]["steps"] == 1
    assert (tmp_path / "model.keras").read_bytes() == before["model.keras"]
    assert json.loads(before["results.json"]).items() < results.items()
