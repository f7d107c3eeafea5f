"""Detectors by name, and from files. Importing this module does not import TensorFlow."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dg_keras.errors import UserError, unknown

if TYPE_CHECKING:
    from dg_keras.networks.detection.detector import Detector

DETECTORS = ("fcos", "faster_rcnn", "retinanet", "yolov8")
"""The detectors that learn from boxes."""
POINT_DETECTOR = "heatmap"
NAMES = (*DETECTORS, POINT_DETECTOR)


def detector_factory(name: str) -> Callable[..., "Detector"]:
    """Return the class or function that makes a detector. Its signature holds the settings."""
    if name not in NAMES:
        raise unknown("detector", name, [*NAMES, "FILE.py:Class"])
    from dg_keras.networks.detection.faster_rcnn import FasterRCNN
    from dg_keras.networks.detection.fcos import FCOS
    from dg_keras.networks.detection.heatmap import HeatMap
    from dg_keras.networks.detection.kerascv.adapter import retinanet, yolov8

    factories: dict[str, Callable[..., Detector]] = {
        "fcos": FCOS,
        "faster_rcnn": FasterRCNN,
        "retinanet": retinanet,
        "yolov8": yolov8,
        POINT_DETECTOR: HeatMap,
    }
    return factories[name]


def load_detector(path: str | Path, num_classes: int | None = None, **settings: Any) -> "Detector":
    """Open a `.keras` file that holds one of our detectors or one of KerasCV's, to train on.

    The copy computes under the global dtype policy.

    Args:
        path: The file.
        num_classes: If it is not the file's own, the class layers start anew.
        **settings: Those that replace the detector's own. `freeze` and `norm` go to its backbone,
            if that is one of ours. Otherwise `norm` holds for the whole of a KerasCV detector.
    """
    path = Path(path)
    if path.is_file() and not (path.suffix == ".keras" and zipfile.is_zipfile(path)):
        raise UserError(
            f"{path} is not a .keras file. `dg-keras convert` makes one from a torchvision "
            "checkpoint."
        )
    from dg_keras.networks.detection.detector import Detector
    from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
    from dg_keras.networks.detection.transfer import rebuild_detector
    from dg_keras.networks.network import load_keras_file

    model = load_keras_file(path)
    saved = model if isinstance(model, Detector) else KerasCVDetector(model)
    wanted = saved.num_classes if num_classes is None else num_classes
    return rebuild_detector(saved, wanted, settings, keep_classes=wanted == saved.num_classes)
