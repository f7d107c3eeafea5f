"""The choice of scale, with a stand-in for the network whose answers follow the objects' size."""

import io
import json
import logging
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import ndimage

import dg_keras as dg
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.prediction import Scale
from dg_keras.predict.detector import BoxPredictor
from dg_keras.predict.predicting import BrokenImages
from dg_keras.predict.scale import TrainingScale
from dg_keras.predict.scaler import Scaler
from dg_keras.runs.recorded import Recorded, recorded_imagery
from tests.geo.files import rows_of, write_tiff

SIZE, SIDE, THRESHOLD = 64, 8, 0.4
RECORDED = Recorded(
    dataset="squares", task="detection", inputs="images", classes=["square"], source_domains=[],
    data_fingerprint="", checksums={}, box_side=SIDE, box_spread=0.1, image_side=SIZE,
)  # fmt: skip
REFERENCE = SimpleNamespace(sureness=0.9, expects_objects=True)


class SquareFinder(BoxPredictor):
    """It is sure of red squares of 8 px, misses those under 5, and finds two in one over 13."""

    def __init__(self, classes=("square",), width=1):
        super().__init__(SimpleNamespace(score_threshold=THRESHOLD), classes, SIZE)
        self.passes, self.width = [], width

    def _compile(self):
        self._compiled = self._for_one = self._detect

    def scores_of(self, side):
        score = 0.3 + 0.6 * math.exp(-(math.log2(side / SIDE) ** 2) * 1.4)
        return [] if side < 5 else [score] * (1 + (side > 13))

    def _detect(self, canvases, originals, threshold, filled):
        boxes, scores = np.zeros((len(canvases), 99, 4)), np.zeros((len(canvases), 99))
        for row, canvas in enumerate(canvases):
            self.passes.append(1)
            patches = ndimage.find_objects(ndimage.label(canvas[..., 0] > 170)[0])
            corners = [np.array([x.start, y.start, x.stop, y.stop]) for y, x in patches]
            found = [(box, s) for box in corners for s in self.scores_of(max(box[2:] - box[:2]))]
            for slot, (box, score) in enumerate(found):
                boxes[row, slot], scores[row, slot] = box * max(originals[row]) / SIZE, score
        outputs = {
            "boxes": boxes,
            "scores": scores,
            "classes": np.zeros(scores.shape, int),
            "num_detections": (scores > 0).sum(axis=1),
            "features": np.ones((len(canvases), self.width), np.float32),
            "complete_above": np.zeros(len(canvases)),
        }
        return tf.nest.map_structure(tf.constant, outputs)


def squares(side, width=SIZE, height=None, seed=0):
    """Red squares, two of their sides apart, and their number. `seed` tints the ground."""
    pixels = np.full((height or width, width, 3), (90, seed % 256, 40), np.uint8)
    tops, lefts = (range(side // 2, length - side + 1, 2 * side) for length in pixels.shape[:2])
    for top in tops:
        for left in lefts:
            pixels[top : top + side, left : left + side] = (250, 0, 0)
    return pixels, len(tops) * len(lefts)


def photos(*kinds):
    """Encode the `squares` of each tuple of arguments. Return them by name, and their counts."""
    named, counts = {}, []
    for at, kind in enumerate(kinds):
        pixels, count = squares(*kind, seed=at)
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        named[f"{at}.png"] = png.getvalue()
        counts.append(count)
    return named, counts


def read(named, finder=None, reference=REFERENCE, augment=(), **recorded):
    """Give each photo's count and scale, and the passes of the network that they took."""
    finder = finder or SquareFinder()
    config = dg.Config(image_size=SIZE, augment=augment)
    training = TrainingScale(config, RECORDED.model_copy(update=recorded))
    found = list(Scaler(finder, training, reference).attempts(named))
    counts = [len(each.above(THRESHOLD).labels) for each in found]
    return counts, [each.scale for each in found], len(finder.passes)


EMPTY = (999,)


@pytest.fixture(autouse=True)
def seeded_weights():
    """There are no weights to seed, and seeding would have each test compile its decoder again."""


@pytest.mark.parametrize(
    ("kind", "scale"),
    [
        ((4,), Scale(2, "search")),  # Twice as high, where nothing at all is found.
        ((16,), Scale(0.5, "search")),
        ((8, 128, 64), Scale(1, "search")),
        ((8, 360, 240), Scale(1, "search")),
        ((16, 128), Scale(0.5)),  # The same scene in more pixels.
        ((8, 32), Scale(1, "search")),  # A crop, which is padded.
    ],
)
@pytest.mark.parametrize(("images", "reference"), [(1, REFERENCE), (4, None)])
def test_the_scale_is_found_and_every_object_counts_once(kind, scale, images, reference):
    named, truth = photos(*[kind] * images)
    counts, scales, _ = read(named, reference=reference)
    assert counts == truth
    assert {replace(each, factor=round(each.factor, 6)) for each in scales} == {scale}


@pytest.mark.parametrize(("reference", "most"), [(REFERENCE, 0), (None, 8)])
def test_photos_at_the_training_scale_cost_few_passes_more(reference, most):
    named, truth = photos(*[(8,)] * 70)
    counts, scales, passes = read(named, reference=reference)
    assert counts == truth and set(scales) == {Scale(1)} and passes == 70 + most
    assert read({"one.png": named["0.png"]}, reference=reference)[2] == 1


@pytest.mark.parametrize(
    "kinds", [[(8,), (4,), (16,)] * 3, [(16,)] * 2 + [(8,)] * 38, [(4,)] + [(8,)] * 39]
)
def test_a_folder_may_mix_heights_in_any_order(kinds):
    named, truth = photos(*kinds)
    counts, scales, _ = read(named)
    assert counts == truth
    assert read(dict(reversed(named.items())))[:2] == (counts[::-1], scales[::-1])


@pytest.mark.parametrize("kinds", [[EMPTY] * 40, [EMPTY] * 38 + [(8,)] * 2])
def test_a_site_that_is_mostly_empty_is_counted_as_it_is(kinds):
    named, truth = photos(*kinds)
    counts, scales, passes = read(named)
    assert counts == truth and set(scales) == {Scale(1)} and passes <= 40 + 25


def test_a_large_photo_that_seems_empty_is_read_at_scale_one():
    pixels = squares(*EMPTY, 400)[0]
    pixels[10:18, 200:208] = (250, 0, 0)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    assert read({"a.png": png.getvalue()})[:2] == ([1], [Scale(1, "search")])


def test_objects_of_all_sizes_are_read_whole():
    named, _ = photos(*[(16,), (6,), (32, 128)] * 2)
    _, scales, passes = read(named, box_spread=0.9)
    assert {scale.how for scale in scales} == {"usual"} and passes <= 6 + 4
    wide = SimpleNamespace(**vars(REFERENCE), ranges=np.array([[5.0] * 4, [40.0] * 4]))
    assert read(named, reference=wide, box_spread=None)[1] == scales


def test_a_scale_that_labels_settled_gives_way_only_to_a_far_one():
    adaptations = [SimpleNamespace(scale=1.0)]
    assert read(photos(*[(12,)] * 4)[0])[1][0].how == "search"
    assert read(photos(*[(12,)] * 4)[0], adaptations=adaptations)[1][0] == Scale(1, "adapted")
    assert read(photos(*[(16,)] * 4)[0], adaptations=adaptations)[1][0].how == "search"


def test_an_adapted_run_still_counts_a_photo_of_much_more_ground():
    named, truth = photos((8, 704, 64))
    assert read(named, adaptations=[SimpleNamespace(scale=1.0)])[0] == truth


def test_many_faint_boxes_at_every_scale_do_not_hide_the_peak():
    class AtHardSite(SquareFinder):
        def scores_of(self, side):
            return [0.7 if side < 10 else 0.6] + [0.3] * 7

    assert read(photos(*[(16,)] * 4)[0], AtHardSite(), None)[1][0].factor < 0.6


class EverSure(SquareFinder):
    def scores_of(self, side):
        return [0.9]


def test_where_sureness_is_flat_the_size_of_the_boxes_decides():
    for side, factor in [(5, 1.41), (8, 1), (10, 1), (16, 0.71), (20, 0.5)]:
        assert round(read(photos(*[(side,)] * 4)[0], EverSure())[1][0].factor, 2) == factor


def test_a_detector_that_learnt_zooms_needs_more_reason_to_shrink_a_photo():
    class SurerOfSmaller(SquareFinder):
        def scores_of(self, side):
            return [0.7 if side > 11 else 0.8 if side > 9 else 0.83]

    named = photos(*[(10,)] * 8)[0]
    assert read(named, SurerOfSmaller(), box_side=None)[1][0].factor < 1
    assert read(named, SurerOfSmaller(), augment=["zoom"], box_side=None)[1][0].factor == 1


def test_photos_of_one_site_whose_objects_differ_keep_its_scale():
    named, _ = photos(*[(8,), (9,), (10,), (17,)] * 10)
    _, scales, passes = read(named, EverSure())
    assert set(scales) == {Scale(1)} and passes == 40


def test_many_folders_of_a_hard_site_share_the_cost_of_the_search():
    class AtHardSite(SquareFinder):
        def scores_of(self, side):
            return [score - 0.1 for score in super().scores_of(side)]

    png = photos((8,))[0]["0.png"]
    _, scales, passes = read({f"{at // 40}/{at}.png": png for at in range(200)}, AtHardSite())
    assert set(scales) == {Scale(1)} and 200 < passes <= 220


class Unsure(SquareFinder):
    def scores_of(self, side):
        return [THRESHOLD + 0.01]


@pytest.fixture
def run(run_folder):
    """The stand-in, as a run whose training pixels covered a centimetre."""
    opened = dg.load_run(run_folder)
    model = opened.model
    model.recorded = RECORDED.model_copy(update={"classes": opened.classes, "pixel_size": 0.01})
    model.reference = replace(model.reference, sureness=0.9, expects_objects=True)
    model.whole_predictor = SquareFinder(opened.classes, model.reference.features.shape[1])
    return opened


def site(folder, *kinds):
    folder.mkdir()
    named, counts = photos(*kinds)
    for name, png in named.items():
        (folder / name).write_bytes(png)
    return folder, counts


def test_predict_and_assess_say_what_was_chosen(run, tmp_path, caplog):
    folder, truth = site(tmp_path / "site", (4,), (4,), (8,))
    with caplog.at_level(logging.INFO, "dg_keras"):
        found = run.predict(folder, out=tmp_path / "found.csv")
    assert [item.count for item in found] == truth
    assert [item.scale for item in found] == pytest.approx([2, 2, 1])
    assert "2 images, such as 0.png, were read at scale 2, which a search" in caplog.text
    rows = [tuple(row.values()) for row in rows_of(tmp_path / "found.scales.csv")]
    assert rows == [("0.png", "2", "search"), ("1.png", "2", "search"), ("2.png", "1", "usual")]

    assessed = json.loads(json.dumps(run.assess(folder, out=tmp_path / "out")))
    assert (assessed["scale"], assessed["total"]["predicted"]) == (2, sum(truth))
    assert [row["scale"] for row in rows_of(tmp_path / "out/images.csv")] == ["2", "2", "1"]
    for scale in ("off", 1):
        assert [item.count for item in run.predict(folder, scale=scale)] == [0, 0, truth[2]]


def test_padding_does_not_count_against_a_photo(run, tmp_path):
    folder, _ = site(tmp_path / "site", (8,))
    whole, padded = (run.assess(folder, scale=scale).survey.novelty[0] for scale in (1, 0.5))
    # The stand-in's features ignore padding, so only the allowance for it shows.
    assert padded / whole == pytest.approx(0.76, abs=0.01)


def test_where_no_scale_fits_there_is_no_count(run, tmp_path):
    folder, _ = site(tmp_path / "site", *[(8,)] * 4)
    run.model.whole_predictor = Unsure(run.classes, run.model.whole_predictor.width)
    with pytest.raises(BrokenImages, match=r"No scale suits the objects in 0\.png.*--scale"):
        run.predict(folder)
    assert [entry["fits"] for entry in run.assess(folder)["scales"]] == [False]
    assert len(run.predict(folder, scale=1)) == 4


def test_the_same_pixels_count_alike_as_a_photo_a_tiff_and_a_mosaic(run, tmp_path):
    pixels, truth = squares(4, 150, 100)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    write_tiff(tmp_path / "a.tif", pixels, None, None)
    write_tiff(tmp_path / "map.tif", pixels)
    run.model.recorded = run.model.recorded.model_copy(update={"pixel_size": None})
    for scale in ("auto", 2):
        found = [run.predict(path, scale=scale)[0] for path in sorted(tmp_path.iterdir())]
        assert [(item.count, round(item.scale, 1)) for item in found] == [(truth, 2)] * 3


def test_an_area_comes_before_the_search(run, tmp_path):
    folder, _ = site(tmp_path / "site", (8,), (8,), (4,))
    (side := tmp_path / "side.csv").write_text("image,area_m2\n0.png,1.6384\n1.png,0.41\n2.png,\n")
    found = run.predict(folder, side_csv=side, out=tmp_path / "found.csv")
    assert [item.scale for item in found] == pytest.approx([2, 1, 2], rel=0.01)
    hows = [row["from"] for row in rows_of(tmp_path / "found.scales.csv")]
    assert hows == ["area", "area", "search"]
    assert run.assess(folder, side_csv=side)["scales"][0]["how"] == "area"
    side.write_text("image,area_m2\n0.png,4096\n1.png,4096\n2.png,4096\n")  # In cm².
    with pytest.raises(dg.UserError, match="in square metres"):
        run.predict(folder, side_csv=side)


def test_training_records_the_ground_of_a_pixel_and_the_spread_within_classes(tmp_path):
    boxes = np.array([[0.0, 0, 4, 4], [0, 0, 8, 8], [0, 0, 32, 32], [0, 0, 64, 64]])
    named = photos((8,), (8,))[0]
    train = [
        dg.Example(name, "d", png, boxes=boxes, box_labels=tuple("aabb"), fields={"Area m2": "16"})
        for name, png in named.items()
    ]
    arguments = dg.DomainDataset("squares", "detection", train), train, facts_of(train)
    recorded = recorded_imagery(*arguments)
    assert (recorded["pixel_size"], recorded["box_spread"]) == (4 / 64, 0.5)
    (side := tmp_path / "side.csv").write_text("image,area_m2\n0.png,4\n1.png,4\n")
    assert recorded_imagery(*arguments, str(side))["pixel_size"] == 2 / 64

    finder = SquareFinder()
    finder.network.max_detections = math.inf
    training = TrainingScale(dg.Config(image_size=SIZE, training_pixel_size=1 / 32), RECORDED)
    found = Scaler(finder, training).by_name(train, list(named.values()))
    assert {each.scale for each in found.values()} == {Scale(2, "area")}
