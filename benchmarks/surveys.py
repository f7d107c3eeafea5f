"""What a kill costs `predict`, and how its memory and `assess`'s grow with the photos.

    python -m benchmarks.surveys kill RUN IMAGES     # killed at 80%, against a whole run
    python -m benchmarks.surveys memory RUN [COUNT ...]   # by default 1,000 and 100,000 photos

Every command is a process of its own, with an empty cache but for the pretrained weights. Times are
the processor's, user and system, so other work on the machine hardly changes them.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

PROGRAM = (sys.executable, "-c", "import sys, dg_keras.cli as cli; sys.exit(cli.main())")
KILLED_AT = 0.8
COMMANDS = {"First": "predict", "Repeated": "predict", "Then assess": "assess"}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def stored_bytes(work: Path) -> int:
    return sum(path.stat().st_size for path in work.glob("cache/answers/*/*.chunk"))


def cost_of(
    run: str,
    images: Path,
    work: Path,
    is_due: Callable[[], bool] | None = None,
    verb: str = "predict",
) -> Cost:
    """Run the command with its cache and its rows in `work`, and kill it when that `is_due`."""
    out = work / ("found.csv" if verb == "predict" else "site")
    flags = f"--run={run}", f"--images={images}", f"--out={out}"
    variables = os.environ | {"DG_KERAS_CACHE": str(work / "cache")}
    process = subprocess.Popen([*PROGRAM, verb, *flags], env=variables)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if is_due and is_due():
            os.kill(process.pid, 9)
        time.sleep(0.05)
    _, process.returncode, usage = ended
    if process.returncode != (9 if is_due else 0):
        sys.exit(f"{verb} failed, or ended before it could be killed.")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def kill(root: Path, run: str, images: str) -> None:
    whole, killed = root / "whole", root / "killed"
    straight = cost_of(run, Path(images), whole)
    due = KILLED_AT * stored_bytes(whole)
    cost_of(run, Path(images), killed, lambda: stored_bytes(killed) >= due)
    share = stored_bytes(killed) / stored_bytes(whole)
    rest, again = (cost_of(run, Path(images), killed) for _ in range(2))
    for rows in whole.glob("*.csv"):
        assert rows.read_bytes() == (killed / rows.name).read_bytes(), f"{rows.name} differs."
    print(f"A whole run: {straight.seconds:.1f} s, {stored_bytes(whole):,} bytes of answers")
    print(f"After a kill at {share:.0%}: {rest.seconds / straight.seconds:.2f} of that")
    print(f"With everything stored: {again.seconds / straight.seconds:.3f} of that")


def memory(root: Path, run: str, *counts: str) -> None:
    random, made, costs = np.random.default_rng(0), 0, {}
    for count in sorted(map(int, counts or (1000, 100_000))):
        for number in range(made, count):
            path = root / f"photos/plot_{number // 1000:04}/IMG_{number:07}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(path)
        time.sleep(2)  # A file that is newer is not remembered.
        made = count
        costs[count] = [
            cost_of(run, root / "photos", root / str(count), verb=v) for v in COMMANDS.values()
        ]
    (few, small), *_, (many, large) = costs.items()
    for title, one, other in zip(COMMANDS, small, large, strict=True):
        each = 1000 * np.subtract(other, one) / (many - few)
        print(
            f"{title}: {one.megabytes:,.0f} MB for {few:,} photos, and "
            f"{other.megabytes / one.megabytes:.2f} times that for {many:,}. Each further photo "
            f"takes {1000 * each[1]:,.0f} bytes and {each[0]:.2f} ms."
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"kill": kill, "memory": memory}[sys.argv[1]](Path(folder), *sys.argv[2:])
