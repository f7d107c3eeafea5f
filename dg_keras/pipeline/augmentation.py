"""Random changes to one training image, decided by its seed alone.

`kinds` names those to make, as the key `augment` does. Their order is fixed: the crop, scale or
zoom, flips, `stain`, `camera`, `randaugment`, `colour`, `grey` and one corruption. `crop`, `flip`,
`colour` and `grey` have DomainBed's ranges. Images are float32 with values 0-255. Raise
`views.VERSION` with any change to the pixels that a seed gives.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

import keras
import tensorflow as tf

from dg_keras import randomness
from dg_keras.pipeline.decoding import window_of
from dg_keras.pipeline.preprocessing import corners, fitted_shape, on_canvas, resize
from dg_keras.tensors import Tensor

CROP_AREAS = (0.7, 1.0)
CROP_LOG_RATIOS = (math.log(3 / 4), math.log(4 / 3))
CROP_ATTEMPTS = 10
JITTER = 0.3
BOX_HUE_JITTER = 0.05
GREY_CHANCE = 0.1
LOG_SCALES = (math.log(0.7), math.log(1.3))
LOG_ZOOMS = (math.log(0.6), math.log(1.6))
SITE_CHANGES = ("zoom", "stain", "camera")
"""What differs at another site. An image gets all of them that are asked for, or none."""
LEAST_VISIBLE = 0.25
"""The share of a box that a crop must leave, for it to stay a target."""
RAND_AUGMENT_OPERATIONS = 2
RAND_AUGMENT_MAGNITUDE = 9 / 30
CORRUPTION_CHANCE = 0.5
BLUR_RADIUS = 9


def augment_image(image: Tensor, size: int, seed: Tensor, kinds: Collection[str]) -> Tensor:
    """Augment a decoded image as DomainBed does, and stretch it to `size` square."""
    if "crop" in kinds:
        image = _crop(image, seed)
    image = resize(image, (size, size))
    image, _ = _flip(image, tf.zeros((0, 4)), seed, kinds)
    return _change_pixels(image, seed, kinds, has_boxes=False)


def augment_with_boxes(
    image: Tensor, boxes: Tensor, size: int, seed: Tensor, kinds: Collection[str]
) -> tuple[Tensor, Tensor, Tensor]:
    """Augment a decoded image. Give it on its canvas, its boxes there, and which can be seen.

    The boxes come once for each of `copies_made`.
    """
    original, zoom = tf.shape(image)[:2], _zoom(seed, kinds)
    shape, frame = fitted_shape(original, size * zoom), size
    image = resize(image, shape)
    boxes = tf.clip_by_value(boxes, 0.0, corners(original)) * corners(shape) / corners(original)
    if "zoom" in kinds:
        # Copies fill the frame. Padding would teach that small objects come only with padding.
        image = tf.tile(image, tf.where(zoom < 1, [2, 2, 1], 1))
        frame = tf.where(zoom < 1, fitted_shape(original, size), size)
        places = ([0, 0], [0, 1], [1, 0], [1, 1])
        boxes = tf.concat([boxes + corners(shape * place) for place in places], 0)
        shape = tf.shape(image)[:2]
    spare = tf.cast(tf.maximum(shape - frame, 0) + 1, tf.float32)
    offset = tf.cast(_draw(seed, 2, "window") * spare, tf.int32)
    image = window_of(image, offset, tf.minimum(shape, frame))
    return augment_window(image, boxes, offset, size, seed, kinds)


def copies_made(kinds: Collection[str]) -> int:
    """Count the copies of a whole image that its view may show."""
    return 4 if "zoom" in kinds else 1


def augment_window(
    image: Tensor, whole: Tensor, offset: Tensor, size: int, seed: Tensor, kinds: Collection[str]
) -> tuple[Tensor, Tensor, Tensor]:
    """Augment a window that was cut at `offset` from the image in which the boxes are `whole`."""
    boxes = tf.clip_by_value(whole - corners(offset), 0.0, corners(tf.shape(image)[:2]))
    seen, full = (tf.reduce_prod(tf.maximum(b[:, 2:] - b[:, :2], 0.0), 1) for b in (boxes, whole))
    visible = seen > LEAST_VISIBLE * full
    image, boxes = _flip(image, boxes, seed, kinds)
    return on_canvas(_change_pixels(image, seed, kinds, has_boxes=True), size), boxes, visible


def crop_window(
    shape: Tensor, span: int, seed: Tensor, kinds: Collection[str]
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw a crop of a large image: its (row, column), its (height, width) and its full side."""
    side = tf.cast(tf.round(span / _zoom(seed, kinds)), tf.int32)
    window = tf.minimum(shape, side)
    # Centred anywhere and then pushed inside: drawn inside, it would hardly ever hold a border.
    centre = tf.cast(_draw(seed, 2, "window") * tf.cast(shape, tf.float32), tf.int32)
    return tf.clip_by_value(centre - window // 2, 0, shape - window), window, side


def widest_crop(span: int, kinds: Collection[str]) -> int:
    lowest = {"scale": LOG_SCALES[0], "zoom": LOG_ZOOMS[0]}
    return math.ceil(span / math.exp(sum(lowest.get(kind, 0) for kind in set(kinds))))


def tossed(seeds: Tensor, kind: str) -> Tensor:
    """Tell for each seed whether it gives this flip or, for `site`, the `SITE_CHANGES`."""
    return randomness.uniform(seeds, 1, kind)[:, 0] < 0.5


def _zoom(seed: Tensor, kinds: Collection[str]) -> Tensor:
    zoom = tf.constant(1.0)
    if "scale" in kinds:
        zoom *= tf.exp(_between(LOG_SCALES, _draw(seed, 1, "scale")[0]))
    if "zoom" in kinds:
        further = tf.exp(_between(LOG_ZOOMS, _draw(seed, 1, "zoom")[0]))
        zoom *= tf.where(tossed(seed[None], "site")[0], further, 1.0)
    return zoom


def _crop(image: Tensor, seed: Tensor) -> Tensor:
    """Take the first random crop that fits the image, or else all of it."""
    sides = tf.cast(tf.shape(image)[:2], tf.float32)
    areas = tf.reduce_prod(sides) * _between(CROP_AREAS, _draw(seed, CROP_ATTEMPTS, "area"))
    ratios = tf.exp(_between(CROP_LOG_RATIOS, _draw(seed, CROP_ATTEMPTS, "ratio")))
    attempts = tf.maximum(tf.round(tf.sqrt(tf.stack([areas / ratios, areas * ratios], 1))), 1)
    attempts = tf.concat([attempts, [sides]], 0)
    shape = attempts[tf.where(tf.reduce_all(attempts <= sides, 1))[0, 0]]
    offset = _draw(seed, 2, "window") * (sides - shape + 1)
    return window_of(image, tf.cast(offset, tf.int32), tf.cast(shape, tf.int32))


def _flip(
    image: Tensor, boxes: Tensor, seed: Tensor, kinds: Collection[str]
) -> tuple[Tensor, Tensor]:
    for kind, axis, swapped in (("flip", 1, (2, 1, 0, 3)), ("vertical_flip", 0, (0, 3, 2, 1))):
        if kind in kinds:
            is_flipped = tossed(seed[None], kind)[0]
            moved = tf.gather(boxes, swapped, axis=1)
            changed = tf.range(4) != swapped
            mirrored = tf.where(changed, corners(tf.shape(image)[:2]) - moved, moved)
            boxes = tf.where(is_flipped, mirrored, boxes)
            image = tf.where(is_flipped, tf.reverse(image, [axis]), image)
    return image, boxes


def _change_pixels(image: Tensor, seed: Tensor, kinds: Collection[str], has_boxes: bool) -> Tensor:
    def towards(target: Tensor, values: Tensor, amount: Tensor) -> Tensor:
        return tf.clip_by_value(values + amount * JITTER * (target - values), 0.0, 255.0)

    for kind, change in (("stain", _restained), ("camera", _rephotographed)):
        if kind in kinds:
            unchanged = partial(tf.identity, image)
            image = tf.cond(tossed(seed[None], "site")[0], partial(change, image, seed), unchanged)
    if "randaugment" in kinds:
        image = _rand_augment(image, seed, may_move=not has_boxes)
    if "colour" in kinds:
        brightness, contrast, saturation, hue = tf.unstack(2 * _draw(seed, 4, "colour") - 1, 4)
        image = towards(0.0, image, brightness)
        image = towards(tf.reduce_mean(tf.image.rgb_to_grayscale(image)), image, contrast)
        image = towards(tf.image.rgb_to_grayscale(image), image, saturation)
        image = tf.image.adjust_hue(image, hue * (BOX_HUE_JITTER if has_boxes else JITTER))
    if "grey" in kinds:
        grey = _draw(seed, 1, "grey")[0] < GREY_CHANCE
        image = tf.where(grey, tf.image.rgb_to_grayscale(image), image)
    return corrupted(image, seed, kinds)


def _draw(seed: Tensor, count: int, stream: str) -> Tensor:
    return randomness.uniform(seed[None], count, stream)[0]


def _between(bounds: tuple[float, float], fractions: Tensor) -> Tensor:
    return bounds[0] + fractions * (bounds[1] - bounds[0])


def _one_of(changes: Sequence[Callable[[], Tensor]], lot: Tensor, image: Tensor) -> Tensor:
    """Make the change on which a `lot` from 0 to 1 falls. A lot past 1 changes nothing."""
    changed = tf.switch_case(tf.cast(lot * len(changes), tf.int32), changes, lambda: image)
    return tf.ensure_shape(tf.clip_by_value(changed, 0.0, 255.0), image.shape)


# What another laboratory or another camera does to colours. The ranges are in logarithms.

STAIN_MIXING, STAIN_STRENGTH = 0.15, 0.4
SATURATION, WHITE_BALANCE, GAMMA, EXPOSURES = 0.5, 0.12, 0.3, (-0.7, 0.2)
DEFOCUS_CHANCE, WORST_DEFOCUS = 0.4, 0.8


def _restained(image: Tensor, seed: Tensor) -> Tensor:
    """Mix and scale what the colours absorb, as other dyes would. The lightest parts stay."""
    density = -tf.math.log(tf.maximum(image / 255, 0.02))
    sample = tf.sort(tf.reshape(density[::8, ::8], (-1, 3)), axis=0)
    background = sample[tf.shape(sample)[0] // 20]
    lots = 2 * _draw(seed, 10, "stain") - 1
    mixing = tf.eye(3) + STAIN_MIXING * tf.reshape(lots[1:], (3, 3))
    absorbed = tf.matmul(density - background, mixing * tf.exp(STAIN_STRENGTH * lots[0]))
    return 255 * tf.exp(-tf.maximum(background + absorbed, 0.0))


def _rephotographed(image: Tensor, seed: Tensor) -> Tensor:
    """Change the saturation, hue, white balance, tone and exposure, and perhaps the focus."""
    saturation, hue, gamma = tf.unstack(2 * _draw(seed, 3, "tone") - 1, 3)
    exposure, focus = tf.unstack(_draw(seed, 2, "lens"), 2)
    grey = tf.reduce_mean(image, -1, keepdims=True)
    shares = (grey + tf.exp(SATURATION * saturation) * (image - grey)) / 255
    shares = tf.image.adjust_hue(tf.clip_by_value(shares, 0.0, 1.0), BOX_HUE_JITTER * hue)
    shares *= tf.exp(WHITE_BALANCE * (2 * _draw(seed, 3, "white balance") - 1))
    shares = tf.clip_by_value(shares, 0.0, 1.0) ** tf.exp(GAMMA * gamma)
    exposed = 255 * shares * tf.exp(_between(EXPOSURES, exposure))
    lot = focus / DEFOCUS_CHANCE
    return _one_of([partial(_blur, exposed, WORST_DEFOCUS * lot, seed)], lot, exposed)


# RandAugment (Cubuk et al. 2020). Keras's layer draws from a stateful generator, not from a seed.

Operation = Callable[[Tensor, Tensor], Tensor]
"""A function that changes an image, given a strength between −1 and 1."""


def _rand_augment(image: Tensor, seed: Tensor, may_move: bool) -> Tensor:
    operations = IN_PLACE | MOVING if may_move else IN_PLACE
    for turn in range(RAND_AUGMENT_OPERATIONS):
        lot, sign = tf.unstack(_draw(seed, 2, f"randaugment {turn}"), 2)
        strength = tf.where(sign < 0.5, -RAND_AUGMENT_MAGNITUDE, RAND_AUGMENT_MAGNITUDE)
        changes = [partial(each, image, strength) for each in operations.values()]
        image = _one_of(changes, lot, image)
    return image


def _away_from(plain: Callable[[Tensor], Tensor]) -> Operation:
    return lambda image, strength: image + 0.9 * strength * (image - plain(image))


def _smoothed(image: Tensor) -> Tensor:
    padded = tf.pad(image, [[1, 1], [1, 1], [0, 0]], "SYMMETRIC")[None]
    return (9 * tf.nn.avg_pool2d(padded, 3, 1, "VALID")[0] + 4 * image) / 13


def _autocontrast(image: Tensor, _: Tensor) -> Tensor:
    low, high = tf.reduce_min(image, (0, 1)), tf.reduce_max(image, (0, 1))
    return tf.where(high - low >= 1, (image - low) * 255 / tf.maximum(high - low, 1), image)


def _equalise(image: Tensor, _: Tensor) -> Tensor:
    bins = tf.cast(tf.clip_by_value(tf.round(image), 0, 255), tf.int32) + 256 * tf.range(3)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(image), bins, 3 * 256)
    darker = tf.cumsum(tf.reshape(counts, (3, 256)), axis=1, exclusive=True)
    ranks = tf.gather(tf.reshape(darker, (-1,)), bins)
    top = tf.reduce_max(ranks, (0, 1))
    return tf.where(top > 0, ranks * 255 / tf.maximum(top, 1), image)


def _posterise(image: Tensor, strength: Tensor) -> Tensor:
    step = 2 ** tf.round(4 * tf.abs(strength))
    return image // step * step


def _affine(matrix: Callable[[Tensor], list[list[Tensor]]]) -> Operation:
    """Make an operation of a `matrix` that says where each pixel comes from.

    It acts about the image's middle, and its last column shifts by whole sides.
    """

    def moved(image: Tensor, strength: Tensor) -> Tensor:
        rows = tf.convert_to_tensor(matrix(strength), tf.float32)
        sides = tf.cast(tf.gather(tf.shape(image), [1, 0]), tf.float32)
        middle = (sides - 1) / 2
        shift = middle - tf.linalg.matvec(rows[:, :2], middle) + rows[:, 2] * sides
        flat = tf.pad(tf.reshape(tf.concat([rows[:, :2], shift[:, None]], 1), (6,)), [[0, 2]])
        return keras.ops.image.affine_transform(
            image, flat, fill_value=128.0, data_format="channels_last"
        )

    return moved


def _rotation(strength: Tensor) -> list[list[Tensor]]:
    angle = strength * math.radians(30)
    return [[tf.cos(angle), -tf.sin(angle), 0.0], [tf.sin(angle), tf.cos(angle), 0.0]]


IN_PLACE: dict[str, Operation] = {
    "identity": lambda image, _: image,
    "autocontrast": _autocontrast,
    "equalise": _equalise,
    "posterise": _posterise,
    "solarise": lambda image, by: tf.where(image < 255 * (1 - tf.abs(by)), image, 255 - image),
    "brightness": _away_from(tf.zeros_like),
    "saturation": _away_from(tf.image.rgb_to_grayscale),
    "contrast": _away_from(lambda image: tf.reduce_mean(tf.image.rgb_to_grayscale(image))),
    "sharpness": _away_from(_smoothed),
}
MOVING: dict[str, Operation] = {
    "rotate": _affine(_rotation),
    "shear_x": _affine(lambda strength: [[1.0, 0.3 * strength, 0.0], [0.0, 1.0, 0.0]]),
    "shear_y": _affine(lambda strength: [[1.0, 0.0, 0.0], [0.3 * strength, 1.0, 0.0]]),
    "shift_x": _affine(lambda strength: [[1.0, 0.0, 0.45 * strength], [0.0, 1.0, 0.0]]),
    "shift_y": _affine(lambda strength: [[1.0, 0.0, 0.0], [0.0, 1.0, 0.45 * strength]]),
}


# What cameras, weather and files do to an image, after Hendrycks and Dietterich (2019).


def corrupted(image: Tensor, seed: Tensor, kinds: Collection[str]) -> Tensor:
    """Give half of the images one of the corruptions among `kinds`. None moves anything."""
    pool = [each for name, each in CORRUPTIONS.items() if name in kinds or "corruptions" in kinds]
    if not pool:
        return image
    lot, severity = tf.unstack(_draw(seed, 2, "corruption"), 2)
    pair = tf.cast(randomness.derive(seed, tf.range(2)), tf.int64)
    changes = [partial(each, image, severity, pair) for each in pool]
    return _one_of(changes, lot / CORRUPTION_CHANCE, image)


def _noise(image: Tensor, severity: Tensor, seed: Tensor) -> Tensor:
    return image + tf.random.stateless_normal(tf.shape(image), seed) * (5 + 35 * severity)


def _blur(image: Tensor, severity: Tensor, seed: Tensor) -> Tensor:
    offsets = tf.range(-BLUR_RADIUS, BLUR_RADIUS + 1.0)
    taps = tf.nn.softmax(-0.5 * tf.square(offsets / (0.5 + 2.5 * severity)))
    for axis in (0, 1):
        # The border is repeated by gathering, since `tf.pad` cannot mirror a thin image.
        side = tf.shape(image)[axis]
        places = tf.clip_by_value(tf.range(-BLUR_RADIUS, side + BLUR_RADIUS), 0, side - 1)
        kernel = tf.tile(tf.expand_dims(taps, 1 - axis)[..., None, None], (1, 1, 3, 1))
        padded = tf.gather(image, places, axis=axis)[None]
        image = tf.nn.depthwise_conv2d(padded, kernel, (1, 1, 1, 1), "VALID")[0]
    return image


def _jpeg(image: Tensor, severity: Tensor, seed: Tensor) -> Tensor:
    pixels = tf.saturate_cast(tf.round(image), tf.uint8)
    quality = tf.cast(50 - 43 * severity, tf.int32)
    return tf.cast(tf.image.adjust_jpeg_quality(pixels, quality), tf.float32)


def _fog(image: Tensor, severity: Tensor, seed: Tensor) -> Tensor:
    patches = tf.random.stateless_uniform((5, 5, 1), seed, 0.4, 1.0)
    density = tf.image.resize(patches, tf.shape(image)[:2], "bicubic") * (0.25 + 0.55 * severity)
    return image + density * (230 - image)


def _darkness(image: Tensor, severity: Tensor, seed: Tensor) -> Tensor:
    return 255 * tf.maximum(image / 255, 0.0) ** (1.2 + 0.8 * severity) * (0.9 - 0.4 * severity)


def _pixelate(image: Tensor, severity: Tensor, seed: Tensor) -> Tensor:
    shape = tf.shape(image)[:2]
    coarse = tf.cast(tf.round(tf.cast(shape, tf.float32) * (0.6 - 0.35 * severity)), tf.int32)
    return tf.image.resize(tf.image.resize(image, tf.maximum(coarse, 1), "area"), shape, "nearest")


CORRUPTIONS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "noise": _noise,
    "blur": _blur,
    "jpeg": _jpeg,
    "fog": _fog,
    "contrast": lambda image, severity, _: tf.image.adjust_contrast(image, 0.7 - 0.5 * severity),
    "darkness": _darkness,
    "pixelate": _pixelate,
}
"""The corruptions, as functions of an image, a severity from 0 to 1, and a stateless seed."""
