"""The manual's commands and examples, on generated data and with tiny networks."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras import cli
from dg_keras.cli.commands import config_of
from tests.cli.overriding import overridden
from tests.clusters import Cluster
from tests.manual import PAGES, ROOT, commands_of, examples_of, rows_of, steps_of, text_of
from tests.training import samples

TINY = (
    "--backbone=small_cnn --steps=2 --image_size=64 --batch_size=6 --set=precision=float32 "
    "--noleave_out_sources"
)
NEEDS_TORCHVISIONS_FILE = re.compile(r"\.pth|coco\.keras")
WITH_COMMANDS = [page for page in PAGES if page != "reference" and commands_of(page)]


def run_small(command):
    extra = TINY.split() if command[0] in ("train", "sweep") else []
    if "best" in " ".join(command):  # Its texts need the real SigLIP.
        extra = extra[1:]
    if "dp_study" in command:  # Its CORAL needs features that learn.
        extra += ["--set=freeze=none"]
    if command[0] == "sweep":
        extra += [f"--seeds={2 if '--combine' in command else 1}"]
        extra += ["--unseen=sketch"] if {"pacs", "shapes"} & set(command) else []
        extra += ["--trials=2"] if {"--trials", "domainbed"} & set(command) else []
    assert cli.main(overridden(command, *extra)) == 0, command


def true_centres(root=Path()):
    return json.loads((root / "truth.json").read_text())


def true_total():
    return sum(len(own) for name, own in true_centres().items() if name.startswith("new_farm"))


def follow_the_tutorial(run):
    for step in steps_of("tutorial"):
        if isinstance(step, str):
            exec(step, {})
        else:
            run(step)


@pytest.mark.parametrize("page", WITH_COMMANDS)
def test_every_command_has_valid_flags_and_settings(page):
    for name, *words in commands_of(page):
        given = cli.COMMANDS[name].parse(words)
        if name in ("train", "sweep"):
            config_of(given)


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


def test_the_tutorial_goes_from_nothing_to_a_corrected_total_and_a_served_model(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    follow_the_tutorial(run_small)
    counts = {row["image_name"]: row["count"] for row in rows_of("found.counts.csv")}
    assert capsys.readouterr().out.split()[-1] == counts["0.png"]
    assert len(list(Path("pictures").glob("*.jpg"))) == len(counts) == 60
    assert ", truly " in Path("mistakes/gallery.html").read_text(encoding="utf-8")

    (total,) = rows_of("farm/estimates.csv")
    truth = true_total()
    assert total["checked"] == "20"
    assert int(total["low"]) < truth < int(total["high"]) < 1.5 * truth
    assert total["estimate"] in Path("farm/assessment.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_tutorial_as_printed_ends_with_a_better_counter(tmp_path, monkeypatch):
    def run(command):
        assert cli.main(command) == 0

    monkeypatch.chdir(tmp_path)
    follow_the_tutorial(run)
    truth = true_total()
    before = int(rows_of("farm/estimates.csv")[0]["predicted"])
    after = sum(int(row["count"]) for row in rows_of("found.counts.csv"))
    assert abs(after - truth) < min(abs(before - truth), 0.05 * truth)


def test_the_guides_method_trains_and_takes_a_row_in_a_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("worst.py").write_text(examples_of("python")[1])
    for command in commands_of("python")[:2]:
        run_small([*command, "--image_size=32"])
    (run,) = Path("runs").glob("shapes-*")
    logged = samples.history(run)[-1]["train"]
    # A soft maximum of three exceeds the maximum by at most log(3) / sharpness.
    assert 0 < logged["loss"] - logged["worst_loss"] <= np.log(3) / 2
    assert "SoftWorst" in Path("runs/worst/report.md").read_text(encoding="utf-8")


def test_the_guides_network_learns_its_line():
    names = {}
    exec(examples_of("python")[2], names)
    kernel, _ = names["model"].network.line.get_weights()
    np.testing.assert_allclose(kernel[:, 0], [3, -1], atol=0.05)


@pytest.mark.slow
def test_the_guides_detector_and_augmentation_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in zip(("boxy.py", "haze.py"), examples_of("python")[3:5], strict=True):
        Path(name).write_text(source)
    for command in commands_of("python")[2:4]:
        run_small(command)
    assert dg.load_model("runs/boxy").box_weight == 3
    assert Path("runs/boxy/saved_model/saved_model.pb").exists()
    assert dg.load_run("runs/hazy").config.augment == ("flip", f"{tmp_path}/haze.py:haze")


@pytest.mark.slow
def test_the_whole_job_from_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(examples_of("tutorial")[0], {})
    exec(examples_of("python")[0], {})
    printed = capsys.readouterr().out
    assert "59.png" in printed and "mldg" in printed


@pytest.mark.slow
def test_mlflows_callback_stores_each_domains_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    import mlflow
    from mlflow.keras import MlflowCallback

    mlflow.set_tracking_uri("mlruns")
    with mlflow.start_run() as logged:
        config = {"dataset": "shapes", "unseen": "sketch", "steps": 100}
        folder = Path(dg.train(config, callbacks=[MlflowCallback()])["run"])
    mlflow.flush_async_logging()
    stored = mlflow.MlflowClient().get_metric_history(logged.info.run_id, "val_accuracy.neon")
    expected = [row["val"]["domains"]["neon"] for row in samples.history(folder) if "val" in row]
    assert [m.value for m in sorted(stored, key=lambda m: m.step)] == expected != []


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The files that the pages speak of, and the run that they take for granted."""
    root = tmp_path_factory.mktemp("workspace")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        follow_the_tutorial(run_small)
    (root / "photos").rename(root / "farms")
    rows = ["image_name,BoxesString,domain"]
    for name, centres in true_centres(root).items():
        if name.startswith("photos/"):
            squares = ";".join(f"{x - 9} {y - 9} {x + 9} {y + 9}" for x, y in centres)
            rows.append(f"{name.replace('photos', 'farms')},{squares},{Path(name).parent.name}")
    (root / "boxes.csv").write_text("\n".join(rows))
    sheet, truth = root / "farm/to_check.csv", true_centres(root)
    names = [row["image_name"] for row in rows_of(sheet)]
    rows = [f"{name},{len(truth[f'new_farm/{name}'])}" for name in names]
    sheet.write_text("\n".join(["image_name,count", *rows]))
    samples.write_folders(root / "pacs")
    shutil.copytree(root / "pacs", root / "photos")
    (root / "photos/sketch").rename(root / "photos/street")
    rows = [f"{n}.png,{'east' if n % 2 else 'west'}" for n in range(60)]
    (root / "new_farm.csv").write_text("\n".join(["image,field", *rows]))
    boxes = rows_of(root / "boxes.csv")
    rows = [f"{row['image_name']},{row['domain']},{n // 3}" for n, row in enumerate(boxes)]
    (root / "photos.csv").write_text("\n".join(["image,site,plot", *rows]))
    dots = [
        f"{example.name},{x},{y}"
        for example in dg.load_dataset(root / "boxes.csv").examples[:5]
        for x, y in example.centres
    ]
    (root / "points.csv").write_text("\n".join(["image_name,x,y", *dots]))
    splits = {"north": "train", "south": "train", "west": "test"}
    rows = [f"../{','.join(row.values())},{splits[row['domain']]}" for row in boxes]
    (root / "wheat_fields").mkdir()
    header = "image_name,BoxesString,domain,split"
    (root / "wheat_fields/manifest.csv").write_text("\n".join([header, *rows]))
    return root


def write_field(root):
    """A mosaic of the workspace's photos, at half a millimetre to the pixel, and its plots."""
    from tests.geo import files  # Without the extra geo, this skips the test.

    photos = [Image.open(root / f"new_farm/{number}.png") for number in range(3)]
    grid = files.CENTIMETRE @ files.Affine.scale(0.05)
    files.write_tiff(root / "field.tif", np.hstack(photos), grid)
    plots = [files.feature(files.ring((x, 0, x + 128, 128), transform=grid)) for x in (0, 128)]
    files.write_plots(root / "plots.geojson", plots)


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(set(WITH_COMMANDS) - {"tutorial", "python"}))
def test_every_other_command_runs(page, workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("DG_KERAS_DATA", str(workspace))
    for other_pages in workspace.glob("found.*"):
        other_pages.unlink()
    if page == "README":  # It starts where the tutorial does.
        shutil.copytree(workspace / "farms", tmp_path / "photos")
        shutil.copytree(workspace / "new_farm", tmp_path / "new_farm")
        shutil.copy(workspace / "heads_marked.csv", tmp_path)
        monkeypatch.chdir(tmp_path)
    if page == "maps":
        write_field(workspace)
    for command in commands_of(page):
        if "--cluster" in command:
            with Cluster(tmp_path / "cluster", workers=1) as cluster:
                command[command.index("--cluster") + 1] = cluster.address
                run_small(command)
        elif not NEEDS_TORCHVISIONS_FILE.search(" ".join(command)):
            run_small([word.replace("$DG_KERAS_DATA", str(workspace)) for word in command])
    if page == "deployment":
        script = [ROOT / "examples/with_onnx.py", "runs/heads/model.onnx", "new_farm/0.png"]
        assert '"count"' in subprocess.check_output([sys.executable, "-B", *script], text=True)
