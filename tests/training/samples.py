"""Tiny data sets and configs, and ways to read what a run made of them."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import keras
import numpy as np

import dg_keras as dg
from dg_keras.config.methods import METHODS
from dg_keras.networks.convolution import ConvNorm
from dg_keras.runs.run_folder import RunFolder
from dg_keras.training import checkpoints

ALGORITHMS = tuple(METHODS)
ON_DETECTORS = (
    *("erm", "mldg", "dp", "groupdro", "mldg_gc", "mldg_gn", "coral"),
    *("mmd", "vrex", "mixup", "dann", "fish", "miro"),
)
TINY_FCOS = {"pyramid_channels": 8, "head_convs": 1, "norm_groups": 2, "min_score": 0.01}


def write_folders(root, per_class=8):
    """Three classes of `shapes`, as domain/class/image."""
    shapes = dg.load_dataset("shapes")
    for example in shapes.examples:
        folder = root / example.domain / example.label
        count = len(list(folder.glob("*")))
        if example.label in shapes.classes[:3] and count < per_class:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{count}.png").write_bytes(example.source)
    return root


def write_boxes(root, per_domain=7):
    """Some of `shapes_boxes`, as a manifest."""
    boxes = dg.load_dataset("shapes_boxes")
    rows = ["image_name,domain,BoxesString,LabelsString"]
    root.mkdir(parents=True, exist_ok=True)
    for domain in boxes.domains:
        for number, e in enumerate([e for e in boxes.examples if e.domain == domain][:per_domain]):
            (root / f"{domain}{number}.png").write_bytes(e.source)
            text = ";".join(" ".join(map(str, box)) for box in e.boxes) or "no_box"
            rows.append(f"{domain}{number}.png,{domain},{text},{';'.join(e.box_labels)}")
    (root / "boxes.csv").write_text("\n".join(rows))
    return root / "boxes.csv"


def write_wheat(data_dir):
    """Some of `shapes_boxes`, in WILDS's layout and under its domain numbers."""
    root, examples = data_dir / "globalwheat_v1.1", iter(dg.load_dataset("shapes_boxes").examples)
    (root / "images").mkdir(parents=True)

    def rows(*domains):
        lines = []
        for domain, e in zip(2 * domains, examples, strict=False):
            name = e.name.replace("/", "_")
            (root / "images" / name).write_bytes(e.source)
            text = ";".join(" ".join(str(int(v)) for v in box) for box in e.boxes) or "no_box"
            lines.append(f"{name},{text},{domain}\n")
        return lines

    train, first_half, second_half = rows(0, 1), rows(26, 46), rows(26, 46)
    for stem, lines in {
        "official_train": train,
        "official_val": rows(18),
        "official_test": first_half + second_half,
        "fixed_train_val": rows(0),
        "fixed_train_test": rows(1),
        "fixed_test_test": second_half,
        "mixed_train_train": train[:2] + first_half,
        "mixed_train_test": second_half,
    }.items():
        (root / f"{stem}.csv").write_text("".join(["image_name,BoxesString,domain\n", *lines]))
    return data_dir


def write_features(root):
    """Noisy clusters in the MLDG authors' format, in domains of unequal size."""
    random = np.random.default_rng(0)
    root.mkdir(parents=True, exist_ok=True)
    for domain, count in {"a": 30, "b": 50, "c": 21, "sketch": 24}.items():
        labels = np.arange(count) % 3
        with h5py.File(root / f"{domain}_features.hdf5", "w") as file:
            file["images"] = 2 * np.eye(3, 6)[labels] + random.normal(size=(count, 6))
            file["labels"] = labels
    return root


def write_backbone(path, dropout=0.2):
    """A user's model with BatchNorm and dropout, which gives a feature map."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [
        keras.Input((None, None, 3)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(6, 5, strides=4),
        layers.BatchNormalization(),
        layers.Activation("tanh"),
        layers.MaxPooling2D(),
        layers.Dropout(dropout),
    ]
    keras.Sequential(stack).save(path)
    return path


def config_for(dataset, out, **changes):
    values = {"preset": "shapes", "dataset": dataset, "unseen": "sketch", "out": out}
    values |= {"steps": 12, "batch_size": 10, "image_size": 32, "export": False}
    return dg.Config(**{**values, "validate_every": 4, "log_every": 3, **changes})


def detection_config(dataset, out, **changes):
    values = {"preset": "shapes_boxes", "fcos": TINY_FCOS, "image_size": 64, "batch_size": 4}
    return config_for(dataset, out, **{**values, "augment": "flip,scale,colour", **changes})


def smooth_relus(monkeypatch):
    """A ReLU's slope jumps at 0, so one input that rounds the other way would part two runs."""
    monkeypatch.setattr(ConvNorm, "_activated", lambda _, maps: keras.ops.silu(maps))


def final_state(run):
    """Every array of the last checkpoint: network, algorithm, optimiser and best model."""
    return checkpoints.load_latest(RunFolder(run), set_aside_damaged=False)[1]


def assert_same_state(run, other, atol=0.0, groups=("network", "algorithm", "optimizer", "best")):
    ours, theirs = final_state(run), final_state(other)
    keys = [key for key in ours | theirs if key.startswith(groups)]
    assert keys
    for key in keys:
        np.testing.assert_allclose(ours[key], theirs[key], rtol=0, atol=atol, err_msg=key)


def history(run):
    return [json.loads(line) for line in Path(run, "history.jsonl").read_text().splitlines()]


def start_training(config, **popen):
    """The train command, in a process of its own."""
    sets = [f"--set={key}={json.dumps(value)}" for key, value in config.given().items()]
    root = Path(__file__).parents[2]
    return subprocess.Popen([sys.executable, root / "train.py", *sets], text=True, **popen)
