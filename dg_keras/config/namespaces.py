"""The settings of a run's method and detector, which are the arguments of their constructors.

An *owner* is that method or detector. Its settings stand under its name, as in `mldg.alpha`.
"""

import ast
import inspect
import logging
import textwrap
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pydantic

from dg_keras import algorithms
from dg_keras.algorithms import Algorithm
from dg_keras.config import user_code
from dg_keras.config.keys import RUN, Config
from dg_keras.config.methods import METHODS
from dg_keras.config.value_types import explain
from dg_keras.data.io.yaml_files import as_wanted
from dg_keras.errors import UserError, unknown
from dg_keras.networks.detection.catalogue import NAMES as DETECTOR_NAMES
from dg_keras.networks.detection.faster_rcnn import FasterRCNN
from dg_keras.networks.detection.fcos import FCOS
from dg_keras.networks.network import Network

log = logging.getLogger(__name__)
Owner = Callable[..., Any]  # A method's class, or the class or function that makes a detector.
Parameters = dict[str, inspect.Parameter]

ALGORITHMS: dict[str, type[Algorithm]] = {
    name: getattr(algorithms, method.class_name) for name, method in METHODS.items()
}
_BASES = {FCOS: "fcos", FasterRCNN: "faster_rcnn"} | {c: name for name, c in ALGORITHMS.items()}
_EMPTY = inspect.Parameter.empty
_SUPPLIED = {
    "self", "network", "num_domains", "backbone", "num_classes",
    "seed", "l2", "clip_norm", "feature_layer", "side_on_canvas",
}  # fmt: skip
"""The arguments that a run fills in itself."""


def algorithm_class(config: Config) -> type[Algorithm]:
    """Return the class that `algo` names. For `FILE.py:Class`, this runs the file."""
    if config.algo in ALGORITHMS:
        return ALGORITHMS[config.algo]
    if not user_code.is_users(config.algo):
        raise unknown("algorithm", config.algo, [*METHODS, "FILE.py:Class"])
    kind = "subclass of dg_keras.Algorithm"
    return user_code.load(config.algo, kind, user_code.subclass_of(Algorithm))


def complete_settings(
    config: Config,
    algorithm: type[Algorithm],
    detectors: Mapping[str, Owner],
    written: Sequence[Config],
) -> dict[str, Any]:
    """Check every setting, file the bare ones under their owner, and add the defaults.

    Args:
        config: the run's config, with its presets beneath it.
        algorithm: the class that it names.
        detectors: its detector by name, if it has one.
        written: the layers of the config that the user wrote.
    """
    if config.algo_name in detectors:
        raise UserError(f"The algorithm and the detector are both called {config.algo_name}.")
    owners: dict[str, Owner] = {config.algo_name: algorithm, **detectors}
    parameters = {name: parameters_of(owner) for name, owner in owners.items()}
    sections = {key: part for key, part in config.settings.items() if isinstance(part, dict)}
    bare = {key: value for key, value in config.settings.items() if key not in sections}
    _require_known_sections(sections, owners, written)
    _require_one_owner_each(bare, parameters, written)
    for name in sections.keys() & METHODS.keys() - owners.keys():
        _checked(name, sections[name], parameters_of(ALGORITHMS[name]))

    completed = {}
    for name, owner in owners.items():
        own = parameters[name]
        given = _with_inherited(name, owner, own, config)
        given |= {key: value for key, value in bare.items() if key in own}
        completed[name] = _checked(name, given, own)
        if name not in detectors or not config.detector_weights:  # A file holds the rest.
            completed[name] = _with_defaults(name, owner, own, completed[name])
    _note_uninherited(config, written)
    return sections | completed


def base_names(owner: Owner) -> list[str]:
    """Name the built-ins that a class derives from and takes settings from, nearest first."""
    return [_BASES[base] for base in getattr(owner, "__mro__", ())[1:] if base in _BASES]


def takes_backbone(owner: Owner) -> bool:
    return "backbone" in _arguments(owner)


def _require_known_sections(
    names: Collection[str], owners: Mapping[str, Owner], written: Sequence[Config]
) -> None:
    """Refuse a section of no owner's. A class's name may be that of another run's own method."""
    known = {*METHODS, *DETECTOR_NAMES, *owners}
    meant = {}
    for name, owner in owners.items():
        for namespace in (name, *base_names(owner)):
            meant[namespace.casefold()] = namespace
            if namespace in METHODS:
                meant[METHODS[namespace].class_name.casefold()] = namespace
    for name in sorted(set(names) - known):
        if not name[:1].isupper():
            raise unknown("algorithm or detector", name, known)
        right = meant.get(name.casefold())
        if right and any(layer.section(name) for layer in written):
            raise UserError(f"{right} takes settings under {right}, not {name}.")


def _require_one_owner_each(
    bare: Collection[str], parameters: Mapping[str, Parameters], written: Sequence[Config]
) -> None:
    """Refuse a key without a namespace that nothing takes, or that two things take."""
    for key in bare:
        owners = [name for name, own in parameters.items() if key in own]
        if not owners:
            known = set(Config.model_fields).union(*parameters.values())
            raise unknown("config key", key, known - {"settings"})
        if len(owners) > 1:
            raise _ambiguous(key, owners)
    for layer in written:
        for name, own in parameters.items():
            for key in sorted(layer.model_fields_set & own.keys()):
                if key not in layer.section(RUN) and key not in layer.section(name):
                    raise _ambiguous(key, [RUN, name])


def _ambiguous(key: str, owners: Sequence[str]) -> UserError:
    forms = " or ".join(f"{owner}.{key}" for owner in owners)
    return UserError(f"{key} is ambiguous here. Write {forms}.")


def _with_inherited(name: str, owner: Owner, own: Parameters, config: Config) -> dict[str, Any]:
    """Put an owner's section over its defaults in `METHODS`, and both over those of its bases."""
    found: dict[str, Any] = {}
    for base in reversed(base_names(owner)):
        if base in METHODS:
            usual = parameters_of(ALGORITHMS[base])
            for key, value in METHODS[base].defaults.items():
                if key in own:  # A default that a subclass declares is its own too.
                    declared = own[key].default
                    found[key] = value if declared in (usual[key].default, _EMPTY) else declared
        found |= {key: value for key, value in config.section(base).items() if key in own}
    if not getattr(owner, "has_first_order", True):
        found.pop("first_order", None)  # A preset chose that for MLDG.
    if name == config.algo and name in METHODS:
        found |= METHODS[name].defaults
    return found | config.section(name)


def _note_uninherited(config: Config, written: Sequence[Config]) -> None:
    """Say so if the user gave the method's base a setting that the method does not inherit."""
    if config.algo not in METHODS:
        return
    for base in base_names(ALGORITHMS[config.algo]):
        for key in METHODS[config.algo].defaults:
            if any(key in layer.section(base) for layer in written):
                log.info("%s.%s does not reach %s, which has its own.", base, key, config.algo)


def _with_defaults(
    name: str, owner: Owner, own: Parameters, given: dict[str, Any]
) -> dict[str, Any]:
    """Add the constructor's defaults, in the form in which a run stores them."""
    for key in sorted(own.keys() - given):
        if own[key].default is _EMPTY:
            raise UserError(f"{name} needs a value for {key}: --set {key}=VALUE.")
    # A function cannot be stored, so its class keeps it. `empty` is callable too.
    defaults = {key: p.default for key, p in own.items() if not callable(p.default)}
    if inspect.isclass(owner) and issubclass(owner, Network):
        # A parent's default, if passed, would defeat a subclass's `kwargs.setdefault`.
        named = inspect.signature(owner.__init__).parameters
        defaults = {key: value for key, value in defaults.items() if key in named}
    return pydantic.TypeAdapter(dict).dump_python(defaults | given, mode="json")


def _checked(owner: str, given: Mapping[str, Any], parameters: Parameters) -> dict[str, Any]:
    """Convert each setting to the type of its parameter."""
    checked, finite = {}, pydantic.ConfigDict(allow_inf_nan=False)
    for key, value in given.items():
        if key not in parameters:
            raise unknown(f"setting of {owner}:", str(key), parameters)
        kind, default = parameters[key].annotation, parameters[key].default
        adapter = pydantic.TypeAdapter(kind, config=finite)
        try:
            checked[key] = adapter.validate_python(as_wanted(value, kind))
        except pydantic.ValidationError as error:
            if value != default:  # A run stores the default of `size: int = None` too.
                raise UserError(explain(error, f"{owner}.{key}")) from None
            checked[key] = default
    return checked


def parameters_of(owner: Owner) -> Parameters:
    return {name: p for name, p in _arguments(owner).items() if name not in _SUPPLIED}


def _arguments(owner: Owner) -> Parameters:
    """Find a constructor's arguments, with those that `**kwargs` passes on to one of ours."""
    found: Parameters = {}
    fixed: set[str] = set()
    for function in _constructors(owner):
        hints = typing.get_type_hints(function)
        parameters = inspect.signature(function).parameters
        for name, p in parameters.items():
            if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and name not in fixed:
                # YAML reads 1e-3 as text, so a number without an annotation needs a type too.
                guess = int | float if type(p.default) in (int, float) else Any
                found.setdefault(name, p.replace(annotation=hints.get(name, guess)))
        if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
            break
        fixed |= _passed_by_name(function)
    return found


def _constructors(owner: Owner) -> list[Owner]:
    """List an owner's constructor, and then those of its bases that may declare settings."""
    if not inspect.isclass(owner):
        return [owner]
    found = []
    for base in owner.__mro__:
        if issubclass(base, Algorithm | Network):
            found.append(base.__init__)
        if issubclass(base, Network) and base.__module__.startswith("dg_keras."):
            break  # A built-in detector has all its settings in its own signature.
    return found


def _passed_by_name(constructor: Owner) -> set[str]:
    """Find what a constructor fixes, as `depth` in `super().__init__(depth=1, **kwargs)`."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(constructor)))
    except (OSError, SyntaxError):  # Typed at a prompt, it has no source.
        return set()
    passed: set[str] = set()
    popped = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):  # As in `depth=kwargs.pop("depth", 1)`.
            popped.add(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("__init__"):
            names = [keyword.arg for keyword in node.keywords]
            if None in names:  # That is `**kwargs`.
                passed.update(filter(None, names))
    return passed - popped
