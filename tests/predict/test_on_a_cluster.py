"""`predict` and `assess` on worker processes, of which one is lost."""

import os
import shutil
import subprocess
import sys

import pytest

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.predict.store import AnswerStore
from tests.clusters import Cluster
from tests.geo.files import write_tiff
from tests.predict.test_answering import classifier, forget, noise, seen, written  # noqa: F401
from tests.predict.test_mosaics import RGBA, field


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path / "cluster") as started:
        yield started


def lose_a_worker(cluster, monkeypatch, after):
    """Kill a worker once so many units are stored. It has others in hand by then."""
    real, stored = AnswerStore.add, []

    def add(self, records):
        real(self, records)
        stored.append(records)
        if len(stored) == after:
            cluster.kill(cluster.workers[0])

    monkeypatch.setattr(AnswerStore, "add", add)


def count_loads(cluster, folder):
    """Have each worker leave a file in `folder` whenever it loads a network."""

    def patch():
        import tempfile

        from dg_keras.predict import model

        def load_network(run, real=model.load_network):
            os.close(tempfile.mkstemp(prefix=f"{os.getpid()}-", dir=folder)[0])
            return real(run)

        model.load_network = load_network

    folder.mkdir()
    cluster.client.run(patch)


def test_the_rows_are_one_processs_though_a_worker_is_lost(
    classifier,  # noqa: F811
    seen,  # noqa: F811
    cluster,
    tmp_path,
    monkeypatch,
    capsys,
):
    monkeypatch.chdir(tmp_path)
    folder = noise(tmp_path / "site", 120)
    shutil.copy(folder / "1.jpg", folder / "copy.jpg")
    (folder / "50.jpg").write_bytes((folder / "50.jpg").read_bytes()[:900])
    command = ["predict", f"--run={classifier.path}", "--images=site"]
    count_loads(cluster, tmp_path / "loads")
    lose_a_worker(cluster, monkeypatch, after=3)
    assert main([*command, "--out=shared/found.csv", f"--cluster={cluster.address}"]) == 2
    assert capsys.readouterr().err.count("50.jpg") == 1
    assert cluster.workers[0].poll() is not None and not seen
    loaders = [path.name.split("-")[0] for path in (tmp_path / "loads").iterdir()]
    assert len(loaders) == len(set(loaders)) > 0

    (folder / "50.jpg").unlink()
    assert classifier.assess("site", cluster=cluster.client)["images"] == 119 and not seen
    forget()
    assert main([*command, "--out=alone/found.csv"]) == 0
    assert written(tmp_path / "shared") == written(tmp_path / "alone") and len(seen) == 119


def test_workers_do_not_answer_for_a_network_that_was_changed_in_memory(
    classifier,  # noqa: F811
    folders,
    tmp_path,
):
    opened = dg.load_run(classifier.path)
    layer = opened.network.layers[-1]
    layer.set_weights([0 * x for x in layer.get_weights()])
    with Cluster(tmp_path, workers=1) as one, pytest.raises(dg.UserError, match="has changed the"):
        opened.predict(folders / "neon/cross", cluster=one.client)


@pytest.mark.slow
def test_a_detectors_photos_and_mosaics_are_shared_out(run_folder, cluster, tmp_path, monkeypatch):
    folder, run = noise(tmp_path / "site", 60), dg.load_run(run_folder)
    write_tiff(folder / "field.tif", field(), roles=RGBA)
    lose_a_worker(cluster, monkeypatch, after=5)
    found = run.predict(
        folder, out=tmp_path / "shared/found.csv", threshold=0, cluster=cluster.client
    )
    assert all(item.count for item in found) and "predictor" not in vars(run.model)
    forget()
    # On one thread, as each worker is: their number can change a box's last digit.
    flags = f"--run={run_folder}", f"--images={folder}", f"--out={tmp_path}/alone/found.csv"
    script = "import sys, dg_keras.cli as cli; sys.exit(cli.main())"
    command = [sys.executable, "-c", script, "predict", "--threshold=0", *flags]
    subprocess.run(command, check=True, env=os.environ | {"TF_NUM_INTRAOP_THREADS": "1"})
    assert written(tmp_path / "shared") == written(tmp_path / "alone")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc.")
def test_a_photo_that_workers_cannot_see_is_not_taken_for_broken(classifier, cluster, tmp_path):  # noqa: F811
    folder = noise(tmp_path / "site", 40)
    with (folder / "0.jpg").rename(tmp_path / "mine.jpg").open("rb") as file:
        (folder / "11b.jpg").symlink_to(f"/proc/self/fd/{os.dup2(file.fileno(), 900)}")
    try:
        with pytest.raises(dg.UserError, match=r"cannot read .*11b\.jpg.*shared file system"):
            classifier.predict(folder, cluster=cluster.client)
    finally:
        os.close(900)
