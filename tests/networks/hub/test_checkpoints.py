"""Naming, pinning and refusing hub models, against a local server. None of it needs KerasHub."""

import json
import subprocess
import sys

import numpy as np
import pytest

from dg_keras.errors import UserError
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.hub_checkpoints import CheckpointArrays
from tests.networks.hub.conftest import COMMIT, VIT, random_vit


def test_a_hub_model_is_pinned_and_then_needs_no_network(served, folder):
    spec = backbone_spec("hf://owner/model")
    assert spec.pinned_name == f"hf://owner/model@{COMMIT}"
    assert (spec.stages, spec.tapped_blocks) == (5, (2, 3, 4))
    np.testing.assert_allclose(spec.normalisation, [[127.5] * 3, [255, 510, 765]])
    assert spec.checksum == backbone_spec(str(folder)).checksum
    before = served.requests
    assert backbone_spec(spec.pinned_name).checksum == spec.checksum
    assert served.requests == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((403, "GatedRepo"), "is gated. Accept its terms at .*/owner/model, then .*HF_TOKEN"),
        ((401, "RepoNotFound"), "has no model owner/model. Check its name"),
        ((404, "RevisionNotFound"), "has no revision main"),
        ((503, ""), "Without a network, run `hf download owner/model --revision main`"),
    ],
)
def test_a_refusal_says_what_to_do(served, fault, message):
    served.fault = fault
    with pytest.raises(UserError, match=message):
        backbone_spec("hf://owner/model")


def test_missing_or_damaged_weights_are_named(served):
    spec, content = backbone_spec("hf://owner/model"), served.files.pop("model.safetensors")
    with pytest.raises(UserError, match=r"has no model\.safetensors\. Only weights in one"):
        spec.weights.arrays()
    served.files["model.safetensors"] = content[:-1] + b"\0"
    with pytest.raises(UserError, match="wrong checksum"):
        spec.weights.arrays()
    served.files["model.safetensors"] = content
    assert spec.weights.arrays().keys() == random_vit().keys()


def test_a_folders_checksum_follows_its_preprocessing(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    spec = backbone_spec("own")
    before = spec.checksum
    assert spec.pinned_name == str(folder)
    (folder / "preprocessor_config.json").write_text('{"do_normalize": false}')
    assert backbone_spec("own").checksum != before
    np.testing.assert_allclose(backbone_spec("own").normalisation, [[0] * 3, [255] * 3])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "bert"}', "kind 'bert'.* Choose one of .*vit, deit"),
        ("config.json", '{"architecture": "convnext_tiny"}', "kind 'convnext_tiny'"),
        ("config.json", '{"model_type": "vit"}', "do not give its 'num_hidden_layers'"),
        ("config.json", json.dumps({**VIT, "hidden_act": "relu"}), "uses relu"),
        ("config.json", "{", "is not a JSON object"),
        ("config.json", None, "has no config.json"),
        ("preprocessor_config.json", None, "its image processor"),
        ("model.safetensors", "cut short", "Cannot read"),
    ],
)
def test_a_bad_folder_is_explained(folder, name, content, message):
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        backbone_spec(str(folder)).weights.arrays()


SWIN = {"model_type": "swin", "window_size": 7}


def timms(name, **model_args):
    scaling = {"mean": [0.5] * 3, "std": [0.5] * 3}
    return {"architecture": name, "model_args": model_args, "pretrained_cfg": scaling}


@pytest.mark.parametrize(
    ("config", "size", "message"),
    [
        (
            timms("efficientnet_es"),
            224,
            "reproduce efficientnet_es. Choose one of: efficientnet_b0",
        ),
        (timms("efficientnet_el"), 224, "reproduce efficientnet_el"),
        (timms("efficientnetv2_rw_t"), 224, "reproduce efficientnetv2_rw_t"),
        (timms("resnet18", act_layer="silu", drop_rate=0.1), 224, r"ignores its act_layer\."),
        (timms("efficientnet_b0", pad_type="same"), 224, "ignores its pad_type"),
        (SWIN, 256, "--set image_size=224"),
        (SWIN, 512, "--set image_size=448"),
        (SWIN | {"layer_norm_eps": 1e-3}, 224, "layer_norm_eps"),
    ],
)
def test_a_checkpoint_that_would_load_and_give_other_features_is_refused(
    folder, config, size, message
):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"would give wrong features.*{message}"):
        backbone_spec(str(folder)).create(size)
    backbone_spec(str(folder)).require_faithful(size, pretrained=False)


@pytest.mark.parametrize("config", [timms("resnet18", num_classes=3, drop_rate=0.1), SWIN, VIT])
def test_settings_that_leave_the_features_alone_are_taken(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    backbone_spec(str(folder)).require_faithful(448)


def test_a_bad_name_is_explained():
    with pytest.raises(UserError, match="hf://OWNER/NAME or"):
        backbone_spec("hf://model")
    with pytest.raises(UserError, match=r"is not a folder\. A model on the Hub is hf://"):
        backbone_spec("owner/model")


def test_weights_are_found_with_or_without_a_heads_prefix():
    for stored in ("vit.layernorm.bias", "layernorm.bias"):
        assert CheckpointArrays({stored: np.ones(1)}).get_tensor("vit.layernorm.bias") == 1


@pytest.mark.slow
def test_weights_that_do_not_fit_their_config_are_refused(folder):
    for changes, message in [
        ({"num_hidden_layers": 5}, r"has no encoder\.layer\.4"),
        ({"num_hidden_layers": 3}, r"no place for the checkpoint's encoder\.layer\.3"),
        ({"intermediate_size": 4}, "does not fit its config"),
    ]:
        (folder / "config.json").write_text(json.dumps(VIT | changes))
        with pytest.raises(UserError, match=message):
            backbone_spec(str(folder)).create(32)


@pytest.mark.slow
def test_kerashub_is_imported_only_for_its_backbones():
    code = (
        "import sys; from dg_keras.networks.backbones.catalogue import backbone_spec;"
        "backbone_spec('small_cnn').create(32); sys.exit('keras_hub' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
