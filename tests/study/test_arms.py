"""Rows that differ in any config keys."""

import pytest

import dg_keras as dg
from dg_keras.cli import main
from tests.study.test_planning import planned
from tests.training.samples import write_boxes, write_features


def rows(config=None, **asked):
    return {
        run.method: run for run in planned({"unseen": "neon", **(config or {})}, seeds=1, **asked)
    }


def test_arms_stand_beside_the_methods():
    arms = ["swad={average: swad}", "meta = {algo: mldg, mldg.alpha: 3, epochs: 2}"]
    found = rows({"steps": 5, "alpha": 1}, algos="erm,coral", arm=arms)
    assert [run.folder for run in found.values()] == [
        f"{name}-neon-0" for name in ("erm", "coral", "swad", "meta")
    ]
    assert {"algo": "erm", "average": "swad", "steps": 5}.items() <= found["swad"].config.items()
    assert found["meta"].config["settings"] == {"mldg": {"alpha": 3}}
    assert (found["meta"].config["epochs"], found["meta"].config.get("steps")) == (2, None)


def test_an_arm_that_changes_nothing_replaces_the_default_row():
    assert list(rows(arm={"big": {"lr": 1}})) == ["erm", "big"]
    assert list(rows(arm={"plain": {}, "big": {"lr": 1}})) == ["plain", "big"]


def test_varied_keys_are_crossed_with_each_other_and_with_the_rows_that_have_them():
    vary = ["alpha=[1, 2]", "backbone=small_cnn,resnet18"]
    found = rows(algos="erm,mldg", arm={"big": {"backbone": "resnet50"}}, vary=vary)
    assert list(found) == [
        "erm (small_cnn)",
        "erm (resnet18)",
        "mldg (small_cnn, alpha=1)",
        "mldg (small_cnn, alpha=2)",
        "mldg (resnet18, alpha=1)",
        "mldg (resnet18, alpha=2)",
        "big",
    ]
    last = found["mldg (resnet18, alpha=2)"]
    assert (last.config["backbone"], last.config["settings"]) == ("resnet18", {"alpha": 2})
    assert last.folder == "mldg-alpha_2_backbone_resnet18-neon-0"


def test_a_rows_folder_does_not_depend_on_spelling_order_or_the_other_rows():
    first = rows(vary=["lr=[1e-3]", "augment=[[], [flip, crop]]"])
    later = rows(algos="erm,dp", vary={"augment": ["flip,crop", []], "lr": [0.1, 0.001]})
    assert list(first) == ["erm (lr=0.001, augment=none)", "erm (lr=0.001, flip+crop)"]
    assert first["erm (lr=0.001, flip+crop)"].folder == "erm-augment_flip+crop_lr_0.001-neon-0"
    assert {run.folder for run in first.values()} < {run.folder for run in later.values()}


def test_a_key_that_a_row_sets_is_not_searched_in_it():
    asked = {"trials": 2, "search": {"lr": [0.5]}, "arm": {"slow": {"lr": 0.01}}}
    assert {name: run.config["lr"] for name, run in rows(**asked).items()} == {
        "erm": 0.5,
        "slow": 0.01,
    }
    varied = planned({"preset": "domainbed", "unseen": "neon"}, seeds=1, vary={"lr": [1, 2]})
    assert {run.config["lr"] for run in varied} == {1, 2}


def test_the_last_range_of_a_key_counts():
    assert rows(trials=2, search=["lr=[1]", "lr=[2]"])["erm"].config["lr"] == 2


def test_a_key_may_be_spelt_with_its_namespace():
    found = rows(vary={"run.momentum": [0.1, 0.2]})
    assert [run.config["momentum"] for run in found.values()] == [0.1, 0.2]


def test_a_config_file_may_hold_the_arms(tmp_path):
    (tmp_path / "study.yaml").write_text("sweep: {arm: {ema: {average: ema}}, vary: {lr: [1, 2]}}")
    assert len(rows({"preset": tmp_path / "study.yaml"})) == 4
    assert list(rows({"preset": tmp_path / "study.yaml", "lr": 3})) == ["erm", "ema"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    (root / "features").mkdir()
    return {"labels": write_features(root / "features"), "boxes": write_boxes(root)}


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        ("labels", ["--backbone=a,b"], "For erm: Unknown backbone 'a,b'"),
        ("labels", ["--arm=big={backbone: resnet5}"], "For big: Unknown backbone"),
        ("labels", ["--arm=x={avrage: swad}"], "Did you mean 'average'"),
        ("labels", ["--arm=x={average: sawd}"], "For x: average cannot be"),
        ("labels", ["--arm=x={detector: fcos}"], "takes no detector"),
        ("labels", ["--arm=x={algo: mldg, batch_size: 1}"], "For x: mldg needs a --batch_size"),
        ("labels", ["--arm=x={algo: coral, hidden: []}"], "For x: CORAL works on the features"),
        ("labels", ["--arm=x={val_domains: sketch}"], "For x: --val_domains names sketch"),
        ("labels", ["--arm=x={mldg.alpha: 1}"], "does not use mldg"),
        ("labels", ["--arm=x={seed: 1}"], "cannot have its own seed"),
        ("labels", ["--arm=x={run.seed: 1}"], "cannot have its own seed"),
        ("labels", ["--arm=x={domain_pattern: (.)}"], "cannot have its own domain_pattern"),
        ("labels", ["--arm=x={lr: 1}", "--arm=x={lr: 2}"], "x is given twice"),
        ("labels", ["--algos=erm", "--arm=ERM={lr: 1}"], "Two rows are called ERM"),
        ("labels", ["--arm={lr: 1}"], "--arm takes name="),
        ("labels", ["--arm=x=lr"], "--arm takes name="),
        ("labels", ["--vary=lr=[0.1, 1e-1]"], "gives 0.1 twice"),
        ("labels", ["--vary=lr=[]"], "needs a list"),
        ("labels", ["--vary=alpha=[1, 2]"], "Unknown config key 'alpha'"),
        ("labels", ["--vary=mldg.alpha=[1, 2]"], "would change no row"),
        ("labels", ["--vary=unseen=[a, b]"], "cannot have its own unseen"),
        ("labels", ["--vary=lr=[1]", "--search=lr=[2]", "--trials=2"], "varied and searched"),
        ("labels", ["--search=backbone=[resnet5]", "--trials=2"], "Unknown backbone"),
        ("labels", ["--algos=erm,dp", "--baseline=pd"], "Unknown baseline 'pd'"),
        ("boxes", ["--vary=detector=[fcos, fcso]"], "Did you mean 'fcos'"),
        ("boxes", ["--vary=backbone=[alexnet, resnet18]"], "For erm (alexnet): fcos"),
        ("boxes", ["--arm=x={image_size: 50}"], "a multiple of 32"),
    ],
)
def test_a_bad_row_is_refused_before_anything_is_written(
    kind, flags, cause, data, tmp_path, capsys
):
    preset = "shapes" if kind == "labels" else "shapes_boxes"
    study = [f"--dataset={data[kind]}", f"--config={preset}", "--unseen=sketch", "--steps=1"]
    assert main(["sweep", *study, *flags, f"--out={tmp_path}/out"]) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_report_knows_each_methods_own_sampler():
    assert rows(algos=["mldg"])["mldg"].default_sampling == dg.MLDG.sampling
