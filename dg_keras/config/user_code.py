"""A user's own classes and functions: loading them from `FILE.py:name`, and their checksums.

Stored runs hold these checksums, so whatever changes one stops such a run from resuming.
"""

import dataclasses
import dis
import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np

from dg_keras import folder_marks
from dg_keras.config import private_paths
from dg_keras.config.trust import UNTRUSTED, UntrustedCode
from dg_keras.errors import UserError, unknown
from dg_keras.files import sha256_of

IN_PYTHON = "python:"
_LIBRARIES = ("dg_keras", "keras", "tensorflow", "numpy", "builtins")
_first_contents: dict[int, tuple[Any, tuple[Any, ...]]] = {}
"""Each container's contents when first met, since a method may log into it as it trains."""


class PythonObject(str):
    """A Python object that stands where a config has a name.

    Only the name, `python:NAME`, is ever stored.
    """

    value: Any


def python_object(value: Any, name: str) -> PythonObject:
    text = PythonObject(IN_PYTHON + name)
    text.value = value
    return text


def value_of(text: str) -> Any:
    """Return the object that `text` holds, or else the text. Refuse one that cannot be used."""
    if isinstance(text, PythonObject):
        return text.value
    if text.startswith(UNTRUSTED):
        raise UntrustedCode(text)
    if folder_marks.is_marked(text):
        raise UserError(
            f"The run names {private_paths.bare(text)} in a folder that is not on this machine. "
            "Where a command takes --dataset, give it your copy."
        )
    if text.startswith(IN_PYTHON):
        raise UserError(
            f"{name_in(text)} was given to the run as a Python object, which a run cannot store. "
            "Pass it again from Python."
        )
    return text


def is_users(text: str) -> bool:
    """Tell `FILE.py:name` and `python:name` from a built-in name."""
    return ":" in text


def name_in(text: str) -> str:
    return text.rpartition(":")[2]


def file_in(text: str) -> Path | None:
    if not is_users(text) or text.startswith(IN_PYTHON):
        return None
    return Path(text.rpartition(":")[0]).expanduser()


def load(text: str, kind: str, fits: Callable[[Any], bool]) -> Any:
    """Load a user's class or function by running its file. A mistake there keeps its traceback."""
    found = value_of(text)
    file = file_in(text)
    if file is None:
        if not fits(found):
            raise UserError(f"{name_in(text)} is not a {kind}.")
        return found
    if not text.rpartition(":")[0].endswith(".py"):
        raise UserError(f"Name a {kind} as FILE.py:NAME, not as {text}.")
    choices = {name: value for name, value in _run_file(file).items() if fits(value)}
    if name_in(text) not in choices:
        raise unknown(f"{kind} in {file}:", name_in(text), choices)
    return choices[name_in(text)]


def _run_file(file: Path) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(f"dg_keras_user_{file.stem}", file)
    if not file.is_file() or spec is None:
        raise UserError(f"No such Python file: {file}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From the source itself: cached bytecode misses an edit made within a second.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return vars(module)


def subclass_of(base: type) -> Callable[[Any], bool]:
    return lambda value: inspect.isclass(value) and issubclass(value, base) and value is not base


def joint_checksum(texts: Sequence[str]) -> str:
    checksums = [checksum(text) for text in texts]
    if len(checksums) == 1:
        return checksums[0]
    return hashlib.sha256("".join(checksums).encode()).hexdigest()


def checksum(text: str) -> str:
    """Hash the file, or an object's compiled code, since a notebook's classes have no file."""
    file = file_in(text)
    if file and file.is_file():
        return sha256_of(file)
    return hashlib.sha256(ascii(list(_essence(value_of(text), set()))).encode()).hexdigest()


def _essence(thing: Any, seen: set[int]) -> Iterator[Any]:
    """Yield an object's code and plain values, and those of the user's that it refers to."""
    if isinstance(thing, str | bytes | int | float | np.generic | Enum | None):
        yield thing
    elif isinstance(thing, tuple):
        for part in thing:
            yield from _essence(part, seen)
    elif isinstance(thing, frozenset):
        yield sorted(ascii(list(_essence(part, set()))) for part in thing)
    elif isinstance(thing, CodeType):
        yield from _essence((thing.co_code, thing.co_names, thing.co_consts), seen)
    elif id(thing) not in seen:
        seen.add(id(thing))
        yield from _essence(_parts(thing), seen)


def _parts(thing: Any) -> tuple[Any, ...]:
    """Return what an object is made of. A library's class or function counts by its name."""
    if isinstance(thing, list | dict | set | np.ndarray | SimpleNamespace) or (
        dataclasses.is_dataclass(thing) and not inspect.isclass(thing)
    ):
        return _first_contents.setdefault(id(thing), (thing, _contents(thing)))[1]
    if isinstance(thing, property | functools.cached_property):
        return (thing.fget if isinstance(thing, property) else thing.func,)
    if isinstance(thing, functools.partial | functools.partialmethod):
        return thing.func, thing.args, *thing.keywords.items()
    if inspect.isclass(thing):
        if str(thing.__module__).partition(".")[0] in _LIBRARIES:
            return (thing.__name__,)
        own = (pair for pair in vars(thing).items() if callable(pair[1]) or pair[0][:2] != "__")
        return *thing.__bases__, *own
    if inspect.ismethod(thing):
        return thing.__func__, thing.__self__
    if inspect.ismodule(thing):
        return ()
    if wrapped := getattr(thing, "__wrapped__", None):  # By `tf.function` or `staticmethod`, say.
        return (wrapped,)
    if not inspect.isfunction(thing):
        return ()
    if str(thing.__module__).partition(".")[0] in _LIBRARIES:
        return (thing.__name__,)
    used = [thing.__globals__.get(name) for name in sorted(_globals_of(thing.__code__))]
    for cell in thing.__closure__ or ():
        with suppress(ValueError):  # Its variable has no value yet.
            used.append(cell.cell_contents)
    home = thing.__module__
    near = [v for v in used if not callable(v) or getattr(v, "__module__", home) == home]
    return thing.__code__, thing.__defaults__, *(thing.__kwdefaults__ or {}).items(), *near


def _contents(thing: Any) -> tuple[Any, ...]:
    if isinstance(thing, np.ndarray):
        digest = None if thing.dtype.hasobject else hashlib.sha256(thing.tobytes()).digest()
        return thing.shape, digest
    if isinstance(thing, list):
        return tuple(thing)
    if isinstance(thing, set):
        return (frozenset(thing),)
    fields = thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})
    return tuple(fields.items())


def _globals_of(code: CodeType) -> set[str]:
    """Find the globals that code and its lambdas read. `co_names` would add attributes too."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_of(part) for part in code.co_consts if isinstance(part, CodeType)))
