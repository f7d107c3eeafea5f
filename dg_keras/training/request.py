"""What a user asks for, and the config that it comes to. This needs no TensorFlow.

The layers, lowest first: the keys' defaults, presets, what a begun run keeps, the user's files,
and the user's flags. A begun run, and the rest of its sweep, read the presets as they were when it
began, so a preset may change freely.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dg_keras.config import presets, trust, user_code
from dg_keras.config.keys import RUN, Config, merged
from dg_keras.config.methods import METHODS
from dg_keras.config.presets import Layer, Presets
from dg_keras.data.dataset import DomainDataset
from dg_keras.errors import UserError, unknown
from dg_keras.runs import migrate
from dg_keras.runs.continuation import MAY_DIFFER
from dg_keras.runs.run_folder import RunFolder, read_config_file
from dg_keras.tasks.task import Task

_MOST_FILES = 10
_RECIPE_KEYS = {"backbone", "freeze", "lora"}  # The keys on which a preset's other values depend.
# The keys that a resumed run takes from the command, and not from its stored config.
_NEVER_KEPT = {*MAY_DIFFER, *presets.LENGTH_KEYS, "data_dir", "side_csv", "algo", "settings"}


@dataclass(frozen=True)
class Request:
    """What a user gives, with the files and presets that it names. Each is read once."""

    given: Config
    lower_layers: tuple[Layer, ...]
    """The layers beneath `given`, lowest first."""
    named_preset: str | None
    """The preset at the bottom of them. With None, the data's default preset goes there."""
    stored_presets: Presets
    """Presets that are read in place of today's."""

    @classmethod
    def read(cls, given: Config, stored_presets: Presets | None = None) -> Self:
        stored_presets = stored_presets or {}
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
        lower_layers = (*_layers_of(name or "none", stored_presets), *files)
        return cls(given, lower_layers, name or None, stored_presets)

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
        upper = self._above_presets(kept)
        lower = _layers_of(self._preset_name(task, upper), self.stored_presets)
        return presets.stacked([*lower, *upper])

    def presets_in_use(self, task: Task, kept: Mapping[str, Any] | None = None) -> Presets:
        """Give the presets beneath `resolved`, for a run to record."""
        name = self._preset_name(task, self._above_presets(kept))
        return presets.read_presets(name, self.stored_presets)

    def kept_by(self, folder: RunFolder) -> dict[str, Any]:
        """Return a begun run's config as a preset, so that it goes on whatever the defaults are.

        What the user gave the run is left out: a command that drops it asks for another run.
        """
        asked = self.without_default_preset
        stored, recorded = folder.read_config()
        kept: dict[str, Any] = {"split_rule": stored.split_rule}
        if folder.nan_note.exists():  # It may start anew.
            return kept
        is_edited = any(
            recorded.checksums.get(key) != user_code.joint_checksum(names)
            for key, names in asked.user_code.items()
        )
        if stored.algo_name == asked.algo_name and not is_edited:
            sections = list(map(self.without_presets.section, self.without_presets.settings))
            for setting, value in stored.settings_in_use().items():
                key = setting.partition(".")[2]
                # Kept as `mldg_gn.alpha`, it would hide a new value for `mldg.alpha`.
                is_changed = any(section.get(key, value) != value for section in sections)
                if key not in recorded.given and not is_changed:
                    kept[setting] = value
        recipe = _RECIPE_KEYS & asked.model_fields_set
        is_same_recipe = all(getattr(asked, key) == getattr(stored, key) for key in recipe)
        if name := self.named_preset:
            is_same_recipe &= presets.read_presets(name, self.stored_presets) == recorded.presets
        if is_same_recipe:
            kept |= stored.model_dump(exclude={*recorded.given, *_NEVER_KEPT})
        return kept

    def sweep_section(self, task: Task) -> dict[str, Any]:
        """Merge what the presets and files say under `sweep`, which a single run ignores."""
        upper = self._above_presets(None)
        lower = _layers_of(self._preset_name(task, upper), self.stored_presets)
        sections = [layer.sweep or {} for layer in (*lower, *upper)]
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

    def for_marks(self, task: Task, dataset: DomainDataset) -> Self:
        """Return the request with what the data's kind of label changes of a preset."""
        keys = task.for_marks(self.without_presets, dataset)
        return self.filled_in(keys) if keys else self

    def _above_presets(self, kept: Mapping[str, Any] | None) -> list[Layer]:
        chosen = self.without_default_preset.model_fields_set - {"settings"}
        kept = {key: value for key, value in (kept or {}).items() if key not in chosen}
        upper = [layer for layer in self.layers if layer.origin != "preset"]
        return [Layer.of(kept, "run"), *upper] if kept else upper

    def _preset_name(self, task: Task, upper: list[Layer]) -> str:
        if self.named_preset:
            return self.named_preset
        config = presets.stacked(upper)
        return presets.preset_of_dataset(config.dataset) or task.default_preset(config)


def resolve(config: Config) -> Config:
    """Fill in a config from the files and presets that it names. Most mistakes show here."""
    return Request.read(config).without_default_preset


def presets_of(folders: Iterable[RunFolder]) -> Presets:
    """Gather the presets that these folders' runs began on. The first run's count."""
    found: Presets = {}
    for folder in folders:
        if folder.has_begun:
            stored = migrate.presets(folder.read_config()[1])
            if not folder.trust_code and (code := trust.code_in(stored)):  # None of ours has any.
                raise trust.UntrustedCode(code[0])
            found = {**stored, **found}
    return found


def changed_defaults(given: Config, task: Task, folder: RunFolder) -> dict[str, Any]:
    """Find what the begun run in `folder` keeps of the defaults that lie outside the presets.

    A sweep hands these to its other runs, so that a table never mixes recipes.
    """
    request = Request.read(given, presets_of([folder]))
    today, kept = request.resolved(task), request.resolved(task, request.kept_by(folder))
    keys = ["split_rule"] if today.init_from else ["split_rule", "backbone"]
    changed = {key: getattr(kept, key) for key in keys if getattr(kept, key) != getattr(today, key)}
    defaults = METHODS[today.algo].defaults if today.algo in METHODS else {}
    for key, default in defaults.items():
        value = kept.section(today.algo).get(key, default)
        if key not in today.settings and value != today.section(today.algo).get(key, default):
            changed[f"{today.algo}.{key}"] = value
    return changed


def _layers_of(name: str, stored: Presets) -> list[Layer]:
    return [Layer.of(values, "preset") for values in presets.read_presets(name, stored).values()]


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
