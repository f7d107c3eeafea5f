"""One instance of each class that a run saves, and a description of its weights."""

import itertools
import json
import posixpath
import re

import h5py
import keras
import numpy as np

import dg_keras as dg
from dg_keras.networks.detection.catalogue import detector_factory

FIRST_MARK = 1000
ALGORITHMS = (
    *("ERM", "MLDG", "MLDGGC", "MLDGGN", "DomainPenalisation", "GroupDRO"),
    *("CORAL", "IRM", "DMTAE", "DSN", "LowRank"),
    *("MMD", "VREx", "Mixup", "DANN", "CDANN", "Fish", "Fishr", "RSC", "MIRO"),
)
_TINY_TRANSFORMER = {
    **{"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "image_size": 32, "patch_size": 16},
}


def registered(name):
    _ = dg.Classifier  # The first use of a public name registers every class.
    return keras.saving.get_registered_object(f"dg_keras>{name}")


def small_cnn(**settings):
    return registered("SmallCNN")((4, 5, 6, 7, 8), **settings)


def classifier(encoder, *shape):
    network = dg.Classifier(encoder, num_classes=3, hidden=(5,), dropout=0.1)
    network.build((None, *shape))
    return network


def head():
    return classifier(registered("FeatureScaling")(6), 6)


def alexnet():
    from dg_keras.networks.backbones.simple_cnns import alexnet

    return alexnet(63)


def pyramid_backbone():
    return registered("PyramidBackbone")(small_cnn())


def of_the_hub(kind, architecture, *arguments, **options):
    normalisation = ((127.5,) * 3, (127.5,) * 3)
    return registered(kind)(json.dumps(architecture), normalisation, *arguments, **options)


def siglip(**options):
    tower = {"family": "siglip", "layer_norm_eps": 1e-6, **_TINY_TRANSFORMER}
    return of_the_hub("HubTransformer", tower, 32, 2, **options)


def vit():
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    tower = {"family": "vit", "qkv_bias": True, **rates, **_TINY_TRANSFORMER}
    return of_the_hub("HubTransformer", tower, 32, 2)


def timm_resnet():
    return of_the_hub("TimmNetwork", {"family": "resnet", "architecture": "resnet18"}, 2, "batch")


def tapped_dinov2():
    return registered("DINOv2")(64, 2, 28, "all", tapped_blocks=(1, 2))


def algorithm(name):
    return lambda: getattr(dg, name)(head(), num_domains=4)


MAKERS = {
    "feature_scaling": lambda: registered("FeatureScaling")(6),
    "small_cnn": lambda: registered("SmallCNN")(),
    "small_cnn_fixed_statistics": lambda: small_cnn(frozen_stages=2, norm="fixed_statistics"),
    "small_cnn_frozen_norm": lambda: small_cnn(norm="frozen"),
    "resnet18": lambda: registered("ResNet")(18),
    "resnet50": lambda: registered("ResNet")(50, frozen_stages=2, norm="frozen"),
    # Further blocks are like these, and the base model is only wider.
    "dinov2": lambda: registered("DINOv2")(depth=3, image_size=28, frozen_stages=2),
    "alexnet": alexnet,
    "head": head,
    "classifier": lambda: classifier(small_cnn(), 32, 32, 3),
    "fcos": lambda: registered("FCOS")(small_cnn(), 2),
    "faster_rcnn": lambda: registered("FasterRCNN")(small_cnn(), 2, head_width=32),
    "pyramid_backbone": pyramid_backbone,
    "retinanet": lambda: detector_factory("retinanet")(small_cnn(), 2),
    "yolov8": lambda: detector_factory("yolov8")(2),
    "siglip": siglip,
    "siglip_lora": lambda: siglip(lora=2),
    "vit": vit,
    "timm_resnet": timm_resnet,
    "dinov2_lora": lambda: registered("DINOv2")(64, 2, 28, 2, lora=2),
    "fcos_on_tokens": lambda: registered("FCOS")(tapped_dinov2(), 2, head_convs=1),
    "faster_rcnn_on_tokens": lambda: registered("FasterRCNN")(tapped_dinov2(), 2, head_width=32),
    "ensemble": lambda: registered("Ensemble")([head(), head()]),
    **{name: algorithm(name) for name in ALGORITHMS},
}


def describe(layer, folder):
    return {
        "class": keras.saving.get_registered_name(type(layer)),
        "config": " ".join(sorted(layer.get_config())),
        "weights": weight_lines(layer, folder),
        "optimised": optimised_positions(layer),
    }


def weight_lines(layer, folder):
    """In a checkpoint's order, a line for each group of the saved file."""
    places = places_in_file(layer, folder)
    pairs = zip(places, layer.weights, strict=True)
    return [
        f"{group or '.'}: " + ", ".join(weight_text(place, weight) for place, weight in members)
        for group, members in itertools.groupby(pairs, lambda pair: posixpath.dirname(pair[0]))
    ]


def weight_text(place, weight):
    name = re.sub(r"_\d+$", "", weight.name)
    shape = "x".join(map(str, weight.shape)) or "scalar"
    dtype = "" if weight.dtype == "float32" else f" {weight.dtype}"
    return f"{posixpath.basename(place)} {name} {shape}{dtype}"


def places_in_file(layer, folder):
    """Names and shapes repeat, so each weight is marked, saved and looked for in the file."""
    marks = [np.array(mark).astype(w.dtype) for mark, w in enumerate(layer.weights, FIRST_MARK)]
    for mark, weight in zip(marks, layer.weights, strict=True):
        weight.assign(np.full(weight.shape, mark))
    holder = keras.Model()  # Only a model can be saved.
    holder.held, holder.built = layer, True
    path = folder / "marked.weights.h5"
    holder.save_weights(path)
    places = {}

    def note(place, item):
        if isinstance(item, h5py.Dataset):
            places[int(item[(0,) * item.ndim])] = place.replace("vars/", "")

    with h5py.File(path) as file:
        file["held"].visititems(note)
    path.unlink()
    return [places[int(mark)] for mark in marks]


def optimised_positions(layer):
    """The optimiser's state follows the order of the trainable weights. As in `0-3 6`."""
    position = {id(weight): at for at, weight in enumerate(layer.weights)}
    trained = enumerate(position[id(weight)] for weight in layer.trainable_weights)
    spans = [[at for _, at in run] for _, run in itertools.groupby(trained, lambda p: p[1] - p[0])]
    return " ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
