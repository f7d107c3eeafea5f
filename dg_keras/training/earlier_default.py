"""A run keeps the default recipe that it began under, so the same command goes on with it."""

from dg_keras.config.keys import Config
from dg_keras.config.presets import VARIANTS, Default
from dg_keras.runs.run_folder import RunFolder
from dg_keras.training.request import Request

EARLIER = {"backbone": Config().backbone}
"""What selects the recipe that was the default in the first release."""
_MLDG_DEFAULTS = {"alpha": 5e-4, "beta": 1.0}
"""As in the first release."""


def rests_on_later_default(request: Request, default: Default) -> bool:
    """Whether the first release gave it another recipe. `init_from` brings its own backbone."""
    if "backbone" in request.own.model_fields_set or request.own.init_from:
        return False
    return request.filled_in(EARLIER).default_named(default) != request.default_named(default)


def borrowed_setting(request: Request, default: Default) -> dict[str, float]:
    """The first release gave a variant MLDG's value, where a preset now has one of its own."""
    key = VARIANTS.get(request.own.algo)
    if key is None or key in request.own.settings:
        return {}
    config = request.over(default)
    value = config.section("mldg").get(key, _MLDG_DEFAULTS[key])
    return {} if config.section(config.algo).get(key, value) == value else {f"mldg.{key}": value}


def began_on_borrowed_setting(request: Request, default: Default, folder: RunFolder) -> bool:
    if not (borrowed := borrowed_setting(request, default)) or not folder.config_file.exists():
        return False
    algo = request.own.algo
    return folder.read_config()[0].section(algo).get(VARIANTS[algo]) in borrowed.values()


def keys_left_unsaid(request: Request, default: Default, folder: RunFolder) -> dict[str, str]:
    """Those that `request` needs today, to mean what it meant when the run in `folder` began."""
    if not folder.config_file.exists() or not rests_on_later_default(request, default):
        return {}
    return EARLIER if folder.read_config()[0].backbone == EARLIER["backbone"] else {}
