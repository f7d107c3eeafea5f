"""What travels names none of a user's folders, and still finds its data at home."""

import shutil
import socket
import zipfile
from pathlib import Path

import pytest

import dg_keras as dg
from dg_keras import folder_marks
from dg_keras.config import private_paths
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.evaluation import score_file
from dg_keras.runs.results import with_stored_names
from dg_keras.runs.run_folder import RunFolder
from dg_keras.training.plan import make_plan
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
    rows = [f"{path},{path.parts[-3]},{path.parts[-2]}" for path in sorted(data.rglob("*.png"))]
    (data.parent / "paths.csv").write_text("\n".join(["image_name,domain,label", *rows]))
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
        dg.train(config.replace(dataset=data.parent / "paths.csv", out="listed"))
    return out


def test_no_file_names_a_folder_of_the_users(made):
    words = [b"secret", made.parent.name.encode()]
    assert {path for path, held in contents(made) if any(word in held for word in words)} == set()
    assert "cannot read own.py" in (made / "study/Failing-sketch-0/failure.txt").read_text()


def test_a_run_holds_no_picture(made):
    run = made / "further"
    assert [path for path, held in contents(run) if b"IHDR" in held and b"IEND" in held] == []


def test_predictions_of_images_with_absolute_paths_are_still_matched_to_them(made, tmp_path):
    run, file = dg.load_run(made / "listed"), made / "listed/predictions/test.csv"
    assert file.read_text().splitlines()[1].startswith("sketch/circle/0.png,")
    scored = score_file(run.config, file, "test")
    assert scored["splits"]["test"] == run.results["splits"]["test"]
    dg.report(run.path, out=tmp_path)
    assert "data:image/" in (tmp_path / "report.html").read_text()


def test_a_stored_run_with_whole_paths_is_paired_with_a_new_one(made, tmp_path):
    runs = [shutil.copytree(made / "listed", tmp_path / name) for name in ("old", "new")]
    for file in (runs[1] / "config.yaml", runs[1] / "results.json"):
        file.write_text(file.read_text().replace("erm", "mixup"))
    scores = runs[0] / "scores/test.csv"
    scores.write_text(scores.read_text().replace("\nsketch/", "\n/photos/sketch/"))
    assert "+0.0 to +0.0" in str(dg.report(runs, out=tmp_path / "paper"))


@pytest.mark.parametrize(
    ("names", "stored"),
    [
        (["/home/ann/a/1.jpg", "/mnt/b/2.jpg"], ["1.jpg", "2.jpg"]),
        (["/home/ann/a/1.jpg", "/home/ann/b/1.JPG"], ["a/1.jpg", "b/1.JPG"]),
        (["C:/Users/ann/a/1.jpg", "1.jpg", "c/2.jpg"], ["a/1.jpg", "1.jpg", "c/2.jpg"]),
    ],
)
def test_a_stored_name_keeps_only_the_folders_that_tell_it_apart(names, stored):
    groups = ["farm: /home/ann/photo", None, "plot 1/2"]
    examples = [Example(n, "farm", b"", group=g) for n, g in zip(names, groups, strict=False)]
    kept = with_stored_names(examples, DomainDataset("data", "classification", examples))
    assert [example.name for example in kept] == stored
    assert [example.group for example in kept] == ["photo", None, "plot 1/2"][: len(names)]


def test_no_file_is_named_after_the_computer(made):
    assert list(made.rglob(f"*.{socket.gethostname()}.*")) == []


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


def test_runs_from_another_machine_are_combined_and_trained_from(made, tmp_path, monkeypatch):
    theirs = shutil.copytree(made.parent / SECRET, tmp_path / "theirs")
    runs = [tmp_path / "a", tmp_path / "b"]
    for run, name in zip(runs, ("study/erm-sketch-0", "further"), strict=True):
        folder = RunFolder(shutil.copytree(made / name, run))
        config, recorded = folder.read_config()
        paths = {"dataset": theirs / "photos", "backbone": theirs / "backbone.keras"}
        folder.write_config(config.replace(**paths), recorded)
    data = theirs.rename(tmp_path / "mine") / "photos"
    monkeypatch.setenv("DG_KERAS_HOME", str(tmp_path / "new_home"))
    both = dg.combine(runs, out=tmp_path / "both", dataset=data)
    assert both["splits"] == dg.load_run(made / "both").results["splits"]
    plan = make_plan(dg.Config(dataset=data, unseen="sketch", init_from=runs[0]))
    assert plan.config.backbone == str(runs[0] / "backbone.keras")
    with pytest.raises(dg.UserError, match=r"backbone, backbone\.keras, was.*--set backbone="):
        make_plan(dg.Config(preset=runs[0] / "config.yaml", dataset=data))


def test_only_the_users_record_tells_apart_folders_with_one_trail(tmp_path, monkeypatch):
    stored = {}
    for number in range(257):
        (folder := tmp_path / f"site_{number}" / "photos").mkdir(parents=True)
        mark = folder_marks.marked(str(folder))
        if twin := stored.get(trail := mark.partition(".")[0]):
            break
        stored[trail] = mark
    assert folder_marks.found(twin) != folder_marks.found(mark) == str(folder)
    monkeypatch.setenv("DG_KERAS_HOME", str(tmp_path / "new_home"))
    assert folder_marks.found(mark) == mark


def test_names_and_patterns_are_no_paths(tmp_path):
    values = {"dataset": ["pacs", "tfds:a/b"], "backbone": "hf://a/b", "domain_pattern": "/(a)/"}
    values["settings"] = {"Mine": {"mode": "a/b", "table": "/no/such/file"}}
    assert private_paths.in_config(values, folder_marks.marked) == values
    own = {"settings": {"Mine": {"table": str(tmp_path)}}}
    shown = private_paths.in_config(own, private_paths.bare)
    assert shown == {"settings": {"Mine": {"table": tmp_path.name}}}


def test_a_message_loses_its_folders_and_nothing_else(tmp_path):
    (folder := tmp_path / SECRET).mkdir()
    text = f"{folder / 'a.csv'}, row 1/2: a / b is not in {Path('/gone/too/b.png')} or hf://c/d."
    assert private_paths.without_folders(text) == (
        "a.csv, row 1/2: a / b is not in b.png or hf://c/d."
    )
