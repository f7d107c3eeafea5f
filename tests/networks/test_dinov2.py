"""DINOv2's loading of `transformers`' weights, against a forward pass written out in NumPy."""

import math
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import interpolate, special

import dg_keras as dg
from dg_keras.networks.backbones.catalogue import BACKBONES
from dg_keras.networks.backbones.dinov2 import DINOv2
from dg_keras.tasks.classifier_models import new_network
from tests.networks.detection import tiny

WIDTH, HEADS, DEPTH, STORED_GRID = 128, 2, 2, 5
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def random_state():
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 1 + STORED_GRID**2, WIDTH),
    }
    layers = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "layernorm": (WIDTH,)}
    for block in (f"encoder.layer.{index}" for index in range(DEPTH)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = (WIDTH, WIDTH)
        layers[f"{block}.mlp.fc1"] = (4 * WIDTH, WIDTH)
        layers[f"{block}.mlp.fc2"] = (WIDTH, 4 * WIDTH)
        for number in (1, 2):
            layers[f"{block}.norm{number}"] = (WIDTH,)
            shapes[f"{block}.layer_scale{number}.lambda1"] = (WIDTH,)
    random = np.random.default_rng(0)
    state = {name: random.normal(size=shape) for name, shape in shapes.items()}
    for name, shape in layers.items():
        state[f"{name}.weight"] = random.normal(size=shape) / math.sqrt(math.prod(shape[1:]))
        state[f"{name}.bias"] = random.normal(0, 0.3, shape[0])
    return state


def resized(values, size):
    """PyTorch's bicubic along the first axis: Hermite curves, of slope 0.75 (next − last)."""
    padded = np.concatenate([values[[0, 0]], values, values[[-1, -1]]])
    slopes = 0.75 * (padded[2:] - padded[:-2])
    curve = interpolate.CubicHermiteSpline(np.arange(-1, len(values) + 1), padded[1:-1], slopes)
    return curve((np.arange(size) + 0.5) * len(values) / size - 0.5)


def class_token(state, image):
    def linear(name, tokens):
        kernel = state[f"{name}.weight"]
        return tokens @ kernel.reshape(len(kernel), -1).T + state[f"{name}.bias"]

    def norm(name, tokens):
        centred = tokens - tokens.mean(-1, keepdims=True)
        unit = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-6)
        return unit * state[f"{name}.weight"] + state[f"{name}.bias"]

    grid, channels = len(image) // 14, ((image / 255 - MEAN) / STD).transpose(2, 0, 1)
    corners = 14 * np.array(list(np.ndindex(grid, grid)))
    patches = np.array([channels[:, y : y + 14, x : x + 14].ravel() for y, x in corners])
    stored = state["embeddings.position_embeddings"][0]
    places = resized(stored[1:].reshape(STORED_GRID, STORED_GRID, WIDTH), grid)
    places = resized(places.swapaxes(0, 1), grid).swapaxes(0, 1).reshape(-1, WIDTH)
    tokens = np.vstack(
        [
            state["embeddings.cls_token"][0] + stored[0],
            linear("embeddings.patch_embeddings.projection", patches) + places,
        ]
    )
    for block in (f"encoder.layer.{index}" for index in range(DEPTH)):
        normed = norm(f"{block}.norm1", tokens)
        by_head = [
            np.split(linear(f"{block}.attention.attention.{name}", normed), HEADS, axis=1)
            for name in ("query", "key", "value")
        ]
        heads = [
            special.softmax(query @ key.T / math.sqrt(WIDTH / HEADS), axis=1) @ value
            for query, key, value in zip(*by_head, strict=True)
        ]
        attended = linear(f"{block}.attention.output.dense", np.hstack(heads))
        tokens = tokens + attended * state[f"{block}.layer_scale1.lambda1"]
        hidden = linear(f"{block}.mlp.fc1", norm(f"{block}.norm2", tokens))
        mixed = linear(f"{block}.mlp.fc2", hidden * special.ndtr(hidden))
        tokens = tokens + mixed * state[f"{block}.layer_scale2.lambda1"]
    return norm("layernorm", tokens)[0]


@pytest.mark.parametrize("side", [45, 70, 98], ids=["fewer positions", "as stored", "more"])
def test_loaded_weights_give_the_class_token_of_a_plain_forward_pass(side):
    state, images = random_state(), np.random.default_rng(1).uniform(0, 255, (2, side, side, 3))
    backbone = DINOv2(WIDTH, DEPTH, side)
    backbone.load_torch(state)
    expected = [class_token(state, image) for image in images]
    np.testing.assert_allclose(backbone(images.astype("float32")), expected, atol=5e-5)


def twins(freeze, lora=0):
    """A backbone that folds its attention, and one with the same weights that does not."""
    pair = [DINOv2(WIDTH, DEPTH, 28, freeze, lora=lora, fold_attention=f) for f in (True, False)]
    random = np.random.default_rng(0)
    weights = [random.normal(0, 0.2, weight.shape) for weight in pair[0].weights]
    for backbone in pair:
        backbone.set_weights(weights)
    return pair


IMAGES = np.random.default_rng(1).uniform(0, 255, (3, 28, 28, 3)).astype("float32")


@pytest.mark.parametrize("lora", [0, 2])
def test_folded_attention_gives_the_same_features_and_projects_no_keys(lora):
    folded, plain = twins(DEPTH, lora)
    folded.stages[-1].key.call = None
    np.testing.assert_allclose(folded(IMAGES), plain(IMAGES), atol=2e-5)


def test_a_frozen_last_block_is_not_folded_so_cached_features_keep_their_bits():
    folded, plain = twins("all")
    np.testing.assert_array_equal(folded(IMAGES), plain(IMAGES))


@pytest.mark.slow
@pytest.mark.parametrize(("freeze", "lora"), [(DEPTH, 0), (DEPTH, 2), (1, 0)])
def test_folded_attention_has_the_same_first_and_second_derivatives(freeze, lora):
    found, batch = [], {"inputs": tf.constant(IMAGES), "labels": tf.constant([0, 1, 1])}
    with tiny.dtype_policy("float64"):
        for backbone in twins(freeze, lora):
            network = dg.Classifier(backbone, 2)
            network.build((None, 28, 28, 3))
            network.class_layer.kernel.assign(np.eye(WIDTH, 2))
            first, second = tiny.gradient(network, batch), tiny.second_order_step(network, batch)[1]
            found.append(tiny.flat([*first, *second]))
    np.testing.assert_allclose(*found, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_folded_attention_works_in_mixed_precision_and_on_no_images(policy):
    expected = twins(DEPTH, 2)[1](IMAGES)
    with tiny.dtype_policy(policy):
        folded, _ = twins(DEPTH, 2)
    np.testing.assert_allclose(tf.cast(folded(IMAGES), "float32"), expected, atol=0.05)
    assert folded(IMAGES[:0]).shape == (0, WIDTH)


@pytest.mark.parametrize("asked", [{}, {"fold_attention": True}])
def test_only_a_config_that_asks_is_folded_and_its_saved_model_stays_so(asked, monkeypatch):
    small = replace(BACKBONES["dinov2_small"], make=lambda size, *_: DINOv2(64, 1, size))
    monkeypatch.setitem(BACKBONES, "dinov2_small", small)
    config = dg.Config(backbone="dinov2_small", image_size=28, pretrained=False, **asked)
    saved = keras.saving.serialize_keras_object(new_network(config, 2, []).encoder)
    assert keras.saving.deserialize_keras_object(saved).fold_attention == bool(asked)
