"""Give a KerasCV detector one loss per image.

KerasCV normalises its losses over the batch and ignores `sample_weight`. So the adapter takes the
model's outputs and its label encoder's targets, and normalises each image by its own positives.
"""

from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.backend import replicas
from dg_keras.backend.gradient_checks import find_obstacle
from dg_keras.backend.keras_internals import compile_arguments, kerascv_metrics
from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import ConvolutionalBackbone
from dg_keras.networks.detection.detector import (
    Count,
    Detector,
    Fraction,
    LevelSizes,
    checked_settings,
)
from dg_keras.networks.detection.pyramid import check_canvas
from dg_keras.networks.detection.suppression import dense_detections, marking_divergence
from dg_keras.networks.layer_hooks import NormMode, accepts_empty_batch, apply_norm, call_nonempty
from dg_keras.networks.network import BLANK_SIDE, register
from dg_keras.tensors import Batch, Tensor


@register
class KerasCVDetector(Detector):
    """A KerasCV RetinaNet or YOLOV8Detector, made to train and answer as our own detectors do.

    An algorithm also takes such a model as it is, and then answers by its `prediction_decoder`.

    Args:
        model: The KerasCV model. It must take pixel values from 0 to 255.
        max_detections: The most boxes returned for an image or a tile, unless more count.
        score_threshold: Boxes above it are counted and drawn.
        candidates: The boxes per image that enter suppression.
        min_score: Boxes at or below it are not returned, unless the threshold is lower.
        nms_iou: Suppression drops a box that overlaps a better one of its class by more.
        norm: How the model's BatchNorm layers train: `batch`, `fixed_statistics` or `frozen`.
        second_order_obstacle: Why the model has no second derivative, or None if it has one. By
            default its gradient is inspected to find out.

    Example:
        >>> import keras_cv, numpy as np, dg_keras as dg
        >>> backbone = keras_cv.models.YOLOV8Backbone([4, 4, 8, 8], [1, 1, 1, 1], True)
        >>> model = keras_cv.models.YOLOV8Detector(backbone, 2, "xyxy", fpn_depth=1)
        >>> network = dg.KerasCVDetector(model, max_detections=5, second_order_obstacle=None)
        >>> network(np.zeros((1, 32, 32, 3), "float32"))["boxes"].shape
        TensorShape([1, 5, 4])
    """

    takes_prefix = True
    finest_stride = 8

    def __init__(
        self,
        model: keras.Model,
        max_detections: int = 300,
        *,
        score_threshold: float = 0.5,
        candidates: Count = 2000,
        min_score: Fraction = 0.05,
        nms_iou: Fraction = 0.5,
        norm: NormMode = "batch",
        second_order_obstacle: str | None = "inspect",
        **kwargs: Any,
    ) -> None:
        from dg_keras.networks.detection.kerascv.families import family_of

        family = family_of(model)
        super().__init__(model.num_classes, max_detections, score_threshold, **kwargs)
        self.__dict__.update(checked_settings(KerasCVDetector.__init__, locals()))
        self.model, self.family = model, family
        apply_norm(model, norm)
        family.keep_precise()
        if second_order_obstacle == "inspect":
            # Mirrored weights have gradients only on a replica. The step is inspected there too.
            is_mirrored = tf.distribute.has_strategy()
            self.second_order_obstacle = None if is_mirrored else find_obstacle(model)
        self.use_losses({n: v for n, v in self.compiled_with().items() if n in family.arguments})
        self.built = True

    def loss_terms(self, batch: Batch, training: bool = False) -> dict[str, Tensor]:
        if replicas.count() > 1:
            # Each layer then takes an empty batch itself, so BatchNorm meets no blank image.
            return self._terms(batch, training)
        return call_nonempty(self._terms, batch, training)

    def _terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        inputs = keras.tree.map_structure(ops.convert_to_tensor, batch["inputs"])
        outputs = self._raw_outputs(inputs, training)
        return self._losses_of({"inputs": inputs, "outputs": outputs, "labels": batch["labels"]})

    @accepts_empty_batch
    def _losses_of(self, batch: Batch) -> dict[str, Tensor]:
        images = self.canvas(batch["inputs"])
        return self.family.loss_terms(images, batch["outputs"], self.truth(batch))

    @accepts_empty_batch
    def predictions(self, inputs: Tensor) -> dict[str, Tensor]:
        images, outputs = self.canvas(inputs), self._raw_outputs(inputs, training=False)
        boxes, scores = self.family.decode(images, outputs)
        found = dense_detections(self, images, boxes, scores, level_sizes=[scores.shape[1]])
        return marking_divergence(found, images, list(outputs.values()))

    def _raw_outputs(self, inputs: Tensor, training: bool) -> dict[str, Tensor]:
        if isinstance(inputs, Mapping):
            outputs = self.family.outputs_of_prefix(inputs, training)
        else:
            check_canvas(inputs)
            sides, wanted = tuple(inputs.shape[1:3]), tuple(self.model.inputs[0].shape[1:3])
            if any(side not in (None, given) for side, given in zip(wanted, sides, strict=True)):
                raise UserError(f"This KerasCV model takes images of size {wanted}, not {sides}.")
            images = keras.tree.pack_sequence_as(self.model.input, [inputs])
            outputs = self.model(images, training=training)
        return {name: self.precise(values) for name, values in outputs.items()}

    @accepts_empty_batch
    def features(self, inputs: Tensor, training: bool = False) -> Tensor:
        backbone = self.model.backbone.maps if isinstance(inputs, Mapping) else self.model.backbone
        maps = keras.tree.flatten(backbone(inputs, training=training))[-1]
        return ops.mean(self.precise(maps), axis=(1, 2))

    def blank_inputs(self) -> Tensor:
        return ops.zeros((1, *(side or BLANK_SIDE for side in self.model.inputs[0].shape[1:])))

    def _prefix_backbone(self) -> Any:
        return self.family.prefix_backbone()

    def class_layers(self) -> list[keras.Layer]:
        return self.family.class_layers()

    def class_outputs(self, layer: keras.Layer) -> np.ndarray | None:
        # In YOLOV8's class branch, only the last convolution of each level has a bias.
        return super().class_outputs(layer) if getattr(layer, "use_bias", False) else None

    def untrained_copy(self, config: dict[str, Any], num_classes: int) -> Self:
        model = self.family.untrained_model(config["model"], num_classes)
        return type(self)(**{**config, "model": model})

    def compiled_with(self) -> dict[str, Any]:
        arguments = compile_arguments(self.model)
        if not arguments:
            return {}
        # KerasCV hands Keras its losses under `loss`, and keeps its metrics to itself.
        arguments |= {"loss": None, "metrics": kerascv_metrics(self.model)}
        losses = {name: getattr(self.model, name, None) for name in self.family.arguments}
        return arguments | {name: value for name, value in losses.items() if value is not None}

    def use_losses(self, losses: Mapping[str, Any]) -> None:
        self.family.use_losses(losses)

    def _in_pixels(self, boxes: Tensor, images: Tensor) -> Tensor:
        return self.family.in_pixels(boxes, images)

    def _label_format(self) -> str:
        return (
            f"the model's bounding_box_format, {self.model.bounding_box_format}; or with a mask, "
            f"as {super()._label_format()}"
        )

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        # KerasCV's `compile` refuses its own saved arguments, and the algorithm does the training.
        config["model"].pop("compile_config", None)
        return config


@register
class OwnDetector(KerasCVDetector):
    """A KerasCV model given straight to an algorithm, which answers by its own decoder."""

    is_users_model = True

    def __init__(self, model: Any, **kwargs: Any) -> None:
        # A gradient is inspected when it is traced, so it need not be now.
        super().__init__(model, **{"second_order_obstacle": None, "score_threshold": 0, **kwargs})

    @accepts_empty_batch
    def predictions(self, inputs: Tensor) -> dict[str, Tensor]:
        images = self.precise(inputs)
        return self.model.decode_predictions(self._raw_outputs(images, training=False), images)

    def found_boxes(self, inputs: Tensor) -> dict[str, Tensor]:
        found = self.predictions(inputs)
        boxes = self._in_pixels(found["boxes"], inputs)
        classes = tf.cast(found["classes"], tf.int32)
        return {"boxes": boxes, "scores": found["confidence"], "classes": classes}


def retinanet(
    backbone: ConvolutionalBackbone,
    num_classes: Count,
    max_detections: int = 300,
    *,
    score_threshold: float = 0.5,
    head_convs: Count = 3,
    anchor_sizes: LevelSizes = (32, 64, 128, 256, 512),
    candidates: Count = 2000,
    min_score: Fraction = 0.05,
    nms_iou: Fraction = 0.5,
) -> KerasCVDetector:
    """RetinaNet (Lin et al. 2017) on one of our backbones, with KerasCV's pyramid and heads.

    Args:
        head_convs: The convolutions in each head.
        anchor_sizes: One size for each of the five levels, in pixels.
        candidates: The boxes per image that enter suppression.
        min_score: Boxes at or below it are not returned, unless the threshold is lower.
        nms_iou: Suppression drops a box that overlaps a better one of its class by more.
    """
    from dg_keras.networks.detection.kerascv.families import RetinaNetFamily

    settings = checked_settings(retinanet, locals())
    del settings["head_convs"], settings["anchor_sizes"]
    model = RetinaNetFamily.new_model(backbone, num_classes, head_convs, anchor_sizes)
    # The tests hold its second derivative to finite differences.
    return KerasCVDetector(model, second_order_obstacle=None, **settings)


def yolov8(
    num_classes: Count,
    max_detections: int = 300,
    *,
    size: str = "xs",
    score_threshold: float = 0.5,
    candidates: Count = 2000,
    min_score: Fraction = 0.05,
    nms_iou: Fraction = 0.7,
) -> KerasCVDetector:
    """YOLOV8 on KerasCV's own backbone, with untrained weights.

    Args:
        size: `xs`, `s`, `m`, `l` or `xl`.
        candidates: The boxes per image that enter suppression.
        min_score: Boxes at or below it are not returned, unless the threshold is lower.
        nms_iou: Suppression drops a box that overlaps a better one of its class by more.
    """
    from dg_keras.networks.detection.kerascv.families import YOLOV8Family

    settings = checked_settings(yolov8, locals())
    model = YOLOV8Family.new_model(num_classes, settings.pop("size"))
    # The tests hold its second derivative to finite differences.
    return KerasCVDetector(model, second_order_obstacle=None, **settings)
