import keras
import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.dinov2 import DINOv2
from dg_keras.networks.classifier import FeatureScaling
from dg_keras.networks.convolution import ConvNorm

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.uniform(0, 255, (2, 28, 28, 3)).astype("float32")


def on_features(width, **head):
    return dg.Classifier(
        keras.Sequential([keras.Input((width,)), keras.layers.Identity()]), width, **head
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_the_loss_is_cross_entropy_per_example(smoothing):
    network = on_features(2, label_smoothing=smoothing)
    network.class_layer.kernel.assign(np.eye(2))
    inputs = np.log([[0.2, 0.8], [0.9, 0.1]], dtype="float32")
    losses = network.example_losses({"inputs": inputs, "labels": [1, 1]})
    np.testing.assert_allclose(losses, -inputs @ [smoothing / 2, 1 - smoothing / 2], rtol=1e-5)


def test_the_heads_dropout_keeps_the_mean_and_acts_only_in_training():
    network, ones = on_features(500, dropout=0.2), np.ones((4, 500), "float32")
    network.class_layer.kernel.assign(np.eye(500))
    dropped = np.asarray(network(ones, training=True, seeds=np.arange(4)))
    assert set(np.unique(dropped)) == {0, 1.25}
    assert dropped.mean() == pytest.approx(1, abs=0.04)
    np.testing.assert_array_equal(network(ones), ones)


def test_an_encoder_that_gives_maps_is_refused():
    with pytest.raises(dg.UserError, match="pooling or Flatten"):
        dg.Classifier(keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(2, 3)]), 2)


def test_scaled_features_are_centred_with_length_ten():
    features = RANDOM.normal(5, [1, 30, 2], (50, 3)).astype("float32")
    layer = FeatureScaling(3)
    layer.adapt(features)
    scaled = np.asarray(layer(features))
    np.testing.assert_allclose(scaled.mean(axis=0), 0, atol=1e-5)
    assert (scaled**2).sum(axis=1).mean() == pytest.approx(100, rel=1e-4)


@pytest.mark.parametrize(("side", "channels"), [(28, 3), (4, 32)], ids=["large", "small"])
def test_stored_batch_norm_equals_keras_layers_on_maps_of_any_size(side, channels):
    layer, random = ConvNorm(channels, 4, 3, 2, norm="fixed_statistics"), np.random.default_rng(0)
    layer.norm.set_weights(list(random.uniform(0.5, 2, (4, 4))))
    inputs = random.normal(size=(2, side, side, channels)).astype("float32")
    with tf.GradientTape(persistent=True) as tape:
        maps = keras.ops.conv(np.pad(inputs, [(0, 0), (1, 1), (1, 1), (0, 0)]), layer.kernel, 2)
        expected = keras.ops.relu(layer.norm(maps, training=False))
        found = layer(inputs, training=True)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    gradients = (tape.gradient(outputs, layer.trainable_weights) for outputs in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "settings", "trained"),
    [
        # torchvision's and timm's counts, less the class layer.
        ("resnet18", {}, 11_176_512),
        ("resnet50", {}, 23_508_032),
        ("resnet18", {"freeze": 4}, 8_393_728),
        ("resnet18", {"norm": "frozen"}, 11_176_512 - 9_600),
    ],
)
def test_trainable_parameters(name, settings, trained):
    backbone = backbone_spec(name).create(28, pretrained=False, **settings)
    assert sum(np.prod(weight.shape) for weight in backbone.trainable_weights) == trained


@pytest.mark.parametrize(
    "make",
    [
        lambda: DINOv2(64, 2, 28, frozen_stages=2),
        lambda: backbone_spec("resnet18").create(28, freeze=4, pretrained=False),
    ],
)
def test_a_partly_frozen_classifier_trains_only_the_rest(make):
    network = dg.Classifier(make(), 2, hidden=[16])
    network(IMAGES)
    first, last = network.encoder.stages[0].weights[0], network.encoder.stages[-1].weights[0]
    before = first.numpy(), last.numpy()
    model = dg.MLDG(network, 2)
    model.compile(keras.optimizers.SGD(1.0))
    model.train_step(
        {
            "inputs": np.vstack([IMAGES, IMAGES]),
            "labels": np.array([0, 1, 0, 1]),
            "domains": np.array([0, 0, 1, 1]),
        }
    )
    assert np.array_equal(before[0], first) and not np.array_equal(before[1], last)


def test_a_classifier_reloads_with_its_head_and_frozen_stages(tmp_path):
    network = dg.Classifier(DINOv2(64, 2, 28, frozen_stages=2), 2, hidden=[16])
    network(IMAGES)
    network.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(IMAGES), network(IMAGES))
    assert len(loaded.trainable_weights) == len(network.trainable_weights)


def test_a_users_backbone_is_opened_without_running_its_code(tmp_path):
    keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Lambda(lambda x: x)]).save(
        tmp_path / "a.keras"
    )
    with pytest.raises(dg.UserError, match=r"Cannot open.*Lambda"):
        backbone_spec(str(tmp_path / "a.keras")).create(4)
