"""Every kind of network converts. Each export here passes or fails by its own check."""

import json

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.backend.exporting import portable_graph
from dg_keras.export import onnx_file
from dg_keras.export.conversion import Conversion
from dg_keras.export.exporting import FORMATS
from dg_keras.networks.backbones.backbone import IMAGENET
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.dinov2 import DINOv2
from dg_keras.networks.backbones.hub_checkpoints import architecture_of
from dg_keras.networks.backbones.hub_layers import HubTransformer, Swin, TimmNetwork
from dg_keras.networks.classifier import Classifier
from dg_keras.networks.detection.fcos import FCOS
from dg_keras.networks.detection.suppression import suppress
from dg_keras.predict.classifier import LabelPredictor
from dg_keras.predict.detector import BoxPredictor
from tests.networks.detection import tiny
from tests.networks.hub.conftest import VIT

slow, SIDE = pytest.mark.slow, tiny.SIZE
PLAIN = {**VIT, "num_hidden_layers": 2, "num_channels": 3, "layer_norm_eps": 1e-6}
DINO = {**PLAIN, "mlp_ratio": 2, "layerscale_value": 1.0, "drop_path_rate": 0.0}
DINO |= {"patch_size": 14, "image_size": 70, "use_swiglu_ffn": True}
TRANSFORMERS = {
    "vit": PLAIN,
    "deit": PLAIN,
    "dinov2": DINO,
    "dinov2_with_registers": {**DINO, "num_register_tokens": 2},
    "dinov3_vit": {
        **{**DINO, "patch_size": 16, "num_register_tokens": 2, "rope_theta": 100.0},
        **{"hidden_act": "gelu", "use_gated_mlp": False, "attention_dropout": 0.0},
        **{f"{part}_bias": True for part in ("query", "key", "value", "proj", "mlp")},
    },
    "siglip": {"vision_config": PLAIN},
    "swin": {
        **{**DINO, "patch_size": 4, "image_size": SIDE, "window_size": 2, "embed_dim": 8},
        **{"depths": [2, 1, 1, 1], "num_heads": [1, 2, 2, 2]},
    },
}
TIMM = (
    *("resnet26", "resnetv2_50", "densenet121", "efficientnet_lite0"),
    *("mobilenetv3_small_050", "cspresnet50", "darknet53", "vgg11"),
)
FAMILIES = ("resnet18", "dinov2_small", *TRANSFORMERS, *TIMM)


def backbone_of(family, taps=()):
    """With random weights. Transformers are tiny, and have LoRA."""
    if family == "dinov2_small":
        return shaken(DINOv2(64, 2, SIDE, 1, taps, lora=2))
    if family == "folded":
        return shaken(DINOv2(128, 2, SIDE, 1, lora=2, fold_attention=True))
    if family in TIMM:
        return TimmNetwork(json.dumps(architecture_of({"architecture": family}, family)), IMAGENET)
    if family not in TRANSFORMERS:
        return backbone_spec(family).create(SIDE, pretrained=False)
    config = json.dumps(architecture_of({**TRANSFORMERS[family], "model_type": family}, family))
    if family == "swin":
        return shaken(Swin(config, IMAGENET, SIDE, 1, lora=2))
    return shaken(HubTransformer(config, IMAGENET, SIDE, 1, taps, lora=2))


def shaken(layer):
    """Adapters and biases start at zero, which would hide their loss."""
    random = np.random.default_rng(0)
    for weight in layer.weights:
        weight.assign(weight + random.normal(0, 0.1, weight.shape))
    return layer


def classifier_on(encoder):
    network = Classifier(encoder, 3, hidden=[16])
    if not network.built:
        network.build((None, SIDE, SIDE, 3))
    return network


@pytest.fixture
def export(photos):
    def checked(network, format, quantise=None):
        kind = BoxPredictor if isinstance(network, dg.Detector) else LabelPredictor
        conversion = Conversion(kind(network, ["a", "b", "c"], SIDE), format, quantise)
        return conversion.checked(None, photos[:3])[1]["checked"]

    return checked


@slow
@pytest.mark.parametrize("family", [*FAMILIES, "alexnet", "folded"])
def test_a_classifier(family, export):
    network = classifier_on(backbone_of(family))
    for format in FORMATS:
        assert "3 of 3 labels" in export(network, format)


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_fcos(family, export):
    settings = {"min_score": 0.0, "distance_activation": "softplus", **tiny.SETTINGS["fcos"]}
    network = FCOS(backbone_of(family, taps=(1, 2)), 2, 20, **settings)
    for format in FORMATS:
        export(network, format)


@slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["faster_rcnn", "retinanet", "yolov8"])
def test_another_detector(name, format, export):
    export(tiny.detector(name), format)


@slow
def test_a_detector_that_finds_nothing_is_checked_on_faint_boxes(export, monkeypatch):
    network, sound = tiny.new_detector("fcos"), onnx_file.convert
    network.min_score, network.distance_activation = 0.9, "softplus"
    assert "faint boxes were compared" in export(network, "onnx")

    def with_tanh_for_relu(*arguments):
        file = onnx.load_from_string(sound(*arguments))
        next(node for node in file.graph.node if node.op_type == "Relu").op_type = "Tanh"
        return file.SerializeToString()

    monkeypatch.setattr(onnx_file, "convert", with_tanh_for_relu)
    with pytest.raises(dg.UserError, match="does not give the run's answers"):
        export(network, "onnx")
    assert network.min_score == 0.9


@pytest.mark.parametrize("format", FORMATS)
def test_an_operation_that_the_format_lacks_is_named(format, export):
    layers = [keras.layers.GlobalAveragePooling2D(), keras.layers.Lambda(tf.math.digamma)]
    network = classifier_on(keras.Sequential([keras.Input((SIDE, SIDE, 3)), *layers]))
    with pytest.raises(dg.UserError, match=f"it uses Digamma, which {FORMATS[format].title} lacks"):
        export(network, format)


@pytest.mark.parametrize("batch", [1, None])
@pytest.mark.parametrize(("classes", "shared"), [(1, True), (3, True), (3, False)])
def test_portable_suppression_equals_tensorflows(classes, shared, batch):
    random, count = np.random.default_rng(0), batch or 3
    corners = random.uniform(-20, 20, (count, 80, 1 if shared else classes, 2))
    places = np.concatenate([corners, corners + random.uniform(10, 30, corners.shape)], -1)
    places[:, ::5, :, 2] = places[:, ::5, :, 0]  # With no area.
    scores = tf.constant(random.uniform(size=(count, 80, classes)), tf.float32)

    def kept(scores):
        return suppress(places, scores, min_score=0.3, max_iou=0.3, limit=40)

    portable = portable_graph(kept, tf.TensorSpec((batch, 80, classes), name="scores"))
    assert "NonMaxSuppressionV4" in str(portable.graph.as_graph_def())
    for name, values in portable(scores).items():
        np.testing.assert_array_equal(values, kept(scores)[name])


def test_a_file_that_mixes_the_images_of_a_batch_is_refused(export):
    lends = keras.layers.Lambda(lambda x: (x + keras.ops.mean(x, axis=0, keepdims=True)) / 100)
    layers = [keras.Input((SIDE, SIDE, 3)), keras.layers.GlobalAveragePooling2D(), lends]
    keras.utils.set_random_seed(0)
    with pytest.raises(dg.UserError, match="otherwise in a batch"):
        export(classifier_on(keras.Sequential(layers)), "onnx")


@pytest.mark.parametrize("format", FORMATS)
def test_int8_shrinks_a_transformers_matrices(format, photos):
    keras.utils.set_random_seed(0)
    predictor = LabelPredictor(classifier_on(DINOv2(128, 2, SIDE, 1)), ["a", "b", "c"], SIDE)
    contents, _ = Conversion(predictor, format, "int8").checked(None, photos[:2])
    assert len(contents) < 0.4 * 4 * predictor.network.count_params()
