import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.manual import examples_of

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "side", "curve"),
    [
        ("mldg_classifier.py", 64, b"epoch_meta_test_loss"),
        ("penalised_retinanet.py", 128, b"weight.2"),
    ],
)
def test_an_example_gives_the_same_model_on_two_replicas(script, side, curve, tmp_path):
    def weights(replicas):
        out = tmp_path / str(replicas)
        flags = [f"--out={out}", f"--replicas={replicas}", "--epochs=1", "--steps=1"]
        subprocess.run([sys.executable, EXAMPLES / script, *flags], check=True)
        assert any(curve in file.read_bytes() for file in out.glob("tensorboard/train/events*"))
        served = tf.saved_model.load(str(out / "saved_model"))
        answers = tf.nest.flatten(served.serve(np.zeros((2, side, side, 3), "float32")))
        assert {len(part) for part in answers} == {2}
        return np.concatenate([np.ravel(weight) for weight in served.variables])

    np.testing.assert_allclose(weights(2), weights(1), atol=1e-4)


def test_the_manuals_scripts_learn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(examples_of("keras")), names)
    first, further = names["history"].history, names["further"].history
    assert first["accuracy"][-1] > 0.9
    assert further["meta_test_loss"][-1] < further["meta_test_loss"][0] < first["loss.2"][0]
    assert (tmp_path / "saved_model/saved_model.pb").exists()
