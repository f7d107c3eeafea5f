"""All that the adapter needs to know of KerasCV's RetinaNet and of its YOLOV8."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras
import keras_cv
import numpy as np
import tensorflow as tf
from keras import ops
from keras_cv.bounding_box import compute_iou, convert_format

from dg_keras.backend.keras_internals import kerascv_box_coding
from dg_keras.errors import UserError, unknown
from dg_keras.networks.backbones.backbone import ConvolutionalBackbone
from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection import targets
from dg_keras.networks.detection.boxes import Truth, flatten_maps, take
from dg_keras.networks.detection.pyramid import RARE_CLASS_BIAS, PyramidBackbone
from dg_keras.tensors import Tensor

Outputs = dict[str, Tensor]
encode_box_to_deltas, decode_deltas_to_boxes = kerascv_box_coding()


class Family:
    """One kind of KerasCV model. It is no layer, so Keras saves nothing that it holds.

    Each kind has the methods that `RetinaNetFamily` describes.
    """

    LOSS_NAMES: ClassVar[dict[str, dict[str, Any]]]
    """The names that each loss of `compile` may have. None stands for the usual loss."""
    LOSS_WEIGHTS: ClassVar[dict[str, float]] = {}
    """The weights that `compile` takes, with their defaults."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.arguments = [*self.LOSS_NAMES, *self.LOSS_WEIGHTS]
        self.losses: dict[str, Any] = {}

    def prefix_backbone(self) -> ConvolutionalBackbone | None:
        """Return the model's backbone if it is ours, and `outputs_of_prefix` can run the rest."""
        return None

    def in_pixels(self, boxes: Tensor, images: Tensor) -> Tensor:
        return convert_format(boxes, self.model.bounding_box_format, "xyxy", images=images)

    def use_losses(self, given: Mapping[str, Any]) -> None:
        """Take the arguments of `compile`, and refuse any that the model's own would."""
        losses = dict(self.LOSS_WEIGHTS)
        for argument, value in given.items():
            if argument not in self.arguments:
                offered = ", ".join(self.arguments)
                raise UserError(f"This detector's compile takes no {argument}, but {offered}.")
            if isinstance(value, str) and (names := self.LOSS_NAMES.get(argument)):
                if value.lower() not in names:
                    raise unknown(argument, value, names)
                value = names[value.lower()]
            if value is not None:
                losses[argument] = value
        self.losses = losses


def family_of(model: keras.Model) -> Any:
    if isinstance(model, keras_cv.models.RetinaNet):
        return RetinaNetFamily(model)
    if isinstance(model, keras_cv.models.YOLOV8Detector):
        return YOLOV8Family(model)
    raise UserError(
        f"A {type(model).__name__} is not a detector that can be trained here. Use one of "
        "dg_keras's, or KerasCV's RetinaNet or YOLOV8Detector."
    )


def _at_each_anchor(loss: Any, truth: Tensor, outputs: Tensor) -> Tensor:
    """Apply a user's loss as `[B, anchors]` values, which sum to Keras's for a batch of one."""
    is_object = isinstance(loss, keras.Loss)
    values = ops.cast((loss.call if is_object else loss)(truth, outputs), outputs.dtype)
    if len(values.shape) == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if len(values.shape) != 2 or not values.shape[1:].is_compatible_with(outputs.shape[1:2]):
        name = getattr(loss, "__name__", type(loss).__name__)
        raise UserError(f"{name} does not give one value for each anchor of each image.")
    reduction = loss.reduction if is_object else "mean"
    if reduction == "mean_with_sample_weight":
        raise UserError("A detector's loss cannot have the reduction mean_with_sample_weight.")
    is_sum = reduction in ("sum", "none", None)
    return values if is_sum else values / ops.cast(ops.shape(values)[1], values.dtype)


class RetinaNetFamily(Family):
    LOSS_NAMES: ClassVar = {
        "box_loss": {"smoothl1": None, "huber": keras.losses.Huber(reduction="sum")},
        "classification_loss": {"focal": None},
    }

    @staticmethod
    def new_model(
        backbone: ConvolutionalBackbone, num_classes: int, head_convs: int, sizes: Sequence[float]
    ) -> keras.Model:
        scales, ratios = [1.0, 2 ** (1 / 3), 2 ** (2 / 3)], [0.5, 1.0, 2.0]

        def head(outputs: int, bias: float) -> keras.Layer:
            filters, start = len(scales) * len(ratios) * outputs, keras.initializers.Constant(bias)
            return keras_cv.models.retinanet.PredictionHead(filters, start, head_convs)

        return keras_cv.models.RetinaNet(
            PyramidBackbone(backbone),
            num_classes,
            bounding_box_format="xyxy",
            anchor_generator=keras_cv.layers.AnchorGenerator(
                "xyxy",
                sizes=list(sizes),
                scales=scales,
                aspect_ratios=ratios,
                strides=[8, 16, 32, 64, 128],
                clip_boxes=True,
            ),
            classification_head=head(num_classes, RARE_CLASS_BIAS),
            box_head=head(4, 0.0),
        )

    def untrained_model(self, saved: dict[str, Any], num_classes: int) -> keras.Model:
        """Make a model for `num_classes` classes from a serialised one."""
        config = saved["config"]
        head = config["classification_head"]["config"]
        head["output_filters"] = head["output_filters"] // config["num_classes"] * num_classes
        config["num_classes"] = num_classes
        return keras.saving.deserialize_keras_object(saved)

    def class_layers(self) -> list[keras.Layer]:
        return [self.model.classification_head.prediction_layer]

    def keep_precise(self) -> None:
        """Exempt from mixed precision whatever half precision would spoil."""
        for generator in self.model.anchor_generator.anchor_generators.values():
            generator.dtype = "float32"

    def prefix_backbone(self) -> ConvolutionalBackbone | None:
        is_stock = type(self.model) is keras_cv.models.RetinaNet
        if is_stock and isinstance(self.model.backbone, PyramidBackbone):
            return self.model.backbone.maps.backbone
        return None

    def outputs_of_prefix(self, prefix: Mapping[str, Tensor], training: bool) -> Outputs:
        model, backbone = self.model, self.model.backbone
        maps = zip(backbone.LEVELS, backbone.maps(prefix, training=training), strict=True)
        levels = model.feature_pyramid(dict(maps), training=training)

        def joined(head: keras.Layer, width: int) -> Tensor:
            outputs = [flatten_maps(head(level, training=training), width) for level in levels]
            return ops.concatenate(outputs, axis=1)

        return {
            "box": joined(model.box_head, 4),
            "classification": joined(model.classification_head, model.num_classes),
        }

    def use_losses(self, given: Mapping[str, Any]) -> None:
        if not getattr(given.get("classification_loss"), "from_logits", True):
            raise UserError("A RetinaNet's classification_loss needs from_logits=True.")
        super().use_losses(given)

    def loss_terms(self, images: Tensor, outputs: Outputs, truth: Truth) -> dict[str, Tensor]:
        """Compute KerasCV's losses as they would be on batches of one image."""
        logits, dtype = outputs["classification"], outputs["box"].dtype
        codes, classes = self._targets(images, truth)
        positive, judged = classes >= 0, classes != self.model.label_encoder.ignore_class
        is_class = tf.one_hot(ops.cast(classes, "int32"), self.model.num_classes, dtype=dtype)
        if class_loss := self.losses.get("classification_loss"):
            focal = _at_each_anchor(class_loss, is_class, logits)
        else:
            focal = ops.sum(targets.focal_loss(logits, is_class), -1)
        if box_loss := self.losses.get("box_loss"):
            box = _at_each_anchor(box_loss, ops.cast(codes, dtype), outputs["box"])
        else:
            box = targets.smooth_l1(outputs["box"] - ops.cast(codes, dtype), beta=1.0) / 4
        count = targets.count_of(positive, dtype)
        return {
            "classification": targets.sum_over(focal, judged) / count,
            "box": targets.sum_over(box, positive) / count,
        }

    def _targets(self, images: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
        """Find the label encoder's box codes and classes, in pieces if the boxes are many."""
        encoder, shape = self.model.label_encoder, tuple(images.shape[1:])
        generator, box_format = encoder.anchor_generator, encoder.bounding_box_format
        boxes = convert_format(truth.boxes, "xyxy", box_format, image_shape=shape)
        boxes = ops.where(truth.mask[..., None], boxes, -1.0)
        classes = ops.cast(ops.where(truth.mask, truth.classes, -1), "float32")
        anchors = convert_format(
            _anchors(generator, shape), generator.bounding_box_format, box_format, image_shape=shape
        )
        sizes = boxes.shape[1], targets.VALUES_PER_IOU * anchors.shape[0]
        is_stock = type(encoder) is keras_cv.models.retinanet.LabelEncoder
        can_be_cut = is_stock and not encoder.box_matcher.force_match_for_each_col
        if targets.count_pieces(*sizes) == 1 or not can_be_cut:
            # `call`, because `__call__` would round the boxes under mixed precision.
            return encoder.call(images, {"boxes": boxes, "classes": classes})

        def ious(cut: targets.Cut) -> Tensor:
            return compute_iou(anchors, cut(boxes, 1), box_format, image_shape=shape)

        slots, iou = targets.highest(ious, *sizes)
        _, matched = encoder.box_matcher.call(iou[..., None])
        codes = encode_box_to_deltas(
            anchors, take(boxes, slots), box_format, box_format, encoder.box_variance, shape
        )
        classes = ops.where(matched == 1, take(classes, slots), encoder.background_class)
        return codes, ops.where(matched == -2, encoder.ignore_class, classes)

    def decode(self, images: Tensor, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Turn outputs into boxes `[B, N, 4]` in pixels and scores `[B, N, classes]`."""
        model, shape = self.model, tuple(images.shape[1:])
        anchors = _anchors(model.anchor_generator, shape)
        boxes = decode_deltas_to_boxes(
            anchors,
            ops.cast(outputs["box"], "float32"),
            anchor_format=model.anchor_generator.bounding_box_format,
            box_format="xyxy",
            variance=model.label_encoder.box_variance,
            image_shape=shape,
        )
        logits = ops.reshape(outputs["classification"], (-1, anchors.shape[0], model.num_classes))
        return ops.reshape(boxes, (-1, *anchors.shape)), ops.sigmoid(logits)


def _anchors(generator: keras.Layer, shape: tuple[int, ...]) -> Tensor:
    return ops.concatenate(list(generator(image_shape=shape).values()), axis=0)


class YOLOV8Family(Family):
    LOSS_NAMES: ClassVar = {
        "box_loss": {"ciou": None},
        "classification_loss": {"binary_crossentropy": None},
    }
    LOSS_WEIGHTS: ClassVar = {"box_loss_weight": 7.5, "classification_loss_weight": 0.5}
    SIZES: ClassVar = {
        "xs": ((32, 64, 128, 256), (1, 2, 2, 1), 1),
        "s": ((64, 128, 256, 512), (1, 2, 2, 1), 1),
        "m": ((96, 192, 384, 576), (2, 4, 4, 2), 2),
        "l": ((128, 256, 512, 512), (3, 6, 6, 3), 3),
        "xl": ((160, 320, 640, 640), (3, 6, 6, 3), 3),
    }
    """Each size's channels, blocks and pyramid depth. KerasCV's own presets need a download."""
    DISTANCE_BINS = 16
    VALUES_PER_ASSIGNMENT = 8  # About what KerasCV holds at once for a point and a true box.

    @classmethod
    def new_model(cls, num_classes: int, size: str) -> keras.Model:
        if size not in cls.SIZES:
            raise unknown("YOLOV8 size", size, cls.SIZES)
        channels, blocks, depth = cls.SIZES[size]
        models = keras_cv.models
        backbone = models.YOLOV8Backbone(list(channels), list(blocks), include_rescaling=True)
        return _with_rare_classes(models.YOLOV8Detector(backbone, num_classes, "xyxy", depth))

    def untrained_model(self, saved: dict[str, Any], num_classes: int) -> keras.Model:
        config = saved["config"]
        config["num_classes"] = config["label_encoder"]["config"]["num_classes"] = num_classes
        return _with_rare_classes(keras.saving.deserialize_keras_object(saved))

    def class_layers(self) -> list[keras.Layer]:
        # The whole class branch, since its width grows with the number of classes.
        return [layer for layer in self.model.layers if "_class_" in layer.name]

    def keep_precise(self) -> None:
        # The model outputs probabilities, which half precision would round to 0 or 1.
        for layer in self.model.layers:
            if layer.name.endswith(("_classifier", "_output_reshape", "box", "class")):
                layer.dtype_policy = layer.variable_dtype

    def loss_terms(self, images: Tensor, outputs: Outputs, truth: Truth) -> dict[str, Tensor]:
        boxes, scores = self.decode(images, outputs)
        points, strides = _points(images)
        assigned = self._targets(points, boxes, scores, truth)
        true_boxes, true_scores = (ops.cast(target, boxes.dtype) for target in assigned)
        if box_loss := self.losses.get("box_loss"):
            unit = ops.cast(strides, boxes.dtype)  # As KerasCV measures for this loss.
            box = _at_each_anchor(box_loss, true_boxes / unit, boxes / unit)
        else:
            box = 1 - geometry.complete_iou(true_boxes, boxes)
        if class_loss := self.losses.get("classification_loss"):
            entropy = _at_each_anchor(class_loss, true_scores, scores)
        else:
            entropy = ops.mean(ops.binary_crossentropy(true_scores, scores), axis=-1)
        quality = ops.sum(true_scores, axis=-1)
        total = ops.maximum(ops.sum(quality, axis=1), 1.0)
        class_weight = self.losses["classification_loss_weight"]
        return {
            "classification": class_weight * ops.sum(entropy, axis=1) / total,
            "box": self.losses["box_loss_weight"] * ops.sum(box * quality, axis=1) / total,
        }

    def _targets(
        self, points: np.ndarray, boxes: Tensor, scores: Tensor, truth: Truth
    ) -> tuple[Tensor, Tensor]:
        """Find the label encoder's boxes and scores, image by image if the true boxes are many."""

        def assigned(scores: Tensor, boxes: Tensor, truth: Truth) -> tuple[Tensor, Tensor]:
            centres, true_boxes = ops.cast(points, "float32"), ops.cast(truth.boxes, "float32")
            # `assign`, because `__call__` would round the boxes under mixed precision.
            assign, mask = self.model.label_encoder.assign, truth.mask[..., None]
            return assign(scores, boxes, centres, truth.classes, true_boxes, mask)[:2]

        def of_one_image(image: Any) -> tuple[Tensor, ...]:
            batch = tf.nest.map_structure(lambda part: part[None], image)
            return tuple(target[0] for target in assigned(*batch))

        scores, boxes = (ops.stop_gradient(ops.cast(part, "float32")) for part in (scores, boxes))
        if targets.count_pieces(truth.slots, self.VALUES_PER_ASSIGNMENT * len(points)) == 1:
            return assigned(scores, boxes, truth)
        found = tf.map_fn(
            tf.autograph.experimental.do_not_convert(of_one_image),
            (scores, boxes, truth),
            fn_output_signature=(tf.TensorSpec(boxes.shape[1:]), tf.TensorSpec(scores.shape[1:])),
            parallel_iterations=1,
        )
        return tf.nest.map_structure(tf.stop_gradient, found)

    def decode(self, images: Tensor, outputs: Outputs) -> tuple[Tensor, Tensor]:
        dtype, bins = outputs["boxes"].dtype, self.DISTANCE_BINS
        points, strides = (ops.cast(values, dtype) for values in _points(images))
        count = points.shape[0]
        probabilities = ops.softmax(ops.reshape(outputs["boxes"], (-1, count, 4, bins)))
        distances = ops.sum(probabilities * ops.cast(np.arange(bins), dtype), axis=-1) * strides
        scores = ops.reshape(outputs["classes"], (-1, count, self.model.num_classes))
        return geometry.around(points, distances), scores


def _with_rare_classes(model: keras.Model) -> keras.Model:
    for layer in model.layers:
        if layer.name.endswith("_class_3_conv"):
            layer.bias.assign(np.full(layer.bias.shape, RARE_CLASS_BIAS))
    return model


def _points(images: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """List the centre of each of YOLOV8's cells in pixels `[N, 2]`, and its stride `[N, 1]`."""
    (height, width), steps = images.shape[1:3], (8, 16, 32)
    points = [
        np.stack(np.meshgrid(np.arange(0, width, step), np.arange(0, height, step)), -1) + step / 2
        for step in steps
    ]
    strides = np.repeat(steps, [level.size // 2 for level in points])
    return np.concatenate([level.reshape(-1, 2) for level in points]), strides[:, None]
