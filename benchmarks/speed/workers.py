"""Time `predict` on two Dask workers of one core each, and on one.

The calling process and the scheduler share those cores, if the machine has no others.
"""

import os
import tempfile
import time
from pathlib import Path

import dg_keras as dg
from tests.clusters import Cluster

PHOTOS, WARM_UP = 600, 96


def trained(folder: Path, pacs: Path) -> str:
    """Train the default head on a few photos: its cost is that of the frozen backbone."""
    examples = dg.load_dataset(pacs).examples[::200]
    data = dg.DomainDataset("few", "classification", examples)
    config = {"dataset": data, "unseen": "sketch", "steps": 2, "choose": {}, "export": False}
    return dg.train(config | {"out": folder / "run", "leave_out_sources": False})["run"]


def timed(run: str, photos: list[Path], cluster: Cluster, cache: Path) -> tuple[float, str]:
    """Give the seconds of the whole call, and the rows."""
    os.environ["DG_KERAS_CACHE"] = str(cache)  # Or the answers would be found there.
    out, started = cache.with_suffix(".csv"), time.perf_counter()
    dg.load_run(run).predict(photos, out=out, cluster=cluster.client)
    return time.perf_counter() - started, out.read_text()


def seconds_of_one_and_two() -> tuple[float, float]:
    pacs = Path(os.environ["DG_KERAS_DATA"], "pacs")
    photos = sorted(pacs.glob("*/*/*.jpg"))[:PHOTOS]
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name, "dask"), workers=0) as cluster:
        folder = Path(name)
        for core in sorted(os.sched_getaffinity(0))[:2]:
            cluster.add_worker("--nthreads", "1", before=["taskset", "--cpu-list", str(core)])
        cluster.wait_for(2)
        run = trained(folder, pacs)
        timed(run, photos[:WARM_UP], cluster, folder / "warm")  # Workers import TensorFlow once.
        two, rows = timed(run, photos, cluster, folder / "two")
        cluster.kill(cluster.workers[1])
        cluster.wait_for(1)
        one, same_rows = timed(run, photos, cluster, folder / "one")
    if rows != same_rows:
        raise RuntimeError("One worker's rows differ from two workers'.")
    return one, two
