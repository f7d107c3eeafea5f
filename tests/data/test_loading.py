"""A data set's name means that data set, whatever the working folder holds."""

from pathlib import Path

import pytest
from PIL import Image

from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError


def write_folder(folder: Path, domains):
    for domain in domains:
        (folder / domain / "dog").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(folder / domain / "dog/1.jpg")


def test_a_folder_with_a_data_sets_name_needs_a_path_and_the_user_is_told(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "vlcs", ["north", "south"])
    assert load_dataset("./vlcs", tmp_path / "sets").domains == ["north", "south"]
    with pytest.raises(UserError, match=r"write \./vlcs\. VLCS is not in"):
        load_dataset("vlcs", tmp_path / "sets")

    write_folder(tmp_path / "sets/vlcs", ["Caltech101", "LabelMe", "SUN09", "VOC2007"])
    named = load_dataset("vlcs", tmp_path / "sets")
    assert len(named.domains) == 4
    assert "write ./vlcs" in named.notes[-1]

    monkeypatch.chdir(tmp_path / "sets")
    assert "./vlcs" not in " ".join(load_dataset("vlcs", tmp_path / "sets").notes)
