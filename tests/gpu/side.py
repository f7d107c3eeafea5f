"""One side of the comparison, in a process of its own: `python -m tests.gpu.side ROOT SIDE`.

It trains every case into ROOT/SIDE, and serves the SavedModels that the side "cpu" made. A case
that fails leaves its traceback, so that the others are still compared.
"""

import json
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import dg_keras as dg  # isort: skip (it chooses TensorFlow's kernels)

import numpy as np
import tensorflow as tf

from dg_keras.backend.devices import Devices, exact_float32
from tests.training.samples import config_for, detection_config

FLOAT32 = (
    "classifier",
    "second_order",
    "cached_features",
    "fcos",
    "tiled",
    "two_replicas",
    "two_replicas_short_batch",
    "faster_rcnn_deterministic",
)
MIXED = ("bf16", "fp16")
EXPORTED = ("classifier", "cached_features", "fcos", "tiled")
SHORT = {"steps": 6, "validate_every": 6, "log_every": 1, "warmup_steps": 0, "devices": 1}


def cases(root):
    # With fewer pixels or larger steps, BatchNorm over so few values magnifies every rounding.
    gentle = {"image_size": 48, "batch_size": 24, "lr": 0.005, "mldg": {"alpha": 0.005}}
    labels = config_for(root / "folders", None, **SHORT, **gentle)
    boxes = detection_config(root / "boxes/boxes.csv", None, **SHORT, score_threshold=0.05)
    return {
        "classifier": labels,
        "second_order": labels.replace(algo="mldg"),
        "cached_features": labels.replace(backbone=str(root / "mine.keras"), freeze="all"),
        "fcos": boxes.replace(algo="dp"),
        "tiled": boxes.replace(tile=True, tile_overlap=16),
        "two_replicas": labels.replace(algo="mldg", devices=2),
        "two_replicas_short_batch": labels.replace(
            algo="coral", devices=2, sampling="uniform", batch_size=25, log_every=6
        ),
        "bf16": labels.replace(algo="mldg", precision="bf16"),
        "fp16": labels.replace(algo="mldg", precision="fp16"),
        # Last, since determinism stays on. Under it, a GPU refuses some operations.
        "faster_rcnn_deterministic": boxes.replace(detector="faster_rcnn", steps=2),
    }


def served(run, root):
    photos = sorted((root / "boxes").glob("*.png"))[:3]
    serve = tf.saved_model.load(str(run / "saved_model")).signatures["serving_default"]
    with exact_float32():
        outputs = serve(image_bytes=tf.constant([photo.read_bytes() for photo in photos]))
    return {key: value.numpy() for key, value in outputs.items() if value.dtype != tf.string}


@contextmanager
def failure_kept(path):
    try:
        yield
    except Exception:
        path.write_text(traceback.format_exc())


def main(root, side):
    found = tf.config.list_physical_devices("GPU")
    if len(found) == 1:
        halves = [tf.config.LogicalDeviceConfiguration(memory_limit=1024)] * 2
        tf.config.set_logical_device_configuration(found[0], halves)
    out = root / side
    out.mkdir()
    (out / "devices.json").write_text(json.dumps(Devices(2).description()))
    for name, config in cases(root).items():
        if name.endswith("deterministic"):
            tf.config.experimental.enable_op_determinism()
        if side == "cpu" and name in MIXED:
            continue
        with failure_kept(out / f"{name}.failed"):
            dg.train(config.replace(out=out / name, export=name in EXPORTED))
            if name in EXPORTED:
                np.savez(out / f"{name}.npz", **served(root / "cpu" / name, root))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
