import errno
import hashlib
import io
import json
import os
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from dg_keras.data.loading import load_dataset
from dg_keras.data.named import domainbed, downloads, wilds
from dg_keras.data.named.downloads import RemoteFile
from dg_keras.errors import UserError
from tests.data.named.test_gwhd import ZENODO_FILES
from tests.data.samples import picture, put


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        if not self.path.endswith(("/archive", ".parquet")):
            return self.reply(404, {}, b"")
        server.starts.append(start)
        if server.mishaps:
            return self.reply(*server.mishaps.pop(0))
        body = server.content[start:] if server.status == 206 else server.content
        self.reply(server.status, {"Content-Length": len(body)}, body[: server.cut_after])

    def do_HEAD(self):
        """As the hub describes a file."""
        self.server.asked.append((self.path, self.headers["Authorization"]))
        described = {"X-Repo-Commit": self.path.split("/")[5], "ETag": '"1"'}
        self.reply(200, described | {"Content-Length": len(self.server.content)}, b"")

    def reply(self, status, headers, body):
        if status:  # Otherwise it hangs up.
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(monkeypatch):
    """Makes a local server the source of both named data sets, with the given content."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.starts, server.status, server.cut_after = [], 206, None
    server.mishaps, server.asked, server.pauses = [], [], []
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=server.pauses.append))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def offer(content):
        server.content = content
        url = f"http://127.0.0.1:{server.server_port}/archive"
        remote = RemoteFile(url, len(content), "sha256", hashlib.sha256(content).hexdigest())
        monkeypatch.setattr(domainbed, "PACS_ARCHIVE", remote)
        monkeypatch.setattr(wilds, "WHEAT_ARCHIVE", remote)
        return server

    yield offer
    server.shutdown()
    server.server_close()


def zipped(extra=()):
    members = {f"gwhd_2021/{name}": text for name, text in ZENODO_FILES.items()}
    members["gwhd_2021/images/a.png"] = picture(0, size=(300, 300))
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in (members | dict(extra)).items():
            archive.writestr(name, data)
    return content.getvalue()


def parquet(domain="sketch"):
    rows = [
        {"image": {"bytes": picture(label), "path": "pic.png"}, "domain": domain, "label": label}
        for label in (0, 6)
    ]
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


def test_pacs_is_fetched_once_however_many_ask(serve, tmp_path):
    server = serve(parquet())
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(lambda _: load_dataset("pacs", tmp_path), range(3)))
    assert server.starts == [0]
    for dataset in datasets:
        assert {e.name: e.source.read_bytes() for e in dataset.examples} == {
            "sketch/dog/pic.png": picture(0),
            "sketch/person/pic.png": picture(6),
        }
    assert "where PACS has 9,991" in datasets[0].problems[0].message
    assert not list(tmp_path.rglob("archive"))


def interrupted(server, tmp_path, *mishaps):
    """A download that got 150,000 bytes, then met the mishaps and stopped. Gives its message."""
    server.mishaps = [(206, {}, server.content[:150_000]), *mishaps]
    with pytest.raises(UserError) as stop:
        load_dataset("gwhd", tmp_path)
    assert not (tmp_path / "gwhd_2021").exists()
    assert next(tmp_path.rglob("archive")).read_bytes() == server.content[:150_000]
    return str(stop.value)


@pytest.mark.parametrize("status", [206, 200])
def test_a_broken_download_resumes_whether_or_not_the_server_can(serve, tmp_path, status):
    server = serve(zipped())
    server.status = status
    assert "will resume" in interrupted(server, tmp_path, (403, {}, b""))
    assert load_dataset("gwhd", tmp_path).examples[0].source.read_bytes() == picture(0, (300, 300))
    assert server.starts == [0, 150_000, 150_000]


@pytest.mark.parametrize(
    "reply",
    [
        (200, {"Content-Type": "text/html"}, b"Sign in"),
        (206, {"Content-Type": "text/html; charset=utf-8"}, b"Sign in"),
        (200, {}, b"\n<!doctype html>"),
        (200, {"Content-Length": 2}, b"{}"),
        (200, {}, b"busy" * 50_000),
        (206, {"Content-Range": "bytes 0-1/9"}, b"PK"),
    ],
    ids=["page", "partial page", "unlabelled page", "short", "endless", "other range"],
)
def test_a_reply_that_is_not_the_file_loses_nothing(serve, tmp_path, reply):
    server = serve(zipped())
    message = interrupted(server, tmp_path, reply)
    assert "not the file" in message or "does not begin as" in message
    assert len(load_dataset("gwhd", tmp_path)) == 4


def test_passing_troubles_are_waited_out(serve, tmp_path):
    server = serve(zipped())
    server.mishaps = [(429, {"Retry-After": 7}, b""), (None, {}, b""), (503, {}, b"")]
    server.cut_after = 100_000
    assert len(load_dataset("gwhd", tmp_path)) == 4
    assert server.pauses[:4] == [7, 1, 2, 0.5]
    assert server.starts == sorted(server.starts)


@pytest.mark.parametrize(
    ("mishaps", "words"),
    [([(429, {}, b"")] * 5, "after 6 tries"), ([(429, {"Retry-After": 3600}, b"")], "3,600 s")],
)
def test_waiting_has_an_end(serve, tmp_path, mishaps, words):
    assert words in interrupted(serve(zipped()), tmp_path, *mishaps)


FETCH_PACS = """
import dataclasses, json, sys
import dg_keras
from dg_keras.data.named import domainbed
domainbed.PACS_ARCHIVE = dataclasses.replace(domainbed.PACS_ARCHIVE, **json.loads(sys.argv[1]))
for attempt in range(2):
    try:
        print(len(dg_keras.load_dataset("pacs", sys.argv[2])))
    except dg_keras.UserError as error:
        print(error)
"""


def from_the_hub(server, tmp_path, **variables):
    """What two tries print. The library reads its variables once, so this takes a process."""
    facts = {"size": len(server.content), "checksum": hashlib.sha256(server.content).hexdigest()}
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", **variables}
    environment |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", FETCH_PACS, json.dumps(facts), tmp_path]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def test_pacs_comes_from_the_users_mirror_with_their_token(serve, tmp_path):
    server = serve(parquet())
    server.status = 200
    server.mishaps = [(200, {}, b"<html>"), (429, {"Retry-After": 0}, b"")]
    failed, images = from_the_hub(server, tmp_path, HF_TOKEN="made_up")
    assert ("127.0.0.1" in failed, "Put PACS as" in failed, images) == (True, True, "2")
    path, token = server.asked[0]
    assert (path.startswith("/datasets/flwrlabs/pacs/resolve/"), token) == (True, "Bearer made_up")
    assert not list(tmp_path.rglob("*.parquet"))


def test_offline_only_the_hubs_cache_is_used(serve, tmp_path):
    place = domainbed.PACS_ARCHIVE.url.partition("/resolve/")[2]
    server = serve(parquet())
    assert "HF_HUB_OFFLINE is set" in from_the_hub(server, tmp_path, HF_HUB_OFFLINE="1")[0]
    cached = put(tmp_path / "hub/hub/datasets--flwrlabs--pacs/snapshots" / place, server.content)
    assert from_the_hub(server, tmp_path, HF_HUB_OFFLINE="1")[0] == "2"
    assert cached.exists()
    assert server.asked == server.starts == []


def test_a_wrong_checksum_installs_nothing_and_starts_afresh(serve, tmp_path):
    content = zipped()
    server = serve(content)
    server.content = content[::-1]
    with pytest.raises(UserError, match="wrong checksum"):
        load_dataset("gwhd", tmp_path)
    server.content = content
    assert len(load_dataset("gwhd", tmp_path)) == 4
    assert server.starts == [0, 0]


@pytest.mark.parametrize("name", ["pacs", "gwhd"])
def test_without_a_download_the_message_says_what_to_put_where(serve, tmp_path, name):
    server = serve(b"unavailable")
    server.status = 503
    with pytest.raises(UserError, match=f"Put .*{tmp_path / name}"):
        load_dataset(name, tmp_path, download=False)
    assert server.starts == []
    with pytest.raises(UserError, match=f"HTTP 503.*Put .*{tmp_path / name}"):
        load_dataset(name, tmp_path)


def test_an_archive_put_there_by_hand_is_used_and_kept(serve, tmp_path, monkeypatch):
    server = serve(zipped())
    archive = put(tmp_path / "archive", server.content)
    monkeypatch.setenv("DG_KERAS_DATA", str(tmp_path))
    assert len(load_dataset("gwhd")) == 4
    assert archive.exists()
    assert server.starts == []


@pytest.mark.parametrize("way_out", ["../../..", "..\\..\\..", "{tmp_path}"])
@pytest.mark.parametrize("name", ["pacs", "gwhd"])
def test_archives_cannot_write_outside_their_folder(serve, tmp_path, name, way_out):
    member = f"{way_out.format(tmp_path=tmp_path)}/escaped"
    serve(parquet(domain=member) if name == "pacs" else zipped({member: "text"}))
    with pytest.raises(UserError, match="outside its folder"):
        load_dataset(name, tmp_path / "data")
    assert not list(tmp_path.rglob("escaped"))


def test_a_full_disk_is_named_and_not_tried_again(serve, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    server = serve(zipped())
    monkeypatch.setattr(downloads.tqdm, "update", no_room)
    with pytest.raises(UserError, match=f"Could not write {tmp_path}.*Make room"):
        load_dataset("gwhd", tmp_path)
    assert server.starts == [0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_need_not_say_how_its_names_are_encoded(tmp_path, encoding):
    name, content = "Liège".encode(encoding), io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(f"{'#' * len(name)}/cat/0.png", picture(0))
        archive.writestr("Gent/cat/0.png", picture(1))
    path = put(tmp_path / "cats.zip", content.getvalue().replace(b"#" * len(name), name))
    assert load_dataset(path).domains == ["Gent", "Liège"]
