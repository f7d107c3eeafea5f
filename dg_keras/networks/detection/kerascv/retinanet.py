"""KerasCV's RetinaNet: how to make one on our backbones, and how the adapter reads one."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import keras_cv
from keras import ops

from dg_keras.backend.kerascv_internals import decode_deltas_to_boxes, encode_box_to_deltas
from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import ConvolutionalBackbone
from dg_keras.networks.detection import targets
from dg_keras.networks.detection.boxes import flatten_maps, take
from dg_keras.networks.detection.detector import Truth, require_positive
from dg_keras.networks.detection.kerascv import compiled_losses
from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
from dg_keras.networks.detection.pyramid import LEVELS, RARE_CLASS_BIAS, PyramidBackbone
from dg_keras.networks.detection.targets import VALUES_PER_IOU, Cut, count_pieces, highest
from dg_keras.tensors import Tensor

STRIDES = (8, 16, 32, 64, 128)
SCALES = (1.0, 2 ** (1 / 3), 2 ** (2 / 3))
ASPECT_RATIOS = (0.5, 1.0, 2.0)


def retinanet(
    backbone: ConvolutionalBackbone,
    num_classes: int,
    max_detections: int = 300,
    *,
    score_threshold: float = 0.5,
    head_convs: int = 3,
    anchor_sizes: Sequence[float] = (32, 64, 128, 256, 512),
    candidates: int = 2000,
    min_score: float = 0.05,
    nms_iou: float = 0.5,
) -> KerasCVDetector:
    """RetinaNet (Lin et al. 2017) with KerasCV's pyramid, heads and anchors."""
    require_positive(num_classes=num_classes, head_convs=head_convs)
    if len(anchor_sizes) != len(STRIDES) or min(anchor_sizes) <= 0:
        raise UserError(f"anchor_sizes must be {len(STRIDES)} sizes above 0, one for each level.")

    def head(outputs: int, bias: float) -> keras.Layer:
        filters = len(SCALES) * len(ASPECT_RATIOS) * outputs
        start = keras.initializers.Constant(bias)
        return keras_cv.models.retinanet.PredictionHead(filters, start, head_convs)

    model = keras_cv.models.RetinaNet(
        PyramidBackbone(backbone),
        num_classes,
        bounding_box_format="xyxy",
        anchor_generator=keras_cv.layers.AnchorGenerator(
            "xyxy",
            sizes=list(anchor_sizes),
            scales=list(SCALES),
            aspect_ratios=list(ASPECT_RATIOS),
            strides=list(STRIDES),
            clip_boxes=True,
        ),
        classification_head=head(num_classes, RARE_CLASS_BIAS),
        box_head=head(4, 0.0),
    )
    return KerasCVDetector(
        model,
        max_detections,
        score_threshold=score_threshold,
        candidates=candidates,
        min_score=min_score,
        nms_iou=nms_iou,
        second_order_obstacle=None,  # The tests hold it to finite differences.
    )


def keep_precise(model: keras.Model) -> None:
    for generator in model.anchor_generator.anchor_generators.values():
        generator.dtype = "float32"


def outputs_of_maps(model: keras.Model, maps: list[Tensor], training: bool) -> dict[str, Tensor]:
    """The model's outputs, from those of its backbone."""
    levels = model.feature_pyramid(dict(zip(LEVELS, maps, strict=True)), training=training)

    def joined(head: keras.Layer, width: int) -> Tensor:
        return ops.concatenate([flatten_maps(head(x, training=training), width) for x in levels], 1)

    return {
        "box": joined(model.box_head, 4),
        "classification": joined(model.classification_head, model.num_classes),
    }


def chosen_losses(given: Mapping[str, Any]) -> dict[str, Any]:
    by_name = {
        "box_loss": {"smoothl1": None, "huber": keras.losses.Huber(reduction="sum")},
        "classification_loss": {"focal": None},
    }
    chosen = compiled_losses.parsed(given, by_name)
    class_loss = chosen.get("classification_loss")
    if not getattr(class_loss, "from_logits", True):
        raise UserError("A RetinaNet's classification_loss needs from_logits=True.")
    return chosen


def loss_terms(
    model: keras.Model,
    images: Tensor,
    outputs: dict[str, Tensor],
    truth: Truth,
    chosen: Mapping[str, Any],
) -> dict[str, Tensor]:
    encoder, dtype = model.label_encoder, outputs["box"].dtype
    boxes = keras_cv.bounding_box.convert_format(
        truth.boxes, "xyxy", encoder.bounding_box_format, image_shape=tuple(images.shape[1:])
    )
    labels = {
        "boxes": ops.where(truth.mask[..., None], boxes, -1.0),
        "classes": ops.cast(ops.where(truth.mask, truth.classes, -1), "float32"),
    }
    codes, classes = _targets(encoder, images, labels)
    positive, judged = classes >= 0, classes != encoder.ignore_class
    is_class = ops.cast(classes, "int32")[..., None] == ops.arange(model.num_classes, dtype="int32")

    logits, is_class = outputs["classification"], ops.cast(is_class, dtype)
    box_loss, class_loss = chosen.get("box_loss"), chosen.get("classification_loss")
    if class_loss:
        focal = compiled_losses.at_each_anchor(class_loss, is_class, logits)
    else:
        focal = ops.sum(targets.focal_loss(logits, is_class), -1)
    if box_loss:
        box = compiled_losses.at_each_anchor(box_loss, ops.cast(codes, dtype), outputs["box"])
    else:
        box = targets.smooth_l1(outputs["box"] - ops.cast(codes, dtype), beta=1.0) / 4
    count = targets.count_of(positive, dtype)
    return {
        "classification": targets.sum_over(focal, judged) / count,
        "box": targets.sum_over(box, positive) / count,
    }


def _targets(
    encoder: keras.Layer, images: Tensor, labels: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The encoder's box codes and classes. It compares all anchors with all boxes at once."""
    shape, box_format = tuple(images.shape[1:]), encoder.bounding_box_format
    anchors = keras_cv.bounding_box.convert_format(
        _anchors(encoder.anchor_generator, shape),
        encoder.anchor_generator.bounding_box_format,
        box_format,
        image_shape=shape,
    )
    sizes = labels["boxes"].shape[1], VALUES_PER_IOU * anchors.shape[0]
    is_stock = type(encoder) is keras_cv.models.retinanet.LabelEncoder
    if count_pieces(*sizes) == 1 or not is_stock or encoder.box_matcher.force_match_for_each_col:
        # `call`, because `__call__` would round the boxes under mixed precision.
        return encoder.call(images, labels)

    def ious(cut: Cut) -> Tensor:
        boxes = cut(labels["boxes"], 1)
        return keras_cv.bounding_box.compute_iou(anchors, boxes, box_format, image_shape=shape)

    slots, iou = highest(ious, *sizes)
    _, verdicts = encoder.box_matcher.call(iou[..., None])
    codes = encode_box_to_deltas(
        anchors, take(labels["boxes"], slots), box_format, box_format, encoder.box_variance, shape
    )
    classes = ops.where(verdicts == 1, take(labels["classes"], slots), encoder.background_class)
    return codes, ops.where(verdicts == -2, encoder.ignore_class, classes)


def _anchors(generator: keras.Layer, shape: tuple[int, ...]) -> Tensor:
    return ops.concatenate(list(generator(image_shape=shape).values()), axis=0)


def decode(model: keras.Model, images: Tensor, outputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    generator, shape = model.anchor_generator, tuple(images.shape[1:])
    anchors = _anchors(generator, shape)
    boxes = decode_deltas_to_boxes(
        anchors,
        ops.cast(outputs["box"], "float32"),
        anchor_format=generator.bounding_box_format,
        box_format="xyxy",
        variance=model.label_encoder.box_variance,
        image_shape=shape,
    )
    logits = ops.reshape(outputs["classification"], (-1, anchors.shape[0], model.num_classes))
    return ops.reshape(boxes, (-1, *anchors.shape)), ops.sigmoid(logits)


def class_layers(model: keras.Model) -> list[keras.Layer]:
    return [model.classification_head.prediction_layer]


def untrained_model(saved: dict[str, Any], num_classes: int) -> keras.Model:
    config = saved["config"]
    head = config["classification_head"]["config"]
    head["output_filters"] = head["output_filters"] // config["num_classes"] * num_classes
    config["num_classes"] = num_classes
    return keras.saving.deserialize_keras_object(saved)
