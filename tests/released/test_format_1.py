"""A run folder written by the first release must open, evaluate and resume in every later one.

Never write the fixture again. If this fails, the change needs a migration.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.cli import main
from tests.released.run_files import assert_same_scores, final_state, history, results

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The fixture's config names its data and its backbone relative to its own folder."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    return Path("run")


def test_it_opens_and_evaluates_to_its_stored_results(run, capsys):
    assert dg.load_model(run)(np.zeros((1, 32, 32, 3))).shape == (1, 3)
    assert main(["evaluate", "--run=run", "--json"]) == 0
    assert_same_scores(json.loads(capsys.readouterr().out)["splits"], run)


def test_it_resumes_to_the_state_that_it_reached(run):
    reached, rows = final_state(run), history(run)
    (run / "results.json").unlink()
    max(run.glob("checkpoint/*.npz")).unlink()
    dg.train({"preset": "run/config.yaml", "out": "run"})
    assert [row["step"] for row in history(run)] == [row["step"] for row in rows]
    for key, array in final_state(run).items():
        # Another processor rounds differently.
        np.testing.assert_allclose(array, reached[key], rtol=1e-3, atol=1e-4, err_msg=key)


def test_it_extends(run):
    assert dg.train({"preset": "run/config.yaml", "out": "run", "steps": 70})["steps"] == 70
    assert (run / "earlier/steps_60/results.json").exists()
    assert results(run)["format"] == 2 and results(run / "earlier/steps_60")["format"] == 1


def test_keras_finds_the_saved_classes_once_the_package_is_imported(run):
    names = "Classifier FeatureScaling SmallCNN ResNet DINOv2 FCOS FasterRCNN KerasCVDetector MLDG"
    program = (
        "import keras, dg_keras\n"
        "keras.saving.load_model('run/model.keras')\n"
        f"assert all(keras.saving.get_registered_object('dg_keras>' + n) for n in {names.split()})"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
