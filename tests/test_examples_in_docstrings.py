"""Every public name says what it is for, and has an example that runs."""

import doctest
import inspect

import pytest

import dg_keras as dg

VERBS = ("label", "predict", "predict_each", "evaluate", "assess", "adapt", "export")
PUBLIC = {name: getattr(dg, name) for name in dg.__all__}
PUBLIC |= {f"Run.{verb}": getattr(dg.Run, verb) for verb in VERBS}


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("examples") / "run"
    config = {"dataset": "shapes", "unseen": "sketch", "steps": 20, "export": False}
    return dg.train({**config, "out": out})["run"]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, request, tmp_path, monkeypatch):
    text = inspect.cleandoc(PUBLIC[name].__doc__)
    names = {"run_folder": request.getfixturevalue("run_folder")} if "run_folder" in text else {}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed
