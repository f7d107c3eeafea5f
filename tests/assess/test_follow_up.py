"""A detector's assessment, followed as a user would: by its pages and its commands."""

import json
import shlex
import shutil
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.adapt.site_data import read_site
from dg_keras.cli import main
from dg_keras.data.io.bands import BandChoice
from dg_keras.labelling import page as page_module
from tests import browser
from tests.assess.following import commands_on, job_of
from tests.assess.test_hand_check import rows_of, write
from tests.geo.files import feature, ring, write_plots, write_tiff
from tests.predict.conftest import run_folder, windows_seen  # noqa: F401
from tests.predict.test_mosaics import CENTRES, RGBA, field

pytestmark = pytest.mark.usefixtures("windows_seen")


@pytest.fixture(scope="module")
def run(run_folder):  # noqa: F811
    return dg.load_run(run_folder)


def photograph(site, date):
    """Take 24 photos, with red squares that the model sees. Each has one more, which it misses."""
    random = np.random.default_rng(ord(date[-1]))
    for number in range(24):
        pixels = (
            random.integers(0, 256, (10, 10, 1), np.uint8).repeat(10, 0).repeat(10, 1).repeat(3, 2)
        )
        for at in range(1 + number % 5):
            pixels[20:30, 5 + 18 * at : 15 + 18 * at] = 255, 0, 0
        path = site / date / f"plot {number // 3}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def true_count(name):
    return 2 + int(Path(name).stem) % 5


def dot(page, places):
    """Write what the page would save, had each photo been given these dots."""
    job = job_of(page)
    rows = [
        (photo["path"], *place, job["classes"][0] if place[0] != "" else "", "s", photo["checksum"])
        for photo in job["photos"]
        for place in places(photo) or [("", "")]
    ]
    return write(page.with_name(job["csvName"]), "image_name,x,y,label,domain,checksum", rows)


def test_a_season_is_checked_by_the_commands_on_the_page(run, windows_seen, tmp_path, capsys):  # noqa: F811
    site, out = tmp_path / "my trial", tmp_path / "farm"
    photograph(site, "june")
    found = run.assess(site, out=out, total_by="date,plot", scale=0.8, seed=3)
    assert f"--images {shlex.quote(str(site))} --out {out}" in found.steps[-4].split("\n")[1]
    page = (out / "assessment.html").read_text("utf-8")
    assert 'href="check.html"' in page and 'href="label.html"' in page
    assert tmp_path.name not in page
    blind = job_of(out / "check.html")["photos"]
    assert [photo["name"] for photo in blind] == [
        r["image_name"] for r in rows_of(out / "to_check.csv")
    ]
    assert not any(photo["start"] for photo in blind)
    to_label = {photo["name"]: photo["start"] for photo in job_of(out / "label.html")["photos"]}
    for name, marks in to_label.items():
        is_blind = name in {photo["name"] for photo in blind}
        assert len(marks) == (0 if is_blind else true_count(name) - 1)

    def check():
        saved = dot(out / "check.html", lambda photo: [(9, 9)] * true_count(photo["name"]))
        capsys.readouterr()
        assert main([*commands_on(out)[0], "--json"]) == 0
        return saved.name, json.loads(capsys.readouterr().out)

    first_file, first = check()
    assert (first["total"]["status"], first["total"]["model_error"]) == ("checked", -24)
    assert len(first["groups"]) == 8 and not [w for w in first["warnings"] if "checksum" in w]
    page = (out / "assessment.html").read_text("utf-8")
    assert "24 too few, 26%" in page and page.count('<td class="name">june/') == 20
    for row in rows_of(out / "images.csv"):
        assert row["by_hand"] in ("", str(true_count(row["image_name"])))
    assert ["adapt", first_file] in [
        [x[0], Path(x[x.index("--out") - 1]).name] for x in commands_on(out)
    ]

    photograph(site, "july")
    windows_seen.clear()
    later = run.assess(site, out=out, total_by="date,plot", scale=0.8, seed=3)
    assert len(windows_seen) == 24 and later["checked"]["images"] == 20
    second_file, second = check()
    assert second_file != first_file and second["checked"]["images"] > 20
    assert (second["total"]["status"], second["total"]["estimate"]) == ("checked", 2 * 94)
    assert len(windows_seen) == 24
    anew = run.assess(site, total_by="date,plot", scale=0.8)
    assert list(later.each_image()) == list(anew.each_image())
    np.testing.assert_array_equal(later.survey.features, anew.survey.features)


@pytest.mark.parametrize(("out", "copies"), [("jo_private/farm", 0), ("farm", 20)])
def test_large_pages_name_no_folder_and_their_dots_find_moved_photos(
    run, tmp_path, monkeypatch, out, copies
):
    monkeypatch.setattr(page_module, "MOST_EMBEDDED", 0)
    before, after = tmp_path / "before", tmp_path / "after"
    photograph(before / "jo_private/images", "june")
    run.assess(before / "jo_private/images", out=before / out, scale=0.8)
    for file in filter(Path.is_file, (before / out).rglob("*")):
        assert b"jo_private" not in file.read_bytes(), file
    saved = dot(before / out / "check.html", lambda photo: [(9, 9)])
    assert all(example.source.is_file() for example in dg.load_dataset(saved).examples)

    shutil.move(before, after)
    site, photos = after / "jo_private/images", job_of(after / out / "check.html")["photos"]
    shown = [after / out / unquote(photo["addresses"][0]) for photo in photos]
    assert [x.read_bytes() for x in shown] == [(site / x["name"]).read_bytes() for x in photos]
    assert sum("page_pictures" in file.parts for file in shown) == copies
    saved = after / out / saved.name
    assert run.assess(site, out=after / out, checked=saved, scale=0.8)["checked"]["images"] == 20
    labelled = read_site(run.model, site, [saved], [], BandChoice(None, None), 0, 0).labelled
    assert {example.source for example in labelled} == {site / x["name"] for x in photos}


def test_a_mosaics_plots_get_corrected_counts(run, tmp_path):
    mosaic, out = write_tiff(tmp_path / "field.tif", field(), roles=RGBA), tmp_path / "out"
    frames = {"west": (0, 0, 230, 420), "east": (230, 0, 730, 190), "void": (600, 200, 700, 300)}
    plots = write_plots(tmp_path / "p.json", [feature(ring(x), plot=n) for n, x in frames.items()])
    flags = {"out": out, "plots": plots, "training_pixel_size": 0.004}
    found = run.assess(mosaic, **flags)
    run.predict(mosaic, plots=plots, training_pixel_size=0.004)
    *in_plots, outside = (group["total"] for group in found["groups"])
    for total, row in zip(in_plots, run.plots, strict=False):
        assert total["predicted"] == row["count"]
        assert total["area_m2"] == pytest.approx(row["imaged_m2"], rel=1e-3)
    assert len(in_plots) == 2 and outside["predicted"] == len(CENTRES) - 75
    assert "such as void" in str(found) and "such as east" in str(found)

    counts = {row["image_name"]: int(row["count"]) for row in rows_of(out / "images.csv")}

    def twice_as_many(photo):
        left, top, right, bottom = photo["frame"]
        inside = (left + right) / 2, (top + bottom) / 2
        return [inside] * 2 * counts[photo["name"]] + [(right + 1, top)]

    found = run.assess(mosaic, checked=dot(out / "check.html", twice_as_many), **flags)
    assert found["checked"]["by_hand"] == 2 * found["checked"]["by_model"] > 0
    totals = [group["total"] for group in found["groups"]]
    assert sum(total["estimate"] for total in totals) == found["total"]["estimate"]
    for total in totals:
        assert total["predicted"] < total["low"] <= 2 * total["predicted"] <= total["high"]
        assert total["per_m2"]["low"] == pytest.approx(total["low"] / total["area_m2"])
    assert [
        row["plot"] for row in rows_of(out / "estimates.csv") if row["quantity"] == "count"
    ] == [*("", "west", "east", "(outside the plots)")]
    with pytest.raises(dg.UserError, match="cannot be placed on a map"):
        run.assess(np.zeros((40, 40, 3), np.uint8), plots=plots)


def test_the_link_leads_to_a_page_whose_dots_check_the_total(run, tmp_path):
    site, out = tmp_path / "site", tmp_path / "farm"
    photograph(site, "june")
    run.assess(site, out=out, scale=0.8)
    with browser.chromium() as chromium:
        context = chromium.new_context(**browser.PHONE)
        page = context.new_page()
        page.goto((out / "assessment.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.get_by_role("link", name="Open check.html").click()
        assert page.url == (out / "check.html").as_uri()
        page.close()
        person = browser.Person(context, out / "check.html", out, by_touch=True)
        for _ in range(5):
            for at in range(true_count(person.photo)):
                person.click(10 + 15 * at, 60)
            person.press("Done")
        person.save()
    assert main(commands_on(out)[0]) == 0
    total = rows_of(out / "estimates.csv")[0]
    assert (total["basis"], total["checked"], total["estimate"]) == ("checked", "5", "94")
