"""OpenVINO's frozen stages, against the Keras layers that they stand for."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.backend.devices import computes_in_bfloat16
from dg_keras.networks.backbones import engine
from dg_keras.networks.backbones.dinov2 import DINOv2
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.backbones.engine_graph import Int8Rows
from dg_keras.networks.backbones.hub_checkpoints import architecture_of
from dg_keras.networks.backbones.hub_layers import HubTransformer
from dg_keras.networks.ensemble import Ensemble
from dg_keras.predict.classifier import LabelPredictor, with_backbone

pytestmark = pytest.mark.skipif(not Engine.nearest("float32"), reason="OpenVINO is not usable")


def siglip(*arguments, mlp_width=48):
    tower = {"hidden_size": 32, "intermediate_size": mlp_width, "num_attention_heads": 2}
    config = {"model_type": "siglip", "vision_config": {**tower, "num_hidden_layers": 2}}
    architecture = json.dumps(architecture_of(config, "tiny"))
    return HubTransformer(architecture, [(127.5,) * 3] * 2, *arguments)


def shaken(backbone):
    """So that no bias is zero, and no scale is one."""
    random = np.random.default_rng(0)
    backbone.set_weights([w + random.normal(0, 0.1, w.shape) for w in backbone.get_weights()])
    return backbone


def images(count, height, width):
    return np.float32(np.random.default_rng(1).uniform(0, 255, (count, height, width, 3)))


def through(function, pixels, precision="float32"):
    signature = tf.TensorSpec((None, *pixels.shape[1:]))
    traced = tf.function(Engine(precision).applied(function), autograph=False)
    traced = traced.get_concrete_function(signature)
    operations = {operation.type for operation in traced.graph.get_operations()}
    return traced, "PyFunc" in operations


FORMS = pytest.mark.parametrize(
    ("make", "method", "shape"),
    [
        (lambda: DINOv2(128, 2, 32, "all"), "call", (32, 32)),
        (lambda: DINOv2(64, 3, 64, "all", (1, 2)), "feature_maps", (32, 96)),
        (lambda: DINOv2(64, 3, 64, 3, (1, 3), lora=2), "feature_maps", (64, 32)),
        pytest.param(lambda: siglip(32, "all"), "call", (32, 32), marks=pytest.mark.slow),
        pytest.param(lambda: siglip(32, "all", (2,)), "prefix", (32, 64), marks=pytest.mark.slow),
    ],
)


@FORMS
def test_float32_agrees_with_keras(make, method, shape):
    function, pixels = getattr(shaken(make()), method), images(5, *shape)
    traced, used = through(function, pixels)
    assert used
    found, expected = (tf.nest.flatten(f(tf.constant(pixels))) for f in (traced, function))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-5)


def relative_error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@FORMS
def test_int8_is_close_to_keras(make, method, shape):
    function, pixels = getattr(shaken(make()), method), images(5, *shape)
    traced, _ = through(function, pixels, "int8")
    found, expected = (tf.nest.flatten(f(tf.constant(pixels))) for f in (traced, function))
    errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
    assert 1e-3 < max(errors) < 0.04


@pytest.mark.parametrize("frozen_stages", [1, 2])
def test_int8_spares_the_embeddings_and_the_first_block(frozen_stages):
    backbone, pixels = shaken(DINOv2(64, 3, 32, frozen_stages)), images(2, 32, 32)
    found, name = through(backbone.prefix, pixels, "int8")[0](pixels), f"stage_{frozen_stages}"
    assert relative_error(found[name], backbone.prefix(pixels)[name]) < 1e-5


def test_int8_keeps_a_channel_that_is_far_larger_than_the_rest():
    backbone, pixels = shaken(DINOv2(128, 2, 32, "all")), images(3, 32, 32)
    bias = backbone.stages[0].patches.bias
    bias.assign(bias.numpy() + 30 * np.eye(128)[7])  # After a norm it is 10, past the fixed range.
    found = through(backbone.call, pixels, "int8")[0](pixels)
    assert relative_error(found, backbone(pixels)) < 0.04


def test_int8_takes_layers_of_odd_width():
    backbone, pixels = shaken(siglip(32, "all", mlp_width=37)), images(2, 32, 32)
    found = through(backbone.call, pixels, "int8")[0](pixels)
    assert 1e-3 < relative_error(found, backbone(pixels)) < 0.04


def test_no_two_neighbouring_weights_overflow_16_bits():
    rows = np.random.default_rng(0).normal(size=(2000, 8))
    rounded = Int8Rows.of(rows)
    pairs = 255 * np.int32(rounded.whole).reshape(2000, 4, 2)
    assert 32000 < np.maximum(pairs, 0).sum(2).max() < 2**15
    assert np.minimum(pairs, 0).sum(2).min() >= -(2**15)
    assert np.all(np.abs(rounded.whole - rows / rounded.steps[:, None]) <= 0.5 + 1e-4)


@pytest.mark.parametrize("precision", ["float32", "bf16", "int8"])
def test_a_row_depends_on_its_image_alone(precision):
    if precision == "bf16" and not computes_in_bfloat16():
        pytest.skip("the processor has no bf16")
    backbone, pixels = shaken(DINOv2(64, 2, 56, "all")), images(6, 56, 56)
    traced, _ = through(backbone.call, pixels, precision)
    together, exact = traced(pixels).numpy(), backbone(pixels).numpy()
    np.testing.assert_array_equal([traced(image[None])[0] for image in pixels], together)
    error = relative_error(together, exact)
    assert error < 1e-5 if precision == "float32" else 1e-4 < error < 0.05


def test_int8_is_the_same_on_any_number_of_threads_and_in_any_group(monkeypatch):
    """The least difference could round to another level, and a cluster's rows would differ."""
    backbone, pixels = shaken(DINOv2(384, 2, 224, "all", (2,))), images(1, 224, 224)
    found = []
    for threads, most in ((1, 1), (3, 4)):
        monkeypatch.setattr(
            tf.config.threading, "get_intra_op_parallelism_threads", threads.__int__
        )
        monkeypatch.setattr(engine, "MOST_IMAGES_PER_CALL", most)
        found.append(through(backbone.feature_maps, pixels, "int8")[0](pixels)[0])
    np.testing.assert_array_equal(*found)


def test_a_function_of_one_image_computes_no_blank_ones_beside_it(monkeypatch):
    counts, compiled = [], engine._compiled
    monkeypatch.setattr(engine, "_compiled", lambda s, n, p: counts.append(n) or compiled(s, n, p))
    tf.function(Engine().applied(DINOv2(64, 1, 28, "all").call), autograph=False)(images(1, 28, 28))
    assert counts == [1]


def test_an_ensemble_of_heads_keeps_its_engine_over_the_backbone():
    head = dg.Classifier(keras.Sequential([keras.Input((64,)), keras.layers.Identity()]), 2)
    heads = LabelPredictor(Ensemble([head, head]), ["a", "b"], 28).computed_by(Engine())
    assert with_backbone(heads, DINOv2(64, 1, 28, "all")).engine == Engine()


def test_what_may_still_train_is_left_to_tensorflow():
    backbone = DINOv2(64, 1, 28, "all")
    backbone.stages[1].trainable = True
    assert not through(backbone.call, images(1, 28, 28))[1]


def test_new_functions_are_not_taken_for_retracing(caplog):
    for number in range(6):
        assert tf.function(Engine().applied(tf.abs), autograph=False)(-number) == number
    assert "retracing" not in caplog.text


def test_without_the_package_tensorflow_does_the_work(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert Engine.named("openvino-float32") is None and not caplog.text
    assert Engine.named("openvino-bf16") is None and "bf16 needs OpenVINO" in caplog.text


def test_a_machine_that_lacks_something_gets_the_nearest_engine(monkeypatch, caplog):
    monkeypatch.setattr(engine, "computes_in_bfloat16", lambda: False)
    assert Engine.named("openvino-bf16") == Engine("float32")
    assert "computed in float32" in caplog.text
    monkeypatch.setenv("DG_KERAS_OPENVINO", "0")
    assert Engine.named("openvino-float32") is None


@pytest.mark.slow
def test_nothing_of_its_telemetry_is_imported():
    program = (
        "import sys; from tests.networks.test_engine import *\n"
        "pixels = images(1, 32, 32); through(siglip(32, 'all').call, pixels)[0](pixels)\n"
        "print([m for m in sys.modules if m.startswith(('openvino.tools', 'openvino_tele'))])\n"
        "print('openvino' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["[]", "True"] and done.returncode == 0, done.stderr
