"""What runs in one process can share, so that a sweep reads its data once."""

from dataclasses import dataclass, field

import numpy as np

from dg_keras.data import checks
from dg_keras.data.dataset import DomainDataset
from dg_keras.runs.run_data import dataset_of, source_of
from dg_keras.settings.config import Config


@dataclass
class LoadedData:
    """It holds one data set at a time, so it does not grow with the number of runs."""

    feature_rows: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """By backbone, then by image digest."""
    _held: tuple[object, DomainDataset] | None = None

    def dataset(self, config: Config) -> DomainDataset:
        if self._held is None or self._held[0] != source_of(config):
            self._held = (source_of(config), dataset_of(config))
        return self._held[1]

    def facts(self, config: Config) -> checks.Facts:
        return checks.facts_in(self.dataset(config))
