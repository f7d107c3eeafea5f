"""The setting `norm`, for a model that is made of Keras's own BatchNorm layers."""

from types import MethodType
from typing import Any, Literal, Self

import keras

from dg_keras.backend.keras_internals import all_layers
from dg_keras.networks.network import register
from dg_keras.tensors import Tensor

NormMode = Literal["batch", "fixed_statistics", "frozen"]
"""Ordinary BatchNorm; stored statistics with a trained scale and shift; or nothing trained."""


def learning_norms(model: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """The model's BatchNorm layers, at any depth, that are not frozen."""
    norms = (x for x in all_layers(model) if isinstance(x, keras.layers.BatchNormalization))
    return [layer for layer in norms if layer.trainable]


def apply_norm(model: keras.Layer, norm: NormMode) -> None:
    """Make a built model's BatchNorm layers train as `norm` says. Dropout stays as it is.

    Keras saves none of this, so the model's owner must apply it again when it is loaded.
    """
    if norm == "batch":
        return
    for layer in learning_norms(model):
        layer.call = MethodType(_with_stored_statistics, layer)
        if norm == "frozen":
            for weight in layer.weights:
                weight.trainable = False


def _with_stored_statistics(
    layer: keras.Layer, inputs: Tensor, training: bool | None = None, **kwargs: Any
) -> Tensor:
    return type(layer).call(layer, inputs, training=False, **kwargs)


@register
class StoredStatistics(keras.Layer):
    """Wraps a model so that it keeps its `norm` when it is saved and loaded."""

    def __init__(self, model: keras.Model, norm: NormMode, **kwargs: Any) -> None:
        # The model decides the precision of its own inputs.
        super().__init__(**{**kwargs, "autocast": False})
        self.model, self.norm = model, norm
        apply_norm(model, norm)
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        return self.model(images, training=training)

    def compute_output_spec(self, images: Tensor, training: bool = False) -> Tensor:
        return self.model(images, training=training)

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        return {**super().get_config(), "model": model, "norm": self.norm}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "model": keras.saving.deserialize_keras_object(config["model"])})
