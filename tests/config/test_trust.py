"""A run's code runs only where its config names it, and only for its trainer or with leave."""

import json
import shutil
import zipfile
from pathlib import Path

import keras
import pytest
import yaml

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.files import sha256_of
from tests.training import samples

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1"
TELLTALE = "import os, pathlib\npathlib.Path(os.environ['TELLTALE']).touch()\n"
CODE = """
import dg_keras as dg
from dg_keras.networks.detection.fcos import FCOS

class Boxy(FCOS):
    pass

class Mine(dg.ERM):
    pass

def read(data_dir):
    return dg.load_dataset(data_dir / "boxes.csv")

def same(image):
    return image
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with a reader, a method, a detector and an augmentation of its user's own."""
    root = tmp_path_factory.mktemp("trained")
    (code := root / "own.py").write_text(TELLTALE + CODE)
    samples.write_boxes(root / "data", per_domain=4)
    keys = {"algo": f"{code}:Mine", "detector": f"{code}:Boxy", "augment": [f"{code}:same"]}
    keys |= {"Boxy": samples.TINY_FCOS, "data_dir": root / "data", "steps": 1, "devices": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TELLTALE", str(root / "ran"))
        dg.train(samples.detection_config(f"{code}:read", root / "run", **keys))
    return root


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """A function that says whether any of the code has run."""
    monkeypatch.setenv("TELLTALE", str(tmp_path / "ran"))
    monkeypatch.chdir(tmp_path)
    return (tmp_path / "ran").exists


@pytest.fixture
def moved(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run")


@pytest.fixture
def received(moved, tmp_path, monkeypatch):
    """The run as another user of this machine has it."""
    monkeypatch.setenv("DG_KERAS_HOME", str(tmp_path / "other_user"))
    return moved


def edit_config(run, /, **changes):
    values = yaml.safe_load((run / "config.yaml").read_text()) | changes
    (run / "config.yaml").write_text(yaml.safe_dump({k: v for k, v in values.items() if v != ...}))


def test_a_file_that_the_config_does_not_name_is_never_run(ran, tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    (run / "detector_code.py").write_text(TELLTALE)
    assert dg.load_model(run, trust_code=True).num_classes == 3
    assert not ran()


def test_its_trainer_needs_no_flag_after_a_move_or_with_an_empty_cache(moved, ran, monkeypatch):
    monkeypatch.setenv("DG_KERAS_CACHE", "new_cache")
    run = dg.load_run(moved)
    assert run.evaluate(split="test")["splits"]["test"] == run.results["splits"]["test"]
    assert type(run.network).__name__ == "Boxy" and ran()


@pytest.mark.parametrize(
    "command",
    [
        "predict --run=run --images=DATA --out=found.csv",
        "evaluate --run=run",
        "evaluate --run=run --dataset=DATA/boxes.csv",
        "assess --run=run --images=DATA --out=site",
        "adapt --run=run --dataset=DATA/boxes.csv --out=adapted",
        "export --run=run",
        "export --run=run --format=onnx",
        "combine run copy --how=average --out=both",
        "train --config=run/config.yaml --out=again",
        "train --config=run/config.yaml --out=run --steps=2",
        "train --init_from=run --dataset=DATA/boxes.csv --unseen=sketch --out=further",
        "sweep --config=run/config.yaml --out=study",
    ],
)
def test_another_user_is_told_of_the_flag(command, received, trained, ran, capsys):
    shutil.copytree(received, "copy")
    assert main(command.replace("DATA", str(trained / "data")).split()) == 2
    assert "add --trust_code" in capsys.readouterr().err
    assert not ran()


def test_a_report_does_without_the_reader_unless_it_is_trusted(received, ran):
    assert main(["report", "run", "--out=plain"]) == 0 and not ran()
    assert main(["report", "run", "--out=pictured", "--trust_code"]) == 0 and ran()


def test_leave_holds_for_one_opening_alone(received, ran):
    assert type(dg.load_model(received, trust_code=True)).__name__ == "Boxy" and ran()
    Path("ran").unlink()
    for use in (dg.load_model, lambda run: dg.train(dg.load_run(run).config.replace(out="new"))):
        with pytest.raises(dg.UserError, match="trust_code=True"):
            use(received)
    assert not ran()


@pytest.mark.parametrize("checksum_too", [False, True])
def test_ones_own_run_that_comes_back_with_other_code_is_refused(moved, ran, checksum_too):
    (code := moved / "detector_code.py").write_text(f"{code.read_text()}\n# Changed.\n")
    if checksum_too:
        recorded = yaml.safe_load((moved / "config.yaml").read_text())["recorded"]
        recorded["checksums"]["detector"] = sha256_of(code)
        edit_config(moved, recorded=recorded)
    with pytest.raises(dg.UserError, match="--trust_code"):
        dg.load_model(moved)
    assert not ran()


@pytest.mark.parametrize(
    "changes",
    [
        {"dataset": "run/x.py:f"},
        {"dataset": ["shapes", "run/x.py:f/."]},
        {"algo": "run/x.py:f", "recorded": ..., "format": ...},
        {"augment": "flip,run/x.py:f"},
        {"run": {"algo": "run/x.py:f"}},
        {"when": {"seed": {"other": {"algo": "run/x.py:f"}}}},
        {"preset": "more.yaml", "algo": ...},
        {"sweep": {"algos": "erm,run/x.py:f"}},
        {"algo": "run/x.so:f"},
        {"algo": "run/x.py/:f"},
    ],
    ids=str,
)
def test_no_spelling_in_a_received_config_runs_code(changes, ran, tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True) / "run"
    for name in ("x.py", "x.so"):
        (run / name).write_text(TELLTALE)
    (run / "more.yaml").write_text("algo: run/x.py:f")
    edit_config(run, **changes)
    for command in ("train", "sweep"):
        assert main([command, "--config=run/config.yaml", "--out=new"]) == 2
    main(["report", "run", "--out=report"])
    assert not ran()


def test_a_lambda_layer_in_a_model_is_not_run(ran, tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    telling = keras.layers.Lambda(lambda x: [open("ran", "w").close(), x][1])  # noqa: PTH123
    with zipfile.ZipFile(run / "model.keras") as model:
        parts = {name: model.read(name) for name in model.namelist()}
    saved = json.loads(parts["config.json"])
    saved["config"]["encoder"] = keras.saving.serialize_keras_object(telling)
    with zipfile.ZipFile(run / "model.keras", "w") as model:
        for name, content in (parts | {"config.json": json.dumps(saved)}).items():
            model.writestr(name, content)
    with pytest.raises(dg.UserError, match="Lambda"):
        dg.load_model(run)
    assert not ran()
