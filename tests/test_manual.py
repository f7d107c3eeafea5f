"""The manual's commands and examples, on generated data and with tiny networks."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras import cli
from dg_keras.cli.train import config_from
from tests.cli.overriding import overridden
from tests.data import exports
from tests.manual import (
    MISSED,
    PAGES,
    ROOT,
    commands_of,
    count_by_hand,
    examples_of,
    rows_of,
    text_of,
    write_the_tutorials_files,
)
from tests.training import samples

TINY = "--backbone=small_cnn --steps=2 --image_size=32 --batch_size=6 --set=precision=float32"
NEEDS_OTHER_FILES = re.compile(
    r"\.pth|\.keras|\.zip|config:? best|DG_KERAS_DATA|--data_dir|hf:|lora"
)


def run_small(command):
    count_by_hand(command)
    extra = TINY.split() if command[0] in ("train", "sweep") else []
    if command[0] == "sweep":
        extra += [f"--seeds={2 if '--combine' in command else 1}"]
        extra += ["--unseen=sketch"] * ("spurious" not in command)
        extra += ["--trials=2"] if {"--trials", "domainbed"} & set(command) else []
    assert cli.main(overridden(command, *extra)) == 0, command


WITH_COMMANDS = [page for page in PAGES if page != "reference" and commands_of(page)]


@pytest.mark.parametrize("page", WITH_COMMANDS)
def test_every_command_has_valid_flags_and_settings(page):
    for command in commands_of(page):
        flags = cli.flags_of(command[0])
        rest = flags(command)[1:]
        assert len(rest) == {"report": 1, "convert": 1, "combine": 2}.get(command[0], 0), command
        if command[0] in ("train", "sweep"):
            config_from(flags)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_reference_is_that_of_todays_code():
    assert text_of("reference") == runpy.run_path(ROOT / "docs/make_reference.py")["page"]()


def test_the_tutorial_goes_from_an_export_to_a_corrected_total_and_a_served_model(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_the_tutorials_files()
    for command in commands_of("tutorial"):
        run_small(command)

    counts = rows_of("found.counts.csv")
    predicted = sum(int(row["count"]) for row in counts)
    assert sum(int(row["count"]) for row in rows_of("found.totals.csv")) == predicted
    assert len(list(Path("pictures").glob("*.jpg"))) == len(counts) == 22
    assert Path("pictures/gallery.html").exists()
    assert ", truly " in Path("mistakes/gallery.html").read_text(encoding="utf-8")

    farm, *fields = rows_of("farm/estimates.csv")
    assert [(row["field"], row["checked"]) for row in fields] == [("east", "10"), ("west", "10")]
    estimate = predicted + 22 * MISSED
    assert (int(farm["predicted"]), int(farm["estimate"])) == (predicted, estimate)
    assert int(farm["low"]) < estimate < int(farm["high"])
    assert float(farm["estimate_per_m2"]) == pytest.approx(estimate / 11, abs=1e-3)
    assert f"{estimate:,}" in Path("farm/assessment.html").read_text(encoding="utf-8")
    capsys.readouterr()
    exec(*examples_of("tutorial"), {})
    assert capsys.readouterr().out.strip() == counts[0]["count"]


def test_the_guides_method_trains_and_takes_a_row_in_a_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("worst.py").write_text(examples_of("extending")[0])
    for command in commands_of("extending")[:2]:
        run_small(command)
    (run,) = Path("runs").glob("shapes-*")
    logged = samples.history(run)[-1]["train"]
    # A soft maximum of three exceeds the maximum by at most log(3) / sharpness.
    assert 0 < logged["loss"] - logged["worst_loss"] <= np.log(3) / 2
    assert "SoftWorst" in Path("runs/worst/report.md").read_text(encoding="utf-8")


def test_the_guides_network_learns_its_line():
    names = {}
    exec(examples_of("extending")[1], names)
    kernel, _ = names["model"].network.line.get_weights()
    np.testing.assert_allclose(kernel[:, 0], [3, -1], atol=0.05)


@pytest.mark.slow
def test_the_guides_detector_and_augmentation_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in zip(("boxy.py", "haze.py"), examples_of("extending")[2:4], strict=True):
        Path(name).write_text(source)
    for command in commands_of("extending")[2:4]:
        run_small(command)
    assert dg.load_model("runs/boxy").box_weight == 3
    assert Path("runs/boxy/saved_model/saved_model.pb").exists()
    assert dg.load_run("runs/hazy").config.augment == ("flip", f"{tmp_path}/haze.py:haze")


@pytest.mark.slow
def test_the_whole_job_from_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exports.put_picture(tmp_path / "new_field/IMG_0001.JPG")
    exec(examples_of("python")[0], {})
    printed = capsys.readouterr().out
    assert "IMG_0001.JPG" in printed and "mldg" in printed


@pytest.mark.slow
def test_mlflows_callback_stores_each_domains_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    exec(examples_of("python")[1], names := {})
    mlflow = names["mlflow"]
    mlflow.flush_async_logging()
    run_id, (folder,) = mlflow.last_active_run().info.run_id, Path("runs").iterdir()
    stored = mlflow.MlflowClient().get_metric_history(run_id, "val_accuracy.neon")
    expected = [row["val"]["domains"]["neon"] for row in samples.history(folder) if "val" in row]
    assert [m.value for m in sorted(stored, key=lambda m: m.step)] == expected != []


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The files that the pages speak of, and the runs that they take for granted."""
    root = tmp_path_factory.mktemp("workspace")
    samples.write_folders(root / "pacs")
    shutil.copytree(root / "pacs", root / "photos")
    (root / "photos/sketch").rename(root / "photos/street")
    manifest = samples.write_boxes(root)
    manifest.write_text(manifest.read_text().replace(",sketch,", ",farm_3,"))
    shutil.copy(manifest, root / "other_farms.csv")
    rows = "".join(f"{path.name},,,,,,\n" for path in root.glob("sketch*.png"))
    (root / "theirs.csv").write_text(f"image_name,label,score,x1,y1,x2,y2\n{rows}")
    for number in range(1, 7):
        exports.put_picture(root / f"new_field/IMG_{number:04}.JPG")
    return root


def write_field(root):
    """A mosaic of the workspace's photos, at half a millimetre to the pixel, and its plots."""
    from tests.geo import files  # Without the extra geo, this skips the test.

    photos = [Image.open(root / f"sketch{number}.png").convert("RGB") for number in range(3)]
    grid = files.CENTIMETRE @ files.Affine.scale(0.05)
    files.write_tiff(root / "field.tif", np.hstack(photos), grid)
    plots = [files.feature(files.ring((x, 0, x + 128, 128), transform=grid)) for x in (0, 128)]
    files.write_plots(root / "plots.geojson", plots)


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(set(WITH_COMMANDS) - {"tutorial", "extending"}))
def test_every_other_command_runs(page, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("DG_KERAS_DATA", str(workspace))
    (heads,) = [command for command in commands_of("README") if command[-1] == "runs/heads"]
    first = dict.fromkeys(["runs", "deployment", "totals", "maps", "assessing", "speed"], heads)
    first["reports"] = commands_of("studies")[0]
    for other_pages in workspace.glob("found.*"):
        other_pages.unlink()
    if page == "maps":
        write_field(workspace)
    for command in ([first[page]] if page in first else []) + commands_of(page):
        if not NEEDS_OTHER_FILES.search(" ".join(command)):
            run_small(command)
