"""Reading the public interface as a user meets it."""

import contextlib
import inspect
import io
import re

from dg_keras.cli import main


def help_by_flag(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([command, "--help"]) == 0
    _, *parts = re.split(r"^  --(\w+):", printed.getvalue(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def parameters_of(owner):
    """Each as `name` or `name=default`, in order, by how a caller may pass it."""
    found = {"positional": [], "keyword": []}
    for p in inspect.signature(owner).parameters.values():
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            text = p.name if p.default is p.empty else f"{p.name}={p.default!r}"
            found["keyword" if p.kind is p.KEYWORD_ONLY else "positional"].append(text)
    return found
