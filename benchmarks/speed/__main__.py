"""Time dg_keras beside the fastest of its peers on the same work. docs/results.md has the figures.

    python -m benchmarks.speed PEER_PYTHON [WORK ...]

Each side is a process with both cores. After two units of work to warm up they take turns, and the
one that waits is stopped. Our training is the `train` command itself, with its input pipeline and
logging. The peer first holds a short heat among eager PyTorch, `torch.compile` and ONNX Runtime,
and the winner takes the turns. For `command` and `authors`, random numbers stand in for PACS's
cached features, since a step's time does not depend on them.

It needs Linux, and pacs, peopleart, wheat_sample and globalwheat_v1.1 in $DG_KERAS_DATA.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.speed import agreement, command, sizes
from benchmarks.speed.turns import Side
from benchmarks.speed.works import WORKS, Work

COLUMNS = (
    *("Work", "Fastest peer (the others' times, over its own)", "ms, ours / peer"),
    *("Speed-up (quartiles)", "Target", "Our peak GB", "Difference"),
)
COMMAND = Work(
    "The README's PACS command, features cached", "run", 1, "", "", "", target=2, turns=2
)
WORKERS = Work("Two workers of one core, `predict`", "image", 1, "", "", "", target=1.8)
TOLERANCE, ROUNDED_SCORE_TOLERANCE = 5e-3, 2e-2


def training(flags: str, precision: str, folder: Path, name: str) -> Side:
    given = [flag.replace("DATA", str(sizes.data(""))) for flag in flags.split()]
    train = [sys.executable, "train.py", f"--out={folder / name}", f"--set=precision={precision}"]
    return Side([*train, *given], folder / name / "history.jsonl", folder / f"{name}.log")


def start(name: str, work: Work, peer_python: str, folder: Path) -> Side:
    flags = work.flags if name == "ours" else work.peer
    if flags.startswith("--"):
        return training(flags, work.precision, folder, name)
    kind, argument = work.peer.split()
    program = {
        "ours": [sys.executable, "-m", "benchmarks.speed.ours", kind],
        "peer": [peer_python, "-m", f"benchmarks.peers.{kind}"],
    }[name]
    files = (folder / f"{name}.{suffix}" for suffix in ("ticks", "log"))
    precision = work.our_precision if name == "ours" else ""
    return Side([*program, argument, precision or work.precision, folder], *files)


def measure(work: Work, turns: int, peer_python: str, folder: Path) -> str:
    sides = []
    try:
        for name in ("peer", "ours"):  # The peer leaves the weights for us.
            sides.append(start(name, work, peer_python, folder))
            sides[-1].warm_up()
        for side in sides * turns:
            side.take_turn()
    finally:
        memory = [side.finish() for side in sides]
    seconds = [side.seconds for side in sides]
    if work.peer.startswith("--"):
        return row(work, "Our own `erm`", *seconds, memory[1])
    peer = named.read_text() if (named := folder / "peer.txt").exists() else "PyTorch"
    if "failed" in peer:
        print((folder / "peer.log").read_text()[-3000:], file=sys.stderr)
    gap = agreement.difference(*work.peer.split(), folder)
    is_rounded = work.peer == "frozen predict" and work.our_precision
    if not gap <= (ROUNDED_SCORE_TOLERANCE if is_rounded else TOLERANCE):
        raise RuntimeError(f"The two sides differ by {gap:.1e}.")
    return row(work, peer, *seconds, memory[1], f"{gap:.0e}")


def measure_command(turns: int) -> str:
    checkouts = command.released(), Path.cwd()
    first, _ = command.run(Path.cwd())
    print(f"Our run to warm up, which fills the cache, took {first:.1f} s.", file=sys.stderr)
    found = np.array([[command.run(checkout) for checkout in checkouts] for _ in range(turns)])
    return row(COMMAND, f"The release, {command.RELEASE}", *found[..., 0].T, found[:, 1, 1].max())


def measure_workers() -> str:
    from benchmarks.speed import workers  # It needs Dask.

    one, two = (seconds / workers.PHOTOS for seconds in workers.seconds_of_one_and_two())
    return row(WORKERS, "One worker", [one], [two], None)


def row(
    work: Work,
    peer: str,
    theirs: Sequence[float],
    ours: Sequence[float],
    peak: float | None,
    gap: str = "",
) -> str:
    low, ratio, high = np.percentile(np.divide(theirs, ours), [25, 50, 75])
    times = (1000 * np.median(seconds) / work.per_unit for seconds in (ours, theirs))
    precisions = work.our_precision, work.precision
    cells = [
        ", ".join(filter(None, [work.title, " / ".join(filter(None, precisions))])),
        peer,
        " / ".join(f"{float(f'{ms:.3g}'):,g}" for ms in times) + f" per {work.unit}",
        f"**{ratio:.2f}×** ({low:.2f}–{high:.2f})",
        f"{work.target:g}, {'met' if ratio >= work.target else '**missed**'}"
        if work.target
        else "",
        f"{peak:.1f}" if peak else "",
        gap,
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    works = {"command": COMMAND, **WORKS, "workers": WORKERS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="an interpreter with benchmarks/peers/requirements.txt")
    parser.add_argument("works", nargs="*", help=f"any of {', '.join(works)}; by default all")
    parser.add_argument("--turns", type=int, help="in place of each row's own number")
    given = parser.parse_args()
    if unknown := set(given.works) - works.keys():
        parser.error(f"no such work: {min(unknown)}")
    if not os.environ.get("DG_KERAS_DATA"):
        parser.error("DG_KERAS_DATA is unset")
    sizes.KEPT.mkdir(parents=True, exist_ok=True)
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "HF_HUB_DISABLE_TELEMETRY": "1"}
    # With no pool of compilers, which would run on while their peer is stopped.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(sizes.KEPT.resolve() / "inductor")
    os.environ["DG_KERAS_CACHE"] = str(sizes.CACHE)
    if any(key.startswith(("command", "authors")) for key in given.works or works):
        subprocess.run([sys.executable, "-m", "benchmarks.speed.stand_in_features"], check=True)

    print(f"| {' | '.join(COLUMNS)} |\n{'| --- ' * len(COLUMNS)}|", flush=True)
    failed = []
    for key in given.works or works:
        turns, started = given.turns or works[key].turns, time.monotonic()
        try:
            with tempfile.TemporaryDirectory() as folder:
                if key == "command":
                    print(measure_command(turns), flush=True)
                elif key == "workers":
                    print(measure_workers(), flush=True)
                else:
                    print(measure(works[key], turns, given.peer_python, Path(folder)), flush=True)
        except Exception:  # The other rows are still worth having.
            traceback.print_exc()
            failed.append(key)
        print(f"({key} took {time.monotonic() - started:.0f} s)", file=sys.stderr)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
