"""What all detectors share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter, signature
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.backend.failures import class_message, require_none
from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import Prefix
from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection.pyramid import TokenPyramid, check_canvas
from dg_keras.networks.network import BLANK_SIDE, Network, unfrozen_stages
from dg_keras.pipeline.users_batches import has_boxes, padded
from dg_keras.tensors import Batch, Tensor

# SEAM What a class's constructor takes, counting what it passes on through `*args` and `**kwargs`.


def takes_any_keyword(kind: type) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in _all(kind))


def constructor_keywords(kind: type, root: type) -> set[str]:
    """All that can be given by name to `kind`, of the constructors down to that of `root`."""
    names: set[str] = set()
    for base in filter(lambda base: issubclass(base, root), kind.__mro__):
        names.update(_own_parameters(base))
        if not takes_any_keyword(base):
            break
    return names


def arguments_by_name(kind: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, and the constructor's own defaults for the rest."""
    positional: dict[str, None] = {}
    for base in kind.__mro__:
        parameters = _all(base)
        positional |= {p.name: None for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
        if all(p.kind is not p.VAR_POSITIONAL for p in parameters):
            break
    defaults = {name: each.default for name, each in _own_parameters(kind).items()}
    return {**defaults, **dict(zip(positional, args, strict=False)), **kwargs}


def _all(kind: Any) -> list[Parameter]:
    return list(signature(kind.__init__).parameters.values())[1:]


def _own_parameters(kind: type) -> dict[str, Parameter]:
    """Those that the constructor itself names."""
    return {p.name: p for p in _all(kind) if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def interleaved(width: int, num_classes: int) -> np.ndarray:
    """Each class's outputs in a layer that gives all classes' values anchor by anchor."""
    return np.arange(width).reshape(-1, num_classes).T


MAX_DETECTIONS = 300
COMMON_SETTINGS = ("max_detections", "score_threshold")
ASSIGNED = "assigned_settings"
"""In a config, those of them that a subclass's constructor was not given, and may not take."""


class Truth(NamedTuple):
    """A batch's true boxes `[B, M, 4]`, their classes `[B, M]`, and the slots in use."""

    boxes: Tensor
    classes: Tensor
    mask: Tensor

    @property
    def slots(self) -> int:
        return self.mask.shape[1]


class Detector(Network):
    """Finds boxes in RGB images with values 0-255, on a canvas whose sides are multiples of 32.

    A subclass of FCOS or FasterRCNN overrides what it likes. A direct one must give:

    - A constructor that takes `num_classes`, perhaps `backbone`, and settings, and that calls
      `super().__init__(num_classes, **kwargs)`. Its arguments are saved, so they are plain values
      or layers that Keras can save. An attribute with an argument's name is saved in its place.
    - `loss_terms(batch, training)`: float32 terms, `[B]` each. `truth(batch)` reads the labels.
    - `predictions(inputs)`: `boxes` `[B, K, 4]` in pixels, `scores` and int32 `classes` `[B, K]`,
      best first, and int32 `num_detections` `[B]`. `suppression.suppress` gives all four,
      and makes K larger for an image that has more boxes to count.

    It gives `class_layers` if it is to be carried over to other classes, and `features` if it has
    no `backbone` and an algorithm needs them. It need not be registered with Keras, and `build`
    makes the weights of layers that have none yet.
    """

    backbone: Any
    finds_boxes = True
    finest_stride = 4
    """Of the backbone's maps that the detector reads."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.__module__.startswith("dg_keras."):
            keras.saving.register_keras_serializable()(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        detector = super().__new__(cls, *args, **kwargs)
        # In a namespace, because Keras would save the layers in a dictionary under its name.
        detector._given = SimpleNamespace(**arguments_by_name(cls, args, kwargs))
        return detector

    def __init__(
        self,
        num_classes: int,
        max_detections: int = MAX_DETECTIONS,
        score_threshold: float = 0.5,
        **kwargs: Any,
    ) -> None:
        # Pixels and boxes stay float32 under mixed precision.
        super().__init__(**{**kwargs, "autocast": False})
        self.num_classes, self.max_detections = num_classes, max_detections
        self.score_threshold = score_threshold
        self._check_common_settings()

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """If some layer waits for its first call, pass one blank image through them all."""
        if all(layer.built for layer in self.layers):
            return
        images = ops.zeros((1, *input_shape[1:]))
        labels = {
            "boxes": ops.convert_to_tensor([[[0.0, 0.0, 1.0, 1.0]]]),
            "classes": ops.zeros((1, 1), "int32"),
            "mask": ops.ones((1, 1), "bool"),
        }
        self.loss_terms({"inputs": images, "labels": labels, "seeds": ops.zeros(1, "uint32")})
        self.predictions(images)

    def loss_terms(self, batch: Batch, training: bool = False) -> dict[str, Tensor]:
        """Named terms, each with one value per image that no other image affects."""
        raise NotImplementedError(f"{type(self).__name__} must define loss_terms.")

    def example_losses(self, batch: Batch, training: bool = False) -> Tensor:
        return sum(self.loss_terms(batch, training).values())

    def call(self, inputs: Tensor) -> dict[str, Tensor]:
        """`boxes`, `scores` and `classes`, best first and zero-padded, and `num_detections`."""
        if not isinstance(inputs, Mapping):
            self.__dict__["_seen"] = keras.KerasTensor((None, *inputs.shape[1:]))
        return self.predictions(inputs)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """As Keras's, for images of the size that it was last called on."""
        if input_signature is None:
            if (images := self.served_inputs(vars(self).get("_seen"))) is None:
                raise UserError("The images' size is not known yet. Call predict first.")
            input_signature = [images]
        super().export(filepath, format, verbose, input_signature, **kwargs)

    def features(self, inputs: Tensor, training: bool = False) -> Tensor:
        """The backbone's last map, averaged over positions; on tokens, the pyramid's level."""
        if isinstance(pyramid := getattr(self, "pyramid", None), TokenPyramid):
            return self.precise(pyramid.pooled(self.feature_maps(inputs, training)))
        if not hasattr(self, "backbone"):
            raise UserError(f"With no backbone, {type(self).__name__} must define features.")
        return self.precise(self.backbone(inputs, training=training))

    def learns_features(self) -> bool:
        on_tokens = isinstance(getattr(self, "pyramid", None), TokenPyramid)
        return on_tokens or super().learns_features()

    def blank_inputs(self) -> Tensor:
        backbone = self._prefix_backbone()
        takes_any_size = getattr(backbone, "tapped_blocks", None)
        side = BLANK_SIDE if takes_any_size else getattr(backbone, "image_size", BLANK_SIDE)
        return ops.zeros((1, side, side, 3))

    def learning_stages(self) -> list[keras.Layer]:
        return unfrozen_stages(self._prefix_backbone())

    def feature_maps(self, images: Tensor, training: bool = False) -> list[Tensor]:
        """Finest first. A prefix gives none finer than `finest_stride`, so count from the end."""
        check_canvas(self.canvas(images))
        return self.backbone.feature_maps(images, training)

    def canvas(self, inputs: Tensor | Prefix) -> Tensor:
        """The images; for a prefix, blank ones, which a graph that reads only shapes leaves out."""
        if not isinstance(inputs, Mapping):
            return inputs
        count = ops.shape(next(iter(inputs.values())))[0]
        return ops.zeros((count, *self._prefix_backbone().canvas_of(inputs), 3))

    def _prefix_backbone(self) -> Any:
        return getattr(self, "backbone", None)

    def _prefix_function(self) -> Callable[[Tensor], Prefix] | None:
        backbone = self._prefix_backbone()
        if not getattr(backbone, "has_prefix", False):
            return None
        return partial(backbone.prefix, finest_stride=self.finest_stride)

    def class_layers(self) -> list[keras.Layer]:
        """The layers whose outputs belong to particular classes."""
        raise UserError(f"To start from other classes, {type(self).__name__} needs class_layers.")

    def class_outputs(self, layer: keras.Layer) -> np.ndarray | None:
        """For one of `class_layers`, a row of outputs for each class; None for a hidden layer."""
        return interleaved(layer.bias.shape[0], self.num_classes)

    def untrained_copy(self, config: dict[str, Any], num_classes: int) -> Self:
        """A detector from an edited copy of this one's config, for `num_classes` classes."""
        return self.from_config({**config, "num_classes": num_classes})

    def precise(self, values: Tensor) -> Tensor:
        """In the type for boxes and losses: float32, unless the network is float64."""
        return ops.cast(values, self.variable_dtype)

    def truth(self, batch: Batch) -> Truth:
        """The labels, with harmless values in unused slots. A box with no area is not used."""
        labels = batch["labels"]
        boxes = self.precise(labels["boxes"])
        mask = ops.cast(labels["mask"], "bool") & ops.all(geometry.sizes(boxes) > 0, axis=-1)
        classes = ops.where(mask, ops.cast(labels["classes"], "int32"), 0)
        return Truth(geometry.unit_where_absent(boxes, mask), classes, mask)

    def standard_batch(self, batch: Batch) -> Batch:
        """Labels without a `mask` are KerasCV's: ragged, or padded with the class -1."""
        labels, images = batch.get("labels", {}), batch["inputs"]
        if not has_boxes(labels):
            raise UserError("A detector's labels are a dict of `boxes` and `classes`.")
        if isinstance(images, tf.RaggedTensor):
            raise UserError("The images are ragged. Resize them to one size before batching.")
        if "mask" in labels:
            return batch
        # One more slot, so that a batch with no box at all has one.
        classes = tf.cast(padded(labels["classes"]), tf.int32)
        classes = classes[..., 0] if classes.shape.rank == 3 else classes
        boxes = tf.cast(padded(labels["boxes"]), tf.float32)
        boxes = tf.reshape(boxes, (tf.shape(classes)[0], tf.shape(classes)[1], 4))
        classes = tf.pad(classes, [[0, 0], [0, 1]], constant_values=-1)
        boxes = tf.ensure_shape(tf.pad(boxes, [[0, 0], [0, 1], [0, 0]]), (*classes.shape, 4))
        images = self.precise(images)
        labels = {"boxes": self.in_pixels(boxes, images), "classes": classes, "mask": classes >= 0}
        return {**batch, "inputs": images, "labels": labels}

    def in_pixels(self, boxes: Tensor, images: Tensor) -> Tensor:
        """As `x1 y1 x2 y2`, from the format of a user's labels."""
        return boxes

    def label_checks(self, batch: Batch, outputs: Any) -> list[Any]:
        labels = batch["labels"]
        classes, boxes = tf.cast(labels["classes"], tf.int32), tf.cast(labels["boxes"], tf.float32)
        used = tf.cast(labels["mask"], tf.bool) & tf.reduce_any(boxes != 0, axis=-1)
        unknown = used & ((classes < 0) | (classes >= self.num_classes))
        reach, side = tf.reduce_max(boxes, axis=-1), tf.reduce_min(geometry.sizes(boxes), axis=-1)
        canvas = tf.cast(tf.reduce_max(tf.shape(self.canvas(batch["inputs"]))[1:3]), tf.float32)

        def if_all(faulty: Tensor) -> Tensor:
            """One odd box is passed over. A wrong format shows in them all."""
            return used & tf.reduce_all(faulty | ~used)

        remedy = f"Give the boxes as {self.label_format()}."
        reversed_ = used & (side < 0)
        many_reversed = 4 * tf.math.count_nonzero(reversed_) > tf.math.count_nonzero(used) + 4
        return [
            require_none(unknown, classes, class_message(self.num_classes)),
            require_none(if_all(reach <= 1.05), reach, f"No box reaches past pixel {{}}. {remedy}"),
            require_none(if_all(reach > 4 * canvas), reach, f"A box reaches pixel {{}}. {remedy}"),
            require_none(reversed_ & many_reversed, side, f"A box has a side of {{}}. {remedy}"),
        ]

    def label_format(self) -> str:
        return "x1 y1 x2 y2, in pixels"

    def found_boxes(self, inputs: Tensor) -> dict[str, Tensor]:
        """The `boxes` in pixels, `scores` and `classes` of `predictions`, for scoring."""
        return self.predictions(inputs)

    def served_inputs(self, seen: Any) -> Any:
        return None if seen is None else tf.TensorSpec(seen.shape, tf.float32, "images")

    def get_config(self) -> dict[str, Any]:
        base, given = keras.Layer.get_config(self), vars(self._given)
        own = {name: getattr(self, name, given[name]) for name in sorted(given.keys() - base)}
        if others := {name: getattr(self, name) for name in COMMON_SETTINGS if name not in given}:
            own[ASSIGNED] = others
        if not takes_any_keyword(type(self)):
            base = {name: value for name, value in base.items() if name in given}
        return {**base, **keras.saving.serialize_keras_object(own)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = keras.saving.deserialize_keras_object(config)
        assigned = arguments.pop(ASSIGNED, {})
        detector = cls(**arguments)
        for name, value in assigned.items():
            setattr(detector, name, value)
        detector._check_common_settings()
        return detector

    def _check_common_settings(self) -> None:
        require_positive(num_classes=self.num_classes, max_detections=self.max_detections)
        require_fractions(score_threshold=self.score_threshold)


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise UserError(f"The detector's {name} must be above 0, not {value}.")


def require_fractions(**settings: float) -> None:
    for name, value in settings.items():
        if not 0 <= value <= 1:
            raise UserError(f"The detector's {name} must be from 0 to 1, not {value}.")
