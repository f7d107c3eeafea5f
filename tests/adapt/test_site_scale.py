"""Settling a site's scale, with a detector whose answers at each scale are made up."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw

import dg_keras as dg
from dg_keras.adapt import site_scale
from dg_keras.adapt.site_data import Site
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.predict.given_images import as_png
from dg_keras.predict.scale import TrainingScale
from dg_keras.tasks import task_named

RECORDED = SimpleNamespace(box_side=24.0, image_side=128, pixel_size=None, adaptations=[])
CONFIG = dg.Config(image_size=64)


def squares(count, side):
    return np.array([[50 * at, 0, 50 * at + side, side] for at in range(count)], float)


def best_at(scale):
    """The further from this scale, the fewer objects it finds, and the less surely."""

    def scores(count, factor):
        off = abs(math.log2(factor / scale))
        return [0.9 - 0.1 * off] * round(count * max(1 - 0.6 * off, 0))

    return scores


@pytest.fixture
def settle(monkeypatch):
    """Settle photos of 128 px, given the model's `scores` for a true count and a factor."""

    def settled(scores, *, photos=8, sides=None, searched=(1,), fits=True, labelled=True):
        truths = [squares(20 + at, sides[at % len(sides)] if sides else 9) for at in range(photos)]
        examples = [dg.Example(str(at), "site", b"") for at in range(photos)]

        def answer(at, factor):
            own = scores(len(truths[at]), factor)
            boxes = np.resize(truths[at], (len(own), 4))
            scale = Scale(factor, "usual" if factor == 1 else "search", fits)
            return Prediction(("a",) * len(own), np.array(own), boxes, scale=scale)

        def at(inputs, factor):
            return [answer(number, factor) for number in inputs]

        def search(named):
            return [answer(number, searched[number % len(searched)]) for number in named.values()]

        scaler = SimpleNamespace(usual=lambda _: 1.0, at=at, attempts=search)
        monkeypatch.setattr(site_scale, "Scaler", lambda *_: scaler)
        reader = SimpleNamespace(threshold=0.5, network=None, attempts=lambda inputs: at(inputs, 1))
        reader.counting_above = lambda _: reader
        model = SimpleNamespace(whole_predictor=reader, recorded=RECORDED, reference=None)
        model.training_scale = TrainingScale(CONFIG, RECORDED)
        model.task, model.classes = task_named("detection"), ["a"]
        counts = dict(zip(examples, map(len, truths), strict=True))
        if sides:
            pairs = zip(examples, truths, strict=True)
            examples = [replace(e, boxes=own, box_labels=("a",) * len(own)) for e, own in pairs]
        facts = dict.fromkeys(examples, ImageFacts(size=(128, 128)))
        site = Site(examples, counts={} if sides else counts, facts=facts)
        if not labelled:
            site = Site(unlabelled=examples, facts=facts)
        feeder = SimpleNamespace(inputs=lambda own: [int(example.name) for example in own])
        return site_scale.with_scale(model, feeder, site, seed=0)[0]

    return settled


def test_boxes_give_the_scale_by_their_size_unless_the_scores_disagree(settle):
    site = settle(best_at(2), sides=[11, 12, 13])
    assert (site.scale, site.tiles[0]) == (2, 64)
    assert settle(lambda *_: [], sides=[6]).scale == 4  # It finds nothing at any scale.
    site = settle(best_at(1), sides=[12])
    assert (site.scale, site.tiles, site.scales) == (1, None, {})


def test_a_small_difference_in_size_must_show_in_the_scores(settle):
    assert settle(lambda count, _: [0.9] * count, sides=[20]).tiles is None
    assert settle(best_at(1.2), sides=[20]).scale == 1.2


def test_objects_of_all_sizes_say_nothing_of_the_scale(settle):
    assert settle(best_at(2), sides=[6, 12, 40]).tiles is None


@pytest.mark.parametrize(("scale", "searched"), [(2, 1), (0.5, 1), (1, 2), (2, 0.35)])
def test_counts_mend_a_search_that_erred(settle, scale, searched):
    assert settle(best_at(scale), searched=[searched]).scale == pytest.approx(scale, rel=0.05)


def test_too_few_counts_leave_the_search_as_it_is(settle):
    assert settle(best_at(2), photos=4).scale == 1


def test_a_scale_that_only_makes_up_for_a_threshold_is_not_taken(settle):
    def scores(count, factor):
        """At the true scale a third of the objects score low. Enlarged, false ones replace them."""
        if factor == 1:
            return [0.9] * (count - count // 3) + [0.4] * (count // 3 + 3 * (count % 2))
        return [0.7] * (count + count % 2) if factor > 1 else []

    assert settle(scores).scale == 1


def test_a_surer_scale_is_taken_though_it_needs_another_threshold(settle):
    def scores(count, factor):
        """At the true scale, false boxes just pass the threshold. Whole, objects are missed."""
        if factor > 1.9:
            return [0.9] * count + [0.55] * (count // 2) if factor < 2.1 else []
        return [0.6] * round(count * min(factor / 1.5, 1)) + [0.3] * (count % 2 * 9)

    assert settle(scores).scale == 2


def test_photos_from_two_heights_keep_their_own_scales(settle):
    site = settle(lambda count, _: [0.9] * count, searched=[1, 2])
    assert (site.scale, site.tiles) == (None, None)
    assert [scale.factor for scale in site.scales.values()] == [1, 2] * 4


def test_without_labels_the_search_holds_if_any_scale_fits(settle):
    assert settle(best_at(1), searched=[2], labelled=False).scale == 2
    with pytest.raises(dg.UserError, match="No scale suits"):
        settle(best_at(1), fits=False, labelled=False)


@pytest.mark.parametrize("factor", [0.25, 1, 2])
def test_pieces_show_objects_at_the_size_of_training(factor):
    side = round(24 / factor)
    picture, box = Image.new("RGB", (400, 200)), [203, 71, 203 + side, 71 + side]
    ImageDraw.Draw(picture).rectangle([*box[:2], box[2] - 1, box[3] - 1], "white")
    photo = dg.Example("a", "site", as_png(picture), boxes=np.array([box]), box_labels=("a",))
    model = SimpleNamespace(config=CONFIG, training_scale=TrainingScale(CONFIG, RECORDED))
    site = Site([photo], scales={photo: Scale(factor, "adapted")})
    pieces = site_scale.at_training_scale(model, site, [photo], seed=0)[photo]
    assert pieces[0].box_labels
    whole = 0
    for piece in (piece for piece in pieces if piece.box_labels):
        white = images.picture(piece.source).convert("L").point(lambda value: 255 * (value > 160))
        assert white.size == (64, 64)
        np.testing.assert_allclose(white.getbbox(), piece.boxes[0], atol=1)
        whole += np.allclose(piece.boxes[0, 2:] - piece.boxes[0, :2], 12, atol=0.1)
    assert whole
