import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dg_keras.config import trust
from dg_keras.config.keys import RUN, Config, merged
from dg_keras.config.presets import (
    _FOLDER,
    Default,
    Layer,
    _locate,
    _own_part,
    _stacked,
    read_config_file,
)
from dg_keras.errors import UserError

_MOST_LAYERS = 10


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
