"""The one `map`, in this process and on real workers. A test with its own cluster is slow."""

import itertools
import logging
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest

from dg_keras import files, folder_marks
from dg_keras.backend import units
from dg_keras.backend.units import Once, Workers
from dg_keras.backend.worker import is_cancelled
from dg_keras.config.trust import UntrustedCode
from dg_keras.errors import UserError
from tests.clusters import ROOT, Cluster, until

pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its workers have four threads each, as plain `dask worker` may."""
    with Cluster(tmp_path_factory.mktemp("cluster"), workers=0) as started:
        for _ in range(2):
            started.add_worker("--nthreads", "4", "--no-nanny")
        started.wait_for(2)
        yield started


@pytest.fixture
def workers(cluster):
    with Workers(cluster.address) as connected:
        yield connected


@pytest.fixture
def empty(tmp_path):
    with Cluster(tmp_path / "cluster", workers=0) as started:
        yield started


def square_slowly(number):
    time.sleep(0.05 * (number % 3 == 0))
    return number**2


def made_at():
    return os.getpid(), time.monotonic_ns()


def span(model, _):
    start = time.monotonic()
    time.sleep(0.05)
    return model(), start, time.monotonic()


def surroundings(name):
    folders = files.cache_dir(), folder_marks.records_dir(), os.environ.get("DG_KERAS_DATA")
    return Path(name).read_text(), *folders


def warn_then_refuse(number):
    logging.getLogger("dg_keras.anywhere").warning("Warning: %s is odd.", "a.jpg")
    if number == 5:
        raise UntrustedCode("mine.py:Mine")


def note_and_wait(folder, number):
    """Say that the unit has begun, and where. It ends when the file `go` is there."""
    (folder / f"{number}.{os.getpid()}").touch()
    until(lambda: (folder / "go").exists() or is_cancelled())
    return number


def draw_later(seed):
    random.seed(seed)
    time.sleep(1.2)  # Past a worker's heartbeat.
    return random.random()


def in_background(function):
    found = []
    thread = threading.Thread(target=lambda: found.append(function()), daemon=True)
    thread.start()
    return lambda: until(lambda: found)[0]


def test_results_come_in_order_and_few_units_are_drawn_ahead(workers):
    for where in (Workers(), workers):
        endless = itertools.count()
        found = list(itertools.islice(where.map(square_slowly, endless), 30))
        assert found == [number**2 for number in range(30)]
        assert next(endless) <= 30 + 2 * (units.SENT_TO_EACH + units.HELD_FOR_EACH)


def test_each_worker_loads_once_and_does_one_unit_at_a_time(workers):
    work = partial(span, Once(made_at))
    found = [*workers.map(work, range(8)), *workers.map(work, range(4), in_order=False)]
    models = {model for model, _, _ in found}
    assert len(models) == len({process for process, _ in models} - {os.getpid()}) == 2
    for model in models:
        spans = sorted(times for own, *times in found if own == model)
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


def test_a_unit_has_the_callers_folders_and_leaves_the_worker_its_own(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DG_KERAS_DATA", "my_data")
    Path("note.txt").write_text("here")
    with Workers(cluster.client) as workers:
        found = list(workers.map(surroundings, ["note.txt"], reads=["note.txt"], writes=["out"]))
    assert found == [surroundings("note.txt")]
    assert os.listdir("out") == []  # noqa: PTH208
    assert set(cluster.client.run(os.getcwd).values()) == {str(cluster.folder)}
    assert set(cluster.client.run(files.cache_dir).values()) == {cluster.folder / "DG_KERAS_CACHE"}


def test_dask_takes_no_draws_from_the_generator_that_seeds_keras(workers):
    random.seed(2)
    assert list(workers.map(draw_later, [0, 1])) == [random.Random(n).random() for n in (0, 1)]
    assert random.random() == random.Random(2).random()


def test_a_mistake_keeps_its_words_and_a_warning_comes_once(workers, caplog):
    with pytest.raises(UntrustedCode) as raised:
        list(workers.map(warn_then_refuse, range(9)))
    assert str(raised.value) == str(UntrustedCode("mine.py:Mine"))
    assert caplog.messages.count("Warning: a.jpg is odd.") == 1
    with pytest.raises(ValueError, match="invalid literal"):
        list(workers.map(int, ["x"]))
    with pytest.raises(UserError, match="cannot be sent to the workers"):
        list(workers.map(id, [threading.Lock()]))


def test_an_interruption_cancels_the_units_that_wait(workers, cluster, tmp_path):
    def interrupted():
        yield from range(3)
        until(lambda: len(list(tmp_path.iterdir())) == 2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(workers.map(partial(note_and_wait, tmp_path), interrupted()))
    assert list(workers.map(abs, [-1] * 4)) == [1] * 4
    until(lambda: not any(cluster.client.run(lambda dask_worker: dask_worker.active_keys).values()))
    assert len(list(tmp_path.iterdir())) == 2


def test_leaving_cancels_the_units_of_a_map_that_is_still_open(cluster, tmp_path):
    with Workers(cluster.client) as workers:
        results = workers.map(lambda n: n and note_and_wait(tmp_path, n), range(9))
        assert next(results) == 0
        until(lambda: any(tmp_path.glob("1.*")) and any(cluster.client.processing().values()), 30)
    until(lambda: not any(cluster.client.processing().values()), 30)


@pytest.mark.parametrize("given", ["", "4", 4, "tcp://127.0.0.1:port"])
def test_what_is_no_address_is_refused(given):
    with pytest.raises(UserError, match="`dask scheduler` prints its address"):
        Workers(given)


def test_a_missing_scheduler_or_extra_is_named(monkeypatch):
    monkeypatch.setattr(units, "SECONDS_TO_CONNECT", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(UserError, match=f"No Dask scheduler answers at {address}"):
            Workers(address)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(UserError, match=r"pip install '.\[cluster\]'"):
        Workers(address)


@pytest.mark.slow
def test_it_waits_for_a_late_worker_and_redoes_a_lost_ones_units(empty, tmp_path, caplog):
    (notes := tmp_path / "notes").mkdir()
    with Workers(empty.address) as workers:
        result = in_background(lambda: list(workers.map(partial(note_and_wait, notes), range(6))))
        until(lambda: "has no workers, so this waits" in caplog.text)
        first = empty.add_worker()
        until(lambda: list(notes.glob(f"*.{first.pid}")))
        empty.kill(first)
        (notes / "go").touch()
        empty.add_worker("--nthreads", "2")  # With a nanny.
        assert result() == list(range(6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gone", "words"), [(False, r"has dg_keras \S+ \(source"), (True, "has another version")]
)
def test_a_worker_that_joins_with_other_code_stops_the_work(gone, words, empty, tmp_path):
    other = shutil.copytree(ROOT / "dg_keras", tmp_path / "other/dg_keras")
    (other / "newer.py").write_text("NEW = True\n")
    if gone:
        (other / "backend/worker.py").unlink()
    empty.add_worker()
    empty.wait_for(1)
    with Workers(empty.address) as workers:
        results = workers.map(time.sleep, itertools.repeat(0.05, 3000))
        next(results)
        empty.add_worker(PYTHONPATH=str(other.parent))
        with pytest.raises(UserError, match=f"{words}.* Install the same version"):
            list(results)


@pytest.mark.slow
def test_a_folder_that_only_has_the_same_name_is_refused(empty, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "a.jpg").write_text("pixels")
    hiding = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(own)]
    if not shutil.which("unshare") or subprocess.run([*hiding, "true"], check=False).returncode:
        pytest.skip("No process can have a disk of its own here.")
    empty.add_worker(before=hiding)
    empty.wait_for(1)
    with Workers(empty.address) as workers:
        with pytest.raises(UserError, match=f"worker at tcp.* cannot read {own}/a.jpg"):
            workers.check([own / "a.jpg"], [])
        with pytest.raises(UserError, match=f"does not share the folder {own}"):
            workers.check([], [own])
        workers.check([tmp_path], [tmp_path])


@pytest.mark.slow
def test_a_lost_scheduler_is_named(empty):
    empty.add_worker()
    with Workers(empty.address) as workers:
        results = workers.map(time.sleep, itertools.repeat(0.05, 3000))
        next(results)
        empty.kill(empty.scheduler)
        with pytest.raises(UserError, match="scheduler is lost"):
            list(results)


@pytest.mark.slow
def test_a_unit_that_kills_every_worker_is_given_up(empty):
    empty.add_worker("--nthreads", "1")
    with Workers(empty.address) as workers, pytest.raises(UserError, match="4 workers died"):
        list(workers.map(signal.raise_signal, [signal.SIGKILL]))


@pytest.mark.slow
def test_workers_that_lack_memory_are_not_waited_for(empty, monkeypatch):
    monkeypatch.setattr(units, "SECONDS_PAUSED", 1)
    empty.add_worker("--nthreads", "1", "--no-nanny", "--memory-limit", "10MB")
    with Workers(empty.address) as workers, pytest.raises(UserError, match="--memory-limit"):
        list(workers.map(time.sleep, itertools.repeat(0.05, 3000)))
