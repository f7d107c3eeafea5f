"""Let Keras open the models that dg_keras saves, whichever of the two was imported first.

A saved model names a class `dg_keras>Name`, which Keras looks up among its registered classes.
Importing ours along with Keras would be slow, and circular if one of ours is importing Keras. So
each name first gets a stand-in, which imports the real classes when a model needs one.
"""

from functools import partial
from types import ModuleType
from typing import Any

import wrapt

SAVED_CLASSES = """
    CDANN CORAL DANN DMTAE DSN DomainPenalisation ERM Fish Fishr GroupDRO IRM LowRank MIRO MLDG
    MLDGGC MLDGGN MMD Mixup RSC VREx
    Classifier Ensemble FeatureScaling OwnModel StoredStatistics
    DINOv2 HubTransformer ResNet SmallCNN Swin TimmNetwork
    FCOS FasterRCNN HeatMap KerasCVDetector OwnDetector PyramidBackbone
    FusedAdam FusedSGD Schedule
""".split()  # noqa: SIM905


def register_when_keras_is_imported() -> None:
    """Register the stand-ins now, or as soon as anything imports Keras."""
    wrapt.register_post_import_hook(_register_stand_ins, "keras")


def register_all() -> None:
    """Import every saved class. Each then takes the place of its stand-in."""
    import dg_keras.algorithms
    import dg_keras.backend.optimizers
    import dg_keras.networks.backbones.catalogue
    import dg_keras.networks.detection.faster_rcnn
    import dg_keras.networks.detection.fcos
    import dg_keras.networks.detection.heatmap
    import dg_keras.networks.detection.kerascv.adapter
    import dg_keras.networks.ensemble  # noqa: F401


def _register_stand_ins(keras: ModuleType) -> None:
    registered = keras.saving.get_custom_objects()

    def from_config(name: str, config: dict[str, Any]) -> Any:
        register_all()
        return registered[f"dg_keras>{name}"].from_config(config)

    for name in SAVED_CLASSES:
        stand_in = type(name, (), {"from_config": staticmethod(partial(from_config, name))})
        registered.setdefault(f"dg_keras>{name}", stand_in)
