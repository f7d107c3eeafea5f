"""Corruptions and RandAugment's operations, against Pillow and plain arithmetic."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from dg_keras.config.value_types import AUGMENTATIONS
from dg_keras.pipeline.augmentation import (
    CORRUPTIONS,
    IN_PLACE,
    MOVING,
    augment_image,
    augment_with_boxes,
    corrupted,
)
from dg_keras.tensors import IMAGENET_MEAN

BLOBS = Image.fromarray(np.random.default_rng(0).integers(30, 220, (8, 10, 3), np.uint8))
GRAIN = np.random.default_rng(1).integers(0, 12, (64, 80, 3), np.uint8)
PICTURE = Image.fromarray(np.array(BLOBS.resize((80, 64), Image.Resampling.BILINEAR)) + GRAIN)
PIXELS, SEED = np.array(PICTURE, np.float32), np.array([1, 2])


def affine(*matrix):
    return PICTURE.transform(PICTURE.size, Image.Transform.AFFINE, matrix, 2, fillcolor=(128,) * 3)


PILLOW = {
    "identity": lambda: PICTURE,
    "autocontrast": lambda: ImageOps.autocontrast(PICTURE),
    "equalise": lambda: ImageOps.equalize(PICTURE),
    "posterise": lambda: ImageOps.posterize(PICTURE, 4),
    "solarise": lambda: ImageOps.invert(PICTURE),
    "brightness": lambda: ImageEnhance.Brightness(PICTURE).enhance(1.9),
    "saturation": lambda: ImageEnhance.Color(PICTURE).enhance(1.9),
    "contrast": lambda: ImageEnhance.Contrast(PICTURE).enhance(1.9),
    "sharpness": lambda: ImageEnhance.Sharpness(PICTURE).enhance(1.9),
    "rotate": lambda: PICTURE.rotate(30, 2, fillcolor=(128,) * 3),
    "shear_x": lambda: affine(1, 0.3, -0.3 * 32, 0, 1, 0),
    "shear_y": lambda: affine(1, 0, 0, 0.3, 1, -0.3 * 40),
    "shift_x": lambda: affine(1, 0, 36, 0, 1, 0),
    "shift_y": lambda: affine(1, 0, 0, 0, 1, 28.8),
}


def distance(found, expected):
    return np.abs(np.clip(found, 0, 255) - np.array(expected, float)).mean()


@pytest.mark.parametrize("name", [*IN_PLACE, *MOVING])
def test_an_operation_at_full_strength_is_pillows(name):
    found, expected = (
        (IN_PLACE | MOVING)[name](tf.constant(PIXELS), tf.constant(1.0)),
        PILLOW[name](),
    )
    assert distance(found, expected) <= min(1.5, 0.6 * distance(PIXELS, expected))


def test_corruptions_are_what_their_names_say():
    def at(name, severity):
        return CORRUPTIONS[name](tf.constant(PIXELS), tf.constant(severity), SEED).numpy()

    PICTURE.save(file := io.BytesIO(), "JPEG", quality=7)
    assert distance(at("jpeg", 1.0), Image.open(file)) < 1.5 < distance(PIXELS, Image.open(file))
    assert distance(at("blur", 1.0), PICTURE.filter(ImageFilter.GaussianBlur(3))) < 1
    assert np.std(at("noise", 1.0) - PIXELS) == pytest.approx(40, abs=1)
    assert at("contrast", 1.0).std((0, 1)) == pytest.approx(0.2 * np.std(PIXELS, (0, 1)), 1e-3)
    assert distance(at("pixelate", 1.0), PICTURE.reduce(4).resize(PICTURE.size, 0)) < 1
    assert (at("darkness", 0.0) < PIXELS).all()
    assert (abs(at("fog", 0.0) - 230) <= abs(PIXELS - 230)).all()
    for name in CORRUPTIONS:
        assert name in AUGMENTATIONS
        assert 0 < distance(at(name, 0.0), PIXELS) < distance(at(name, 1.0), PIXELS), name


def test_half_of_the_images_get_one_of_the_named_corruptions():
    change = tf.function(
        lambda seed: corrupted(tf.constant(PIXELS), seed, ["darkness", "fog"]), autograph=False
    )
    signs = [np.sign(np.mean(change(tf.constant(n, tf.uint32)) - PIXELS)) for n in range(400)]
    assert [signs.count(sign) for sign in (-1, 0, 1)] == pytest.approx([100, 200, 100], abs=30)


@pytest.mark.slow
def test_the_seed_alone_decides_and_a_detectors_objects_stay_in_their_boxes():
    image = np.full((32, 64, 3), 20, np.uint8)
    image[4:16, 8:24] = 120
    kinds, box = ("randaugment", "corruptions"), tf.constant([[8.0, 4, 24, 16]])

    @tf.function(autograph=False)
    def both(seed):
        return augment_with_boxes(image, box, 64, seed, kinds), augment_image(
            image, 64, seed, kinds
        )

    seeds, moved, hidden, seen = [tf.constant(n, tf.uint32) for n in range(60)], 0, 0, set()
    for seed in seeds:
        (canvas, boxes, _), whole = tf.nest.map_structure(np.array, both(seed))
        np.testing.assert_array_equal(boxes, box)
        np.testing.assert_allclose(canvas[32:], np.broadcast_to(IMAGENET_MEAN, (32, 64, 3)))
        assert 0 <= whole.min() <= whole.max() <= 255
        strips = [canvas[4:16, 9:11], canvas[4:16, 21:23], canvas[5:7, 8:24], canvas[13:15, 8:24]]
        hidden += any(abs(strip.mean() - canvas[24:32, :32].mean()) < 5 for strip in strips)
        moved += (whole[[0, -1]] == 128).all(axis=-1).any()
        seen.add(canvas.tobytes())
    assert hidden <= 3, "Solarising can hide an object, but nothing may move it."
    assert moved > 10 and len(seen) > 30
    assert {both(seed)[0][0].numpy().tobytes() for seed in reversed(seeds)} == seen
