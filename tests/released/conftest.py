import shutil
from pathlib import Path

import pytest

from tests.released.making import copy_into


@pytest.fixture
def work_on(released, tmp_path, monkeypatch):
    """Enter a copy of some folders of the module's fixture `released`, and give the first."""

    def enter(*names):
        copy_into(tmp_path, released, names)
        monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        return Path(names[0])

    yield enter
    shutil.rmtree(tmp_path)  # Checkpoints are large.
