import base64
import html
import io
import json
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from PIL import ExifTags, Image

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.data.loading import load_dataset
from dg_keras.data.prediction import Prediction
from dg_keras.pages.drawing import PREDICTED_COLOUR, TRUE_COLOUR, Overlay
from dg_keras.pages.gallery import card_of
from dg_keras.study import charts
from dg_keras.study.mistakes import confusion_matrix, find_mistakes
from dg_keras.study.outcome import read_outcome
from tests.browser import chromium_or_skip
from tests.study.fabricated import plan_sweep, write_predicted_run, write_report

DOMAINS = ("<script>", "$x^2$", "plain")
CLASSES = ('"><img src=x>', "dog")
HEADINGS = {
    "Difference from ERM",
    "In and out of distribution",
    "Each domain",
    "Meta-train against meta-test loss",
    "Training loss of each source domain",
    "Domain weights over epochs",
    "Confusion matrices",
    "Worst mistakes",
}
# The report may run no script, so a page around it measures what the browser made of it.
PROBE = """<iframe src="sweep/report.html" width="1280" height="900" onload="
const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
const texts = query => all(query).map(element => element.textContent);
document.body.textContent = JSON.stringify({
  headings: texts('h3'), heads: texts('th'), legends: texts('.legend li'),
  lines: texts('polyline title'), captions: texts('figcaption'), scripts: all('script').length,
  addresses: all('[src], [href]').map(element => (element.getAttribute('src')
    ?? element.getAttribute('href')).slice(0, 5)),
  images: all('img').map(image => image.naturalWidth),
  bars: all('rect').map(bar => [bar.getBBox().width / bar.ownerSVGElement.clientWidth,
    parseFloat(bar.ownerSVGElement.nextElementSibling.textContent) / 100]),
  spill: page.documentElement.scrollWidth - page.documentElement.clientWidth,
})"></iframe>"""
PHONE_PROBE = """<iframe src="sweep/report.html" width="390" height="800" onload="
const page = this.contentDocument, table = page.querySelector('.scroll');
table.scrollLeft = 9999;
document.body.textContent = JSON.stringify({
  scrolled: table.scrollLeft, verdict: page.querySelector('.verdict').getBoundingClientRect(),
  names: [...table.querySelectorAll('td:first-child')].map(
    cell => [cell.innerText, cell.getBoundingClientRect()]),
  spill: page.documentElement.scrollWidth - page.documentElement.clientWidth,
})"></iframe>"""


@pytest.fixture
def sweep(tmp_path):
    """All take dog 0 for the other class. ERM takes dog 1 for it too, and more surely."""
    for domain in DOMAINS:
        for label in CLASSES:
            (place := tmp_path / "data" / domain / label).mkdir(parents=True)
            for number in range(4):
                Image.new("RGB", (20, 10), (60 * number, 0, 0)).save(place / f"{number}.png")
    dataset = load_dataset(tmp_path / "data")
    for run in plan_sweep(tmp_path / "sweep", ["erm", "mldg", "dp"], DOMAINS, 2):

        def predict(example, method=run.method):
            wrong = {"0.png": 0.6, **({"1.png": 0.9} if method == "erm" else {})}
            score = wrong.get(example.source.name)
            return Prediction((CLASSES[0] if score else example.label,), [score or 1])

        config = {"algo": run.method, "seed": run.seed, "unseen": [run.fold]}
        folder = tmp_path / "sweep" / run.folder
        write_predicted_run(folder, dataset, predict, dataset=tmp_path / "data", **config)
    return tmp_path / "sweep"


def picture_at(address):
    return Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2])))


def seen_in_a_browser(sweep, probe):
    tmp_path = sweep.parent
    browser = chromium_or_skip()
    write_report(sweep)
    (tmp_path / "probe.html").write_text(probe)
    switches = (
        *("headless", "no-sandbox", "disable-gpu", "no-first-run", "allow-file-access-from-files"),
        *("disable-background-networking", "disable-component-update", "disable-sync"),
        *("host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={tmp_path}/profile", "dump-dom"),
    )
    command = [browser, *(f"--{switch}" for switch in switches), (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))


def test_a_phone_shows_the_verdicts_and_keeps_the_rows_names_in_view(sweep):
    seen = seen_in_a_browser(sweep, PHONE_PROBE)
    assert seen["scrolled"] > 200 and seen["spill"] == 0
    assert [text for text, _ in seen["names"]] == [
        "erm",
        *(f"{name}\nnot distinguishable" for name in ("mldg", "dp")),
    ]
    assert all(0 <= box["left"] < box["right"] < 200 for _, box in seen["names"])
    assert 0 < seen["verdict"]["bottom"] < 400


def test_a_browser_draws_the_page_and_shows_a_domain_named_script_as_text(sweep):
    seen = seen_in_a_browser(sweep, PROBE)
    assert set(seen["headings"]) >= HEADINGS
    for place in ("heads", "legends", "lines", "captions"):
        assert set(DOMAINS) <= set(seen[place])
    assert CLASSES[0] in seen["heads"]
    assert seen["scripts"] == seen["spill"] == 0
    assert {address for address in seen["addresses"] if address[0] != "#"} == {"data:"}
    assert seen["images"] == [20] * 6
    drawn, printed = np.transpose(seen["bars"])
    assert len(drawn) == 18
    assert drawn == pytest.approx(printed, abs=0.01)


def test_confusions_and_worst_mistakes(sweep):
    found = find_mistakes(read_outcome(sweep), pictures=True)
    assert found.matrices["erm"][0].counts == [[4, 0], [2, 2]]
    assert found.matrices["dp"][0].counts == [[4, 0], [1, 3]]
    cards = found.galleries["plain unseen"]
    assert [(card.name, card.headline, card.details[2]) for card in cards] == [
        ("plain/dog/0.png", f"{CLASSES[0]} 0.60, truly dog", "3 of 3 wrong"),
        ("plain/dog/1.png", f"{CLASSES[0]} 0.90, truly dog", "1 of 3 wrong"),
    ]


def test_pictures_need_no_tensorflow_and_can_be_left_out(sweep):
    program = (
        "import sys; from dg_keras.cli import main; main(['report', sys.argv[1]]); "
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, sweep], check=True)
    assert "data:image" in (sweep / "report.html").read_text()
    assert main(["report", str(sweep), "--nopictures"]) == 0
    page = (sweep / "report.html").read_text()
    assert "data:image" not in page
    assert "Confusion matrices" in page


def test_moved_data_costs_only_the_mistakes(sweep, tmp_path, caplog):
    figures = [(f["mean"], f["low"]) for f in dg.report(sweep).figures]
    (tmp_path / "data").rename(tmp_path / "moved")
    assert figures == [(f["mean"], f["low"]) for f in dg.report(sweep).figures]
    page = (sweep / "report.html").read_text()
    assert [heading for heading in sorted(HEADINGS) if heading not in page] == [
        "Confusion matrices",
        "Worst mistakes",
    ]
    assert "moved or changed" in page
    assert str(tmp_path) not in page
    assert caplog.text.count("no such file or folder") == 1


def test_changed_data_is_not_passed_off_as_the_runs(sweep, tmp_path):
    (tmp_path / "data/plain/dog/3.png").rename(tmp_path / "data/plain/dog/9.png")
    predictions = sweep / "run0/predictions/test.csv"
    predictions.write_text(predictions.read_text().replace("3.png,dog", "3.png,cat"))
    assert find_mistakes(read_outcome(sweep), pictures=True).left_out == ["<script>", "plain"]


def test_a_detectors_worst_images_show_true_and_confident_boxes(tmp_path):
    rows = ["image_name,domain,BoxesString"]
    for number, domain in enumerate("aabbb"):
        Image.new("RGB", (800, 400)).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{domain},0 0 50 50;100 100 200 200")
    (tmp_path / "data.csv").write_text("\n".join(rows))

    def predict(example):
        scores = {"2.png": [0.9, 0.4], "3.png": [0.4, 0.4]}.get(example.name, [0.9, 0.9])
        return Prediction(example.box_labels, scores, example.boxes)

    dataset, config = load_dataset(tmp_path / "data.csv"), {"unseen": ["b"]}
    write_predicted_run(tmp_path / "run", dataset, predict, dataset=tmp_path / "data.csv", **config)
    write_report(tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert re.findall(r'alt="(.*?)"', page) == ["3.png", "2.png"]
    assert re.findall(r"<b>(.*?)</b>", page) == ["0 counted, truly 2", "1 counted, truly 2"]
    missed, half = map(picture_at, re.findall(r'src="(.*?)"', page))
    assert half.size == (384, 192)
    edges = [(missed, (12, 23)), (half, (12, 23)), (half, (72, 48))]
    colours = np.array([picture.getpixel(at) for picture, at in edges])
    assert colours == pytest.approx(np.array([TRUE_COLOUR, PREDICTED_COLOUR, TRUE_COLOUR]), abs=50)


def test_of_many_classes_the_most_confused_are_shown_and_no_image_of_theirs_is_lost():
    pairs = Counter({(f"c{n:02}", f"c{n:02}"): 5 for n in range(40)})
    pairs.update({(f"c{n}", f"c{n + 6}"): 3 for n in range(20, 26)} | {("c20", "c00"): 1})
    found = confusion_matrix("", pairs)
    assert found.classes == [f"c{n}" for n in range(20, 32)]
    assert found.counts[0] == [5, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 1]


def test_a_picture_is_upright_on_white_and_of_the_right_brightness(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGBA", (40, 20)).save(tmp_path / "clear.png", exif=exif)
    Image.new("I;16", (40, 20), 100 * 256).save(tmp_path / "deep.png")
    overlay = Overlay(Prediction(("dog",), [1]))
    for name, size, grey in (("clear.png", (5, 10), 255), ("deep.png", (10, 5), 100)):
        image = picture_at(card_of(name, tmp_path / name, overlay, [], 10).address)
        assert image.size == size
        assert np.asarray(image) == pytest.approx(grey, abs=2)


@pytest.mark.parametrize(
    "values", [[0], [1, 1], [1, 1 + 1e-9], [-3, 0.2], [0.11, 9], [1e-30, 1e30], [0, 45001]]
)
def test_an_axis_holds_its_values_and_a_few_ticks(values):
    axis = charts.axis_over(values, may_be_logarithmic=True)
    assert axis.low <= min(values) <= max(values) <= axis.high
    assert 2 <= len(axis.ticks) <= 8
    assert sorted({axis.share(tick) for tick in axis.ticks}) == list(map(axis.share, axis.ticks))


def test_a_long_curve_is_averaged_down():
    curve = [(step, step % 2) for step in range(2400)]
    (panel,) = charts.line_panels({"": {"loss": curve}}, "step", losses=True)
    assert [y for _, y in panel.curves["loss"]] == [0.5] * charts.MOST_POINTS
