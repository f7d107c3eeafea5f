import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import dg_keras as dg
from dg_keras.cache.features import FrozenBackbone
from dg_keras.runs.run_folder import RunFolder
from tests.training.samples import assert_same_state, config_for, final_state, history


@pytest.fixture(scope="module")
def frozen(folders, backbone, tmp_path_factory):
    """The config of a finished run on a frozen backbone."""
    out = tmp_path_factory.mktemp("run")
    settings = {"backbone": backbone, "freeze": "all", "scale_features": True}
    config = config_for(folders, out, algo="mldg", unseen="SKETCH", log_pictures=True, **settings)
    dg.train(config)
    return config


def copy_of(config, tmp_path, **changes):
    return config.replace(out=shutil.copytree(config.out, tmp_path / "copy"), **changes)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def test_the_results_describe_the_run(frozen):
    results = RunFolder(frozen.out).read_results()
    expected = {"format": 2, "algo": "mldg", "unseen": ["sketch"], "seed": 0, "metric": "accuracy"}
    assert {key: results[key] for key in expected} == expected
    assert (results["selection"], results["in_distribution"]) == ("source_validation", ["val"])
    rows = (RunFolder(frozen.out).predictions / "test.csv").read_text().splitlines()[1:]
    correct = [row.split("/")[1] == row.split(",")[1] for row in rows]
    sketch = results["splits"]["test"]["domains"]["sketch"]
    assert (sketch["count"], sketch["value"]) == (24, pytest.approx(np.mean(correct)))


def test_tensorboard_shows_losses_domains_samples_and_settings(frozen):
    events = EventAccumulator(str(RunFolder(frozen.out).tensorboard))
    events.Reload()
    tags = {"train/meta_train_loss", "domain_loss/neon", "val_accuracy/neon", "samples/neon"}
    assert tags | {"_hparams_/session_start_info"} <= set(events.Tags()["tensors"])
    assert "samples/sketch" not in events.Tags()["tensors"]
    shown = [(e.step, e.tensor_proto.float_val[0]) for e in events.Tensors("train/meta_test_loss")]
    assert shown == [(row["step"], row["train"]["meta_test_loss"]) for row in history(frozen.out)]


def test_the_best_model_on_validation_is_the_one_kept(features, tmp_path):
    # So high a rate makes the score jump about.
    config = config_for(features, tmp_path, lr=30, steps=40, validate_every=1, val_domains="B")
    results = dg.train(config)
    scores = {row["step"]: row["val"]["mean"] for row in history(tmp_path)}
    assert scores[40] < max(scores.values()) == scores[results["selected_step"]]
    assert results["splits"]["val"]["mean"] == max(scores.values())
    assert (results["selection"], list(results["splits"]["val"]["domains"])) == (
        "held_out_domains",
        ["b"],
    )


def test_dp_reweights_after_each_pass_whatever_the_validation_interval(features, tmp_path):
    # 101 examples make epochs of 3 steps, and a row per epoch gives its mean losses.
    changes = {"batch_size": 40, "val_fraction": 0, "steps": 9, "validate_every": 1000}
    results = dg.train(config_for(features, tmp_path, algo="dp", **changes))
    assert [row["epoch"] for row in history(tmp_path)] == [1, 2, 3]
    for row in history(tmp_path):
        scaled = np.exp(list(row["domain_loss"].values()))
        np.testing.assert_allclose(
            list(row["domain_weights"].values()), scaled / scaled.mean(), 1e-5
        )
    assert (results["selection"], results["selected_step"]) == ("last", 9)


@pytest.mark.parametrize("freeze", ["all", "none"])
def test_noise_in_the_unseen_domain_changes_no_weight(frozen, freeze, tmp_path):
    noisy, random = shutil.copytree(frozen.dataset, tmp_path / "noisy"), np.random.default_rng(0)
    shutil.rmtree(noisy / "sketch")
    for number in range(17):
        # One is of a known class, since a test split with none is refused.
        folder = (
            noisy / "sketch" / (random.choice(["a_new_class", "zebra"]) if number else "circle")
        )
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(30, 50, 3), dtype="u1")).save(
            folder / f"{number}.png"
        )
    clean = frozen
    if freeze == "none":
        tuning = {"freeze": freeze, "augment": "crop,flip,colour,grey", "log_pictures": False}
        clean = frozen.replace(**tuning, algo="erm", steps=8, out=tmp_path / "clean")
        dg.train(clean)
    results = dg.train(clean.replace(dataset=noisy, out=tmp_path / "run"))
    assert results["splits"]["test"]["mean"] in (0, 1 / 17)
    assert_same_state(clean.out, tmp_path / "run")


def test_its_own_config_repeats_a_run_without_computing_features(frozen, tmp_path, monkeypatch):
    monkeypatch.delattr(FrozenBackbone, "layer")
    dg.train(dg.Config(preset=RunFolder(frozen.out).config_file, out=tmp_path))
    assert_same_state(frozen.out, tmp_path)
    assert history(frozen.out) == history(tmp_path)


def test_a_finished_run_is_left_alone_even_if_paths_and_logging_differ(frozen, tmp_path):
    moved = {
        "dataset": shutil.copytree(frozen.dataset, tmp_path / "moved"),
        "backbone": shutil.copy(frozen.backbone, tmp_path / "renamed.keras"),
    }
    before = snapshot(RunFolder(frozen.out).path)
    assert dg.train(frozen.replace(log_every=1, devices=2, **moved))["algo"] == "mldg"
    assert snapshot(RunFolder(frozen.out).path) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5}, "lr was 0.02, and is now 0.5"),
        ({"alpha": 0.7}, "mldg.alpha was 0.05, and is now 0.7"),
        ({"steps": 5}, "steps was 12, and may only grow"),
        ({"unseen": "neon"}, "unseen was ['sketch']"),
        ({"algo": "erm"}, "algo was mldg"),
    ],
)
def test_another_run_in_the_same_folder_is_refused_by_name(frozen, change, named):
    with pytest.raises(dg.UserError, match=re.escape(named)):
        dg.train(frozen.replace(**change))


def test_changed_data_is_refused(frozen, tmp_path):
    changed = shutil.copytree(frozen.dataset, tmp_path / "data")
    Image.new("RGB", (48, 48)).save(next(changed.glob("neon/*/0.png")))
    with pytest.raises(dg.UserError, match="the data has changed"):
        dg.train(frozen.replace(dataset=changed))


def test_a_larger_budget_extends_the_run_and_keeps_its_results(frozen, tmp_path):
    longer = copy_of(frozen, tmp_path, steps=20)
    assert dg.train(longer)["steps"] == 20
    dg.train(longer.replace(out=tmp_path / "straight"))
    assert_same_state(longer.out, tmp_path / "straight")
    earlier = RunFolder(tmp_path / "copy/earlier/steps_12")
    assert earlier.read_results() == RunFolder(frozen.out).read_results()
    assert dg.load_model(earlier.path)(np.zeros((1, 32, 32, 3))).shape == (1, 3)


def test_a_second_process_is_refused(frozen, tmp_path):
    longer = copy_of(frozen, tmp_path, steps=20)
    with RunFolder(longer.out).locked(), pytest.raises(dg.UserError, match="Another process"):
        dg.train(longer)


@pytest.mark.parametrize("name", ["model.keras", "config.yaml"])
def test_a_users_files_are_never_overwritten(features, tmp_path, name):
    (tmp_path / name).write_text("lr: 1")
    with pytest.raises(dg.UserError, match=name):
        dg.train(config_for(features, tmp_path))
    assert (tmp_path / name).read_text() == "lr: 1"


def test_nan_stops_the_run_at_its_step_and_the_folder_can_be_used_again(features, tmp_path):
    # Step 1 makes the weights huge, step 2 overflows them, and step 3 computes with that.
    with pytest.raises(dg.UserError, match=r"loss became NaN or infinite at step 3\. .*--lr"):
        dg.train(config_for(features, tmp_path, lr=1e25, l2=1, log_every=50, validate_every=50))
    assert not (tmp_path / "results.json").exists()
    assert dg.train(config_for(features, tmp_path))["steps"] == 12


def test_the_default_folder_and_length(features, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = dg.train(
        {"dataset": features, "unseen": "none", "epochs": 2, "batch_size": 50, "export": False}
    )
    assert results["run"] == f"runs/{features.name}-erm-none-0"
    assert (results["steps"], list(results["splits"])) == (6, ["val"])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_float32_and_stores_float32(frozen, precision, tmp_path_factory):
    # On a fixed split, since the rounding depends on which images the four batches hold.
    base = frozen.replace(freeze="none", alpha=0.5, steps=4, split_rule=1)
    exact, mixed = tmp_path_factory.getbasetemp() / "float32", tmp_path_factory.mktemp(precision)
    dg.train(base.replace(out=exact))
    dg.train(base.replace(out=mixed, precision=precision))
    assert_same_state(exact, mixed, 5e-3, ("network",))
    assert any(
        not np.array_equal(value, final_state(mixed)[key])
        for key, value in final_state(exact).items()
        if key.startswith("network")
    )
    assert "mixed" not in json.dumps(dg.load_model(mixed).get_config())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"alhpa": 1}, "Did you mean 'alpha'"),
        ({"batchsize": 1}, "Did you mean 'batch_size'"),
        ({"dp": {"temprature": 1}}, "Did you mean 'temperature'"),
        ({"alpha": "big"}, "mldg.alpha cannot be 'big'"),
        ({"algo": "mdlg"}, "Choose from: FILE.py:Class, cdann, coral, dann, dmtae, dp, dsn, erm"),
        ({"unseen": "skech"}, "Choose from: cartoon, neon, painting, sketch"),
        ({"backbone": "vgg"}, "Unknown backbone 'vgg'"),
        ({"backbone": "small_cnn"}, "no pretrained weights"),
        ({"augment": "flip"}, "cannot be augmented"),
        ({"detector": "fcos"}, "takes no detector"),
        ({"batch_size": 1}, "at least 2"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(frozen, change, cause, tmp_path):
    with pytest.raises(dg.UserError, match=re.escape(cause)):
        dg.train(frozen.replace(out=tmp_path, **change))
    assert not (tmp_path / "config.yaml").exists()
