"""The detection accuracy of one image, as WILDS defines it for the wheat benchmark."""

import numpy as np

SCORE_THRESHOLD = 0.5
IOU_THRESHOLD = 0.5
_BOXES_AT_ONCE = 512  # A large photo holds thousands, and each meets every true box.


def detection_accuracy(
    true_boxes: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    true_classes: np.ndarray | None = None,
    classes: np.ndarray | None = None,
) -> float:
    """TP / (TP + FP + FN). Without classes, any prediction may take any true box."""
    hits = found_boxes(true_boxes, boxes, scores, true_classes, classes).sum()
    return accuracy_of(len(true_boxes), int((scores > SCORE_THRESHOLD).sum()), int(hits))


def accuracy_of(true: int, predicted: int, hits: int) -> float:
    """From an image's numbers of boxes. An empty image in which nothing is found scores 1."""
    return hits / (predicted + true - hits) if true or predicted else 1.0


def found_boxes(
    true_boxes: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    true_classes: np.ndarray | None = None,
    classes: np.ndarray | None = None,
    threshold: float = SCORE_THRESHOLD,
) -> np.ndarray:
    """Whether each true box is taken by a prediction that scores above `threshold`.

    Each takes its highest-IoU true box, with no score order and no second choice, so two
    predictions on one object are one hit and one false alarm.
    """
    confident = np.flatnonzero(scores > np.float32(threshold))
    taken = np.zeros(len(true_boxes), bool)
    for start in range(0, len(confident) if len(true_boxes) else 0, _BOXES_AT_ONCE):
        rows = confident[start : start + _BOXES_AT_ONCE]
        overlaps = pairwise_iou(boxes[rows], true_boxes)
        if true_classes is not None and classes is not None:
            overlaps[classes[rows, None] != true_classes] = 0
        taken[overlaps.argmax(axis=1)[overlaps.max(axis=1) >= IOU_THRESHOLD]] = True
    return taken


def pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """IoU of every pair, in float32 like WILDS so that values at the threshold fall alike."""
    ax1, ay1, ax2, ay2 = first.astype(np.float32).T[:, :, None]
    bx1, by1, bx2, by2 = second.astype(np.float32).T[:, None, :]
    # A diverged network's infinite or NaN boxes overlap nothing.
    with np.errstate(invalid="ignore", over="ignore"):
        widths = np.maximum(np.minimum(ax2, bx2) - np.maximum(ax1, bx1), 0)
        heights = np.maximum(np.minimum(ay2, by2) - np.maximum(ay1, by1), 0)
        shared = widths * heights
        union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
        return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)
