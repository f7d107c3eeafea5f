"""A Dask worker's side of `Workers.map`: whether it can serve a caller, and doing a unit.

A worker does one unit at a time, on all its threads, since TensorFlow's seeds and precision belong
to the whole process. It does so in the caller's folder, with the caller's cache and data folders,
and what it logs or raises goes back to the caller.
"""

import importlib.util
import logging
import os
import pickle
import random
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from dg_keras.backend.allocator import keeping_freed_memory
from dg_keras.backend.startup import code_versions
from dg_keras.errors import UserError

SECONDS_FOR_A_NEW_FILE = 3  # A network's disk may show it a little late.
_PROCESS = uuid.uuid4().hex
_one_at_a_time = threading.Lock()
_served: set[str] = set()


class UnfitWorker(UserError):
    """A worker cannot give what the caller would. The message goes on from "The worker at ..."."""


@dataclass(frozen=True)
class Caller:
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
class Reply:
    result: Any = None
    mistake: tuple[type[UserError], str] | None = None
    messages: list[tuple[int, str]] = field(default_factory=list)


def size_of(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def other_version(caller: Caller, found: str, name: str = "dg_keras") -> str:
    return (
        f"has {found}, but this machine has {name} {caller.versions[name]}. Install the same "
        "version on every worker, and restart them."
    )


def fault_of(caller: Caller) -> str | None:
    """Say why it cannot serve this caller, if it cannot."""
    if caller.name in _served:
        return None
    for name, version in code_versions().items():
        if version != caller.versions[name]:
            return other_version(caller, f"{name} {version}", name)
    advice = "Every machine must have it at that same path, on a shared file system."
    for path, size in caller.sizes.items():
        whole = caller.folder / path
        if not (os.access(whole, os.R_OK) and size_of(whole) == size):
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


def perform(caller: Caller, job: bytes) -> Reply:
    """Do a unit."""
    from distributed import get_worker

    reply, worker = Reply(), get_worker()
    with _one_at_a_time, _as_caller(caller, reply.messages):
        if is_cancelled():
            return reply
        _settle_in(worker.state.nthreads)
        try:
            if fault := fault_of(caller):  # A lost unit may go to a worker that has just come.
                raise UnfitWorker(fault)
            work, unit = _unpickled(job)
            with keeping_freed_memory():
                reply.result = work(unit)
        except UnfitWorker as error:
            reply.mistake = UnfitWorker, f"The worker at {worker.address} {error}"
        except UserError as error:
            reply.mistake = type(error), str(error)
        except KeyboardInterrupt:  # Dask would take it for the end of the worker.
            if not is_cancelled():
                raise
    return reply


@cache
def _settle_in(threads: int) -> None:
    """Fit a worker's process for TensorFlow, before that starts."""
    keep_dask_from_our_draws()
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(threads))  # Or each takes every core.


def _unpickled(job: bytes) -> Any:
    try:
        return pickle.loads(job)
    except ModuleNotFoundError as error:
        raise UnfitWorker(
            f"cannot import {error.name}. Install it there, or give your own code as FILE.py:NAME."
        ) from None


@contextmanager
def _as_caller(caller: Caller, messages: list[tuple[int, str]]) -> Iterator[None]:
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


@cache
def keep_dask_from_our_draws() -> None:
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
