"""The adapter that gives a KerasCV detector one loss per image.

KerasCV normalises its losses over the batch and ignores `sample_weight`. So the adapter takes the
model's outputs and its label encoder's targets, and normalises each image by its own positives.
"""

import importlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Protocol, Self, cast

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.backend import replicas
from dg_keras.backend.gradient_checks import find_obstacle
from dg_keras.backend.keras_internals import compile_arguments, metrics_kept_by
from dg_keras.errors import UserError
from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection.detector import (
    Detector,
    Truth,
    require_fractions,
    require_positive,
)
from dg_keras.networks.detection.pyramid import PyramidBackbone, check_canvas
from dg_keras.networks.detection.suppression import best_candidates, marking_divergence, suppress
from dg_keras.networks.layer_hooks import NormMode, accepts_empty_batch, apply_norm
from dg_keras.networks.network import BLANK_SIDE, register
from dg_keras.tensors import Batch, Tensor

INSPECT = "inspect"
LOSS_ARGUMENTS = (
    "box_loss",
    "classification_loss",
    "box_loss_weight",
    "classification_loss_weight",
)
FAMILY_MODULES = {"RetinaNet": "retinanet", "YOLOV8Detector": "yolov8"}


class Family(Protocol):
    """What the adapter needs to know about one kind of model. Each has a module of these."""

    def keep_precise(self, model: keras.Model) -> None:
        """Exempt from mixed precision whatever half precision would spoil."""

    def loss_terms(
        self,
        model: keras.Model,
        images: Tensor,
        outputs: dict[str, Tensor],
        truth: Truth,
        chosen: Mapping[str, Any],
    ) -> dict[str, Tensor]:
        """KerasCV's losses, as they would be on batches of one image.

        `chosen` has those of `compile`'s arguments that are not the usual ones.
        """

    def chosen_losses(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """From the arguments of `compile`. It refuses any that the model's own would."""

    def decode(
        self, model: keras.Model, images: Tensor, outputs: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Boxes `[B, N, 4]` in pixels and scores `[B, N, classes]`."""

    def class_layers(self, model: keras.Model) -> list[keras.Layer]:
        """The layers whose size depends on the number of classes."""

    def untrained_model(self, saved: dict[str, Any], num_classes: int) -> keras.Model:
        """A model from its serialised form, for `num_classes` classes."""


@register
class KerasCVDetector(Detector):
    """Wraps a `keras_cv.models.RetinaNet` or `YOLOV8Detector` that takes pixel values 0-255.

    Unless `second_order_obstacle` is given, the model's gradient is inspected to find it.
    """

    takes_prefix = True
    finest_stride = 8

    def __init__(
        self,
        model: keras.Model,
        max_detections: int = 300,
        *,
        score_threshold: float = 0.5,
        candidates: int = 2000,
        min_score: float = 0.05,
        nms_iou: float = 0.5,
        norm: NormMode = "batch",
        second_order_obstacle: str | None = INSPECT,
        **kwargs: Any,
    ) -> None:
        family = _family_of(model)
        super().__init__(model.num_classes, max_detections, score_threshold, **kwargs)
        require_positive(candidates=candidates)
        require_fractions(min_score=min_score, nms_iou=nms_iou)
        self.candidates, self.min_score, self.nms_iou = candidates, min_score, nms_iou
        self.model = model
        self.norm = norm
        apply_norm(model, norm)
        family.keep_precise(model)
        if second_order_obstacle == INSPECT:
            # Mirrored weights have gradients only on a replica. The step is inspected there too.
            second_order_obstacle = None if tf.distribute.has_strategy() else find_obstacle(model)
        self.second_order_obstacle = second_order_obstacle
        self.use_losses({n: v for n, v in self.compiled_with().items() if n in LOSS_ARGUMENTS})
        self.built = True

    def compiled_with(self) -> dict[str, Any]:
        own = compile_arguments(self.model)
        losses = {name: getattr(self.model, name, None) for name in LOSS_ARGUMENTS}
        # KerasCV hands Keras its losses under `loss`, and keeps its metrics to itself.
        metrics = {"metrics": metrics_kept_by(self.model)}
        given = {name: value for name, value in losses.items() if value is not None}
        return {**own, "loss": None, **metrics, **given} if own else {}

    def use_losses(self, losses: Mapping[str, Any]) -> None:
        chosen = _family_of(self.model).chosen_losses(losses)
        self.chosen_losses = MappingProxyType(chosen)  # Which Keras does not track.

    def in_pixels(self, boxes: Tensor, images: Tensor) -> Tensor:
        import keras_cv

        given = self.model.bounding_box_format
        return keras_cv.bounding_box.convert_format(boxes, given, "xyxy", images=images)

    def label_format(self) -> str:
        return (
            f"the model's bounding_box_format, {self.model.bounding_box_format}; or with a mask, "
            f"as {super().label_format()}"
        )

    def loss_terms(self, batch: Batch, training: bool = False) -> dict[str, Tensor]:
        # On replicas each layer takes an empty batch itself, so BatchNorm meets no blank image.
        return (self._terms if replicas.count() > 1 else self._padded_terms)(batch, training)

    @accepts_empty_batch
    def _padded_terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        return self._terms(batch, training)

    def _terms(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        inputs = keras.tree.map_structure(ops.convert_to_tensor, batch["inputs"])
        outputs = self.raw_outputs(inputs, training)
        return self._judged({"inputs": inputs, "outputs": outputs, "labels": batch["labels"]})

    @accepts_empty_batch
    def _judged(self, batch: Batch) -> dict[str, Tensor]:
        images, truth = self.canvas(batch["inputs"]), self.truth(batch)
        family = _family_of(self.model)
        return family.loss_terms(self.model, images, batch["outputs"], truth, self.chosen_losses)

    @accepts_empty_batch
    def predictions(self, inputs: Tensor) -> dict[str, Tensor]:
        images, outputs = self.canvas(inputs), self.raw_outputs(inputs, training=False)
        boxes, scores = _family_of(self.model).decode(self.model, images, outputs)
        boxes, scores = best_candidates(boxes, scores, [scores.shape[1]], self.candidates)
        found = suppress(
            geometry.clip(boxes, images),
            scores,
            min_score=self.min_score,
            max_iou=self.nms_iou,
            limit=self.max_detections,
        )
        return marking_divergence(found, images, list(outputs.values()))

    @accepts_empty_batch
    def features(self, inputs: Tensor, training: bool = False) -> Tensor:
        backbone = self.model.backbone.maps if isinstance(inputs, Mapping) else self.model.backbone
        maps = keras.tree.flatten(backbone(inputs, training=training))[-1]
        return ops.mean(self.precise(maps), axis=(1, 2))

    def blank_inputs(self) -> Tensor:
        """Of the model's own size, if it has one."""
        return ops.zeros((1, *(side or BLANK_SIDE for side in self.model.inputs[0].shape[1:])))

    def class_layers(self) -> list[keras.Layer]:
        return _family_of(self.model).class_layers(self.model)

    def class_outputs(self, layer: keras.Layer) -> np.ndarray | None:
        # In YOLOV8's class branch, only the last convolution of each level has a bias.
        return super().class_outputs(layer) if getattr(layer, "use_bias", False) else None

    def untrained_copy(self, config: dict[str, Any], num_classes: int) -> Self:
        model = _family_of(self.model).untrained_model(config["model"], num_classes)
        return type(self)(**{**config, "model": model})

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        # KerasCV's `compile` refuses its own saved arguments, and the algorithm does the training.
        config["model"].pop("compile_config", None)
        return config

    def _prefix_backbone(self) -> Any:
        """Ours, if it lies under a stock RetinaNet, whose later layers can be run by themselves."""
        kind = type(self.model)
        is_stock = kind.__module__.startswith("keras_cv.") and kind.__name__ == "RetinaNet"
        ours = is_stock and isinstance(self.model.backbone, PyramidBackbone)
        return self.model.backbone.maps.backbone if ours else None

    def raw_outputs(self, images: Tensor, training: bool) -> dict[str, Tensor]:
        if isinstance(images, Mapping):
            family: Any = _family_of(self.model)
            maps = self.model.backbone.maps(images, training=training)
            outputs = family.outputs_of_maps(self.model, maps, training)
            return keras.tree.map_structure(self.precise, outputs)
        check_canvas(images)
        sides, wanted = tuple(images.shape[1:3]), tuple(self.model.inputs[0].shape[1:3])
        if any(side not in (None, given) for side, given in zip(wanted, sides, strict=True)):
            raise UserError(f"This KerasCV model takes images of size {wanted}, not {sides}.")
        inputs = keras.tree.pack_sequence_as(self.model.input, [images])
        outputs = self.model(inputs, training=training)
        return {name: self.precise(values) for name, values in outputs.items()}


def _family_of(model: keras.Model) -> Family:
    for kind in type(model).__mro__:
        if kind.__module__.startswith("keras_cv.") and kind.__name__ in FAMILY_MODULES:
            module = importlib.import_module(f"{__package__}.{FAMILY_MODULES[kind.__name__]}")
            return cast(Family, module)
    raise UserError(
        f"A {type(model).__name__} is not a detector that can be trained here. Use one of "
        f"dg_keras's, or KerasCV's {' or '.join(FAMILY_MODULES)}."
    )


# SEAM A user's KerasCV detector, given straight to an algorithm. It answers as the model does.


@register
class OwnDetector(KerasCVDetector):
    """Its predictions are those of the model's `prediction_decoder`, in the model's box format."""

    is_users_model = True

    def __init__(self, model: Any, **kwargs: Any) -> None:
        # A gradient is inspected when it is traced, so it need not be now.
        super().__init__(model, **{"second_order_obstacle": None, "score_threshold": 0, **kwargs})

    @accepts_empty_batch
    def predictions(self, inputs: Tensor) -> dict[str, Tensor]:
        images = self.precise(inputs)
        return self.model.decode_predictions(self.raw_outputs(images, training=False), images)

    def found_boxes(self, inputs: Tensor) -> dict[str, Tensor]:
        found = self.predictions(inputs)
        boxes = self.in_pixels(found["boxes"], inputs)
        classes = tf.cast(found["classes"], tf.int32)
        return {"boxes": boxes, "scores": found["confidence"], "classes": classes}
