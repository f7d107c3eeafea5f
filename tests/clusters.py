"""A Dask scheduler and workers for the tests: real processes, on the loopback interface alone."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import dg_keras

ROOT = Path(dg_keras.__file__).parents[1]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)
    return found


class Cluster:
    """Starts its scheduler and `workers`, in a folder and with a cache that are not the test's."""

    def __init__(self, folder, workers=2):
        self.folder, self.workers, self._processes = Path(folder), [], []
        self.folder.mkdir(parents=True, exist_ok=True)
        self._first_workers = workers

    def __enter__(self):
        from distributed import Client

        file = self.folder / "scheduler.json"
        try:
            self.scheduler = self._start(["scheduler", "--port", "0", "--scheduler-file", file])
            until(lambda: file.exists() and file.read_text().endswith("}"))
            self.address = json.loads(file.read_text())["address"]
            self.client = Client(self.address, set_as_default=False)
            for _ in range(self._first_workers):
                self.add_worker()
            self.wait_for(self._first_workers)
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_):
        self.client.close()
        self._stop()

    def add_worker(self, *flags, before=(), **variables):
        """Start a worker, by default of one thread. `before` is a command that runs it."""
        flags = flags or ("--nthreads", "1", "--no-nanny")
        words = ["worker", self.address, "--local-directory", self.folder, *flags]
        self.workers.append(self._start(words, before, **variables))
        return self.workers[-1]

    def wait_for(self, count):
        until(lambda: len(self.client.nthreads()) == count)

    def kill(self, process):
        """Kill a process as a power cut would, with its nanny if it has one."""
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self, words, before=(), **variables):
        own = {name: str(self.folder / name) for name in ("DG_KERAS_CACHE", "DG_KERAS_HOME")}
        environment = os.environ | own | {"PYTHONPATH": str(ROOT)} | variables
        with (self.folder / f"{len(self._processes)}.log").open("w") as log:
            process = subprocess.Popen(
                [*before, sys.executable, "-m", "dask", *map(str, words), *LOOPBACK],
                cwd=self.folder,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def _stop(self):
        for process in self._processes:
            self.kill(process)
