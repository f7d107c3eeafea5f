"""Checkpoints hold weights by position, and `model.keras` by the attributes that lead to them.

Each weights_COMMIT.json describes what a release added. Never write one again: if this fails,
stored runs would no longer open, and the change needs a migration.
"""

import json
from pathlib import Path

import keras
import pytest

from tests.released.saved_classes import MAKERS, describe

RELEASED = {
    (path.stem.removeprefix("weights_"), name): description
    for path in sorted(Path(__file__).parent.glob("weights_*.json"))
    for name, description in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize(("release", "name"), RELEASED)
def test_a_saved_class_keeps_its_name_config_and_weights(release, name, tmp_path):
    layer, released = MAKERS[name](), RELEASED[release, name]
    today = describe(layer, tmp_path)
    assert today["class"] == released["class"]
    if released["class"].startswith("dg_keras>"):
        assert keras.saving.get_registered_object(released["class"]) is type(layer)
    assert set(released["config"].split()) <= set(today["config"].split())
    assert today["weights"] == released["weights"]
    assert today["optimised"] == released["optimised"]
