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
from dg_keras.networks.backbones.hub_checkpoints import architecture_of
from dg_keras.networks.backbones.hub_layers import HubTransformer
from dg_keras.networks.ensemble import Ensemble
from dg_keras.predict.classifier import LabelPredictor, with_backbone

pytestmark = pytest.mark.skipif(not Engine.nearest("float32"), reason="OpenVINO is not usable")


def siglip(*arguments):
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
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


@pytest.mark.parametrize(
    ("make", "method", "shape"),
    [
        (lambda: DINOv2(128, 2, 32, "all"), "call", (32, 32)),
        (lambda: DINOv2(64, 3, 64, "all", (1, 2)), "feature_maps", (32, 96)),
        (lambda: DINOv2(64, 3, 64, 3, (1, 3), lora=2), "feature_maps", (64, 32)),
        pytest.param(lambda: siglip(32, "all"), "call", (32, 32), marks=pytest.mark.slow),
        pytest.param(lambda: siglip(32, "all", (2,)), "prefix", (32, 64), marks=pytest.mark.slow),
    ],
)
def test_float32_agrees_with_keras(make, method, shape):
    function, pixels = getattr(shaken(make()), method), images(5, *shape)
    traced, used = through(function, pixels)
    assert used
    found, expected = (tf.nest.flatten(f(tf.constant(pixels))) for f in (traced, function))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-5)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_a_row_depends_on_its_image_alone(precision):
    if precision == "bf16" and not computes_in_bfloat16():
        pytest.skip("the processor has no bf16")
    backbone, pixels = shaken(DINOv2(64, 2, 56, "all")), images(6, 56, 56)
    traced, _ = through(backbone.call, pixels, precision)
    together, exact = traced(pixels).numpy(), backbone(pixels).numpy()
    np.testing.assert_array_equal([traced(image[None])[0] for image in pixels], together)
    error = np.linalg.norm(together - exact) / np.linalg.norm(exact)
    assert 1e-4 < error < 0.05 if precision == "bf16" else error < 1e-5


def test_a_function_of_one_image_computes_no_blank_ones_beside_it(monkeypatch):
    counts, graph_of = [], engine.graph_of
    monkeypatch.setattr(engine, "graph_of", lambda s, n: counts.append(n) or graph_of(s, n))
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
