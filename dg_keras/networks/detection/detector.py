"""`Detector`: what all detectors share, from reading labels to being saved."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter, signature
from types import SimpleNamespace
from typing import Annotated, Any, Self

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras.backend.failures import require_classes, require_none
from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import Prefix, unfrozen_stages
from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection.boxes import Truth
from dg_keras.networks.detection.pyramid import TokenPyramid, check_canvas
from dg_keras.networks.network import BLANK_SIDE, Network
from dg_keras.pipeline.users_batches import has_boxes, padded
from dg_keras.tensors import Batch, Tensor

MAX_DETECTIONS = 300
ASSIGNED = "assigned_settings"
"""A config's key for the common settings that a subclass's constructor may not take."""
# A setting's type carries its range, as words and as a test, which `checked_settings` applies.
Count = Annotated[int, "above 0", lambda x: x > 0]
Positive = Annotated[float, "above 0", lambda x: x > 0]
Fraction = Annotated[float, "from 0 to 1", lambda x: 0 <= x <= 1]
PositiveFraction = Annotated[float, "above 0 and at most 1", lambda x: 0 < x <= 1]
Ratios = Annotated[Sequence[float], "one or more ratios above 0", lambda x: min(x, default=0) > 0]
LevelSizes = Annotated[Sequence[float], "5 sizes above 0", lambda x: len(x) == 5 and min(x) > 0]


class Detector(Network):
    """A network that finds boxes in RGB images, and gives one loss for each image.

    A batch's `inputs` are float32 `[B, H, W, 3]` from 0 to 255, where H and W are fixed multiples
    of 32. Its `labels` hold `boxes` `[B, M, 4]` as `x1 y1 x2 y2` in pixels, `classes` `[B, M]`
    from 0, and the `mask` `[B, M]` of the slots in use. A box with no area is ignored.

    A subclass of FCOS or FasterRCNN overrides what it likes. A direct one defines `loss_terms` and
    `predictions`; `class_layers` if it is to be carried over to other classes; and `features` if
    it has no `backbone` and an algorithm needs them. Its constructor takes `num_classes`, perhaps
    `backbone`, and settings, and calls `super().__init__(num_classes, **kwargs)`. Those arguments
    are saved, or attributes of their names in their place, so they are plain values or layers.
    The class needs no `get_config`, and no registration with Keras. It gets cached maps only if it
    sets `takes_prefix = True` itself, to say that nothing but its backbone reads pixels.

    Args:
        num_classes: The number of classes, not counting the background.
        max_detections: The most boxes returned for an image or a tile, unless more count.
        score_threshold: Boxes above it are counted and drawn. A run chooses it on validation.

    Example:
        >>> import keras, numpy as np, dg_keras as dg
        >>> from keras import ops
        >>> class SameBox(dg.Detector):
        ...     def __init__(self, num_classes, **kwargs):
        ...         super().__init__(num_classes, **kwargs)
        ...         self.box = self.add_weight((4,), "zeros")
        ...     def loss_terms(self, batch, training=False):
        ...         first_boxes = self.truth(batch).boxes[:, 0]
        ...         return {"box": ops.mean(ops.abs(self.box - first_boxes), axis=1)}
        >>> labels = {"boxes": np.float32([[[2, 2, 6, 6]]]), "classes": [[0]], "mask": [[True]]}
        >>> batch = {"inputs": np.zeros((1, 32, 32, 3), "float32"), "labels": labels}
        >>> SameBox(num_classes=1).example_losses(batch).numpy().tolist()
        [4.0]
    """

    backbone: Any
    finds_boxes = True
    finest_stride = 4
    """The stride of the finest of the backbone's maps that the detector reads."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.__module__.startswith("dg_keras."):
            keras.saving.register_keras_serializable()(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        detector = super().__new__(cls, *args, **kwargs)
        # In a namespace, because Keras would save the layers in a dictionary under its name.
        detector._given = SimpleNamespace(**_arguments_by_name(cls, args, kwargs))
        return detector

    def __init__(
        self,
        num_classes: Count,
        max_detections: Count = MAX_DETECTIONS,
        score_threshold: Fraction = 0.5,
        **kwargs: Any,
    ) -> None:
        # Pixels and boxes stay float32 under mixed precision.
        super().__init__(**{**kwargs, "autocast": False})
        self.num_classes = num_classes
        self.__dict__.update(checked_settings(Detector.__init__, locals()))

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        """Make the weights of layers that wait for a first call, for images of this shape."""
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
        """Compute named float32 terms, each with one value per image that no other one affects.

        Args:
            batch: Images and labels, which `truth(batch)` reads.
            training: Whether layers such as BatchNorm are in training mode.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss_terms.")

    def example_losses(self, batch: Batch, training: bool = False) -> Tensor:
        return sum(self.loss_terms(batch, training).values())

    def predictions(self, inputs: Tensor) -> dict[str, Tensor]:
        """Find the boxes in a batch of images. `suppression.suppress` makes this result.

        Returns:
            `boxes` `[B, K, 4]` in pixels, `scores` and int32 `classes` `[B, K]`, best first and
            padded with zeros, and int32 `num_detections` `[B]`. K is `max_detections`, or more if
            a run has more boxes to count. An image whose outputs are not finite gets NaN scores.
        """
        raise NotImplementedError(f"{type(self).__name__} must define predictions.")

    def call(self, inputs: Tensor) -> dict[str, Tensor]:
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
        """Export as Keras does, by default for images of the size that it was last called on."""
        inputs = input_signature or self.export_signature(vars(self).get("_seen"))
        super().export(filepath, format, verbose, inputs, **kwargs)

    def truth(self, batch: Batch) -> Truth:
        """Read a batch's labels, with harmless values in the slots that are unused or empty."""
        labels = batch["labels"]
        boxes = self.precise(labels["boxes"])
        mask = ops.cast(labels["mask"], "bool") & ops.all(geometry.sizes(boxes) > 0, axis=-1)
        classes = ops.where(mask, ops.cast(labels["classes"], "int32"), 0)
        return Truth(geometry.unit_where_absent(boxes, mask), classes, mask)

    def precise(self, values: Tensor) -> Tensor:
        """Cast to the type of boxes and losses: float32, unless the network is float64."""
        return ops.cast(values, self.variable_dtype)

    def features(self, inputs: Tensor, training: bool = False) -> Tensor:
        """Average the backbone's last map; on a transformer, the pyramid's level of stride 16."""
        if self._is_on_tokens():
            return self.precise(self.pyramid.pooled(self.feature_maps(inputs, training)))
        if not hasattr(self, "backbone"):
            raise UserError(f"With no backbone, {type(self).__name__} must define features.")
        return self.precise(self.backbone(inputs, training=training))

    def feature_maps(self, images: Tensor, training: bool = False) -> list[Tensor]:
        """Compute the backbone's maps, finest first. A prefix has none below `finest_stride`."""
        check_canvas(self.canvas(images))
        return self.backbone.feature_maps(images, training)

    def canvas(self, inputs: Tensor | Prefix) -> Tensor:
        """Return the images; or for a prefix, blank ones of their size, to read shapes from."""
        if not isinstance(inputs, Mapping):
            return inputs
        count = ops.shape(next(iter(inputs.values())))[0]
        return ops.zeros((count, *self._prefix_backbone().canvas_of(inputs), 3))

    def learns_features(self) -> bool:
        return self._is_on_tokens() or super().learns_features()

    def learning_stages(self) -> list[keras.Layer]:
        """List the backbone's stages that train."""
        return unfrozen_stages(self._prefix_backbone())

    def blank_inputs(self) -> Tensor:
        """Return a batch of one blank image, by which a method sizes its own weights."""
        backbone = self._prefix_backbone()
        takes_any_size = getattr(backbone, "tapped_blocks", None)
        side = BLANK_SIDE if takes_any_size else getattr(backbone, "image_size", BLANK_SIDE)
        return ops.zeros((1, side, side, 3))

    def _is_on_tokens(self) -> bool:
        return isinstance(getattr(self, "pyramid", None), TokenPyramid)

    def _prefix_backbone(self) -> Any:
        return getattr(self, "backbone", None)

    def _prefix_function(self) -> Callable[[Tensor], Prefix] | None:
        backbone = self._prefix_backbone()
        if not getattr(backbone, "has_prefix", False):
            return None
        return partial(backbone.prefix, finest_stride=self.finest_stride)

    def class_layers(self) -> list[keras.Layer]:
        """List the layers whose outputs belong to particular classes."""
        raise UserError(f"To start from other classes, {type(self).__name__} needs class_layers.")

    def class_outputs(self, layer: keras.Layer) -> np.ndarray | None:
        """Give a row for each class of its outputs in one of `class_layers`; None if hidden."""
        return interleaved(layer.bias.shape[0], self.num_classes)

    def untrained_copy(self, config: dict[str, Any], num_classes: int) -> Self:
        """Make a detector for `num_classes` classes, from an edited copy of this one's config."""
        return self.from_config({**config, "num_classes": num_classes})

    def standard_batch(self, batch: Batch) -> Batch:
        """Give a `mask` to labels in KerasCV's forms: ragged, or padded with the class -1."""
        labels, images = batch.get("labels", {}), batch["inputs"]
        if not has_boxes(labels):
            raise UserError("A detector's labels are a dict of `boxes` and `classes`.")
        if isinstance(images, tf.RaggedTensor):
            raise UserError("The images are ragged. Resize them to one size before batching.")
        if "mask" in labels:
            return batch
        classes = tf.cast(padded(labels["classes"]), tf.int32)
        classes = classes[..., 0] if classes.shape.rank == 3 else classes
        boxes = tf.cast(padded(labels["boxes"]), tf.float32)
        boxes = tf.reshape(boxes, (tf.shape(classes)[0], tf.shape(classes)[1], 4))
        # One more slot, so that a batch with no box at all has one.
        classes = tf.pad(classes, [[0, 0], [0, 1]], constant_values=-1)
        boxes = tf.ensure_shape(tf.pad(boxes, [[0, 0], [0, 1], [0, 0]]), (*classes.shape, 4))
        images = self.precise(images)
        labels = {"boxes": self._in_pixels(boxes, images), "classes": classes, "mask": classes >= 0}
        return {**batch, "inputs": images, "labels": labels}

    def label_checks(self, batch: Batch, outputs: Any) -> list[Any]:
        labels = batch["labels"]
        classes, boxes = tf.cast(labels["classes"], tf.int32), tf.cast(labels["boxes"], tf.float32)
        used = tf.cast(labels["mask"], tf.bool) & tf.reduce_any(boxes != 0, axis=-1)
        unknown = used & ((classes < 0) | (classes >= self.num_classes))
        reach, side = tf.reduce_max(boxes, axis=-1), tf.reduce_min(geometry.sizes(boxes), axis=-1)
        canvas = tf.cast(tf.reduce_max(tf.shape(self.canvas(batch["inputs"]))[1:3]), tf.float32)

        def if_all(faulty: Tensor) -> Tensor:
            # One odd box is passed over. A wrong format shows in them all.
            return used & tf.reduce_all(faulty | ~used)

        remedy = f"Give the boxes as {self._label_format()}."
        inverted = used & (side < 0)
        many_inverted = 4 * tf.math.count_nonzero(inverted) > tf.math.count_nonzero(used) + 4
        return [
            require_classes(unknown, classes, self.num_classes),
            require_none(if_all(reach <= 1.05), reach, f"No box reaches past pixel {{}}. {remedy}"),
            require_none(if_all(reach > 4 * canvas), reach, f"A box reaches pixel {{}}. {remedy}"),
            require_none(inverted & many_inverted, side, f"A box has a side of {{}}. {remedy}"),
        ]

    def _in_pixels(self, boxes: Tensor, images: Tensor) -> Tensor:
        """Convert boxes to `x1 y1 x2 y2` from the format of a user's labels."""
        return boxes

    def _label_format(self) -> str:
        return "x1 y1 x2 y2, in pixels"

    def found_boxes(self, inputs: Tensor) -> dict[str, Tensor]:
        """Predict `boxes` in pixels, `scores` and `classes`, whatever form `predictions` has."""
        return self.predictions(inputs)

    def served_inputs(self, seen: Any) -> Any:
        return None if seen is None else tf.TensorSpec(seen.shape, tf.float32, "images")

    def get_config(self) -> dict[str, Any]:
        base, given = keras.Layer.get_config(self), vars(self._given)
        own = {name: getattr(self, name, given[name]) for name in sorted(given.keys() - base)}
        if others := [name for name in ("max_detections", "score_threshold") if name not in given]:
            own[ASSIGNED] = {name: getattr(self, name) for name in others}
        if not _parameters(type(self), Parameter.VAR_KEYWORD):
            base = {name: value for name, value in base.items() if name in given}
        return {**base, **keras.saving.serialize_keras_object(own)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = keras.saving.deserialize_keras_object(config)
        assigned = arguments.pop(ASSIGNED, {})
        detector = cls(**arguments)
        for name, value in assigned.items():
            setattr(detector, name, value)
        checked_settings(Detector.__init__, vars(detector))
        return detector


def checked_settings(make: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse a constructor's arguments if out of range, and return those that have a default."""
    settings = {}
    for name, parameter in signature(make).parameters.items():
        if rule := getattr(parameter.annotation, "__metadata__", None):
            words, holds = rule
            if not holds(arguments[name]):
                raise UserError(f"The detector's {name} must be {words}, not {arguments[name]}.")
        if parameter.default is not Parameter.empty:
            value = arguments[name]
            settings[name] = tuple(value) if isinstance(parameter.default, tuple) else value
    return settings


def interleaved(width: int, num_classes: int) -> np.ndarray:
    """List each class's outputs in a layer that gives all classes' values anchor by anchor."""
    return np.arange(width).reshape(-1, num_classes).T


def constructor_keywords(kind: type[Detector]) -> set[str]:
    """Name all that a detector's constructor takes, or passes on to its bases by `**kwargs`."""
    names: set[str] = set()
    for base in kind.__mro__:
        if issubclass(base, Detector):
            names.update(_parameters(base, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY))
            if not _parameters(base, Parameter.VAR_KEYWORD):
                break
    return names


def _arguments_by_name(kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name a call's arguments, any passed on by `*args` too, and add the constructor's defaults."""
    positional: dict[str, Any] = {}
    for base in kind.__mro__:
        positional |= _parameters(base, Parameter.POSITIONAL_OR_KEYWORD)
        if not _parameters(base, Parameter.VAR_POSITIONAL):
            break
    defaults = _parameters(kind, Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    return {**defaults, **dict(zip(positional, args, strict=False)), **kwargs}


def _parameters(kind: Any, *forms: Any) -> dict[str, Any]:
    """Map each parameter of a constructor that has one of these forms to its default."""
    _, *parameters = signature(kind.__init__).parameters.values()
    return {each.name: each.default for each in parameters if each.kind in forms}
