"""Stopping and resuming: checkpoints, and the signals that are held back until one is saved.

A checkpoint is a NumPy archive with all that a run needs to go on exactly. N counts in Keras's
order of weights:

    network/N, algorithm/N, optimizer/N    the state of each
    average/N                              the running averages of `ema` or `swad`
    best/N                                 the weights that are selected so far
    progress                               JSON: the format, the number of arrays, and `Progress`

It holds no random state, since every draw is a function of the seed and the step. Resuming is exact
on the same kind of processor, with the same numbers of devices and threads.
"""

import json
import logging
import signal
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Self

import numpy as np

from dg_keras.algorithms import Algorithm
from dg_keras.errors import UserError
from dg_keras.files import atomic, read_arrays
from dg_keras.runs import migrate

log = logging.getLogger(__name__)
KEPT = 2
Variables = dict[str, Any]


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


@dataclass
class Checkpoint:
    """A run's progress, and the arrays of its variables and of its best model."""

    progress: Progress = field(default_factory=Progress)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def best_weights(self) -> list[np.ndarray]:
        count = sum(key.startswith("best/") for key in self.arrays)
        return [self.arrays[f"best/{number}"] for number in range(count)]

    def restore(self, variables: Variables) -> None:
        for key, variable in variables.items():
            if key not in self.arrays or self.arrays[key].shape != tuple(variable.shape):
                raise UserError(
                    f"The run's checkpoint does not fit this network or algorithm, at {key}. "
                    "To train anew, choose another --out."
                )
            variable.assign(self.arrays[key])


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


def save(folder: Path, variables: Variables, progress: Progress, best: list[np.ndarray]) -> None:
    """Write a checkpoint, and delete all but the newest."""
    arrays = {key: variable.numpy() for key, variable in variables.items()}
    arrays |= {f"best/{number}": weight for number, weight in enumerate(best)}
    state = json.dumps({"format": migrate.FORMAT, "arrays": len(arrays), **asdict(progress)})
    with atomic(folder / f"step_{progress.step:09}.npz") as path:
        np.savez(path, progress=np.frombuffer(state.encode(), np.uint8), **arrays)
    for old in _newest_first(folder)[KEPT:]:
        old.unlink()


def load_latest(folder: Path, *, set_aside_damaged: bool) -> Checkpoint:
    """Read the newest sound checkpoint, or give an empty one at step 0."""
    for path in _newest_first(folder):
        arrays = read_arrays(path) or {}
        state = json.loads(arrays.pop("progress").tobytes()) if "progress" in arrays else {}
        # Damage to a zip's index can hide entries without an error.
        if state.pop("arrays", None) == len(arrays):
            state = migrate.checkpoint(state, path)
            del state["format"]
            return Checkpoint(Progress(**state), arrays)
        log.warning("Warning: %s is damaged, so the run goes back to the state before it.", path)
        if set_aside_damaged:
            # Left in place, it would count among those kept and push out a sound one.
            path.replace(path.with_suffix(".damaged"))
    return Checkpoint()


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step_*.npz"), reverse=True)


class Interrupted(KeyboardInterrupt):
    """Training was asked to stop, and has saved."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step}. The same command resumes the run.")
        self.exit_status = 128 + number


class StopRequest:
    """A context in which Ctrl-C and SIGTERM only set `number`."""

    def __init__(self) -> None:
        self.number = 0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        # Schedulers may repeat SIGTERM, so only a person's second Ctrl-C gives up the save.
        if number == signal.SIGINT:
            signal.signal(number, self._earlier[number])
        self.number = number
