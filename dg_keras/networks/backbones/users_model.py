"""A user's `.keras` file as a backbone."""

from functools import partial
from pathlib import Path

import keras

from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import Freeze, freeze_leading
from dg_keras.networks.backbones.spec import BackboneSpec
from dg_keras.networks.network import load_keras_file
from dg_keras.networks.stored_statistics import NormMode, StoredStatistics, learning_norms


def _opened(path: Path, image_size: int, freeze: Freeze, norm: NormMode) -> keras.Layer:
    model = load_keras_file(path)
    try:
        output = model(keras.Input((image_size, image_size, 3)))
    except ValueError as error:
        raise UserError(
            f"{path} does not take {image_size}×{image_size} RGB images; set --image_size. {error}"
        ) from None
    if len(getattr(output, "shape", ())) not in (2, 4):
        raise UserError(f"{path} must give one feature vector or one feature map per image.")
    freeze_leading([layer for layer in model.layers if layer.weights], freeze)
    if norm == "frozen":
        for layer in learning_norms(model):
            layer.trainable = False
    if len(output.shape) == 4:
        model = keras.Sequential([model, keras.layers.GlobalAveragePooling2D()])
    if norm == "fixed_statistics" and learning_norms(model):
        return StoredStatistics(model, norm)
    return model


def users_model_spec(path: Path) -> BackboneSpec:
    """Its stages are its layers that have weights."""
    return BackboneSpec(partial(_opened, path), stages=None, normalisation=None, file=path)
