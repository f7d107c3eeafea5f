"""What Keras's layers and optimisers offer only under private names."""

import importlib
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from keras.src.utils.rng_utils import GLOBAL_RANDOM_SEED
from tensorflow.python.eager.context import context

from dg_keras.tensors import Tensor

_NEED_AN_EXAMPLE = tuple(
    f"keras.src.layers.{family}" for family in ("convolutional", "pooling", "reshaping")
)
mask_of, set_mask = backend.get_keras_mask, backend.set_keras_mask


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model, and its layers at every depth."""
    return model._flatten_layers()


def seed_states(model: keras.Layer) -> list[keras.Variable]:
    """What the model's random layers, such as `Dropout`, draw from."""
    return [source.state for layer in all_layers(model) for source in layer._seed_generators]


def fails_on_empty_batch(layer: keras.Layer) -> bool:
    """Whether it is of a kind, among Keras's own, that may."""
    return type(layer).__module__.startswith(_NEED_AN_EXAMPLE)


def build_for(model: keras.Model, inputs: Any) -> None:
    """Make the weights that wait for a first call. `inputs` are symbolic."""
    if not all(layer.built for layer in all_layers(model)):
        backend.compute_output_spec(model, inputs)


def declared_spec(model: keras.Layer) -> Any:
    """The spec of the inputs of a model that begins with `keras.Input`; or None."""
    inputs = getattr(getattr(model, "_functional", None) or model, "_inputs_struct", None)
    if inputs is None:
        return None
    return keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), inputs)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What the model's `compile` was given, if it was called."""
    return dict(model._compile_config.config) if model.compiled else {}


def last_compile(model: keras.Model) -> object:
    """An object that each call of the model's `compile` makes anew."""
    return model._compile_config


def metrics_kept_by(detector: keras.Model) -> Any:
    """Those that a KerasCV detector's `compile` was given."""
    return getattr(detector, "_user_metrics", None)


def metrics_of_layers(model: keras.Model) -> list[keras.Metric]:
    """The metrics that a model and its layers update themselves."""
    return [metric for layer in all_layers(model) for metric in layer._metrics]


def take_added_losses(model: keras.Layer) -> list[Tensor]:
    """What layers gave `add_loss` in the last pass. They then forget it, so that it counts once."""
    if backend.in_stateless_scope():
        holders = [backend.get_stateless_scope().losses]
    else:
        holders = [layer._losses for layer in all_layers(model)]
    losses = [loss for holder in holders for loss in holder[:]]
    for holder in holders:
        holder.clear()
    return losses


def keep_added_losses_apart(layer: keras.Layer) -> None:
    """Replicas are traced in threads that take turns, and Keras keeps one list for them all."""
    vars(layer)["_losses"] = _ListOfThisThread()


class _ListOfThisThread(threading.local):
    def __init__(self) -> None:
        self.items: list[Tensor] = []

    def __getitem__(self, part: slice) -> list[Tensor]:
        return self.items[part]

    def extend(self, more: Iterable[Tensor]) -> None:
        self.items.extend(more)

    def clear(self) -> None:
        self.items.clear()


def clips_gradients(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def clipped_by(optimizer: keras.Optimizer, gradients: list[Tensor]) -> list[Tensor]:
    return optimizer._clip_gradients(gradients)


# SEAM Seeding a run without reseeding the program that asked for it.


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Keras's initialisers draw from the global generators, so a run must seed those."""
    python, numpy = random.getstate(), np.random.get_state()
    names = (GLOBAL_RANDOM_SEED, GLOBAL_SEED_GENERATOR)
    of_keras = {name: global_state.get_global_attribute(name) for name in names}
    tensorflow = context()
    seed, generator = tensorflow._seed, getattr(tensorflow, "_rng", None)  # Made when first seeded.
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for name, value in of_keras.items():
            global_state.set_global_attribute(name, value)
        tensorflow._set_global_seed(seed)  # It also drops the kernels that hold our seed.
        tensorflow._rng = generator


# SEAM What KerasHub offers only under private names. It is imported when first asked for.


_OF_TRANSFORMERS = {
    **{"vit": "vit", "deit": "deit", "swin": "swin_transformer"},
    **{"dinov2": "dinov2", "dinov2_with_registers": "dinov2", "dinov3_vit": "dinov3"},
}


def converter_of(family: str) -> ModuleType:
    """It has `backbone_cls`, `convert_backbone_config` and `convert_weights`."""
    origin = "transformers" if family in _OF_TRANSFORMERS else "timm"
    name = _OF_TRANSFORMERS.get(family, family)
    return importlib.import_module(f"keras_hub.src.utils.{origin}.convert_{name}")
