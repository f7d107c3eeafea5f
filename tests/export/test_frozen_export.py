"""A SavedModel that is put together from the cache, against one that is made anew."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from dg_keras.cache.features import FrozenBackbone
from dg_keras.export import saved_model
from dg_keras.networks.classifier import Classifier, FeatureScaling
from dg_keras.pipeline.inference_batches import image_batches
from dg_keras.pipeline.preprocessing import stretched
from dg_keras.predict.classifier import LabelPredictor, with_backbone
from tests.training.tiny_transformer import stand_in


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    return stand_in(monkeypatch, tmp_path)


def head(seed, classes="abc", hidden=(5,)):
    network, random = Classifier(FeatureScaling(64), 3, hidden, 0.1), np.random.default_rng(seed)
    network.build((None, 64))
    network.set_weights([random.normal(0, 0.5, w.shape) for w in network.get_weights()])
    return LabelPredictor(network, list(classes), 32)


def write_saved_model(predictor, target, backbone=None):
    recorded = SimpleNamespace(bands_by_count={}, ranges_by_type={})
    saved_model.write_saved_model(predictor, target, recorded, backbone)


def contents(folder):
    reader = tf.train.load_checkpoint(str(folder / "variables/variables"))
    names = sorted(reader.get_variable_to_shape_map())
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
    return files, [(name, np.asarray(reader.get_tensor(name)).tobytes()) for name in names[1:]]


@pytest.mark.slow
def test_a_second_head_is_exported_without_building_the_backbone(folders, tmp_path, cache):
    first, second = (FrozenBackbone("dinov2_small", 32) for _ in range(2))
    write_saved_model(head(0), tmp_path / "first", backbone=first)
    write_saved_model(head(1), tmp_path / "second", backbone=second)
    assert "layer" not in vars(second)
    whole = with_backbone(head(1), first.layer)
    write_saved_model(whole, tmp_path / "anew")
    assert contents(tmp_path / "second") == contents(tmp_path / "anew")
    assert contents(tmp_path / "second") != contents(tmp_path / "first")

    photos = sorted(folders.rglob("*.png"))[:3]
    model = tf.saved_model.load(tmp_path / "second")
    served = model.signatures["serving_default"](tf.constant([p.read_bytes() for p in photos]))
    expected = [one.observation.probabilities for one in whole.observing().predict(photos)]
    np.testing.assert_allclose(served["probabilities"], expected, atol=1e-5)

    weights = max(cache.glob("features/*/exports/*"), key=lambda path: path.stem != kept_name())
    weights.write_bytes(weights.read_bytes()[:-100])
    write_saved_model(head(1), tmp_path / "mended", backbone=second)
    assert contents(tmp_path / "mended") == contents(tmp_path / "anew")


def test_a_folder_whose_name_looks_like_a_pattern_gets_its_model(tmp_path):
    target = tmp_path / "lr[0.1]/saved_model"
    write_saved_model(head(0), target, backbone=FrozenBackbone("dinov2_small", 32))
    assert (target / "saved_model.pb").exists()


def kept_name(**changes):
    return saved_model._key(head(0, **changes))


def test_heads_share_a_graph_only_if_their_classes_and_shapes_are_the_same():
    assert kept_name() == saved_model._key(head(1))
    assert len({kept_name(), kept_name(classes="acb"), kept_name(hidden=(6,))}) == 3


def test_pixels_without_the_compiled_decoder_are_those_of_the_network(folders):
    files = sorted(folders.rglob("*.png"))[:3]
    ((expected, _),) = image_batches(files, stretched, 32, 3)
    found = list(FrozenBackbone("dinov2_small", 32).pixels_of(files))
    np.testing.assert_allclose(found, expected, atol=1e-4)
