"""Time `predict` on two Dask workers of one core each, and on one. It needs Linux, and PACS.

python -m benchmarks.cluster [PHOTOS]

The calling process and the scheduler share those cores, if the machine has no others.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import dg_keras as dg
from tests.clusters import Cluster

TARGET = 1.8
PHOTOS, WARM_UP = 600, 96


def trained(folder: Path, pacs: Path) -> str:
    """Train the default head on a few photos: its cost is that of the frozen backbone."""
    examples = dg.load_dataset(pacs).examples[::200]
    data = dg.DomainDataset("few", "classification", examples)
    config = {"dataset": data, "unseen": "sketch", "steps": 2, "choose": {}, "export": False}
    return dg.train(config | {"out": folder / "run", "leave_out_sources": False})["run"]


def timed(run: str, photos: list[Path], cluster: Cluster, cache: Path) -> tuple[float, float, str]:
    """Give the seconds of the call, those of each photo once the model is loaded, and the rows."""
    os.environ["DG_KERAS_CACHE"] = str(cache)  # Or the answers would be found there.
    out, started = cache.with_suffix(".csv"), time.perf_counter()
    found = dg.load_run(run).predict_each(photos, out=out, cluster=cluster.client)
    times = [time.perf_counter() for _ in found]
    whole = time.perf_counter() - started
    # Photos come in bursts, a unit at a time, so the slope is fitted.
    slope = statistics.linear_regression(range(len(times)), times).slope
    return whole, slope, out.read_text()


def main(count: int = PHOTOS) -> None:
    pacs = Path(os.environ["DG_KERAS_DATA"], "pacs")
    photos = sorted(pacs.glob("*/*/*.jpg"))[:count]
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name, "dask"), workers=0) as cluster:
        folder = Path(name)
        for core in sorted(os.sched_getaffinity(0))[:2]:
            cluster.add_worker("--nthreads", "1", before=["taskset", "--cpu-list", str(core)])
        cluster.wait_for(2)
        run = trained(folder, pacs)
        timed(run, photos[:WARM_UP], cluster, folder / "warm")  # Workers import TensorFlow once.
        *two, rows = timed(run, photos, cluster, folder / "two")
        cluster.kill(cluster.workers[1])
        cluster.wait_for(1)
        *one, same_rows = timed(run, photos, cluster, folder / "one")
    print(f"{len(photos)} photos; the rows are {'equal' if rows == same_rows else 'NOT equal'}.")
    print(f"The whole call: {one[0]:.1f} s and {two[0]:.1f} s, or {one[0] / two[0]:.2f} times.")
    print(
        f"Each further photo: {1000 * one[1]:.1f} ms and {1000 * two[1]:.1f} ms, or "
        f"{one[1] / two[1]:.2f} times. The target is {TARGET}."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
