import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import ndimage

from dg_keras.data.dataset import Example
from dg_keras.pipeline.augmentation import augment_image
from dg_keras.pipeline.preprocessing import letterboxed, preprocess, stretched
from dg_keras.pipeline.training_batches import classification_loader, detection_loader

SEEDS = np.arange(200, dtype=np.uint32)


def encoded(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def load_boxes(pixels, boxes, kinds=(), count=1):
    example = Example(
        "a", "d", encoded(pixels), boxes=np.array(boxes, float), box_labels=("x",) * len(boxes)
    )
    load = detection_loader([example.source], [example], ["x"], 64, kinds)
    batch = tf.function(load)(np.zeros(count, np.int64), SEEDS[:count])
    return tf.nest.map_structure(np.asarray, batch)


def augmented(pixels, kinds):
    def one(seed):
        return augment_image(tf.constant(pixels), 16, seed, kinds)

    return tf.function(lambda: tf.map_fn(one, SEEDS, fn_output_signature=tf.float32))().numpy()


def test_boxes_follow_their_objects():
    pixels = np.zeros((90, 120, 3), np.uint8)
    pixels[10:40, 70:110] = 255
    batch = load_boxes(pixels, [[70, 10, 110, 40]], ["flip", "vertical_flip", "scale"], 40)
    boxes = batch["labels"]["boxes"][:, 0]
    for image, box in zip(batch["inputs"], boxes, strict=True):
        rows, columns = np.nonzero(image[..., 2] > 127)
        bright = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(box, bright, atol=1)
    assert len({(box[0] < 20, box[1] < 12) for box in boxes}) == 4
    assert np.ptp(boxes[:, 3] - boxes[:, 1]) > 5


def test_half_of_the_images_are_zoomed_and_copies_with_boxes_fill_the_frame():
    pixels = np.zeros((90, 120, 3), np.uint8)
    pixels[30:60, 45:75] = 255
    batch = load_boxes(pixels, [[45, 30, 75, 60]], ["zoom"], 200)
    zooms, labels = [], batch["labels"]
    for image, boxes, mask in zip(batch["inputs"], labels["boxes"], labels["mask"], strict=True):
        assert np.ptp(image[:48], axis=-1).max() < 1  # The padding is not grey.
        regions = ndimage.find_objects(ndimage.label(image[..., 2] > 127)[0])
        bright = np.array([[x.start, y.start, x.stop, y.stop] for y, x in regions])
        for box in boxes[mask]:
            assert np.abs(bright - box).max(axis=1).min() <= 1
        sides = bright[:, 2:] - bright[:, :2]
        assert (sides.prod(axis=1) > 0.4 * sides.max() ** 2).sum() <= mask.sum() or mask.sum() == 4
        zooms.append((boxes[mask, 2:] - boxes[mask, :2]).max() / 16)
    assert np.mean(np.equal(zooms, 1)) == pytest.approx(0.5, abs=0.1)
    assert (min(zooms), max(zooms)) == pytest.approx((0.6, 1.6), abs=0.1)
    assert labels["mask"].sum(axis=1).max() == 4


def test_a_stain_recolours_cells_and_leaves_the_glass():
    pixels = np.full((16, 16, 3), (230, 220, 210), np.uint8)
    pixels[4:12, 4:12] = (150, 70, 160)
    stained = augmented(pixels, ["stain"])
    np.testing.assert_allclose(stained[:, 0, 0], [pixels[0, 0]] * 200, atol=0.01)
    absorbed = np.log(pixels[0, 0] / stained[:, 8, 8])
    assert np.ptp(absorbed[:, 1]) > 0.5 and np.ptp(absorbed[:, 0] / absorbed[:, 1]) > 0.2


def test_a_camera_dims_tints_and_sometimes_blurs():
    pixels = np.full((16, 16, 3), 150, np.uint8)
    pixels[:, 12:] = 50
    taken = augmented(pixels, ["camera"])
    light = taken[:, 0, 0]
    is_changed = (light != 150).any(axis=1)
    assert light.mean(axis=1).min() < 85 and np.ptp(light[:, 0] / light[:, 2]) > 0.15
    is_blurred = taken[:, 0, 11, 0] < 0.99 * light[:, 0]
    assert is_blurred[is_changed].mean() == pytest.approx(0.4, abs=0.12)
    assert not is_blurred[~is_changed].any()


def test_training_clips_boxes_orders_corners_and_drops_what_is_outside():
    given = [[-10, 0, 30, 200], [40, 30, 20, 10], [130, 0, 140, 10], [5, 5, 5, 9]]
    labels = load_boxes(np.zeros((64, 128, 3), np.uint8), given)["labels"]
    assert labels["mask"].tolist() == [[True, True, False, False]]
    assert labels["boxes"][0, :2].tolist() == [[0, 0, 15, 32], [10, 5, 20, 15]]


def test_without_augmentation_training_sees_what_predict_sees():
    pixels = np.random.default_rng(0).integers(256, size=(50, 81, 3), dtype=np.uint8)
    source = encoded(pixels)
    load = classification_loader([source], [Example("a", "d", source, "x")], ["x"], 64)
    trained = load(np.zeros(1, np.int64), SEEDS[:1])["inputs"][0]
    np.testing.assert_array_equal(trained, preprocess(source, stretched, 64)[0])
    trained = load_boxes(pixels, [])["inputs"][0]
    np.testing.assert_array_equal(trained, preprocess(source, letterboxed, 64)[0])


def test_crops_keep_between_seven_tenths_and_all_of_the_area():
    rows, columns = np.mgrid[:200, :200]
    crops = augmented(np.dstack([rows, columns, rows]).astype(np.uint8), ["crop"])
    # Thirteen of sixteen cells lie between the second one and the last but one.
    heights = (crops[:, -2, 8, 0] - crops[:, 1, 8, 0]) * 16 / 13
    widths = (crops[:, 8, -2, 1] - crops[:, 8, 1, 1]) * 16 / 13
    areas = heights * widths / 200**2
    assert 0.69 < areas.min() < 0.73 and 0.93 < areas.max() < 1.01
    assert 0.74 < (widths / heights).min() < 0.85 and 1.2 < (widths / heights).max() < 1.35


def test_a_tenth_turn_grey_and_brightness_varies_by_three_tenths():
    colours = augmented(np.full((4, 4, 3), (200, 50, 0), np.uint8), ["grey"])[:, 0, 0]
    assert (np.ptp(colours, axis=1) == 0).mean() == pytest.approx(0.1, abs=0.05)
    greys = augmented(np.full((4, 4, 3), 100, np.uint8), ["colour"])
    assert (greys.min(), greys.max()) == pytest.approx((70, 130), abs=2)
