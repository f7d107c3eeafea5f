"""Describing a detector's portable file, and comparing it with its run."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from dg_keras.errors import counted
from dg_keras.export.formats import Agreement, Arrays
from dg_keras.networks.network import Network
from dg_keras.predict.detector import UNCOUNTED
from dg_keras.predict.predictor import Predictor
from dg_keras.tensors import IMAGENET_MEAN

CHECKED_INPUTS = 3
ENOUGH_BOXES = 12
SPARED = 2
"""One tie that falls the other way leaves a box without a match on each side."""


class Tolerance(NamedTuple):
    """How far matching boxes may differ, and the share of boxes that may lack a match."""

    score: float
    pixels: float
    of_side: float
    """Added to `pixels`, as a share of the box's longer side."""
    unmatched: float


TOLERANCES = {
    None: Tolerance(1e-3, 0.05, 1e-3, 0.02),
    "float16": Tolerance(0.01, 0.5, 0.02, 0.1),
    "int8": Tolerance(0.1, 1.0, 0.2, 0.2),
}
_PADDING = "Put it at the top left of a side × side canvas of the colour `padding`."
_WHOLE_STEPS = (
    "Resize it so that its longer side is `side`. Round the other to the nearest, halves to even.",
    _PADDING,
    "Boxes are x1 y1 x2 y2 on the canvas. Multiply x by the photo's width over its resized width, "
    "and y likewise. Clip them to the photo, and drop any with no area left.",
)
_TILE_STEPS = (
    "Along each axis, let travel = max(length - span, 0) and moves = ceil(travel / (span - "
    "overlap)). Tile i, from 0 to moves, starts at floor(i × travel / max(moves, 1)) and is "
    "min(span, length) long.",
    "Resize each tile by side / span, rounding to the nearest, halves to even.",
    _PADDING,
    "Boxes are x1 y1 x2 y2 on the canvas. Undo the resizing, clip them to the tile, drop any with "
    "no area left, and add the tile's corner.",
    "Neighbours divide their overlap down the middle. Keep a box if its centre is in its own "
    "tile's part.",
)


def description(predictor: Predictor) -> dict[str, Any]:
    """Say how to fit a photo and read the outputs, for the JSON beside the file."""
    tiling = predictor.tiling
    return {
        "fit": "tiles" if tiling else "letterbox",
        **({"span": tiling.span, "overlap": tiling.overlap} if tiling else {}),
        "padding": list(IMAGENET_MEAN),
        "steps": [
            *(_TILE_STEPS if tiling else _WHOLE_STEPS),
            "A box counts if its score is above `threshold`. The output `classes` holds positions "
            "in the list of that name.",
            f"If `count` is {UNCOUNTED}, the input holds more objects than the file can return. Do "
            "not use its boxes: export the run again with a higher --max_detections.",
        ],
        # As the file holds it, so that a comparison in any precision gives the file's count.
        "threshold": float(np.float32(predictor.threshold)),
    }


def agreement(
    predictor: Predictor, expected: Sequence[Arrays], found: Sequence[Arrays], quantise: str | None
) -> Agreement:
    """Look for each of the run's boxes among the file's, and the reverse."""
    allowed, threshold = TOLERANCES[quantise], np.float32(predictor.threshold)
    if not all(_is_consistent(one, threshold) for one in found):
        return Agreement(False, "its count or num_detections does not fit its own scores")
    matches, are_sure = [], []
    for of_run, of_file in zip(map(_in_use, expected), map(_in_use, found), strict=True):
        for own, other in ((of_run, of_file), (of_file, of_run)):
            is_sure = own["scores"] > threshold
            # Coarser weights move faint boxes past the lowest score, or out of the last slot.
            judged = max(is_sure.sum(), math.ceil(len(is_sure) / 2)) if quantise else len(is_sure)
            matches.append(_has_match(own, other, allowed)[:judged])
            are_sure.append(is_sure[:judged])
    matched = np.concatenate(matches)
    # Those that count are also judged apart, or a crowd of faint boxes would hide their loss.
    groups = matched, matched[np.concatenate(are_sure)]
    spared = min(SPARED, len(matched) // 6)
    holds = all(np.sum(~group) <= max(spared, allowed.unmatched * len(group)) for group in groups)

    def total(outputs: Sequence[Arrays]) -> str:
        return counted(sum(int(np.sum(one["scores"] > threshold)) for one in outputs), "object")

    summary = (
        f"the file counts {total(found)} and the run {total(expected)}, and {matched.sum():,} of "
        f"the {len(matched):,} boxes compared match in place, class and score"
    )
    if any(one["count"][0] == UNCOUNTED for one in expected):
        summary += (
            f". Some images hold more objects than the file can return, so its `count` is "
            f"{UNCOUNTED} for them: raise --max_detections"
        )
    boxes = sum(int(one["num_detections"][0]) for one in expected)
    return Agreement(holds, summary, evidence=boxes / ENOUGH_BOXES)


@contextmanager
def keeping_faint_boxes(network: Network) -> Iterator[None]:
    """Make a detector return boxes of any score, for a check on images where it finds little."""
    lowest = getattr(network, "min_score", None)  # A user's detector may have none.
    if lowest:
        network.min_score = 0.0
    try:
        yield
    finally:
        if lowest:
            network.min_score = lowest


def _is_consistent(outputs: Arrays, threshold: np.float32) -> bool:
    scores, used = outputs["scores"][0], outputs["num_detections"][0]
    return (
        outputs["count"][0] in (np.sum(scores > threshold), UNCOUNTED)
        and not scores[used:].any()
        and bool(np.all(np.diff(scores[:used]) <= 0))
    )


def _in_use(outputs: Arrays) -> Arrays:
    used = outputs["num_detections"][0]
    return {name: outputs[name][0, :used] for name in ("boxes", "scores", "classes")}


def _has_match(own: Arrays, other: Arrays, allowed: Tolerance) -> np.ndarray:
    boxes = own["boxes"][:, None]
    reach = allowed.pixels + allowed.of_side * (boxes[..., 2:] - boxes[..., :2]).max(axis=-1)
    near = np.abs(boxes - other["boxes"]).max(axis=-1) <= reach
    near &= np.abs(own["scores"][:, None] - other["scores"]) <= allowed.score
    return np.any(near & (own["classes"][:, None] == other["classes"]), axis=1)
