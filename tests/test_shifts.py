"""The shifted copies of `evaluate --shifts`, scored by a finder whose answers are known."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import dg_keras as dg
from dg_keras import shifts
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.prediction import Prediction
from dg_keras.predict.given_images import as_png
from dg_keras.runs.recorded import Recorded
from dg_keras.tasks import task_named


def photo(name, domain, size=(128, 128), boxes=((8, 8, 24, 24), (80, 40, 104, 56))):
    picture = Image.new("RGB", size, (20, 60, 20))
    for box in boxes:
        picture.paste((255, 255, 255), box)
    corners = np.array(boxes, float).reshape(-1, 4)
    return dg.Example(name, domain, as_png(picture), None, corners, ("x",) * len(boxes))


class WhiteFinder:
    """A detector that finds each white patch, however large."""

    threshold, tiling, network = 0.5, None, SimpleNamespace(score_threshold=0.5)

    def by_name(self, examples, inputs):
        found = {}
        for example, source in zip(examples, inputs, strict=True):
            is_white = np.asarray(images.picture(source)).min(axis=2) > 160
            places = ndimage.find_objects(ndimage.label(is_white)[0])
            boxes = [(x.start, y.start, x.stop, y.stop) for y, x in places]
            found[example.name] = Prediction(("x",) * len(boxes), [0.9] * len(boxes), boxes)
        return found


def config(**keys):
    return dg.Config(detector="fcos", image_size=128, tile_overlap=16, **{"tile": False} | keys)


def sampled(examples, most=None, **keys):
    return shifts.sample_photos(config(**keys), examples, facts_of(examples), most)


def scored(shift, examples, **keys):
    facts = {"dataset": "spots", "task": "detection", "inputs": "images", "classes": ["x"]}
    facts |= {"source_domains": ["a"], "data_fingerprint": "", "checksums": {}, "image_side": 128}
    model = SimpleNamespace(
        config=config(**keys),
        recorded=Recorded(**facts),
        task=task_named("detection"),
        predictor=WhiteFinder(),
        whole_predictor=WhiteFinder(),
        reference=None,
        results={"metric": "detection_accuracy"},
    )
    dataset = dg.DomainDataset("spots", "detection", examples)
    return shifts.score_shifts(model, dataset, examples, "off", names=[shift])[shift]


@pytest.mark.parametrize(
    ("shift", "count", "side", "box_side"),
    [
        ("unchanged", 8, 128, 16),
        ("higher", 2, 128, 8),
        ("wider", 2, 256, 16),
        ("lower", 8, 128, 32),
    ],
)
def test_boxes_follow_their_objects(shift, count, side, box_side):
    examples = [photo(str(n), "a") for n in range(8)]
    shifted = list(shifts.SHIFTS[shift](sampled(examples)))
    assert [each.picture.size for each in shifted] == [(side, side)] * count
    assert np.ptp(shifted[0].boxes[0][::2]) == box_side
    found = scored(shift, examples)
    assert (found["mean"], found["total_error"], found["scale"]) == (1, 0, 128 / side)


def test_unequal_photos_are_joined_within_their_domain_as_the_network_sees_them():
    large = photo("large", "a", (256, 192), [(16, 16, 48, 48)])
    tall = photo("tall", "a", (96, 128), [(8, 8, 24, 24)])
    examples = [large, tall, photo("lone", "b")]
    mixed, lone = shifts.wider(sampled(examples))
    assert (
        mixed.picture.size == (256, 256) and (mixed.boxes[:, 2:] - mixed.boxes[:, :2] == 16).all()
    )
    assert (len(mixed.boxes), len(lone.boxes), lone.origin.domain) == (4, 8, "b")
    assert scored("wider", examples)["mean"] == 1


def test_a_sliver_counts_neither_way_and_the_larger_part_counts():
    boxes = [(8, 8, 24, 24), (60, 8, 76, 24), (52, 40, 68, 56)]
    found = scored("lower", [photo("cut", "a", boxes=boxes)])
    assert found["total"] == {"true": 2, "counted": 2, "on_slivers": 1}
    assert found["mean"] == 1


def test_an_empty_quarter_gives_way_to_one_with_an_object():
    (quarter,) = shifts.lower(sampled([photo("one", "a", boxes=[(100, 100, 116, 116)])]))
    assert quarter.boxes.tolist() == [[72, 72, 104, 104]]


def test_missed_objects_make_the_total_too_low():
    found = scored("darker", [photo("one", "a")])
    assert (found["mean"], found["total_error"], found["metrics"]["count_mae"]) == (0, -1, 2)


def test_every_shift_is_another_picture():
    photos = sampled([photo("one", "a")])
    pictures = {next(shift(photos)).picture.tobytes() for shift in shifts.SHIFTS.values()}
    assert len(pictures) == len(shifts.SHIFTS)


def test_the_sample_is_capped_and_shared_among_domains():
    sizes = {"small": 2, "large": 30, "middle": 9}
    examples = [photo(f"{d}{n}", d) for d, size in sizes.items() for n in range(size)]
    names = [each.origin.name for each in sampled(examples, most=16)]
    assert [sum(name.startswith(d) for name in names) for d in sizes] == [2, 8, 4]
    assert {"large0", "large29"} <= set(names)


def test_a_tiled_runs_photos_are_cut_into_tiles():
    boxes = [(x, y, x + 16, y + 16) for x in range(8, 512, 64) for y in range(8, 384, 64)]
    examples = [photo("large", "a", (520, 400), boxes)]
    photos = sampled(examples, most=8, tile=True)
    assert [(each.picture.size, len(each.boxes)) for each in photos] == [((128, 128), 4)] * 8
    assert scored("higher", examples, tile=True)["mean"] == 1
