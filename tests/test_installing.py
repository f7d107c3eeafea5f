"""The tutorial, where a user has installed the package: unpinned, and away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.overriding import overridden
from tests.manual import ROOT, rows_of, steps_of

FLAGS = {"train": ["--steps=2"], "predict": ["--precision=float32"]}  # Brief, and as it is served.
EXTRAS = "[cluster,geo,onnx,litert]"


def requirement(source, extras):
    if source == "git":
        return (
            f"dg-keras{extras} @ git+file://localhost{ROOT.as_posix()}"  # Older pips need a host.
        )
    subprocess.run(["pip", "wheel", "--quiet", "--no-deps", ROOT], check=True)
    (wheel,) = Path().glob("*.whl")
    return f"{wheel}{extras}"


@pytest.mark.slow
@pytest.mark.parametrize("extras", ["", EXTRAS], ids=["bare", "extras"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tutorial_runs(source, extras, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    monkeypatch.setenv("PATH", str(tmp_path / "env/bin"), prepend=os.pathsep)
    install = ["pip", "install", "--quiet", "--no-compile", requirement(source, extras)]
    subprocess.run(install, check=True)

    for step in steps_of("tutorial"):
        if isinstance(step, str):
            served = subprocess.check_output(["python", "-c", step], text=True)
        else:
            subprocess.run(["dg-keras", *overridden(step, *FLAGS.get(step[0], ()))], check=True)
    assert served.strip() == rows_of("found.counts.csv")[0]["count"]

    for name in ("onnx", "litert"):
        export = ["dg-keras", "export", "--run=runs/farm", f"--format={name}"]
        done = subprocess.run(export, capture_output=True, text=True)
        if extras:
            assert done.returncode == 0, done.stderr
        else:
            assert done.returncode and "pip install" in done.stderr
            assert "Traceback" not in done.stderr
