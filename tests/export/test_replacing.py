"""An export replaces only an unchanged export of a run on the same data."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import dg_keras as dg
from dg_keras.runs.run_folder import RunFolder


@pytest.fixture
def copy(stored, tmp_path):
    return RunFolder(shutil.copytree(stored.path, tmp_path / "run"))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("format", "name"), [("onnx", "model.onnx"), ("saved_model", "served")])
def test_the_export_of_a_run_on_other_data_stays(format, name, stored, copy, tmp_path):
    target = stored.export(format, tmp_path / "deploy" / name)
    config, recorded = copy.read_config()
    copy.write_config(config, recorded.model_copy(update={"data_fingerprint": "other"}))
    before = files_in(target.parent)
    with pytest.raises(dg.UserError, match="was made from other data"):
        dg.load_run(copy.path).export(format, target)
    assert files_in(target.parent) == before


def test_an_edited_description_stays(stored, tmp_path):
    model = stored.export("onnx", tmp_path / "model.onnx")
    described = tmp_path / "model.onnx.json"
    described.write_text(text := json.dumps(json.loads(described.read_text()) | {"note": "mine"}))
    with pytest.raises(dg.UserError, match="has been changed"):
        stored.export("onnx", model)
    assert described.read_text() == text


def test_an_export_that_has_lost_its_receipt_is_set_aside(stored, tmp_path):
    model = stored.export("onnx", tmp_path / "model.onnx")
    shutil.rmtree(tmp_path / ".dg_keras")
    stored.export("onnx", model)
    assert (tmp_path / "model.kept-1.onnx").exists()


@pytest.mark.parametrize("out", [None, "served"])
def test_a_file_added_to_a_saved_model_stays(out, copy, tmp_path):
    run, out = dg.load_run(copy.path), out and tmp_path / out
    (added := run.export(out=out) / "assets.extra/warm_up").write_text("mine")
    with pytest.raises(dg.UserError, match="Will not overwrite"):
        run.export(out=out)
    assert added.read_text() == "mine"


def test_a_saved_model_does_not_take_the_place_of_a_folder_of_other_exports(stored, tmp_path):
    model = stored.export("onnx", tmp_path / "deploy/model.onnx")
    with pytest.raises(dg.UserError, match=r"holds model\.onnx"):
        stored.export(out=model.parent)
    assert model.exists()


def test_a_run_that_has_trained_on_since_it_was_opened_exports_nothing(copy):
    run = dg.load_run(copy.path)
    copy.results_file.write_text(json.dumps(copy.read_results() | {"steps": 70}))
    with pytest.raises(dg.UserError, match="has trained on since it was opened"):
        run.export("onnx")


def test_onnx_runtime_loads_with_its_telemetry_off():
    program = (
        "import os, sys\n"
        "def watch(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'onnxruntime':\n"
        "        os._exit(7 if os.environ.get('ORT_DISABLE_TELEMETRY') == '1' else 1)\n"
        "sys.addaudithook(watch)\n"
        "import dg_keras.export.onnx_file"
    )
    others = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", program], env=others, check=False).returncode == 7
