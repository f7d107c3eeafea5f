"""The galleries of `predict --draw` and `evaluate --draw`, from given predictions."""

import os
import subprocess
import sys
from html.parser import HTMLParser
from urllib.parse import unquote_to_bytes

import numpy as np
import pytest
from PIL import Image, ImageDraw

from dg_keras.config.keys import Config
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.evaluation import score_file
from dg_keras.pages import gallery
from dg_keras.pages.drawing import PREDICTED_COLOUR, TRUE_COLOUR, Overlay

TWO = Prediction(("ear", "ear", "ear"), [0.9, 0.8, 0.1], [[10, 40, 30, 60]] * 3)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.cards, self._inside = set(), [], [], False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key == "href"]
        if tag == "figcaption":
            self._inside = True
            self.cards.append([])

    def handle_endtag(self, tag):
        self._inside &= tag != "figcaption"

    def handle_data(self, data):
        if self._inside:
            self.cards[-1].append(data)


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (120, 80), "grey").save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def draw_all(folder, photo, attempts, classes=("ear",)):
    named = dict.fromkeys(attempts, photo)
    with gallery.gallery_of_predictions(folder, named, classes, 0.5) as draw:
        for name, attempt in attempts.items():
            draw(name, attempt)
    return Page(folder / "gallery.html")


@pytest.mark.parametrize(
    ("classes", "captions"),
    [(["ear"], ["0.90", "0.80"]), (["ear", "weed"], ["ear 0.90", "ear 0.80"])],
)
def test_a_card_has_the_count_and_its_picture_names_only_one_of_several_classes(
    tmp_path, photo, monkeypatch, classes, captions
):
    written = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, at, text, *__: written.append(text))
    page = draw_all(tmp_path / "out", photo, {"a.png": TWO}, classes)
    assert written == captions
    assert page.cards == [["2 counted", *["2 ear"] * (len(classes) > 1), "a.png"]]


def test_odd_names_stay_text_and_still_link(tmp_path, photo):
    names = ["<script>alert(1)</script>.png", 'a "b" #1?%20&.png', "javascript:x.png", "../épi.png"]
    names += [os.fsdecode(b"caf\xe9.png")] * (sys.platform == "linux")
    page = draw_all(tmp_path / "out", photo, dict.fromkeys(names, TWO))
    assert "script" not in page.tags
    assert [card[-1] for card in page.cards][:4] == names[:4]
    page.links.remove("gallery-by-count.html")
    assert not set("#?:") & set("".join(page.links))
    linked = {tmp_path / "out" / os.fsdecode(unquote_to_bytes(link)) for link in page.links}
    assert linked == set((tmp_path / "out").rglob("*.drawn.jpg"))
    assert len(linked) == len(names)


def test_pages_are_written_as_they_fill_and_leave_none_of_an_earlier_gallery(
    tmp_path, photo, monkeypatch
):
    monkeypatch.setattr(gallery, "PER_PAGE", 2)
    out, named = tmp_path / "out", dict.fromkeys("abcde", photo)
    with gallery.gallery_of_predictions(out, named, ["ear"], 0.5) as draw:
        for name in "abcd":
            draw(name, TWO)
        assert len(list(out.glob("*.html"))) == 2
        draw("e", UserError("Broken image e"))
    assert {"gallery.html", "gallery-3.html"} < set(Page(out / "gallery-2.html").links)
    assert Page(out / "gallery-3.html").cards == [["Could not be read", "Broken image e", "e"]]
    draw_all(out, photo, dict.fromkeys("ab", TWO))
    assert {page.name for page in out.glob("*.html")} == {"gallery.html", "gallery-by-count.html"}
    draw_all(out, photo, dict.fromkeys("ab", Prediction(("ear",), [0.9])))
    assert [page.name for page in out.glob("*.html")] == ["gallery.html"]


def test_nothing_covers_the_corner_of_a_counted_picture(tmp_path, photo):
    draw_all(tmp_path / "out", photo, {"a": TWO})
    corner = np.asarray(Image.open(tmp_path / "out/a.drawn.jpg"))[:24, :80]
    np.testing.assert_allclose(corner, 128, atol=3)


def test_further_pages_order_all_images_by_count(tmp_path, photo, monkeypatch):
    monkeypatch.setattr(gallery, "PER_PAGE", 2)
    attempts = {"gone": UserError("Missing image")}
    for name, count in {"a": 2, "b": 0, "c": 10, "d": 2}.items():
        attempts[name] = Prediction(("ear",) * count, [0.9] * count, [[1, 1, 9, 9]] * count)
    assert "gallery-by-count.html" in draw_all(tmp_path, photo, attempts).links
    pages = [Page(tmp_path / f"gallery-by-count{end}.html") for end in ("", "-2", "-3")]
    assert [card[-1] for page in pages for card in page.cards] == [*"cadb", "gone"]
    assert {"gallery.html", "gallery-by-count-2.html", "c.drawn.jpg"} < set(pages[0].links)


def test_a_users_own_page_is_kept(tmp_path, photo):
    (tmp_path / "gallery.html").write_text("<h1>Mine</h1>")
    with pytest.raises(UserError, match="Will not overwrite"):
        draw_all(tmp_path, photo, {"a": TWO})
    with pytest.raises(UserError, match="is not a folder"):
        draw_all(photo / "below", photo, {"a": TWO})


def test_truth_is_blue_and_predictions_pink_at_any_scale():
    overlay = Overlay(TWO, np.array([[60, 40, 100, 60]]))
    drawn = overlay.on(Image.new("RGB", (60, 40)), 0.5, words=False)
    assert (drawn.getpixel((5, 25)), drawn.getpixel((30, 25))) == (PREDICTED_COLOUR, TRUE_COLOUR)


def test_boxes_are_ranked_by_what_is_drawn_and_need_no_tensorflow(tmp_path, photo):
    for name in "abc":
        (tmp_path / f"{name}.png").write_bytes(photo.read_bytes())
    rows = [f"{name}.png,north,0 0 20 20;50 50 70 70" for name in ("a", "b", "c", "gone")]
    (tmp_path / "data.csv").write_text("\n".join(["image_name,domain,BoxesString", *rows]))
    rows = ["a.png,.4,0,0,20,20", "a.png,.4,50,50,70,70", "b.png,.9,0,0,20,20", "c.png,.2,0,0,9,9"]
    rows += ["gone.png,.9,0,0,20,20", "gone.png,.9,90,0,99,20"]
    (tmp_path / "said.csv").write_text("\n".join(["image_name,score,x1,y1,x2,y2", *rows]))
    program = (
        "import sys; from dg_keras.cli import main\n"
        "try: main()\n"
        "finally: assert 'tensorflow' not in sys.modules"
    )
    flags = ["--dataset=data.csv", "--predictions=said.csv", "--count_threshold=.3", "--draw=out"]
    command = [sys.executable, "-c", program, "evaluate", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "1 image not drawn" in done.stderr
    assert [(*card[:2], card[-1]) for card in Page(tmp_path / "out/gallery.html").cards] == [
        ("0 counted, truly 2", "0% match", "c.png"),
        ("2 counted, truly 2", "33% match", "gone.png"),
        ("1 counted, truly 2", "50% match", "b.png"),
        ("2 counted, truly 2", "100% match", "a.png"),
    ]


def test_labels_are_ranked_from_the_surest_mistake_to_the_surest_hit(tmp_path, photo):
    for name in ("cat/1", "cat/2", "cat/3", "dog/4", "dog/5"):
        (path := tmp_path / f"data/north/{name}.png").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo.read_bytes())
    rows = ["1.png,cat,.9", "2.png,dog,.6", "3.png,cat,.7", "4.png,cat,.8"]
    (said := tmp_path / "said.csv").write_text("\n".join(["image_name,label,score", *rows]))
    config = Config(dataset=str(tmp_path / "data"))
    score_file(config, said, None, draw=tmp_path / "out")
    assert [card[0] for card in Page(tmp_path / "out/gallery.html").cards] == [
        "cat 0.80, truly dog",
        "dog 0.60, truly cat",
        "no prediction, truly dog",
        "cat 0.70, truly cat",
        "cat 0.90, truly cat",
    ]
    with pytest.raises(UserError, match="could be read as data"):
        score_file(config, said, None, draw=tmp_path / "data/drawn")
