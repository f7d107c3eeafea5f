"""A detector's scores: detection accuracy, F1, errors of counts, and average precision.

Detection accuracy is WILDS's score for the wheat benchmark. It gives an empty image full marks if
nothing is found in it, so where such images are common, a detector that finds nothing can lead.
F1 then takes its place: an empty image adds nothing to that, but false alarms cost.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.dataset import Example, are_points, group_by
from dg_keras.data.named import wilds
from dg_keras.data.prediction import Prediction

SCORE_THRESHOLD = 0.5  # The score above which WILDS takes a box into account.
IOU_THRESHOLD = 0.5
DEFAULT_THRESHOLD = 0.5  # The score above which a box is counted, unless a run chose another.
THRESHOLDS = tuple(percent / 100 for percent in range(1, 100))
DETECTION_ACCURACY, DETECTION_F1 = "detection_accuracy", "detection_f1"
BOX_COUNTS = ("true", "predicted", "hits")  # The last axis of every array of counts here.
COMMON_SHARE, FEWEST_EMPTY = 0.25, 5
ENOUGH_DOMAINS = 3
SAMPLE_SIZE, MOST_OF_A_DOMAIN = 256, 32
_BOXES_AT_ONCE = 512  # A large photo holds thousands, and each meets every true box.


def found_boxes(
    true_boxes: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    true_classes: np.ndarray | None = None,
    classes: np.ndarray | None = None,
    threshold: float = SCORE_THRESHOLD,
) -> np.ndarray:
    """Mark each true box that is taken by a prediction which scores above `threshold`.

    As in WILDS, each takes its highest-IoU true box, with no score order and no second choice, so
    two predictions on one object are one hit and one false alarm. Without classes, any will do.
    """
    taken = np.zeros(len(true_boxes), bool)
    if not len(true_boxes):
        return taken
    confident = np.flatnonzero(scores > np.float32(threshold))
    for start in range(0, len(confident), _BOXES_AT_ONCE):
        rows = confident[start : start + _BOXES_AT_ONCE]
        overlaps = pairwise_iou(boxes[rows], true_boxes)
        if true_classes is not None and classes is not None:
            overlaps[classes[rows, None] != true_classes] = 0
        taken[overlaps.argmax(axis=1)[overlaps.max(axis=1) >= IOU_THRESHOLD]] = True
    return taken


def pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the IoU of every pair, in float32 like WILDS so that borderline ones fall alike."""
    ax1, ay1, ax2, ay2 = first.astype(np.float32).T[:, :, None]
    bx1, by1, bx2, by2 = second.astype(np.float32).T[:, None, :]
    # A diverged network's infinite or NaN boxes overlap nothing.
    with np.errstate(invalid="ignore", over="ignore"):
        widths = np.maximum(np.minimum(ax2, bx2) - np.maximum(ax1, bx1), 0)
        heights = np.maximum(np.minimum(ay2, by2) - np.maximum(ay1, by1), 0)
        shared = widths * heights
        union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
        return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def accuracy_of(true: int, predicted: int, hits: int) -> float:
    """Compute an image's detection accuracy, TP / (TP + FP + FN). With no box at all it is 1."""
    return hits / (predicted + true - hits) if true or predicted else 1.0


def f1_of(boxes: np.ndarray) -> float:
    """Compute F1 from one row of `BOX_COUNTS`. It is NaN if there is no true box."""
    true, predicted, hits = boxes
    return float(2 * hits / (true + predicted)) if true else math.nan


def domain_f1s(boxes: np.ndarray) -> np.ndarray:
    """Compute each domain's F1, from counts of the shape (..., domains, 3).

    A domain without objects has NaN. Its false alarms are shared among the others, in proportion
    to their objects.
    """
    true, predicted, hits = np.moveaxis(np.asarray(boxes, float), -1, 0)
    strays = np.where(true > 0, 0, predicted).sum(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = strays * true / true.sum(axis=-1, keepdims=True)
        return np.where(true > 0, 2 * hits / (true + predicted + shares), np.nan)


def mean_f1(boxes: np.ndarray) -> np.ndarray:
    """Average `domain_f1s` over the domains that have objects. It is NaN if none has."""
    scores = domain_f1s(boxes)
    with np.errstate(invalid="ignore"):
        return np.nansum(scores, axis=-1) / np.isfinite(scores).sum(axis=-1)


def boxes_in(domains: Iterable[Mapping[str, Any]]) -> np.ndarray:
    """Read a row of `BOX_COUNTS` from each of some domains' entries in `results.json`."""
    return np.array([[domain["boxes"][key] for key in BOX_COUNTS] for domain in domains])


def with_f1_as_score(split: Mapping[str, Any]) -> dict[str, Any]:
    """Rescore a split's entry in `results.json` by F1, and keep its accuracies under `metrics`."""
    boxes = boxes_in(split["domains"].values())
    domains = {
        name: {
            **domain,
            "value": f1_of(own) if own[0] else None,
            "metrics": {DETECTION_ACCURACY: domain["value"], **domain["metrics"]},
        }
        for (name, domain), own in zip(split["domains"].items(), boxes, strict=True)
    }
    scores = [score for score in domain_f1s(boxes).tolist() if not math.isnan(score)]
    pooled = {"pooled_f1": f1_of(boxes.sum(axis=0))} if scores else {}
    return {
        **split,
        "mean": fmean(scores) if scores else None,
        "worst": min(scores, default=None),
        "metrics": {**pooled, "ada": split["mean"], **split["metrics"]},
        "domains": domains,
    }


def is_wheat_benchmark(dataset_name: str) -> bool:
    """Tell whether this is `gwhd` or one of its files, which always keep WILDS's own score."""
    return dataset_name == "gwhd" or any(
        dataset_name in files.values() for files in wilds.WHEAT_SCHEMES.values()
    )


def leading_metric(examples: Sequence[Example], *, domains_stand_alone: bool = False) -> str:
    """Choose F1 for points, or if images are often empty in any part; else detection accuracy.

    With `domains_stand_alone`, any one domain may be a whole test or validation split.
    """
    if not any(example.box_labels for example in examples):
        return DETECTION_ACCURACY  # Then there is nothing to score but false alarms.
    if are_points(examples):
        return DETECTION_F1
    return DETECTION_F1 if _is_often_empty(examples, domains_stand_alone) else DETECTION_ACCURACY


def _is_often_empty(examples: Sequence[Example], domains_stand_alone: bool = False) -> bool:
    by_split = group_by(examples, lambda example: example.split)
    parts = [_empty_counts(part) for part in (examples, *by_split.values())]
    if domains_stand_alone:
        parts += [[domain] for domain in parts[0]]
    return any(map(often_empty, parts))


def often_empty(domains: Collection[tuple[int, int]], fewest: int = FEWEST_EMPTY) -> bool:
    """Tell whether finding nothing would earn a quarter of the marks, or most of one domain's.

    `domains` has, for each, its number of empty images and its number of images.
    """
    empty, images = np.array(list(domains)).T
    share = max((empty / images).mean(), empty.sum() / images.sum())
    mostly_empty = (2 * empty > images) & (empty >= FEWEST_EMPTY)
    return bool((share >= COMMON_SHARE and empty.sum() >= fewest) or mostly_empty.any())


def _empty_counts(examples: Iterable[Example]) -> list[tuple[int, int]]:
    domains = group_by(examples, lambda example: example.domain).values()
    return [(sum(not example.box_labels for example in own), len(own)) for own in domains]


def count_above(scores: np.ndarray, threshold: float) -> int:
    return int(np.count_nonzero(scores > np.float32(threshold)))


def count_errors(excess: Sequence[int]) -> dict[str, float]:
    """Compute the counts' MAE, RMSE and bias, from each image's count less its true one."""
    errors = np.asarray(excess, float)
    return {
        "count_mae": float(np.abs(errors).mean()),
        "count_rmse": float(np.sqrt(np.square(errors).mean())),
        "count_bias": float(errors.mean()),
    }


def threshold_sample(train: Sequence[Example], val: Sequence[Example]) -> list[Example]:
    """Sample training images of other domains, if validation has too few to set a threshold by.

    The best threshold differs more between domains than between seen and unseen images.
    """
    known = {example.domain for example in val}
    if len(known) >= ENOUGH_DOMAINS or not any(example.box_labels for example in val):
        return []
    unknown = (example for example in dict.fromkeys(train) if example.domain not in known)
    others = group_by(unknown, lambda example: example.domain)
    # A tiled image is listed once for each tile that it holds, and costs as much.
    size = SAMPLE_SIZE * len(set(train)) // len(train)
    each = int(np.clip(size // max(len(others), 1), 1, MOST_OF_A_DOMAIN))
    spread = (own[:: math.ceil(len(own) / each)] for own in others.values())
    return [example for own in spread for example in own][:SAMPLE_SIZE]


def best_threshold(
    examples: Sequence[Example], predictions: Mapping[str, Prediction], lowest: float = 0.0
) -> float:
    """Choose the threshold with the least count MAE, each domain weighing the same.

    Of equals it takes the middle one. Where empty images are common, counting nothing may have
    the least. The MAE is then taken as a share of the true and the predicted count together, by
    which counting nothing is the worst. The detector returns nothing below the score `lowest`.
    """
    candidates = [threshold for threshold in THRESHOLDS if threshold >= lowest] or [lowest]
    errors, totals = defaultdict(list), defaultdict(list)
    for example in examples:
        counts = [count_above(predictions[example.name].scores, at) for at in candidates]
        errors[example.domain].append(np.abs(np.subtract(counts, len(example.box_labels))))
        totals[example.domain].append(np.add(counts, len(example.box_labels)))
    maes = np.mean([np.mean(own, axis=0) for own in errors.values()], axis=0)
    if any(example.box_labels for example in examples) and _is_often_empty(examples):
        maes /= np.mean([np.mean(own, axis=0) for own in totals.values()], axis=0)
    best = np.flatnonzero(maes <= maes.min() + 1e-9)
    return candidates[best[len(best) // 2]]


class ImageBoxes(NamedTuple):
    """One image's truth and detections, with classes as ids from 0; -1 is no class."""

    true_boxes: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    true_classes: np.ndarray
    classes: np.ndarray


def average_precisions(images: Sequence[ImageBoxes]) -> dict[str, float]:
    """Compute COCO's `ap50` and `ap50_95` over the classes that have a true box, if any has.

    It uses every detection, of any score. No region is ignored.
    """
    from faster_coco_eval import COCO, COCOeval_faster

    truth = _as_coco((x.true_boxes, x.true_classes, np.ones(len(x.true_boxes))) for x in images)
    if not truth["annotations"]:
        return {}
    found = _as_coco((x.boxes, x.classes, x.scores) for x in images)
    evaluator = COCOeval_faster(COCO(truth), COCO(found), "bbox", print_function=lambda *_: None)
    evaluator.params.areaRng = [[0, np.inf]]
    evaluator.params.areaRngLbl = ["all"]
    # COCO's cap of 100 detections an image would cut the recall of crowded ones.
    evaluator.params.maxDets = [max(1, *(len(image.scores) for image in images))]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"]  # IoU threshold, recall, class, area range, cap
    return {"ap50": float(precision[0].mean()), "ap50_95": float(precision.mean())}


def _as_coco(images: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> dict[str, list]:
    image_records: list[dict] = []
    annotations: list[dict] = []
    for image_id, (boxes, classes, scores) in enumerate(images, start=1):
        image_records.append({"id": image_id})
        usable = (classes >= 0) & np.isfinite(scores) & np.isfinite(boxes).all(axis=1)
        rows = zip(*(column[usable].tolist() for column in (boxes, classes, scores)), strict=True)
        for (x1, y1, x2, y2), class_id, score in rows:
            width, height = max(x2 - x1, 0.0), max(y2 - y1, 0.0)
            annotations.append(
                {
                    "id": len(annotations) + 1,  # the evaluator reads id 0 as "unmatched"
                    "image_id": image_id,
                    "category_id": class_id,
                    "bbox": [x1, y1, width, height],
                    "area": width * height,
                    "iscrowd": 0,
                    "score": score,
                }
            )
    categories = [{"id": id_} for id_ in {record["category_id"] for record in annotations}]
    return {"images": image_records, "annotations": annotations, "categories": categories}
