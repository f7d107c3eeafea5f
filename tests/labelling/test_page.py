"""The page for marking, worked in real Chromium."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.data.prediction import Prediction
from dg_keras.labelling import page as page_module
from dg_keras.labelling.page import write_page
from tests.browser import Person, saved_rows

both_ways = pytest.mark.parametrize("by_touch", [False, True], ids=["mouse", "touch"])


@pytest.fixture
def page(photos, tmp_path):
    return dg.label(photos, out=tmp_path / "field", classes="ear,weed")


def examples_in(file):
    """What `train` reads of a saved file, by each photo's name."""
    dataset = dg.load_dataset(file)
    assert not dataset.problems and not any(example.split for example in dataset.examples)
    return {example.source.name: example for example in dataset.examples}


@both_ways
def test_dots_survive_a_reload_and_only_done_photos_are_saved(visit, page, photos, by_touch):
    person = visit(page, by_touch)
    for place in [(20, 30), (100, 75), (150, 20), (100, 75)]:
        person.click(*place)
    person.press("weed")
    person.click(180, 130)
    person.click(60, 120)
    person.press("Undo")
    person.reload()
    assert person.classes == ["ear: 2", "weed: 1"]
    person.press("Done")
    person.press("Empty")
    person.click(50, 50)
    person.reload()
    assert (person.photo, person.reads("progress")) == ("c.png", "2 of 3 done")

    found = examples_in(person.save())
    assert "not done: 1 photo" in person.reads("message")
    assert [(e.source, e.domain) for e in found.values()] == [
        (photos / name, "north") for name in ("a.png", "b.png")
    ]
    np.testing.assert_allclose(found["a.png"].points, [(20, 30), (150, 20), (180, 130)], atol=1)
    assert found["a.png"].box_labels == ("ear", "ear", "weed")
    assert len(found["b.png"].points) == 0
    person.press("Previous")
    assert person.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    for button in person.page.locator("button:visible").all():
        box = button.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= person.page.viewport_size["width"]


@both_ways
def test_boxes_are_dragged_from_any_corner_and_removed_by_a_click(visit, photos, by_touch):
    person = visit(dg.label(photos, out=photos.parent, marks="boxes"), by_touch)
    for corners in [(90, 80, 20, 10), (30, 20, 60, 50), (120, 140, 190, 100)]:
        person.drag(*corners)
    person.click(40, 30)  # Of the two boxes here, the smaller goes.
    person.press("Done")
    person.press("Empty")
    found = examples_in(person.save())
    expected = [(20, 10, 90, 80), (120, 100, 190, 140)]
    np.testing.assert_allclose(found["a.png"].boxes, expected, atol=1)
    assert len(found["b.png"].boxes) == 0


@both_ways
def test_zooming_and_moving_add_no_mark_and_keep_places_true(visit, page, by_touch):
    person = visit(page, by_touch)
    (x, y), before = person.on_screen(100, 75), person.on_screen(110, 75)[0]
    if by_touch:
        person.slide([(x - 20, y), (x + 20, y)], [(x - 60, y), (x + 60, y)])
    else:
        person.page.mouse.move(x, y)
        person.page.mouse.wheel(0, -150)
    assert person.on_screen(110, 75)[0] - person.on_screen(100, 75)[0] > 1.3 * (before - x)
    target = person.on_screen(85, 75)
    person.drag(100, 75, 85, 75, button="right")
    np.testing.assert_allclose(person.on_screen(100, 75), target, atol=1.5)
    person.click(110, 80)
    person.press("Done")
    np.testing.assert_allclose(examples_in(person.save())["a.png"].points, [(110, 80)], atol=0.5)


def test_a_key_or_a_tap_gives_a_class_and_names_stay_text(visit, photos, tmp_path):
    classes = ["</script><b>x", '=1+1; "épi"', "-ve"]
    names = ["<img src=x onerror=alert(1)>.png", 'b, "#1?%20".png', "é & c.png"]
    for old, new in zip(sorted(photos.iterdir()), names, strict=True):
        old.rename(photos / new)
    page = dg.label(photos, out=tmp_path / "field", classes=classes, marks="labels")
    person = visit(page, by_touch=True)
    assert (person.classes, person.photo) == (classes, names[0])
    person.page.keyboard.press("2")
    person.wait()
    person.press("-ve")
    person.press("<b>x")
    saved = person.save()
    assert not any(cell.startswith(tuple("=+-@")) for r in saved_rows(saved) for cell in r.values())
    labels = {name: example.label for name, example in examples_in(saved).items()}
    assert labels == dict(zip(names, [*classes[1:], classes[0]], strict=True))
    text, other = saved.read_bytes(), visit(page)
    other.open(saved)
    assert other.save().read_bytes() == text


def test_a_saved_file_opens_in_another_browser_also_after_a_spreadsheet(visit, page, tmp_path):
    person = visit(page)
    person.click(20.5, 30)
    person.page.keyboard.press("2")
    person.drag(100, 100, 140, 120)
    person.page.keyboard.press("Enter")
    person.wait()
    person.press("Empty")
    saved = person.save()
    np.testing.assert_allclose(examples_in(saved)["a.png"].points, [(20.5, 30), (120, 110)], atol=1)
    text = saved.read_text("utf-8-sig")

    german = text.replace(",", ";").replace(".", ",").replace(",png", ".png").replace("\n", "\r\n")
    moved = text.replace(str(tmp_path), "D:\\work").replace("weed", "Weed")
    for content, encoding in [(german.replace(",5 ", ".5 "), "utf-16"), (moved, "utf-8")]:
        (file := tmp_path / "again.csv").write_text(content, encoding, newline="")
        other = visit(page)
        assert other.open(file) == "Opened the marks of 2 photos."
        other.reload()
        assert other.save().read_text("utf-8-sig") == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("image_name,count\na.png,3", "columns x and y"),
        ("image_name,x,y\na.png,5,5\nb.png,900,5", "Row 3"),
        ("image_name,x,y\nother.png,5,5", "none of the photos"),
        ("image_name,x,y,checksum\na.png,5,5,img-000000000000", "none of the photos"),
    ],
)
def test_a_wrong_file_changes_nothing(visit, page, tmp_path, content, cause):
    (tmp_path / "wrong.csv").write_text(content)
    person = visit(page)
    assert cause in person.open(tmp_path / "wrong.csv")
    assert person.reads("progress") == "0 of 3 done"


def test_a_corrected_photo_stays_done_until_it_is_reopened(visit, page):
    person = visit(page)
    for place in [(20, 30), (90, 90)]:
        person.click(*place)
        person.press("Done")
        person.press("Previous")
    assert len(saved_rows(person.save())) == 2
    person.press("Reopen")
    assert (person.reads("progress"), person.classes[0]) == ("0 of 3 done", "ear: 2")


def test_folders_that_divide_the_photos_keep_their_splits(visit, photos, tmp_path):
    (tmp_path / "train").mkdir()
    (photos / "a.png").rename(tmp_path / "train/a.png")
    person = visit(dg.label(tmp_path, out=tmp_path / "field"))
    for _ in range(3):
        person.click(9, 9)
        person.press("Done")
    splits = {e.source.name: e.split for e in dg.load_dataset(person.save()).examples}
    assert splits == {"a.png": "train", "b.png": "test", "c.png": "test"}


def test_opening_a_file_asks_before_it_replaces_marks(visit, page, tmp_path):
    (tmp_path / "old.csv").write_text("image_name,x,y,label\na.png,5,5,weed\nb.png,9,9,ear")
    person = visit(page)
    person.click(50, 50)
    person.open(tmp_path / "old.csv")  # The question is dismissed.
    assert (person.classes, person.reads("progress")) == (["ear: 1", "weed: 0"], "1 of 3 done")


def test_work_outlasts_a_new_page_and_reaches_other_tabs_but_no_other_page(visit, page, photos):
    person = visit(page)
    context = person.page.context
    tab = Person(context, page, person.downloads)
    person.click(50, 50)
    tab.page.get_by_text("ear: 1").wait_for()
    (photos / "a.png").rename(photos / "z.png")
    dg.label(photos, out=page.parent, classes="ear,weed")
    person.reload()
    assert person.page.locator("option").last.text_content() == "3. z.png (not done)"
    write_page(page.with_name("check.html"), {"z.png": photos / "z.png"}, ["ear"], "points")
    assert Person(context, page.with_name("check.html"), person.downloads).classes == ["ear: 0"]


def test_a_browser_that_keeps_nothing_says_so_and_still_saves(visit, page):
    person = visit(page, before="indexedDB.open = () => { throw new Error('blocked') }")
    assert person.page.get_by_role("alert").is_visible()
    person.click(50, 50)
    person.press("Done")
    assert len(saved_rows(person.save())) == 1


def test_a_models_marks_count_only_once_they_are_accepted(visit, photos, tmp_path):
    named = {path.name: path for path in sorted(photos.iterdir())}
    answer = Prediction(("ear", "ear"), [1, 1], [[0, 0, 20, 40], [80, 80, 99, 99]])
    start = dict.fromkeys(named, answer)
    write_page(tmp_path / "label.html", named, ["ear"], "points", start=start)
    person = visit(tmp_path / "label.html")
    person.click(89.5, 89.5)
    person.press("Done")
    rows = [(Path(r["image_name"]).name, r["x"], r["y"]) for r in saved_rows(person.save())]
    assert rows == [("a.png", "10", "20")]


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png", "turned.tif"])
def test_a_turned_photo_is_shown_upright(visit, tmp_path, name):
    stored, exif = Image.new("RGB", (200, 100)), Image.Exif()
    stored.paste("red", (0, 0, 40, 40))
    exif[274] = 6  # The top left corner is seen at the top right.
    stored.save(tmp_path / name, exif=exif)
    person = visit(dg.label(tmp_path / name, out=tmp_path / "field"))
    place = person.on_screen(80, 20)
    person.page.screenshot(path=tmp_path / "seen.png")
    assert Image.open(tmp_path / "seen.png").getpixel(tuple(map(round, place)))[0] > 240
    person.click(80, 20)
    person.press("Done")
    np.testing.assert_allclose(examples_in(person.save())[name].points, [(80, 20)], atol=1)


def test_a_large_page_finds_its_photos_after_both_have_moved(visit, photos, monkeypatch, tmp_path):
    monkeypatch.setattr(page_module, "MOST_EMBEDDED", 0)
    (photos / "a.png").rename(photos / "a #1%.png")
    page = dg.label(photos, out=photos.parent / "field")
    assert page.stat().st_size < (photos / "b.png").stat().st_size
    assert visit(shutil.copy(page, tmp_path)).photo == "a #1%.png"
    photos.parent.rename(tmp_path / "moved")
    assert visit(tmp_path / "moved/field/label.html").photo == "a #1%.png"


def test_more_work_than_local_storage_holds_is_kept(visit, tmp_path):
    named = {f"{at}.png": tmp_path / f"{at}.png" for at in range(120)}
    for at, path in enumerate(named.values()):
        Image.new("RGB", (200, 150), (at, 0, 0)).save(path)
    name = "a wheat head that has a long name " * 6 + "indeed"
    rows = [f"{photo},{x},{x / 2},{name}" for photo in named for x in range(200)]
    (tmp_path / "many.csv").write_text("\n".join(["image_name,x,y,label", *rows]))
    write_page(tmp_path / "label.html", named, [name], "points")
    person = visit(tmp_path / "label.html")
    person.open(tmp_path / "many.csv")
    person.reload()
    assert (person.reads("progress"), person.classes) == ("120 of 120 done", [f"{name}: 200"])
