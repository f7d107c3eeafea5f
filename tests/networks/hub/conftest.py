"""A tiny ViT, in a folder and on a local server."""

import hashlib
import json

import numpy as np
import pytest
import safetensors.numpy

from dg_keras.networks.backbones import hub_checkpoints
from tests.networks.test_hub_weights import Hub, hub  # noqa: F401

COMMIT = "c" * 40
VIT = {
    **{"model_type": "vit", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 4},
    **{"num_attention_heads": 2, "image_size": 32, "patch_size": 16},
    **{"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def random_vit():
    layers = {"embeddings.patch_embeddings.projection": (8, 3, 16, 16), "layernorm": (8,)}
    for block in (f"encoder.layer.{index}" for index in range(VIT["num_hidden_layers"])):
        linear = [f"attention.attention.{name}" for name in ("query", "key", "value")]
        linear += ["attention.output.dense", "intermediate.dense", "output.dense"]
        layers |= {f"{block}.{name}": (8, 8) for name in linear}
        layers |= {f"{block}.layernorm_{name}": (8,) for name in ("before", "after")}
    shapes = {"embeddings.cls_token": (1, 1, 8), "embeddings.position_embeddings": (1, 5, 8)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": (8,)}
    draw = np.random.default_rng(0)
    return {name: draw.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}


FILES = {
    "config.json": json.dumps(VIT).encode(),
    "preprocessor_config.json": json.dumps({"image_mean": 0.5, "image_std": [1, 2, 3]}).encode(),
    "model.safetensors": safetensors.numpy.save(random_vit()),
}


@pytest.fixture
def served(hub, monkeypatch):  # noqa: F811
    def answer(request):
        name = request.path.rsplit("/", 1)[1]
        if hub.fault:
            status, code = hub.fault
            return request.reply(status, 0, {"X-Error-Code": code})
        if name not in hub.files:
            return request.reply(404, 0, {"X-Error-Code": "EntryNotFound"})
        facts = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(FILES[name]).hexdigest()}"'}
        request.reply(200, len(hub.files[name]), facts)
        return request.command == "GET" and request.wfile.write(hub.files[name])

    hub.files = dict(FILES)
    monkeypatch.setattr(Hub, "do_HEAD", answer)
    monkeypatch.setattr(Hub, "do_GET", answer)
    hub_checkpoints._commit.cache_clear()
    yield hub
    hub_checkpoints._commit.cache_clear()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "own").mkdir()
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder
