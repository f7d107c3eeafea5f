import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

from dg_keras.data.dataset import Example
from dg_keras.pipeline.decoding import decode, decode_window
from dg_keras.pipeline.preprocessing import Tiling
from dg_keras.pipeline.training_batches import crop_loader, most_in_a_window

window_of = tf.function(decode_window, autograph=False)


def encoded(pixels, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def white_boxes(width, height, boxes):
    pixels = np.zeros((height, width, 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = 255
    labels = ("head",) * len(boxes)
    return Example("a", "d", encoded(pixels), boxes=np.array(boxes, float), box_labels=labels)


def crops_of(example, size, tiling, *options):
    load = tf.function(
        crop_loader([example.source], [example], [size], ["head"], tiling, *options),
        autograph=False,
    )

    def take(seeds):
        batch = load(np.zeros(len(seeds), np.int64), np.array(seeds, np.uint32))
        return [
            part.numpy() for part in (batch["inputs"], *map(batch["labels"].get, ("boxes", "mask")))
        ]

    return take


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_window_is_that_part_of_the_upright_image(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    noise = np.random.default_rng(0).integers(256, size=(70, 100, 3), dtype=np.uint8)
    file = tf.constant(encoded(noise, kind, exif=exif, subsampling=0))
    window = window_of(file, tf.constant([7, 21]), tf.constant([30, 45]))
    np.testing.assert_array_equal(window, decode(file)[7:37, 21:66])


@pytest.mark.parametrize(
    ("span", "augment", "blur"), [(64, (), 0), (128, ("scale", "flip", "vertical_flip"), 1)]
)
def test_boxes_follow_their_pixels_and_the_seed_alone_decides(span, augment, blur):
    boxes = [(x, y, x + 20, y + 16) for x in range(0, 580, 41) for y in range(0, 384, 37)]
    take = crops_of(white_boxes(600, 400, boxes), (600, 400), Tiling(64, span, 8), augment)
    images, found, mask = take(range(30))
    assert mask.shape[1] < len(boxes) / 4
    for image, own, used in zip(images, found, mask, strict=True):
        unclaimed = image[..., 0] > 127
        for x1, y1, x2, y2 in own[used].round().astype(int):
            assert (image[y1 + blur : y2 - blur, x1 + blur : x2 - blur] > 200).all()
            unclaimed[max(y1 - blur, 0) : y2 + blur, max(x1 - blur, 0) : x2 + blur] = False
        # Only slivers at the edges go without a box.
        assert not unclaimed[10:-10, 10:-10].any()
        if not blur:
            assert (np.prod(own[used, 2:] - own[used, :2], axis=1) > 20 * 16 / 4).all()
    assert len({image.tobytes() for image in images}) > 25
    np.testing.assert_array_equal(take([17, 3])[0], images[[17, 3]])


def test_an_image_smaller_than_a_tile_keeps_its_scale_and_a_corner_is_trained_on():
    take = crops_of(white_boxes(40, 128, [(0, 0, 4, 4)]), (40, 128), Tiling(64, 64, 8))
    images, boxes, mask = take(range(100))
    assert 15 < mask.sum() < 40
    assert (boxes[mask][:, 2] == 4).all()
    assert (images[:, :, 39, 0] == 0).all() and (images[:, :, 40, 0] > 100).all()


def test_the_bound_on_a_windows_boxes_holds_and_is_close():
    near = np.random.default_rng(0).integers(0, 190, (300, 2))
    boxes = np.hstack([near, near + 10])
    starts = np.arange(200)[:, None]
    across, down = (((n < starts + 48) & (n + 10 > starts)).astype(int) for n in near.T)
    most = (across @ down.T).max()
    assert most <= most_in_a_window(boxes, 48) <= 1.25 * most


def test_crops_that_seek_objects_show_a_rare_one_half_of_the_time():
    rare, tiling = white_boxes(1500, 700, [(1300, 90, 1310, 98)]), Tiling(64, 64, 8)
    pixels, boxes, mask = crops_of(rare, (1500, 700), tiling, (), True)(range(40))
    shown = mask[:, 0]
    assert 12 <= shown.sum() <= 28 and np.ptp(boxes[shown, 0, 0]) > 30
    for picture, box in zip(pixels[shown], boxes[shown, 0].astype(int), strict=True):
        assert picture[box[1] : box[3], box[0] : box[2]].min() == 255
