import logging

from dg_keras.cache.feeder import caches_prefix, engine_name  # noqa: F401
from dg_keras.config.keys import Config
from dg_keras.runs.run_folder import RunFolder

log = logging.getLogger(__name__)


def settled_views(config: Config, own: Config) -> int | None:
    """`own` is without the default preset, whose views the user need not hear of."""
    if config.views and not (config.augment or config.tile):
        if own.views:
            log.warning("Warning: views is not used without augment or --tile.")
        return None
    return config.views


def has_begun(folder: RunFolder) -> bool:
    return folder.has_begun
