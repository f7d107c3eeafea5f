"""Which engine computes a run's frozen transformer. `auto` is the fastest that passes a check."""

import heapq
import logging
from collections.abc import Sequence

import numpy as np

from dg_keras.backend.devices import Devices
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.cache.features import FrozenBackbone, inputs_of
from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.data.splits.splitting import Splits
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.engine import Engine
from dg_keras.runs.run_data import LoadedData
from dg_keras.runs.run_folder import RunFolder
from dg_keras.training.earlier_run import EarlierRun

log = logging.getLogger(__name__)
CHECKED_IMAGES = 8
DETECTORS_CHECK_SIZE = 224
MOST_ERROR = 0.1
"""Of the features' spread. At 0.14, on white cells, left-out sources lost 0.7 points."""


def engine_name(
    config: Config,
    folder: RunFolder,
    caches: bool,
    splits: Splits,
    facts: Facts,
    loaded: LoadedData,
    devices: Devices,
    lender: EarlierRun | None,
) -> str | None:
    """Choose what computes a run's cache. It keeps its first, since each rounds in its own way.

    `lender` is the run whose backbone it takes. The pretrained one may then be out of reach.
    """
    asked = config.frozen_precision
    if folder.has_begun and not folder.nan_note.exists():
        stored, recorded = folder.read_config()
        if stored.frozen_precision == asked:
            return recorded.engine
    if not (caches and not config.detector_weights and backbone_spec(config.backbone).takes_engine):
        if asked not in ("auto", "float32"):
            log.warning(
                "Warning: frozen_precision is not used: it is for cached DINOv2 and SigLIP."
            )
        return None
    engine = Engine.nearest("float32" if asked == "auto" else asked)
    if asked == "auto" and config.pretrained:
        own = None
        if lender:
            own = next((e for e in Engine.rounding() if e.name == lender.recorded.engine), None)
        elif engine:
            with explained_failures(), preserve_random_state():
                own = _fastest_faithful(config, splits, facts, loaded)
        # Workers train one network, so they round only if all would, and alike.
        if 1 in [devices.mean_over_workers(own == Engine(each)) for each in ("int8", "bf16")]:
            engine = own
    return engine.name if engine else None


def _fastest_faithful(config: Config, splits: Splits, facts: Facts, loaded: LoadedData) -> Engine:
    """Compare a few source images' features with float32's. The cache keeps them for later runs."""

    def first(examples: Sequence[Example], count: int) -> list[Example]:
        by_content = {facts[example].pixels_key: example for example in examples}
        return [by_content[key] for key in heapq.nsmallest(count, by_content)]

    checked = first(splits.sources, CHECKED_IMAGES)
    # Those that other folds are likely to check, so that they need not load the network again.
    spare = first([each for part in splits.parts.values() for each in part], 2 * CHECKED_IMAGES)
    size = DETECTORS_CHECK_SIZE if config.detector else int(config.image_size)
    backbone = FrozenBackbone(config.backbone, size, loaded.feature_rows)

    def features(engine: Engine) -> np.ndarray:
        backbone.use_engine(engine)
        return np.asarray(inputs_of([*checked, *spare], facts, backbone))[: len(checked)]

    exact = features(Engine())
    # A classifier tells images apart. A detector tells patches apart, however alike the images.
    spread = np.linalg.norm(exact if config.detector else exact - exact.mean(0))
    for engine in Engine.rounding():
        if np.linalg.norm(features(engine) - exact) < MOST_ERROR * spread:
            return engine
        log.info("%s rounds too much for these images, so it is not used.", engine.precision)
    return Engine()
