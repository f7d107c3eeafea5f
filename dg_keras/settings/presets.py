"""Presets, and the layering of a run's config: defaults < preset < what the user gives."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from dg_keras.data.io.yaml_files import read_mapping
from dg_keras.data.loading import is_name
from dg_keras.errors import UserError, unknown
from dg_keras.settings import private_paths, trust
from dg_keras.settings.config import RUN, Config, merged
from dg_keras.settings.norm_modes import norm_as_trained

FORMAT = 1
"""Of config.yaml, results.json and checkpoints."""

VARIANTS = {"mldg_gc": "alpha", "mldg_gn": "beta"}
"""They take the settings of `mldg`. This one means something else, so a preset may give its own."""

_LENGTH_KEYS = ("steps", "epochs", "min_steps")
_MOST_LAYERS = 10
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


@dataclass(frozen=True)
class Request:
    """What a user gives, and the files beneath it, read once. The data will choose the default."""

    given: Config
    files: list[Layer]
    """Lowest first."""
    takes_default: bool
    """Whether the lowest layer names no preset of its own."""

    @classmethod
    def read(cls, given: Config) -> Self:
        files: list[Layer] = []
        name, folder, of_a_run = given.preset, Path(), False
        while name and name != "none":
            if len(files) == _MOST_LAYERS:
                raise UserError(f"The presets beneath {given.preset} name each other in a circle.")
            path = _locate(str(name), folder)
            values, recorded = read_config_file(path)
            is_preset = path.parent == _FOLDER
            if of_a_run := of_a_run or bool(recorded) or _lies_in_a_run(path):
                _require_trust(values, recorded, given)
            files.insert(0, Layer(values, not is_preset and not recorded, is_preset))
            name, folder = values.pop("preset", None), path.parent
        return cls(given, files, takes_default=not name)

    @functools.cached_property
    def own(self) -> Config:
        """Without the default preset."""
        return self.over("none")

    def over(self, default: Default) -> Config:
        layers = self._layers(default)
        return _stacked(layers, _stacked(layers, None)).replace(preset="none")

    def filled_in(self, values: Mapping[str, Any]) -> Self:
        """As if `values` had been given too, where nothing else was."""
        given = self.given.given()
        open_keys = {key: value for key, value in values.items() if given.get(key) is None}
        return replace(self, given=Config(**merged(given, Config(**{RUN: open_keys}).given())))

    @property
    def written(self) -> list[Config]:
        """The layers that the user wrote by hand."""
        return [self.given, *(_own_part(file.values) for file in self.files if file.is_users)]

    def sets(self, key: str) -> bool:
        """Whether anything but a preset gives this config key a value."""
        files = [file for file in self.files if not file.is_preset]
        return key in replace(self, files=files).own.model_fields_set

    def bare_keys(self, owner: str) -> set[str]:
        """The config keys that the user may have meant for `owner`: they named no namespace."""
        return {
            key
            for part in self.written
            for key in part.model_fields_set
            if not any(key in part.section(name) for name in (RUN, owner))
        }

    def default_named(self, default: Default) -> str:
        """The preset that lies beneath it."""
        if not self.takes_default:
            return "none"
        return default if isinstance(default, str) else default(self.own)

    def _layers(self, default: Default) -> list[Layer]:
        beneath = Request.read(Config(preset=self.default_named(default))).files
        return [*beneath, *self.files, Layer(self.given.given(), is_users=True)]


def resolve(config: Config, default: Default = "none") -> Config:
    """Fill in `config` from its preset. `default` is the preset beneath one that names none."""
    return Request.read(config).over(default)


def sweep_section(config: Config, default: Default = "none") -> dict[str, Any]:
    """What the presets beneath `config` say under `sweep`, which a single run ignores."""
    sections = [each.values.get("sweep") or {} for each in Request.read(config)._layers(default)]
    if not all(isinstance(section, dict) for section in sections):
        raise UserError("`sweep` must hold keys, as in sweep: {trials: 8, search: {lr: [1, 2]}}.")
    return functools.reduce(merged, sections, {})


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


def _lies_in_a_run(path: Path) -> bool:
    """Whoever sends a run could take `recorded` out of its config."""
    parts = ("results.json", "model.keras", "checkpoint", "sweep.json")
    return path.name == "config.yaml" and any(path.with_name(name).exists() for name in parts)


def _require_trust(values: Mapping[str, Any], recorded: Any, given: Config) -> None:
    """A run's config may be someone else's, unlike a file that the user wrote."""
    checksums = recorded.get("checksums") if isinstance(recorded, dict) else None
    if trust.is_granted() or trust.is_own(values, checksums if isinstance(checksums, dict) else {}):
        return
    replaced = given.model_fields_set.intersection(trust.CODE_KEYS)
    for name in trust.code_in([value for key, value in values.items() if key not in replaced]):
        raise trust.UntrustedCode(name)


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
