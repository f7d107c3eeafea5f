"""Domain generalisation for image classifiers and object detectors.

Names are imported on first use, so that reading data or scoring predictions needs no TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dg_keras import keras_registry as _registry
from dg_keras.backend.keras_backend import require_tensorflow as _require_tensorflow
from dg_keras.backend.processor import choose_kernels as _choose_kernels

if TYPE_CHECKING:
    from dg_keras.algorithms import (
        CDANN,
        CORAL,
        DANN,
        DMTAE,
        DSN,
        ERM,
        IRM,
        MIRO,
        MLDG,
        MLDGGC,
        MLDGGN,
        MMD,
        RSC,
        Algorithm,
        DomainPenalisation,
        Fish,
        Fishr,
        GroupDRO,
        LowRank,
        Mixup,
        VREx,
    )
    from dg_keras.data.dataset import DomainDataset, Example
    from dg_keras.data.loading import load_dataset
    from dg_keras.errors import UserError
    from dg_keras.finished_run import Run, load_model, load_run
    from dg_keras.networks.classifier import Classifier
    from dg_keras.networks.detection.detector import Detector
    from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
    from dg_keras.networks.network import Network
    from dg_keras.pipeline.users_batches import interleave_domains
    from dg_keras.report.data_check import check
    from dg_keras.settings.config import Config
    from dg_keras.studies import report, sweep
    from dg_keras.sweep.combining.of_runs import combine
    from dg_keras.training.job import train

__all__ = [
    "CDANN",
    "CORAL",
    "DANN",
    "DMTAE",
    "DSN",
    "ERM",
    "IRM",
    "MIRO",
    "MLDG",
    "MLDGGC",
    "MLDGGN",
    "MMD",
    "RSC",
    "Algorithm",
    "Classifier",
    "Config",
    "Detector",
    "DomainDataset",
    "DomainPenalisation",
    "Example",
    "Fish",
    "Fishr",
    "GroupDRO",
    "KerasCVDetector",
    "LowRank",
    "Mixup",
    "Network",
    "Run",
    "UserError",
    "VREx",
    "check",
    "combine",
    "interleave_domains",
    "load_dataset",
    "load_model",
    "load_run",
    "report",
    "sweep",
    "train",
]

_HOMES = {
    "Classifier": "networks.classifier",
    "Config": "settings.config",
    "Detector": "networks.detection.detector",
    "DomainDataset": "data.dataset",
    "Example": "data.dataset",
    "KerasCVDetector": "networks.detection.kerascv.adapter",
    "Network": "networks.network",
    "UserError": "errors",
    "check": "report.data_check",
    "combine": "sweep.combining.of_runs",
    "interleave_domains": "pipeline.users_batches",
    "load_dataset": "data.loading",
    "Run": "finished_run",
    "load_model": "finished_run",
    "load_run": "finished_run",
    "train": "training.job",
}
"""The other names are algorithms."""


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("dg-keras")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("report", "sweep"):  # Packages that can be called.
        return importlib.import_module(f"{__name__}.{name}")
    home = _HOMES.get(name, "algorithms")
    if needs_keras := home.startswith(("algorithms", "networks", "pipeline", "training")):
        _require_tensorflow()
    value = getattr(importlib.import_module(f"{__name__}.{home}"), name)
    if needs_keras:
        _registry.register_all()
    return value


def __dir__() -> list[str]:
    return list(__all__)


_choose_kernels()
_registry.register_when_keras_is_imported()
