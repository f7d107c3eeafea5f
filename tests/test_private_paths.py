"""What travels names none of a user's folders, and still finds its data at home."""

import shutil
import zipfile
from pathlib import Path

import pytest

import dg_keras as dg
from dg_keras.runs.run_folder import RunFolder
from dg_keras.settings import private_paths
from tests.training import samples

SECRET = "secret client"
FAILING = """import dg_keras as dg

class Failing(dg.ERM):
    def objective(self, batch):
        raise OSError(f"cannot read {__file__}")
"""


def contents(folder):
    """Every name and every file in it, with archives unpacked."""
    for path in folder.rglob("*"):
        yield path, str(path.relative_to(folder)).encode()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from ((path, archive.read(name)) for name in archive.namelist())
        elif path.is_file():
            yield path, path.read_bytes()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A sweep with a failed row, and what the other commands make of its runs."""
    root = tmp_path_factory.mktemp("made")
    data = samples.write_folders(root / SECRET / "photos", per_class=5)
    (code := root / SECRET / "own.py").write_text(FAILING)
    backbone = samples.write_backbone(root / SECRET / "backbone.keras")
    (out := root / "out").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(out)
        keys = {"backbone": backbone, "freeze": "all", "augment": (), "steps": 2, "devices": 1}
        config = samples.config_for(f"../{SECRET}/photos", "study", **keys)
        assert dg.sweep(config, algos=["erm", f"{code}:Failing"], seeds=1).failures
        dg.train(config.replace(init_from=out / "study/erm-sketch-0", out="further", export=True))
        dg.combine(out / "study/erm-sketch-0", "further", out="both")
        dg.load_run("further").adapt(data / "sketch", out="adapted")
        dg.load_run("adapted").export("onnx")
    return out


def test_no_file_names_a_folder_of_the_users(made):
    words = [b"secret", made.parent.name.encode()]
    assert {path for path, held in contents(made) if any(word in held for word in words)} == set()
    assert "cannot read own.py" in (made / "study/Failing-sketch-0/failure.txt").read_text()


@pytest.mark.parametrize("has_records", [True, False])
def test_a_moved_run_finds_its_data_from_any_folder(made, has_records, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made / "both", tmp_path / "moved"))
    if not has_records:
        monkeypatch.setenv("DG_KERAS_HOME", str(tmp_path / "new_home"))
    config, recorded = RunFolder(".").read_config()
    assert config.dataset == str(made.parent / SECRET / "photos")
    assert recorded.combination.members[1].run == str(made / "further")


def test_its_config_file_resumes_it_from_another_folder(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(made / "further", tmp_path / "run")
    assert dg.train({"preset": "run/config.yaml", "out": run}) == dg.load_run(run).results


def test_on_another_machine_it_asks_for_the_data(made, tmp_path, monkeypatch):
    data = shutil.copytree(made.parent / SECRET / "photos", tmp_path / "theirs/photos")
    folder = RunFolder(shutil.copytree(made / "further", tmp_path / "run"))
    config, recorded = folder.read_config()
    folder.write_config(config.replace(dataset=data), recorded)
    data = data.rename(tmp_path / "mine")
    monkeypatch.setenv("DG_KERAS_HOME", str(tmp_path / "new_home"))
    run = dg.load_run(folder.path)
    with pytest.raises(dg.UserError, match=r"photos in a folder that is not on this.*--dataset"):
        run.evaluate()
    assert run.evaluate(data)["splits"]["val"] == run.results["splits"]["val"]


def test_only_the_users_record_tells_apart_folders_with_one_trail(tmp_path, monkeypatch):
    stored = {}
    for number in range(257):
        (folder := tmp_path / f"site_{number}" / "photos").mkdir(parents=True)
        mark = private_paths.marked(str(folder))
        if twin := stored.get(trail := mark.partition(".")[0]):
            break
        stored[trail] = mark
    assert private_paths.found(twin) != private_paths.found(mark) == str(folder)
    monkeypatch.setenv("DG_KERAS_HOME", str(tmp_path / "new_home"))
    assert private_paths.found(mark) == mark


def test_names_and_patterns_are_no_paths(tmp_path):
    values = {"dataset": ["pacs", "tfds:a/b"], "backbone": "hf://a/b", "domain_pattern": "/(a)/"}
    values["settings"] = {"Mine": {"mode": "a/b", "table": "/no/such/file"}}
    assert private_paths.in_config(values, private_paths.marked) == values
    own = {"settings": {"Mine": {"table": str(tmp_path)}}}
    shown = private_paths.in_config(own, private_paths.bare)
    assert shown == {"settings": {"Mine": {"table": tmp_path.name}}}


def test_a_message_loses_its_folders_and_nothing_else(tmp_path):
    (folder := tmp_path / SECRET).mkdir()
    text = f"{folder / 'a.csv'}, row 1/2: a / b is not in {Path('/gone/too/b.png')} or hf://c/d."
    assert private_paths.without_folders(text) == (
        "a.csv, row 1/2: a / b is not in b.png or hf://c/d."
    )
