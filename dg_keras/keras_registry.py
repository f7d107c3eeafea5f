"""Lets Keras open the models that dg_keras saves, whichever of the two was imported first."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

import wrapt

SAVED_CLASSES = {
    "algorithms": (
        *("CORAL", "DMTAE", "DSN", "DomainPenalisation", "ERM", "GroupDRO", "IRM", "LowRank"),
        *("MLDG", "MLDGGC", "MLDGGN"),
        *("CDANN", "DANN", "Fish", "Fishr", "MIRO", "MMD", "Mixup", "RSC", "VREx"),
    ),
    "backend.optimizers": ("FusedAdam", "FusedSGD"),
    "networks.backbones.dinov2": ("DINOv2",),
    "networks.backbones.hub_layers": ("HubTransformer", "Swin", "TimmNetwork"),
    "networks.backbones.resnet": ("ResNet",),
    "networks.backbones.simple_cnns": ("SmallCNN",),
    "networks.classifier": ("Classifier", "FeatureScaling"),
    "networks.detection.faster_rcnn": ("FasterRCNN",),
    "networks.detection.fcos": ("FCOS",),
    "networks.detection.kerascv.adapter": ("KerasCVDetector", "OwnDetector"),
    "networks.detection.pyramid": ("PyramidBackbone",),
    "networks.ensemble": ("Ensemble",),
    "networks.layer_hooks": ("StoredStatistics",),
    "networks.own_model": ("OwnModel",),
    "training.optimizers": ("Schedule",),
}
"""By module. Saved models name a class `dg_keras>Name`."""


def register_when_keras_is_imported() -> None:
    wrapt.register_post_import_hook(_add_stand_ins, "keras")


def register_all() -> None:
    """The classes themselves, in place of their stand-ins."""
    if "keras" in sys.modules:
        for module in SAVED_CLASSES:
            importlib.import_module(f"{__package__}.{module}")


def _add_stand_ins(keras: ModuleType) -> None:
    """Nothing is imported yet, since it may be one of these modules that is importing Keras."""
    for module, names in SAVED_CLASSES.items():
        for name in names:
            made = staticmethod(functools.partial(_from_config, module, name))
            stand_in = type(name, (), {"from_config": made})
            keras.saving.get_custom_objects().setdefault(f"dg_keras>{name}", stand_in)


def _from_config(module: str, name: str, config: dict[str, Any]) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{module}"), name).from_config(config)
