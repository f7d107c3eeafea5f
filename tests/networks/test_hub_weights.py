"""Downloading pretrained weights, from a local server that fails as real ones do."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from dg_keras.errors import UserError
from dg_keras.networks.backbones.hub_checkpoints import HubWeights

CONTENT = safetensors.numpy.save({"kernel": np.arange(100, dtype="float32")})
WEIGHTS = HubWeights("owner/model", "a" * 40, hashlib.sha256(CONTENT).hexdigest())
PAGE = b"<html>Sign in to this network</html>"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.server.fault == "a portal":
            return self.reply(200, len(PAGE))
        if self.server.fault == "429 at once":
            return self.reply(429, 0)
        facts = {"X-Repo-Commit": WEIGHTS.revision, "ETag": f'"{WEIGHTS.sha256}"'}
        return self.reply(200, len(CONTENT), facts)

    def do_GET(self):
        status, length, body = {
            "a dropped connection": (200, len(CONTENT), b""),
            "429": (429, 0, b""),
            "a page": (200, len(PAGE), PAGE),
            "a page of the right length": (200, len(CONTENT), PAGE.ljust(len(CONTENT))),
        }.get(self.server.fault, (200, len(CONTENT), CONTENT))
        self.reply(status, length)
        self.wfile.write(body)

    def reply(self, status, length, headers=None):
        self.server.requests += 1
        self.send_response(status)
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fault, server.requests = None, 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # What HF_ENDPOINT, HF_HUB_CACHE and HF_HUB_OFFLINE set when the library is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("a dropped connection", "closed connection"),
        ("429", "429"),
        ("429 at once", "429"),
        ("a portal", ""),
        ("a page", "size"),
        ("a page of the right length", "wrong checksum"),
    ],
)
def test_a_failed_transfer_is_explained_and_the_next_one_works(hub, fault, reason):
    hub.fault = fault
    with pytest.raises(UserError, match=f"(?s)download the weights owner/model.*{reason}.*Try"):
        WEIGHTS.arrays()
    hub.fault = None
    np.testing.assert_array_equal(WEIGHTS.arrays()["kernel"], np.arange(100))


def test_hf_endpoint_names_the_server(hub, tmp_path):
    hub.fault = "a page"
    code = f"""
from dg_keras.networks.backbones.hub_checkpoints import HubWeights, UserError
try:
    {WEIGHTS}.arrays()
except UserError as error:
    print(error)
"""
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path)}
    others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment = {**others, **settings, "HF_HUB_DISABLE_TELEMETRY": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert f"owner/model from {constants.ENDPOINT}" in printed
    assert hub.requests >= 2


def test_offline_needs_the_cache_and_says_how_to_fill_it(hub, monkeypatch):
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(UserError, match="hf download owner/model"):
            WEIGHTS.arrays()
    assert hub.requests == 0
    WEIGHTS.arrays()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(WEIGHTS.arrays()) == ["kernel"]
