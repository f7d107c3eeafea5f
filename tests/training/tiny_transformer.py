"""A DINOv2 of one block, in place of the pretrained one."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from dg_keras.networks.backbones.catalogue import BACKBONES
from dg_keras.networks.backbones.dinov2 import DINOv2


def tiny_dinov2(size, freeze, _, depth=1, **options):
    backbone, random = DINOv2(64, depth, size, freeze, **options), np.random.default_rng(0)
    backbone.set_weights([random.normal(0, 0.2, w.shape) for w in backbone.get_weights()])
    backbone.load_torch = lambda arrays: None
    return backbone


def stand_in(monkeypatch, tmp_path, depth=1):
    """Under the name dinov2_small, with a cache of its own, whose path is the result."""
    weights = SimpleNamespace(sha256="0" * 64, arrays=dict)
    sizes = {"stages": 1 + depth, "tapped_blocks": (depth,), "pyramid": (16,)}
    make = partial(tiny_dinov2, depth=depth)
    spec = replace(BACKBONES["dinov2_small"], make=make, weights=weights, **sizes)
    monkeypatch.setitem(BACKBONES, "dinov2_small", spec)
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def two_stand_ins(monkeypatch, tmp_path):
    """Also one named dinov2_base, with other weights."""
    stand_in(monkeypatch, tmp_path)

    def make_other(*arguments, **options):
        layer = tiny_dinov2(*arguments, **options)
        layer.norm.set_weights([weights[::-1] for weights in layer.norm.get_weights()])
        return layer

    weights = SimpleNamespace(sha256="1" * 64, arrays=dict)
    other = replace(BACKBONES["dinov2_small"], make=make_other, weights=weights)
    monkeypatch.setitem(BACKBONES, "dinov2_base", other)


def frozen(make, data, out, **changes):
    keys = {"backbone": "dinov2_small", "freeze": "all", "augment": [], "devices": 1}
    return make(data, out, **{**keys, "steps": 4, **changes})
