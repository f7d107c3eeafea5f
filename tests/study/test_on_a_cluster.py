"""Sweeps, and the filling of the caches, on real workers: the results are one process's."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.backend.worker import UnfitWorker
from dg_keras.cache.features import FrozenBackbone, engine_for_worker
from dg_keras.cli import main
from dg_keras.pipeline.stores import MapCache
from dg_keras.runs.run_folder import RunFolder
from tests.clusters import Cluster, until
from tests.training import samples
from tests.training.samples import assert_same_state, config_for, detection_config

pytest.importorskip("distributed")

OWN_METHOD = """
import os
import time
from pathlib import Path

import dg_keras as dg


class Mine(dg.ERM):
    def end_epoch(self):
        if self.seed == 2:
            raise RuntimeError("unlucky seed")
        if self.seed == 0 and self.steps_taken > 20 and Path("hold").exists():
            Path(f"held.{os.getpid()}").touch()
            time.sleep(0.5)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Paths are relative to it, and the workers started elsewhere."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def study():
    samples.write_features(Path("data"))
    Path("mine.py").write_text(OWN_METHOD)
    flags = ["--dataset=data", "--config=shapes", "--batch_size=9", "--unseen=a"]
    return ["sweep", *flags, "--algos=mine.py:Mine", "--set=checkpoint_seconds=0.001"]


def cached(folder):
    """Give every array in a cache, by the name of its image or its view."""
    found = {}
    for path in Path(folder).rglob("*.npz"):
        with np.load(path) as arrays:
            if "digests" in arrays:
                found |= dict(zip(arrays["digests"], arrays["features"], strict=True))
            else:
                found |= {(path.name, key): arrays[key] for key in arrays}
    return found


def holder():
    return int(until(lambda: next(Path().glob("held.*"), None)).suffix[1:])


def start(words):
    command = [sys.executable, "-c", "import sys, dg_keras.cli as c; sys.exit(c.main())", *words]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_a_worker_never_rounds_otherwise_than_the_caller(monkeypatch):
    monkeypatch.setenv("DG_KERAS_OPENVINO", "0")
    assert engine_for_worker("openvino-float32") is None
    with pytest.raises(UnfitWorker, match="cannot compute the frozen backbone in bf16"):
        engine_for_worker("openvino-bf16")


@pytest.mark.slow
def test_a_sweep_of_heads_computes_each_feature_once_and_none_here(cluster, monkeypatch):
    class Doubled(dg.ERM):
        later, earlier = 1, 2

        def objective(self, batch):
            return self.earlier * super().objective(batch)

    samples.write_folders(Path("photos"))
    frozen = {"backbone": str(samples.write_backbone(Path("mine.keras"))), "freeze": "all"}
    frozen["choose"] = {"views": [None, 2], "augment": [["flip", "colour"]]}
    config = config_for("photos", "there", **frozen, devices=1)
    design = {"algos": ["erm", Doubled], "seeds": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FrozenBackbone, "encoded", None)
        there = dg.sweep(config, **design, cluster=cluster.client)
    assert not there.failures and cluster.client.status == "running"
    rows = [len(np.load(path)["digests"]) for path in Path("cache").rglob("*.npz")]
    assert sum(rows) == len(cached("cache")) > 96

    monkeypatch.setenv("DG_KERAS_CACHE", "cache_here")
    assert dg.sweep(config, **design, out="here").figures == there.figures
    np.testing.assert_equal(cached("cache"), cached("cache_here"))
    for run in Path("here").glob("*-sketch-*"):
        assert_same_state(run, Path("there", run.name))
        assert (run / "config.yaml").read_text() == Path(
            "there", run.name, "config.yaml"
        ).read_text()


@pytest.mark.slow
def test_train_has_the_workers_compute_its_maps(cluster, monkeypatch, caplog):
    boxes = samples.write_boxes(Path("boxes"))
    config = detection_config(boxes, "there", freeze=3, views=2, devices=1)
    written_here, write = set(), MapCache.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MapCache, "write", lambda *got: written_here.add(got[1]) or write(*got))
        dg.train(config, cluster=cluster.address)
    by_workers = {key[0] for key in cached("cache") if key[1] == "stage_3"}
    assert len(by_workers - {f"{name}.npz" for name in written_here}) == 46
    assert sum("shrinks objects" in message for message in caplog.messages) == 1
    monkeypatch.setenv("DG_KERAS_CACHE", "cache_here")
    dg.train(config.replace(out="here"))
    np.testing.assert_equal(cached("cache"), cached("cache_here"))
    assert_same_state("here", "there")


@pytest.mark.slow
def test_a_run_keeps_the_precision_of_the_machine_that_planned_it(cluster, study, monkeypatch):
    from dg_keras.training import plan

    is_native = plan.computes_in_bfloat16()
    monkeypatch.setattr(plan, "computes_in_bfloat16", lambda: not is_native)
    flags = ["--steps=2", "--seeds=1", "--set=precision=auto", f"--cluster={cluster.address}"]
    assert main([*study, *flags, "--out=there"]) == 0
    precision = RunFolder("there/Mine-a-0").read_results()["precision"]
    assert precision == ("float32" if is_native else "bf16")


@pytest.mark.slow
def test_ctrl_c_stops_and_saves_the_runs_on_the_workers(cluster, study):
    Path("hold").touch()
    process = start(
        [*study, "--steps=9000", "--seeds=1", "--out=there", "--cluster", cluster.address]
    )
    holder()
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].endswith("Stopped.\n") and process.returncode == 130
    until(lambda: not any(cluster.client.run(lambda dask_worker: dask_worker.active_keys).values()))
    assert 0 < RunFolder("there/Mine-a-0").last_step < 200
    assert len(cluster.client.nthreads()) == 2


@pytest.mark.slow
def test_a_lost_workers_run_resumes_and_a_failed_one_is_named_once(cluster, study):
    """It comes last, since it leaves the cluster a worker short."""
    command = [*study, "--steps=200", "--seeds=3"]
    Path("hold").touch()
    process = start([*command, "--out=there", f"--cluster={cluster.address}"])
    os.kill(holder(), signal.SIGKILL)
    Path("hold").unlink()
    said = process.communicate()[1]
    assert process.returncode == 1 and "Resuming from step" in said
    assert said.count("Mine-a-2 failed: RuntimeError: unlucky seed") == 1

    assert main([*command, "--out=here"]) == 1
    assert Path("there/report.csv").read_text() == Path("here/report.csv").read_text()
    assert_same_state("here/Mine-a-0", "there/Mine-a-0")
