"""The scale at which a detector sees its images: the tiles' settings, and what will not work."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.data.prediction import NO_BOXES
from dg_keras.errors import UserError, counted
from dg_keras.runs.recorded import Recorded

Size = tuple[int, int]

SMALLEST_SIDE = 12
"""The least side, in pixels, at which a box is sure to hold a point of the finest level."""
FINEST_STRIDE = 8
"""The pixels between a detector's finest points. No default may shrink boxes below it."""
VANISHED_SIDE = 2
"""The side, in pixels, below which an object is lost, whatever a user has asked for."""
SIDE_ON_TOKENS = 32
"""The pixels of two tokens. Smaller objects are found less well, and placed less well."""
LEAST_OVERLAP = 8
WORRYING_SHARE = 0.25


def sizes_of(examples: Sequence[Example], facts: Facts) -> list[Size]:
    """List the sizes of images that are known to be sound."""
    return [facts[example].size or (1, 1) for example in examples]


def once_a_crop(config: Config, train: Sequence[Example], facts: Facts) -> list[Example]:
    """List each image as often as its area holds a tile."""
    span = span_of(config)
    crops = [round(max(w, span) * max(h, span) / span**2) for w, h in sizes_of(train, facts)]
    return [example for example, count in zip(train, crops, strict=True) for _ in range(count)]


def settled_overlap(config: Config, train: Sequence[Example]) -> int:
    """Check the overlap, and work `auto` out so that nearly every object is whole in some tile."""
    span, overlap = span_of(config), config.tile_overlap
    if span < 2 * LEAST_OVERLAP:
        raise UserError(f"A tile would cover only {span} px. Lower tile_scale.")
    if overlap == "auto":
        long_side = np.percentile(_sides(train).max(axis=1), 95)
        overlap = math.ceil(np.clip(long_side, max(span // 8, LEAST_OVERLAP), span // 2))
    if not LEAST_OVERLAP <= overlap <= span // 2:
        raise UserError(
            f"tile_overlap must be from {LEAST_OVERLAP} to {span // 2} px, which is half a tile; "
            f"not {overlap}."
        )
    return overlap


def usual_box_side(train: Sequence[Example]) -> float:
    """Return the boxes' median shorter side, in the images' own pixels."""
    return round(float(np.median(_sides(train).min(axis=1))), 1)


def size_for_tokens(train: Sequence[Example], facts: Facts) -> float:
    """Find the image size at which three quarters of the boxes are two tokens wide."""
    counts = [len(example.box_labels) for example in train]
    shares = _sides(train).min(axis=1) / np.repeat(np.max(sizes_of(train, facts), axis=1), counts)
    shares = shares[shares > 0]
    return SIDE_ON_TOKENS / float(np.quantile(shares, WORRYING_SHARE)) if len(shares) else 0


def scale_warnings(config: Config, train: Sequence[Example], facts: Facts) -> list[str]:
    """Say what would keep a detector from seeing or returning the training boxes."""
    size, sides, warnings = int(config.image_size), _sides(train), []
    scales = np.repeat(
        [config.tile_scale if config.tile else size / max(own) for own in sizes_of(train, facts)],
        [len(example.box_labels) for example in train],
    )
    short = sides.min(axis=1)
    shrunk = (scales < 1) & (short * scales < SMALLEST_SIDE)
    if shrunk.mean() > WORRYING_SHARE:
        remedy = "Add --tile to keep the images at their own scale, or raise --image_size"
        warnings.append(
            f"{_scaling(config)} shrinks {shrunk.mean():.0%} of the boxes to under {SMALLEST_SIDE} "
            f"px, too small to detect well (the median goes from {np.median(short):.0f} to "
            f"{np.median(short * scales):.0f} px). {'Raise tile_scale' if config.tile else remedy}."
        )
    large = (sides.max(axis=1) > span_of(config)).mean()
    if config.tile and large > WORRYING_SHARE:
        warnings.append(
            f"{large:.0%} of the boxes are longer than a tile of {span_of(config)} px. Lower "
            "tile_scale, raise --image_size, or leave out --tile."
        )
    return warnings


def require_visible(
    config: Config,
    recorded: Recorded,
    examples: Iterable[Example],
    facts: Facts,
    *,
    is_auto: bool = False,
) -> None:
    """Refuse a domain in over a quarter of whose images the objects are shrunk out of sight.

    That is, to nothing; or to a size that is hard to detect and under half of that in training,
    because the images are larger. `is_auto` says that nobody chose the run's `image_size`.
    """
    size = int(config.image_size)
    usual = recorded.image_side if recorded.box_side and not config.tile else None
    totals: Counter[str] = Counter()
    lost: dict[str, list[tuple[Example, float, float]]] = defaultdict(list)
    for example in dict.fromkeys(examples):
        own_size = facts[example].size if example.box_labels and example in facts else None
        if not own_size:
            continue
        length, side = max(own_size), usual_box_side([example])
        scale = config.tile_scale if config.tile else size / length
        least: float = FINEST_STRIDE if is_auto and not config.tile else VANISHED_SIDE
        if usual and length >= 2 * usual:
            least = max(least, min(SMALLEST_SIDE, (recorded.box_side or 0) * size / usual / 2))
        totals[example.domain] += 1
        # A box that was a speck to begin with is no fault of the shrinking.
        if scale <= 0.5 and 0 < side * scale < least:
            lost[example.domain].append((example, side, side * scale))
    for domain, total in totals.items():
        if len(lost[domain]) > WORRYING_SHARE * total:
            example, side, seen = lost[domain][0]
            images = counted(len(lost[domain]), "image")
            remedy = "a higher tile_scale" if config.tile else "--tile"
            piece = usual if usual and side * size / usual >= SMALLEST_SIDE else size
            pieces = "" if config.tile else f", or cut those images into pieces of {piece} px"
            raise UserError(
                f"{_scaling(config)} shrinks the objects in {images} of {domain} until "
                f"they cannot be detected: in {example.name}, from {side:.0f} to {seen:.1f} px. "
                f"Train with {remedy}{pieces}."
            )


def span_of(config: Config) -> int:
    """Return a tile's side in the image's own pixels."""
    return round(int(config.image_size) / config.tile_scale)


def _scaling(config: Config) -> str:
    """Name the key that decides how far images shrink."""
    return f"tile_scale {config.tile_scale:g}" if config.tile else f"image_size {config.image_size}"


def _sides(examples: Sequence[Example]) -> np.ndarray:
    boxes = np.concatenate([NO_BOXES if each.boxes is None else each.boxes for each in examples])
    return np.abs(boxes[:, 2:] - boxes[:, :2])
