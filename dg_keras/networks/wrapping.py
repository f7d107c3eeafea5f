"""Which network serves a model that a user gives an algorithm."""

from typing import Any

import keras

from dg_keras.errors import UserError
from dg_keras.networks.network import Network
from dg_keras.networks.own_model import OwnModel


def as_network(model: Any, feature_layer: str | None = None) -> Network:
    if not isinstance(model, keras.Model):
        raise UserError(f"An algorithm trains a keras.Model, not a {type(model).__name__}.")
    is_kerascv_detector = hasattr(model, "label_encoder") and hasattr(model, "bounding_box_format")
    if not isinstance(model, Network) and not is_kerascv_detector:
        return OwnModel(model, feature_layer)
    if feature_layer is not None:
        raise UserError(f"A {type(model).__name__} has its own features: give no feature_layer.")
    if isinstance(model, Network):
        return model
    from dg_keras.networks.detection.kerascv.own_detector import OwnDetector

    return OwnDetector(model)
