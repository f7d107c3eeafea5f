"""A test that a method can pass: on real data all of them tie, so a broken one would not show."""

from dataclasses import replace

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.config.methods import METHODS
from dg_keras.data.named.generated import SIDE, spurious
from dg_keras.training.plan import make_plan


@pytest.mark.parametrize(
    ("domain", "agreement"), [("agrees_90", 0.9), ("agrees_80", 0.8), ("reversed", 0.1)]
)
def test_the_pixels_hold_the_colour_and_the_shape_as_stated(domain, agreement):
    own = [e for e in dg.load_dataset("spurious").examples if e.domain == domain]
    pixels = np.array([e.source for e in own]).reshape(-1, SIDE, SIDE, 2)
    is_ring = np.array([e.label == "ring" for e in own])
    assert is_ring.mean() == 0.5
    assert np.mean(pixels.sum(axis=(1, 2)).argmax(1) == is_ring) == pytest.approx(agreement)
    is_hollow = pixels.sum(3)[:, 3:5, 3:5].mean(axis=(1, 2)) < 0.45
    assert np.mean(is_hollow == is_ring) == pytest.approx(0.75, abs=0.005)


def test_its_name_brings_its_splits_and_its_preset():
    plan = make_plan(dg.Config(dataset="spurious", algo="irm"))
    assert (plan.splits.unseen, plan.splits.selection) == (["reversed"], "last")
    assert plan.config.batch_size == len(plan.splits.parts["train"])


def test_irm_and_vrex_find_the_shape_where_erm_follows_the_colour(tmp_path):
    other = spurious(seed=1)
    half = replace(other, examples=[e for e in other.examples[::2] if e.split != "id_test"])
    config = dg.Config(preset="spurious", dataset=half, batch_size=2000, steps=400, export=False)
    erm, irm, vrex = (
        dg.train(config.replace(algo=algo, out=tmp_path / algo))["splits"]["test"]["mean"]
        for algo in ("erm", "irm", "vrex")
    )
    assert erm < 0.3 and min(irm, vrex) > 0.55


@pytest.mark.slow
def test_every_method_runs_and_irm_and_vrex_come_near_the_ceiling(tmp_path):
    assert not dg.sweep({"dataset": "spurious"}, algos="all", seeds=1, out=tmp_path).failures
    scores = {
        algo: dg.load_run(tmp_path / f"{algo}-own_splits-0").results["splits"]["test"]["mean"]
        for algo in METHODS
    }
    assert scores["erm"] < 0.2 and min(scores["irm"], scores["vrex"]) > 0.65
