"""Whether a run trains on the cached maps of its frozen prefix, and what computes them."""

import logging

from dg_keras.algorithms import Algorithm
from dg_keras.config.keys import Config
from dg_keras.errors import UserError
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.engine import Engine
from dg_keras.runs.run_folder import RunFolder

log = logging.getLogger(__name__)


def settled_views(config: Config, own: Config) -> int | None:
    """`own` is without the default preset, whose views the user need not hear of."""
    if config.views and not (config.augment or config.tile):
        if own.views:
            log.warning("Warning: views is not used without augment or --tile.")
        return None
    return config.views


def caches_prefix(config: Config, algorithm: type[Algorithm], folder: RunFolder) -> bool | None:
    """For a network that is not fed vectors. None keeps a run on the images that it began on.

    `auto` caches only where that changes nothing but rounding.
    """
    if config.cache_prefix is False or config.freeze in ("none", 0):
        return False
    if (config.augment or config.tile) and not config.views:
        if config.cache_prefix is True:
            raise UserError(
                "Endless augmentation and random crops cannot be cached. Give each image a fixed "
                "number of views, as with --set views=4, or leave out cache_prefix."
            )
        return False
    if config.cache_prefix is True:
        return True
    if vars(algorithm).get("reads_inputs", algorithm.reads_inputs or "algo" in config.user_code):
        if config.views:
            log.warning(
                "Warning: the frozen stages are not cached, which is slow, since %s may need "
                "pixels. --set cache_prefix=true gives it their maps instead.",
                config.algo_name,
            )
        return False
    if has_begun(folder) and not config.views and folder.read_config()[1].caches_prefix is None:
        return None
    return True


def engine_name(config: Config, folder: RunFolder, caches: bool) -> str | None:
    """A run keeps the engine that it began with, since each rounds in its own way."""
    if has_begun(folder):
        stored, recorded = folder.read_config()
        if stored.frozen_precision == config.frozen_precision and not folder.nan_note.exists():
            return recorded.engine
    if caches and not config.detector_weights and backbone_spec(config.backbone).takes_engine:
        engine = Engine.nearest(config.frozen_precision)
        return engine.name if engine else None
    if config.frozen_precision != "float32":
        log.warning(
            "Warning: frozen_precision is not used, since this run caches nothing of DINOv2 or "
            "SigLIP."
        )
    return None


def has_begun(folder: RunFolder) -> bool:
    """Whether the folder holds work, which goes on under the rules that it began with."""
    return folder.config_file.exists() and bool(folder.last_step or folder.results_file.exists())
