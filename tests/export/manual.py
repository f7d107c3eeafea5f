"""The scripts in examples/, in a process that can import no TensorFlow, Keras or dg_keras."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = {".onnx": "with_onnx.py", ".tflite": "with_litert.py"}
ALONE = """
import runpy, sys

sys.modules.update(dict.fromkeys(["tensorflow", "keras", "dg_keras", "tf2onnx", "onnx"]))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def answers(model, photos):
    command = [sys.executable, "-B", "-c", ALONE, SCRIPTS[model.suffix], model, *photos]
    printed = subprocess.run(command, cwd=EXAMPLES, check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line) for line in printed.splitlines()]


def assert_same_answers(run, model, photos):
    """Gives `predict`'s."""
    predicted = run.predict(photos, scale="off", precision="float32")  # As every export reads.
    for ours, theirs in zip(predicted, answers(model, photos), strict=True):
        if hasattr(ours, "label"):
            assert theirs["label"] == ours.label
            assert abs(max(theirs["probabilities"]) - ours.score) < 1e-3
            continue
        assert theirs["count"] == ours.count
        for box, score, label in zip(ours.boxes, ours.scores, ours.labels, strict=True):
            gaps = np.abs(np.array(theirs["boxes"]) - box).max(axis=1)
            gaps[np.array(theirs["labels"]) != label] = np.inf
            assert gaps.min() < 0.1 and abs(theirs["scores"][gaps.argmin()] - score) < 1e-3
    return predicted
