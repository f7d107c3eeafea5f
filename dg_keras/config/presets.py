"""Presets, and the layering of a run's config: defaults < preset < what the user gives."""

import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dg_keras.config import private_paths
from dg_keras.config.keys import RUN, Config, merged
from dg_keras.data.io.yaml_files import read_mapping
from dg_keras.data.loading import is_name
from dg_keras.errors import UserError, unknown

# SEAM Which `norm` a run has, where its BatchNorm layers are not those of a built-in backbone.


def has_kerascv_backbone(values: Mapping[str, Any], run: Path | None = None) -> bool:
    """Whether a config's detector rests on one of KerasCV's backbones, as its model file tells.

    `run` is the folder of a run with this config, whose model may outlast the file it began from.
    """
    if values.get("detector") not in ("retinanet", "yolov8"):
        return False
    models = [Path(folder, "model.keras") for folder in (run, values.get("init_from")) if folder]
    for file in filter(None, (*models, values.get("detector_weights"))):
        with (
            suppress(OSError, KeyError, zipfile.BadZipFile),
            zipfile.ZipFile(Path(file).expanduser()) as model,
        ):
            return b"dg_keras>PyramidBackbone" not in model.read("config.json")
    return values["detector"] == "yolov8"


def norm_as_trained(values: Mapping[str, Any], run: Path) -> str:
    """The `norm` that describes a run whose config records no `asked_norm`.

    Such a run ignored the setting on KerasCV's backbones, and wholly froze the BatchNorm layers
    of a `.keras` backbone for `fixed_statistics`.
    """
    if has_kerascv_backbone(values, run):
        return "batch"
    tunes_own_file = (
        str(values.get("backbone")).endswith(".keras") and values.get("freeze") != "all"
    )
    return "frozen" if tunes_own_file and values["norm"] == "fixed_statistics" else values["norm"]


FORMAT = 1
"""Of config.yaml, results.json and checkpoints."""

VARIANTS = {"mldg_gc": "alpha", "mldg_gn": "beta"}
"""They take the settings of `mldg`. This one means something else, so a preset may give its own."""

_LENGTH_KEYS = ("steps", "epochs", "min_steps")
_PACKAGE = Path(__file__).parents[1]
# A wheel holds the presets inside the package; a checkout, beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


Default = str | Callable[[Config], str]
"""The preset beneath a request that names none, or how to choose it from the request's own keys."""


class Layer(NamedTuple):
    values: dict[str, Any]
    is_users: bool
    """Written by hand: neither a preset nor a run's own config.yaml."""
    is_preset: bool = False


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def default_preset(dataset: str | tuple[str, ...], otherwise: Default) -> Default:
    named = {"pacs", "shapes", "shapes_boxes", "gwhd", "spurious"}
    return name if (name := str(dataset).casefold()) in named and is_name(dataset) else otherwise


def read_config_file(path: Path) -> tuple[dict[str, Any], Any]:
    """Its settings, and what a run recorded beside them."""
    values = read_mapping(path)
    if (version := values.pop("format", FORMAT)) != FORMAT:
        raise UserError(f"{path} has format {version!r}; this dg_keras reads {FORMAT}. Upgrade it.")
    recorded = values.pop("recorded", None)
    values = private_paths.in_config(values, private_paths.found)
    if private_paths.is_marked(str(values.get("data_dir"))):
        values["data_dir"] = None  # This machine keeps its named data sets elsewhere.
    if isinstance(recorded, dict) and "asked_norm" not in recorded and "norm" in values:
        recorded["asked_norm"] = values["norm"]
        values["norm"] = norm_as_trained(values, path.parent)
    return values, recorded


def _locate(name: str, folder: Path) -> Path:
    if name in preset_names():
        return _FOLDER / f"{name}.yaml"
    path = folder / Path(name).expanduser()
    if not path.suffix and not path.is_file():
        raise unknown("preset", name, [*preset_names(), "FILE.yaml"])
    return path


def _stacked(layers: list[Layer], chosen: Config | None) -> Config:
    """A layer's `when` section adds values for a `chosen` backbone, detector or other key."""
    values: dict[str, Any] = {}
    variants_own: dict[str, dict[str, float]] = {}
    users_mldg: set[str] = set()
    for layer, _, is_preset in layers:
        for part in (layer, *_conditional(layer.get("when", {}), chosen)):
            own = _own_part(part)
            given = own.given()
            users_mldg.update(() if is_preset else own.section("mldg"))
            for name, key in VARIANTS.items() if is_preset else ():
                if key in own.section(name):
                    variants_own[name] = {key: given["settings"][name].pop(key)}
                    if not given["settings"][name]:
                        del given["settings"][name]
            given.get("settings", {}).pop(RUN, None)
            if given.get("steps") and given.get("epochs"):
                raise UserError("Give steps or epochs, not both.")
            if given.get("steps") or given.get("epochs"):
                values |= dict.fromkeys(_LENGTH_KEYS)
            # A bare setting outranks a section, so one from a lower layer must give way.
            for section in given.get("settings", {}).values():
                for key in section if isinstance(section, dict) else ():
                    values.get("settings", {}).pop(key, None)
            values = merged(values, given)
    # What a user gives `mldg` reaches the variants, over what a preset has for them.
    if chosen and chosen.algo in variants_own and VARIANTS[chosen.algo] not in users_mldg:
        values = merged({"settings": {chosen.algo: variants_own[chosen.algo]}}, values)
    return Config(**values)


def _own_part(layer: Mapping[str, Any]) -> Config:
    return Config(**{key: value for key, value in layer.items() if key not in ("when", "sweep")})


def _conditional(when: Any, chosen: Config | None) -> list[dict[str, Any]]:
    if chosen is None:
        return []
    try:
        return [
            dict(cases.get(getattr(chosen, key), cases.get("other", {})))
            for key, cases in when.items()
        ]
    except (AttributeError, TypeError, ValueError):
        example = "when: {backbone: {resnet50: {lr: 0.001}}}"
        raise UserError(f"`when` must name a config key, then its values: {example}") from None
