"""The settings of the algorithm and the detector: each has a namespace, under its name."""

import ast
import inspect
import textwrap
import typing
from collections.abc import Callable, Mapping
from typing import Any

import pydantic

from dg_keras.algorithms import ALGORITHMS, Algorithm
from dg_keras.config import user_code
from dg_keras.config.keys import ALGORITHM_NAMES, RUN, Config
from dg_keras.config.value_types import explain
from dg_keras.data.io.yaml_files import as_wanted
from dg_keras.errors import UserError, unknown
from dg_keras.networks.detection.catalogue import DETECTORS
from dg_keras.networks.detection.faster_rcnn import FasterRCNN
from dg_keras.networks.detection.fcos import FCOS
from dg_keras.networks.network import Network
from dg_keras.training.request import Request

RESERVED_NAMES = ALGORITHM_NAMES[: ALGORITHM_NAMES.index("mmd")]
"""The first release's methods. Any other's name may be that of a user's class or arm too."""
_BUILT_IN_NAMES = {
    *RESERVED_NAMES,
    *DETECTORS,
    *(ALGORITHMS[name].__name__.casefold() for name in RESERVED_NAMES),
}
_OURS = "dg_keras."
_SUPPLIED = {
    "self",
    "network",
    "num_domains",
    "backbone",
    "num_classes",
    "seed",
    "l2",
    "clip_norm",
    "feature_layer",
}


def algorithm_class(config: Config) -> type[Algorithm]:
    """A built-in algorithm, or the class in a user's `file.py:Class`, which runs that file."""
    if config.algo in ALGORITHMS:
        return ALGORITHMS[config.algo]
    if not user_code.is_users(config.algo):
        raise unknown("algorithm", config.algo, [*ALGORITHMS, "FILE.py:Class"])
    kind = "subclass of dg_keras.Algorithm"
    return user_code.load(config.algo, kind, user_code.subclass_of(Algorithm))


def complete_settings(
    config: Config,
    algorithm: type[Algorithm],
    others: Mapping[str, Callable[..., Any]],
    request: Request,
) -> dict[str, Any]:
    """Check every setting, file the bare ones under their owner, and add the defaults."""
    owners: dict[str, Callable[..., Any]] = {config.algo_name: algorithm, **others}
    if len(owners) == len(others):
        raise UserError(f"The algorithm and the detector are both called {config.algo_name}.")
    parameters = {name: _parameters(owner) for name, owner in owners.items()}
    sections = {key: dict(part) for key, part in config.settings.items() if isinstance(part, dict)}
    for name in sections.keys() - {*ALGORITHMS, *DETECTORS, *owners}:
        # Any other class's name may be that of another run's own algorithm.
        if not name[:1].isupper() or name.casefold() in _BUILT_IN_NAMES:
            raise unknown("algorithm or detector", name, {*ALGORITHMS, *DETECTORS, *owners})
        if name.casefold() == config.algo and any(part.section(name) for part in request.written):
            raise UserError(f"{config.algo} takes settings under {config.algo}, not {name}.")
    for name, owner in owners.items():
        # A variant with no first-order form does not take over a preset's choice of it.
        barred = set() if getattr(owner, "has_first_order", True) else {"first_order"}
        taken = parameters[name].keys() - barred
        for base in base_names(owner):
            inherited = {key: v for key, v in sections.get(base, {}).items() if key in taken}
            sections[name] = inherited | sections.get(name, {})
    for key in config.settings.keys() - sections.keys():
        takers = [name for name in owners if key in parameters[name]]
        if not takers:
            known = {*Config.model_fields, *(key for own in parameters.values() for key in own)}
            raise unknown("config key", key, known - {"settings"})
        _require_one_owner(key, takers)
        sections.setdefault(takers[0], {})[key] = config.settings[key]
    for name in sections.keys() & ALGORITHMS.keys() - owners.keys():
        _checked(name, sections[name], _parameters(ALGORITHMS[name]))
    for name, own in parameters.items():
        for key in sorted(request.bare_keys(name) & own.keys()):
            _require_one_owner(key, [RUN, name])
        given = _checked(name, sections.get(name, {}), own)
        if name in others and config.detector_weights:
            sections[name] = given  # The file holds the rest.
            continue
        # A function cannot be stored, so its class keeps it. `empty` is callable too.
        defaults = {key: p.default for key, p in own.items() if not callable(p.default)}
        if name in others and inspect.isclass(owner := owners[name]):
            # A parent's default, if passed, would defeat a subclass's `kwargs.setdefault`.
            named = inspect.signature(owner.__init__).parameters
            defaults = {key: value for key, value in defaults.items() if key in named}
        sections[name] = pydantic.TypeAdapter(dict).dump_python(defaults | given, mode="json")
        if absent := sorted(
            key for key in own.keys() - given if own[key].default is own[key].empty
        ):
            raise UserError(f"{name} needs a value for {absent[0]}: --set {absent[0]}=VALUE.")
    return sections


def _require_one_owner(key: str, owners: list[str]) -> None:
    if len(owners) > 1:
        spellings = " or ".join(f"{owner}.{key}" for owner in owners)
        raise UserError(f"{key} has more than one owner here. Write {spellings}.")


def base_names(owner: Callable[..., Any]) -> list[str]:
    """The built-ins that it derives from, nearest first. It takes their settings."""
    names: dict[Any, str] = {base: name for name, base in ALGORITHMS.items()}
    names |= {FCOS: "fcos", FasterRCNN: "faster_rcnn"}
    return [names[base] for base in getattr(owner, "__mro__", ())[1:] if base in names]


def takes_backbone(owner: Callable[..., Any]) -> bool:
    return "backbone" in _arguments(owner)


def settings_of(owner: Callable[..., Any]) -> list[str]:
    return list(_parameters(owner))


def _parameters(owner: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {name: p for name, p in _arguments(owner).items() if name not in _SUPPLIED}


def _arguments(owner: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """With those that a subclass passes on to one of ours through `**kwargs`."""
    functions: list[Any] = [owner]
    if inspect.isclass(owner):
        # A built-in detector has its settings in its own signature.
        ours = [at for at, base in enumerate(owner.__mro__) if base.__module__.startswith(_OURS)]
        bases = owner.__mro__[: (ours[-1] if issubclass(owner, Algorithm) else ours[0]) + 1]
        functions = [b.__init__ for b in bases if issubclass(b, Algorithm | Network)]
    found: dict[str, inspect.Parameter] = {}
    fixed: set[str] = set()
    for function in functions:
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


def _passed_by_name(constructor: Callable[..., Any]) -> set[str]:
    """Such as `depth` in `super().__init__(depth=1, **kwargs)`, which `kwargs` must then lack."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(constructor)))
    except (OSError, SyntaxError):  # Typed at a prompt, it has no source.
        return set()
    nodes = list(ast.walk(tree))
    calls = [
        n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).endswith("__init__")
    ]
    keywords = [{keyword.arg for keyword in call.keywords} for call in calls]
    popped = {node.value for node in nodes if isinstance(node, ast.Constant)}
    return {name for names in keywords if None in names for name in names if name} - popped


def _checked(
    owner: str, given: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]
) -> dict[str, Any]:
    checked = {}
    for key, value in given.items():
        if key not in parameters:
            raise unknown(f"setting of {owner}:", str(key), parameters)
        finite = pydantic.ConfigDict(allow_inf_nan=False)
        adapter = pydantic.TypeAdapter(parameters[key].annotation, config=finite)
        try:
            checked[key] = adapter.validate_python(as_wanted(value, parameters[key].annotation))
        except pydantic.ValidationError as error:
            raise UserError(explain(error, f"{owner}.{key}")) from None
    return checked
