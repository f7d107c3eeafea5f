"""Wrap the Keras model that a user gives an algorithm, so that it is a `Network`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import keras
import tensorflow as tf

from dg_keras.backend import keras_internals
from dg_keras.backend.failures import require_classes, require_none
from dg_keras.backend.keras_losses import ExampleLoss, LossTarget
from dg_keras.errors import UserError, unknown
from dg_keras.networks.layer_hooks import recorded_outputs
from dg_keras.networks.network import BLANK_SIDE, Network, SavesArguments, register
from dg_keras.tensors import Batch, Tensor

_last_pass = threading.local()  # Each replica is traced in its own thread.


def as_network(model: Any, feature_layer: str | None = None) -> Network:
    """Return a `Network` as it is, and wrap a KerasCV detector or any other Keras model."""
    if not isinstance(model, keras.Model):
        raise UserError(f"An algorithm trains a keras.Model, not a {type(model).__name__}.")
    is_kerascv_detector = hasattr(model, "label_encoder") and hasattr(model, "bounding_box_format")
    if not isinstance(model, Network) and not is_kerascv_detector:
        return OwnModel(model, feature_layer)
    if feature_layer is not None:
        raise UserError(f"A {type(model).__name__} has its own features: give no feature_layer.")
    if isinstance(model, Network):
        return model
    from dg_keras.networks.detection.kerascv.adapter import OwnDetector

    return OwnDetector(model)


@register
class OwnModel(SavesArguments, Network):
    """A user's `keras.Model`, trained in place. The loss of `compile` judges each example.

    Args:
        model: The model, which may have no `train_step` or `compute_loss` of its own.
        feature_layer: The name of the layer whose output is an example's features. A map or a
            sequence is averaged over its positions.
    """

    is_users_model = True
    is_plain_model = True

    def __init__(self, model: keras.Model, feature_layer: str | None = None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": model.dtype_policy, "autocast": False})
        for method in ("train_step", "test_step", "compute_loss", "compute_metrics"):
            if getattr(type(model), method) is not getattr(keras.Model, method):
                raise UserError(
                    f"{type(model).__name__} has its own {method}, which an algorithm would pass "
                    "over. Give compile the loss, or subclass dg.Network and return each example's "
                    "from example_losses."
                )
        if getattr(model, "preprocessor", None) is not None:
            raise UserError(
                f"{type(model).__name__} applies its preprocessor in its own fit, which an "
                "algorithm does not call. Map it over your data, and set model.preprocessor = None."
            )
        self.model, self.feature_layer = model, feature_layer
        self.output_names = getattr(model, "output_names", None)
        self.example_loss: ExampleLoss | None = None
        if feature_layer is not None:
            self.learning_stages()  # It refuses an unknown name.
        self.built = True

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.model(inputs, training=training)

    def predictions(self, inputs: Any) -> Any:
        if type(self.model).predict_step is keras.Model.predict_step:
            return self.model(inputs, training=False)
        return self.model.predict_step(inputs)

    def compiled_with(self) -> dict[str, Any]:
        return keras_internals.compile_arguments(self.model)

    def use_losses(self, losses: Mapping[str, Any]) -> None:
        given = dict(losses)
        loss, weights = given.pop("loss", None), given.pop("loss_weights", None)
        super().use_losses(given)
        if loss is None:
            raise UserError(
                "Give compile a loss, as in compile(optimizer='adam', loss='mse'). What layers add "
                "with add_loss counts too, but cannot tell one domain from another."
            )
        self.example_loss = ExampleLoss(loss, weights, self.output_names)

    def lacking(self, method: str) -> str | None:
        if method in ("features", "learning_stages") and self.feature_layer is None:
            last = [layer.name for layer in self.model.layers[-4:-1]]
            return (
                f"Name the layer that gives the features: feature_layer=one of {last} or another."
            )
        if super().lacking(method) is None:
            return None
        return (
            "It works on a classifier's class layer. Give it the part of your model before that, "
            "as dg.Classifier(encoder, num_classes)."
        )

    def output_spec(self, inputs: Any) -> Any:
        keras_internals.build_for(self.model, inputs)
        return self.model.compute_output_spec(inputs)

    def served_inputs(self, seen: Any) -> Any:
        return keras_internals.declared_spec(self.model) or seen

    def label_checks(self, batch: Batch, outputs: Any) -> list[Any]:
        return [_class_check(target) for target in self._loss().targets(batch["labels"], outputs)]

    def prepare_loss(self, labels: Any, outputs: Any) -> None:
        targets = self._loss().targets(labels, outputs)
        weights = {target.name: target.loss_weight for target in targets}
        self.term_weights = MappingProxyType(weights if len(weights) > 1 else {})

    def loss_terms(self, batch: Batch, training: bool = False) -> dict[str, Tensor]:
        _last_pass.outputs = self.model(batch["inputs"], training=training)
        return self._terms(batch, _last_pass.outputs)

    def example_losses(self, batch: Batch, training: bool = False) -> Tensor:
        return tf.add_n(list(self.loss_terms(batch, training).values()))

    def terms_for_labels(
        self, batch: Batch, labellings: Sequence[Tensor], training: bool = False
    ) -> list[dict[str, Tensor]]:
        outputs = self.model(batch["inputs"], training=training)
        return [self._terms({**batch, "labels": labels}, outputs) for labels in labellings]

    def take_outputs(self) -> Any:
        return vars(_last_pass).pop("outputs", None)

    def features(self, inputs: Any, training: bool = False) -> Tensor:
        return self._with_features(lambda: self.model(inputs, training=training))[1]

    def terms_and_features(
        self, batch: Batch, training: bool = False
    ) -> tuple[dict[str, Tensor], Tensor]:
        return self._with_features(lambda: self.loss_terms(batch, training))

    def learning_stages(self) -> list[keras.Layer]:
        layers = keras_internals.all_layers(self.model)[1:]
        if named := [layer for layer in layers if layer.name == self.feature_layer]:
            return named[:1]
        raise unknown("feature_layer", str(self.feature_layer), {x.name for x in self.model.layers})

    def learns_features(self) -> bool:
        if self.feature_layer is None or keras_internals.declared_spec(self.model) is None:
            return bool(self.trainable_weights)
        with tf.GradientTape() as tape:
            features = self.features(self.blank_inputs())
        copies = self.model.distribute_strategy.experimental_local_results
        trained = {id(x) for w in self.trainable_weights for x in (w.value, *copies(w.value))}
        weights = [weight for weight in tape.watched_variables() if id(weight) in trained]
        return any(slope is not None for slope in tape.gradient(features, weights))

    def blank_inputs(self) -> Any:
        if (inputs := keras_internals.declared_spec(self.model)) is None:
            raise UserError("This method sizes its weights from the model. Begin it with Input.")
        return keras.tree.map_structure(
            lambda x: tf.zeros((1, *(side or BLANK_SIDE for side in x.shape[1:])), x.dtype), inputs
        )

    def get_config(self) -> dict[str, Any]:
        model = keras.saving.serialize_keras_object(self.model)
        model.pop("compile_config", None)  # The algorithm keeps its own.
        return {"name": self.name, "model": model, "feature_layer": self.feature_layer}

    def _loss(self) -> ExampleLoss:
        if self.example_loss is None:
            raise UserError("Call the algorithm's compile first, with a loss.")
        return self.example_loss

    def _terms(self, batch: Batch, outputs: Any) -> dict[str, Tensor]:
        loss = self._loss()
        targets = loss.targets(batch["labels"], outputs, batch.get("sample_weight"))
        terms: dict[str, Tensor] = {}
        for target in targets:
            losses = tf.cast(loss.weighted(target, batch["domains"]), self.variable_dtype)
            terms[target.name] = terms[target.name] + losses if target.name in terms else losses
        return terms

    def _with_features(self, forward: Callable[[], Any]) -> tuple[Any, Tensor]:
        """Return the result of a forward pass, and the features that it computed."""
        with recorded_outputs(self.learning_stages()) as seen:
            result = forward()
        if len(seen) != 1:
            raise UserError(
                f"The model calls {self.feature_layer} {len(seen)} times, so it gives no one set "
                "of features. Name another feature_layer."
            )
        return result, tf.reduce_mean(seen[0], axis=list(range(1, seen[0].shape.rank - 1)))


def _class_check(target: LossTarget) -> Any:
    """Check a cross-entropy's labels, since under XLA or on a GPU a wrong one just gives NaN."""
    name, truth, settings = target.function_name, target.truth, target.settings
    if not name.endswith("crossentropy") or not isinstance(truth, tf.Tensor):
        return None
    if truth.dtype == tf.string:
        raise UserError("The labels are text. Number them, as keras.layers.StringLookup does.")
    shape = target.output.shape
    count, labels = shape[settings.get("axis", -1)], tf.cast(truth, tf.float32)
    if name.startswith("binary"):
        message = f"A label is {{}}, but {name} takes labels from 0 to 1."
        return require_none((labels < 0) | (labels > 1), labels, message)
    if name.startswith("categorical") and not truth.shape[1:].is_compatible_with(shape[1:]):
        raise UserError(
            f"Each label has the shape {truth.shape[1:]}, and each output {shape[1:]}, but {name} "
            "takes one-hot labels. For class numbers, use sparse_categorical_crossentropy."
        )
    if name.startswith("categorical") or count is None:
        return None
    if count > 1 and truth.shape.rank == shape.rank and truth.shape[1:] == shape[1:]:
        raise UserError(f"The labels are one-hot, so use categorical_crossentropy, not {name}.")
    faulty = (labels < 0) | (labels >= count)
    if (ignored := settings.get("ignore_class")) is not None:
        faulty &= labels != ignored
    return require_classes(faulty, labels, count)
