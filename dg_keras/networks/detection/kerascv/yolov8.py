"""KerasCV's YOLOV8: how to make one, and how the adapter reads one."""

from collections.abc import Mapping
from typing import Any

import keras
import keras_cv
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.errors import unknown
from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection.detector import Truth, require_positive
from dg_keras.networks.detection.kerascv import compiled_losses
from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
from dg_keras.networks.detection.pyramid import RARE_CLASS_BIAS
from dg_keras.networks.detection.targets import count_pieces
from dg_keras.tensors import Tensor

SIZES = {
    "xs": ((32, 64, 128, 256), (1, 2, 2, 1), 1),
    "s": ((64, 128, 256, 512), (1, 2, 2, 1), 1),
    "m": ((96, 192, 384, 576), (2, 4, 4, 2), 2),
    "l": ((128, 256, 512, 512), (3, 6, 6, 3), 3),
    "xl": ((160, 320, 640, 640), (3, 6, 6, 3), 3),
}
"""Channels and blocks per stage, and the pyramid's depth. KerasCV's presets would ask Kaggle."""
STRIDES = (8, 16, 32)
DISTANCE_BINS = 16
BOX_WEIGHT, CLASS_WEIGHT = 7.5, 0.5
VALUES_PER_ASSIGNMENT = 8
"""About how many numbers KerasCV holds at once for a point and a true box."""


def yolov8(
    num_classes: int,
    max_detections: int = 300,
    *,
    size: str = "xs",
    score_threshold: float = 0.5,
    candidates: int = 2000,
    min_score: float = 0.05,
    nms_iou: float = 0.7,
) -> KerasCVDetector:
    """YOLOV8 on KerasCV's own backbone, with untrained weights."""
    require_positive(num_classes=num_classes)
    if size not in SIZES:
        raise unknown("YOLOV8 size", size, SIZES)
    channels, blocks, pyramid_depth = SIZES[size]
    backbone = keras_cv.models.YOLOV8Backbone(list(channels), list(blocks), include_rescaling=True)
    model = keras_cv.models.YOLOV8Detector(backbone, num_classes, "xyxy", fpn_depth=pyramid_depth)
    return KerasCVDetector(
        _with_rare_classes(model),
        max_detections,
        score_threshold=score_threshold,
        candidates=candidates,
        min_score=min_score,
        nms_iou=nms_iou,
        second_order_obstacle=None,  # The tests hold it to finite differences.
    )


def keep_precise(model: keras.Model) -> None:
    # The model outputs probabilities, which half precision would round to 0 or 1.
    after_logits = ("_classifier", "_output_reshape", "box", "class")
    for layer in model.layers:
        if layer.name.endswith(after_logits):
            layer.dtype_policy = layer.variable_dtype


def chosen_losses(given: Mapping[str, Any]) -> dict[str, Any]:
    by_name = {"box_loss": {"ciou": None}, "classification_loss": {"binary_crossentropy": None}}
    return compiled_losses.parsed(given, by_name, ("box_loss_weight", "classification_loss_weight"))


def loss_terms(
    model: keras.Model,
    images: Tensor,
    outputs: dict[str, Tensor],
    truth: Truth,
    chosen: Mapping[str, Any],
) -> dict[str, Tensor]:
    boxes, scores = decode(model, images, outputs)
    targets = _targets(model.label_encoder, _points(images)[0], boxes, scores, truth)
    true_boxes, true_scores = (ops.cast(target, boxes.dtype) for target in targets)

    box_loss, class_loss = chosen.get("box_loss"), chosen.get("classification_loss")
    if box_loss:
        strides = ops.cast(_points(images)[1], boxes.dtype)  # KerasCV's unit for this loss.
        box = compiled_losses.at_each_anchor(box_loss, true_boxes / strides, boxes / strides)
    else:
        box = 1 - _complete_iou(true_boxes, boxes)
    if class_loss:
        classification = compiled_losses.at_each_anchor(class_loss, true_scores, scores)
    else:
        classification = ops.mean(ops.binary_crossentropy(true_scores, scores), axis=-1)
    quality = ops.sum(true_scores, axis=-1)
    total = ops.maximum(ops.sum(quality, axis=1), 1.0)
    class_weight = chosen.get("classification_loss_weight", CLASS_WEIGHT)
    return {
        "classification": class_weight * ops.sum(classification, axis=1) / total,
        "box": chosen.get("box_loss_weight", BOX_WEIGHT) * ops.sum(box * quality, axis=1) / total,
    }


def _targets(
    encoder: keras.Layer, points: np.ndarray, boxes: Tensor, scores: Tensor, truth: Truth
) -> tuple[Tensor, Tensor]:
    """The encoder's boxes and scores. An image's boxes compete, so a piece is a whole image."""

    def assigned(scores: Tensor, boxes: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
        centres, true_boxes = ops.cast(points, "float32"), ops.cast(truth.boxes, "float32")
        # `assign`, because `__call__` would round the boxes under mixed precision.
        mask = truth.mask[..., None]
        return encoder.assign(scores, boxes, centres, truth.classes, true_boxes, mask)[:2]

    def of_one_image(image: Any) -> tuple[Tensor, ...]:
        targets = assigned(*tf.nest.map_structure(lambda part: part[None], image))
        return tuple(target[0] for target in targets)

    batch = (*(ops.stop_gradient(ops.cast(part, "float32")) for part in (scores, boxes)), truth)
    if count_pieces(truth.slots, VALUES_PER_ASSIGNMENT * len(points)) == 1:
        return assigned(*batch)
    targets = tf.map_fn(
        tf.autograph.experimental.do_not_convert(of_one_image),
        batch,
        fn_output_signature=(tf.TensorSpec(boxes.shape[1:]), tf.TensorSpec(scores.shape[1:])),
        parallel_iterations=1,
    )
    return tf.nest.map_structure(tf.stop_gradient, targets)


def decode(model: keras.Model, images: Tensor, outputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    dtype = outputs["boxes"].dtype
    points, strides = (ops.cast(values, dtype) for values in _points(images))
    count = points.shape[0]
    bins = ops.softmax(ops.reshape(outputs["boxes"], (-1, count, 4, DISTANCE_BINS)))
    distances = ops.sum(bins * ops.cast(np.arange(DISTANCE_BINS), dtype), axis=-1) * strides
    boxes = ops.concatenate([points - distances[..., :2], points + distances[..., 2:]], axis=-1)
    return boxes, ops.reshape(outputs["classes"], (-1, count, model.num_classes))


def class_layers(model: keras.Model) -> list[keras.Layer]:
    """The whole class branch, since its width grows with the number of classes."""
    return [layer for layer in model.layers if "_class_" in layer.name]


def untrained_model(saved: dict[str, Any], num_classes: int) -> keras.Model:
    config = saved["config"]
    config["num_classes"] = config["label_encoder"]["config"]["num_classes"] = num_classes
    return _with_rare_classes(keras.saving.deserialize_keras_object(saved))


def _with_rare_classes(model: keras.Model) -> keras.Model:
    for layer in model.layers:
        if layer.name.endswith("_class_3_conv"):
            layer.bias.assign(np.full(layer.bias.shape, RARE_CLASS_BIAS))
    return model


def _complete_iou(first: Tensor, second: Tensor, epsilon: float = 1e-7) -> Tensor:
    """KerasCV's form of CIoU (Zheng et al. 2020). Its own function always rounds to float32."""

    def slant(boxes: Tensor) -> Tensor:
        sides = geometry.sizes(boxes)
        return ops.arctan(sides[..., 0] / (sides[..., 1] + epsilon))

    shared = geometry.overlap(first, second, 0) * geometry.overlap(first, second, 1)
    iou = shared / (geometry.area(first) + geometry.area(second) - shared + epsilon)
    apart = ops.sum(ops.square(geometry.centres(first) - geometry.centres(second)), axis=-1)
    diagonal = ops.sum(ops.square(geometry.hull_sizes(first, second)), axis=-1) + epsilon
    misshape = ops.square(4 / np.pi**2 * (slant(second) - slant(first)))
    return iou - apart / diagonal - ops.square(misshape) / (misshape - iou + (1 + epsilon))


def _points(images: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The centre of every cell in pixels `[N, 2]`, and its level's stride `[N, 1]`."""
    height, width = images.shape[1:3]
    points = [
        np.stack(np.meshgrid(np.arange(0, width, step), np.arange(0, height, step)), -1) + step / 2
        for step in STRIDES
    ]
    strides = np.repeat(STRIDES, [level.size // 2 for level in points])
    return np.concatenate([level.reshape(-1, 2) for level in points]), strides[:, None]
