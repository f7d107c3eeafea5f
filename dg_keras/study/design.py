"""The design of a sweep: its options, its rows, and the ranges that trials draw from."""

import logging
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from dg_keras.config import namespaces
from dg_keras.config.keys import RUN, Config, merged
from dg_keras.config.methods import METHODS
from dg_keras.config.namespaces import ALGORITHMS
from dg_keras.config.value_types import DESCRIPTIONS, explain
from dg_keras.data.dataset import DomainDataset
from dg_keras.data.io import yaml_files
from dg_keras.data.io.yaml_files import as_wanted
from dg_keras.errors import UserError, unknown
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.detection.catalogue import NAMES as DETECTOR_NAMES
from dg_keras.runs.run_data import SOURCE_KEYS
from dg_keras.study.naming import (
    LENGTH_KEYS,
    bare_key,
    distinct,
    flatten,
    groups_by,
    row_name,
    value_text,
    with_values,
)
from dg_keras.study.plan_file import Selection
from dg_keras.tasks import task_named, text_head
from dg_keras.tasks.task import Task
from dg_keras.training.request import Request

log = logging.getLogger(__name__)
_SHARED_KEYS = {"seed", "out", "dataset", "data_dir", "unseen", "split_scheme", "oracle"}
"""The keys that no row may change: all rows are tested on the same images, with the same seeds."""
_NO_RANGE = "Several trials need a range to draw from: --search 'lr=log(1e-4, 1e-2)'."
_NOT_SEARCHED = {*_SHARED_KEYS, "algo", "preset", "settings", "val_domains", "val_fraction"}
_FLAG_FORMS = {
    "arm": (Mapping, "name={key: value}, as in 'swad={average: swad}'"),
    "vary": (list | tuple | range, "key=[values], as in 'backbone=[resnet18, resnet50]'"),
    "search": (object, "key=range, as in 'lr=log(1e-4, 1e-2)'"),
}
"""The value's type and the form in words, for each flag that takes `key=value`."""
_BOUNDED = re.compile(r"\s*(uniform|log|int|log_int)\s*\(([^,]+),([^,]+)\)\s*")


def _as_methods(value: Any) -> Any:
    if type(value) is str:
        return [name.strip() for name in value.split(",") if name.strip()]
    return [value] if isinstance(value, type | str) else value or ()


class Design(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """A preset's `sweep` section, with the arguments of `dg.sweep` over it."""

    algos: Annotated[tuple[Any, ...], pydantic.BeforeValidator(_as_methods)] = ()
    arm: dict[str, dict[str, Any]] = {}
    vary: dict[str, list[Any]] = {}
    baseline: str | None = None
    seeds: pydantic.PositiveInt = 3
    trials: pydantic.PositiveInt = 1
    selection: Selection = "source_validation"
    search: dict[str, Any] = {}
    """The ranges to draw from. Without any, trials draw from each method's own."""


def read_design(given: Config, asked: Mapping[str, Any], section: dict[str, Any]) -> Design:
    """Lay the arguments that are `asked` over the presets' `sweep` section, and check them."""
    asked = {k: _mapping(k, value) if k in _FLAG_FORMS else value for k, value in asked.items()}
    had_search = bool(section.get("search"))
    # A flag outranks a preset, so a value that is given is neither searched nor varied.
    fixed = {*given.model_fields_set, *flatten(given.settings)}
    for part, rival in (("search", "vary"), ("vary", "search")):
        if isinstance(own := section.get(part), dict):
            taken = fixed.union(asked.get(rival, ()))
            kept = {k: v for k, v in own.items() if taken.isdisjoint({k, bare_key(str(k))})}
            section = section | {part: kept}
    try:
        design = Design(**merged(section, asked))
    except pydantic.ValidationError as error:
        raise UserError(explain(error)) from None
    if "algo" in design.vary:
        if "algos" in asked:
            raise UserError("Give --algos or --vary algo=[...], not both.")
        design.algos = tuple(design.vary.pop("algo"))
    if design.trials > 1 and had_search and not design.search:
        raise UserError(_NO_RANGE)
    if design.trials == 1 and asked.get("search"):
        raise UserError("--search draws the settings of trials: add --trials, such as 8.")
    if design.trials == 1 and design.selection == "oracle":
        raise UserError("--selection oracle chooses among trials: add --trials, such as 8.")
    if barred := _NOT_SEARCHED & design.search.keys():
        raise UserError(f"{min(barred)} cannot be searched: it decides what trials are judged on.")
    if both := design.search.keys() & design.vary.keys():
        raise UserError(f"{min(both)} is both varied and searched. Choose one.")
    return design


def _mapping(flag: str, given: Any) -> dict[str, Any]:
    """Read the value of `--arm`, `--vary` or `--search`: a mapping, or `key=value` texts."""
    kind, form = _FLAG_FORMS[flag]
    found = {}
    if isinstance(given, Mapping):
        found, given = dict(given), []
    for text in [given] if isinstance(given, str) else given:
        key, equals, value = (part.strip() for part in str(text).partition("="))
        if not (key and equals):
            raise UserError(f"--{flag} takes {form}, not {text!r}.")
        if flag == "vary" and not value.startswith("["):
            value = f"[{value}]"
        parsed = yaml_files.parse(value, f"--{flag} {text}")
        if flag == "arm" and found.get(key, parsed) != parsed:
            raise UserError(f"The arm {key} is given twice. Rename one.")
        found[key] = parsed
    for key, value in found.items():
        if not isinstance(value, kind):
            raise UserError(f"--{flag} takes {form}, but {key} is {value!r}.")
    return found


@dataclass(frozen=True)
class Range:
    """The values that a random search may draw for one key."""

    key: str
    kind: str
    values: tuple[Any, ...]
    """The choices, or the two bounds."""

    @classmethod
    def parse(cls, key: str, declared: Any) -> Self:
        if isinstance(declared, list) and declared:
            return cls(key, "choice", tuple(declared))
        try:
            kind, *bounds = _BOUNDED.fullmatch(declared).groups()  # type: ignore[union-attr]
            low, high = map(float, bounds)
        except (AttributeError, TypeError, ValueError):
            raise UserError(
                f"The range of {key} is {declared!r}. Write uniform(a, b), log(a, b), int(a, b), "
                "log_int(a, b), or a list of choices such as [0, 0.5]."
            ) from None
        if not (0 if kind.startswith("log") else -math.inf) < low <= high < math.inf:
            raise UserError(f"The range of {key} needs a ≤ b, and a > 0 for a log: {declared}.")
        if kind.endswith("int") and not (low.is_integer() and high.is_integer()):
            raise UserError(f"The range of {key} needs whole bounds: {declared}.")
        return cls(key, kind, (low, high))

    @classmethod
    def about(cls, key: str, declared: Any, value: Any) -> Self:
        """Parse a method's own range. `around(10)` is from a tenth of `value` to ten times it."""
        if not (found := re.fullmatch(r"around\((\d+\.?\d*)\)", str(declared))):
            return cls.parse(key, declared)
        if not isinstance(value, int | float) or value <= 0:
            return cls(key, "choice", (value,))
        low, high = sorted((value / float(found[1]), value * float(found[1])))
        if isinstance(value, int):
            return cls(key, "log_int", (math.ceil(low), math.floor(high)))
        return cls(key, "log", (low, high))

    def draw(self, seed: int, trial: int) -> Any:
        """Draw a value: the same for every method and fold, whichever other keys are searched."""
        share = np.random.default_rng([seed, trial, zlib.crc32(self.key.encode())]).random()
        if self.kind == "choice":
            return self.values[int(share * len(self.values))]
        is_whole, is_log = self.kind.endswith("int"), self.kind.startswith("log")
        low, high = self.values
        if is_whole:
            high += 1
        value = low * (high / low) ** share if is_log else low + share * (high - low)
        # Rounded, so that machines whose `pow` differs in the last bit still share one plan.
        return math.floor(value) if is_whole else float(f"{value:.4g}")


@dataclass(frozen=True)
class Arm:
    """One row of a sweep, as it is asked for."""

    stem: str
    """The method's name, or the one that the user gave."""
    keys: Mapping[str, Any]
    """The flat keys that it sets over the sweep's config."""
    varied: Mapping[str, str] = field(default_factory=dict)
    """The keys that `--vary` set, each with a label for its value."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """The config of its runs, but for fold, seed and trial."""
    ranges: tuple[Range, ...] = ()
    default_sampling: str | None = None
    has_own_folds: bool = False
    """True for a head that leaves each source out in turn by itself."""

    @property
    def name(self) -> str:
        return row_name(self.stem, self.varied)

    def varying(self, key: str, value: Any, label: str) -> Self:
        return replace(self, keys={**self.keys, key: value}, varied={**self.varied, key: label})

    def sets(self, key: str) -> bool:
        same = set(LENGTH_KEYS) if key in LENGTH_KEYS else {bare_key(key)}
        return not same.isdisjoint(map(bare_key, self.keys))


@contextmanager
def blaming(row: str) -> Iterator[None]:
    """Put a row's name before the message of any `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"For {row}: {error}") from None


class Arms:
    """Works out a sweep's rows, and refuses keys that no row, or the wrong row, would use."""

    def __init__(self, request: Request, design: Design, dataset: DomainDataset) -> None:
        self.given, self.design, self.dataset = request.given, design, dataset
        self.task, self.presets = task_named(dataset.task), request.stored_presets
        self.shared = request.resolved(self.task)
        self.ranges = [Range.parse(key, declared) for key, declared in design.search.items()]
        self.known = {*Config.model_fields, *METHODS, *DETECTOR_NAMES, RUN}
        """The bare keys and the namespaces that some row has."""

    def all(self) -> list[Arm]:
        if not all(name.strip() for name in self.design.arm):
            raise UserError("An arm needs a name.")
        named = [
            Arm(name, {_config_key(key): value for key, value in flatten(keys).items()})
            for name, keys in self.design.arm.items()
        ]
        arms = self._methods(named) + named
        # A setting applies only if its owner does, and a config key may choose that.
        for key in sorted(self.design.vary, key=lambda key: key not in Config.model_fields):
            arms = self._crossed(arms, _config_key(key), self.design.vary[key])
        arms = [self._completed(arm) for arm in arms]
        if self.design.trials > 1 and not self.ranges and not any(arm.ranges for arm in arms):
            raise UserError(_NO_RANGE)
        for same in groups_by(arms, lambda arm: arm.name.casefold()):
            if len(same) > 1:
                raise UserError(f"Two rows are called {same[1].name}. Rename an arm or a class.")
        for key in (*flatten(self.given.settings), *self.design.search):
            if (start := key.partition(".")[0]) not in self.known:
                kind = "algorithm or detector" if "." in key else "config key"
                raise unknown(kind, start, self.known - {"settings"})
        return arms

    def _methods(self, named: list[Arm]) -> list[Arm]:
        """Make a row for each of `--algos`, or the default row if no arm stands in its place."""
        plain = {"algo": self.shared.algo}
        if not self.design.algos and any(
            arm.stem == self.shared.algo_name or arm.keys in ({}, plain) for arm in named
        ):
            return []
        asked = self.design.algos or (self.shared.algo,)
        own = [self.given.replace(algo=algo) for algo in asked if algo != "all"]
        taken = {config.algo_name.casefold() for config in own if "algo" in config.user_code}
        taken |= {arm.stem.casefold() for arm in named}
        suitable = suitable_methods(self.shared, self.dataset) if "all" in asked else []
        for name in sorted(taken.intersection(suitable)):
            log.warning("Warning: the built-in %s is left out, since a row has its name.", name)
            suitable.remove(name)
        algos = distinct(algo for one in asked for algo in (suitable if one == "all" else [one]))
        return [Arm(self.given.replace(algo=algo).algo_name, {"algo": algo}) for algo in algos]

    def _crossed(self, arms: list[Arm], key: str, values: list[Any]) -> list[Arm]:
        """Replace each row that has `key`, and does not set it, with a row for each value."""
        labelled = list(zip(values, _labels(key, values), strict=True))
        takers = [a for a in arms if key in Config.model_fields or _applies(key, self._read(a)[1])]
        if not takers and "." not in key:
            raise unknown("config key", key, self.known - {"settings"})
        takers = [arm for arm in takers if not arm.sets(key)]
        if not takers:
            raise UserError(f"--vary {key} would change no row.")
        crossed = []
        for arm in arms:
            crossed += [arm.varying(key, *each) for each in labelled] if arm in takers else [arm]
        return crossed

    def _read(self, arm: Arm) -> tuple[Config, set[str]]:
        """Resolve a row's config, and list its namespaces and the settings in them."""
        with blaming(arm.name):
            given = Config(**with_values(self.given.given(), arm.keys))
            request = Request.read(given, self.presets).for_marks(self.task, self.dataset)
            config = request.resolved(self.task)
            self.task.require_suitable(config, self.dataset)
            algorithm = namespaces.algorithm_class(config)
            owners = self.task.models.setting_owners(config) | {config.algo_name: algorithm}
        names = {RUN, *owners, *namespaces.base_names(algorithm)}
        names.update(*map(namespaces.parameters_of, owners.values()))
        self.known |= names
        return config, names

    def _completed(self, arm: Arm) -> Arm:
        """Give a row its values and ranges. A bare setting goes only to the rows that have it."""
        config, names = self._read(arm)
        self._require_own_keys(arm, config, names)
        values = {key: value for key, value in self.given.given().items() if key != "out"}
        settings = self.given.settings.items()
        values["settings"] = {k: v for k, v in settings if isinstance(v, dict) or k in names}
        algo = config.algo
        if config.algo_file:
            algo = f"{config.algo_file.absolute()}:{config.algo_name}"
        values = with_values(values, {**arm.keys, "algo": algo})
        ranges = tuple(r for r in self.ranges if _applies(r.key, names) and not arm.sets(r.key))
        if self.design.trials > 1 and not self.ranges:
            with blaming(arm.name):
                ranges = tuple(_own_ranges(Request.read(Config(**values), self.presets), self.task))
        is_head = self.task.caches_backbone(config) or not self.dataset.has_images
        return replace(
            arm,
            values=values,
            ranges=ranges,
            default_sampling=namespaces.algorithm_class(config).sampling,
            has_own_folds=is_head and bool(config.leave_out_sources),
        )

    def _require_own_keys(self, arm: Arm, config: Config, names: set[str]) -> None:
        barred = {key for key in SOURCE_KEYS if getattr(config, key) != getattr(self.shared, key)}
        barred |= _SHARED_KEYS & {key.removeprefix(f"{RUN}.") for key in arm.keys}
        if barred:
            raise UserError(
                f"{arm.name} cannot have its own {min(barred)}: a table's rows share their data, "
                "folds and seeds. Give the sweep that value."
            )
        for key in arm.keys:
            if "." in key and (owner := key.partition(".")[0]) not in {*names, DESCRIPTIONS}:
                raise UserError(f"{arm.name} sets {key}, but does not use {owner}.")
        from_files = {key for key in flatten(config.settings) if "." not in key}
        if stray := from_files - {*names, *self.given.settings, *arm.keys}:
            error = unknown("config key", min(stray), {*names, *Config.model_fields} - {"settings"})
            hint = "In a config file, give a setting under its method, as in mldg: {alpha: 1}."
            raise UserError(f"For {arm.name}: {error}\n{hint}")


def suitable_methods(config: Config, dataset: DomainDataset) -> list[str]:
    """List the built-in methods that can train the network which `config` describes."""
    task, config = task_named(dataset.task), text_head.with_descriptions_in_use(config)
    has_stages = learns_features = True
    if task.caches_backbone(config) or not dataset.has_images:
        # A hidden layer is added for a method that needs one, unless the config rules it out.
        learns_features = bool(config.hidden) or "hidden" not in config.model_fields_set
    elif not task.uses_backbone(config):
        has_stages = task.shows_stages(config) and config.freeze != "all"
    elif config.freeze == "all":
        has_stages, learns_features = False, bool(backbone_spec(config.backbone).tapped_blocks)
    return [
        name
        for name, algorithm in ALGORITHMS.items()
        if all(hasattr(task.models.NETWORK, method) for method in algorithm.needs)
        and (learns_features or not algorithm.shapes_features)
        and (has_stages or "learning_stages" not in algorithm.needs)
        and (config.text_pull == "none" or text_head.suits(algorithm))
    ]


def _own_ranges(request: Request, task: Task) -> Iterator[Range]:
    """Yield the learning rate's range and the method's own, but for the keys that are given."""
    given, config = request.given, request.resolved(task)
    algorithm, name = namespaces.algorithm_class(config), config.algo_name
    owners = task.models.setting_owners(config)
    settings = namespaces.complete_settings(config, algorithm, owners, request.user_layers)[name]
    if "lr" not in given.model_fields_set:
        yield Range.about(f"{RUN}.lr" if "lr" in settings else "lr", "around(5)", config.lr)
    not_inherited = METHODS[config.algo].defaults if config.algo in METHODS else {}
    for key, declared in algorithm.search_ranges:
        bases = [] if key in not_inherited else namespaces.base_names(algorithm)
        aliases = {key, *(f"{owner}.{key}" for owner in (name, *bases))}
        if key in settings and aliases.isdisjoint(flatten(given.settings)):
            yield Range.about(f"{name}.{key}", declared, settings[key])


def _applies(key: str, names: set[str]) -> bool:
    return key in Config.model_fields or key.partition(".")[0] in names


def _config_key(key: str) -> str:
    return "preset" if key == "config" else key  # As the flag is called.


def _labels(key: str, values: list[Any]) -> list[str]:
    """Label the values of a varied key. Files go by their names, if those tell them apart."""
    if not values or any(isinstance(value, Mapping) for value in values):
        raise UserError(f"--vary {key} needs a list of plain values. For sets of keys, use --arm.")
    is_field = key in Config.model_fields and key != DESCRIPTIONS
    texts = [
        value_text(getattr(Config(**{key: value}), key) if is_field else as_wanted(value))
        for value in values
    ]
    if twice := [text for text in texts if texts.count(text) > 1]:
        raise UserError(f"--vary {key} gives {twice[0]} twice. Remove one.")
    short = [Path(text).name or text for text in texts]
    return short if len(set(short)) == len(short) else texts
