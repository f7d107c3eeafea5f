"""The classifier: an encoder with a linear or MLP head, trained with cross-entropy."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

from dg_keras import randomness
from dg_keras.backend import replicas
from dg_keras.backend.failures import require_classes
from dg_keras.backend.keras_internals import declared_spec
from dg_keras.backend.keras_losses import ExampleLoss
from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import Prefix, unfrozen_stages
from dg_keras.networks.network import BLANK_SIDE, Network, SavesArguments, register
from dg_keras.tensors import Batch, Tensor


@register
class Classifier(SavesArguments, Network):
    """An encoder with a linear or MLP head. A call gives logits, and `predictions` probabilities.

    Methods that work on the class layer, such as IRM, need it in place of a plain Keras model.

    Args:
        encoder: Any Keras model or layer that gives one feature vector per example.
        num_classes: The number of classes. Labels are numbers from 0, or one-hot rows.
        hidden: The widths of ReLU layers between the encoder and the class layer.
        dropout: The share of the class layer's inputs that is dropped in training.
        label_smoothing: The share of each label that is spread over all the classes.

    Example:
        >>> import keras, numpy as np, dg_keras as dg
        >>> encoder = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "relu")])
        >>> network = dg.Classifier(encoder, num_classes=2)
        >>> x = np.zeros((3, 4), "float32")
        >>> network.predictions(x).numpy()[0].tolist()
        [0.5, 0.5]
        >>> network.example_losses({"inputs": x, "labels": np.array([0, 1, 1])}).shape
        TensorShape([3])
    """

    takes_prefix = True
    example_loss: ExampleLoss | None = None
    """The loss that `compile` was given, which takes the place of the cross-entropy."""

    def __init__(
        self,
        encoder: keras.Layer,
        num_classes: int,
        hidden: Sequence[int] = (),
        dropout: float = 0.0,
        label_smoothing: float = 0.0,
        **kwargs: Any,
    ) -> None:
        # The encoder decides the precision of its own inputs.
        super().__init__(autocast=False, **kwargs)
        if not 0 <= dropout < 1:
            raise UserError(f"dropout must be at least 0 and below 1, not {dropout}.")
        self.encoder, self.num_classes, self.hidden = encoder, num_classes, tuple(hidden)
        self.dropout, self.label_smoothing = dropout, label_smoothing
        policy = self.dtype_policy
        self.hidden_layers = [keras.layers.Dense(width, "relu", dtype=policy) for width in hidden]
        self.class_layer = keras.layers.Dense(num_classes, dtype=policy)
        if input_shape := getattr(encoder, "input_shape", None):
            self.build(input_shape)

    def build(self, input_shape: Any) -> None:
        """Make the weights for inputs of this shape, if the encoder declares none itself."""
        inputs = keras.tree.map_shape_structure(lambda shape: keras.Input(shape[1:]), input_shape)
        self.class_layer.build(self.features(inputs).shape)
        self.example_shape = tuple(keras.tree.flatten(inputs)[0].shape[1:])
        self._built_for = SimpleNamespace(inputs=inputs)  # Or Keras would track the structure.

    def features(self, inputs: Tensor, training: bool = False) -> Tensor:
        """Compute what the class layer sees: the encoder's features after any hidden layers."""
        features = self.encoder(inputs, training=training)
        if len(features.shape) != 2:
            raise UserError(
                f"The encoder gives shape {tuple(features.shape)}, not one vector per example. "
                "End it with a pooling or Flatten layer."
            )
        for layer in self.hidden_layers:
            features = layer(features)
        return features

    def logits(self, inputs: Tensor, training: bool = False, seeds: Tensor = None) -> Tensor:
        """Compute the logits. `seeds`, one for each example, decide what dropout drops."""
        return self(inputs, training=training, seeds=seeds)

    def call(self, inputs: Tensor, training: bool = False, seeds: Tensor = None) -> Tensor:
        return self.classify(self.features(inputs, training), training, seeds)

    def predictions(self, inputs: Tensor) -> Tensor:
        return ops.softmax(self(inputs))

    def classify(self, features: Tensor, training: bool = False, seeds: Tensor = None) -> Tensor:
        """Compute the logits from `features`, with dropout in training."""
        features = self.dropped(features, seeds) if training else features
        return ops.cast(self.class_layer(features), self.variable_dtype)

    def dropped(self, features: Tensor, seeds: Tensor = None) -> Tensor:
        """Apply the head's dropout to `features`, by each example's seed."""
        if not self.dropout:
            return features
        seeds = randomness.seeds_of({"inputs": features}) if seeds is None else seeds
        kept = randomness.uniform(seeds, features.shape[1], "dropout") >= self.dropout
        return features * ops.cast(kept, features.dtype) / (1 - self.dropout)

    def example_losses(self, batch: Batch, training: bool = False) -> Tensor:
        logits = self.logits(batch["inputs"], training, batch.get("seeds"))
        return self.losses_of_logits(logits, batch["labels"])

    def terms_and_features(
        self, batch: Batch, training: bool = False
    ) -> tuple[dict[str, Tensor], Tensor]:
        features = self.features(batch["inputs"], training)
        logits = self.classify(features, training, batch.get("seeds"))
        return {"loss": self.losses_of_logits(logits, batch["labels"])}, features

    def terms_for_labels(
        self, batch: Batch, labellings: Sequence[Tensor], training: bool = False
    ) -> list[dict[str, Tensor]]:
        logits = self.logits(batch["inputs"], training, batch.get("seeds"))
        return [{"loss": self.losses_of_logits(logits, labels)} for labels in labellings]

    def losses_of_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute each example's loss from its logits and its label."""
        if self.example_loss:
            outputs = logits if self.loss_takes_logits else keras.activations.softmax(logits)
            (target,) = self.example_loss.targets(labels, outputs)
            # The domains are not known here, so a loss of a whole batch gets one example at a time.
            return self.example_loss.weighted(target, replicas.positions(ops.shape(logits)[0]))
        if self._is_one_hot(labels):
            shares = ops.cast(labels, logits.dtype)
            losses = -ops.sum(shares * ops.log_softmax(logits), axis=1)
        else:
            classes = self.class_numbers(labels)
            losses = ops.sparse_categorical_crossentropy(classes, logits, from_logits=True)
        if self.label_smoothing:
            spread = -ops.mean(ops.log_softmax(logits), axis=1)
            return (1 - self.label_smoothing) * losses + self.label_smoothing * spread
        return losses

    def class_numbers(self, labels: Tensor) -> Tensor:
        """Return one int32 for each example, from labels that are numbers or one-hot rows."""
        if self._is_one_hot(labels):
            return ops.cast(ops.argmax(labels, axis=1), "int32")
        return ops.reshape(ops.cast(labels, "int32"), (-1,))

    def _is_one_hot(self, labels: Tensor) -> bool:
        shape: Any = getattr(labels, "shape", ())
        return len(shape) == 2 and (shape[1] or 1) > 1

    def blank_inputs(self) -> Tensor:
        """Return a batch of one blank example, by which a method sizes its own weights."""
        if not hasattr(self, "_built_for"):
            raise UserError(
                "This method sizes its weights from the network. Begin the encoder with "
                "keras.Input, or call network.build(input_shape) first."
            )
        return keras.tree.map_structure(
            lambda part: ops.zeros((1, *(side or BLANK_SIDE for side in part.shape[1:]))),
            self._built_for.inputs,
        )

    def learning_stages(self) -> list[keras.Layer]:
        """Return the encoder's stages that train; over a frozen one, the hidden layers."""
        return unfrozen_stages(self.encoder) or list(self.hidden_layers)

    def _prefix_function(self) -> Callable[[Tensor], Prefix] | None:
        return self.encoder.prefix if getattr(self.encoder, "has_prefix", False) else None

    def learns_features(self) -> bool:
        return len(self.trainable_weights) > len(self.class_layer.trainable_weights)

    def use_losses(self, losses: Mapping[str, Any]) -> None:
        """Take `compile`'s loss, which gets probabilities, or logits if it says `from_logits`."""
        given = dict(losses)
        loss = given.pop("loss", None)
        super().use_losses(given)
        if loss is not None and self.label_smoothing:
            raise UserError("Give label_smoothing to the loss of compile, or leave that loss out.")
        self.example_loss = None if loss is None else ExampleLoss(loss, None, None)
        self.loss_takes_logits = getattr(loss, "from_logits", False)

    def label_checks(self, batch: Batch, outputs: Any) -> list[Any]:
        labels = batch["labels"]
        if labels.dtype == "string":
            raise UserError("The labels are text. Number them, as keras.layers.StringLookup does.")
        if not self._is_one_hot(labels):
            classes = self.class_numbers(labels)
            faulty = (classes < 0) | (classes >= self.num_classes)
            return [require_classes(faulty, classes, self.num_classes)]
        if labels.shape[1] != self.num_classes:
            raise UserError(
                f"The one-hot labels have {labels.shape[1]} classes, and the model "
                f"{self.num_classes}."
            )
        return []

    def served_inputs(self, seen: Any) -> Any:
        return declared_spec(self.encoder) or seen


@register
class FeatureScaling(SavesArguments, keras.Layer):
    """Centres a frozen backbone's features and gives them a common scale, once it is adapted."""

    LENGTH = 10.0

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.width = width
        self.centre = self.add_weight((width,), "zeros", trainable=False, name="centre")
        self.scale = self.add_weight((), "ones", trainable=False, name="scale")
        self.built = True

    def adapt(self, features: np.ndarray) -> None:
        """Fit the layer, so that these features get a mean of 0 and an RMS length of `LENGTH`."""
        self.centre.assign(features.mean(axis=0, dtype=np.float64))
        length = np.sqrt(features.var(axis=0, dtype=np.float64).sum())
        self.scale.assign(self.LENGTH / length if length else 1.0)

    def call(self, features: Tensor) -> Tensor:
        return (features - self.centre) * self.scale
