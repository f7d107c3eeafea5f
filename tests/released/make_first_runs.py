"""A program for the code of cc917d8: it makes a tiny run of each kind in the working folder.

The tests repeat its commands in a copy of that folder. Only this program may use the release's
inner modules, since it never runs on later code.
"""

import json
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import dg_keras as dg
from dg_keras.cli import main

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"
STEPS = 4

_COMMON = {
    **{"preset": "none", "unseen": "sketch", "steps": STEPS, "validate_every": STEPS // 2},
    **{"pretrained": False, "export": False, "devices": 1, "image_size": 64},
    # A checkpoint at every step, so that the one before the last is kept.
    **{"log_every": 1, "checkpoint_seconds": 0},
}
_CLASSIFIER = _COMMON | {"dataset": "data/classes", "batch_size": 6, "val_fraction": 0.3}
_HEAD = _CLASSIFIER | {
    "backbone": "data/backbone.keras",
    "pretrained": True,
    "image_size": 32,
    "freeze": "all",
}
_DETECTOR = _COMMON | {
    **{"dataset": "data/boxes/boxes.csv", "batch_size": 3, "val_fraction": 0.3},
    **{"backbone": "small_cnn", "optimizer": "sgd", "clip_norm": 5, "augment": "flip,scale"},
    # Barely trained, a detector finds nothing at the usual thresholds.
    **{"min_score": 0.0, "score_threshold": 0.001, "max_detections": 5},
}
_FCOS = _DETECTOR | {
    "seed": 1,  # With seed 0, its best boxes have no area yet.
    "detector": "fcos",
    "lr": 0.02,
    "pyramid_channels": 8,
    "head_convs": 1,
    "norm_groups": 2,
}

RUNS = {
    "frozen_head": _HEAD | {"algo": "mldg", "scale_features": True, "hidden": 8, "dropout": 0.1},
    "resnet": _CLASSIFIER
    | {"backbone": "resnet18", "freeze": 3, "optimizer": "sgd", "augment": "crop,flip,colour,grey"},
    "fcos": _FCOS | {"algo": "dp"},
    "faster_rcnn": _DETECTOR
    | {"detector": "faster_rcnn", "pyramid_channels": 8, "head_width": 16, "sampled_regions": 16}
    | {"anchor_sizes": [16, 24, 32, 48, 64], "train_proposals": 30, "test_proposals": 20},
    "retinanet": _DETECTOR | {"detector": "retinanet", "head_convs": 1},
    "yolov8": _DETECTOR | {"detector": "yolov8"},
    "tiled": _FCOS | {"tile": True, "tile_overlap": 16},
    "uninterrupted": _CLASSIFIER
    | {"backbone": "small_cnn", "algo": "groupdro", "average": "ema", "augment": "crop,flip"}
    | {"schedule": "cosine", "checkpoint_seconds": 3600},
}


def _sets(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def train_command(kind, out=None):
    return ["train", *_sets(RUNS[kind]), f"--out={out or kind}/run"]


def sweep_command(steps=STEPS):
    settings = {key: value for key, value in _HEAD.items() if key != "steps"}
    design = ["--algos=erm,mldg", "--seeds=2", f"--steps={steps}"]
    return ["sweep", *_sets(settings), *design, "--out=sweep"]


def predict_command(kind, out):
    images = "data/boxes/sketch" if "detector" in RUNS[kind] else "data/classes/sketch"
    return ["predict", f"--run={kind}/run", f"--images={images}", f"--out={out}/found.csv"]


def _write_data():
    shutil.copytree(FIXTURE / "data", "data/classes")
    shutil.copy(FIXTURE / "backbone.keras", "data")
    boxes, rows = dg.load_dataset("shapes_boxes"), ["image_name,domain,BoxesString,LabelsString"]
    for domain in boxes.domains:
        Path("data/boxes", domain).mkdir(parents=True)
        for number, e in enumerate([e for e in boxes.examples if e.domain == domain][:4]):
            Path("data/boxes", domain, f"{number}.png").write_bytes(e.source)
            corners = ";".join(" ".join(map(str, box)) for box in e.boxes) or "no_box"
            rows.append(f"{domain}/{number}.png,{domain},{corners},{';'.join(e.box_labels)}")
    Path("data/boxes/boxes.csv").write_text("\n".join(rows))


def _stop_halfway():
    from dg_keras.training.loop import Loop

    advance = Loop._advance

    def advance_then_stop(loop, count):
        advance(loop, count)
        if loop.progress.step == STEPS // 2:
            signal.raise_signal(signal.SIGTERM)

    with patch.object(Loop, "_advance", advance_then_stop):
        assert main(train_command("uninterrupted", out="halfway")) == 128 + signal.SIGTERM


def _make_all():
    _write_data()
    for kind in RUNS:
        assert main(train_command(kind)) == 0
        assert main(predict_command(kind, f"expected/{kind}")) == 0
        assert main(["report", kind]) == 0
    _stop_halfway()
    assert main(sweep_command()) == 0


if __name__ == "__main__":
    _make_all()
