"""SavedModels open in TensorFlow 2.19, whose loader TensorFlow Serving has.

The slow test takes an environment that has it from DG_KERAS_OLD_TENSORFLOW, or else makes one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorflow.core.protobuf import saved_model_pb2

import dg_keras as dg
from tests.networks.detection.tiny import SETTINGS
from tests.training.samples import detection_config

OLDEST = "2.19"
NEWER_OPERATIONS = {"DecodeWebP", "DecodeJxl"}
NEWER_ATTRIBUTES = {("TensorListGetItem", "Tshape")}
"""Both from comparing the registries of 2.19 and 2.22, less what is for TPUs or for batching."""
SERVE = """
import json, pathlib, sys
import tensorflow as tf

assert tf.__version__.startswith(sys.argv[1])
encoded = [pathlib.Path(sys.argv[2]).read_bytes()]
answers = []
for folder in sys.argv[3:]:
    serve = tf.saved_model.load(folder).signatures["serving_default"]
    in_python = serve(image_bytes=tf.constant(encoded))
    # As Serving does: the whole graph in a session.
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        stored = tf.compat.v1.saved_model.load(session, ["serve"], folder)
        ends = stored.signature_def["serving_default"]
        fetches = {name: end.name for name, end in ends.outputs.items()}
        found = session.run(fetches, {ends.inputs["image_bytes"].name: encoded})
    assert found.keys() == in_python.keys()
    answers.append({name: values[0:1].tolist()[0] for name, values in found.items()})
print(json.dumps(answers, default=bytes.decode))
"""


def assert_nothing_too_new(folder):
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    graph = saved.meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for body in graph.library.function for node in body.node_def)]
    assert "DecodeImage" in {node.op for node in nodes}
    assert not {node.op for node in nodes} & NEWER_OPERATIONS
    assert not {(node.op, name) for node in nodes for name in node.attr} & NEWER_ATTRIBUTES


def test_the_graph_holds_nothing_too_new(stored, tmp_path):
    assert_nothing_too_new(stored.export(out=tmp_path / "1"))


@pytest.fixture
def older_python(tmp_path):
    if given := os.environ.get("DG_KERAS_OLD_TENSORFLOW"):
        return Path(given, "bin/python")
    python = tmp_path / "older/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "older"], check=True)
    if subprocess.run([python, "-m", "pip", "install", "-q", f"tensorflow=={OLDEST}.*"]).returncode:
        pytest.skip(f"pip cannot install TensorFlow {OLDEST}; set DG_KERAS_OLD_TENSORFLOW")
    return python


@pytest.mark.slow
def test_every_kind_of_model_gives_its_answers(older_python, stored, boxes, photos, tmp_path):
    two_stage = {"detector": "faster_rcnn", "faster_rcnn": SETTINGS["faster_rcnn"]}
    runs = [stored]
    for name, changes in {"tiled": {"tile": True, "tile_overlap": 16}, "rcnn": two_stage}.items():
        short = {"steps": 1, "augment": (), "score_threshold": 0.07}
        dg.train(detection_config(boxes, tmp_path / name, **short, **changes))
        runs.append(dg.load_run(tmp_path / name))
    folders = [run.export(out=tmp_path / f"serving/{at}") for at, run in enumerate(runs, 1)]
    command = [older_python, "-c", SERVE, OLDEST, photos[1], *folders]
    served = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    for run, folder, theirs in zip(runs, folders, served, strict=True):
        assert_nothing_too_new(folder)
        (ours,) = run.predict(photos[1:2])
        if hasattr(ours, "label"):
            assert max(theirs["probabilities"]) == pytest.approx(ours.score, abs=1e-4)
            continue
        assert theirs["count"] == ours.count > 0
        np.testing.assert_allclose(theirs["scores"][: ours.count], ours.scores, atol=1e-4)
        names = [run.classes[at] for at in theirs["classes"]]
        assert names[: ours.count] == theirs["labels"][: ours.count]
