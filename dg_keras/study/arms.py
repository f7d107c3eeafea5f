"""The rows of a sweep: its methods and its named arms, each crossed with the varied keys."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from dg_keras.config import namespaces, presets, value_types
from dg_keras.config.keys import ALGORITHM_NAMES, RUN, Config
from dg_keras.data.dataset import DomainDataset
from dg_keras.data.io.yaml_files import as_wanted
from dg_keras.errors import UserError, unknown
from dg_keras.networks.detection.catalogue import DETECTORS
from dg_keras.runs.run_data import SOURCE_KEYS
from dg_keras.study.design import NO_RANGE, SHARED_KEYS, Design, Range
from dg_keras.study.methods import own_ranges, suitable_methods
from dg_keras.study.naming import bare, flat, row_name, value_text, with_values
from dg_keras.tasks import task_named
from dg_keras.training.request import resolve

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arm:
    stem: str
    """The method's name, or the one that the user gave."""
    keys: Mapping[str, Any]
    """What it sets over the sweep's config."""
    varied: Mapping[str, str] = field(default_factory=dict)
    """Those of its keys that `--vary` set, each with a label for its value."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """The config of its runs, but for fold, seed and trial."""
    ranges: tuple[Range, ...] = ()
    default_sampling: str | None = None

    @property
    def name(self) -> str:
        return row_name(self.stem, self.varied)

    def with_varied(self, key: str, value: Any, label: str) -> Self:
        return replace(self, keys={**self.keys, key: value}, varied={**self.varied, key: label})

    def sets(self, key: str) -> bool:
        same = {"steps", "epochs"} if key in ("steps", "epochs") else {bare(key)}
        return not same.isdisjoint(map(bare, self.keys))


@contextmanager
def blaming(row: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"For {row}: {error}") from None


class Arms:
    def __init__(
        self, given: Config, design: Design, dataset: DomainDataset, default: presets.Default
    ) -> None:
        self.given, self.design, self.dataset, self.default = given, design, dataset, default
        self.task, self.shared = task_named(dataset.task), resolve(given, default)
        self.ranges = [Range.parse(key, declared) for key, declared in design.search.items()]
        self.known = {*Config.model_fields, *ALGORITHM_NAMES, *DETECTORS, RUN}
        """The bare keys and the namespaces that some row has."""

    def all(self) -> list[Arm]:
        named = [self._named(name, keys) for name, keys in self.design.arm.items()]
        arms = [*self._methods(named), *named]
        # A setting applies only if its owner does, and a config key may choose that.
        for key in sorted(self.design.vary, key=lambda key: key not in Config.model_fields):
            arms = self._crossed(arms, key)
        arms = [self._with_values(arm) for arm in arms]
        if self.design.trials > 1 and not self.ranges and not any(arm.ranges for arm in arms):
            raise UserError(NO_RANGE)
        for one, other in itertools.combinations(arms, 2):
            if one.name.casefold() == other.name.casefold():
                raise UserError(f"Two rows are called {other.name}. Rename an arm or a class.")
        for key in (*flat(self.given.settings), *self.design.search):
            if (start := key.partition(".")[0]) not in self.known:
                kind = "algorithm or detector" if "." in key else "config key"
                raise unknown(kind, start, self.known - {"settings"})
        return arms

    def _methods(self, named: list[Arm]) -> Iterator[Arm]:
        plain = {"algo": self.shared.algo}
        if not self.design.algos and any(
            arm.stem == self.shared.algo_name or dict(arm.keys) in ({}, plain) for arm in named
        ):
            return  # An arm stands in the place of the default row.
        asked = self.design.algos or (self.shared.algo,)
        suitable = self._all_but_namesakes(asked, named) if "all" in asked else []
        for algo in dict.fromkeys(
            n for one in asked for n in (suitable if one == "all" else [one])
        ):
            yield Arm(self.given.replace(algo=algo).algo_name, {"algo": algo})

    def _all_but_namesakes(self, asked: tuple[Any, ...], named: list[Arm]) -> list[str]:
        """A user's class or arm keeps its name, though a later method has it too."""
        own = [self.given.replace(algo=algo) for algo in asked if algo != "all"]
        rows = [*(c.algo_name for c in own if "algo" in c.user_code), *(a.stem for a in named)]
        suitable = suitable_methods(self.shared, self.dataset)
        taken = {row.casefold() for row in rows}.intersection(suitable)
        taken -= {*namespaces.RESERVED_NAMES}
        for name in sorted(taken):
            log.warning("Warning: the built-in %s is left out, since a row has its name.", name)
        return [name for name in suitable if name not in taken]

    def _named(self, name: str, keys: Mapping[str, Any]) -> Arm:
        if not name.strip():
            raise UserError("An arm needs a name.")
        return Arm(name, {_config_key(key): value for key, value in flat(keys).items()})

    def _crossed(self, arms: list[Arm], written: str) -> list[Arm]:
        key, values = _config_key(written), self.design.vary[written]
        labels = _labels(key, values)
        takers = [a for a in arms if key in Config.model_fields or _applies(key, self._names_of(a))]
        if not takers and "." not in key:
            raise unknown("config key", key, self.known - {"settings"})
        if not (takers := [arm for arm in takers if not arm.sets(key)]):
            raise UserError(f"--vary {key} would change no row.")
        crossed = []
        for arm in arms:
            variants = [arm.with_varied(key, *pair) for pair in zip(values, labels, strict=True)]
            crossed += variants if arm in takers else [arm]
        return crossed

    def _names_of(self, arm: Arm) -> set[str]:
        """Its namespaces, and the settings in them."""
        config = self._resolved(arm)
        with blaming(arm.name):
            self.task.require_suitable(config, self.dataset)
            algorithm = namespaces.algorithm_class(config)
            owners = self.task.models.setting_owners(config) | {config.algo_name: algorithm}
        names = {RUN, *owners, *namespaces.base_names(algorithm)}
        names.update(*map(namespaces.settings_of, owners.values()))
        self.known |= names
        return names

    def _resolved(self, arm: Arm) -> Config:
        with blaming(arm.name):
            config = Config(**with_values(self.given.given(), arm.keys))
            return resolve(config, self.default)

    def _with_values(self, arm: Arm) -> Arm:
        """A bare setting of the sweep's goes only to the rows that have it."""
        names, config = self._names_of(arm), self._resolved(arm)
        barred = {key for key in SOURCE_KEYS if getattr(config, key) != getattr(self.shared, key)}
        if barred := barred | SHARED_KEYS & {key.removeprefix(f"{RUN}.") for key in arm.keys}:
            raise UserError(
                f"{arm.name} cannot have its own {min(barred)}: a table's rows share their data, "
                "folds and seeds. Give the sweep that value."
            )
        for key in arm.keys:
            if "." in key and (owner := key.partition(".")[0]) not in {
                *names,
                value_types.DESCRIPTIONS,
            }:
                raise UserError(f"{arm.name} sets {key}, but does not use {owner}.")
        from_files = {key for key in flat(config.settings) if "." not in key}
        if stray := from_files - {*names, *self.given.settings, *arm.keys}:
            refusal = unknown(
                "config key", min(stray), {*names, *Config.model_fields} - {"settings"}
            )
            hint = "In a config file, give a setting under its method, as in mldg: {alpha: 1}."
            raise UserError(f"For {arm.name}: {refusal}\n{hint}")
        values = {key: value for key, value in self.given.given().items() if key != "out"}
        settings = self.given.settings.items()
        values["settings"] = {k: v for k, v in settings if isinstance(v, dict) or k in names}
        algo = (
            f"{config.algo_file.absolute()}:{config.algo_name}" if config.algo_file else config.algo
        )
        values = with_values(values, {**arm.keys, "algo": algo})
        applying = (r for r in self.ranges if _applies(r.key, names))
        ranges = [r for r in applying if not arm.sets(r.key)]
        if self.design.trials > 1 and not self.ranges:
            with blaming(arm.name):
                ranges = list(own_ranges(Config(**values), self.dataset, self.default))
        sampling = namespaces.algorithm_class(config).sampling
        return replace(arm, values=values, ranges=tuple(ranges), default_sampling=sampling)


def _applies(key: str, names: set[str]) -> bool:
    return key in Config.model_fields or key.partition(".")[0] in names


def _config_key(key: str) -> str:
    return "preset" if key == "config" else key  # As the flag is called.


def _labels(key: str, values: list[Any]) -> list[str]:
    if not values or any(isinstance(value, Mapping) for value in values):
        raise UserError(f"--vary {key} needs a list of plain values. For sets of keys, use --arm.")
    is_field = (
        key in Config.model_fields and key != value_types.DESCRIPTIONS
    )  # They go by their files.
    texts = [
        value_text(getattr(Config(**{key: value}), key) if is_field else as_wanted(value))
        for value in values
    ]
    if twice := [text for text in texts if texts.count(text) > 1]:
        raise UserError(f"--vary {key} gives {twice[0]} twice. Remove one.")
    short = [Path(text).name or text for text in texts]
    return short if len(set(short)) == len(short) else texts
