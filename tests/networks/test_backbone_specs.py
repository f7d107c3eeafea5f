"""The contract of a backbone: every spec makes what it declares."""

import hashlib

import keras
import numpy as np
import pytest

import dg_keras as dg
from dg_keras.networks.backbones.catalogue import BACKBONES, backbone_spec

SIDE = 64
IMAGES = np.random.default_rng(0).uniform(0, 255, (2, SIDE, SIDE, 3)).astype("float32")
LARGER_SIBLINGS = ("resnet50", "dinov2_base", "siglip_base")
NAMES = [pytest.param(x, marks=[pytest.mark.slow] * (x in LARGER_SIBLINGS)) for x in BACKBONES]
USERS_STAGES = 3


@pytest.fixture(scope="module")
def users_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("backbone") / "own.keras"
    layers = [keras.layers.Conv2D(2, 3, 2) for _ in range(USERS_STAGES)]
    keras.Sequential([keras.Input((None, None, 3)), keras.layers.Rescaling(1), *layers]).save(path)
    return path


def stages_of(backbone):
    if hasattr(backbone, "stages"):
        return backbone.stages
    if isinstance(backbone.layers[0], keras.Model):
        return stages_of(backbone.layers[0])
    return [layer for layer in backbone.layers if layer.weights]


@pytest.mark.parametrize("name", [*NAMES, "a user's file"])
def test_a_spec_makes_what_it_declares(name, users_file, tmp_path):
    spec = backbone_spec(name if name in BACKBONES else str(users_file))
    count = spec.stages or USERS_STAGES
    backbone = spec.create(SIDE, freeze=count - 1, pretrained=False)
    learning = [bool(stage.trainable_weights) for stage in stages_of(backbone)]
    assert learning == [False] * (count - 1) + [True]
    assert not spec.create(SIDE, freeze="all", pretrained=False).trainable_weights

    features = backbone(IMAGES)
    assert features.shape.rank == 2 and len(features) == 2
    assert not np.allclose(*features)
    np.testing.assert_allclose(backbone(IMAGES[1:])[0], features[1], rtol=1e-3, atol=1e-4)

    assert hasattr(backbone, "feature_maps") == (spec.pyramid is not None)
    assert hasattr(backbone, "lora") == spec.takes_lora
    if spec.pyramid:
        dense = backbone
        if spec.tapped_blocks:
            dense = spec.create(SIDE, pretrained=False, for_detector=True)
        sides = [tuple(maps.shape[1:3]) for maps in dense.feature_maps(IMAGES[:, :32])]
        assert sides == [(32 // stride, SIDE // stride) for stride in spec.pyramid]
    if spec.normalisation:
        mean, std = np.float32(spec.normalisation)
        normalise = getattr(backbone, "normalised", None) or backbone.layers[0]
        np.testing.assert_allclose(normalise(IMAGES), (IMAGES - mean) / std, atol=1e-5)
    if hasattr(backbone, "prefix"):
        assert backbone.has_prefix
        np.testing.assert_allclose(backbone(backbone.prefix(IMAGES)), features, atol=1e-6)
    assert spec.weights is None or hasattr(backbone, "load_torch")

    keras.Sequential([keras.Input(IMAGES.shape[1:]), backbone]).save(tmp_path / "saved.keras")
    (loaded,) = keras.saving.load_model(tmp_path / "saved.keras").layers
    np.testing.assert_array_equal(loaded(IMAGES), features)
    assert [w.trainable for w in loaded.weights] == [w.trainable for w in backbone.weights]


def test_a_checksum_needs_no_download(users_file, monkeypatch):
    monkeypatch.delattr("dg_keras.networks.backbones.hub_checkpoints.huggingface_hub")
    with_weights = {name for name, spec in BACKBONES.items() if spec.checksum}
    assert with_weights == {"resnet18", "resnet50", "dinov2_small", "dinov2_base", "siglip_base"}
    own = backbone_spec(str(users_file))
    assert own.file == users_file
    assert own.checksum == hashlib.sha256(users_file.read_bytes()).hexdigest()


def test_mistakes_are_named():
    with pytest.raises(dg.UserError, match="Did you mean 'resnet18'"):
        backbone_spec("resnet19")
    with pytest.raises(dg.UserError, match="Cannot freeze 6 stages: this backbone has 5"):
        backbone_spec("small_cnn").create(SIDE, freeze=6)
    with pytest.raises(dg.UserError, match=r"No such model file: absent\.keras"):
        backbone_spec("absent.keras").create(SIDE)
