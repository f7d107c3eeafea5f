"""Ensembles and weight averages, against their members' own outputs."""

import importlib.util
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.networks.backbones.backbone import ConvolutionalBackbone
from dg_keras.study import runner
from tests.training.samples import (
    config_for,
    detection_config,
    write_backbone,
    write_boxes,
    write_features,
    write_folders,
)

IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype(np.float32)
DESIGN = {"seeds": 2, "trials": 2, "search": {"lr": "log(0.01, 0.1)"}, "pictures": False}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Linear heads on features, which have hardly learnt and so disagree."""
    root = tmp_path_factory.mktemp("combining")
    config = config_for(write_features(root / "data"), root / "study", steps=4, val_fraction=0.3)
    plain = dg.sweep(config, **DESIGN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner.trainer, "train_plan", None)
        return config, plain, dg.sweep(config, **DESIGN, combine="ensemble,average")


@pytest.fixture
def seeds(study):
    return [Path(study[0].out, f"erm-sketch-{seed}") for seed in range(2)]


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def said_by(folder):
    rows = [line.split(",") for line in (folder / "predictions/test.csv").read_text().split()[1:]]
    return [row[1] for row in rows], [float(row[2]) for row in rows]


@pytest.mark.parametrize("how", ["ensemble", "average"])
def test_it_gives_the_mean_of_the_probabilities_or_of_linear_heads_logits(seeds, tmp_path, how):
    results = dg.combine(seeds, how=how, out=tmp_path / "one")
    test = np.array(
        [e.source for e in dg.load_dataset(seeds[0].parents[1] / "data").examples][-24:]
    )
    logits = np.array([dg.load_model(seed)(test) for seed in seeds])
    assert 0 < np.count_nonzero(np.diff(logits.argmax(2), axis=0)) < len(test)
    expected = softmax(logits, 2).mean(0) if how == "ensemble" else softmax(logits.mean(0), 1)
    run = dg.load_run(tmp_path / "one")
    np.testing.assert_allclose(run.network.predictions(test), expected, atol=1e-5)
    labels, scores = said_by(run.path)
    assert labels == [run.classes[at] for at in expected.argmax(1)]
    np.testing.assert_allclose(scores, expected.max(1), atol=1e-5)
    # Each seed trained on the other's validation images.
    assert list(results["splits"]) == ["test"] and run.evaluate()["splits"] == results["splits"]
    assert [member["run"] for member in results["combination"]["members"]] == [
        run.name for run in seeds
    ]
    assert dg.combine(*seeds, how=how, out=run.path) == results


def test_a_sweeps_rows_stand_against_their_members_and_change_no_other_figure(study):
    config, plain, report = study
    root = Path(config.out)
    assert not report.failures and report.figures[: len(plain.figures)] == plain.figures
    assert dg.report(root).figures == report.figures
    found = {(f["method"], f["quantity"]): f for f in report.figures if f["split"] == "test"}
    single = found["erm", "mean"]
    for how in ("ensemble", "average"):
        own = [results_of(root / f"combined/{how}-of-trials-erm-sketch-{seed}") for seed in (0, 1)]
        assert all(list(results["splits"]) == ["val", "test"] for results in own)
        gains = {s: own[s]["splits"]["test"]["mean"] - single["by_seed"][s] for s in (0, 1)}
        assert found[f"erm [{how} of 2 trials]", "difference"]["by_seed"] == pytest.approx(gains)

        whole = results_of(root / f"combined/{how}-of-seeds-erm-sketch-0")
        difference = found[f"erm [{how} of 2 seeds]", "difference"]
        assert difference["mean"] == pytest.approx(whole["splits"]["test"]["mean"] - single["mean"])
        assert (difference["low"], difference["verdict"]) == (None, "no verdict: one model")
    for member in whole["combination"]["members"]:
        trials = root.glob(f"erm-sketch-{member['seed']}*")
        best = max(sorted(trials), key=lambda run: results_of(run)["splits"]["val"]["mean"])
        assert Path(member["run"]).name == best.name


def test_a_sweeps_combination_gives_its_model_until_a_member_changes(study, tmp_path, capsys):
    root = shutil.copytree(study[0].out, tmp_path / "copy")
    scored = root / "combined/average-of-trials-erm-sketch-1"
    with pytest.raises(dg.UserError, match="dg-keras combine"):
        dg.load_model(scored)
    assert main(["combine", str(scored), f"--out={tmp_path}/model"]) == 0
    assert "erm [average of 2 runs] on" in capsys.readouterr().out
    assert results_of(tmp_path / "model")["splits"] == results_of(scored)["splits"]
    assert "missing" not in str(dg.report(root))
    changed = root / "erm-sketch-1/results.json"
    changed.write_text(changed.read_text() + "\n")
    assert "1 of 2 missing" in str(dg.report(root))
    assert main(["combine", str(scored), f"--out={tmp_path}/other"]) == 2
    (scored / "notes.txt").write_text("mine")
    dg.sweep(study[0].replace(out=root), **DESIGN, combine="ensemble,average")
    assert [path.read_text() for path in root.rglob("notes.txt")] == ["mine"]
    assert "missing" not in str(dg.report(root))


def test_a_combined_run_is_a_row_among_loose_runs_and_is_never_trained_on(study, seeds, tmp_path):
    runs = [shutil.copytree(seed, tmp_path / seed.name) for seed in seeds]
    own = dg.combine(runs, out=tmp_path / "one")["splits"]["test"]["mean"]
    (found,) = [f for f in dg.report(tmp_path).figures if f["quantity"] == "difference"]
    theirs = np.mean([results_of(run)["splits"]["test"]["mean"] for run in runs])
    assert (found["method"], found["baseline"]) == ("erm [ensemble of 2 runs]", "erm")
    assert found["mean"] == pytest.approx(own - theirs) and found["images_low"] is not None
    with pytest.raises(dg.UserError, match="cannot be trained on here"):
        dg.train(study[0].replace(out=tmp_path / "one", val_fraction=0))
    with pytest.raises(dg.UserError, match="is an ensemble"):
        dg.train(study[0].replace(out=tmp_path / "new", init_from=tmp_path / "one"))


@pytest.mark.parametrize(
    ("changes", "how", "message"),
    [
        ({"- sketch": "- c"}, "ensemble", "differ in unseen: sketch against c"),
        ({"- '2'": "- other"}, "ensemble", "differ in classes"),
        ({"data_fingerprint: ": "data_fingerprint: a"}, "ensemble", "must share their data"),
        ({"hidden: []": "hidden: [4]"}, "average", "differ in hidden"),
        ({}, "median", "Unknown way to combine"),
    ],
)
def test_unlike_runs_are_refused(seeds, tmp_path, changes, how, message):
    other = shutil.copytree(seeds[1], tmp_path / "other")
    for old, new in changes.items():
        (other / "config.yaml").write_text((other / "config.yaml").read_text().replace(old, new))
    with pytest.raises(dg.UserError, match=message):
        dg.combine(seeds[0], other, how=how, out=tmp_path / "one")
    assert [path.name for path in tmp_path.iterdir()] == ["other"]


def test_nothing_is_overwritten_and_a_run_counts_once(study, seeds, tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    for runs, out, message in [
        (seeds, tmp_path, "is not empty"),
        (seeds, seeds[0] / "inner", "inside one"),
        (seeds[:1] * 2, tmp_path / "one", "two different runs"),
        (study[0].out, tmp_path / "one", "is a sweep"),
    ]:
        with pytest.raises(dg.UserError, match=message):
            dg.combine(runs, out=out)
    with pytest.raises(dg.UserError, match="several runs of a row"):
        dg.sweep(study[0], seeds=1, combine="average", out=tmp_path / "lone")


def test_hidden_layers_of_two_seeds_are_not_averaged_and_the_report_says_so(study, tmp_path):
    root = shutil.copytree(study[0].out, tmp_path / "copy")
    for file in root.glob("erm-*/config.yaml"):
        file.write_text(file.read_text().replace("hidden: []", "hidden: [4]"))
    report = dg.report(root)
    (note,) = [note for note in report.notes if note.startswith("erm has no average of 2 seeds")]
    assert "differ in seed: 0 against 1" in note
    assert "[average of 2 trials]" in str(report) and "[average of 2 seeds]" not in str(report)


def assert_serves(folder, members, site):
    """It answers as its members do on average, in Python and once exported, and can be assessed."""
    run = dg.load_run(folder)
    expected = np.mean([dg.load_model(member).predictions(IMAGES) for member in members], 0)
    np.testing.assert_allclose(run.network.predictions(IMAGES), expected, atol=1e-5)
    np.testing.assert_allclose(softmax(run.network(IMAGES), 1), expected, atol=1e-5)
    assert run.evaluate()["splits"] == run.results["splits"]
    image = next(site.rglob("*.png"))
    exported = tf.saved_model.load(run.export())
    served = exported.serve([image.read_bytes()])
    assert np.max(served["probabilities"]) == pytest.approx(run.predict([image])[0].score, abs=1e-5)
    assert run.assess(site)["images"] == 24
    return run


@pytest.mark.slow
def test_heads_share_their_frozen_backbone_or_else_each_keep_their_own(tmp_path):
    data, runs = write_folders(tmp_path / "data"), [tmp_path / name for name in "abc"]
    first, second = (write_backbone(tmp_path / f"{n}.keras", dropout=n / 10) for n in (1, 2))
    for seed, (out, backbone) in enumerate(zip(runs, (first, first, second), strict=True)):
        dg.train(
            config_for(data, out, backbone=backbone, freeze="all", augment=(), seed=seed, steps=4)
        )
    dg.combine(runs[:2], out=tmp_path / "shared")
    dg.combine(runs[1:], out=tmp_path / "mixed")
    first.unlink()
    for name, members, kernels in (("shared", runs[:2], 1), ("mixed", runs[1:], 2)):
        network = assert_serves(tmp_path / name, members, data / "sketch").network
        assert sum(len(weight.shape) == 4 for weight in network.weights) == kernels
    if importlib.util.find_spec("tf2onnx"):  # An export is checked against its run.
        assert dg.load_run(tmp_path / "shared").export("onnx").is_file()
    assert isinstance(keras.saving.load_model(tmp_path / "shared/model.keras"), dg.Network)


@pytest.mark.slow
def test_fine_tuned_runs_are_combined_from_their_cached_maps(tmp_path, monkeypatch):
    data, runs = write_folders(tmp_path / "data"), [tmp_path / "a", tmp_path / "b"]
    for out, lr in zip(runs, (1e-4, 1e-2), strict=True):
        keys = {"backbone": "small_cnn", "freeze": 3, "augment": (), "cache_prefix": True}
        dg.train(config_for(data, out, lr=lr, steps=4, **keys))
    with monkeypatch.context() as patch:
        patch.setattr("dg_keras.cache.maps.image_batches", None)
        patch.setattr("dg_keras.predict.predictor.preprocessed_groups", None)
        for how in ("ensemble", "average"):
            dg.combine(runs, how=how, out=tmp_path / how)
    weights = [dg.load_model(run).get_weights() for run in (tmp_path / "average", *runs)]
    for mean, one, other in zip(*weights, strict=True):
        np.testing.assert_allclose(mean, (one + other) / 2, atol=1e-7)
    network = assert_serves(tmp_path / "ensemble", runs, data / "sketch").network
    stages, through = [], ConvolutionalBackbone._run_stage

    def noted(self, index, *rest, **keys):
        stages.append(index)
        return through(self, index, *rest, **keys)

    monkeypatch.setattr(ConvolutionalBackbone, "_run_stage", noted)
    network.predictions(IMAGES)
    assert stages == [0, 1, 2, 3, 4, 3, 4]


@pytest.mark.slow
def test_detectors_are_averaged_from_one_start_and_have_no_ensemble(tmp_path):
    data, runs = write_boxes(tmp_path / "data"), [tmp_path / name for name in "ab"]
    dg.train(detection_config(data, runs[0], steps=2, augment=()))
    dg.train(detection_config(data, runs[1], steps=2, augment=(), lr=1e-4))
    with pytest.raises(dg.UserError, match="no ensembles for detection"):
        dg.combine(runs, out=tmp_path / "one")
    with pytest.raises(dg.UserError, match="no ensembles for detection"):
        dg.sweep(detection_config(data, tmp_path / "study"), combine="ensemble")
    results = dg.combine(runs, how="average", out=tmp_path / "one")
    run = dg.load_run(tmp_path / "one")
    assert run.network.score_threshold == results["counting"]["threshold"]
    assert run.evaluate()["splits"] == results["splits"]
    last = [dg.load_model(folder).get_weights()[-1] for folder in (run.path, *runs)]
    np.testing.assert_allclose(last[0], np.mean(last[1:], 0), atol=1e-7)
