"""The `dg-keras` command: it finds the subcommand, prints help, and gives the exit status."""

import atexit
import gc
import io
import logging
import os
import sys
import textwrap
import warnings
from collections.abc import Sequence
from importlib import metadata

from dg_keras import folder_marks
from dg_keras.cli.commands import COMMANDS
from dg_keras.config import trust
from dg_keras.errors import UserError, unknown

_HELP = {"-h", "--help", "-help", "--helpfull", "--helpshort"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, given as the words after `dg-keras`, and return its exit status."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if argv is None:  # The process is ours.
        argv = sys.argv[1:]
        # Spare Python many searches of the million objects that TensorFlow's import makes.
        gc.set_threshold(50_000, 10, 10)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack a name's letters.
    logger, handler = logging.getLogger("dg_keras"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        with warnings.catch_warnings():
            # Pillow warns of large images, but our own limit is the one that counts.
            warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
            return _dispatch(list(argv))
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Stopped.", file=sys.stderr)
        return getattr(interruption, "exit_status", 130)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _dispatch(words: list[str]) -> int:
    if words == ["--version"]:
        print(metadata.version("dg-keras"))
        return 0
    if not words or words[0] in _HELP:
        print("usage: dg-keras COMMAND [flags]    (COMMAND --help lists its flags)\n")
        for name, listed in COMMANDS.items():
            print(f"  {name:9} {listed.description.splitlines()[0]}")
        print("\ndg-keras --version prints the version.")
        return 0
    if words[0] not in COMMANDS:
        raise unknown("command", words[0], COMMANDS)
    command = COMMANDS[words[0]]
    if _HELP.intersection(words):
        print(f"{command.description}\n")
        for name, flag in command.flags.items():
            print(textwrap.fill(f"  --{name}: {flag.help}", 100, subsequent_indent=" " * 6))
        return 0
    # A command that was copied from a page has marks in place of its folders.
    given = command.parse(list(map(folder_marks.found, words[1:])))
    with trust.granted(given.pop("trust_code", False)):
        return command.function(**given) or 0
