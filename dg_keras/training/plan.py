"""Everything about a run that is settled before a network is built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dg_keras.algorithms import Algorithm
from dg_keras.backend.devices import Devices
from dg_keras.data.checks import Facts
from dg_keras.data.dataset import DomainDataset
from dg_keras.data.splits.splitting import Splits
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.settings.config import Config
from dg_keras.tasks.task import Task
from dg_keras.training.earlier_run import EarlierRun


@dataclass(frozen=True)
class Plan:
    config: Config
    """Complete: nothing in it is left to a preset, the data or the hardware."""
    recorded: Recorded
    task: Task
    algorithm: type[Algorithm]
    own_augmentations: list[Callable[..., Any]]
    dataset: DomainDataset
    splits: Splits
    """`train` is an epoch, so it may name an image several times."""
    facts: Facts
    steps: int
    image_size: int
    takes_features: bool
    """Whether what trains is fed vectors: ready-made ones, or a frozen backbone's."""
    earlier: EarlierRun | None
    devices: Devices
    folder: RunFolder
    trained_on: TrainedOn
    """The training images, with those of the run that it starts from."""
