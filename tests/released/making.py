"""Having a release's own code, taken from git, run one of the programs that make its runs.

That takes minutes. $DG_KERAS_RELEASED_RUNS may name a folder that keeps the runs for next time.
"""

import hashlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

import filelock
import pytest

ROOT = Path(__file__).parents[2]
MADE_IN = "made_in.txt"
"""Written last. It holds the folder's path at that time."""
# An editable install would quietly supply any module that the release lacked.
_RUN_AND_CHECK = """
import runpy, sys
program, code = sys.argv[1:3]
runpy.run_module(program, run_name="__main__")
for name, module in list(sys.modules.items()):
    assert name.partition(".")[0] != "dg_keras" or module.__file__.startswith(code), module
"""


def made_by(release, program, *arguments, tmp_path_factory):
    """The folder that the module `program` fills."""
    asked = os.environ.get("DG_KERAS_RELEASED_RUNS")
    kept = Path(asked) if asked else tmp_path_factory.getbasetemp() / "released"
    kept.mkdir(parents=True, exist_ok=True)
    sources = [Path(program.__file__), Path(__file__).with_name("stand_ins.py")]
    versions = [metadata.version(name) for name in ("keras", "tensorflow")]
    recipe = "".join([*(source.read_text() for source in sources), *arguments, *versions])
    folder = kept.resolve() / f"{release}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / MADE_IN).exists():
            shutil.rmtree(folder, ignore_errors=True)
            _run(release, program.__name__, arguments, folder)
    return folder


def _run(release, program, arguments, folder):
    git = ["git", "-C", ROOT, "archive", release, "dg_keras", "configs"]
    archive = subprocess.run(git, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this clone lacks the release {release}: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory() as code:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(code, filter="data")
        (folder / "cache").mkdir(parents=True)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([code, str(ROOT)]),
            "DG_KERAS_CACHE": str(folder / "cache"),
            "ORT_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-P", "-c", _RUN_AND_CHECK, program, code, *arguments]
        subprocess.run(command, cwd=folder, env=environment, check=True)
    (folder / MADE_IN).write_text(str(folder))


def copy_into(place, released, names):
    """Copy some of the released folders, with their data and cached features, as if made there."""
    for name in (*names, "data", "cache"):
        shutil.copytree(released / name, place / name)
    # Those releases name a run's data and its backbone by absolute paths.
    made_in = (released / MADE_IN).read_text()
    for path in [*place.rglob("config.yaml"), *place.rglob("sweep.json")]:
        path.write_text(path.read_text().replace(made_in, str(place)))
