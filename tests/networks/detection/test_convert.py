"""Converted torchvision weights, against values that benchmarks/detection_parity.py pinned."""

import argparse
import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from benchmarks.detection_parity_case import differences, random_batch, random_state, results_of
from dg_keras.errors import UserError
from dg_keras.networks.detection.catalogue import load_detector
from dg_keras.networks.torch_checkpoints import StateDict, detector_from_torchvision, usual_epsilon
from tests.cli.calling import call
from tests.networks.detection.tiny import OURS, flat

REFERENCE = json.loads(Path(__file__).with_name("torchvision_reference.json").read_text())


@cache
def arrays_of(name):
    return random_state(REFERENCE[name]["shapes"])


def older_names(arrays):
    def older(key):
        is_renamed = "fpn.inner" in key or "fpn.layer" in key or "rpn.head.conv" in key
        if not is_renamed:
            return key
        layer, _, part = key.rpartition(".")
        return f"{layer.removesuffix('.0.0' if 'rpn' in key else '.0')}.{part}"

    return {older(key): array for key, array in arrays.items()}


def run_convert(*arguments):
    return call("convert", *arguments)


@pytest.mark.parametrize("name", OURS)
def test_boxes_scores_and_losses_are_torchvisions(name):
    detector = detector_from_torchvision(StateDict(arrays_of(name)), **REFERENCE["settings"][name])
    ours = results_of(detector, random_batch(**REFERENCE["batch"]))
    assert max(differences(ours, REFERENCE[name]["images"]).values()) < 1e-3


@pytest.mark.parametrize("name", OURS)
def test_older_and_wrapped_names_read_as_the_current_ones(name):
    arrays = arrays_of(name)
    state = StateDict({f"module.{key}": array for key, array in older_names(arrays).items()})
    assert state.has_older_names
    assert state.keys() == arrays.keys()
    assert all(state[key] is array for key, array in arrays.items())


def test_only_the_published_coco_faster_rcnn_gets_epsilon_zero():
    coco = {**arrays_of("faster_rcnn"), "roi_heads.box_predictor.cls_score.bias": np.zeros(91)}
    assert usual_epsilon(StateDict(older_names(coco))) == 0
    for other in (coco, older_names(arrays_of("faster_rcnn")), older_names(arrays_of("fcos"))):
        assert usual_epsilon(StateDict(other)) == 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backbone.body.conv1.weight": None}, r"no backbone\.body\.conv1\.weight"),
        ({"roi_heads.box_predictor.cls_score.weight": None}, "neither head"),
        ({"roi_heads.box_head.fc7.bias": None}, r"no roi_heads\.box_head\.fc7\.bias"),
        ({"roi_heads.mask_head.0.0.bias": np.zeros(3)}, r"such as roi_heads\.mask_head"),
        ({"roi_heads.box_head.fc7.bias": np.zeros(3)}, "sizes are not those"),
        ({"backbone.body.bn1.running_var": np.zeros(64)}, "variance that is not above 0"),
    ],
)
def test_other_checkpoints_are_refused(change, message):
    arrays = {**arrays_of("faster_rcnn"), **change}
    with pytest.raises(UserError, match=message):
        detector_from_torchvision(
            StateDict({k: v for k, v in arrays.items() if v is not None}), epsilon=0
        )


def test_the_command_names_mistakes(tmp_path, monkeypatch):
    checkpoint, out = tmp_path / "model.pth", tmp_path / "out.keras"
    with pytest.raises(UserError, match="Name one checkpoint"):
        run_convert("--out", out)
    with pytest.raises(UserError, match=r"ending in \.keras"):
        run_convert(checkpoint, "--out", tmp_path / "out.h5")
    with pytest.raises(UserError, match="No such checkpoint"):
        run_convert("--checkpoint", checkpoint, "--out", out)
    checkpoint.touch()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match="pip install torch"):
        run_convert(checkpoint, "--out", out)


def test_the_command_does_not_overwrite_its_input(tmp_path):
    checkpoint = tmp_path / "weights.keras"
    checkpoint.write_bytes(b"weights")
    (tmp_path / "link.keras").symlink_to(checkpoint)
    for out in ("weights.keras", "link.keras"):
        with pytest.raises(UserError, match="is an input of this command"):
            run_convert(checkpoint, "--out", tmp_path / out)
    assert checkpoint.read_bytes() == b"weights"


def test_the_command_does_not_overwrite_labels(tmp_path):
    (tmp_path / "labels.csv").write_text("image_name,label,domain\na.jpg,cat,east\n")
    (tmp_path / "out.keras").symlink_to(tmp_path / "labels.csv")
    with pytest.raises(UserError, match="Will not overwrite"):
        run_convert(tmp_path / "model.pth", "--out", tmp_path / "out.keras")


def test_the_command_converts_a_training_checkpoint(tmp_path):
    torch = pytest.importorskip("torch", reason="PyTorch is an optional extra")
    arrays = arrays_of("faster_rcnn")
    tensors = {key: torch.from_numpy(array) for key, array in older_names(arrays).items()}
    torch.save({"model": tensors, "args": argparse.Namespace(lr=0.1)}, tmp_path / "model.pth")
    assert run_convert(tmp_path / "model.pth", "--out", tmp_path / "out.keras", "--epsilon=0") == 0
    loaded = load_detector(tmp_path / "out.keras")
    assert loaded.backbone.epsilon == 0
    expected = detector_from_torchvision(StateDict(arrays))
    np.testing.assert_array_equal(flat(loaded.weights), flat(expected.weights))


def test_the_command_refuses_pickled_objects_and_damaged_files(tmp_path):
    torch = pytest.importorskip("torch", reason="PyTorch is an optional extra")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "object.pth")
    (tmp_path / "damaged.pth").write_bytes((tmp_path / "object.pth").read_bytes()[:100])
    for name in ("object.pth", "damaged.pth"):
        with pytest.raises(UserError, match="only tensors"):
            run_convert(tmp_path / name, "--out", tmp_path / "out.keras")
    assert not (tmp_path / "out.keras").exists()
