"""The `dg-keras` command. Each subcommand is a module with `define` and `run`."""

import atexit
import gc
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from types import ModuleType

from absl import flags as absl_flags

from dg_keras.cli import repeats
from dg_keras.config import trust
from dg_keras.errors import UserError, unknown

COMMANDS = (
    "train",
    "evaluate",
    "assess",
    "adapt",
    "predict",
    "export",
    "check",
    "sweep",
    "report",
    "combine",
    "convert",
    "cache",
)
_OPEN_NO_RUN = ("check", "convert", "cache")
_HELP = {"-h", "--help", "-help", "--helpfull", "--helpshort"}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if argv is None:  # The process is ours.
        _collect_garbage_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack a name's letters.
    logger, handler = logging.getLogger("dg_keras"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        with warnings.catch_warnings():
            # Pillow's warning of large images; `images.MAX_PIXELS` is the limit that counts.
            warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
            return _dispatch(arguments)
    except (UserError, absl_flags.Error, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Stopped.", file=sys.stderr)
        return getattr(interruption, "exit_status", 130)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _collect_garbage_seldom() -> None:
    """Importing TensorFlow and tracing make a million objects, which Python would search often."""
    gc.set_threshold(50_000, 10, 10)
    atexit.register(gc.freeze)


def _dispatch(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        print(metadata.version("dg-keras"))
        return 0
    if not arguments or arguments[0] in _HELP:
        print("usage: dg-keras COMMAND [flags]    (COMMAND --help lists its flags)\n")
        for name in COMMANDS:
            print(f"  {name:9} {str(module_of(name).__doc__).splitlines()[0]}")
        print("\ndg-keras --version prints the version.")
        return 0
    if arguments[0] not in COMMANDS:
        raise unknown("command", arguments[0], COMMANDS)
    command, flags = module_of(arguments[0]), flags_of(arguments[0])
    if _HELP.intersection(arguments):
        print(f"{str(command.__doc__).strip()}\n")
        for name in flags:
            print(absl_flags.text_wrap(f"--{name}: {flags[name].help}", 100, "      ", "  "))
        return 0
    try:
        rest = flags(arguments)[1:]
    except absl_flags.UnrecognizedFlagError as error:
        raise unknown("flag", f"--{error.flagname}", (f"--{name}" for name in flags)) from None
    repeats.warn_of_disagreement(flags)
    with trust.granted("trust_code" in flags and flags.trust_code):
        return command.run(flags, rest)


def flags_of(command: str) -> absl_flags.FlagValues:
    flags = absl_flags.FlagValues()
    module_of(command).define(flags)
    if command not in _OPEN_NO_RUN:
        text = "Run the Python files that a run names, though you did not train it on this machine."
        absl_flags.DEFINE_bool("trust_code", False, text, flag_values=flags)
    repeats.allow(flags)
    return flags


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{command}")
