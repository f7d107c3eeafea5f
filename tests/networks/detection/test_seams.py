"""Tiling and merging, with detectors that cannot be wrong about what a tile shows."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

from dg_keras.networks.detection.seams import merge_tiles
from dg_keras.pipeline.preprocessing import Tiling
from dg_keras.predict.detector import detect_in_tiles, without_the_faintest

TILING, SLOTS = Tiling(size=64, span=64, overlap=16), 48
SHAPE = (160, 208)  # Tiles start at 0, 48 and 96 down, and at 144 too across.
merge = tf.function(merge_tiles, autograph=False)


def padded(per_tile):
    """Rows of `x1 y1 x2 y2 score class` for each tile, as a detector would return them."""
    table = np.zeros((len(per_tile), SLOTS, 6), np.float32)
    for tile, rows in enumerate(per_tile):
        table[tile, : len(rows)] = np.reshape(rows, (-1, 6))
    counts = np.array([len(rows) for rows in per_tile], np.int32)
    found = table[..., :4], table[..., 4], table[..., 5].astype(np.int32), counts
    return dict(zip(("boxes", "scores", "classes", "num_detections"), found, strict=True))


def merged(objects, noise=0.0, thinnest=0.0):
    """Each tile reports its part of each object, unless that is a sliver."""
    windows, random, per_tile = TILING.windows(tf.constant(SHAPE)), np.random.default_rng(0), []
    for window in windows.numpy().reshape(-1, 4):
        rows = np.array(objects, float)
        rows[:, :4] += random.uniform(-noise, noise, (len(rows), 4))
        rows[:, :4] = rows[:, :4].clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
        per_tile.append(rows[(rows[:, 2:4] - rows[:, :2]).min(axis=1) > thinnest])
    found = merge(padded(per_tile), windows)
    return np.column_stack([found["boxes"], found["scores"], found["classes"]])


def in_order(rows):
    return sorted(np.asarray(rows, np.float32).tolist())


@pytest.mark.parametrize(
    "boxes",
    [
        pytest.param([[52, 10, 60, 20]], id="inside an overlap"),
        pytest.param([[58, 10, 70, 20]], id="cut by one tile"),
        pytest.param([[30, 10, 85, 20]], id="wider than the overlap"),
        pytest.param([[50, 50, 62, 62]], id="whole in four tiles"),
        pytest.param([[35, 38, 80, 77]], id="cut in all four tiles of a corner"),
        pytest.param([[5, 7, 200, 150]], id="across every tile"),
        pytest.param([[30, 10, 56, 20], [56, 10, 85, 20]], id="end to end on a seam"),
        pytest.param([[30, 10, 64, 20], [64, 10, 85, 20]], id="end to end on a tile's edge"),
        pytest.param([[30, 10, 85, 22], [33, 13, 88, 25]], id="overlapping across a seam"),
        pytest.param([[30, 30, 90, 90], [50, 50, 60, 60]], id="one within another"),
    ],
)
def test_each_object_on_a_seam_comes_out_once_and_whole(boxes):
    objects = [[*box, 0.75, 0] for box in boxes]
    assert in_order(merged(objects)) == in_order(objects)


def test_a_crowd_of_every_size_comes_out_exactly_and_best_first():
    random = np.random.default_rng(1)
    for _ in range(20):
        sides = np.exp(random.uniform(np.log(4), np.log(110), (40, 2)))
        near = random.uniform(0, np.array(SHAPE[::-1]) - sides)
        objects = np.column_stack(
            [near, near + sides, random.uniform(0.3, 1, 40), random.integers(2, size=40)]
        )
        np.testing.assert_array_equal(
            merged(objects), objects[np.argsort(-objects[:, 4])].astype("f4")
        )


def test_jitter_and_unseen_slivers_change_no_count():
    # The spacing shares no factor with the tiles', so objects meet seams in every way.
    objects = [[x, y, x + 20, y + 18, 0.8, 0] for x in range(1, 186, 23) for y in range(0, 142, 19)]
    assert len(merged(objects, noise=1.5, thinnest=5)) == len(objects)


def test_an_object_has_the_score_of_the_tile_that_owns_it_not_the_best():
    windows = TILING.windows(tf.constant((64, 112)))
    left, right = [[49, 5, 57, 15, 0.4, 0]], [[49, 5, 57, 15, 0.9, 0], [48, 30, 51, 40, 0.9, 0]]
    assert merge(padded([left, right]), windows)["scores"].numpy().tolist() == [np.float32(0.4)]


@pytest.mark.parametrize("length", [1, 63, 64, 65, 112, 113, 1000])
def test_the_fewest_tiles_cover_an_image_with_the_overlap_asked_for(length):
    starts, ends = TILING.windows(tf.constant((9, length))).numpy()[0, :, 0::2].T
    assert (starts[0], ends[-1]) == (0, length)
    assert (ends[:-1] - starts[1:] >= 16).all()
    assert len(starts) == 1 or 64 + 48 * (len(starts) - 2) < length


def find_colours(canvases):
    """An object is the pixels of one colour that has no blue."""

    def each(batch):
        per_tile = []
        for red, green, blue in batch.round().astype(int).transpose(0, 3, 1, 2):
            places = filter(None, ndimage.find_objects(np.where(blue == 0, red + 256 * green, 0)))
            per_tile.append([[x.start, y.start, x.stop, y.stop, 0.9, 0] for y, x in places])
        return list(padded(per_tile).values())

    found = tf.numpy_function(each, [canvases], [tf.float32, tf.float32, tf.int32, tf.int32])
    like = padded([])
    return {
        key: tf.ensure_shape(values, (None, *like[key].shape[1:]))
        for key, values in zip(like, found, strict=True)
    }


@pytest.mark.parametrize(("span", "error"), [(64, 0), (128, 4)])
def test_painted_objects_are_found_in_the_images_own_pixels(span, error):
    detect = tf.function(
        lambda image: detect_in_tiles(find_colours, image, Tiling(64, span, 16), 5),
        [tf.TensorSpec((None, None, 3), tf.uint8)],
        autograph=False,
    )
    for height, width in [(700, 610), (40, 300), (50, 35)]:
        image = np.full((height, width, 3), 255, np.uint8)
        boxes = [
            (x, y, x + 24, y + 20)
            for x in range(3, width - 24, 29)
            for y in range(5, height - 20, 27)
        ]
        for number, (x1, y1, x2, y2) in enumerate(boxes, start=1):
            image[y1:y2, x1:x2] = (number % 256, number // 256, 0)
        found = detect(image)["boxes"].numpy()
        assert len(found) == len(boxes)
        assert np.abs(found[:, None] - boxes).max(axis=2).min(axis=0).max() <= error


def test_only_boxes_that_do_not_count_are_ever_cut():
    found = {"scores": tf.range(15_000, 0, -1, tf.float32)}
    assert len(without_the_faintest(found, 14_000.0)["scores"]) == 10_000
    assert len(without_the_faintest(found, 3_000.0)["scores"]) == 12_000


def test_a_tile_that_diverged_is_not_merged_away():
    windows = np.array([[[0, 0, 64, 64], [32, 0, 96, 64]]], "float32")
    found = {
        "boxes": tf.constant([[[0, 0, 64, 64]], [[32, 0, 96, 64]]], tf.float32),
        "scores": tf.constant([[0.9], [np.nan]]),
        "classes": tf.zeros((2, 1), tf.int32),
        "num_detections": tf.constant([1, 1]),
    }
    np.testing.assert_allclose(merge_tiles(found, windows)["scores"], [np.nan, 0.9])
