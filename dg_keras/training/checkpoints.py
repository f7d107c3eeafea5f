"""Stopping and resuming: checkpoints, and the signals that are held back until one is saved.

A checkpoint is a NumPy archive with all that a run needs to go on exactly. N counts in Keras's
order of weights:

    network/N, algorithm/N, optimizer/N    the state of each
    average/N                              the running averages of `ema` or `swad`
    best/N                                 the weights that are selected so far
    progress                               JSON: the format, the number of arrays, and `Progress`

It holds no random state, since every draw is a function of the seed and the step.
"""

import json
import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from dg_keras.algorithms import Algorithm
from dg_keras.errors import UserError
from dg_keras.files import atomic, read_arrays
from dg_keras.runs import migrate
from dg_keras.runs.run_folder import RunFolder

log = logging.getLogger(__name__)
KEPT = 2
Variables = dict[str, Any]
Weights = list[np.ndarray]


@dataclass
class Progress:
    """How far a run has come. Its position in the data follows from `step`."""

    step: int = 0
    best_step: int | None = None
    best_score: float | None = None
    seconds: float = 0.0
    rate_factor: float = 1.0
    """The factor by which callbacks have changed the learning rate."""
    cut_short_of: int | None = None
    """The steps that were planned, if a callback ended the run before them."""
    history: list[dict[str, Any]] = field(default_factory=list)


def variables_of(algorithm: Algorithm, averages: list[Any]) -> Variables:
    """Key a run's variables by position: Keras's paths depend on what else the process built."""
    in_network = {id(weight) for weight in algorithm.network.weights}
    groups = {
        "network": algorithm.network.weights,
        "algorithm": [weight for weight in algorithm.weights if id(weight) not in in_network],
        "optimizer": algorithm.optimizer.variables,
        "average": averages,
    }
    return {
        f"{group}/{number}": variable
        for group, variables in groups.items()
        for number, variable in enumerate(variables)
    }


def save(folder: RunFolder, variables: Variables, progress: Progress, best: Weights) -> None:
    """Write a checkpoint, and delete all but the `KEPT` newest."""
    arrays = {key: variable.numpy() for key, variable in variables.items()}
    arrays |= {f"best/{number}": weight for number, weight in enumerate(best)}
    state = json.dumps({"format": migrate.FORMAT, "arrays": len(arrays), **asdict(progress)})
    with atomic(folder.checkpoints / f"step_{progress.step:09}.npz") as path:
        np.savez(path, progress=np.frombuffer(state.encode(), np.uint8), **arrays)
    for old in folder.checkpoint_files[:-KEPT]:
        old.unlink()


def load_latest(folder: RunFolder, *, set_aside_damaged: bool) -> tuple[Progress, dict[str, Any]]:
    """Read the progress and the arrays of the newest sound checkpoint. With none, it is step 0."""
    for path in reversed(folder.checkpoint_files):
        arrays = read_arrays(path) or {}
        state = json.loads(arrays.pop("progress").tobytes()) if "progress" in arrays else {}
        # Damage to a zip's index can hide entries without an error.
        if state.pop("arrays", None) == len(arrays):
            state = migrate.checkpoint(state, path)
            del state["format"]
            return Progress(**state), arrays
        log.warning("Warning: %s is damaged, so the run goes back to the state before it.", path)
        if set_aside_damaged:  # It would count among those kept, and push out a sound one.
            path.replace(path.with_suffix(".damaged"))
    return Progress(), {}


def restore(variables: Variables, arrays: dict[str, np.ndarray]) -> Weights:
    """Assign a checkpoint's arrays to a run's variables, and give its best weights."""
    for key, variable in variables.items():
        if key not in arrays or arrays[key].shape != tuple(variable.shape):
            raise UserError(
                f"The run's checkpoint does not fit this network or algorithm, at {key}. "
                "To train anew, choose another --out."
            )
        variable.assign(arrays[key])
    count = sum(key.startswith("best/") for key in arrays)
    return [arrays[f"best/{number}"] for number in range(count)]


class Interrupted(KeyboardInterrupt):
    """Training was asked to stop, and has saved."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step}. The same command resumes the run.")
        self.exit_status = 128 + number


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Hold back Ctrl-C and SIGTERM, and yield a list that gains the number of each that comes."""
    received: list[int] = []
    handlers: dict[int, Any] = {}

    def note(number: int, _: object) -> None:
        # Schedulers may repeat SIGTERM, so only a person's second Ctrl-C gives up the save.
        if number == signal.SIGINT:
            signal.signal(number, handlers[number])
        received.append(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handlers[number] = signal.signal(number, note)
                stack.callback(signal.signal, number, handlers[number])
        yield received
