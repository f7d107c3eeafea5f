"""What a user asks for, and the config that it comes to. This needs no TensorFlow.

The layers, lowest first: the keys' defaults, presets, what a begun run keeps, the user's files,
and the user's flags.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dg_keras.config import presets, trust, user_code
from dg_keras.config.keys import RUN, Config, merged
from dg_keras.config.methods import METHODS
from dg_keras.config.presets import Layer
from dg_keras.errors import UserError, unknown
from dg_keras.runs.continuation import MAY_DIFFER
from dg_keras.runs.run_folder import RunFolder, read_config_file
from dg_keras.tasks.task import Task

_MOST_FILES = 10
_RECIPE_KEYS = {"backbone", "freeze", "lora"}  # The keys on which a preset's other values depend.
# The keys that a resumed run takes from the command, and not from its stored config.
_NEVER_KEPT = {*MAY_DIFFER, *presets.LENGTH_KEYS, "data_dir", "side_csv", "algo", "settings"}
# The rules of splitting and scoring, which a begun run keeps even under a preset that it names.
_ALWAYS_KEPT = ("split_rule", "search_scale")


@dataclass(frozen=True)
class Request:
    """What a user gives, with the files and presets that it names. Each is read once."""

    given: Config
    lower_layers: tuple[Layer, ...]
    """The layers beneath `given`, lowest first."""
    takes_default: bool
    """True if no layer names a preset, so that the data's default preset goes beneath them."""

    @classmethod
    def read(cls, given: Config) -> Self:
        files: list[Layer] = []
        name, folder, is_of_a_run = given.preset, Path(), False
        while name and name not in ("none", *presets.preset_names()):
            if len(files) == _MOST_FILES:
                raise UserError(f"The presets beneath {given.preset} name each other in a circle.")
            path = folder / Path(str(name)).expanduser()
            if not path.suffix and not path.is_file():
                raise unknown("preset", str(name), [*presets.preset_names(), "FILE.yaml"])
            values, recorded = read_config_file(path)
            is_of_a_run = is_of_a_run or bool(recorded) or _lies_in_a_run(path)
            if is_of_a_run:
                _require_trust(values, recorded, given)
            files.insert(0, Layer.of(values, "run" if recorded else "user"))
            name, folder = values.get("preset"), path.parent
        lower_layers = (*presets.preset_layers(name or "none"), *files)
        return cls(given, lower_layers, takes_default=not name)

    @property
    def layers(self) -> list[Layer]:
        return [*self.lower_layers, Layer(self.given, "user", when={}, sweep=None)]

    @functools.cached_property
    def without_default_preset(self) -> Config:
        """The config so far, which is enough to load the data and find the run."""
        return presets.stacked(self.layers)

    @property
    def user_layers(self) -> list[Config]:
        """The layers that the user wrote by hand."""
        return [layer.config for layer in self.layers if layer.origin == "user"]

    @functools.cached_property
    def without_presets(self) -> Config:
        return presets.stacked([layer for layer in self.layers if layer.origin != "preset"])

    def given_names(self) -> list[str]:
        """List the keys that the user chose, by a preset or not, and the settings that they set."""
        names = set(self.without_default_preset.model_fields_set)
        for name in self.without_presets.settings:
            names.update(self.without_presets.section(name) or [name])
        return sorted(names - {"preset", "out", "settings"})

    def resolved(self, task: Task, kept: Mapping[str, Any] | None = None) -> Config:
        """Return the config with the default preset beneath it. `kept` replaces presets' values."""
        asked = self.without_default_preset
        chosen = asked.model_fields_set - {"settings", *_ALWAYS_KEPT}
        chosen |= self.without_presets.model_fields_set.intersection(_ALWAYS_KEPT)
        kept = {key: value for key, value in (kept or {}).items() if key not in chosen}
        lower = [layer for layer in self.layers if layer.origin == "preset"]
        upper = [layer for layer in self.layers if layer.origin != "preset"]
        if kept:
            upper.insert(0, Layer.of(kept, "run"))
        if self.takes_default:
            lower = self._default(task, presets.stacked(upper) if kept else asked)
        return presets.stacked([*lower, *upper])

    def kept_by(self, folder: RunFolder) -> dict[str, Any]:
        """Return a begun run's config as a preset, so that it goes on whatever the defaults are.

        What the user gave the run is left out: a command that drops it asks for another run.
        """
        asked = self.without_default_preset
        stored, recorded = folder.read_config()
        kept: dict[str, Any] = {key: getattr(stored, key) for key in _ALWAYS_KEPT}
        is_edited = any(
            recorded.checksums.get(key) != user_code.joint_checksum(names)
            for key, names in asked.user_code.items()
        )
        if is_edited or folder.nan_note.exists():  # It may start anew.
            return kept
        if stored.algo_name == asked.algo_name:
            sections = list(map(self.without_presets.section, self.without_presets.settings))
            for name, value in stored.settings_in_use().items():
                key = name.partition(".")[2]
                # Kept as `mldg_gn.alpha`, it would hide a new value for `mldg.alpha`.
                is_changed = any(section.get(key, value) != value for section in sections)
                if key not in recorded.given and not is_changed:
                    kept[name] = value
        recipe = _RECIPE_KEYS & asked.model_fields_set
        is_same_recipe = all(getattr(asked, key) == getattr(stored, key) for key in recipe)
        if self.takes_default and is_same_recipe:
            kept |= stored.model_dump(exclude={*recorded.given, *_NEVER_KEPT})
        return kept

    def sweep_section(self, task: Task) -> dict[str, Any]:
        """Merge what the presets and files say under `sweep`, which a single run ignores."""
        default = self._default(task, self.without_default_preset) if self.takes_default else []
        sections = [layer.sweep or {} for layer in (*default, *self.lower_layers)]
        if not all(isinstance(section, dict) for section in sections):
            example = "sweep: {trials: 8, search: {lr: [1, 2]}}"
            raise UserError(f"`sweep` must hold keys, as in {example}.")
        return functools.reduce(merged, sections, {})

    def filled_in(self, values: Mapping[str, Any]) -> Self:
        """Return the request as if `values` had been given too, where no flag says otherwise."""
        given = self.given.given()
        open_keys = {key: value for key, value in values.items() if given.get(key) is None}
        extra = Config(**{RUN: open_keys}).given()
        return replace(self, given=Config(**merged(given, extra)))

    @staticmethod
    def _default(task: Task, config: Config) -> list[Layer]:
        name = presets.preset_of_dataset(config.dataset) or task.default_preset(config)
        return list(presets.preset_layers(name))


def resolve(config: Config) -> Config:
    """Fill in a config from the files and presets that it names. Most mistakes show here."""
    return Request.read(config).without_default_preset


def changed_defaults(given: Config, task: Task, folder: RunFolder) -> dict[str, Any]:
    """Find what the begun run in `folder` keeps, where `given` would get another default.

    A sweep hands these to its other runs, so that a table never mixes recipes.
    """
    request = Request.read(given)
    today, kept = request.resolved(task), request.resolved(task, request.kept_by(folder))
    keys = _ALWAYS_KEPT if today.init_from else (*_ALWAYS_KEPT, "backbone")
    changed = {key: getattr(kept, key) for key in keys if getattr(kept, key) != getattr(today, key)}
    defaults = METHODS[today.algo].defaults if today.algo in METHODS else {}
    for key, default in defaults.items():
        value = kept.section(today.algo).get(key, default)
        if key not in today.settings and value != today.section(today.algo).get(key, default):
            changed[f"{today.algo}.{key}"] = value
    return changed


def _lies_in_a_run(path: Path) -> bool:
    """Tell a run's config by its neighbours, since whoever sends it could take `recorded` out."""
    parts = ("results.json", "model.keras", "checkpoint", "sweep.json")
    return path.name == "config.yaml" and any(path.with_name(name).exists() for name in parts)


def _require_trust(values: Mapping[str, Any], recorded: Any, given: Config) -> None:
    """Refuse the code in a run's config, which may be someone else's, unless it is trusted."""
    checksums = recorded.get("checksums") if isinstance(recorded, dict) else None
    if trust.is_granted() or trust.is_own(values, checksums if isinstance(checksums, dict) else {}):
        return
    replaced = given.model_fields_set.intersection(trust.CODE_KEYS)
    for name in trust.code_in([value for key, value in values.items() if key not in replaced]):
        raise trust.UntrustedCode(name)
