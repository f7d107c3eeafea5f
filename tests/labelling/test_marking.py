"""The verb `label`: what goes on the page, in which order, and what is refused."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.labelling import marking
from tests.data.samples import HEIC, put
from tests.predict.conftest import run_folder, windows_seen  # noqa: F401
from tests.training import samples


def job_of(page):
    text = page.read_text(encoding="utf-8")
    return json.loads(re.search('"application/json">(.*?)</script>', text)[1])


def test_the_command_needs_no_tensorflow_and_names_what_it_leaves_out(photos, tmp_path):
    shutil.copy(photos / "a.png", photos / "a copy.png")
    Image.open(photos / "a.png").rotate(180).save(cut := photos / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:5000])
    program = "import sys, dg_keras.cli as c; assert not c.main() and 'keras' not in sys.modules"
    words = ["label", "--images", photos, "--out", "my field", "--classes", "ear, weed,ear"]
    done = subprocess.run(
        [sys.executable, "-c", program, *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    job = job_of(tmp_path / "my field/label.html")
    assert [photo["name"] for photo in job["photos"]] == ["a.png", "b.png", "c.png"]
    assert (job["kind"], job["classes"]) == ("points", ["ear", "weed"])
    assert "a copy.png" in done.stderr and "cut short" in done.stderr
    assert f"{job['csvName']}' --out 'my field/run'" in done.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--marks=point", "Did you mean 'points'"),
        ("--marks=labels --classes=rust", "two classes or more"),
        ("--threshold=0.5", "--threshold goes with --run"),
        ("--run=nowhere", "not a run folder"),
    ],
)
def test_a_mistake_writes_nothing(photos, tmp_path, capsys, flags, cause):
    assert main(["label", f"--images={photos}", f"--out={tmp_path}/field", *flags.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "field").exists()


def test_no_page_is_written_without_a_readable_image(tmp_path):
    (tmp_path / "a.jpg").write_text("no picture")
    with pytest.raises(dg.UserError, match="None of the images"):
        dg.label(tmp_path, out=tmp_path / "field")


def test_the_page_of_other_photos_is_kept(photos, tmp_path):
    page = dg.label(photos / "a.png", out=tmp_path / "field")
    with pytest.raises(dg.UserError, match="made from other data"):
        dg.label(photos / "b.png", out=page.parent)
    assert len(job_of(dg.label(photos, out=page.parent))["photos"]) == 3


@pytest.mark.parametrize("header", ["x,y,label", "xmin,ymin,xmax,ymax,label", "label"])
def test_marks_are_not_trained_on_with_a_photo_that_has_changed(photos, tmp_path, capsys, header):
    rows = [f"image_name,{header},domain,checksum"]
    for photo in job_of(dg.label(photos, out=tmp_path / "field"))["photos"]:
        cells = [*["20", "30", "60", "70"][: header.count(",")], photo["name"][0]]
        rows.append(",".join([photo["path"], *cells, photo["domain"], photo["checksum"]]))
    (saved := tmp_path / "saved.csv").write_text("\n".join(rows))
    words = ["check", f"--dataset={saved}", f"--sheets={tmp_path / 'sheets'}"]
    assert main(words) == 0 and "--domain_pattern" not in capsys.readouterr().out
    Image.open(photos / "b.png").rotate(180).save(photos / "b.png")
    assert main(words) != 0
    assert "b.png is not the picture that was marked" in "".join(capsys.readouterr())
    saved.write_text("\n".join(rows).replace(rows[2].rpartition(",")[2], "same"))
    assert main(words) == 0


def test_a_classifier_suggests_its_labels_and_offers_its_own_images_last(tmp_path):
    data = samples.write_folders(tmp_path / "data", per_class=4)
    config = samples.config_for(data, tmp_path / "run", steps=1, val_fraction=0)
    run = dg.load_run(dg.train(config)["run"])
    site = [data / "cartoon/circle", data / "sketch"]
    job = job_of(run.label(site, out=tmp_path / "field"))
    assert (job["kind"], job["classes"]) == ("labels", [*run.classes, "other"])
    assert [("/sketch/" in photo["name"]) for photo in job["photos"]] == [True] * 12 + [False] * 4
    answers = {item.image_name: [[item.label]] for item in run.predict(site)}
    assert {photo["name"]: photo["start"] for photo in job["photos"]} == answers
    with pytest.raises(dg.UserError, match="is for classification"):
        run.label(site, out=tmp_path / "field", marks="points")


def test_a_detector_starts_from_the_boxes_that_count(run_folder, tmp_path):  # noqa: F811
    run, site = dg.load_run(run_folder), sorted(run_folder.parent.glob("sketch*.png"))
    reading = {"scale": "off", "threshold": 0.0}
    reading["threshold"] = float(np.median(run.predict(site, **reading)[0].scores))
    answers = {item.image_name: item for item in run.predict(site, **reading)}
    job = job_of(dg.label(site, out=tmp_path, run=run_folder, **reading))
    assert job["kind"] == "boxes" and any(photo["start"] for photo in job["photos"])
    for photo in job["photos"]:
        answer = answers[photo["name"]]
        assert [mark[0] for mark in photo["start"]] == answer.labels
        boxes = np.reshape([mark[1:] for mark in photo["start"]], (-1, 4))
        np.testing.assert_allclose(boxes, answer.boxes, atol=0.06)


def test_a_heic_photo_is_shown_as_an_upright_jpeg_and_saved_by_its_own_name(tmp_path):
    photo = put(tmp_path / "phone/IMG_1.HEIC", HEIC)
    [listed] = job_of(dg.label(photo.parent, out=tmp_path / "page"))["photos"]
    [shown] = map(Image.open, (tmp_path / "page").rglob("*.jpg"))
    assert (shown.format, shown.size) == ("JPEG", (64, 128))
    assert (listed["path"], listed["size"]) == (photo.as_posix(), [64, 128])


def test_a_mosaic_is_offered_as_patches_with_all_their_objects(
    run_folder,  # noqa: F811
    windows_seen,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    from scipy import ndimage

    from tests.geo.files import CENTIMETRE, Affine, write_tiff

    pixels = np.full((600, 800, 3), (20, 120, 40), np.uint8)
    for x, y in np.ndindex(8, 6):
        pixels[100 * y + 30 : 100 * y + 62, 100 * x + 30 : 100 * x + 62] = 255, 0, 0
    mosaic = write_tiff(tmp_path / "field.tif", pixels, CENTIMETRE @ Affine.scale(0.5))
    monkeypatch.setattr(marking, "MOST_PATCHES", 6)
    job = job_of(dg.label(mosaic, out=tmp_path / "field", run=run_folder, marks="points"))
    assert len(job["photos"]) == 6
    for photo in job["photos"]:
        is_red = np.asarray(Image.open(photo["path"]))[..., 0] > 128
        objects = ndimage.label(is_red)[0]
        hit = [objects[int(y), int(x)] for _, x, y in photo["start"]]
        whole = np.flatnonzero(np.bincount(objects.ravel())[1:] > 200) + 1
        assert len(whole) and set(whole) <= set(hit) and 0 not in hit and len(set(hit)) == len(hit)
