"""Detectors by name, and from files. Importing this module does not import TensorFlow."""

import importlib
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dg_keras.errors import UserError, unknown

if TYPE_CHECKING:
    from dg_keras.networks.detection.detector import Detector

_FACTORIES = {
    "fcos": ("fcos", "FCOS"),
    "faster_rcnn": ("faster_rcnn", "FasterRCNN"),
    "retinanet": ("kerascv.retinanet", "retinanet"),
    "yolov8": ("kerascv.yolov8", "yolov8"),
}
DETECTORS = tuple(_FACTORIES)


def detector_factory(name: str) -> Callable[..., "Detector"]:
    """The class or function that makes a detector. Its signature holds the settings."""
    if name not in _FACTORIES:
        raise unknown("detector", name, [*DETECTORS, "FILE.py:Class"])
    module, attribute = _FACTORIES[name]
    return getattr(importlib.import_module(f"{__package__}.{module}"), attribute)


def load_detector(path: str | Path, num_classes: int | None = None, **settings: Any) -> "Detector":
    """Open a `.keras` file that holds one of our detectors or one of KerasCV's, to train on.

    The class layers are new unless `num_classes` is the file's own, or None. `settings` replace
    the detector's own; `freeze` ("all", "none" or a number of stages) and `norm` go to its
    backbone, if that is one of ours. Otherwise `norm` holds for the whole of a KerasCV detector.
    The copy computes under the global dtype policy.
    """
    from dg_keras.networks.detection.transfer import rebuild_detector

    saved = _open(Path(path))
    wanted = saved.num_classes if num_classes is None else num_classes
    return rebuild_detector(saved, wanted, settings, keep_classes=wanted == saved.num_classes)


def _open(path: Path) -> "Detector":
    if path.is_file() and not (path.suffix == ".keras" and zipfile.is_zipfile(path)):
        raise UserError(
            f"{path} is not a .keras file. `dg-keras convert` makes one from a torchvision "
            "checkpoint."
        )
    from dg_keras.networks.detection.detector import Detector
    from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
    from dg_keras.networks.network import load_keras_file

    model = load_keras_file(path)
    return model if isinstance(model, Detector) else KerasCVDetector(model)
