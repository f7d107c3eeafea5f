"""The whole job from Python, and what using the library must not do to its caller."""

import csv
import json
import os
import random
import subprocess
import sys
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml
from PIL import Image

import dg_keras as dg
from dg_keras import keras_registry
from dg_keras.cli import main
from dg_keras.runs.results import read_image_scores
from dg_keras.runs.run_folder import RunFolder
from dg_keras.training.plan import make_plan
from tests.training.samples import config_for


class Doubled(dg.Algorithm):
    def __init__(self, network, num_domains, factor=2.0):
        super().__init__(network, num_domains)
        self.factor = factor

    def objective(self, batch):
        return self.factor * self.mean(self.example_losses(batch))


@pytest.fixture(scope="module")
def dataset(folders):
    examples = [replace(e, source=e.source.read_bytes()) for e in dg.load_dataset(folders).examples]
    return dg.DomainDataset("in memory", "classification", examples)


@pytest.fixture(scope="module")
def config(dataset, backbone, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return config_for(dataset, out, algo=Doubled, backbone=backbone, freeze="all")


@pytest.fixture(scope="module")
def run(config):
    return dg.load_run(dg.train(config)["run"])


def test_a_script_checks_trains_predicts_sweeps_and_reports(
    config, dataset, run, folders, tmp_path
):
    assert dg.check(dataset, unseen="sketch", sheets="none")["splits"]["test"] == 24
    assert (run.results["algo"], run.classes) == ("Doubled", ["circle", "cross", "square"])
    assert main(["predict", f"--run={run.path}", f"--images={folders}", f"--out={tmp_path}/a"]) == 0
    rows = [row[:3] for row in csv.reader((tmp_path / "a").open())][1:]
    items = run.predict(folders)
    assert [[i.image_name, i.label, str(np.float32(i.score))] for i in items] == rows

    study = config.replace(out=tmp_path / "study", unseen="sketch")
    dg.sweep(study, algos=[dg.ERM, Doubled], seeds=1)
    assert "Doubled" in str(dg.report(tmp_path / "study"))
    swept = dg.load_run(tmp_path / "study/Doubled-sketch-0")
    assert swept.results["splits"] == run.results["splits"]


def test_arrays_paths_and_pictures_are_predicted_as_their_files(run, folders, tmp_path):
    paths = sorted(folders.glob("neon/*/0.png"))
    arrays = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    expected = [(item.label, pytest.approx(item.score, abs=1e-5)) for item in run.predict(paths)]
    assert len({item.score for item in run.predict(paths)}) == 3
    for images in (arrays, np.stack(arrays), map(Image.open, paths), tf.constant(np.stack(arrays))):
        assert [(item.label, item.score) for item in run.predict(images)] == expected
    assert [(item.image_name, item.label) for item in run.predict(arrays[1])] == [
        ("0", expected[1][0])
    ]
    assert [item.image_name for item in run.predict(paths, draw=tmp_path)] == [*map(str, paths)]
    assert len(list(tmp_path.rglob("*.drawn.jpg"))) == 3
    assert run.predict([]) == []


@pytest.mark.parametrize(
    ("images", "options", "cause"),
    [
        (np.zeros((8, 8, 3), "float32"), {}, "uint8"),
        ([np.zeros((3, 8, 8), "uint8")], {}, r"shaped \(3, 8, 8\)"),
        (None, {}, "not a NoneType"),
        ("nowhere", {}, "No such image"),
        ([], {"threshold": 0.3}, "no boxes"),
        ([], {"treshold": 0.3}, "Did you mean 'threshold'"),
    ],
)
def test_a_mistake_in_predicting_is_named(run, images, options, cause):
    with pytest.raises(dg.UserError, match=cause):
        run.predict(images, **options)


def test_a_broken_image_costs_no_other_prediction(run, folders, tmp_path):
    sound = next(folders.glob("neon/*/0.png"))
    with pytest.raises(dg.UserError, match=r"gone\.png") as raised:
        run.predict([tmp_path / "gone.png", sound])
    assert raised.value.predictions == run.predict([sound])


def test_evaluating_the_same_data_repeats_the_results(run, dataset):
    assert run.evaluate(dataset, split="test")["splits"]["test"] == run.results["splits"]["test"]
    with pytest.raises(dg.UserError, match="in memory was given to the run as a Python object"):
        run.evaluate()


def test_each_images_score_is_kept(run):
    scores = read_image_scores(RunFolder(run.path), "test")
    said = dict(row[:2] for row in csv.reader((run.path / "predictions/test.csv").open()))
    assert list(scores.values) == [said[name] == name.split("/")[1] for name in scores.names]
    assert scores.values.mean() == pytest.approx(run.results["splits"]["test"]["mean"])


def test_results_stay_a_plain_mapping_and_show_as_a_table(run):
    assert yaml.safe_load(yaml.safe_dump(dict(run.results))) == json.loads(json.dumps(run.results))
    page = type(run.results)({**run.results, "dataset": "<b>"})._repr_html_()
    assert "&lt;b&gt;" in page and "sketch" in page
    assert (run.results["devices"], run.results["precision"]) == (["CPU:0"], "float32")


def test_an_export_replaces_only_an_earlier_export(run, tmp_path):
    assert (run.export(out=tmp_path / "served") / "saved_model.pb").exists()
    (tmp_path / "served/notes.txt").write_text("mine")
    for target in (tmp_path / "served", tmp_path, run.path, run.path / "model.keras"):
        with pytest.raises(dg.UserError, match=r"not a SavedModel|Will not overwrite|part of the"):
            run.export(out=target)
    assert (tmp_path / "served/notes.txt").read_text() == "mine"


def test_an_edited_class_is_another_run(config, run):
    def defined(penalty):
        class Doubled(dg.Algorithm):
            def objective(self, batch):
                return penalty * self.mean(self.example_losses(batch))

        return make_plan(config.replace(algo=Doubled)).recorded.checksums["algo"]

    assert defined(1) == defined(1) != defined(2)
    assert dg.train(config) == run.results
    with pytest.raises(dg.UserError, match="the code of Doubled has changed"):
        dg.train(config.replace(algo=type("Doubled", (Doubled,), {"sampling": "balanced"})))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"algo": dict}, "not a subclass of dg_keras.Algorithm"), ({"lr": range(10**5)}, "lr cannot")],
)
def test_a_wrong_object_gets_a_short_message(config, dataset, change, cause):
    with pytest.raises(dg.UserError, match=cause):
        dg.train(config.replace(**change))
    with pytest.raises(dg.UserError) as raised:
        dg.Config(dataset=dataset.examples)
    assert len(str(raised.value)) < 600


def test_several_data_sets_are_joined_and_stored_as_a_list(folders, tmp_path, monkeypatch):
    for name, domains in {"one": ("neon", "cartoon"), "two": ("painting", "sketch")}.items():
        (tmp_path / name).mkdir()
        for domain in domains:
            (tmp_path / name / domain).symlink_to(folders / domain)
    monkeypatch.chdir(tmp_path)
    plan = make_plan(config_for(["one", "two"], None))
    assert plan.recorded.source_domains == ["cartoon", "neon", "painting"]
    assert plan.config.dataset == (str(tmp_path / "one"), str(tmp_path / "two"))


def test_training_leaves_the_callers_generators_alone(features, tmp_path):
    def draws(between):
        keras.utils.set_random_seed(5)
        first = float(keras.random.uniform(()))
        between()
        later = float(keras.random.uniform(())), float(tf.random.uniform((), seed=None))
        return first, *later, random.random(), np.random.rand()

    assert draws(lambda: dg.train(config_for(features, tmp_path, steps=1))) == draws(lambda: None)


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_keras_opens_a_model_though_it_was_imported_second(run):
    code = "import dg_keras, keras, sys; print(keras.models.load_model(sys.argv[1]).num_classes)"
    assert python(code, run.path / "model.keras").stdout.strip() == "3"


def test_every_saved_class_has_a_stand_in():
    keras_registry.register_all()
    ours = {n: c for n, c in keras.saving.get_custom_objects().items() if n.startswith("dg_keras>")}
    listed = set(keras_registry.SAVED_CLASSES)
    assert {name.partition(">")[2] for name in ours} == listed
    assert not any(own.__module__ == keras_registry.__name__ for own in ours.values())


@pytest.mark.parametrize("use", ["dg.train", "dg.ERM", "dg.load_run('.')", "dg.sweep({})"])
def test_another_keras_backend_is_refused(use):
    failure = python(f"import dg_keras as dg; {use}", KERAS_BACKEND="jax").stderr
    assert "UserError: dg_keras needs Keras's tensorflow backend" in failure
