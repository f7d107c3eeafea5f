import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import dg_keras as dg
from dg_keras import cli
from dg_keras.data.io import images
from dg_keras.errors import UserError
from tests.cli.calling import call
from tests.data import exports
from tests.data.samples import image_folders, put


def run_check(arguments):
    return call("check", *arguments)


def check_json(capsys, *arguments):
    status = run_check(["--json", *map(str, arguments)])
    return status, json.loads(capsys.readouterr().out)


def errors_in(summary):
    return [problem for problem in summary["problems"] if problem["severity"] == "error"]


def test_warnings_alone_exit_0(tmp_path, capsys):
    put(image_folders(tmp_path) / "art/bird/0.png")
    status, summary = check_json(capsys, "--dataset", tmp_path)
    assert status == 0
    assert (summary["examples"], summary["boxes"]) == (31, 0)
    assert summary["classes"] == ["bird", "cat", "dog"]
    assert summary["domains"] == {"art": 11, "photo": 10, "sketch": 10}
    assert [problem["severity"] for problem in summary["problems"]] == ["warning"] * 2


def test_absent_images_give_the_counts_and_one_error(tmp_path, capsys):
    rows = [f"{index}.png,1 1 5 5;2 2 6 6,north" for index in range(30)]
    manifest = put(tmp_path / "plots.csv", "\n".join(["image_name,BoxesString,domain", *rows]))
    status, summary = check_json(capsys, "--dataset", manifest)
    assert (status, summary["examples"], summary["boxes"]) == (2, 30, 60)
    (problem,) = summary["problems"]
    assert "all 30 images are missing" in problem["message"]


def test_the_text_shows_the_split_and_every_error(tmp_path, capsys):
    image_folders(tmp_path)
    broken = [put(tmp_path / f"sketch/cat/{index}.jpg", "text") for index in range(25)]
    assert run_check([f"--dataset={tmp_path}", "--unseen=Sketch", "--val_domains=art"]) == 2
    output = capsys.readouterr()
    assert ["domain", "train", "val", "test"] in [line.split() for line in output.out.splitlines()]
    assert all(str(path) in output.out for path in broken)
    assert "25 errors would stop training" in output.err


def test_a_file_of_nothing_but_bad_rows(tmp_path, capsys):
    manifest = put(tmp_path / "plots.csv", "image_name,BoxesString,domain\na.png,1 2 3,north")
    assert run_check([f"--dataset={manifest}"]) == 2
    assert "plots.csv, row 2" in capsys.readouterr().out


def test_an_export_shows_its_domains_groups_and_sheets(tmp_path, capsys, monkeypatch):
    archive = exports.zipped(exports.roboflow_yolo(tmp_path / "trial"), tmp_path / "trial.zip")
    table = exports.side_csv(tmp_path / "photos.csv")
    flags = [f"--dataset={archive}", f"--side_csv={table}", "--domain_field=site"]
    status, summary = check_json(capsys, *flags, "--group_field=site,plot")
    assert (status, len(summary["groups"])) == (0, 10)
    assert list(summary["domains"]) == list(summary["sheets"]) == ["north", "south"]

    monkeypatch.delattr(images, "picture")  # The same sheets are not drawn again.
    assert run_check([*flags, "--group_field=site,plot"]) == 0
    text = capsys.readouterr().out
    assert "Groups: 10" in text
    assert "would leak" in text
    assert str(Path(summary["sheets"]["north"]).parent) in text
    assert run_check([*flags, "--group_field=plot", "--unseen=south", "--sheets=none"]) == 2


def test_a_sheet_has_its_boxes_on_the_upright_image(tmp_path, capsys):
    stored = Image.new("RGB", (1200, 800))
    stored.paste("red", (0, 0, 400, 400))  # Turned clockwise, this is the top right.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (tmp_path / "data").mkdir()
    stored.save(tmp_path / "data/a.jpg", exif=exif)
    put(tmp_path / "data/m.csv", "image_name,domain,BoxesString\na.jpg,../n,400 0 790 400")
    _, summary = check_json(capsys, "--dataset", tmp_path / "data", "--sheets", tmp_path / "out")
    (sheet,) = (tmp_path / "out").glob("*.jpg")
    assert summary["sheets"] == {"../n": str(sheet)}
    pixels = np.asarray(Image.open(sheet))[30:].astype(int)  # Below the legend.

    def extent(colour):
        places = np.argwhere(np.abs(pixels - colour).max(axis=2) < 50)
        return [*places.min(axis=0), *places.max(axis=0)]

    assert extent((0, 200, 255)) == pytest.approx(extent((255, 0, 0)), abs=4)


def test_sheets_go_neither_inside_nor_over_the_users_files(tmp_path):
    data = image_folders(tmp_path / "data")
    with pytest.raises(UserError, match="inside the data"):
        run_check([f"--dataset={data}", f"--sheets={data}/sheets"])
    flags = [f"--dataset={data}", f"--sheets={tmp_path}/out"]
    assert run_check(flags) == run_check(flags) == 0
    own = put(tmp_path / "out/photo.jpg", "my own")
    with pytest.raises(UserError, match="has been changed"):
        run_check(flags)
    assert own.read_text() == "my own"


def test_python_gives_what_the_command_prints(tmp_path, capsys):
    data = image_folders(tmp_path / "data")
    _, printed = check_json(capsys, "--dataset", data, "--unseen=sketch", "--val_domains=art")
    assert printed["domains_by_split"] == {
        "train": {"photo": 10},
        "val": {"art": 10},
        "test": {"sketch": 10},
    }
    for dataset in (data, str(data), [data], dg.load_dataset(data)):
        summary = dg.check(dataset, unseen="sketch", val_domains=["art"])
        assert summary == printed == pickle.loads(pickle.dumps(summary))
    run_check([f"--dataset={data}", "--unseen=sketch", "--val_domains=art"])
    assert capsys.readouterr().out == f"{summary!r}\n"


def test_repeated_data_sets_are_checked_as_one(tmp_path, capsys):
    put(tmp_path / "a/north/cat/0.png"), put(tmp_path / "b/south/cat/0.png")
    flags = ["check", f"--dataset={tmp_path}/a", f"--dataset={tmp_path}/b", "--json"]
    assert cli.main(flags) == 0
    assert json.loads(capsys.readouterr().out)["domains"] == {"north": 1, "south": 1}
    assert cli.main([*flags, f"--sheets={tmp_path}/b/sheets"]) == 2


def test_a_notebook_shows_the_users_text_as_text(tmp_path):
    rows = "image_name,label,domain,split,group\n<u>.png,<i>,<s>,train,<a>"
    summary = dg.check(put(tmp_path / "<em>.csv", rows), sheets="none")
    page = summary._repr_html_()
    assert summary.errors
    assert "<table>" in page
    for tag in ("u", "i", "s", "a", "em"):
        assert f"<{tag}>" not in page
        assert f"&lt;{tag}&gt;" in page


def test_checking_needs_no_tensorflow(tmp_path):
    code = (
        "import sys, dg_keras; dg_keras.check(sys.argv[1]); assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, image_folders(tmp_path)], check=True)


@pytest.mark.parametrize(
    ("splits", "flags", "selection"),
    [
        ("a:train b:val b:test", {}, "last"),
        ("a:train a:val b:val b:test c:test", {}, "source_validation"),
        ("a:train b:val b:ood_test c:test", {}, "last"),
        ("a:train b:train b:test", {"val_domains": "b"}, "test_domain"),
        ("a:train b:val b:test c:val", {"val_domains": "c"}, "held_out_domains"),
        ("a:train b:val c:test", {}, "held_out_domains"),
        ("a:train a:val a:test", {}, "source_validation"),
    ],
)
def test_a_test_domain_selects_only_when_asked_to(splits, flags, selection):
    pairs = [pair.split(":") for pair in splits.split()]
    examples = [
        dg.Example(str(at), domain, np.zeros(2, np.float32), "cat", split=split)
        for at, (domain, split) in enumerate(pairs)
    ]
    summary = dg.check(dg.DomainDataset("own", "classification", examples), **flags)
    assert summary["selection"] == selection
    assert ("Give --val_domains other domains" in repr(summary)) == (selection == "test_domain")


@pytest.mark.slow
def test_real_wheat_annotations(real_data, capsys):
    data_dir = real_data("globalwheat_v1.1").parent
    _, summary = check_json(capsys, "--dataset=gwhd", "--data_dir", data_dir)
    assert (summary["examples"], summary["boxes"], len(summary["domains"])) == (6515, 275468, 47)
    assert len(errors_in(summary)) <= 1
