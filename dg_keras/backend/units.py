"""The one `map`, which does units of work in this process or on a `dask.distributed` cluster.

    with Workers(cluster) as workers:
        model = Once(partial(open_model, folder))
        for rows in workers.map(partial(predict, model), chunks, reads=[folder, photos]):
            ...

A worker does one unit at a time, on all its threads, since TensorFlow's seeds and precision belong
to the whole process. It does so in the caller's folder, with the caller's cache and data folders,
and what it logs or raises comes out at the caller. A unit may be done twice, if its worker is lost.
"""

import ctypes
import hashlib
import importlib.util
import logging
import os
import pickle
import platform
import random
import shutil
import sys
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, Generic, Self, TypeVar
from weakref import WeakSet

from dg_keras import files, folder_marks
from dg_keras.errors import UserError, counted

log = logging.getLogger(__name__)
Unit = TypeVar("Unit")
Result = TypeVar("Result")

SECONDS_TO_CONNECT = 5
SECONDS_BETWEEN_LOOKS = 1
SECONDS_FOR_A_NEW_FILE = 3  # A network's disk may show it a little late.
SECONDS_PAUSED = 30
SENT_TO_EACH = 2  # One to work on, and one that is ready while the caller is busy.
HELD_FOR_EACH = 8  # Results that may wait for an earlier one.
MOST_KEPT = 4
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
VARIABLES = ("DG_KERAS_DATA", "DG_KERAS_OPENVINO", "TFDS_DATA_DIR")
_PROCESS = uuid.uuid4().hex
_one_at_a_time = threading.Lock()
_served: set[str] = set()
_kept: OrderedDict[str, Any] = OrderedDict()


class UnfitWorker(UserError):
    """A worker cannot give what the caller would. The message goes on from "The worker at ..."."""


class Once(Generic[Result]):
    """Something costly, such as a model, that each process makes once. Call this to get it.

    Only `make` is sent to a worker, with every unit, so it should hold paths and settings.

    Args:
        here: gives the caller's own, if that is not to be made anew.
        name: says all that decides the thing. A worker then shares it among those of one name.
    """

    def __init__(
        self, make: Callable[[], Result], here: Callable[[], Result] | None = None, name: str = ""
    ) -> None:
        self._make, self._name = make, name or uuid.uuid4().hex
        self._here: Callable[[], Result] | None = cache(here or make)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_here": None}

    def __call__(self) -> Result:
        if self._here:
            return self._here()
        if self._name not in _kept:
            while len(_kept) >= MOST_KEPT:  # A worker outlives the commands that it serves.
                _kept.popitem(last=False)
            _kept[self._name] = self._make()
        _kept.move_to_end(self._name)
        return _kept[self._name]


class Workers:
    """Where units are done. As a context, it closes a connection that it opened.

    Args:
        cluster: a Dask scheduler's address, a `Client`, or a cluster such as dask-jobqueue's.
            None is this process.
    """

    def __init__(self, cluster: Any = None) -> None:
        self._client = None if cluster is None else _connect(cluster)
        self._is_ours = self._client is not cluster
        self._futures: WeakSet[Any] = WeakSet()
        self._said: set[str] = set()
        self._stuck_since: dict[str, float] = {}
        self.name = uuid.uuid4().hex
        self.count = 1
        """The number of workers, when they were last counted."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in list(self._futures):  # An error's traceback keeps an open `map` alive.
            future.release()
        if self._client and self._is_ours:
            self._client.close()

    @property
    def are_remote(self) -> bool:
        return self._client is not None

    def map(
        self,
        work: Callable[[Unit], Result],
        units: Iterable[Unit],
        *,
        reads: Iterable[str | Path] = (),
        writes: Iterable[str | Path] = (),
        in_order: bool = True,
    ) -> Iterator[Result]:
        """Yield `work(unit)` for each unit. Only a few are drawn ahead, however many there are.

        A unit's error ends it. That, Ctrl-C or closing it cancels the units that have not begun.

        Args:
            work: it must pickle, as must the units and the results.
            reads: a few files or folders that every worker must see.
            writes: folders that every worker must share with this process. They are made.
            in_order: False yields results as they come, and lets no unit wait behind another.
        """
        if self._client is None:
            yield from map(work, units)
            return
        from distributed import KilledWorker

        sent: dict[Any, int] = {}
        try:
            with _caller(reads, writes) as caller:
                yield from self._results(caller, work, iter(units), sent, in_order)
        except KilledWorker as error:
            raise UserError(
                f"{error.allowed_failures + 1} workers died in turn on the same piece of work, the "
                f"last at {error.last_worker.address}. Its log says why. If they ran out of "
                "memory, start fewer on a machine, or raise `dask worker --memory-limit`."
            ) from None
        finally:
            for future in sent:
                future.release()

    def check(self, reads: Iterable[str | Path], writes: Iterable[str | Path]) -> None:
        """Raise now what `map` would of the workers that are there."""
        list(self.map(id, (), reads=reads, writes=writes))

    def _results(
        self, caller: "_Caller", work: Callable, units: Iterator, sent: dict, in_order: bool
    ) -> Iterator[Any]:
        news = threading.Event()
        met: set[str] = set()
        finished: dict[int, _Outcome] = {}
        numbered, due, looked, present = enumerate(units), 0, -float("inf"), list[str]()
        while True:
            news.clear()
            with self._connection():
                # An error may come from a new worker that has no dg_keras to say so with.
                has_failed = any(future.status == "error" for future in sent)
                if has_failed or time.monotonic() - looked >= SECONDS_BETWEEN_LOOKS:
                    present, looked = self._meet(caller, met), time.monotonic()
                for future in [future for future in sent if future.done()]:
                    finished[sent.pop(future)] = _outcome_of(future)
            most = self.count * (SENT_TO_EACH if in_order else 1)
            while len(sent) < most and len(finished) < self.count * HELD_FOR_EACH:
                if (drawn := next(numbered, None)) is None:
                    break
                call = _Call(_perform, caller, _pickled((work, drawn[1])))
                with self._connection():
                    sent[future := self._submit(call, present)] = drawn[0]
                    future.add_done_callback(lambda _: news.set())
            if not (sent or finished):
                return
            if (number := due if in_order else next(iter(finished), due)) in finished:
                due += 1
                yield self._opened(finished.pop(number))
            else:
                news.wait(SECONDS_BETWEEN_LOOKS)

    def _submit(self, call: "_Call", present: list[str]) -> Any:
        assert self._client
        # Given names, Dask picks the least busy. Otherwise it counts threads, or takes turns.
        among = {"workers": present, "allow_other_workers": True} if present else {}
        key = f"dg_keras-{uuid.uuid4().hex}"
        future = self._client.submit(pickle.loads, _pickled(call), key=key, **among)
        self._futures.add(future)
        return future

    def _meet(self, caller: "_Caller", met: set[str]) -> list[str]:
        """Check the workers that are new, and list those that can take units."""
        assert self._client
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        if new := sorted(workers.keys() - met):
            call = _pickled(_Call(_fault_of, caller))
            answers = self._client.run(pickle.loads, call, workers=new, on_error="return")
            for address, fault in answers.items():
                if isinstance(fault, ImportError | AttributeError):
                    fault = _other_version(caller, f"another version of dg_keras or none ({fault})")
                if isinstance(fault, str):
                    raise UnfitWorker(f"The worker at {address} {fault}")
            met.update(new)
        running = [address for address, about in workers.items() if about["status"] == "running"]
        address = self._client.scheduler.address
        if not workers:
            self._say(
                logging.WARNING,
                f"The cluster has no workers, so this waits for one. Start it with `dask worker "
                f"{address}`, unless a queue is about to. Ctrl-C stops.",
            )
        elif not self._said:
            self._say(logging.INFO, f"Using {counted(len(workers), 'worker')} of {address}.")
        self._require_none_stuck(workers, running)
        self.count = max(len(running), 1)
        return running

    def _require_none_stuck(self, workers: dict[str, Any], running: list[str]) -> None:
        """Dask pauses a worker that is short of memory, for ever if a model is what fills it."""
        now, stuck = time.monotonic(), {}
        for address in workers.keys() - running:
            tasks = workers[address]["metrics"].get("task_counts", {})
            if not tasks.get("executing") and (tasks.get("ready") or not running):
                stuck[address] = self._stuck_since.get(address, now)
                if now - stuck[address] > SECONDS_PAUSED:
                    raise UnfitWorker(
                        f"The worker at {address} is near its limit of memory, so Dask has paused "
                        "it. Start fewer on a machine, or raise `dask worker --memory-limit`."
                    )
        self._stuck_since = stuck

    @contextmanager
    def _connection(self) -> Iterator[None]:
        from concurrent.futures import CancelledError

        from distributed.client import ClosedClientError
        from distributed.comm import CommClosedError

        assert self._client
        try:
            yield
        except Exception as error:
            is_lost = isinstance(error, CancelledError | ClosedClientError | CommClosedError)
            if not is_lost and self._client.status == "running":
                raise
            raise UserError(
                "The connection to Dask's scheduler is lost. Start it again and repeat the "
                "command, which keeps what is done."
            ) from error

    def _opened(self, outcome: "_Outcome") -> Any:
        for level, message in outcome.messages:
            self._say(level, message)
        if outcome.mistake:
            kind, words = outcome.mistake
            raise kind.__new__(kind, words)  # Its `__init__` may word the message again.
        return outcome.result

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:  # Every worker has the same to say of a model.
            self._said.add(message)
            log.log(level, "%s", message)


def _connect(cluster: Any) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise UserError(
            "A cluster needs Dask: run `pip install '.[cluster]'` in dg_keras's folder."
        ) from None
    _keep_dask_from_our_draws()
    if isinstance(cluster, Client):
        if cluster.status != "running":
            raise UserError(f"The Dask Client is {cluster.status}. Make a new one.")
        return cluster
    advice = "`dask scheduler` prints its address, such as tcp://10.0.0.5:8786."
    if not ((isinstance(cluster, str) and ":" in cluster) or hasattr(cluster, "scheduler_address")):
        raise UserError(f"The cluster is a scheduler's address, not {cluster!r:.100}. {advice}")
    try:
        return Client(cluster, timeout=SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = error.__cause__ or error
        raise UserError(f"No Dask scheduler answers at {cluster} ({cause}). {advice}") from None


@cache
def _keep_dask_from_our_draws() -> None:
    """Give Dask a copy of the module `random`, from which Keras draws the seed of each layer.

    Dask draws from it in its own threads, as at every heartbeat, which would change a run's start.
    """
    spec = importlib.util.find_spec("random")
    assert spec and spec.loader
    spec.loader.exec_module(own := importlib.util.module_from_spec(spec))
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("dask", "distributed", "tornado"):
            for key, shared, copy in (
                ("random", random, own),
                ("randint", random.randint, own.randint),
            ):
                if vars(module).get(key) is shared:
                    setattr(module, key, copy)


def _pickled(thing: Any) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(thing)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"A Python object cannot be sent to the workers ({error}). Give data as files, and "
            "your own code as FILE.py:NAME."
        ) from None


class _Call:
    """A call that unpickling makes. So the scheduler sees only bytes, and needs no dg_keras."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


@dataclass(frozen=True)
class _Caller:
    """What a worker must have in common with the process that sends it units."""

    versions: dict[str, str]
    folder: str
    variables: dict[str, str | None]
    sizes: dict[Path, int | None]  # Of the files that it must see. A folder has None.
    probes: list[Path]
    log_level: int
    process: str = _PROCESS
    name: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class _Outcome:
    result: Any = None
    mistake: tuple[type[UserError], str] | None = None
    messages: list[tuple[int, str]] = field(default_factory=list)


def _outcome_of(future: Any) -> _Outcome:
    try:
        return future.result()
    finally:
        future.release()


@contextmanager
def _caller(reads: Iterable[str | Path], writes: Iterable[str | Path]) -> Iterator[_Caller]:
    """Describe this process. A new file in each of `writes` tells it from a folder of its name."""
    variables = {name: os.environ.get(name) for name in VARIABLES}
    variables["KERAS_BACKEND"] = "tensorflow"
    variables["DG_KERAS_CACHE"] = str(files.cache_dir().absolute())
    variables["DG_KERAS_HOME"] = str(folder_marks.records_dir().absolute())
    paths = filter(os.path.exists, (Path(path).expanduser() for path in reads))
    sizes = {path: _size_of(path) for path in paths}
    with ExitStack() as undo:
        probes = []
        for folder in dict.fromkeys(Path(path).expanduser() for path in writes):
            # Named and locked as a file being written is, so that one left by a kill is removed.
            probe = folder / f"{files.PARTIAL_PREFIX}{uuid.uuid4().hex}"
            folder.mkdir(parents=True, exist_ok=True)
            files.remove_abandoned(folder)
            undo.enter_context(files.sole_use(probe.with_suffix(".lock")))
            probe.mkdir()
            undo.callback(shutil.rmtree, probe, ignore_errors=True)
            probes.append(probe)
        level = logging.getLogger("dg_keras").getEffectiveLevel()
        yield _Caller(_versions(), str(Path.cwd()), variables, sizes, probes, level)


def _size_of(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


@cache
def _versions() -> dict[str, str]:
    """Name the code that decides a result. Two checkouts of dg_keras may have one number."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    ours = f"{sys.modules['dg_keras'].__version__} (source {digest.hexdigest()[:8]})"
    return {"dg_keras": ours} | {name: metadata.version(name) for name in ("keras", "tensorflow")}


def _other_version(caller: _Caller, found: str, name: str = "dg_keras") -> str:
    return (
        f"has {found}, but this machine has {name} {caller.versions[name]}. Install the same "
        "version on every worker, and restart them."
    )


def _fault_of(caller: _Caller) -> str | None:
    """On a worker: say why it cannot serve this caller, if it cannot."""
    if caller.name in _served:
        return None
    for name, version in _versions().items():
        if version != caller.versions[name]:
            return _other_version(caller, f"{name} {version}", name)
    advice = "Every machine must have it at that same path, on a shared file system."
    for path, size in caller.sizes.items():
        whole = caller.folder / path
        if not (os.access(whole, os.R_OK) and _size_of(whole) == size):
            return f"cannot read {whole}, or has another file there. {advice}"
    for probe in (caller.folder / path for path in caller.probes):
        if not (_appears(probe) and os.access(probe.parent, os.W_OK)):
            if probe.is_relative_to(str(caller.variables["DG_KERAS_CACHE"])):
                advice += " DG_KERAS_CACHE chooses the cache's folder."
            return f"does not share the folder {probe.parent}, or may not write to it. {advice}"
    _served.add(caller.name)
    return None


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + SECONDS_FOR_A_NEW_FILE
    while not os.path.exists(path) and time.monotonic() < deadline:  # noqa: PTH110
        with suppress(OSError):
            os.scandir(path.parent).close()  # It makes NFS look again.
        time.sleep(0.1)
    return os.path.exists(path)  # noqa: PTH110


def is_cancelled() -> bool:
    """Tell whether this thread does a unit on a worker, for a caller that no longer wants it."""
    try:
        worker = sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return False
    task = worker.state.tasks.get(worker.get_current_task())
    return task is None or task.state == "cancelled"


def _perform(caller: _Caller, job: bytes) -> _Outcome:
    """On a worker: do a unit."""
    from distributed import get_worker

    outcome, worker = _Outcome(), get_worker()
    with _one_at_a_time, _as_caller(caller, outcome.messages):
        if is_cancelled():
            return outcome
        _settle_in(worker.state.nthreads)
        try:
            if fault := _fault_of(caller):  # A lost unit may go to a worker that has just come.
                raise UnfitWorker(fault)
            work, unit = _unpickled(job)
            outcome.result = work(unit)
        except UnfitWorker as error:
            outcome.mistake = UnfitWorker, f"The worker at {worker.address} {error}"
        except UserError as error:
            outcome.mistake = type(error), str(error)
        except KeyboardInterrupt:  # Dask would take it for the end of the worker.
            if not is_cancelled():
                raise
    return outcome


@cache
def _settle_in(threads: int) -> None:
    """Fit a worker's process for TensorFlow, before that starts."""
    _keep_dask_from_our_draws()
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(threads))  # Or each takes every core.
    if platform.libc_ver()[0] == "glibc":
        # Dask's nanny has every freed tensor go back to the system, and a small CNN's step then
        # takes half as long again. These are the limits that glibc would reach by itself.
        for option, size in ((M_MMAP_THRESHOLD, 32 << 20), (M_TRIM_THRESHOLD, 64 << 20)):
            ctypes.CDLL(None).mallopt(option, size)


def _unpickled(job: bytes) -> Any:
    try:
        return pickle.loads(job)
    except ModuleNotFoundError as error:
        raise UnfitWorker(
            f"cannot import {error.name}. Install it there, or give your own code as FILE.py:NAME."
        ) from None


@contextmanager
def _as_caller(caller: _Caller, messages: list[tuple[int, str]]) -> Iterator[None]:
    """Take on the caller's folders, and keep what is logged. The worker may have other users."""
    if caller.process == _PROCESS:  # The workers are threads of the caller.
        yield
        return
    ours, handler = logging.getLogger("dg_keras"), BufferingHandler(sys.maxsize)
    with ExitStack() as undo:
        for name, value in caller.variables.items():
            undo.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        with suppress(OSError):  # It is needed only for relative paths, and those are checked.
            undo.enter_context(chdir(caller.folder))
        undo.callback(ours.setLevel, ours.level)
        undo.callback(ours.removeHandler, handler)
        ours.setLevel(caller.log_level)
        ours.addHandler(handler)
        yield
    messages += [(record.levelno, record.getMessage()) for record in handler.buffer]


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
