"""Photos that `image_size` shrinks until their objects cannot be seen."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

import dg_keras as dg
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.prediction import Prediction
from dg_keras.predict.scale import shrunk_photos
from dg_keras.tasks.object_scale import require_visible
from dg_keras.training.plan import make_plan

RECORDED = SimpleNamespace(box_side=24.0, image_side=128)


def squares(length, side):
    """A PNG of white squares, two of their sides apart, and their boxes."""
    picture, starts = Image.new("RGB", (length, length)), range(side // 2, length - side, 2 * side)
    boxes = [(x, y, x + side, y + side) for x in starts for y in starts]
    for left, top, right, bottom in boxes:
        ImageDraw.Draw(picture).rectangle((left, top, right - 1, bottom - 1), "white")
    picture.save(png := io.BytesIO(), "PNG")
    return png.getvalue(), np.array(boxes, float)


def example(domain, length, side):
    png, boxes = squares(length, side)
    name = f"{length}_{side}.png"
    return dg.Example(name, domain, png, boxes=boxes[:9], box_labels=("x",) * len(boxes[:9]))


@pytest.mark.parametrize(
    ("length", "side", "settings", "is_refused"),
    [
        (1024, 24, {}, True),
        (384, 24, {}, True),
        (1024, 192, {}, False),  # The same scene, in more pixels.
        (128, 4, {}, False),  # Small objects, which no shrinking made so.
        (1024, 24, {"tile": True}, False),
        (1024, 24, {"tile": True, "tile_scale": 0.05}, True),
    ],
)
def test_a_labelled_domain_is_judged_by_its_own_boxes(length, side, settings, is_refused):
    examples = [example("near", 128, size) for size in range(20, 28)] + [
        example("far", length, side)
    ]
    arguments = dg.Config(image_size=128, **settings), RECORDED, examples, facts_of(examples)
    if is_refused:
        with pytest.raises(dg.UserError, match="tile_scale" if settings else "of far .* --tile"):
            require_visible(*arguments)
    else:
        require_visible(*arguments)


def test_the_default_size_is_held_to_more_than_a_chosen_one():
    examples = [example("far", 2048, 24)]
    recorded = SimpleNamespace(box_side=24.0, image_side=2048)
    arguments = dg.Config(image_size=512), recorded, examples, facts_of(examples)
    require_visible(*arguments)
    with pytest.raises(dg.UserError, match=r"from 24 to 6\.0 px"):
        require_visible(*arguments, is_auto=True)


def test_train_refuses_a_shrunk_test_domain_unless_it_tiles():
    near = [example("near", 128, side) for side in range(20, 28)]
    data = dg.DomainDataset("squares", "detection", [*near, example("far", 1024, 24)])
    config = dg.Config(preset="shapes_boxes", dataset=data, unseen="far")
    with pytest.raises(dg.UserError, match=r"1 image of far .* from 24 to 3\.0 px"):
        make_plan(config)
    assert make_plan(config.replace(tile=True)).config.tile


class SquareFinder:
    """It is the surer of a square, the nearer its side is to 24 px once the image has 128."""

    image_size, network = 128, SimpleNamespace(score_threshold=0.3)

    def score(self, side):
        return min(side / 24, 24 / side)

    def counting_above(self, threshold):
        return self

    def attempts(self, images):
        for image in images:
            picture = Image.open(io.BytesIO(image))
            pixels = np.asarray(picture.convert("L").resize((128, 128)))
            places = ndimage.find_objects(ndimage.label(pixels > 128)[0])
            boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in places]).reshape(-1, 4)
            scores = list(map(self.score, (boxes[:, 2:] - boxes[:, :2]).max(axis=1)))
            yield Prediction(("x",) * len(places), scores, boxes * picture.width / 128)


@pytest.mark.parametrize(
    ("length", "side", "is_refused"),
    [(512, 24, True), (1024, 24, True), (256, 48, False), (1024, 192, False), (1024, 2000, True)],
)
def test_without_boxes_more_ground_is_told_from_more_pixels(length, side, is_refused):
    named = {"usual": squares(128, 24)[0], "large": squares(length, side)[0]}
    faults = shrunk_photos(SquareFinder(), dg.Config(), RECORDED, named)
    assert list(faults) == ["large"] * is_refused


def test_objects_that_are_found_whole_and_more_surely_in_parts_are_counted():
    class FondOfLarge(SquareFinder):
        def score(self, side):
            return 0.5 + side / 256

    named = {"large": squares(512, 96)[0], "wide": squares(256, 24)[0]}
    assert not shrunk_photos(FondOfLarge(), dg.Config(), RECORDED, named)


def test_a_far_larger_photo_is_refused_if_its_parts_show_as_sure_objects_that_were_missed():
    class EvenlySure(SquareFinder):
        def score(self, side):
            return 0.6 * (side > 12)

    picture = Image.open(io.BytesIO(squares(384, 24)[0]))
    picture.paste("white", (300, 0, 384, 84))
    picture.save(png := io.BytesIO(), "PNG")
    recorded = SimpleNamespace(box_side=48.0, image_side=128)
    assert shrunk_photos(EvenlySure(), dg.Config(), recorded, {"wide": png.getvalue()})


@pytest.mark.parametrize(("side", "is_refused"), [(192, False), (24, True)])
def test_where_most_photos_are_empty_the_others_decide(side, is_refused):
    empty, full = squares(1024, 2000)[0], squares(1024, side)[0]
    named = {f"{at}.png": full if at in (1, 6) else empty for at in range(16)}
    assert len(shrunk_photos(SquareFinder(), dg.Config(), RECORDED, named)) == 16 * is_refused
