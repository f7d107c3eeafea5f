"""A head that starts from texts, on a backbone of colours and a tower that knows their names."""

import json
import logging
import shutil
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import dg_keras as dg
from dg_keras.networks.backbones import catalogue
from dg_keras.networks.backbones.siglip import TextEmbeddings
from dg_keras.runs.run_data import LoadedData
from dg_keras.study.planner import plan_sweep
from dg_keras.tasks.softmax import fit_softmax
from dg_keras.tasks.text_head import phrases_of
from dg_keras.training.building import starting_network
from dg_keras.training.plan import make_plan
from tests.cli.calling import config_from
from tests.training import samples

COLOURS = ("red", "green", "blue")
EMBEDDED = []


def embed_colours(texts):
    EMBEDDED.extend(texts)
    keras.layers.Dense(1).build((None, 1))  # As a real tower does, it draws from the global seed.
    vectors = np.array([[0.1 + (name in text) for name in COLOURS] for text in texts], "float32")
    return TextEmbeddings(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), 10.0, -3.0)


def write_colours(root, names=COLOURS):
    draw = np.random.default_rng(0)
    for domain in ("a", "b", "sketch"):
        for channel, name in enumerate(names):
            (root / domain / name).mkdir(parents=True)
            for number in range(8):
                colour = draw.integers(20, 110, 3) + 100 * np.eye(3, dtype=int)[channel]
                Image.new("RGB", (8, 8), tuple(colour)).save(root / domain / name / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def best(tmp_path_factory):
    root = tmp_path_factory.mktemp("best")
    layers = [keras.Input((None, None, 3)), keras.layers.Rescaling(1 / 255)]
    keras.Sequential(layers).save(root / "colours.keras")
    with pytest.MonkeyPatch.context() as patch:
        reading = partial(catalogue.BackboneSpec, embed_texts=embed_colours)
        patch.setattr(catalogue, "BackboneSpec", reading)  # For the spec of a `.keras` file.
        data = write_colours(root / "data")
        own = {"preset": "best", "backbone": root / "colours.keras", "image_size": 8, "devices": 1}
        own |= {"text_pull": "auto", "choose": {}}
        yield samples.config_for(data, root / "run", **own)


@pytest.fixture(scope="module")
def finished(best):
    return dg.train(best.replace(export=True))


def started(config):
    """The head that a run starts from, and the training split as that head sees it."""
    plan = make_plan(config)
    train, classes = plan.splits.parts["train"], plan.recorded.classes
    features = np.array([Image.open(e.source).getpixel((0, 0)) for e in train], "float32") / 255
    return starting_network(plan, features), features, [classes.index(e.label) for e in train]


def without_pull(config):
    return dg.Config(**{key: value for key, value in config.given().items() if key != "text_pull"})


def head_of(network):
    return np.vstack(network.class_layer.get_weights())


@pytest.mark.parametrize(
    ("names", "phrases"),
    [
        (["alarm_clock", "Alarm-Clock", "AlarmClock"], ["alarm clock"] * 3),
        (["001.ak47", "002.american-flag"], ["ak47", "american flag"]),
        (["n02085620-Chihuahua", "n02085782-Japanese_spaniel"], ["chihuahua", "japanese spaniel"]),
        (["3_leaf", "4_leaf"], ["3 leaf", "4 leaf"]),
        (["7_up", "Corn_(maize)___rust_", "0", "_"], ["7 up", "corn maize rust", "0", "_"]),
    ],
)
def test_folder_names_become_words(names, phrases):
    assert [own for (own,) in phrases_of(names, {}).values()] == phrases


def test_the_head_starts_as_the_texts_own_classifier(best):
    network, features, _ = started(best)
    vectors = embed_colours(sorted(COLOURS)).vectors
    logits = 10 * features @ vectors.T / np.linalg.norm(features, axis=1).mean()
    np.testing.assert_allclose(network.predictions(features), tf.nn.softmax(logits), atol=1e-5)


def test_training_ends_at_the_minimum_of_the_loss_and_the_pull(best, tmp_path):
    lengths = {"steps": 400, "validate_every": 400, "log_every": 400, "schedule": "cosine"}
    config = best.replace(text_pull=0.02, l2=0.03, out=tmp_path, val_fraction=0, lr=0.02)
    config = config.replace(batch_size=48, **lengths)
    network, features, labels = started(config)
    rows = np.hstack([network.encoder(features), np.ones((48, 1), "float32")])
    anchor = head_of(network)
    expected = anchor + fit_softmax(rows, np.array(labels), rows @ anchor, 0.05, iterations=40)
    assert dg.train(config)["class_texts"]["source"] == "given"
    assert np.abs(expected - anchor).max() > 0.05
    np.testing.assert_allclose(head_of(dg.load_model(tmp_path)), expected, atol=0.01)


def test_a_finished_run_says_what_it_used_and_needs_no_text(best, finished, tmp_path, monkeypatch):
    said = json.loads(Path(best.out, "results.json").read_text())["class_texts"]
    assert (said["used"], said["misfits"], said["left_out"]) == (True, [], "domains")
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path))
    EMBEDDED.clear()
    images = [Path(best.dataset, "sketch", name, "0.png") for name in COLOURS]
    assert tuple(answer.label for answer in dg.load_run(best.out).predict(images)) == COLOURS
    served = tf.saved_model.load(f"{best.out}/saved_model").signatures["serving_default"]
    labels = served(tf.constant([image.read_bytes() for image in images]))["label"]
    assert tuple(labels.numpy().astype(str)) == COLOURS and not EMBEDDED


def test_a_run_resumes_exactly_and_embeds_nothing_again(best, finished, tmp_path):
    EMBEDDED.clear()
    for steps in (8, 12):
        dg.train(best.replace(out=tmp_path, steps=steps))
    samples.assert_same_state(best.out, tmp_path)
    assert not EMBEDDED


@pytest.mark.parametrize(
    "names", [("0", "1", "2"), pytest.param(("green", "blue", "red"), marks=pytest.mark.slow)]
)
def test_useless_names_give_the_plain_head_and_a_warning(best, names, tmp_path, caplog):
    config = best.replace(dataset=write_colours(tmp_path / "data", names))
    with caplog.at_level(logging.WARNING, "dg_keras"):
        said = dg.train(config.replace(out=tmp_path / "best"))["class_texts"]
    assert (said["used"], said["misfits"]) == (False, sorted(names))
    assert "the head is a plain one" in caplog.text and "--descriptions" in caplog.text
    assert "class_texts" not in dg.train(config.replace(out=tmp_path / "plain", text_pull="none"))
    samples.assert_same_state(tmp_path / "best", tmp_path / "plain")


def test_descriptions_stand_for_names_and_are_part_of_the_run(best, tmp_path):
    (file := tmp_path / "classes.yaml").write_text("01: something red\nNo: [green, a green leaf]\n")
    flags = (f"--descriptions={file}", "--set=descriptions.2.10=blue, like the sky")
    described = config_from(*flags).descriptions
    data = write_colours(tmp_path / "data", ("01", "no", "2.10"))
    config = best.replace(dataset=data, out=tmp_path / "run", descriptions=described)
    said = dg.train(config)["class_texts"]
    assert said["used"] and said["texts"] == {
        "01": ["something red"],
        "2.10": ["blue, like the sky"],
        "no": ["green", "a green leaf"],
    }
    assert dg.load_run(config.out).config.descriptions == described
    with pytest.raises(dg.UserError, match="holds a different run:\n  descriptions was"):
        dg.train(config.replace(descriptions=file))


def test_init_from_keeps_known_classes_and_starts_new_ones_from_text(best, finished, tmp_path):
    data = shutil.copytree(best.dataset, tmp_path / "data")
    for folder in list(data.glob("*/red")):
        folder.rename(folder.with_name("reddish"))
    config = best.replace(dataset=data, out=tmp_path / "run", init_from=best.out)
    ours, theirs = head_of(started(config)[0]), head_of(dg.load_model(best.out))
    np.testing.assert_array_equal(ours[:, :2], theirs[:, :2])
    np.testing.assert_allclose(ours[:, 2], head_of(started(best)[0])[:, 2], atol=0.01)


@pytest.mark.parametrize(
    "changes",
    [
        {"algo": "mldg", "devices": 2, "alpha": 0.01},
        *(
            pytest.param(changes, marks=pytest.mark.slow)
            for changes in [
                *({"algo": name} for name in ("dp", "groupdro", "irm")),
                *({"algo": name, "mldg": {"alpha": 0.01}} for name in ("mldg_gc", "mldg_gn")),
                *({"precision": name} for name in ("bf16", "fp16")),
                {"average": "swad", "views": 2, "augment": "flip"},
            ]
        ),
    ],
    ids=str,
)
def test_the_pull_holds_under_other_settings(best, changes, tmp_path):
    config = best.replace(text_pull=10, steps=60, validate_every=60, out=tmp_path, **changes)
    dg.train(config)
    moved = head_of(dg.load_model(tmp_path)) - head_of(started(best)[0])
    assert 0 < np.abs(moved).max() < 0.06  # Unpulled, Adam would go about 60 × 0.003.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"algo": name}, "another kind") for name in ("coral", "dmtae", "dsn", "lowrank")),
        ({"hidden": 8}, "hidden gives it more layers.*text_pull=none"),
        ({"freeze": 9}, "freeze is 9"),
        ({"backbone": "dinov2_small"}, "dinov2_small reads no text"),
        ({"text_pull": 0}, "text_pull cannot be 0"),
        ({"descriptions": {"gren": "a leaf"}}, "'gren'. Did you mean 'green'"),
        ({"descriptions": {"red": "x", "Red": "y"}}, "one class as red and Red"),
        ({"descriptions": {"red": []}}, "^In descriptions, red needs a text"),
        ({"descriptions": {"red": {"a": "b"}}}, "red needs a text"),
        ({"descriptions": ["red"]}, "takes a YAML file, or a mapping"),
        ({"descriptions": "absent.yaml"}, "^No such file: absent.yaml"),
    ],
)
def test_what_cannot_work_is_refused_before_any_feature_is_computed(best, changes, message):
    with pytest.raises(dg.UserError, match=message):
        make_plan(best.replace(**changes))


def test_a_sweep_takes_descriptions_and_only_the_methods_that_suit(best):
    arm = {"more": {"descriptions.red": "a rose"}, "other": {"descriptions": {"green": "moss"}}}
    asked = {"algos": "all", "seeds": 1, "arm": arm}
    config = without_pull(best).replace(descriptions={"blue": "the sky"})
    plan = plan_sweep(config, asked, LoadedData())
    described = {run.method: set(run.config["descriptions"]) for run in plan.runs}
    assert "irm" in described and "coral" not in described
    assert [described[name] for name in ("erm", *arm)] == [{"blue"}, {"blue", "red"}, {"green"}]


def test_true_and_false_are_not_taken_for_strengths():
    found = [dg.Config(text_pull=value).text_pull for value in (True, False, None, "1e-2")]
    assert found == ["auto", "none", "none", 0.01]


def test_descriptions_turn_the_texts_on_unless_they_are_turned_off(best):
    plain = without_pull(best).replace(out=Path(best.out).with_name("unused"))
    described = plain.replace(descriptions={"red": "a rose"})
    configs = (plain, described, described.replace(text_pull="none"))
    assert [make_plan(config).config.text_pull for config in configs] == ["none", "auto", "none"]
