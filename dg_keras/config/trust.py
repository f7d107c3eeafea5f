"""Running the code that a stored run names only if this user trained with it, or says so.

Training leaves a record in the user's own data folder, which nobody who sends a run can write to.
It covers the code's paths, the folder that a reader is given, and a detector's checksum.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from dg_keras.config.private_paths import bare
from dg_keras.errors import UserError
from dg_keras.folder_marks import is_marked, records_dir

UNTRUSTED = "untrusted:"
"""The prefix of code that may not run, so that no copy of the config can run it either."""
CODE_KEYS = ("dataset", "algo", "detector", "augment")

_granted = ContextVar("trust_code", default=False)


class UntrustedCode(UserError):
    """A stored run needs Python code that the user has not vouched for."""

    def __init__(self, name: str) -> None:
        name = name.removeprefix(UNTRUSTED)
        shown = bare(name) if is_marked(name) else name
        super().__init__(
            f"The run needs the Python code {shown}, and there is no record "
            "that you trained it on this machine. Such code can do all that you can. Read it, and "
            "if you trust it, add --trust_code (in Python, trust_code=True)."
        )


@contextmanager
def granted(trust_code: bool) -> Iterator[None]:
    """Let the runs that are opened in this block run their code, if `trust_code` is true."""
    token = _granted.set(trust_code is True or _granted.get())
    try:
        yield
    finally:
        _granted.reset(token)


def is_granted() -> bool:
    return _granted.get()


def remember(values: Mapping[str, Any], checksums: Mapping[str, str]) -> None:
    """Note that this user trains with the code that a config's `values` name."""
    if code_in(values):
        record = _record_of(values, checksums)
        with suppress(OSError):  # The run will then ask for --trust_code.
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def is_own(values: Mapping[str, Any], checksums: Mapping[str, str]) -> bool:
    """Tell whether a config names no code, or just what this user has trained with."""
    return not code_in(values) or _record_of(values, checksums).exists()


def code_in(value: Any) -> list[str]:
    """List every text in a value that may name code, however deep it lies."""
    if isinstance(value, Mapping):
        return code_in(list(value.values()))
    if isinstance(value, list | tuple | set):
        return [name for part in value for name in code_in(part)]
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return [text] if ".py:" in text else []


def with_mark(values: Mapping[str, Any], mark: str) -> dict[str, Any]:
    """Give the keys of a config that name code, each name with `UNTRUSTED` or with no mark."""

    def renamed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(renamed, value))
        return mark + value.removeprefix(UNTRUSTED) if code_in(value) else value

    return {key: renamed(values[key]) for key in CODE_KEYS if code_in(values[key])}


def _record_of(values: Mapping[str, Any], checksums: Mapping[str, str]) -> Path:
    facts = [sorted(code_in(values)), values.get("data_dir"), checksums.get("detector")]
    digest = hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()
    return records_dir() / "trained" / digest
