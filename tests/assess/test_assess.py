"""`assess`, from a finished run to its files."""

import csv
import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras import outputs
from dg_keras.assess import survey, unlabelled
from dg_keras.cli import main
from dg_keras.files import read_arrays
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.predicting import BrokenImages
from dg_keras.predict.reference_making import extend_reference
from dg_keras.runs.run_data import LoadedData
from dg_keras.runs.run_folder import RunFolder
from dg_keras.training.plan import make_plan
from dg_keras.training.trainer import train_plan
from tests.assess.following import commands_on, job_of
from tests.assess.test_hand_check import write
from tests.training import samples

ODD = "=<b>dark.png"


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def fill_in(sheet, answer):
    rows = rows_of(sheet)
    names = [row["image_name"] for row in rows]
    header = sheet.read_text(encoding="utf-8-sig").splitlines()[0]
    lines = (
        f"{name},{answer(name)},{row['checksum']}" for name, row in zip(names, rows, strict=True)
    )
    sheet.write_text("\n".join([header, *lines]))


def command(run, site, out, *more):
    return ["assess", f"--run={run}", f"--images={site}", f"--out={out}", *more]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A classifier whose training images have moved, and a site: some of them, and a dark one."""
    root = tmp_path_factory.mktemp("assess")
    data, backbone = samples.write_folders(root / "data"), samples.write_backbone(root / "b.keras")
    frozen = {"backbone": backbone, "freeze": "all", "scale_features": True, "augment": ()}
    dg.train(samples.config_for(data, root / "run", **frozen))
    shutil.copytree(data / "cartoon", root / "site")
    pixels = np.asarray(Image.open(next((root / "site").rglob("0.png"))).convert("RGB"))
    Image.fromarray(pixels // 40).save(root / "site" / ODD)
    data.rename(root / "moved")
    return root


@pytest.fixture(scope="module")
def run(root):
    return dg.load_run(root / "run")


@pytest.fixture(scope="module")
def features_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("vectors")
    data = samples.write_features(root / "data")
    config = samples.config_for(data, root / "run", leave_out_sources=True)
    loaded = LoadedData()
    train_plan(make_plan(config, loaded), loaded)  # As a sweep does.
    return root / "run"


def test_the_command_writes_what_it_prints_without_the_training_images(root, run, tmp_path, capsys):
    assert main(command(run.path, root / "site", tmp_path, "--json")) == 0
    found, rows = json.loads(capsys.readouterr().out), rows_of(tmp_path / "images.csv")
    assert found["images"] == len(rows) == 25
    assert list(rows[0])[:4] == ["image_name", "label", "novelty", "unfamiliar"]
    (odd,) = [row for row in rows if row["unfamiliar"] == "1"]
    assert odd["image_name"] == f"'{ODD}" and "darker" in odd["reasons"]
    assert [row["label"] for row in rows] == [item.label for item in run.predict(root / "site")]
    assert found["unfamiliar"] == run.unfamiliar == 1
    accuracy = found["accuracy"]
    assert 0 <= accuracy["low"] < accuracy["estimate"] < accuracy["high"] <= 1
    assert accuracy["basis"] == "unlabelled"
    assert accuracy["left_out_errors"].keys() == {"cartoon", "neon", "painting"}
    assert accuracy["left_out_sources"] is None
    names = {row["image_name"] for row in rows if row is not odd}
    assert {row["image_name"] for row in rows_of(tmp_path / "to_label.csv")} == names
    assert {row["label"] for row in rows_of(tmp_path / "to_check.csv")} == {""}

    page = (tmp_path / "assessment.html").read_text(encoding="utf-8")
    assert "=&lt;b&gt;dark.png" in page and ODD not in page
    assert page.count('src="data:image/jpeg') == page.count("src=") == 1
    assert "://" not in page and "<script" not in page
    assert not {"names", "pictures"} & read_arrays(run.path / "reference.npz").keys()


def test_training_images_are_shown_only_on_request_and_from_the_data(root, run, tmp_path):
    with pytest.raises(dg.UserError, match="needs the training data"):
        run.assess(root / "site", out=tmp_path, neighbours=True)
    more = "--neighbours", f"--dataset={root / 'moved'}"
    assert main(command(run.path, root / "site", tmp_path, *more)) == 0
    page = (tmp_path / "assessment.html").read_text(encoding="utf-8")
    assert page.count("src=") == 3 and page.count("Training: ") == 2


def test_no_file_names_a_folder(root, run, tmp_path):
    folders = [shutil.copytree(root / "site", tmp_path / "my plots/a"), tmp_path / "my plots/b"]
    folders[1].mkdir()
    (folders[1] / "broken.png").write_bytes(b"cut short")
    out = tmp_path / "my plots/out"
    for images, into in ((folders, out / "both"), (folders[0], out / "one")):
        with suppress(BrokenImages):
            run.assess(images, out=into)
        assert "to_check.csv" in (into / "assessment.html").read_text(encoding="utf-8")
    assert rows_of(out / "both/images.csv")[0]["image_name"].removeprefix("'").startswith("a/")
    for path in filter(Path.is_file, out.rglob("*")):
        assert not re.search(b"my plots|pytest-|assess0", path.read_bytes()), path


def test_copies_are_neither_counted_nor_drawn(root, run, tmp_path):
    site = shutil.copytree(root / "site", tmp_path / "site")
    run.assess(site, out=tmp_path / "before")
    shutil.copytree(root / "site", site / "backup")
    assert run.assess(site, out=tmp_path / "after")["images"] == 25
    assert rows_of(tmp_path / "after/to_check.csv") == rows_of(tmp_path / "before/to_check.csv")


@pytest.mark.parametrize("name", ["estimates.csv", "images.csv", "assessment.html"])
def test_an_edited_result_is_not_replaced(name, root, run, tmp_path):
    run.assess(root / "site", out=tmp_path)
    edited = (tmp_path / name).read_text("utf-8").replace("\n", ",mine\n")
    (tmp_path / name).write_text(edited, "utf-8")
    with pytest.raises(dg.UserError, match=f"{name}, which has been changed"):
        run.assess(root / "site", out=tmp_path)
    assert (tmp_path / name).read_text("utf-8") == edited


def test_a_folder_without_receipts_is_assessed_again_and_loses_nothing(root, run, tmp_path):
    run.assess(root / "site", out=tmp_path)
    shutil.rmtree(tmp_path / outputs.RECEIPTS)
    (tmp_path / "estimates.csv").write_text("mine")
    sheet = tmp_path / "to_check.csv"
    names = [row["image_name"] for row in rows_of(sheet)]
    sheet.write_text("\n".join(["image_name,label", *(f"{n},{run.classes[0]}" for n in names)]))
    with pytest.raises(dg.UserError, match="another site's"):
        run.assess([np.zeros((40, 50, 3), np.uint8)], out=tmp_path)
    assert run.assess(root / "site", out=tmp_path, checked=sheet)["checked"]["as_drawn"]
    assert (tmp_path / "estimates.kept-1.csv").read_text() == "mine"
    assert rows_of(tmp_path / "estimates.csv")[0]["checked"] == "25"


def test_the_models_own_answers_are_no_hand_check(root, run, tmp_path):
    run.assess(root / "site", out=tmp_path)
    with pytest.raises(dg.UserError, match="the model's own"):
        run.assess(root / "site", checked=tmp_path / "images.csv")


def test_a_folder_that_another_command_is_writing_is_left_alone(root, run, tmp_path):
    with outputs.claimed([tmp_path / "images.csv"]), pytest.raises(dg.UserError, match="Another"):
        run.assess(root / "site", out=tmp_path)
    assert not list(tmp_path.glob("*.csv"))


def test_a_hand_check_of_training_images_is_no_test(root, run, tmp_path):
    run.assess(root / "moved/cartoon", out=tmp_path)
    fill_in(sheet := tmp_path / "to_check.csv", lambda name: Path(name).parent.name)
    found = run.assess(root / "moved/cartoon", out=tmp_path, checked=sheet)
    assert (found["verdict"], found["accuracy"]["basis"]) == ("doubtful", "trained_on")
    assert "not valid" in (tmp_path / "assessment.html").read_text(encoding="utf-8")


def test_predict_counts_the_unfamiliar_and_points_to_assess(root, run, tmp_path, capsys, caplog):
    assert main(["predict", *command(run.path, root / "site", tmp_path / "a.csv")[1:]]) == 0
    assert (
        "1 of 25 images was unfamiliar to the model. `dg-keras assess`" in capsys.readouterr().out
    )
    run.predict([root / "site" / ODD])
    assert "1 of 1 image was unfamiliar" in caplog.text


def test_checking_by_hand_needs_no_model_and_keeps_the_sheet(root, run, tmp_path):
    run.assess(unseen := root / "moved/sketch", out=tmp_path)
    fill_in(sheet := tmp_path / "to_check.csv", lambda name: Path(name).parent.name)
    filled, arguments = sheet.read_bytes(), command(run.path, unseen, tmp_path, "--json")
    script = (
        f"import sys, dg_keras.cli as cli; assert cli.main({[*arguments, f'--checked={sheet}']}) "
        "== 0; assert 'tensorflow' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = {row["image_name"]: row["label"] for row in rows_of(tmp_path / "images.csv")}
    right = np.mean([said[row["image_name"]] == row["label"] for row in rows_of(sheet)])
    accuracy = json.loads(done.stdout)["accuracy"]
    assert (accuracy["basis"], accuracy["estimate"]) == ("checked", pytest.approx(right, abs=1e-3))
    assert f"right on about {right:.0%}" in (tmp_path / "assessment.html").read_text("utf-8")
    run.assess(unseen, out=tmp_path)
    assert sheet.read_bytes() == filled


def test_the_classes_that_the_page_saves_are_a_hand_check(root, run, tmp_path):
    folders = sorted((root / "moved/sketch").iterdir())
    run.assess(folders, out=tmp_path)
    job = job_of(tmp_path / "check.html")
    assert job["classes"] == [*run.classes, "other"]
    assert not any(photo["start"] for photo in job["photos"])
    rows = [
        (x["path"], Path(x["path"]).parent.name, "s", x["checksum"]) for x in job["photos"][:12]
    ]
    write(tmp_path / job["csvName"], "image_name,label,domain,checksum", rows)
    assert main(commands_on(tmp_path)[0]) == 0
    accuracy = rows_of(tmp_path / "estimates.csv")[0]
    assert (accuracy["basis"], accuracy["checked"]) == ("checked", "12")


def test_a_retaken_image_is_assessed_anew_and_a_broken_one_is_named(root, run, tmp_path):
    site = shutil.copytree(root / "site", tmp_path / "site")
    assert run.assess(site, out=tmp_path / "out")["unfamiliar"] == 1
    shutil.copy(next(site.rglob("1.png")), site / ODD)
    assert run.assess(site, out=tmp_path / "out")["unfamiliar"] == 0
    (site / ODD).write_bytes(b"cut short")
    with pytest.raises(BrokenImages, match=r"dark\.png") as caught:
        run.assess(site, out=tmp_path / "out")
    assert caught.value.assessment["images"] == len(rows_of(tmp_path / "out/images.csv")) == 24
    assert "could not be read" in (tmp_path / "out/assessment.html").read_text(encoding="utf-8")
    with pytest.raises(dg.UserError, match=r"(?s)None of the images.*dark.png"):
        run.assess(site / ODD)


def test_a_sheet_is_refused_for_another_site_with_the_same_file_names(root, run, tmp_path):
    sheet, other = tmp_path / "out/to_check.csv", shutil.copytree(root / "site", tmp_path / "other")
    for path in other.rglob("*.png"):
        Image.open(path).rotate(90).save(path)
    run.assess(root / "site", out=sheet.parent)
    with pytest.raises(dg.UserError, match="made from other data"):
        run.assess(other, out=sheet.parent)
    fill_in(sheet, lambda name: run.classes[0])
    for keys in ({"out": sheet.parent}, {"checked": shutil.copy(sheet, tmp_path / "sent.csv")}):
        with pytest.raises(dg.UserError, match="seems to be another site's"):
            run.assess(other, **keys)
    assert run.assess(root / "site", checked=tmp_path / "sent.csv")["checked"]["images"] == 25


def test_without_a_folder_nothing_is_written_or_named(root, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = run.assess([np.zeros((40, 50, 3), np.uint8)])
    (image,) = found.each_image()
    assert image.unfamiliar and found["verdict"] == "unfamiliar"
    assert str(found).startswith("Do not trust") and ".csv" not in str(found)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "out", "options", "cause"),
    [
        ("images.csv", ".", {}, "Will not overwrite .*images.csv"),
        ("taken", "taken/inner", {}, "taken is not a folder"),
        ("notes.txt", "RUN/checkpoint/mine", {}, "part of the run"),
        ("notes.txt", ".", {"threshold": 0.3}, "no boxes"),
        ("notes.txt", ".", {"checked": "absent.csv"}, "absent.csv"),
    ],
)
def test_a_mistake_is_named_and_costs_nothing(file, out, options, cause, root, run, tmp_path):
    (tmp_path / file).write_text(mine := "image_name,label\na.png,mine\n")
    with pytest.raises(dg.UserError, match=cause):
        run.assess(root / "site", out=tmp_path / out.replace("RUN", str(run.path)), **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == [mine]


@pytest.mark.parametrize("heading", [",label", ""])
def test_labels_added_to_the_list_to_label_are_kept(heading, root, run, tmp_path, caplog):
    mine = f"image_name,novelty,uncertainty{heading}\na,1,1,b\n"
    (tmp_path / "to_label.csv").write_text(mine)
    run.assess(root / "site", out=tmp_path)
    assert (tmp_path / "to_label.csv").read_text() == mine and "is kept" in caplog.text


def test_an_older_run_makes_its_reference_or_says_what_is_missing(root, run, tmp_path):
    older = dg.load_run(shutil.copytree(run.path, tmp_path / "older"))
    (older.path / "reference.npz").write_bytes(b"damaged")
    assert len(older.predict(root / "site")) == 25 and older.unfamiliar is None
    with pytest.raises(dg.UserError, match=r"(?s)needs the training data.*/data.*--dataset"):
        older.assess(root / "site")
    assert older.assess(root / "site", dataset=root / "moved") == run.assess(root / "site")
    assert dg.load_run(older.path).model.reference.cut == run.model.reference.cut


def test_a_reference_from_changed_data_is_not_kept(features_run, tmp_path, caplog):
    run = dg.load_run(shutil.copytree(features_run, tmp_path / "run"))
    (samples.write_features(tmp_path / "data") / "c_features.hdf5").unlink()
    assert run.assess(np.eye(6), dataset=tmp_path / "data")["source_domains"] == 2
    assert "has changed" in caplog.text and not (run.path / "reference.npz").exists()


def test_a_sweeps_run_of_features_is_assessed_from_a_bounded_sample(
    features_run, tmp_path, monkeypatch
):
    run = dg.load_run(shutil.copytree(features_run, tmp_path / "run"))
    assert not (run.path / "reference.npz").exists()
    monkeypatch.setattr(survey, "MOST_SAMPLED", 20)
    rows = np.concatenate([np.tile(3 * np.eye(3, 6), (30, 1)), [[-3, -3, -3, 0, 0, 0]]])
    found = run.assess(rows, out=tmp_path / "out")
    assert [image.image_name for image in found.each_image() if image.unfamiliar] == ["90"]
    assert len(found.survey.features) <= 21 and found.survey.sampled.max() > 45
    assert (run.path / "reference.npz").exists()


def test_an_adapted_run_knows_its_site(root, run, tmp_path):
    noise = np.random.default_rng(0).integers(0, 4, (8, 32, 32, 3), np.uint8)
    site = noise + np.array([0, 9, 0], np.uint8)
    new = RunFolder(shutil.copytree(run.path, tmp_path / "adapted"))
    named = GivenImages.of([*site[:6], b"broken"]).named
    extend_reference(run.model, new, named, "cellar")
    assert run.assess(site[6:])["unfamiliar"] == 2
    assert dg.load_run(new.path).assess(site[6:])["unfamiliar"] == 0


def test_the_left_out_sources_lead_and_images_of_no_class_are_named(
    features_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(unlabelled, "FAR", 1)  # With only six features, nothing lies much farther.
    run = dg.load_run(shutil.copytree(features_run, tmp_path / "run"))
    stored, page = run.results["left_out_sources"], tmp_path / "out/assessment.html"
    rows = np.concatenate(
        [np.tile(3 * np.eye(3, 6), (8, 1)), np.tile([-3, -3, -3, 0, 0, 0], (6, 1))]
    )
    found = run.assess(rows + np.random.default_rng(0).normal(0, 0.1, rows.shape), out=page.parent)
    accuracy, text = found["accuracy"], page.read_text(encoding="utf-8")
    assert accuracy["left_out_sources"] == {k: stored[k] for k in ("mean", "worst", "domains")}
    assert f"{stored['mean']:.0%} on average, and {stored['worst']:.0%} at the worst" in text
    assert sorted(accuracy["no_class"]["examples"]) == list(map(str, range(24, 30)))
    assert accuracy["estimate"] <= 0.8 and found["verdict"] == "doubtful"
    assert "may show none" in text and "Images that seem to fit no class" in text

    reference = run.model.reference
    for domain, value in stored["domains"].items():
        right = (reference.left_out_labels == reference.labels)[reference.domains == domain]
        assert right.mean() == pytest.approx(value, abs=0.1)


def test_with_one_source_the_cut_and_the_range_are_called_weaker(tmp_path):
    data = samples.write_features(tmp_path / "data")
    dg.train(samples.config_for(data, tmp_path / "run", unseen="a,c,sketch", steps=2))
    found = dg.load_run(tmp_path / "run").assess(np.eye(6))
    assert "cut for unfamiliar images is weaker" in str(found) and "wide guess" in str(found)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"tile": True, "freeze": 3, "views": 1}])
def test_a_detectors_totals_are_corrected_by_plot(changes, tmp_path):
    boxes, out = samples.write_boxes(tmp_path / "site"), tmp_path / "out"
    changes = {"steps": 1, "augment": "flip", "devices": 1, **changes}
    dg.train(samples.detection_config(boxes, tmp_path / "run", **changes))
    run, site = dg.load_run(tmp_path / "run"), boxes.parent
    counts = {item.image_name: item.count for item in run.predict(site, threshold=0.0)}
    lines = (f"{name},{name[0] == 'n'},0.5" for name in counts)
    (tmp_path / "plots.csv").write_text("\n".join(["image_name,plot,area_m2", *lines]))
    options = {"out": out, "side_csv": tmp_path / "plots.csv", "total_by": "plot", "threshold": 0.0}

    found = run.assess(site, **options)
    assert found["total"]["predicted"] == sum(counts.values()) > 0
    assert {row["image_name"]: int(row["count"]) for row in rows_of(out / "images.csv")} == counts
    assert "estimate" not in found["total"] and "accuracy" not in found
    (left_out,), (scored,) = found["total"]["left_out"]["domains"], run.results["unseen"]
    assert left_out["domain"] == scored and str(found).startswith("Unchecked total")
    assert found["unfamiliar"] == run.unfamiliar
    assert not any(i.unfamiliar for i in found.each_image() if i.image_name.startswith("cartoon"))
    names = [row["image_name"] for row in rows_of(out / "to_check.csv")]
    lines = (f"{name},{2 * counts[name]}" for name in names)
    (tmp_path / "counted.csv").write_text("\n".join(["image_name,count", *lines]))
    found = run.assess(site, checked=tmp_path / "counted.csv", **options)
    total = found["total"]
    assert total["predicted"] < total["low"] <= 2 * total["predicted"] <= total["high"]
    assert len(found["groups"]) == 2 and "per m²" in str(found)
    assert total["status"] == "checked" and "left_out" not in total
    assert "<h1>Use the corrected total" in (out / "assessment.html").read_text(encoding="utf-8")
    assert run.assess(site, **options | {"threshold": 1.0})["total"]["predicted"] == 0
