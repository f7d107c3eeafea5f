"""A head's settings, chosen on the source domains that it leaves out."""

import io
import logging
from dataclasses import replace

import keras
import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.pipeline.views import spread
from dg_keras.training import choice
from dg_keras.training.plan import make_plan
from dg_keras.training.trials import HeadTrials
from tests.training.samples import ALGORITHMS, assert_same_state

L2 = {"l2": [1000.0, 0.001]}


def config_of(examples, out, **changes):
    values = {"dataset": dg.DomainDataset("made", "classification", examples), "out": out}
    values |= {"unseen": "new", "steps": 40, "lr": 0.05, "batch_size": 24, "export": False}
    return dg.Config(**values | changes)


def clusters(seed_of_test=0):
    """Two classes differ a little along one axis, and far more, by domain, along the other."""
    examples = []
    for domain, cue in {"a": 9, "b": 6, "c": -5, "new": 0}.items():
        random = np.random.default_rng([seed_of_test * (domain == "new"), *map(ord, domain)])
        for at in range(40):
            sign = 1 - 2 * (at % 2)
            row = sign * np.array([2, cue]) + random.normal(scale=0.2, size=2)
            examples.append(dg.Example(f"{domain}{at}", domain, row.astype("f4"), "xy"[at % 2]))
    return examples


@pytest.mark.parametrize(
    "method", [{"algo": "mldg", "alpha": 0.01}, {"algo": "dp", "temperature": 0.05}]
)
def test_a_trial_on_all_sources_gives_the_head_that_the_run_trains(method, tmp_path):
    settings = {"l2": 0.05, "balance_classes": True, **method}
    config = config_of(clusters(), tmp_path, choose={}, **settings)
    plan = make_plan(config)
    train = plan.splits.parts["train"]
    rows = np.array([example.source for example in train])
    heads = HeadTrials(plan, 2)
    heads.train(replace(plan, config=plan.config.replace(l2=3.0)), train[:60], rows[:60, None])
    heads.train(plan, train, rows[:, None])
    dg.train(config)
    expected = keras.ops.softmax(dg.load_model(tmp_path)(rows)).numpy()
    assert 0.55 < expected.max(axis=1).min() < 0.99
    np.testing.assert_allclose(heads.probabilities(rows), expected, atol=1e-4)


def test_the_sources_choose_and_the_test_domain_has_no_say(tmp_path):
    first, second = (
        dg.train(config_of(clusters(seed), tmp_path / str(seed), choose=L2, lr=0.5))
        for seed in (0, 1)
    )
    blunt, sharp = first["chosen"]["trials"]
    assert first["chosen"]["settings"] == sharp["settings"] == {"l2": 0.001}
    assert sharp["score"] > blunt["score"] + 0.1
    assert first["left_out_sources"]["mean"] == pytest.approx(sharp["score"])
    assert dg.load_run(tmp_path / "0").config.l2 == 0.001
    assert "Chosen by leaving sources out: l2=0.001." in first.table()
    assert first["chosen"] == second["chosen"]
    assert first["left_out_sources"] == second["left_out_sources"]


def test_what_the_user_sets_is_not_chosen(tmp_path):
    results = dg.train(config_of(clusters(), tmp_path, l2=0.5, sampling="uniform", algo="dp"))
    assert list(results["chosen"]["settings"]) == ["balance_classes"]
    config = dg.load_run(tmp_path).config
    assert (config.l2, config.sampling, config.algo) == (0.5, "uniform", "dp")


def test_one_source_leaves_the_presets_plain_values(tmp_path):
    examples = [example for example in clusters() if example.domain in ("a", "new")]
    results = dg.train(config_of(examples, tmp_path))
    assert "chosen" not in results and "left_out_sources" not in results
    assert dg.load_run(tmp_path).config.l2 == 0.001
    assert "nothing is known of new sites" in results.table()


def test_a_run_that_goes_on_or_is_repeated_keeps_its_choice(features, tmp_path, monkeypatch):
    values = {"dataset": features, "unseen": "sketch", "export": False, "steps": 20}
    values["choose"] = {"l2": [0.07]}
    whole = dg.train(values | {"out": tmp_path / "whole"})
    dg.train(values | {"out": tmp_path / "parts", "steps": 10})
    monkeypatch.delattr(choice.Search, "best")
    extended = dg.train(values | {"out": tmp_path / "parts"})
    assert extended["chosen"]["settings"] == {"l2": 0.07}
    assert_same_state(tmp_path / "whole", tmp_path / "parts", groups=("network",))
    again = dg.train({"preset": tmp_path / "whole/config.yaml", "out": tmp_path / "again"})
    assert again["splits"] == whole["splits"]
    assert again["left_out_sources"] == whole["left_out_sources"]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_method_can_be_tried(algo, features, tmp_path):
    values = {"dataset": features, "unseen": "sketch", "out": tmp_path, "export": False}
    results = dg.train(values | {"algo": algo, "steps": 150, "lr": 0.02, "choose": {"l2": [0.001]}})
    assert results["left_out_sources"]["mean"] > 0.55


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    """A backbone that gives the mean colours of an image's upper and lower halves."""
    path = tmp_path_factory.mktemp("halves") / "halves.keras"
    layers = [keras.layers.AveragePooling2D((8, 16)), keras.layers.Flatten()]
    keras.Sequential([keras.Input((16, 16, 3)), *layers]).save(path)
    return path


def photos(colours):
    """`colours(domain, label)` gives those of a photo's upper and lower halves."""
    random, examples = np.random.default_rng(0), []
    for number, domain in enumerate(("a", "b", "c", "new")):
        for at in range(24):
            pixels = np.repeat(colours(number, at % 2), 128, axis=0).reshape(16, 16, 3)
            pixels = pixels + random.normal(scale=20, size=pixels.shape)
            Image.fromarray(pixels.clip(0, 255).astype("u1")).save(file := io.BytesIO(), "PNG")
            examples.append(dg.Example(f"{domain}{at}.png", domain, file.getvalue(), "xy"[at % 2]))
    return examples


def trained_on_photos(colours, halves, out, **changes):
    return dg.train(config_of(photos(colours), out, backbone=halves, image_size=16, **changes))


def test_views_are_not_taken_where_colour_is_the_class(halves, tmp_path):
    def colours(domain, label):
        return [[120 + 14 * label, 120, 134 - 14 * label]] * 2

    results = trained_on_photos(colours, halves, tmp_path)
    assert results["chosen"]["settings"]["views"] is None
    assert any(trial["settings"]["views"] for trial in results["chosen"]["trials"])
    assert results["splits"]["test"]["mean"] == 1


def test_views_are_taken_within_the_budget_where_colour_misleads(halves, tmp_path, monkeypatch):
    def colours(domain, label):
        tint = np.array([30, 0, -30]) * (-1) ** (label + (domain == 2))
        return 120 + tint + np.array([[6], [-6]]) * (-1) ** label

    monkeypatch.setattr(choice, "MOST_VIEWS", 150)
    chosen = trained_on_photos(colours, halves, tmp_path)["chosen"]
    assert chosen["settings"]["views"] == 2
    assert max(trial["score"] for trial in chosen["trials"]) > chosen["trials"][0]["score"] + 0.2


def test_the_users_own_augmentation_settles_the_views(halves, tmp_path):
    given = {"backbone": halves, "image_size": 16, "augment": ["flip"], "views": 2}
    config = make_plan(config_of(photos(lambda *_: [[120] * 3] * 2), tmp_path, **given)).config
    assert list(config.choose) == ["l2", "sampling", "balance_classes"]


def test_choose_is_for_a_frozen_head(folders, caplog):
    with caplog.at_level(logging.WARNING):
        plan = make_plan(dg.Config(dataset=folders, unseen="neon", freeze=11, choose=L2))
    assert not plan.is_open and "choose is not used" in caplog.text


@pytest.mark.parametrize(
    ("choose", "message"),
    [({"lr": [0.1]}, "it takes only"), ({"l2": 0.1}, "square brackets"), ({"l2": [-1]}, "l2")],
)
def test_wrong_candidates_are_refused(choose, message):
    with pytest.raises(dg.UserError, match=message):
        dg.Config(choose=choose)


def test_spread_moves_an_image_and_its_views_away_from_their_own_mean():
    rows = spread(np.array([[0.0], [10]]), np.array([[1.0], [5], [10], [13]]), 2)
    np.testing.assert_allclose(rows.ravel(), [-2, 0, 8, 9, 9, 15])
