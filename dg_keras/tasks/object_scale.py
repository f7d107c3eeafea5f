"""The scale at which a detector sees its images: whole or in tiles, and what will not work.

An object that a point marks is taken to have the config's `object_size`.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example, group_by
from dg_keras.data.io.image_facts import Facts
from dg_keras.errors import UserError, counted

Size = tuple[int, int]

AUTO_IMAGE_SIZES = (128, 512)
"""The range of `image_size: auto`, within which a CPU can train."""
VANISHED_SIDE = 2
"""The side, in pixels, below which an object is lost, whatever a user has asked for."""
SMALLEST_SIDE = 14
"""The side below which objects are found badly. It is under a token, and near the finest stride."""
SIDE_IN_TILES = 24
"""The side that `tile: auto` leaves the smaller objects. The work grows with its square."""
SIDE_ON_TOKENS = 32
"""The pixels of two tokens. Smaller objects are found less well, and placed less well."""
LEAST_GAIN = 1.5  # How many times as large tiles must show objects, to be worth their cost.
MOST_ENLARGED = 2
TILE_FILL = 0.75  # The share of a tile that most objects must fit in.
CROPS_AFFORDED = 2000
EMPTY_WEIGHT = 0.25  # An empty image's claim on those crops, against that of one with objects.
LEAST_OVERLAP = 8
WORRYING_SHARE = 0.25
TELLING_SHARE = 0.1


class SimilarImages(NamedTuple):
    """A domain's labelled images of about one size, so that a few large ones are judged apart."""

    examples: list[Example]
    length: float
    """Their median longer side."""
    small_side: float
    """The shorter side that three quarters of their boxes reach."""
    large_side: float
    """The longer side that three quarters of their boxes stay within."""
    share: float
    """Their share of the domain's labelled images or of its boxes, whichever is larger."""

    def __str__(self) -> str:
        first = self.examples[0]
        return f"{counted(len(self.examples), 'image')} of {first.domain}, such as {first.name}"


def similar_images(
    config: Config, examples: Iterable[Example], facts: Facts
) -> list[SimilarImages]:
    """Group the readable images whose objects have a known size, by domain and size."""
    sized = (e for e in examples if e.box_labels and (config.object_size or e.points is None))
    sizes = {example: facts[example].size for example in sized if example in facts}
    lengths = {example: max(size) for example, size in sizes.items() if size}
    groups = []
    for domain in group_by(lengths, lambda example: example.domain).values():
        boxes = sum(len(example.box_labels) for example in domain)
        for own in group_by(domain, lambda e: round(math.log2(lengths[e]))).values():
            sides = _sides(own, config.object_size)
            groups.append(
                SimilarImages(
                    examples=own,
                    length=float(np.median([lengths[example] for example in own])),
                    small_side=max(float(np.quantile(sides.min(axis=1), WORRYING_SHARE)), 1),
                    large_side=float(np.quantile(sides.max(axis=1), 1 - WORRYING_SHARE)),
                    share=max(len(own) / len(domain), len(sides) / boxes),
                )
            )
    return groups


def automatic_tiles(config: Config, train: Sequence[Example], facts: Facts) -> dict[str, Any]:
    """Settle `tile: auto`, with the tiles' size, scale and number where the user left them open.

    Tiles are for images whose objects would be too small even at the largest automatic size.
    """
    size = AUTO_IMAGE_SIZES[1] if config.image_size == "auto" else config.image_size
    largest = max(size, AUTO_IMAGE_SIZES[1])
    groups = [
        group for group in similar_images(config, train, facts) if group.share >= TELLING_SHARE
    ]
    hidden = [
        group.length
        for group in groups
        if group.length >= LEAST_GAIN * largest
        and group.small_side * largest / group.length < SMALLEST_SIDE
    ]
    if not hidden:
        return {"tile": False}
    scale = config.tile_scale
    if "tile_scale" not in config.model_fields_set:
        scale = _coarsest_scale(groups, size)
    if scale * max(hidden) < LEAST_GAIN * size:
        return {"tile": False}
    crops = config.tile_crops or CROPS_AFFORDED
    return {"tile": True, "image_size": size, "tile_scale": scale, "tile_crops": crops}


def _coarsest_scale(groups: Sequence[SimilarImages], size: int) -> float:
    """Find the scale that keeps every group's objects large enough, while most fit in a tile."""
    small = min(group.small_side for group in groups)
    enlarged = min(SMALLEST_SIDE / small, MOST_ENLARGED)
    wanted = max(min(SIDE_IN_TILES / small, 1), enlarged)
    large_sides = [group.large_side for group in groups for _ in group.examples]
    fitting = TILE_FILL * size / max(float(np.quantile(large_sides, 1 - WORRYING_SHARE)), 1)
    # In quarters of an octave, so that the folds and seeds of a study mostly agree.
    quarters = min(math.ceil(4 * math.log2(wanted)), math.floor(4 * math.log2(fitting)))
    return max(float(f"{2 ** (quarters / 4):.2g}"), 0.01)


def sizes_of(examples: Sequence[Example], facts: Facts) -> list[Size]:
    """List the sizes of images that are known to be sound."""
    return [facts[example].size or (1, 1) for example in examples]


def once_a_crop(config: Config, train: Sequence[Example], facts: Facts) -> list[Example]:
    """List each image as often as its area holds a tile, or less often to keep to `tile_crops`."""
    span = span_of(config)
    crops = [round(max(w, span) * max(h, span) / span**2) for w, h in sizes_of(train, facts)]
    if config.tile_crops and sum(crops) > config.tile_crops:
        claims = np.where([bool(example.box_labels) for example in train], 1, EMPTY_WEIGHT) * crops
        shares = np.round(config.tile_crops * claims / claims.sum())
        crops = np.clip(shares, 1, crops).astype(int).tolist()
    return [example for example, count in zip(train, crops, strict=True) for _ in range(count)]


def settled_overlap(config: Config, train: Sequence[Example]) -> int:
    """Check the overlap, and work `auto` out so that nearly every object is whole in some tile."""
    span, overlap = span_of(config), config.tile_overlap
    if span < 2 * LEAST_OVERLAP:
        raise UserError(f"A tile would cover only {span} px. Lower tile_scale.")
    if overlap == "auto":
        long_side = np.percentile(_sides(train, config.object_size).max(axis=1), 95)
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


def size_for_tokens(config: Config, train: Sequence[Example], facts: Facts) -> float:
    """Find the image size at which three quarters of the boxes are two tokens wide."""
    counts = [len(example.box_labels) for example in train]
    lengths = np.repeat(np.max(sizes_of(train, facts), axis=1), counts)
    shares = _sides(train, config.object_size).min(axis=1) / lengths
    shares = shares[shares > 0]
    return SIDE_ON_TOKENS / float(np.quantile(shares, WORRYING_SHARE)) if len(shares) else 0


def scale_warnings(config: Config, examples: Sequence[Example], facts: Facts) -> list[str]:
    """Say which images' objects a detector would see too small, or cut up by its tiles."""
    groups, span, warnings = similar_images(config, examples, facts), span_of(config), []
    if shrunk := _shrunk(config, groups, SMALLEST_SIDE, most_scale=1 / LEAST_GAIN):
        warnings.append(_shrinking(config, shrunk, "until they are hard to detect"))
    if config.tile and (cut := [group for group in groups if group.large_side > span]):
        warnings.append(
            f"Many objects are longer than a tile of {span} px in {_listed(cut)}. Lower "
            "tile_scale, raise --image_size, or resize those images."
        )
    return warnings


def require_visible(config: Config, examples: Iterable[Example], facts: Facts) -> None:
    """Refuse a domain in a real share of which the objects are shrunk to nothing."""
    groups = [
        group for group in similar_images(config, examples, facts) if group.share > WORRYING_SHARE
    ]
    if lost := _shrunk(config, groups, VANISHED_SIDE, most_scale=0.5):
        raise UserError(_shrinking(config, lost, "until they cannot be detected"))


def span_of(config: Config) -> int:
    """Return a tile's side in the image's own pixels."""
    return round(int(config.image_size) / config.tile_scale)


def scale_of(config: Config, length: float) -> float:
    """Return the network's pixels for each pixel of an image with this longer side."""
    return config.tile_scale if config.tile else int(config.image_size) / length


def _shrunk(
    config: Config, groups: Sequence[SimilarImages], side: float, most_scale: float
) -> list[SimilarImages]:
    """List the groups whose objects are shrunk below `side`, and not just small to begin with."""
    scales = [scale_of(config, group.length) for group in groups]
    pairs = zip(groups, scales, strict=True)
    return [g for g, scale in pairs if scale <= most_scale and g.small_side * scale < side]


def _shrinking(config: Config, groups: Sequence[SimilarImages], how_far: str) -> str:
    cause, remedy = f"image_size {config.image_size}", "--tile, or a larger --image_size"
    if config.tile:
        cause, remedy = f"tile_scale {config.tile_scale:g}", "a higher tile_scale"
    side = groups[0].small_side
    return (
        f"{cause} shrinks objects {how_far}, from {side:.0f} to "
        f"{side * scale_of(config, groups[0].length):.1f} px, in {_listed(groups)}. "
        f"Train with {remedy}."
    )


def _listed(groups: Sequence[SimilarImages]) -> str:
    more = sum(len(group.examples) for group in groups[1:])
    return f"{groups[0]}, and in {more:,} more" if more else str(groups[0])


def _sides(examples: Sequence[Example], object_size: float | None = None) -> np.ndarray:
    boxes = np.concatenate([example.as_boxes(object_size or 0) for example in examples])
    return np.abs(boxes[:, 2:] - boxes[:, :2])
