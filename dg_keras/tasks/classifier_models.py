"""Building a classifier from a plan's config, under the global dtype policy, and feeding it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.errors import UserError
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.dinov2 import DINOv2
from dg_keras.networks.classifier import Classifier, FeatureScaling
from dg_keras.networks.detection.detector import interleaved
from dg_keras.networks.detection.transfer import copy_classes
from dg_keras.networks.network import Network
from dg_keras.pipeline.training_batches import Inputs, Loader, classification_loader

NETWORK = Classifier


def setting_owners(config: Config) -> dict[str, Callable[..., Any]]:
    """Return what takes settings besides the method, by namespace: here, nothing."""
    return {}


def new_network(config: Config, num_classes: int, inputs: Inputs) -> Network:
    size = int(config.image_size)
    if isinstance(inputs, np.ndarray):
        encoder, shape = FeatureScaling(inputs.shape[1]), inputs.shape[1:]
        if config.scale_features:
            encoder.adapt(inputs)
    else:
        options = config.model_dump(include={"freeze", "norm", "pretrained", "lora"})
        encoder = backbone_spec(config.backbone).create(size, checked=False, **options)
        if isinstance(encoder, DINOv2):
            encoder.fold_attention = config.fold_attention
        shape = (size, size, 3)
    network = Classifier(
        encoder, num_classes, config.hidden, config.dropout, config.label_smoothing
    )
    if not network.built:
        network.build((None, *shape))
    return network


def continued_network(
    config: Config,
    num_classes: int,
    inputs: Inputs,
    source: Network,
    earlier: Config,
    kept: Mapping[int, int],
) -> Network:
    """Build a network with the weights of `source`. `kept` maps class ids to that one's."""
    network = new_network(config, num_classes, inputs)
    pairs = list(zip(network.hidden_layers, source.hidden_layers, strict=True))
    was_frozen = isinstance(source.encoder, FeatureScaling)
    if was_frozen and not isinstance(network.encoder, FeatureScaling):
        _fold_scaling_into(source.encoder, [*source.hidden_layers, source.class_layer][0])
    else:
        pairs.append((network.encoder, source.encoder))
    for ours, theirs in pairs:
        if [w.shape for w in ours.weights] != [w.shape for w in theirs.weights]:
            raise UserError(
                "The weights of the run that init_from names do not fit this network. Keep its "
                "image_size and its backbone, or the length of its features."
            )
        ours.set_weights(theirs.get_weights())
    new, old = (interleaved(own.num_classes, own.num_classes) for own in (network, source))
    copy_classes(network.class_layer, source.class_layer, new, old, kept)
    return network


def _fold_scaling_into(scaling: FeatureScaling, dense: keras.Layer) -> None:
    """Make a frozen backbone's head take the unscaled features that fine-tuning will give it."""
    kernel, bias = dense.get_weights()
    kernel = kernel * scaling.scale.numpy()
    dense.set_weights([kernel, bias - np.dot(scaling.centre.numpy(), kernel)])


def loader(
    config: Config,
    examples: Sequence[Example],
    inputs: Inputs,
    classes: Sequence[str],
    facts: Facts,
    augment: Collection[str],
) -> Loader:
    return classification_loader(inputs, examples, classes, int(config.image_size), augment)
