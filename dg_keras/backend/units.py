"""The one `map`, which does units of work in this process or on a `dask.distributed` cluster.

    with Workers(cluster) as workers:
        model = Once(partial(open_model, folder))
        for rows in workers.map(partial(predict, model), chunks, reads=[folder, photos]):
            ...

What a unit logs or raises comes out at the caller. It may be done twice, if its worker is lost.
"""

import logging
import os
import pickle
import shutil
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Generic, Self, TypeVar
from weakref import WeakSet

from dg_keras import files, folder_marks
from dg_keras.backend import worker
from dg_keras.backend.allocator import keeping_freed_memory
from dg_keras.backend.startup import code_versions
from dg_keras.backend.worker import Caller, Reply, UnfitWorker
from dg_keras.errors import UserError, counted

log = logging.getLogger(__name__)
Unit = TypeVar("Unit")
Result = TypeVar("Result")

SECONDS_TO_CONNECT = 5
SECONDS_BETWEEN_LOOKS = 1
SECONDS_PAUSED = 30
SENT_TO_EACH = 2  # One to work on, and one that is ready while the caller is busy.
HELD_FOR_EACH = 8  # Results that may wait for an earlier one.
MOST_KEPT = 4
VARIABLES = ("DG_KERAS_DATA", "DG_KERAS_OPENVINO", "TFDS_DATA_DIR")
_kept: OrderedDict[str, Any] = OrderedDict()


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
            with keeping_freed_memory():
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
        self, caller: Caller, work: Callable, units: Iterator, sent: dict, in_order: bool
    ) -> Iterator[Any]:
        news = threading.Event()
        met: set[str] = set()
        finished: dict[int, Reply] = {}
        numbered, due, looked, present = enumerate(units), 0, -float("inf"), list[str]()
        while True:
            news.clear()
            with self._connection():
                # An error may come from a new worker that has no dg_keras to say so with.
                has_failed = any(future.status == "error" for future in sent)
                if has_failed or time.monotonic() - looked >= SECONDS_BETWEEN_LOOKS:
                    present, looked = self._meet(caller, met), time.monotonic()
                for future in [future for future in sent if future.done()]:
                    finished[sent.pop(future)] = _reply_of(future)
            most = self.count * (SENT_TO_EACH if in_order else 1)
            while len(sent) < most and len(finished) < self.count * HELD_FOR_EACH:
                if (drawn := next(numbered, None)) is None:
                    break
                call = _Call(worker.perform, caller, _pickled((work, drawn[1])))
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

    def _meet(self, caller: Caller, met: set[str]) -> list[str]:
        """Check the workers that are new, and list those that can take units."""
        assert self._client
        workers = self._client.scheduler_info(n_workers=-1)["workers"]
        if new := sorted(workers.keys() - met):
            call = _pickled(_Call(worker.fault_of, caller))
            answers = self._client.run(pickle.loads, call, workers=new, on_error="return")
            for address, fault in answers.items():
                if isinstance(fault, ImportError | AttributeError):
                    fault = worker.other_version(
                        caller, f"another version of dg_keras or none ({fault})"
                    )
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

    def _opened(self, reply: Reply) -> Any:
        for level, message in reply.messages:
            self._say(level, message)
        if reply.mistake:
            kind, words = reply.mistake
            raise kind.__new__(kind, words)  # Its `__init__` may word the message again.
        return reply.result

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
    worker.keep_dask_from_our_draws()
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


def _reply_of(future: Any) -> Reply:
    try:
        return future.result()
    finally:
        future.release()


@contextmanager
def _caller(reads: Iterable[str | Path], writes: Iterable[str | Path]) -> Iterator[Caller]:
    """Describe this process. A new file in each of `writes` tells it from a folder of its name."""
    variables = {name: os.environ.get(name) for name in VARIABLES}
    variables["KERAS_BACKEND"] = "tensorflow"
    variables["DG_KERAS_CACHE"] = str(files.cache_dir().absolute())
    variables["DG_KERAS_HOME"] = str(folder_marks.records_dir().absolute())
    paths = filter(os.path.exists, (Path(path).expanduser() for path in reads))
    sizes = {path: worker.size_of(path) for path in paths}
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
        yield Caller(code_versions(), str(Path.cwd()), variables, sizes, probes, level)
