"""What Keras, KerasCV and KerasHub offer only under private names."""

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

mask_of, set_mask = backend.get_keras_mask, backend.set_keras_mask


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the model, and its layers at every depth."""
    return model._flatten_layers()


def seed_states(model: keras.Layer) -> list[keras.Variable]:
    """Return the states that the model's random layers, such as `Dropout`, draw from."""
    return [source.state for layer in all_layers(model) for source in layer._seed_generators]


def metrics_of_layers(model: keras.Model) -> list[keras.Metric]:
    """Return the metrics that a model and its layers update themselves."""
    return [metric for layer in all_layers(model) for metric in layer._metrics]


def fails_on_empty_batch(layer: keras.Layer) -> bool:
    """Tell whether a layer is of a kind, among Keras's own, that may need at least one example."""
    families = ("convolutional", "pooling", "reshaping")
    return type(layer).__module__.startswith(tuple(f"keras.src.layers.{x}" for x in families))


def build_for(model: keras.Model, inputs: Any) -> None:
    """Make the weights that wait for a first call, from symbolic inputs."""
    if not all(layer.built for layer in all_layers(model)):
        backend.compute_output_spec(model, inputs)


def declared_spec(model: keras.Layer) -> Any:
    """Return the spec of the inputs of a model that begins with `keras.Input`; or None."""
    inputs = getattr(getattr(model, "_functional", None) or model, "_inputs_struct", None)
    if inputs is None:
        return None
    return keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), inputs)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Return what the model's `compile` was given, if it was called."""
    return dict(model._compile_config.config) if model.compiled else {}


def last_compile(model: keras.Model) -> object:
    """Return an object that each call of the model's `compile` makes anew."""
    return model._compile_config


def take_added_losses(model: keras.Layer) -> list[Tensor]:
    """Remove and return what layers gave `add_loss` in the last pass, so that it counts once."""
    if backend.in_stateless_scope():
        lists = [backend.get_stateless_scope().losses]
    else:
        lists = [layer._losses for layer in all_layers(model)]
    losses = [loss for own in lists for loss in own[:]]
    for own in lists:
        own.clear()
    return losses


def keep_added_losses_apart(layer: keras.Layer) -> None:
    """Give a layer a list of added losses for each replica's thread, where Keras keeps one."""
    vars(layer)["_losses"] = _ThreadLocalList()


class _ThreadLocalList(threading.local):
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


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators after this block, in which a run seeds them for its layers."""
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


def kerascv_metrics(detector: keras.Model) -> Any:
    return getattr(detector, "_user_metrics", None)


def kerascv_box_coding() -> tuple[Any, Any]:
    """Return KerasCV's functions from boxes to their offsets against anchors, and back."""
    from keras_cv.src.bounding_box import converters

    return converters._encode_box_to_deltas, converters._decode_deltas_to_boxes


def kerashub_converter(family: str) -> ModuleType:
    """Return the module that makes KerasHub's model of a family, and loads its weights."""
    from keras_hub.src.utils.timm import preset_loader as timm
    from keras_hub.src.utils.transformers import preset_loader as transformers

    return {
        "vit": transformers.convert_vit,
        "deit": transformers.convert_deit,
        "swin": transformers.convert_swin_transformer,
        "dinov2": transformers.convert_dinov2,
        "dinov2_with_registers": transformers.convert_dinov2,
        "dinov3_vit": transformers.convert_dinov3,
        "resnet": timm.convert_resnet,
        "densenet": timm.convert_densenet,
        "efficientnet": timm.convert_efficientnet,
        "mobilenet": timm.convert_mobilenet,
        "cspnet": timm.convert_cspnet,
        "vgg": timm.convert_vgg,
    }[family]
