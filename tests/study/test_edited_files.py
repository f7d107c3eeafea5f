"""An edit to a user's file redoes the rows that rest on it, and loses nothing."""

import re

import pytest

import dg_keras as dg
from dg_keras.runs.continuation import changes
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import FolderInUse, RunFolder
from tests.training.samples import write_features

METHOD = """
import dg_keras as dg


class Scaled(dg.ERM):
    def __init__(self, network, num_domains, factor=1.0):
        super().__init__(network, num_domains)
        self.factor = factor

    def objective(self, batch):
        return self.factor * super().objective(batch)
"""


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_only_the_edited_row_is_redone_and_its_old_runs_are_kept(tmp_path, caplog):
    file, out = tmp_path / "mine.py", tmp_path / "study"
    config = {"dataset": write_features(tmp_path / "data"), "preset": "shapes", "unseen": "a"}
    config |= {"steps": 2, "batch_size": 9, "export": False}
    erm, own = out / "erm-a-0", out / "Scaled-a-0"

    def sweep(**keys):
        return dg.sweep(config, algos=["erm", f"{file}:Scaled"], seeds=1, out=out, **keys)

    file.write_text(METHOD)
    sweep()
    untouched, first = contents(erm), contents(own)

    file.write_text(METHOD.replace("1.0", "3.0"))
    with pytest.raises(
        dg.UserError, match=rf"{re.escape(str(file))} has changed.*\n.*another --out"
    ):
        dg.train({**config, "algo": f"{file}:Scaled", "out": own})
    with pytest.raises(dg.UserError, match="lr was"):
        sweep(lr=0.123)
    with RunFolder(own).locked(), pytest.raises(FolderInUse):
        sweep()
    assert contents(own) == first

    assert not sweep().failures
    assert f"Training Scaled again: {file} has changed" in caplog.text
    assert RunFolder(own).read_config()[0].settings["Scaled"]["factor"] == 3
    assert contents(out / "earlier/1/Scaled-a-0") == first

    # A comment counts too, and so does a run that has only a checkpoint.
    (own / "results.json").unlink()
    second = contents(own)
    file.write_text(file.read_text() + "# A remark.\n")
    assert not sweep().failures
    assert [contents(out / f"earlier/{n}/Scaled-a-0") for n in (1, 2)] == [first, second]
    assert contents(erm) == untouched and (own / "results.json").exists()
    assert "earlier" not in (out / "report.csv").read_text()


def run_with(key, name, checksum):
    data = {"dataset": "d", "task": "detection", "inputs": "images", "data_fingerprint": ""}
    recorded = Recorded(**data, classes=[], source_domains=[], checksums={key: checksum})
    return dg.Config(**{key: name}), recorded


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("algo", "{}.py:Mine"),
        ("detector", "{}.py:Mine"),
        ("augment", "flip,{}.py:mine"),
        ("backbone", "{}.keras"),
        ("detector_weights", "{}.keras"),
    ],
)
def test_a_changed_file_is_named_but_another_choice_is_no_edit(key, name, tmp_path):
    (tmp_path / "mine.keras").touch()
    path = tmp_path / "mine"
    before, now = (run_with(key, name.format(path), checksum) for checksum in "ab")
    suffix = ".py" if ".py" in name else ".keras"
    assert changes(before, now) == [f"{path}{suffix} has changed since it was used as {key}"]
    assert not changes(before, before)

    other = run_with(key, name.format(path).replace("ine", "ore"), "b")
    found = changes(before, other)
    assert found and "has changed since" not in " ".join(found)
