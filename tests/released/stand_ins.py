"""Tiny backbones under the names of pretrained ones, for a release's code and for today's."""

from collections import namedtuple
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import keras
import numpy as np

from dg_keras.networks.backbones.catalogue import BACKBONES
from dg_keras.networks.backbones.dinov2 import DINOv2

COLOURS = ("red", "green", "blue")
TextEmbeddings = namedtuple("TextEmbeddings", "vectors scale bias")
"""Releases keep their own class of this name in different modules."""


def installed():
    """A context in which dinov2_small has one block, and siglip_base sees and names colours."""
    dinov2 = replace(
        BACKBONES["dinov2_small"],
        make=_tiny_dinov2,
        weights=SimpleNamespace(sha256="1" * 64, arrays=dict),
        stages=2,
        tapped_blocks=(1,),
        pyramid=(16,),
    )
    siglip = replace(
        BACKBONES["siglip_base"],
        make=_mean_colour,
        weights=SimpleNamespace(sha256="2" * 64, arrays=dict),
        takes_engine=False,
        embed_texts=_named_colours,
    )
    return patch.dict(BACKBONES, dinov2_small=dinov2, siglip_base=siglip)


def _tiny_dinov2(size, freeze, _, **options):
    backbone, random = DINOv2(64, 1, size, freeze, **options), np.random.default_rng(0)
    backbone.set_weights([random.normal(0, 0.2, w.shape) for w in backbone.get_weights()])
    backbone.load_torch = lambda arrays: None
    return backbone


def _mean_colour(size, *_, **__):
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.GlobalAveragePooling2D()]
    backbone = keras.Sequential([keras.Input((size, size, 3)), *layers])
    backbone.load_torch = lambda arrays: None
    return backbone


def _named_colours(texts):
    vectors = np.array([[0.1 + (name in text) for name in COLOURS] for text in texts], "float32")
    return TextEmbeddings(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), 10.0, -3.0)
